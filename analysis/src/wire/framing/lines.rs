//! Newline-delimited JSON.

use std::borrow::Cow;

use memchr::memchr;

use super::gathered::{Gathered, MAX_VERBATIM};
use super::{EventKind, Members, ServerEvent};
use crate::wire::Fault;

pub(in crate::wire) struct Lines {
    wanted: Members,
    unfinished: Option<Gathered>,
}

impl Lines {
    /// `wanted` is what to keep of a line that is too long to keep whole.
    pub(in crate::wire) fn new(wanted: Members) -> Self {
        Self { wanted, unfinished: None }
    }

    /// Takes the next line off the front of `bytes`. `None` means that they are used up.
    pub(in crate::wire) fn next<'a>(&mut self, bytes: &mut &'a [u8]) -> Result<Option<ServerEvent<'a>>, Fault> {
        let (line, rest) = bytes.split_at(memchr(b'\n', bytes).unwrap_or(bytes.len()));
        let Some(rest) = rest.strip_prefix(b"\n") else {
            if !line.is_empty() {
                self.unfinished.get_or_insert_default().extend(line, self.wanted);
            }
            *bytes = rest;
            return Ok(None);
        };
        *bytes = rest;
        let data = if self.unfinished.is_none() && line.len() <= MAX_VERBATIM {
            Cow::Borrowed(line)
        } else {
            let mut data = self.unfinished.take().unwrap_or_default();
            data.extend(line, self.wanted);
            Cow::Owned(data.into_data()?)
        };
        Ok(Some(ServerEvent { kind: EventKind::Message, data }))
    }

    pub(in crate::wire) fn buffered(&self) -> usize {
        self.unfinished.as_ref().map_or(0, Gathered::buffered)
    }
}
