//! Finding CUPTI and the driver in a process that may have loaded them already.

use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::mem;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;

use crate::host;

const CUPTI_MAJORS: [&str; 2] = ["13", "12"];
/// Where CUPTI is from the runtime's folder: in conda and CUDA 13 wheels, in CUDA 12 wheels, and in a toolkit.
const FROM_RUNTIME: [&str; 4] = [".", "../../cuda_cupti/lib", "../extras/CUPTI/lib64", "../../../extras/CUPTI/lib64"];
/// The first stands for the loader's own search.
const USUAL_FOLDERS: [&str; 3] = ["", "/usr/local/cuda/lib64", "/usr/local/cuda/extras/CUPTI/lib64"];

/// Never unloaded.
pub(crate) struct Library(NonNull<c_void>);

impl Library {
    /// The copy that the server uses, if it has one: two in one process fight over the driver.
    pub(crate) fn cupti(chosen: Option<&Path>) -> Option<Self> {
        if let Some(mapped) = mapped("libcupti.so").or_else(|| mapped("libcupti-")) {
            return Self::open(&mapped, libc::RTLD_NOLOAD);
        }
        let candidates = match chosen {
            Some(folder) if folder.is_dir() => cupti_in(&[folder.to_owned()], &CUPTI_MAJORS),
            Some(file) => vec![file.to_owned()],
            None => usual_cupti(),
        };
        candidates.iter().find_map(|path| Self::open(path, 0))
    }

    pub(crate) fn driver() -> Option<Self> {
        Self::open(Path::new("libcuda.so.1"), libc::RTLD_NOLOAD)
    }

    fn open(path: &Path, flags: c_int) -> Option<Self> {
        let name = CString::new(path.as_os_str().as_bytes()).ok()?;
        // SAFETY: this runs the constructors of NVIDIA's library, or of the one that the operator named.
        let handle = NonNull::new(unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL | flags) });
        host::debug(format_args!("{} {}", if handle.is_some() { "using" } else { "cannot load" }, path.display()));
        handle.map(Self)
    }

    /// # Safety
    ///
    /// `F` is a function pointer of the symbol's type.
    pub(crate) unsafe fn function<F>(&self, name: &CStr) -> Option<F> {
        // SAFETY: the handle is open, and the caller vouches for the type.
        unsafe { mem::transmute_copy(&libc::dlsym(self.0.as_ptr(), name.as_ptr())) }
    }
}

/// Beside the server's CUDA runtime first, and of that runtime's major version if it is known.
fn usual_cupti() -> Vec<PathBuf> {
    let runtime = mapped("libcudart.so").unwrap_or_default();
    let beside = runtime.parent().into_iter().flat_map(|folder| FROM_RUNTIME.map(|path| folder.join(path)));
    let folders: Vec<_> = beside.chain(USUAL_FOLDERS.map(PathBuf::from)).collect();
    let name = runtime.file_name().unwrap_or_default().to_string_lossy();
    match name.split('.').nth(2) {
        Some(major) => cupti_in(&folders, &[major]),
        None => cupti_in(&folders, &CUPTI_MAJORS),
    }
}

fn cupti_in(folders: &[PathBuf], majors: &[&str]) -> Vec<PathBuf> {
    folders.iter().flat_map(|folder| majors.iter().map(|major| folder.join(format!("libcupti.so.{major}")))).collect()
}

/// The first loaded library whose file name starts so.
fn mapped(prefix: &str) -> Option<PathBuf> {
    unsafe extern "C" fn collect(library: *mut libc::dl_phdr_info, _size: usize, paths: *mut c_void) -> c_int {
        // SAFETY: the loader passes a C string, and `paths` is the vector below.
        unsafe {
            let path = OsStr::from_bytes(CStr::from_ptr((*library).dlpi_name).to_bytes());
            (*paths.cast::<Vec<PathBuf>>()).push(path.into());
        }
        0
    }
    let mut paths: Vec<PathBuf> = Vec::new();
    // SAFETY: `collect` is given the vector that it expects.
    unsafe { libc::dl_iterate_phdr(Some(collect), (&raw mut paths).cast()) };
    paths.into_iter().find(|path| path.file_name().is_some_and(|name| name.as_bytes().starts_with(prefix.as_bytes())))
}
