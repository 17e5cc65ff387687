//! The head of a message. Only the few headers that matter are kept, so a head may be of any length, and credentials
//! are dropped as they pass.

use std::mem;

use httparse::{EMPTY_HEADER, Status};

use super::{BodyLength, MAX_LINE, is_blank};
use crate::event::Protocol;
use crate::wire::Fault;
use crate::wire::exchange::{RequestFacts, ResponseFacts};
use crate::wire::headers::{Headers, KEPT_HEADERS, MAX_KEPT_HEADERS};

const METHODS: [&str; 9] = ["POST ", "GET ", "HEAD ", "OPTIONS ", "PUT ", "DELETE ", "PATCH ", "CONNECT ", "TRACE "];

#[derive(Clone, Copy)]
pub(in crate::wire) enum Side {
    Requests,
    Responses,
}

impl Side {
    /// Whether a message could begin with these bytes, however few they are.
    pub(in crate::wire) fn may_begin_with(self, bytes: &[u8]) -> bool {
        let agrees = |opening: &&str| opening.bytes().zip(bytes).all(|(expected, byte)| expected == *byte);
        match self {
            Self::Requests => METHODS.iter().any(agrees),
            Self::Responses => agrees(&"HTTP/1."),
        }
    }

    /// Whether to look for a request here when the place in the stream is unknown. Of a few bytes, only the start of
    /// `POST` will do: a false start on another method could swallow it.
    pub(in crate::wire) fn resumes_requests(bytes: &[u8]) -> bool {
        (!bytes.is_empty() && b"POST ".starts_with(bytes))
            || METHODS.iter().any(|method| bytes.starts_with(method.as_bytes()))
    }
}

/// What of a method decides how its response is delimited.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::wire) enum Method {
    Head,
    Connect,
    Other,
}

#[derive(Default)]
pub(super) struct HeadLines {
    kept: Vec<u8>,
    headers: usize,
}

impl HeadLines {
    pub(super) fn is_empty(&self) -> bool {
        self.kept.is_empty()
    }

    pub(super) fn buffered(&self) -> usize {
        self.kept.capacity()
    }

    /// Refuses a first line as soon as its start shows that it is not HTTP, or that it is too long.
    pub(super) fn check_unfinished(&self, side: Side, line: &[u8]) -> Result<(), Fault> {
        match self.is_empty() {
            true if !side.may_begin_with(line) => Err(Fault::NotHttp),
            true if line.len() == MAX_LINE => Err(Fault::LimitExceeded),
            _ => Ok(()),
        }
    }

    /// Gives the head at its last line.
    pub(super) fn push(&mut self, side: Side, line: &[u8]) -> Result<Option<Head>, Fault> {
        self.check_unfinished(side, line)?;
        if self.is_empty() {
            self.kept.extend_from_slice(line);
        } else if is_blank(line) {
            self.kept.extend_from_slice(line);
            return Ok(Some(Head(mem::take(self).kept)));
        } else if is_kept_header(line)? {
            self.headers += 1;
            if self.headers > MAX_KEPT_HEADERS {
                return Err(Fault::LimitExceeded);
            }
            self.kept.extend_from_slice(line);
        }
        Ok(None)
    }
}

fn is_kept_header(line: &[u8]) -> Result<bool, Fault> {
    let (folded, cut) = (matches!(line, [b' ' | b'\t', ..]), !line.ends_with(b"\n"));
    if folded || cut {
        return Ok(false);
    }
    let name_end = line.iter().position(|byte| *byte == b':' || !byte.is_ascii_graphic());
    match name_end.map(|end| line.split_at(end)) {
        Some((name, [b':', ..])) => Ok(KEPT_HEADERS.iter().any(|kept| name.eq_ignore_ascii_case(kept.as_bytes()))),
        _ => Err(Fault::InvalidHttp),
    }
}

/// A first line and the kept headers.
pub(in crate::wire) struct Head(Vec<u8>);

impl Head {
    /// The facts are absent unless the request may be for inference.
    pub(in crate::wire) fn request(&self) -> Result<(Method, BodyLength, Option<RequestFacts>), Fault> {
        let mut headers = [EMPTY_HEADER; MAX_KEPT_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        let (Ok(Status::Complete(_)), Some(method), Some(target)) =
            (request.parse(&self.0), request.method, request.path)
        else {
            return Err(Fault::InvalidHttp);
        };
        let headers = Headers(request.headers);
        let length = body_length(headers)?.unwrap_or(BodyLength::Exactly(0));
        let stated = if let BodyLength::Exactly(bytes) = length { Some(bytes) } else { None };
        let protocol = if request.version == Some(0) { Protocol::Http10 } else { Protocol::Http11 };
        let facts = headers.request_facts(method, target, stated, protocol);
        let method = match method {
            "HEAD" => Method::Head,
            "CONNECT" => Method::Connect,
            _ => Method::Other,
        };
        Ok((method, length, facts))
    }

    pub(in crate::wire) fn response(&self, method: Method) -> Result<(BodyLength, ResponseFacts), Fault> {
        let mut headers = [EMPTY_HEADER; MAX_KEPT_HEADERS];
        let mut response = httparse::Response::new(&mut headers);
        let (Ok(Status::Complete(_)), Some(status)) = (response.parse(&self.0), response.code) else {
            return Err(Fault::InvalidHttp);
        };
        let headers = Headers(response.headers);
        let length = if method == Method::Head || matches!(status, 100..200 | 204 | 304) {
            BodyLength::Exactly(0)
        } else {
            body_length(headers)?.unwrap_or(BodyLength::UntilClose)
        };
        Ok((length, headers.response_facts(status, matches!(length, BodyLength::Exactly(_)))))
    }
}

fn body_length(headers: Headers<'_>) -> Result<Option<BodyLength>, Fault> {
    if headers.list("transfer-encoding").last().is_some_and(|coding| coding.eq_ignore_ascii_case("chunked")) {
        return Ok(Some(BodyLength::Chunked));
    }
    let mut lengths = headers.list("content-length");
    let Some(length) = lengths.next() else { return Ok(None) };
    match length.parse() {
        Ok(bytes) if lengths.all(|other| other == length) => Ok(Some(BodyLength::Exactly(bytes))),
        _ => Err(Fault::InvalidHttp),
    }
}
