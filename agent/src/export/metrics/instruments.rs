//! The name, unit and buckets of every instrument. docs/metrics.md lists them for users.

use opentelemetry::KeyValue;
use opentelemetry::metrics::{Counter, Histogram, Meter};
use procfs::WithCurrentSystemInfo;

use crate::losses::Losses;

/// For waits that a prompt's length or a queue decides.
const WAITS: &[f64] = &[
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.25, 0.35, 0.5, 0.75, 1.0, 1.5, 2.5, 3.5, 5.0, 7.5, 10.0,
    15.0, 20.0, 30.0, 45.0, 60.0, 120.0, 300.0, 600.0, 1800.0,
];

/// For the time of one token, and finest where decode steps lie.
const GAPS: &[f64] = &[
    0.001, 0.002, 0.004, 0.006, 0.008, 0.01, 0.0125, 0.015, 0.02, 0.025, 0.03, 0.04, 0.05, 0.06, 0.075, 0.1, 0.15, 0.2,
    0.3, 0.4, 0.5, 0.75, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0,
];

const BATCH_SIZES: &[f64] = &[1.0, 2.0, 4.0, 8.0, 16.0, 24.0, 32.0, 48.0, 64.0, 96.0, 128.0, 256.0, 512.0, 1024.0];

pub(super) struct Instruments {
    pub(super) duration: Histogram<f64>,
    pub(super) ok_ttft: Histogram<f64>,
    pub(super) ok_tpot: Histogram<f64>,
    pub(super) ttft: Histogram<f64>,
    pub(super) between_tokens: Histogram<f64>,
    pub(super) between_chunks: Histogram<f64>,
    pub(super) socket_wait: Histogram<f64>,
    pub(super) step_duration: Histogram<f64>,
    pub(super) batch_size: Histogram<f64>,
    pub(super) requests: Counter<u64>,
    pub(super) structured: Counter<u64>,
    pub(super) stalls: Counter<u64>,
    // Floats, because a server can report any number and the SDK adds integers unchecked.
    pub(super) input_tokens: Counter<f64>,
    pub(super) output_tokens: Counter<f64>,
    pub(super) cached_tokens: Counter<f64>,
    pub(super) gap_time: Counter<f64>,
    pub(super) gpu_busy: Counter<f64>,
    pub(super) gpu_share: Counter<f64>,
    pub(super) gpu_energy: Counter<f64>,
}

impl Instruments {
    pub(super) fn new(meter: &Meter) -> Self {
        let histogram = |name, unit, buckets: &[f64], about| {
            meter.f64_histogram(name).with_unit(unit).with_boundaries(buckets.to_vec()).with_description(about).build()
        };
        let wait = |name, about| histogram(name, "s", WAITS, about);
        let gap = |name, about| histogram(name, "s", GAPS, about);
        let count = |name, unit, about| meter.u64_counter(name).with_unit(unit).with_description(about).build();
        let sum = |name, unit, about| meter.f64_counter(name).with_unit(unit).with_description(about).build();
        Self {
            duration: wait("gen_ai.server.request.duration", "Time from a request's arrival to its end"),
            ok_ttft: wait("gen_ai.server.time_to_first_token", "Time to the first token of requests that ended ok"),
            ok_tpot: gap("gen_ai.server.time_per_output_token", "Mean time per token of requests that ended ok"),
            ttft: wait("tokenprobe.time_to_first_token", "Time to the first token, whatever the outcome"),
            between_tokens: gap("tokenprobe.time_between_tokens", "Each gap, shared among the tokens that end it"),
            between_chunks: gap("tokenprobe.time_between_chunks", "Time between the token events of a choice"),
            socket_wait: gap("tokenprobe.socket_wait", "Time that a request sat in its socket, unread"),
            step_duration: gap("tokenprobe.step.duration", "Duration of an engine's steps"),
            batch_size: histogram("tokenprobe.step.batch_size", "{stream}", BATCH_SIZES, "Streams served by a step"),
            requests: count("tokenprobe.requests", "{request}", "Finished requests"),
            structured: count("tokenprobe.requests.structured_output", "{request}", "Requests for structured output"),
            stalls: count("tokenprobe.stalls", "{stall}", "Gaps far longer than their request's median"),
            input_tokens: sum("tokenprobe.tokens.input", "{token}", "Input tokens, cached ones included"),
            output_tokens: sum("tokenprobe.tokens.output", "{token}", "Output tokens, reasoning included"),
            cached_tokens: sum("tokenprobe.tokens.cached", "{token}", "Input tokens that came from a cache"),
            gap_time: sum("tokenprobe.gap.time", "s", "Time that requests waited for tokens, by where it went"),
            gpu_busy: sum("tokenprobe.gpu.busy", "s", "Time that a GPU ran the server's steps, from CUPTI"),
            gpu_share: sum("tokenprobe.gpu.share", "s", "Finished requests' share of GPU time"),
            gpu_energy: sum("tokenprobe.gpu.energy", "J", "Finished requests' share of GPU energy"),
        }
    }
}

/// Instruments that are read whenever metrics are collected.
pub(super) fn observe_agent(meter: &Meter, losses: Losses) {
    meter
        .u64_observable_counter("tokenprobe.agent.losses")
        .with_description("What the agent gave up, by stage and reason")
        .with_callback(move |counter| {
            for (stage, reason, total) in losses.totals() {
                counter.observe(total, &[KeyValue::new("stage", <&str>::from(stage)), KeyValue::new("reason", reason)]);
            }
        })
        .build();
    meter
        .u64_observable_gauge("tokenprobe.agent.memory.resident")
        .with_unit("By")
        .with_description("The agent's resident memory")
        .with_callback(|gauge| {
            if let Ok(stat) = procfs::process::Process::myself().and_then(|agent| agent.stat()) {
                gauge.observe(stat.rss_bytes().get(), &[]);
            }
        })
        .build();
}
