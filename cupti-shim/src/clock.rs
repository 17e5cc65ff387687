//! `CLOCK_MONOTONIC`, which the agent's probes read too.

use std::fs;

pub(crate) const SECOND: u64 = 1_000_000_000;

/// Also CUPTI's timestamp callback.
pub(crate) extern "C" fn now() -> u64 {
    read(libc::CLOCK_MONOTONIC)
}

/// The processor time that the calling thread has used.
pub(crate) fn thread_time() -> u64 {
    read(libc::CLOCK_THREAD_CPUTIME_ID)
}

fn read(clock: libc::clockid_t) -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is writable.
    unsafe { libc::clock_gettime(clock, &raw mut time) };
    time.tv_sec.cast_unsigned().wrapping_mul(SECOND).wrapping_add(time.tv_nsec.cast_unsigned())
}

/// How far a time namespace puts this process ahead of the host. `None` where the kernel has no such namespaces.
pub(crate) fn offset() -> Option<i64> {
    let offsets = fs::read_to_string("/proc/self/timens_offsets").ok()?;
    let mut numbers = offsets.lines().find_map(|line| line.strip_prefix("monotonic"))?.split_whitespace();
    let mut next = || numbers.next()?.parse::<i64>().ok();
    next()?.checked_mul(SECOND.cast_signed())?.checked_add(next()?)
}
