//! One inference request and its response, whatever the transport: from their bodies to events, and how it all ended.

use std::net::IpAddr;
use std::time::Duration;

use super::Fault;
use super::answer::Answer;
use super::dialect::{Dialect, Route};
use super::framing::{EventKind, EventStream, Skim};
use super::outbox::Outbox;
use super::provider::Provider;
use super::tap::{Api, Text};
use crate::event::{Outcome, RequestEventKind, RequestHead};
use crate::{ParentSpan, Pid, RequestId, Timestamp, TraceId};

/// How long the end of a request waits for what may still follow it: the last bytes after the end marker, or the reset
/// that shows that a client had closed and not half-closed.
const LINGER: Duration = Duration::from_millis(250);

/// Where and when a request's first byte was seen.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    pub(super) read: Timestamp,
    pub(super) arrived: Option<Timestamp>,
    pub(super) pid: Pid,
    pub(super) server_address: Option<IpAddr>,
    pub(super) server_port: u16,
}

pub(super) struct RequestFacts {
    pub(super) route: &'static Route,
    pub(super) caller: Option<(TraceId, ParentSpan)>,
}

pub(super) struct ResponseFacts {
    pub(super) status: u16,
    /// In lower case, without parameters.
    pub(super) media_type: String,
    pub(super) compressed: bool,
    pub(super) provider: Option<Provider>,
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

pub(super) struct Exchange {
    id: RequestId,
    pid: Pid,
    dialect: &'static dyn Dialect,
    /// The time of the last event, which no later one may precede.
    latest: Timestamp,
    /// The request's body, until the parameters have been told.
    question: Option<Skim>,
    asked_for_stream: bool,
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
    Events(EventStream),
    Document(Skim),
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
            route: facts.route.path.into(),
            operation: facts.route.operation,
            trace: outbox.new_span(facts.caller),
        };
        outbox.event(id, start, RequestEventKind::Started(Box::new(head)));
        let dialect = facts.route.dialect;
        let mut answer = Answer::new(facts.route.operation);
        answer.is_tapped = outbox.text_filter.as_ref().is_some_and(|filter| filter.wants_server(origin.pid));
        Some(Box::new(Self {
            id,
            pid: origin.pid,
            dialect,
            latest: origin.read,
            question: Some(Skim::new(dialect.request_members())),
            asked_for_stream: false,
            body: Body::Awaited,
            answer,
            last_write: origin.read,
            whole_at: None,
            closed_at: None,
            client_shutdown: None,
            written_after_shutdown: None,
        }))
    }

    pub(super) fn read_request_body(&mut self, bytes: &[u8], outbox: &mut Outbox) {
        if let Some(question) = &mut self.question {
            question.feed(bytes);
            self.tap_body(Text::Request, bytes, outbox);
        }
    }

    /// Tells the parameters that have been seen. A body that is not JSON has none, and is for the server to refuse.
    pub(super) fn end_request_body(&mut self, at: Timestamp, outbox: &mut Outbox) {
        let Some(question) = self.question.take() else { return };
        let parameters = self.dialect.read_request(&question.into_settled_members()).unwrap_or_default();
        self.asked_for_stream = parameters.stream == Some(true);
        self.answer.expect_choices(parameters.choices.unwrap_or(1));
        let model = parameters.model.as_deref();
        self.answer.is_tapped &= outbox.text_filter.as_ref().is_some_and(|filter| filter.wants_model(self.pid, model));
        self.tell(at, RequestEventKind::Asked(Box::new(parameters)), outbox);
    }

    pub(super) fn miss_request_body(&mut self, at: Timestamp, outbox: &mut Outbox) {
        if self.question.is_some() {
            outbox.fault(Fault::ParametersUnread);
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

    pub(super) fn note_client_shutdown(&mut self, at: Timestamp) {
        self.client_shutdown.get_or_insert(at);
    }

    pub(super) fn note_full_socket(&mut self, at: Timestamp, outbox: &mut Outbox) {
        self.tell(at, RequestEventKind::SocketFull, outbox);
    }

    pub(super) fn respond(&mut self, facts: &ResponseFacts, outbox: &mut Outbox) {
        self.end_request_body(self.latest, outbox);
        let succeeded = (200..300).contains(&facts.status);
        let streamed = succeeded
            && (facts.media_type == "text/event-stream"
                || (self.asked_for_stream && !facts.media_type.ends_with("json")));
        self.body = if !succeeded {
            Body::Refusal
        } else if facts.compressed {
            outbox.fault(Fault::Compressed);
            Body::Compressed { streamed }
        } else if streamed {
            Body::Events(EventStream::new(self.dialect.event_members()))
        } else {
            Body::Document(Skim::new(self.dialect.reply_members()))
        };
        self.tell(self.last_write, RequestEventKind::Responded { status: facts.status, streamed }, outbox);
        self.answer.identify(|| facts.provider, || None, || None);
        self.pass_on_news(outbox);
    }

    pub(super) fn read_response_body(&mut self, mut bytes: &[u8], outbox: &mut Outbox) -> Result<(), Fault> {
        if let Body::Document(document) = &mut self.body {
            document.feed(bytes);
            self.tap_body(Text::Reply, bytes, outbox);
        }
        while let Body::Events(events) = &mut self.body
            && !self.answer.is_closed()
            && let Some(event) = events.next(&mut bytes)?
        {
            match (event.kind, event.data.trim_ascii()) {
                (EventKind::Error, _) => self.answer.fail(),
                (EventKind::Ping, _) | (_, b"") => {}
                (EventKind::Message, data) => self.dialect.read_event(data, &mut self.answer)?,
            }
            self.pass_on_news(outbox);
        }
        Ok(())
    }

    pub(super) fn end_response_body(&mut self, outbox: &mut Outbox) -> Result<(), Fault> {
        match &mut self.body {
            Body::Awaited => {}
            Body::Events(_) => self.answer.expect_no_more_choices(),
            Body::Document(document) => self.dialect.read_reply(&document.take_document()?, &mut self.answer)?,
            Body::Refusal => self.answer.fail(),
            Body::Compressed { .. } => {}
        }
        if !matches!(self.body, Body::Events(_)) || self.answer.is_whole() {
            self.answer.close();
        }
        self.pass_on_news(outbox);
        Ok(())
    }

    /// Whether a body that has no stated length stops in mid-document here.
    pub(super) fn is_in_mid_document(&self) -> bool {
        matches!(&self.body, Body::Document(document) if document.is_unfinished())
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
        let body = match &self.body {
            Body::Events(events) => events.buffered(),
            Body::Document(document) => document.buffered(),
            _ => 0,
        };
        body + self.question.as_ref().map_or(0, Skim::buffered) + self.answer.buffered()
    }

    pub(super) fn end(mut self, ending: Ending, outbox: &mut Outbox) {
        self.end_request_body(self.latest, outbox);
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

    fn tap_body(&self, body: fn(Api, Vec<u8>) -> Text, bytes: &[u8], outbox: &mut Outbox) {
        if self.answer.is_tapped {
            outbox.text(self.id, body(Api(self.dialect), bytes.to_vec()));
        }
    }

    fn pass_on_news(&mut self, outbox: &mut Outbox) {
        self.answer.take_texts().for_each(|text| outbox.text(self.id, text));
        let at = self.last_write;
        for news in self.answer.take_news() {
            self.latest = self.latest.max(at);
            outbox.event(self.id, self.latest, news);
        }
        self.whole_at = self.answer.is_whole().then(|| self.whole_at.unwrap_or(at));
        self.closed_at = self.closed_at.or(self.answer.is_closed().then_some(at));
    }

    fn tell(&mut self, at: Timestamp, kind: RequestEventKind, outbox: &mut Outbox) {
        self.latest = self.latest.max(at);
        outbox.event(self.id, self.latest, kind);
    }
}
