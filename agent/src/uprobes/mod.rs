//! Keeps uprobes on the libraries of the selected processes, as these fork, exec and load more.
//!
//! It has a thread of its own, because attaching and detaching wait for the kernel's grace periods.

pub(crate) mod canary;
pub(crate) mod libc;
pub(crate) mod libcuda;
mod library;
mod process;
mod spent;
pub(crate) mod tls;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use aya::programs::uprobe::UProbeLink;
pub(crate) use library::Library;
use strum::VariantArray;
use tokenprobe_analysis::Pid;
use tracing::{debug, info, warn};

use self::libc::BlockedReads;
use self::process::{Kind, Probed, ProbedFile};
use self::spent::Spent;
use self::tls::{Hooks, Unread};
use crate::losses::{LossCounter, Losses, Stage};
use crate::probes::Probes;
use crate::target::{Selection, proc};

/// No hook tells of a `dlopen`, so the processes are looked at this often, and more often just after an exec.
const SLOWEST_LOOK: Duration = Duration::from_millis(250);
const FASTEST_LOOK: Duration = Duration::from_millis(2);

/// Which libraries to probe.
#[derive(Clone, Copy)]
pub(crate) struct Wanted {
    pub(crate) libc: bool,
    pub(crate) libcuda: bool,
    pub(crate) tls: bool,
}

/// What the pipeline has learnt of a process.
pub(crate) enum News {
    Changed(Pid),
    Ended(Pid),
    TlsUnread(Pid),
    /// While a shim traces the process, the uprobes on its libcuda would cost time and add nothing.
    Shim {
        pid: Pid,
        tracing: bool,
    },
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
    unread: BTreeMap<Unread, LossCounter>,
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
            unread: Unread::VARIANTS.iter().map(|&why| (why, losses.counter(Stage::Tls, why.into()))).collect(),
        };
        if wanted.libc {
            uprobes.check_return_probes().context("cannot use --capture uprobes; leave it out to capture syscalls")?;
        }
        uprobes.look(Probed::default);
        let mut files = uprobes.processes.values().flat_map(|process| &process.files);
        if wanted.libc && !uprobes.processes.is_empty() && files.all(|file| file.kind != Kind::Libc) {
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
            News::Changed(pid) => {
                let process = self.processes.entry(pid).or_insert_with(Probed::newcomer);
                (process.listens, process.code_kib) = (None, None);
            }
            News::TlsUnread(pid) => {
                let process = self.processes.entry(pid).or_default();
                process.code_kib = process.code_kib.filter(|_| process.had_unread);
                (process.unread, process.had_unread) = (process.unread + 1, true);
            }
            News::Ended(pid) => self.processes.remove(&pid).into_iter().for_each(|process| self.forget(pid, process)),
            News::Shim { pid, tracing } => {
                let process = self.processes.entry(pid).or_insert_with(Probed::newcomer);
                (process.has_shim, process.code_kib) = (tracing, None);
            }
        }
    }

    fn forget(&mut self, pid: Pid, mut process: Probed) {
        self.count_unread(pid, &mut process);
        process.files.into_iter().filter_map(|file| file.links).for_each(|links| self.spent.add(pid, links));
    }

    fn count_unread(&self, pid: Pid, process: &mut Probed) {
        if process.unread == 0 {
            return;
        }
        let why = process.why_unread(self.wanted);
        if process.told.replace(why) != Some(why) {
            warn!("cannot read a TLS connection of process {pid}: {why}");
        }
        self.unread[&why].add(std::mem::take(&mut process.unread));
    }

    fn look(&mut self, unknown: fn() -> Probed) {
        let mut before = std::mem::take(&mut self.processes);
        for pid in self.selection.pids() {
            let Ok(status) = proc(pid).and_then(|process| process.status()) else { continue };
            let mut process = before.remove(&pid).unwrap_or_else(unknown);
            if process.code_kib != status.vmlib {
                process.code_kib = status.vmlib;
                self.update(pid, &mut process);
            }
            self.count_unread(pid, &mut process);
            self.processes.insert(pid, process);
        }
        before.into_iter().for_each(|(pid, process)| self.forget(pid, process));
        self.blocked_reads.prune();
    }

    fn update(&mut self, pid: Pid, process: &mut Probed) {
        // Probes stay through an exec: they belong to the file, which the new program may be about to map again.
        let idle = process.files.extract_if(.., |file| file.kind == Kind::Libcuda && process.has_shim);
        idle.filter_map(|file| file.links).for_each(|links| self.spent.add(pid, links));
        for (kind, library) in process.wanting(pid, self.wanted) {
            match self.attach_to(kind, pid, &library) {
                Ok(links) => process.files.push(ProbedFile { kind, library, links: Some(links) }),
                // The process ended or ran another program meanwhile.
                Err(_) if !library.is_still_mapped() => process.code_kib = None,
                // Most servers do no TLS, and work without the privileges that looking for it takes.
                Err(error) if kind == Kind::Tls && !process.had_unread => debug!("{:?}: {error:#}", library.path),
                Err(error) => {
                    warn!("cannot probe {:?} in process {pid}: {error:#}", library.path);
                    self.failures.add(1);
                    process.files.push(ProbedFile { kind, library, links: None });
                }
            }
        }
    }

    fn attach_to(&mut self, kind: Kind, pid: Pid, library: &Library) -> Result<Vec<UProbeLink>> {
        let links = match kind {
            Kind::Libc => {
                self.prepare(pid, true)?;
                let links = libc::attach(&mut self.probes, pid, library)?;
                self.blocked_reads.adopt(&mut self.probes, pid, library)?;
                debug!("probing {:?} in process {pid}", library.path);
                links
            }
            Kind::Libcuda => {
                self.prepare(pid, true)?;
                let links = libcuda::attach(&mut self.probes, pid, library)?;
                info!("probing {:?} in process {pid}", library.path);
                links
            }
            Kind::Tls => {
                let Some(hooks) = Hooks::find(library)? else { return Ok(Vec::new()) };
                self.prepare(pid, hooks.has_return_probes())?;
                let links = hooks.attach(&mut self.probes, pid, library)?;
                info!("probing {} in process {pid}, in {:?}", hooks.library, library.path);
                links
            }
        };
        Ok(links)
    }

    fn prepare(&mut self, pid: Pid, for_return_probes: bool) -> Result<()> {
        self.spent.detach_from(pid);
        if for_return_probes { self.check_return_probes() } else { Ok(()) }
    }

    fn check_return_probes(&mut self) -> Result<()> {
        let proof = self.return_probes.get_or_insert_with(|| canary::prove_return_probes_safe(&mut self.probes));
        proof.as_ref().copied().map_err(|error| anyhow!("{error:#}"))
    }
}
