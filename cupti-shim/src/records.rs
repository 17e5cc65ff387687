//! Reads CUPTI's activity records.
//!
//! Records grow with each version of CUPTI but their leading fields stay put. So fields are read one by one as
//! integers, at their offsets in cudarc's oldest usable layouts, and only CUPTI says where the next record starts.

use std::mem::offset_of;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::cupti::sys::CUpti_ActivityKind::*;
use cudarc::cupti::sys::CUpti_ActivityMemcpyKind::CUPTI_ACTIVITY_MEMCPY_KIND_DTOH;
use cudarc::cupti::sys::CUptiResult::CUPTI_ERROR_MAX_LIMIT_REACHED;
use cudarc::cupti::sys::{
    CUpti_ActivityGraphTrace2, CUpti_ActivityKernel9, CUpti_ActivityMemcpy5, CUpti_ActivityMemset4,
};
use tokenprobe_abi::shim::{Message, Work};

use crate::tracer::Tracer;

const GRAPH: u32 = CUPTI_ACTIVITY_KIND_GRAPH_TRACE as u32;
const KERNEL: u32 = CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL as u32;
const COPY: u32 = CUPTI_ACTIVITY_KIND_MEMCPY as u32;
const MEMSET: u32 = CUPTI_ACTIVITY_KIND_MEMSET as u32;

/// Where a kind of record has the fields that all four have.
struct Offsets {
    correlation: usize,
    stream: usize,
    start: usize,
    end: usize,
    device: usize,
    graph: usize,
}

macro_rules! offsets {
    ($record:ty) => {
        Offsets {
            correlation: offset_of!($record, correlationId),
            stream: offset_of!($record, streamId),
            start: offset_of!($record, start),
            end: offset_of!($record, end),
            device: offset_of!($record, deviceId),
            graph: offset_of!($record, graphId),
        }
    };
}

/// Queues a message for each record in a buffer.
///
/// # Safety
///
/// CUPTI has filled `valid` bytes of `buffer`.
pub(crate) unsafe fn read(tracer: &Tracer, buffer: *mut u8, valid: usize) {
    let mut record = ptr::null_mut();
    loop {
        // SAFETY: `record` is null or what the last call gave.
        let status = unsafe { (tracer.cupti.next_record)(buffer, valid, &mut record) };
        if status.check().is_err() {
            if !status.is(CUPTI_ERROR_MAX_LIMIT_REACHED) {
                // At least this record is lost; how many follow it cannot be known.
                tracer.dropped.fetch_add(1, Relaxed);
            }
            return;
        }
        // SAFETY: CUPTI has just said that it is a record.
        if let Some((message, device)) = unsafe { decode(record) } {
            tracer.devices.fetch_or(1_u64.unbounded_shl(device), Relaxed);
            tracer.send(message);
        }
    }
}

/// The record's message and device. `None` for a graph's node, and for a kind that somebody else enabled.
///
/// # Safety
///
/// `record` is a whole activity record.
unsafe fn decode(record: *const u8) -> Option<(Message, u32)> {
    // SAFETY: every record starts with its kind, which says what fields it has; each is read at its own size.
    unsafe {
        let kind: u32 = field(record, 0);
        let at = match kind {
            GRAPH => offsets!(CUpti_ActivityGraphTrace2),
            KERNEL => offsets!(CUpti_ActivityKernel9),
            COPY => offsets!(CUpti_ActivityMemcpy5),
            MEMSET => offsets!(CUpti_ActivityMemset4),
            _ => return None,
        };
        let direction = || field::<u8>(record, offset_of!(CUpti_ActivityMemcpy5, copyKind));
        let work = match (kind, field(record, at.graph)) {
            (GRAPH, id) => Work::Graph { id },
            (_, 1..) => return None,
            (COPY, _) if direction() == CUPTI_ACTIVITY_MEMCPY_KIND_DTOH as u8 => {
                Work::CopyToHost { bytes: field(record, offset_of!(CUpti_ActivityMemcpy5, bytes)) }
            }
            _ => Work::Kernel,
        };
        let message = Message::Ran {
            work,
            correlation: field(record, at.correlation),
            stream: field(record, at.stream),
            start: field(record, at.start),
            end: field(record, at.end),
        };
        Some((message, field(record, at.device)))
    }
}

/// # Safety
///
/// The structure has a `T` at that offset.
pub(crate) unsafe fn field<T>(structure: *const u8, offset: usize) -> T {
    // SAFETY: the caller's promise.
    unsafe { structure.add(offset).cast::<T>().read_unaligned() }
}
