//! The APIs that are understood. A new one is a file here, and its lines in [`ROUTES`].

mod json;
mod openai;
mod openai_text;

pub(super) use self::json::Member;
use self::openai::OpenAi;
use super::Fault;
use super::answer::Answer;
use super::framing::Members;
use super::tap::Prompt;
use crate::event::{Operation, Parameters};

/// The first that matches wins, so a path comes before any that is a suffix of it.
static ROUTES: [Route; 4] = [
    Route { path: "/v1/chat/completions", operation: Operation::Chat, dialect: &OpenAi },
    Route { path: "/chat/completions", operation: Operation::Chat, dialect: &OpenAi },
    Route { path: "/v1/completions", operation: Operation::TextCompletion, dialect: &OpenAi },
    Route { path: "/v1/embeddings", operation: Operation::Embeddings, dialect: &OpenAi },
];

pub(super) struct Route {
    pub(super) path: &'static str,
    pub(super) operation: Operation,
    pub(super) dialect: &'static dyn Dialect,
}

impl Route {
    /// Matches under any path prefix, and with any query string.
    pub(super) fn find(method: &str, target: &str) -> Option<&'static Self> {
        let path = target.split('?').next()?;
        ROUTES.iter().find(|route| method == "POST" && path.ends_with(route.path))
    }
}

/// How an API spells its requests and answers. Documents may have been skimmed down to the members that it names.
pub(super) trait Dialect: Sync {
    fn request_members(&self) -> Members;
    fn event_members(&self) -> Members;
    fn reply_members(&self) -> Members;

    fn read_request(&self, json: &[u8]) -> Result<Parameters, Fault>;
    /// One event of a streamed answer.
    fn read_event(&self, data: &[u8], answer: &mut Answer) -> Result<(), Fault>;
    /// An answer that was not streamed.
    fn read_reply(&self, json: &[u8], answer: &mut Answer) -> Result<(), Fault>;

    /// For the [tap](super::tap), from a request that was not skimmed.
    fn read_prompt(&self, _json: &[u8]) -> Option<Prompt> {
        None
    }

    /// For the [tap](super::tap), from a reply that was not skimmed. Of no use where replies always have counts.
    fn read_reply_texts(&self, _json: &[u8]) -> Option<Vec<String>> {
        None
    }
}
