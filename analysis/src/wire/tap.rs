//! The one way out of [`Wire`](super::Wire) for user text: to a tokenizer, and only where one applies.
//!
//! A dialect feeds the tap in three places, and may leave out any of them:
//!
//! | Text | How |
//! |---|---|
//! | A streamed event's | `Answer::tap`, before the `read_choice` of the same event |
//! | The prompt | `Dialect::read_prompt`, from the request's whole body |
//! | A whole reply's | `Dialect::read_reply_texts`, from the reply's whole body |
//!
//! Bodies leave piece by piece, unread, so that holding and parsing them is no work of the capture path.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::dialect::Route;
use crate::Pid;

/// Says whose text is wanted. No other is copied.
pub trait TextFilter: Send {
    /// Asked before a request's body, which names the model, has been read.
    fn wants_server(&self, pid: Pid) -> bool;
    fn wants_model(&self, pid: Pid, model: Option<&str>) -> bool;
}

/// User text, which precedes the events that were read from it.
pub enum Text {
    /// The next bytes of the request's body.
    Request(Api, Vec<u8>),
    /// The server is going to report its counts, unless the request is cut short.
    CountsPromised,
    /// The next bytes of a reply that is not streamed.
    Reply(Api, Vec<u8>),
    /// What a streamed event adds to a choice.
    Output { choice: u32, text: String },
    /// An event's text could not be read whole.
    Lost,
}

impl fmt::Debug for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Text(..)")
    }
}

/// Reads the bodies of one API, on any thread.
#[derive(Clone, Copy)]
pub struct Api(pub(super) &'static Route);

impl Api {
    /// `None` where the request does not show all that the model will read.
    pub fn read_prompt(self, request: &[u8]) -> Option<Prompt> {
        self.0.dialects.iter().find_map(|dialect| dialect.read_prompt(request))
    }

    /// The stretches of generated text, over all choices.
    pub fn read_reply_texts(self, reply: &[u8]) -> Option<Vec<String>> {
        self.0.dialect_of(reply).read_reply_texts(reply)
    }
}

/// What a model is given to read. It has no `Debug`, so that it cannot be logged.
#[derive(Serialize, Deserialize)]
pub enum Prompt {
    /// Each is tokenised as it stands.
    Texts { texts: Vec<String>, add_special_tokens: bool },
    /// This many token ids.
    Ids(u64),
    /// A request in the shape of OpenAI's chat completions, as JSON: templates depend on the order of its members.
    Chat(String),
}
