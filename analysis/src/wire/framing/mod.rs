//! A body to JSON documents of bounded size.

mod gathered;
mod inflate;
mod lines;
mod skim;
mod sse;

use std::borrow::Cow;

pub(super) use self::inflate::{Coding, Inflater};
pub(super) use self::lines::Lines;
pub(super) use self::skim::{Members, Skim};
pub(super) use self::sse::EventStream;

pub(super) struct ServerEvent<'a> {
    pub(super) kind: EventKind,
    /// With the white space around it, which means nothing to JSON.
    pub(super) data: Cow<'a, [u8]>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum EventKind {
    #[default]
    Message,
    Ping,
    Error,
}
