//! Links the shim so that it loads under glibc 2.28, whichever glibc built it.
//!
//! The linker stamps each import with the version that it finds in libc, and an older libc refuses newer stamps. Given
//! empty libraries of the same names it stamps nothing, and the loader binds each import to its oldest version.

use std::env;
use std::process::Command;

/// Before glibc 2.34, threads and `dlopen` had libraries of their own.
const LIBRARIES: [(&str, &str); 3] = [("c", "libc.so.6"), ("pthread", "libpthread.so.0"), ("dl", "libdl.so.2")];

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let link = |argument: &str| println!("cargo::rustc-link-arg-cdylib={argument}");
    let folder = env::var("OUT_DIR").expect("cargo sets OUT_DIR");
    let linker = env::var("RUSTC_LINKER").unwrap_or_else(|_| "cc".into());

    link(&format!("-L{folder}"));
    link("-Wl,--no-as-needed");
    for (name, soname) in LIBRARIES {
        let mut empty = Command::new(&linker);
        empty.args(["-shared", "-nostdlib", "-x", "c", "/dev/null", &format!("-Wl,-soname,{soname}")]);
        let status = empty.args(["-o", &format!("{folder}/lib{name}.so")]).status();
        assert!(status.is_ok_and(|status| status.success()), "`{linker}` could not make an empty {soname}");
        link(&format!("-l{name}"));
    }
    // See src/old_glibc.rs.
    link("-Wl,--defsym=stat64=tokenprobe_stat64");
    link("-Wl,--defsym=fstat64=tokenprobe_fstat64");
    // The shim's thread and callbacks must outlive any `dlclose`.
    link("-Wl,-z,nodelete");
}
