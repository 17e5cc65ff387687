//! Packs the agent and gpu-kit/ into a folder for a machine that has a GPU, but no network and no Rust.

use std::env::consts::ARCH;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tokenprobe_tests::install::conda_forge;

use crate::setup;
use crate::shell::{self, cargo, command, files, output, root, say};

const FOLDER: &str = "target/gpu-kit";
const MIB: u64 = 1 << 20;
const MAX_BYTES: u64 = 50 * MIB;

pub(crate) fn run() -> Result<()> {
    ensure!(ARCH == "x86_64", "the kit is linked for x86-64, so build it on such a machine");
    setup::probe_toolchain()?;
    let glibc = OldGlibc::install()?;
    let agent = build_agent(&glibc)?;
    glibc.run(&agent).context("the agent does not start under glibc 2.28")?;

    let folder = root().join(FOLDER);
    let bytes = pack(&agent, &folder).with_context(|| format!("cannot fill {FOLDER}"))?;
    let size = format!("{:.1} MiB", bytes as f64 / MIB as f64);
    ensure!(bytes < MAX_BYTES, "{FOLDER} has {size}, and must stay under {} MiB", MAX_BYTES / MIB);
    say(&format!("{FOLDER} is ready ({size}). Copy it to the GPU's machine, and there run: python3 gpu-kit/run.py"));
    Ok(())
}

/// The oldest that PyTorch's wheels accept. An agent that is linked against it starts wherever they do.
struct OldGlibc {
    sysroot: PathBuf,
    libgcc: PathBuf,
}

impl OldGlibc {
    fn install() -> Result<Self> {
        let prefix = conda_forge("glibc-2.28", &["sysroot_linux-64=2.28", "libgcc"])?;
        Ok(Self { sysroot: prefix.join("x86_64-conda-linux-gnu/sysroot"), libgcc: prefix.join("lib") })
    }

    /// The C compiler would search its own system's folders ahead of the sysroot's.
    fn link_flags(&self) -> [String; 4] {
        let (sysroot, libgcc) = (self.sysroot.display(), self.libgcc.display());
        [
            format!("-Clink-arg=--sysroot={sysroot}"),
            format!("-Clink-arg=-B{sysroot}/usr/lib64"),
            format!("-Lnative={sysroot}/usr/lib64"),
            format!("-Lnative={libgcc}"),
        ]
    }

    fn run(&self, program: &Path) -> Result<()> {
        let libraries = self.sysroot.join("lib64");
        let search_path = std::env::join_paths([&libraries, &self.libgcc])?;
        let mut loader = command(libraries.join("ld-linux-x86-64.so.2"));
        shell::run(loader.arg("--library-path").arg(search_path).arg(program).arg("--version"))
    }
}

fn build_agent(glibc: &OldGlibc) -> Result<PathBuf> {
    say("Building the agent for release");
    let build = ["rustc", "--release", "--package=tokenprobe", "--bin=tokenprobe"];
    let mut cargo = cargo(&build);
    let messages = output(cargo.args(["--message-format=json-render-diagnostics", "--"]).args(glibc.link_flags()))?;
    let program = |line: &str| Some(serde_json::from_str::<Value>(line).ok()?["executable"].as_str()?.into());
    messages.lines().rev().find_map(program).context("cargo named no program that it built")
}

/// Gives the folder's size.
fn pack(agent: &Path, folder: &Path) -> Result<u64> {
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    fs::create_dir_all(folder)?;
    let mut bytes = fs::copy(agent, folder.join("tokenprobe"))?;
    for file in files(&["gpu-kit/*.py", "docs/gpu-kit.md", "LICENSE-*"])? {
        let copy = folder.join(file.split_once('/').map_or(&*file, |(_top_folder, rest)| rest));
        fs::create_dir_all(copy.parent().unwrap_or(folder))?;
        bytes += fs::copy(root().join(&file), copy)?;
    }
    Ok(bytes)
}
