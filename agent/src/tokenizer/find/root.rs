//! Reading files under a root that a server controls, as a process that may read anything.

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use tokenprobe_analysis::Pid;

pub(super) struct Root {
    /// Absent for the agent's own, where the operator chose the path.
    folder: Option<File>,
    working_folder: PathBuf,
}

impl Root {
    pub(super) fn own() -> Self {
        Self { folder: None, working_folder: PathBuf::new() }
    }

    pub(super) fn of_process(pid: Pid) -> io::Result<Self> {
        let (root, cwd) = (format!("/proc/{pid}/root"), std::fs::read_link(format!("/proc/{pid}/cwd"))?);
        // After a chroot both links begin with the path of the new root.
        let inside = cwd.strip_prefix(std::fs::read_link(&root)?).unwrap_or(&cwd);
        Self::at(Path::new(&root), inside)
    }

    pub(super) fn at(root: &Path, working_folder: &Path) -> io::Result<Self> {
        Ok(Self { folder: Some(File::open(root)?), working_folder: working_folder.into() })
    }

    pub(super) fn is_folder(&self, path: &Path) -> bool {
        self.metadata(path).is_ok_and(|metadata| metadata.is_dir())
    }

    pub(super) fn metadata(&self, path: &Path) -> io::Result<Metadata> {
        self.locate(path)?.metadata()
    }

    /// `None` if there is no such file.
    pub(super) fn read(&self, path: &Path, limit: u64) -> Result<Option<String>> {
        let name = path.file_name().unwrap_or_default().display();
        let place = match self.locate(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            place => place.with_context(|| format!("cannot open {name}"))?,
        };
        let metadata = place.metadata()?;
        ensure!(metadata.is_file(), "{name} is not a regular file");
        ensure!(metadata.len() <= limit, "{name} is larger than the limit of {} MiB", limit >> 20);

        // No further than its stated size, which is zero for the files of /proc that block or have side effects.
        let mut bytes = Vec::new();
        File::open(format!("/proc/self/fd/{}", place.as_raw_fd()))
            .and_then(|file| file.take(metadata.len()).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {name}"))?;
        let text = String::from_utf8(bytes).map_err(|_| anyhow!("{name} is not UTF-8 text"))?;
        Ok(Some(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text)))
    }

    /// Finds a file without opening it, which for a device or a FIFO would be an act.
    fn locate(&self, path: &Path) -> io::Result<File> {
        let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC);
        let place = match &self.folder {
            Some(root) => {
                let confined = how.resolve(ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS);
                openat2(root, &self.working_folder.join(path), confined)
            }
            None => nix::fcntl::open(path, OFlag::O_PATH | OFlag::O_CLOEXEC, nix::sys::stat::Mode::empty()),
        };
        Ok(place?.into())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn no_path_or_link_leads_out_of_the_root() {
        let outside = tempfile::tempdir().unwrap();
        let (inside, secret) = (outside.path().join("root"), outside.path().join("secret"));
        fs::create_dir_all(inside.join("srv")).unwrap();
        fs::write(&secret, "outside").unwrap();
        fs::write(inside.join("blob"), "\u{feff}inside").unwrap();
        for (link, target) in
            [("absolute", &*secret), ("relative", "../../secret".as_ref()), ("good", "/blob".as_ref())]
        {
            symlink(target, inside.join("srv").join(link)).unwrap();
        }

        let root = Root::at(&inside, Path::new("/srv")).unwrap();
        let read = |path: &str| root.read(Path::new(path), 1 << 20).unwrap();
        assert_eq!(["absolute", "relative", "../../secret", secret.to_str().unwrap()].map(read), [const { None }; 4]);
        assert_eq!(["good", "/srv/good", "../blob"].map(read), [(); 3].map(|()| Some("inside".into())));
    }

    #[test]
    fn only_a_regular_file_of_text_within_the_limit_is_read() {
        let folder = tempfile::tempdir().unwrap();
        nix::unistd::mkfifo(&folder.path().join("fifo"), nix::sys::stat::Mode::S_IRWXU).unwrap();
        File::create(folder.path().join("huge")).unwrap().set_len(1 << 40).unwrap();
        fs::write(folder.path().join("binary"), [0xff, 0xfe]).unwrap();

        let root = Root::at(folder.path(), Path::new("/")).unwrap();
        assert_eq!(
            ["fifo", "huge", "binary"].map(|name| root.read(Path::new(name), 1 << 20).unwrap_err().to_string()),
            ["fifo is not a regular file", "huge is larger than the limit of 1 MiB", "binary is not UTF-8 text"]
        );
    }
}
