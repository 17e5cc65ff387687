//! `--capture uprobes`: libc's socket calls.

use std::collections::BTreeSet;
use std::fs;

use anyhow::Result;
use aya::programs::uprobe::UProbeLink;
use tokenprobe_abi::maps::{Call, PendingCall, Signature};
use tokenprobe_analysis::Pid;

use super::Library;
use crate::probes::{Plain, Probes, Table, Uprobe};
use crate::target::proc;

/// Before glibc 2.34, libpthread has copies of its own of these functions.
pub(crate) const NAMES: &[&str] = &["libc.so", "libc-2.", "libpthread", "ld-musl-"];

fn signature_of(function: &str) -> Option<Signature> {
    Some(match function {
        "read" => Signature::READ,
        "readv" => Signature::READV,
        "recv" | "recvfrom" => Signature::RECVFROM,
        "recvmsg" => Signature::RECVMSG,
        "write" => Signature::WRITE,
        "writev" => Signature::WRITEV,
        "send" | "sendto" => Signature::SENDTO,
        "sendmsg" => Signature::SENDMSG,
        _ => return None,
    })
}

pub(super) fn attach(probes: &mut Probes, pid: Pid, libc: &Library) -> Result<Vec<UProbeLink>> {
    let mut links = Vec::new();
    for (offset, signature) in libc.functions(signature_of)? {
        // The return first, so that no call is entered and never left.
        for uprobe in [Uprobe::LibcReturned, Uprobe::LibcEntered] {
            links.push(probes.attach_uprobe(uprobe, pid, &libc.file(), offset, signature.0)?);
        }
    }
    Ok(links)
}

/// Reads that were already blocked when the uprobes went in, as on an idle keep-alive connection of a threaded
/// server. No entry probe saw them, so the agent enters them itself and probes the place where they will go on.
pub(super) struct BlockedReads {
    calls: Table<u32, Plain<PendingCall>>,
    watches: Vec<Watch>,
}

struct Watch {
    threads: Vec<u32>,
    _links: Vec<UProbeLink>,
}

impl BlockedReads {
    pub(super) fn new(probes: &mut Probes) -> Result<Self> {
        Ok(Self { calls: probes.take_map("CALLS")?, watches: Vec::new() })
    }

    pub(super) fn adopt(&mut self, probes: &mut Probes, pid: Pid, libc: &Library) -> Result<()> {
        let blocked_in_libc = |thread| {
            let (call, resumes_at) = blocked_read(pid, thread)?;
            Some((thread, call, libc.offset_of(resumes_at)?))
        };
        let threads = proc(pid)?.tasks()?.flatten().map(|task| task.tid.cast_unsigned());
        let blocked: Vec<_> = threads.filter_map(blocked_in_libc).collect();
        let offsets: BTreeSet<_> = blocked.iter().map(|&(.., offset)| offset).collect();
        let links =
            offsets.into_iter().map(|offset| probes.attach_uprobe(Uprobe::LibcResumed, pid, &libc.file(), offset, 0));
        let mut watch = Watch { threads: Vec::new(), _links: links.collect::<Result<_>>()? };

        for (thread, call, _) in blocked {
            // This fails for a thread whose call an entry probe did see.
            let entry = Plain(PendingCall::of(call));
            if self.calls.insert(thread, entry, BPF_NOEXIST).is_ok() {
                watch.threads.push(thread);
                if blocked_read(pid, thread).is_none_or(|(now, _)| now.args != call.args) && self.is_waiting(thread) {
                    let _ = self.calls.remove(&thread);
                }
            }
        }
        self.watches.push(watch);
        Ok(())
    }

    /// Removes the extra probes whose threads have all returned.
    pub(super) fn prune(&mut self) {
        let mut watches = std::mem::take(&mut self.watches);
        watches.retain(|watch| watch.threads.iter().any(|&thread| self.is_waiting(thread)));
        self.watches = watches;
    }

    fn is_waiting(&self, thread: u32) -> bool {
        self.calls.get(&thread, 0).is_ok_and(|Plain(pending)| pending.entered == 0)
    }
}

const BPF_NOEXIST: u64 = 1;

/// The read of a socket in which the thread sleeps, and the address at which it will go on.
fn blocked_read(pid: Pid, thread: u32) -> Option<(Call, u64)> {
    // The number in decimal; then six arguments, the stack pointer and the program counter in hex.
    let line = fs::read_to_string(format!("/proc/{pid}/task/{thread}/syscall")).ok()?;
    let (number, rest) = line.trim_end().split_once(' ')?;
    let signature = Signature::of_reading_syscall(number.parse().ok()?)?;
    let words: Vec<_> =
        rest.split(' ').filter_map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok()).collect();
    let call = Call { signature, args: *words.first_chunk()? };
    let file = fs::read_link(format!("/proc/{pid}/fd/{}", call.descriptor())).ok()?;
    file.to_str()?.starts_with("socket:").then_some((call, *words.last()?))
}
