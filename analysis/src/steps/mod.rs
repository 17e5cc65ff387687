//! Finds an engine's steps. Three sources give them in one shape, the [`Pass`]; docs/steps.md has the model.

mod activities;
mod busy;
mod calls;
mod recent;
mod waves;

use std::time::Duration;

pub(crate) use activities::ActivitySteps;
pub(crate) use busy::Busy;
pub(crate) use calls::CallSteps;
pub(crate) use recent::Recent;
pub(crate) use waves::{Waves, Write, WriteKind};

use crate::report::StepSource;
use crate::{Pid, Timestamp};

/// Stands in for the time between steps until two have been seen.
pub(crate) const FIRST_PACE: Duration = Duration::from_millis(20);

/// One process's pass over its batch. Tensor-parallel ranks each make one for the same step.
#[derive(Debug)]
pub(crate) struct Pass {
    pub(crate) pid: Pid,
    pub(crate) source: StepSource,
    /// When its work began, where the source sees that. The GPU was idle from the previous pass until then.
    pub(crate) began: Option<Timestamp>,
    /// A request that the server read after this is not in the batch.
    pub(crate) batch_fixed: Timestamp,
    /// When the host had launched all of it and asked for its result, where the source sees that.
    pub(crate) queued: Option<Timestamp>,
    pub(crate) graphs: u64,
    /// When its result reached the host.
    pub(crate) ready: Timestamp,
    pub(crate) result_bytes: u64,
    pub(crate) busy: Busy,
    pub(crate) rest: Rest,
    /// Device times are missing from its stretch of time, so `busy` may be too little and `ready` too early.
    pub(crate) untimed: bool,
    /// Other passes may have gone unseen before it, or it has nothing to be placed in time by.
    pub(crate) doubtful: bool,
    /// It is a wave that a stream's first output began.
    pub(crate) led_by_newcomer: bool,
}

/// What the GPU did in the part of a pass that is not known to be busy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rest {
    Idle,
    Unseen,
    /// Unseen too, but the host came late for a result that it had hardly to wait for.
    HostLate,
    /// Unseen too, since eager kernels were. The host was launching them or doing something else, but not waiting.
    HostBusy,
}
