//! Every way in which a server moves bytes.

use std::io::{Read, Write};
use std::net::Ipv6Addr;

use nix::errno::Errno;
use serde_json::json;
use tokenprobe_tests::puppet::{Order, ReadCall, WriteCall};

use crate::scene::*;

in_both_modes!(
    every_read_and_write_call_is_seen,
    a_thousand_iovecs_are_all_copied,
    peeked_bytes_count_once,
    partial_writes_and_eagain_count_only_what_left,
    model_after_four_mebibytes_of_messages_is_found,
    reused_descriptor_is_a_new_connection_and_a_duplicate_is_not,
    ipv6_is_traced,
    bytes_sent_by_sendfile_are_a_known_hole,
    hole_that_no_later_write_reveals_is_known_too,
);

fn every_read_and_write_call_is_seen(mode: &str) {
    let (mut server, agent) = Server::traced(mode);
    let pairs = [
        (ReadCall::Read, WriteCall::Write),
        (ReadCall::Readv, WriteCall::Writev),
        (ReadCall::Recv, WriteCall::Send),
        (ReadCall::Recvfrom, WriteCall::Sendto),
        (ReadCall::Recvmsg, WriteCall::Sendmsg),
    ];
    let mut connection = server.connect();
    let mut moved = 0;
    for (read, write) in pairs {
        let model = format!("{read:?}");
        connection.client.write_all(ask(&model).as_bytes()).unwrap();
        // The buffers have more room than the request fills.
        let len = server.puppet.order(&Order::Read { fd: connection.fd, call: read, len: 300, pieces: 3 });
        for text in [STREAM_HEAD, &token("a"), &token("b"), &done(), LAST_CHUNK] {
            server.send_by(write, 3, &connection, text);
            moved += text.len();
        }
        moved += len as usize;

        let request = assert_reported(&agent, &model, "ok", 2);
        assert_eq!(request["pid"], server.puppet.process.id());
        assert_eq!(request["server_port"], server.address.port());
    }
    assert_eq!(copied_bytes(&agent), moved);
    assert_nothing_lost(&agent);
}

fn a_thousand_iovecs_are_all_copied(mode: &str) {
    let (mut server, agent) = Server::traced(mode);
    for (read, write, tokens) in [(ReadCall::Readv, WriteCall::Writev, 500), (ReadCall::Recvmsg, WriteCall::Sendmsg, 2)]
    {
        let mut connection = server.connect();
        let request = post(&format!(r#"{{"messages":["{}"],"stream":true,"model":"{read:?}"}}"#, "x".repeat(2000)));
        connection.client.write_all(request.as_bytes()).unwrap();
        server.read_by(read, 1024, connection.fd, request.len());
        server.send_by(write, 1024, &connection, &whole_reply(tokens));
        assert_reported(&agent, &format!("{read:?}"), "ok", tokens);
    }
    assert_nothing_lost(&agent);
}

fn peeked_bytes_count_once(mode: &str) {
    let (mut server, agent) = Server::traced(mode);
    let mut connection = server.connect();
    connection.client.write_all(ask("m").as_bytes()).unwrap();
    server.read_by(ReadCall::Peek, 1, connection.fd, 10);
    server.read_by(ReadCall::Recv, 1, connection.fd, 20);
    server.read_by(ReadCall::Peek, 1, connection.fd, 30);
    server.read_by(ReadCall::Recv, 1, connection.fd, ask("m").len() - 20);
    server.send(&connection, &whole_reply(3));

    assert_reported(&agent, "m", "ok", 3);
    assert_eq!(copied_bytes(&agent), ask("m").len() + whole_reply(3).len());
}

fn partial_writes_and_eagain_count_only_what_left(mode: &str) {
    let (mut server, agent) = Server::traced(mode);
    let mut connection = server.begin("m", 0);
    let fd = connection.fd;
    server.puppet.order(&Order::Narrow { fd });
    assert_eq!(server.puppet.try_to(&Order::Read { fd, call: ReadCall::Read, len: 9, pieces: 1 }), Err(Errno::EAGAIN));

    let reply = [&token(&"a".repeat(1000)).repeat(300), &done(), LAST_CHUNK].concat();
    let (mut written, mut read, mut refusals, mut partial) = (0, 0, 0, 0);
    while written < reply.len() {
        let (call, text) = ([WriteCall::Write, WriteCall::Writev][partial % 2], reply[written..].into());
        match server.puppet.try_to(&Order::Write { fd, call, text, pieces: 7 }) {
            Ok(len) => (written, partial) = (written + len as usize, partial + 1),
            Err(errno) => {
                assert_eq!(errno, Errno::EAGAIN);
                connection.client.read_exact(&mut vec![0; written - read]).unwrap();
                (read, refusals) = (written, refusals + 1);
            }
        }
    }
    assert!(refusals > 0 && partial > 2, "the socket never filled");

    assert_reported(&agent, "m", "ok", 300);
    assert_eq!(copied_bytes(&agent), ask("m").len() + STREAM_HEAD.len() + reply.len());
    assert!(agent.stop().recording.contains("socket_full"));
}

fn model_after_four_mebibytes_of_messages_is_found(mode: &str) {
    let (mut server, agent) = Server::traced(mode);
    let connection = server.connect();
    let messages = json!([{"role": "user", "content": "x".repeat(4 << 20)}]);
    server.receive(&connection, post(&format!(r#"{{"messages":{messages},"stream":true,"model":"last"}}"#)));
    server.send(&connection, &whole_reply(4));

    assert_reported(&agent, "last", "ok", 4);
    assert_nothing_lost(&agent);
}

fn reused_descriptor_is_a_new_connection_and_a_duplicate_is_not(mode: &str) {
    let (mut server, agent) = Server::traced(mode);
    let mut first = server.begin("first", 1);
    let reused = first.fd;
    first.fd = server.puppet.order(&Order::Dup { fd: reused });
    server.close(reused);

    let second = server.begin("second", 5);
    assert_eq!(second.fd, reused);
    server.send(&first, &[&token("b"), &done(), LAST_CHUNK].concat());
    server.close(second.fd);
    server.serve("third", 3);

    assert_reported(&agent, "first", "ok", 2);
    assert_reported(&agent, "second", "error", 5);
    assert_reported(&agent, "third", "ok", 3);
}

fn ipv6_is_traced(mode: &str) {
    let mut server = Server::on(Ipv6Addr::LOCALHOST.into());
    let agent = tokenprobe_tests::Agent::start(["--capture", mode, "--port", &server.address.port().to_string()]);
    server.serve("m", 3);

    assert!(assert_reported(&agent, "m", "ok", 3)["socket_wait_s"].is_number());
    assert!(agent.stop().recording.contains(r#""server_address":"::1""#));
}

fn bytes_sent_by_sendfile_are_a_known_hole(mode: &str) {
    let (mut server, agent) = Server::traced(mode);
    let connection = server.begin("holed", 2);
    server.send_by(WriteCall::Sendfile, 1, &connection, &token("unseen"));
    server.send(&connection, &[&token("a"), &done(), LAST_CHUNK].concat());
    let holed = reported(&agent, "holed");
    server.serve_on(&connection, "next", 3);

    assert_eq!((&holed["outcome"], &holed["output_tokens"]), (&json!("incomplete"), &json!(null)));
    assert_reported(&agent, "next", "ok", 3);
    assert_eq!(wait_for_loss(&agent, "bytes_lost"), 1);
}

fn hole_that_no_later_write_reveals_is_known_too(mode: &str) {
    let (mut server, agent) = Server::traced(mode);
    let closed = server.begin("unseen tail", 2);
    server.send_by(WriteCall::Sendfile, 1, &closed, &(done() + LAST_CHUNK));
    server.close(closed.fd);
    assert_reported(&agent, "unseen tail", "incomplete", 2);

    let kept_alive = server.connect();
    server.receive(&kept_alive, ask("unseen reply"));
    server.send_by(WriteCall::Sendfile, 1, &kept_alive, &whole_reply(5));
    server.serve_on(&kept_alive, "next", 3);
    assert_reported(&agent, "unseen reply", "incomplete", 0);
    assert_reported(&agent, "next", "ok", 3);
}
