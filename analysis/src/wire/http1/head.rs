//! The head of a message. Only the few headers that matter are kept, so a head may be of any length, and credentials
//! are dropped as they pass.

use std::mem;

use httparse::{EMPTY_HEADER, Header, Status};

use super::{BodyLength, MAX_LINE, is_blank};
use crate::event::Usage;
use crate::wire::Fault;
use crate::wire::dialect::{Proof, Route};
use crate::wire::exchange::{RequestFacts, ResponseFacts};
use crate::wire::framing::Coding;
use crate::wire::provider::Provider;
use crate::wire::traceparent;

const KEPT_HEADERS: [&str; 9] = [
    "content-encoding",
    "content-length",
    "content-type",
    "server",
    "traceparent",
    "transfer-encoding",
    // SGLang's, in place of a request's `content-encoding`.
    "x-body-compressed",
    // TGI's, on a reply that is not streamed.
    "x-generated-tokens",
    "x-prompt-tokens",
];
/// A longer body that is not JSON, sent to a path that is not known, is a file and no prompt.
const MAX_UNTYPED_BODY: u64 = 1 << 20;
const MAX_KEPT_HEADERS: usize = 16;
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
        let length = headers.body_length()?.unwrap_or(BodyLength::Exactly(0));
        let is_upload = || {
            matches!(length, BodyLength::Exactly(bytes) if bytes > MAX_UNTYPED_BODY)
                && !headers.media_type().ends_with("json")
        };
        let route = Route::find(method, target).filter(|(route, _)| route.proof != Proof::Stream || !is_upload());
        let facts = route.map(|(route, model)| RequestFacts {
            route,
            model,
            caller: headers.only("traceparent").and_then(traceparent::parse),
            coding: headers.coding().or_else(|| Coding::of(headers.list("x-body-compressed"))),
        });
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
            headers.body_length()?.unwrap_or(BodyLength::UntilClose)
        };
        let count = |name| headers.only(name)?.parse().ok();
        let usage = Usage { input: count("x-prompt-tokens"), output: count("x-generated-tokens"), ..Usage::default() };
        let named = headers.values("server").find_map(Provider::from_server_header);
        let facts = ResponseFacts {
            status,
            media_type: headers.media_type(),
            has_length: matches!(length, BodyLength::Exactly(_)),
            coding: headers.coding(),
            provider: named.or(usage.output.map(|_| Provider::Tgi)),
            ruled_out: headers.values("server").find_map(Provider::ruled_out_by_server_header),
            usage: usage.unless_blank(),
        };
        Ok((length, facts))
    }
}

#[derive(Clone, Copy)]
struct Headers<'a>(&'a [Header<'a>]);

impl<'a> Headers<'a> {
    fn values(self, name: &str) -> impl Iterator<Item = &'a str> {
        let named = self.0.iter().filter(move |header| header.name.eq_ignore_ascii_case(name));
        named.filter_map(|header| str::from_utf8(header.value).ok())
    }

    fn only(self, name: &str) -> Option<&'a str> {
        let mut values = self.values(name);
        values.next().filter(|_| values.next().is_none())
    }

    fn list(self, name: &str) -> impl Iterator<Item = &'a str> {
        self.values(name).flat_map(|value| value.split(',')).map(str::trim).filter(|item| !item.is_empty())
    }

    fn media_type(self) -> String {
        let content_type = self.values("content-type").next().unwrap_or_default();
        content_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase()
    }

    fn coding(self) -> Option<Coding> {
        Coding::of(self.list("content-encoding").chain(self.list("transfer-encoding")))
    }

    fn body_length(self) -> Result<Option<BodyLength>, Fault> {
        if self.list("transfer-encoding").last().is_some_and(|coding| coding.eq_ignore_ascii_case("chunked")) {
            return Ok(Some(BodyLength::Chunked));
        }
        let mut lengths = self.list("content-length");
        let Some(length) = lengths.next() else { return Ok(None) };
        match length.parse() {
            Ok(bytes) if lengths.all(|other| other == length) => Ok(Some(BodyLength::Exactly(bytes))),
            _ => Err(Fault::InvalidHttp),
        }
    }
}
