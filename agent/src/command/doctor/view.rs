//! Files and variables as another process sees them, which may be from inside a container and as another user.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};

use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use nix::sys::statvfs::{FsFlags, fstatvfs};
use tokenprobe_analysis::Pid;

use crate::target::proc;

pub(super) const READ: u32 = 0o4;
pub(super) const WRITE: u32 = 0o2;
const SEARCH: u32 = 0o1;

pub(super) struct View {
    root: File,
    folder: PathBuf,
    user: u32,
    groups: Vec<u32>,
    /// Its own first. A worker that sets its title, as vLLM's do, wipes what `/proc` shows of its variables.
    inherits_from: [Pid; 2],
}

/// A file that was found, and not opened for reading or writing.
pub(super) struct Found(OwnedFd);

impl View {
    pub(super) fn of(pid: Pid, ancestor: Pid) -> anyhow::Result<Self> {
        let process = proc(pid)?;
        let status = process.status()?;
        Ok(Self {
            root: File::open(format!("/proc/{pid}/root"))?,
            folder: process.cwd()?,
            user: status.fuid,
            groups: status.groups.into_iter().chain([status.fgid]).collect(),
            inherits_from: [pid, ancestor],
        })
    }

    pub(super) fn variable(&self, name: &str) -> Option<OsString> {
        let of = |&pid| proc(pid).ok()?.environ().ok()?.remove(OsStr::new(name));
        self.inherits_from.iter().find_map(of).filter(|value| !value.is_empty())
    }

    pub(super) fn find(&self, path: &Path) -> io::Result<Found> {
        // Otherwise a link such as /var/run would lead out of the container.
        let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC).resolve(ResolveFlag::RESOLVE_IN_ROOT);
        Ok(Found(openat2(&self.root, &self.folder.join(path), how)?))
    }

    /// The file, or a folder on the way to it, whose mode denies the process this access.
    pub(super) fn obstacle(&self, path: &Path, access: u32) -> Option<PathBuf> {
        let needs = std::iter::once(access).chain(std::iter::repeat(SEARCH));
        let denies = |&(step, access): &(&Path, u32)| {
            self.find(step).and_then(|found| found.metadata()).is_ok_and(|file| self.rights(&file) & access == 0)
        };
        self.folder.join(path).ancestors().zip(needs).find(denies).map(|(step, _)| step.to_owned())
    }

    fn rights(&self, file: &Metadata) -> u32 {
        match self.user {
            0 => READ | WRITE | SEARCH,
            user if user == file.uid() => file.mode() >> 6,
            _ if self.groups.contains(&file.gid()) => file.mode() >> 3,
            _ => file.mode(),
        }
    }
}

impl Found {
    pub(super) fn is_on_noexec_mount(&self) -> bool {
        fstatvfs(&self.0).is_ok_and(|mount| mount.flags().contains(FsFlags::ST_NOEXEC))
    }

    pub(super) fn is_listened_on(&self) -> bool {
        is_listened_on(&self.path())
    }

    fn metadata(&self) -> io::Result<Metadata> {
        fs::metadata(self.path())
    }

    fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }
}

/// The kernel turns a socket of the wrong type away from a live listener, which never hears of it.
pub(super) fn is_listened_on(socket: &Path) -> bool {
    let attempt = UnixDatagram::unbound().and_then(|probe| probe.connect(socket));
    attempt.is_err_and(|error| error.raw_os_error() == Some(libc::EPROTOTYPE))
}
