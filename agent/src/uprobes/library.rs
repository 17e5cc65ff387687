//! A file that a process has mapped as code, and where its functions lie in it.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result};
use object::{Object, ObjectSection, ObjectSegment, ObjectSymbol, ReadCache};
use procfs::process::{MMPermissions, MMapPath};
use tokenprobe_analysis::Pid;

use crate::target::proc;

#[derive(Clone, Debug)]
pub(crate) struct Library {
    /// As the process knows it, which inside a container means nothing here.
    pub(crate) path: PathBuf,
    /// Device and inode.
    pub(super) identity: ((i32, i32), u64),
    pid: Pid,
    addresses: Range<u64>,
    file_offset: u64,
}

impl Library {
    pub(crate) fn mapped_by(pid: Pid) -> procfs::ProcResult<Vec<Self>> {
        let code = proc(pid)?.maps()?.into_iter().filter(|map| map.perms.contains(MMPermissions::EXECUTE));
        let libraries = code.filter_map(|map| match map.pathname {
            MMapPath::Path(path) => {
                let (identity, addresses) = ((map.dev, map.inode), map.address.0..map.address.1);
                Some(Self { path, identity, pid, addresses, file_offset: map.offset })
            }
            _ => None,
        });
        Ok(libraries.collect())
    }

    pub(crate) fn is_called(&self, prefixes: &[&str]) -> bool {
        let name = self.path.file_name().unwrap_or_default().to_string_lossy();
        prefixes.iter().any(|prefix| name.starts_with(prefix))
    }

    pub(super) fn is_still_mapped(&self) -> bool {
        Self::mapped_by(self.pid).unwrap_or_default().iter().any(|mapped| mapped.addresses == self.addresses)
    }

    /// The very file that is mapped, even from another mount namespace or after an upgrade has replaced it.
    pub(super) fn file(&self) -> PathBuf {
        format!("/proc/{}/map_files/{:x}-{:x}", self.pid, self.addresses.start, self.addresses.end).into()
    }

    /// Where an address of the process lies in the file.
    pub(super) fn offset_of(&self, address: u64) -> Option<u64> {
        self.addresses.contains(&address).then(|| address - self.addresses.start + self.file_offset)
    }

    pub(super) fn is_executable(&self) -> bool {
        proc(self.pid).and_then(|process| process.exe()).is_ok_and(|path| path == self.path)
    }

    pub(super) fn open(&self) -> Result<ReadCache<File>> {
        Ok(ReadCache::new(File::open(self.file()).context("cannot open it, which takes CAP_SYS_ADMIN")?))
    }

    /// Whether a symbol may have this name, which is much quicker to tell than by going through them.
    pub(super) fn mentions(&self, name: &str) -> Result<bool> {
        let file = self.open()?;
        // A JIT's code is mapped from files too.
        let Ok(elf) = object::File::parse(&file) else { return Ok(false) };
        let mut tables = [".dynstr", ".strtab"].into_iter().filter_map(|table| elf.section_by_name(table)?.data().ok());
        Ok(tables.any(|names| memchr::memmem::find(names, name.as_bytes()).is_some()))
    }

    /// The file offsets of the functions, exported or not, that `wanted` gives a value for. Aliases appear once.
    pub(super) fn functions<T>(&self, wanted: impl Fn(&str) -> Option<T>) -> Result<BTreeMap<u64, T>> {
        let file = self.open()?;
        let elf = object::File::parse(&file)?;
        let defined = elf.dynamic_symbols().chain(elf.symbols()).filter(ObjectSymbol::is_definition);
        let found = defined.filter_map(|symbol| Some((symbol.address(), wanted(symbol.name().ok()?)?)));
        Ok(found.filter_map(|(address, value)| Some((file_offset(&elf, address)?, value))).collect())
    }
}

pub(super) fn file_offset<'a>(elf: &impl Object<'a>, address: u64) -> Option<u64> {
    elf.segments().find_map(|segment| {
        let (start, len) = segment.file_range();
        address.checked_sub(segment.address()).filter(|&within| within < len).map(|within| start + within)
    })
}
