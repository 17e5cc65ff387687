//! The kernel probes. They filter, timestamp and copy; they parse nothing.
//!
//! They use only what Linux 5.15 offers, and neither kprobes nor fentry, which some kernels refuse. For the host
//! this crate is empty: the agent's build script compiles it for BPF and embeds it.

#![cfg_attr(target_arch = "bpf", no_std, no_main)]

#[cfg(target_arch = "bpf")]
mod probes;

#[cfg(not(target_arch = "bpf"))]
fn main() {}
