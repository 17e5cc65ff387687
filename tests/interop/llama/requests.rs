//! The ways in which a real request ends, and what must never come out of one.

use serde_json::{Value, json};
use tokenprobe_tests::client::{Call, Reply};
use tokenprobe_tests::programs::llama::{CHAT, MODEL, chat, story};

use super::server_metric;
use crate::{llama_server, trace};

/// Runs a client against a new server in each capture mode. `check` gets its reply, the agent's line for it, and
/// the number of tokens that the server says it has finished.
fn in_both_modes(client: impl Fn(u16) -> anyhow::Result<Reply>, check: impl Fn(&Reply, &Value, f64)) {
    for capture in ["syscalls", "uprobes"] {
        let server = llama_server();
        let agent = trace(&server, &["--capture", capture]);
        let reply = client(server.port).unwrap();
        let requests = agent.wait_for_requests(1);
        check(&reply, reply.find_in(&requests).unwrap(), server_metric(&server, "tokens_predicted_total"));
        assert_eq!(agent.stop().requests.len(), 1, "the metrics page is no request");
    }
}

#[test]
fn a_client_that_hangs_up_is_an_abort_with_the_tokens_sent_until_then() {
    let hang_up = |port| {
        let mut call = Call::send(port, CHAT, &[], &story(0, 2000))?;
        call.wait_for_tokens(4)?;
        Ok(call.abort())
    };
    in_both_modes(hang_up, |_, request, _| {
        assert_eq!(request["outcome"], "aborted", "{request}");
        assert_eq!(request["output_tokens_source"], "events", "{request}");
        assert!((4..2000).contains(&request["output_tokens"].as_u64().unwrap()), "{request}");
        assert!(request["ttft_s"].as_f64().unwrap() > 0.0, "{request}");
    });
}

#[test]
fn a_reply_that_is_not_streamed_has_counts_and_no_token_times() {
    let body = json!({"model": MODEL, "messages": story(0, 6)["messages"], "max_tokens": 6, "ignore_eos": true});
    let send = |port| Call::send(port, CHAT, &[], &body)?.finish();
    in_both_modes(send, |reply, request, predicted| {
        assert_eq!((&request["outcome"], &request["streamed"]), (&json!("ok"), &json!(false)), "{request}");
        assert_eq!(request["input_tokens"], reply.usage["prompt_tokens"], "{request}");
        assert_eq!(request["output_tokens"].as_f64(), Some(predicted), "{request}");
        for unknown in ["ttft_s", "tpot_s", "tbt_s"] {
            assert!(request[unknown].is_null(), "{request}");
        }
    });
}

#[test]
fn a_model_that_stops_early_is_counted_by_what_it_made_though_no_usage_was_asked_for() {
    let mut body = chat("What is the capital of France?", 2000);
    body.as_object_mut().unwrap().remove("stream_options");
    let send = |port| Call::send(port, CHAT, &[], &body)?.finish();
    in_both_modes(send, |reply, request, predicted| {
        assert_eq!(request["finish_reasons"], json!(["stop"]), "{request}");
        assert_eq!(request["output_tokens"].as_f64(), Some(predicted), "{request}");
        assert_eq!(request["token_events"], reply.token_times.len(), "{request}");
    });
}

#[test]
fn no_output_holds_the_prompt_the_completion_or_the_key() {
    const PROMPT: &str = "planted-prompt-7d1c";
    const COMPLETION: &str = "plantedanswer";
    const KEY: &str = "sk-planted-key-52e9";
    let server = llama_server();
    let agent = trace(&server, &["--log", "trace"]);
    let (path, bearer) = (format!("{CHAT}?api_key={KEY}"), format!("Bearer {KEY}"));
    let send = |body: &Value| Call::send(server.port, &path, &[("Authorization", &bearer)], body)?.finish();

    let mut body = chat(PROMPT, 20);
    body["grammar"] = format!("root ::= \"{COMPLETION}\"").into();
    for streamed in [true, false] {
        body["stream"] = streamed.into();
        assert_eq!(send(&body).unwrap().text, COMPLETION);
    }
    // The server quotes the message in its error.
    assert!(send(&json!({"messages": [{"content": PROMPT}]})).unwrap().status >= 400);

    let outcomes: Vec<_> = agent.wait_for_requests(3).iter().map(|request| request["outcome"].clone()).collect();
    assert_eq!(outcomes, ["ok", "ok", "error"]);
    let metrics = agent.metrics();
    let stopped = agent.stop();
    for output in [metrics, json!(stopped.requests).to_string(), stopped.recording, stopped.stdout, stopped.log] {
        for secret in [PROMPT, COMPLETION, KEY] {
            assert!(!output.contains(secret), "{secret} is in {output}");
        }
    }
}
