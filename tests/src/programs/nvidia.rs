//! NVIDIA's own driver library, CUPTI and headers, none of which needs a GPU to load, and an old glibc to load them under.

use std::path::PathBuf;

use anyhow::Result;

use crate::install::{conda_forge, pypi};

pub struct Nvidia {
    pub libcuda: PathBuf,
    /// Those of CUDA 12.8 and 13.0, the last that iterate over a buffer without a GPU.
    pub cuptis: [Cupti; 2],
    /// The root of a system with glibc 2.28.
    pub old_system: PathBuf,
    /// A folder with a libgcc that runs there.
    pub old_libgcc: PathBuf,
}

pub struct Cupti {
    /// Its API version.
    pub version: u32,
    pub library: PathBuf,
    pub includes: Vec<PathBuf>,
}

impl Nvidia {
    pub fn install() -> Result<Self> {
        let driver = conda_forge("libcuda", &["cuda-compat-impl=595.45.04", "sysroot_linux-64=2.28"])?;
        let wheels =
            ["nvidia-cuda-cupti-cu12==12.8.90", "nvidia-cuda-runtime-cu12==12.8.90", "nvidia-cuda-nvcc-cu12==12.8.93"];
        let cuda_12 = pypi("cupti-12", &wheels)?.join("nvidia");
        let wheels = ["nvidia-cuda-cupti==13.0.85", "nvidia-cuda-runtime==13.0.96", "nvidia-cuda-crt==13.0.88"];
        let cuda_13 = pypi("cupti-13", &wheels)?.join("nvidia/cu13");
        let includes = ["cuda_cupti", "cuda_runtime", "cuda_nvcc"].map(|wheel| cuda_12.join(wheel).join("include"));
        Ok(Self {
            libcuda: driver.join("cuda-compat/libcuda.so.1"),
            cuptis: [
                Cupti {
                    version: 26,
                    library: cuda_12.join("cuda_cupti/lib/libcupti.so.12"),
                    includes: includes.into(),
                },
                Cupti {
                    version: 130_001,
                    library: cuda_13.join("lib/libcupti.so.13"),
                    includes: vec![cuda_13.join("include")],
                },
            ],
            old_system: driver.join("x86_64-conda-linux-gnu/sysroot"),
            old_libgcc: driver.join("lib"),
        })
    }
}
