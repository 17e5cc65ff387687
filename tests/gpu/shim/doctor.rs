//! `doctor --pid` names what stands between a server and its device times.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;

use tokenprobe_abi::shim::LIBRARY;
use tokenprobe_tests::agent_path;

use super::*;

/// Each expectation is a verdict, a subject and some words of the same line.
#[track_caller]
fn assert_doctor_says(server: &Server, expected: &[(&str, &str, &str)]) {
    let mut doctor = Command::new(agent_path());
    doctor.args(["doctor", "--pid", &server.host.process.id().to_string(), "--shim-socket"]);
    let output = doctor.arg(socket_in(&server.doubles)).output().unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{printed}");
    for (verdict, subject, words) in expected {
        let start = format!("  {verdict:<5} {subject:<18} ");
        let said = printed.lines().any(|line| line.starts_with(&start) && line.contains(words));
        assert!(said, "no `{start}…{words}` in:\n{printed}");
    }
}

#[test]
fn a_server_that_is_set_up_is_followed_from_before_cuinit_to_its_agent() {
    let mut server = Server::without_cupti(|command, _| command);
    // A dead agent's socket.
    drop(server.listen());
    let before = [
        ("ok", "shim socket", "no agent listens"),
        ("ok", "--gpu uprobes", "can probe 23 functions"),
        ("note", "shim", "first cuInit"),
        ("note", "shim socket", "finds no agent"),
        ("ok", "CUPTI", "will look at"),
    ];
    assert_doctor_says(&server, &before);

    let socket = server.listen();
    assert_doctor_says(&server, &[("ok", "shim socket", "an agent listens"), ("ok", "shim socket", "can reach")]);
    assert!(socket.try_accept().is_none(), "the agent was disturbed");
    server.init();
    assert_doctor_says(&server, &[("ok", "shim", "loaded from"), ("ok", "CUPTI", "loaded from")]);
}

#[test]
fn a_variable_that_is_missing_or_wrong_is_named_with_its_remedy() {
    let unset = Server::without_cupti(|command, _| command.env_remove("CUDA_INJECTION64_PATH"));
    assert_doctor_says(&unset, &[("note", "shim", "tokenprobe run -- COMMAND")]);
    let cases = [
        ("CUDA_INJECTION64_PATH", "/nowhere/libnsight.so", "shim", "another tool's"),
        ("CUDA_INJECTION64_PATH", "/nowhere/libtokenprobe_cupti.so", "shim", "the server has no"),
        ("TOKENPROBE_SHIM_LEVEL", "Off", "shim", "restart with full or light"),
        ("TOKENPROBE_CUPTI_PATH", "/nowhere", "CUPTI", "mend its TOKENPROBE_CUPTI_PATH"),
        ("TOKENPROBE_CUPTI_PATH", "/dev/null", "CUPTI", "could not load it"),
    ];
    for (name, value, subject, words) in cases {
        let mut server = Server::without_cupti(|command, _| command.env(name, value));
        server.init();
        assert_doctor_says(&server, &[("note", subject, words)]);
    }
}

#[test]
fn files_that_are_closed_to_the_servers_user_are_named() {
    let server = Server::of_another_user();
    let _socket = server.listen();
    for file in [socket_in(&server.doubles), server.doubles.folder().join(LIBRARY)] {
        fs::set_permissions(file, Permissions::from_mode(0o700)).unwrap();
    }
    let expected = [("note", "shim", "cupti.so\" is closed"), ("note", "shim socket", "shim.sock\" is closed")];
    assert_doctor_says(&server, &expected);
}

#[test]
fn a_container_is_judged_by_its_own_mounts() {
    // It has a copy of the folder, which is noexec and lacks the socket.
    let doubles = Doubles::stage();
    let script = r#"cd "$1" && mount -t tmpfs -o noexec none "$1" && cp ./*.so "$1" && cd / && exec "$0""#;
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", script]).arg(Host::program()).arg(doubles.folder());
    let mut host = Host::start_as(doubles.inject(&mut command, &socket_in(&doubles)));
    let driver = Doubles::stage();
    host.load(&driver.libcuda());

    let server = Server { host, doubles };
    let _socket = server.listen();
    let expected = [
        ("ok", "shim socket", "an agent listens"),
        ("note", "shim socket", "mount the socket's folder"),
        ("note", "shim", "noexec"),
    ];
    assert_doctor_says(&server, &expected);
}
