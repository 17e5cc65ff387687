//! The process that runs one tokenizer.
//!
//! A server's files are untrusted, and a `tokenizer.json` is a program of regular expressions and rewrites that can
//! take any time or memory, or panic with a message that quotes its input. So it runs where none of that reaches the
//! agent. The two talk in lines of JSON, on one socket for each [`Lane`].

pub(crate) mod child;
mod conversation;
mod jinja;
mod template;

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokenprobe_analysis::tap::Prompt;

use super::Miss;
use super::find::Definition;

const LOAD_TIME: Duration = Duration::from_secs(60);
const ANSWER_TIME: Duration = Duration::from_secs(20);
const MAX_ANSWER: u64 = 1 << 20;

/// A long prompt must not hold up the streams, so each has a thread of its own on both sides.
#[derive(Clone, Copy)]
pub(super) enum Lane {
    Streams,
    Bodies,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Question {
    /// At which byte does each token start?
    Starts(String),
    /// With what the server puts between the text parts of a message.
    Count(Prompt, char),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Answer {
    Starts(Vec<usize>),
    Count(u64),
    Missed(Miss),
    /// Only where, since the error itself can quote the prompt.
    TemplateFailed {
        line: Option<usize>,
    },
}

/// The child's first word. It has seen no user text yet, so it may explain itself.
#[derive(Serialize, Deserialize)]
enum Loaded {
    Whole,
    WithoutTemplate(String),
    Not(String),
}

pub(super) struct Sandbox {
    child: Child,
    sockets: [UnixStream; 2],
    /// Why the prompts of chats cannot be counted.
    pub(super) template_trouble: Option<String>,
}

impl Sandbox {
    pub(super) fn start(definition: &Definition) -> Result<Self> {
        let ((streams, its_streams), (bodies, its_bodies)) = (UnixStream::pair()?, UnixStream::pair()?);
        let child = Command::new("/proc/self/exe")
            .arg0("tokenprobe")
            .args(["tokenize", &definition.tokenizer.len().to_string()])
            .env_clear()
            .stdin(OwnedFd::from(its_streams))
            .stdout(OwnedFd::from(its_bodies))
            .stderr(Stdio::null())
            // Ctrl-C is for the agent, which still wants the last counts.
            .process_group(0)
            .spawn()
            .context("cannot start a process for it")?;
        let mut sandbox = Self { child, sockets: [streams, bodies], template_trouble: None };

        let loaded = sandbox.exchange(Lane::Streams, LOAD_TIME, |mut socket| {
            socket.write_all(definition.tokenizer.as_bytes())?;
            send(socket, &definition.chat)
        });
        match loaded.map_err(|_| anyhow!("loading it crashed, or took too much time or memory"))? {
            Loaded::Whole => {}
            Loaded::WithoutTemplate(why) => sandbox.template_trouble = Some(why),
            Loaded::Not(why) => return Err(anyhow!(why)),
        }
        Ok(sandbox)
    }

    /// After an error the process is of no more use.
    pub(super) fn ask(&self, lane: Lane, question: &Question) -> io::Result<Answer> {
        self.exchange(lane, ANSWER_TIME, |socket| send(socket, question))
    }

    fn exchange<T: DeserializeOwned>(
        &self,
        lane: Lane,
        time: Duration,
        write: impl FnOnce(&UnixStream) -> io::Result<()>,
    ) -> io::Result<T> {
        let socket = &self.sockets[lane as usize];
        socket.set_write_timeout(Some(time))?;
        socket.set_read_timeout(Some(time))?;
        write(socket)?;
        receive(&mut BufReader::new(socket.take(MAX_ANSWER)))
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        // It also ends by itself when its sockets close, as it must where the agent may not signal another user.
        self.sockets.iter().for_each(|socket| _ = socket.shutdown(std::net::Shutdown::Both));
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn send(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    socket.write_all(&line)
}

fn receive<T: DeserializeOwned>(socket: &mut impl BufRead) -> io::Result<T> {
    let mut line = Vec::new();
    socket.read_until(b'\n', &mut line)?;
    serde_json::from_slice(&line).map_err(|_| io::ErrorKind::InvalidData.into())
}
