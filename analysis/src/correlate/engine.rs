//! A process that drives a GPU, and the passes that its shim and the uprobes have found in it.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use super::PATIENCE;
use crate::gpu::{GpuEventKind, Interval};
use crate::report::StepSource;
use crate::steps::{ActivitySteps, Busy, CallSteps, Pass};
use crate::{Pid, Timestamp};

const MAX_DEVICES: usize = 64;
/// More than any engine runs in the time for which passes are kept.
const MAX_PASSES: usize = 8192;
/// A pass that no server took by this age, or that lies this far in the future, is dropped.
const KEPT: Duration = PATIENCE.saturating_mul(2);

pub(super) struct Engine {
    pub(super) pid: Pid,
    pub(super) devices: Vec<Arc<str>>,
    shim: Option<ActivitySteps>,
    times_kernels: bool,
    calls: CallSteps,
    from_shim: Passes,
    from_calls: Passes,
    last_tick: Timestamp,
    ended: bool,
}

#[derive(Default)]
struct Passes {
    waiting: VecDeque<Pass>,
    latest: Option<Timestamp>,
    /// The server has written tokens for which this source gave no steps.
    silent: bool,
}

impl Passes {
    fn extend(&mut self, passes: Vec<Pass>) {
        for pass in passes.into_iter().take(MAX_PASSES - self.waiting.len()) {
            (self.latest, self.silent) = (Some(pass.ready), false);
            self.waiting.push_back(pass);
        }
    }
}

impl Engine {
    pub(super) fn new(pid: Pid) -> Self {
        Self {
            pid,
            devices: Vec::new(),
            shim: None,
            times_kernels: false,
            calls: CallSteps::new(pid),
            from_shim: Passes::default(),
            from_calls: Passes::default(),
            last_tick: Timestamp::default(),
            ended: false,
        }
    }

    pub(super) fn handle(&mut self, event: &GpuEventKind) {
        match (event, &mut self.shim) {
            (&GpuEventKind::ShimConnected { times_kernels }, shim) => {
                *shim = Some(ActivitySteps::new(self.pid, times_kernels));
                (self.times_kernels, self.from_shim.silent) = (times_kernels, false);
            }
            (GpuEventKind::ShimLost, shim) => *shim = None,
            (GpuEventKind::Device(uuid), _) => self.uses(uuid),
            (GpuEventKind::Call(call), _) => self.calls.add(*call),
            (GpuEventKind::Activity(activity), Some(shim)) => shim.add(*activity),
            (GpuEventKind::Dropped, Some(shim)) => shim.note_dropped(),
            (GpuEventKind::Flushed(until), Some(shim)) => self.from_shim.extend(shim.flush(*until)),
            (GpuEventKind::Activity(_) | GpuEventKind::Dropped | GpuEventKind::Flushed(_), None) => {}
        }
    }

    pub(super) fn uses(&mut self, device: &Arc<str>) {
        if self.devices.len() < MAX_DEVICES && !self.devices.contains(device) {
            self.devices.push(device.clone());
        }
    }

    pub(super) fn end(&mut self) {
        self.ended = true;
    }

    pub(super) fn advance(&mut self, now: Timestamp) {
        self.from_calls.extend(self.calls.take_passes(now));
        // Ticks can be seconds apart on a starved machine, and a pass is only nobody's once it has been on offer.
        let offered = mem::replace(&mut self.last_tick, now);
        // While the agent is behind with the probes' ring, `now` is too, and the shim's records are far ahead of it.
        let latest = now.max(self.shim.as_ref().and_then(ActivitySteps::flushed).unwrap_or_default());
        for waiting in [&mut self.from_shim.waiting, &mut self.from_calls.waiting] {
            while waiting.pop_front_if(|pass| pass.ready + KEPT < offered).is_some() {}
            while waiting.pop_back_if(|pass| pass.ready > latest + KEPT).is_some() {}
        }
    }

    /// The time up to which it has given all its passes from this source, if that source works for it.
    pub(super) fn complete_until(&self, source: StepSource, now: Timestamp) -> Option<Timestamp> {
        match (source, &self.shim) {
            (StepSource::Cupti, Some(shim)) if !self.from_shim.silent => Some(shim.flushed().unwrap_or_default()),
            (StepSource::Cupti, _) => self.from_shim.waiting.back().map(|pass| pass.ready),
            (StepSource::Uprobes, _) => self.from_calls.latest.filter(|_| !self.from_calls.silent).and(Some(now)),
            (StepSource::Wire, _) => None,
        }
    }

    /// Takes the passes of `source` that were ready by `until`. Those of the other source are the same steps again.
    pub(super) fn take_passes(&mut self, source: StepSource, until: Timestamp, taken: &mut Vec<Pass>) {
        for waiting in [&mut self.from_shim.waiting, &mut self.from_calls.waiting] {
            let due = waiting.partition_point(|pass| pass.ready <= until);
            taken.extend(waiting.drain(..due).filter(|pass| pass.source == source));
        }
    }

    /// Passes `source` over until it gives a step again.
    pub(super) fn silence(&mut self, source: StepSource) {
        self.from_shim.silent |= source == StepSource::Cupti;
        self.from_calls.silent |= source == StepSource::Uprobes;
    }

    /// Whether every kernel of one of its passes has a device time.
    pub(super) fn times(&self, pass: &Pass) -> bool {
        pass.source == StepSource::Cupti && self.times_kernels
    }

    /// Its busy time in another rank's step, if it copies no results and so has no passes of its own.
    pub(super) fn busy_as_follower(&mut self, window: Interval) -> Option<Busy> {
        let copies = self.from_shim.latest.is_some_and(|latest| latest >= window.start);
        self.shim.as_mut().filter(|_| !copies)?.claim_busy(window)
    }

    pub(super) fn is_idle(&self) -> bool {
        !self.ended && self.has_nothing()
    }

    pub(super) fn is_over(&self) -> bool {
        self.ended && self.has_nothing()
    }

    fn has_nothing(&self) -> bool {
        self.calls.is_empty() && self.from_shim.waiting.is_empty() && self.from_calls.waiting.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::{Activity, Work};

    #[test]
    fn passes_wait_for_an_agent_that_falls_far_behind_and_catches_up_at_once() {
        let now = Timestamp::from_nanos(1);
        let ran = Interval { start: now + KEPT * 2, end: now + KEPT * 3 };
        let mut engine = Engine::new(Pid(1));
        engine.handle(&GpuEventKind::ShimConnected { times_kernels: true });
        for (order, work) in [(1, Work::Graph { id: 1 }), (2, Work::CopyToHost { bytes: 8 })] {
            engine.handle(&GpuEventKind::Activity(Activity {
                work,
                order,
                stream: 7,
                submitted: None,
                ran: Some(ran),
            }));
        }
        engine.handle(&GpuEventKind::Flushed(ran.end));
        engine.advance(now);
        engine.advance(now + KEPT * 5);

        let mut passes = Vec::new();
        engine.take_passes(StepSource::Cupti, ran.end, &mut passes);
        assert_eq!(passes.len(), 1);
    }
}
