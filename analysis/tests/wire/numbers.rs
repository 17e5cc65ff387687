//! The figures of docs/definitions.md, and the mistakes that other tools have made with them.

use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tokenprobe_analysis::event::Outcome;
use tokenprobe_analysis::report::CountSource;

use crate::probe::{Probe, WALL_AT_ZERO, millis};
use crate::traffic::*;

const ROLE: &str = r#"{"choices":[{"index":0,"delta":{"role":"assistant","content":""}}]}"#;
const VLLM_ROLE: &str =
    r#"{"choices":[{"index":0,"delta":{"role":"assistant","content":""}}],"prompt_token_ids":null}"#;
const TOOL_CALL: &str =
    r#"{"choices":[{"index":0,"delta":{"tool_calls":[{"index":0,"function":{"arguments":"a"}}]}}]}"#;

fn counted(index: u32, members: &str, count: u64) -> String {
    format!(
        r#"{{"choices":[{{"index":{index},{members}}}],"usage":{{"prompt_tokens":5,"completion_tokens":{count}}}}}"#
    )
}

fn running(count: u64) -> String {
    counted(0, r#""delta":{"content":"a"}"#, count)
}

#[test]
fn requested_length_is_never_a_count() {
    let mut probe = Probe::new();
    probe.ask_stream(r#"{"stream":true,"max_tokens":4096}"#);
    for token in 0..550 {
        probe.at(212.0 + 11.7 * f64::from(token)).event(TOKEN);
    }
    let request = probe.event(FINISH).done().request();
    assert_eq!((request.output_tokens, request.input_tokens), (estimated(550), None));
    assert_eq!(request.parameters.max_tokens, Some(4096));
    let tbt = request.tbt.unwrap();
    assert_eq!([request.tpot.unwrap(), tbt.mean, tbt.p50, tbt.p99, tbt.max].map(millis), [Some(11.7); 5]);
    assert_eq!((tbt.count, tbt.source), (549, CountSource::Events));
    assert!((request.decode_tokens_per_second().unwrap() - 85.47).abs() < 0.01);
    assert!((request.total_tokens_per_second().unwrap() - 82.89).abs() < 0.01);
}

#[test]
fn time_unread_in_the_socket_is_part_of_ttft() {
    let (mut probe, request) = (Probe::new(), post(CHAT, ASK_STREAM));
    probe.at(400).read_part(request.as_bytes(), request.len(), Some(100.0));
    let request = probe.write(STREAM_HEAD).at(450).event(TOKEN).done().request();
    assert_eq!([request.socket_wait, request.ttft, request.duration].map(millis), [300.0, 350.0, 350.0].map(Some));
    assert_eq!(Duration::from_nanos(request.head.unix_nanos), WALL_AT_ZERO + Duration::from_millis(100));
}

#[test]
fn unknown_arrival_has_no_socket_wait() {
    assert_eq!(Probe::streaming().event(TOKEN).done().request().socket_wait, None);
}

#[test]
fn role_only_event_does_not_stop_the_ttft_clock() {
    let mut probe = Probe::streaming();
    probe.at(5).event(ROLE).at(500).event(TOKEN).at(510).event(TOKEN).event(FINISH).event(usage(5, 2)).done();
    assert_eq!([probe.request().ttft, probe.request().tpot].map(millis), [Some(500.0), Some(10.0)]);
    assert_eq!(probe.gaps, [(Duration::from_millis(10), 1)]);
}

#[test]
fn stream_with_no_token_has_no_ttft_and_no_count() {
    let mut probe = Probe::streaming();
    let request = probe.write(chunk(": ping\n\n")).event(ROLE).event(FINISH).done().request();
    assert_eq!((request.outcome, request.ttft, request.output_tokens), (Outcome::Ok, None, None));
    assert!(probe.ttfts.is_empty());
}

#[test]
fn reasoning_is_timed_under_either_name_and_is_no_answer() {
    for name in ["reasoning", "reasoning_content"] {
        let (mut probe, thought) = (Probe::streaming(), delta(&format!(r#""content":"","{name}":"hm""#)));
        probe.at(1175).event(&thought).at(1185).event(&thought).at(1195).event(TOKEN).event(FINISH);
        probe.event(r#"{"usage":{"completion_tokens":3,"completion_tokens_details":{"reasoning_tokens":2}}}"#);
        let request = probe.done().request();
        assert_eq!(
            [request.ttft, request.time_to_first_answer, request.tpot].map(millis),
            [1175.0, 1195.0, 10.0].map(Some)
        );
        assert_eq!((request.output_tokens, request.reasoning_tokens), (reported(3), Some(2)));
    }
}

#[test]
fn reply_of_reasoning_alone_is_timed_and_has_no_first_answer() {
    let mut probe = Probe::streaming();
    for token in 0..128 {
        probe.at(100 + 10 * token).event(delta(r#""reasoning":"hm""#));
    }
    let request = probe.event(FINISH).event(usage(5, 128)).done().request();
    assert_eq!([request.ttft, request.tpot, request.time_to_first_answer].map(millis), [Some(100.0), Some(10.0), None]);
}

#[test]
fn tool_call_has_a_tpot_only_where_both_ends_cover_its_tokens() {
    let tpot = |role: &str, count: Option<u64>| {
        let mut probe = Probe::streaming();
        probe.at(100).event(role).at(160).event(TOOL_CALL).at(170).event(TOOL_CALL).at(200).event(FINISH);
        if let Some(count) = count {
            probe.event(usage(5, count));
        }
        let request = probe.done().request();
        assert_eq!((request.outcome, millis(request.ttft)), (Outcome::Ok, Some(160.0)));
        millis(request.tpot)
    };
    assert_eq!(tpot(VLLM_ROLE, Some(11)), Some(10.0));
    assert_eq!(tpot(VLLM_ROLE, None), None);
    assert_eq!(tpot(ROLE, Some(11)), None);
    assert_eq!(tpot(ROLE, Some(2)), Some(10.0));
}

#[test]
fn llama_cpp_progress_events_are_neither_tokens_nor_the_first_output() {
    let progress =
        r#"{"choices":[{"index":0,"delta":{"role":"assistant"}}],"system_fingerprint":"b1-a","prompt_progress":{}}"#;
    let mut probe = Probe::streaming();
    probe.at(10).event(progress).at(500).event(TOKEN).at(510).event(TOKEN).at(520).event(FINISH).event(usage(5, 3));
    assert_eq!([probe.done().request().ttft, probe.request().tpot].map(millis), [Some(500.0), Some(10.0)]);
}

#[test]
fn empty_text_is_a_token_only_where_the_server_sends_it_for_one() {
    for (role, events, ttft) in [(VLLM_ROLE, 2, 10.0), (ROLE, 1, 20.0)] {
        let mut probe = Probe::streaming();
        probe.event(role).at(10).event(delta(r#""content":"""#)).event(delta(r#""tool_calls":[]"#)).at(20).event(TOKEN);
        probe.event(r#"{"choices":[{"index":0,"delta":{"content":""},"finish_reason":"stop"}]}"#);
        let request = probe.done().request();
        assert_eq!((request.token_events, millis(request.ttft)), (events, Some(ttft)));
        assert_eq!(millis(request.time_to_first_answer), Some(20.0));
    }
}

#[test]
fn trailing_usage_is_no_token_and_does_not_extend_decoding() {
    let mut probe = Probe::streaming();
    probe.at(990).event(TOKEN).at(1000).event(TOKEN).at(1050).event(FINISH).at(1100).event(usage(5, 2)).done();
    let request = probe.request();
    assert_eq!(
        [request.tpot, request.time_to_last_token, request.duration].map(millis),
        [10.0, 1000.0, 1100.0].map(Some)
    );
    assert_eq!((request.token_events, request.input_tokens, probe.gaps.len()), (2, reported(5), 1));
}

#[test]
fn time_between_tokens_leaves_out_ttft() {
    let mut probe = Probe::streaming();
    for token in 0..=10 {
        probe.at(1000 + 10 * token).event(TOKEN);
    }
    assert_eq!(millis(probe.done().request().tbt.unwrap().mean), Some(10.0));
}

#[test]
fn running_usage_shares_a_gap_among_its_tokens() {
    let mut probe = Probe::streaming();
    let request = probe.at(100).event(running(1)).at(130).event(running(4)).done().request();
    let tbt = request.tbt.unwrap();
    assert_eq!(
        (tbt.count, tbt.source, millis(tbt.p50), millis(tbt.max)),
        (3, CountSource::Reported, Some(10.0), Some(10.0))
    );
    assert_eq!((request.output_tokens, millis(request.tpot)), (reported(4), Some(10.0)));
    assert_eq!(probe.gaps, [(Duration::from_millis(30), 3)]);
}

#[test]
fn running_count_that_grows_with_no_text_is_a_token() {
    let mut probe = Probe::streaming();
    probe.at(10).event(running(1)).at(20).event(counted(0, r#""delta":{}"#, 2));
    probe.at(25).event(counted(0, r#""delta":{}"#, 2)).at(30).event(counted(0, r#""finish_reason":"stop""#, 3));
    assert_eq!((probe.done().request().token_events, millis(probe.request().tpot)), (3, Some(10.0)));
}

#[test]
fn token_ids_count_the_tokens() {
    let with_ids = |ids: &str| format!(r#"{{"choices":[{{"index":0,"text":"","token_ids":[{ids}]}}]}}"#);
    let mut probe = Probe::streaming();
    probe.at(1000).event(with_ids("7"));
    for event in 1..=10 {
        probe.at(1000 + 30 * event).event(with_ids("7, 8,9"));
    }
    let request = probe.done().request();
    assert_eq!((request.output_tokens, request.token_events, request.tbt.unwrap().count), (reported(31), 11, 30));
    assert_eq!([request.tpot, Some(request.tbt.unwrap().p99)].map(millis), [Some(10.0); 2]);
}

#[test]
fn final_usage_gives_tpot_for_events_of_several_tokens() {
    let mut probe = Probe::streaming();
    for event in 0..=10 {
        probe.at(1000 + 30 * event).event(TOKEN);
    }
    let request = probe.event(FINISH).event(usage(5, 31)).done().request();
    assert_eq!([request.tpot, Some(request.tbt.unwrap().mean)].map(millis), [Some(10.0), Some(30.0)]);
}

#[test]
fn tokens_and_not_events_are_counted_in_time_so_the_peak_rate_is_not_below_the_mean() {
    let (mut probe, mut tokens_by_second) = (Probe::streaming(), [0; 3]);
    probe.event(running(1));
    // 4.1 tokens an event, at 100 events a second.
    for event in 1..=300_u32 {
        probe.at(10 * event).event(running((1 + 41 * event / 10).into()));
        tokens_by_second[(event as usize - 1) / 100] += probe.gaps.pop().unwrap().1;
    }
    let mean = probe.done().request().decode_tokens_per_second().unwrap();
    assert_eq!((tokens_by_second, mean.round()), ([410; 3], 410.0));
}

#[test]
fn speculation_is_timed_by_the_token_and_not_by_the_event() {
    let mut probe = Probe::streaming();
    for event in 0..=100_u32 {
        probe.at(8.72 * f64::from(event)).event(running((1 + 256 * event / 100).into()));
    }
    let request = probe.done().request();
    assert_eq!([request.tpot, Some(request.tbt.unwrap().mean)].map(millis), [Some(3.406); 2]);
}

#[test]
fn tpot_is_the_same_whatever_the_ttft() {
    for ttft in [1, 1000, 60_000] {
        let mut probe = Probe::streaming();
        (0..=10).for_each(|event| _ = probe.at(ttft + 30 * event).event(TOKEN));
        assert_eq!(millis(probe.event(FINISH).event(usage(5, 31)).done().request().tpot), Some(10.0));
    }
}

#[test]
fn times_are_those_of_the_writes_however_late_the_client_receives_them() {
    let mut probe = Probe::streaming();
    probe.at(9).event(TOKEN).at(18).event(TOKEN).event(FINISH).event("[DONE]");
    // Nagle's algorithm held the bytes back for a delayed acknowledgement, so the client has them only now.
    let acknowledged = probe.sent;
    let request = probe.at(58).reset(acknowledged).request();
    assert_eq!([request.ttft, request.tpot, request.duration].map(millis), [9.0, 9.0, 18.0].map(Some));
    assert_eq!(request.outcome, Outcome::Ok);
}

#[test]
fn total_on_the_last_token_is_not_that_event_s_own_count() {
    let mut probe = Probe::streaming();
    probe.event(TOKEN).at(40).event(counted(0, r#""text":"a","finish_reason":"length""#, 5)).done();
    assert_eq!((probe.request().output_tokens, &probe.gaps), (reported(5), &vec![(Duration::from_millis(40), 1)]));
}

#[test]
fn count_of_zero_or_from_before_the_last_token_is_no_count() {
    assert_eq!(Probe::streaming().event(running(0)).event(running(0)).done().request().output_tokens, estimated(2));
    assert_eq!(Probe::streaming().event(running(1)).event(TOKEN).done().request().output_tokens, estimated(2));
    assert_eq!(Probe::streaming().event(TOKEN).event(usage(0, 0)).done().request().input_tokens, None);
}

#[test]
fn several_choices_are_one_request_with_its_prompt_counted_once() {
    let mut probe = Probe::new();
    probe.ask_stream(r#"{"stream":true,"n":2}"#);
    for count in 1..=3_u32 {
        probe.at(10 * count).event(counted(0, r#""text":"a""#, count.into()));
        probe.at(10 * count + 1).event(counted(1, r#""text":"a""#, count.into()));
    }
    probe.event(counted(1, r#""finish_reason":"length""#, 3)).event(counted(0, r#""finish_reason":"stop""#, 3));
    let request = probe.done().request();
    assert_eq!(
        (request.input_tokens, request.output_tokens, millis(request.tpot)),
        (reported(5), reported(6), Some(10.0))
    );
    assert_eq!(request.finish_reasons, ["stop".into(), "length".into()]);
    assert_eq!(probe.gaps, [(Duration::from_millis(10), 1); 4]);
}

#[test]
fn finish_that_sglang_holds_back_does_not_stretch_a_short_choice() {
    let said = |index, members| format!(r#"{{"choices":[{{"index":{index},{members},"matched_stop":null}}]}}"#);
    let mut probe = Probe::streaming();
    for token in 0..10 {
        probe.at(10 * token).event(said(0, r#""delta":{"content":"a"}"#));
        if token < 2 {
            probe.event(said(1, r#""delta":{"content":"a"}"#));
        }
    }
    probe.at(100).event(said(1, r#""finish_reason":"stop""#)).event(said(0, r#""finish_reason":"stop""#));
    assert_eq!(millis(probe.event(usage(5, 14)).done().request().tpot), Some(10.0));
}

#[test]
fn tokens_in_one_write_have_a_gap_of_zero() {
    let mut probe = Probe::streaming();
    let request = probe.at(10).write([event(TOKEN), event(TOKEN)].concat()).done().request();
    assert_eq!((request.tpot, request.decode_tokens_per_second()), (Some(Duration::ZERO), None));
    assert_eq!(probe.gaps, [(Duration::ZERO, 1)]);
}

#[test]
fn percentiles_are_within_half_a_percent_and_never_above_the_maximum() {
    for seed in 0..20 {
        let (mut random, mut probe, mut now) = (SmallRng::seed_from_u64(seed), Probe::streaming(), 0.0);
        for _ in 0..random.random_range(2..1000) {
            now += 10_f64.powf(random.random_range(-2.0..4.0));
            probe.at(now).event(TOKEN);
        }
        let tbt = probe.done().request().tbt.unwrap();
        probe.gaps.sort();
        for (percent, found) in [(50, tbt.p50), (99, tbt.p99), (100, tbt.max)] {
            let exact = probe.gaps[(probe.gaps.len() * percent).div_ceil(100) - 1].0;
            assert!(found <= tbt.max && found.abs_diff(exact) <= exact / 200, "seed {seed}: {found:?} for {exact:?}");
        }
    }
}
