//! What SGLang, vLLM, TensorRT-LLM, TGI and llama.cpp call each figure. docs/metrics.md has the same as a table.

use std::collections::BTreeMap;

use tokenprobe_analysis::Timestamp;

use super::page::Page;
use crate::export::{Gauge, RecentRatio};

/// A metric's names in the various engines and their releases, with `_` for `:`.
type Names = &'static [&'static str];

const GAUGES: [(Gauge, Names); 11] = [
    (
        Gauge::Running,
        &[
            "sglang_num_running_reqs",
            "vllm_num_requests_running",
            "trtllm_num_requests_running",
            "tgi_batch_current_size",
            "llamacpp_requests_processing",
        ],
    ),
    (
        Gauge::Waiting,
        &[
            "sglang_num_queue_reqs",
            "vllm_num_requests_waiting",
            "trtllm_num_requests_waiting",
            "tgi_queue_size",
            "llamacpp_requests_deferred",
        ],
    ),
    (Gauge::TokensInUse, &["sglang_num_used_tokens", "llamacpp_kv_cache_tokens"]),
    (
        Gauge::CacheUtilization,
        &[
            "sglang_token_usage",
            "vllm_kv_cache_usage_perc",
            "vllm_gpu_cache_usage_perc",
            "trtllm_kv_cache_utilization",
            "llamacpp_kv_cache_usage_ratio",
        ],
    ),
    (Gauge::CacheHitRatio, &["sglang_cache_hit_rate", "trtllm_kv_cache_hit_rate"]),
    (Gauge::AcceptLength, &["sglang_spec_accept_length", "trtllm_spec_decode_acceptance_length"]),
    (Gauge::GrammarQueue, &["sglang_num_grammar_queue_reqs"]),
    (
        Gauge::PrefillPreallocQueue,
        &["sglang_num_prefill_bootstrap_queue_reqs", "sglang_num_prefill_prealloc_queue_reqs"],
    ),
    (Gauge::PrefillInflightQueue, &["sglang_num_prefill_inflight_queue_reqs"]),
    (Gauge::DecodePreallocQueue, &["sglang_num_decode_prealloc_queue_reqs"]),
    (Gauge::DecodeTransferQueue, &["sglang_num_decode_transfer_queue_reqs"]),
];

const USED_BLOCKS: Names = &["trtllm_kv_cache_used_blocks"];
const BLOCK_SIZE: Names = &["trtllm_kv_cache_tokens_per_block"];
const CACHE_HITS: Names = &["vllm_prefix_cache_hits_total", "vllm_gpu_prefix_cache_hits_total"];
const CACHE_QUERIES: Names = &["vllm_prefix_cache_queries_total", "vllm_gpu_prefix_cache_queries_total"];
const ACCEPTED: Names =
    &["vllm_spec_decode_num_accepted_tokens_total", "llamacpp_spec_decode_num_accepted_tokens_total"];
const DRAFTS: Names = &["vllm_spec_decode_num_drafts_total", "llamacpp_spec_decode_num_drafts_total"];

pub(super) fn is_wanted(name: &str) -> bool {
    let others = [USED_BLOCKS, BLOCK_SIZE, CACHE_HITS, CACHE_QUERIES, ACCEPTED, DRAFTS];
    GAUGES.iter().map(|&(_, names)| names).chain(others).any(|names| names.contains(&name))
}

/// Makes gauges of one server's successive pages.
#[derive(Default)]
pub(super) struct Figures {
    cache_hits: CounterRatio,
    accepted_drafts: CounterRatio,
}

impl Figures {
    pub(super) fn read(&mut self, page: &Page, now: Timestamp) -> BTreeMap<Gauge, f64> {
        let stated = GAUGES.map(|(gauge, names)| {
            let mut values = page.values(names);
            values.retain(|&value| is_possible(gauge, value));
            (gauge, gauge.combine(&values))
        });
        let sum = |names| page.values(names).into_iter().reduce(|sum, value| sum + value);
        let block_size = page.values(BLOCK_SIZE).first().copied();
        let derived = [
            (Gauge::TokensInUse, sum(USED_BLOCKS).zip(block_size).map(|(blocks, size)| blocks * size)),
            (Gauge::CacheHitRatio, self.cache_hits.read(sum(CACHE_HITS).zip(sum(CACHE_QUERIES)), now)),
            (Gauge::AcceptLength, self.accepted_drafts.read(sum(ACCEPTED).zip(sum(DRAFTS)), now).map(|it| 1.0 + it)),
        ];
        let known = derived.into_iter().chain(stated).filter_map(|(gauge, value)| Some((gauge, value?)));
        known.filter(|&(gauge, value)| is_possible(gauge, value)).collect()
    }
}

fn is_possible(gauge: Gauge, value: f64) -> bool {
    match gauge {
        Gauge::CacheUtilization | Gauge::CacheHitRatio => value <= 1.0,
        // SGLang says 0 when it does not speculate.
        Gauge::AcceptLength => (1.0..f64::INFINITY).contains(&value),
        _ => value.is_finite(),
    }
}

/// The ratio in which two counters have lately grown. At the first reading, that is since the server started.
#[derive(Default)]
struct CounterRatio {
    last: (f64, f64),
    growth: RecentRatio,
}

impl CounterRatio {
    fn read(&mut self, totals: Option<(f64, f64)>, now: Timestamp) -> Option<f64> {
        let (part, whole) = totals?;
        if part < self.last.0 || whole < self.last.1 {
            *self = Self::default();
        }
        // A page can be made between the two counters' updates, so the part's growth waits for the whole's.
        if whole > self.last.1 {
            self.growth.add(now, part - self.last.0, whole - self.last.1);
            self.last = (part, whole);
        }
        self.growth.get()
    }
}

#[cfg(test)]
mod tests;
