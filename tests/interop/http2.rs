//! Go's HTTP/2 server and hyper's client, in the clear and over TLS.

use std::net::{Ipv4Addr, TcpStream};
use std::sync::Arc;

use http_body_util::{BodyExt, Full};
use hyper::Request;
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http2::{SendRequest, handshake};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::{Value, json};
use tokenprobe_tests::programs::tls::TlsServer;
use tokenprobe_tests::{Agent, Process, eventually, free_port};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::runtime::Runtime;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::version::TLS13;

use crate::tls::scene::{Certificate, reported};

const STREAMS: usize = 200;

/// A server, and the one connection to it.
struct Scene {
    server: Process,
    port: u16,
    certificate: Option<Certificate>,
    runtime: Runtime,
}

#[derive(Clone)]
struct Client(SendRequest<Full<Bytes>>);

impl Scene {
    fn start(certificate: Option<Certificate>) -> Self {
        let (port, files) = (free_port(), certificate.iter().flat_map(Certificate::files));
        let server = Process::spawn(TlsServer::Go.command().unwrap().arg(port.to_string()).args(files));
        eventually("the server to listen", || TcpStream::connect((Ipv4Addr::LOCALHOST, port)).ok());
        Self { server, port, certificate, runtime: Runtime::new().unwrap() }
    }

    fn trace(&self) -> Agent {
        Agent::start(["--pid", &self.server.id().to_string()])
    }

    fn connect(&self) -> Client {
        self.runtime.block_on(async {
            let tcp = tokio::net::TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).await.unwrap();
            let Some(certificate) = &self.certificate else { return Client::over(tcp).await };
            let mut config = certificate.rustls_client(&TLS13);
            config.alpn_protocols = vec![b"h2".to_vec()];
            let tls = TlsConnector::from(Arc::new(config)).connect(Ipv4Addr::LOCALHOST.into(), tcp);
            Client::over(tls.await.unwrap()).await
        })
    }

    /// Streams at once, each with a count of its own, and gives their traces and counts.
    fn load(&self, client: &Client, streams: usize) -> Vec<(String, usize)> {
        let stream = |tokens| {
            let mut client = client.clone();
            self.runtime.spawn(async move {
                let (trace, body) = client.ask(tokens).await;
                let events = body.collect().await.unwrap().to_bytes();
                assert_eq!(str::from_utf8(&events).unwrap().matches("content").count(), tokens);
                (trace, tokens)
            })
        };
        let tasks: Vec<_> = (20..20 + streams).map(stream).collect();
        tasks.into_iter().map(|task| self.runtime.block_on(task).unwrap()).collect()
    }
}

impl Client {
    async fn over(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> Self {
        let (sender, connection) = handshake(TokioExecutor::new(), TokioIo::new(stream)).await.unwrap();
        tokio::spawn(connection);
        Self(sender)
    }

    async fn ask(&mut self, tokens: usize) -> (String, Incoming) {
        let trace = format!("{:032x}", rand::random::<u128>());
        let body = json!({"messages": [{"content": "a"}], "stream": true, "max_tokens": tokens, "pause_ms": 10});
        let request = Request::post("http://127.0.0.1/v1/chat/completions")
            .header("traceparent", format!("00-{trace}-00000000000000aa-01"))
            .body(Full::from(body.to_string()));
        (trace, self.0.send_request(request.unwrap()).await.unwrap().into_body())
    }
}

#[track_caller]
fn assert_right_pairs(agent: &Agent, streams: &[(String, usize)]) -> Vec<Value> {
    let records = agent.wait_for_requests(streams.len());
    assert_eq!(records.len(), streams.len());
    for (trace, tokens) in streams {
        let record = records.iter().find(|record| record["trace_id"] == **trace).expect("every trace has a record");
        assert_eq!((&record["outcome"], &record["output_tokens"]), (&json!("ok"), &json!(tokens)), "{record}");
        assert!(record["ttft_s"].as_f64() >= Some(0.01) && record["tpot_s"].as_f64() > Some(0.005), "{record}");
    }
    records
}

fn concurrent_streams_get_their_own_traces_and_counts(scene: &Scene) {
    let agent = scene.trace();
    let mut client = scene.connect();
    let records = assert_right_pairs(&agent, &scene.load(&client, STREAMS));
    assert!(records.iter().all(|record| record["route"] == "/v1/chat/completions"));

    let (trace, mut body) = scene.runtime.block_on(client.ask(100_000));
    scene.runtime.block_on(body.frame()).unwrap().unwrap();
    drop(body);
    assert_eq!(reported(&agent, &trace)["outcome"], "aborted");
    assert_eq!(agent.metric("tokenprobe_agent_losses_total", &[r#"stage="wire""#]), Some(0.0), "{}", agent.metrics());
    assert_eq!(agent.stop().recording.matches(r#""protocol":"http/2""#).count(), STREAMS + 1);
}

fn connection_that_is_older_than_the_agent_is_picked_up(scene: &Scene) {
    let mut client = scene.connect();
    scene.load(&client, 3);
    let _under_way = scene.runtime.block_on(client.ask(100_000));
    let agent = scene.trace();
    // A read of plaintext that is blocked already when the probes attach goes unseen.
    let nudge = Request::get("http://127.0.0.1/").body(Full::default()).unwrap();
    scene.runtime.block_on(client.0.send_request(nudge)).unwrap();
    assert_right_pairs(&agent, &scene.load(&client, STREAMS));
}

#[test]
fn streams_in_the_clear_get_their_own_traces_and_counts() {
    concurrent_streams_get_their_own_traces_and_counts(&Scene::start(None));
}

#[test]
fn streams_over_tls_get_their_own_traces_and_counts() {
    concurrent_streams_get_their_own_traces_and_counts(&Scene::start(Some(Certificate::new())));
}

#[test]
fn older_connection_in_the_clear_is_picked_up() {
    connection_that_is_older_than_the_agent_is_picked_up(&Scene::start(None));
}

#[test]
fn older_connection_over_tls_is_picked_up() {
    connection_that_is_older_than_the_agent_is_picked_up(&Scene::start(Some(Certificate::new())));
}
