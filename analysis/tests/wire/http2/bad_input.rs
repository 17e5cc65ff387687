//! What is too large, too many or broken costs one connection's requests, and is counted.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tokenprobe_analysis::Fault;

use super::peers::*;
use crate::heap::measure;
use crate::memory::SMALL;
use crate::probe::Probe;
use crate::secrets::assert_keeps_the_secret;
use crate::traffic::*;

#[test]
fn broken_or_oversized_frames_are_counted_and_the_connection_is_picked_up_again() {
    let entry = [vec![0x40, 1, b'x'], integer(0, 7, 4000), vec![b'a'; 4000]].concat();
    let headers = |block: &[u8]| frame(HEADERS, END_HEADERS, 3, block);
    let cases = [
        (frame(DATA, 0, 3, vec![b'a'; 16_385]), Fault::LimitExceeded),
        (headers(&[entry, vec![0x80 | 62; 10_000]].concat()), Fault::LimitExceeded),
        (headers(&[0x83; 17]), Fault::LimitExceeded),
        (headers(&[integer(0x20, 5, 1 << 20), vec![0x83]].concat()), Fault::LimitExceeded),
        (
            [frame(HEADERS, 0, 3, [0x86]), frame(CONTINUATION, 0, 3, [0x86; 9000]).repeat(50)].concat(),
            Fault::LimitExceeded,
        ),
        (headers(&[0xff]), Fault::InvalidHttp),
        (headers(&[0x80 | 100]), Fault::InvalidHttp),
        (headers(&[0x40, 0x83, 0xff, 0xff, 0xff]), Fault::InvalidHttp),
        (frame(HEADERS, END_HEADERS | 0x8, 3, [9, 0x83]), Fault::InvalidHttp),
        (frame(DATA, 0x8, 3, [9, 0]), Fault::InvalidHttp),
        (frame(DATA, 0, 0, "a"), Fault::InvalidHttp),
        (frame(CONTINUATION, END_HEADERS, 3, ""), Fault::InvalidHttp),
        ([frame(HEADERS, 0, 3, [0x83]), ping()].concat(), Fault::InvalidHttp),
    ];
    for (case, (bytes, fault)) in cases.into_iter().enumerate() {
        for (is_read, outcome) in [(true, "ok"), (false, "incomplete")] {
            let (mut probe, mut peers) = Peers::connected();
            probe.begin(&mut peers, 1);
            let heap = measure(|| _ = if is_read { probe.read(&bytes) } else { probe.write(&bytes) });
            assert!(heap.peak < 2 * SMALL, "{case}: {}", heap.peak);
            assert_eq!((probe.write(ending(1)).outcomes(), &probe.faults), (vec![outcome], &vec![fault]), "{case}");
            probe.assert_next_stream_is_right(&mut peers);
        }
    }
}

#[test]
fn frame_may_be_as_large_as_the_receiver_has_allowed() {
    let (mut probe, mut peers) = Peers::connected();
    let body = format!(r#"{{"prompt":"{}","model":"m"}}"#, "a".repeat(1 << 20));
    probe.write(frame(SETTINGS, 0, 0, [0, 5, 0, 0x40, 0, 0])).read(peers.post_head(1, CHAT));
    probe.read(frame(DATA, END_STREAM, 1, body)).write(peers.stream_head(1)).write(ending(1));
    assert_eq!((probe.request().series.model(), &probe.faults), (Some("m"), &vec![]));
}

#[test]
fn streams_past_the_limit_are_not_followed() {
    let (mut probe, mut peers) = (Probe::without_analyzer(), Peers::default());
    probe.shake_hands();
    for stream in (1..2 * 4100).step_by(2) {
        probe.read(peers.client.headers(stream, END_STREAM, &[(":method", "POST"), (":path", CHAT)]));
    }
    assert_eq!(probe.faults, [Fault::LimitExceeded; 4]);
    assert!(probe.close().is_idle());
}

#[test]
fn endless_stream_holds_little_and_its_tokens_allocate_nothing() {
    let (mut probe, mut peers, token) = (Probe::without_analyzer(), Peers::default(), sse(1, TOKEN));
    probe.shake_hands().begin(&mut peers, 1).write(&token).write(&token);
    let heap = measure(|| (0..20_000).for_each(|_| probe.write(&token).events.clear()));
    assert_eq!(heap.allocations, 0);
}

#[test]
fn searches_and_header_blocks_of_all_connections_share_the_budget() {
    let (mut probe, block) = (Probe::new(), frame(HEADERS, 0, 1, [0x86; 16_000]));
    let heap = measure(|| (0..4000).for_each(|_| _ = probe.open().shake_hands().read(&block)));
    assert!(heap.peak < 40 << 20, "{}", heap.peak);
    assert!(probe.faults.len() > 1500 && probe.faults.iter().all(|fault| *fault == Fault::LimitExceeded));
    probe.open().assert_next_request_is_right();
}

#[test]
fn damage_anywhere_ends_every_request_and_lets_no_text_out() {
    for seed in 0..500 {
        let (mut random, (mut probe, mut peers)) = (SmallRng::seed_from_u64(seed), Peers::connected());
        let mut damaged = |mut bytes: Vec<u8>| {
            let place = random.random_range(0..4 * bytes.len());
            bytes.get_mut(place).into_iter().for_each(|byte| *byte = random.random());
            bytes
        };
        for stream in [1, 3, 5] {
            let fields =
                [(":method", "POST"), (":path", "/hunter2/v1/completions?hunter2"), ("authorization", "hunter2")];
            probe.read(damaged([peers.client.headers(stream, 0, &fields), data(stream, ASK_STREAM)].concat()));
            probe.write(damaged(peers.server.headers(stream, 0, &[(":status", "200"), ("server", "hunter2")])));
            probe.write(damaged(sse(stream, &delta(r#""content":"hunter2""#)))).write(damaged(ending(stream)));
        }
        assert!(probe.close().is_idle() && probe.requests.len() <= 3, "seed {seed}");
        assert_keeps_the_secret(&probe);
    }
}
