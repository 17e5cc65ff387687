//! The streams of a connection that may carry inference: which there are, what they hold, and when they end.

use std::collections::BTreeMap;
use std::mem;
use std::time::Duration;

use super::direction::Sender;
use super::fields::Fields;
use super::frames::Skipped;
use super::stream::Stream;
use crate::Timestamp;
use crate::wire::Fault;
use crate::wire::exchange::{Ending, Exchange, LINGER, Origin};
use crate::wire::outbox::Outbox;

const MAX_STREAMS: usize = 4096;
/// After this long a silence, a stream whose reset may have been in a hole is given up.
const DOUBT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Streams {
    entries: BTreeMap<u32, Entry>,
    /// The opening of every stream from this one on was seen, so one that has no entry is of no use.
    seen_from: Option<u32>,
    latest_opened: u32,
    client_shutdown: Option<Timestamp>,
    next_sweep: Option<Timestamp>,
    /// What the entries hold together.
    buffered: usize,
}

struct Entry {
    stream: Stream,
    buffered: usize,
    /// The client's reset. A write that came before it may be told after it.
    cancelled: Option<Timestamp>,
    /// Its last sign of life, if some of the client's frames went unseen.
    doubted: Option<Timestamp>,
}

impl Streams {
    pub(super) fn upgraded(exchange: Option<Box<Exchange>>) -> Self {
        let mut streams = Self { seen_from: Some(0), latest_opened: 1, ..Self::default() };
        streams.entries.extend(exchange.map(|exchange| (1, Entry::new(Stream::asked(exchange)))));
        streams
    }

    pub(super) fn note_preface(&mut self) {
        self.seen_from = Some(0);
    }

    pub(super) fn open(&mut self, id: u32, fields: &Fields, origin: Origin, outbox: &mut Outbox) {
        // A client's trailers open nothing.
        if id <= self.latest_opened || self.entries.contains_key(&id) {
            return;
        }
        self.latest_opened = id;
        self.seen_from.get_or_insert(id);
        if self.has_room(outbox)
            && let Some(stream) = Stream::open(fields, origin, outbox)
        {
            self.entries.insert(id, Entry::new(stream));
            self.update(id, outbox, |_, _| true);
        }
    }

    /// `began` is present for the first piece of a frame.
    pub(super) fn read_request(&mut self, id: u32, bytes: &[u8], began: Option<Origin>, now: Origin, out: &mut Outbox) {
        self.adopt(id, bytes, began.is_some(), out);
        self.update(id, out, |entry, outbox| entry.stream.read_request(bytes, began, now, outbox));
    }

    pub(super) fn end_request(&mut self, id: u32, at: Timestamp, outbox: &mut Outbox) {
        self.update(id, outbox, |entry, outbox| entry.stream.end_request(at, outbox));
    }

    pub(super) fn respond(&mut self, id: u32, fields: &Fields, at: Timestamp, outbox: &mut Outbox) {
        self.update(id, outbox, |entry, outbox| !entry.hears(at) || entry.stream.respond(fields, at, outbox));
    }

    pub(super) fn read_response(&mut self, id: u32, bytes: &[u8], begins: bool, at: Timestamp, outbox: &mut Outbox) {
        self.adopt(id, bytes, begins, outbox);
        self.update(id, outbox, |entry, out| !entry.hears(at) || entry.stream.read_response(bytes, begins, at, out));
    }

    pub(super) fn end_response(&mut self, id: u32, trailers: Option<&Fields>, at: Timestamp, outbox: &mut Outbox) {
        let Some(mut entry) = self.remove(id) else {
            if self.is_unseen(id) {
                outbox.fault(Fault::RequestUnseen);
            }
            return;
        };
        if entry.hears(at) {
            entry.stream.end_response(trailers, at, outbox);
        }
        entry.end(Ending::ByServer(at), outbox);
    }

    pub(super) fn cancel(&mut self, id: u32, at: Timestamp, outbox: &mut Outbox) {
        self.update(id, outbox, |entry, outbox| {
            entry.cancelled.get_or_insert(at);
            entry.stream.for_each_exchange(|exchange| exchange.note_client_shutdown(at, outbox));
            entry.stream.has_live_request()
        });
    }

    pub(super) fn end(&mut self, id: u32, ending: Ending, outbox: &mut Outbox) {
        if let Some(entry) = self.remove(id) {
            entry.end(ending, outbox);
        }
    }

    pub(super) fn end_after(&mut self, last: u32, ending: Ending, outbox: &mut Outbox) {
        for entry in self.entries.split_off(&last.saturating_add(1)).into_values() {
            self.buffered -= entry.buffered;
            entry.end(ending, outbox);
        }
    }

    pub(super) fn note_full_socket(&mut self, at: Timestamp, outbox: &mut Outbox) {
        for entry in self.entries.values_mut() {
            entry.stream.for_each_exchange(|exchange| exchange.note_full_socket(at, outbox));
        }
    }

    pub(super) fn note_client_shutdown(&mut self, at: Timestamp, outbox: &mut Outbox) {
        self.client_shutdown = Some(at);
        for entry in self.entries.values_mut() {
            entry.stream.for_each_exchange(|exchange| exchange.note_client_shutdown(at, outbox));
        }
    }

    /// A hole inside one DATA frame.
    pub(super) fn skip(&mut self, sender: Sender, skipped: &Skipped, at: Timestamp, outbox: &mut Outbox) {
        self.update(skipped.stream, outbox, |entry, outbox| match sender {
            Sender::Client => entry.stream.miss_request(Some(skipped.data), at, outbox),
            Sender::Server => entry.stream.miss_response(Some(skipped.data), &mut Some(Fault::BytesLost), outbox),
        });
    }

    /// The responses to the requests that were seen can still be followed.
    pub(super) fn miss_requests(&mut self, at: Timestamp, outbox: &mut Outbox) {
        (self.seen_from, self.latest_opened) = (None, 0);
        self.update_all(outbox, |entry, outbox| {
            entry.doubted = Some(at);
            entry.stream.miss_request(None, at, outbox)
        });
    }

    /// Counts `fault` once, if it costs a request.
    pub(super) fn miss_responses(&mut self, mut fault: Option<Fault>, outbox: &mut Outbox) {
        self.update_all(outbox, |entry, outbox| entry.stream.miss_response(None, &mut fault, outbox));
    }

    pub(super) fn forget(&mut self, outbox: &mut Outbox) {
        mem::take(self).end_after(0, Ending::Missed, outbox);
    }

    /// One deadline serves all streams, so that a token costs the same however many there are.
    pub(super) fn plan_sweep(&mut self, now: Timestamp) {
        if !self.entries.is_empty() {
            self.next_sweep.get_or_insert(now + LINGER);
        }
    }

    pub(super) fn next_sweep(&self) -> Option<Timestamp> {
        self.next_sweep
    }

    pub(super) fn sweep(&mut self, now: Timestamp, outbox: &mut Outbox) {
        if self.next_sweep.take_if(|due| *due <= now).is_none() {
            return;
        }
        let is_full = self.entries.len() >= MAX_STREAMS;
        self.update_all(outbox, |entry, outbox| {
            if entry.cancelled.is_some_and(|at| at + LINGER <= now) {
                return false;
            }
            if entry.doubted.is_some_and(|at| at + DOUBT <= now) {
                entry.doubted = None;
                return entry.stream.miss_response(None, &mut None, outbox);
            }
            // A call that is forgotten while it is idle can be adopted again.
            entry.stream.handle_time(now, outbox) && !(is_full && entry.stream.is_adopted_and_idle())
        });
        if self.entries.values().any(|entry| entry.cancelled.is_some() || entry.stream.has_live_request()) {
            self.plan_sweep(now);
        }
    }

    pub(super) fn has_live_request(&self) -> bool {
        self.entries.values().any(|entry| entry.stream.has_live_request())
    }

    pub(super) fn buffered(&self) -> usize {
        self.buffered
    }

    fn is_unseen(&self, id: u32) -> bool {
        self.seen_from.is_none_or(|first| id < first)
    }

    fn has_room(&self, outbox: &mut Outbox) -> bool {
        let has_room = self.entries.len() < MAX_STREAMS;
        if !has_room {
            outbox.fault(Fault::LimitExceeded);
        }
        has_room
    }

    /// Takes up a stream that was opened unseen, if it may be a gRPC call: those can go on for days.
    fn adopt(&mut self, id: u32, bytes: &[u8], begins_frame: bool, outbox: &mut Outbox) {
        if begins_frame
            && self.is_unseen(id)
            && !self.entries.contains_key(&id)
            && let Some(stream) = Stream::adopt(bytes)
            && self.has_room(outbox)
        {
            self.entries.insert(id, Entry::new(stream));
        }
    }

    /// `change` tells whether the stream is still of use.
    fn update(&mut self, id: u32, outbox: &mut Outbox, change: impl FnOnce(&mut Entry, &mut Outbox) -> bool) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        if !change(entry, outbox) {
            return self.end(id, Ending::TimeUp, outbox);
        }
        // The server may read a request after its client's FIN has come.
        if let Some(at) = self.client_shutdown {
            entry.stream.for_each_exchange(|exchange| exchange.note_client_shutdown(at, outbox));
        }
        let buffered = entry.stream.buffered();
        self.buffered = self.buffered - mem::replace(&mut entry.buffered, buffered) + buffered;
    }

    fn update_all(&mut self, outbox: &mut Outbox, mut change: impl FnMut(&mut Entry, &mut Outbox) -> bool) {
        for id in self.entries.keys().copied().collect::<Vec<_>>() {
            self.update(id, outbox, &mut change);
        }
    }

    fn remove(&mut self, id: u32) -> Option<Entry> {
        self.entries.remove(&id).inspect(|entry| self.buffered -= entry.buffered)
    }
}

impl Entry {
    fn new(stream: Stream) -> Self {
        Self { stream, buffered: 0, cancelled: None, doubted: None }
    }

    /// Whether the client is still there for what the server writes at this time.
    fn hears(&mut self, at: Timestamp) -> bool {
        self.doubted = self.doubted.map(|_| at);
        self.cancelled.is_none_or(|cancelled| at <= cancelled)
    }

    fn end(self, ending: Ending, outbox: &mut Outbox) {
        match (self.cancelled, ending) {
            (None, _) | (_, Ending::Missed) => self.stream.end(ending, outbox),
            (Some(at), _) => self.stream.end(Ending::left_at(at), outbox),
        }
    }
}
