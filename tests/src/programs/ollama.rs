//! Ollama, running SmolLM2-135M-Instruct on the CPU.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::llama::SLOTS;
use super::smollm2::{self, MODEL};
use super::{Server, enter_private_network, tethered};
use crate::free_port;
use crate::install::{cached, conda_forge, quietly};

pub struct Ollama {
    program: PathBuf,
    store: PathBuf,
}

impl Ollama {
    pub fn install() -> Result<Self> {
        let store = cached("smollm2-ollama", "Q8_0, one thread", |store| import(store, &smollm2::gguf()?))?;
        Ok(Self { program: program()?, store })
    }

    /// Starts it in a [private network](enter_private_network). The first request starts its runner, a child process
    /// that it relays to.
    pub fn start(&self) -> Result<Server> {
        enter_private_network()?;
        self.serve()
    }

    fn serve(&self) -> Result<Server> {
        let port = free_port();
        let mut command = self.command(port);
        command.env("OLLAMA_NUM_PARALLEL", SLOTS.to_string()).env("OLLAMA_CONTEXT_LENGTH", "2048");
        Server::start(command.env("OLLAMA_KEEP_ALIVE", "-1").arg("serve"), port, "/")
    }

    fn command(&self, port: u16) -> Command {
        let mut command = tethered(None, &self.program);
        command.env("HOME", &self.store).env("OLLAMA_MODELS", &self.store).env("OLLAMA_NO_CLOUD", "1");
        command.env("OLLAMA_HOST", format!("127.0.0.1:{port}"));
        command
    }
}

/// In a prefix of its own: beside llama.cpp it loads the wrong ggml, and crashes.
fn program() -> Result<PathBuf> {
    Ok(conda_forge("ollama", &["ollama=0.24.0=cpu*"])?.join("bin/ollama"))
}

/// Makes `store` a folder of Ollama's models that holds `weights`, a GGUF file or a folder of safetensors.
pub(super) fn import(store: &Path, weights: &Path) -> Result<()> {
    let ollama = Ollama { program: program()?, store: store.to_owned() };
    fs::create_dir_all(store)?;
    fs::write(store.join("Modelfile"), format!("FROM \"{}\"\nPARAMETER num_thread 1\n", weights.display()))?;
    let server = ollama.serve()?;
    let mut create = Command::new(&ollama.program);
    create.env("HOME", store).env("OLLAMA_HOST", format!("127.0.0.1:{}", server.port));
    quietly(create.args(["create", MODEL]).current_dir(store))
}
