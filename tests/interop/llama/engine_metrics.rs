//! `--engine-metrics` on llama-server's own page.

use tokenprobe_tests::client::Call;
use tokenprobe_tests::eventually;
use tokenprobe_tests::programs::llama::{CHAT, SLOTS, story};

use super::server_metric;
use crate::{llama_server, trace};

#[test]
fn running_and_queued_requests_are_the_servers_own_and_the_rest_comes_from_the_wire() {
    let server = llama_server();
    let agent = trace(&server, &["--engine-metrics", "--metrics-compat", "sglang"]);
    let gauge = |name, source| agent.metric(name, &[&format!("source=\"{source}\""), "=\"smollm2\""]);
    let from_engine = |running: usize, waiting: usize| {
        let expected = [running, waiting, running, waiting].map(|requests| Some(requests as f64));
        let names = [
            "tokenprobe_requests_running",
            "tokenprobe_requests_waiting",
            "sglang:num_running_reqs",
            "sglang:num_queue_reqs",
        ];
        eventually(&format!("{running} running and {waiting} waiting"), || {
            (names.map(|name| gauge(name, "engine")) == expected).then_some(())
        });
        let own = ["requests_processing", "requests_deferred"].map(|name| Some(server_metric(&server, name)));
        assert_eq!(own, expected[..2]);
    };

    let send = |slot| Call::send(server.port, CHAT, &[], &story(slot, 450)).unwrap();
    let mut streams: Vec<_> = (0..SLOTS).map(send).collect();
    streams.iter_mut().for_each(|stream| stream.wait_for_tokens(1).unwrap());
    std::thread::scope(|scope| {
        // No head comes before a slot is free.
        scope.spawn(|| send(0).abort());
        from_engine(SLOTS, 1);
        assert_eq!(gauge("tokenprobe_requests_running", "wire"), None);
        assert!(gauge("sglang:num_used_tokens", "wire") >= Some(SLOTS as f64));
        eventually("a rate", || gauge("sglang:gen_throughput", "wire").filter(|&rate| rate > 0.0));
        drop(streams);
    });
    from_engine(0, 0);
    assert_eq!(agent.metric("sglang:token_usage", &[]), None, "llama-server does not say it");
    assert_eq!(agent.stop().requests.len(), SLOTS + 1, "the agent's own readings are no requests");
}
