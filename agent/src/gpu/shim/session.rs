//! Turns one shim's messages into GPU events, and checks that they could be true.

use std::collections::HashSet;
use std::mem;
use std::time::Duration;

use tokenprobe_abi::shim::{self, Message};
use tokenprobe_analysis::gpu::{Activity, GpuEvent, GpuEventKind, Interval, Work};
use tokenprobe_analysis::{Pid, Timestamp};
use tracing::{info, warn};

use super::Counters;
use super::activities::Activities;
use super::remedy::remedy;
use super::trust::Trust;

/// GPU times are interpolated onto the CPU's clock, so they can be a little ahead of it.
const MAX_LEAD: Duration = Duration::from_millis(100);
const MAX_AGE: Duration = Duration::from_secs(600);
const MAX_DEVICES: usize = 64;
/// Bounds what a peer's claim can add to a counter that all peers share.
const MAX_DROPPED_AT_ONCE: u64 = 1 << 24;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("a message that is unknown or out of turn")]
pub(super) struct Garbage;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Welcomed,
    Tracing,
    Over,
}

pub(super) struct Session {
    pid: Pid,
    clock_offset: i64,
    counters: Counters,
    state: State,
    times_kernels: bool,
    trust: Trust,
    activities: Activities,
    devices: HashSet<[u8; 16]>,
    flushed: Timestamp,
    warned_of_clock: bool,
    events: Vec<GpuEvent>,
}

impl Session {
    pub(super) fn new(pid: Pid, clock_offset: i64, counters: Counters) -> Self {
        Self {
            pid,
            clock_offset,
            counters,
            state: State::Welcomed,
            times_kernels: false,
            trust: Trust::default(),
            activities: Activities::default(),
            devices: HashSet::new(),
            flushed: Timestamp::default(),
            warned_of_clock: false,
            events: Vec::new(),
        }
    }

    pub(super) fn is_passive(&self) -> bool {
        self.state == State::Over
    }

    pub(super) fn take_events(&mut self) -> Vec<GpuEvent> {
        mem::take(&mut self.events)
    }

    pub(super) fn handle(&mut self, message: Message, now: Timestamp) -> Result<(), Garbage> {
        match (self.state, message) {
            (State::Welcomed, Message::Tracing { times_kernels, cupti_version }) => {
                let level = if times_kernels { "full" } else { "light" };
                info!("GPU times of process {} come from its shim: CUPTI {cupti_version}, {level} level", self.pid);
                (self.state, self.times_kernels) = (State::Tracing, times_kernels);
                self.emit(GpuEventKind::ShimConnected { times_kernels });
            }
            (State::Welcomed | State::Tracing, Message::Passive(reason)) => {
                warn!("no GPU times from the shim of process {}: {}", self.pid, remedy(reason));
                self.counters.passive.add(1);
                self.end();
            }
            (State::Tracing, Message::Device(uuid)) if self.devices.len() < MAX_DEVICES => {
                if self.devices.insert(uuid) {
                    self.emit(GpuEventKind::Device(nvml_name(uuid).into()));
                }
            }
            (State::Tracing, Message::Submitted { correlation, at }) => {
                let at = self.plausible(at, now);
                self.activities.submitted(correlation, at);
            }
            (State::Tracing, Message::KernelSubmitted { correlation, at }) => {
                let submitted = self.plausible(at, now);
                let work = Work::Kernels { count: 1 };
                self.add(Activity { work, order: correlation, stream: 0, submitted, ran: None });
            }
            (State::Tracing, Message::Ran { work, correlation, stream, start, end }) => {
                let work = match work {
                    shim::Work::Graph { id } => Work::Graph { id },
                    shim::Work::Kernel => Work::Kernels { count: 1 },
                    shim::Work::CopyToHost { bytes } => Work::CopyToHost { bytes },
                };
                let ran = self.interval(start, end, now);
                if self.trust.changes_with(ran.is_some(), now) {
                    self.announce_trust();
                }
                self.add(Activity { work, order: correlation, stream, submitted: None, ran });
            }
            (State::Tracing, Message::Dropped(records)) => {
                self.counters.dropped.add(records.min(MAX_DROPPED_AT_ONCE));
                self.emit(GpuEventKind::Dropped);
            }
            (State::Tracing, Message::Flushed(through)) => {
                self.emit_activities();
                // An old watermark is no fault: one long kernel holds it back.
                if let Some(through) = self.on_host_clock(through).filter(|at| self.flushed < *at && *at <= now) {
                    self.flushed = through;
                    self.emit(GpuEventKind::Flushed(through));
                }
            }
            _ => return Err(Garbage),
        }
        Ok(())
    }

    pub(super) fn end(&mut self) {
        if mem::replace(&mut self.state, State::Over) == State::Tracing {
            self.emit_activities();
            self.emit(GpuEventKind::ShimLost);
        }
    }

    /// To the rest of the agent, a shim that is not trusted is one that has gone.
    fn announce_trust(&mut self) {
        self.activities = Activities::default();
        let kind = if self.trust.is_lost() {
            warn!("no GPU times from the shim of process {}: CUPTI gives it none; restart the server", self.pid);
            self.counters.distrusted.add(1);
            GpuEventKind::ShimLost
        } else {
            info!("GPU times of process {} come from its shim again", self.pid);
            GpuEventKind::ShimConnected { times_kernels: self.times_kernels }
        };
        self.events.push(GpuEvent { pid: self.pid, kind });
    }

    fn add(&mut self, activity: Activity) {
        self.activities.add(activity);
        if self.activities.is_full() {
            self.emit_activities();
        }
    }

    fn emit_activities(&mut self) {
        for activity in self.activities.take_merged() {
            self.emit(GpuEventKind::Activity(activity));
        }
    }

    fn emit(&mut self, kind: GpuEventKind) {
        if !self.trust.is_lost() || matches!(kind, GpuEventKind::Device(_)) {
            self.events.push(GpuEvent { pid: self.pid, kind });
        }
    }

    fn interval(&mut self, start: u64, end: u64, now: Timestamp) -> Option<Interval> {
        if start == 0 || end == 0 {
            self.counters.untimed.add(1);
            return None;
        }
        if end < start {
            self.count_implausible();
            return None;
        }
        Some(Interval { start: self.plausible(start, now)?, end: self.plausible(end, now)? })
    }

    fn plausible(&mut self, nanos: u64, now: Timestamp) -> Option<Timestamp> {
        let at = self.on_host_clock(nanos).filter(|at| at.since(now) <= MAX_LEAD && now.since(*at) <= MAX_AGE);
        if at.is_none() {
            self.count_implausible();
        }
        at
    }

    fn on_host_clock(&self, nanos: u64) -> Option<Timestamp> {
        nanos.checked_sub_signed(self.clock_offset).map(Timestamp::from_nanos)
    }

    fn count_implausible(&mut self) {
        self.counters.implausible_time.add(1);
        if !mem::replace(&mut self.warned_of_clock, true) {
            warn!(
                "the shim of process {} sends impossible times, which are left out; if that lasts, restart the server",
                self.pid
            );
        }
    }
}

/// A GPU's UUID as NVML and nvidia-smi write it.
fn nvml_name(uuid: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(uuid));
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}
