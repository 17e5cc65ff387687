//! Made-up requests, written down as a recording. Times are in microseconds.

use serde_json::{Value, json};

pub(crate) const HEADER: &str = r#"{"format":"tokenprobe-recording","version":1}"#;
pub(crate) const END: &str = r#"{"end":{}}"#;
pub(crate) const MS: u64 = 1000;

/// The wall clock at time zero: 2026-01-02T03:04:05Z.
pub(crate) const EPOCH_NANOS: u64 = 1_767_323_045_000_000_000;

#[derive(Clone)]
pub(crate) struct Stream {
    pub(crate) id: u64,
    pub(crate) start: u64,
    pub(crate) model: String,
    /// The model that the reply names, if it is not the one asked for.
    pub(crate) answers_as: Option<&'static str>,
    pub(crate) structured: bool,
    /// When the reply is written, if it is not streamed.
    pub(crate) whole_at: Option<u64>,
    /// The caller's span id and its sampled flag.
    pub(crate) parent: Option<(&'static str, bool)>,
    pub(crate) status: u16,
    /// Makes it a gRPC call.
    pub(crate) grpc_status: Option<u8>,
    pub(crate) token_times: Vec<u64>,
    pub(crate) tokens_in_each: Option<u32>,
    pub(crate) usage: Option<Value>,
    pub(crate) outcome: &'static str,
}

impl Stream {
    /// Begins `id` seconds in, waits 2 ms in the socket, and gets 11 tokens 10 ms apart after 200 ms.
    pub(crate) fn new(id: u64) -> Self {
        let start = id * 1000 * MS;
        Self {
            id,
            start,
            model: "smollm2".to_owned(),
            answers_as: None,
            structured: false,
            whole_at: None,
            parent: None,
            status: 200,
            grpc_status: None,
            token_times: (0..11).map(|token| start + 200 * MS + token * 10 * MS).collect(),
            tokens_in_each: None,
            usage: None,
            outcome: "ok",
        }
    }

    pub(crate) fn with_usage(id: u64) -> Self {
        Self { usage: Some(json!({"input": 30, "cached_input": 8, "output": 11})), ..Self::new(id) }
    }

    pub(crate) fn refused(id: u64) -> Self {
        Self { status: 404, token_times: Vec::new(), outcome: "error", ..Self::new(id) }
    }

    pub(crate) fn trace_id(&self) -> String {
        format!("{:032x}", u128::from(self.id).wrapping_mul(0x4bf9_2f35_77b3_4da6_a3ce_929d_0e0e_4737))
    }

    pub(crate) fn span_id(&self) -> String {
        format!("{:016x}", 0x00f0_67aa_0ba9_0000 + self.id)
    }

    fn events(&self) -> Vec<(u64, Value)> {
        let read = self.start + 2 * MS;
        let parent = self.parent.map(|(span_id, sampled)| json!({"span_id": span_id, "sampled": sampled}));
        let (protocol, route) = match self.grpc_status {
            Some(_) => ("grpc", "/inference.GRPCInferenceService/ModelInfer"),
            None => ("http/1.1", "/v1/chat/completions"),
        };
        let head = json!({
            "unix_nanos": EPOCH_NANOS + self.start * 1000, "first_read": read * 1000, "pid": 4242,
            "server_address": "127.0.0.1", "server_port": 8000, "protocol": protocol, "route": route, "operation": "chat",
            "trace": {"trace_id": self.trace_id(), "span_id": self.span_id(), "parent": parent},
        });
        let (stream, responded) = (self.whole_at.is_none(), self.whole_at.unwrap_or(read));
        let asked = json!({
            "model": self.model, "stream": stream, "max_tokens": 4096, "temperature": 0.5,
            "structured_output": self.structured,
        });
        let mut kinds = vec![
            (self.start, json!({"started": head})),
            (read, json!({"asked": asked})),
            (responded, json!({"responded": {"status": self.status, "streamed": stream && self.status == 200}})),
        ];
        if let Some(&first) = self.token_times.first() {
            let model = self.answers_as.unwrap_or(&self.model);
            let responder = json!({"provider": "vllm", "model": model, "response_id": "chatcmpl-1"});
            kinds.push((first, json!({"identified": responder})));
        }
        let token = json!({"token": {"choice": 0, "content": "answer", "tokens": self.tokens_in_each}});
        kinds.extend(self.token_times.iter().map(|&at| (at, token.clone())));
        let last = self.token_times.last().copied().unwrap_or(responded);
        if self.outcome == "ok" {
            kinds.push((last, json!({"finished": {"choice": 0, "reason": "stop"}})));
        }
        kinds.extend(self.usage.iter().map(|usage| (last, json!({"usage": usage}))));
        kinds.extend(self.grpc_status.map(|code| (last, json!({"grpc_status": code}))));
        kinds.push((last + MS, json!({"ended": self.outcome})));
        let event = |(at, kind)| (at, json!({"request": {"id": self.id, "at": at * 1000, "kind": kind}}));
        kinds.into_iter().map(event).collect()
    }
}

/// Two streams in step, held up for 300 ms while the prompt of a third is read. The third is last.
pub(crate) fn prefill_stall() -> [Stream; 3] {
    let step_time = |step: u64| 1200 * MS + step * 10 * MS + if step >= 20 { 300 * MS } else { 0 };
    let stream = |id, start, first_step| Stream {
        start,
        token_times: (first_step..40).map(|step| step_time(step) + id * 20).collect(),
        ..Stream::new(id)
    };
    [stream(1, 1000 * MS, 0), stream(2, 1001 * MS, 0), stream(3, step_time(19) - 5 * MS, 20)]
}

/// The lines of a recording, in order of time.
pub(crate) fn lines(streams: &[Stream]) -> Vec<String> {
    let mut events: Vec<_> = streams.iter().flat_map(Stream::events).collect();
    events.sort_by_key(|(at, _)| *at);
    let process = json!({"process": {"pid": 4242, "target": 0, "ancestors": []}});
    let mut lines = vec![HEADER.to_owned(), process.to_string()];
    let mut ticked = 0;
    for (at, event) in events {
        if at > ticked + 50 * MS {
            ticked = at - 1;
            lines.push(json!({"tick": ticked * 1000}).to_string());
        }
        lines.push(event.to_string());
    }
    lines.push(END.to_owned());
    lines
}

pub(crate) fn text(lines: &[String]) -> String {
    lines.join("\n") + "\n"
}
