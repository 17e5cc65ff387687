//! Made-up traffic, in the shapes that servers send.

use tokenprobe_analysis::event::Outcome;
use tokenprobe_analysis::report::{Count, CountSource};

use crate::probe::{Probe, millis};

pub(crate) const CHAT: &str = "/v1/chat/completions";
pub(crate) const ASK_STREAM: &str = r#"{"model":"m","stream":true}"#;
pub(crate) const STREAM_HEAD: &str =
    "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n";
pub(crate) const LINES_HEAD: &str =
    "HTTP/1.1 200 OK\r\nContent-Type: application/x-ndjson\r\nTransfer-Encoding: chunked\r\n\r\n";
pub(crate) const LAST_CHUNK: &str = "0\r\n\r\n";
pub(crate) const HEALTH: &str = "GET /health HTTP/1.1\r\nHost: h\r\n\r\n";
pub(crate) const TOKEN: &str = r#"{"choices":[{"index":0,"delta":{"content":"a"}}]}"#;
pub(crate) const FINISH: &str = r#"{"choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}"#;
pub(crate) const REPLY: &str = r#"{"choices":[{"message":{"content":"a"},"finish_reason":"stop"}],"usage":{"prompt_tokens":5,"completion_tokens":9}}"#;

pub(crate) fn post_head(target: &str, headers: &str, length: usize) -> String {
    format!("POST {target} HTTP/1.1\r\nHost: h\r\n{headers}Content-Length: {length}\r\n\r\n")
}

pub(crate) fn post(target: &str, body: &str) -> String {
    post_head(target, "", body.len()) + body
}

pub(crate) fn response_head(status: u16, length: usize) -> String {
    format!("HTTP/1.1 {status} X\r\nContent-Type: application/json\r\nContent-Length: {length}\r\n\r\n")
}

pub(crate) fn response(status: u16, body: &str) -> String {
    response_head(status, body.len()) + body
}

pub(crate) fn chunk(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    [format!("{:x}\r\n", bytes.as_ref().len()).as_bytes(), bytes.as_ref(), b"\r\n"].concat()
}

pub(crate) fn event(data: &str) -> Vec<u8> {
    chunk(format!("data: {data}\n\n"))
}

pub(crate) fn delta(members: &str) -> String {
    format!(r#"{{"choices":[{{"index":0,"delta":{{{members}}}}}]}}"#)
}

pub(crate) fn usage(input: u64, output: u64) -> String {
    format!(r#"{{"choices":[],"usage":{{"prompt_tokens":{input},"completion_tokens":{output}}}}}"#)
}

pub(crate) fn reported(tokens: u64) -> Option<Count> {
    Some(Count { tokens, source: CountSource::Reported })
}

pub(crate) fn estimated(tokens: u64) -> Option<Count> {
    Some(Count { tokens, source: CountSource::Events })
}

impl Probe {
    /// A chat request at time zero, whose response's head is written at once.
    pub(crate) fn streaming() -> Self {
        let mut probe = Self::new();
        probe.ask_stream(ASK_STREAM);
        probe
    }

    pub(crate) fn ask_stream(&mut self, body: &str) -> &mut Self {
        self.read(post(CHAT, body)).write(STREAM_HEAD)
    }

    pub(crate) fn event(&mut self, data: impl AsRef<str>) -> &mut Self {
        self.write(event(data.as_ref()))
    }

    pub(crate) fn done(&mut self) -> &mut Self {
        self.event("[DONE]").write(LAST_CHUNK)
    }

    /// Plays one more request on this connection, and checks that it comes out right, with no new fault.
    #[track_caller]
    pub(crate) fn assert_next_request_is_right(&mut self) {
        self.at(100_000).tick().read(post(CHAT, ASK_STREAM)).at(100_001).write(STREAM_HEAD);
        let (requests, faults) = (self.requests.len(), self.faults.len());
        self.at(100_200).event(TOKEN).at(100_210).event(TOKEN).event(FINISH).done();
        // One that ended while this was live may have waited for its steps until now.
        let mut new = self.requests[requests..].iter().filter(|it| it.start.as_nanos() == 100_000_000_000);
        let (Some(request), None) = (new.next(), new.next()) else { panic!("{:#?}", self.requests) };
        assert_eq!((request.outcome, request.output_tokens), (Outcome::Ok, estimated(2)));
        assert_eq!([request.ttft, request.tpot, request.duration].map(millis), [200.0, 10.0, 210.0].map(Some));
        assert_eq!(self.faults.len(), faults);
    }
}
