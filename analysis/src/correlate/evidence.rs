//! Chooses between the steps that order leaves open for an output, or declines to.
//!
//! Each candidate is followed through the stream's next outputs, which gives a series of delivery times. Three things
//! can then single one out: its rhythm, the stream's habit, and the company of other streams. Each speaks only when one
//! candidate fits far better than all the others.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::timeline::{StepNumber, Timeline};
use crate::Timestamp;
use crate::steps::Recent;

/// How many outputs are looked at.
pub(super) const OUTPUTS: usize = 16;
/// Fewer than this cannot tell a write that was late from one that had no event before it.
const FEW_OUTPUTS: usize = 4;

/// An output, and what order says of its step.
#[derive(Clone, Copy)]
pub(super) struct Bounded {
    pub(super) at: Timestamp,
    pub(super) ceiling: StepNumber,
    /// The fewest steps by which it follows the output before it.
    pub(super) advance: StepNumber,
    pub(super) is_token: bool,
}

/// How long a stream's tokens have lately taken from their step to the socket.
#[derive(Default)]
pub(super) struct Habit {
    deliveries: Recent,
    last: Option<Duration>,
}

impl Habit {
    pub(super) fn like(deliveries: Recent) -> Self {
        Self { deliveries, last: None }
    }

    pub(super) fn add(&mut self, delivery: Duration) {
        self.deliveries.add(delivery);
        self.last = Some(delivery);
    }
}

/// The first of `outputs` is from one of `steps`.
pub(super) struct Case<'a> {
    pub(super) timeline: &'a Timeline,
    pub(super) outputs: &'a [Bounded],
    pub(super) steps: RangeInclusive<StepNumber>,
}

/// The step and the delivery time, in seconds, that each output has if the first is from a given step.
type Path = Vec<(StepNumber, f64)>;

impl Case<'_> {
    pub(super) fn verdict(&self, habit: &Habit) -> Option<StepNumber> {
        let paths = self.paths();
        self.by_rhythm(&paths).or_else(|| self.by_habit(&paths, habit)).or_else(|| self.by_company(&paths))
    }

    /// A verdict for a stream's first output that need not wait for many more.
    pub(super) fn early_verdict(&self) -> Option<StepNumber> {
        (self.outputs.len() >= FEW_OUTPUTS).then(|| self.by_company(&self.paths()))?
    }

    /// The step that changes the stream's delivery time least.
    pub(super) fn nearest(&self, habit: &Habit) -> Option<StepNumber> {
        let usual = habit.deliveries.median()?;
        let expected = (usual + habit.last.unwrap_or(usual)).as_secs_f64() / 2.0;
        let change = |step| (self.delivery(&self.outputs[0], step) - expected).abs();
        self.steps.clone().min_by(|&a, &b| change(a).total_cmp(&change(b)))
    }

    /// Long and short steps show in the gaps between their tokens, so the true steps give the steadiest delivery time.
    fn by_rhythm(&self, paths: &[Path]) -> Option<StepNumber> {
        let unsteadiness = |path: &Path| Some(path.windows(2).map(|pair| (pair[1].1 - pair[0].1).powi(2)).sum());
        // A few small differences can favour any step by chance. One long step is enough, however few the outputs.
        let steps = self.outputs.iter().take(OUTPUTS).skip(1).filter(|output| output.advance > 0).count();
        let margin = self.pace() * if steps >= OUTPUTS / 2 { 0.02 } else { 1.0 };
        clear_winner(paths, unsteadiness, |best, next| next > 6.0 * best + margin.powi(2))
    }

    /// A step that gave the stream no event leaves its delivery time as it was. Falling behind does not.
    fn by_habit(&self, paths: &[Path], habit: &Habit) -> Option<StepNumber> {
        let usual = habit.deliveries.median()?.as_secs_f64();
        let unusualness = |path: &Path| {
            let mut changes: Vec<_> = path.iter().map(|(_, delivery)| (delivery - usual).abs()).collect();
            changes.sort_by(f64::total_cmp);
            Some(changes[(changes.len() - 1) / 2])
        };
        let step = clear_winner(paths, unusualness, |best, next| best < self.pace() / 3.0 && next > 2.5 * best)?;
        let enough = self.outputs.len() >= FEW_OUTPUTS || step == *self.steps.start();
        (enough && self.nearest(habit) == Some(step)).then_some(step)
    }

    /// A front end writes the tokens of one step together, so those of other streams that are sure show the way.
    fn by_company(&self, paths: &[Path]) -> Option<StepNumber> {
        let loneliness = |path: &Path| {
            let distance = |(output, &(step, _)): (&Bounded, &(StepNumber, f64))| {
                let written = self.timeline.get(step)?.written?;
                Some(written.start.since(output.at).max(output.at.since(written.end)).as_secs_f64())
            };
            let distances: Vec<_> = self.outputs.iter().zip(path).filter_map(distance).collect();
            (!distances.is_empty()).then(|| distances.iter().sum::<f64>() / distances.len() as f64)
        };
        let pace = self.pace();
        clear_winner(paths, loneliness, |best, next| best < pace / 4.0 && next > 3.0 * best + pace / 10.0)
    }

    fn paths(&self) -> Vec<Path> {
        self.steps.clone().map(|step| self.path(step)).collect()
    }

    /// Goes on step by step. Where the ceilings jump, it jumps with them if that keeps the delivery time steadier.
    fn path(&self, first: StepNumber) -> Path {
        let mut path = vec![(first, self.delivery(&self.outputs[0], first))];
        for pair in self.outputs.windows(2).take(OUTPUTS - 1) {
            let (step, delivery) = path[path.len() - 1];
            let [next, jump] = [pair[1].advance, pair[1].ceiling - pair[0].ceiling]
                .map(|advance| (step + advance, self.delivery(&pair[1], step + advance)));
            path.push(if (jump.1 - delivery).abs() < (next.1 - delivery).abs() { jump } else { next });
        }
        path
    }

    fn delivery(&self, output: &Bounded, step: StepNumber) -> f64 {
        self.timeline.get(step).map_or(f64::MAX, |step| output.at.since(step.pass.ready).as_secs_f64())
    }

    /// The usual time between the steps in question. By now the timeline's latest may be quite different.
    fn pace(&self) -> f64 {
        let mut paces = Recent::default();
        let around = (self.steps.end() - 2..=self.steps.end() + 6).filter_map(|number| self.timeline.get(number));
        around.for_each(|step| paces.add(step.span().length()));
        paces.median().unwrap_or_default().as_secs_f64()
    }
}

/// The first step of the path with the least misfit, if `is_clear` holds for that and the next least.
fn clear_winner(
    paths: &[Path],
    misfit: impl Fn(&Path) -> Option<f64>,
    is_clear: impl Fn(f64, f64) -> bool,
) -> Option<StepNumber> {
    let mut ranked: Vec<_> = paths.iter().filter_map(|path| Some((misfit(path)?, path[0].0))).collect();
    ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
    let &(best, step) = ranked.first()?;
    (paths.len() > 1 && is_clear(best, ranked.get(1).map_or(f64::INFINITY, |next| next.0))).then_some(step)
}
