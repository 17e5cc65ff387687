//! How spans and metrics reach a collector, and what happens when they cannot.

use std::net::TcpListener;

use tokenprobe_tests::free_port;

use crate::collector::{Authority, Collector, Manner, Protocol, Received, attributes};
use crate::replay::Replay;
use crate::script::Stream;

/// Three spans: the request, `first_token` and `decode`.
fn one_request() -> Replay {
    Replay::of(&[Stream::new(1)])
}

fn counts(received: &Received) -> (usize, bool) {
    (received.spans().len(), !received.metrics.is_empty())
}

#[test]
fn both_signals_arrive_with_their_headers_and_compression() {
    for protocol in Protocol::BOTH {
        let collector = Collector::start(protocol);
        let replay = (collector.receive(one_request()))
            .env("OTEL_EXPORTER_OTLP_HEADERS", "x-key=a%20b, x-tenant=7")
            .env("OTEL_EXPORTER_OTLP_METRICS_HEADERS", "x-key=for-metrics")
            .env("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip");
        assert_eq!(replay.run().succeeded().stdout, "");

        let received = collector.received();
        assert_eq!(counts(&received), (3, true));
        let (spans, metrics) = (&received.requests[0].1, &received.requests[1].1);
        assert_eq!([&spans["x-key"], &spans["x-tenant"], &metrics["x-key"]], ["a b", "7", "for-metrics"]);
        assert_eq!(spans[if protocol == Protocol::Grpc { "grpc-encoding" } else { "content-encoding" }], "gzip");
    }
}

#[test]
fn base_url_gets_the_signals_path_and_a_signals_own_url_is_taken_as_it_is() {
    let collector = Collector::start(Protocol::Http);
    let paths = || collector.received().requests.into_iter().map(|(path, _)| path).collect::<Vec<_>>();
    let base = || one_request().env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("{}/prefix/", collector.url));

    base().run().succeeded();
    assert_eq!(paths(), ["/prefix/v1/traces", "/prefix/v1/metrics"]);
    base().flag("--otlp-endpoint", &collector.url).run().succeeded();
    assert_eq!(paths(), ["/v1/traces", "/v1/metrics"]);
    base().env("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", format!("{}/own-traces", collector.url)).run().succeeded();
    assert_eq!(paths(), ["/own-traces", "/prefix/v1/metrics"]);
}

#[test]
fn each_signal_can_have_its_own_collector_and_protocol() {
    let (grpc, http) = (Collector::start(Protocol::Grpc), Collector::start(Protocol::Http));
    let replay = (http.receive(one_request()))
        .env("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", grpc.url.trim_start_matches("http://"))
        .env("OTEL_EXPORTER_OTLP_TRACES_INSECURE", "true")
        .env("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", " GRPC ");
    replay.run().succeeded();
    assert_eq!([counts(&grpc.received()), counts(&http.received())], [(3, false), (0, true)]);
}

#[test]
fn variables_switch_signals_off() {
    let collector = Collector::start(Protocol::Http);
    for (variable, value, expected) in [
        ("OTEL_TRACES_EXPORTER", "none", (0, true)),
        ("OTEL_METRICS_EXPORTER", "none", (3, false)),
        ("OTEL_METRICS_EXPORTER", "prometheus, otlp", (3, true)),
        ("OTEL_SDK_DISABLED", "TRUE", (0, false)),
        ("OTEL_SDK_DISABLED", "", (3, true)),
    ] {
        collector.receive(one_request()).env(variable, value).run().succeeded();
        assert_eq!(counts(&collector.received()), expected, "{variable}={value}");
    }
}

#[test]
fn nothing_is_exported_unless_an_endpoint_is_named() {
    let finished = one_request().env("OTEL_TRACES_EXPORTER", "otlp").env("OTEL_EXPORTER_OTLP_ENDPOINT", "").run();
    assert_eq!(finished.log, "");
    assert!(finished.stdout.contains("requests  1 (1 ok)"));
}

#[test]
fn resource_comes_from_the_variables_on_top_of_the_defaults() {
    let collector = Collector::start(Protocol::Http);
    let resource = |replay: Replay| {
        collector.receive(replay).run().succeeded();
        let received = collector.received();
        let of_spans = attributes(&received.traces[0].resource.as_ref().unwrap().attributes);
        assert_eq!(of_spans, attributes(&received.metrics[0].resource.as_ref().unwrap().attributes));
        of_spans
    };
    let attributed = || one_request().env("OTEL_RESOURCE_ATTRIBUTES", "service.name=fleet, team=a%2Cb");

    assert_eq!(resource(one_request())["service.name"], "tokenprobe");
    assert_eq!(resource(attributed())["service.name"], "fleet");
    let named = resource(attributed().env("OTEL_SERVICE_NAME", "llm"));
    assert_eq!([&named["service.name"], &named["team"]], ["llm", "a,b"]);
}

#[test]
fn tls_trusts_the_named_authority_or_the_systems_and_no_other() {
    for protocol in Protocol::BOTH {
        let authority = Authority::new();
        let collector = Collector::start_with(protocol, Manner::Willing, Some(authority.server(false)));
        let replay = |pem: String| collector.receive(one_request()).file("authority.pem", pem);

        for variable in ["OTEL_EXPORTER_OTLP_CERTIFICATE", "SSL_CERT_FILE"] {
            replay(authority.pem()).env(variable, "authority.pem").run().succeeded();
            assert_eq!(counts(&collector.received()), (3, true), "{protocol:?} with {variable}");
        }

        let stranger = replay(Authority::new().pem()).env("OTEL_EXPORTER_OTLP_CERTIFICATE", "authority.pem");
        stranger.env("OTEL_METRICS_EXPORTER", "none").run().failed("invalid peer certificate");
        assert_eq!(counts(&collector.received()), (0, false));
    }
}

#[test]
fn client_certificate_opens_a_collector_that_asks_for_one() {
    for protocol in Protocol::BOTH {
        let authority = Authority::new();
        let collector = Collector::start_with(protocol, Manner::Willing, Some(authority.server(true)));
        let (certificate, key) = authority.issue();
        let replay = || {
            (collector.receive(one_request()))
                .file("authority.pem", authority.pem())
                .file("client.pem", certificate.pem())
                .file("client.key", key.serialize_pem())
                .env("OTEL_EXPORTER_OTLP_CERTIFICATE", "authority.pem")
        };

        replay().run().failed("cannot export spans");
        assert_eq!(counts(&collector.received()), (0, false));

        let identified = replay().env("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE", "client.pem");
        identified.env("OTEL_EXPORTER_OTLP_CLIENT_KEY", "client.key").run().succeeded();
        assert_eq!(counts(&collector.received()), (3, true));
    }
}

#[test]
fn credentials_reach_the_collector_and_never_the_log() {
    for protocol in Protocol::BOTH {
        let collector = Collector::start_with(protocol, Manner::RefusesCredentials, None);
        let replay = one_request()
            .flag("--otlp-endpoint", collector.url.replace("://", "://agent:planted%40@") + "?key=planted")
            .flag("--log", "trace")
            .env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol.name())
            .env("OTEL_EXPORTER_OTLP_HEADERS", "x-key=planted");
        let log = replay.run().failed("cannot export spans").log;

        let basic = "Basic YWdlbnQ6cGxhbnRlZEA=";
        assert_eq!(collector.received().requests[0].1["authorization"], basic);
        assert!(!log.contains("planted") && !log.contains(basic), "{log}");
    }
}

#[test]
fn mistaken_settings_are_named_without_their_secrets() {
    let collector = Collector::start(Protocol::Http);
    for (variable, value, why) in [
        ("TRACES_ENDPOINT", "agent:planted@localhost", "TRACES_ENDPOINT has no scheme"),
        ("TRACES_ENDPOINT", "http://agent:planted@localhost:port", "TRACES_ENDPOINT is not a URL"),
        ("TRACES_ENDPOINT", "grpc://agent:planted@localhost", "must begin with http:// or https://"),
        ("TRACES_PROTOCOL", "http/json", "set it to grpc or http/protobuf"),
        ("HEADERS", "Authorization: Basic planted==", "as key=value,key=value"),
        ("TIMEOUT", "10s", "set it to a number of milliseconds"),
        ("CERTIFICATE", "input", "holds no PEM certificate"),
        ("CERTIFICATE", "missing.pem", "cannot read the file that OTEL_EXPORTER_OTLP_CERTIFICATE names"),
        ("CLIENT_KEY", "planted", "set both"),
    ] {
        let replay = collector.receive(one_request()).env(&format!("OTEL_EXPORTER_OTLP_{variable}"), value);
        assert!(!replay.run().failed(why).log.contains("planted"));
    }
}

#[test]
fn collector_that_takes_no_metrics_gets_one_calm_message() {
    for protocol in Protocol::BOTH {
        let collector = Collector::start_with(protocol, Manner::TakesNoMetrics, None);
        let replay = collector.receive(one_request()).env("OTEL_METRIC_EXPORT_INTERVAL", "20");
        let running = replay.flag("--metrics-addr", "localhost:0").start();
        let mut offers = 0;
        tokenprobe_tests::eventually("several offers of metrics", || {
            offers += collector.received().requests.iter().filter(|(path, _)| path.contains("metrics")).count();
            (offers > 3).then_some(())
        });

        let finished = running.stop().succeeded();
        assert_eq!(["takes no metrics", "WARN", "ERROR"].map(|words| finished.lines_saying(words)), [1, 0, 0]);
    }
}

#[test]
fn busy_collector_is_tried_again() {
    for protocol in Protocol::BOTH {
        let collector = Collector::start_with(protocol, Manner::UnavailableOnce, None);
        collector.receive(one_request()).run().succeeded();
        assert_eq!(counts(&collector.received()), (3, true));
    }
}

#[test]
fn dead_or_silent_collector_costs_one_message_and_its_spans_are_counted() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    for protocol in Protocol::BOTH {
        for port in [free_port(), silent.local_addr().unwrap().port()] {
            let replay = Replay::of(&[Stream::new(1), Stream::new(2)])
                .flag("--otlp-endpoint", format!("http://127.0.0.1:{port}"))
                .flag("--json", "-")
                .env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol.name())
                .env("OTEL_EXPORTER_OTLP_TIMEOUT", "100")
                .env("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "2");
            let finished = replay.run().failed(&format!("cannot export spans to http://127.0.0.1:{port}"));

            assert_eq!(finished.requests().len(), 2);
            assert_eq!(finished.lines_saying("export/metrics_export_failed 1, export/span_export_failed 6"), 1);
            assert_eq!(["WARN", "ERROR"].map(|level| finished.lines_saying(level)), [3, 0], "{}", finished.log);
        }
    }
}

#[test]
fn replay_waits_for_a_full_queue() {
    let collector = Collector::start(Protocol::Grpc);
    let streams: Vec<_> = (1..=30).map(Stream::new).collect();
    collector.receive(Replay::of(&streams)).env("OTEL_BSP_MAX_QUEUE_SIZE", "4").run().succeeded();
    assert_eq!(counts(&collector.received()), (90, true));
}

#[test]
fn port_4317_means_grpc_when_no_protocol_is_named() {
    for (url, chosen) in [("http://127.0.0.1:4317", " (grpc)"), ("http://127.0.0.1:4318", "/v1/traces (http/protobuf)")]
    {
        // With no requests and no metrics nothing is sent, so whoever has these ports is left alone.
        let replay = Replay::of(&[]).flag("--otlp-endpoint", url).env("OTEL_METRICS_EXPORTER", "none");
        assert_eq!(replay.run().succeeded().lines_saying(&format!("exporting spans to {url}{chosen}")), 1);
    }
}
