//! True token counts for replies that carry none. docs/tokenizer.md is the manual.
//!
//! | Module | Job | Runs on |
//! |---|---|---|
//! | `find`, `search`, `shelf` | Which tokenizer applies to a server, and its files | a thread of its own |
//! | `counts`, `tally`, `window` | What to count and when; the counts as events | the pipeline, which never waits |
//! | `worker` | One tokenizer's queues | two threads for each tokenizer |
//! | `sandbox` | Tokenising, and rendering templates | a confined child process for each tokenizer |
//!
//! No type here that holds user text has `Debug`, and no error carries any.

mod budget;
mod counts;
mod find;
pub(crate) mod sandbox;
mod search;
mod shelf;
mod tally;
mod window;
mod worker;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use strum::{EnumIter, IntoStaticStr};

pub(crate) use self::counts::Counts;
pub(crate) use self::shelf::{Finder, survey};

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Counts")]
pub(crate) struct TokenizerArgs {
    /// Count tokens with this Hugging Face model folder or tokenizer.json, for one model or for all; repeatable.
    /// Otherwise the model on the server's command line is used, unless this is `off`
    #[arg(long, env = "TOKENPROBE_TOKENIZER", value_name = "[MODEL=]PATH", value_delimiter = ',')]
    tokenizer: Vec<String>,
}

/// One `--tokenizer`.
#[derive(Debug, PartialEq)]
struct Named {
    model: Option<String>,
    path: PathBuf,
}

impl TokenizerArgs {
    fn values(&self) -> impl Iterator<Item = &str> {
        self.tokenizer.iter().map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    fn is_off(&self) -> bool {
        self.values().any(|value| value.eq_ignore_ascii_case("off"))
    }

    fn named(&self) -> impl Iterator<Item = Named> {
        self.values().filter(|value| !value.eq_ignore_ascii_case("off")).map(|value| {
            // A folder's own name may hold an equals sign.
            match value.split_once('=').filter(|_| !PathBuf::from(value).exists()) {
                Some((model, path)) => Named { model: Some(model.trim().into()), path: path.trim().into() },
                None => Named { model: None, path: value.into() },
            }
        })
    }
}

/// Why a count is missing. Each is a loss counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, EnumIter, IntoStaticStr, Serialize, Deserialize)]
#[strum(serialize_all = "snake_case")]
enum Miss {
    /// It was not ready by the deadline, or there was no room to wait for it.
    Behind,
    TooLarge,
    /// The wire did not show all that the model read or wrote.
    TextUnseen,
    TemplateFailed,
    TokenizerFailed,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_a_path_or_a_model_and_a_path_or_off() {
        let folder = tempfile::Builder::new().prefix("lr=1e-5").tempdir().unwrap();
        let values = ["/a", " org/model = /b=c", "", "OFF", folder.path().to_str().unwrap()];
        let args = TokenizerArgs { tokenizer: values.map(String::from).into() };
        let expected = [(None, "/a".into()), (Some("org/model"), "/b=c".into()), (None, folder.path().into())];
        let expected = expected.map(|(model, path)| Named { model: model.map(String::from), path });
        assert_eq!(args.named().collect::<Vec<_>>(), expected);
        assert!(args.is_off());
    }
}
