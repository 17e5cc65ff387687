//! The two bodies of an exchange, from their bytes to what they say.

use super::Fault;
use super::answer::Answer;
use super::dialect::{Dialect, Question, Route};
use super::exchange::ResponseFacts;
use super::framing::{Coding, EventKind, EventStream, Inflater, Lines, Skim};
use super::tap::Api;

const LINE_TYPES: [&str; 6] = [
    "application/x-ndjson",
    "application/ndjson",
    "application/jsonl",
    "application/jsonlines",
    "application/x-jsonlines",
    "application/stream+json",
];

pub(super) struct RequestBody {
    skim: Skim,
    length: usize,
    coding: Option<Coding>,
    /// Made at the first byte, so that a head alone costs nothing.
    inflater: Option<Box<Inflater>>,
}

impl RequestBody {
    pub(super) fn new(coding: Option<Coding>) -> Self {
        Self { skim: Skim::new(Question::MEMBERS), length: 0, coding, inflater: None }
    }

    /// `pass_on` gets each inflated piece, and the length of the body so far.
    pub(super) fn read(&mut self, bytes: &[u8], mut pass_on: impl FnMut(&[u8], usize)) -> Result<(), Fault> {
        if let Some(coding) = self.coding.take() {
            self.inflater = Some(Inflater::new(coding)?);
        }
        inflated(&mut self.inflater, bytes, |plain| {
            self.skim.feed(plain);
            self.length = self.length.saturating_add(plain.len());
            pass_on(plain, self.length);
            Ok(())
        })
    }

    /// Also tells whether all of it was seen and understood, so that what it lacks was not asked for.
    pub(super) fn into_question(self) -> (Question, bool) {
        let is_whole = !self.skim.is_unfinished();
        Question::read(&self.skim.into_settled_members()).map(|question| (question, is_whole)).unwrap_or_default()
    }

    pub(super) fn buffered(&self) -> usize {
        self.skim.buffered() + self.inflater.as_deref().map_or(0, Inflater::buffered)
    }
}

/// How a successful response is laid out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Layout {
    Events,
    Lines,
    Document,
}

impl Layout {
    /// By its media type alone.
    pub(super) fn labelled(facts: &ResponseFacts) -> Self {
        match &*facts.media_type {
            "text/event-stream" => Self::Events,
            media_type if LINE_TYPES.contains(&media_type) => Self::Lines,
            _ => Self::Document,
        }
    }

    /// Servers mislabel the streams that they were asked for. Ollama's runner calls its lines plain JSON.
    pub(super) fn of(facts: &ResponseFacts, route: &Route, asked_for_stream: bool) -> Self {
        match Self::labelled(facts) {
            Self::Document if !asked_for_stream => Self::Document,
            Self::Document if route.in_lines && !facts.has_length => Self::Lines,
            Self::Document if !route.in_lines && !facts.media_type.ends_with("json") => Self::Events,
            labelled => labelled,
        }
    }
}

/// The body of a successful response.
pub(super) struct ResponseBody {
    inflater: Option<Box<Inflater>>,
    plain: Plain,
}

struct Plain {
    route: &'static Route,
    /// Settled by the first event.
    dialect: Option<&'static dyn Dialect>,
    framing: Framing,
}

enum Framing {
    Events(EventStream),
    Lines(Lines),
    Document(Skim),
}

impl ResponseBody {
    pub(super) fn new(route: &'static Route, layout: Layout, coding: Option<Coding>) -> Result<Self, Fault> {
        let framing = match layout {
            Layout::Events => Framing::Events(EventStream::new(&route.event_members)),
            Layout::Lines => Framing::Lines(Lines::new(&route.event_members)),
            Layout::Document => Framing::Document(Skim::new(&route.reply_members)),
        };
        Ok(Self { inflater: coding.map(Inflater::new).transpose()?, plain: Plain { route, dialect: None, framing } })
    }

    /// Calls `pass_on` after each event, since one write may hold any number of them.
    pub(super) fn read(
        &mut self,
        bytes: &[u8],
        answer: &mut Answer,
        mut pass_on: impl FnMut(&mut Answer),
    ) -> Result<(), Fault> {
        if answer.is_closed() {
            return Ok(());
        }
        inflated(&mut self.inflater, bytes, |plain| self.plain.read(plain, answer, &mut pass_on))
    }

    pub(super) fn end(&mut self, answer: &mut Answer) -> Result<(), Fault> {
        let plain = &mut self.plain;
        match &mut plain.framing {
            Framing::Document(skim) => {
                let document = skim.take_document()?;
                // An empty body is a server giving up, as llama.cpp does on a client that left: no answer, and no fault.
                if !document.is_empty() {
                    plain.route.dialect_of(&document).read_reply(&document, answer)?;
                    answer.close();
                }
                return Ok(());
            }
            // The last line needs no line end. If it is cut short, the answer is simply not whole.
            Framing::Lines(_) => _ = plain.read(b"\n", answer, |_| {}),
            Framing::Events(_) => {}
        }
        answer.expect_no_more_choices();
        if answer.is_whole() || !plain.dialect.unwrap_or_else(|| plain.route.dialect_of(b"")).marks_its_end() {
            answer.close();
        }
        Ok(())
    }

    pub(super) fn is_in_mid_document(&self) -> bool {
        matches!(&self.plain.framing, Framing::Document(document) if document.is_unfinished())
    }

    pub(super) fn buffered(&self) -> usize {
        let framed = match &self.plain.framing {
            Framing::Events(events) => events.buffered(),
            Framing::Lines(lines) => lines.buffered(),
            Framing::Document(document) => document.buffered(),
        };
        framed + self.inflater.as_deref().map_or(0, Inflater::buffered)
    }
}

impl Plain {
    fn read(
        &mut self,
        mut bytes: &[u8],
        answer: &mut Answer,
        mut pass_on: impl FnMut(&mut Answer),
    ) -> Result<(), Fault> {
        while !answer.is_closed() {
            let event = match &mut self.framing {
                Framing::Events(events) => events.next(&mut bytes)?,
                Framing::Lines(lines) => lines.next(&mut bytes)?,
                Framing::Document(document) => {
                    document.feed(bytes);
                    answer.tap_reply(Api(self.route), bytes);
                    pass_on(answer);
                    None
                }
            };
            let Some(event) = event else { break };
            match (event.kind, event.data.trim_ascii()) {
                (EventKind::Error, _) => answer.fail(),
                (EventKind::Ping, _) | (_, b"") => {}
                (EventKind::Message, data) => {
                    self.dialect.get_or_insert_with(|| self.route.dialect_of(data)).read_event(data, answer)?;
                }
            }
            pass_on(answer);
        }
        Ok(())
    }
}

fn inflated(
    inflater: &mut Option<Box<Inflater>>,
    bytes: &[u8],
    mut take: impl FnMut(&[u8]) -> Result<(), Fault>,
) -> Result<(), Fault> {
    match inflater {
        Some(inflater) => inflater.inflate(bytes, take),
        None => take(bytes),
    }
}
