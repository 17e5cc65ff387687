//! The agent's metrics page, as a real Prometheus and its promtool take it.

use std::io::{Seek, Write};
use std::process::Command;

use serde_json::Value;
use tokenprobe_tests::client::Reply;
use tokenprobe_tests::programs::Server;
use tokenprobe_tests::programs::llama::{concurrently, story};
use tokenprobe_tests::programs::prometheus::Prometheus;
use tokenprobe_tests::{Agent, eventually, http};

use crate::{llama_server, trace};

/// An agent that has seen three streams, and the server that it still traces.
fn agent_with_traffic(args: &[&str]) -> (Server, Agent, Vec<Reply>) {
    let server = llama_server();
    let agent = trace(&server, args);
    let replies = concurrently(server.port, &[story(0, 8), story(1, 10), story(2, 12)]).unwrap();
    eventually("the requests to be counted", || agent.metric("tokenprobe_requests_total", &[]).filter(|&n| n == 3.0));
    (server, agent, replies)
}

/// Whether `promtool check metrics` passes, and its complaints.
fn check_metrics(text: &str) -> (bool, String) {
    let mut page = tempfile::tempfile().unwrap();
    page.write_all(text.as_bytes()).and_then(|()| page.rewind()).unwrap();
    let promtool = Prometheus::install().unwrap().promtool;
    let verdict = Command::new(promtool).args(["check", "metrics"]).stdin(page).output().unwrap();
    (verdict.status.success(), String::from_utf8(verdict.stderr).unwrap())
}

#[test]
fn promtool_finds_no_fault_in_the_page_but_the_colon_in_sglangs_names() {
    let (_server, agent, _) = agent_with_traffic(&["--engine-metrics", "--metrics-compat", "sglang"]);
    let page = eventually("the engine's figures", || Some(agent.metrics()).filter(|it| it.contains("\"engine\"")));

    let native: String = page.split_inclusive('\n').filter(|line| !line.contains("sglang:")).collect();
    assert_eq!(check_metrics(&native), (true, String::new()));

    let names = page.lines().filter_map(|line| line.strip_prefix("# TYPE sglang:")?.split(' ').next());
    let colons: String = names.map(|name| format!("sglang:{name} metric names should not contain ':'\n")).collect();
    assert!(colons.contains("num_queue_reqs"), "{page}");
    assert_eq!(check_metrics(&page).1, colons);
}

#[test]
fn prometheus_scrapes_the_histograms_and_answers_quantiles_from_them() {
    let (_server, agent, replies) = agent_with_traffic(&["--metrics-compat", "sglang"]);
    let requests = agent.wait_for_requests(replies.len());
    let data = tempfile::tempdir().unwrap();
    let prometheus = Prometheus::install().unwrap().scrape(agent.metrics_port, &data).unwrap();
    let query = |expression: &str| query(&prometheus, expression);
    assert_eq!(eventually("the first scrape", || query("up")), 1.0);

    let gaps = replies.iter().flat_map(Reply::gaps).count();
    assert_eq!(query("sum(tokenprobe_time_between_tokens_seconds_count)"), Some(gaps as f64));
    assert_eq!(query("sum(sglang:inter_token_latency_seconds_count)"), Some(gaps as f64));
    for (histogram, figure) in [
        ("sglang:e2e_request_latency_seconds", "duration_s"),
        ("gen_ai_server_time_to_first_token_seconds", "ttft_s"),
        ("gen_ai_server_time_per_output_token_seconds", "tpot_s"),
        ("gen_ai_server_request_duration_seconds", "duration_s"),
    ] {
        let mut values: Vec<_> = requests.iter().map(|request| request[figure].as_f64().unwrap()).collect();
        values.sort_by(f64::total_cmp);
        assert_eq!(query(&format!("sum({histogram}_count)")), Some(3.0), "{histogram}");
        let sum = query(&format!("sum({histogram}_sum)")).unwrap();
        assert!((sum - values.iter().sum::<f64>()).abs() < 1e-5, "{histogram} adds {values:?} up to {sum}");
        // A quantile is known only to within its bucket.
        let median = query(&format!("histogram_quantile(0.5, sum by (le) ({histogram}_bucket))")).unwrap();
        assert!((0.4..2.5).contains(&(median / values[1])), "{histogram} has the median {median} for {values:?}");
    }
}

/// The first sample of an instant query.
fn query(prometheus: &Server, expression: &str) -> Option<f64> {
    let path = format!("/api/v1/query?query={}", expression.replace(' ', "+"));
    let (status, page) = http::get(prometheus.port, &path).unwrap();
    assert_eq!(status, 200, "{page}");
    serde_json::from_str::<Value>(&page).unwrap()["data"]["result"][0]["value"][1].as_str()?.parse().ok()
}
