//! Steps inferred from tokens that leave together, against the steps that the server says it ran.

use serde_json::Value;
use tokenprobe_tests::programs::llama::{
    SLOTS, TOKENS_BEFORE_LONG_PROMPT, concurrently, long_prompt_among_streams, story,
};

use super::server_metric;
use crate::{llama_server, trace};

#[test]
fn the_wire_step_count_is_within_two_percent_of_the_servers_own() {
    let server = llama_server();
    let agent = trace(&server, &[]);
    // The batch shrinks from eight streams to one.
    let stories: Vec<_> = (0..SLOTS).map(|slot| story(slot, 30 + 10 * slot)).collect();
    concurrently(server.port, &stories).unwrap();
    agent.wait_for_requests(SLOTS);

    let inferred = agent.metric("tokenprobe_step_batch_size_count", &[r#"source="wire""#]).unwrap();
    let decoded = server_metric(&server, "n_decode_total");
    println!("\nsteps: {inferred} inferred, {decoded} run");
    assert!((inferred - decoded).abs() <= 0.02 * decoded);
}

#[test]
fn a_long_prompt_is_blamed_for_the_stall_of_the_running_streams() {
    let server = llama_server();
    let agent = trace(&server, &[]);
    let mut streams = long_prompt_among_streams(server.port).unwrap();
    let requests = agent.wait_for_requests(streams.len());
    let long = streams.pop().unwrap();
    let culprit = long.find_in(&requests).unwrap();

    for stream in &streams {
        let request = stream.find_in(&requests).unwrap();
        let gap = |stall: &&Value| stall["gap_s"].as_f64().unwrap();
        // Before the long prompt is sent, the first stream is rightly stalled by the prompts of the others.
        let is_late = |stall: &&Value| stall["token_index"].as_u64() >= Some(TOKENS_BEFORE_LONG_PROMPT as u64);
        let worst =
            request["stalls"].as_array().unwrap().iter().filter(is_late).max_by(|a, b| gap(a).total_cmp(&gap(b)));
        let worst = worst.unwrap_or_else(|| panic!("no stall in {request}"));
        assert_eq!(worst["cause"], "prefill", "{request}");
        assert_eq!(worst["blamed_trace_id"], long.trace_id, "{request}");
        assert_eq!(worst["blamed_span_id"], culprit["span_id"], "{request}");
        let (longest, _) =
            stream.gaps().enumerate().skip(TOKENS_BEFORE_LONG_PROMPT - 1).max_by_key(|&(_, gap)| gap).unwrap();
        assert_eq!(worst["token_index"], longest + 1, "the client waited longest for another token: {request}");
    }
    println!("\n{} streams stalled, and each blames the prompt of {} tokens", streams.len(), culprit["input_tokens"]);
}
