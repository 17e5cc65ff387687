//! Traffic recorded from real servers, and in the folders that end in `-written`, written from their source.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use tokenprobe_analysis::event::Operation;
use tokenprobe_analysis::report::{Count, CountSource, Request};

use crate::probe::{Probe, millis};

#[derive(Clone, Deserialize)]
pub(crate) struct Call {
    pub(crate) t_us: u32,
    pub(crate) dir: Direction,
    #[serde(default)]
    pub(crate) data: String,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Direction {
    Request,
    Response,
    Close,
}

impl Call {
    pub(crate) fn millis(&self) -> f64 {
        f64::from(self.t_us) / 1e3
    }

    /// Plays `bytes` in this call's direction.
    pub(crate) fn play(&self, probe: &mut Probe, bytes: &[u8]) {
        match self.dir {
            Direction::Request => probe.read(bytes),
            Direction::Response => probe.write(bytes),
            Direction::Close => probe.close(),
        };
    }
}

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/captures")
}

pub(crate) fn names() -> Vec<String> {
    let servers = fs::read_dir(folder()).unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_dir());
    let files = servers.flat_map(|server| fs::read_dir(server).unwrap()).map(|entry| entry.unwrap().path());
    let mut names: Vec<_> =
        files.map(|file| file.with_extension("").strip_prefix(folder()).unwrap().display().to_string()).collect();
    names.sort();
    names
}

/// The calls that the server took part in.
pub(crate) fn calls(name: &str) -> Vec<Call> {
    let text = fs::read_to_string(folder().join(name).with_extension("jsonl")).unwrap();
    let mut calls: Vec<Call> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    if name == "llama-server/keepalive_two" {
        calls.remove(calls.iter().rposition(|call| call.dir == Direction::Request).unwrap());
    }
    calls
}

pub(crate) fn play(name: &str) -> Probe {
    let mut probe = Probe::new();
    for call in calls(name) {
        call.play(probe.at(call.millis()), call.data.as_bytes());
    }
    probe
}

#[track_caller]
fn assert_matches(request: &Request, row: &[&str]) {
    let count = |count: Option<Count>| match count {
        None => "-".to_owned(),
        Some(Count { tokens, source: CountSource::Events }) => format!("~{tokens}"),
        Some(Count { tokens, .. }) => tokens.to_string(),
    };
    let facts = [
        request.http_status.unwrap().to_string(),
        <&str>::from(request.outcome).to_owned(),
        count(request.input_tokens),
        count(request.output_tokens),
        request.token_events.to_string(),
    ];
    assert_eq!(facts, row[1..6], "{}", row[0]);
    for (time, expected) in [request.ttft, request.tpot, request.duration].map(millis).into_iter().zip(&row[6..]) {
        let agrees =
            time.map_or(*expected == "-", |time| expected.parse().is_ok_and(|it: f64| (it - time).abs() < 0.051));
        assert!(agrees, "{}: {time:?} is not {expected}", row[0]);
    }
}

#[test]
fn every_capture_gives_its_expected_figures_and_no_fault() {
    let table = fs::read_to_string(folder().join("expected.txt")).unwrap();
    let rows: Vec<Vec<&str>> =
        table.lines().filter(|line| !line.starts_with('#')).map(|line| line.split_whitespace().collect()).collect();
    let mut checked = 0;
    for name in names() {
        let probe = play(&name);
        let expected: Vec<_> = rows.iter().filter(|row| row[0] == name).collect();
        assert_eq!((probe.requests.len(), &probe.faults), (expected.len(), &vec![]), "{name}");
        for (request, row) in probe.requests.iter().zip(expected) {
            assert_matches(request, row);
            checked += 1;
        }
    }
    assert_eq!(checked, rows.len());
}

#[test]
fn every_reply_that_holds_output_names_its_provider_unless_nothing_shows_it() {
    let shows_nothing = |name: &str| {
        let is_bare = name.contains("/messages_") || (name.contains("/responses_") && !name.starts_with("vllm"));
        (is_bare && !name.starts_with("llama"))
            || ["tabby-written/chat_stream_upstream_error", "triton-written/chat_stream"].contains(&name)
    };
    for name in names() {
        let server = name.split(['/', '-']).next().unwrap();
        let server = Some(if server == "llama" { "llama.cpp" } else { server }).filter(|_| !shows_nothing(&name));
        for request in play(&name).requests.iter().filter(|request| request.output_tokens.is_some()) {
            assert_eq!(request.series.provider.as_deref(), server, "{name}");
        }
    }
}

#[test]
fn every_recorded_reply_on_a_standard_route_names_its_model_and_id() {
    for name in names().iter().filter(|name| !name.contains("-written/")) {
        for request in play(name).requests.iter().filter(|it| it.output_tokens.is_some()) {
            let is_named = request.series.response_model.is_some() && request.response_id.is_some();
            assert!(is_named || !request.head.route.starts_with("/v1/"), "{name}");
        }
    }
}

#[test]
fn a_reply_with_no_evidence_names_no_provider() {
    assert_eq!(play("vllm/error_400").request().series.provider, None);
    assert_eq!(play("llama-server/error_400").request().series.provider.as_deref(), Some("llama.cpp"));
}

#[test]
fn the_model_is_the_one_that_answered() {
    let series = play("llama-server/error_unknown_model").request().series.clone();
    assert_eq!(series.model(), Some("smollm2"));
    assert_ne!(series.request_model, series.response_model);
    assert_eq!(play("vllm/error_unknown_model").request().series.model(), series.request_model.as_deref());
}

#[test]
fn a_request_keeps_its_route_parameters_and_finish_reasons() {
    let probe = play("vllm/n2_stream");
    let Request { head, parameters, finish_reasons, .. } = probe.request();
    assert_eq!((&*head.route, head.operation, head.server_port), ("/v1/chat/completions", Operation::Chat, 8000));
    assert_eq!((parameters.max_tokens, parameters.choices, parameters.temperature), (Some(8), Some(2), Some(0.8)));
    assert_eq!(finish_reasons, &["length".into(), "length".into()]);
    assert_eq!(play("sglang/n2_nonstream").request().finish_reasons, *finish_reasons);
    assert_eq!(play("ollama/completions_stream").request().head.operation, Operation::TextCompletion);
    assert_eq!(play("ollama/embeddings").request().head.operation, Operation::Embeddings);
}

#[test]
fn gaps_are_taken_within_each_choice() {
    for name in ["llama-server/n2_stream", "sglang/n2_stream", "vllm/n2_stream"] {
        let probe = play(name);
        assert_eq!((probe.ttfts.len(), probe.gaps.len(), probe.request().tbt.unwrap().count), (1, 14, 14), "{name}");
        assert!(probe.gaps.iter().all(|(gap, _)| gap.as_millis() > 10), "{name}");
    }
}

#[test]
fn cached_tokens_come_from_usage_or_timings() {
    assert_eq!(play("llama-server/chat_stream_usage").request().cached_input_tokens, Some(38));
    assert_eq!(play("llama-server/eos_early_no_usage").request().cached_input_tokens, Some(67));
    assert_eq!(play("vllm/chat_stream_usage").request().cached_input_tokens, None);
}

#[test]
fn only_running_usage_makes_the_time_between_tokens_reported() {
    assert_eq!(play("vllm/chat_stream_continuous_usage").request().tbt.unwrap().source, CountSource::Reported);
    assert_eq!(play("vllm-interval4/chat_stream_usage").request().tbt.unwrap().source, CountSource::Events);
}

#[test]
fn health_checks_are_muted_and_give_no_event() {
    for name in names().iter().filter(|name| name.ends_with("/health") || name.ends_with("/metrics_404")) {
        let probe = play(name);
        assert_eq!((probe.events.len(), probe.mutes.len()), (0, 1), "{name}");
    }
}
