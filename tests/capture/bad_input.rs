//! What is broken or lost costs its own connection's request and no more, and no text gets out.

use nix::sys::signal::Signal;
use serde_json::json;
use tokenprobe_tests::{Agent, eventually};

use crate::scene::*;

in_both_modes!(garbage_and_invalid_json_cost_one_connection_one_request, planted_text_is_in_no_output);

fn garbage_and_invalid_json_cost_one_connection_one_request(mode: &str) {
    let (mut server, agent) = Server::traced(mode);
    let bystander = server.begin("bystander", 2);

    let garbled = server.connect();
    server.receive(&garbled, b"\x00\xff\xfe garbage \r\n\r\n");
    server.send(&garbled, "HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n");
    let invalid = server.begin("invalid", 1);
    server.send(&invalid, &[&event(r#"{"choices":[{"#), &token("a"), &done(), LAST_CHUNK].concat());
    server.send(&bystander, &[&token("a"), &done(), LAST_CHUNK].concat());

    assert_eq!(reported(&agent, "invalid")["outcome"], "incomplete");
    assert_reported(&agent, "bystander", "ok", 3);
    for (connection, model) in [(&garbled, "after garbage"), (&invalid, "after invalid")] {
        server.serve_on(connection, model, 2);
        assert_reported(&agent, model, "ok", 2);
    }
    assert_eq!((losses(&agent, "not_http"), losses(&agent, "invalid_json")), (1, 1));
}

fn planted_text_is_in_no_output(mode: &str) {
    const PLANTED: &str = "zebra-7f3a";
    let mut server = Server::start();
    let agent = Agent::start(["--capture", mode, "--pid", &server.puppet.pid(), "--log", "debug"]);
    let body =
        json!({"model": "m", "stream": true, "user": PLANTED, "stop": [PLANTED], "messages": [{"content": PLANTED}]});
    let request = post(&body.to_string())
        .replace("POST /v1/chat/completions", &format!("POST /{PLANTED}/v1/chat/completions?key={PLANTED}"))
        .replace("Host: test", &format!("Host: {PLANTED}\r\nAuthorization: Bearer {PLANTED}"));
    let error = json!({"error": {"message": PLANTED}}).to_string();

    for ending in [done(), event(&error), event(&format!("{{{PLANTED}"))] {
        let connection = server.connect();
        server.receive(&connection, &request);
        server.send(&connection, &[STREAM_HEAD, &token(PLANTED), &ending, LAST_CHUNK].concat());
    }
    let outcomes: Vec<_> = agent.wait_for_requests(3).iter().map(|request| request["outcome"].clone()).collect();
    assert_eq!(outcomes, ["ok", "error", "incomplete"]);

    let metrics = agent.metrics();
    let stopped = agent.stop();
    for output in [metrics, json!(stopped.requests).to_string(), stopped.recording, stopped.stdout, stopped.log] {
        assert!(!output.contains(PLANTED), "{output}");
    }
}

/// Stops the agent, so that the ring fills.
fn pause(agent: &Agent) {
    agent.process.signal(Signal::SIGSTOP);
    eventually("the agent to stop", || {
        let threads = std::fs::read_dir(format!("/proc/{}/task", agent.process.id())).unwrap();
        let mut states = threads.map(|thread| std::fs::read_to_string(thread.unwrap().path().join("stat")).unwrap());
        states.all(|stat| stat.contains(") T ")).then_some(())
    });
}

#[test]
fn upload_that_fills_the_ring_costs_other_streams_no_token() {
    let (mut server, agent) = Server::traced("syscalls");
    let bystander = server.begin("bystander", 1);
    pause(&agent);
    let upload = server.connect();
    server.receive(&upload, post(&format!(r#"{{"stream":true,"messages":["{}"]}}"#, "x".repeat(32 << 20))));
    server.send(&bystander, &[&token("a").repeat(99), &done(), LAST_CHUNK].concat());
    server.send(&upload, &whole_reply(7));
    agent.process.signal(Signal::SIGCONT);

    assert_reported(&agent, "bystander", "ok", 100);
    let uploaded = agent.wait_for_requests(2).into_iter().find(|request| request["model"].is_null()).unwrap();
    assert_eq!(uploaded["token_events"], 7);
    assert!(uploaded["ttft_s"].is_number());
    wait_for_loss(&agent, "ring_short");
}

#[test]
fn overflowing_ring_leaves_no_request_ok_that_has_a_hole() {
    let (mut server, agent) = Server::traced("syscalls");
    let (flooded, vanished) = (server.begin("flooded", 1), server.begin("vanished", 1));
    pause(&agent);
    // Each write of 1,024 one-byte pieces takes 120 KiB of the ring; then come more writes than its reserve holds.
    let keep_alive = "1\r\n\n\r\n";
    for _ in 0..140 {
        server.send_by(tokenprobe_tests::puppet::WriteCall::Writev, 1024, &flooded, &keep_alive.repeat(200));
    }
    (0..20_000).for_each(|_| server.send(&flooded, keep_alive));
    server.send(&flooded, &[&token("a"), &done(), LAST_CHUNK].concat());
    server.send(&vanished, &[&token("a"), &done(), LAST_CHUNK].concat());
    server.close(vanished.fd);
    drop(vanished);
    agent.process.signal(Signal::SIGCONT);

    for model in ["flooded", "vanished"] {
        assert_eq!(reported(&agent, model)["outcome"], "incomplete");
    }
    wait_for_loss(&agent, "ring_full");
    server.serve_on(&flooded, "afterwards", 3);
    assert_reported(&agent, "afterwards", "ok", 3);
}
