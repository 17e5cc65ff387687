//! What is probed in one process, and what ought to be.

use std::time::{Duration, Instant};

use aya::programs::uprobe::UProbeLink;
use tokenprobe_analysis::Pid;

use super::tls::{self, Unread};
use super::{Library, Wanted, libc, libcuda};
use crate::target::listeners;

/// A child has its parent's libraries and sockets until it runs another program, which most do at once.
const INFANCY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Libc,
    Libcuda,
    Tls,
}

/// A file that has been dealt with.
pub(super) struct ProbedFile {
    pub(super) kind: Kind,
    pub(super) library: Library,
    /// Empty if it has nothing to probe, and absent if attaching failed.
    pub(super) links: Option<Vec<UProbeLink>>,
}

#[derive(Default)]
pub(super) struct Probed {
    /// The size of its code when its libraries were last listed, which is much cheaper to read than the list.
    pub(super) code_kib: Option<u64>,
    pub(super) has_shim: bool,
    /// Unknown until asked. Only servers get TLS probes, which would slow a download of weights for nothing.
    pub(super) listens: Option<bool>,
    /// Its TLS connections that have gone unread and are yet to be counted, and whether there ever was one.
    pub(super) unread: u64,
    pub(super) had_unread: bool,
    pub(super) told: Option<Unread>,
    /// When it was first seen, unless it was there before the agent.
    appeared: Option<Instant>,
    pub(super) files: Vec<ProbedFile>,
}

impl Probed {
    pub(super) fn newcomer() -> Self {
        Self { appeared: Some(Instant::now()), ..Self::default() }
    }

    /// The files that it has mapped and that are yet to be probed.
    pub(super) fn wanting(&mut self, pid: Pid, wanted: Wanted) -> Vec<(Kind, Library)> {
        let is_infant = self.appeared.is_some_and(|at| at.elapsed() < INFANCY);
        if is_infant {
            self.code_kib = None;
        }
        let libcuda = wanted.libcuda && !is_infant && !self.has_shim;
        let listens = || !listeners::of_processes([pid]).is_empty();
        let tls = wanted.tls && !is_infant && (self.had_unread || *self.listens.get_or_insert_with(listens));

        let kind_of = |library: &Library| match () {
            () if library.is_called(libc::NAMES) => wanted.libc.then_some(Kind::Libc),
            () if library.is_called(libcuda::NAMES) => libcuda.then_some(Kind::Libcuda),
            () => (tls && (self.had_unread || tls::is_likely(library))).then_some(Kind::Tls),
        };
        let mut new = Library::mapped_by(pid).unwrap_or_default();
        new.dedup_by_key(|library| library.identity);
        new.retain(|library| self.files.iter().all(|file| file.library.identity != library.identity));
        new.into_iter().filter_map(|library| Some((kind_of(&library)?, library))).collect()
    }

    pub(super) fn why_unread(&self, wanted: Wanted) -> Unread {
        let mut tls = self.files.iter().filter(|file| file.kind == Kind::Tls).map(|file| &file.links);
        match () {
            () if !wanted.tls => Unread::SwitchedOff,
            () if tls.clone().any(Option::is_none) => Unread::NotAttached,
            () if tls.all(|links| links.as_ref().is_some_and(Vec::is_empty)) => Unread::NoSymbols,
            () => Unread::NotPaired,
        }
    }
}
