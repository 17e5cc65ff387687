//! One call of Triton's and KServe's `GRPCInferenceService`: which response answers which request, and when each ends.
//!
//! Responses are matched by `id`, and those with the same `id`, or none, in order. Their client can do no better.

mod infer;
mod inference;
mod json;
mod messages;
mod protobuf;
mod tensor;

use std::collections::VecDeque;
use std::time::Duration;

use self::infer::{Infer, Part};
use self::inference::Inference;
use self::messages::Messages;
use super::Fault;
use super::exchange::{Ending, Exchange, Origin};
use super::outbox::Outbox;
use crate::{ParentSpan, Timestamp, TraceId};

/// Requests on one call that have not ended.
const MAX_PENDING: usize = 1024;
/// After this long a silence, a request whose end may not be marked is taken to have ended at its last response.
const QUIET: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Method {
    Infer,
    StreamInfer,
}

impl Method {
    pub(super) const ALL: [Self; 2] = [Self::Infer, Self::StreamInfer];

    pub(super) fn of(path: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|method| path.ends_with(method.path()))
    }

    pub(super) fn path(self) -> &'static str {
        match self {
            Self::Infer => "/inference.GRPCInferenceService/ModelInfer",
            Self::StreamInfer => "/inference.GRPCInferenceService/ModelStreamInfer",
        }
    }
}

/// What the trailers say.
#[derive(Clone, Copy)]
pub(super) enum Status {
    Code(u8),
    /// With no code, or an unknown one beside a message.
    Failed,
    /// They only repeat trailers from before the connection was joined, and have no message.
    AsBefore,
    Unread,
}

pub(super) struct Call {
    /// Where the path was not seen, the first response shows it.
    method: Option<Method>,
    opened: Option<Origin>,
    caller: Option<(TraceId, ParentSpan)>,
    pub(super) http_status: u16,
    requests: Messages,
    responses: Messages,
    /// Of the latest request's first byte.
    began: Option<Origin>,
    /// Oldest first.
    pending: VecDeque<Inference>,
    /// The server has marked the last of several responses without being asked to, as vLLM's back end does.
    marks_ends: bool,
}

impl Call {
    pub(super) fn opened(method: Option<Method>, origin: Origin, caller: Option<(TraceId, ParentSpan)>) -> Box<Self> {
        let (requests, responses) = Default::default();
        Box::new(Self { method, opened: Some(origin), caller, requests, responses, ..*Self::joined() })
    }

    /// A stream that may be such a call, and whose start was not seen.
    pub(super) fn joined() -> Box<Self> {
        Box::new(Self {
            method: None,
            opened: None,
            caller: None,
            http_status: 200,
            requests: Messages::lost(),
            responses: Messages::lost(),
            began: None,
            pending: VecDeque::new(),
            marks_ends: false,
        })
    }

    pub(super) fn may_begin_with(data: &[u8]) -> bool {
        matches!(data, [0 | 1, ..])
    }

    /// `frame` is present if the bytes begin one.
    pub(super) fn read_requests(&mut self, mut bytes: &[u8], mut frame: Option<Origin>, now: Origin, out: &mut Outbox) {
        if frame.is_some() {
            self.requests.note_frame();
        }
        while !bytes.is_empty() {
            let origin = frame.take().unwrap_or(now);
            if self.requests.is_between_messages() {
                self.began = Some(origin);
            }
            match self.requests.next(&mut bytes, || Infer::new(Part::Request, None, out.text_filter.is_some())) {
                Ok(Some(request)) => self.ask(&request, now, out),
                Err(fault) if self.method.is_some() && fault != Fault::BytesLost => out.fault(fault),
                Ok(None) | Err(_) => {}
            }
        }
    }

    pub(super) fn read_responses(&mut self, mut bytes: &[u8], begins_frame: bool, at: Timestamp, outbox: &mut Outbox) {
        if begins_frame {
            self.responses.note_frame();
        }
        while !bytes.is_empty() {
            let blank = || {
                let root = match self.method {
                    Some(Method::Infer) => Part::Response,
                    Some(Method::StreamInfer) => Part::StreamResponse,
                    None => Part::AnyResponse,
                };
                let first = self.pending.front().and_then(|first| first.waiting.as_ref());
                Infer::new(root, first.map(|asked| asked.model.clone()), outbox.text_filter.is_some())
            };
            match self.responses.next(&mut bytes, blank) {
                Ok(Some(response)) => self.answer(&response, at, outbox),
                Ok(None) => {}
                // It could have been any request's.
                Err(fault) if self.miss_pending(outbox) => outbox.fault(fault),
                Err(_) => {}
            }
        }
    }

    pub(super) fn miss_requests(&mut self, unseen: Option<u32>, outbox: &mut Outbox) {
        if !self.requests.skip(unseen) && unseen.is_some() && self.method.is_some() {
            outbox.fault(Fault::BytesLost);
        }
    }

    /// Tells whether the hole costs a request.
    pub(super) fn miss_responses(&mut self, unseen: Option<u32>, outbox: &mut Outbox) -> bool {
        !self.responses.skip(unseen) && self.miss_pending(outbox)
    }

    pub(super) fn handle_time(&mut self, now: Timestamp, outbox: &mut Outbox) {
        self.finish_unmarked(outbox, |inference| inference.last_response.is_some_and(|last| last + QUIET <= now));
    }

    /// The server ended the call in good order.
    pub(super) fn close(&mut self, status: Status, at: Timestamp, outbox: &mut Outbox) {
        self.finish_unmarked(outbox, |inference| inference.had_settled_by(at));
        let Some(method) = self.method else { return };
        for mut inference in self.pending.drain(..) {
            inference.close(method, status, self.http_status, at, outbox);
        }
    }

    pub(super) fn end(&mut self, ending: Ending, outbox: &mut Outbox) {
        if let Ending::ByServer(at) | Ending::Reset { at, .. } = ending {
            self.finish_unmarked(outbox, |inference| inference.had_settled_by(at));
        }
        if self.pending.iter().any(|inference| inference.waiting.is_some()) {
            outbox.fault(Fault::RequestUnseen);
        }
        self.pending.drain(..).for_each(|mut inference| inference.report(ending, outbox));
    }

    pub(super) fn exchanges(&mut self) -> impl Iterator<Item = &mut Exchange> {
        self.pending.iter_mut().filter_map(|inference| inference.exchange.as_deref_mut())
    }

    pub(super) fn has_live_request(&self) -> bool {
        self.pending.iter().any(Inference::is_live)
    }

    pub(super) fn was_joined(&self) -> bool {
        self.opened.is_none()
    }

    pub(super) fn buffered(&self) -> usize {
        let pending = self.pending.iter().map(|inference| inference.buffered).sum::<usize>();
        size_of::<Self>() + self.requests.buffered() + self.responses.buffered() + pending
    }

    fn ask(&mut self, request: &Infer, now: Origin, outbox: &mut Outbox) {
        // TensorRT-LLM's `stop` only ends the request that has its id.
        if (self.method.is_none() && !request.is_request()) || request.flag("stop") == Some(true) {
            return;
        }
        // A client that cannot see where a request ends reuses its id only when it has had all of it.
        self.finish_unmarked(outbox, |earlier| earlier.id == request.id && earlier.last_response.is_some());
        if self.pending.len() >= MAX_PENDING {
            return outbox.fault(Fault::LimitExceeded);
        }
        let mut inference = Inference::asked(request, self.began.unwrap_or(now), now.read);
        if let Some(method) = self.method {
            inference.start(method, self.opened, self.caller, outbox);
        }
        self.pending.push_back(inference);
    }

    fn answer(&mut self, response: &Infer, at: Timestamp, outbox: &mut Outbox) {
        let is_final = response.is_error || response.flag("triton_final_response") == Some(true);
        if self.method.is_none() {
            self.learn_method(response, outbox);
        }
        if self.method == Some(Method::Infer) {
            // Its trailers have the last word.
            let unanswered = self.pending.front_mut().filter(|inference| inference.last_response.is_none());
            if let Some(Err(fault)) = unanswered.map(|inference| inference.read(response, at, outbox)) {
                self.miss_pending(outbox);
                outbox.fault(fault);
            }
            return;
        }
        let Some(place) = self.place_of(response, at) else { return self.note_stray(response, is_final, at, outbox) };
        let inference = &mut self.pending[place];
        self.marks_ends |=
            is_final && !response.is_error && response.tensor_count > 0 && inference.last_response.is_some();
        match inference.read(response, at, outbox) {
            Ok(true) => inference.finish(outbox),
            Ok(false) => {}
            Err(fault) => {
                outbox.fault(fault);
                inference.report(Ending::Missed, outbox);
            }
        }
        if is_final {
            self.pending.remove(place);
        }
    }

    fn learn_method(&mut self, response: &Infer, outbox: &mut Outbox) {
        let method = match response.root {
            Part::Response => Method::Infer,
            // With no request to compare it with, any message that begins with a string looks like an error.
            Part::StreamResponse if self.has_live_request() || response.flag("triton_final_response").is_some() => {
                Method::StreamInfer
            }
            _ => return,
        };
        self.method = Some(method);
        self.pending.iter_mut().for_each(|inference| inference.start(method, self.opened, self.caller, outbox));
    }

    fn place_of(&self, response: &Infer, at: Timestamp) -> Option<usize> {
        // A write may be told after a read that followed it.
        let by_id = self.pending.iter().position(|inference| inference.id == response.id && inference.since <= at);
        if by_id.is_some() || !response.id.is_empty() {
            return by_id;
        }
        // Some servers leave the id out, above all of an error.
        let mut live = (0..self.pending.len()).filter(|place| self.pending[*place].is_live());
        live.next().filter(|only| live.next().is_none() && !self.was_joined() && self.pending[*only].since <= at)
    }

    /// Keeps a place for a request that was not seen, so that it is counted once and its responses go to no other.
    fn note_stray(&mut self, response: &Infer, is_final: bool, at: Timestamp, outbox: &mut Outbox) {
        if self.method.is_none() || (response.tensor_count == 0 && !response.is_error) {
            return;
        }
        outbox.fault(Fault::RequestUnseen);
        if !is_final && self.pending.len() < MAX_PENDING {
            let mut unseen = Inference::unseen(response.id.clone());
            unseen.last_response = Some(at);
            self.pending.push_back(unseen);
        }
    }

    /// Ends those of the requests whose end may never be marked that `is_over` picks.
    fn finish_unmarked(&mut self, outbox: &mut Outbox, is_over: impl Fn(&Inference) -> bool) {
        let marks_ends = self.marks_ends || self.method == Some(Method::Infer);
        self.pending.retain_mut(|inference| {
            let will_be_marked = inference.is_promised_an_end || (marks_ends && inference.is_live());
            let has_ended = !will_be_marked && is_over(inference);
            if has_ended {
                inference.finish(outbox);
            }
            !has_ended
        });
    }

    /// Tells whether any request was live. Their places are kept, though their ends may have been missed too.
    fn miss_pending(&mut self, outbox: &mut Outbox) -> bool {
        let was_live = self.has_live_request();
        for inference in &mut self.pending {
            inference.report(Ending::Missed, outbox);
            inference.is_promised_an_end = false;
            inference.last_response.get_or_insert(inference.since);
        }
        was_live
    }
}
