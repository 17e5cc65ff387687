//! Probes that are no longer wanted.
//!
//! Taking one off waits for the kernel's grace periods, and a libcuda has dozens. So they go one at a time between
//! other work, and a process that needs its probes does not wait for all those of one that has ended.

use std::collections::VecDeque;

use aya::programs::uprobe::UProbeLink;
use tokenprobe_analysis::Pid;

/// Each holds descriptors open, so past this many the other work waits after all.
const MAX_SPENT: usize = 256;

#[derive(Default)]
pub(super) struct Spent(VecDeque<(Pid, UProbeLink)>);

impl Spent {
    pub(super) fn add(&mut self, pid: Pid, links: Vec<UProbeLink>) {
        self.0.extend(links.into_iter().map(|link| (pid, link)));
        self.0.drain(..self.0.len().saturating_sub(MAX_SPENT));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Takes the oldest off, and names its process if that has no other.
    pub(super) fn detach_one(&mut self) -> Option<Pid> {
        let (pid, _) = self.0.pop_front()?;
        self.0.iter().all(|(other, _)| *other != pid).then_some(pid)
    }

    /// Before a process is probed anew, or its calls would be seen twice.
    pub(super) fn detach_from(&mut self, pid: Pid) {
        self.0.retain(|(other, _)| *other != pid);
    }
}
