//! What is counted, and what happens when it cannot be.

use std::io::Write;
use std::process::Stdio;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokenprobe_tests::{agent_path, eventually};

use super::*;
use crate::scene::{event, losses, seconds};

fn tokenizer_process(agent: &Agent) -> Pid {
    let threads = fs::read_dir(format!("/proc/{}/task", agent.process.id())).unwrap();
    let children: String = threads.flat_map(|it| fs::read_to_string(it.unwrap().path().join("children"))).collect();
    Pid::from_raw(children.trim().parse().expect("the agent has one child"))
}

#[test]
fn the_output_is_counted_whole_however_its_events_split_it() {
    let (mut server, agent) = traced_with(TEMPLATE);
    let request = stream(&mut server, &agent, &chat("m", "Hi there"), &["Un", "believ", "able, 世界 is", " so"]);
    assert_eq!((counts(&request).as_str(), &request["token_events"]), ("5 tokenizer, 6 tokenizer", &json!(4)));
    assert_eq!(agent.metric("tokenprobe_agent_losses_total", &["stage=\"tokenizer\""]), Some(0.0));
}

/// As in SGLang's reports 10746, 12064 and 33193: the requested length was taken for the count, and events for tokens.
#[test]
fn events_of_several_tokens_give_the_time_and_rate_of_tokens() {
    let (mut server, agent) = traced_with(TEMPLATE);
    let connection = open(&mut server, &chat("m", "Hi"));
    server.send(&connection, &token("So"));
    (0..137).for_each(|_| server.send(&connection, &token(" it goes on and")));
    // The histogram does not wait for the end of a long stream.
    let samples = || agent.metric("tokenprobe_time_between_tokens_seconds_count", &[]);
    eventually("the first gaps", || samples().filter(|&samples| samples >= 100.0));
    let last = event(r#"{"choices":[{"delta":{"content":" on on on on"},"finish_reason":"length"}]}"#);
    server.send(&connection, &(last + &event("[DONE]") + LAST_CHUNK));

    let request = reported(&agent, "m");
    assert_eq!(counts(&request), "4 tokenizer, 553 tokenizer");
    assert_eq!((&request["tbt_source"], &request["tbt_s"]["count"]), (&json!("tokenizer"), &json!(552)));
    assert!((seconds(&request["tbt_s"]["mean"]) - seconds(&request["tpot_s"])).abs() < 2e-6, "{request}");
    assert!(seconds(&request["decode_tokens_per_s"]) * 553.0 >= seconds(&request["total_tokens_per_s"]) * 552.0);
    assert_eq!(samples(), Some(552.0));
    assert_eq!(agent.metric("tokenprobe_time_between_chunks_seconds_count", &[]), Some(138.0));
}

/// As in vLLM's report 56361, where the prompt was counted for each choice.
#[test]
fn choices_are_counted_apart_and_their_prompt_once() {
    let (mut server, agent) = traced_with(TEMPLATE);
    let connection = open(&mut server, &chat("m", "Hi there"));
    for (index, text) in [(0, "On"), (1, "T"), (0, "e two"), (1, "hree")] {
        let choice = json!({"index": index, "delta": {"content": text}});
        server.send(&connection, &event(&json!({"choices": [choice]}).to_string()));
    }
    server.send(&connection, &(event("[DONE]") + LAST_CHUNK));
    assert_eq!(counts(&reported(&agent, "m")), "5 tokenizer, 3 tokenizer");
}

#[test]
fn reported_counts_win_and_an_abort_that_lost_them_is_counted() {
    let (mut server, agent) = traced_with(TEMPLATE);
    let usage = event(r#"{"choices":[],"usage":{"prompt_tokens":50,"completion_tokens":40}}"#);
    for (model, expected) in [("whole", "50 reported, 40 reported"), ("aborted", "5 tokenizer, 3 tokenizer")] {
        let mut request = chat(model, "Hi there");
        request["stream_options"] = json!({"include_usage": true});
        let connection = open(&mut server, &request);
        server.send(&connection, &(token("Good") + &token(" day!")));
        if model == "whole" {
            server.send(&connection, &(usage.clone() + &done() + LAST_CHUNK));
        }
        drop(connection.client);
        server.close(connection.fd);
        let request = reported(&agent, model);
        assert_eq!((counts(&request).as_str(), &request["tbt_source"]), (expected, &json!("tokenizer")));
    }
}

#[test]
fn a_whole_reply_is_counted_and_a_refused_prompt_is_not() {
    let (mut server, agent) = traced_with(TEMPLATE);
    let reply = r#"{"choices":[{"text":"Good day!","finish_reason":"length"}]}"#;
    // The prompt of a completion gets the tokenizer's own two special tokens.
    for (model, status, expected) in [("ok", 200, "4 tokenizer, 3 tokenizer"), ("refused", 400, "null null, null null")]
    {
        let (connection, request) = (server.connect(), json!({"model": model, "prompt": "Hi there"}));
        server.receive(&connection, post(&request.to_string()).replace("/chat", ""));
        server.send(&connection, &format!("HTTP/1.1 {status} X\r\nContent-Length: {}\r\n\r\n{reply}", reply.len()));
        assert_eq!(counts(&reported(&agent, model)), expected);
    }
}

#[test]
fn text_parts_are_joined_as_the_server_that_answers_joins_them() {
    let (mut server, agent) = traced_with("{{ messages[0].content.replace('\\n', ' line end ') }}");
    let parts = json!([{"type": "text", "text": "Hi"}, {"type": "text", "text": "there"}]);
    for (provider, mark, tokens) in [("vllm", "token_ids", 4), ("sglang", "matched_stop", 2)] {
        let connection = open(&mut server, &chat(provider, parts.clone()));
        let first = event(&json!({"choices": [{"delta": {"content": "a"}, mark: null}]}).to_string());
        server.send(&connection, &(first + &done() + LAST_CHUNK));
        let request = reported(&agent, provider);
        assert_eq!((&request["provider"], &request["input_tokens"]), (&json!(provider), &json!(tokens)));
    }
}

#[test]
fn a_prompt_with_an_image_has_no_count() {
    let (mut server, agent) = traced_with(TEMPLATE);
    let parts = json!([{"type": "text", "text": "Hi"}, {"type": "image_url", "image_url": {"url": "data:,"}}]);
    assert_eq!(counts(&stream(&mut server, &agent, &chat("m", parts), &["Good day", "!"])), OUTPUT_COUNTED);
    assert_eq!(losses(&agent, "text_unseen"), 1);
}

#[test]
fn a_replay_gives_the_same_counts_and_no_output_holds_the_text() {
    let raising = "{% if 'fail' in messages[0].content %}{{ raise_exception(messages[0].content) }}{% endif %}";
    let (mut server, agent) = traced_with(&format!("{raising}{TEMPLATE}"));
    let pieces = ["hunter2 hunter2", "!"];
    assert_eq!(counts(&stream(&mut server, &agent, &chat("a", "Hi hunter2"), &pieces)), COUNTED);
    for model in ["b", "c"] {
        assert_eq!(counts(&stream(&mut server, &agent, &chat(model, "fail hunter2"), &pieces)), OUTPUT_COUNTED);
    }
    assert_eq!(losses(&agent, "template_failed"), 2);

    let (metrics, live) = (agent.metrics(), agent.stop());
    assert_eq!(live.log.matches("failed at line 1").count(), 1, "{}", live.log);
    let everything = format!("{metrics} {:?} {} {} {}", live.requests, live.recording, live.stdout, live.log);
    assert!(!everything.contains("hunter2"), "{everything}");

    let mut replay = Command::new(agent_path());
    let mut replay =
        replay.args(["replay", "-", "--json", "-"]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    replay.stdin.take().unwrap().write_all(live.recording.as_bytes()).unwrap();
    let lines = replay.wait_with_output().unwrap().stdout;
    let replayed: Vec<Value> = serde_json::Deserializer::from_slice(&lines).into_iter().map(Result::unwrap).collect();
    assert_eq!(replayed, live.requests);
}

#[test]
fn a_tokenizer_that_cannot_keep_up_costs_only_its_counts() {
    let (mut server, agent) = traced_with(TEMPLATE);
    let tokenizer = tokenizer_process(&agent);
    kill(tokenizer, Signal::SIGSTOP).unwrap();
    let late = greet(&mut server, &agent, "late");
    kill(tokenizer, Signal::SIGCONT).unwrap();
    assert_eq!((late.as_str(), losses(&agent, "behind")), (ESTIMATED, 2));
    assert_eq!(agent.metric("tokenprobe_time_between_tokens_seconds_count", &[]), Some(1.0));
    assert_eq!(greet(&mut server, &agent, "next"), COUNTED);
}

#[test]
fn a_tokenizer_that_dies_is_started_again_and_ends_with_the_agent() {
    let (mut server, agent) = traced_with(TEMPLATE);
    kill(tokenizer_process(&agent), Signal::SIGKILL).unwrap();
    assert_ne!(greet(&mut server, &agent, "first"), COUNTED);
    eventually("the restart", || agent.log().contains("it was started again").then_some(()));
    assert_eq!(greet(&mut server, &agent, "next"), COUNTED);

    let status = format!("/proc/{}/status", tokenizer_process(&agent));
    assert!(fs::read_to_string(&status).unwrap().contains("Uid:\t65534"));
    agent.process.signal(Signal::SIGKILL);
    eventually("its end", || fs::read_to_string(&status).ok().is_none_or(|it| it.contains("zombie")).then_some(()));
}
