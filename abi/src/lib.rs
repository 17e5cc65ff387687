//! The `repr(C)` records that the probes, the shim and the agent share, each defined once.

#![no_std]

pub mod shim;
