//! Cuts the wait for a token into parts that add up to it exactly.
//!
//! Every sealed step holds the sum of the parts of all steps before it, so a gap costs the same however many it spans.

use std::array;
use std::ops::{Add, Index, IndexMut, Sub};
use std::time::Duration;

use super::timeline::{Seal, Step, StepNumber, Timeline};
use crate::report::{GapParts, StepKind, StepSource};
use crate::steps::Rest;
use crate::{RequestId, Timestamp};

#[derive(Clone, Copy)]
pub(super) enum Part {
    Queue,
    Decode,
    Prefill,
    Idle,
    Delivery,
    /// Unattributed, like the three after it. They are kept apart because they point to different causes of a stall.
    Unseen,
    UnseenPrefill,
    UnseenHost,
    UnseenDelivery,
    /// Not a part but a second count: the time of decode steps of the usual length.
    Ordinary,
    /// The ordinary time in which the server wrote to nobody.
    Unanswered,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Tally([Duration; Part::Unanswered as usize + 1]);

impl Tally {
    /// What a source cannot know is absent, unless a better one saw some of it earlier in the request.
    pub(super) fn parts(&self, source: StepSource) -> GapParts {
        let known = |part, knows: bool| Some(self[part]).filter(|time| knows || !time.is_zero());
        let (sees_gpu, sees_idle) = (source != StepSource::Wire, source == StepSource::Cupti);
        GapParts {
            queue: known(Part::Queue, sees_gpu),
            gpu_decode: known(Part::Decode, sees_gpu),
            gpu_prefill: known(Part::Prefill, sees_gpu),
            gpu_idle: known(Part::Idle, sees_idle),
            delivery: known(Part::Delivery, sees_gpu),
            unattributed: Some(
                self[Part::Unseen] + self[Part::UnseenPrefill] + self[Part::UnseenHost] + self[Part::UnseenDelivery],
            ),
        }
    }

    pub(super) fn of(part: Part, time: Duration) -> Self {
        let mut tally = Self::default();
        tally[part] = time;
        tally
    }
}

impl Index<Part> for Tally {
    type Output = Duration;

    fn index(&self, part: Part) -> &Duration {
        &self.0[part as usize]
    }
}

impl IndexMut<Part> for Tally {
    fn index_mut(&mut self, part: Part) -> &mut Duration {
        &mut self.0[part as usize]
    }
}

impl Add for Tally {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(array::from_fn(|part| self.0[part].saturating_add(other.0[part])))
    }
}

impl Sub for Tally {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(array::from_fn(|part| self.0[part].saturating_sub(other.0[part])))
    }
}

/// The parts of all time up to `at`, which lies in `step`. No part ever shrinks as `at` grows.
pub(super) fn tally_until(step: &Step, seal: &Seal, at: Timestamp) -> Tally {
    let at = at.clamp(step.from, step.pass.ready);
    let busy_until = |at| step.pass.busy.before(at).saturating_sub(step.pass.busy.before(step.from));
    let rest_until = |at: Timestamp| at.since(step.from).saturating_sub(busy_until(at));
    let idle = rest_until(if step.pass.rest == Rest::Idle { at } else { at.min(step.began()) });
    let (busy, unseen) = match (seal.kind, step.pass.rest) {
        (StepKind::Prefill | StepKind::Mixed, _) => (Part::Prefill, Part::UnseenPrefill),
        (_, Rest::HostLate | Rest::HostBusy) => (Part::Decode, Part::UnseenHost),
        _ => (Part::Decode, Part::Unseen),
    };
    let mut tally = seal.before;
    tally[busy] += busy_until(at);
    tally[Part::Idle] += idle;
    tally[unseen] += rest_until(at).saturating_sub(idle);
    if seal.prompt.is_none() && seal.pace.is_some_and(|pace| step.span().length() < pace * 3) {
        tally[Part::Ordinary] += at.since(step.from);
        tally[Part::Unanswered] += if seal.unanswered { at.since(step.from) } else { Duration::ZERO };
    }
    tally
}

/// The parts of the wait from `from` until a token of step `number` was written `at`.
pub(super) fn cut(timeline: &Timeline, from: Timestamp, number: Option<StepNumber>, at: Timestamp) -> Tally {
    let known = || {
        let (number, sealed) =
            (number?, |number| timeline.get(number).and_then(|step| Some((step, step.seal.as_ref()?))));
        let (last, last_seal) = sealed(number)?;
        let ready = last.pass.ready.clamp(from, at);
        let (first, first_seal) = sealed(timeline.after(from).min(number))?;
        let mut tally = tally_until(last, last_seal, ready) - tally_until(first, first_seal, from);
        // The token's own step does not count among those that gave no text.
        for part in [Part::Ordinary, Part::Unanswered] {
            tally[part] = last_seal.before[part].saturating_sub(tally_until(first, first_seal, from)[part]);
        }
        tally[Part::Unseen] += first.from.min(ready).since(from);
        let is_seen = last.pass.source != StepSource::Wire && !last.pass.untimed;
        let delivery = if is_seen { Part::Delivery } else { Part::UnseenDelivery };
        tally[delivery] = at.since(ready);
        Some(tally)
    };
    known().unwrap_or_else(|| Tally::of(Part::Unseen, at.since(from)))
}

/// Like [`cut`], for a first token. `opened` is the step of the stream's first output.
pub(super) fn cut_first(
    timeline: &Timeline,
    (id, start): (RequestId, Timestamp),
    opened: Option<StepNumber>,
    number: Option<StepNumber>,
    at: Timestamp,
) -> Tally {
    let is_chunk = |step: &&Step| step.seal.as_ref().and_then(|seal| seal.prompt).is_some_and(|prompt| prompt.id == id);
    let first_chunk = opened.and_then(|opened| {
        let earlier = (timeline.first()..opened).rev().map_while(|number| timeline.get(number).filter(is_chunk));
        earlier.last().or(timeline.get(opened)).filter(|step| step.pass.source != StepSource::Wire)
    });
    let began = first_chunk.map_or(start, |step| step.began().clamp(start, at));
    Tally::of(Part::Queue, began.since(start)) + cut(timeline, began, number, at)
}
