//! Holes, garbage, muting, and connections that are met in the middle.

use tokenprobe_analysis::Fault;
use tokenprobe_analysis::event::Outcome;

use crate::probe::{Probe, millis};
use crate::traffic::*;

/// Checks the faults so far, and that the connection is picked up at its next request with no other.
#[track_caller]
fn assert_recovers(probe: &mut Probe, faults: &[Fault]) {
    probe.assert_next_request_is_right();
    assert_eq!(probe.faults, faults);
}

#[test]
fn hole_in_a_stream_leaves_only_the_figures_from_before_it() {
    for is_truncated in [false, true] {
        let mut probe = Probe::streaming();
        probe.at(10).event(TOKEN).at(20).event(TOKEN).at(30);
        if is_truncated {
            probe.write_part(&event(TOKEN)[..9], event(TOKEN).len());
        } else {
            probe.miss_write(event(TOKEN));
        }
        let request = probe.at(40).event(TOKEN).event(FINISH).event(usage(5, 4)).done().request();
        assert_eq!((request.outcome, millis(request.ttft)), (Outcome::Incomplete, Some(10.0)));
        assert_eq!([request.tpot, request.duration, request.time_to_last_token], [None; 3]);
        assert_eq!((request.tbt, request.output_tokens, probe.gaps.len()), (None, None, 1));
        assert_recovers(&mut probe, &[Fault::BytesLost]);
    }
}

#[test]
fn hole_before_the_first_token_leaves_no_ttft() {
    let mut probe = Probe::streaming();
    assert_eq!(probe.miss_write(event(TOKEN)).at(20).event(TOKEN).done().request().ttft, None);
    assert_eq!(probe.ttfts, []);
}

#[test]
fn lost_tail_shows_at_the_next_response_and_does_not_spoil_it() {
    let mut probe = Probe::streaming();
    assert_recovers(probe.event(TOKEN).miss_write(event("[DONE]")).miss_write(LAST_CHUNK), &[Fault::BytesLost]);
    assert_eq!(probe.requests[0].outcome, Outcome::Incomplete);
}

#[test]
fn lost_tail_that_the_client_acknowledged_is_no_abort() {
    let mut probe = Probe::streaming();
    let acknowledged = probe.event(TOKEN).miss_write(event("[DONE]")).sent;
    assert_eq!(probe.reset(acknowledged).request().outcome, Outcome::Incomplete);
}

#[test]
fn empty_write_reveals_a_tail_that_was_lost_before_a_close() {
    let mut probe = Probe::streaming();
    assert_eq!(probe.event(TOKEN).miss_write(event("[DONE]")).write("").close().request().outcome, Outcome::Incomplete);
}

#[test]
fn empty_write_reveals_a_first_response_that_was_lost_with_the_next_request() {
    let mut probe = Probe::new();
    probe.write("").read(post(CHAT, "{}")).miss_write(response(200, REPLY)).miss_read(post(CHAT, "{}"));
    assert_eq!(probe.write(response(200, REPLY)).request().outcome, Outcome::Incomplete);
}

#[test]
fn hole_after_the_end_marker_spoils_nothing() {
    let mut probe = Probe::streaming();
    assert_recovers(probe.event(TOKEN).event("[DONE]").miss_write(LAST_CHUNK), &[]);
    assert_eq!(probe.requests[0].outcome, Outcome::Ok);
}

#[test]
fn hole_in_a_request_body_costs_only_the_parameters_after_it() {
    let body = format!(r#"{{"model":"m","messages":"{}","max_tokens":5}}"#, "a".repeat(9000));
    let request = post(CHAT, &body);
    let (start, rest) = request.as_bytes().split_at(8192);
    let mut truncated = Probe::new();
    truncated.read_part(start, request.len(), None);
    let mut jumped = Probe::new();
    jumped.read(start).miss_read(&rest[..100]).read(&rest[100..]);
    let mut chunked = Probe::new();
    chunked.read(format!("POST {CHAT} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n")).read(chunk(&body[..100]));
    chunked.miss_read(chunk(&body[100..])).read(LAST_CHUNK);

    for mut probe in [truncated, jumped, chunked] {
        let request = probe.write(STREAM_HEAD).at(70).event(TOKEN).done().request();
        assert_eq!((request.outcome, millis(request.ttft)), (Outcome::Ok, Some(70.0)));
        assert_eq!((request.parameters.model.as_deref(), request.parameters.max_tokens), (Some("m"), None));
        assert_recovers(&mut probe, &[Fault::ParametersUnread]);
    }
}

#[test]
fn hole_in_a_request_head_drops_the_request() {
    let (mut probe, request) = (Probe::new(), post(CHAT, "{}"));
    probe.read_part(&request.as_bytes()[..30], request.len(), None).write(response(200, REPLY));
    assert_eq!(probe.events, []);
    assert_recovers(&mut probe, &[Fault::BytesLost]);
}

#[test]
fn connection_met_at_any_point_gives_no_record_and_one_fault() {
    let (request, response) =
        (post(CHAT, ASK_STREAM), [STREAM_HEAD.as_bytes(), &event(TOKEN), LAST_CHUNK.as_bytes()].concat());
    for met in 1..request.len() + response.len() {
        let mut probe = Probe::new();
        if met < request.len() {
            probe.read(&request[met..]);
        }
        for piece in response[met.saturating_sub(request.len())..].chunks(40) {
            probe.write(piece);
        }
        // A piece of an event could also be in an HTTP/2 frame, so the mute may wait.
        assert!(probe.events.is_empty() && probe.mutes.len() <= 1, "met at {met}");
        assert_recovers(&mut probe, &[Fault::RequestUnseen]);
    }
}

#[test]
fn end_of_an_unseen_response_may_be_told_after_the_next_read() {
    let mut probe = Probe::new();
    probe.event(TOKEN).at(11).read(post(CHAT, "{}")).at(10).write(LAST_CHUNK).at(20).write(response(200, REPLY));
    assert_eq!(probe.request().output_tokens, reported(9));
}

#[test]
fn garbage_is_counted_once_and_muted() {
    let long_text = "garbage ".repeat(600_000);
    let openings: [(&[u8], &str); 4] = [
        (b"\x16\x03\x01\x02\x00", ""),
        (long_text.as_bytes(), ""),
        (b"PING\r\n", "+PONG\r\n"),
        (b"hello\r\n\r\n", "HTTP/1.1 400 Bad Request\r\n\r\n"),
    ];
    for (garbage, reply) in openings {
        let mut probe = Probe::new();
        probe.read(garbage).write(reply);
        assert_eq!((&probe.faults, &probe.mutes), (&vec![Fault::NotHttp], &vec![probe.received]));
        assert_recovers(probe.read("more").write("more"), &[Fault::NotHttp]);
    }
    assert_eq!(Probe::new().read("hello").close().faults, [Fault::NotHttp]);
    assert_eq!(Probe::new().write(b"\xff\0\0\0").close().faults, [Fault::NotHttp]);
}

#[test]
fn request_after_garbage_may_come_a_byte_at_a_time() {
    for garbage in ["hello", "\0", "P", "POS", "GE"] {
        let mut probe = Probe::new();
        probe.read(garbage);
        for (place, byte) in (10..).zip(post(CHAT, "{}").bytes()) {
            probe.at(place).read([byte]);
        }
        assert_eq!(millis(probe.at(210).write(response(200, REPLY)).request().duration), Some(200.0), "{garbage:?}");
        assert_eq!(probe.faults, [Fault::NotHttp]);
    }
}

#[test]
fn garbage_on_one_connection_leaves_the_others_alone() {
    let mut probe = Probe::streaming();
    let stream = (probe.connection, probe.sent);
    probe.open().read("\0\0").close();
    (probe.connection, probe.sent) = stream;
    assert_eq!(probe.event(TOKEN).done().request().outcome, Outcome::Ok);
}

#[test]
fn muted_connection_wakes_with_no_loss_wherever_the_mute_took_hold() {
    let page = response(200, "a long page");
    for seen in [page.len() - 5, page.len()] {
        for hides_more in [false, true] {
            let mut probe = Probe::new();
            probe.read(HEALTH).write(&page[..seen]).miss_write(&page[seen..]);
            assert_eq!(probe.mutes, [probe.received]);
            if hides_more {
                probe.miss_read(HEALTH).miss_write(&page);
            }
            assert_recovers(&mut probe, &[]);
        }
    }
}

#[test]
fn unseen_response_to_a_muted_request_is_not_waited_for() {
    let mut probe = Probe::new();
    assert_eq!(probe.read(post("/tokenize", "{}")).mutes.len(), 1);
    assert_recovers(probe.miss_write(response(200, "{}")), &[]);

    let mut probe = Probe::new();
    assert_recovers(probe.read(HEALTH).write(response(200, "")).read(HEALTH).miss_write(response(200, "")), &[]);
}

#[test]
fn mute_is_repeated_for_a_later_request_and_withheld_while_one_is_live() {
    let mut probe = Probe::new();
    probe.read(HEALTH).write(response(200, "")).read([HEALTH, &post(CHAT, "{}")].concat()).write(response(200, ""));
    assert_eq!((probe.mutes.len(), probe.requests.len()), (1, 0));
    assert_eq!(probe.write(response(200, REPLY)).request().output_tokens, reported(9));
    probe.read(HEALTH).write(response(200, ""));
    assert_eq!(probe.mutes.last(), Some(&probe.received));
}

#[test]
fn hole_after_a_wake_is_still_a_loss() {
    let mut probe = Probe::new();
    probe
        .read(HEALTH)
        .write(response(200, ""))
        .read(post(CHAT, ASK_STREAM))
        .miss_write(STREAM_HEAD)
        .event(TOKEN)
        .done();
    assert_eq!(probe.request().outcome, Outcome::Incomplete);
    assert_recovers(&mut probe, &[Fault::BytesLost]);
}
