//! What people see when no output is named.

use crate::recording::VERSION_1;
use crate::replay::Replay;
use crate::script::{Stream, prefill_stall};

#[test]
fn each_request_gets_a_line_and_the_run_a_summary_as_the_manual_shows() {
    let (_, section) = include_str!("../../docs/outputs.md").split_once("## Terminal").unwrap();
    let (documented, _) = section.split_once("```text\n").unwrap().1.split_once("```").unwrap();
    assert_eq!(Replay::of_file(VERSION_1).run().succeeded().stdout, documented);
}

#[test]
fn stalls_show_with_their_cause() {
    let shown = Replay::of(&prefill_stall()).run().succeeded().stdout;
    assert_eq!(shown.matches("worst stall 310 ms (prefill)\n").count(), 2, "{shown}");
    assert!(shown.contains("stalls    2 (2 prefill)\n"), "{shown}");
}

#[test]
fn closed_standard_output_is_one_message_and_a_count() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let streams: Vec<_> = (1..=1100).map(Stream::refused).collect();
    let finished = Replay::of(&streams).stdout(writer).run().failed("cannot write to standard output");
    assert_eq!(finished.lines_saying("export/terminal_write_failed 1101"), 1, "{}", finished.log);
}
