//! Tabby's `/v1/completions`, which shares OpenAI's path and not its shape: one JSON reply with no model, no finish
//! reason and no counts. Those are only on its inner hop. Its chat routes pass OpenAI's events on, without `[DONE]`.

use serde::Deserialize;

use super::Dialect;
use super::json::{Member, parse_object};
use super::openai_text;
use crate::wire::Fault;
use crate::wire::answer::{Answer, MAX_NAME};
use crate::wire::framing::Members;
use crate::wire::provider::Provider;

pub(super) struct Tabby;

impl Dialect for Tabby {
    fn event_members(&self) -> Members {
        &[]
    }

    fn reply_members(&self) -> Members {
        &["id", "mode", "object"]
    }

    fn recognises(&self, json: &[u8]) -> bool {
        parse_object(json).is_ok_and(|reply: Reply| reply.mode.is_filled() && !reply.object.is_present())
    }

    fn read_event(&self, data: &[u8], answer: &mut Answer) -> Result<(), Fault> {
        self.read_reply(data, answer)
    }

    fn read_reply(&self, json: &[u8], answer: &mut Answer) -> Result<(), Fault> {
        let reply: Reply = parse_object(json)?;
        answer.identify(|| Some(Provider::Tabby), || None, || reply.id.name(MAX_NAME));
        Ok(())
    }

    fn read_reply_texts(&self, json: &[u8]) -> Option<Vec<String>> {
        openai_text::reply_texts(json)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Reply<'a> {
    id: Member<'a>,
    mode: Member<'a>,
    /// OpenAI's, which Tabby never sends.
    object: Member<'a>,
}
