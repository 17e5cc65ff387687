//! The child's side: `tokenprobe tokenize`.

use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use nix::unistd::{Gid, Uid, setgid, setgroups, setuid};
use tokenizers::{PostProcessor, Tokenizer};
use tokenprobe_analysis::tap::Prompt;

use super::template::{ChatTemplate, Unrendered};
use super::{Answer, Loaded, Question, receive, send};
use crate::tokenizer::Miss;
use crate::tokenizer::find::{Chat, describe_json_error};
use crate::tokenizer::window::{MOST, Window};

const NOBODY: u32 = 65534;
/// The limit on memory is this, and `MEMORY_PER_BYTE` for each byte of `tokenizer.json`.
const MEMORY: u64 = 512 << 20;
const MEMORY_PER_BYTE: u64 = 48;
/// What the main thread has. Templates recurse.
const STACK: usize = 8 << 20;

/// `length` is that of the `tokenizer.json` that comes first on standard input.
pub(crate) fn main(length: u64) -> Result<ExitCode> {
    let streams = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let bodies = UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?);
    confine(MEMORY.saturating_add(MEMORY_PER_BYTE.saturating_mul(length)))?;
    std::thread::Builder::new().spawn(end_with_the_agent)?;

    let mut questions = BufReader::new(&streams);
    let mut json = Vec::new();
    questions.by_ref().take(length).read_to_end(&mut json)?;
    let chat = receive(&mut questions)?;
    let model = Model::load(json, chat);
    let loaded = match &model {
        Ok(model) => model.template.as_ref().err().cloned().map_or(Loaded::Whole, Loaded::WithoutTemplate),
        Err(why) => Loaded::Not(why.clone()),
    };
    send(&streams, &loaded)?;
    let Ok(model) = model else { return Ok(ExitCode::FAILURE) };

    std::thread::scope(|scope| {
        let second = std::thread::Builder::new().stack_size(STACK);
        second.spawn_scoped(scope, || model.serve(BufReader::new(&bodies), &bodies))?;
        model.serve(questions, &streams)
    })
}

fn confine(memory: u64) -> Result<()> {
    // An agent that was given few capabilities may not change its user, and then has less to give up.
    let (user, group) = (Uid::from_raw(NOBODY), Gid::from_raw(NOBODY));
    let _ = setgroups(&[]).and_then(|()| setgid(group)).and_then(|()| setuid(user));
    prctl::set_no_new_privs()?;
    // A core dump would hold prompts.
    prctl::set_dumpable(false)?;
    prctl::set_name(c"tokenizer")?;
    setrlimit(Resource::RLIMIT_DATA, memory, memory)?;
    // Descriptor 0 is taken, so no file or socket can be opened. With a limit of zero, `poll` would fail.
    setrlimit(Resource::RLIMIT_NOFILE, 1, 1)?;
    std::panic::set_hook(Box::new(|_| std::process::exit(101)));
    Ok(())
}

/// Even if both lanes are stuck in their work.
fn end_with_the_agent() {
    let socket = io::stdin();
    // A hang-up is always reported.
    while poll(&mut [PollFd::new(socket.as_fd(), PollFlags::empty())], PollTimeout::NONE).is_err() {}
    std::process::exit(0);
}

struct Model {
    tokenizer: Tokenizer,
    template: Result<ChatTemplate, String>,
}

impl Model {
    fn load(json: Vec<u8>, chat: Result<Chat, String>) -> Result<Self, String> {
        let unreadable = |error| format!("tokenizer.json {}", describe_json_error(&error));
        let mut tokenizer: Tokenizer = serde_json::from_slice(&json).map_err(unreadable)?;
        // Some files keep the settings of a training run, which servers override.
        tokenizer.with_padding(None).with_truncation(None).expect("no truncation is always valid");
        Ok(Self { tokenizer, template: chat.and_then(ChatTemplate::compile) })
    }

    fn serve(&self, mut questions: impl BufRead, socket: &UnixStream) -> ! {
        while let Ok(question) = receive(&mut questions) {
            let answer = match question {
                Question::Starts(text) => self.starts(&text).map(Answer::Starts),
                Question::Count(prompt, joiner) => self.count_prompt(prompt, joiner),
            };
            if send(socket, &answer.unwrap_or_else(Answer::Missed)).is_err() {
                break;
            }
        }
        std::process::exit(0)
    }

    fn count_prompt(&self, prompt: Prompt, joiner: char) -> Result<Answer, Miss> {
        let tokens = match prompt {
            Prompt::Ids(tokens) => tokens,
            Prompt::Texts { texts, add_special_tokens } => {
                texts.iter().map(|text| self.count(text, add_special_tokens)).sum::<Result<_, _>>()?
            }
            Prompt::Chat(request) => match self.template.as_ref().map(|template| template.render(&request, joiner)) {
                Ok(Ok(prompt)) => self.count(&prompt.text, prompt.add_special_tokens)?,
                Ok(Err(Unrendered::Unseen)) => return Err(Miss::TextUnseen),
                Ok(Err(Unrendered::Failed { line })) => return Ok(Answer::TemplateFailed { line }),
                Err(_) => return Err(Miss::TemplateFailed),
            },
        };
        Ok(Answer::Count(tokens))
    }

    fn count(&self, mut text: &str, add_special_tokens: bool) -> Result<u64, Miss> {
        let mut window = Window::default();
        while !text.is_empty() {
            let (piece, rest) = text.split_at(text.floor_char_boundary(MOST / 2));
            window.push(piece);
            text = rest;
            while let Some((stretch, text)) = window.next(rest.is_empty()) {
                window.settle(stretch, &self.starts(text)?);
            }
        }
        let around = self.tokenizer.get_post_processor().filter(|_| add_special_tokens);
        Ok(window.tokens() + around.map_or(0, |processor| processor.added_tokens(false)) as u64)
    }

    fn starts(&self, text: &str) -> Result<Vec<usize>, Miss> {
        let encoding = self.tokenizer.encode(text, false).map_err(|_| Miss::TokenizerFailed)?;
        // A token of spaces whose offsets were trimmed starts where it ends, which may be the end of the text.
        let last = text.len().saturating_sub(1);
        let mut starts: Vec<_> = encoding.get_offsets().iter().map(|&(start, _)| start.min(last)).collect();
        starts.sort_unstable();
        Ok(starts)
    }
}
