//! Gives each output of a stream a step.
//!
//! Two bounds come from order alone. The *floor*: an output's step is later than that of the output before it. The
//! *ceiling*: it was ready before the output was written, and leaves a step for each output that follows. Where they
//! meet, only one step fits. Where they do not, either a step gave this stream no event or the front end is a step
//! behind, and the [`evidence`](super::evidence) has to say which.

use std::collections::VecDeque;
use std::time::Duration;

use super::evidence::{self, Bounded, Case, Habit};
use super::timeline::{Step, StepNumber, Timeline};
use crate::Timestamp;
use crate::report::StepSource;
use crate::steps::Recent;

/// CUPTI maps device times onto the host's clock, and may do so a little late.
const CLOCK_SLACK: Duration = Duration::from_micros(50);
/// For this many steps after a burst, events written back to back may be from one step.
const BURSTS_LAST: StepNumber = 256;
const LONGEST_BURST_GAP: Duration = Duration::from_millis(5);
/// How many steps behind the ceiling the evidence is asked about.
pub(super) const MAX_LAG: StepNumber = 3;

/// A token event, or another event that shows that a step served the stream.
#[derive(Clone, Copy)]
pub(super) struct Output {
    pub(super) at: Timestamp,
    /// The stream's output before it.
    pub(super) previous: Option<Timestamp>,
    /// It may be from the same step as that one, as a finish event or the token after a role event may.
    pub(super) sequel: bool,
    pub(super) token: Option<Token>,
}

#[derive(Clone, Copy)]
pub(super) struct Token {
    pub(super) index: u64,
    pub(super) carries: u32,
    pub(super) socket_was_full: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Match {
    pub(super) output: Output,
    /// Absent where the source gave no step that it can be from.
    pub(super) step: Option<StepNumber>,
    pub(super) confident: bool,
}

/// What the matching of one stream has learned that helps with the others.
#[derive(Default)]
pub(super) struct FrontEnd {
    deliveries: Recent,
    bursts_until: Option<StepNumber>,
}

pub(super) struct Scene<'a> {
    pub(super) timeline: &'a mut Timeline,
    pub(super) front_end: &'a mut FrontEnd,
    /// The timeline has every step up to this time.
    pub(super) complete: Timestamp,
    /// Outputs up to this time cannot wait any longer.
    pub(super) overdue: Timestamp,
    /// Whether to go beyond the bounds. Every stream first gets what they give, since that is evidence for the rest.
    pub(super) weigh: bool,
}

/// The outputs of one stream that have no step yet, and what the earlier ones say about them.
pub(super) struct Chain {
    waiting: VecDeque<Output>,
    /// When the server read the request.
    read: Timestamp,
    /// The earliest step that the last output can be from.
    floor: Option<StepNumber>,
    /// False from when the floor proved wrong until the evidence names a step again.
    anchored: bool,
    habit: Habit,
    /// The stream will have no more outputs.
    pub(super) closed: bool,
    /// The burst under way may hold the tokens of several steps.
    blurred: bool,
}

impl Chain {
    pub(super) fn new(read: Timestamp) -> Self {
        Self {
            waiting: VecDeque::new(),
            read,
            floor: None,
            anchored: true,
            habit: Habit::default(),
            closed: false,
            blurred: false,
        }
    }

    pub(super) fn push(&mut self, output: Output) {
        self.waiting.push_back(output);
    }

    /// When the oldest output without a step was written.
    pub(super) fn oldest(&self) -> Option<Timestamp> {
        self.waiting.front().map(|output| output.at)
    }

    /// Matches outputs from the oldest on, until one has to wait.
    pub(super) fn advance(&mut self, scene: &mut Scene, matches: &mut VecDeque<Match>) {
        // The waiting outputs with their ceilings, worked out when the first of them needs one.
        let mut ahead = VecDeque::new();
        while let Some(&output) = self.waiting.front()
            && let Some((step, confident)) = self.decide(output, scene, &mut ahead)
        {
            self.waiting.pop_front();
            ahead.pop_front();
            matches.push_back(Match { output, step, confident });
        }
    }

    fn decide(
        &mut self,
        output: Output,
        scene: &mut Scene,
        ahead: &mut VecDeque<Bounded>,
    ) -> Option<(Option<StepNumber>, bool)> {
        if output.at > scene.complete {
            // Its step may yet be delivered, and then has its place in the order.
            (output.at <= scene.overdue).then_some(())?;
            self.floor = self.floor.map(|floor| floor + StepNumber::from(!output.sequel));
            self.anchored &= self.floor.is_some();
            return Some((None, false));
        }
        let latest = latest_ready(scene.timeline, output.at);
        let Some(step) = scene.timeline.get(latest) else { return Some(self.stray(scene)) };
        let (source, independent) = (step.pass.source, step.independent);
        if self.floor.is_none() {
            self.habit = Habit::like(scene.front_end.deliveries);
        }
        if self.floor == Some(latest) && !output.sequel && is_burst(output, latest, scene) {
            scene.front_end.bursts_until = Some(latest + BURSTS_LAST);
        }
        let advance = least_advance(output, latest, scene);
        self.blurred &= advance == 0;
        let floor = match self.floor {
            Some(floor) => floor + advance,
            None => scene.timeline.first_not(|step| step.pass.batch_fixed < self.read),
        };

        if source == StepSource::Wire {
            return self.decide_on_wire(output, floor, latest, scene, ahead);
        }
        if independent || near_doubt(scene.timeline, latest) {
            (self.floor, self.anchored) = (Some(latest), false);
            return Some((Some(latest), false));
        }
        if floor > latest {
            return Some(self.stray(scene));
        }
        if self.anchored && floor == latest {
            return Some(self.anchor(output, latest, scene));
        }
        let ceiling = self.ceiling(floor, scene, ahead);
        if self.anchored && ceiling == floor {
            return Some(self.anchor(output, floor, scene));
        }
        self.weigh(output, floor, latest, scene, ahead)
    }

    /// A wave is made of the very tokens that are matched to it, so there is no lag to weigh.
    fn decide_on_wire(
        &mut self,
        output: Output,
        floor: StepNumber,
        latest: StepNumber,
        scene: &mut Scene,
        ahead: &mut VecDeque<Bounded>,
    ) -> Option<(Option<StepNumber>, bool)> {
        let mut step = latest;
        if self.floor.is_some() && self.anchored && floor < latest && !output.sequel {
            step = self.ceiling(floor, scene, ahead).max(floor);
            let next_is_known = ahead.len() > 2 && step == latest;
            (step == floor || next_is_known || self.cannot_wait(output, scene)).then_some(())?;
        }
        (self.floor, self.anchored) = (Some(step), true);
        Some((Some(step), step == latest || step == floor))
    }

    fn weigh(
        &mut self,
        output: Output,
        floor: StepNumber,
        latest: StepNumber,
        scene: &mut Scene,
        ahead: &mut VecDeque<Bounded>,
    ) -> Option<(Option<StepNumber>, bool)> {
        scene.weigh.then_some(())?;
        let outputs = &*ahead.make_contiguous();
        let Bounded { ceiling, advance, .. } = outputs[0];
        let lowest = if self.anchored { floor.max(ceiling - MAX_LAG) } else { ceiling - MAX_LAG };
        let case = Case { timeline: scene.timeline, outputs, steps: lowest.max(scene.timeline.first())..=ceiling };
        // A ceiling that later outputs have pressed down may sink further: the front end is catching up.
        let is_ripe = (outputs.len() >= evidence::OUTPUTS && ceiling == latest) || self.cannot_wait(output, scene);
        let in_burst = advance == 0 && !output.sequel;
        let verdict = match (is_ripe, output.previous) {
            (true, _) if in_burst => None,
            (true, _) => case.verdict(&self.habit),
            (false, None) => Some(case.early_verdict()?),
            (false, Some(_)) => return None,
        };
        if let Some(step) = verdict {
            let starts_burst = outputs.get(1).is_some_and(|next| next.advance == 0 && next.is_token);
            self.blurred = starts_burst && step > floor && output.previous.is_some() && output.token.is_some();
            return Some(self.anchor(output, step, scene));
        }
        if !in_burst && case.nearest(&self.habit).is_some_and(|nearest| nearest != ceiling) {
            // The lag has crept past a whole step, and what it used to be says nothing any more.
            (self.habit, scene.front_end.deliveries) = Default::default();
        }
        let guess = ceiling.max(floor.min(latest)).max(scene.timeline.first());
        self.floor = Some(floor);
        Some((Some(guess), false))
    }

    fn cannot_wait(&self, output: Output, scene: &Scene) -> bool {
        output.at <= scene.overdue || (self.closed && self.waiting.back().is_some_and(|last| last.at <= scene.complete))
    }

    fn anchor(&mut self, output: Output, number: StepNumber, scene: &mut Scene) -> (Option<StepNumber>, bool) {
        if let Some(step) = scene.timeline.get(number).filter(|_| self.floor != Some(number)) {
            let delivery = output.at.since(step.pass.ready);
            self.habit.add(delivery);
            if step.written.is_none() {
                scene.front_end.deliveries.add(delivery);
            }
        }
        (self.floor, self.anchored) = (Some(number), true);
        (Some(number), !self.blurred)
    }

    /// The stream has more outputs than there are steps: one went unseen, or an earlier match was too late.
    fn stray(&mut self, scene: &mut Scene) -> (Option<StepNumber>, bool) {
        self.anchored = false;
        (self.habit, scene.front_end.deliveries) = Default::default();
        (None, false)
    }

    fn ceiling(&self, floor: StepNumber, scene: &mut Scene, ahead: &mut VecDeque<Bounded>) -> StepNumber {
        if ahead.is_empty() {
            *ahead = self.bound(scene);
            // Too many outputs for the steps, and some back to back: the server writes several for one step.
            let last = ahead.back().map_or(floor, |last| last.ceiling);
            if ahead[0].ceiling < floor && self.waiting.iter().any(|output| is_back_to_back(*output, scene)) {
                scene.front_end.bursts_until = Some(last + BURSTS_LAST);
                *ahead = self.bound(scene);
            }
        }
        ahead[0].ceiling
    }

    fn bound(&self, scene: &Scene) -> VecDeque<Bounded> {
        let mut bounded = VecDeque::new();
        let mut limit = StepNumber::MAX;
        for &output in self.waiting.iter().rev().skip_while(|output| output.at > scene.complete) {
            let latest = latest_ready(scene.timeline, output.at);
            let ceiling = latest.min(limit);
            let advance = if near_doubt(scene.timeline, latest) { 0 } else { least_advance(output, latest, scene) };
            limit = ceiling - advance;
            bounded.push_front(Bounded { at: output.at, ceiling, advance, is_token: output.token.is_some() });
        }
        bounded
    }
}

fn latest_ready(timeline: &Timeline, at: Timestamp) -> StepNumber {
    let ready = timeline.after(at);
    let is_slack = |next: &Step| next.pass.source == StepSource::Cupti && next.pass.ready <= at + CLOCK_SLACK;
    ready - 1 + StepNumber::from(timeline.get(ready).is_some_and(is_slack))
}

/// Whether steps may be missing around this one.
fn near_doubt(timeline: &Timeline, number: StepNumber) -> bool {
    (number..=number + 1).filter_map(|number| timeline.get(number)).any(|step| step.pass.doubtful)
}

/// The fewest steps by which an output follows the one before it.
fn least_advance(output: Output, latest: StepNumber, scene: &Scene) -> StepNumber {
    StepNumber::from(!(output.sequel || (bursts(latest, scene) && is_burst(output, latest, scene))))
}

fn bursts(latest: StepNumber, scene: &Scene) -> bool {
    scene.front_end.bursts_until.is_some_and(|until| latest <= until)
}

/// On a server that is known to write bursts, a burst may be interrupted for most of a step.
fn is_burst(output: Output, latest: StepNumber, scene: &Scene) -> bool {
    let interrupted = |(previous, pace): (Timestamp, Duration)| {
        output.at.since(previous) < pace * 3 / 4 && latest_ready(scene.timeline, previous) == latest
    };
    is_back_to_back(output, scene)
        || (bursts(latest, scene) && output.previous.zip(scene.timeline.pace()).is_some_and(interrupted))
}

fn is_back_to_back(output: Output, scene: &Scene) -> bool {
    let close = scene.timeline.pace().map_or(LONGEST_BURST_GAP, |pace| (pace / 4).min(LONGEST_BURST_GAP));
    !output.sequel && output.previous.is_some_and(|previous| output.at.since(previous) < close)
}
