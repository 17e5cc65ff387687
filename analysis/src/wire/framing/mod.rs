//! A body to JSON documents of bounded size.

mod skim;
mod sse;

pub(super) use self::skim::{Members, Skim};
pub(super) use self::sse::{EventKind, EventStream};
