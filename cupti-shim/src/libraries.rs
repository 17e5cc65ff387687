//! Finding CUPTI and the driver in a process that may have loaded them already.

use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::mem;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;

use tokenprobe_abi::shim::LIBRARY;

use crate::host;

const RUNTIME: &str = "libcudart.so";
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
            Some(folder) if folder.is_dir() => cupti_in(&[folder.to_owned()]),
            Some(file) => vec![file.to_owned()],
            None => cupti_in(&usual_folders()),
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

/// Beside the server's CUDA runtime first, and beside the shim last.
fn usual_folders() -> Vec<PathBuf> {
    let folder_of = |prefix| Some(mapped(prefix)?.parent()?.to_owned());
    let by_runtime = folder_of(RUNTIME).into_iter().flat_map(|folder| FROM_RUNTIME.map(|path| folder.join(path)));
    by_runtime.chain(USUAL_FOLDERS.map(PathBuf::from)).chain(folder_of(LIBRARY)).collect()
}

fn cupti_in(folders: &[PathBuf]) -> Vec<PathBuf> {
    let in_each = |major| folders.iter().map(move |folder| folder.join(format!("libcupti.so.{major}")));
    majors().into_iter().flat_map(in_each).collect()
}

/// Best first. A CUPTI that is newer than the driver loads, and then cannot trace.
fn majors() -> [u32; 2] {
    let runtime_is_12 = mapped(&format!("{RUNTIME}.12")).is_some();
    if runtime_is_12 || driver_version().is_some_and(|version| version < 13_000) { [12, 13] } else { [13, 12] }
}

/// The newest CUDA that the driver supports, which it tells even before `cuInit` has returned.
fn driver_version() -> Option<c_int> {
    // SAFETY: that is its signature.
    let get: extern "C" fn(&mut c_int) -> u32 = unsafe { Library::driver()?.function(c"cuDriverGetVersion") }?;
    let mut version = 0;
    (get(&mut version) == 0).then_some(version)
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
