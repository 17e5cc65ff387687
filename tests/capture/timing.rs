//! The agent's times lie between the test's own readings of the clock, taken before and after each call.

use std::io::Write;
use std::thread::sleep;
use std::time::{Duration, Instant};

use tokenprobe_tests::puppet::ReadCall;

use crate::scene::*;

in_both_modes!(time_unread_in_the_socket_is_part_of_ttft, tpot_comes_from_the_tokens_produced_and_not_from_max_tokens);

/// The clock just before and just after something.
#[derive(Clone, Copy)]
struct Moment(Instant, Instant);

fn moment(action: impl FnOnce()) -> Moment {
    let before = Instant::now();
    action();
    Moment(before, Instant::now())
}

#[track_caller]
fn assert_spans(measured: f64, from: Moment, to: Moment) {
    let (least, most) = ((to.0 - from.1).as_secs_f64(), (to.1 - from.0).as_secs_f64());
    assert!(least - 1e-6 <= measured && measured <= most + 1e-6, "{measured} is not within {least} to {most}");
}

fn time_unread_in_the_socket_is_part_of_ttft(mode: &str) {
    let (mut server, agent) = Server::traced(mode);
    let mut client = Some(server.dial());
    let mut sender = client.as_ref().unwrap().try_clone().unwrap();
    let mut connection = None;

    // The first request waits before its connection is accepted, the second on a connection that is kept alive.
    for model in ["unaccepted", "kept alive"] {
        let request = ask(model);
        let (head, rest) = request.as_bytes().split_at(30);
        let sent = moment(|| sender.write_all(head).unwrap());
        sleep(Duration::from_millis(100));
        sender.write_all(rest).unwrap();
        sleep(Duration::from_millis(100));

        let connection = connection.get_or_insert_with(|| server.accept(client.take().unwrap()));
        let read = moment(|| server.read_by(ReadCall::Read, 1, connection.fd, request.len()));
        server.send(connection, STREAM_HEAD);
        sleep(Duration::from_millis(50));
        let first = moment(|| server.send(connection, &token("a")));
        let last = moment(|| server.send(connection, &(done() + LAST_CHUNK)));

        let request = assert_reported(&agent, model, "ok", 1);
        assert_spans(seconds(&request["socket_wait_s"]), sent, read);
        assert_spans(seconds(&request["ttft_s"]), sent, first);
        assert_spans(seconds(&request["duration_s"]), sent, last);
    }
}

fn tpot_comes_from_the_tokens_produced_and_not_from_max_tokens(mode: &str) {
    let (mut server, agent) = Server::traced(mode);
    let connection = server.begin("m", 0);
    let tokens: Vec<_> = (0..550)
        .map(|_| {
            sleep(Duration::from_millis(1));
            moment(|| server.send(&connection, &token("a")))
        })
        .collect();
    server.send(&connection, &(done() + LAST_CHUNK));

    let request = assert_reported(&agent, "m", "ok", 550);
    assert_eq!(request["output_tokens"], 550);
    assert_eq!(request["output_tokens_source"], "events");
    assert_eq!(request["tbt_s"]["count"], 549);
    assert_spans(seconds(&request["tpot_s"]) * 549.0, tokens[0], tokens[549]);
}
