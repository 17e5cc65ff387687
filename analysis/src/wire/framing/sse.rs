//! Server-sent events, as the HTML standard defines their stream.

use std::borrow::Cow;
use std::mem;

use memchr::memchr2;

use super::{Members, Skim};
use crate::wire::Fault;

/// Longer data is skimmed, whether or not it came in one piece, so that the result never depends on the split.
const MAX_VERBATIM: usize = 16 << 10;
/// Enough of a line to know its field, and the event types that matter.
const LINE_OPENING: usize = 32;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub(in crate::wire) struct ServerEvent<'a> {
    pub(in crate::wire) kind: EventKind,
    /// With the white space around it, which means nothing to JSON.
    pub(in crate::wire) data: Cow<'a, [u8]>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(in crate::wire) enum EventKind {
    #[default]
    Message,
    Ping,
    Error,
}

pub(in crate::wire) struct EventStream {
    wanted: Members,
    is_first_line: bool,
    after_cr: bool,
    /// The start of the current line, until it proves to be data.
    opening: Vec<u8>,
    in_data_line: bool,
    kind: EventKind,
    data: Data,
}

enum Data {
    Absent,
    Verbatim(Vec<u8>),
    Skimmed(Box<Skim>),
}

impl EventStream {
    /// `wanted` is what to keep of an event that is too long to keep whole.
    pub(in crate::wire) fn new(wanted: Members) -> Self {
        Self {
            wanted,
            is_first_line: true,
            after_cr: false,
            opening: Vec::new(),
            in_data_line: false,
            kind: EventKind::Message,
            data: Data::Absent,
        }
    }

    /// Takes the next event off the front of `bytes`. `None` means that they are used up.
    pub(in crate::wire) fn next<'a>(&mut self, bytes: &mut &'a [u8]) -> Result<Option<ServerEvent<'a>>, Fault> {
        while let [first, after_first @ ..] = *bytes {
            if mem::take(&mut self.after_cr) && *first == b'\n' {
                *bytes = after_first;
                continue;
            }
            let (line, rest) = bytes.split_at(memchr2(b'\n', b'\r', bytes).unwrap_or(bytes.len()));
            if let Some((data, rest)) = self.whole_event(line, rest) {
                *bytes = rest;
                return Ok(Some(self.dispatch(Cow::Borrowed(data))));
            }
            self.extend_line(line);
            *bytes = rest;
            if let Some(line_end) = bytes.split_off_first() {
                self.after_cr = *line_end == b'\r';
                if let Some(data) = self.end_line()? {
                    return Ok(Some(self.dispatch(Cow::Owned(data))));
                }
            }
        }
        Ok(None)
    }

    pub(in crate::wire) fn buffered(&self) -> usize {
        match &self.data {
            Data::Absent => 0,
            Data::Verbatim(data) => data.capacity(),
            Data::Skimmed(skim) => skim.buffered(),
        }
    }

    /// The usual case, which needs no copy: one data line and its blank line in the same write.
    fn whole_event<'a>(&self, line: &'a [u8], rest: &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
        let data = line.strip_prefix(b"data:").filter(|data| data.len() <= MAX_VERBATIM)?;
        let rest = rest.strip_prefix(b"\n\n").or_else(|| rest.strip_prefix(b"\r\n\r\n"))?;
        (self.opening.is_empty() && matches!(self.data, Data::Absent)).then_some((data, rest))
    }

    fn dispatch<'a>(&mut self, data: Cow<'a, [u8]>) -> ServerEvent<'a> {
        self.is_first_line = false;
        ServerEvent { kind: mem::take(&mut self.kind), data }
    }

    fn extend_line(&mut self, mut piece: &[u8]) {
        while !self.in_data_line {
            let Some(byte) = piece.split_off_first().filter(|_| self.opening.len() < LINE_OPENING) else { return };
            self.opening.push(*byte);
            if self.is_first_line && self.opening == BYTE_ORDER_MARK {
                self.is_first_line = false;
                self.opening.clear();
            } else if self.opening == b"data:" {
                self.in_data_line = true;
                self.opening.clear();
                match self.data {
                    Data::Absent => self.data = Data::Verbatim(Vec::new()),
                    _ => self.extend_data(b"\n"),
                }
            }
        }
        self.extend_data(piece);
    }

    fn extend_data(&mut self, piece: &[u8]) {
        match &mut self.data {
            Data::Absent => {}
            Data::Verbatim(data) if data.len() + piece.len() <= MAX_VERBATIM => data.extend_from_slice(piece),
            Data::Verbatim(data) => {
                let mut skim = Box::new(Skim::new(self.wanted));
                skim.feed(data);
                skim.feed(piece);
                self.data = Data::Skimmed(skim);
            }
            Data::Skimmed(skim) => skim.feed(piece),
        }
    }

    /// Gives the event's data, if the line was the blank one that ends it.
    fn end_line(&mut self) -> Result<Option<Vec<u8>>, Fault> {
        self.is_first_line = false;
        let is_blank = !mem::take(&mut self.in_data_line) && self.opening.is_empty();
        if let Some(name) = self.opening.strip_prefix(b"event:") {
            self.kind = match name.trim_ascii() {
                b"error" => EventKind::Error,
                b"ping" => EventKind::Ping,
                _ => EventKind::Message,
            };
        }
        self.opening.clear();
        if !is_blank {
            return Ok(None);
        }
        match mem::replace(&mut self.data, Data::Absent) {
            Data::Absent => {
                self.kind = EventKind::Message;
                Ok(None)
            }
            Data::Verbatim(data) => Ok(Some(data)),
            Data::Skimmed(mut skim) => skim.take_document().map(Some),
        }
    }
}
