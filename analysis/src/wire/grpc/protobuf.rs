//! Protocol buffers, read as they pass. Of a message of any length, only what its schema asks for is held.

use crate::wire::Fault;

/// Says what to do with each field, and takes the values. Its parts must not contain themselves.
pub(super) trait Schema {
    /// A type of message.
    type Part: Copy;

    fn root(&self) -> Self::Part;
    /// Asked for every field that is not a varint.
    fn meet(&mut self, within: Self::Part, field: u64) -> Take<Self::Part>;
    fn varint(&mut self, within: Self::Part, field: u64, value: u64);
    fn bytes(&mut self, within: Self::Part, field: u64, kept: &[u8], is_whole: bool);
    fn leave(&mut self, part: Self::Part);
}

pub(super) enum Take<Part> {
    Inside(Part),
    /// At most this many.
    Bytes(usize),
    Nothing,
}

pub(super) struct Reader<S: Schema> {
    pub(super) schema: S,
    position: u64,
    /// The messages that are open inside the root, each with the position of its end.
    open: Vec<(S::Part, u64)>,
    field: u64,
    state: State,
    varint: Varint,
    kept: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Tag,
    Value,
    Length,
    /// `room` is absent if they are not wanted.
    Bytes {
        remaining: u64,
        room: Option<usize>,
        is_whole: bool,
    },
}

#[derive(Default)]
struct Varint {
    value: u64,
    shift: u32,
}

impl Varint {
    /// Gives the value at its last byte.
    fn push(&mut self, byte: u8) -> Result<Option<u64>, Fault> {
        self.value |= u64::from(byte & 0x7f).checked_shl(self.shift).ok_or(Fault::InvalidProtobuf)?;
        self.shift += 7;
        Ok((byte < 0x80).then(|| std::mem::take(self).value))
    }
}

/// The values of a packed field, as far as they are whole.
pub(super) fn packed(bytes: &[u8]) -> impl Iterator<Item = u64> {
    let mut varint = Varint::default();
    bytes.iter().map_while(move |byte| varint.push(*byte).ok()).flatten()
}

impl<S: Schema> Reader<S> {
    pub(super) fn new(schema: S) -> Self {
        let (state, varint) = (State::Tag, Varint::default());
        Self { schema, position: 0, open: Vec::new(), field: 0, state, varint, kept: Vec::new() }
    }

    pub(super) fn feed(&mut self, mut bytes: &[u8]) -> Result<(), Fault> {
        while let [byte, rest @ ..] = bytes {
            if let State::Bytes { remaining, room, .. } = self.state {
                let (piece, rest) = bytes.split_at((bytes.len() as u64).min(remaining) as usize);
                self.kept.extend_from_slice(&piece[..piece.len().min(room.unwrap_or(0) - self.kept.len())]);
                bytes = rest;
                self.pass(piece.len() as u64);
            } else {
                (bytes, self.position) = (rest, self.position + 1);
                if let Some(value) = self.varint.push(*byte)? {
                    self.read_varint(value)?;
                }
            }
            self.leave_ended_parts()?;
        }
        Ok(())
    }

    /// Steps over bytes that went unseen, which is possible only if none of them would have been kept.
    pub(super) fn skip(&mut self, unseen: u64) -> bool {
        let State::Bytes { remaining, room, .. } = self.state else { return false };
        if unseen > remaining || self.kept.len() < room.unwrap_or(0) {
            return false;
        }
        self.pass(unseen);
        self.leave_ended_parts().is_ok()
    }

    pub(super) fn finish(self) -> Result<S, Fault> {
        if self.is_between_fields() && self.open.is_empty() { Ok(self.schema) } else { Err(Fault::InvalidProtobuf) }
    }

    pub(super) fn buffered(&self) -> usize {
        self.kept.capacity()
    }

    fn part(&self) -> S::Part {
        self.open.last().map_or_else(|| self.schema.root(), |(part, _)| *part)
    }

    fn is_between_fields(&self) -> bool {
        self.state == State::Tag && self.varint.shift == 0
    }

    fn read_varint(&mut self, value: u64) -> Result<(), Fault> {
        match self.state {
            State::Tag => {
                self.field = value >> 3;
                match value & 7 {
                    _ if self.field == 0 => return Err(Fault::InvalidProtobuf),
                    0 => self.state = State::Value,
                    1 => self.begin_bytes(8)?,
                    2 => self.state = State::Length,
                    5 => self.begin_bytes(4)?,
                    _ => return Err(Fault::InvalidProtobuf),
                }
            }
            State::Value => {
                self.schema.varint(self.part(), self.field, value);
                self.state = State::Tag;
            }
            State::Length | State::Bytes { .. } => self.begin_bytes(value)?,
        }
        Ok(())
    }

    fn begin_bytes(&mut self, length: u64) -> Result<(), Fault> {
        let outer_end = self.open.last().map_or(u64::from(u32::MAX), |(_, end)| *end);
        let end = self.position.checked_add(length).filter(|end| *end <= outer_end).ok_or(Fault::InvalidProtobuf)?;
        let room = match self.schema.meet(self.part(), self.field) {
            Take::Inside(part) => {
                self.open.push((part, end));
                self.state = State::Tag;
                return Ok(());
            }
            Take::Bytes(room) => Some(room),
            Take::Nothing => None,
        };
        self.state = State::Bytes { remaining: length, room, is_whole: Some(length) <= room.map(|room| room as u64) };
        self.pass(0);
        Ok(())
    }

    fn pass(&mut self, length: u64) {
        let part = self.part();
        let State::Bytes { remaining, room, is_whole } = &mut self.state else { return };
        self.position += length;
        *remaining -= length;
        if *remaining == 0 {
            if room.is_some() {
                self.schema.bytes(part, self.field, &self.kept, *is_whole);
            }
            self.kept.clear();
            self.state = State::Tag;
        }
    }

    fn leave_ended_parts(&mut self) -> Result<(), Fault> {
        while let Some((part, _)) = self.open.pop_if(|(_, end)| *end <= self.position) {
            if !self.is_between_fields() {
                return Err(Fault::InvalidProtobuf);
            }
            self.schema.leave(part);
        }
        Ok(())
    }
}
