//! The model's name is the only text of a client's that reaches an output.

use std::collections::BTreeSet;

use crate::collector::{Collector, Protocol, attributes};
use crate::metrics::{assert_samples, sum};
use crate::replay::Replay;
use crate::script::Stream;

const HOSTILE: &str = "模型\"} 1\n\\\u{1b}[2J\u{9b}\u{7f}\r\u{202e}\u{e0001},le=\"1\"";
const AS_TEXT: &str = r#"模型"} 1\n\\u{1b}[2J\u{9b}\u{7f}\r\u{202e}\u{e0001},le="1""#;

fn named(id: u64, model: impl ToString) -> Stream {
    Stream { model: model.to_string(), ..Stream::new(id) }
}

fn compat_page(streams: &[Stream]) -> String {
    Replay::of(streams).flag("--metrics-compat", "sglang").metrics_page()
}

#[track_caller]
fn assert_is_plain(output: &str) {
    assert!(output.chars().all(|character| matches!(character, '\n' | ' '..='~' | '模' | '型')), "{output:?}");
}

#[test]
fn flood_of_names_is_bounded_and_leaves_room_for_the_real_one() {
    let refused = |id| Stream { model: format!("unknown-{id}"), ..Stream::refused(id) };
    let junk =
        |id| Stream { token_times: Stream::new(id).token_times[..2].to_vec(), ..named(id, format!("junk-{id}")) };
    // More names than a metric may have label sets.
    let streams: Vec<_> =
        (1..=50).map(refused).chain((51..=2150).map(junk)).chain((2151..=2160).map(Stream::new)).collect();
    let page = compat_page(&streams);

    for label in ["gen_ai_request_model=\"", "gen_ai_response_model=\"", "model_name=\""] {
        let names = page.split(label).skip(1).map(|rest| rest.split('"').next().unwrap());
        assert_eq!(names.collect::<BTreeSet<_>>().len(), 32 + ["smollm2", "_OTHER"].len(), "{label}");
    }
    assert!(!page.contains("unknown-") && !page.contains("otel_metric_overflow"));
    for counter in ["tokenprobe_requests_total", "sglang:num_requests_total"] {
        assert!(sum(&page, counter, "smollm2") >= Some(9.0), "{page}");
        assert_samples(&page, &[(counter, "", 2160.0)]);
    }
}

#[test]
fn name_stays_text_in_a_label_and_an_empty_one_is_no_label() {
    let page = compat_page(&[named(1, HOSTILE), named(2, "")]);
    let value = format!("=\"{}\"", AS_TEXT.replace('\\', r"\\").replace('"', "\\\""));
    let expected = [
        ("tokenprobe_requests_total", &*value, 1.0),
        ("tokenprobe_requests_running", &value, 0.0),
        ("sglang:num_running_reqs", &value, 0.0),
        ("sglang:inter_token_latency_seconds_count", &value, 10.0),
    ];
    assert_samples(&page, &expected);
    assert_is_plain(&page);
    assert!(!page.contains("model=\"\""));
}

#[test]
fn name_stays_text_on_the_terminal() {
    let shown = Replay::of(&[named(1, HOSTILE)]).run().succeeded().stdout;
    assert!(shown.contains(&format!("chat {AS_TEXT}")), "{shown}");
    assert_is_plain(&shown);
}

#[test]
fn name_is_kept_exactly_in_json_a_recording_and_attributes_and_steers_no_terminal() {
    let collector = Collector::start(Protocol::Http);
    let replay = collector.receive(Replay::of(&[named(1, HOSTILE)])).flag("--json", "-").flag("--record", "copy");
    let finished = replay.run().succeeded();
    let (recording, received) = (finished.file("copy"), collector.received());

    assert_is_plain(&[&*finished.stdout, &finished.log, &recording].concat());
    assert_eq!(finished.requests()[0]["model"], HOSTILE);
    assert_eq!(Replay::of_file(recording).flag("--json", "-").run().stdout, finished.stdout);
    assert_eq!(received.spans()[0].name, format!("chat {AS_TEXT}"));
    assert_eq!(attributes(&received.spans()[0].attributes)["gen_ai.request.model"], HOSTILE);
}
