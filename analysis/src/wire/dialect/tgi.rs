//! Text Generation Inference's own `/generate` and `/generate_stream`. Every event is exactly one token.

use serde::Deserialize;

use super::Dialect;
use super::json::{Member, parse_each, parse_object};
use super::openai_text::{member, plain_prompt};
use crate::event::{Content, Usage};
use crate::wire::Fault;
use crate::wire::answer::{Answer, ChoiceEvent};
use crate::wire::framing::Members;
use crate::wire::provider::Provider;
use crate::wire::tap::Prompt;

pub(super) struct Tgi;

impl Dialect for Tgi {
    #[rustfmt::skip]
    fn event_members(&self) -> Members {
        &[
            "error", "generated_text?", "details", "finish_reason", "generated_tokens", "input_length",
            "token", "text", "special",
        ]
    }

    fn reply_members(&self) -> Members {
        &["error", "generated_text?", "details", "finish_reason", "generated_tokens"]
    }

    fn recognises(&self, json: &[u8]) -> bool {
        parse_each::<Generation>(json).is_ok_and(|results| results.iter().any(|it| it.generated_text.is_present()))
    }

    fn read_event(&self, data: &[u8], answer: &mut Answer) -> Result<(), Fault> {
        let event: Generation = parse_object(data)?;
        answer.identify(|| event.token.is_object().then_some(Provider::Tgi), || None, || None);
        event.tell(answer)?;
        // Without `details`, nothing but the whole text marks the last event.
        if event.generated_text.word().is_some() {
            answer.close();
        }
        Ok(())
    }

    fn read_reply(&self, json: &[u8], answer: &mut Answer) -> Result<(), Fault> {
        parse_each::<Generation>(json)?.iter().try_for_each(|result| result.tell(answer))
    }

    fn always_counts(&self) -> bool {
        false
    }

    fn read_prompt(&self, json: &[u8]) -> Option<Prompt> {
        plain_prompt(member(json, "inputs")?, true)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Generation<'a> {
    error: Member<'a>,
    token: Member<'a>,
    generated_text: Member<'a>,
    /// Only if the client asks.
    details: Member<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Token<'a> {
    text: Member<'a>,
    special: Member<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Details<'a> {
    finish_reason: Member<'a>,
    generated_tokens: Member<'a>,
    input_length: Member<'a>,
}

impl Generation<'_> {
    fn tell(&self, answer: &mut Answer) -> Result<(), Fault> {
        if self.error.is_given() {
            answer.fail();
            return Ok(());
        }
        let token = self.token.object::<Token>();
        let details: Details = self.details.object().unwrap_or_default();
        let usage = Usage {
            input: details.input_length.scalar(),
            output: details.generated_tokens.scalar(),
            ..Usage::default()
        };
        let text = token.as_ref().filter(|it| it.special.scalar() != Some(true)).map(|it| it.text).unwrap_or_default();
        answer.tap(0, || [text]);
        answer.read_choice(ChoiceEvent {
            output: text.output(Content::Answer),
            tokens: token.map(|_| 1),
            finish_reason: details.finish_reason.finish_reason(),
            usage: usage.unless_blank(),
            ..ChoiceEvent::default()
        })
    }
}
