//! Every way that a request can end, and the outcome and duration that each gives.

use tokenprobe_analysis::event::{Outcome, RequestEventKind};
use tokenprobe_analysis::socket::{Closure, SocketEventKind};
use tokenprobe_analysis::{Analyzer, Event, Fault, Report};

use crate::probe::{Probe, millis};
use crate::traffic::*;

#[track_caller]
fn assert_ends(probe: &Probe, outcome: Outcome, duration: f64) {
    assert_eq!((probe.request().outcome, millis(probe.request().duration)), (outcome, Some(duration)));
    assert_eq!(probe.faults, []);
}

fn two_tokens() -> Probe {
    let mut probe = Probe::streaming();
    probe.at(10).event(TOKEN).at(20).event(TOKEN);
    probe
}

/// The client's FIN comes at 100 ms, and the whole reply at 900. Also gives where the reply began.
fn reply_after_shutdown(status: u16) -> (Probe, u64) {
    let mut probe = Probe::new();
    let start = probe.sent;
    probe.read(post(CHAT, "{}")).at(100).client_shutdown().at(900).write(response(status, REPLY));
    assert_eq!(probe.requests, []);
    (probe, start)
}

#[test]
fn every_client_that_resets_in_mid_stream_is_an_abort() {
    let mut probe = Probe::new();
    for _ in 0..5 {
        probe.open().at(0).ask_stream(ASK_STREAM).at(10).event(TOKEN).at(15).reset(0);
    }
    let ends: Vec<_> = probe.requests.iter().map(|it| (it.outcome, millis(it.duration), millis(it.ttft))).collect();
    assert_eq!(ends, [(Outcome::Aborted, Some(15.0), Some(10.0)); 5]);
}

#[test]
fn abort_ends_at_the_disconnect_but_not_before_the_last_token() {
    assert_ends(two_tokens().at(25).client_shutdown().at(30).event(TOKEN).at(31).reset(0), Outcome::Aborted, 30.0);
    assert_ends(two_tokens().at(25).client_shutdown().at(90).write(chunk(":\n\n")).reset(0), Outcome::Aborted, 25.0);
}

#[test]
fn server_that_gives_up_on_a_client_that_left_is_an_abort() {
    assert_ends(two_tokens().at(25).client_shutdown().at(90).server_shutdown(), Outcome::Aborted, 25.0);
    assert_ends(two_tokens().at(25).client_shutdown().at(90).write(LAST_CHUNK), Outcome::Aborted, 25.0);
}

#[test]
fn empty_reply_is_an_abort_if_the_client_had_left_and_else_an_error() {
    let ask = post(CHAT, "{}");
    let empty = response(200, "");
    assert_ends(Probe::new().read(&ask).at(100).client_shutdown().at(900).write(&empty), Outcome::Aborted, 100.0);
    assert_ends(Probe::new().read(&ask).at(900).write(&empty), Outcome::Error, 900.0);
}

#[test]
fn client_that_leaves_before_any_response_is_an_abort_with_no_status() {
    let mut probe = Probe::new();
    assert_ends(probe.read(post_head(CHAT, "", 100) + "{").at(50).close(), Outcome::Aborted, 50.0);
    assert_eq!(probe.request().http_status, None);
}

#[test]
fn half_close_is_no_abort_if_the_reply_completes() {
    let mut probe = Probe::new();
    probe.client_shutdown().at(1).ask_stream(ASK_STREAM).at(1000).tick().event(TOKEN).event(FINISH);
    probe.at(1501).tick().event(usage(5, 1)).done().server_shutdown().tell(SocketEventKind::Closed(Closure::ByServer));
    assert_ends(&probe, Outcome::Ok, 1500.0);
    assert_eq!(probe.request().output_tokens, reported(1));
}

#[test]
fn reply_after_a_half_close_is_ok_once_no_reset_has_come() {
    let (mut probe, _) = reply_after_shutdown(200);
    assert_eq!(probe.at(1100).tick().requests, []);
    assert_ends(probe.at(1150).tick(), Outcome::Ok, 900.0);
}

#[test]
fn reply_that_nobody_acknowledged_is_an_abort() {
    for status in [200, 499] {
        let (mut probe, start) = reply_after_shutdown(status);
        assert_ends(probe.server_shutdown().at(901).reset(start), Outcome::Aborted, 100.0);
        assert_eq!(probe.request().total_tokens_per_second(), None);
    }
}

#[test]
fn reset_after_the_reply_was_acknowledged_is_no_abort() {
    let (mut probe, start) = reply_after_shutdown(200);
    assert_ends(probe.at(901).reset(start + 20), Outcome::Ok, 900.0);
}

#[test]
fn client_that_closes_at_the_end_marker_is_ok() {
    assert_ends(two_tokens().event("[DONE]").at(21).reset(0), Outcome::Ok, 20.0);
    assert_ends(
        two_tokens().event("[DONE]").at(21).client_shutdown().at(22).write(LAST_CHUNK).reset(0),
        Outcome::Ok,
        22.0,
    );
}

#[test]
fn shutdown_that_is_told_before_the_write_it_followed_is_ok() {
    assert_ends(two_tokens().at(31).client_shutdown().at(30).event("[DONE]").reset(0), Outcome::Ok, 30.0);
}

#[test]
fn client_that_closes_at_the_finish_is_ok_and_reported_in_time() {
    assert_ends(
        two_tokens().event(FINISH).at(21).client_shutdown().at(22).event(usage(5, 2)).reset(0),
        Outcome::Ok,
        22.0,
    );
    assert_ends(two_tokens().event(FINISH).at(21).client_shutdown().at(300).tick(), Outcome::Ok, 20.0);
}

#[test]
fn client_that_leaves_after_one_of_two_choices_is_an_abort() {
    let mut probe = Probe::new();
    probe.ask_stream(r#"{"stream":true,"n":2}"#).at(10).event(TOKEN).event(FINISH).at(11).reset(0);
    assert_ends(&probe, Outcome::Aborted, 11.0);
}

#[test]
fn body_left_open_after_the_end_marker_is_reported_in_time() {
    let mut probe = two_tokens();
    assert_ends(probe.event("[DONE]").at(300).tick(), Outcome::Ok, 20.0);
    probe.at(5000).write(LAST_CHUNK).assert_next_request_is_right();
}

#[test]
fn stream_needs_no_end_marker_once_its_choices_have_finished() {
    assert_ends(two_tokens().event(FINISH).at(21).write(LAST_CHUNK), Outcome::Ok, 21.0);
}

#[test]
fn stream_that_the_server_cuts_short_is_an_error() {
    assert_ends(two_tokens().at(30).server_shutdown(), Outcome::Error, 30.0);
    assert_ends(two_tokens().at(30).write(LAST_CHUNK), Outcome::Error, 30.0);
    assert_ends(two_tokens().at(30).tell(SocketEventKind::Closed(Closure::ByServer)), Outcome::Error, 30.0);
    assert_ends(Probe::new().read(post(CHAT, "{}")).at(30).server_shutdown(), Outcome::Error, 30.0);
}

#[test]
fn error_under_status_200_is_an_error_and_later_usage_is_ignored() {
    let errors = [
        event(r#"{"error":{"message":"x","code":500}}"#),
        event(r#"{"error":"x"}"#),
        event(r#"{"object":"error","message":"x"}"#),
        event(r#"{"choices":[{"index":0,"finish_reason":"error"}]}"#),
        chunk("event: error\ndata: out of memory\n\n"),
    ];
    for error in errors {
        let mut probe = two_tokens();
        assert_ends(probe.write(error).event(usage(1, 1)).done(), Outcome::Error, 20.0);
        assert_eq!((probe.request().output_tokens, probe.request().input_tokens), (estimated(2), None));
    }
    assert_ends(
        Probe::new().read(post(CHAT, "{}")).write(response(200, r#"{"error":{"code":1}}"#)),
        Outcome::Error,
        0.0,
    );
    assert_ends(two_tokens().event(r#"{"error":null}"#).done(), Outcome::Ok, 20.0);
}

#[test]
fn finish_reason_of_abort_is_an_abort() {
    assert_ends(two_tokens().at(30).event(FINISH.replace("stop", "abort")).done(), Outcome::Aborted, 30.0);
}

#[test]
fn unseen_end_is_incomplete() {
    let mut probe = two_tokens();
    let request = probe.tell(SocketEventKind::Closed(Closure::Unseen)).request();
    assert_eq!((request.outcome, request.duration), (Outcome::Incomplete, None));
    assert_eq!(probe.faults, [Fault::BytesLost]);
}

#[test]
fn stopping_the_agent_spoils_only_the_answers_that_are_not_whole() {
    assert_eq!(two_tokens().stop().request().outcome, Outcome::Incomplete);
    assert_ends(two_tokens().event(FINISH).stop(), Outcome::Ok, 20.0);
}

#[test]
fn request_that_a_recording_never_ends_is_incomplete() {
    let mut analyzer = Analyzer::default();
    two_tokens().events.into_iter().for_each(|event| analyzer.handle_event(&Event::Request(event)));
    analyzer.finish();
    let ends = std::iter::from_fn(|| analyzer.poll_report()).filter_map(|report| match report {
        Report::Request(request) => Some((request.outcome, millis(request.ttft), request.duration)),
        _ => None,
    });
    assert_eq!(ends.collect::<Vec<_>>(), [(Outcome::Incomplete, Some(10.0), None)]);
}

#[test]
fn full_socket_is_told_for_the_request_being_answered() {
    assert_eq!(two_tokens().tell(SocketEventKind::Full).events.last().unwrap().kind, RequestEventKind::SocketFull);
}
