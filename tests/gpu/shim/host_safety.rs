//! Forks, exits, signals and output.

use std::os::unix::fs::FileTypeExt;

use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;

use super::*;

fn sockets_of(pid: u64) -> usize {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap();
    descriptors.filter(|entry| fs::metadata(entry.as_ref().unwrap().path()).unwrap().file_type().is_socket()).count()
}

#[test]
fn a_child_forked_before_cuinit_has_a_shim_of_its_own() {
    let mut server = Server::loaded(&[]);
    let child = server.host.ask("fork");
    let (mut shim, _) = server.connect();
    assert_eq!(getsockopt(shim.stream(), PeerCredentials).unwrap().pid() as u64, child);
    server.assert_is_traced_by(&mut shim);
    assert_eq!(server.host.ask("exit"), 0);

    let (mut shim, _) = server.connect();
    server.assert_is_traced_by(&mut shim);
    server.host.exit_cleanly();
}

#[test]
fn a_child_forked_after_cuinit_touches_neither_cupti_nor_the_socket() {
    let (mut server, mut shim) = Server::tracing(&[]);
    server.host.submit("kernels 5 0 100000");
    let in_parent = sockets_of(server.host.process.id().into());

    let child = server.host.ask("fork");
    assert_ne!(server.host.ask("init"), 0);
    assert_eq!(sockets_of(child), in_parent - 1);
    assert_eq!(server.host.ask("exit"), 0);

    server.assert_is_traced_by(&mut shim);
    server.host.exit_cleanly();
}

#[test]
fn exit_with_work_in_flight_makes_no_call_into_a_cupti_that_is_torn_down() {
    let (mut server, _unread) = Server::tracing(&[("CUPTI_DOUBLE_TEARDOWN_MS", "400")]);
    server.host.submit("kernels 20000 0 1");
    server.host.submit("kernels 10 0 3600000000");
    server.host.exit_cleanly();
}

#[test]
fn exit_is_as_safe_when_recording_began_long_after_cuinit() {
    let mut server = Server::loaded(&[("CUPTI_DOUBLE_TEARDOWN_MS", "400")]);
    server.init();
    let (mut shim, _) = server.listen().welcome();
    server.assert_is_traced_by(&mut shim);
    server.host.exit_cleanly();
}

#[test]
fn the_shims_thread_takes_none_of_the_servers_signals_and_leaves_its_mask_alone() {
    let (server, _shim) = Server::tracing(&[]);
    let blocked = |status: &str| {
        u64::from_str_radix(status.lines().find_map(|line| line.strip_prefix("SigBlk:\t")).unwrap(), 16).unwrap()
    };
    let threads = fs::read_dir(format!("/proc/{}/task", server.host.process.id())).unwrap();
    let statuses = threads.map(|thread| fs::read_to_string(thread.unwrap().path().join("status")).unwrap());
    let masks: Vec<_> = statuses.map(|status| blocked(&status)).collect();
    let usual =
        [libc::SIGINT, libc::SIGTERM, libc::SIGCHLD, libc::SIGUSR1, libc::SIGALRM].map(|signal| 1 << (signal - 1));
    assert!(matches!(masks[..], [0, shim] if usual.iter().all(|signal| shim & signal != 0)), "{masks:x?}");
}

#[test]
fn it_writes_to_standard_error_only_when_asked() {
    let (server, _shim) = Server::tracing(&[("TOKENPROBE_SHIM_DEBUG", "1")]);
    assert!(server.host.output().contains("tracing: Full level, CUPTI 130001"), "{}", server.host.output());
    Server::tracing(&[("TOKENPROBE_SHIM_DEBUG", "0")]).0.host.exit_cleanly();
}
