//! Anthropic's Messages API.

use serde::Deserialize;

use super::Dialect;
use super::json::{Member, parse_object};
use super::openai_text::{chat_prompt, member};
use crate::event::{Content, Usage};
use crate::wire::Fault;
use crate::wire::answer::{Answer, ChoiceEvent, MAX_NAME, Output, PromptParts};
use crate::wire::framing::Members;
use crate::wire::tap::Prompt;

pub(super) struct Anthropic;

impl Dialect for Anthropic {
    #[rustfmt::skip]
    fn event_members(&self) -> Members {
        &[
            "type", "id", "model", "stop_reason",
            "usage", "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens",
            "message", "content_block", "delta", "text", "thinking", "partial_json",
        ]
    }

    #[rustfmt::skip]
    fn reply_members(&self) -> Members {
        &[
            "type", "id", "model", "stop_reason",
            "usage", "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens",
        ]
    }

    fn recognises(&self, json: &[u8]) -> bool {
        parse_object(json).is_ok_and(|it: Event| match it.kind.word() {
            Some("message_start") => it.message.is_object(),
            Some("message") => it.usage.is_object(),
            _ => false,
        })
    }

    fn read_event(&self, data: &[u8], answer: &mut Answer) -> Result<(), Fault> {
        // Gateways add OpenAI's end marker.
        if data == b"[DONE]" {
            return Ok(());
        }
        let event: Event = parse_object(data)?;
        let delta: Delta = event.delta.object().unwrap_or_default();
        let mut token = |output, texts| {
            answer.tap(0, || texts);
            answer.read_choice(ChoiceEvent { output, ..ChoiceEvent::default() })
        };
        let is_tool_use = |block: Event| block.kind.word() == Some("tool_use");
        match event.kind.word().unwrap_or_default() {
            "content_block_delta" => token(delta.output(), [delta.text, delta.thinking, delta.partial_json])?,
            "content_block_start" if event.content_block.object().is_some_and(is_tool_use) => {
                token(Output::Text(Content::ToolCall), Default::default())?;
            }
            "message_start" => event.message.object::<Event>().unwrap_or_default().open(answer),
            "message_delta" => event.conclude(delta.stop_reason, answer)?,
            "message_stop" => answer.close(),
            "error" => answer.fail(),
            _ => {}
        }
        Ok(())
    }

    fn read_reply(&self, json: &[u8], answer: &mut Answer) -> Result<(), Fault> {
        let message: Event = parse_object(json)?;
        if message.kind.word() == Some("error") {
            answer.fail();
            return Ok(());
        }
        message.open(answer);
        message.conclude(message.stop_reason, answer)
    }

    fn read_prompt(&self, json: &[u8]) -> Option<Prompt> {
        let named = |name| member(json, name).unwrap_or_default();
        chat_prompt(named("system"), named("messages")).filter(|_| !named("tools").is_filled())
    }
}

/// An event, or a message, which is also the whole of a reply that is not streamed.
#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Event<'a> {
    #[serde(rename = "type")]
    kind: Member<'a>,
    message: Member<'a>,
    content_block: Member<'a>,
    delta: Member<'a>,
    id: Member<'a>,
    model: Member<'a>,
    stop_reason: Member<'a>,
    usage: Member<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Delta<'a> {
    text: Member<'a>,
    thinking: Member<'a>,
    partial_json: Member<'a>,
    stop_reason: Member<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Counts<'a> {
    /// Without the cached tokens.
    input_tokens: Member<'a>,
    cache_read_input_tokens: Member<'a>,
    cache_creation_input_tokens: Member<'a>,
    output_tokens: Member<'a>,
}

impl Event<'_> {
    /// The counts are kept and not told: Ollama and Dynamo open with a guess, and correct it at the end.
    fn open(&self, answer: &mut Answer) {
        answer.identify(|| None, || self.model.name(MAX_NAME), || self.id.name(MAX_NAME));
        answer.opening_prompt = self.usage.object::<Counts>().unwrap_or_default().prompt();
    }

    fn conclude(&self, stop_reason: Member<'_>, answer: &mut Answer) -> Result<(), Fault> {
        answer.read_choice(ChoiceEvent { finish_reason: stop_reason.finish_reason(), ..ChoiceEvent::default() })?;
        let counts: Counts = self.usage.object().unwrap_or_default();
        let (first, last) = (answer.opening_prompt, counts.prompt());
        let prompt = PromptParts {
            fresh: last.fresh.or(first.fresh),
            cache_read: last.cache_read.or(first.cache_read),
            cache_written: last.cache_written.or(first.cache_written),
        };
        let usage = Usage {
            input: prompt.total(),
            cached_input: prompt.cache_read,
            output: counts.output_tokens.scalar(),
            ..Usage::default()
        };
        if let Some(usage) = usage.unless_blank() {
            answer.read_usage(usage);
        }
        Ok(())
    }
}

impl Delta<'_> {
    /// A signature is none.
    fn output(&self) -> Output {
        [(self.text, Content::Answer), (self.partial_json, Content::ToolCall), (self.thinking, Content::Reasoning)]
            .into_iter()
            .find_map(|(text, content)| text.is_filled().then_some(Output::Text(content)))
            .unwrap_or_default()
    }
}

impl Counts<'_> {
    fn prompt(&self) -> PromptParts {
        let parts = PromptParts {
            fresh: self.input_tokens.scalar(),
            cache_read: self.cache_read_input_tokens.scalar(),
            cache_written: self.cache_creation_input_tokens.scalar(),
        };
        // No prompt is empty, so zeros are blanks.
        if parts.total() == Some(0) { PromptParts::default() } else { parts }
    }
}
