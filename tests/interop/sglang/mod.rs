//! The agent's account of a real SGLang, against the server's own and a client's.

mod metrics;

use tokenprobe_tests::api::Api;
use tokenprobe_tests::programs::sglang::Sglang;

use crate::{load, trace};

const APIS: [Api; 5] = [Api::Chat, Api::Completions, Api::Responses, Api::Messages, Api::SglangGenerate];

/// One server for both capture modes, since it takes minutes to start.
#[test]
fn every_request_on_every_route_is_reported_once() {
    let server = Sglang::install().unwrap().start(&[]).unwrap();
    for capture in ["syscalls", "uprobes"] {
        print!("\n--capture {capture}");
        load::assert_every_request_is_reported_once(&server, trace(&server, &["--capture", capture]), &APIS);
    }
}
