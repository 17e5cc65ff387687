//! The metrics, on the Prometheus page and by OTLP.

use std::collections::BTreeSet;
use std::net::TcpListener;

use opentelemetry_proto::tonic::metrics::v1::Metric;
use opentelemetry_proto::tonic::metrics::v1::metric::Data;

use crate::collector::{Collector, Protocol};
use crate::recording::VERSION_1;
use crate::replay::Replay;
use crate::script::{Stream, prefill_stall};

/// The sum of the samples called `name` whose labels include `label`.
pub(crate) fn sum(page: &str, name: &str, label: &str) -> Option<f64> {
    let samples = page.lines().filter(|line| line.split(['{', ' ']).next() == Some(name) && line.contains(label));
    let total = samples.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).reduce(|a, b| a + b)?;
    Some((total * 1e6).round() / 1e6)
}

#[track_caller]
pub(crate) fn assert_samples(page: &str, expected: &[(&str, &str, f64)]) {
    for &(name, label, value) in expected {
        assert_eq!(sum(page, name, label), Some(value), "{name} with {label} in:\n{page}");
    }
}

#[test]
fn every_request_counts_and_only_ok_feeds_the_conventions_latencies() {
    let unsampled = Stream { parent: Some(("b7ad6b7169203331", false)), ..Stream::new(2) };
    let aborted = Stream { outcome: "aborted", ..Stream::new(3) };
    let page = Replay::of(&[Stream::with_usage(1), unsampled, aborted, Stream::refused(4)]).metrics_page();
    let labels = concat!(
        r#"{gen_ai_operation_name="chat",gen_ai_provider_name="vllm",gen_ai_request_model="smollm2","#,
        r#"gen_ai_response_model="smollm2",server_port="8000"}"#
    );
    let expected = [
        ("tokenprobe_requests_total", r#"outcome="ok""#, 2.0),
        ("tokenprobe_requests_total", r#"outcome="aborted""#, 1.0),
        ("tokenprobe_requests_total", r#"outcome="error""#, 1.0),
        ("gen_ai_server_time_to_first_token_seconds_count", labels, 2.0),
        ("gen_ai_server_time_per_output_token_seconds_sum", labels, 0.02),
        ("gen_ai_server_request_duration_seconds_sum", labels, 0.602),
        ("gen_ai_server_request_duration_seconds_count", r#"error_type="404""#, 1.0),
        ("tokenprobe_time_to_first_token_seconds_sum", labels, 0.6),
        ("tokenprobe_time_between_tokens_seconds_bucket", r#"le="0.008""#, 0.0),
        ("tokenprobe_time_between_tokens_seconds_bucket", r#"le="0.01""#, 30.0),
        ("tokenprobe_socket_wait_seconds_sum", "", 0.008),
        ("tokenprobe_tokens_input_total", r#"source="reported""#, 30.0),
        ("tokenprobe_tokens_cached_total", r#"source="reported""#, 8.0),
        ("tokenprobe_tokens_output_total", r#"source="reported""#, 11.0),
        ("tokenprobe_tokens_output_total", r#"source="events""#, 22.0),
        ("tokenprobe_agent_losses_total", "", 0.0),
    ];
    assert_samples(&page, &expected);
    assert_eq!(sum(&page, "tokenprobe_gpu_busy_seconds_total", ""), None);
}

#[test]
fn gap_is_shared_among_the_tokens_of_its_event() {
    let page = Replay::of(&[Stream { tokens_in_each: Some(5), ..Stream::new(1) }]).metrics_page();
    let expected = [
        ("tokenprobe_time_between_tokens_seconds_bucket", r#"le="0.002""#, 50.0),
        ("tokenprobe_time_between_tokens_seconds_sum", "", 0.1),
        ("tokenprobe_time_between_chunks_seconds_count", "", 10.0),
        ("tokenprobe_time_between_chunks_seconds_sum", "", 0.1),
    ];
    assert_samples(&page, &expected);
}

#[test]
fn absurd_token_count_is_bounded_work_and_the_rest_is_owned_up_to() {
    let page = Replay::of(&[Stream { tokens_in_each: Some(4_000_004_096), ..Stream::new(1) }]).metrics_page();
    let expected = [
        ("tokenprobe_time_between_tokens_seconds_count", "", 40_960.0),
        ("tokenprobe_agent_losses_total", "excess_tokens_in_event", 4e10),
    ];
    assert_samples(&page, &expected);
}

#[test]
fn steps_and_stalls_are_counted() {
    let expected = [
        ("tokenprobe_step_batch_size_count", r#"source="wire""#, 40.0),
        ("tokenprobe_step_batch_size_sum", r#"source="wire""#, 100.0),
        ("tokenprobe_stalls_total", r#"cause="prefill""#, 2.0),
    ];
    assert_samples(&Replay::of(&prefill_stall()).metrics_page(), &expected);
}

#[test]
fn gpu_time_is_counted_by_device_by_part_and_by_request() {
    let expected = [
        ("tokenprobe_gpu_busy_seconds_total", r#"hw_id="GPU-00000000-0000-4000-8000-000000000001""#, 0.302),
        ("tokenprobe_gpu_busy_seconds_total", "", 0.302),
        ("tokenprobe_gpu_share_seconds_total", r#"estimated="false""#, 0.302),
        ("tokenprobe_step_duration_seconds_sum", r#"kind="mixed""#, 0.198),
        ("tokenprobe_gap_time_seconds_total", r#"part="gpu_prefill",server_port="8000""#, 0.436),
        // Each request's wait for its last token, from its start.
        ("tokenprobe_gap_time_seconds_total", r#"source="cupti""#, 0.56705),
    ];
    assert_samples(&Replay::of_file(VERSION_1).metrics_page(), &expected);
}

#[test]
fn page_and_otlp_carry_the_same_metrics_under_the_documented_names() {
    let collector = Collector::start(Protocol::Http);
    let page = collector.receive(Replay::of_file(VERSION_1)).flag("--json", "-").metrics_page();
    let received = collector.received();

    let translate = |metric: &Metric| {
        let units = [("s", "_seconds"), ("By", "_bytes"), ("J", "_joules"), ("{token}/s", "_per_second")];
        let unit = units.into_iter().find(|unit| unit.0 == metric.unit);
        let total = if matches!(&metric.data, Some(Data::Sum(sum)) if sum.is_monotonic) { "_total" } else { "" };
        format!("| `{}` | `{}{}{total}` |", metric.name, metric.name.replace('.', "_"), unit.map_or("", |unit| unit.1))
    };
    let exported: BTreeSet<_> = received.last_metrics().into_iter().map(translate).collect();
    let manual = include_str!("../../docs/metrics.md");
    for row in &exported {
        assert!(manual.contains(row), "docs/metrics.md lacks {row}");
    }
    let translated: BTreeSet<_> = exported.iter().map(|row| row.split('`').nth(3).unwrap()).collect();
    let served = page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next());
    assert_eq!(served.filter(|&name| name != "target_info").collect::<BTreeSet<_>>(), translated);

    for queue in [r#"queue="json""#, r#"queue="spans""#] {
        assert!(sum(&page, "tokenprobe_agent_queue_depth", queue).is_some());
    }
    assert!(sum(&page, "tokenprobe_agent_memory_resident_bytes", "") > Some(1e6));
}

#[test]
fn agent_is_healthy_before_it_is_ready() {
    // More lines than a pipe and the queue hold, so the replay cannot finish until they are read.
    let (mut reader, writer) = std::io::pipe().unwrap();
    let streams: Vec<_> = (1..=9500).map(Stream::refused).collect();
    let running = Replay::of(&streams).flag("--json", "-").flag("--metrics-addr", "[::1]:0").stdout(writer).start();
    assert_eq!(["/healthz", "/readyz", "/metrics", "/"].map(|path| running.get(path).0), [200, 503, 200, 404]);

    let lines = std::thread::spawn(move || std::io::read_to_string(&mut reader).unwrap().lines().count());
    running.stop().succeeded();
    assert_eq!(lines.join().unwrap(), 9500);
}

#[test]
fn address_in_use_is_named_with_the_remedy() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("localhost:{}", taken.local_addr().unwrap().port());
    let finished = Replay::of(&[]).flag("--metrics-addr", &address).run();
    finished.failed(&format!("{address}: address in use")).failed("give --metrics-addr another port");
}
