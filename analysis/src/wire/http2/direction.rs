//! One direction of a connection: its frames, or the search for them, and its header table.

use super::fields::Table;
use super::frames::Frames;
use super::search::Search;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sender {
    Client,
    Server,
}

#[derive(Default)]
pub(super) struct Direction {
    /// The position that the next segment should have, once one has been seen.
    pub(super) expected: Option<u64>,
    pub(super) place: Place,
    pub(super) table: Table,
    /// The largest frame that the receiver has ever allowed.
    pub(super) frame_size: Option<u32>,
}

pub(super) enum Place {
    Lost(Search),
    Known(Frames),
}

impl Default for Place {
    fn default() -> Self {
        Self::Lost(Search::default())
    }
}

impl Direction {
    pub(super) fn lose(&mut self) {
        *self = Self { expected: self.expected, ..Self::default() };
    }

    /// How many bytes have been searched in vain.
    pub(super) fn searched(&self) -> u64 {
        if let Place::Lost(search) = &self.place { search.end() } else { 0 }
    }

    pub(super) fn buffered(&self) -> usize {
        self.table.buffered()
            + match &self.place {
                Place::Lost(search) => search.buffered(),
                Place::Known(frames) => frames.buffered(),
            }
    }
}
