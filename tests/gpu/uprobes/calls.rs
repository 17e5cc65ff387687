//! Which calls are seen, with what arguments and times.

use tokenprobe_tests::cuda::DEVICE_ADDRESS;

use super::*;

#[test]
fn every_variant_is_seen_once_with_its_arguments_and_only_waits_have_a_return() {
    use Function::*;
    let doubles = Doubles::stage();
    let mut host = running(&doubles);
    let (stream, event, graph) = (host.ask("stream"), host.ask("event"), host.ask("capture 0 2"));
    let agent = agent_for(&host);

    let per_thread = [
        ("cuGraphLaunch", format!("{graph} {stream}"), GraphLaunch { graph, stream }),
        ("cuMemcpyDtoHAsync_v2", format!("1 {DEVICE_ADDRESS} 24 {stream}"), CopyToHostAsync { bytes: 24, stream }),
        ("cuMemcpyAsync", format!("1 {DEVICE_ADDRESS} 32 {stream}"), CopyAsync { stream }),
        ("cuMemcpyBatchAsync_v2", format!("out out out 1 5 6 7 {stream} 9"), CopyAsync { stream }),
        ("cuEventRecord", format!("{event} {stream}"), EventRecord { event, stream }),
        ("cuEventRecordWithFlags", format!("{event} {stream} 1"), EventRecord { event, stream }),
        ("cuStreamSynchronize", format!("{stream}"), StreamWait { stream }),
        ("cuStreamBeginCapture_v2", format!("{stream} 1"), BeginCapture { stream }),
        ("cuStreamEndCapture", format!("{stream} out"), EndCapture { stream }),
    ];
    let mut script = vec![
        (format!("cuMemcpyDtoH_v2 1 {DEVICE_ADDRESS} 40"), CopyToHost { bytes: 40 }),
        (format!("cuMemcpyDtoH_v2_ptds 1 {DEVICE_ADDRESS} 48"), CopyToHost { bytes: 48 }),
        (format!("cuEventSynchronize {event}"), EventWait { event }),
        ("cuCtxSynchronize".into(), ContextWait),
        ("cuCtxSynchronize_v2 1".into(), ContextWait),
    ];
    for suffix in ["", "_ptsz"] {
        script.extend(per_thread.iter().map(|(name, arguments, seen)| (format!("{name}{suffix} {arguments}"), *seen)));
    }
    for (call, _) in &script {
        assert_eq!(host.ask(&format!("call {call}")), 0, "{call}");
    }

    let calls = all_calls(agent, host.process.id());
    assert_eq!(functions(&calls), script.iter().map(|(_, seen)| *seen).collect::<Vec<_>>());
    for call in calls {
        let waits = matches!(call.function, CopyToHost { .. } | EventWait { .. } | StreamWait { .. } | ContextWait);
        assert_eq!(call.returned.is_some(), waits, "{call:?}");
    }
    host.exit_cleanly();
}

#[test]
fn kernel_launches_and_copies_to_the_device_have_no_probe() {
    let doubles = Doubles::stage();
    let mut host = running(&doubles);
    let agent = agent_for(&host);
    host.submit("kernels 100 0 1");
    host.ask(&format!("call cuMemcpyHtoDAsync_v2 {DEVICE_ADDRESS} 1 8 0"));
    host.submit("copy 8 0 1");
    assert_eq!(functions(&all_calls(agent, host.process.id())), [copy_of(8)]);
}

#[test]
fn a_launch_is_stamped_before_its_work_starts_and_a_wait_after_it_ends() {
    let doubles = Doubles::stage();
    let mut host = running(&doubles);
    let graph = host.ask("capture 0 2");
    let agent = agent_for(&host);
    let before = host.submit("kernels 1 0 0");
    let replay = host.submit(&format!("graph {graph} 0 200000"));
    host.ask("thread call cuStreamSynchronize 0");
    let after = host.submit("kernels 1 0 0");

    let [launch, wait] = all_calls(agent, host.process.id())[..] else { panic!("not a launch and a wait") };
    let [launched, entered, returned] = [launch.entered, wait.entered, wait.returned.unwrap()].map(|at| at.as_nanos());
    assert!([before.end, launched, replay.start, entered, returned].is_sorted(), "{launch:?} {wait:?} {replay:?}");
    assert!([replay.end, returned, after.start].is_sorted(), "{wait:?} {replay:?} {after:?}");
}

#[test]
fn each_thread_has_a_default_stream_of_its_own_in_the_per_thread_variants_only() {
    let doubles = Doubles::stage();
    let mut host = running(&doubles);
    let agent = agent_for(&host);
    for thread in ["", "thread "] {
        host.ask(&format!("{thread}call cuStreamSynchronize 0"));
        host.ask(&format!("{thread}call cuStreamSynchronize_ptsz 0"));
    }

    let streams: Vec<_> = functions(&all_calls(agent, host.process.id()))
        .into_iter()
        .filter_map(|function| if let Function::StreamWait { stream } = function { Some(stream) } else { None })
        .collect();
    assert!(matches!(streams[..], [0, main @ (1..), 0, other @ (1..)] if main != other), "{streams:?}");
}
