//! Finds an engine's steps. Three sources give them in one shape, the [`Pass`]; docs/steps.md has the model.

mod activities;
mod busy;
mod calls;
mod recent;
mod waves;

pub(crate) use activities::ActivitySteps;
pub(crate) use busy::Busy;
pub(crate) use calls::CallSteps;
pub(crate) use recent::Recent;
pub(crate) use waves::{Waves, Write, WriteKind};

use crate::report::StepSource;
use crate::{Pid, Timestamp};

/// One process's pass over its batch. Tensor-parallel ranks each make one for the same step.
#[derive(Debug)]
pub(crate) struct Pass {
    pub(crate) pid: Pid,
    pub(crate) source: StepSource,
    /// When its work began, where the source sees that. The GPU was idle from the previous pass until then.
    pub(crate) began: Option<Timestamp>,
    /// A request that the server read after this is not in the batch.
    pub(crate) batch_fixed: Timestamp,
    /// When its result reached the host.
    pub(crate) ready: Timestamp,
    pub(crate) result_bytes: u64,
    pub(crate) busy: Busy,
    pub(crate) rest: Rest,
    /// Records are missing, so `ready` may be wrong, or other passes may have gone unseen before it.
    pub(crate) doubtful: bool,
}

/// What the GPU did in the part of a pass that is not known to be busy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rest {
    Idle,
    Unseen,
    /// Unseen too, but the host came late for a result that it had hardly to wait for.
    HostLate,
}
