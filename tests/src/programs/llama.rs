//! llama.cpp's server, running SmolLM2-135M-Instruct on the CPU.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Barrier;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{Server, tethered};
use crate::client::{Call, Reply};
use crate::free_port;
use crate::install::{cached, conda_forge, run};

pub const CHAT: &str = "/v1/chat/completions";
pub const MODEL: &str = "smollm2";
/// How many requests the server runs in one batch.
pub const SLOTS: usize = 8;

const REPOSITORY: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const MODEL_FILES: [&str; 6] = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
];
const SUBJECTS: [&str; SLOTS] =
    ["a lighthouse", "a glacier", "a violin", "a night train", "an orchard", "a comet", "a harbour", "a library"];

pub struct Llama {
    program: PathBuf,
    model: PathBuf,
}

impl Llama {
    pub fn install() -> Result<Self> {
        let bin = conda_forge("llama.cpp", &["llama.cpp=9222=cpu*"])?.join("bin");
        let model = cached(MODEL, &format!("{REPOSITORY} Q8_0"), |dir| {
            let work = dir.join("work");
            download(&work)?;
            let mut quantize = Command::new(bin.join("llama-quantize"));
            quietly(quantize.arg(convert(&work)?).arg(dir.join("model.gguf")).args(["Q8_0", "1"]))?;
            Ok(fs::remove_dir_all(work)?)
        })?;
        Ok(Self { program: bin.join("llama-server"), model: model.join("model.gguf") })
    }

    /// Starts it on one thread, which leaves a core to the agent and the clients on a small machine.
    pub fn start(&self) -> Result<Server> {
        let port = free_port();
        let mut command = tethered(None, &self.program);
        command.arg("--model").arg(&self.model).args(["--alias", MODEL, "--offline", "--metrics"]);
        command.args(["--host", "127.0.0.1", "--port", &port.to_string()]);
        command.args(["--threads", "1", "--parallel", &SLOTS.to_string(), "--ctx-size", "4096", "--kv-unified"]);
        Server::start(&mut command, port, "/health")
    }
}

fn download(dir: &Path) -> Result<()> {
    eprintln!("Downloading {REPOSITORY} from huggingface.co (270 MB)");
    MODEL_FILES.iter().try_for_each(|file| {
        let mut curl = Command::new("curl");
        curl.args(["--fail", "--location", "--silent", "--show-error", "--retry", "3", "--create-dirs", "--output"]);
        run(curl.arg(dir.join(file)).arg(format!("https://huggingface.co/{REPOSITORY}/resolve/main/{file}")))
    })
}

/// Turns the safetensors in `dir` into a GGUF file. Ollama does that in 15 MB; llama.cpp's own script needs PyTorch.
fn convert(dir: &Path) -> Result<PathBuf> {
    let ollama = conda_forge("ollama", &["ollama=0.24.0=cpu*"])?.join("bin/ollama");
    eprintln!("Converting the model to GGUF");
    let (port, home) = (free_port(), dir.join("ollama"));
    let address = format!("127.0.0.1:{port}");
    let configure = |mut command: Command| {
        command.env("HOME", &home).env("OLLAMA_MODELS", &home).env("OLLAMA_HOST", &address).env("OLLAMA_NO_CLOUD", "1");
        command
    };
    let _server = Server::start(configure(tethered(None, &ollama)).arg("serve"), port, "/")?;
    fs::write(dir.join("Modelfile"), "FROM .\n")?;
    quietly(configure(Command::new(&ollama)).args(["create", MODEL]).current_dir(dir))?;

    let is_gguf = |blob: &PathBuf| {
        let mut magic = [0; 4];
        fs::File::open(blob).and_then(|mut file| std::io::Read::read_exact(&mut file, &mut magic)).is_ok()
            && magic == *b"GGUF"
    };
    let mut blobs = fs::read_dir(home.join("blobs"))?.flatten().map(|entry| entry.path());
    blobs.find(is_gguf).context("Ollama wrote no GGUF file")
}

/// Runs a program that writes pages of progress, and shows them only if it fails.
fn quietly(command: &mut Command) -> Result<()> {
    let output = command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

/// A streamed chat request that asks for the server's own counts.
pub fn chat(prompt: &str, max_tokens: usize) -> Value {
    json!({
        "model": MODEL, "messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens, "temperature": 0,
        "stream": true, "stream_options": {"include_usage": true},
    })
}

/// A short prompt, different for each slot, whose answer runs to `tokens`.
pub fn story(slot: usize, tokens: usize) -> Value {
    let mut request = chat(&format!("Write a long story about {}.", SUBJECTS[slot]), tokens);
    request["ignore_eos"] = true.into();
    request
}

/// Sends chat requests all at once.
pub fn concurrently(port: u16, requests: &[Value]) -> Result<Vec<Reply>> {
    thread::scope(|scope| {
        let send = |request| scope.spawn(move || Call::send(port, CHAT, &[], request)?.finish());
        let clients: Vec<_> = requests.iter().map(send).collect();
        clients.into_iter().map(|client| client.join().expect("a client does not panic")).collect()
    })
}

/// Fills all slots but one with stories and, once they are all streaming, sends a prompt of some 300 tokens.
/// Its reply is the last.
pub fn long_prompt_among_streams(port: u16) -> Result<Vec<Reply>> {
    let streaming = &Barrier::new(SLOTS);
    thread::scope(|scope| {
        let stream = |slot| {
            scope.spawn(move || {
                let call = Call::send(port, CHAT, &[], &story(slot, 32));
                let call = call.and_then(|mut call| call.wait_for_tokens(8).map(|()| call));
                streaming.wait();
                call?.finish()
            })
        };
        let streams: Vec<_> = (0..SLOTS - 1).map(stream).collect();
        streaming.wait();
        let diary = "The keeper climbed the stairs, trimmed the wick and wrote down the weather. ".repeat(18);
        let long = Call::send(port, CHAT, &[], &chat(&format!("{diary}What did the keeper do?"), 8));
        let long = long.and_then(Call::finish);
        streams.into_iter().map(|client| client.join().expect("a client does not panic")).chain([long]).collect()
    })
}
