//! Every way in which a connection ends.

use std::io::Write;
use std::net::{Shutdown, TcpStream};

use nix::errno::Errno;
use nix::sys::signal::Signal;
use nix::sys::socket::{setsockopt, sockopt};
use tokenprobe_tests::eventually;
use tokenprobe_tests::puppet::{Order, ReadCall};

use crate::scene::*;

in_both_modes!(
    client_that_leaves_early_aborts,
    client_that_leaves_when_it_may_is_ok,
    server_that_stops_early_is_an_error
);

const JSON_REPLY: &str = "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: 48\r\n\r\n\
                          {\"choices\":[{\"index\":0,\"finish_reason\":\"stop\"}]}";

fn reset(client: TcpStream) {
    setsockopt(&client, sockopt::Linger, &libc::linger { l_onoff: 1, l_linger: 0 }).unwrap();
}

fn wait_for_end_of_input(server: &mut Server, fd: i32) {
    assert_eq!(server.puppet.order(&Order::Read { fd, call: ReadCall::Read, len: 1, pieces: 1 }), 0);
}

fn client_that_leaves_early_aborts(mode: &str) {
    let (mut server, agent) = Server::traced(mode);

    reset(server.begin("reset", 2).client);
    assert_reported(&agent, "reset", "aborted", 2);

    let Connection { fd, .. } = server.begin("noticed", 3);
    wait_for_end_of_input(&mut server, fd);
    server.close(fd);
    assert_reported(&agent, "noticed", "aborted", 3);

    let Connection { fd, .. } = server.begin("epipe", 4);
    eventually("EPIPE", || (server.write(fd, "1\r\n\n\r\n") == Err(Errno::EPIPE)).then_some(()));
    assert_reported(&agent, "epipe", "aborted", 4);

    // The whole reply fits in one write, which succeeds although nobody is there.
    let connection = server.connect();
    server.receive(&connection, post(r#"{"model":"unstreamed"}"#));
    drop(connection.client);
    wait_for_end_of_input(&mut server, connection.fd);
    server.write(connection.fd, JSON_REPLY).unwrap();
    assert_reported(&agent, "unstreamed", "aborted", 0);

    assert_eq!(agent.stop().requests.len(), 4);
}

fn client_that_leaves_when_it_may_is_ok(mode: &str) {
    let (mut server, agent) = Server::traced(mode);

    let connection = server.begin("closed at done", 2);
    server.send(&connection, &done());
    drop(connection.client);
    server.write(connection.fd, LAST_CHUNK).unwrap();
    assert_reported(&agent, "closed at done", "ok", 2);

    let connection = server.begin("reset at done", 3);
    server.send(&connection, &done());
    reset(connection.client);
    assert_reported(&agent, "reset at done", "ok", 3);

    // The FIN is there before the server has accepted, and is read together with the request's last bytes.
    let mut client = server.dial();
    client.write_all(ask("half-closed").as_bytes()).unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    let connection = server.accept(client);
    server.read_by(ReadCall::Read, 1, connection.fd, 20);
    server.puppet.order(&Order::Read { fd: connection.fd, call: ReadCall::Read, len: 4096, pieces: 1 });
    wait_for_end_of_input(&mut server, connection.fd);
    server.send(&connection, &whole_reply(4));
    server.close(connection.fd);
    assert_reported(&agent, "half-closed", "ok", 4);

    let connection = server.connect();
    server.receive(&connection, post(r#"{"model":"close-delimited"}"#));
    server.send(&connection, &JSON_REPLY.replace("Content-Length: 48", "Connection: close"));
    server.close(connection.fd);
    assert_reported(&agent, "close-delimited", "ok", 0);

    assert_nothing_lost(&agent);
    assert_eq!(agent.stop().requests.len(), 4);
}

fn server_that_stops_early_is_an_error(mode: &str) {
    let (mut server, agent) = Server::traced(mode);

    let closed = server.begin("close", 1);
    server.close(closed.fd);
    assert_reported(&agent, "close", "error", 1);

    let shut = server.begin("shutdown", 2);
    server.puppet.order(&Order::ShutdownWrite { fd: shut.fd });
    assert_reported(&agent, "shutdown", "error", 2);

    let reset = server.begin("reset", 3);
    server.puppet.order(&Order::NoLinger { fd: reset.fd });
    server.close(reset.fd);
    assert_reported(&agent, "reset", "error", 3);

    let _killed = server.begin("killed", 4);
    server.puppet.process.signal(Signal::SIGKILL);
    assert_reported(&agent, "killed", "error", 4);

    let stopped = agent.stop();
    assert!(stopped.status.success());
    assert_eq!(stopped.requests.len(), 4);
}
