//! Chooses a server's source of steps, and makes one timeline of the passes of its processes.

use std::time::Duration;

use super::engine::Engine;
use super::timeline::{Step, Timeline};
use crate::Timestamp;
use crate::gpu::Interval;
use crate::report::StepSource;
use crate::steps::{Pass, Rest, Waves, Write};

/// A source that has no step for the tokens of this long is given up.
const LONGEST_SILENCE: Duration = Duration::from_millis(300);
/// Engines count as independent once this many more of their steps were apart than together.
const APART: u32 = 8;
const MAX_APART: u32 = 256;

#[derive(Default)]
pub(super) struct Feed {
    waves: Waves,
    /// From the first to the latest of the tokens for which the source has given no step since its last one.
    strays: Option<Interval>,
    apart: u32,
    independent: bool,
}

impl Feed {
    pub(super) fn add_write(&mut self, write: Write) {
        self.waves.add(write);
    }

    pub(super) fn note_stray(&mut self, at: Timestamp) {
        let at = Interval::instant(at);
        self.strays = Some(self.strays.map_or(at, |strays| strays.joined(at)));
    }

    pub(super) fn is_idle(&self) -> bool {
        self.waves.is_empty()
    }

    /// Extends the timeline, and says up to when it is complete.
    pub(super) fn advance(
        &mut self,
        now: Timestamp,
        overdue: Timestamp,
        engines: &mut [&mut Engine],
        timeline: &mut Timeline,
    ) -> Timestamp {
        if self.strays.take_if(|strays| strays.length() >= LONGEST_SILENCE).is_some() {
            let (silent, _) = best_source(engines, now);
            engines.iter_mut().for_each(|engine| engine.silence(silent));
        }
        let (source, mut complete) = best_source(engines, now);
        // One rank's shim may be behind the others'.
        let until = complete.max(overdue);
        let mut passes = Vec::new();
        engines.iter_mut().for_each(|engine| engine.take_passes(source, until, &mut passes));
        if source == StepSource::Wire {
            passes = self.waves.take_passes(until, overdue);
            complete =
                self.waves.oldest().map_or(complete, |held| complete.min(held.earlier_by(Duration::from_nanos(1))));
        } else {
            self.waves.skip(until);
        }
        passes.sort_by_key(|pass| pass.ready);
        for pass in passes {
            self.strays = None;
            self.add(pass, engines, timeline);
        }
        complete.max(timeline.last().map(|step| step.pass.ready).unwrap_or_default()).min(now)
    }

    fn add(&mut self, mut pass: Pass, engines: &mut [&mut Engine], timeline: &mut Timeline) {
        let pace = timeline.pace().unwrap_or_default();
        if let Some(last) = timeline.last().filter(|last| last.pass.source != pass.source) {
            // The new source's view of a step that the old one gave already.
            if pass.ready <= last.pass.ready + pace / 2 {
                return;
            }
            pass.doubtful = true;
        }
        if let Some(twin) = self.twin(&pass, pace, timeline) {
            twin.ranks.push(pass.pid);
            twin.add_busy(&pass, engines);
            return;
        }
        if timeline.last().is_some_and(|last| pass.ready < last.pass.ready) {
            return;
        }
        let before = timeline.last().map(|last| last.pass.began.unwrap_or(last.pass.ready));
        let window = Interval { start: before.or(pass.began).unwrap_or(pass.ready), end: pass.ready };
        let mut step = Step::new(pass, self.independent, engines);
        if step.pass.rest == Rest::Idle && !self.independent {
            for engine in engines {
                if let Some(busy) = engine.busy_as_follower(window) {
                    step.add_rank_busy(engine, busy.total());
                }
            }
        }
        timeline.push(step);
    }

    /// The step of which `pass` is another rank's part.
    ///
    /// Tensor-parallel ranks copy results of one size at one time. Data-parallel engines do so only by chance.
    fn twin<'a>(&mut self, pass: &Pass, pace: Duration, timeline: &'a mut Timeline) -> Option<&'a mut Step> {
        if pass.source == StepSource::Wire {
            return None;
        }
        let length = pass.began.map(|began| pass.ready.since(began)).unwrap_or_default().max(pace);
        let of_others = (timeline.end() - 2..timeline.end()).rev().map_while(|number| {
            let step = timeline.get(number).filter(|step| step.pass.source == pass.source)?;
            (!step.ranks.contains(&pass.pid)).then_some((number, step))
        });
        let twin = of_others
            .map(|(number, step)| (number, step.pass.result_bytes, pass.ready.since(step.pass.ready)))
            .filter(|&(_, bytes, later)| {
                bytes == pass.result_bytes && later <= length.max(Duration::from_millis(1)) * 2
            })
            .last();
        let takes_turns = timeline.last().is_some_and(|last| last.ranks.len() == 1 && last.pass.pid != pass.pid);
        self.apart = match twin {
            Some((_, _, later)) if later <= length / 4 => self.apart.saturating_sub(2),
            _ if takes_turns => (self.apart + 1).min(MAX_APART),
            _ => self.apart,
        };
        self.independent = self.apart >= if self.independent { 1 } else { APART };
        timeline.get_mut(twin.filter(|_| !self.independent)?.0)
    }
}

/// The best source that works, and the time up to which it has given all steps.
fn best_source(engines: &[&mut Engine], now: Timestamp) -> (StepSource, Timestamp) {
    let complete = |source| {
        let until = engines.iter().filter_map(|engine| engine.complete_until(source, now)).min()?;
        Some((source, until.min(now)))
    };
    complete(StepSource::Cupti).or_else(|| complete(StepSource::Uprobes)).unwrap_or((StepSource::Wire, now))
}
