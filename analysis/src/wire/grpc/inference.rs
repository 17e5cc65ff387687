//! One request of a call, from its message to its end, which the server may never mark.

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use super::infer::Infer;
use super::tensor::Tensor;
use super::{Method, Status, json};
use crate::event::{Operation, Protocol};
use crate::wire::Fault;
use crate::wire::dialect::Route;
use crate::wire::exchange::{Ending, Exchange, Origin, RequestFacts, ResponseFacts};
use crate::wire::outbox::Outbox;
use crate::{ParentSpan, Timestamp, TraceId};

/// A request whose end may not be marked was over if its call outlives its last response by this much.
const SETTLED: Duration = Duration::from_secs(1);
const CANCELLED: u8 = 1;

pub(super) struct Inference {
    pub(super) id: Vec<u8>,
    /// Until the call's method is known.
    pub(super) waiting: Option<Box<Asked>>,
    /// Absent if it has been reported, or was never seen. Its responses are still told from those of others.
    pub(super) exchange: Option<Box<Exchange>>,
    /// When its first byte was read.
    pub(super) since: Timestamp,
    pub(super) last_response: Option<Timestamp>,
    /// The client asked for a final response even if it is empty.
    pub(super) is_promised_an_end: bool,
    input_ids: Option<u64>,
    is_streamed: Option<bool>,
    /// Of a reply that is not streamed and has a response for each choice: how many will follow the next, and the
    /// tokens of those before it.
    further_responses: u64,
    earlier_tokens: Option<u64>,
    has_head: bool,
    /// As of its last change.
    pub(super) buffered: usize,
}

pub(super) struct Asked {
    pub(super) model: Arc<[u8]>,
    origin: Origin,
    ended: Timestamp,
    operation: Operation,
    question: Vec<u8>,
}

impl Inference {
    /// For the responses to a request that was not seen.
    pub(super) fn unseen(id: Vec<u8>) -> Self {
        Self {
            buffered: size_of::<Self>() + id.len(),
            id,
            waiting: None,
            exchange: None,
            since: Timestamp::default(),
            last_response: None,
            is_promised_an_end: false,
            input_ids: None,
            is_streamed: None,
            further_responses: 0,
            earlier_tokens: None,
            has_head: false,
        }
    }

    pub(super) fn asked(request: &Infer, origin: Origin, ended: Timestamp) -> Self {
        let question = json::question(request);
        let reads_text = ["text_input", "input_ids"].into_iter().any(|name| request.tensor(name).is_some());
        let operation = if reads_text { Operation::TextCompletion } else { Operation::Generic };
        let asked =
            Asked { model: request.model[..].into(), origin, ended, operation, question: json::line(&question) };
        let mut inference = Self {
            waiting: Some(Box::new(asked)),
            since: origin.read,
            is_promised_an_end: request.flag("triton_enable_empty_final_response") == Some(true),
            input_ids: request.tensor("input_ids").and_then(Tensor::sequence_length),
            is_streamed: question.get("stream").and_then(Value::as_bool),
            further_responses: question.get("n").and_then(Value::as_u64).map_or(0, |n| n.saturating_sub(1)),
            ..Self::unseen(request.id.clone())
        };
        inference.weigh();
        inference
    }

    /// `opened` is where the call's head was seen, which is where a `ModelInfer` starts.
    pub(super) fn start(
        &mut self,
        method: Method,
        opened: Option<Origin>,
        caller: Option<(TraceId, ParentSpan)>,
        outbox: &mut Outbox,
    ) {
        let Some(mut asked) = self.waiting.take() else { return };
        if method == Method::Infer {
            (self.is_streamed, self.further_responses) = (Some(false), 0);
            asked.origin = opened.unwrap_or(asked.origin);
        }
        let route = Route::grpc(method.path(), asked.operation);
        let facts = RequestFacts { route, model: None, protocol: Protocol::Grpc, caller, coding: None };
        self.exchange = Exchange::start(asked.origin, facts, outbox);
        if let Some(exchange) = &mut self.exchange {
            exchange.read_request_body(&asked.question, outbox);
            exchange.end_request_body(asked.ended, outbox);
        }
        self.weigh();
    }

    pub(super) fn is_live(&self) -> bool {
        self.exchange.is_some() || self.waiting.is_some()
    }

    /// Tells whether the answer is whole with this response.
    pub(super) fn read(&mut self, response: &Infer, at: Timestamp, outbox: &mut Outbox) -> Result<bool, Fault> {
        self.last_response = Some(at);
        let is_final = response.flag("triton_final_response") == Some(true);
        let is_streamed = *self.is_streamed.get_or_insert(!is_final);
        self.write_head(200, at, outbox);
        let Some(exchange) = &mut self.exchange else { return Ok(false) };
        if response.is_error {
            exchange.fail();
        }
        if response.is_error || response.tensor_count == 0 {
            return Ok(response.is_error || is_final);
        }

        let mut answer = json::answer(response, self.input_ids.take(), is_streamed);
        if !is_streamed && answer.contains_key("sequence_index") {
            let counts = answer.get_mut("num_output_tokens").and_then(Value::as_array_mut);
            if self.further_responses > 0 && !is_final {
                let counts = counts.iter().flat_map(|counts| counts.iter()).filter_map(Value::as_u64);
                self.earlier_tokens = counts.chain(self.earlier_tokens).reduce(u64::saturating_add);
                self.further_responses -= 1;
                exchange.lose_text();
                return Ok(false);
            }
            counts.into_iter().for_each(|counts| counts.extend(self.earlier_tokens.map(Value::from)));
        }
        exchange.read_response_body(&json::line(&answer), outbox)?;
        let is_whole = is_final || !is_streamed || exchange.has_finished_every_choice();
        self.weigh();
        Ok(is_whole)
    }

    /// Reports it as whole at its last response.
    pub(super) fn finish(&mut self, outbox: &mut Outbox) {
        if let Some(exchange) = &mut self.exchange {
            exchange.conclude(outbox);
        }
        self.report(Ending::TimeUp, outbox);
    }

    /// The server ended the call.
    pub(super) fn close(&mut self, method: Method, status: Status, http_status: u16, at: Timestamp, out: &mut Outbox) {
        let was_answered = self.last_response.is_some();
        let is_ok = match status {
            Status::Code(code) => code == 0,
            // A `ModelInfer` that fails has no response.
            Status::AsBefore | Status::Unread if method == Method::Infer => was_answered,
            Status::AsBefore if was_answered => true,
            Status::AsBefore | Status::Unread => {
                if self.exchange.is_some() {
                    out.fault(Fault::BytesLost);
                }
                return self.report(Ending::Missed, out);
            }
            Status::Failed => false,
        };
        // The client may leave a stream open for long after this request's last response.
        if !is_ok || !was_answered || method == Method::Infer {
            self.write_head(http_status, at, out);
        }
        if let (Some(exchange), Status::Code(code)) = (&mut self.exchange, status) {
            exchange.note_grpc_status(code, out);
        }
        match (&mut self.exchange, status) {
            (_, Status::Code(CANCELLED)) => return self.report(Ending::left_at(at), out),
            (Some(exchange), _) if !is_ok => exchange.fail(),
            _ => {}
        }
        self.finish(out);
    }

    /// Whether it had ended unmarked, well before this time.
    pub(super) fn had_settled_by(&self, at: Timestamp) -> bool {
        self.last_response.is_some_and(|last| last + SETTLED <= at)
    }

    pub(super) fn report(&mut self, ending: Ending, outbox: &mut Outbox) {
        self.waiting = None;
        if let Some(exchange) = self.exchange.take() {
            exchange.end(ending, outbox);
        }
        self.weigh();
    }

    /// A call's one head may be long gone, so each request gets its own, with the first that the server says of it.
    fn write_head(&mut self, status: u16, at: Timestamp, outbox: &mut Outbox) {
        let Some(exchange) = &mut self.exchange else { return };
        exchange.note_frame(at);
        if !std::mem::replace(&mut self.has_head, true) {
            let media_type = if self.is_streamed == Some(true) { "application/x-ndjson" } else { "application/json" };
            exchange.respond(&ResponseFacts { status, media_type: media_type.into(), ..Default::default() }, outbox);
        }
    }

    fn weigh(&mut self) {
        let waiting = self.waiting.as_ref().map_or(0, |it| size_of::<Asked>() + it.model.len() + it.question.len());
        self.buffered =
            size_of::<Self>() + self.id.len() + waiting + self.exchange.as_deref().map_or(0, Exchange::buffered);
    }
}
