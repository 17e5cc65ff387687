//! The user text in OpenAI's requests and replies, for the [tap](crate::wire::tap).

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::json;

use super::json::{Member, parse_object};
use crate::wire::tap::Prompt;

pub(super) fn prompt(json: &[u8]) -> Option<Prompt> {
    let request: Request = parse_object(json).ok()?;
    if request.messages.is_filled() {
        return String::from_utf8(json.to_vec()).ok().map(Prompt::Chat);
    }
    // The server puts these into the prompt in ways of its own.
    if request.suffix.is_filled() || request.prompt_embeds.is_filled() {
        return None;
    }
    let prompt = if request.prompt.is_present() { request.prompt } else { request.input };
    plain_prompt(prompt, request.add_special_tokens.scalar().unwrap_or(true))
}

/// A string or a list of token ids, or a list of either.
pub(super) fn plain_prompt(prompt: Member<'_>, add_special_tokens: bool) -> Option<Prompt> {
    if let Some(texts) = prompt.parse().map(|text| vec![text]).or_else(|| prompt.parse()) {
        return Some(Prompt::Texts { texts, add_special_tokens });
    }
    let lists: Vec<Vec<u32>> = prompt.parse().map(|ids| vec![ids]).or_else(|| prompt.parse())?;
    Some(Prompt::Ids(lists.iter().map(|ids| ids.len() as u64).sum()))
}

pub(super) fn reply_texts(json: &[u8]) -> Option<Vec<String>> {
    let reply: Reply = parse_object(json).ok()?;
    let texts = reply.choices?.into_iter().flat_map(|choice| choice.message.unwrap_or_default().texts(choice.text));
    texts.filter(|text| text.is_string()).map(Member::parse).collect()
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Request<'a> {
    messages: Member<'a>,
    prompt: Member<'a>,
    input: Member<'a>,
    suffix: Member<'a>,
    /// vLLM's.
    prompt_embeds: Member<'a>,
    add_special_tokens: Member<'a>,
}

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct Reply<'a> {
    choices: Option<Vec<Choice<'a>>>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Choice<'a> {
    text: Member<'a>,
    message: Option<Message<'a>>,
}

/// A whole message, or what one event adds to it.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
pub(super) struct Message<'a> {
    pub(super) role: Member<'a>,
    pub(super) content: Member<'a>,
    pub(super) refusal: Member<'a>,
    pub(super) reasoning: Member<'a>,
    pub(super) reasoning_content: Member<'a>,
    pub(super) tool_calls: Member<'a>,
    pub(super) function_call: Member<'a>,
}

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct ToolCall<'a> {
    function: Option<Function<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Function<'a> {
    name: Member<'a>,
    arguments: Member<'a>,
}

impl<'a> Message<'a> {
    /// What the model wrote, in its order. `text` is a completion's, which has no message.
    pub(super) fn texts(self, text: Member<'a>) -> impl Iterator<Item = Member<'a>> {
        // Servers that are changing from one name to the other send both.
        let reasoning = if self.reasoning.is_filled() { self.reasoning } else { self.reasoning_content };
        let calls: Vec<ToolCall> = self.tool_calls.parse().unwrap_or_default();
        let functions = calls.into_iter().filter_map(|call| call.function).chain(self.function_call.parse());
        let calls = functions.flat_map(|function| [function.name, function.arguments]);
        [reasoning, text, self.content, self.refusal].into_iter().chain(calls)
    }
}

/// The same conversation as a chat request, for an API that servers translate into one. `None` unless it is all text.
pub(super) fn chat_prompt(system: Member<'_>, messages: Member<'_>) -> Option<Prompt> {
    #[derive(Deserialize)]
    struct Turn<'a> {
        role: String,
        #[serde(borrow)]
        content: Member<'a>,
    }
    let turn = |role: &str, content| Turn { role: role.to_owned(), content };
    let turns = if messages.is_string() { vec![turn("user", messages)] } else { messages.parse()? };
    let turns = system.is_filled().then(|| turn("system", system)).into_iter().chain(turns);
    let messages: Option<Vec<_>> =
        turns.map(|turn| Some(json!({"role": turn.role, "content": only_text(turn.content)?}))).collect();
    Some(Prompt::Chat(json!({"messages": messages?}).to_string()))
}

/// A string, or a single part that is text. Servers differ in how they join several.
fn only_text(content: Member<'_>) -> Option<String> {
    content.parse().or_else(|| content.parse::<[Choice; 1]>()?[0].text.parse())
}

/// The member of a request that has this name.
pub(super) fn member<'a>(json: &'a [u8], name: &str) -> Option<Member<'a>> {
    parse_object::<HashMap<String, Member>>(json).ok()?.remove(name)
}
