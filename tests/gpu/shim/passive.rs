//! When the shim cannot trace, the server runs on and the agent is told why.

use tokenprobe_abi::shim::Passive;
use tokenprobe_tests::eventually;

use super::*;

fn assert_passive(mut server: Server, reason: Passive) {
    assert_eq!(server.connect().1, Message::Passive(reason));
    server.host.submit("kernels 3 0 1");
    server.host.exit_cleanly();
}

fn until_passive(shim: &mut ShimPeer) -> Vec<Message> {
    shim.until(|message| matches!(message, Message::Passive(_)))
}

fn copies_of_cupti(server: &Server) -> usize {
    let maps = server.proc("maps");
    let paths = maps.lines().filter_map(|line| line.rsplit(' ').next()).filter(|path| path.contains("/libcupti.so"));
    paths.collect::<std::collections::BTreeSet<_>>().len()
}

#[test]
fn a_cupti_that_is_missing_or_is_something_else_is_reported() {
    let missing =
        Server::without_cupti(|command, doubles| command.env("TOKENPROBE_CUPTI_PATH", doubles.folder().join("none")));
    assert_passive(missing, Passive::CuptiMissing);
    let other = Server::without_cupti(|command, doubles| command.env("TOKENPROBE_CUPTI_PATH", doubles.libcuda()));
    assert_passive(other, Passive::CuptiIncomplete);
}

#[test]
fn versions_that_are_too_old_too_new_or_known_to_crash_are_refused() {
    for version in [22, 130_000, 140_000] {
        let server = Server::loaded(&[("CUPTI_DOUBLE_VERSION", &version.to_string())]);
        assert_passive(server, Passive::CuptiVersion(version));
    }
}

#[test]
fn a_profiler_that_came_first_is_left_alone() {
    assert_passive(Server::loaded(&[("CUPTI_DOUBLE_HELD", "1")]), Passive::Held);
}

#[test]
fn a_misspelt_level_is_reported_to_every_agent_that_comes() {
    let mut server = Server::loaded(&[("TOKENPROBE_SHIM_LEVEL", "lite")]);
    assert_eq!(server.connect().1, Message::Passive(Passive::UnknownLevel));
    assert_eq!(server.listen().welcome().1, Message::Passive(Passive::UnknownLevel));
}

#[test]
fn switched_off_it_loads_no_cupti_starts_no_thread_and_connects_nowhere() {
    let mut server = Server::without_cupti(|command, _| command.env("TOKENPROBE_SHIM_LEVEL", "off"));
    let socket = server.listen();
    server.init();
    assert!(server.proc("maps").contains("libtokenprobe_cupti.so"));
    assert_eq!(copies_of_cupti(&server), 0);
    assert!(server.proc("status").contains("Threads:\t1\n"));
    assert!(socket.try_accept().is_none());
}

#[test]
fn the_servers_own_cupti_wins_over_the_setting() {
    let other = Doubles::stage();
    let (server, _shim) = Server::tracing(&[("TOKENPROBE_CUPTI_PATH", other.cupti().to_str().unwrap())]);
    assert_eq!(copies_of_cupti(&server), 1);
}

#[test]
fn cupti_is_found_by_its_file_by_its_folder_beside_the_runtimes_wheel_or_beside_the_shim() {
    let by_file = Server::without_cupti(|command, _| command);
    let by_folder = Server::without_cupti(|command, doubles| command.env("TOKENPROBE_CUPTI_PATH", doubles.folder()));

    let by_shim = Server::without_cupti(|command, _| command.env_remove("TOKENPROBE_CUPTI_PATH"));

    let mut in_wheel = Server::without_cupti(|command, _| command.env_remove("TOKENPROBE_CUPTI_PATH"));
    // Any library will do for the runtime, of which only the path matters.
    let [_, runtime] = ["cuda_cupti/lib/libcupti.so.12", "cuda_runtime/lib/libcudart.so.12"].map(|name| {
        let path = in_wheel.doubles.folder().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::copy(in_wheel.doubles.cupti(), &path).unwrap();
        path
    });
    in_wheel.host.load(&runtime);
    fs::remove_file(in_wheel.doubles.cupti()).unwrap();

    for mut server in [by_file, by_folder, by_shim, in_wheel] {
        let (mut shim, _) = server.connect();
        server.assert_is_traced_by(&mut shim);
    }
}

#[test]
fn of_two_cuptis_it_takes_the_one_that_the_driver_supports() {
    for (driver, taken) in [("12090", "/libcupti.so.12"), ("13000", "/libcupti.so.13")] {
        let mut server = Server::without_cupti(|command, doubles| {
            fs::copy(doubles.cupti(), doubles.folder().join("libcupti.so.12")).unwrap();
            command.env("TOKENPROBE_CUPTI_PATH", doubles.folder()).env("CUDA_DOUBLE_VERSION", driver)
        });
        server.init();
        assert!(server.proc("maps").contains(taken) && copies_of_cupti(&server) == 1, "driver {driver}");
    }
}

#[test]
fn a_cupti_that_comes_to_take_most_of_a_core_is_stopped() {
    let (mut server, mut shim) = Server::tracing(&[("CUPTI_DOUBLE_FLUSH_CPU_MS", "41")]);
    assert_eq!(until_passive(&mut shim).last(), Some(&Message::Passive(Passive::TooCostly)));
    assert_eq!(server.host.ask("cupti cuptiDoubleKinds"), 0);
    server.host.exit_cleanly();
}

#[test]
fn a_profiler_that_takes_the_records_is_noticed_and_no_watermark_hides_the_gap() {
    let (mut server, mut shim) = Server::tracing(&[]);
    // The shim's buffer is out when the profiler comes, and is freed by it.
    server.host.submit("kernels 1 0 300000");
    server.host.ask("cupti cuptiDoubleTakeOver");
    let first_lost = server.host.submit("copy 8 0 1");
    for _ in 0..100 {
        server.host.submit("copy 8 0 1");
    }
    let messages = until_passive(&mut shim);
    assert_eq!(messages.last(), Some(&Message::Passive(Passive::TakenOver)));
    assert!(!messages.iter().any(|message| matches!(message, Message::Flushed(through) if *through > first_lost.end)));
    // Only graph trace is switched off: the rest are the profiler's now.
    assert_eq!(server.host.ask("cupti cuptiDoubleKinds"), 3);
    server.host.exit_cleanly();
}

#[test]
fn a_long_kernel_with_launches_queued_behind_it_is_no_takeover() {
    let (mut server, mut shim) = Server::tracing(&[]);
    server.host.submit("kernels 1 0 3000000");
    let last = (0..200).map(|_| server.host.submit("copy 8 0 1")).reduce(|_, last| last).unwrap();
    assert_eq!(work_in(&shim.until_flushed(last.end)).len(), 201);
}

#[test]
fn a_buffer_that_is_not_the_shims_is_neither_read_nor_freed() {
    let (mut server, mut shim) = Server::tracing(&[]);
    server.host.ask("cupti cuptiDoubleForeignBuffer");
    server.assert_is_traced_by(&mut shim);
}

#[test]
fn a_fatal_error_in_cupti_ends_the_tracing_and_not_the_server() {
    let (mut server, mut shim) = Server::tracing(&[]);
    server.host.ask("cupti cuptiDoubleFatalError");
    assert_eq!(until_passive(&mut shim).last(), Some(&Message::Passive(Passive::CuptiFatal)));
    server.host.submit("kernels 3 0 1");
    server.host.exit_cleanly();
}

#[test]
fn when_cupti_keeps_the_whole_pool_recording_stops_and_no_request_is_declined() {
    let (mut server, mut shim) = Server::tracing(&[]);
    server.host.submit("kernels 1 0 3600000000");
    server.host.submit("kernels 70000 0 1");
    assert_eq!(until_passive(&mut shim).last(), Some(&Message::Passive(Passive::BuffersExhausted)));
    eventually("recording to stop", || (server.host.ask("cupti cuptiDoubleKinds") == 0).then_some(()));
    server.host.exit_cleanly();
}
