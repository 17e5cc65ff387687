//! What holds for any split, any disorder and any damage of the recorded traffic. A failure names its seed.

use std::time::Duration;

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use tokenprobe_analysis::event::Outcome;
use tokenprobe_analysis::report::Request;

use crate::captures::{Call, Direction, calls, names, play};
use crate::probe::Probe;

fn for_each_case(seeds: u64, check: impl Fn(&str, &[Call], &[Request], &mut SmallRng)) {
    for (place, name) in (0..).zip(names()) {
        let (calls, undisturbed) = (calls(&name), play(&name).requests);
        for seed in place * seeds..(place + 1) * seeds {
            check(&format!("{name}, seed {seed}"), &calls, &undisturbed, &mut SmallRng::seed_from_u64(seed));
        }
    }
}

/// Damage to these can hide that they run no model, which gives a record where there was none.
fn only_looks_like_inference(case: &str) -> bool {
    case.starts_with("ollama/native_load_only") || case.starts_with("ollama/native_create")
}

fn split<'a>(mut bytes: &'a [u8], longest: usize, random: &mut SmallRng) -> Vec<&'a [u8]> {
    let mut pieces = Vec::new();
    while pieces.is_empty() || !bytes.is_empty() {
        pieces.extend(bytes.split_off(..random.random_range(1..=longest).min(bytes.len())));
    }
    pieces
}

#[test]
fn any_split_of_the_same_bytes_gives_the_same_request() {
    for_each_case(8, |case, calls, undisturbed, random| {
        let (mut probe, longest) = (Probe::new(), *[1, 5, 40, 400].choose(random).unwrap());
        for call in calls {
            probe.at(call.millis());
            split(call.data.as_bytes(), longest, random).iter().for_each(|piece| call.play(&mut probe, piece));
        }
        assert_eq!((&*probe.requests, &probe.faults), (undisturbed, &vec![]), "{case}");
    });
}

#[test]
fn timestamps_out_of_order_never_give_an_absurd_figure() {
    for_each_case(8, |case, calls, undisturbed, random| {
        let (mut probe, span) = (Probe::new(), *[2.0, 200.0, 20_000.0].choose(random).unwrap());
        for call in calls {
            let (bytes, arrived) = (call.data.as_bytes(), call.millis() + random.random_range(0.0..span));
            probe.at(call.millis() + random.random_range(0.0..span));
            match call.dir {
                Direction::Request => _ = probe.read_part(bytes, bytes.len(), Some(arrived)),
                _ => call.play(&mut probe, bytes),
            }
        }
        assert_eq!(probe.requests.len(), undisturbed.len(), "{case}");
        let whole_run = Duration::from_secs_f64((calls.last().unwrap().millis() + span) / 1e3);
        assert!(probe.gaps.iter().all(|(gap, _)| *gap <= whole_run), "{case}");
        for (request, right) in probe.requests.iter().zip(undisturbed) {
            assert_eq!((request.outcome, request.output_tokens), (right.outcome, right.output_tokens), "{case}");
            let in_order = [request.ttft, request.time_to_first_answer, request.time_to_last_token, request.duration];
            assert!(in_order.into_iter().flatten().chain([whole_run]).is_sorted(), "{case}: {request:#?}");
            assert!(request.tpot <= request.duration && request.tbt.map(|tbt| tbt.max) <= request.duration, "{case}");
        }
    });
}

#[test]
fn holes_never_give_a_wrong_figure_and_the_next_request_is_right() {
    for_each_case(40, |case, calls, undisturbed, random| {
        let (mut probe, share) = (Probe::new(), *[0.02, 0.1, 0.5].choose(random).unwrap());
        // A hole at the very start of a direction shows only if its origin is known.
        probe.read("").write("");
        for call in calls.iter().filter(|call| call.dir != Direction::Close) {
            for piece in split(call.data.as_bytes(), 600, random) {
                let copied = &piece[..random.random_range(0..piece.len())];
                probe.at(call.millis());
                match (call.dir, random.random_bool(share), random.random()) {
                    (_, false, _) => call.play(&mut probe, piece),
                    (Direction::Request, _, true) => _ = probe.miss_read(piece),
                    (Direction::Request, _, false) => _ = probe.read_part(copied, piece.len(), None),
                    (_, _, true) => _ = probe.miss_write(piece),
                    (_, _, false) => _ = probe.write_part(copied, piece.len()),
                }
            }
        }
        // These clients left in mid-stream, so their connections have no next request.
        if case.contains("abort") {
            probe.write("").at(calls.last().unwrap().millis()).close().open();
        }
        probe.assert_next_request_is_right();

        for request in probe.requests.iter().rev().skip(1).filter(|_| !only_looks_like_inference(case)) {
            let right = undisturbed.iter().find(|right| right.start == request.start).expect(case);
            if request.outcome == Outcome::Incomplete {
                assert!(request.ttft.is_none() || request.ttft == right.ttft, "{case}");
                assert_eq!((request.tpot, request.tbt, request.output_tokens), (None, None, None), "{case}");
                assert!(!probe.faults.is_empty(), "{case}");
            } else {
                let figures = |it: &Request| (it.outcome, it.ttft, it.tpot, it.tbt, it.input_tokens, it.output_tokens);
                assert_eq!(figures(request), figures(right), "{case}");
            }
        }
    });
}

#[test]
fn garbage_anywhere_ends_every_request_and_harms_no_other_connection() {
    for_each_case(20, |case, calls, undisturbed, random| {
        let mut probe = Probe::new();
        for call in calls {
            let mut bytes = call.data.clone().into_bytes();
            if !bytes.is_empty() && random.random_bool(0.2) {
                let place = random.random_range(0..bytes.len());
                bytes[place] =
                    *[random.random(), b'"', b'\\', b'{', b']', b':', b',', b'\n', b'9'].choose(random).unwrap();
            }
            call.play(probe.at(call.millis()), &bytes);
        }
        let most = undisturbed.len() + usize::from(only_looks_like_inference(case));
        assert!(probe.is_idle() && probe.requests.len() <= most, "{case}");
        probe.open().assert_next_request_is_right();
    });
}

#[test]
fn garbage_between_writes_never_gives_ok_with_a_wrong_figure() {
    for_each_case(10, |case, calls, undisturbed, random| {
        let (mut probe, place) = (Probe::new(), random.random_range(0..calls.len()));
        let garbage: Vec<u8> = (0..random.random_range(1..200)).map(|_| random.random()).collect();
        for (index, call) in calls.iter().enumerate().filter(|(_, call)| call.dir != Direction::Close) {
            probe.at(call.millis());
            if index == place {
                call.play(&mut probe, &garbage);
            }
            call.play(&mut probe, call.data.as_bytes());
        }
        for request in probe.close().requests.iter().filter(|request| request.outcome == Outcome::Ok) {
            let figures = |it: &Request| (it.start, it.outcome, it.ttft, it.tpot, it.input_tokens, it.output_tokens);
            assert!(undisturbed.iter().any(|right| figures(right) == figures(request)), "{case}");
        }
    });
}
