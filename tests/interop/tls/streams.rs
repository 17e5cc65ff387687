//! A request over TLS gives the record that it would in the clear.

use std::thread;
use std::time::Duration;

use nix::sys::signal::Signal;
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;
use serde_json::{Value, json};
use tokenprobe_tests::programs::llama::{self, Llama};
use tokenprobe_tests::programs::tls::TlsServer::{self, *};
use tokenprobe_tests::{Agent, eventually};
use tokio_rustls::rustls::version::{TLS12, TLS13};

use super::scene::*;

const READABLE: [TlsServer; 6] = [Uvloop, Asyncio, Go, GoWithC, BoringSsl, StaticOpenSsl];

#[track_caller]
fn assert_whole(request: &Value, tokens: usize) {
    assert_eq!((&request["outcome"], &request["output_tokens"]), (&json!("ok"), &json!(tokens)), "{request}");
}

fn every_stream_has_its_own_count(server: TlsServer, streams: usize, capture: &str) {
    let served = Served::start(server);
    let agent = served.trace(&["--capture", capture]);
    let sent = served.load(streams);
    let requests = agent.wait_for_requests(streams);
    assert_eq!(requests.len(), streams);
    for (trace_id, tokens) in sent {
        let request = requests.iter().find(|it| it["trace_id"] == trace_id).expect("each trace has a record");
        assert_whole(request, tokens);
        assert_eq!(request["server_port"], served.port);
    }
    for stage in ["capture", "tls", "wire"] {
        assert_eq!(losses(&agent, &format!("stage=\"{stage}\"")), 0.0, "{server:?}, {stage}");
    }
}

#[test]
fn two_hundred_streams_on_uvloop_are_not_mixed_up() {
    every_stream_has_its_own_count(Uvloop, 200, "syscalls");
}

#[test]
fn two_hundred_streams_in_go_are_not_mixed_up() {
    every_stream_has_its_own_count(Go, 200, "syscalls");
}

#[test]
fn other_libraries_and_builds_are_read() {
    for server in [Asyncio, GoWithC, BoringSsl, StaticOpenSsl] {
        every_stream_has_its_own_count(server, 20, "syscalls");
    }
}

#[test]
fn capture_by_uprobes_reads_tls_too() {
    for server in [Uvloop, Go, StaticOpenSsl] {
        every_stream_has_its_own_count(server, 20, "uprobes");
    }
}

#[test]
fn client_that_leaves_aborts_however_it_does_so() {
    for server in [Uvloop, Go, BoringSsl] {
        let served = Served::start(server);
        let agent = served.trace(&[]);
        for version in [&TLS12, &TLS13] {
            let connect = || served.certificate.connect_by(served.port, version);
            let mut rude = connect();
            rude.ask(10_000, 5).event();
            let trace_id = rude.trace_id.clone();
            drop(rude);
            assert_eq!(reported(&agent, &trace_id)["outcome"], "aborted", "{server:?}");

            // The server in C does not read while it writes, so it would never hear this.
            if !matches!(server, BoringSsl) {
                let mut polite = connect();
                polite.ask(10_000, 5).event();
                polite.notify_close();
                assert_eq!(polite.reported(&agent)["outcome"], "aborted", "{server:?}");
            }

            let mut content = connect();
            content.ask(3, 5).finish();
            content.notify_close();
            assert_whole(&content.reported(&agent), 3);
        }
    }
}

#[test]
fn request_starts_when_its_ciphertext_arrives() {
    for server in [Uvloop, Go, StaticOpenSsl] {
        let served = Served::start(server);
        let agent = served.trace(&[]);
        let mut client = served.connect();
        client.ask(1, 0).finish();
        // The time that a connection lies idle is no part of its next request.
        thread::sleep(Duration::from_millis(300));
        served.process.signal(Signal::SIGSTOP);
        waitpid(Pid::from_raw(served.process.id().cast_signed()), Some(WaitPidFlag::WUNTRACED)).unwrap();
        client.ask(2, 0);
        thread::sleep(Duration::from_millis(300));
        served.process.signal(Signal::SIGCONT);
        client.event();
        let ttft = client.sent.elapsed().as_secs_f64();
        client.finish();

        let request = client.reported(&agent);
        let [waited, measured] = ["socket_wait_s", "ttft_s"].map(|field| request[field].as_f64().unwrap());
        assert!((0.3..=measured).contains(&waited) && measured <= ttft, "{server:?}, {ttft} s: {request}");
    }
}

#[test]
fn servers_survive_probes_coming_and_going_and_old_connections_are_picked_up() {
    for server in READABLE {
        let served = Served::start(server);
        let (mut idle, mut busy) = (served.connect(), served.connect());
        idle.ask(1, 0).finish();
        busy.ask(1_000_000, 5).event();
        for signal in [Signal::SIGKILL, Signal::SIGTERM] {
            let mut agent = served.trace(&[]);
            // A read that was already blocked in the library is not seen.
            idle.ask(1, 0).finish();
            idle.ask(4, 0).finish();
            assert_whole(&idle.reported(&agent), 4);
            assert!(agent.requests().iter().all(|it| it["trace_id"] != busy.trace_id));
            thread::scope(|scope| {
                scope.spawn(|| served.load(10));
                agent.process.signal(signal);
                agent.process.wait().unwrap();
            });
        }
        assert!(busy.event().is_some());
        assert_eq!(idle.ask(2, 0).finish().len(), 3);
    }
}

#[test]
fn library_that_is_loaded_after_the_attach_is_probed() {
    let served = Served::listening(Uvloop, Certificate::new().into());
    let agent = served.trace(&[]);
    assert!(!agent.log().contains("libssl"));
    served.connect().ask(1, 0).finish();
    eventually("libssl to be probed", || agent.log().contains("libssl").then_some(()));
    let mut client = served.connect();
    client.ask(5, 0).finish();
    assert_whole(&client.reported(&agent), 5);
}

#[test]
fn neither_ciphertext_nor_a_call_that_the_server_makes_is_copied() {
    let served = Served::start(Uvloop);
    let upstream = Served::listening(Go, served.certificate.clone());
    let agent = served.trace(&[]);
    let copied_for = |body: Value| {
        let copied = || agent.metric("tokenprobe_agent_copied_bytes_total", &[]).unwrap();
        let (before, mut client) = (copied(), served.connect());
        client.post(&body).finish();
        assert_whole(&client.reported(&agent), 2);
        copied() - before
    };
    let alone = copied_for(json!({"max_tokens": 2, "ignoring": upstream.port}));
    assert_eq!(copied_for(json!({"max_tokens": 2, "upstream": upstream.port})), alone);
    // A handshake by itself is longer.
    assert!(alone < 700.0, "{alone}");
    assert_eq!(agent.requests().len(), 2);
}

#[test]
fn llama_server_gives_its_own_counts() {
    let certificate = Certificate::new();
    let server = Llama::install().unwrap().start_with_tls(&certificate.files()).unwrap();
    let agent = Agent::start(["--pid", &server.pid().to_string()]);
    thread::scope(|scope| {
        for slot in 0..llama::SLOTS {
            let (mut client, agent) = (certificate.connect(server.port), &agent);
            scope.spawn(move || {
                let usage = client.post(&llama::story(slot, 12 + slot)).finish().pop().unwrap()["usage"].take();
                let request = client.reported(agent);
                assert_whole(&request, 12 + slot);
                assert_eq!(request["output_tokens"], usage["completion_tokens"]);
                assert_eq!(request["input_tokens"], usage["prompt_tokens"]);
            });
        }
    });
}

/// The figures of docs/accuracy.md. They are shown and not judged.
#[test]
fn cost_of_a_write_beside_an_untraced_server() {
    const WRITES: usize = 10_000;
    let servers = [(); 3].map(|()| Served::start(StaticOpenSsl));
    let agents = [servers[1].trace(&["--tls", "off"]), servers[2].trace(&[])];
    let mut rounds = [(); 3].map(|()| Vec::new());
    for _ in 0..9 {
        for (served, rounds) in servers.iter().zip(&mut rounds) {
            let finish = served.connect().ask(WRITES, 0).finish().pop().unwrap();
            rounds.push(finish["took_ns"].as_f64().unwrap() / 1e3 / WRITES as f64);
        }
    }
    for (name, mut rounds) in ["not selected", "--tls off", "probed"].into_iter().zip(rounds) {
        rounds.sort_by(f64::total_cmp);
        println!("SSL_write, {name}: median {:.1} µs, from {:.1} to {:.1}", rounds[4], rounds[0], rounds[8]);
    }
    agents[1].wait_for_requests(9).iter().for_each(|request| assert_whole(request, WRITES));
}
