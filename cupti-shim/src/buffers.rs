//! The buffers that CUPTI writes its records into.
//!
//! Each comes from `malloc`, because a profiler that takes over is handed those that are out, and may free them.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tokenprobe_abi::shim::Passive;

use crate::tracer::Tracer;
use crate::{clock, host, records};

const BUFFER_BYTES: usize = 32 * 1024;
/// 16 MiB at most, allocated as needed: 65,000 records, which is many times what the driver lets a process queue.
const MAX_BUFFERS: usize = 512;
/// A buffer is not waited for once CUPTI has returned one that it took this much later.
const OVERDUE: u64 = 2 * clock::SECOND;

#[derive(Default)]
pub(crate) struct Pool(Mutex<Buffers>);

#[derive(Default)]
struct Buffers {
    free: Vec<usize>,
    /// Oldest first.
    lent: Vec<Loan>,
    /// When the newest of the buffers that have come back was lent.
    newest_returned: u64,
}

struct Loan {
    address: usize,
    at: u64,
    records: usize,
    written_off: bool,
}

impl Pool {
    pub(crate) fn oldest_loan(&self) -> Option<u64> {
        self.lock().lent.iter().find(|loan| !loan.written_off).map(|loan| loan.at)
    }

    /// Stops waiting for overdue buffers, and says how many there were. One kernel that never ends would otherwise hold
    /// the watermark back for ever.
    pub(crate) fn write_off_overdue(&self) -> u64 {
        let Buffers { lent, newest_returned, .. } = &mut *self.lock();
        let mut overdue = 0;
        for loan in lent.iter_mut().filter(|loan| !loan.written_off && loan.at + OVERDUE < *newest_returned) {
            loan.written_off = true;
            overdue += 1;
        }
        overdue
    }

    /// The most records that the buffers which are out could take.
    pub(crate) fn room(&self) -> usize {
        self.lock().lent.iter().map(|loan| loan.records).sum()
    }

    /// An address, and how many records CUPTI may put there.
    fn lend(&self) -> (usize, usize) {
        let mut buffers = self.lock();
        if buffers.lent.len() >= MAX_BUFFERS {
            // Declining can crash CUPTI, and so can sharing a buffer. The way out is to stop it recording.
            host::go_passive(Passive::BuffersExhausted);
        }
        // With work always in flight a buffer comes back only once it is full, so a slow trickle gets small ones.
        let records = 16 << (buffers.lent.len() / 4).min(3);
        let address = buffers.free.pop().unwrap_or_else(allocate);
        if address != 0 {
            buffers.lent.push(Loan { address, at: clock::now(), records, written_off: false });
        }
        (address, records)
    }

    fn has_lent(&self, address: usize) -> bool {
        self.lock().lent.iter().any(|loan| loan.address == address)
    }

    fn take_back(&self, address: usize) {
        let mut buffers = self.lock();
        let lent_at = buffers.lent.extract_if(.., |loan| loan.address == address).map(|loan| loan.at).max();
        buffers.newest_returned = buffers.newest_returned.max(lent_at.unwrap_or(0));
        if host::passive().is_none() {
            buffers.free.push(address);
        } else {
            // SAFETY: it came from `allocate`, and CUPTI has given it up.
            unsafe { libc::free(address as *mut _) };
        }
    }

    fn lock(&self) -> MutexGuard<'_, Buffers> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn allocate() -> usize {
    // SAFETY: it has no precondition, and aligns to 16 bytes where CUPTI needs 8.
    unsafe { libc::malloc(BUFFER_BYTES) as usize }
}

pub(crate) unsafe extern "C" fn on_requested(buffer: *mut *mut u8, size: *mut usize, max_records: *mut usize) {
    let mut loan = None;
    host::contain_panic(|| {
        if let Some(tracer) = Tracer::get().filter(|_| host::is_owner()) {
            loan = Some(tracer.pool.lend());
            tracer.launches.answered();
        }
    });
    let (address, records) = loan.unwrap_or_else(|| (allocate(), 0));
    // SAFETY: CUPTI passes three places to write to.
    unsafe { (*buffer, *size, *max_records) = (address as *mut u8, BUFFER_BYTES, records) };
}

pub(crate) unsafe extern "C" fn on_completed(
    _context: usize,
    _stream: u32,
    buffer: *mut u8,
    _size: usize,
    valid: usize,
) {
    host::contain_panic(|| {
        // Somebody else's buffer is neither read nor freed.
        let Some(tracer) = Tracer::get().filter(|tracer| host::is_owner() && tracer.pool.has_lent(buffer as usize))
        else {
            return;
        };
        if tracer.is_listening() {
            // SAFETY: CUPTI has filled that many bytes, and the buffer is not lent again before `take_back`.
            host::unless_exiting(|| unsafe { records::read(tracer, buffer, valid) });
        }
        // Only now, so that no watermark overtakes these records.
        tracer.pool.take_back(buffer as usize);
        tracer.launches.answered();
    });
}
