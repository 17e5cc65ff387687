//! The agent's figures against those of AIPerf, a client that others wrote.

use tokenprobe_tests::programs::aiperf::Aiperf;
use tokenprobe_tests::programs::enter_private_network;
use tokenprobe_tests::programs::llama::Llama;

use crate::trace;

const REQUESTS: usize = 24;

#[test]
fn mean_ttft_and_inter_token_latency_agree_within_two_percent_or_two_milliseconds() {
    let (llama, aiperf) = (Llama::install().unwrap(), Aiperf::install().unwrap());
    enter_private_network().unwrap();
    let server = llama.start().unwrap();
    let agent = trace(&server, &[]);
    // Its own count, from tokenizing the text again, can be a token off.
    let load = format!(
        "--concurrency 8 --request-count {REQUESTS} --isl 16 --osl 32 --osl-stddev 6 --random-seed 1 \
         --extra-inputs ignore_eos:true --use-server-token-count"
    );
    let summary = aiperf.profile(server.port, &load.split(' ').collect::<Vec<_>>()).unwrap();
    agent.wait_for_requests(REQUESTS);
    let requests = agent.stop().requests;
    assert_eq!(summary["request_count"]["avg"].as_f64(), Some(requests.len() as f64));

    let theirs = |metric: &str| summary[metric]["avg"].as_f64().expect(metric);
    let ours = |field: &str| {
        requests.iter().map(|request| request[field].as_f64().expect(field)).sum::<f64>() / requests.len() as f64
    };
    for (metric, field) in [("input_sequence_length", "input_tokens"), ("output_sequence_length", "output_tokens")] {
        assert!((ours(field) - theirs(metric)).abs() < 1e-6, "{field}: {} and {}", ours(field), theirs(metric));
    }
    println!("\n{REQUESTS} requests, mean counts equal");
    // What AIPerf calls inter-token latency is a request's TPOT.
    for (metric, field) in [("time_to_first_token", "ttft_s"), ("inter_token_latency", "tpot_s")] {
        assert_eq!(summary[metric]["unit"], "ms");
        let (ours, theirs) = (ours(field) * 1e3, theirs(metric));
        println!("  mean {metric}: {ours:.2} ms by the agent, {theirs:.2} ms by AIPerf");
        assert!((ours - theirs).abs() <= f64::max(0.02 * theirs, 2.0));
    }
}
