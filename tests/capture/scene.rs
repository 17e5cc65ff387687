//! A puppet server, a client of it, and OpenAI-style bytes for them to exchange.

use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream};
use std::process::Command;

use serde_json::{Value, json};
use tokenprobe_tests::puppet::{Order, Puppet, ReadCall, WriteCall};
use tokenprobe_tests::{Agent, eventually, free_port};

pub(crate) const PUPPET: &str = env!("CARGO_BIN_EXE_puppet");
pub(crate) const STREAM_HEAD: &str =
    "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n";
pub(crate) const LAST_CHUNK: &str = "0\r\n\r\n";

pub(crate) fn post(body: &str) -> String {
    format!("POST /v1/chat/completions HTTP/1.1\r\nHost: test\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}

/// A streamed chat request. Tests tell their requests apart by the model.
pub(crate) fn ask(model: &str) -> String {
    post(&json!({"model": model, "stream": true, "max_tokens": 4096, "messages": []}).to_string())
}

pub(crate) fn event(data: &str) -> String {
    format!("{:x}\r\ndata: {data}\n\n\r\n", data.len() + 8)
}

pub(crate) fn token(text: &str) -> String {
    event(&json!({"choices": [{"index": 0, "delta": {"content": text}, "finish_reason": null}]}).to_string())
}

/// The finish event and the end marker.
pub(crate) fn done() -> String {
    event(r#"{"choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}"#) + &event("[DONE]")
}

pub(crate) fn whole_reply(tokens: usize) -> String {
    [STREAM_HEAD, &token("a").repeat(tokens), &done(), LAST_CHUNK].concat()
}

pub(crate) struct Server {
    pub(crate) puppet: Puppet,
    pub(crate) address: SocketAddr,
    pub(crate) listener: i32,
}

/// Both ends of a connection.
pub(crate) struct Connection {
    pub(crate) client: TcpStream,
    pub(crate) fd: i32,
}

impl Server {
    pub(crate) fn start() -> Self {
        Self::on(Ipv4Addr::LOCALHOST.into())
    }

    pub(crate) fn on(ip: IpAddr) -> Self {
        Self::listen(Puppet::start(&mut Command::new(PUPPET)), (ip, free_port()).into(), 128)
    }

    pub(crate) fn listen(mut puppet: Puppet, address: SocketAddr, backlog: i32) -> Self {
        let listener = puppet.order(&Order::Listen { address, backlog });
        Self { puppet, address, listener }
    }

    /// A server and an agent that traces it by its PID.
    pub(crate) fn traced(mode: &str) -> (Self, Agent) {
        let server = Self::start();
        let agent = server.trace(mode);
        (server, agent)
    }

    pub(crate) fn trace(&self, mode: &str) -> Agent {
        Agent::start(["--capture", mode, "--pid", &self.puppet.pid()])
    }

    pub(crate) fn dial(&self) -> TcpStream {
        let client = TcpStream::connect(self.address).expect("the server listens");
        client.set_nodelay(true).expect("it is TCP");
        client
    }

    pub(crate) fn accept(&mut self, client: TcpStream) -> Connection {
        Connection { client, fd: self.accept_next() }
    }

    pub(crate) fn accept_next(&mut self) -> i32 {
        self.puppet.order(&Order::Accept { fd: self.listener })
    }

    pub(crate) fn connect(&mut self) -> Connection {
        self.accept(self.dial())
    }

    /// The server reads this many bytes, in as many calls as that takes.
    pub(crate) fn read_by(&mut self, call: ReadCall, pieces: usize, fd: i32, mut len: usize) {
        while len > 0 {
            let read = self.puppet.order(&Order::Read { fd, call, len, pieces });
            assert!(read > 0, "the client's bytes ended early");
            len -= read as usize;
        }
    }

    /// The client sends, and the server reads all of it.
    pub(crate) fn receive(&mut self, connection: &Connection, bytes: impl AsRef<[u8]>) {
        let (mut client, bytes) = (&connection.client, bytes.as_ref());
        std::thread::scope(|scope| {
            scope.spawn(move || client.write_all(bytes).expect("the server reads"));
            self.read_by(ReadCall::Read, 1, connection.fd, bytes.len());
        });
    }

    /// The server writes, and the client gets exactly that.
    pub(crate) fn send_by(&mut self, call: WriteCall, pieces: usize, connection: &Connection, text: &str) {
        self.puppet.begin(&Order::Write { fd: connection.fd, call, text: text.into(), pieces });
        let mut received = vec![0; text.len()];
        (&connection.client).read_exact(&mut received).expect("the server writes");
        assert!(received == text.as_bytes(), "the client got other bytes than the server wrote");
        assert_eq!(self.puppet.answer(), Ok(text.len() as i32));
    }

    pub(crate) fn send(&mut self, connection: &Connection, text: &str) {
        self.send_by(WriteCall::Write, 1, connection, text);
    }

    /// The server writes, whether or not anyone reads.
    pub(crate) fn write(&mut self, fd: i32, text: &str) -> nix::Result<i32> {
        self.puppet.try_to(&Order::Write { fd, call: WriteCall::Write, text: text.into(), pieces: 1 })
    }

    pub(crate) fn close(&mut self, fd: i32) {
        self.puppet.order(&Order::Close { fd });
    }

    /// A new connection, on which a request has had its first tokens.
    pub(crate) fn begin(&mut self, model: &str, tokens: usize) -> Connection {
        let connection = self.connect();
        self.receive(&connection, ask(model));
        self.send(&connection, STREAM_HEAD);
        (0..tokens).for_each(|_| self.send(&connection, &token("a")));
        connection
    }

    /// A whole request and its reply. Returns how many bytes that was.
    pub(crate) fn serve_on(&mut self, connection: &Connection, model: &str, tokens: usize) -> usize {
        self.receive(connection, ask(model));
        self.send(connection, &whole_reply(tokens));
        ask(model).len() + whole_reply(tokens).len()
    }

    pub(crate) fn serve(&mut self, model: &str, tokens: usize) -> usize {
        let connection = self.connect();
        let bytes = self.serve_on(&connection, model, tokens);
        self.close(connection.fd);
        bytes
    }

    /// Serves until a request is reported: uprobes reach a new process a moment after it starts.
    pub(crate) fn serve_until_traced(&mut self, agent: &Agent, mode: &str) {
        if mode == "uprobes" {
            let before = agent.requests().len();
            eventually("the uprobes to be attached", || {
                self.serve("warm-up", 1);
                agent.requests()[before..]
                    .iter()
                    .any(|it| it["model"] == "warm-up" && it["outcome"] == "ok")
                    .then_some(())
            });
        }
    }
}

/// Waits for the request for this model.
#[track_caller]
pub(crate) fn reported(agent: &Agent, model: &str) -> Value {
    eventually(&format!("the request for {model}"), || agent.requests().into_iter().find(|it| it["model"] == model))
}

#[track_caller]
pub(crate) fn assert_reported(agent: &Agent, model: &str, outcome: &str, token_events: usize) -> Value {
    let request = reported(agent, model);
    assert_eq!((&request["outcome"], &request["token_events"]), (&json!(outcome), &json!(token_events)), "{request}");
    request
}

pub(crate) fn models(agent: &Agent) -> Vec<String> {
    let models = agent.requests().into_iter().map(|request| request["model"].as_str().unwrap_or("?").to_owned());
    models.filter(|model| model != "warm-up").collect()
}

pub(crate) fn copied_bytes(agent: &Agent) -> usize {
    agent.metric("tokenprobe_agent_copied_bytes_total", &[]).expect("it is always served") as usize
}

pub(crate) fn losses(agent: &Agent, reason: &str) -> u64 {
    let label = format!("reason=\"{reason}\"");
    agent.metric("tokenprobe_agent_losses_total", &[&label]).expect("every loss is served from the start") as u64
}

#[track_caller]
pub(crate) fn wait_for_loss(agent: &Agent, reason: &str) -> u64 {
    eventually(reason, || Some(losses(agent, reason)).filter(|&count| count > 0))
}

#[track_caller]
pub(crate) fn assert_nothing_lost(agent: &Agent) {
    for stage in ["stage=\"capture\"", "stage=\"wire\""] {
        assert_eq!(agent.metric("tokenprobe_agent_losses_total", &[stage]), Some(0.0), "{}", agent.metrics());
    }
}

#[track_caller]
pub(crate) fn seconds(value: &Value) -> f64 {
    value.as_f64().expect("a number of seconds")
}
