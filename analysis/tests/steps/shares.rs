//! Each request's share of GPU seconds and joules.

use tokenprobe_analysis::event::RequestEventKind;
use tokenprobe_analysis::gpu::EnergyReading;
use tokenprobe_analysis::report::Steps;
use tokenprobe_analysis::{Event, RequestId};

use crate::script::{API, ENGINE, PORT, Played, Script, every, ms, time};

/// A GPU of 100 W, so that a step costs a joule, runs a hundred steps of 10 ms from 1 s on.
fn busy_for_a_second() -> Script {
    let mut script = Script::new();
    script.shim(ENGINE, "GPU-0", true, 4000.0);
    script.meter("GPU-0", &[ENGINE], 100.0, 4000.0);
    every(1000.0, 10.0, 100).for_each(|start| script.graph_step(ENGINE, start, start + 10.0));
    script
}

/// Milliseconds and joules, to a thousandth, and whether they are estimates.
fn share(played: &Played, id: RequestId) -> (f64, f64, bool) {
    let &Steps { gpu_share, energy_joules, share_estimated, .. } = played.steps_of(id);
    let round = |value: f64| (value * 1000.0).round() / 1000.0;
    (round(ms(gpu_share)), round(energy_joules.expect("the energy is known")), share_estimated)
}

#[test]
fn a_step_is_split_evenly_over_its_batch() {
    let mut script = busy_for_a_second();
    let long = script.stream(999.0, every(1011.0, 10.0, 100));
    let short = script.stream(999.0, every(1011.0, 10.0, 40));
    let played = script.play();
    assert_eq!([long, short].map(|id| share(&played, id)), [(800.0, 80.0, false), (200.0, 20.0, false)]);
}

#[test]
fn the_time_that_a_prompt_adds_to_a_step_is_charged_to_it() {
    let mut script = busy_for_a_second();
    script.graph_step(ENGINE, 2000.0, 2110.0);
    let running = script.stream(999.0, every(1011.0, 10.0, 100).chain([2111.0]));
    let prompt = script.stream(1995.0, [2111.0]);
    let played = script.play();
    assert_eq!([running, prompt].map(|id| share(&played, id)), [(1005.0, 100.5, false), (105.0, 10.5, false)]);
}

#[test]
fn shares_are_estimates_only_while_a_request_that_is_not_streamed_is_live() {
    let mut script = busy_for_a_second();
    let beside = script.stream(999.0, every(1011.0, 10.0, 50));
    let unstreamed = script.request_to((API, PORT), 999.0, false);
    script.end(unstreamed, 1501.0);
    let after = script.stream(1499.0, every(1511.0, 10.0, 50));
    let played = script.play();

    // The first step is seen to read only the streamed prompt.
    let shares = [beside, unstreamed, after].map(|id| share(&played, id));
    assert_eq!(shares, [(255.0, 25.5, true), (245.0, 24.5, true), (500.0, 50.0, false)]);
}

#[test]
fn a_request_that_was_refused_takes_no_share() {
    let mut script = busy_for_a_second();
    let running = script.stream(999.0, every(1011.0, 10.0, 100));
    let refused = script.request_to((API, PORT), 1205.0, false);
    script.tell(refused, 1225.0, RequestEventKind::Responded { status: 400, streamed: false });
    script.end(refused, 1225.0);
    let played = script.play();
    assert_eq!((share(&played, running), &played.request(refused).steps), ((1000.0, 100.0, false), &None));
}

#[test]
fn servers_on_one_gpu_split_its_energy_while_both_have_requests() {
    let mut neighbour = Script::new();
    neighbour.shim(ENGINE, "GPU-0", true, 4000.0);
    every(1000.0, 10.0, 50).for_each(|start| neighbour.graph_step(ENGINE, start, start + 10.0));
    neighbour.stream(1000.0, every(1010.0, 10.0, 50));
    let mut script = busy_for_a_second();
    script.stream(1000.0, every(1010.0, 10.0, 100));
    script.add_neighbour(neighbour);
    let played = script.play();
    assert_eq!([0, 1].map(|id| share(&played, RequestId(id)).1), [75.0, 25.0]);
}

#[test]
fn an_energy_counter_that_starts_again_costs_nothing_extra() {
    let mut script = Script::new();
    for at in every(0.0, 250.0, 16) {
        let millijoules = (100.0 * if at < 1400.0 { at + 1e6 } else { at - 1400.0 }) as u64;
        let reading = EnergyReading { at: time(at), device: "GPU-0".into(), millijoules, users: vec![API] };
        script.add(at, Event::Energy(reading));
    }
    let id = script.stream(999.0, every(1000.0, 10.0, 101));
    let joules = script.play().steps_of(id).energy_joules.unwrap();
    assert!((joules - 100.0).abs() < 0.2, "{joules}");
}

#[test]
fn with_no_energy_counter_the_joules_are_absent() {
    let mut script = Script::new();
    script.shim(ENGINE, "GPU-0", true, 1000.0);
    script.graph_step(ENGINE, 100.0, 110.0);
    let id = script.stream(99.0, [111.0]);
    let played = script.play();
    assert_eq!((ms(played.steps_of(id).gpu_share), played.steps_of(id).energy_joules), (10.0, None));
}
