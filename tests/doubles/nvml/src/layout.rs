//! NVML's structures, written apart from the bindings that the agent uses, so that a slip in either shows.

#[repr(C)]
pub struct Utilization {
    pub gpu: u32,
    pub memory: u32,
}

#[repr(C)]
pub struct Memory {
    pub version: u32,
    pub total: u64,
    pub reserved: u64,
    pub free: u64,
    pub used: u64,
}

pub const MEMORY_VERSION: u32 = size_of::<Memory>() as u32 | 2 << 24;

#[repr(C)]
pub struct ProcessInfo {
    pub pid: u32,
    pub used_memory: u64,
    pub gpu_instance: u32,
    pub compute_instance: u32,
}

#[repr(C)]
pub struct ProcessSample {
    pub pid: u32,
    pub micros: u64,
    pub sm: u32,
    pub memory: u32,
    pub encoder: u32,
    pub decoder: u32,
}

#[repr(C)]
pub struct GpmSupport {
    pub version: u32,
    pub supported: u32,
}

#[repr(C)]
pub struct GpmMetric {
    pub id: u32,
    pub status: u32,
    pub value: f64,
    pub names: [usize; 3],
}

#[repr(C)]
pub struct GpmRequest {
    pub version: u32,
    pub count: u32,
    pub earlier: usize,
    pub later: usize,
    /// The array grows with every release of the header, so only its first `count` are touched.
    pub metrics: [GpmMetric; 0],
}

pub const GPM_VERSION: u32 = 1;
pub const GPM_SM_ACTIVITY: u32 = 2;
pub const GPM_SM_OCCUPANCY: u32 = 3;
pub const GPM_TENSOR_ACTIVITY: u32 = 5;
pub const GPM_DRAM_BANDWIDTH: u32 = 10;
pub const CLOCK_SM: u32 = 1;
pub const CLOCK_MEMORY: u32 = 2;
pub const TEMPERATURE_GPU: u32 = 0;
