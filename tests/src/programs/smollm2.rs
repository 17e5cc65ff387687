//! SmolLM2-135M-Instruct, the model that every real server here runs.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::{llama, ollama};
use crate::install::{cached, quietly, run};

/// What the servers call it.
pub const MODEL: &str = "smollm2";

const REPOSITORY: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const FILES: [&str; 6] = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
];

/// The folder as Hugging Face has it: weights, tokenizer and chat template.
pub fn folder() -> Result<PathBuf> {
    cached("smollm2-safetensors", REPOSITORY, |dir| {
        eprintln!("Downloading {REPOSITORY} from huggingface.co (270 MB)");
        FILES.iter().try_for_each(|file| {
            let mut curl = Command::new("curl");
            curl.args(["--fail", "--location", "--silent", "--show-error", "--retry", "3", "--output"]);
            run(curl.arg(dir.join(file)).arg(format!("https://huggingface.co/{REPOSITORY}/resolve/main/{file}")))
        })
    })
}

/// Quantised to 8 bits, which a CPU runs five times as fast.
pub fn gguf() -> Result<PathBuf> {
    let dir = cached(MODEL, &format!("{REPOSITORY} Q8_0"), |dir| {
        // Ollama converts it in 15 MB; llama.cpp's own script needs PyTorch.
        let (weights, store) = (folder()?, dir.join("ollama"));
        eprintln!("Converting the model to GGUF");
        ollama::import(&store, &weights)?;
        let mut blobs = fs::read_dir(store.join("blobs"))?.flatten().map(|entry| entry.path());
        let converted = blobs.find(|blob| is_gguf(blob)).context("Ollama wrote no GGUF file")?;
        let mut quantize = Command::new(llama::programs()?.join("llama-quantize"));
        quietly(quantize.arg(converted).arg(dir.join("model.gguf")).args(["Q8_0", "1"]))?;
        Ok(fs::remove_dir_all(store)?)
    })?;
    Ok(dir.join("model.gguf"))
}

fn is_gguf(path: &Path) -> bool {
    let mut magic = [0; 4];
    File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok() && magic == *b"GGUF"
}
