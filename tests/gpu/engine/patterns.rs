//! In each way in which engines run their steps, and from each source, tokens get their steps and stalls their causes.

use tokenprobe_tests::engine::{LONG_PROMPT, Launch, Pattern};

use super::scene::{Source, Stage};
use super::{APART, OVERLAPPED, PLAIN, assert_gaps_are_explained, assert_tokens_have_their_steps, load, with_each};

const SOURCES: [Source; 3] = [Source::Cupti, Source::LightCupti, Source::Uprobes];
const LEVELS: [Source; 2] = [Source::Cupti, Source::LightCupti];

fn check(servers: &[Pattern]) {
    check_with(&SOURCES, servers, &[], 95);
}

fn check_with(sources: &[Source], servers: &[Pattern], variables: &[(&'static str, &'static str)], confident: usize) {
    with_each(sources, |source| {
        assert_tokens_have_their_steps(source, confident, || {
            let mut stage = Stage::new(servers);
            stage.variables = variables.to_vec();
            let run = stage.attach(source).run(load::everything);
            run.truths.iter().for_each(|truth| assert_gaps_are_explained(&run, truth, source));
            run
        });
    });
}

#[test]
fn eager_steps_are_followed() {
    check(&[Pattern { launch: Launch::Eager, ..PLAIN }]);
}

#[test]
fn full_graph_steps_are_followed() {
    check(&[PLAIN]);
}

#[test]
fn piecewise_steps_are_followed_in_another_process() {
    check(&[Pattern { launch: Launch::Piecewise, ..APART }]);
}

#[test]
fn two_steps_in_flight_are_told_apart() {
    check(&[OVERLAPPED]);
}

#[test]
fn ranks_that_all_copy_results_are_counted_once() {
    check(&[Pattern { followers: 1, followers_copy: true, ..OVERLAPPED }]);
}

#[test]
fn ranks_of_which_one_copies_results_are_counted_once() {
    check(&[Pattern { followers: 2, ..APART }]);
}

#[test]
fn every_chunk_of_a_prompt_is_blamed_on_its_request() {
    check(&[Pattern { chunk: LONG_PROMPT, ..OVERLAPPED }]);
}

/// Order does not show whether such a stream has caught up, so this pattern falls short of 95% confident matches.
#[test]
fn several_events_from_one_step_are_doubted_rather_than_mismatched() {
    check_with(&SOURCES, &[Pattern { most_tokens_a_step: 3, ..PLAIN }], &[], 70);
}

#[test]
fn several_tokens_in_an_event_come_from_one_step() {
    check(&[Pattern { most_tokens_a_step: 4, merges_tokens: true, ..OVERLAPPED }]);
}

#[test]
fn two_servers_on_one_gpu_each_get_their_own_steps() {
    check(&[APART, OVERLAPPED]);
}

#[test]
fn records_may_come_late_and_out_of_order() {
    check_with(&LEVELS, &[OVERLAPPED], &[("CUPTI_DOUBLE_LATE_MS", "120")], 95);
}

#[test]
fn records_may_have_zero_timestamps() {
    check_with(&LEVELS, &[APART], &[("CUPTI_DOUBLE_UNTIMED_EVERY", "101")], 95);
}
