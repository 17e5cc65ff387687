//! `--metrics-compat sglang`, against a page of SGLang's own.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use crate::metrics::assert_samples;
use crate::replay::Replay;
use crate::script::{MS, Stream};

const SGLANGS_OWN: &str = include_str!("../fixtures/engine-metrics/sglang.txt");

/// One request of each kind.
fn page() -> String {
    let usage = json!({"input": 30, "cached_input": 6, "output": 11, "speculation": {"steps": 5, "accepted": 5}});
    let streams = [
        Stream { usage: Some(usage), structured: true, ..Stream::new(1) },
        Stream { outcome: "aborted", ..Stream::new(2) },
        Stream { whole_at: Some(4000 * MS), token_times: Vec::new(), ..Stream::with_usage(3) },
        Stream { tokens_in_each: Some(5), ..Stream::new(5) },
    ];
    Replay::of(&streams).env("TOKENPROBE_METRICS_COMPAT", "SGLang").metrics_page()
}

/// For each name, its type, the names of its labels, and its bounds as they are spelt.
fn shapes(page: &str) -> BTreeMap<&str, BTreeSet<&str>> {
    let mut shapes = BTreeMap::<_, BTreeSet<_>>::new();
    for line in page.lines() {
        if let Some((name, kind)) = line.strip_prefix("# TYPE sglang:").and_then(|rest| rest.split_once(' ')) {
            shapes.entry(name).or_default().insert(kind);
        } else if let Some((name, rest)) = line.strip_prefix("sglang:").and_then(|rest| rest.split_once('{')) {
            let labels = rest.split('}').next().unwrap().split(',');
            let labels =
                labels.map(|label| if label.starts_with("le=") { label } else { label.split('=').next().unwrap() });
            shapes.entry(name).or_default().extend(labels.filter(|label| !["server_port", "source"].contains(label)));
        }
    }
    shapes
}

#[test]
fn names_types_labels_and_buckets_are_sglangs_own() {
    let page = page();
    let (ours, theirs) = (shapes(&page), shapes(SGLANGS_OWN));
    for (name, shape) in &ours {
        assert_eq!(Some(shape), theirs.get(name), "{name}");
    }
    // All of the 21 but the six that only an engine knows.
    assert_eq!(page.matches("# TYPE sglang:").count(), 15, "{page}");
}

#[test]
fn values_are_those_of_the_native_names() {
    let expected = [
        ("sglang:time_to_first_token_seconds_sum", r#"is_streaming="true",model_name="smollm2""#, 0.6),
        ("sglang:time_to_first_token_seconds_bucket", r#"le="0.1""#, 0.0),
        ("sglang:time_to_first_token_seconds_bucket", r#"le="1.0""#, 3.0),
        ("sglang:e2e_request_latency_seconds_sum", r#"is_streaming="true""#, 0.903),
        ("sglang:e2e_request_latency_seconds_sum", r#"is_streaming="false""#, 1.001),
        ("sglang:inter_token_latency_seconds_bucket", r#"le="0.002""#, 50.0),
        ("sglang:inter_token_latency_seconds_count", "", 70.0),
        ("sglang:num_requests_total", "", 4.0),
        ("sglang:num_aborted_requests_total", "", 1.0),
        ("sglang:num_so_requests_total", "", 1.0),
        ("tokenprobe_requests_structured_output_total", "", 1.0),
        ("sglang:prompt_tokens_total", "", 60.0),
        ("sglang:generation_tokens_total", r#"source="reported""#, 77.0),
        ("sglang:generation_tokens_total", r#"source="events""#, 11.0),
        ("sglang:cached_tokens_total", r#"cache_source="total""#, 14.0),
        ("sglang:cache_hit_rate", r#"source="reported""#, 0.233333),
        ("sglang:spec_accept_length", "", 2.0),
        ("sglang:num_running_reqs", r#"source="wire""#, 0.0),
    ];
    assert_samples(&page(), &expected);
}

#[test]
fn without_a_page_the_flag_is_refused() {
    Replay::of(&[]).flag("--metrics-compat", "sglang").run().failed("add --metrics-addr");
}
