//! One stream, from its heads and DATA to an exchange or a gRPC call. Where a head is partly blank, DATA decides.
//!
//! A method that gives a `bool` tells whether the stream is still of use.

use std::mem;

use super::fields::Fields;
use crate::Timestamp;
use crate::event::Protocol;
use crate::wire::Fault;
use crate::wire::dialect::Route;
use crate::wire::exchange::{Ending, Exchange, Origin, RequestFacts, ResponseFacts};
use crate::wire::framing::Coding;
use crate::wire::grpc::{Call, Method, Status};
use crate::wire::headers::Headers;
use crate::wire::outbox::Outbox;

pub(super) enum Stream {
    /// A `POST` to a path that is blank.
    Pathless(Origin, RequestFacts),
    Http(Box<Exchange>, Response),
    Grpc(Box<Call>),
    Over,
}

pub(super) enum Response {
    Awaited,
    /// Its media type is blank.
    Unlabelled(Box<ResponseFacts>),
    Begun,
}

impl Stream {
    /// Absent unless it may be for inference.
    pub(super) fn open(fields: &Fields, origin: Origin, outbox: &mut Outbox) -> Option<Self> {
        let kept = fields.headers();
        let headers = Headers(&kept);
        let method = fields.get(":method").or(fields.has_blanks.then_some("POST")).filter(|it| *it == "POST")?;
        let Some(path) = fields.get(":path") else {
            let facts = headers.facts_of(Route::pathless(), None, Protocol::Http2);
            return fields.has_blanks.then_some(Self::Pathless(origin, facts));
        };
        if let Some(method) = Method::of(path) {
            return Some(Self::Grpc(Call::opened(Some(method), origin, headers.caller())));
        }
        if headers.media_type().starts_with("application/grpc") {
            return None;
        }
        let length = fields.get("content-length").and_then(|length| length.parse().ok());
        let facts = headers.request_facts(method, path, length, Protocol::Http2)?;
        Exchange::start(origin, facts, outbox).map(Self::asked)
    }

    pub(super) fn asked(exchange: Box<Exchange>) -> Self {
        Self::Http(exchange, Response::Awaited)
    }

    /// From the start of a DATA frame on a stream that was opened unseen.
    pub(super) fn adopt(data: &[u8]) -> Option<Self> {
        Call::may_begin_with(data).then(|| Self::Grpc(Call::joined()))
    }

    pub(super) fn read_request(&mut self, bytes: &[u8], began: Option<Origin>, now: Origin, out: &mut Outbox) -> bool {
        *self = match mem::replace(self, Self::Over) {
            Self::Pathless(origin, facts) if Call::may_begin_with(bytes) => {
                Self::Grpc(Call::opened(None, origin, facts.caller))
            }
            Self::Pathless(origin, facts) => Exchange::start(origin, facts, out).map_or(Self::Over, Self::asked),
            stream => stream,
        };
        match self {
            Self::Http(exchange, _) => exchange.read_request_body(bytes, out),
            Self::Grpc(call) => call.read_requests(bytes, began, now, out),
            Self::Pathless(..) | Self::Over => return false,
        }
        true
    }

    pub(super) fn end_request(&mut self, at: Timestamp, outbox: &mut Outbox) -> bool {
        if let Self::Http(exchange, _) = self {
            exchange.end_request_body(at, outbox);
        }
        matches!(self, Self::Http(..) | Self::Grpc(_))
    }

    /// Takes any of the server's header blocks.
    pub(super) fn respond(&mut self, fields: &Fields, at: Timestamp, outbox: &mut Outbox) -> bool {
        let status = fields.get(":status").and_then(|status| status.parse::<u16>().ok());
        match (&mut *self, status) {
            (Self::Grpc(call), Some(status @ 200..)) => call.http_status = status,
            (Self::Http(_, Response::Awaited), None) => {
                let fault = if fields.has_blanks { Fault::BytesLost } else { Fault::InvalidHttp };
                return self.miss_response(None, &mut Some(fault), outbox);
            }
            (Self::Http(exchange, response @ Response::Awaited), Some(status @ 200..)) => {
                let kept = fields.headers();
                let facts = Headers(&kept).response_facts(status, fields.get("content-length").is_some());
                exchange.note_frame(at);
                if fields.has_blanks && facts.media_type.is_empty() {
                    *response = Response::Unlabelled(Box::new(facts));
                    return true;
                }
                *response = Response::Begun;
                exchange.respond(&facts, outbox);
                return !exchange.runs_no_model();
            }
            _ => {}
        }
        true
    }

    pub(super) fn read_response(&mut self, bytes: &[u8], begins_frame: bool, at: Timestamp, out: &mut Outbox) -> bool {
        match self {
            Self::Http(exchange, response) => {
                let read = begin_body(exchange, response, bytes, at, out);
                match read.and_then(|()| exchange.read_response_body(bytes, out)) {
                    Ok(()) => !exchange.runs_no_model(),
                    Err(fault) => self.miss_response(None, &mut Some(fault), out),
                }
            }
            Self::Grpc(call) => {
                call.read_responses(bytes, begins_frame, at, out);
                true
            }
            Self::Pathless(..) | Self::Over => false,
        }
    }

    pub(super) fn end_response(&mut self, trailers: Option<&Fields>, at: Timestamp, outbox: &mut Outbox) {
        match self {
            Self::Http(exchange, response) => {
                let begun = begin_body(exchange, response, &[], at, outbox);
                if let Err(fault) = begun.and_then(|()| exchange.end_response_body(outbox)) {
                    self.miss_response(None, &mut Some(fault), outbox);
                }
            }
            Self::Grpc(call) => call.close(trailers.map_or(Status::Failed, grpc_status), at, outbox),
            Self::Pathless(..) | Self::Over => {}
        }
    }

    /// `unseen` is how much of the stream's DATA was in the hole, where that is known.
    pub(super) fn miss_request(&mut self, unseen: Option<u32>, at: Timestamp, outbox: &mut Outbox) -> bool {
        match self {
            Self::Http(exchange, _) => exchange.miss_request_body(at, outbox),
            Self::Grpc(call) => call.miss_requests(unseen, outbox),
            Self::Pathless(..) | Self::Over => return false,
        }
        true
    }

    /// Takes `fault` and counts it, if the hole costs a request.
    pub(super) fn miss_response(&mut self, unseen: Option<u32>, fault: &mut Option<Fault>, out: &mut Outbox) -> bool {
        let is_costly = match self {
            Self::Http(exchange, _) => !exchange.is_closed() && !exchange.is_unproven(),
            Self::Grpc(call) => call.miss_responses(unseen, out),
            Self::Pathless(..) | Self::Over => false,
        };
        if let Some(fault) = fault.take_if(|_| is_costly) {
            out.fault(fault);
        }
        let goes_on = matches!(self, Self::Grpc(_));
        if !goes_on {
            mem::replace(self, Self::Over).end(Ending::Missed, out);
        }
        goes_on
    }

    pub(super) fn handle_time(&mut self, now: Timestamp, outbox: &mut Outbox) -> bool {
        match self {
            Self::Http(exchange, _) => return exchange.deadline().is_none_or(|due| now < due),
            Self::Grpc(call) => call.handle_time(now, outbox),
            Self::Pathless(..) | Self::Over => {}
        }
        true
    }

    pub(super) fn end(self, ending: Ending, outbox: &mut Outbox) {
        match self {
            Self::Http(exchange, _) => exchange.end(ending, outbox),
            Self::Grpc(mut call) => call.end(ending, outbox),
            Self::Pathless(..) | Self::Over => {}
        }
    }

    pub(super) fn for_each_exchange(&mut self, mut note: impl FnMut(&mut Exchange)) {
        match self {
            Self::Http(exchange, _) => note(exchange),
            Self::Grpc(call) => call.exchanges().for_each(note),
            Self::Pathless(..) | Self::Over => {}
        }
    }

    pub(super) fn has_live_request(&self) -> bool {
        matches!(self, Self::Http(..)) || matches!(self, Self::Grpc(call) if call.has_live_request())
    }

    pub(super) fn is_adopted_and_idle(&self) -> bool {
        matches!(self, Self::Grpc(call) if call.was_joined() && !call.has_live_request())
    }

    /// An exchange itself is bounded by the limit on live requests.
    pub(super) fn buffered(&self) -> usize {
        match self {
            Self::Http(exchange, Response::Unlabelled(facts)) => exchange.buffered() + facts.media_type.capacity(),
            Self::Http(exchange, _) => exchange.buffered(),
            Self::Grpc(call) => call.buffered(),
            Self::Pathless(..) | Self::Over => size_of::<Self>(),
        }
    }
}

/// Precedes every piece of a body. The first shows what an unlabelled one is.
fn begin_body(
    exchange: &mut Exchange,
    response: &mut Response,
    bytes: &[u8],
    at: Timestamp,
    outbox: &mut Outbox,
) -> Result<(), Fault> {
    exchange.note_frame(at);
    let mut facts = match mem::replace(response, Response::Begun) {
        Response::Awaited => return Err(Fault::InvalidHttp),
        Response::Begun => return Ok(()),
        Response::Unlabelled(facts) => facts,
    };
    facts.coding = facts.coding.or(Coding::by_first_byte(bytes));
    let is_stream = exchange.asked_for_stream() && !facts.has_length;
    let media_type = match bytes {
        // `data`, `event`, `id`, `retry` or a comment.
        [b'd' | b'e' | b'i' | b'r' | b':', ..] => "text/event-stream",
        [b'{', ..] if is_stream => "application/x-ndjson",
        _ if is_stream => "text/event-stream",
        _ => "application/json",
    };
    facts.media_type = media_type.into();
    exchange.respond(&facts, outbox);
    Ok(())
}

fn grpc_status(trailers: &Fields) -> Status {
    match trailers.get("grpc-status").map(str::parse::<u8>) {
        Some(Ok(code)) => Status::Code(code),
        None if trailers.has_blanks && trailers.get("grpc-message").is_none_or(str::is_empty) => {
            if trailers.has_strangers { Status::Unread } else { Status::AsBefore }
        }
        _ => Status::Failed,
    }
}
