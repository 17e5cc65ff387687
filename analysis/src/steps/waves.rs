//! Steps from the wire alone: the tokens that concurrent streams get from one step leave together, as a wave.
//!
//! Writer threads can spread a wave over most of a step, so waves are not told apart by pauses where that can be
//! helped. A stream's second token is what starts the next one.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::{Busy, FIRST_PACE, Pass, Recent, Rest};
use crate::report::StepSource;
use crate::{Pid, RequestId, Timestamp};

/// However slow the steps, a stream's events further apart than this are not one burst of speculation.
const LONGEST_BURST: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Write {
    pub(crate) at: Timestamp,
    pub(crate) pid: Pid,
    /// A request and one of its choices.
    pub(crate) stream: (RequestId, u32),
    pub(crate) kind: WriteKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WriteKind {
    Token,
    /// May come from the same step as the stream's previous write, as a finish event does.
    Sequel,
    /// Not a write: the stream is over.
    End,
}

#[derive(Default)]
pub(crate) struct Waves {
    unsorted: Vec<Write>,
    streams: FxHashMap<(RequestId, u32), Place>,
    number: u64,
    opened: Timestamp,
    /// It holds nothing but first outputs, as that of a step that only read prompts does.
    only_firsts: bool,
    last_write: Timestamp,
    paces: Recent,
}

/// Where a stream was last seen.
#[derive(Clone, Copy)]
struct Place {
    wave: u64,
    joined: Timestamp,
    /// Waves that it missed just before. Its writer may have been held up, and still have their tokens to send.
    owed: u64,
}

impl Waves {
    pub(crate) fn add(&mut self, write: Write) {
        self.unsorted.push(write);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.unsorted.is_empty()
    }

    /// The waves that began by `until`, up to which no more writes will be added.
    pub(crate) fn take_passes(&mut self, until: Timestamp) -> Vec<Pass> {
        let mut due: Vec<_> = self.unsorted.extract_if(.., |write| write.at <= until).collect();
        due.sort_by_key(|write| write.at);
        let mut pace = self.pace();
        let mut passes = Vec::new();
        for write in due {
            if self.place(write, pace) {
                pace = self.pace();
                passes.push(Pass {
                    pid: write.pid,
                    source: StepSource::Wire,
                    began: None,
                    batch_fixed: write.at,
                    ready: write.at,
                    result_bytes: 0,
                    busy: Busy::default(),
                    rest: Rest::Unseen,
                    untimed: false,
                    doubtful: false,
                });
            }
        }
        passes
    }

    /// Forgets the writes that a better source has accounted for.
    pub(crate) fn skip(&mut self, until: Timestamp) {
        self.unsorted.retain(|write| write.at > until);
        self.streams.clear();
    }

    fn pace(&self) -> Duration {
        self.paces.median().unwrap_or(FIRST_PACE)
    }

    /// Puts a write in a wave, and says whether that is a new one.
    fn place(&mut self, write: Write, pace: Duration) -> bool {
        if write.kind == WriteKind::End {
            self.streams.remove(&write.stream);
            return false;
        }
        let pause = write.at.since(self.last_write);
        self.last_write = write.at;
        let mut missed = 0;
        let opens = match self.streams.get_mut(&write.stream) {
            None => self.number == 0 || pause > pace / 2,
            Some(place) if place.wave < self.number => {
                missed = self.number - place.wave - 1;
                pause > pace * 3 / 4 && (missed > 0 || self.only_firsts)
            }
            Some(place) => {
                let since = write.at.since(place.joined);
                let close = since < pace / 2;
                if since < (pace / 8).min(LONGEST_BURST) || (close && write.kind == WriteKind::Sequel) {
                    return false;
                }
                if close && place.owed > 0 {
                    place.owed -= 1;
                    return false;
                }
                self.paces.add(write.at.since(self.opened));
                true
            }
        };
        if opens {
            self.number += 1;
            self.opened = write.at;
        }
        let owed = missed + u64::from(opens && missed > 0);
        let is_first = self.streams.insert(write.stream, Place { wave: self.number, joined: write.at, owed }).is_none();
        self.only_firsts = is_first && (opens || self.only_firsts);
        opens
    }
}
