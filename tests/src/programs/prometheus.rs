//! Prometheus and promtool.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::json;
use tempfile::TempDir;

use super::{Server, tethered};
use crate::free_port;
use crate::install::{debian, on_path};

pub struct Prometheus {
    program: PathBuf,
    pub promtool: PathBuf,
}

impl Prometheus {
    /// Those on PATH, or else Debian's: conda-forge's package has no promtool.
    pub fn install() -> Result<Self> {
        if let (Some(program), Some(promtool)) = (on_path("prometheus"), on_path("promtool")) {
            return Ok(Self { program, promtool });
        }
        // From Debian 13, promtool is a package of its own.
        let dir =
            debian("prometheus", &["prometheus", "promtool"]).context("or put prometheus and promtool on PATH")?;
        Ok(Self { program: dir.join("usr/bin/prometheus"), promtool: dir.join("usr/bin/promtool") })
    }

    /// Starts a server that scrapes a loopback port every second, and keeps its data in `dir`.
    pub fn scrape(&self, target_port: u16, dir: &TempDir) -> Result<Server> {
        let target = json!({"targets": [format!("127.0.0.1:{target_port}")]});
        let job = json!({"job_name": "tokenprobe", "scrape_interval": "1s", "static_configs": [target]});
        fs::write(dir.path().join("prometheus.yml"), json!({"scrape_configs": [job]}).to_string())?;
        let port = free_port();
        let mut command = tethered(None, &self.program);
        command.current_dir(dir).args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
        Server::start(command.arg(format!("--web.listen-address=127.0.0.1:{port}")), port, "/-/ready")
    }
}
