//! Where reports go. Nothing here may block the thread that calls it, which also drains the probes.

use opentelemetry::metrics::Meter;
use tokenprobe_analysis::{Event, Report};

use crate::losses::Losses;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Outputs")]
pub(crate) struct OutputArgs {}

/// Every output that was asked for.
pub(crate) struct Outputs {}

impl Outputs {
    /// Opens the files and binds the metrics address, so that a mistake shows before any probe is attached.
    pub(crate) async fn open(_args: &OutputArgs, _losses: &Losses) -> anyhow::Result<Self> {
        Ok(Self {})
    }

    /// For instruments that are not made from reports.
    pub(crate) fn meter(&self) -> Meter {
        opentelemetry::global::meter("tokenprobe")
    }

    /// The probes are attached.
    pub(crate) fn set_ready(&self) {}

    /// Adds an event to the recording, if there is one.
    pub(crate) fn record(&mut self, _event: &Event) {}

    pub(crate) fn export(&mut self, _report: &Report) {}

    /// Flushes everything, within a deadline, and prints the summary. Blocks, so it is not for an async thread.
    pub(crate) fn close(self) {}
}
