//! Which response answers which request, and when each ends.

use tokenprobe_analysis::event::{Operation, Protocol};

use super::messages::*;
use super::{RIGHT, streaming};
use crate::http2::figures;
use crate::http2::peers::*;
use crate::secrets::assert_keeps_the_secret;
use crate::traffic::reported;

#[test]
fn requests_on_one_stream_are_matched_by_id() {
    let (mut probe, _) = streaming();
    probe.read(Message::request("a").on(1)).at(5).read(Message::request("b").on(1));
    for (at, id, is_final) in [(15, "b", false), (20, "a", false), (35, "b", true), (40, "a", false), (60, "a", true)] {
        probe.at(at).write(Message::token(id, is_final).on(1));
    }
    assert_eq!(probe.figures(), [("ok", Some(3), [20.0, 20.0, 60.0].map(Some)), RIGHT]);
    let request = probe.requests.iter().find(|request| request.response_id.as_deref() == Some("b")).unwrap();
    assert_eq!((request.head.protocol, request.head.operation), (Some(Protocol::Grpc), Operation::TextCompletion));
    assert_eq!((&*request.head.route, request.head.trace.trace_id.0), (STREAM_INFER, 1));
    assert_eq!((request.series.model(), request.series.provider.as_deref()), (Some("m"), Some("triton")));
    assert_keeps_the_secret(&probe);
}

#[test]
fn requests_with_no_id_are_matched_in_order() {
    let (mut probe, _) = streaming();
    let request =
        prefixed(false, &Message::request("").parameter("triton_enable_empty_final_response", true).encoded());
    probe.read(data(1, request.repeat(2)));
    for at in [10, 50] {
        probe.at(at).write(Message::token("", false).on(1)).at(at + 20).write(Message::token("", false).on(1));
        probe.write(Message::response("").parameter("triton_final_response", true).on(1));
    }
    assert_eq!(probe.figures(), [RIGHT, ("ok", Some(2), [50.0, 20.0, 70.0].map(Some))]);
}

#[test]
fn unmarked_request_ends_at_its_last_response_however_that_shows() {
    for way in 0..5 {
        let (mut probe, mut peers) = streaming();
        assert_eq!(probe.infer_at(0, "a", false).at(9000).tick().figures(), []);
        match way {
            0 => probe.at(10_100).tick(),
            1 => probe.write(peers.trailers(1, "0")),
            2 => probe.read(reset(1)).at(9600).tick(),
            3 => probe.close(),
            _ => probe.infer_at(9000, "a", true),
        };
        assert_eq!((probe.figures()[0], &probe.faults), (RIGHT, &vec![]), "{way}");
    }
}

#[test]
fn long_silence_ends_no_request_whose_end_will_be_marked() {
    let promised = Message::request("b").parameter("triton_enable_empty_final_response", true);
    for (request, has_marked_before) in [(promised, false), (Message::request("b"), true)] {
        let (mut probe, _) = streaming();
        if has_marked_before {
            probe.infer_at(0, "a", true);
        }
        probe.at(100).read(request.on(1)).write(Message::token("b", false).on(1)).at(90_100).tick();
        let last = probe.write(Message::token("b", true).on(1)).figures().pop();
        assert_eq!(last, Some(("ok", Some(2), [0.0, 90_000.0, 90_000.0].map(Some))));
    }
}

#[test]
fn finish_reason_ends_a_request_at_once() {
    let (mut probe, _) = streaming();
    let token = |reason| Message::token("a", false).texts("finish_reason", &[reason]).on(1);
    probe.read(Message::request("a").on(1)).at(10).write(token("None")).at(30).write(token("length"));
    assert_eq!((figures(probe.request()), &*probe.request().finish_reasons[0]), (RIGHT, "length"));
}

#[test]
fn error_message_fails_one_request_and_leaves_the_stream_open() {
    for id in ["a", ""] {
        let (mut probe, _) = streaming();
        probe.read(Message::request("a").on(1)).at(5).write(error(1, id)).infer_at(100, "b", true);
        assert_eq!((probe.figures(), &probe.faults), (vec![("error", None, [None, None, Some(5.0)]), RIGHT], &vec![]));
        assert_keeps_the_secret(&probe);
    }
}

#[test]
fn end_of_a_stream_decides_the_requests_that_are_under_way() {
    for (status, outcome) in [(Some("13"), "error"), (Some("1"), "aborted"), (Some("0"), "ok"), (None, "aborted")] {
        let (mut probe, mut peers) = streaming();
        probe.infer_at(0, "a", false).at(35);
        match status {
            Some(status) => probe.write(peers.trailers(1, status)),
            None => probe.read(reset(1)).at(600).tick(),
        };
        assert_eq!(
            (probe.outcomes(), probe.request().grpc_status),
            (vec![outcome], status.map(|it| it.parse().unwrap()))
        );
        assert_keeps_the_secret(&probe);
    }
}

#[test]
fn model_infer_is_one_reply_from_its_head_to_its_trailers() {
    let (mut probe, mut peers) = Peers::connected();
    let reply = Message::response("a").texts("text_output", &["a"]).numbers("num_output_tokens", &[9]);
    for stream in [1, 3] {
        probe.at(0).read(peers.post_head(stream, INFER)).at(5).read(Message::request("a").on(stream)).read(end(stream));
    }
    probe.at(40).write(peers.head(1, "application/grpc")).write(data(1, prefixed(false, &reply.bare())));
    probe.at(41).write(peers.trailers(1, "0")).write(peers.trailers(3, "5"));
    assert_eq!(probe.figures(), [("ok", Some(9), [None, None, Some(41.0)]), ("error", None, [None, None, Some(41.0)])]);
    let (answered, refused) = (probe.traced(1), probe.traced(3));
    assert_eq!((answered.streamed, answered.output_tokens, &answered.series.provider), (false, reported(9), &None));
    assert_eq!((&*refused.head.route, refused.grpc_status_name()), (INFER, Some("NOT_FOUND")));
}

#[test]
fn other_methods_give_no_record() {
    let (mut probe, mut peers) = Peers::connected();
    let path = "/inference.GRPCInferenceService/ModelReady";
    probe.read(peers.client.headers(
        1,
        0,
        &[(":method", "POST"), (":path", path), ("content-type", "application/grpc")],
    ));
    probe.read(Message::request("a").on(1)).write(peers.head(1, "application/grpc")).write(peers.trailers(1, "0"));
    assert_eq!((probe.events, probe.faults, probe.mutes), (vec![], vec![], vec![]));
}
