//! TLS that cannot be read is never silence.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::process::Command;
use std::thread;

use tokenprobe_tests::programs::tls::TlsServer;
use tokenprobe_tests::{Agent, agent_path, eventually};
use tokio_rustls::rustls::{ServerConnection, StreamOwned};

use super::scene::*;

#[track_caller]
fn assert_unread(agent: &Agent, reason: &str, connections: f64, words: &str) {
    eventually(reason, || (losses(agent, &format!("reason=\"{reason}\"")) >= connections).then_some(()));
    assert_eq!(losses(agent, "stage=\"tls\""), connections);
    assert_eq!(agent.log().matches(words).count(), 1, "{}", agent.log());
    assert_eq!(agent.metric("tokenprobe_agent_copied_bytes_total", &[]), Some(0.0));
    assert_eq!(losses(agent, "stage=\"wire\""), 0.0);
}

fn doctors_word_on_tls(served: &Served) -> String {
    let output = Command::new(agent_path()).args(["doctor", "--pid", &served.process.id().to_string()]).output();
    let report = String::from_utf8(output.unwrap().stdout).unwrap();
    report.lines().filter(|line| line.split_whitespace().nth(1) == Some("TLS")).collect()
}

#[test]
fn stripped_static_build_is_reported_with_the_reason() {
    let served = Served::start(TlsServer::StrippedOpenSsl);
    let agent = served.trace(&[]);
    served.connect().ask(1, 0).finish();
    // One that stays open is owned up to while it streams.
    let mut long = served.connect();
    long.ask(100_000, 5).event();
    assert_unread(&agent, "no_symbols", 2.0, "stripped static build");
    assert!(doctors_word_on_tls(&served).contains("stripped static build"));
}

#[test]
fn rustls_is_reported_with_the_reason() {
    let (certificate, listener) = (Certificate::new(), TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap());
    let port = listener.local_addr().unwrap().port();
    let agent = Agent::start(["--port", &port.to_string()]);
    thread::scope(|scope| {
        scope.spawn(|| certificate.connect(port).ask(1, 0).finish());
        let tls = ServerConnection::new(certificate.rustls_server()).unwrap();
        let mut stream = StreamOwned::new(tls, listener.accept().unwrap().0);
        assert!(stream.read(&mut [0; 1024]).unwrap() > 0);
        stream.write_all(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n").unwrap();
    });
    assert_unread(&agent, "no_symbols", 1.0, "rustls");
}

#[test]
fn switching_the_probes_off_is_a_reason_too() {
    let served = Served::start(TlsServer::Go);
    let agent = served.trace(&["--tls", "off"]);
    served.connect().ask(1, 0).finish();
    assert_unread(&agent, "switched_off", 1.0, "--tls is off");
}

#[test]
fn doctor_names_the_library_that_it_would_probe() {
    assert!(doctors_word_on_tls(&Served::start(TlsServer::Go)).contains("can probe Go's crypto/tls"));
    assert!(doctors_word_on_tls(&Served::start(TlsServer::BoringSsl)).contains("android/libssl.so"));
}
