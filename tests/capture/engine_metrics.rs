//! `--engine-metrics`: whom the agent asks for a page, and what it takes for an answer.

use std::fs;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::process::Command;

use tokenprobe_tests::programs::enter_private_network;
use tokenprobe_tests::puppet::{Order, Puppet, ReadCall, WriteCall};
use tokenprobe_tests::{Agent, agent_path, eventually, free_port};

use crate::scene::*;

const QUEUED: &str = "vllm:num_requests_waiting{engine=\"0\"} 7\n";
const ENGINE: &str = r#"source="engine""#;

fn response(status: &str, header: &str, body: &str) -> String {
    format!("HTTP/1.1 {status}\r\n{header}\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}

fn page(body: &str) -> String {
    response("200 OK", "Content-Type: text/plain; version=0.0.4", body)
}

fn trace(server: &Server) -> Agent {
    Agent::start(["--pid", &server.puppet.pid(), "--engine-metrics", "--metrics-compat", "sglang"])
}

/// A server that has answered an inference request, which is what makes the agent ask for its page.
fn engine() -> (Server, Agent) {
    let mut server = Server::start();
    let agent = trace(&server);
    server.serve("m", 2);
    (server, agent)
}

/// Whether a connection waits to be accepted on this port, in the server's network namespace.
fn is_called(server: &Server, port: u16) -> bool {
    let tables = ["tcp", "tcp6"].map(|table| format!("/proc/{}/net/{table}", server.puppet.pid()));
    tables.map(|table| fs::read_to_string(table).unwrap()).concat().lines().any(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        fields[1].ends_with(&format!(":{port:04X}")) && fields[3] == "0A" && !fields[4].ends_with(":00000000")
    })
}

/// Gives every caller this answer, and leaves the connection open, until `done` gives a value.
fn answer_until<T>(server: &mut Server, answer: &str, mut done: impl FnMut() -> Option<T>) -> T {
    eventually("the agent to take in the answer", || {
        if is_called(server, server.address.port()) {
            let fd = server.puppet.order(&Order::Accept { fd: server.listener });
            // The agent may have given up by now.
            let _ = server.puppet.try_to(&Order::Read { fd, call: ReadCall::Read, len: 4096, pieces: 1 });
            let _ = server.puppet.try_to(&Order::Write { fd, call: WriteCall::Send, text: answer.into(), pieces: 1 });
        }
        done()
    })
}

fn waiting(agent: &Agent, source: &str) -> Option<f64> {
    agent.metric("tokenprobe_requests_waiting", &[source])
}

/// Not the first page that shows the engine: its reading may have come in while that one was being made.
fn page_with_engine(agent: &Agent) -> Option<String> {
    waiting(agent, ENGINE).map(|_| agent.metrics())
}

fn answer_until_lost(server: &mut Server, agent: &Agent, answer: &str, reason: &str) {
    answer_until(server, answer, || (losses(agent, reason) > 0).then_some(()));
}

fn assert_never_called(listener: &TcpListener) {
    listener.set_nonblocking(true).unwrap();
    assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn sglangs_page_gives_what_the_wire_cannot_under_both_names() {
    let (mut server, agent) = engine();
    let recorded = include_str!("../fixtures/engine-metrics/sglang.txt");
    let metrics = answer_until(&mut server, &page(recorded), || page_with_engine(&agent));

    let port = server.address.port();
    let native = format!(r#"gen_ai_response_model="smollm2",server_port="{port}",source="engine""#);
    let sglang = format!(
        r#"engine_type="unified",model_name="smollm2",moe_ep_rank="0",pp_rank="0",server_port="{port}",{ENGINE},tp_rank="0""#
    );
    let queues =
        ["grammar", "prefill_prealloc", "prefill_bootstrap", "prefill_inflight", "decode_prealloc", "decode_transfer"];
    let mut expected = vec![
        format!("tokenprobe_kv_cache_utilization_ratio{{{native}}} 0\n"),
        format!("tokenprobe_prefix_cache_hit_ratio{{{native}}} 0.9961977186311787\n"),
        format!("sglang:token_usage{{{sglang}}} 0\n"),
        format!("sglang:cache_hit_rate{{{sglang}}} 0.9961977186311787\n"),
    ];
    expected.extend(queues.map(|queue| format!("sglang:num_{queue}_queue_reqs{{{sglang}}} 0\n")));
    for line in expected {
        assert!(metrics.contains(&line), "{line} is not in:\n{metrics}");
    }
    assert_eq!(metrics.lines().filter(|line| line.starts_with("tokenprobe_queue_size{")).count(), 5);
    assert!(!metrics.contains("accept_length"), "{metrics}");
}

#[test]
fn engine_replaces_the_wire_for_as_long_as_it_answers() {
    let (mut server, agent) = engine();
    let metrics = answer_until(&mut server, &page(QUEUED), || page_with_engine(&agent));
    let lines: Vec<_> = metrics.lines().filter(|line| line.starts_with("tokenprobe_requests_waiting")).collect();
    let labels = format!(r#"gen_ai_response_model="m",server_port="{}",{ENGINE}"#, server.address.port());
    assert_eq!(lines, [format!("tokenprobe_requests_waiting{{{labels}}} 7")]);
    assert_eq!(agent.metric("tokenprobe_requests_running", &[r#"source="wire""#]), Some(0.0));

    // A page that never ends.
    let unfinished = page(QUEUED).replace("Content-Length: ", "Content-Length: 1");
    answer_until_lost(&mut server, &agent, &unfinished, "timed_out");
    eventually("the wire's figure", || waiting(&agent, r#"source="wire""#));
    assert_eq!(waiting(&agent, ENGINE), None);
    assert_eq!(answer_until(&mut server, &page(QUEUED), || waiting(&agent, ENGINE)), 7.0);
    assert_eq!(agent.log().matches("/metrics took more than 3 s").count(), 1);
}

#[test]
fn port_that_was_named_is_read_before_any_request() {
    let mut server = Server::start();
    let port = server.address.port().to_string();
    let agent = Agent::start_with(|command| command.args(["--port", &port]).env("TOKENPROBE_ENGINE_METRICS", "1"));
    assert_eq!(answer_until(&mut server, &page(QUEUED), || waiting(&agent, ENGINE)), 7.0);
}

#[test]
fn without_an_output_for_metrics_the_flag_is_refused() {
    let server = Server::start();
    let mut run = Command::new(agent_path());
    let output = run.args(["run", "--engine-metrics", "--pid", &server.puppet.pid()]).env_clear().output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && log.contains("add --metrics-addr or --otlp-endpoint"), "{log}");
}

#[test]
fn page_of_another_kind_of_server_is_said_to_be_one() {
    let (mut server, agent) = engine();
    answer_until_lost(&mut server, &agent, &page("http_requests_total 7\n"), "no_figures");
    eventually("the message", || agent.log().contains("/metrics has no metric of SGLang, vLLM").then_some(()));
}

#[test]
fn nobody_is_asked_without_the_flag_and_no_port_that_serves_no_model() {
    let (mut unasked, plain) = Server::traced("syscalls");
    unasked.serve("m", 1);
    reported(&plain, "m");

    let mut server = Server::start();
    let for_ranks = SocketAddr::from((Ipv4Addr::LOCALHOST, free_port()));
    server.puppet.order(&Order::Listen { address: for_ranks, backlog: 8 });
    let agent = trace(&server);
    server.serve("m", 1);
    answer_until(&mut server, &page(QUEUED), || waiting(&agent, ENGINE));
    assert!(!is_called(&server, for_ranks.port()) && !is_called(&unasked, unasked.address.port()));
}

#[test]
fn server_in_another_network_namespace_is_read_there_on_any_kind_of_bind() {
    for (bound, dialled, has_ipv6_loopback) in [
        ("0.0.0.0", "127.0.0.1", true),
        ("127.0.0.2", "127.0.0.2", true),
        ("::", "::1", true),
        ("::", "127.0.0.1", false),
        ("::1", "::1", true),
    ] {
        let namesake = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let port = namesake.local_addr().unwrap().port();
        let start = move || {
            enter_private_network().unwrap();
            if !has_ipv6_loopback {
                assert!(Command::new("ip").args(["addr", "del", "::1/128", "dev", "lo"]).status().unwrap().success());
            }
            let address = (bound.parse::<IpAddr>().unwrap(), port).into();
            let server = Server::listen(Puppet::start(&mut Command::new(PUPPET)), address, 8);
            (server, TcpStream::connect((dialled, port)).unwrap())
        };
        let (mut server, client) = std::thread::spawn(start).join().unwrap();
        let agent = trace(&server);
        let connection = server.accept(client);
        server.serve_on(&connection, "m", 1);

        assert_eq!(answer_until(&mut server, &page(QUEUED), || waiting(&agent, ENGINE)), 7.0, "{bound}");
        assert_never_called(&namesake);
    }
}

#[test]
fn whoever_takes_the_port_after_the_server_is_not_asked() {
    let (mut server, agent) = engine();
    answer_until(&mut server, &page(QUEUED), || waiting(&agent, ENGINE));
    server.close(server.listener);
    wait_for_loss(&agent, "no_listener");
    let successor = TcpListener::bind(server.address).unwrap();

    let before = losses(&agent, "no_listener");
    eventually("two more rounds", || (losses(&agent, "no_listener") >= before + 2).then_some(()));
    assert_never_called(&successor);
    assert_eq!(waiting(&agent, ENGINE), None);
}

#[test]
fn redirect_is_not_followed() {
    let elsewhere = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let location = format!("Location: http://{}/metrics", elsewhere.local_addr().unwrap());
    let (mut server, agent) = engine();
    answer_until_lost(&mut server, &agent, &response("302 Found", &location, QUEUED), "no_page");
    assert_never_called(&elsewhere);
    eventually("the advice", || {
        agent.log().contains("answered 302 Found; SGLang needs --enable-metrics").then_some(())
    });
}

#[test]
fn page_past_the_size_limit_gives_no_figure() {
    let (mut server, agent) = engine();
    answer_until_lost(&mut server, &agent, &page(&format!("{QUEUED}#{}", " ".repeat(8 << 20))), "too_large");
    assert_eq!(waiting(&agent, ENGINE), None);
}

#[test]
fn tensorrt_llms_json_is_left_alone_for_its_other_page() {
    let (mut server, agent) = engine();
    eventually("the first call", || is_called(&server, server.address.port()).then_some(()));
    let fd = server.puppet.order(&Order::Accept { fd: server.listener });
    server.puppet.order(&Order::Read { fd, call: ReadCall::Read, len: 4096, pieces: 1 });
    server.write(fd, &response("200 OK", "Content-Type: application/json", "[]")).unwrap();

    answer_until(&mut server, &page("trtllm_num_requests_waiting 7"), || waiting(&agent, ENGINE));
    assert!(agent.log().contains("reading /prometheus/metrics of process"), "{}", agent.log());
}
