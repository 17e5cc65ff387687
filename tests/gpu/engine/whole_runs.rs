//! What a user gets beyond the match: no set-up, a replay, and each request's cost.

use std::fs;
use std::process::Command;

use serde_json::Value;
use tokenprobe_tests::agent_path;
use tokenprobe_tests::engine::Pattern;
use tokenprobe_tests::nvml::{Nvml, WATTS};

use super::gaps::{seconds, tokens_of};
use super::matches::{ready_times, true_pass};
use super::scene::{Source, Stage};
use super::{APART, OVERLAPPED, assert_tokens_have_their_steps, load, with_each};

fn metered(servers: &[Pattern]) -> Stage {
    let mut stage = Stage::new(servers);
    stage.nvml = Some(Nvml::with_one_gpu());
    stage
}

#[test]
fn launched_server_gets_device_times_with_no_set_up() {
    assert_tokens_have_their_steps(Source::Cupti, 95, || Stage::new(&[OVERLAPPED]).launch().run(load::steady));
}

#[test]
fn replay_gives_the_same_requests_and_steps_as_the_live_run() {
    with_each(&[Source::Cupti, Source::Uprobes], |source| {
        let run = metered(&[OVERLAPPED]).attach(source).run(load::everything);
        assert!(run.agent.requests.iter().all(|request| request["steps"]["source"] == source.name()));

        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("recording"), &run.agent.recording).unwrap();
        let mut replay = Command::new(agent_path());
        replay.current_dir(&folder).args(["replay", "recording", "--json", "requests", "--steps", "steps"]);
        let output = replay.output().unwrap();
        assert!(output.status.success(), "{output:?}");

        let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
        let requests: Vec<Value> = read("requests").lines().map(|line| line.parse().unwrap()).collect();
        assert!(requests == run.agent.requests, "the requests differ with {source:?}");
        assert!(read("steps") == run.step_lines, "the steps differ with {source:?}");
    });
}

#[test]
fn device_times_and_delivery_times_are_the_true_ones() {
    let run = Stage::new(&[Pattern { followers: 1, ..APART }]).attach(Source::Cupti).run(load::steady);
    let truth = &run.truths[0];
    for step in run.steps_of(truth) {
        assert_eq!(true_pass(truth, &step, Source::Cupti).unwrap().ready, Some(step.ready_ns));
        assert_eq!(step.busy_s.as_object().map(|gpus| gpus.len()), Some(2), "{step:?}");
    }

    let shared_out: f64 = run.requests_of(truth).map(|request| seconds(&request["steps"]["gpu_share_s"])).sum();
    let busy = truth.passes.iter().map(|pass| pass.busy).sum::<u64>() as f64 / 1e9;
    println!("simulated: {shared_out} GPU seconds shared out, of {busy}");
    assert!((shared_out / busy - 1.0).abs() < 0.01, "{shared_out} GPU seconds were shared out, of {busy}");

    let ready = ready_times(truth);
    for request in run.requests_of(truth).filter(|request| request["steps"]["confidence"] == 1.0) {
        let (mut delivery, mut doubt, mut previous) = (0, 0, 0);
        for token in tokens_of(request, truth) {
            delivery += token.write.start - ready[&token.step].max(previous);
            (doubt, previous) = (doubt + token.write.length(), token.write.start);
        }
        let reported = (seconds(&request["steps"]["delivery_s"]) * 1e9) as u64;
        assert!(reported.abs_diff(delivery) <= doubt, "delivery took {delivery} ± {doubt} ns: {request}");
    }
}

#[test]
fn requests_of_two_servers_share_the_joules_that_their_gpu_used() {
    with_each(&[Source::Cupti, Source::Uprobes], |source| {
        let run = metered(&[APART, OVERLAPPED]).attach(source).run(load::steady);
        let joules = |request: &Value| request["steps"]["energy_j"].as_f64().unwrap_or_else(|| panic!("{request}"));
        let shared_out: f64 = run.agent.requests.iter().map(joules).sum();

        let passes = || run.truths.iter().flat_map(|truth| &truth.passes);
        let (began, ended) = (passes().map(|pass| pass.began).min(), passes().filter_map(|pass| pass.ready).max());
        let in_joules = |nanos: f64| nanos / 1e9 * f64::from(WATTS);
        let used = in_joules((ended.unwrap() - began.unwrap()) as f64);

        // A busy machine can hold the agent up between reading the counter and reading the clock.
        let events = run.agent.recording.lines().map(|line| line.parse::<Value>().unwrap());
        let lateness =
            |reading: &Value| Some(in_joules(reading["at"].as_f64()?) - reading["millijoules"].as_f64()? / 1e3);
        let doubt = events.filter_map(|event| lateness(&event["energy"])).fold(0.0, f64::max);
        println!("simulated, {source:?}: {shared_out:.1} J shared out, of {used:.1} ± {doubt:.1}");
        assert!((shared_out - used).abs() < 0.02 * used + 2.0 * doubt, "{shared_out} J of {used} ± {doubt}");
    });
}
