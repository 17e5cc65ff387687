//! The frames of one direction, read in whatever pieces the socket gives. DATA is passed through and never copied.

use std::mem;

use super::Stamp;
use super::header::{self, ACK, END_HEADERS, END_STREAM, Header, Kind, PADDED, PRIORITY};
use crate::wire::Fault;

/// For a header block, as it is on the wire and over all its frames.
const MAX_GATHERED: usize = 32 << 10;
/// What a peer accepts unless its settings say more.
const DEFAULT_FRAME_SIZE: u32 = 16 << 10;
const SETTINGS_MAX_FRAME_SIZE: [u8; 2] = [0, 5];

#[derive(Default)]
pub(super) struct Frames {
    /// The start of a header whose end has not come.
    header: [u8; header::LENGTH],
    filled: usize,
    /// Of the latest frame's first byte.
    began: Stamp,
    open: Option<Open>,
    /// The payload so far of a frame that is read whole.
    payload: Vec<u8>,
    /// A header block that awaits a CONTINUATION.
    block: Option<Block>,
}

struct Open {
    header: Header,
    remaining: u32,
    /// Of a DATA frame. Absent until its length has been read.
    padding: Option<u32>,
    is_untouched: bool,
}

pub(super) struct Block {
    pub(super) stream: u32,
    pub(super) bytes: Vec<u8>,
    pub(super) began: Stamp,
    pub(super) ends_stream: bool,
    pub(super) is_promise: bool,
}

pub(super) enum Piece<'a> {
    Block(Block),
    /// The first piece of each frame says when the frame began.
    Data {
        stream: u32,
        bytes: &'a [u8],
        began: Option<Stamp>,
    },
    End {
        stream: u32,
    },
    Reset {
        stream: u32,
    },
    GoAway {
        last_stream: u32,
    },
    Settings {
        frame_size: u32,
    },
}

/// What a hole inside one frame has cost.
pub(super) struct Skipped {
    pub(super) stream: u32,
    pub(super) data: u32,
}

impl Frames {
    /// Takes the next piece off the front of `bytes`. `None` means that they are used up. The `frame_size` is known
    /// only while no frame has been missed, and otherwise a frame of an unknown kind shows that the place is wrong.
    pub(super) fn next<'a>(
        &mut self,
        bytes: &mut &'a [u8],
        stamp: &mut Stamp,
        frame_size: Option<u32>,
    ) -> Result<Option<Piece<'a>>, Fault> {
        loop {
            let piece = match self.open.take_if(|open| open.remaining == 0) {
                Some(open) => self.end_frame(open.header)?,
                None if bytes.is_empty() => return Ok(None),
                None if self.open.is_some() => self.read_payload(bytes)?,
                None => self.read_header(bytes, *stamp, frame_size).map(|()| None)?,
            };
            // Only the first byte of a read has a known arrival.
            stamp.arrived = None;
            if piece.is_some() {
                return Ok(piece);
            }
        }
    }

    /// Steps over bytes that went unseen, which is possible only inside a DATA frame.
    pub(super) fn skip(&mut self, unseen: u64) -> Option<Skipped> {
        let open = self.open.as_mut().filter(|open| open.header.kind == Kind::Data)?;
        let unseen = u32::try_from(unseen).ok().filter(|unseen| *unseen <= open.remaining)?;
        let data = unseen.min(open.remaining.saturating_sub(open.padding?));
        (open.remaining, open.is_untouched) = (open.remaining - unseen, false);
        Some(Skipped { stream: open.header.stream, data })
    }

    pub(super) fn buffered(&self) -> usize {
        self.payload.capacity() + self.block.as_ref().map_or(0, |block| block.bytes.capacity())
    }

    fn read_header(&mut self, bytes: &mut &[u8], stamp: Stamp, frame_size: Option<u32>) -> Result<(), Fault> {
        if self.filled == 0 {
            self.began = stamp;
        }
        let piece = take(bytes, header::LENGTH - self.filled);
        self.header[self.filled..][..piece.len()].copy_from_slice(piece);
        self.filled = (self.filled + piece.len()) % header::LENGTH;
        if self.filled > 0 {
            return Ok(());
        }

        let header = Header::parse(&self.header);
        let continued = (header.kind == Kind::Continuation).then_some(header.stream);
        let is_astray = header.kind == Kind::Unknown && frame_size.is_none();
        if !header.is_legal() || is_astray || continued != self.block.as_ref().map(|block| block.stream) {
            return Err(Fault::InvalidHttp);
        }
        let gathered = self.block.as_ref().map_or(0, |block| block.bytes.len()) + header.length as usize;
        if frame_size.is_some_and(|size| header.length > size) || (is_gathered(header) && gathered > MAX_GATHERED) {
            return Err(Fault::LimitExceeded);
        }
        let padding = (!header.has(PADDED)).then_some(0);
        self.open = Some(Open { header, remaining: header.length, padding, is_untouched: true });
        Ok(())
    }

    fn read_payload<'a>(&mut self, bytes: &mut &'a [u8]) -> Result<Option<Piece<'a>>, Fault> {
        let Some(open) = &mut self.open else { return Ok(None) };
        let is_data = open.header.kind == Kind::Data;
        let (wanted, is_content) = match open.padding {
            None if is_data => (1, false),
            Some(padding) if is_data && open.remaining > padding => (open.remaining - padding, true),
            _ => (open.remaining, false),
        };
        let piece = take(bytes, wanted as usize);
        open.remaining -= piece.len() as u32;
        if is_content {
            let began = mem::take(&mut open.is_untouched).then_some(self.began);
            return Ok(Some(Piece::Data { stream: open.header.stream, bytes: piece, began }));
        }
        if is_gathered(open.header) {
            self.payload.extend_from_slice(piece);
        } else if let (true, None, [padding]) = (is_data, open.padding, piece) {
            open.padding = Some(u32::from(*padding));
            if open.padding > Some(open.remaining) {
                return Err(Fault::InvalidHttp);
            }
        }
        Ok(None)
    }

    fn end_frame(&mut self, header: Header) -> Result<Option<Piece<'static>>, Fault> {
        let (payload, stream) = (mem::take(&mut self.payload), header.stream);
        Ok(match header.kind {
            Kind::Data => header.has(END_STREAM).then_some(Piece::End { stream }),
            Kind::Reset => Some(Piece::Reset { stream }),
            Kind::GoAway => payload.first_chunk().map(|last| Piece::GoAway { last_stream: u32::from_be_bytes(*last) }),
            Kind::Settings if !header.has(ACK) => Some(Piece::Settings { frame_size: frame_size(&payload) }),
            Kind::Headers | Kind::PushPromise | Kind::Continuation => {
                let (ends_stream, is_promise) = (header.has(END_STREAM), header.kind == Kind::PushPromise);
                let opened = Block { stream, bytes: Vec::new(), began: self.began, ends_stream, is_promise };
                let block = self.block.get_or_insert(opened);
                block.bytes.extend_from_slice(fragment(header, &payload).ok_or(Fault::InvalidHttp)?);
                self.block.take_if(|_| header.has(END_HEADERS)).map(Piece::Block)
            }
            _ => None,
        })
    }
}

fn is_gathered(header: Header) -> bool {
    matches!(header.kind, Kind::Headers | Kind::PushPromise | Kind::Continuation | Kind::Settings | Kind::GoAway)
}

/// The part of a payload that belongs to the header block.
fn fragment(header: Header, payload: &[u8]) -> Option<&[u8]> {
    let before = match header.kind {
        Kind::Continuation => return Some(payload),
        Kind::PushPromise => 4,
        _ if header.has(PRIORITY) => 5,
        _ => 0,
    };
    let (padding, rest) = if header.has(PADDED) { payload.split_first()? } else { (&0, payload) };
    rest.get(before..rest.len().checked_sub(usize::from(*padding))?)
}

fn frame_size(settings: &[u8]) -> u32 {
    let named = settings.chunks_exact(6).filter(|setting| setting.starts_with(&SETTINGS_MAX_FRAME_SIZE));
    named.filter_map(<[u8]>::last_chunk).map(|size| u32::from_be_bytes(*size)).fold(DEFAULT_FRAME_SIZE, u32::max)
}

fn take<'a>(bytes: &mut &'a [u8], most: usize) -> &'a [u8] {
    bytes.split_off(..most.min(bytes.len())).unwrap_or_default()
}
