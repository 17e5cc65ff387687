//! What the libcuda double tells the CUPTI double, in place of the real pair's private interface.

use std::time::Duration;

/// The driver functions that CUPTI can watch, with their callback ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::VariantArray)]
#[expect(non_camel_case_types, reason = "they are NVIDIA's names")]
#[repr(u32)]
pub enum Api {
    cuCtxSynchronize = 17,
    cuEventCreate = 118,
    cuEventRecord = 119,
    cuEventSynchronize = 121,
    cuStreamCreate = 124,
    cuStreamSynchronize = 126,
    cuMemsetD8Async = 216,
    cuMemcpyHtoDAsync_v2 = 277,
    cuMemcpyDtoH_v2 = 278,
    cuMemcpyDtoHAsync_v2 = 279,
    cuStreamWaitEvent = 295,
    cuMemcpyAsync = 306,
    cuLaunchKernel = 307,
    cuMemcpyDtoH_v2_ptds = 398,
    cuMemcpyAsync_ptsz = 418,
    cuMemcpyHtoDAsync_v2_ptsz = 421,
    cuMemcpyDtoHAsync_v2_ptsz = 422,
    cuMemsetD8Async_ptsz = 428,
    cuStreamWaitEvent_ptsz = 436,
    cuStreamSynchronize_ptsz = 440,
    cuEventRecord_ptsz = 441,
    cuLaunchKernel_ptsz = 442,
    cuLaunchCooperativeKernel = 477,
    cuLaunchCooperativeKernel_ptsz = 478,
    cuStreamEndCapture = 497,
    cuStreamEndCapture_ptsz = 498,
    cuGraphLaunch = 514,
    cuGraphLaunch_ptsz = 515,
    cuStreamBeginCapture_v2 = 539,
    cuStreamBeginCapture_v2_ptsz = 540,
    cuEventRecordWithFlags = 587,
    cuEventRecordWithFlags_ptsz = 588,
    cuGraphInstantiateWithFlags = 643,
    cuLaunchKernelEx = 652,
    cuLaunchKernelEx_ptsz = 653,
    cuMemcpyBatchAsync_v2 = 796,
    cuMemcpyBatchAsync_v2_ptsz = 797,
    cuCtxSynchronize_v2 = 800,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Kind {
    Graph,
    Kernel,
    Memset,
    CopyToDevice,
    CopyToHost,
}

/// A piece of work, with its true times on `CLOCK_MONOTONIC`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Work {
    pub kind: Kind,
    pub correlation: u32,
    pub stream: u32,
    /// The graph that this is, or is a node of; zero for neither.
    pub graph: u32,
    pub bytes: u64,
    pub start: u64,
    pub end: u64,
}

/// Handed to `cudaDoubleAttach`.
#[repr(C)]
pub struct Hooks {
    /// On entry to a function, and on exit with its result.
    pub call: extern "C" fn(api: Api, correlation: u32, result: Option<&i32>),
    /// Before work is given its times, as CUPTI makes room for a record before the launch.
    pub prepare: extern "C" fn(kind: Kind, is_node: bool),
    /// After `prepare`. A graph's nodes follow the graph.
    pub work: extern "C" fn(work: &Work),
}

pub fn clock(id: libc::clockid_t) -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is writable.
    unsafe { libc::clock_gettime(id, &raw mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32).as_nanos() as u64
}

pub fn now() -> u64 {
    clock(libc::CLOCK_MONOTONIC)
}

/// What the real library would punish now and then, a double punishes always.
pub fn require(rule_was_kept: bool, misuse: &str) {
    if !rule_was_kept {
        eprintln!("misuse of CUDA or CUPTI: {misuse}");
        std::process::abort();
    }
}
