//! Proves on a child of the agent's own that return probes cannot kill a server.
//!
//! From Linux 6.11 a return probe makes a syscall of its own, and until that was exempted from seccomp, a container's
//! filter would deny it and the process died. Distributions backport both changes, so the version does not tell.

use std::io::{self, Read};
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, ensure};
use nix::sys::prctl;
use tokenprobe_analysis::Pid;

use super::Library;
use crate::probes::{Probes, Uprobe};

const SYS_URETPROBE: u32 = 335;

pub(crate) fn prove_return_probes_safe(probes: &mut Probes) -> Result<()> {
    let libraries = Library::mapped_by(Pid(std::process::id()))?;
    let found =
        libraries.iter().find_map(|library| Some((library.file(), library.offset_of(sing as *const () as u64)?)));
    let (executable, offset) = found.context("cannot find the agent's own code")?;

    let mut canary = Command::new("/proc/self/exe").arg("canary").stdin(Stdio::piped()).spawn()?;
    let link = probes.attach_uprobe(Uprobe::LibcReturned, Pid(canary.id()), &executable, offset, 0);
    // Waiting closes its input, at which it goes on.
    let status = canary.wait()?;
    link.context("cannot attach a uprobe, which takes CAP_SYS_ADMIN and a kernel with CONFIG_UPROBE_EVENTS")?;
    ensure!(
        status.success(),
        "on this kernel a return probe kills a process that has a seccomp filter: update the kernel"
    );
    Ok(())
}

/// The child's side.
pub(crate) fn main() -> Result<ExitCode> {
    io::stdin().read_to_end(&mut Vec::new())?;
    prctl::set_dumpable(false)?;
    prctl::set_no_new_privs()?;

    let instruction =
        |code: u32, skip_if_false, k| libc::sock_filter { code: code as u16, jt: 0, jf: skip_if_false, k };
    let mut filter = [
        instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        instruction(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, SYS_URETPROBE),
        instruction(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_KILL_PROCESS),
        instruction(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the kernel copies the program, which is valid for the call.
    nix::errno::Errno::result(unsafe {
        libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program)
    })?;

    std::hint::black_box(sing as fn() -> u32)();
    Ok(ExitCode::SUCCESS)
}

#[inline(never)]
fn sing() -> u32 {
    std::hint::black_box(SYS_URETPROBE)
}
