//! What the spans say.

use opentelemetry_proto::tonic::trace::v1::Span;
use opentelemetry_proto::tonic::trace::v1::span::SpanKind;
use opentelemetry_proto::tonic::trace::v1::status::StatusCode;
use serde_json::{Value, json};

use crate::collector::{Collector, Protocol, attributes};
use crate::replay::Replay;
use crate::script::{EPOCH_NANOS, Stream, prefill_stall};

const CALLER: &str = "b7ad6b7169203331";

/// The spans and the JSON lines of one replay.
fn export(replay: Replay) -> (Vec<Span>, Vec<Value>) {
    let collector = Collector::start(Protocol::Grpc);
    let requests = collector.receive(replay).flag("--json", "-").run().succeeded().requests();
    (collector.received().spans().into_iter().cloned().collect(), requests)
}

fn hex(id: &[u8]) -> String {
    id.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn milliseconds(span: &Span) -> [u64; 2] {
    [span.start_time_unix_nano, span.end_time_unix_nano].map(|nanos| (nanos - EPOCH_NANOS) / 1_000_000)
}

fn under(prefix: &str, span: &Span) -> Value {
    let all = attributes(&span.attributes);
    all.as_object()
        .unwrap()
        .iter()
        .filter_map(|(key, value)| Some((key.strip_prefix(prefix)?, value.clone())))
        .collect()
}

#[test]
fn request_is_a_server_span_under_its_caller_with_two_phases() {
    let stream = Stream { parent: Some((CALLER, true)), ..Stream::new(1) };
    let (spans, requests) = export(Replay::of(std::slice::from_ref(&stream)));

    let outline: Vec<_> =
        spans.iter().map(|span| (&*span.name, span.kind(), hex(&span.parent_span_id), milliseconds(span))).collect();
    let expected = [
        ("chat smollm2", SpanKind::Server, CALLER.to_owned(), [1000, 1301]),
        ("first_token", SpanKind::Internal, stream.span_id(), [1000, 1200]),
        ("decode", SpanKind::Internal, stream.span_id(), [1200, 1300]),
    ];
    assert_eq!(outline, expected);
    assert!(spans.iter().all(|span| hex(&span.trace_id) == requests[0]["trace_id"]));
    assert_eq!(hex(&spans[0].span_id), requests[0]["span_id"]);
    assert_ne!(spans[1].span_id, spans[2].span_id);
}

#[test]
fn span_of_a_grpc_call_names_its_method_and_status() {
    let (spans, _) = export(Replay::of(&[Stream { grpc_status: Some(5), status: 200, ..Stream::refused(1) }]));

    let method = "inference.GRPCInferenceService/ModelInfer";
    let rpc = json!({"system.name": "grpc", "method": method, "response.status_code": "NOT_FOUND"});
    assert_eq!((under("rpc.", &spans[0]), under("error.", &spans[0])), (rpc, json!({"type": "NOT_FOUND"})));
    assert_eq!(under("network.", &spans[0]), json!({"protocol.version": "2"}));
}

#[test]
fn span_has_the_conventions_attributes_and_the_json_lines_values() {
    let (spans, requests) = export(Replay::of(&[Stream::with_usage(1)]));

    let expected = json!({
        "operation.name": "chat", "provider.name": "vllm",
        "request.model": "smollm2", "request.stream": true, "request.max_tokens": 4096, "request.temperature": 0.5,
        "response.id": "chatcmpl-1", "response.model": "smollm2", "response.finish_reasons": ["stop"],
        "response.time_to_first_chunk": 0.2,
        "usage.input_tokens": 30, "usage.cache_read.input_tokens": 8, "usage.output_tokens": 11,
    });
    assert_eq!(under("gen_ai.", &spans[0]), expected);
    let http = json!({"request.method": "POST", "route": "/v1/chat/completions", "response.status_code": 200});
    assert_eq!(under("http.", &spans[0]), http);
    assert_eq!(
        (under("network.", &spans[0]), under("rpc.", &spans[0])),
        (json!({"protocol.version": "1.1"}), json!({}))
    );
    assert_eq!(under("server.", &spans[0]), json!({"address": "127.0.0.1", "port": 8000}));
    assert_eq!(under("process.", &spans[0]), json!({"pid": 4242}));

    let own = under("tokenprobe.", &spans[0]);
    assert_eq!([&own["ttft_s"], &own["tbt_s.max"], &own["steps.count"]], [&json!(0.2), &json!(0.01), &json!(11)]);
    for (key, value) in own.as_object().unwrap() {
        assert_eq!(requests[0].pointer(&format!("/{}", key.replace('.', "/"))), Some(value), "{key}");
    }
}

#[test]
fn estimated_counts_stay_out_of_gen_ai_usage() {
    let (spans, _) = export(Replay::of(&[Stream::new(1)]));
    assert_eq!(under("gen_ai.usage.", &spans[0]), json!({}));
    assert_eq!(under("tokenprobe.output_", &spans[0]), json!({"tokens": 11, "tokens_source": "events"}));
}

#[test]
fn only_an_error_sets_the_status() {
    let ending = |id, outcome| Stream { outcome, ..Stream::new(id) };
    let streams = [Stream::refused(1), ending(2, "error"), ending(3, "aborted"), ending(4, "incomplete")];
    let (spans, _) = export(Replay::of(&streams));

    let verdict = |stream: &Stream| {
        let span = spans.iter().find(|span| hex(&span.span_id) == stream.span_id()).unwrap();
        (span.status.as_ref().unwrap().code(), attributes(&span.attributes)["error.type"].clone())
    };
    let expected = [
        (StatusCode::Error, json!("404")),
        (StatusCode::Error, json!("response_failed")),
        (StatusCode::Unset, json!("aborted")),
        (StatusCode::Unset, Value::Null),
    ];
    assert_eq!(streams.each_ref().map(verdict), expected);
}

#[test]
fn prefill_stall_links_to_the_request_whose_prompt_caused_it() {
    let [victim, _, culprit] = prefill_stall();
    let (spans, _) = export(Replay::of(&prefill_stall()));

    let stalls: Vec<_> = spans.iter().filter(|span| span.name == "stall").collect();
    assert_eq!(stalls.len(), 2);
    let stall = stalls.iter().find(|span| hex(&span.parent_span_id) == victim.span_id()).unwrap();
    assert_eq!(milliseconds(stall), [1390, 1700]);
    let values = under("tokenprobe.stall.", stall);
    assert_eq!(json!([values["cause"], values["gap_s"], values["token_index"]]), json!(["prefill", 0.31, 20]));
    let links: Vec<_> = stall.links.iter().map(|link| (hex(&link.trace_id), hex(&link.span_id))).collect();
    assert_eq!(links, [(culprit.trace_id(), culprit.span_id())]);
}

#[test]
fn sampler_variables_decide_with_the_callers_flag_and_json_keeps_every_request() {
    let called = |id, sampled| Stream { parent: Some((CALLER, sampled)), ..Stream::new(id) };
    let streams = [Stream::new(1), called(2, true), called(3, false)];
    for (sampler, expected) in [
        (None, [3, 3, 0]),
        (Some("always_on"), [3, 3, 3]),
        (Some("always_off"), [0, 0, 0]),
        (Some("parentbased_traceidratio"), [0, 3, 0]),
    ] {
        let mut replay = Replay::of(&streams).env("OTEL_TRACES_SAMPLER_ARG", "0");
        if let Some(sampler) = sampler {
            replay = replay.env("OTEL_TRACES_SAMPLER", sampler);
        }
        let (spans, requests) = export(replay);
        let spans_of = |stream: &Stream| spans.iter().filter(|span| hex(&span.trace_id) == stream.trace_id()).count();
        assert_eq!((streams.each_ref().map(spans_of), requests.len()), (expected, 3), "{sampler:?}");
    }
}
