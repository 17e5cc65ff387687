//! What the CUPTI shim, the libcuda uprobes and NVML saw of a server's GPU work.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Pid, Timestamp};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuEvent {
    /// The process that drives the GPU, which is often not the one that writes the tokens.
    pub pid: Pid,
    pub kind: GpuEventKind,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GpuEventKind {
    /// The process's shim connected, and is tracing.
    ShimConnected {
        /// Whether kernels outside graphs have device times. At the light level they have none.
        times_kernels: bool,
    },
    /// The shim went away, or another profiler took its records.
    ShimLost,
    /// The process uses this GPU, named by its UUID.
    Device(Arc<str>),
    /// From the shim: late by up to a flush period, and in no order.
    Activity(Activity),
    /// From the shim: all activity that ended before this time has been delivered, or counted as dropped.
    Flushed(Timestamp),
    /// From the shim: records since the last flush were dropped.
    Dropped,
    /// From the uprobes: a call into libcuda, in each thread's order.
    Call(Call),
}

/// A piece of work on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Activity {
    pub work: Work,
    /// CUPTI's correlation id: the order of submission within the process. It has holes, and wraps.
    pub order: u32,
    /// Zero for kernels at the light level.
    pub stream: u32,
    /// When the host submitted it, where a launch callback saw that.
    pub submitted: Option<Timestamp>,
    /// Absent when CUPTI gave zero timestamps, and for kernels at the light level.
    pub ran: Option<Interval>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    /// A whole graph.
    Graph { id: u32 },
    /// Kernels, memsets and copies to or within the device, outside any graph. One activity may stand for several that
    /// ran back to back with no graph or copy to the host submitted between them; `order` is then the first's,
    /// and `ran` starts with the first and lasts as long as they were busy, so it can end a little before the last.
    Kernels { count: u32 },
    /// A copy from device to host, which is how a step's result leaves.
    CopyToHost { bytes: u64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interval {
    pub start: Timestamp,
    pub end: Timestamp,
}

impl Interval {
    pub fn length(self) -> Duration {
        self.end.since(self.start)
    }

    /// The shortest interval that holds both.
    pub(crate) fn joined(self, other: Self) -> Self {
        Self { start: self.start.min(other.start), end: self.end.max(other.end) }
    }

    pub(crate) fn instant(at: Timestamp) -> Self {
        Self { start: at, end: at }
    }
}

/// A call into libcuda. Streams, graphs and events are the process's own handles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Call {
    pub function: Function,
    pub entered: Timestamp,
    /// Known for the calls that wait.
    pub returned: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Function {
    GraphLaunch {
        graph: u64,
        stream: u64,
    },
    /// Queues a copy from device to host.
    CopyToHostAsync {
        bytes: u64,
        stream: u64,
    },
    /// Copies from device to host, and waits for it.
    CopyToHost {
        bytes: u64,
    },
    /// Queues a copy whose direction the call does not state.
    CopyAsync {
        stream: u64,
    },
    EventRecord {
        event: u64,
        stream: u64,
    },
    EventWait {
        event: u64,
    },
    StreamWait {
        stream: u64,
    },
    ContextWait,
    /// Until `EndCapture`, what is queued on the stream is recorded into a graph and not run.
    BeginCapture {
        stream: u64,
    },
    EndCapture {
        stream: u64,
    },
}

/// A GPU's energy counter, from NVML.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EnergyReading {
    pub at: Timestamp,
    /// The GPU's UUID.
    pub device: Arc<str>,
    /// Since the driver was loaded, so it can fall back to zero.
    pub millijoules: u64,
    /// The selected processes that have a context on this GPU.
    pub users: Vec<Pid>,
}
