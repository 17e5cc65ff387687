//! The GPU sources, against doubles of NVIDIA's libraries. Every device time here is simulated.

mod engine;
mod nvml;
mod shim;
mod uprobes;
