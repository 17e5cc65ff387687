//! A request's span, from the agent through a real Jaeger and back out of its query API.

use serde_json::{Value, json};
use tokenprobe_tests::client::Call;
use tokenprobe_tests::programs::jaeger::Jaeger;
use tokenprobe_tests::programs::llama::{CHAT, chat};
use tokenprobe_tests::{Agent, eventually, http};

use crate::llama_server;

const PROMPT: &str = "planted-prompt-7d1c";
const KEY: &str = "sk-planted-key-52e9";

#[test]
fn the_span_is_under_the_callers_trace_over_grpc() {
    let jaeger = Jaeger::start().unwrap();
    the_span_is_under_the_callers_trace(&jaeger, "grpc", jaeger.grpc_port);
}

#[test]
fn the_span_is_under_the_callers_trace_over_http() {
    let jaeger = Jaeger::start().unwrap();
    the_span_is_under_the_callers_trace(&jaeger, "http/protobuf", jaeger.http_port);
}

fn the_span_is_under_the_callers_trace(jaeger: &Jaeger, protocol: &str, port: u16) {
    let server = llama_server();
    let agent = Agent::start_with(|command| {
        command.args(["--port", &server.port.to_string(), "--otlp-endpoint", &format!("http://127.0.0.1:{port}")]);
        command.env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    });
    let mut body = chat(PROMPT, 8);
    body["ignore_eos"] = true.into();
    let call = Call::send(server.port, CHAT, &[("Authorization", &format!("Bearer {KEY}"))], &body);
    let reply = call.and_then(Call::finish).unwrap();
    let request = agent.wait_for_requests(1).remove(0);

    let trace = eventually("the span and its children to reach Jaeger", || {
        let (_, page) = http::get(jaeger.server.port, &format!("/api/traces/{}", reply.trace_id)).unwrap();
        let trace = serde_json::from_str::<Value>(&page).unwrap()["data"][0].clone();
        ["chat smollm2", "first_token", "decode"].iter().all(|name| span(&trace, name).is_some()).then_some(trace)
    });
    let child_of = |span_id: &Value| json!([{"refType": "CHILD_OF", "traceID": reply.trace_id, "spanID": span_id}]);
    let root = span(&trace, "chat smollm2").unwrap();
    assert_eq!(root["references"], child_of(&json!(reply.span_id)), "{root}");
    assert_eq!(root["spanID"], request["span_id"], "{root}");
    assert_eq!(tag(root, "span.kind"), "server", "{root}");
    assert_eq!(tag(root, "gen_ai.usage.input_tokens"), &reply.usage["prompt_tokens"], "{root}");
    assert_eq!(tag(root, "gen_ai.usage.output_tokens"), &reply.usage["completion_tokens"], "{root}");

    let (first_token, decode) = (span(&trace, "first_token").unwrap(), span(&trace, "decode").unwrap());
    for (span, figure) in [(root, "duration_s"), (first_token, "ttft_s")] {
        let microseconds = request[figure].as_f64().unwrap() * 1e6;
        assert!((span["duration"].as_f64().unwrap() - microseconds).abs() <= 2.0, "{figure} of {request} in {span}");
    }
    for child in [first_token, decode] {
        assert_eq!(child["references"], child_of(&root["spanID"]), "{child}");
    }
    for secret in [PROMPT, KEY] {
        assert!(!trace.to_string().contains(secret), "{secret} is in {trace}");
    }
    // Jaeger takes no metrics, and that must not spoil the agent's exit.
    let stopped = agent.stop();
    assert!(stopped.status.success(), "{}", stopped.log);
}

fn span<'a>(trace: &'a Value, name: &str) -> Option<&'a Value> {
    trace["spans"].as_array()?.iter().find(|span| span["operationName"] == name)
}

fn tag<'a>(span: &'a Value, key: &str) -> &'a Value {
    let tag = span["tags"].as_array().unwrap().iter().find(|tag| tag["key"] == key);
    &tag.unwrap_or_else(|| panic!("no {key} in {span}"))["value"]
}
