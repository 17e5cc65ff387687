//! Steps with no GPU source, from tokens that leave together.

use tokenprobe_analysis::event::RequestEventKind;
use tokenprobe_analysis::report::{GapParts, StallCause, StepKind, StepSource};
use tokenprobe_analysis::{Pid, RequestId};

use crate::script::{API, Script, every, ms};

/// Twenty tokens 40 ms apart from 100 ms on, with `pause` more before the eleventh.
fn paused(offset: f64, pause: f64) -> impl Iterator<Item = f64> {
    every(100.0 + offset, 40.0, 10).chain(every(500.0 + pause + offset, 40.0, 10))
}

#[test]
fn tokens_that_leave_together_are_one_step() {
    let mut script = Script::new();
    let long = script.stream(0.0, every(100.0, 40.0, 5));
    script.stream(0.0, every(103.0, 39.0, 3));
    script.stream(150.0, every(179.0, 40.0, 2));
    let played = script.play();

    assert_eq!(played.batch_sizes(), [2, 2, 3, 2, 1]);
    assert_eq!(
        played.kinds(),
        [StepKind::Prefill, StepKind::Decode, StepKind::Mixed, StepKind::Decode, StepKind::Decode]
    );
    let steps = played.steps_of(long);
    assert_eq!((steps.source, steps.count, steps.mean_batch_size, steps.confidence), (StepSource::Wire, 5, 2.0, 1.0));
}

#[test]
fn what_the_wire_cannot_know_is_absent() {
    let mut script = Script::new();
    let id = script.stream(0.0, every(100.0, 40.0, 3));
    let played = script.play();

    let steps = played.steps_of(id);
    assert_eq!(steps.parts, GapParts { unattributed: played.request(id).duration, ..GapParts::default() });
    assert_eq!((steps.gpu_share, steps.energy_joules), (None, None));
    assert!(played.steps.iter().all(|step| step.busy.is_empty()));
    assert_eq!((played.steps[0].duration, ms(played.steps[1].duration)), (None, 40.0));
}

#[test]
fn a_lone_request_is_reported_at_the_next_tick() {
    let mut script = Script::new();
    script.stream(0.0, every(100.0, 40.0, 3));
    assert!(script.play().waits[0] <= 20.0);
}

#[test]
fn steps_of_a_millisecond_are_not_taken_for_a_burst() {
    let mut script = Script::new();
    script.stream(0.0, every(10.0, 1.0, 1000));
    assert!((995..=1000).contains(&script.play().steps.len()));
}

#[test]
fn a_burst_of_speculation_is_one_step_and_no_stall() {
    let mut script = Script::new();
    let id = script.stream(0.0, every(100.0, 80.0, 10).flat_map(|step| every(step, 0.1, 5)));
    let played = script.play();

    assert_eq!(played.batch_sizes(), [1; 10]);
    assert!(played.steps.iter().all(|step| step.tokens.len() == 5));
    assert_eq!(played.stalls(id), []);
}

#[test]
fn the_step_that_makes_the_end_of_text_is_counted() {
    let mut script = Script::new();
    let id = script.request(0.0);
    script.tell(id, 99.9, RequestEventKind::Began { choice: 0 });
    every(100.0, 40.0, 7).for_each(|at| script.token_of(id, 0, at, None));
    script.finish(id, 380.0);
    let played = script.play();
    assert_eq!((played.steps.len(), played.steps_of(id).count), (8, 8));
}

#[test]
fn a_writer_thread_that_is_held_up_adds_no_step() {
    // The nearer a token comes to a later wave, and the more of them do, the more could as well be of that wave.
    for (late, least_confident) in [(25.0, 1.0), (35.0, 0.8), (45.0, 0.95), (90.0, 0.6)] {
        let mut script = Script::new();
        script.stream(0.0, every(100.0, 40.0, 20));
        let held = |at: f64| if (500.0..500.0 + late).contains(&at) { 500.0 + late + (at - 500.0) / 100.0 } else { at };
        let id = script.stream(0.0, every(101.0, 40.0, 20).map(held));
        let played = script.play();
        assert!(played.matches(id).into_iter().map(|(step, _)| step).eq(0..20), "{late} ms late");
        assert!(played.steps_of(id).confidence >= least_confident, "{late} ms late");
    }
}

#[test]
fn a_wave_close_behind_the_lone_token_of_a_prompt_shifts_no_later_wave() {
    for behind in [0.5, 4.0, 8.0, 12.0] {
        let mut script = Script::new();
        let decoding = |offset: f64| every(400.0 + behind + offset, 15.0, 30);
        let running =
            [0.0, 0.2].map(|offset| script.stream(0.0, every(100.0 + offset, 15.0, 12).chain(decoding(offset))));
        let new = script.stream(260.0, [400.0].into_iter().chain(decoding(0.4)));
        let played = script.play();

        let last_steps = |id| played.matches(id).split_off(played.matches(id).len() - 25);
        assert!(running.map(last_steps).iter().all(|steps| *steps == last_steps(new)), "{behind} ms behind");
        assert!(last_steps(new).iter().all(|&(_, confident)| confident), "{behind} ms behind");
        assert!(behind < 1.0 || played.batch_sizes()[11..15] == [2, 1, 3, 3], "{behind} ms behind");
    }
}

#[test]
fn each_choice_has_a_place_in_the_batch() {
    let mut script = Script::new();
    let id = script.request(0.0);
    for at in every(100.0, 40.0, 4) {
        (0..2).for_each(|choice| script.token_of(id, choice, at + f64::from(choice), None));
    }
    script.end(id, 222.0);
    let played = script.play();
    assert_eq!((played.batch_sizes(), played.steps_of(id).count), (vec![2; 4], 4));
}

#[test]
fn workers_on_one_port_are_one_server_and_another_port_is_another() {
    let mut script = Script::new();
    for (pid, port) in [(API, 8000), (Pid(200), 8000), (Pid(300), 9000)] {
        script.process(pid, &[]);
        let id = script.request_to((pid, port), 0.0, true);
        script.answer(id, every(100.0, 40.0, 3));
    }
    let mut steps: Vec<_> = script.play().steps.iter().map(|step| (step.server_port, step.batch_size)).collect();
    steps.sort_unstable();
    assert_eq!(steps, [[(8000, 2); 3], [(9000, 1); 3]].concat());
}

#[test]
fn a_long_step_is_blamed_on_the_request_whose_first_token_it_made() {
    let mut script = Script::new();
    let running = script.stream(0.0, paused(0.0, 900.0));
    let long = script.stream(450.0, every(1401.0, 40.0, 3));
    script.stream(455.0, every(2000.0, 40.0, 3));
    assert_eq!(script.play().stalls(running), [(10, StallCause::Prefill, Some(long))]);
}

#[test]
fn a_step_that_only_reads_a_prompt_is_blamed_too() {
    let mut script = Script::new();
    let running = script.stream(0.0, paused(0.0, 300.0));
    let long = script.stream(450.0, every(760.0, 40.2, 3));
    let played = script.play();
    assert_eq!(played.stalls(running), [(10, StallCause::Prefill, Some(long))]);
    assert_eq!((played.steps[10].kind, played.steps_of(running).count), (StepKind::Prefill, 20));
}

#[test]
fn every_chunk_of_a_prompt_is_blamed_although_its_first_token_comes_after_the_stream_has_ended() {
    let mut script = Script::new();
    let running = script.stream(0.0, every(100.0, 40.0, 10).chain(every(860.0, 400.0, 3)));
    let long = script.stream(450.0, every(5000.0, 40.0, 3));
    let played = script.play();

    assert_eq!(played.stalls(running), [10, 11, 12].map(|token| (token, StallCause::Prefill, Some(long))));
    assert!(played.waits[0] <= 620.0);
}

#[test]
fn a_request_that_is_not_streamed_is_blamed_for_the_long_step_after_its_arrival() {
    let mut script = Script::new();
    let running = script.stream(0.0, paused(0.0, 300.0));
    let long = script.request_to((API, 8000), 450.0, false);
    script.end(long, 1000.0);
    let played = script.play();
    assert_eq!(played.stalls(running), [(10, StallCause::Prefill, Some(long))]);
    assert_eq!(played.request(long).steps, None);
}

#[test]
fn a_request_that_only_waits_for_a_place_is_not_blamed() {
    let mut script = Script::new();
    let running = script.stream(0.0, paused(0.0, 300.0));
    script.stream(10.0, every(1300.0, 40.0, 3));
    assert_eq!(script.play().stalls(running), [(10, StallCause::Unknown, None)]);
}

#[test]
fn a_gap_that_ordinary_steps_fill_is_no_stall() {
    let mut script = Script::new();
    script.stream(0.0, every(100.0, 40.0, 30));
    let emoji = script.stream(0.0, paused(1.0, 160.0));
    assert_eq!(script.play().stalls(emoji), []);
}

#[test]
fn a_full_socket_makes_the_client_the_cause() {
    let mut script = Script::new();
    script.stream(0.0, every(100.0, 40.0, 30));
    let slow: RequestId = script.stream(0.0, paused(1.0, 160.0));
    script.tell(slow, 501.0, RequestEventKind::SocketFull);
    assert_eq!(script.play().stalls(slow), [(10, StallCause::Client, None)]);
}

#[test]
fn only_the_worst_stalls_are_kept_in_the_order_of_their_tokens() {
    let mut script = Script::new();
    let gaps = (1..400).map(|token| if token % 10 == 0 { 100.0 + f64::from(token) } else { 10.0 });
    let times = gaps.scan(100.0, |at, gap| Some(std::mem::replace(at, *at + gap)));
    let id = script.stream(0.0, times);
    let tokens: Vec<_> = script.play().stalls(id).into_iter().map(|(token, ..)| token).collect();
    assert_eq!(tokens, (24..40).map(|stall| stall * 10).collect::<Vec<_>>());
}
