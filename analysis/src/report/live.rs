//! A request that has not ended yet.

use super::Series;
use crate::RequestId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LiveRequest<'a> {
    pub id: RequestId,
    pub series: &'a Series,
    pub phase: Phase,
    /// Most servers say it only at the end.
    pub input_tokens: Option<u64>,
    /// So far, by the best source.
    pub output_tokens: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// It has no token yet: its body, its turn or its prompt is still being waited for.
    Waiting,
    /// It is past its first token.
    Running,
    /// Its reply will come whole, so the wire cannot tell whether it waits or runs.
    NotStreamed,
}
