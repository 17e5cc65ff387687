//! The `/completion` that Ollama calls on its own runner, on loopback. It shares llama.cpp's path and not its shape.

use serde::Deserialize;

use super::Dialect;
use super::json::{Member, parse_object};
use super::openai_text::{member, plain_prompt};
use crate::event::{Content, Usage};
use crate::wire::Fault;
use crate::wire::answer::{Answer, ChoiceEvent};
use crate::wire::framing::Members;
use crate::wire::provider::Provider;
use crate::wire::tap::Prompt;

pub(super) struct OllamaRunner;

const MEMBERS: Members = &["content", "done", "done_reason", "prompt_eval_count", "eval_count"];

impl Dialect for OllamaRunner {
    fn event_members(&self) -> Members {
        MEMBERS
    }

    fn reply_members(&self) -> Members {
        MEMBERS
    }

    fn recognises(&self, json: &[u8]) -> bool {
        parse_object(json).is_ok_and(|line: Line| line.done.is_present() && line.done_reason.scalar::<u8>().is_some())
    }

    fn read_event(&self, data: &[u8], answer: &mut Answer) -> Result<(), Fault> {
        let line: Line = parse_object(data)?;
        answer.identify(|| Some(Provider::Ollama), || None, || None);
        let reason = || match line.done_reason.scalar() {
            Some(1) => "length".into(),
            Some(2) => "abort".into(),
            _ => "stop".into(),
        };
        let is_done = line.done.scalar() == Some(true);
        let usage =
            Usage { input: line.prompt_eval_count.scalar(), output: line.eval_count.scalar(), ..Usage::default() };
        answer.tap(0, || [line.content]);
        answer.read_choice(ChoiceEvent {
            output: line.content.output(Content::Answer),
            finish_reason: is_done.then(reason),
            usage: usage.unless_blank(),
            ..ChoiceEvent::default()
        })?;
        if is_done {
            answer.close();
        }
        Ok(())
    }

    fn read_reply(&self, json: &[u8], answer: &mut Answer) -> Result<(), Fault> {
        self.read_event(json, answer)
    }

    fn read_prompt(&self, json: &[u8]) -> Option<Prompt> {
        plain_prompt(member(json, "Prompt")?, true)
    }
}

/// Every line has every member, with zeros until the last.
#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Line<'a> {
    content: Member<'a>,
    done: Member<'a>,
    done_reason: Member<'a>,
    prompt_eval_count: Member<'a>,
    eval_count: Member<'a>,
}
