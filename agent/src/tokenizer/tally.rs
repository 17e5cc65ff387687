//! The counting of one request: which of its text is still needed, and what is known.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use tokenprobe_analysis::event::{Content, Counting, Outcome, RequestEventKind, TokenEvent};
use tokenprobe_analysis::tap::{Api, Text};

use super::Miss;
use super::budget::Lease;
use super::window::Window;
use super::worker::{Asker, Done, Job, Tokenizer, Work};

const MAX_BODY: usize = 8 << 20;
/// What one stream may have waiting.
const MAX_BACKLOG: usize = 2 << 20;
/// Finish reasons of a model that chose to stop, which takes a token that has no text.
const END_OF_SEQUENCE: [&str; 6] = ["stop", "tool_calls", "function_call", "eos_token", "eos", "end_turn"];

pub(super) struct Tally {
    asker: Arc<Asker>,
    /// Known once the request has named its model.
    pub(super) tokenizer: Option<Arc<Tokenizer>>,
    request: Body,
    reply: Body,
    stream: Stream,
    counts_promised: bool,
    /// What the server puts between the text parts of a message.
    joiner: char,
    /// Whether the model has read the prompt. One that was refused has no tokens.
    is_answered: bool,
    is_output_reported: bool,
    ends_of_sequence: u64,
    has_ended: bool,
    /// What the analyzer has yet to be told.
    pub(super) news: Vec<Counting>,
}

/// A body that is counted in one piece.
enum Body {
    Held(Option<Api>, Vec<u8>, Lease),
    Sent,
    Counted(u64),
    Missed(Miss),
    /// Its count has been told, or is not needed.
    Settled,
}

enum Stream {
    Open { choices: BTreeMap<u32, Choice>, has_begun: bool, held: usize, lease: Lease },
    Missed(Miss),
    Settled,
}

#[derive(Default)]
struct Choice {
    window: Window,
    /// Whether text has come since its last token event.
    has_text: bool,
    /// Whether a stretch is out to be tokenised.
    is_out: bool,
}

impl Body {
    fn extend(&mut self, api: Api, piece: &[u8]) {
        let Self::Held(known, bytes, lease) = self else { return };
        *known = Some(api);
        if bytes.len() + piece.len() > MAX_BODY {
            *self = Self::Missed(Miss::TooLarge);
            return;
        }
        bytes.extend_from_slice(piece);
        if let Err(miss) = lease.resize(bytes.capacity()) {
            *self = Self::Missed(miss);
        }
    }

    fn send(&mut self, work: impl FnOnce(Api, Vec<u8>) -> Work, tokenizer: Option<&Tokenizer>, asker: &Arc<Asker>) {
        *self = match (mem::replace(self, Self::Settled), tokenizer) {
            (Self::Held(Some(api), bytes, lease), Some(tokenizer)) => {
                tokenizer.submit(Job { work: work(api, bytes), asker: Arc::downgrade(asker), _lease: lease });
                Self::Sent
            }
            (Self::Held(..), _) => Self::Settled,
            (other, _) => other,
        };
    }

    fn receive(&mut self, count: Result<u64, Miss>) {
        if matches!(self, Self::Sent) {
            *self = count.map_or_else(Self::Missed, Self::Counted);
        }
    }

    fn take_count(&mut self) -> Option<u64> {
        let Self::Counted(tokens) = *self else { return None };
        *self = Self::Settled;
        Some(tokens)
    }

    fn miss(&self) -> Option<Miss> {
        match self {
            Self::Sent => Some(Miss::Behind),
            Self::Missed(miss) => Some(*miss),
            Self::Held(..) | Self::Counted(_) | Self::Settled => None,
        }
    }
}

impl Tally {
    pub(super) fn new(asker: Asker, [request, reply, stream]: [Lease; 3]) -> Self {
        Self {
            asker: Arc::new(asker),
            tokenizer: None,
            request: Body::Held(None, Vec::new(), request),
            reply: Body::Held(None, Vec::new(), reply),
            stream: Stream::Open { choices: BTreeMap::new(), has_begun: false, held: 0, lease: stream },
            counts_promised: false,
            joiner: '\n',
            is_answered: false,
            is_output_reported: false,
            ends_of_sequence: 0,
            has_ended: false,
            news: Vec::new(),
        }
    }

    pub(super) fn handle_text(&mut self, text: Text) {
        match text {
            Text::Request(api, bytes) => self.request.extend(api, &bytes),
            Text::CountsPromised => self.counts_promised = true,
            Text::Reply(api, bytes) => self.reply.extend(api, &bytes),
            Text::Output { choice, text } => self.update(choice, |choice| {
                choice.window.push(&text);
                choice.has_text = true;
            }),
            Text::Lost => self.close_stream(Stream::Missed(Miss::TextUnseen)),
        }
    }

    /// What this adds to `news` comes before the event.
    pub(super) fn handle_event(&mut self, event: &RequestEventKind) {
        match event {
            RequestEventKind::Identified(responder) if responder.provider.as_deref() == Some("sglang") => {
                self.joiner = ' '
            }
            RequestEventKind::Token(token) => self.token(token),
            RequestEventKind::Finished { reason, .. } => {
                self.ends_of_sequence += u64::from(END_OF_SEQUENCE.contains(&&**reason));
            }
            RequestEventKind::Usage(usage) => {
                self.is_output_reported = usage.output.is_some_and(|tokens| tokens > 0);
                if usage.input.is_some() {
                    self.request = Body::Settled;
                }
            }
            RequestEventKind::Ended(outcome) => self.end(*outcome),
            _ => {}
        }
        self.tell();
    }

    pub(super) fn handle_done(&mut self, done: Done) {
        match done {
            Done::Request(count) => self.request.receive(count),
            Done::Reply(count) => self.reply.receive(count),
            Done::Stretch { starts: Err(miss), .. } => self.close_stream(Stream::Missed(miss)),
            Done::Stretch { choice, stretch, starts: Ok(starts) } => {
                let mut tokens = Vec::new();
                self.update(choice, |choice| (tokens, choice.is_out) = (choice.window.settle(stretch, &starts), false));
                if !tokens.is_empty() {
                    self.news.push(Counting::Events { choice, tokens });
                }
            }
        }
        self.tell();
    }

    /// Whether no answer is awaited.
    pub(super) fn is_settled(&self) -> bool {
        !matches!(self.request, Body::Sent)
            && !matches!(self.reply, Body::Sent)
            && !matches!(self.stream, Stream::Open { .. })
    }

    /// Why the input and the output were not counted, once no more time is given.
    pub(super) fn misses(&self) -> impl Iterator<Item = Miss> {
        let stream = match self.stream {
            Stream::Open { .. } => Some(Miss::Behind),
            Stream::Missed(miss) => Some(miss),
            Stream::Settled => None,
        };
        self.request.miss().into_iter().chain(stream.or(self.reply.miss()))
    }

    fn token(&mut self, token: &TokenEvent) {
        // A prompt costs more to count than an answer, so where the server will tell, it is kept for an abort.
        if !self.is_answered && !self.counts_promised && token.tokens.is_none() {
            self.send_request();
        }
        (self.is_answered, self.is_output_reported) = (true, false);
        if let Stream::Open { has_begun: has_begun @ false, .. } = &mut self.stream {
            if token.tokens.is_some() {
                self.stream = Stream::Settled;
                return;
            }
            *has_begun = true;
            self.news.push(Counting::Began);
        }
        let mut is_unseen = false;
        self.update(token.choice, |choice| {
            is_unseen =
                !mem::take(&mut choice.has_text) && matches!(token.content, Content::Answer | Content::Reasoning);
            choice.window.mark(token.content == Content::Textless);
        });
        // A dialect that does not feed the tap must not yield a count of zero.
        if is_unseen {
            self.close_stream(Stream::Missed(Miss::TextUnseen));
        }
    }

    fn end(&mut self, outcome: Outcome) {
        self.has_ended = true;
        self.is_answered |= outcome == Outcome::Ok;
        if !self.is_answered {
            self.request = Body::Settled;
        }
        if self.is_output_reported || outcome != Outcome::Ok {
            self.reply = Body::Settled;
        }
        self.send_request();
        self.reply.send(Work::Reply, self.tokenizer.as_deref(), &self.asker);

        match &self.stream {
            Stream::Open { choices, has_begun: true, .. } if outcome != Outcome::Incomplete => {
                Vec::from_iter(choices.keys().copied()).into_iter().for_each(|choice| self.update(choice, |_| {}));
            }
            _ => self.close_stream(Stream::Settled),
        }
    }

    fn send_request(&mut self) {
        let joiner = self.joiner;
        self.request.send(|api, body| Work::Request { api, body, joiner }, self.tokenizer.as_deref(), &self.asker);
    }

    /// Changes a choice, keeps the account of its text, and sends off the stretch that is due.
    fn update(&mut self, index: u32, change: impl FnOnce(&mut Choice)) {
        let (Stream::Open { choices, held, lease, .. }, Some(tokenizer)) = (&mut self.stream, &self.tokenizer) else {
            return;
        };
        *held -= choices.get(&index).map_or(0, |choice| choice.window.buffered());
        let choice = choices.entry(index).or_default();
        change(choice);
        *held += choice.window.buffered();

        let mut kept_up = if *held > MAX_BACKLOG { Err(Miss::Behind) } else { lease.resize(*held) };
        if let Some((stretch, text)) = choice.window.next(self.has_ended).filter(|_| !choice.is_out) {
            kept_up = kept_up.and_then(|()| lease.another(size_of::<Job>() + text.len())).map(|lease| {
                let work = Work::Stretch { choice: index, stretch, text: text.to_owned() };
                tokenizer.submit(Job { work, asker: Arc::downgrade(&self.asker), _lease: lease });
            });
            choice.is_out = true;
        }
        if let Err(miss) = kept_up {
            self.close_stream(Stream::Missed(miss));
        }
    }

    fn close_stream(&mut self, closed: Stream) {
        if let Stream::Open { has_begun, .. } = self.stream {
            self.stream = closed;
            self.news.extend(has_begun.then_some(Counting::Abandoned));
        }
    }

    /// Adds the totals that have become known to `news`.
    fn tell(&mut self) {
        self.news.extend(self.request.take_count().map(Counting::Input));
        let mut output = self.reply.take_count();
        if let Stream::Open { choices, .. } = &self.stream
            && self.has_ended
            && choices.values().all(|choice| choice.window.is_counted())
        {
            output = Some(choices.values().map(|choice| choice.window.tokens()).sum());
            self.stream = Stream::Settled;
        }
        self.news.extend(output.map(|tokens| Counting::Output(tokens.saturating_add(self.ends_of_sequence))));
    }
}
