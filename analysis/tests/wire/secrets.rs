//! Prompts, completions, credentials and error messages stay inside.

use serde_json::Value;
use tokenprobe_analysis::socket::Segment;

use crate::bodies::Bodies;
use crate::captures::play;
use crate::probe::Probe;
use crate::traffic::*;

const SECRET: &str = "hunter2";

#[test]
fn planted_text_is_in_no_event_report_or_debug_output() {
    let body = r#"{"model":"m","stream":true,"user":"@","stop":["@"],"n":"@","messages":[{"content":"@"}]}"#
        .replace('@', SECRET);
    let headers = "Authorization: Bearer @\r\ntraceparent: @\r\nContent-Type: @\r\n".replace('@', SECRET);
    let request = post_head(&format!("/{SECRET}{CHAT}?key={SECRET}"), &headers, body.len()) + &body;
    let head = STREAM_HEAD.replace("OK", &format!("{SECRET}\r\nServer: {SECRET}\r\nSet-Cookie: {SECRET}"));
    let events = [
        r#"{"system_fingerprint":"@","choices":[{"text":"@","delta":{"content":"@","reasoning":"@"}}]}"#,
        r#"{"choices":[{"delta":{"tool_calls":[{"function":{"name":"@","arguments":"@"}}]}}]}"#,
        r#"{"choices":[{"finish_reason":"stop","stop_reason":"@","matched_stop":"@"}]}"#,
        r#"{"error":{"message":"@","type":"@","code":"@"}}"#,
        r#"{"choices":"@"}"#,
        "@",
    ];

    let mut probe = Probe::new();
    for data in events.map(|data| data.replace('@', SECRET)) {
        probe.read(&request).write(&head).event(&data).done();
        probe.read(&request).write(response(200, &data)).read(&request).write(response(400, &data));
    }
    assert_eq!(probe.requests.len(), 3 * events.len());

    assert_keeps_the_secret(&probe);
}

#[test]
fn text_planted_in_every_string_of_every_dialect_stays_inside() {
    for (name, mut bodies) in Bodies::all() {
        if name != "tgi-written/root" {
            bodies.request_head = bodies.request_head.replacen(" /", &format!(" /{SECRET}/"), 1);
        }
        bodies.request_head = bodies.request_head.replacen(" HTTP/", &format!("?key={SECRET} HTTP/"), 1);
        bodies.request = planted(&bodies.request);
        bodies.response.iter_mut().for_each(|(_, bytes)| *bytes = planted(bytes));

        let probe = bodies.play(usize::MAX);
        let outcomes =
            |probe: &Probe| probe.requests.iter().map(|it| (it.outcome, it.token_events)).collect::<Vec<_>>();
        assert_eq!(outcomes(&probe), outcomes(&play(&name)), "{name}");
        assert_keeps_the_secret(&probe);
    }
}

/// Plants the secret in each line's JSON, or in place of an event's plain text.
fn planted(bytes: &[u8]) -> Vec<u8> {
    let lines = str::from_utf8(bytes).unwrap().split('\n').map(|line| {
        let (field, data) = line.strip_prefix("data: ").map_or(("", line), |data| ("data: ", data));
        match serde_json::from_str(data) {
            Ok(mut json) => {
                plant(&mut json);
                format!("{field}{json}")
            }
            Err(_) if field.is_empty() || data == "[DONE]" => line.to_owned(),
            Err(_) => format!("{field}{SECRET}"),
        }
    });
    lines.collect::<Vec<_>>().join("\n").into()
}

fn plant(json: &mut Value) {
    const EXPORTED: [&str; 8] =
        ["id", "model", "model_name", "finish_reason", "done_reason", "stop_type", "status", "reason"];
    const STEERING: [&str; 3] = ["type", "object", "system_fingerprint"];
    match json {
        Value::String(text) if !text.is_empty() => *text = SECRET.into(),
        Value::Array(items) => items.iter_mut().for_each(plant),
        Value::Object(members) => {
            // Anthropic's `stop_reason` is a finish reason. vLLM's, beside a `finish_reason`, is a stop sequence.
            let is_anthropic = !members.contains_key("finish_reason");
            for (name, value) in members {
                let is_kept =
                    EXPORTED.iter().chain(&STEERING).any(|it| it == name) || (is_anthropic && name == "stop_reason");
                if !(is_kept && value.is_string()) {
                    plant(value);
                }
            }
        }
        _ => {}
    }
}

#[track_caller]
pub(crate) fn assert_keeps_the_secret(probe: &Probe) {
    let segment = Segment { position: 0, len: 7, bytes: SECRET.as_bytes() };
    let recording = serde_json::to_string(&probe.events).unwrap();
    let everything = format!("{:?} {:?} {:?} {segment:?} {recording}", probe.events, probe.requests, probe.faults);
    assert!(!everything.contains(SECRET) && !everything.contains("104, 117, 110"), "{everything}");
}
