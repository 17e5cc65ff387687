//! `--gpu uprobes`.
//!
//! Hooks: libcuda's graph launch, copy, event and wait functions, attached to each selected process by its PID. Only
//! the waits have a return probe. Kernel launches have no probe: an eager step makes a thousand of them.

use aya_ebpf::helpers::bpf_probe_read_user;
use aya_ebpf::macros::{map, uprobe, uretprobe};
use aya_ebpf::maps::HashMap;
use aya_ebpf::programs::{ProbeContext, RetProbeContext};
use tokenprobe_abi::ring::{CudaHook, CudaRecord, Loss, RecordKind};

use super::kernel::{current_pid, current_thread, now};
use super::libc::{cookie, first_args};
use super::ring;
use super::selection::Scope;

#[map]
static WAITS: HashMap<u32, CudaRecord> = HashMap::with_max_entries(1024, 0);

#[inline(always)]
pub(super) fn forget(thread: u32) {
    let _ = WAITS.remove(thread);
}

#[uprobe]
fn cuda_entered(context: ProbeContext) -> u32 {
    if Scope::of_current().is_none() {
        return 0;
    }
    // SAFETY: the hook is eight plain bytes.
    let hook: CudaHook = unsafe { core::mem::transmute(cookie(&context)) };
    let mut record = CudaRecord {
        kind: RecordKind::CudaCall as u8,
        function: hook.function,
        padding: [0; 6],
        pid: current_pid(),
        thread: current_thread(),
        entered: now(),
        returned: 0,
        args: first_args(&context),
    };
    if hook.last_argument >= 8 {
        record.args[3] = late_arg(&context, hook.last_argument.into());
    }
    if hook.waits == 0 {
        ring::send(&record);
    } else if WAITS.insert(record.thread, record, 0).is_err() {
        ring::count(Loss::TooManyCalls);
    }
    0
}

#[uretprobe]
fn cuda_returned(_: RetProbeContext) -> u32 {
    // SAFETY: only this thread changes its own entry.
    if let Some(record) = unsafe { WAITS.get(current_thread()) } {
        ring::send(&CudaRecord { returned: now(), ..*record });
        forget(current_thread());
    }
    0
}

/// Six arguments have registers, and the rest lie above the return address.
#[cfg(bpf_target_arch = "x86_64")]
#[inline(always)]
fn late_arg(context: &ProbeContext, position: u64) -> u64 {
    // SAFETY: the registers are the program's context, and the helper checks the address.
    unsafe { bpf_probe_read_user(((*context.regs).rsp + 8 * (position - 6)) as *const u64) }.unwrap_or(0)
}

/// Eight arguments have registers, and the rest lie at the top of the stack.
#[cfg(bpf_target_arch = "aarch64")]
#[inline(always)]
fn late_arg(context: &ProbeContext, position: u64) -> u64 {
    if position == 8 {
        return context.arg(7).unwrap_or(0);
    }
    // SAFETY: the registers are the program's context, and the helper checks the address.
    unsafe { bpf_probe_read_user(((*context.regs).sp + 8 * (position - 9)) as *const u64) }.unwrap_or(0)
}
