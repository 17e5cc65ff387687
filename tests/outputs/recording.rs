//! `--record` and the reading of recordings.

use serde_json::{Value, json};

use crate::replay::{Finished, Replay};
use crate::script::{END, HEADER, Stream, lines, text};

/// Scripted, with every kind of line. It stands for the files that users have kept, so it is never edited.
pub(crate) const VERSION_1: &str = include_str!("../fixtures/recordings/version-1.jsonl");

fn replay(recording: impl AsRef<[u8]>) -> Finished {
    Replay::of_file(recording).flag("--json", "-").run()
}

fn outcomes(finished: &Finished) -> Vec<Value> {
    finished.requests().iter().map(|request| request["outcome"].clone()).collect()
}

/// Three requests one after another, and the index of a line in the middle of the second one's tokens.
fn three_requests() -> (Vec<String>, usize) {
    let lines = lines(&[1, 2, 3].map(Stream::with_usage));
    let middle = lines.iter().position(|line| line.contains(r#""at":2250000000"#)).unwrap();
    (lines, middle)
}

#[test]
fn version_1_keeps_its_meaning() {
    let requests = replay(VERSION_1).succeeded().requests();
    for (field, expected) in [
        ("/outcome", json!(["ok", "ok", "aborted", "error", "incomplete"])),
        ("/operation", json!(["chat", "chat", "chat", "embeddings", "text_completion"])),
        ("/provider", json!(["vllm", "vllm", "sglang", null, "sglang"])),
        ("/http_status", json!([200, 200, 200, 400, 200])),
        ("/socket_wait_s", json!([0.002, 0.002, 0.002, 0.002, 0.002])),
        ("/ttft_s", json!([0.051, 0.20605, 0.029, null, 0.02])),
        ("/time_to_first_answer_s", json!([0.071, 0.20605, 0.029, null, 0.02])),
        ("/duration_s", json!([0.332, 0.23705, 0.095, 0.005, null])),
        ("/tbt_source", json!(["events", "reported", "events", null, null])),
        ("/input_tokens", json!([30, 2000, null, null, null])),
        ("/cached_input_tokens", json!([8, null, null, null, null])),
        ("/output_tokens", json!([10, 4, 4, null, null])),
        ("/reasoning_tokens", json!([2, null, null, null, null])),
        ("/steps/source", json!(["cupti", "cupti", "uprobes", null, null])),
        ("/steps/count", json!([10, 4, 4, null, null])),
        ("/steps/gpu_prefill_s", json!([0.238, 0.198, 0.018, null, null])),
        ("/steps/gpu_decode_s", json!([0.064, 0.024, 0.054, null, null])),
        ("/stalls/0/blamed_span_id", json!(["0000000000000002", null, null, null, null])),
    ] {
        let found: Value = requests.iter().map(|request| request.pointer(field).cloned()).collect();
        assert_eq!(found, expected, "{field}");
    }
    // The GPU drew 100 W for the 320 ms from the first step's start to the last one's end.
    let joules: f64 = requests.iter().filter_map(|request| request["steps"]["energy_j"].as_f64()).sum();
    assert!((joules - 32.0).abs() < 0.5, "{joules}");
}

/// Recorded from llama-server, and never edited either. The counts are those that its clients were told.
#[test]
fn version_1_of_a_real_run_keeps_its_meaning() {
    let requests = replay(include_str!("../fixtures/recordings/version-1-llama-server.jsonl")).succeeded().requests();
    let long_prompt = &requests[2]["span_id"];
    let worst_stall = |request: &Value| {
        let stalls = request["stalls"].as_array().unwrap().iter();
        let worst = stalls.max_by(|a, b| a["gap_s"].as_f64().partial_cmp(&b["gap_s"].as_f64()).unwrap());
        worst.map(|stall| stall["blamed_span_id"].clone())
    };
    let found =
        requests.iter().map(|it| json!([it["outcome"], it["input_tokens"], it["output_tokens"], worst_stall(it)]));
    assert_eq!(
        found.collect::<Value>(),
        json!([
            ["ok", 39, 32, long_prompt],
            ["ok", 38, 40, long_prompt],
            ["ok", 256, 8, null],
            ["aborted", null, 14, null]
        ])
    );
}

#[test]
fn recording_of_a_replay_replays_the_same_and_the_earlier_file_is_kept() {
    let first = Replay::of_file(VERSION_1).file("copy", "earlier").flag("--record", "copy").flag("--json", "-").run();
    let copy = first.file("copy");
    assert_eq!(first.file("copy.old"), "earlier");
    assert!(copy.starts_with(HEADER.trim_end_matches('}')) && copy.ends_with(&format!("{END}\n")));
    assert_eq!(replay(copy).succeeded().stdout, first.stdout);
}

#[test]
fn line_ends_byte_order_mark_and_blank_lines_change_nothing() {
    let clean = replay(VERSION_1).succeeded();
    for variant in [
        VERSION_1.replace('\n', "\r\n"),
        VERSION_1.replace('\n', " \n\n"),
        format!("\u{feff}{VERSION_1}"),
        VERSION_1.trim_end().to_owned(),
    ] {
        let finished = replay(variant).succeeded();
        assert_eq!((&finished.stdout, finished.log.lines().count()), (&clean.stdout, clean.log.lines().count()));
    }
}

#[test]
fn recording_that_was_cut_off_replays_up_to_the_cut_and_says_so() {
    let (lines, middle) = three_requests();
    let whole_lines = text(&lines[..middle]);
    for cut in [whole_lines.clone(), whole_lines + &lines[middle][..20]] {
        let finished = replay(cut).succeeded();
        assert_eq!(outcomes(&finished), ["ok", "incomplete"]);
        assert_eq!(finished.lines_saying("input is cut off at line"), 1);
    }
}

#[test]
fn request_with_a_hole_in_it_is_not_ok_and_later_ones_are() {
    let (mut lines, middle) = three_requests();
    lines.splice(middle..middle + 2, [r#"{"dropped":{"events":2}}"#.to_owned()]);
    let finished = replay(text(&lines)).succeeded();
    assert_eq!(outcomes(&finished), ["ok", "incomplete", "ok"]);
    assert_eq!(finished.requests()[1]["output_tokens"], Value::Null);
    assert_eq!(finished.lines_saying("input lacks 2 events"), 1);
}

#[test]
fn request_that_began_in_a_hole_gives_no_numbers() {
    let (mut lines, middle) = three_requests();
    let start = lines.iter().position(|line| line.contains(r#""at":2000000000"#)).unwrap();
    lines.splice(start..middle, [r#"{"dropped":{"events":9}}"#.to_owned()]);
    assert_eq!(outcomes(&replay(text(&lines)).succeeded()), ["ok", "ok"]);
}

#[test]
fn damaged_line_is_named_and_what_came_before_it_is_reported() {
    let (mut lines, middle) = three_requests();
    let number = middle + 1;
    for (damage, why) in [
        (r#"{"request":{"id":2,"#.to_owned(), format!("line {number} of input is damaged")),
        (r#"{"\u001b[2J":1}"#.to_owned(), r"unknown variant `\u{1b}[2J`".to_owned()),
        ("x".repeat(2 << 20), format!("line {number} of input is longer than 1 MiB")),
    ] {
        lines[middle] = damage;
        assert_eq!(outcomes(&replay(text(&lines)).failed(&why)), ["ok", "incomplete"]);
    }
}

#[test]
fn file_that_is_no_recording_gets_its_cause_named() {
    let json_lines = replay(VERSION_1).stdout;
    for (contents, why) in [
        (b"".as_slice(), "input is empty"),
        (b"\x1f\x8b\x08\x00", "input is not a tokenprobe recording"),
        (json_lines.as_bytes(), "input is not a tokenprobe recording"),
        (br#"{"format":"other","version":1}"#, "input is not a tokenprobe recording"),
        (br#"{"format":"tokenprobe-recording","version":2}"#, "version 2, and this release reads up to version 1"),
        (text(&[HEADER, END, HEADER].map(String::from)).as_bytes(), "line 3 of input follows its end line"),
    ] {
        assert_eq!(replay(contents).failed(why).stdout, "");
    }
}
