//! NVIDIA's real libraries, as far as they go without a GPU.

mod shim;
mod uprobes;
