//! Agents come, go and stall, and the server notices nothing.

use tokenprobe_tests::eventually;

use super::*;

#[test]
fn nothing_is_recorded_until_an_agent_wants_the_process() {
    let mut server = Server::loaded(&[]);
    server.init();
    let unseen = server.host.submit("kernels 100 0 1");
    assert_eq!(server.host.ask("cupti cuptiDoubleKinds"), 0);

    let socket = server.listen();
    drop(socket.accept());
    let kept_waiting = socket.accept();
    assert_eq!(server.host.ask("cupti cuptiDoubleKinds"), 0);
    drop(kept_waiting);

    let (mut shim, _) = socket.welcome();
    assert_eq!(work_in(&shim.until_flushed(unseen.end)), []);
    server.assert_is_traced_by(&mut shim);
    server.host.exit_cleanly();
}

#[test]
fn the_server_outlives_its_agent_and_is_traced_by_the_next() {
    let (mut server, shim) = Server::tracing(&[]);
    let watching = server.host.ask("cupti cuptiDoubleCallbacks");
    drop(shim);
    eventually("the launch callbacks to go", || {
        server.host.submit("copy 16 0 1");
        (server.host.ask("cupti cuptiDoubleCallbacks") < watching).then_some(())
    });
    // More than the pool holds, so buffers must still be coming back.
    server.host.submit("kernels 80000 0 0");

    let (mut shim, first) = server.listen().welcome();
    assert!(matches!(first, Message::Tracing { .. }), "{first:?}");
    server.assert_is_traced_by(&mut shim);
    server.host.exit_cleanly();
}

#[test]
fn an_agent_that_stops_reading_never_blocks_the_server_and_learns_what_it_missed() {
    const LAUNCHES: u64 = 100_000;
    let (mut server, mut shim) = Server::tracing(&[("TOKENPROBE_SHIM_LEVEL", "light")]);
    let last = server.host.submit(&format!("kernels {LAUNCHES} 0 0"));

    let (mut received, mut dropped) = (0, 0);
    for message in shim.until_flushed(last.end) {
        match message {
            Message::KernelSubmitted { .. } => received += 1,
            Message::Dropped(records) => dropped += records,
            _ => {}
        }
    }
    assert!(dropped > 0);
    assert_eq!(received + dropped, LAUNCHES);
    server.assert_is_traced_by(&mut shim);
    server.host.exit_cleanly();
}

#[test]
fn tracing_does_not_begin_in_the_middle_of_a_capture() {
    let mut server = Server::loaded(&[]);
    server.init();
    server.host.ask("call cuStreamBeginCapture_v2 0");
    let socket = server.listen();
    let mut shim = socket.accept();
    shim.answer();
    drop(shim);
    // It comes back only after it has read that welcome.
    let mut shim = socket.accept();
    assert_eq!(server.host.ask("cupti cuptiDoubleKinds"), 0);

    shim.answer();
    server.host.ask("end-capture 0");
    assert!(matches!(shim.message(), Message::Tracing { .. }));
}
