//! Triton's `generate` and `generate_stream`. Each model names its own outputs; those read here are the convention of
//! the vLLM and TensorRT-LLM backends. An output of one element is written bare, and a longer one as an array.

use std::sync::Arc;

use serde::Deserialize;

use super::Dialect;
use super::json::{Few, Member, parse_object};
use super::openai_text::{member, plain_prompt};
use crate::event::{Content, Usage};
use crate::wire::Fault;
use crate::wire::answer::{Answer, ChoiceEvent, MAX_NAME, Output};
use crate::wire::framing::Members;
use crate::wire::provider::Provider;
use crate::wire::tap::Prompt;

pub(super) struct Triton;

#[rustfmt::skip]
const MEMBERS: Members = &[
    "id", "model_name", "error", "text_output", "sequence_index", "finish_reason",
    "num_input_tokens", "num_output_tokens",
];

/// The model and the last segment of `/v2/models/{model}[/versions/{version}]/{verb}`.
pub(super) fn split_path(path: &str) -> Option<(Arc<str>, &str)> {
    let (model, rest) = path.rsplit_once("/v2/models/")?.1.split_once('/')?;
    let verb = rest.strip_prefix("versions/").and_then(|rest| rest.split_once('/')).map_or(rest, |(_, verb)| verb);
    Some((model[..model.floor_char_boundary(MAX_NAME)].into(), verb))
}

impl Dialect for Triton {
    fn event_members(&self) -> Members {
        MEMBERS
    }

    fn reply_members(&self) -> Members {
        MEMBERS
    }

    fn read_event(&self, data: &[u8], answer: &mut Answer) -> Result<(), Fault> {
        let response: Response = parse_object(data)?;
        response.tell(answer)?;
        if let Some(input) = response.input() {
            answer.read_usage(Usage { input: Some(input), ..Usage::default() });
        }
        Ok(())
    }

    fn read_reply(&self, json: &[u8], answer: &mut Answer) -> Result<(), Fault> {
        let response: Response = parse_object(json)?;
        response.tell(answer)?;
        let output =
            elements(response.num_output_tokens).iter().filter_map(|it| it.scalar()).reduce(u64::saturating_add);
        if let Some(usage) = (Usage { input: response.input(), output, ..Usage::default() }).unless_blank() {
            answer.read_usage(usage);
        }
        Ok(())
    }

    fn marks_its_end(&self) -> bool {
        false
    }

    fn always_counts(&self) -> bool {
        false
    }

    fn read_prompt(&self, json: &[u8]) -> Option<Prompt> {
        plain_prompt(member(json, "text_input")?, true)
    }

    fn read_reply_texts(&self, json: &[u8]) -> Option<Vec<String>> {
        let texts = member(json, "text_output")?;
        texts.parse().map(|text| vec![text]).or_else(|| texts.parse())
    }
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Response<'a> {
    id: Member<'a>,
    model_name: Member<'a>,
    error: Member<'a>,
    text_output: Member<'a>,
    /// TensorRT-LLM's, which gives each choice responses of its own. vLLM gives each an element.
    sequence_index: Member<'a>,
    /// The string `None` while a choice runs.
    finish_reason: Member<'a>,
    num_input_tokens: Member<'a>,
    /// Of this response alone.
    num_output_tokens: Member<'a>,
}

impl Response<'_> {
    fn input(&self) -> Option<u64> {
        elements(self.num_input_tokens).iter().find_map(|it| it.scalar())
    }

    fn tell(&self, answer: &mut Answer) -> Result<(), Fault> {
        let provider = || self.model_name.is_present().then_some(Provider::Triton);
        answer.identify(provider, || self.model_name.name(MAX_NAME), || self.id.name(MAX_NAME));
        if self.error.is_given() {
            answer.fail();
            return Ok(());
        }
        let (reasons, counts) = (elements(self.finish_reason), elements(self.num_output_tokens));
        let (mut reasons, mut counts) = (reasons.iter(), counts.iter());
        for (place, text) in (0..).zip(elements(self.text_output).iter()) {
            let index = self.sequence_index.scalar().unwrap_or(place);
            let output = if text.is_string() {
                answer.tap(index, || [*text]);
                text.output(Content::Answer)
            } else {
                // A model with outputs of its own is timed response by response.
                answer.lose_text();
                Output::Text(Content::Answer)
            };
            answer.read_choice(ChoiceEvent {
                index,
                output,
                tokens: counts.next().and_then(|count| count.scalar()).filter(|count| *count > 0),
                finish_reason: reasons.next().filter(|it| it.word() != Some("None")).and_then(|it| it.finish_reason()),
                ..ChoiceEvent::default()
            })?;
        }
        Ok(())
    }
}

/// An output that is absent has one element, which is absent.
fn elements(output: Member<'_>) -> Few<Member<'_>> {
    output.each().unwrap_or_else(|| Few::one(output))
}
