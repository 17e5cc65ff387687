//! Keeps uprobes on the libraries of the selected processes, as these fork, exec and load more.
//!
//! It has a thread of its own, because attaching and detaching wait for the kernel's grace periods.

pub(crate) mod canary;
pub(crate) mod libc;
pub(crate) mod libcuda;
mod library;
mod spent;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use aya::programs::uprobe::UProbeLink;
pub(crate) use library::Library;
use tokenprobe_analysis::Pid;
use tracing::{debug, info, warn};

use self::libc::BlockedReads;
use self::spent::Spent;
use crate::losses::{LossCounter, Losses, Stage};
use crate::probes::Probes;
use crate::target::{Selection, proc};

/// No hook tells of a `dlopen`, so the processes are looked at this often, and more often just after an exec.
const SLOWEST_LOOK: Duration = Duration::from_millis(250);
const FASTEST_LOOK: Duration = Duration::from_millis(2);
/// A child has its parent's libcuda until it runs another program, which most do at once. No GPU work starts this soon.
const INFANCY: Duration = Duration::from_millis(100);

/// Which libraries to probe.
#[derive(Clone, Copy)]
pub(crate) struct Wanted {
    pub(crate) libc: bool,
    pub(crate) libcuda: bool,
}

/// What the pipeline has learnt of a process.
pub(crate) enum News {
    Changed(Pid),
    Ended(Pid),
    /// While a shim traces the process, the uprobes on its libcuda would cost time and add nothing.
    Shim {
        pid: Pid,
        tracing: bool,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Libc,
    Libcuda,
}

#[derive(Default)]
struct Probed {
    /// The size of its code when its libraries were last listed, which is much cheaper to read than the list.
    code_kib: Option<u64>,
    has_shim: bool,
    /// When it was first seen, unless it was there before the agent.
    appeared: Option<Instant>,
    libraries: Vec<(Kind, Library, Vec<UProbeLink>)>,
}

impl Probed {
    fn newcomer() -> Self {
        Self { appeared: Some(Instant::now()), ..Self::default() }
    }
}

pub(crate) struct Uprobes {
    probes: Probes,
    selection: Arc<Selection>,
    wanted: Wanted,
    processes: BTreeMap<Pid, Probed>,
    spent: Spent,
    blocked_reads: BlockedReads,
    return_probes: Option<Result<()>>,
    failures: LossCounter,
}

impl Uprobes {
    /// Attaches to the processes that are selected now.
    pub(crate) fn attach(
        mut probes: Probes,
        selection: Arc<Selection>,
        wanted: Wanted,
        losses: &Losses,
    ) -> Result<Self> {
        let mut uprobes = Self {
            blocked_reads: BlockedReads::new(&mut probes)?,
            probes,
            selection,
            wanted,
            processes: BTreeMap::new(),
            spent: Spent::default(),
            return_probes: None,
            failures: losses.counter(Stage::Capture, "uprobe_not_attached"),
        };
        if wanted.libc {
            uprobes.check_return_probes().context("cannot use --capture uprobes; leave it out to capture syscalls")?;
        }
        uprobes.look(Probed::default);
        if wanted.libc && !uprobes.processes.is_empty() && uprobes.processes.values().all(|it| it.libraries.is_empty())
        {
            warn!("no selected process has a libc to probe; a Go or static server needs --capture syscalls");
        }
        Ok(uprobes)
    }

    /// Follows the processes, and keeps every probe attached, until the sender is dropped.
    pub(crate) fn follow(self) -> std::io::Result<SyncSender<News>> {
        let (sender, news) = mpsc::sync_channel(4096);
        std::thread::Builder::new().name("uprobes".into()).spawn(move || self.run(&news))?;
        Ok(sender)
    }

    fn run(mut self, news: &Receiver<News>) {
        let mut pause = SLOWEST_LOOK;
        loop {
            pause = match news.recv_timeout(if self.spent.is_empty() { pause } else { Duration::ZERO }) {
                Ok(first) => {
                    std::iter::once(first).chain(news.try_iter()).for_each(|item| self.hear(item));
                    FASTEST_LOOK
                }
                Err(RecvTimeoutError::Timeout) => (pause * 2).min(SLOWEST_LOOK),
                Err(RecvTimeoutError::Disconnected) => return,
            };
            self.look(Probed::newcomer);
            if let Some(pid) = self.spent.detach_one()
                && self.processes.get(&pid).is_some_and(|process| process.has_shim)
            {
                info!("took the probes off libcuda in process {pid}, whose shim traces");
            }
        }
    }

    fn hear(&mut self, news: News) {
        match news {
            News::Changed(pid) => self.processes.entry(pid).or_insert_with(Probed::newcomer).code_kib = None,
            News::Ended(pid) => self.processes.remove(&pid).into_iter().for_each(|process| self.forget(pid, process)),
            News::Shim { pid, tracing } => {
                let process = self.processes.entry(pid).or_insert_with(Probed::newcomer);
                (process.has_shim, process.code_kib) = (tracing, None);
            }
        }
    }

    fn forget(&mut self, pid: Pid, process: Probed) {
        process.libraries.into_iter().for_each(|(_, _, links)| self.spent.add(pid, links));
    }

    fn look(&mut self, unknown: fn() -> Probed) {
        if !self.wanted.libc && !self.wanted.libcuda {
            return self.processes.clear();
        }
        let mut before = std::mem::take(&mut self.processes);
        for pid in self.selection.pids() {
            let Ok(status) = proc(pid).and_then(|process| process.status()) else { continue };
            let mut process = before.remove(&pid).unwrap_or_else(unknown);
            if process.code_kib != status.vmlib {
                process.code_kib = status.vmlib;
                self.update(pid, &mut process);
            }
            self.processes.insert(pid, process);
        }
        before.into_iter().for_each(|(pid, process)| self.forget(pid, process));
        self.blocked_reads.prune();
    }

    fn update(&mut self, pid: Pid, process: &mut Probed) {
        let kind_of = |library: &Library| match () {
            () if self.wanted.libc && library.is_called(libc::NAMES) => Some(Kind::Libc),
            () if self.wanted.libcuda && !process.has_shim && library.is_called(libcuda::NAMES) => Some(Kind::Libcuda),
            () => None,
        };
        let mapped = Library::mapped_by(pid).unwrap_or_default();
        let wanted: Vec<_> = mapped.into_iter().filter_map(|library| Some((kind_of(&library)?, library))).collect();

        // Probes stay through an exec: they belong to the file, which the new program may be about to map again.
        let idle = process.libraries.extract_if(.., |(kind, ..)| *kind == Kind::Libcuda && process.has_shim);
        idle.for_each(|(_, _, links)| self.spent.add(pid, links));
        for (kind, library) in wanted {
            if process.libraries.iter().any(|(_, known, _)| known.identity == library.identity) {
                continue;
            }
            if kind == Kind::Libcuda && process.appeared.is_some_and(|at| at.elapsed() < INFANCY) {
                process.code_kib = None;
                continue;
            }
            self.spent.detach_from(pid);
            match self.attach_to(kind, pid, &library) {
                Ok(links) => process.libraries.push((kind, library, links)),
                // The process ended or ran another program meanwhile.
                Err(_) if !library.is_still_mapped() => process.code_kib = None,
                Err(error) => {
                    warn!("cannot probe {:?} in process {pid}: {error:#}", library.path);
                    self.failures.add(1);
                    process.libraries.push((kind, library, Vec::new()));
                }
            }
        }
    }

    fn attach_to(&mut self, kind: Kind, pid: Pid, library: &Library) -> Result<Vec<UProbeLink>> {
        self.check_return_probes()?;
        let links = match kind {
            Kind::Libc => {
                let links = libc::attach(&mut self.probes, pid, library)?;
                self.blocked_reads.adopt(&mut self.probes, pid, library)?;
                debug!("probing {:?} in process {pid}", library.path);
                links
            }
            Kind::Libcuda => {
                let links = libcuda::attach(&mut self.probes, pid, library)?;
                info!("probing {:?} in process {pid}", library.path);
                links
            }
        };
        Ok(links)
    }

    fn check_return_probes(&mut self) -> Result<()> {
        let proof = self.return_probes.get_or_insert_with(|| canary::prove_return_probes_safe(&mut self.probes));
        proof.as_ref().copied().map_err(|error| anyhow!("{error:#}"))
    }
}
