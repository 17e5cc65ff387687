//! From the doubles through the real shim and the real agent into its recording.

use tokenprobe_analysis::Timestamp;
use tokenprobe_analysis::gpu::{self, Activity, GpuEventKind, Interval};
use tokenprobe_tests::cuda::{DEVICE_UUID, recorded};
use tokenprobe_tests::{Agent, eventually};

use super::*;

fn agent_for(server: &Server) -> Agent {
    Agent::start_with(|command| {
        command.args(["--gpu", "cupti", "--pid", &server.host.process.id().to_string()]);
        command.env("TOKENPROBE_SHIM_SOCKET", socket_in(&server.doubles))
    })
}

/// Runs a step of a graph, kernels and a copy, on a clock that is `ahead` nanoseconds ahead of the agent's.
fn assert_step_is_recorded(server: &mut Server, agent: &Agent, ahead: u64) {
    recorded::until(agent, |kind| *kind == GpuEventKind::ShimConnected { times_kernels: true });
    let graph = server.host.ask("capture 0 20");
    let replay = server.host.submit(&format!("graph {graph} 0 5000"));
    server.host.submit("kernels 1000 0 100");
    let copy = server.host.submit("copy 8 0 10");

    let on_host = |nanos| Timestamp::from_nanos(nanos - ahead);
    let kinds =
        recorded::until(agent, |kind| matches!(kind, GpuEventKind::Flushed(through) if *through > on_host(copy.end)));
    assert!(kinds.contains(&GpuEventKind::Device(DEVICE_UUID.into())));
    let activities: Vec<Activity> =
        kinds.iter().filter_map(|kind| if let GpuEventKind::Activity(it) = kind { Some(*it) } else { None }).collect();

    for (work, truth) in [(gpu::Work::Graph { id: graph as u32 }, replay), (gpu::Work::CopyToHost { bytes: 8 }, copy)] {
        let found = activities.iter().find(|activity| activity.work == work).unwrap();
        assert_eq!(found.ran, Some(Interval { start: on_host(truth.start), end: on_host(truth.end) }));
        assert!(found.submitted.is_some_and(|submitted| submitted <= on_host(truth.start)));
    }
    let runs = activities.iter().filter_map(|activity| match (activity.work, activity.ran) {
        (gpu::Work::Kernels { count }, Some(ran)) => Some((count, ran.end.since(ran.start).as_micros())),
        _ => None,
    });
    assert_eq!(runs.fold((0, 0), |(count, busy), run| (count + run.0, busy + run.1)), (1000, 100_000));
    assert!(activities.len() < 500, "{} activities were not merged", activities.len());
}

#[test]
fn a_server_of_another_user_is_traced_by_one_agent_after_another() {
    let mut server = Server::of_another_user();
    server.init();
    // The first is killed, and so leaves its socket behind.
    for _ in 0..2 {
        let agent = agent_for(&server);
        assert_step_is_recorded(&mut server, &agent, 0);
    }
    server.host.exit_cleanly();
}

#[test]
fn times_from_a_time_namespace_are_put_on_the_hosts_clock() {
    let mut server = Server::wrapped(|_| {
        let mut command = Command::new("unshare");
        command.args(["--time", "--monotonic", "86400", "--fork"]).arg(Host::program());
        command
    });
    let agent = agent_for(&server);
    server.init();
    assert_step_is_recorded(&mut server, &agent, 86_400_000_000_000);
}

#[test]
fn the_agent_logs_the_remedy_for_a_passive_shim_and_leaves_an_unselected_one_idle() {
    let mut selected = Server::loaded(&[("CUPTI_DOUBLE_HELD", "1")]);
    let agent = agent_for(&selected);
    let mut stranger = Server::loaded(&[("TOKENPROBE_SHIM_SOCKET", socket_in(&selected.doubles).to_str().unwrap())]);
    stranger.init();
    selected.init();

    // Connections are taken in turn, so the stranger has had its answer.
    eventually("the remedy", || agent.log().contains("another profiler or a debugger holds CUPTI").then_some(()));
    assert_eq!(stranger.host.ask("cupti cuptiDoubleKinds"), 0);
    assert!(!agent.log().contains(&format!("process {}", stranger.host.process.id())), "{}", agent.log());
}
