//! The pages of SGLang, vLLM and llama-server in files are real. Those written out here follow the engines' sources.

use std::time::Duration;

use super::*;

macro_rules! recorded {
    ($server:literal) => {
        include_str!(concat!("../../../../tests/fixtures/engine-metrics/", $server, ".txt"))
    };
}

#[track_caller]
fn assert_reads(page: &str, expected: &[(Gauge, f64)]) {
    let found = Figures::default().read(&Page::parse(page), Timestamp::default());
    assert_eq!(found, expected.iter().copied().collect());
}

#[test]
fn sglang_gives_its_queues_and_no_accept_length_while_it_does_not_speculate() {
    let expected = [
        (Gauge::Running, 0.0),
        (Gauge::Waiting, 0.0),
        (Gauge::TokensInUse, 0.0),
        (Gauge::CacheUtilization, 0.0),
        (Gauge::CacheHitRatio, 0.9961977186311787),
        (Gauge::GrammarQueue, 0.0),
        (Gauge::PrefillPreallocQueue, 0.0),
        (Gauge::PrefillInflightQueue, 0.0),
        (Gauge::DecodePreallocQueue, 0.0),
        (Gauge::DecodeTransferQueue, 0.0),
    ];
    assert_reads(recorded!("sglang"), &expected);
    assert_eq!(Page::parse(recorded!("sglang")).model().as_deref(), Some("smollm2"));
}

#[test]
fn vllm_gives_its_hit_ratio_by_two_counters() {
    let expected = [
        (Gauge::Running, 0.0),
        (Gauge::Waiting, 0.0),
        (Gauge::CacheUtilization, 0.0),
        (Gauge::CacheHitRatio, 2176.0 / 7280.0),
    ];
    assert_reads(recorded!("vllm"), &expected);
}

#[test]
fn llama_server_and_tgi_give_only_their_requests() {
    assert_reads(recorded!("llama-server"), &[(Gauge::Running, 0.0), (Gauge::Waiting, 0.0)]);
    let tgi = "# TYPE tgi_queue_size gauge\ntgi_queue_size 3\n\ntgi_batch_current_size 8\ntgi_request_count 90\n";
    assert_reads(tgi, &[(Gauge::Running, 8.0), (Gauge::Waiting, 3.0)]);
}

#[test]
fn tensorrt_llm_gives_its_tokens_by_blocks() {
    let page = r#"
        trtllm_num_requests_running{engine_type="pytorch",model_name="m"} 4.0
        trtllm_num_requests_waiting{engine_type="pytorch",model_name="m"} 2.0
        trtllm_kv_cache_used_blocks{engine_type="pytorch",model_name="m"} 10.0
        trtllm_kv_cache_tokens_per_block{engine_type="pytorch",model_name="m"} 32.0
        trtllm_kv_cache_utilization{engine_type="pytorch",model_name="m"} 0.25
        trtllm_kv_cache_hit_rate{engine_type="pytorch",model_name="m"} 0.5
        trtllm_spec_decode_acceptance_length{engine_type="pytorch",model_name="m"} 2.5"#;
    let expected = [
        (Gauge::Running, 4.0),
        (Gauge::Waiting, 2.0),
        (Gauge::TokensInUse, 320.0),
        (Gauge::CacheUtilization, 0.25),
        (Gauge::CacheHitRatio, 0.5),
        (Gauge::AcceptLength, 2.5),
    ];
    assert_reads(page, &expected);
}

#[test]
fn replicas_add_up_and_ranks_and_priorities_count_once() {
    let page = r#"
        sglang:num_running_reqs{dp_rank="0",priority="",tp_rank="0"} 5
        sglang:num_running_reqs{dp_rank="0",priority="",tp_rank="1"} 5
        sglang:num_running_reqs{dp_rank="0",priority="7",tp_rank="0"} 9
        sglang:num_running_reqs{dp_rank="1",priority="",tp_rank="2"} 2
        vllm:kv_cache_usage_perc{engine="0"} 0.25
        vllm:kv_cache_usage_perc{engine="1"} 0.75"#;
    assert_reads(page, &[(Gauge::Running, 7.0), (Gauge::CacheUtilization, 0.5)]);
}

#[test]
fn spelling_changes_nothing_and_a_bad_line_costs_only_itself() {
    let page = "sglang:num_queue_reqs{ model_name = \"a} 9,\\\"\\n\u{1b}\", }\t1.2e1 1700000000000\r\n\
                sglang:num_running_reqs{model_name=\"cut\nsglang:num_used_tokens NaN\nsglang:token_usage 37\n\
                sglang:num_grammar_queue_reqs -1\nsglang_num_prefill_prealloc_queue_reqs 3";
    assert_reads(page, &[(Gauge::Waiting, 12.0), (Gauge::PrefillPreallocQueue, 3.0)]);
    assert_eq!(Page::parse(page).model().as_deref(), Some(r#"a} 9,"\n\u{1b}"#));
}

#[test]
fn ratio_of_counters_follows_their_growth_and_survives_their_reset() {
    let mut figures = Figures::default();
    let lengths = [(0, 0, 0), (100, 100, 100), (200, 400, 200), (300, 400, 200), (400, 5, 10)].map(|reading| {
        let (seconds, accepted, drafts) = reading;
        let page = format!(
            "vllm:spec_decode_num_accepted_tokens_total {accepted}\nvllm:spec_decode_num_drafts_total {drafts}"
        );
        let now = Timestamp::default() + Duration::from_secs(seconds);
        figures.read(&Page::parse(&page), now).get(&Gauge::AcceptLength).copied()
    });
    assert_eq!(lengths, [None, Some(2.0), Some(4.0), Some(4.0), Some(1.5)]);
}
