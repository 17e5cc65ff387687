//! Compiles the CUPTI shim, optimised whatever the agent's profile is, because it runs inside the server.

use std::{env, fs};

use crate::{cargo_build, out_dir};

const FILE: &str = "libtokenprobe_cupti.so";

pub(crate) fn build() {
    println!("cargo::rerun-if-changed=../cupti-shim");
    if cfg!(clippy) {
        // Clippy links nothing, and has an output folder of its own.
        return fs::write(out_dir().join(FILE), []).expect("the output folder is writable");
    }
    let target = env::var("TARGET").expect("cargo sets TARGET");
    let mut cargo = cargo_build("tokenprobe-cupti");
    // That variable would override the version of CUDA that the shim's manifest pins.
    cargo.args(["--profile", "shim", "--target", &target]).env_remove("CUDARC_CUDA_VERSION");
    assert!(cargo.status().expect("cargo runs").success(), "the shim did not compile");

    let built = out_dir().join("target").join(target).join("shim").join(FILE);
    fs::copy(built, out_dir().join(FILE)).expect("cargo left the shim in its target folder");
}
