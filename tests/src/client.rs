//! A client of inference servers that times each token, as a witness against the agent.
//!
//! A token's time is when the kernel received its last byte, so a client that wakes late on a busy machine is still
//! right, unless the next token has arrived by then too.

use std::io::{self, BufRead, BufReader, IoSliceMut, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg, setsockopt, sockopt};
use nix::sys::time::TimeSpec;
use serde_json::Value;

use crate::api::Api;
use crate::http::{self, Message};

/// What the client saw of one request.
#[derive(Debug, Default)]
pub struct Reply {
    /// The trace and span in the request's `traceparent`.
    pub trace_id: String,
    pub span_id: String,
    pub status: u16,
    /// For each event with text, the time since the request was sent.
    pub token_times: Vec<Duration>,
    pub text: String,
    /// The last counts that the server stated, in any API.
    pub input_tokens: Option<u64>,
    pub output_tokens: Option<u64>,
    /// The last `usage` object, or null.
    pub usage: Value,
}

impl Reply {
    pub fn ttft(&self) -> Option<Duration> {
        self.token_times.first().copied()
    }

    pub fn gaps(&self) -> impl Iterator<Item = Duration> {
        self.token_times.windows(2).map(|pair| pair[1].saturating_sub(pair[0]))
    }

    /// This request among the agent's JSON lines.
    pub fn find_in<'a>(&self, requests: &'a [Value]) -> Result<&'a Value> {
        let found = requests.iter().find(|request| request["trace_id"] == self.trace_id);
        found.with_context(|| format!("the agent reported no request in trace {}", self.trace_id))
    }
}

/// A request that has been sent, and whose response has not been looked at. Dropping it hangs up on the server.
pub struct Posted {
    socket: StampedSocket,
    api: Api,
    reply: Reply,
}

impl Posted {
    /// Posts `body` under a new trace on a new connection.
    pub fn send(port: u16, path: &str, headers: &[(&str, &str)], body: &Value) -> Result<Self> {
        let trace_id = format!("{:032x}", rand::random::<u128>());
        let span_id = format!("{:016x}", rand::random::<u64>());
        let headers: String = headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let body = body.to_string();
        let request = format!(
            "POST {path} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\ntraceparent: 00-{trace_id}-{span_id}-01\r\n{headers}\
             Content-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );

        let mut stream = http::connect(port).with_context(|| format!("cannot connect to port {port}"))?;
        setsockopt(&stream, sockopt::ReceiveTimestampns, &true)?;
        let sent = SystemTime::now();
        stream.write_all(request.as_bytes())?;
        let reply = Reply { trace_id, span_id, ..Reply::default() };
        Ok(Self { socket: StampedSocket { stream, arrived: sent }, api: Api::at(path), reply })
    }

    /// Returns when the response's head has come.
    pub fn answered(self) -> Result<Call> {
        let sent = self.socket.arrived;
        let response = Message::read(BufReader::new(self.socket))?;
        let reply = Reply { status: response.status()?, ..self.reply };
        Ok(Call { body: BufReader::new(response), api: self.api, sent, reply })
    }

    pub fn abort(self) -> Reply {
        self.reply
    }
}

/// A response in flight. Dropping it hangs up on the server.
pub struct Call {
    body: BufReader<Message<BufReader<StampedSocket>>>,
    api: Api,
    sent: SystemTime,
    reply: Reply,
}

impl Call {
    /// Posts `body` under a new trace on a new connection, and returns when the response's head has come.
    pub fn send(port: u16, path: &str, headers: &[(&str, &str)], body: &Value) -> Result<Self> {
        Posted::send(port, path, headers, body)?.answered()
    }

    /// Reads until `count` tokens have come in all, or the response has ended.
    pub fn wait_for_tokens(&mut self, count: usize) -> Result<()> {
        let sse = self.body.get_ref().header("content-type").is_some_and(|kind| kind.contains("event-stream"));
        let mut line = String::new();
        while self.reply.token_times.len() < count && self.body.read_line(&mut line)? > 0 {
            match line.strip_prefix("data:").map(str::trim) {
                Some("[DONE]") => {}
                Some(event) => self.note(event)?,
                None if sse => {}
                None => self.note(&line)?,
            }
            line.clear();
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Reply> {
        self.wait_for_tokens(usize::MAX)?;
        Ok(self.reply)
    }

    /// Hangs up, and gives what had come until then.
    pub fn abort(self) -> Reply {
        self.reply
    }

    fn note(&mut self, json: &str) -> Result<()> {
        let event: Value = serde_json::from_str(json).with_context(|| format!("the server sent {json:?}"))?;
        if let Some(text) = self.api.new_text(&event, &self.reply.text).filter(|text| !text.is_empty()) {
            let arrived = self.body.get_ref().source.get_ref().arrived;
            self.reply.token_times.push(arrived.duration_since(self.sent).context("the clock was set back")?);
            self.reply.text += text;
        }
        let [input, output] = self.api.counts(&event);
        self.reply.input_tokens = input.or(self.reply.input_tokens);
        self.reply.output_tokens = output.or(self.reply.output_tokens);
        if event["usage"].is_object() {
            self.reply.usage = event["usage"].clone();
        }
        Ok(())
    }
}

struct StampedSocket {
    stream: TcpStream,
    /// When the kernel received the last byte that was read.
    arrived: SystemTime,
}

impl Read for StampedSocket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (mut buffers, mut control) = ([IoSliceMut::new(buffer)], nix::cmsg_space!(TimeSpec));
        let message = recvmsg::<()>(self.stream.as_raw_fd(), &mut buffers, Some(&mut control), MsgFlags::empty())?;
        self.arrived = match message.cmsgs()?.next() {
            Some(ControlMessageOwned::ScmTimestampns(stamp)) => SystemTime::UNIX_EPOCH + Duration::from(stamp),
            // The kernel takes a moment to start stamping after the first socket asks it to.
            _ => SystemTime::now(),
        };
        Ok(message.bytes)
    }
}
