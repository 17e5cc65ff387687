//! Functions that Rust's standard library imports and that glibc did not export before 2.33.
//!
//! The build script gives these their usual names inside the shim alone, so the host keeps libc's.

use std::ffi::{c_char, c_int};

#[unsafe(no_mangle)]
unsafe extern "C" fn tokenprobe_stat64(path: *const c_char, status: *mut libc::stat64) -> c_int {
    // SAFETY: the caller keeps to `stat64`'s contract, and on 64-bit Linux the kernel's structure is libc's.
    unsafe { libc::syscall(libc::SYS_newfstatat, libc::AT_FDCWD, path, status, 0) as c_int }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tokenprobe_fstat64(fd: c_int, status: *mut libc::stat64) -> c_int {
    // SAFETY: as above.
    unsafe { libc::syscall(libc::SYS_fstat, fd, status) as c_int }
}
