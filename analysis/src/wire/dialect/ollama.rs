//! Ollama's own `/api/chat`, `/api/generate` and embeddings. A stream is lines of JSON, the last with the counts.

use serde::Deserialize;

use super::Dialect;
use super::json::{Member, parse_object};
use crate::event::{Content, Usage};
use crate::wire::Fault;
use crate::wire::answer::{Answer, ChoiceEvent, MAX_NAME, Output};
use crate::wire::framing::Members;
use crate::wire::provider::Provider;

pub(super) struct Ollama;

impl Dialect for Ollama {
    #[rustfmt::skip]
    fn event_members(&self) -> Members {
        &[
            "model", "created_at", "error", "done", "done_reason", "prompt_eval_count", "eval_count",
            "response", "thinking", "message", "content", "tool_calls",
        ]
    }

    fn reply_members(&self) -> Members {
        &["model", "created_at", "error", "done", "done_reason", "prompt_eval_count", "eval_count"]
    }

    fn recognises(&self, json: &[u8]) -> bool {
        parse_object(json).is_ok_and(|line: Line| {
            (line.done.is_present() && line.created_at.is_present()) || line.prompt_eval_count.is_present()
        })
    }

    fn read_event(&self, data: &[u8], answer: &mut Answer) -> Result<(), Fault> {
        let line: Line = parse_object(data)?;
        answer.identify(|| Some(Provider::Ollama), || line.model.name(MAX_NAME), || None);
        if line.error.is_given() {
            answer.fail();
            return Ok(());
        }
        let message: Message = line.message.object().unwrap_or_default();
        answer.tap(0, || [line.thinking, message.thinking, line.response, message.content]);
        let finish_reason = line.done_reason.finish_reason();
        answer.read_choice(ChoiceEvent { output: line.output(&message), finish_reason, ..ChoiceEvent::default() })?;
        let usage =
            Usage { input: line.prompt_eval_count.scalar(), output: line.eval_count.scalar(), ..Usage::default() };
        if let Some(usage) = usage.unless_blank() {
            answer.read_usage(usage);
        }
        if line.done.scalar() == Some(true) {
            answer.close();
        }
        Ok(())
    }

    fn read_reply(&self, json: &[u8], answer: &mut Answer) -> Result<(), Fault> {
        self.read_event(json, answer)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Line<'a> {
    model: Member<'a>,
    created_at: Member<'a>,
    error: Member<'a>,
    response: Member<'a>,
    thinking: Member<'a>,
    message: Member<'a>,
    done: Member<'a>,
    done_reason: Member<'a>,
    /// Cached tokens included.
    prompt_eval_count: Member<'a>,
    eval_count: Member<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Message<'a> {
    content: Member<'a>,
    thinking: Member<'a>,
    tool_calls: Member<'a>,
}

impl Line<'_> {
    fn output(&self, message: &Message<'_>) -> Output {
        if self.response.is_filled() || message.content.is_filled() {
            Output::Text(Content::Answer)
        } else if message.tool_calls.is_filled() {
            Output::Text(Content::ToolCall)
        } else if self.thinking.is_filled() || message.thinking.is_filled() {
            Output::Text(Content::Reasoning)
        } else {
            Output::Nothing
        }
    }
}
