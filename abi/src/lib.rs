//! The `repr(C)` records that the probes, the shim and the agent share, each defined once.

#![no_std]
#![forbid(unsafe_code)]

pub mod maps;
pub mod ring;
pub mod shim;
