//! NVIDIA's AIPerf, a load generator that measures a server from outside.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use serde_json::Value;

use super::smollm2::{self, MODEL};
use crate::install::{quietly, virtualenv};

pub struct Aiperf {
    program: PathBuf,
    tokenizer: PathBuf,
}

impl Aiperf {
    pub fn install() -> Result<Self> {
        let program = virtualenv("aiperf", &["aiperf==0.13.0"])?.join("bin/aiperf");
        Ok(Self { program, tokenizer: smollm2::folder()? })
    }

    /// Streams chat requests to a loopback port, as `args` describe them, and returns its summary.
    pub fn profile(&self, port: u16, args: &[&str]) -> Result<Value> {
        let dir = tempfile::tempdir()?;
        let mut command = Command::new(&self.program);
        command.args(["profile", "--url", &format!("http://127.0.0.1:{port}"), "--endpoint-type", "chat"]);
        command.args(["--streaming", "--model", MODEL, "--tokenizer"]).arg(&self.tokenizer);
        // Left on, the first of these tries the usual ports of NVIDIA's exporters.
        command.args(["--no-gpu-telemetry", "--no-server-metrics", "--ui", "none", "--artifact-dir", "."]);
        quietly(command.args(args).current_dir(&dir).env("HOME", dir.path()))?;
        Ok(serde_json::from_str(&fs::read_to_string(dir.path().join("profile_export_aiperf.json"))?)?)
    }
}
