//! An API that no other dialect knows. Every event is taken for a token, and nothing in it is exported.

use std::sync::LazyLock;

use memchr::memmem::Finder;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::Dialect;
use super::json::{Member, parse_each, parse_object};
use crate::event::Content;
use crate::wire::Fault;
use crate::wire::answer::{Answer, ChoiceEvent, Output};
use crate::wire::framing::Members;
use crate::wire::provider::Provider;

pub(super) struct Generic;

impl Dialect for Generic {
    fn event_members(&self) -> Members {
        &["error"]
    }

    fn reply_members(&self) -> Members {
        &["error"]
    }

    fn read_event(&self, data: &[u8], answer: &mut Answer) -> Result<(), Fault> {
        if data == b"[DONE]" {
            answer.close();
        } else if is_error(data) {
            // Known servers open with an error in this shape too, so it is no evidence of an API of its own.
            answer.fail();
        } else {
            answer.identify(|| Some(Provider::Generic), || None, || None);
            answer.lose_text();
            answer.read_choice(ChoiceEvent { output: Output::Text(Content::Answer), ..ChoiceEvent::default() })?;
        }
        Ok(())
    }

    fn read_reply(&self, json: &[u8], answer: &mut Answer) -> Result<(), Fault> {
        parse_each::<IgnoredAny>(json)?;
        self.read_event(json, answer)
    }

    fn marks_its_end(&self) -> bool {
        false
    }
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Event<'a> {
    error: Member<'a>,
}

/// Events need not be JSON, and few are worth parsing.
fn is_error(data: &[u8]) -> bool {
    static NAME: LazyLock<Finder> = LazyLock::new(|| Finder::new(r#""error""#));
    NAME.find(data).is_some() && parse_object(data).is_ok_and(|event: Event| event.error.is_given())
}
