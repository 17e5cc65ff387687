//! `tokenprobe run`.

use std::process::ExitCode;

use crate::export::OutputArgs;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    outputs: OutputArgs,
}

pub(crate) fn main(_args: Args) -> anyhow::Result<ExitCode> {
    anyhow::bail!("this build has no probes")
}
