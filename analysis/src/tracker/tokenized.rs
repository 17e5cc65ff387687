//! What a tokenizer has told of a request, and the token events that wait to hear how many tokens they carry.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::event::Counting;
use crate::report::{Count, CountSource};

#[derive(Default)]
pub(super) struct Tokenized {
    /// By choice, and present while the output is being counted.
    waiting: Option<BTreeMap<u32, VecDeque<Untold>>>,
    carried: u64,
    input: Option<u64>,
    output: Option<u64>,
}

/// A token event whose gap has not been shared among its tokens.
#[derive(Clone, Copy)]
pub(super) struct Untold {
    /// Absent for a choice's first.
    pub(super) gap: Option<Duration>,
    pub(super) reported: Option<u32>,
}

impl Tokenized {
    /// Whether the tokenizer is going to tell of this event.
    pub(super) fn hold(&mut self, choice: u32, event: Untold) -> bool {
        self.waiting.as_mut().map(|waiting| waiting.entry(choice).or_default().push_back(event)).is_some()
    }

    /// Gives the events that need wait no longer, each with its tokens if they were told.
    pub(super) fn handle(&mut self, counting: &Counting) -> Vec<(Untold, Option<u32>)> {
        match counting {
            Counting::Began => _ = self.waiting.get_or_insert_default(),
            Counting::Input(tokens) => self.input = Some(*tokens),
            Counting::Output(tokens) => self.output = Some(*tokens),
            Counting::Events { choice, tokens } => {
                self.carried = tokens.iter().fold(self.carried, |sum, &tokens| sum.saturating_add(tokens.into()));
                if let Some(waiting) = self.waiting.as_mut().and_then(|waiting| waiting.get_mut(choice)) {
                    return tokens.iter().map_while(|&tokens| Some((waiting.pop_front()?, Some(tokens)))).collect();
                }
            }
            Counting::Abandoned => {
                let waiting = self.waiting.take().unwrap_or_default();
                return waiting.into_values().flatten().map(|event| (event, None)).collect();
            }
        }
        Vec::new()
    }

    /// The part of the output that token events carried. The rest, such as the end of sequence, had no text.
    pub(super) fn carried(&self) -> u64 {
        self.carried
    }

    /// While the output is being counted: the tokens told, and one for each event that waits.
    pub(super) fn so_far(&self) -> Option<u64> {
        let waiting = self.waiting.as_ref()?.values().map(|events| events.len() as u64);
        Some(waiting.fold(self.carried, u64::saturating_add))
    }

    pub(super) fn input(&self) -> Option<Count> {
        self.input.map(|tokens| Count { tokens, source: CountSource::Tokenizer })
    }

    pub(super) fn output(&self) -> Option<Count> {
        self.output.map(|tokens| Count { tokens, source: CountSource::Tokenizer })
    }
}
