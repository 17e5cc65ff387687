//! Steps from calls into libcuda, in the shapes that servers make them.

use tokenprobe_analysis::gpu::Function::{self, *};
use tokenprobe_analysis::report::StepSource;

use crate::script::{ENGINE, Played, Script, every, millis, ms};

/// Makes the calls, each at its time within a step, for ten steps of 20 ms. A token leaves 19 ms into each.
fn repeat(mut script: Script, calls: &[(Function, f64, Option<f64>)]) -> Played {
    for start in every(100.0, 20.0, 10) {
        for &(function, entered, returned) in calls {
            script.call(ENGINE, function, start + entered, returned.map(|at| start + at));
        }
    }
    let id = script.stream(99.0, every(119.0, 20.0, 10));
    let played = script.play();
    assert_eq!(played.matches(id), (0..10).map(|step| (step, true)).collect::<Vec<_>>());
    assert_eq!((played.steps.len(), played.steps_of(id).source), (10, StepSource::Uprobes));
    played
}

const LLAMA_CPP: [(Function, f64, Option<f64>); 6] = [
    (StreamWait { stream: 2 }, 0.1, Some(0.2)),
    (StreamWait { stream: 2 }, 0.3, Some(0.4)),
    (GraphLaunch { graph: 1, stream: 1 }, 0.5, None),
    (CopyToHostAsync { bytes: 200_000, stream: 1 }, 0.6, None),
    (StreamWait { stream: 1 }, 0.7, Some(18.0)),
    (StreamWait { stream: 1 }, 18.2, Some(18.3)),
];

#[test]
fn the_several_waits_of_llama_cpp_make_one_step() {
    let played = repeat(Script::new(), &LLAMA_CPP);
    assert_eq!(millis(played.steps[1].ready), 138.0);
    assert_eq!(played.requests[0].steps.as_ref().unwrap().gpu_share, None);
}

#[test]
fn eager_kernels_are_unattributed_and_the_stop_check_is_no_step() {
    let played = repeat(
        Script::new(),
        &[
            (CopyToHostAsync { bytes: 8, stream: 0 }, 18.0, None),
            (StreamWait { stream: 0 }, 18.1, Some(18.2)),
            (CopyToHostAsync { bytes: 1, stream: 0 }, 18.5, None),
            (StreamWait { stream: 0 }, 18.6, Some(18.7)),
        ],
    );
    let parts = played.requests[0].steps.as_ref().unwrap().parts;
    assert_eq!(parts.gpu_idle, None);
    assert!(ms(parts.unattributed) > 170.0, "{parts:?}");
}

#[test]
fn what_is_captured_into_a_graph_is_not_run() {
    let mut script = Script::new();
    script.call(ENGINE, BeginCapture { stream: 1 }, 99.1, None);
    script.call(ENGINE, GraphLaunch { graph: 7, stream: 1 }, 99.2, None);
    script.call(ENGINE, CopyToHostAsync { bytes: 8, stream: 1 }, 99.3, None);
    script.call(ENGINE, EndCapture { stream: 1 }, 99.4, None);
    script.call(ENGINE, ContextWait, 99.5, Some(99.6));
    repeat(script, &LLAMA_CPP);
}

#[test]
fn a_copy_of_unstated_direction_closes_a_step_where_no_other_does() {
    let launch = (GraphLaunch { graph: 1, stream: 1 }, 0.5, None);
    let (upload, download) = ((CopyAsync { stream: 1 }, 0.1, None), (CopyAsync { stream: 1 }, 0.6, None));
    repeat(Script::new(), &[upload, launch, download, (ContextWait, 0.7, Some(18.0))]);
}
