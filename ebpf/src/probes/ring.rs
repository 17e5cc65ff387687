//! The way out of the kernel: one ring buffer, and a counter for each kind of loss.

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{PerCpuArray, RingBuf};
use tokenprobe_abi::ring::{Loss, RING_BYTES};

#[map]
pub(super) static RING: RingBuf = RingBuf::with_byte_size(RING_BYTES, 0);

#[map]
static LOSSES: PerCpuArray<u64> = PerCpuArray::with_max_entries(Loss::ALL.len() as u32, 0);

#[inline(always)]
pub(super) fn count(loss: Loss) {
    if let Some(counter) = LOSSES.get_ptr_mut(loss as u32) {
        // SAFETY: this CPU's own slot.
        unsafe { *counter += 1 };
    }
}

/// How many bytes wait for the agent.
#[inline(always)]
pub(super) fn fill() -> u32 {
    RING.query(BPF_RB_AVAIL_DATA.into()) as u32
}

/// Records carry their own time, so the agent may sleep; waking it costs the server more than the whole probe.
#[inline(always)]
pub(super) fn wake_if_filling(fill: u32) -> u64 {
    if fill > RING_BYTES / 8 { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP }.into()
}

#[inline(always)]
pub(super) fn send<T>(record: &T) {
    output(record, wake_if_filling(fill()));
}

#[inline(always)]
pub(super) fn send_and_wake<T>(record: &T) {
    output(record, BPF_RB_FORCE_WAKEUP.into());
}

#[inline(always)]
fn output<T>(record: &T, flags: u64) {
    if RING.output::<T>(record, flags).is_err() {
        count(Loss::RingFull);
    }
}
