//! The parts of the toolchain that a stock Rust lacks.

use std::env::consts::{ARCH, OS};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tokenprobe_tests::install::conda_forge;

use crate::shell::{cargo, command, output, run, say};

/// This version has no LLVM of its own. It borrows rustc's, which must be the one that it was written for.
const LINKER: [u32; 3] = [0, 10, 3];
const LINKER_LLVM: u32 = 22;

pub(crate) fn probe_toolchain() -> Result<()> {
    ensure!(OS == "linux", "tokenprobe is built on eBPF, and needs Linux");
    let rustc = output(command("rustc").args(["--version", "--verbose"]))?;
    let linker = output(command("bpf-linker").arg("--version")).unwrap_or_default();
    let install_linker = needs_linker(&rustc, &linker, ARCH)?;
    rust_src(&rustc)?;
    if install_linker {
        let version = LINKER.map(|part| part.to_string()).join(".");
        say(&format!("Installing bpf-linker {version}, which links the probes (1 to 3 minutes)"));
        run(&mut cargo(&["install", "bpf-linker", "--locked", "--version", &version]))?;
        output(command("bpf-linker").arg("--version")).context("put Cargo's bin folder on PATH")?;
    }
    Ok(())
}

/// Adds a rustup component, unless `cargo SUBCOMMAND` works already.
pub(crate) fn component(name: &str, subcommand: &str) -> Result<()> {
    if cargo(&[subcommand, "--version"]).output()?.status.success() {
        return Ok(());
    }
    say(&format!("Installing {name}"));
    run(command("rustup").args(["component", "add", name]))
}

fn rust_src(rustc: &str) -> Result<()> {
    let rustlib = Path::new(&output(command("rustc").args(["--print", "sysroot"]))?).join("lib/rustlib");
    if rustlib.join("src/rust/library/core").is_dir() {
        return Ok(());
    }
    say("Installing rust-src, from which `core` is built for the probes");
    run(command("rustup").args(["component", "add", "rust-src"])).or_else(|error| {
        say(&format!("{error:#}; taking the same files from conda-forge"));
        let release = field(rustc, "release: ").context("rustc names no release")?;
        let prefix = conda_forge("rust-src", &[&format!("rust-src={release}")])?;
        run(command("cp").arg("-R").arg(prefix.join("lib/rustlib/src")).arg(rustlib))
    })
}

/// Judges by what `rustc --version --verbose` and `bpf-linker --version` print.
fn needs_linker(rustc: &str, linker: &str, arch: &str) -> Result<bool> {
    let installed = version(linker, "bpf-linker ");
    if installed.as_slice() > LINKER.as_slice() {
        // Whoever put it there has chosen its LLVM too.
        return Ok(false);
    }
    let missing = installed != LINKER;
    ensure!(
        !missing || arch == "x86_64",
        "bpf-linker can borrow rustc's LLVM only on x86-64: on {arch}, put a release from \
         https://github.com/aya-rs/bpf-linker on PATH"
    );
    let llvm = *version(rustc, "LLVM version: ").first().context("rustc names no LLVM version")?;
    ensure!(
        llvm == LINKER_LLVM,
        "this Rust has LLVM {llvm}, and the probes' linker works with LLVM {LINKER_LLVM}: run `rustup override set {}` \
         in this folder, or put a bpf-linker for LLVM {llvm} on PATH",
        env!("CARGO_PKG_RUST_VERSION")
    );
    Ok(missing)
}

fn field<'a>(text: &'a str, label: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(label))
}

fn version(text: &str, label: &str) -> Vec<u32> {
    field(text, label).unwrap_or_default().split(['.', '-', ' ']).map_while(|part| part.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const LLVM_22: &str = "release: 1.95.0\nLLVM version: 22.1.2";
    const LLVM_23: &str = "release: 1.99.0\nLLVM version: 23.1.0";

    #[test]
    fn the_linker_is_installed_only_where_it_is_missing_or_older() {
        for (linker, needed) in [("", true), ("bpf-linker 0.9.15", true), ("bpf-linker 0.10.3", false)] {
            assert_eq!(needs_linker(LLVM_22, linker, "x86_64").unwrap(), needed, "{linker}");
        }
    }

    #[test]
    fn a_rust_with_another_llvm_is_refused_with_the_remedy() {
        for linker in ["", "bpf-linker 0.10.3"] {
            let refusal = needs_linker(LLVM_23, linker, "x86_64").unwrap_err().to_string();
            assert!(refusal.contains("has LLVM 23") && refusal.contains("rustup override set 1.95"), "{refusal}");
        }
    }

    #[test]
    fn a_newer_linker_is_left_alone() {
        assert!(!needs_linker(LLVM_23, "bpf-linker 0.13.0", "aarch64").unwrap());
    }

    #[test]
    fn arm_is_sent_to_a_released_linker() {
        assert!(needs_linker(LLVM_22, "", "aarch64").unwrap_err().to_string().contains("put a release"));
    }
}
