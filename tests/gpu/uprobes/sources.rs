//! `--gpu`: which of the shim and the uprobes is used, and how one takes over from the other.

use tokenprobe_analysis::gpu::GpuEventKind;
use tokenprobe_tests::eventually;

use super::*;

/// A host with libcuda loaded, whose `cuInit` will load the shim, and its agent.
fn with_shim(doubles: &Doubles, mode: &str, variables: &[(&str, &str)]) -> (Host, Agent) {
    let socket = doubles.folder().join("shim.sock");
    let mut host = Host::start(|command| doubles.inject(command, &socket).envs(variables.iter().copied()));
    host.load(&doubles.libcuda());
    host.load(&doubles.cupti());
    let agent = Agent::start_with(|command| {
        command.args(["--gpu", mode, "--pid", &host.process.id().to_string()]).env("TOKENPROBE_SHIM_SOCKET", &socket)
    });
    (host, agent)
}

fn until_logged(agent: &Agent, words: &str) {
    eventually(words, || agent.log().contains(words).then_some(()));
}

fn until_activity(agent: &Agent) {
    recorded::until(agent, |kind| matches!(kind, GpuEventKind::Activity(_)));
}

#[test]
fn auto_takes_the_probes_off_while_a_shim_traces_and_puts_them_back_when_it_is_lost() {
    let doubles = Doubles::stage();
    let (mut host, agent) = with_shim(&doubles, "auto", &[]);
    let pid = host.process.id();
    until_probed(&agent, pid, 1);

    host.ask("init");
    until_logged(&agent, "took the probes off");
    host.submit("copy 8 0 1");
    until_activity(&agent);

    host.ask("cupti cuptiDoubleFatalError");
    until_probed(&agent, pid, 2);
    host.submit("copy 16 0 1");
    host.ask("call cuCtxSynchronize");
    assert_eq!(functions(&all_calls(agent, pid)), [copy_of(16), Function::ContextWait]);
    host.exit_cleanly();
}

#[test]
fn auto_goes_back_to_the_probes_when_cupti_gives_a_shim_no_times() {
    let doubles = Doubles::stage();
    let (mut host, agent) = with_shim(&doubles, "auto", &[("CUPTI_DOUBLE_UNTIMED_EVERY", "1")]);
    let pid = host.process.id();
    host.ask("init");
    until_logged(&agent, "come from its shim");
    // Probes that are still on their way off must not see a call that the new ones see too.
    eventually("the shim to be given up", || {
        host.submit("kernels 5 0 1");
        agent.log().contains("CUPTI gives it none").then_some(())
    });
    until_probed(&agent, pid, 2);
    host.submit("copy 16 0 1");
    assert_eq!(functions(&all_calls(agent, pid)), [copy_of(16)]);
}

#[test]
fn auto_keeps_the_probes_on_beside_a_passive_shim() {
    let doubles = Doubles::stage();
    let (mut host, agent) = with_shim(&doubles, "auto", &[("CUPTI_DOUBLE_HELD", "1")]);
    host.ask("init");
    until_logged(&agent, "holds CUPTI");
    host.submit("copy 8 0 1");
    assert_eq!(functions(&all_calls(agent, host.process.id())), [copy_of(8)]);
}

#[test]
fn cupti_never_probes_even_when_the_shim_is_lost() {
    let doubles = Doubles::stage();
    let (mut host, agent) = with_shim(&doubles, "cupti", &[]);
    host.ask("init");
    until_logged(&agent, "come from its shim");
    host.submit("copy 8 0 1");
    until_activity(&agent);
    host.ask("cupti cuptiDoubleFatalError");
    recorded::until(&agent, |kind| *kind == GpuEventKind::ShimLost);
    host.submit("copy 16 0 1");

    let stopped = agent.stop();
    assert!(!stopped.log.contains("probing"), "{}", stopped.log);
    assert_eq!(recorded::calls(&stopped.recording, host.process.id()), []);
}

#[test]
fn uprobes_and_off_leave_a_shim_idle_and_off_probes_nothing() {
    for (mode, events) in [("uprobes", 1), ("off", 0)] {
        let doubles = Doubles::stage();
        let (mut host, agent) = with_shim(&doubles, mode, &[]);
        host.ask("init");
        host.submit("copy 8 0 1");
        assert!(!doubles.folder().join("shim.sock").exists(), "{mode}");
        assert_eq!(host.ask("cupti cuptiDoubleKinds"), 0, "{mode}");

        let recording = agent.stop().recording;
        assert_eq!(recorded::events(&recording).count(), events, "{mode}");
        assert_eq!(recorded::calls(&recording, host.process.id()).len(), events, "{mode}");
    }
}
