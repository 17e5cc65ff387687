//! The simulated machine: a test writes it as JSON, and the NVML double reads it anew at every call.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Names the file.
pub const MACHINE_VARIABLE: &str = "NVML_DOUBLE_MACHINE";

/// `nvmlReturn_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[repr(u32)]
pub enum Status {
    Success = 0,
    NotSupported = 3,
    NoPermission = 4,
    NotFound = 6,
    InsufficientSize = 7,
    DriverNotLoaded = 9,
    GpuIsLost = 15,
    Unknown = 999,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Machine {
    pub gpus: Vec<Gpu>,
    /// Functions that fail, by their exported names.
    pub failing: BTreeMap<String, Status>,
    /// A function that blocks for as long as it is named here. Meanwhile the library's destructor blocks too.
    pub hanging: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gpu {
    pub uuid: String,
    /// The energy counter is this power times the `CLOCK_MONOTONIC` time since `energy_since`.
    pub watts: u32,
    /// In nanoseconds. Raising it resets the counter.
    pub energy_since: u64,
    pub processes: Vec<GpuProcess>,
    pub throttle_reasons: u64,
    pub supported_throttle_reasons: u64,
    /// Utilisation, of the GPU and of processes, and GPM on the whole GPU are not supported.
    pub mig: bool,
    pub gpm: bool,
    /// It fell off the bus: every call on it fails.
    pub lost: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct GpuProcess {
    pub pid: u32,
    /// `None` is NVML's "not available".
    pub bytes: Option<u64>,
    /// A process at zero has no utilisation sample.
    pub percent: u32,
}
