//! SGLang, running SmolLM2-135M-Instruct on the CPU.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use super::smollm2::{self, MODEL};
use super::{Server, enter_private_network, tethered};
use crate::free_port;
use crate::install::{cached, virtualenv};

/// It takes a minute and a half on two idle cores.
const START_UP: Duration = Duration::from_secs(20 * 60);

pub struct Sglang {
    python: PathBuf,
    stand_in: PathBuf,
    model: PathBuf,
}

impl Sglang {
    /// About 10 GB, since its wheels depend on CUDA's.
    pub fn install() -> Result<Self> {
        let python = virtualenv("sglang", &["sglang==0.5.23", "--prerelease=allow"])?.join("bin/python");
        // Without a GPU it imports this kernel of vLLM's, and then uses PyTorch's.
        let stand_in = cached("sglang-imports", "rotary_embedding", |dir| {
            fs::create_dir(dir.join("vllm"))?;
            Ok(fs::write(dir.join("vllm/_custom_ops.py"), "rotary_embedding = None\n")?)
        })?;
        Ok(Self { python, stand_in, model: smollm2::folder()? })
    }

    /// Starts it with these further arguments, in a [private network](enter_private_network): it binds an inner port
    /// to every address, whatever `--host` says.
    pub fn start(&self, args: &[&str]) -> Result<Server> {
        enter_private_network()?;
        let port = free_port();
        let mut command = tethered(None, &self.python);
        command.env("PYTHONPATH", &self.stand_in).env("HF_HUB_OFFLINE", "1").env("OMP_NUM_THREADS", "1");
        command.args(["-m", "sglang.launch_server", "--served-model-name", MODEL, "--model-path"]).arg(&self.model);
        command.args(["--host", "127.0.0.1", "--port", &port.to_string(), "--enable-metrics", "--enable-cache-report"]);
        command.args(["--device", "cpu", "--attention-backend", "torch_native", "--sampling-backend", "pytorch"]);
        command.args(["--grammar-backend", "none", "--disable-overlap-schedule", "--max-total-tokens", "16384"]);
        // Its scheduler would otherwise spin on a core between requests.
        Server::start_within(START_UP, command.arg("--sleep-on-idle").args(args), port, "/health")
    }
}
