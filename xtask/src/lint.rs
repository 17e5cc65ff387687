//! The formatters and linters of every language in the checkout.

use anyhow::Result;
use tokenprobe_tests::install::{conda_forge, on_path, pypi};

use crate::setup;
use crate::shell::{self, cargo, command, files, say};

const DENY_WARNINGS: [&str; 3] = ["--", "--deny", "warnings"];

/// The quick ones go first.
pub(crate) fn run() -> Result<()> {
    setup::component("rustfmt", "fmt")?;
    say("rustfmt");
    shell::run(&mut cargo(&["fmt", "--all", "--check"]))?;
    shellcheck()?;
    python()?;
    clippy()
}

fn clippy() -> Result<()> {
    setup::probe_toolchain()?;
    setup::component("clippy", "clippy")?;
    say("clippy");
    shell::run(cargo(&["clippy", "--workspace", "--all-targets"]).args(DENY_WARNINGS))?;
    // `test = false` keeps this one out of "all".
    shell::run(cargo(&["clippy", "--workspace", "--test", "interop"]).args(DENY_WARNINGS))?;

    say("clippy on the probes");
    let mut probes = cargo(&["clippy", "-p", "tokenprobe-ebpf", "--target", "bpfel-unknown-none", "-Zbuild-std=core"]);
    probes.env("RUSTC_BOOTSTRAP", "1").env("RUSTFLAGS", r#"--cfg=bpf_target_arch="x86_64""#);
    // Some build scripts watch RUSTC_BOOTSTRAP, and in a shared folder would have every macro compiled again.
    probes.args(["--target-dir", "target/lint-probes"]);
    shell::run(probes.args(DENY_WARNINGS))
}

fn shellcheck() -> Result<()> {
    let program = match on_path("shellcheck") {
        Some(program) => program,
        None => conda_forge("shellcheck", &["shellcheck=0.11.0"])?.join("bin/shellcheck"),
    };
    say("shellcheck");
    shell::run(command(program).args(files(&["*.sh", ".ci/run"])?))
}

fn python() -> Result<()> {
    let files = files(&["*.py"])?;
    if files.is_empty() {
        return Ok(());
    }
    let tools = pypi("python-linters", &["ruff==0.17.8", "mypy==2.5.0"])?;
    say("ruff and mypy");
    let ruff = || command(tools.join("bin/ruff"));
    shell::run(ruff().args(["format", "--check", "--no-cache"]).args(&files))?;
    shell::run(ruff().args(["check", "--no-cache"]).args(&files))?;
    let mut mypy = command("python3");
    shell::run(mypy.env("PYTHONPATH", &tools).args(["-m", "mypy", "--cache-dir", "target/mypy"]).args(&files))
}
