//! The probes follow a server's libcuda wherever and whenever it is loaded, and go nowhere else.

use std::fs;

use super::*;

#[test]
fn a_libcuda_that_is_loaded_after_the_agent_attached_is_probed() {
    let doubles = Doubles::stage();
    let mut host = Host::start(|command| command);
    let (pid, agent) = (host.process.id(), agent_for(&host));
    start_cuda(&mut host, &doubles);
    until_probed(&agent, pid, 1);
    host.submit("copy 8 0 1");
    assert_eq!(functions(&all_calls(agent, pid)), [copy_of(8)]);
}

#[test]
fn a_child_that_is_forked_later_is_probed_under_its_own_pid_and_its_parent_still_is() {
    let doubles = Doubles::stage();
    let mut host = Host::start(|command| command);
    host.load(&doubles.libcuda());
    let (parent, agent) = (host.process.id(), agent_for(&host));

    let child = host.ask("fork") as u32;
    assert_eq!(host.ask("init"), 0);
    until_probed(&agent, child, 1);
    host.submit("copy 8 0 1");
    host.ask("call cuCtxSynchronize");
    // The child must still be there when its first call is read, to be known as the server's.
    recorded::until(&agent, |_| true);
    assert_eq!(host.ask("exit"), 0);
    assert_eq!(host.ask("init"), 0);
    host.submit("copy 16 0 1");

    let recording = agent.stop().recording;
    assert_eq!(functions(&recorded::calls(&recording, child)), [copy_of(8), Function::ContextWait]);
    assert_eq!(functions(&recorded::calls(&recording, parent)), [copy_of(16)]);
}

#[test]
fn a_libcuda_that_an_upgrade_has_replaced_is_probed_as_it_is_mapped() {
    let doubles = Doubles::stage();
    let mut host = running(&doubles);
    fs::rename(doubles.cupti(), doubles.libcuda()).unwrap();
    let agent = agent_for(&host);
    host.submit("copy 8 0 1");
    assert_eq!(functions(&all_calls(agent, host.process.id())), [copy_of(8)]);
}

#[test]
fn another_process_with_the_same_libcuda_is_neither_seen_nor_patched() {
    let doubles = Doubles::stage();
    let (mut selected, mut stranger) = (running(&doubles), running(&doubles));
    let agent = agent_for(&selected);
    stranger.submit("copy 16 0 1");
    selected.submit("copy 8 0 1");

    // A breakpoint makes a private copy of its page of code.
    let is_patched = |host: &Host| {
        let maps = fs::read_to_string(format!("/proc/{}/smaps", host.process.id())).unwrap();
        let mut code = maps.lines().skip_while(|line| !(line.contains(" r-xp ") && line.contains("/libcuda.so")));
        code.find_map(|line| line.strip_prefix("Anonymous:")).unwrap().trim() != "0 kB"
    };
    assert_eq!((is_patched(&selected), is_patched(&stranger)), (true, false));
    assert_eq!(recorded::events(&agent.stop().recording).count(), 1);
}

#[test]
fn a_server_outlives_an_agent_that_is_killed_in_the_middle_of_a_wait() {
    let doubles = Doubles::stage();
    let mut host = running(&doubles);
    let (pid, agent) = (host.process.id(), agent_for(&host));
    host.submit("kernels 1 0 2000000");
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| host.ask("call cuCtxSynchronize"));
        let sleeps = format!("{} ", libc::SYS_clock_nanosleep);
        let in_wait = || fs::read_to_string(format!("/proc/{pid}/syscall")).unwrap().starts_with(&sleeps);
        tokenprobe_tests::eventually("the wait", || (in_wait() || waiting.is_finished()).then_some(()));
        drop(agent);
        assert_eq!(waiting.join().unwrap(), 0);
    });
    host.exit_cleanly();
}

#[test]
fn a_library_that_only_has_the_name_is_reported_and_counted() {
    let doubles = Doubles::stage();
    fs::rename(doubles.cupti(), doubles.libcuda()).unwrap();
    let mut host = Host::start(|command| command);
    host.load(&doubles.libcuda());
    let log = agent_for(&host).stop().log;
    assert!(log.contains("exports none of the driver's functions") && log.contains("uprobe_not_attached 1"), "{log}");
}
