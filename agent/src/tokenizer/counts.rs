//! The stage between the wire and the analyzer: text goes in, and events come out with the counts among them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use rustc_hash::FxHashMap;
use strum::IntoEnumIterator;
use tokenprobe_analysis::event::{Outcome, RequestEvent, RequestEventKind};
use tokenprobe_analysis::tap::{Text, TextFilter};
use tokenprobe_analysis::{Pid, RequestId, Timestamp};

use super::Miss;
use super::budget::Budget;
use super::shelf::{Filter, Finder, Shelf};
use super::tally::Tally;
use super::worker::{Asker, Done};
use crate::losses::{LossCounter, Losses, Stage};
use crate::target::Selection;

/// How long a request's end is held for its counts. The wire may have held it for 250 ms, and its line is due within
/// a second.
const DEADLINE: Duration = Duration::from_millis(500);
/// Apart, so that large prompts cannot cost the streams their counts.
const BODY_BUDGET: usize = 64 << 20;
const STREAM_BUDGET: usize = 32 << 20;

type Answer = (RequestId, Done);

pub(crate) struct Counts {
    shelf: Arc<Shelf>,
    requests: FxHashMap<RequestId, Request>,
    /// All waits are equally long, so these come in order.
    deadlines: VecDeque<(Timestamp, RequestId)>,
    now: Timestamp,
    bodies: Budget,
    streams: Budget,
    answers: (Sender<Answer>, Receiver<Answer>),
    misses: FxHashMap<Miss, LossCounter>,
    events: VecDeque<RequestEvent>,
}

struct Request {
    pid: Pid,
    /// The time of its last event, which its counts are told at.
    latest: Timestamp,
    /// Present from its first text on.
    tally: Option<Box<Tally>>,
    /// While its `Ended` is held.
    ended: Option<(Timestamp, Outcome)>,
}

impl Counts {
    pub(crate) fn new(finder: Finder, selection: &Arc<Selection>, losses: &Losses) -> Self {
        Self {
            shelf: finder.follow(selection),
            requests: FxHashMap::default(),
            deadlines: VecDeque::new(),
            now: Timestamp::default(),
            bodies: Budget::new(BODY_BUDGET),
            streams: Budget::new(STREAM_BUDGET),
            answers: mpsc::channel(),
            misses: Miss::iter().map(|miss| (miss, losses.counter(Stage::Tokenizer, miss.into()))).collect(),
            events: VecDeque::new(),
        }
    }

    pub(crate) fn filter(&self) -> Box<dyn TextFilter> {
        Box::new(Filter(Arc::clone(&self.shelf)))
    }

    pub(crate) fn handle_text(&mut self, id: RequestId, text: Text) {
        let Some(request) = self.requests.get_mut(&id) else { return };
        let tally = request.tally.get_or_insert_with(|| {
            let leases = [self.bodies.lease(), self.bodies.lease(), self.streams.lease()];
            Box::new(Tally::new(Asker { id, answers: self.answers.0.clone() }, leases))
        });
        tally.handle_text(text);
    }

    pub(crate) fn handle_event(&mut self, event: RequestEvent) {
        let RequestEvent { id, at, ref kind } = event;
        if let RequestEventKind::Started(head) = kind {
            self.requests.insert(id, Request { pid: head.pid, latest: at, tally: None, ended: None });
        }
        let Some(request) = self.requests.get_mut(&id) else { return self.events.push_back(event) };
        if let (RequestEventKind::Asked(parameters), Some(tally)) = (kind, &mut request.tally) {
            tally.tokenizer = self.shelf.pick(request.pid, parameters.model.as_deref());
        }
        if let Some(tally) = &mut request.tally {
            tally.handle_event(kind);
        }
        match *kind {
            RequestEventKind::Ended(outcome) => {
                request.ended = Some((at, outcome));
                self.pass_on_news(id);
                if self.requests.contains_key(&id) {
                    self.deadlines.push_back((self.now.max(at) + DEADLINE, id));
                }
            }
            RequestEventKind::Asked(_) if request.tally.as_ref().is_none_or(|tally| tally.tokenizer.is_none()) => {
                self.requests.remove(&id);
                self.events.push_back(event);
            }
            _ => {
                request.latest = at;
                self.pass_on_news(id);
                self.events.push_back(event);
            }
        }
    }

    /// Takes the answers that have come, and gives up on those that are overdue.
    pub(crate) fn handle_tick(&mut self, now: Timestamp) {
        self.now = now;
        while let Ok((id, done)) = self.answers.1.try_recv() {
            if let Some(tally) = self.requests.get_mut(&id).and_then(|request| request.tally.as_mut()) {
                tally.handle_done(done);
                self.pass_on_news(id);
            }
        }
        let is_over = |requests: &FxHashMap<_, _>, deadline, id| deadline <= now || !requests.contains_key(&id);
        while let Some((_, id)) =
            self.deadlines.pop_front_if(|&mut (deadline, id)| is_over(&self.requests, deadline, id))
        {
            self.release(id);
        }
    }

    /// Whether no request's end is held.
    pub(crate) fn is_idle(&self) -> bool {
        self.deadlines.is_empty()
    }

    /// Waits no longer: the agent is stopping.
    pub(crate) fn finish(&mut self) {
        self.handle_tick(Timestamp::from_nanos(u64::MAX));
    }

    pub(crate) fn poll_event(&mut self) -> Option<RequestEvent> {
        self.events.pop_front()
    }

    fn pass_on_news(&mut self, id: RequestId) {
        let Some(request) = self.requests.get_mut(&id) else { return };
        for news in request.tally.iter_mut().flat_map(|tally| tally.news.drain(..)) {
            self.events.push_back(RequestEvent { id, at: request.latest, kind: RequestEventKind::Counting(news) });
        }
        if request.ended.is_some() && request.tally.as_ref().is_none_or(|tally| tally.is_settled()) {
            self.release(id);
        }
    }

    fn release(&mut self, id: RequestId) {
        let Some(Request { tally, ended: Some((at, outcome)), .. }) = self.requests.remove(&id) else { return };
        tally.iter().flat_map(|tally| tally.misses()).for_each(|miss| self.misses[&miss].add(1));
        self.events.push_back(RequestEvent { id, at, kind: RequestEventKind::Ended(outcome) });
    }
}
