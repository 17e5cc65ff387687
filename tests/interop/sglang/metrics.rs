//! The agent's figures under SGLang's names, against those on SGLang's own page.

use tokenprobe_tests::programs::llama::{concurrently, story};
use tokenprobe_tests::programs::sglang::Sglang;
use tokenprobe_tests::{eventually, http};

use crate::trace;

const TOTALS: [&str; 6] = [
    "num_requests_total",
    "prompt_tokens_total",
    "generation_tokens_total",
    "cached_tokens_total",
    "e2e_request_latency_seconds_count",
    "time_to_first_token_seconds_count",
];
const GAUGES: [&str; 7] = [
    "num_running_reqs",
    "num_queue_reqs",
    "num_used_tokens",
    "token_usage",
    "cache_hit_rate",
    "num_grammar_queue_reqs",
    "num_prefill_bootstrap_queue_reqs",
];

fn sum(page: &str, name: &str) -> Option<f64> {
    let samples = page.lines().filter(|line| line.starts_with(&format!("sglang:{name}{{")));
    samples.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).reduce(|sum, value| sum + value)
}

#[test]
fn counts_and_gauges_equal_the_servers_own() {
    let server = Sglang::install().unwrap().start(&[]).unwrap();
    let agent = trace(&server, &["--engine-metrics", "--metrics-compat", "sglang"]);
    let own_page = || http::get(server.port, "/metrics").unwrap().1;
    let before = own_page();
    // The second round finds its prompts in the cache.
    for _ in 0..2 {
        concurrently(server.port, &[story(0, 12), story(1, 16), story(2, 20)]).unwrap();
    }
    eventually("the requests to be counted", || sum(&agent.metrics(), "num_requests_total").filter(|&n| n == 6.0));

    let (ours, theirs) = eventually("the gauges to agree", || {
        let (ours, theirs) = (agent.metrics(), own_page());
        GAUGES
            .iter()
            .all(|name| sum(&ours, name).is_some_and(|it| Some(it) == sum(&theirs, name)))
            .then_some((ours, theirs))
    });
    let growth = |name| sum(&theirs, name).unwrap() - sum(&before, name).unwrap_or(0.0);
    for name in TOTALS {
        assert_eq!(sum(&ours, name), Some(growth(name)), "{name}");
    }
    for name in
        ["time_to_first_token_seconds_sum", "inter_token_latency_seconds_sum", "e2e_request_latency_seconds_sum"]
    {
        println!("{name}: {:.3} by the agent, {:.3} by SGLang", sum(&ours, name).unwrap(), growth(name));
    }
}
