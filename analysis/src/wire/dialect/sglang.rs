//! SGLang's own `/generate`. By default every event repeats all the text so far, so its running count is what shows a
//! token, and the text is only glanced at.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::Dialect;
use super::json::{Member, parse_each, parse_object};
use super::openai_text::{member, plain_prompt};
use super::speculation::{self, with_speculation};
use crate::event::Usage;
use crate::wire::Fault;
use crate::wire::answer::{Answer, ChoiceEvent, MAX_NAME, Output};
use crate::wire::framing::Members;
use crate::wire::provider::Provider;
use crate::wire::tap::Prompt;

pub(super) struct Sglang;

#[rustfmt::skip]
const MEMBERS: Members = with_speculation![
    "index", "text?", "error", "meta_info", "id", "finish_reason", "type", "status_code",
    "prompt_tokens", "cached_tokens", "completion_tokens", "reasoning_tokens",
];

impl Dialect for Sglang {
    fn event_members(&self) -> Members {
        MEMBERS
    }

    fn reply_members(&self) -> Members {
        MEMBERS
    }

    fn recognises(&self, json: &[u8]) -> bool {
        parse_each::<Generation>(json).is_ok_and(|results| results.iter().any(|it| it.meta_info.is_some()))
    }

    fn read_event(&self, data: &[u8], answer: &mut Answer) -> Result<(), Fault> {
        if data == b"[DONE]" {
            answer.close();
            return Ok(());
        }
        tell(data, 0, answer)
    }

    fn read_reply(&self, json: &[u8], answer: &mut Answer) -> Result<(), Fault> {
        let results = parse_each::<&RawValue>(json)?;
        (0..).zip(results.iter()).try_for_each(|(place, result)| tell(result.get().as_bytes(), place, answer))
    }

    fn read_prompt(&self, json: &[u8]) -> Option<Prompt> {
        ["text", "input_ids"].into_iter().find_map(|name| plain_prompt(member(json, name)?, true))
    }
}

/// One event, or one choice of a reply that is not streamed.
#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Generation<'a> {
    index: Member<'a>,
    text: Member<'a>,
    error: Member<'a>,
    meta_info: Option<MetaInfo<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct MetaInfo<'a> {
    id: Member<'a>,
    finish_reason: Member<'a>,
    prompt_tokens: Member<'a>,
    cached_tokens: Member<'a>,
    completion_tokens: Member<'a>,
    reasoning_tokens: Member<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Finish<'a> {
    #[serde(rename = "type")]
    kind: Member<'a>,
    /// On an abort that is the server's refusal, and no cancellation.
    status_code: Member<'a>,
}

fn tell(json: &[u8], place: u32, answer: &mut Answer) -> Result<(), Fault> {
    let generation: Generation = parse_object(json)?;
    let info = generation.meta_info.unwrap_or_default();
    let finish: Finish = info.finish_reason.object().unwrap_or_default();
    answer.identify(|| Some(Provider::Sglang), || None, || info.id.name(MAX_NAME));
    if generation.error.is_given() || finish.status_code.scalar::<u16>() >= Some(400) {
        answer.fail();
        return Ok(());
    }
    let finish_reason = finish.kind.finish_reason();
    let usage = Usage {
        input: info.prompt_tokens.scalar(),
        cached_input: info.cached_tokens.scalar(),
        output: info.completion_tokens.scalar(),
        reasoning: info.reasoning_tokens.scalar(),
        speculation: finish_reason.as_ref().and_then(|_| speculation::read(member(json, "meta_info")?)),
    };
    answer.read_choice(ChoiceEvent {
        index: generation.index.scalar().unwrap_or(place),
        output: if generation.text.is_filled() { Output::TextSoFar } else { Output::Nothing },
        finish_reason,
        usage: usage.unless_blank(),
        counts_alone: true,
        ..ChoiceEvent::default()
    })
}
