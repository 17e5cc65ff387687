//! Reads requests, and hands each to the scheduler and its connection to the front end.

use std::io::{BufReader, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::sync::mpsc::{self, Sender};
use std::thread;

use serde_json::Value;
use tokenprobe_tests::engine::Fact;
use tokenprobe_tests::http::Message;

use crate::channel::Channel;
use crate::front_end::{self, Reply};
use crate::scheduler::{self, Job};
use crate::{SETTINGS, log};

const HEALTHY: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";
const STREAMING: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n";

pub(crate) fn serve() {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("loopback is up");
    log(Fact::Listening(listener.local_addr().expect("it is bound").port()));
    let mut engine = None;
    for (id, socket) in (0..).zip(listener.incoming()) {
        let mut socket = socket.expect("a connection");
        let request = Message::read(BufReader::new(&socket)).expect("a request");
        let (scheduler, front_end) = engine.get_or_insert_with(start_engine);
        if request.second_word().expect("a path") == "/health" {
            socket.write_all(HEALTHY).expect("the client waits");
            continue;
        }

        let trace_id = request.header("traceparent").and_then(|header| header.split('-').nth(1));
        let trace_id = trace_id.expect("a traceparent, which names the request in the log").to_owned();
        let body: Value = serde_json::from_reader(request).expect("a JSON body");
        let job = Job {
            id,
            trace_id: trace_id.clone(),
            prompt_tokens: body["messages"][0]["content"].as_str().expect("a prompt").split(' ').count(),
            max_steps: body["max_steps"].as_u64().unwrap_or(u64::MAX),
            order: serde_json::from_value(body["order"].clone()).expect("a known order"),
        };
        socket.set_nodelay(true).and_then(|()| socket.write_all(STREAMING)).expect("the client waits");
        front_end.send((id, Reply::new(socket, trace_id, body["logprobs"] == true))).expect("the front end runs");
        scheduler.send(&job);
    }
}

/// Returns when every rank is ready.
fn start_engine() -> (Channel, Sender<(u64, Reply)>) {
    let mut from_scheduler = if SETTINGS.pattern.own_process {
        Channel::to_child("scheduler", 0)
    } else {
        let (ours, theirs) = Channel::pair();
        thread::spawn(|| scheduler::run(theirs));
        ours
    };
    from_scheduler.receive::<()>();
    let (to_scheduler, (to_front_end, replies)) = (from_scheduler.duplicate(), mpsc::channel());
    thread::spawn(move || front_end::run(from_scheduler, &replies));
    (to_scheduler, to_front_end)
}
