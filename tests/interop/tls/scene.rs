//! A certificate, a server that uses it, and a client.

use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde_json::{Value, json};
use tempfile::TempDir;
use tokenprobe_tests::programs::tls::TlsServer;
use tokenprobe_tests::{Agent, Process, eventually, free_port};
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::PrivateKeyDer;
use tokio_rustls::rustls::version::TLS13;
use tokio_rustls::rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, StreamOwned, SupportedProtocolVersion,
};

pub(crate) struct Certificate {
    issued: rcgen::CertifiedKey<rcgen::KeyPair>,
    dir: TempDir,
}

impl Certificate {
    pub(crate) fn new() -> Self {
        let issued = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let this = Self { issued, dir: tempfile::tempdir().unwrap() };
        let [certificate, key] = this.files();
        fs::write(certificate, this.issued.cert.pem()).unwrap();
        fs::write(key, this.issued.signing_key.serialize_pem()).unwrap();
        this
    }

    /// The certificate and its key.
    pub(crate) fn files(&self) -> [PathBuf; 2] {
        ["certificate.pem", "key.pem"].map(|name| self.dir.path().join(name))
    }

    pub(crate) fn rustls_server(&self) -> Arc<ServerConfig> {
        let key = PrivateKeyDer::Pkcs8(self.issued.signing_key.serialize_der().into());
        let builder = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth();
        builder.with_single_cert(vec![self.issued.cert.der().clone()], key).unwrap().into()
    }

    pub(crate) fn connect(&self, port: u16) -> Client {
        self.connect_by(port, &TLS13)
    }

    pub(crate) fn rustls_client(&self, version: &'static SupportedProtocolVersion) -> ClientConfig {
        let mut roots = RootCertStore::empty();
        roots.add(self.issued.cert.der().clone()).unwrap();
        ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[version])
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth()
    }

    /// The handshake waits for the first request, whose bytes then follow its last flight at once.
    pub(crate) fn connect_by(&self, port: u16, version: &'static SupportedProtocolVersion) -> Client {
        let tls = ClientConnection::new(self.rustls_client(version).into(), Ipv4Addr::LOCALHOST.into()).unwrap();
        let tcp = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
        tcp.set_nodelay(true).unwrap();
        tcp.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        Client { stream: BufReader::new(StreamOwned::new(tls, tcp)), trace_id: String::new(), sent: Instant::now() }
    }
}

#[expect(deprecated, reason = "it lacks post-quantum algorithms, and is the one that the agent builds")]
fn provider() -> Arc<CryptoProvider> {
    ring::default_provider().into()
}

pub(crate) struct Client {
    stream: BufReader<StreamOwned<ClientConnection, TcpStream>>,
    /// Of the latest request.
    pub(crate) trace_id: String,
    pub(crate) sent: Instant,
}

impl Client {
    pub(crate) fn post(&mut self, body: &Value) -> &mut Self {
        self.trace_id = format!("{:032x}", rand::random::<u128>());
        let body = body.to_string();
        let request = format!(
            "POST /v1/chat/completions HTTP/1.1\r\nHost: h\r\ntraceparent: 00-{}-00000000000000aa-01\r\n\
             Content-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
            self.trace_id,
            body.len()
        );
        self.sent = Instant::now();
        self.stream.get_mut().write_all(request.as_bytes()).unwrap();
        self
    }

    pub(crate) fn ask(&mut self, tokens: usize, pause_ms: u32) -> &mut Self {
        self.post(&json!({"stream": true, "max_tokens": tokens, "pause_ms": pause_ms}))
    }

    /// `None` at the end of the body. No chunk of these servers ends in mid-event.
    pub(crate) fn event(&mut self) -> Option<Value> {
        let mut lines = (&mut self.stream).lines().map(Result::unwrap);
        let line = lines.find(|line| line.starts_with("data: {") || line == "0").expect("the server closed");
        line.strip_prefix("data: ").map(|data| serde_json::from_str(data).unwrap())
    }

    pub(crate) fn finish(&mut self) -> Vec<Value> {
        std::iter::from_fn(|| self.event()).collect()
    }

    /// Says goodbye in TLS, and leaves the connection open.
    pub(crate) fn notify_close(&mut self) {
        self.stream.get_mut().conn.send_close_notify();
        self.stream.get_mut().flush().unwrap();
    }

    #[track_caller]
    pub(crate) fn reported(&self, agent: &Agent) -> Value {
        reported(agent, &self.trace_id)
    }
}

#[track_caller]
pub(crate) fn reported(agent: &Agent, trace_id: &str) -> Value {
    eventually("the request", || agent.requests().into_iter().find(|it| it["trace_id"] == trace_id))
}

pub(crate) struct Served {
    pub(crate) process: Process,
    pub(crate) port: u16,
    pub(crate) certificate: Arc<Certificate>,
}

impl Served {
    /// Returns when it listens.
    pub(crate) fn listening(server: TlsServer, certificate: Arc<Certificate>) -> Self {
        let port = free_port();
        let mut process = Process::spawn(server.command().unwrap().arg(port.to_string()).args(certificate.files()));
        let listener = format!("0100007F:{port:04X} 00000000:0000 0A");
        eventually("the server to listen", || {
            assert_eq!(process.try_wait().unwrap(), None, "{server:?} did not start");
            fs::read_to_string("/proc/net/tcp").unwrap().contains(&listener).then_some(())
        });
        Self { process, port, certificate }
    }

    /// Returns when it has answered.
    pub(crate) fn start(server: TlsServer) -> Self {
        let served = Self::listening(server, Certificate::new().into());
        served.connect().ask(1, 0).finish();
        served
    }

    pub(crate) fn trace(&self, args: &[&str]) -> Agent {
        Agent::start_with(|command| command.args(["--pid", &self.process.id().to_string()]).args(args))
    }

    pub(crate) fn connect(&self) -> Client {
        self.certificate.connect(self.port)
    }

    /// Streams at once, each with a count of its own, and gives their traces and counts.
    pub(crate) fn load(&self, streams: usize) -> Vec<(String, usize)> {
        let mut clients: Vec<_> = (0..streams).map(|_| self.connect()).collect();
        thread::scope(|scope| {
            for (number, client) in clients.iter_mut().enumerate() {
                scope.spawn(move || assert_eq!(client.ask(20 + number, 5).finish().len(), 20 + number + 1));
            }
        });
        clients.into_iter().map(|client| client.trace_id).zip(20..).collect()
    }
}

pub(crate) fn losses(agent: &Agent, labels: &str) -> f64 {
    agent.metric("tokenprobe_agent_losses_total", &[labels]).expect("every loss is served from the start")
}
