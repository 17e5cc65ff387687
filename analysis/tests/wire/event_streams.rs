//! The framing of server-sent events.

use tokenprobe_analysis::Fault;
use tokenprobe_analysis::event::Outcome;

use crate::probe::{Probe, millis};
use crate::traffic::*;

/// Plays the stream whole, cut in two at every place, and a byte at a time.
#[track_caller]
fn assert_holds_tokens(stream: &str, tokens: u64) {
    let stream = stream.replace("TOKEN", TOKEN).into_bytes();
    let halves = (0..stream.len()).map(|cut| <[_; 2]>::from(stream.split_at(cut)).to_vec());
    for pieces in halves.chain([stream.chunks(1).collect()]) {
        let mut probe = Probe::streaming();
        for piece in pieces.iter().filter(|piece| !piece.is_empty()) {
            probe.write(chunk(piece));
        }
        let request = probe.done().request();
        assert_eq!((request.outcome, request.token_events), (Outcome::Ok, tokens), "cut at {}", pieces[0].len());
    }
}

#[test]
fn lines_end_with_lf_cr_or_both() {
    assert_holds_tokens("data: TOKEN\r\n\r\ndata: TOKEN\r\rdata: TOKEN\n\r\ndata: TOKEN\r\n\ndata: TOKEN\n\n", 5);
}

#[test]
fn spaces_around_the_data_are_optional() {
    assert_holds_tokens("data:TOKEN\n\ndata:   TOKEN \n\n", 2);
}

#[test]
fn byte_order_mark_is_skipped_at_the_start_only() {
    assert_holds_tokens("\u{feff}data: TOKEN\n\n\u{feff}data: TOKEN\n\n", 1);
}

#[test]
fn data_may_span_lines() {
    assert_holds_tokens("data: {\"choices\":\r\n: between\r\ndata\r\ndata: [{\"text\":\"a\"}]}\r\n\r\n", 1);
}

#[test]
fn comments_pings_and_other_fields_are_not_tokens() {
    assert_holds_tokens(
        ":\n\n: data: TOKEN\n\nretry: 5\n\ndata:\n\nevent: ping\ndata: noon\n\ndatum: TOKEN\n\nevent: error\n\n\
         id: 1\nevent: message\ndata: TOKEN\n\n",
        1,
    );
}

#[test]
fn characters_and_escapes_may_be_split_anywhere() {
    assert_holds_tokens(
        &[r#""中""#, r#""\n\"""#, r#""\ud83d""#]
            .map(|text| format!("data: {{\"choices\":[{{\"text\":{text}}}]}}\n\n"))
            .concat(),
        3,
    );
}

#[test]
fn usage_that_is_split_is_read_as_if_whole() {
    let mut probe = Probe::streaming();
    for piece in ["da", r#"ta: {"usa"#, "ge\":{\"prompt_tokens\":5,\"completion_tokens\":9}}\n", "\n"] {
        probe.write(chunk(piece));
    }
    assert_eq!(probe.done().request().output_tokens, reported(9));
}

#[test]
fn event_is_timed_by_the_write_that_completes_it() {
    let mut probe = Probe::streaming();
    probe.at(10).write(chunk(format!("data: {TOKEN}\n"))).at(20).write(chunk("\n"));
    assert_eq!(millis(probe.done().request().ttft), Some(20.0));
}

#[test]
fn invalid_json_or_utf_8_costs_only_its_own_request() {
    let invalid: [&[u8]; 4] =
        [b"{\"choices\":[", b"{\"choices\":[{\"text\":\"\xe4\xb8\"}]}", b"[1]", b"{\"choices\":7}"];
    for data in invalid {
        let mut probe = Probe::streaming();
        probe.at(10).event(TOKEN).write(chunk([b"data: ", data, b"\n\n"].concat())).at(30).event(TOKEN).done();
        let request = probe.request();
        assert_eq!(
            (request.outcome, millis(request.ttft), request.output_tokens),
            (Outcome::Incomplete, Some(10.0), None)
        );
        assert_eq!((&probe.faults, &probe.gaps), (&vec![Fault::InvalidJson], &vec![]));
        probe.assert_next_request_is_right();
    }
}

#[test]
fn stream_that_was_asked_for_is_read_under_any_type_but_json() {
    let mut probe = Probe::new();
    probe.read(post(CHAT, ASK_STREAM)).write(STREAM_HEAD.replace("event-stream", "plain")).event(TOKEN).done();
    probe.read(post(CHAT, ASK_STREAM)).write(response(200, REPLY));
    let seen: Vec<_> = probe.requests.iter().map(|request| (request.streamed, request.output_tokens)).collect();
    assert_eq!(seen, [(true, estimated(1)), (false, reported(9))]);
}
