//! The uprobes on the real driver's functions. Before `cuInit` every call fails, so made-up arguments will do.

use tokenprobe_analysis::gpu::Function::{self, *};
use tokenprobe_tests::Agent;
use tokenprobe_tests::cuda::{Host, recorded};
use tokenprobe_tests::programs::nvidia::Nvidia;

/// The flags of `cuGetProcAddress`.
const LEGACY_STREAM: u64 = 1;
const PER_THREAD_STREAM: u64 = 2;

/// Runs a script of commands, and checks that the agent saw what each was meant to show.
fn assert_seen(script: impl FnOnce(u32) -> Vec<(String, Function)>) {
    let mut host = Host::start(|command| command);
    host.load(&Nvidia::install().unwrap().libcuda);
    let pid = host.process.id();
    let agent = Agent::start(["--gpu", "uprobes", "--pid", &pid.to_string()]);

    let (commands, expected): (Vec<_>, Vec<_>) = script(pid).into_iter().unzip();
    for command in commands {
        assert_ne!(host.ask(&command), 0, "{command}");
    }
    assert_eq!(recorded::functions(&recorded::calls(&agent.stop().recording, pid)), expected);
    host.exit_cleanly();
}

/// What a runtime asks the driver for. Each is given the null stream, which the probes should report as `stream`.
fn as_the_runtime_asks(version: u32, stream: u64) -> [(&'static str, &'static str, Function); 13] {
    // CUDA 13 dropped an argument.
    let batch = if version < 13_000 { "1 2 3 4 5 6 7 out 0" } else { "1 2 3 4 5 6 7 0 9" };
    [
        ("cuGraphLaunch", "77 0", GraphLaunch { graph: 77, stream }),
        ("cuMemcpyDtoHAsync", "1 2 24 0", CopyToHostAsync { bytes: 24, stream }),
        ("cuMemcpyDtoH", "1 2 40", CopyToHost { bytes: 40 }),
        ("cuMemcpyAsync", "1 2 3 0", CopyAsync { stream }),
        ("cuMemcpyBatchAsync", batch, CopyAsync { stream }),
        ("cuEventRecord", "88 0", EventRecord { event: 88, stream }),
        ("cuEventRecordWithFlags", "88 0 1", EventRecord { event: 88, stream }),
        // This one reads its event even before `cuInit`, unless that is null.
        ("cuEventSynchronize", "0 88", EventWait { event: 0 }),
        ("cuStreamSynchronize", "0", StreamWait { stream }),
        ("cuCtxSynchronize", "0", ContextWait),
        ("cuStreamBeginCapture", "0 1", BeginCapture { stream }),
        ("cuStreamBeginCaptureToGraph", "0 77", BeginCapture { stream }),
        ("cuStreamEndCapture", "0 out", EndCapture { stream }),
    ]
}

#[test]
fn every_function_that_the_driver_gives_to_a_cuda_12_or_13_runtime_is_probed() {
    assert_seen(|main_thread| {
        let mut script = Vec::new();
        for version in [12_080, 13_000] {
            for (flags, stream) in [(LEGACY_STREAM, 0), (PER_THREAD_STREAM, main_thread.into())] {
                let calls = as_the_runtime_asks(version, stream);
                script.extend(
                    calls.map(|(name, given, seen)| (format!("look-up {name} {version} {flags} {given}"), seen)),
                );
            }
        }
        script
    });
}

#[test]
fn a_default_stream_has_one_name_however_it_is_spelt() {
    assert_seen(|main_thread| {
        let own = u64::from(main_thread);
        let cases = [(" 0", 0), (" 1", 0), (" 2", own), ("_ptsz 0", own), ("_ptsz 1", 0), ("_ptsz 2", own)];
        cases.map(|(rest, stream)| (format!("call cuStreamSynchronize{rest}"), StreamWait { stream })).into()
    });
}
