//! The messages of one direction of a call: where each begins, also after a hole, and inflating them.

use std::mem;

use super::infer::Infer;
use super::protobuf::Reader;
use crate::wire::Fault;
use crate::wire::framing::{Coding, Inflater};

/// Whether it is compressed, and its length.
const PREFIX: usize = 5;

#[derive(Default)]
pub(super) struct Messages {
    state: State,
    /// The place is a guess, until a whole message has been read from it.
    is_guessing: bool,
}

enum State {
    Lost,
    Prefix {
        bytes: [u8; PREFIX],
        filled: usize,
    },
    /// `body` is absent if the rest is of no use.
    Body {
        remaining: u32,
        body: Option<Box<Body>>,
    },
}

impl Default for State {
    fn default() -> Self {
        Self::Prefix { bytes: [0; PREFIX], filled: 0 }
    }
}

struct Body {
    reader: Reader<Infer>,
    is_compressed: bool,
    is_untouched: bool,
    inflater: Option<Box<Inflater>>,
}

impl Messages {
    pub(super) fn lost() -> Self {
        Self { state: State::Lost, is_guessing: true }
    }

    /// A frame begins. Senders start one for a message unless they have a backlog, so it is the place to try.
    pub(super) fn note_frame(&mut self) {
        if matches!(self.state, State::Lost) {
            self.state = State::default();
        }
    }

    pub(super) fn is_between_messages(&self) -> bool {
        matches!(self.state, State::Prefix { filled: 0, .. })
    }

    /// Takes bytes off the front, up to the end of one message. Bytes that cannot be placed give `BytesLost`.
    pub(super) fn next(&mut self, bytes: &mut &[u8], blank: impl FnOnce() -> Infer) -> Result<Option<Infer>, Fault> {
        match self.read(bytes, blank) {
            Ok(message) => {
                self.is_guessing &= message.is_none();
                Ok(message)
            }
            Err(fault) => {
                if let (State::Body { body, .. }, false) = (&mut self.state, self.is_guessing) {
                    *body = None;
                    return Err(fault);
                }
                *bytes = &[];
                Err(if mem::replace(self, Self::lost()).is_guessing { Fault::BytesLost } else { fault })
            }
        }
    }

    /// Steps over a hole, whose length may be unknown, and tells whether all that matters can still be read.
    pub(super) fn skip(&mut self, unseen: Option<u32>) -> bool {
        match (&mut self.state, unseen) {
            (State::Body { remaining, body }, Some(unseen)) if unseen <= *remaining => {
                *remaining -= unseen;
                // A message is given only at a byte that is seen.
                let goes_on = *remaining > 0;
                body.take_if(|body| !goes_on || body.is_compressed || !body.reader.skip(unseen.into()));
                let is_unharmed = body.is_some();
                if !goes_on {
                    self.state = State::default();
                }
                is_unharmed
            }
            _ => {
                *self = Self::lost();
                false
            }
        }
    }

    pub(super) fn buffered(&self) -> usize {
        let State::Body { body: Some(body), .. } = &self.state else { return 0 };
        let inflating = body.inflater.as_deref().map_or(0, Inflater::buffered);
        size_of::<Body>() + body.reader.buffered() + body.reader.schema.buffered() + inflating
    }

    fn read(&mut self, bytes: &mut &[u8], blank: impl FnOnce() -> Infer) -> Result<Option<Infer>, Fault> {
        if let State::Prefix { bytes: prefix, filled } = &mut self.state {
            let piece = bytes.split_off(..bytes.len().min(PREFIX - *filled)).unwrap_or_default();
            prefix[*filled..][..piece.len()].copy_from_slice(piece);
            *filled += piece.len();
            let [flag, length @ ..] = *prefix;
            let remaining = u32::from_be_bytes(length);
            if flag > 1 || (*filled == PREFIX && remaining == 0 && self.is_guessing) {
                return Err(Fault::InvalidProtobuf);
            }
            if *filled < PREFIX {
                return Ok(None);
            }
            let body =
                Body { reader: Reader::new(blank()), is_compressed: flag == 1, is_untouched: true, inflater: None };
            self.state = State::Body { remaining, body: Some(Box::new(body)) };
        }

        let State::Body { remaining, body } = &mut self.state else { return Err(Fault::BytesLost) };
        let piece = bytes.split_off(..bytes.len().min(*remaining as usize)).unwrap_or_default();
        *remaining -= piece.len() as u32;
        if let Some(body) = body.as_mut().filter(|_| !piece.is_empty()) {
            body.read(piece, self.is_guessing)?;
        }
        if *remaining > 0 {
            return Ok(None);
        }
        let message = body.take().map(|body| body.reader.finish()).transpose()?;
        self.state = State::default();
        Ok(message)
    }
}

impl Body {
    fn read(&mut self, bytes: &[u8], is_guessing: bool) -> Result<(), Fault> {
        if mem::take(&mut self.is_untouched) {
            if self.is_compressed {
                // The header that names the coding may be blank, or long gone.
                self.inflater = Some(Inflater::new(Coding::by_first_byte(bytes).unwrap_or(Coding::Unknown))?);
            } else if is_guessing && !Infer::may_begin_with(bytes) {
                return Err(Fault::InvalidProtobuf);
            }
        }
        match &mut self.inflater {
            Some(inflater) => inflater.inflate(bytes, |plain| self.reader.feed(plain)),
            None => self.reader.feed(bytes),
        }
    }
}
