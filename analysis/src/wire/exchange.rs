//! One inference request and its response, whatever the transport: from their bodies to events, and how it all ended.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::Fault;
use super::answer::Answer;
use super::body::{Layout, RequestBody, ResponseBody};
use super::dialect::{Proof, Route};
use super::framing::Coding;
use super::outbox::Outbox;
use super::provider::Provider;
use super::tap::{Api, Text};
use super::teller::Teller;
use crate::event::{Outcome, Protocol, RequestEventKind, RequestHead, Usage};
use crate::{ParentSpan, Pid, Timestamp, TraceId};

/// How long the end of a request waits for what may still follow it: the last bytes after the end marker, or the reset
/// that shows that a client had closed and not half-closed.
pub(super) const LINGER: Duration = Duration::from_millis(250);
/// A longer request body is taken to hold a prompt, so that little is held back while that is in doubt.
const MAX_PROMPTLESS: usize = 16 << 10;

/// Where and when a request's first byte was seen.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    pub(super) read: Timestamp,
    pub(super) arrived: Option<Timestamp>,
    pub(super) pid: Pid,
    /// The client, where that is a selected process.
    pub(super) called_by: Option<Pid>,
    pub(super) server_address: Option<IpAddr>,
    pub(super) server_port: u16,
}

pub(super) struct RequestFacts {
    pub(super) route: &'static Route,
    /// Where the path names it.
    pub(super) model: Option<Arc<str>>,
    pub(super) protocol: Protocol,
    pub(super) caller: Option<(TraceId, ParentSpan)>,
    pub(super) coding: Option<Coding>,
}

#[derive(Default)]
pub(super) struct ResponseFacts {
    pub(super) status: u16,
    /// In lower case, without parameters.
    pub(super) media_type: String,
    pub(super) has_length: bool,
    pub(super) coding: Option<Coding>,
    pub(super) provider: Option<Provider>,
    pub(super) ruled_out: Option<Provider>,
    pub(super) usage: Option<Usage>,
}

/// Why nothing more will be seen of an exchange.
#[derive(Clone, Copy)]
pub(super) enum Ending {
    /// The server ended the response, or the connection.
    ByServer(Timestamp),
    /// The client reset the connection, having acknowledged the bytes before this position.
    Reset { at: Timestamp, acknowledged: u64 },
    /// Its deadline passed, or the agent is stopping.
    TimeUp,
    /// The rest cannot be followed.
    Missed,
}

impl Ending {
    /// The client left, and nothing says how much it had read.
    pub(super) fn left_at(at: Timestamp) -> Self {
        Self::Reset { at, acknowledged: u64::MAX }
    }
}

pub(super) struct Exchange {
    teller: Teller,
    pid: Pid,
    route: &'static Route,
    model_in_path: Option<Arc<str>>,
    /// Until the parameters have been told.
    question: Option<RequestBody>,
    asked_for_stream: bool,
    has_prompt: bool,
    usage_in_head: Option<Usage>,
    body: Body,
    answer: Answer,
    last_write: Timestamp,
    whole_at: Option<Timestamp>,
    closed_at: Option<Timestamp>,
    client_shutdown: Option<Timestamp>,
    /// The position of the first byte that was written after the client's shutdown.
    written_after_shutdown: Option<u64>,
}

enum Body {
    Awaited,
    Readable(ResponseBody),
    /// The body of an HTTP error, which may quote the prompt.
    Refusal,
    Compressed {
        streamed: bool,
    },
}

impl Exchange {
    pub(super) fn start(origin: Origin, facts: RequestFacts, outbox: &mut Outbox) -> Option<Box<Self>> {
        let id = outbox.admit()?;
        let start = origin.arrived.map_or(origin.read, |arrived| arrived.min(origin.read));
        let head = RequestHead {
            unix_nanos: outbox.unix_nanos(start),
            first_read: origin.arrived.map(|_| origin.read),
            pid: origin.pid,
            server_address: origin.server_address,
            server_port: origin.server_port,
            protocol: Some(facts.protocol),
            route: facts.route.path.into(),
            operation: facts.route.operation,
            trace: outbox.new_span(facts.caller),
        };
        outbox.relays.begin(id, start, &head, origin.called_by);
        let mut teller = Teller::new(id);
        if facts.route.proof == Proof::Path {
            teller.release(outbox);
        }
        teller.tell(start, RequestEventKind::Started(Box::new(head)), outbox);
        teller.not_before(origin.read);
        let mut answer = Answer::new(facts.route.operation);
        answer.is_tapped = outbox.text_filter.as_ref().is_some_and(|filter| filter.wants_server(origin.pid));
        Some(Box::new(Self {
            teller,
            pid: origin.pid,
            route: facts.route,
            model_in_path: facts.model,
            question: Some(RequestBody::new(facts.coding)),
            asked_for_stream: false,
            has_prompt: false,
            usage_in_head: None,
            body: Body::Awaited,
            answer,
            last_write: origin.read,
            whole_at: None,
            closed_at: None,
            client_shutdown: None,
            written_after_shutdown: None,
        }))
    }

    /// Whether nothing has shown yet that the request runs a model, so that nothing has been told of it.
    pub(super) fn is_unproven(&self) -> bool {
        self.teller.is_holding()
    }

    /// Asked once the response has begun.
    pub(super) fn runs_no_model(&self) -> bool {
        self.is_unproven() && !matches!(self.body, Body::Readable(_))
    }

    pub(super) fn asked_for_stream(&self) -> bool {
        self.asked_for_stream
    }

    pub(super) fn read_request_body(&mut self, bytes: &[u8], outbox: &mut Outbox) {
        let Self { question: Some(question), teller, route, answer, .. } = self else { return };
        let read = question.read(bytes, |plain, length| {
            if matches!(route.proof, Proof::Stream | Proof::Reply) {
                return;
            }
            outbox.relays.read_request_body(teller.id, plain);
            if length > MAX_PROMPTLESS {
                teller.release(outbox);
            }
            if answer.is_tapped {
                teller.text(Text::Request(Api(route), plain.to_vec()), outbox);
            }
        });
        match read {
            Ok(()) => {}
            Err(Fault::Compressed) => self.miss_request_body(self.teller.latest(), outbox),
            Err(fault) => {
                self.teller.fault(fault, outbox);
                self.end_request_body(self.teller.latest(), outbox);
            }
        }
    }

    /// Tells the parameters that have been seen. A body that is not JSON has none, and is for the server to refuse.
    pub(super) fn end_request_body(&mut self, at: Timestamp, outbox: &mut Outbox) {
        let Some((question, is_whole)) = self.question.take().map(RequestBody::into_question) else { return };
        if self.route.proof == Proof::Prompt && (question.has_prompt || !is_whole) {
            self.teller.release(outbox);
        }
        self.has_prompt = question.has_prompt;
        let mut parameters = question.parameters;
        parameters.model = self.model_in_path.take().or(parameters.model);
        self.asked_for_stream = parameters.stream == Some(true);
        parameters.stream = parameters.stream.or((self.route.streams && is_whole).then_some(true));
        self.answer.expect_choices(parameters.choices.unwrap_or(1), is_whole);
        let model = parameters.model.as_deref();
        self.answer.is_tapped &= outbox.text_filter.as_ref().is_some_and(|filter| filter.wants_model(self.pid, model));
        if self.answer.is_tapped && (question.asks_for_usage || !self.asked_for_stream || self.route.always_counts()) {
            self.teller.text(Text::CountsPromised, outbox);
        }
        self.tell(at, RequestEventKind::Asked(Box::new(parameters)), outbox);
    }

    pub(super) fn miss_request_body(&mut self, at: Timestamp, outbox: &mut Outbox) {
        if self.question.is_some() {
            self.teller.fault(Fault::ParametersUnread, outbox);
            self.end_request_body(at, outbox);
        }
    }

    /// Precedes whatever the write holds.
    pub(super) fn note_write(&mut self, at: Timestamp, position: u64) {
        self.last_write = self.last_write.max(at);
        if self.client_shutdown.is_some_and(|shutdown| shutdown < at) {
            self.written_after_shutdown.get_or_insert(position);
        }
    }

    /// As `note_write`, where a write's position says nothing of what the client has read of this response.
    pub(super) fn note_frame(&mut self, at: Timestamp) {
        self.last_write = self.last_write.max(at);
    }

    pub(super) fn note_grpc_status(&mut self, code: u8, outbox: &mut Outbox) {
        self.tell(self.last_write, RequestEventKind::GrpcStatus(code), outbox);
    }

    pub(super) fn note_client_shutdown(&mut self, at: Timestamp, outbox: &mut Outbox) {
        self.client_shutdown.get_or_insert(at);
        outbox.relays.note_client_shutdown(self.teller.id);
    }

    pub(super) fn note_full_socket(&mut self, at: Timestamp, outbox: &mut Outbox) {
        self.tell(at, RequestEventKind::SocketFull, outbox);
    }

    pub(super) fn respond(&mut self, facts: &ResponseFacts, outbox: &mut Outbox) {
        self.end_request_body(self.teller.latest(), outbox);
        let succeeded = (200..300).contains(&facts.status);
        let may_prove = succeeded && (self.route.proof != Proof::Reply || self.has_prompt);
        if may_prove && Layout::labelled(facts) != Layout::Document {
            self.teller.release(outbox);
        }
        let layout = Layout::of(facts, self.route, self.asked_for_stream);
        if self.is_unproven() {
            if !may_prove || self.route.proof != Proof::Reply || layout != Layout::Document {
                return;
            }
            self.answer.lose_text();
        }
        let streamed = succeeded && layout != Layout::Document;
        self.body = match succeeded.then(|| ResponseBody::new(self.route, layout, facts.coding)) {
            None => Body::Refusal,
            Some(Ok(body)) => Body::Readable(body),
            Some(Err(fault)) => {
                outbox.fault(fault);
                Body::Compressed { streamed }
            }
        };
        self.tell(self.last_write, RequestEventKind::Responded { status: facts.status, streamed }, outbox);
        (self.answer.is_streamed, self.answer.ruled_out) = (streamed, facts.ruled_out);
        self.usage_in_head = facts.usage.filter(|_| succeeded);
        self.answer.identify(|| self.route.provider.or(facts.provider), || None, || None);
        self.pass_on_news(outbox);
    }

    pub(super) fn read_response_body(&mut self, bytes: &[u8], outbox: &mut Outbox) -> Result<(), Fault> {
        let Body::Readable(body) = &mut self.body else { return Ok(()) };
        let read = body.read(bytes, &mut self.answer, |answer| self.teller.pass_on(answer, self.last_write, outbox));
        self.note_progress();
        read
    }

    pub(super) fn end_response_body(&mut self, outbox: &mut Outbox) -> Result<(), Fault> {
        match &mut self.body {
            Body::Readable(body) => body.end(&mut self.answer)?,
            Body::Refusal => self.answer.fail(),
            Body::Awaited | Body::Compressed { .. } => self.answer.close(),
        }
        if let Some(usage) = self.usage_in_head {
            self.answer.read_usage(usage);
        }
        if self.answer.has_counts() {
            self.teller.release(outbox);
        }
        self.pass_on_news(outbox);
        Ok(())
    }

    /// The transport says that the answer is whole, even if it is empty.
    pub(super) fn conclude(&mut self, outbox: &mut Outbox) {
        // All that can be wrong with a body that was made from messages is that there was none.
        _ = self.end_response_body(outbox);
        self.answer.close();
        self.note_progress();
    }

    /// The transport says that the server failed.
    pub(super) fn fail(&mut self) {
        self.answer.fail();
        self.note_progress();
    }

    pub(super) fn lose_text(&mut self) {
        self.answer.lose_text();
    }

    pub(super) fn has_finished_every_choice(&self) -> bool {
        self.whole_at.is_some()
    }

    /// Whether a body that has no stated length stops in mid-document here.
    pub(super) fn is_in_mid_document(&self) -> bool {
        matches!(&self.body, Body::Readable(body) if body.is_in_mid_document())
    }

    /// Whether the server has said its last word, so that whatever follows can change no figure.
    pub(super) fn is_closed(&self) -> bool {
        self.closed_at.is_some()
    }

    /// Whether the answer was completed after the client's FIN, so that only a reset can tell if anyone read it.
    pub(super) fn may_be_unread(&self) -> bool {
        self.client_shutdown.zip(self.whole_at).is_some_and(|(shutdown, whole)| shutdown < whole)
    }

    pub(super) fn deadline(&self) -> Option<Timestamp> {
        let left_satisfied = self.client_shutdown.filter(|_| self.whole_at.is_some() && !self.may_be_unread());
        self.closed_at.or(left_satisfied).map(|since| since + LINGER)
    }

    pub(super) fn buffered(&self) -> usize {
        let body = if let Body::Readable(body) = &self.body { body.buffered() } else { 0 };
        let request = self.question.as_ref().map_or(0, RequestBody::buffered);
        let held_text = if self.is_unproven() && self.answer.is_tapped { MAX_PROMPTLESS } else { 0 };
        body + request + held_text + self.answer.buffered()
    }

    pub(super) fn end(mut self, ending: Ending, outbox: &mut Outbox) {
        outbox.dismiss();
        self.end_request_body(self.teller.latest(), outbox);
        let (outcome, at) = self.verdict(ending);
        let is_timed = match outcome {
            Outcome::Aborted => true,
            Outcome::Incomplete => self.is_closed(),
            Outcome::Ok | Outcome::Error => false,
        };
        if is_timed {
            self.tell(at, RequestEventKind::DurationEnded(at), outbox);
        }
        self.tell(at, RequestEventKind::Ended(outcome), outbox);
        if self.is_unproven() {
            outbox.relays.discard(self.teller.id);
        }
    }

    fn verdict(&self, ending: Ending) -> (Outcome, Timestamp) {
        let is_whole = self.whole_at.is_some();
        let is_unread = |acknowledged| self.may_be_unread() && self.written_after_shutdown >= Some(acknowledged);
        match ending {
            // It may hold an error event, and a client that left may have had the end marker.
            _ if matches!(self.body, Body::Compressed { streamed: true }) => (Outcome::Incomplete, self.last_write),
            Ending::Missed if !self.is_closed() => (Outcome::Incomplete, self.last_write),
            Ending::TimeUp if !is_whole => (Outcome::Incomplete, self.last_write),
            Ending::Reset { at, acknowledged } if !is_whole || is_unread(acknowledged) => {
                (Outcome::Aborted, self.client_shutdown.unwrap_or(at))
            }
            Ending::ByServer(at) if !is_whole => match self.client_shutdown {
                Some(shutdown) => (Outcome::Aborted, shutdown),
                None => (Outcome::Error, at),
            },
            _ => (self.answer.outcome(), self.last_write),
        }
    }

    fn pass_on_news(&mut self, outbox: &mut Outbox) {
        self.teller.pass_on(&mut self.answer, self.last_write, outbox);
        self.note_progress();
    }

    fn note_progress(&mut self) {
        let at = self.last_write;
        self.whole_at = self.answer.is_whole().then(|| self.whole_at.unwrap_or(at));
        self.closed_at = self.closed_at.or(self.answer.is_closed().then_some(at));
    }

    fn tell(&mut self, at: Timestamp, kind: RequestEventKind, outbox: &mut Outbox) {
        self.teller.tell(at, kind, outbox);
    }
}
