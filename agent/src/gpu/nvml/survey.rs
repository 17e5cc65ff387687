//! One look at the driver and its GPUs, for `tokenprobe doctor`.

use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result};
use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

use super::gpu::is_partitioned;
use super::library::{self, NvmlArgs};

/// Without persistence mode, the driver takes about a second to wake each GPU.
const PATIENCE: Duration = Duration::from_secs(15);

pub(crate) struct Survey {
    pub(crate) driver_version: String,
    pub(crate) gpus: Vec<Result<GpuFacts, NvmlError>>,
}

pub(crate) struct GpuFacts {
    pub(crate) model: String,
    pub(crate) uuid: String,
    pub(crate) mig: bool,
    pub(crate) energy: bool,
    pub(crate) gpm: bool,
}

pub(crate) fn survey(args: &NvmlArgs) -> Result<Survey> {
    let (sender, answer) = mpsc::channel();
    let args = args.clone();
    std::thread::spawn(move || sender.send(ask(&args)));
    let answer = answer.recv_timeout(PATIENCE).ok();
    library::skip_exit_handlers();
    answer.with_context(|| format!("the driver has not answered for {PATIENCE:?}; look for Xid errors in `dmesg`"))?
}

fn ask(args: &NvmlArgs) -> Result<Survey> {
    let nvml = args.load()?;
    let gpus = (0..nvml.device_count()?).map(|index| facts(&nvml, index)).collect();
    Ok(Survey { driver_version: nvml.sys_driver_version()?, gpus })
}

fn facts(nvml: &Nvml, index: u32) -> Result<GpuFacts, NvmlError> {
    let device = nvml.device_by_index(index)?;
    Ok(GpuFacts {
        model: device.name()?,
        uuid: device.uuid()?,
        mig: is_partitioned(&device),
        energy: device.total_energy_consumption().is_ok(),
        // A container can be denied what its GPU supports.
        gpm: device.gpm_support().unwrap_or(false) && device.gpm_sample().is_ok(),
    })
}
