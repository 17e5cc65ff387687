//! What each API says beyond the figures in the captures' table.

use std::sync::Arc;

use tokenprobe_analysis::event::{Outcome, Parameters, Speculation};
use tokenprobe_analysis::report::CountSource;

use crate::captures::play;
use crate::probe::{Probe, millis};
use crate::traffic::*;

fn parameters(route: &str, body: &str) -> Parameters {
    Probe::new().read(post(route, body)).write(response(500, "")).request().parameters.clone()
}

fn stream(route: &str, events: &[&str]) -> Probe {
    let mut probe = Probe::new();
    probe.read(post(route, ASK_STREAM)).write(STREAM_HEAD);
    (1..).zip(events).for_each(|(place, data)| _ = probe.at(10 * place).event(data));
    probe.write(LAST_CHUNK);
    probe
}

#[test]
fn each_api_s_settings_are_read_under_its_own_names() {
    for (route, body) in [
        ("/v1/responses", r#"{"input":"a","max_output_tokens":7,"temperature":0.5,"stream":true}"#),
        ("/v1/messages", r#"{"messages":[{"max_tokens":1}],"max_tokens":7,"temperature":0.5,"stream":true}"#),
        ("/completion", r#"{"prompt":[1,2],"n_predict":7,"temperature":0.5,"stream":true}"#),
        ("/completion", r#"{"Prompt":"a","Options":{"num_predict":7,"temperature":0.5}}"#),
        ("/infill", r#"{"input_prefix":"","input_suffix":"a","n_predict":7,"temperature":0.5,"stream":true}"#),
        ("/api/chat", r#"{"messages":[{}],"options":{"num_predict":7,"temperature":0.5}}"#),
        ("/generate", r#"{"text":["a"],"sampling_params":{"max_new_tokens":7,"temperature":0.5},"stream":true}"#),
        ("/generate_stream", r#"{"inputs":"a","parameters":{"max_new_tokens":7,"temperature":0.5}}"#),
        ("/v2/models/m/generate_stream", r#"{"text_input":"a","parameters":{"max_tokens":7,"temperature":0.5}}"#),
    ] {
        let Parameters { max_tokens, temperature, stream, .. } = parameters(route, body);
        assert_eq!((max_tokens, temperature, stream), (Some(7), Some(0.5), Some(true)), "{body}");
    }
    assert_eq!(parameters("/api/generate", r#"{"prompt":"a","options":{"num_predict":-1}}"#).max_tokens, None);
}

#[test]
fn structured_output_is_seen_under_every_name() {
    let is_structured = |members| parameters(CHAT, &format!(r#"{{"messages":[{{}}],{members}}}"#)).structured_output;
    for members in [
        r#""response_format":{"type":"json_object"}"#,
        r#""response_format":{"json_schema":{"schema":{"type":"text"}},"type":"json_schema"}"#,
        r#""text":{"format":{"type":"json_schema"}}"#,
        r#""output_config":{"format":{"type":"json_schema"}}"#,
        r#""structured_outputs":{"choice":["a"]}"#,
        r#""guided_choice":["a"]"#,
        r#""guided_json":{"properties":{}}"#,
        r#""sampling_params":{"regex":"a+"}"#,
        r#""ebnf":"root""#,
        r#""grammar":"root""#,
        r#""json_schema":{}"#,
        r#""parameters":{"grammar":{"type":"json"}}"#,
        r#""format":"json""#,
        r#""format":{"properties":{}}"#,
    ] {
        assert!(is_structured(members), "{members}");
    }
    for members in [
        r#""response_format":{"type":"text"}"#,
        r#""response_format":null,"structured_outputs":null"#,
        r#""text":{"format":{"type":"text"}}"#,
        r#""grammar":"","format":"","guided_choice":[ ]"#,
        r#""tools":[{"parameters":{"format":"json"}}]"#,
    ] {
        assert!(!is_structured(members), "{members}");
    }
    for hop in ["ollama", "ollama-runner"] {
        assert!(play(&format!("{hop}/native_json_nonstream")).request().parameters.structured_output);
        assert!(!play(&format!("{hop}/native_abort")).request().parameters.structured_output);
    }
}

#[test]
fn speculation_counts_give_the_accept_length() {
    for name in [
        "sglang-written/native_speculation",
        "sglang-written/speculation",
        "tensorrt_llm-written/speculation",
        "vllm-written/speculation",
    ] {
        let speculation = play(name).request().speculation;
        assert_eq!(speculation, Some(Speculation { steps: 2, accepted: 4, drafted: Some(6) }), "{name}");
        assert_eq!(speculation.unwrap().accept_length(), Some(3.0));
    }
    // Of 48 tokens, the prompt's step gave one and drafts gave 28.
    let llama = play("llama-server-ngram/spec_repeat").request().speculation;
    assert_eq!(llama, Some(Speculation { steps: 19, accepted: 28, drafted: Some(28) }));
    for name in ["llama-server/chat_stream", "sglang/native_generate_stream", "tensorrt_llm-written/chat_stream"] {
        assert_eq!(play(name).request().speculation, None, "{name}");
    }
}

#[test]
fn finish_reasons_are_in_openai_s_words() {
    for (name, reason) in [
        ("llama-server/native_completion_stream", "length"),
        ("llama-server/native_stop_word", "stop"),
        ("llama-server/responses_stream", "completed"),
        ("ollama/messages_stream", "length"),
        ("ollama/native_chat_tool_call", "stop"),
        ("ollama-runner/relayed_chat_stream", "length"),
        ("sglang/native_generate_stream", "length"),
        ("vllm/responses_stream", "length"),
        ("dynamo-written/messages_stream", "tool_calls"),
        ("triton-written/generate_stream_counts", "length"),
    ] {
        assert_eq!(play(name).request().finish_reasons, [Arc::from(reason)], "{name}");
    }
}

#[test]
fn cached_and_reasoning_tokens_are_read_in_every_dialect_that_has_them() {
    for (name, cached) in [
        ("llama-server/messages_stream", Some(38)),
        ("llama-server/native_completion_nonstream", Some(3)),
        ("sglang/native_generate_stream", Some(3)),
        ("sglang/responses_stream", Some(38)),
        ("dynamo-written/messages_stream", Some(16)),
        ("vllm/messages_stream", None),
    ] {
        assert_eq!(play(name).request().cached_input_tokens, cached, "{name}");
    }
    assert_eq!(play("dynamo-written/responses_stream").request().reasoning_tokens, Some(1));
}

#[test]
fn reasoning_is_no_answer_in_any_dialect() {
    for (name, first_answer) in [
        ("dynamo-written/messages_stream", Some(110.0)),
        ("dynamo-written/responses_stream", Some(110.0)),
        ("tensorrt_llm-written/chat_stream", Some(120.0)),
        ("ollama-written/native_thinking_error", None),
    ] {
        assert_eq!(millis(play(name).request().time_to_first_answer), first_answer, "{name}");
    }
}

#[test]
fn running_counts_share_a_gap_among_tokens_that_had_no_event() {
    for (name, count) in [("llama-server/native_emoji_progress", 9), ("sglang-written/native_speculation", 6)] {
        let tbt = play(name).request().tbt.unwrap();
        assert_eq!((tbt.source, tbt.count), (CountSource::Reported, count), "{name}");
    }
}

#[test]
fn the_last_usage_of_a_message_replaces_the_first() {
    let start = r#"{"type":"message_start","message":{"usage":{"input_tokens":9,"output_tokens":1}}}"#;
    let text = r#"{"type":"content_block_delta","delta":{"type":"text_delta","text":"a"}}"#;
    let end =
        r#"{"type":"message_delta","delta":{"stop_reason":"end_turn"},"usage":{"input_tokens":0,"output_tokens":15}}"#;
    let probe = stream("/v1/messages", &[start, text, end]);
    assert_eq!((probe.request().input_tokens, probe.request().output_tokens), (reported(9), reported(15)));

    // The first may be the server's guess.
    let cut = stream("/v1/messages", &[start, text, text]);
    assert_eq!((cut.request().input_tokens, cut.request().output_tokens), (None, estimated(2)));
}

#[test]
fn each_dialect_s_error_event_is_an_error() {
    let llama = r#"{"content":"a","stop":false}"#;
    let sglang = r#"{"text":"a","meta_info":{"completion_tokens":1}}"#;
    for (route, events) in [
        (
            "/v1/messages",
            &[r#"{"type":"error","error":{"type":"overloaded_error"}}"#, r#"{"type":"message_stop"}"#][..],
        ),
        ("/v1/responses", &[r#"{"type":"response.failed","response":{"status":"failed"}}"#]),
        ("/v1/responses", &[r#"{"type":"error","code":"x"}"#, r#"{"type":"response.completed","response":{}}"#]),
        ("/completion", &[llama, r#"{"error":{"code":500}}"#, r#"{"content":"","stop":true}"#]),
        ("/generate", &[r#"{"error":{"message":"x"}}"#, "[DONE]"]),
        ("/generate", &[sglang, r#"{"meta_info":{"finish_reason":{"type":"abort","status_code":503}}}"#, "[DONE]"]),
        ("/own", &["a", r#"{"error":"x"}"#]),
        // These end without their last event.
        ("/completion", &[llama]),
        ("/generate", &[sglang]),
        ("/v1/responses", &[r#"{"type":"response.output_text.delta","delta":"a"}"#]),
    ] {
        assert_eq!(stream(route, events).request().outcome, Outcome::Error, "{events:?}");
    }
}

#[test]
fn events_that_repeat_a_long_output_are_read_all_the_same() {
    let (text, ids) = ("word ".repeat(100_000), "7,".repeat(100_000));
    let so_far = |count, finish| {
        format!(
            r#"{{"text":"{text}","output_ids":[{ids}7],"meta_info":{{"finish_reason":{finish},"completion_tokens":{count}}}}}"#
        )
    };
    let sglang = stream("/generate", &[&so_far(1, "null"), &so_far(2, r#"{"type":"stop"}"#)]);
    let delta = r#"{"type":"response.output_text.delta","delta":"a"}"#;
    let last = format!(
        r#"{{"type":"response.completed","response":{{"output":[{{"text":"{text}"}}],"usage":{{"output_tokens":2}}}}}}"#
    );
    let mut ollama = Probe::new();
    ollama.read(post("/api/generate", r#"{"prompt":"a"}"#)).write(LINES_HEAD);
    let line = |members: &str| chunk(format!("{{\"created_at\":\"\",{members}}}\r\n"));
    ollama.at(10).write(line(r#""response":"a","done":false"#)).at(20).write(line(r#""response":"a","done":false"#));
    ollama.write(line(&format!(r#""done":true,"context":[{ids}7],"eval_count":2"#))).write(LAST_CHUNK);

    for probe in [sglang, stream("/v1/responses", &[delta, delta, &last]), ollama] {
        let request = probe.request();
        assert_eq!((request.outcome, request.output_tokens), (Outcome::Ok, reported(2)), "{}", request.head.route);
        assert_eq!((request.token_events, millis(request.tpot)), (2, Some(10.0)));
    }
}

#[test]
fn older_llama_cpp_counts_only_on_its_last_event() {
    let token = r#"{"content":"a","stop":false,"id_slot":0}"#;
    let last = r#"{"content":"","stop":true,"stopped_limit":true,"tokens_predicted":2,"tokens_evaluated":4}"#;
    let probe = stream("/infill", &[token, token, last]);
    let request = probe.request();
    assert_eq!((request.input_tokens, request.output_tokens, request.token_events), (reported(4), reported(2), 2));
    assert_eq!((request.series.provider.as_deref(), &*request.finish_reasons[0]), (Some("llama.cpp"), "length"));
}

#[test]
fn a_python_server_that_speaks_ollama_s_api_is_not_called_ollama() {
    let mut probe = Probe::new();
    probe.read(post("/api/chat", r#"{"messages":[{}]}"#)).write(LINES_HEAD.replace("OK", "OK\r\nserver: uvicorn"));
    // The last line needs no line end.
    probe.write(chunk(r#"{"created_at":"","done":true,"eval_count":3}"#)).write(LAST_CHUNK);
    let request = probe.request();
    assert_eq!((request.outcome, request.output_tokens, &request.series.provider), (Outcome::Ok, reported(3), &None));
}

#[test]
fn tabby_s_completion_is_told_from_openai_s() {
    let probe = play("tabby-written/completions");
    let request = probe.request();
    assert_eq!(
        (request.series.provider.as_deref(), request.response_id.as_deref()),
        (Some("tabby"), Some("cmpl-0b5f"))
    );

    let older = r#"{"id":"cmpl-1","choices":[{"index":0,"text":"a"}]}"#;
    let mut probe = Probe::new();
    probe.read(post("/v1/completions", "{}")).write(response(200, older));
    assert_eq!(probe.request().series.provider.as_deref(), Some("tabby"));
    let streamed = stream("/v1/completions", &[older, "[DONE]"]);
    assert_eq!((streamed.request().token_events, &streamed.request().series.provider), (1, &None));
}

#[test]
fn a_triton_model_with_outputs_of_its_own_is_timed_response_by_response() {
    let own = r#"{"model_name":"m","words":"a"}"#;
    let probe = stream("/v2/models/m/generate_stream", &[own, own]);
    assert_eq!((probe.request().outcome, probe.request().output_tokens), (Outcome::Ok, estimated(2)));
}
