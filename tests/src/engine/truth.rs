//! The simulated engine's log of what really happened, which on a busy machine is not quite what it planned.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use super::Cause;

/// Nanoseconds of `CLOCK_MONOTONIC`, like every time in the log.
pub fn now() -> u64 {
    Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has that clock")).as_nanos() as u64
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Span {
    pub start: u64,
    pub end: u64,
}

impl Span {
    /// The time that `action` takes.
    pub fn of(action: impl FnOnce()) -> Self {
        let start = now();
        action();
        Self { start, end: now() }
    }

    pub fn length(self) -> u64 {
        self.end.saturating_sub(self.start)
    }

    pub fn within(self, other: Self) -> Self {
        Self { start: self.start.max(other.start), end: self.end.min(other.end) }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Fact {
    Listening(u16),
    /// The process with this id has a GPU.
    Loaded(u32),
    Pass(Pass),
    Token(Token),
    Plant(Plant),
}

/// One rank's part in a step.
#[derive(Debug, Serialize, Deserialize)]
pub struct Pass {
    pub step: u64,
    pub pid: u32,
    pub batch_size: usize,
    /// When its first kernel started.
    pub began: u64,
    /// How long its GPU ran kernels and graphs for it.
    pub busy: u64,
    /// When its result reached the host, if this rank copies one.
    pub ready: Option<u64>,
    /// Around the call that waited for the result.
    pub wait: Option<Span>,
}

/// A token event.
#[derive(Debug, Serialize, Deserialize)]
pub struct Token {
    pub trace_id: String,
    pub index: u64,
    pub step: u64,
    /// Around the call that wrote its last byte.
    pub write: Span,
}

/// A delay that was made on purpose.
#[derive(Debug, Serialize, Deserialize)]
pub struct Plant {
    pub cause: Cause,
    pub span: Span,
    /// The request whose prompt was long, or whose socket was full.
    pub trace_id: Option<String>,
}

impl Fact {
    /// Appends it in one write, so that processes can share the file.
    pub fn log(&self, mut file: &File) {
        let line = serde_json::to_string(self).expect("it is plain data") + "\n";
        file.write_all(line.as_bytes()).expect("the log is writable");
    }
}

#[derive(Default)]
pub struct Truth {
    pub port: Option<u16>,
    pub ranks: Vec<u32>,
    pub passes: Vec<Pass>,
    pub tokens: Vec<Token>,
    pub plants: Vec<Plant>,
}

impl Truth {
    /// All that has been logged so far.
    pub fn read(path: &Path) -> Self {
        let mut truth = Self::default();
        let text = fs::read_to_string(path).unwrap_or_default();
        for line in text.split_inclusive('\n').filter(|line| line.ends_with('\n')) {
            match serde_json::from_str(line).expect("each line is a fact") {
                Fact::Listening(port) => truth.port = Some(port),
                Fact::Loaded(pid) => truth.ranks.push(pid),
                Fact::Pass(pass) => truth.passes.push(pass),
                Fact::Token(token) => truth.tokens.push(token),
                Fact::Plant(plant) => truth.plants.push(plant),
            }
        }
        truth
    }
}
