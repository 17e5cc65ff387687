//! Activity records, and the rules by which their buffers go back to the client.

use std::collections::BTreeSet;
use std::sync::LazyLock;
use std::{ptr, slice};

use crate::layout::*;
use crate::link::{Kind, Work, clock, now, require};
use crate::{VERSION, setting};

pub(crate) type Request = extern "C" fn(buffer: &mut *mut u8, size: &mut usize, max_records: &mut usize);
pub(crate) type Complete = extern "C" fn(context: usize, stream: u32, buffer: *mut u8, size: usize, valid: usize);
pub(crate) type Clock = extern "C" fn() -> u64;

const LARGEST_RECORD: usize = 256;
/// Fills the fields that the double does not set, so that a read at a wrong offset shows.
const POISON: u8 = 0xa5;

static LATE_NANOS: LazyLock<u64> = LazyLock::new(|| setting("CUPTI_DOUBLE_LATE_MS").unwrap_or(0) * 1_000_000);
static UNTIMED_EVERY: LazyLock<u64> = LazyLock::new(|| setting("CUPTI_DOUBLE_UNTIMED_EVERY").unwrap_or(0));

struct Buffer {
    address: usize,
    size: usize,
    used: usize,
    records_left: usize,
    /// Zero where all threads share it.
    thread: libc::pthread_t,
    /// The kind of the record that is being made.
    prepared: Option<u32>,
    finished_at: u64,
    late_by: u64,
}

impl Buffer {
    fn is_full(&self) -> bool {
        self.records_left == 0 || self.size - self.used < LARGEST_RECORD
    }
}

/// A buffer on its way back, which happens outside the lock because the client calls CUPTI to read it.
pub(crate) struct Finished(Buffer, Complete);

impl Finished {
    pub(crate) fn deliver(self) {
        let Self(buffer, complete) = self;
        complete(0, 0, buffer.address as *mut u8, buffer.size, buffer.used);
    }
}

#[derive(Default)]
pub(crate) struct Activity {
    pub(crate) client: Option<(Request, Complete)>,
    pub(crate) clock: Option<Clock>,
    pub(crate) kinds: BTreeSet<u32>,
    disabled_once: bool,
    buffers: Vec<Buffer>,
    buffers_ever: u64,
    records_ever: u64,
}

impl Activity {
    pub(crate) fn enable(&mut self, kind: u32) {
        let known =
            [ACTIVITY_KIND_GRAPH_TRACE, ACTIVITY_KIND_CONCURRENT_KERNEL, ACTIVITY_KIND_MEMCPY, ACTIVITY_KIND_MEMSET];
        require(known.contains(&kind), "a kind that serialises kernels, or that the double does not have");
        require(self.client.is_some(), "a kind enabled before buffers were registered");
        require(!self.disabled_once, "a second tracing run, in which graphs get wrong correlation ids");
        require(kind != ACTIVITY_KIND_GRAPH_TRACE || *VERSION >= 24, "graph trace, which can crash before 12.6");
        self.kinds.insert(kind);
    }

    pub(crate) fn disable(&mut self, kind: u32) {
        self.disabled_once |= self.kinds.remove(&kind);
    }

    pub(crate) fn prepare(&mut self, kind: Kind, is_node: bool) {
        let kind = match kind {
            Kind::Graph => ACTIVITY_KIND_GRAPH_TRACE,
            Kind::Kernel => ACTIVITY_KIND_CONCURRENT_KERNEL,
            Kind::Memset => ACTIVITY_KIND_MEMSET,
            Kind::CopyToDevice | Kind::CopyToHost => ACTIVITY_KIND_MEMCPY,
        };
        if !self.kinds.contains(&kind) || (is_node && self.kinds.contains(&ACTIVITY_KIND_GRAPH_TRACE)) {
            return;
        }
        // SAFETY: it has no precondition.
        let thread = if *VERSION < 130_000 { 0 } else { unsafe { libc::pthread_self() } };
        let open = self.buffers.iter().rposition(|buffer| buffer.thread == thread && !buffer.is_full());
        let index = open.unwrap_or_else(|| self.request(thread));
        self.buffers[index].prepared = Some(kind);
    }

    fn request(&mut self, thread: libc::pthread_t) -> usize {
        let (request, _) = self.client.expect("a kind is enabled");
        let (mut start, mut size, mut max_records) = (ptr::null_mut(), 0, 0);
        request(&mut start, &mut size, &mut max_records);
        let address = start as usize;
        require(address != 0 && size >= LARGEST_RECORD, "a buffer request was declined");
        require(address.is_multiple_of(8), "a misaligned buffer");
        let apart = |held: &Buffer| held.address + held.size <= address || address + size <= held.address;
        require(self.buffers.iter().all(apart), "a buffer that CUPTI holds already");
        // SAFETY: the client has lent these bytes.
        unsafe { start.write_bytes(POISON, size) };
        self.buffers_ever += 1;
        let records_left = if max_records == 0 { usize::MAX } else { max_records };
        let late_by = self.buffers_ever % 2 * *LATE_NANOS;
        self.buffers.push(Buffer {
            address,
            size,
            used: 0,
            records_left,
            thread,
            prepared: None,
            finished_at: 0,
            late_by,
        });
        self.buffers.len() - 1
    }

    pub(crate) fn write(&mut self, work: &Work) {
        let offset = self.clock_offset();
        let mut buffers = self.buffers.iter_mut().rev();
        let Some((kind, buffer)) = buffers.find_map(|buffer| Some((buffer.prepared.take()?, buffer))) else { return };
        self.records_ever += 1;
        let untimed = self.records_ever.is_multiple_of(*UNTIMED_EVERY);
        let time = |nanos: u64| if untimed { 0 } else { nanos.wrapping_add(offset) };
        let copy_kind =
            if work.kind == Kind::CopyToHost { ACTIVITY_MEMCPY_KIND_DTOH } else { ACTIVITY_MEMCPY_KIND_HTOD };

        let layout = record(kind, *VERSION);
        // SAFETY: the buffer was not full, so the record fits.
        let bytes = unsafe { slice::from_raw_parts_mut((buffer.address + buffer.used) as *mut u8, layout.size) };
        let mut put = |at: usize, value: &[u8]| bytes[at..at + value.len()].copy_from_slice(value);
        put(0, &kind.to_ne_bytes());
        for &(field, at) in layout.fields {
            match field {
                "copyKind" => put(at, &[copy_kind as u8]),
                "bytes" => put(at, &work.bytes.to_ne_bytes()),
                "start" => put(at, &time(work.start).to_ne_bytes()),
                "end" => put(at, &time(work.end).to_ne_bytes()),
                "deviceId" => put(at, &0_u32.to_ne_bytes()),
                "streamId" => put(at, &work.stream.to_ne_bytes()),
                "correlationId" => put(at, &work.correlation.to_ne_bytes()),
                "graphId" => put(at, &work.graph.to_ne_bytes()),
                _ => unreachable!("{field} has no value"),
            }
        }
        buffer.used += layout.size;
        buffer.records_left -= 1;
        buffer.finished_at = buffer.finished_at.max(work.end + buffer.late_by);
    }

    /// Exactly zero if the client's clock is `CLOCK_MONOTONIC`, so that tests can compare times for equality.
    fn clock_offset(&self) -> u64 {
        let before = now();
        let theirs = self.clock.map_or_else(|| clock(libc::CLOCK_REALTIME), |theirs| theirs());
        if (before..=now()).contains(&theirs) { 0 } else { theirs.wrapping_sub(before) }
    }

    pub(crate) fn take_finished(&mut self, even_if_not_full: bool) -> Vec<Finished> {
        let Some((_, complete)) = self.client else { return Vec::new() };
        let now = now();
        let finished = self.buffers.extract_if(.., |buffer| {
            buffer.prepared.is_none() && buffer.finished_at <= now && (even_if_not_full || buffer.is_full())
        });
        finished.map(|buffer| Finished(buffer, complete)).collect()
    }

    pub(crate) fn take_over(&mut self) {
        extern "C" fn request(buffer: &mut *mut u8, size: &mut usize, _max_records: &mut usize) {
            *size = 65_536;
            // SAFETY: it has no precondition.
            *buffer = unsafe { libc::malloc(*size) }.cast();
        }
        extern "C" fn complete(_context: usize, _stream: u32, buffer: *mut u8, _size: usize, _valid: usize) {
            // SAFETY: only if the buffer came from malloc. NVIDIA's samples assume it, so a client must allow for it.
            unsafe { libc::free(buffer.cast()) }
        }
        self.client = Some((request, complete));
        self.clock = None;
    }
}
