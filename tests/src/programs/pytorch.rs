//! A Python with PyTorch for the CPU and transformers, as the GPU kit expects of its machine.

use std::path::PathBuf;

use anyhow::Result;

use crate::install::conda_forge;

/// Gives the interpreter.
pub fn install() -> Result<PathBuf> {
    // PyPI's wheels bring gigabytes of CUDA with them.
    let packages = ["python=3.12", "pytorch=2.10.0=cpu_generic*", "transformers=5.17.0"];
    Ok(conda_forge("pytorch", &packages)?.join("bin/python3"))
}
