//! Counts and times under eight concurrent streams. docs/accuracy.md holds what this prints.

use std::time::Duration;

use tokenprobe_analysis::Timestamp;
use tokenprobe_analysis::event::{Event, RequestEvent, RequestEventKind};
use tokenprobe_tests::client::Reply;
use tokenprobe_tests::programs::llama::{SLOTS, concurrently, story};

use super::server_metric;
use crate::{errors, llama_server, trace};

const ROUNDS: usize = 3;

#[test]
fn syscall_capture_agrees_with_server_and_client() {
    agrees_with_server_and_client("syscalls");
}

#[test]
fn uprobe_capture_agrees_with_server_and_client() {
    agrees_with_server_and_client("uprobes");
}

fn agrees_with_server_and_client(capture: &str) {
    let server = llama_server();
    let agent = trace(&server, &["--capture", capture]);
    let stories: Vec<_> = (0..SLOTS).map(|slot| story(slot, 20 + slot)).collect();
    let replies: Vec<_> = (0..ROUNDS).flat_map(|_| concurrently(server.port, &stories).unwrap()).collect();
    agent.wait_for_requests(replies.len());
    let stopped = agent.stop();
    assert_eq!(stopped.requests.len(), replies.len());

    let events = request_events(&stopped.recording);
    let (mut ttft_errors, mut gap_errors, mut output_tokens) = (Vec::new(), Vec::new(), 0);
    for reply in &replies {
        let request = reply.find_in(&stopped.requests).unwrap();
        assert_eq!(request["outcome"], "ok", "{request}");
        assert_eq!(request["input_tokens"], reply.usage["prompt_tokens"], "{request}");
        assert_eq!(request["cached_input_tokens"], reply.usage["prompt_tokens_details"]["cached_tokens"], "{request}");
        assert_eq!(request["output_tokens"], reply.usage["completion_tokens"], "{request}");
        assert_eq!(request["token_events"], reply.token_times.len(), "{request}");
        output_tokens += request["output_tokens"].as_u64().unwrap();

        let ttft = Duration::from_secs_f64(request["ttft_s"].as_f64().unwrap());
        ttft_errors.push(ttft.abs_diff(reply.ttft().unwrap()));
        let times = token_times(&events, reply);
        assert_eq!(times.len(), reply.token_times.len(), "tokens in the recording of {request}");
        let gaps = times.windows(2).map(|pair| pair[1].since(pair[0]));
        gap_errors.extend(gaps.zip(reply.gaps()).map(|(agent, client)| agent.abs_diff(client)));
    }
    assert_eq!(output_tokens as f64, server_metric(&server, "tokens_predicted_total"));

    println!("\n--capture {capture}: {} requests, {output_tokens} tokens, every count equal", replies.len());
    errors::assert_small("TTFT", ttft_errors);
    errors::assert_small("single gaps", gap_errors);
}

fn request_events(recording: &str) -> Vec<RequestEvent> {
    // The first and last lines are no events.
    let events = recording.lines().filter_map(|line| serde_json::from_str(line).ok());
    events.filter_map(|event| if let Event::Request(event) = event { Some(event) } else { None }).collect()
}

fn token_times(events: &[RequestEvent], reply: &Reply) -> Vec<Timestamp> {
    let started = events.iter().find(|event| {
        matches!(&event.kind, RequestEventKind::Started(head) if head.trace.trace_id.to_string() == reply.trace_id)
    });
    let id = started.expect("the request is in the recording").id;
    let tokens = events.iter().filter(|event| event.id == id && matches!(event.kind, RequestEventKind::Token(_)));
    tokens.map(|event| event.at).collect()
}
