//! Where GPU events come from.

pub(crate) mod shim;
