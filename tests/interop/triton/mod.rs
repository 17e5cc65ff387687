//! NVIDIA's Triton and `tritonclient`, over gRPC.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use serde_json::{Value, json};
use tokenprobe_tests::programs::triton::Triton;
use tokenprobe_tests::{Agent, Process, eventually};

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";

/// tests/interop/triton/client.py
struct Client(Process);

impl Client {
    fn connect(triton: &Triton, port: u16) -> Self {
        Self(Process::spawn(triton.client(port).stdin(Stdio::piped()).stdout(Stdio::piped())))
    }

    fn obey(&mut self, order: &Value) -> Value {
        writeln!(self.0.stdin.as_mut().unwrap(), "{order}").unwrap();
        let line = BufReader::new(self.0.stdout.as_mut().unwrap()).lines().next().expect("the client failed");
        serde_json::from_str(&line.unwrap()).unwrap()
    }

    fn start_stream(&mut self, compression: Option<&str>) {
        self.obey(&json!(["start_stream", headers(), compression]));
    }

    /// Sends them all at once, and gives each id's time to its first response.
    fn stream(&mut self, requests: &[Value]) -> Value {
        let responses = |it: &Value| it["tokens"].as_u64().unwrap().max(1) + u64::from(it["empty_final"] == true);
        self.obey(&json!(["stream", requests, requests.iter().map(responses).sum::<u64>()]))
    }

    fn infer(&mut self, request: &Value) -> Value {
        self.obey(&json!(["infer", request, headers()]))
    }
}

fn headers() -> Value {
    json!({"traceparent": format!("00-{TRACE}-00000000000000aa-01"), "authorization": "hunter2"})
}

fn request(id: &str, model: &str, prompt: u64, tokens: u64) -> Value {
    json!({"id": id, "model": model, "prompt": prompt, "tokens": tokens})
}

/// A third each: ends marked on the last token, marked by an empty response, and not marked.
fn batch(name: &str, requests: u64) -> Vec<Value> {
    let numbered = |number: u64| {
        let model = if number.is_multiple_of(3) { "marked" } else { "unmarked" };
        let mut request = request(&format!("{name}-{number}"), model, 5 + 100 * number, 3 + number);
        request["empty_final"] = json!(number % 3 == 1);
        request
    };
    (0..requests).map(numbered).collect()
}

#[track_caller]
fn assert_recorded(agent: &Agent, request: &Value, method: &str) -> Value {
    let find = || agent.requests().into_iter().find(|record| record["response_id"] == request["id"]);
    let record = eventually("the request", find);
    let expected = json!({
        "route": format!("/inference.GRPCInferenceService/{method}"), "operation": "text_completion", "outcome": "ok",
        "model": request["model"], "streamed": request["model"] != "whole",
        "input_tokens": request["prompt"], "output_tokens": request["tokens"], "output_tokens_source": "reported",
    });
    expected.as_object().unwrap().iter().for_each(|(name, value)| assert_eq!(&record[name], value, "{name}: {record}"));
    record
}

#[track_caller]
fn assert_only(agent: Agent, requests: usize) {
    assert_eq!(agent.metric("tokenprobe_agent_losses_total", &[r#"stage="wire""#]), Some(0.0), "{}", agent.metrics());
    let stopped = agent.stop();
    assert_eq!(stopped.requests.len(), requests);
    assert!(!format!("{:?} {} {}", stopped.requests, stopped.recording, stopped.log).contains("hunter2"));
}

#[test]
fn every_request_of_a_stream_gives_one_record_with_tritons_counts() {
    let triton = Triton::install().unwrap();
    let (server, port) = triton.start().unwrap();
    let agent = crate::trace(&server, &[]);
    let mut client = Client::connect(&triton, port);

    for (name, compression) in [("plain", None), ("gzip", Some("gzip")), ("deflate", Some("deflate"))] {
        let requests = batch(name, 30);
        client.start_stream(compression);
        let waits = client.stream(&requests);
        client.obey(&json!(["stop_stream"]));
        for request in &requests {
            let record = assert_recorded(&agent, request, "ModelStreamInfer");
            assert_eq!((&record["trace_id"], &record["provider"]), (&json!(TRACE), &json!("triton")));
            assert_eq!(record["token_events"], request["tokens"]);
            // The model sleeps before each word, and the client's wait contains the server's.
            let wait = waits[request["id"].as_str().unwrap()].as_f64().unwrap();
            assert!((0.01..wait).contains(&record["ttft_s"].as_f64().unwrap()), "{wait}: {record}");
        }
    }
    assert_only(agent, 90);
}

#[test]
fn whole_replies_errors_and_cancellations_get_their_outcomes() {
    let triton = Triton::install().unwrap();
    let (server, port) = triton.start().unwrap();
    let agent = crate::trace(&server, &[]);
    let mut client = Client::connect(&triton, port);
    let outcomes = |count| agent.wait_for_requests(count).iter().map(|it| it["outcome"].clone()).collect::<Vec<_>>();

    // Its prompt takes many frames.
    let whole = request("whole", "whole", 200_000, 7);
    assert_eq!(client.infer(&whole), 7);
    assert_eq!(assert_recorded(&agent, &whole, "ModelInfer")["trace_id"], TRACE);
    assert_eq!(client.infer(&request("refused", "whole", 1, 0)), Value::Null);
    client.start_stream(None);
    client.stream(&[request("failed", "marked", 1, 0), request("unknown", "absent", 1, 0)]);
    assert_eq!(outcomes(4), ["ok", "error", "error", "error"]);

    // Its end is promised, so no pause of a busy machine can pass for it.
    let mut endless = request("", "unmarked", 1, 100_000);
    endless["empty_final"] = json!(true);
    client.obey(&json!(["stream", [endless], 3]));
    client.obey(&json!(["stop_stream", true]));
    assert_eq!(outcomes(5)[4], "aborted");
    assert_only(agent, 5);
}

#[test]
fn connection_and_stream_that_are_older_than_the_agent_give_the_same_records() {
    let triton = Triton::install().unwrap();
    let (server, port) = triton.start().unwrap();
    let mut client = Client::connect(&triton, port);
    client.infer(&request("before", "whole", 1, 1));
    client.start_stream(None);
    client.stream(&batch("before", 2));

    let agent = crate::trace(&server, &[]);
    let (on_old_stream, on_new_stream, whole) = (batch("old", 30), batch("new", 30), request("whole", "whole", 9, 7));
    client.stream(&on_old_stream);
    client.obey(&json!(["stop_stream"]));
    client.start_stream(None);
    client.stream(&on_new_stream);
    client.obey(&json!(["stop_stream"]));
    client.infer(&whole);

    on_old_stream.iter().chain(&on_new_stream).for_each(|it| _ = assert_recorded(&agent, it, "ModelStreamInfer"));
    assert_recorded(&agent, &whole, "ModelInfer");
    assert_only(agent, 61);
}
