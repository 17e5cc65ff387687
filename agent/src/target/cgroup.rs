//! A cgroup of the v2 hierarchy, wherever that is mounted.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};
use procfs::process::Process;
use tokenprobe_analysis::Pid;

use super::TargetError;

#[derive(Clone, Debug)]
pub(crate) struct Cgroup {
    pub(super) id: u64,
    folder: PathBuf,
}

impl Cgroup {
    /// Takes its folder, or its name as `/proc/PID/cgroup` gives it.
    pub(super) fn open(path: &Path) -> Result<Self, TargetError> {
        let by_name = mount_point()?.join(path.strip_prefix("/").unwrap_or(path));
        let is_cgroup = |folder: &PathBuf| {
            folder.is_dir() && statfs(folder).is_ok_and(|mounted| mounted.filesystem_type() == CGROUP2_SUPER_MAGIC)
        };
        // An empty variable must not select the root, and with it the whole machine.
        let folder = [path.to_owned(), by_name].into_iter().find(is_cgroup).filter(|_| !path.as_os_str().is_empty());
        let folder = folder.ok_or_else(|| TargetError::NoSuchCgroup(path.to_owned()))?;
        Ok(Self { id: fs::metadata(&folder)?.ino(), folder })
    }

    /// The processes in it and below it.
    pub(super) fn members(&self) -> Vec<Pid> {
        let mut members = Vec::new();
        let mut folders = vec![self.folder.clone()];
        // A cgroup may vanish at any moment, and then has no members.
        while let Some(folder) = folders.pop() {
            let listed = fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
            members.extend(listed.lines().filter_map(|pid| pid.parse().ok()).map(Pid));
            let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
            folders.extend(
                entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path()),
            );
        }
        members
    }
}

pub(crate) fn mount_point() -> Result<PathBuf, TargetError> {
    let mut mounts = Process::myself()?.mountinfo()?.into_iter();
    mounts.find(|mount| mount.fs_type == "cgroup2").map(|mount| mount.mount_point).ok_or(TargetError::NoCgroupV2)
}
