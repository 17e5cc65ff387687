//! `tokenprobe replay`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::ensure;
use tokenprobe_analysis::event::RequestEvent;
use tokenprobe_analysis::{Analyzer, Event, Timestamp};
use tokio::signal::unix::{SignalKind, signal};
use tracing::info;

use crate::export::{OutputArgs, Outputs};
use crate::losses::{Losses, Stage};
use crate::recording::Recording;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// A file that `tokenprobe run --record` wrote; `-` is standard input
    file: PathBuf,

    #[command(flatten)]
    outputs: OutputArgs,
}

pub(crate) fn main(args: Args) -> anyhow::Result<ExitCode> {
    let recording = Recording::open(&args.file)?;
    ensure!(
        !args.outputs.writes_to(&args.file),
        "{} is both replayed and written: name another output",
        args.file.display()
    );
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let losses = Losses::default();
    let mut outputs = runtime.block_on(Outputs::open_lossless(&args.outputs, &losses))?;

    let (mut analyzer, mut now) = (Analyzer::default(), Timestamp::default());
    let mut played = recording.play(|event| {
        outputs.record(event);
        analyzer.handle_event(event);
        export_reports(&mut analyzer, &mut outputs);
        if let &(Event::Tick(at) | Event::Request(RequestEvent { at, .. })) = event {
            now = at;
            outputs.observe(now, &analyzer);
        }
    });
    analyzer.finish();
    export_reports(&mut analyzer, &mut outputs);
    outputs.observe(now, &analyzer);

    if played.is_ok() && args.outputs.serves_metrics() {
        played = runtime.block_on(serve_until_signal(&outputs));
    }
    outputs.close();
    played?;
    let delivered = losses.totals().iter().all(|&(stage, _, lost)| stage != Stage::Export || lost == 0);
    Ok(if delivered { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn export_reports(analyzer: &mut Analyzer, outputs: &mut Outputs) {
    while let Some(report) = analyzer.poll_report() {
        outputs.export(&report);
    }
}

async fn serve_until_signal(outputs: &Outputs) -> anyhow::Result<()> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    outputs.set_ready();
    info!("the recording is replayed; its metrics are served until SIGINT or SIGTERM");
    tokio::select! {
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
    }
}
