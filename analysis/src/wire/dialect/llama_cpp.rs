//! llama.cpp's own `/completion` and `/infill`, which Tabby and newer Ollama releases also call on loopback.

use serde::Deserialize;

use super::Dialect;
use super::json::{Member, parse_each, parse_object};
use super::openai_text::{member, plain_prompt};
use crate::event::{Content, Speculation, Usage};
use crate::wire::Fault;
use crate::wire::answer::{Answer, ChoiceEvent, MAX_NAME};
use crate::wire::framing::Members;
use crate::wire::provider::Provider;
use crate::wire::tap::Prompt;

pub(super) struct LlamaCpp;

#[rustfmt::skip]
const MEMBERS: Members = &[
    "index", "content", "stop", "stop_type", "stopped_limit", "model", "error", "id_slot", "prompt_progress",
    "tokens_predicted", "tokens_evaluated",
    "timings", "cache_n", "prompt_n", "predicted_n", "draft_n", "draft_n_accepted",
];

impl Dialect for LlamaCpp {
    fn event_members(&self) -> Members {
        MEMBERS
    }

    fn reply_members(&self) -> Members {
        MEMBERS
    }

    fn recognises(&self, json: &[u8]) -> bool {
        let is_result = |it: &Completion| it.stop.scalar::<bool>().is_some() && it.content.is_present();
        parse_each(json).is_ok_and(|results| results.iter().any(is_result))
    }

    fn read_event(&self, data: &[u8], answer: &mut Answer) -> Result<(), Fault> {
        let event: Completion = parse_object(data)?;
        if event.prompt_progress.is_present() {
            return Ok(());
        }
        event.tell(0, answer)
    }

    fn read_reply(&self, json: &[u8], answer: &mut Answer) -> Result<(), Fault> {
        let results = parse_each::<Completion>(json)?;
        (0..).zip(results.iter()).try_for_each(|(place, result)| result.tell(place, answer))
    }

    fn read_prompt(&self, json: &[u8]) -> Option<Prompt> {
        // The server puts the parts of an infill together in a way of its own.
        plain_prompt(member(json, "prompt").filter(|_| member(json, "input_prefix").is_none())?, true)
    }
}

/// One event, or one choice of a reply that is not streamed.
#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Completion<'a> {
    index: Member<'a>,
    content: Member<'a>,
    stop: Member<'a>,
    stop_type: Member<'a>,
    /// Older builds have this in place of `stop_type`.
    stopped_limit: Member<'a>,
    model: Member<'a>,
    error: Member<'a>,
    id_slot: Member<'a>,
    prompt_progress: Member<'a>,
    /// Running counts, so that a stream which is closed early has them too.
    tokens_predicted: Member<'a>,
    tokens_evaluated: Member<'a>,
    timings: Option<Timings<'a>>,
}

impl Completion<'_> {
    fn choice(&self, place: u32) -> ChoiceEvent {
        let timed = self.timings.as_ref().map(Timings::usage).unwrap_or_default();
        let usage = Usage {
            input: self.tokens_evaluated.scalar().or(timed.input),
            output: self.tokens_predicted.scalar().or(timed.output),
            ..timed
        };
        let by_limit = self.stopped_limit.scalar() == Some(true);
        let reason =
            || self.stop_type.finish_reason().unwrap_or_else(|| if by_limit { "length" } else { "stop" }.into());
        ChoiceEvent {
            index: self.index.scalar().unwrap_or(place),
            output: self.content.output(Content::Answer),
            finish_reason: (self.stop.scalar() == Some(true)).then(reason),
            usage: usage.unless_blank(),
            counts_alone: true,
            ..ChoiceEvent::default()
        }
    }

    fn tell(&self, place: u32, answer: &mut Answer) -> Result<(), Fault> {
        answer.identify(
            || self.id_slot.is_present().then_some(Provider::LlamaCpp),
            || self.model.name(MAX_NAME),
            || None,
        );
        if self.error.is_given() {
            answer.fail();
            return Ok(());
        }
        let choice = self.choice(place);
        answer.tap(choice.index, || [self.content]);
        answer.read_choice(choice)
    }
}

/// What llama.cpp adds to its last event in most dialects, whether or not usage was asked for.
#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
pub(super) struct Timings<'a> {
    cache_n: Member<'a>,
    /// Without the cached tokens.
    prompt_n: Member<'a>,
    predicted_n: Member<'a>,
    draft_n: Member<'a>,
    draft_n_accepted: Member<'a>,
}

impl Timings<'_> {
    pub(super) fn usage(&self) -> Usage {
        let cached = self.cache_n.scalar::<u64>();
        Usage {
            input: cached.and_then(|cached| cached.checked_add(self.prompt_n.scalar()?)),
            cached_input: cached,
            output: self.predicted_n.scalar(),
            reasoning: None,
            speculation: self.speculation(),
        }
    }

    /// The prompt's step gives the first token. Every later one that was no draft took a decode step.
    fn speculation(&self) -> Option<Speculation> {
        let accepted = self.draft_n_accepted.scalar()?;
        let steps = self.predicted_n.scalar::<u64>()?.checked_sub(accepted)?.checked_sub(1)?;
        (steps > 0).then(|| Speculation { steps, accepted, drafted: self.draft_n.scalar() })
    }
}
