//! Server-sent events, as the HTML standard defines their stream.

use std::borrow::Cow;
use std::mem;

use memchr::memchr2;

use super::gathered::{Gathered, MAX_VERBATIM};
use super::{EventKind, Members, ServerEvent};
use crate::wire::Fault;

/// Enough of a line to know its field, and the event types that matter.
const LINE_OPENING: usize = 32;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub(in crate::wire) struct EventStream {
    wanted: Members,
    is_first_line: bool,
    after_cr: bool,
    /// The start of the current line, until it proves to be data.
    opening: Vec<u8>,
    in_data_line: bool,
    kind: EventKind,
    data: Option<Gathered>,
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
            data: None,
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
        self.data.as_ref().map_or(0, Gathered::buffered)
    }

    /// The usual case, which needs no copy: one data line and its blank line in the same write.
    fn whole_event<'a>(&self, line: &'a [u8], rest: &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
        let data = line.strip_prefix(b"data:").filter(|data| data.len() <= MAX_VERBATIM)?;
        let rest = rest.strip_prefix(b"\n\n").or_else(|| rest.strip_prefix(b"\r\n\r\n"))?;
        (self.opening.is_empty() && self.data.is_none()).then_some((data, rest))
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
                match &mut self.data {
                    None => self.data = Some(Gathered::default()),
                    Some(data) => data.extend(b"\n", self.wanted),
                }
            }
        }
        self.data.get_or_insert_default().extend(piece, self.wanted);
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
        if self.data.is_none() {
            self.kind = EventKind::Message;
        }
        self.data.take().map(Gathered::into_data).transpose()
    }
}
