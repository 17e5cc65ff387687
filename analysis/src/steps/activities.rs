//! Steps from the shim's records: a step is a run of compute, in order of submission, that a copy to the host closes.
//!
//! A graph launch is not a step, since piecewise and speculative decoding use several. Nor is every copy: one that
//! follows next to no compute belongs to the step before it.

use std::collections::VecDeque;
use std::mem;
use std::time::Duration;

use super::busy::Unclaimed;
use super::{Busy, Pass, Rest};
use crate::gpu::{Activity, Interval, Work};
use crate::report::StepSource;
use crate::{Pid, Timestamp};

const MAX_WAITING: usize = 65_536;
/// Work with no copy after it stops waiting for one when it is this old.
const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// No model's forward pass is shorter than this and also has fewer kernels than [`FEW_KERNELS`].
const BRIEF: Duration = Duration::from_micros(500);
const FEW_KERNELS: u64 = 32;
/// A few kernels and then a pause this long were the tail of the step before.
const PAUSE: Duration = Duration::from_millis(20);

pub(crate) struct ActivitySteps {
    pid: Pid,
    times_kernels: bool,
    /// With each its place in the order of submission, which unlike CUPTI's own does not wrap.
    waiting: Vec<(i64, Activity)>,
    last_place: i64,
    /// Everything up to this place has been put in a step.
    placed: i64,
    unclaimed: Unclaimed,
    compute: Compute,
    kernels_of_last_steps: VecDeque<u64>,
    last_ready: Timestamp,
    /// The last copy had no device time, so `last_ready` is only when its work is known to have been going on.
    was_early: bool,
    /// Nor had the forward pass before that copy, which may have gone on for any time.
    was_blind: bool,
    flushed: Option<Timestamp>,
    dropped: bool,
    /// Records that ended before this may have been dropped.
    doubtful_until: Option<Timestamp>,
}

/// The work since the last step closed.
#[derive(Default)]
struct Compute {
    began: Option<Timestamp>,
    /// The last time at which it is known to have been going on.
    reached: Timestamp,
    last_graph: Option<Timestamp>,
    graphs: u64,
    kernels: u64,
    timed: Duration,
    untimed: bool,
    untimed_graph: bool,
}

impl ActivitySteps {
    pub(crate) fn new(pid: Pid, times_kernels: bool) -> Self {
        Self {
            pid,
            times_kernels,
            waiting: Vec::new(),
            last_place: 0,
            placed: i64::MIN,
            unclaimed: Unclaimed::default(),
            compute: Compute::default(),
            kernels_of_last_steps: VecDeque::new(),
            last_ready: Timestamp::default(),
            was_early: false,
            was_blind: false,
            flushed: None,
            dropped: false,
            doubtful_until: None,
        }
    }

    /// Every step that was ready by this time has been given out.
    pub(crate) fn flushed(&self) -> Option<Timestamp> {
        self.flushed
    }

    pub(crate) fn add(&mut self, mut activity: Activity) {
        activity.ran = activity.ran.filter(|ran| ran.start <= ran.end);
        if let Some(mut busy) = activity.ran {
            // A copy that has been submitted waits for nothing but the kernels before it.
            if !self.times_kernels && matches!(activity.work, Work::CopyToHost { .. }) {
                busy.start = busy.start.min(activity.submitted.unwrap_or(busy.start));
            }
            self.unclaimed.add(busy);
        }
        let ahead = activity.order.wrapping_sub(self.last_place as u32).cast_signed();
        self.last_place = self.last_place.wrapping_add(ahead.into());
        if self.waiting.len() == MAX_WAITING {
            self.dropped = true;
        } else if self.last_place > self.placed {
            self.waiting.push((self.last_place, activity));
        }
    }

    pub(crate) fn note_dropped(&mut self) {
        self.dropped = true;
    }

    /// The steps that have closed, now that all work that ended by `until` is known.
    pub(crate) fn flush(&mut self, until: Timestamp) -> Vec<Pass> {
        self.flushed = self.flushed.max(Some(until));
        if mem::take(&mut self.dropped) {
            self.doubtful_until = self.flushed;
        }
        self.waiting.sort_by_key(|&(place, _)| place);
        // Later work can end before an earlier copy on a side stream does, so only a copy vouches for what precedes it.
        let vouches = |(_, activity): &(i64, Activity)| match (activity.work, activity.ran) {
            (Work::CopyToHost { .. }, Some(ran)) => ran.end <= until,
            (_, Some(ran)) => ran.end + LONGEST_WAIT <= until,
            (_, None) => false,
        };
        let mut settled = self.waiting.iter().rposition(vouches).map_or(0, |last| last + 1);
        if self.waiting.len() == MAX_WAITING {
            settled = settled.max(MAX_WAITING / 2);
        }
        let settled: Vec<_> = self.waiting.drain(..settled).collect();
        self.placed = settled.last().map_or(self.placed, |&(place, _)| place);
        settled.into_iter().filter_map(|(_, activity)| self.place(activity)).collect()
    }

    /// The busy time of a rank that copies nothing to the host, and so has no steps of its own.
    pub(crate) fn claim_busy(&mut self, window: Interval) -> Option<Busy> {
        self.times_kernels.then(|| self.unclaimed.claim(window))
    }

    fn place(&mut self, activity: Activity) -> Option<Pass> {
        let Work::CopyToHost { bytes } = activity.work else {
            self.add_compute(activity);
            return None;
        };
        self.compute.reached = self.compute.reached.max(activity.ran.map(|ran| ran.start).unwrap_or_default());
        let closes = self.is_substantial();
        let compute = mem::take(&mut self.compute);
        if !closes {
            return None;
        }
        if self.kernels_of_last_steps.len() == 8 {
            self.kernels_of_last_steps.pop_front();
        }
        self.kernels_of_last_steps.push_back(compute.kernels);

        let ready = activity.ran.map_or(compute.reached, |ran| ran.end).max(self.last_ready);
        // The pass after one that was ready too early inherits the rest of its time.
        let (is_early, was_early) = (activity.ran.is_none(), mem::replace(&mut self.was_early, activity.ran.is_none()));
        let window = Interval { start: mem::replace(&mut self.last_ready, ready), end: ready };
        let doubtful = (is_early && was_early) || self.doubtful_until.is_some_and(|until| window.start < until);
        let untimed = doubtful || is_early || was_early || (compute.untimed && self.times_kernels);
        let was_blind = mem::replace(&mut self.was_blind, is_early && (compute.untimed_graph || compute.timed < BRIEF));
        let start_is_unseen = self.times_kernels && compute.untimed && compute.graphs == 0;
        // The copy waited for nothing but the work before it, so the graph that has no time ran until then.
        if let (true, Some(start), Some(ran)) = (compute.untimed_graph, activity.submitted, activity.ran) {
            self.unclaimed.add(Interval { start: start.min(ran.start), end: ran.start });
        }
        Some(Pass {
            pid: self.pid,
            source: StepSource::Cupti,
            began: compute.began.filter(|_| !(doubtful || was_blind || start_is_unseen)),
            batch_fixed: compute.last_graph.or(activity.submitted).unwrap_or(ready).min(ready),
            queued: activity.submitted,
            graphs: compute.graphs,
            ready,
            result_bytes: bytes,
            busy: self.unclaimed.claim(window),
            rest: if self.times_kernels && !untimed { Rest::Idle } else { Rest::Unseen },
            untimed,
            doubtful,
            led_by_newcomer: false,
        })
    }

    fn add_compute(&mut self, activity: Activity) {
        let start = activity.ran.map(|ran| ran.start).or(activity.submitted);
        if start.is_some_and(|start| start.since(self.compute.reached) > PAUSE) && !self.is_substantial() {
            self.compute.began = None;
        }
        let compute = &mut self.compute;
        compute.began = compute.began.into_iter().chain(start).min();
        compute.reached = compute.reached.max(activity.ran.map(|ran| ran.end).or(start).unwrap_or_default());
        compute.timed = compute.timed.saturating_add(activity.ran.map(Interval::length).unwrap_or_default());
        compute.untimed |= activity.ran.is_none();
        if let Work::Kernels { count } = activity.work {
            compute.kernels = compute.kernels.saturating_add(count.into());
        } else {
            compute.graphs += 1;
            compute.untimed_graph |= activity.ran.is_none();
            compute.last_graph = activity.submitted.or(start);
        }
    }

    /// Whether the compute so far could be a forward pass, and not just the sampling or stop check after one.
    fn is_substantial(&self) -> bool {
        let Compute { began, reached, graphs, kernels, timed, untimed, .. } = self.compute;
        let usual_kernels = self.kernels_of_last_steps.iter().copied().max().unwrap_or(0);
        let lasted = untimed && began.is_some_and(|began| reached.since(began) >= BRIEF);
        graphs > 0 || timed >= BRIEF || (kernels >= usual_kernels / 8 && (kernels >= FEW_KERNELS || lasted))
    }
}
