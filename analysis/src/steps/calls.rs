//! Steps from calls into libcuda: a step is ready when the host returns from waiting for its copy.
//!
//! A wait is not a step. With two steps in flight the wait for one follows the launch of the next, and llama.cpp waits
//! several times for each token. So each copy is followed to the wait that covers it, by its stream or by an event.

use std::collections::VecDeque;
use std::mem;
use std::time::Duration;

use super::busy::Unclaimed;
use super::{Pass, Recent, Rest};
use crate::gpu::{Call, Function, Interval};
use crate::report::StepSource;
use crate::{Pid, Timestamp};

/// How many calls are held until the next tick.
const MAX_UNSORTED: usize = 65_536;
/// How many copies in flight, recorded events and capturing streams are remembered.
const MAX_REMEMBERED: usize = 64;
/// Eager kernels are not seen, so only time tells a forward pass from the stop check between two copies.
const SHORTEST_EAGER_STEP: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(5));

pub(crate) struct CallSteps {
    pid: Pid,
    unsorted: Vec<Call>,
    capturing: VecDeque<u64>,
    /// From the first graph launch since the last copy to the latest.
    launches: Option<Interval>,
    graphs: u64,
    in_flight: VecDeque<Copy>,
    events: VecDeque<Recorded>,
    states_direction: bool,
    /// While the host waits for the GPU, the GPU is busy.
    waits: Unclaimed,
    last_copy: Timestamp,
    last_result: Timestamp,
    last_ready: Timestamp,
    paces: Recent,
}

struct Copy {
    at: Timestamp,
    stream: u64,
    bytes: u64,
    launches: Option<Interval>,
    graphs: u64,
    /// The time that the host had to queue eager work for it.
    after: Duration,
}

struct Recorded {
    event: u64,
    stream: u64,
    at: Timestamp,
}

impl CallSteps {
    pub(crate) fn new(pid: Pid) -> Self {
        Self {
            pid,
            unsorted: Vec::new(),
            capturing: VecDeque::new(),
            launches: None,
            graphs: 0,
            in_flight: VecDeque::new(),
            events: VecDeque::new(),
            states_direction: false,
            waits: Unclaimed::default(),
            last_copy: Timestamp::default(),
            last_result: Timestamp::default(),
            last_ready: Timestamp::default(),
            paces: Recent::default(),
        }
    }

    pub(crate) fn add(&mut self, call: Call) {
        if self.unsorted.len() < MAX_UNSORTED {
            self.unsorted.push(call);
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.unsorted.is_empty()
    }

    /// The steps that were ready by `until`, up to which no more calls will be added.
    pub(crate) fn take_passes(&mut self, until: Timestamp) -> Vec<Pass> {
        let mut due: Vec<_> = self.unsorted.extract_if(.., |call| span(call).end <= until).collect();
        due.sort_by_key(|call| span(call).end);
        due.into_iter().filter_map(|call| self.follow(call)).collect()
    }

    fn follow(&mut self, call: Call) -> Option<Pass> {
        let (at, mut wait) = (call.entered, span(&call));
        match call.function {
            Function::BeginCapture { stream } => remember(&mut self.capturing, stream),
            Function::EndCapture { stream } => self.capturing.retain(|&capturing| capturing != stream),
            Function::GraphLaunch { stream, .. }
            | Function::CopyToHostAsync { stream, .. }
            | Function::CopyAsync { stream }
            | Function::EventRecord { stream, .. }
                if self.capturing.contains(&stream) => {}
            Function::GraphLaunch { .. } => {
                self.launches = Some(Interval { start: self.launches.map_or(at, |first| first.start), end: at });
                self.graphs += 1;
            }
            Function::CopyToHostAsync { bytes, stream } => {
                self.states_direction = true;
                self.copy(at, stream, bytes);
            }
            Function::CopyAsync { stream } if !self.states_direction && self.launches.is_some() => {
                self.copy(at, stream, 0);
            }
            Function::CopyAsync { .. } => {}
            Function::EventRecord { event, stream } => remember(&mut self.events, Recorded { event, stream, at }),
            Function::CopyToHost { bytes } => {
                self.states_direction = true;
                self.copy(at, 0, bytes);
                return self.waited(wait, |copy| copy.stream == 0);
            }
            Function::EventWait { event } => {
                let recorded = self.events.iter().rfind(|recorded| recorded.event == event && recorded.at <= at);
                let &Recorded { stream, at, .. } = recorded?;
                return self.waited(wait, |copy| copy.stream == stream && copy.at <= at);
            }
            Function::StreamWait { stream } => {
                // A capturing stream cannot be waited for, so the end of its capture was missed.
                self.capturing.retain(|&capturing| capturing != stream);
                // A copy to pageable memory does the waiting itself, and leaves none for the wait that follows it.
                if let Some(copy) =
                    self.in_flight.back().filter(|copy| copy.stream == stream && copy.launches.is_none())
                {
                    wait.start = wait.start.min(copy.at);
                }
                return self.waited(wait, |copy| copy.stream == stream && copy.at <= at);
            }
            Function::ContextWait => return self.waited(wait, |copy| copy.at <= at),
        }
        None
    }

    fn copy(&mut self, at: Timestamp, stream: u64, bytes: u64) {
        let after = at.since(mem::replace(&mut self.last_copy, at));
        let (launches, graphs) = (self.launches.take(), mem::take(&mut self.graphs));
        remember(&mut self.in_flight, Copy { at, stream, bytes, launches, graphs, after });
    }

    /// The step, if any, whose copies a wait has just covered.
    fn waited(&mut self, wait: Interval, covers: impl Fn(&Copy) -> bool) -> Option<Pass> {
        self.waits.add(wait);
        let (done, in_flight): (VecDeque<_>, _) = mem::take(&mut self.in_flight).into_iter().partition(covers);
        self.in_flight = in_flight;
        let first = done.front()?;
        let launches = done.iter().filter_map(|copy| copy.launches).reduce(Interval::joined);
        let ready = wait.end.max(self.last_ready);
        let last_result = mem::replace(&mut self.last_result, ready);
        let worked = if last_result <= first.at { ready.since(last_result) } else { first.after };
        let (least, most) = SHORTEST_EAGER_STEP;
        if launches.is_none() && worked < (self.paces.median().unwrap_or_default() / 4).clamp(least, most) {
            return None;
        }

        let window = Interval { start: mem::replace(&mut self.last_ready, ready), end: ready };
        self.paces.add(window.length());
        let mut rest = if launches.is_some() { Rest::Unseen } else { Rest::HostBusy };
        if let Some(launches) = launches {
            // A graph that still had to be waited for had been running since its launch.
            let unwatched = Interval { start: launches.end.max(window.start), end: wait.start };
            if wait.length() >= unwatched.length() / 8 {
                self.waits.add(unwatched);
            } else {
                rest = Rest::HostLate;
            }
        }
        Some(Pass {
            pid: self.pid,
            source: StepSource::Uprobes,
            began: launches.map(|launches| launches.start),
            batch_fixed: launches.map_or(first.at, |launches| launches.end),
            queued: Some(first.at),
            graphs: done.iter().map(|copy| copy.graphs).sum(),
            ready,
            result_bytes: first.bytes,
            busy: self.waits.claim(window),
            rest,
            untimed: false,
            doubtful: false,
            led_by_newcomer: false,
        })
    }
}

fn span(call: &Call) -> Interval {
    Interval { start: call.entered, end: call.returned.unwrap_or(call.entered) }
}

fn remember<T>(queue: &mut VecDeque<T>, item: T) {
    if queue.len() == MAX_REMEMBERED {
        queue.pop_front();
    }
    queue.push_back(item);
}
