//! OpenAI's Responses API. Only deltas are tokens: the events that close a part, an item or the response repeat its text.

use serde::Deserialize;

use super::Dialect;
use super::json::{Member, parse_object};
use super::llama_cpp::Timings;
use super::openai_text::{chat_prompt, member};
use crate::event::{Content, Usage};
use crate::wire::Fault;
use crate::wire::answer::{Answer, ChoiceEvent, MAX_NAME, Output};
use crate::wire::framing::Members;
use crate::wire::provider::Provider;
use crate::wire::tap::Prompt;

pub(super) struct Responses;

/// The members of a [`Response`] and of all that it holds, and then `$more`.
macro_rules! response_members {
    ($($more:literal),*) => {
        &[
            "id", "object", "model", "status", "error", "incomplete_details", "reason", "kv_transfer_params",
            "usage", "input_tokens", "input_tokens_details", "cached_tokens",
            "output_tokens", "output_tokens_details", "reasoning_tokens",
            $($more),*
        ]
    };
}

impl Dialect for Responses {
    fn event_members(&self) -> Members {
        response_members!["type", "delta", "response", "timings", "predicted_n", "draft_n", "draft_n_accepted"]
    }

    fn reply_members(&self) -> Members {
        response_members![]
    }

    fn recognises(&self, json: &[u8]) -> bool {
        parse_object(json).is_ok_and(|event: Event| event.kind.word() == Some("response.created"))
            || parse_object(json).is_ok_and(|reply: Response| reply.object.word() == Some("response"))
    }

    fn read_event(&self, data: &[u8], answer: &mut Answer) -> Result<(), Fault> {
        // Gateways add the end marker of the older API.
        if data == b"[DONE]" {
            return Ok(());
        }
        let event: Event = parse_object(data)?;
        let kind = event.kind.word().unwrap_or_default();
        if let Some(content) = content_of(kind).filter(|_| event.delta.is_filled()) {
            answer.tap(0, || [event.delta]);
            return answer.read_choice(ChoiceEvent { output: Output::Text(content), ..ChoiceEvent::default() });
        }
        let response: Response = event.response.object().unwrap_or_default();
        response.introduce(answer);
        match kind {
            "error" | "response.failed" => answer.fail(),
            "response.completed" | "response.incomplete" | "response.cancelled" => {
                response.conclude(event.timings.object().unwrap_or_default(), answer)?;
            }
            _ if event.error.is_given() => answer.fail(),
            _ => {}
        }
        Ok(())
    }

    fn read_reply(&self, json: &[u8], answer: &mut Answer) -> Result<(), Fault> {
        let response: Response = parse_object(json)?;
        response.introduce(answer);
        response.conclude(Timings::default(), answer)
    }

    fn read_prompt(&self, json: &[u8]) -> Option<Prompt> {
        let named = |name| member(json, name).unwrap_or_default();
        let adds_more = ["tools", "previous_response_id", "conversation"].into_iter().any(|it| named(it).is_filled());
        chat_prompt(named("instructions"), named("input")).filter(|_| !adds_more)
    }
}

fn content_of(kind: &str) -> Option<Content> {
    match kind.strip_prefix("response.")?.strip_suffix(".delta")? {
        "output_text" | "refusal" => Some(Content::Answer),
        "reasoning_text" | "reasoning_summary_text" | "reasoning" => Some(Content::Reasoning),
        "function_call_arguments" | "custom_tool_call_input" | "mcp_call_arguments" | "code_interpreter_call_code" => {
            Some(Content::ToolCall)
        }
        _ => None,
    }
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Event<'a> {
    #[serde(rename = "type")]
    kind: Member<'a>,
    delta: Member<'a>,
    response: Member<'a>,
    error: Member<'a>,
    /// llama.cpp's.
    timings: Member<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Response<'a> {
    id: Member<'a>,
    object: Member<'a>,
    model: Member<'a>,
    status: Member<'a>,
    error: Member<'a>,
    incomplete_details: Member<'a>,
    usage: Member<'a>,
    /// vLLM's, and `null` unless asked for.
    kv_transfer_params: Member<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Counts<'a> {
    /// Cached tokens included.
    input_tokens: Member<'a>,
    input_tokens_details: Member<'a>,
    output_tokens: Member<'a>,
    output_tokens_details: Member<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Details<'a> {
    reason: Member<'a>,
    cached_tokens: Member<'a>,
    reasoning_tokens: Member<'a>,
}

impl Response<'_> {
    fn introduce(&self, answer: &mut Answer) {
        let provider = || self.kv_transfer_params.is_present().then_some(Provider::Vllm);
        answer.identify(provider, || self.model.name(MAX_NAME), || self.id.name(MAX_NAME));
    }

    fn conclude(&self, timings: Timings<'_>, answer: &mut Answer) -> Result<(), Fault> {
        if self.error.is_given() || self.status.word() == Some("failed") {
            answer.fail();
            return Ok(());
        }
        let counts: Counts = self.usage.object().unwrap_or_default();
        let [cut, input, output] = [self.incomplete_details, counts.input_tokens_details, counts.output_tokens_details]
            .map(|details| details.object::<Details>().unwrap_or_default());
        // `completed` is not called `stop`, since llama.cpp and Ollama say it of a response that ran out of length.
        let finish_reason = cut.reason.finish_reason().or_else(|| self.status.finish_reason());
        answer.read_choice(ChoiceEvent { finish_reason, ..ChoiceEvent::default() })?;
        let usage = Usage {
            input: counts.input_tokens.scalar(),
            cached_input: input.cached_tokens.scalar(),
            output: counts.output_tokens.scalar(),
            reasoning: output.reasoning_tokens.scalar(),
            speculation: timings.usage().speculation,
        };
        if let Some(usage) = usage.unless_blank() {
            answer.read_usage(usage);
        }
        answer.close();
        Ok(())
    }
}
