//! One module for each subcommand.

pub(crate) mod replay;
pub(crate) mod run;
