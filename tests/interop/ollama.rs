//! The agent's account of a real Ollama, which relays every request to a runner that it starts.

use tokenprobe_tests::Agent;
use tokenprobe_tests::api::Api;
use tokenprobe_tests::client::Reply;
use tokenprobe_tests::programs::Server;
use tokenprobe_tests::programs::llama::{SLOTS, concurrently};
use tokenprobe_tests::programs::ollama::Ollama;

use crate::{load, trace};

const APIS: [Api; 6] =
    [Api::Chat, Api::Completions, Api::Responses, Api::Messages, Api::OllamaChat, Api::OllamaGenerate];

fn ollama() -> Server {
    Ollama::install().unwrap().start().unwrap()
}

#[test]
fn by_port_every_request_on_every_route_is_reported_once() {
    let server = ollama();
    let agent = Agent::start(["--port", &server.port.to_string()]);
    load::assert_every_request_is_reported_once(&server, agent, &APIS);
}

/// The runner starts under the first requests, after the agent has attached.
#[test]
fn with_the_runner_in_the_target_every_request_is_still_reported_once() {
    let server = ollama();
    load::assert_every_request_is_reported_once(&server, trace(&server, &[]), &APIS);
}

/// The runner is older than the agent here.
#[test]
fn streams_without_usage_get_their_own_counts_from_the_runner() {
    let server = ollama();
    let told = stories(server.port, true);
    let agent = trace(&server, &[]);
    let untold = stories(server.port, false);
    agent.wait_for_requests(SLOTS);
    let requests = agent.stop().requests;
    assert_eq!(requests.len(), SLOTS);
    for (told, untold) in told.iter().zip(&untold) {
        assert_eq!(untold.output_tokens, None, "Ollama sent usage unasked");
        let request = untold.find_in(&requests).unwrap();
        assert_eq!(request["input_tokens"], told.input_tokens.unwrap(), "{request}");
        assert_eq!(request["output_tokens"], told.output_tokens.unwrap(), "{request}");
        assert_eq!(request["output_tokens_source"], "reported", "{request}");
    }
}

fn stories(port: u16, include_usage: bool) -> Vec<Reply> {
    let request = |slot| {
        let mut request = load::story(Api::Chat, slot, true);
        request["stream_options"]["include_usage"] = include_usage.into();
        request
    };
    concurrently(port, &(0..SLOTS).map(request).collect::<Vec<_>>()).unwrap()
}
