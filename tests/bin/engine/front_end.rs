//! Writes each step's tokens as server-sent events, some time after the scheduler has handed them over.

use std::collections::HashMap;
use std::io::{ErrorKind, Write};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{setsockopt, sockopt};
use tokenprobe_tests::engine::{Cause, Fact, Order, Plant, Span, Token, now};

use crate::channel::Channel;
use crate::scheduler::{Output, Outputs};
use crate::{SETTINGS, log, pause};

/// Lags are in steps.
const MOST_LAG: f64 = 2.0;
const LAG_JITTER: f64 = 0.3;
const DRIFT_A_STEP: f64 = 0.12;
/// With `logprobs`, an event is so large that about ten of them fill the socket of a client that does not read.
const BULK: usize = 12_000;

pub(crate) fn run(mut scheduler: Channel, opened: &Receiver<(u64, Reply)>) {
    let mut writers = HashMap::new();
    let (mut lag, mut wanted_lag) = (0.0, 0.0);
    loop {
        let Outputs { handed_over, usual_step, order, outputs } = scheduler.receive();
        match order {
            Some(Order::PauseFrontEnd) => pause(Cause::Delivery),
            Some(Order::Lag(steps)) => wanted_lag = steps,
            _ => {}
        }
        lag = f64::clamp(wanted_lag, lag - DRIFT_A_STEP, lag + DRIFT_A_STEP);
        let delay = usual_step.mul_f64(MOST_LAG.min(lag + rand::random_range(0.0..LAG_JITTER)));
        thread::sleep(delay.saturating_sub(Duration::from_nanos(now() - handed_over)));

        writers.extend(opened.try_iter().map(|(id, reply)| (id, reply.into_writer())));
        for output in outputs {
            writers.get_mut(&output.id).expect("it was opened before it was scheduled")(output);
            if output.is_last {
                writers.remove(&output.id);
            }
        }
    }
}

pub(crate) struct Reply {
    socket: TcpStream,
    trace_id: String,
    bulky: bool,
    token_events: u64,
    tokens: u32,
}

impl Reply {
    pub(crate) fn new(socket: TcpStream, trace_id: String, bulky: bool) -> Self {
        socket.set_nonblocking(true).expect("it is a socket");
        if bulky {
            setsockopt(&socket, sockopt::SndBuf, &(2 * BULK)).expect("it is a socket");
        }
        Self { socket, trace_id, bulky, token_events: 0, tokens: 0 }
    }

    /// A reply that can fill its socket gets a thread, so that it holds up no other.
    fn into_writer(mut self) -> Box<dyn FnMut(Output)> {
        if !self.bulky {
            return Box::new(move |output| self.write_output(output));
        }
        let (sender, outputs) = mpsc::channel();
        thread::spawn(move || outputs.iter().for_each(|output| self.write_output(output)));
        Box::new(move |output| sender.send(output).expect("its thread runs"))
    }

    fn write_output(&mut self, Output { step, tokens, is_last, .. }: Output) {
        if self.token_events == 0 {
            self.write_choice(r#""delta":{"role":"assistant","content":""}"#);
        }
        let (events, carried) = if SETTINGS.pattern.merges_tokens { (1, tokens) } else { (tokens, 1) };
        for _ in 0..events {
            self.tokens += carried;
            let text = " word".repeat(carried as usize);
            let bulk = "x".repeat(if self.bulky { BULK } else { 0 });
            let write = self.write_choice(&format!(r#""delta":{{"content":"{text}"}},"padding":"{bulk}""#));
            log(Fact::Token(Token { trace_id: self.trace_id.clone(), index: self.token_events, step, write }));
            self.token_events += 1;
        }
        if is_last {
            self.write_choice(r#""delta":{},"finish_reason":"length""#);
            self.write_chunk("data: [DONE]\n\n");
            self.write_chunk("");
        }
    }

    fn write_choice(&mut self, fields: &str) -> Span {
        let mut event = format!(r#"{{"model":"simulated","choices":[{{"index":0,{fields}}}]"#);
        if SETTINGS.pattern.merges_tokens {
            event += &format!(r#","usage":{{"completion_tokens":{}}}"#, self.tokens);
        }
        self.write_chunk(&format!("data: {event}}}\n\n"))
    }

    /// Gives the time of the call that wrote the last byte.
    fn write_chunk(&mut self, text: &str) -> Span {
        let chunk = format!("{:x}\r\n{text}\r\n", text.len());
        let mut left = chunk.as_bytes();
        loop {
            let start = now();
            match self.socket.write(left) {
                Ok(written) if written == left.len() => return Span { start, end: now() },
                Ok(written) => left = &left[written..],
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.wait_for_room(),
                Err(error) => panic!("lost a client: {error}"),
            }
        }
    }

    fn wait_for_room(&self) {
        let mut socket = [PollFd::new(self.socket.as_fd(), PollFlags::POLLOUT)];
        let span = Span::of(|| _ = poll(&mut socket, PollTimeout::NONE));
        log(Fact::Plant(Plant { cause: Cause::Client, span, trace_id: Some(self.trace_id.clone()) }));
    }
}
