//! What the shim sends is what the device did.

use std::collections::BTreeSet;

use tokenprobe_tests::cuda::DEVICE_ADDRESS;

use super::*;

/// Queues a graph of 50 nodes, a kernel, a memset and a copy each way, and gives the records of the full level.
fn step(host: &mut Host) -> [Message; 5] {
    let graph = host.ask("capture 0 50");
    let replay = host.submit(&format!("graph {graph} 0 3000"));
    let kernel = host.submit("kernels 1 0 40");
    let [memset, upload] = ["cuMemsetD8Async", "cuMemcpyHtoDAsync_v2"].map(|function| {
        host.ask(&format!("call {function} {DEVICE_ADDRESS} 1 64 0"));
        host.submit("last")
    });
    let download = host.submit("copy 256 0 5");
    [
        ran(Work::Graph { id: graph as u32 }, replay),
        ran(Work::Kernel, kernel),
        ran(Work::Kernel, memset),
        ran(Work::Kernel, upload),
        ran(Work::CopyToHost { bytes: 256 }, download),
    ]
}

fn correlation(message: Message) -> u32 {
    let Message::Ran { correlation, .. } = message else { panic!("{message:?}") };
    correlation
}

fn submissions(messages: &[Message]) -> (Vec<u32>, Vec<u32>) {
    let (mut boundaries, mut kernels) = (Vec::new(), Vec::new());
    for message in messages {
        match *message {
            Message::Submitted { correlation, .. } => boundaries.push(correlation),
            Message::KernelSubmitted { correlation, .. } => kernels.push(correlation),
            _ => {}
        }
    }
    (boundaries, kernels)
}

#[test]
fn every_version_from_12_6_gives_true_times_for_whole_graphs_and_none_for_their_nodes() {
    for version in [24, 26, 28, 130_001, 130_202, 130_301, 130_501] {
        let mut server = Server::loaded(&[("CUPTI_DOUBLE_VERSION", &version.to_string())]);
        let (mut shim, first) = server.connect();
        assert_eq!(first, Message::Tracing { times_kernels: true, cupti_version: version });
        let truth = step(&mut server.host);
        let messages = shim.until_flushed(server.host.submit("last").end);
        assert_eq!(work_in(&messages), truth, "version {version}");
        assert_eq!(submissions(&messages), (vec![correlation(truth[0]), correlation(truth[4])], vec![]));
        assert!(messages.contains(&Message::Device(std::array::from_fn(|at| 0xd0 + at as u8))));
        server.host.exit_cleanly();
    }
}

#[test]
fn the_light_level_counts_kernels_without_timing_them_and_not_while_they_are_captured() {
    let mut server = Server::loaded(&[("TOKENPROBE_SHIM_LEVEL", " Light")]);
    let (mut shim, first) = server.connect();
    assert_eq!(first, Message::Tracing { times_kernels: false, cupti_version: 130_001 });
    let [graph, kernel, _memset, upload, download] = step(&mut server.host);
    let messages = shim.until_flushed(server.host.submit("last").end);
    assert_eq!(work_in(&messages), [graph, upload, download]);
    assert_eq!(submissions(&messages), (vec![correlation(graph), correlation(download)], vec![correlation(kernel)]));
}

#[test]
fn every_variant_of_a_launch_is_seen_before_its_work_starts() {
    let (mut server, mut shim) = Server::tracing(&[("TOKENPROBE_SHIM_LEVEL", "light")]);
    let graph = server.host.ask("capture 0 1");
    let variants = [
        format!("cuGraphLaunch_ptsz {graph}"),
        "cuMemcpyDtoHAsync_v2_ptsz 1 2 8".into(),
        "cuMemcpyDtoH_v2 1 2 8".into(),
        "cuMemcpyDtoH_v2_ptds 1 2 8".into(),
        "cuMemcpyAsync 1 2 8".into(),
        "cuMemcpyAsync_ptsz 1 2 8".into(),
        "cuLaunchKernel_ptsz".into(),
        "cuLaunchCooperativeKernel".into(),
        "cuLaunchCooperativeKernel_ptsz".into(),
    ];
    for variant in variants {
        server.host.ask(&format!("call {variant}"));
        let work = server.host.submit("last");
        let seen = |message: &Message| match *message {
            Message::Submitted { correlation, at } | Message::KernelSubmitted { correlation, at } => {
                correlation == work.correlation && at <= work.start
            }
            _ => false,
        };
        assert!(shim.until_flushed(work.end).iter().any(seen), "{variant}");
    }
}

#[test]
fn no_watermark_overtakes_a_record_that_comes_late_or_from_another_thread() {
    for version in ["26", "130001"] {
        let (mut server, mut shim) =
            Server::tracing(&[("CUPTI_DOUBLE_VERSION", version), ("CUPTI_DOUBLE_LATE_MS", "300")]);
        let side = server.host.ask("stream");
        let mut last_end = 0;
        for _ in 0..40 {
            last_end = server.host.submit("kernels 10 0 1000").end;
            last_end = last_end.max(server.host.submit(&format!("thread copy 8 {side} 10")).end);
        }
        let (mut watermark, mut order) = (0, Vec::new());
        for message in shim.until_flushed(last_end) {
            match message {
                Message::Flushed(through) => watermark = through.max(watermark),
                Message::Ran { correlation, end, .. } => {
                    assert!(end >= watermark, "{message:?} came after the watermark {watermark}");
                    order.push(correlation);
                }
                _ => {}
            }
        }
        assert_eq!((order.len(), BTreeSet::from_iter(&order).len()), (440, 440));
    }
}

#[test]
fn finished_work_is_delivered_while_later_work_is_still_in_flight() {
    let (mut server, mut shim) = Server::tracing(&[]);
    let early = server.host.submit("kernels 1 0 1");
    server.host.submit("kernels 15 0 1");
    server.host.submit("kernels 1 0 3600000000");
    shim.until(|message| *message == ran(Work::Kernel, early));
}

#[test]
fn records_without_timestamps_are_passed_on_as_such() {
    let (mut server, mut shim) = Server::tracing(&[("CUPTI_DOUBLE_UNTIMED_EVERY", "2")]);
    let [timed, untimed] = [(); 2].map(|()| server.host.submit("kernels 1 0 10"));
    let expected = [ran(Work::Kernel, timed), ran(Work::Kernel, Ran { start: 0, end: 0, ..untimed })];
    assert_eq!(work_in(&shim.until_flushed(untimed.end)), expected);
}

#[test]
fn a_copy_on_a_side_stream_waits_for_its_event_and_keeps_its_stream() {
    let (mut server, mut shim) = Server::tracing(&[]);
    let (side, event) = (server.host.ask("stream"), server.host.ask("event"));
    let kernel = server.host.submit("kernels 1 0 200000");
    server.host.ask(&format!("call cuEventRecord {event} 0"));
    server.host.ask(&format!("call cuStreamWaitEvent {side} {event}"));
    let Ran { correlation, start, end } = server.host.submit(&format!("copy 8 {side} 10"));
    assert!(start >= kernel.end);
    let copy = Message::Ran { work: Work::CopyToHost { bytes: 8 }, correlation, stream: side as u32, start, end };
    assert_eq!(work_in(&shim.until_flushed(end)), [ran(Work::Kernel, kernel), copy]);
}

#[test]
fn a_kernel_that_never_ends_is_counted_as_lost_and_the_watermark_moves_on() {
    let (mut server, mut shim) = Server::tracing(&[]);
    let side = server.host.ask("stream");
    let endless = server.host.submit(&format!("thread kernels 1 {side} 3600000000"));
    let mut dropped = 0;
    shim.until(|message| {
        if let Message::Dropped(records) = message {
            dropped += records;
        } else if let Message::Flushed(_) = message {
            server.host.submit("copy 8 0 1");
        }
        matches!(message, Message::Flushed(through) if *through > endless.start)
    });
    assert_eq!(dropped, 1);
    server.assert_is_traced_by(&mut shim);
}
