//! The data of an event that has come in pieces.

use super::{Members, Skim};
use crate::wire::Fault;

/// Longer data is skimmed, whether or not it came in one piece, so that the result never depends on the split.
pub(super) const MAX_VERBATIM: usize = 16 << 10;

pub(super) enum Gathered {
    Verbatim(Vec<u8>),
    Skimmed(Box<Skim>),
}

impl Default for Gathered {
    fn default() -> Self {
        Self::Verbatim(Vec::new())
    }
}

impl Gathered {
    pub(super) fn extend(&mut self, piece: &[u8], wanted: Members) {
        match self {
            Self::Verbatim(data) if data.len() + piece.len() <= MAX_VERBATIM => data.extend_from_slice(piece),
            Self::Verbatim(data) => {
                let mut skim = Box::new(Skim::new(wanted));
                skim.feed(data);
                skim.feed(piece);
                *self = Self::Skimmed(skim);
            }
            Self::Skimmed(skim) => skim.feed(piece),
        }
    }

    pub(super) fn buffered(&self) -> usize {
        match self {
            Self::Verbatim(data) => data.capacity(),
            Self::Skimmed(skim) => skim.buffered(),
        }
    }

    pub(super) fn into_data(self) -> Result<Vec<u8>, Fault> {
        match self {
            Self::Verbatim(data) => Ok(data),
            Self::Skimmed(mut skim) => skim.take_document(),
        }
    }
}
