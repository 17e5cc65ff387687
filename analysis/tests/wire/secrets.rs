//! Prompts, completions, credentials and error messages stay inside.

use tokenprobe_analysis::socket::Segment;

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

    let segment = Segment { position: 0, len: 7, bytes: SECRET.as_bytes() };
    let recording = serde_json::to_string(&probe.events).unwrap();
    let everything = format!("{:?} {:?} {:?} {segment:?} {recording}", probe.events, probe.requests, probe.faults);
    assert!(!everything.contains(SECRET) && !everything.contains("104, 117, 110"), "{everything}");
}
