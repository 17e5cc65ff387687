//! Loading the driver's NVML, and leaving the process without waiting for it.

use std::ffi::{c_int, c_void};
use std::path::PathBuf;
use std::ptr;

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

#[derive(Clone, Debug, clap::Args)]
pub(crate) struct NvmlArgs {
    /// The NVIDIA driver's NVML library, where the loader does not find it
    #[arg(long, env = "TOKENPROBE_NVML_PATH", default_value = "libnvidia-ml.so.1", value_name = "PATH")]
    nvml_path: PathBuf,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum LoadError {
    #[error("cannot load {}; if this machine has an NVIDIA driver, give that library's place by --nvml-path", .0.display())]
    NoLibrary(PathBuf),
    #[error("NVML did not start: {0}; mend that until `nvidia-smi` works here, then start tokenprobe again")]
    Refused(NvmlError),
}

impl NvmlArgs {
    /// Can block for as long as the driver likes.
    pub(super) fn load(&self) -> Result<Nvml, LoadError> {
        Nvml::builder().lib_path(self.nvml_path.as_os_str()).init().map_err(|error| match error {
            NvmlError::LibloadingError(_) => LoadError::NoLibrary(self.nvml_path.clone()),
            error => LoadError::Refused(error),
        })
    }
}

/// Has the process end without running libraries' exit handlers. NVML's could wait for a thread that hangs in the
/// driver, or free what that thread uses. Handlers run newest first, so call this as late as possible.
pub(super) fn skip_exit_handlers() {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn leave(status: c_int, _: *mut c_void) {
        // SAFETY: Rust has flushed its standard output by now, and nothing else of ours waits for exit.
        unsafe { libc::_exit(status) }
    }
    // SAFETY: this is glibc's signature, and the handler ignores its argument.
    unsafe { on_exit(leave, ptr::null_mut()) };
}
