//! `tokenprobe run -- COMMAND`.

use std::net::Ipv4Addr;
use std::process::{Command, Output};

use nix::sys::signal::Signal;
use tokenprobe_tests::puppet::Puppet;
use tokenprobe_tests::{Agent, agent_path, eventually, free_port};

use crate::scene::*;

fn run_shell(script: &str, variables: &[(&str, &str)]) -> Output {
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(agent_path());
    command.env("TOKENPROBE_SHIM_SOCKET", folder.path().join("shim.sock")).envs(variables.iter().copied());
    command.args(["run", "--json", "/dev/null", "--", "sh", "-c", script]).output().unwrap()
}

#[test]
fn launched_server_is_traced_from_its_first_request() {
    let folder = tempfile::tempdir().unwrap();
    let json = folder.path().join("requests");
    let mut command = Command::new(agent_path());
    command.args(["run", "--gpu", "off", "--json"]).arg(&json).args(["--", PUPPET]);
    let mut server = Server::listen(Puppet::start(&mut command), (Ipv4Addr::LOCALHOST, free_port()).into(), 128);
    server.serve("m", 3);

    // The puppet ends when its orders do.
    assert!(server.puppet.process.wait().unwrap().success());
    let request: serde_json::Value = serde_json::from_slice(&std::fs::read(json).unwrap()).unwrap();
    assert_eq!((request["outcome"].as_str(), request["token_events"].as_u64()), (Some("ok"), Some(3)));
}

#[test]
fn exit_status_is_the_servers() {
    assert_eq!(run_shell("exit 7", &[]).status.code(), Some(7));
    assert_eq!(run_shell("kill -KILL $$", &[]).status.code(), Some(137));
}

#[test]
fn signals_are_passed_on() {
    // Not SIGHUP, which a shell cannot trap if the tests run under `nohup`.
    let script = "trap 'echo heard >&2' USR1; trap 'exit 42' TERM; echo waiting >&2; while :; do sleep 0.05; done";
    let agent = Agent::start(["--", "sh", "-c", script]);
    eventually("the server to start", || agent.log().contains("waiting").then_some(()));
    agent.process.signal(Signal::SIGUSR1);
    eventually("the server to hear it", || agent.log().contains("heard").then_some(()));
    assert_eq!(agent.stop().status.code(), Some(42));
}

#[test]
fn under_sudo_the_server_runs_as_the_invoking_user() {
    let script = "cd / && echo $(id -u) $(id -G) $USER && test -r \"$CUDA_INJECTION64_PATH\"";
    let output = run_shell(script, &[("SUDO_UID", "65534"), ("SUDO_GID", "65534")]);
    assert_eq!(String::from_utf8_lossy(&output.stdout), "65534 65534 nobody\n");
    assert!(output.status.success(), "that user cannot read the shim");
}

#[test]
fn another_tools_injection_is_left_alone() {
    let output = run_shell("echo $CUDA_INJECTION64_PATH", &[("CUDA_INJECTION64_PATH", "/opt/profiler.so")]);
    assert_eq!(String::from_utf8_lossy(&output.stdout), "/opt/profiler.so\n");
    assert!(String::from_utf8_lossy(&output.stderr).contains("CUDA_INJECTION64_PATH"));
}

#[test]
fn missing_command_is_named() {
    let output = Command::new(agent_path()).args(["run", "--gpu", "off", "--", "no-such-server"]).output().unwrap();
    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains(r#""no-such-server": not found"#));
}
