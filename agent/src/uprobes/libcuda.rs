//! `--gpu uprobes`: the libcuda functions that show where a step ends, and what their arguments mean.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use aya::programs::uprobe::UProbeLink;
use tokenprobe_abi::ring::{CudaHook, CudaRecord};
use tokenprobe_analysis::gpu::{Call, Function, GpuEvent, GpuEventKind};
use tokenprobe_analysis::{Pid, Timestamp};

use super::Library;
use crate::probes::{Probes, Uprobe};

pub(crate) const NAMES: &[&str] = &["libcuda.so"];

/// The handles that stand for a default stream.
const NULL_STREAM: u64 = 0;
const LEGACY_STREAM: u64 = 1;
const PER_THREAD_STREAM: u64 = 2;

/// Set in a hook's number for the variants in which the null stream is the thread's own.
const PER_THREAD_VARIANT: u8 = 0x80;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
enum Hook {
    GraphLaunch,
    CopyToHostAsync,
    CopyToHost,
    CopyAsync,
    EventRecord,
    EventWait,
    StreamWait,
    ContextWait,
    BeginCapture,
    EndCapture,
}

/// Each variant of a function has an address of its own, and which one a program gets depends on how it was built.
fn hook_of(symbol: &str) -> Option<CudaHook> {
    let per_thread = symbol.strip_suffix("_ptsz").or_else(|| symbol.strip_suffix("_ptds"));
    let name = per_thread.unwrap_or(symbol);
    let hook = match name {
        "cuGraphLaunch" => Hook::GraphLaunch,
        "cuMemcpyDtoHAsync_v2" => Hook::CopyToHostAsync,
        "cuMemcpyDtoH_v2" => Hook::CopyToHost,
        "cuMemcpyAsync" | "cuMemcpyBatchAsync" | "cuMemcpyBatchAsync_v2" => Hook::CopyAsync,
        "cuEventRecord" | "cuEventRecordWithFlags" => Hook::EventRecord,
        "cuEventSynchronize" => Hook::EventWait,
        "cuStreamSynchronize" => Hook::StreamWait,
        "cuCtxSynchronize" | "cuCtxSynchronize_v2" => Hook::ContextWait,
        "cuStreamBeginCapture" | "cuStreamBeginCapture_v2" | "cuStreamBeginCaptureToGraph" => Hook::BeginCapture,
        "cuStreamEndCapture" => Hook::EndCapture,
        _ => return None,
    };
    Some(CudaHook {
        function: hook as u8 | per_thread.map_or(0, |_| PER_THREAD_VARIANT),
        waits: matches!(hook, Hook::CopyToHost | Hook::EventWait | Hook::StreamWait | Hook::ContextWait).into(),
        last_argument: match name {
            "cuMemcpyBatchAsync" => 9,
            "cuMemcpyBatchAsync_v2" => 8,
            _ => 4,
        },
        padding: [0; 5],
    })
}

/// What there is to probe in this library, by file offset.
pub(crate) fn hooks(libcuda: &Library) -> Result<BTreeMap<u64, CudaHook>> {
    let hooks = libcuda.functions(hook_of)?;
    ensure!(!hooks.is_empty(), "it exports none of the driver's functions");
    Ok(hooks)
}

pub(super) fn attach(probes: &mut Probes, pid: Pid, libcuda: &Library) -> Result<Vec<UProbeLink>> {
    let file = libcuda.file();
    let mut links = Vec::new();
    for (offset, hook) in hooks(libcuda)? {
        let entry = probes.attach_uprobe(Uprobe::CudaEntered, pid, &file, offset, zerocopy::transmute!(hook))?;
        // A return probe comes after its entry probe and goes before it. Alone, it would end a wait that was entered
        // before the probes last stood down, and report one that lasted all that while.
        if hook.waits != 0 {
            links.push(probes.attach_uprobe(Uprobe::CudaReturned, pid, &file, offset, 0)?);
        }
        links.push(entry);
    }
    Ok(links)
}

pub(crate) fn decode(record: &CudaRecord) -> Option<GpuEvent> {
    // One name for each stream: 0 for the legacy one, and the thread's id, which is no address, for a thread's own.
    let stream = |handle| match handle {
        NULL_STREAM if record.function & PER_THREAD_VARIANT != 0 => record.thread.into(),
        PER_THREAD_STREAM => record.thread.into(),
        LEGACY_STREAM => NULL_STREAM,
        handle => handle,
    };
    let [first, second, third, last] = record.args;
    let function = match Hook::from_repr(record.function & !PER_THREAD_VARIANT)? {
        Hook::GraphLaunch => Function::GraphLaunch { graph: first, stream: stream(second) },
        Hook::CopyToHostAsync => Function::CopyToHostAsync { bytes: third, stream: stream(last) },
        Hook::CopyToHost => Function::CopyToHost { bytes: third },
        Hook::CopyAsync => Function::CopyAsync { stream: stream(last) },
        Hook::EventRecord => Function::EventRecord { event: first, stream: stream(second) },
        Hook::EventWait => Function::EventWait { event: first },
        Hook::StreamWait => Function::StreamWait { stream: stream(first) },
        Hook::ContextWait => Function::ContextWait,
        Hook::BeginCapture => Function::BeginCapture { stream: stream(first) },
        Hook::EndCapture => Function::EndCapture { stream: stream(first) },
    };
    let returned = (record.returned != 0).then(|| Timestamp::from_nanos(record.returned));
    let call = Call { function, entered: Timestamp::from_nanos(record.entered), returned };
    Some(GpuEvent { pid: Pid(record.pid), kind: GpuEventKind::Call(call) })
}
