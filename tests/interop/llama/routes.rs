//! Every API that llama-server offers, under load.

use tokenprobe_tests::api::Api;

use crate::{llama_server, load, trace};

#[test]
fn every_request_on_every_route_is_reported_once() {
    let server = llama_server();
    let apis = [Api::Chat, Api::Completions, Api::Responses, Api::Messages, Api::LlamaCompletion];
    load::assert_every_request_is_reported_once(&server, trace(&server, &[]), &apis);
}
