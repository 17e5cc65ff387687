//! An answer as it unfolds, in terms that all dialects share: which events are tokens, how many each carries, what the
//! counts add up to, and whether it is whole.

use std::mem;
use std::sync::Arc;
use std::vec::Drain;

use super::Fault;
use super::dialect::Member;
use super::framing::Skim;
use super::provider::Provider;
use super::tap::{Api, Text};
use crate::event::{
    Content, MAX_CHOICES, Operation, Outcome, RequestEventKind, Responder, Speculation, TokenEvent, Usage,
};

/// In bytes, for a model name or a response id.
pub(super) const MAX_NAME: usize = 256;
/// In bytes, for a finish reason.
pub(super) const MAX_REASON: usize = 32;

/// What one event says of one choice.
#[derive(Default)]
pub(super) struct ChoiceEvent {
    pub(super) index: u32,
    pub(super) output: Output,
    /// How many it carries, where it lists them or says so.
    pub(super) tokens: Option<u32>,
    pub(super) finish_reason: Option<Arc<str>>,
    pub(super) usage: Option<Usage>,
    /// Whether `usage` is known to cover only this choice.
    pub(super) counts_alone: bool,
}

/// A prompt's tokens as the Messages API divides them.
#[derive(Clone, Copy, Default)]
pub(super) struct PromptParts {
    pub(super) fresh: Option<u64>,
    pub(super) cache_read: Option<u64>,
    pub(super) cache_written: Option<u64>,
}

impl PromptParts {
    pub(super) fn total(self) -> Option<u64> {
        [self.cache_read, self.cache_written].into_iter().flatten().try_fold(self.fresh?, u64::checked_add)
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Output {
    #[default]
    Nothing,
    Role,
    EmptyText,
    Text(Content),
    /// Text that may repeat what earlier events had.
    TextSoFar,
}

pub(super) struct Answer {
    operation: Operation,
    provider: Option<Provider>,
    /// One that the response's head has shown it not to be.
    pub(super) ruled_out: Option<Provider>,
    /// A reply that is not streamed has no token events.
    pub(super) is_streamed: bool,
    knows_model: bool,
    knows_id: bool,
    /// In the order of their indices.
    choices: Vec<Choice>,
    choices_asked: usize,
    choices_finished: usize,
    last_finished: Option<u32>,
    /// Absent unless the whole request was read.
    choices_per_prompt: Option<u32>,
    /// The last that was told.
    reported: Usage,
    /// What the first event said of the prompt, for a dialect whose last event may leave it out.
    pub(super) opening_prompt: PromptParts,
    outcome: Outcome,
    closed: bool,
    /// What the exchange has yet to pass on.
    news: Vec<RequestEventKind>,
    pub(super) is_tapped: bool,
    texts: Vec<Text>,
}

struct Choice {
    index: u32,
    /// The running count at its last token event, if that gave one.
    running: Option<u64>,
    /// The server's counts for this choice alone.
    usage: Usage,
    finished: bool,
}

impl Answer {
    pub(super) fn new(operation: Operation) -> Self {
        Self {
            operation,
            provider: None,
            ruled_out: None,
            is_streamed: false,
            knows_model: false,
            knows_id: false,
            choices: Vec::new(),
            choices_asked: 1,
            choices_finished: 0,
            last_finished: None,
            choices_per_prompt: None,
            reported: Usage::default(),
            opening_prompt: PromptParts::default(),
            outcome: Outcome::Ok,
            closed: false,
            news: Vec::new(),
            is_tapped: false,
            texts: Vec::new(),
        }
    }

    pub(super) fn expect_choices(&mut self, choices: u32, is_certain: bool) {
        self.choices_asked = choices.max(1) as usize;
        self.choices_per_prompt = is_certain.then_some(choices.max(1));
    }

    /// Takes closures, so that what is known already is not read again from every event.
    pub(super) fn identify(
        &mut self,
        provider: impl FnOnce() -> Option<Provider>,
        model: impl FnOnce() -> Option<Arc<str>>,
        response_id: impl FnOnce() -> Option<Arc<str>>,
    ) {
        let provider = self.provider.is_none().then(provider).flatten().filter(|it| Some(*it) != self.ruled_out);
        let responder = Responder {
            provider: provider.map(|provider| <&str>::from(provider).into()),
            model: (!self.knows_model).then(model).flatten(),
            response_id: (!self.knows_id).then(response_id).flatten(),
        };
        if responder == Responder::default() {
            return;
        }
        self.provider = self.provider.or(provider);
        self.knows_model |= responder.model.is_some();
        self.knows_id |= responder.response_id.is_some();
        self.news.push(RequestEventKind::Identified(Box::new(responder)));
        if provider.is_some_and(|provider| provider.holds_finishes(self.operation)) {
            self.news.push(RequestEventKind::FinishesHeld);
        }
    }

    /// Hands over the strings that an event adds to a choice. `texts` is not called unless a tokenizer wants them.
    pub(super) fn tap<'a, T: IntoIterator<Item = Member<'a>>>(&mut self, choice: u32, texts: impl FnOnce() -> T) {
        if !self.is_tapped || !self.is_streamed || choice >= MAX_CHOICES {
            return;
        }
        for member in texts() {
            let Some(written) = member.word().filter(|written| !written.is_empty()) else { continue };
            let text = member.parse().filter(|_| !Skim::may_have_cut(written.len()));
            self.texts.push(text.map_or(Text::Lost, |text| Text::Output { choice, text }));
        }
    }

    pub(super) fn tap_reply(&mut self, api: Api, bytes: &[u8]) {
        if self.is_tapped {
            self.texts.push(Text::Reply(api, bytes.to_vec()));
        }
    }

    /// The answer's text cannot be told from the rest of its events, so a tokenizer has nothing to count.
    pub(super) fn lose_text(&mut self) {
        if mem::take(&mut self.is_tapped) {
            self.texts.push(Text::Lost);
        }
    }

    pub(super) fn read_choice(&mut self, event: ChoiceEvent) -> Result<(), Fault> {
        let place = self.place_of(event.index)?;
        // Usage that first shows beside a finish is the whole reply's.
        let is_running = event.finish_reason.is_none() || self.choices[place].usage.output.is_some();
        let own_usage = event.usage.filter(|_| is_running || event.counts_alone || self.is(Provider::counts_by_choice));

        if let Some(token) = self.token(place, &event, own_usage.and_then(|usage| usage.output)) {
            (self.reported.output, self.reported.reasoning) = (None, None);
            self.news.push(RequestEventKind::Token(token));
        } else if event.output == Output::Role && self.is(Provider::opens_with_first_output) {
            self.news.push(RequestEventKind::Began { choice: event.index });
        }
        if let Some(reason) = event.finish_reason {
            self.finish(place, reason);
        }
        match (own_usage, event.usage) {
            (Some(usage), _) => self.add_up(place, usage),
            (None, Some(usage)) => self.report(usage),
            (None, None) => {}
        }
        Ok(())
    }

    /// Usage that stands beside no one choice.
    pub(super) fn read_usage(&mut self, usage: Usage) {
        match self.last_finished.and_then(|index| self.find(index).ok()) {
            Some(place) if self.is(Provider::counts_by_choice) => self.add_up(place, usage),
            _ => self.report(usage),
        }
    }

    /// Takes counts that stand apart from the usage.
    pub(super) fn read_speculation(&mut self, choice: u32, speculation: Speculation) -> Result<(), Fault> {
        let place = self.place_of(choice)?;
        self.choices[place].usage.speculation = Some(speculation);
        self.report(Usage { speculation: None, ..self.reported });
        Ok(())
    }

    /// The end marker came, or the whole of a reply that was not streamed.
    pub(super) fn close(&mut self) {
        self.closed = true;
    }

    /// The server said that it failed. Nothing after that is believed.
    pub(super) fn fail(&mut self) {
        self.outcome = Outcome::Error;
        self.closed = true;
    }

    /// The stream ended in good order, so the choices that it held are all there are: servers may ignore `n`.
    pub(super) fn expect_no_more_choices(&mut self) {
        self.choices_asked = 1;
    }

    pub(super) fn is_closed(&self) -> bool {
        self.closed
    }

    /// Whether the client has all that it asked for, though counts may still follow.
    pub(super) fn is_whole(&self) -> bool {
        self.closed || self.choices_finished >= self.choices.len().max(self.choices_asked)
    }

    pub(super) fn has_counts(&self) -> bool {
        self.reported.unless_blank().is_some()
    }

    /// By the server's own word.
    pub(super) fn outcome(&self) -> Outcome {
        self.outcome
    }

    pub(super) fn take_news(&mut self) -> Drain<'_, RequestEventKind> {
        self.news.drain(..)
    }

    pub(super) fn take_texts(&mut self) -> Drain<'_, Text> {
        self.texts.drain(..)
    }

    /// Beyond what every request holds, which the limit on live requests bounds.
    pub(super) fn buffered(&self) -> usize {
        size_of::<Choice>() * self.choices.capacity().saturating_sub(4)
            + size_of::<RequestEventKind>() * self.news.capacity().saturating_sub(8)
    }

    pub(super) fn is(&self, habit: impl FnOnce(Provider) -> bool) -> bool {
        self.provider.is_some_and(habit)
    }

    fn find(&self, index: u32) -> Result<usize, usize> {
        self.choices.binary_search_by_key(&index, |choice| choice.index)
    }

    fn place_of(&mut self, index: u32) -> Result<usize, Fault> {
        if index >= MAX_CHOICES {
            return Err(Fault::LimitExceeded);
        }
        Ok(self.find(index).unwrap_or_else(|place| {
            let choice = Choice { index, running: Some(0), usage: Usage::default(), finished: false };
            self.choices.insert(place, choice);
            place
        }))
    }

    fn token(&mut self, place: usize, event: &ChoiceEvent, count: Option<u64>) -> Option<TokenEvent> {
        if !self.is_streamed {
            return None;
        }
        let count = count.filter(|count| *count > 0);
        let before = self.choices[place].running;
        let grown = count.zip(before).and_then(|(count, before)| count.checked_sub(before));
        let grown = grown.filter(|grown| *grown > 0).and_then(|grown| u32::try_from(grown).ok());
        let finishes = event.finish_reason.is_some();

        let content = match event.output {
            Output::Text(content) => content,
            Output::TextSoFar if grown.is_some() || count.is_none() => Content::Answer,
            _ if event.tokens.is_some() => Content::Textless,
            Output::Role | Output::EmptyText if self.is(Provider::sends_only_tokens) => Content::Textless,
            Output::Role => return None,
            // A first count at the finish is a total, and not a running count that grew.
            _ if grown.is_some() && (!finishes || self.choices[place].usage.output.is_some()) => Content::Textless,
            Output::EmptyText if !finishes && self.is(|it| it.sends_textless_tokens(self.operation)) => {
                Content::Textless
            }
            Output::EmptyText | Output::Nothing | Output::TextSoFar => return None,
        };
        self.choices[place].running = count;
        Some(TokenEvent { choice: event.index, content, tokens: grown.or(event.tokens) })
    }

    fn finish(&mut self, place: usize, reason: Arc<str>) {
        let choice = &mut self.choices[place];
        if choice.finished {
            return;
        }
        choice.finished = true;
        self.choices_finished += 1;
        self.last_finished = Some(choice.index);
        match &*reason {
            "error" => self.outcome = Outcome::Error,
            "abort" | "aborted" | "cancelled" if self.outcome == Outcome::Ok => self.outcome = Outcome::Aborted,
            _ => {}
        }
        self.news.push(RequestEventKind::Finished { choice: choice.index, reason });
    }

    /// Takes one choice's counts. The total is known only when every choice has given its own.
    fn add_up(&mut self, place: usize, usage: Usage) {
        let own = &mut self.choices[place].usage;
        *own = Usage { speculation: usage.speculation.or(own.speculation), ..usage };
        // The choices of one prompt lie together, and each repeats that prompt's counts, which is all that there is to
        // go by where the request was not read.
        let share_a_prompt = |one: &Choice, next: &Choice| match self.choices_per_prompt {
            Some(choices) => one.index / choices == next.index / choices,
            None => one.usage.input.zip(next.usage.input).is_none_or(|(one, next)| one == next),
        };
        let prompts = || self.choices.chunk_by(share_a_prompt);
        let of_prompts = |count: fn(&Usage) -> Option<u64>| {
            total(prompts().map(|choices| choices.iter().find_map(|choice| count(&choice.usage))))
        };
        self.report(Usage {
            input: of_prompts(|usage| usage.input),
            cached_input: of_prompts(|usage| usage.cached_input),
            output: total(self.choices.iter().map(|choice| choice.usage.output)),
            reasoning: total(self.choices.iter().map(|choice| choice.usage.reasoning)),
            speculation: None,
        });
    }

    fn report(&mut self, mut usage: Usage) {
        if self.outcome == Outcome::Error {
            return;
        }
        // Some servers give embeddings a completion count of zero.
        if self.operation == Operation::Embeddings {
            (usage.output, usage.reasoning) = (None, None);
        }
        let of_choices = || self.choices.iter().filter_map(|choice| choice.usage.speculation).reduce(Speculation::plus);
        usage.speculation = usage.speculation.or_else(of_choices);
        self.reported = usage;
        self.news.push(RequestEventKind::Usage(usage));
    }
}

fn total(mut counts: impl Iterator<Item = Option<u64>>) -> Option<u64> {
    counts.try_fold(0, |total: u64, count| total.checked_add(count?))
}
