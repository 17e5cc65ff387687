//! Holds the agent's steps, and the tokens that it put in them, against the truth.

use std::collections::{BTreeMap, HashMap};

use tokenprobe_tests::engine::{Pass, Token, Truth};

use super::Share;
use super::scene::{Source, Step};

#[derive(Debug, Default)]
pub(super) struct Matches {
    /// Of the true steps, those that were reported exactly once.
    pub(super) counted_once: Share,
    /// Of the confident matches, those that name the true step.
    pub(super) right: Share,
    /// Of the tokens that were written before the next step was ready, those that were matched confidently.
    pub(super) confident: Share,
    /// The same, of the other tokens.
    pub(super) confident_when_behind: Share,
}

impl Matches {
    /// Adds one server's run.
    pub(super) fn judge(&mut self, truth: &Truth, steps: &[Step], source: Source) {
        let mut reports: BTreeMap<u64, usize> = truth.passes.iter().map(|pass| (pass.step, 0)).collect();
        let mut named = HashMap::new();
        for step in steps {
            let number = true_pass(truth, step, source).map(|pass| pass.step);
            number.inspect(|number| *reports.entry(*number).or_default() += 1);
            for token in step.tokens.iter().filter(|token| token.confident) {
                assert!(named.insert((&token.trace_id, token.index), number).is_none(), "{token:?} has two steps");
            }
        }
        reports.values().for_each(|&count| self.counted_once.add(count == 1));

        let ready = ready_times(truth);
        for Token { trace_id, index, step, write } in &truth.tokens {
            let named = named.remove(&(trace_id, *index));
            named.inspect(|named| self.right.add(*named == Some(*step)));
            let is_behind = ready.get(&(step + 1)).is_some_and(|&next| next <= write.end);
            if is_behind { &mut self.confident_when_behind } else { &mut self.confident }.add(named.is_some());
        }
        assert!(named.is_empty(), "tokens that the server never wrote: {named:?}");
    }
}

/// When the first rank had each step's result.
pub(super) fn ready_times(truth: &Truth) -> BTreeMap<u64, u64> {
    let mut times = BTreeMap::new();
    for (step, ready) in truth.passes.iter().filter_map(|pass| Some((pass.step, pass.ready?))) {
        times.entry(step).and_modify(|first: &mut u64| *first = ready.min(*first)).or_insert(ready);
    }
    times
}

/// The shim sees a result arrive, and uprobes see the return of the wait for it.
pub(super) fn true_pass<'a>(truth: &'a Truth, step: &Step, source: Source) -> Option<&'a Pass> {
    let passes = truth.passes.iter().filter(|pass| pass.pid == step.pid && step.source == source.name());
    let distance = |pass: &Pass| match source {
        Source::Uprobes => pass.wait.map(|wait| step.ready_ns.abs_diff(step.ready_ns.clamp(wait.start, wait.end))),
        Source::Cupti | Source::LightCupti => pass.ready.map(|ready| ready.abs_diff(step.ready_ns)),
    };
    passes.filter(|pass| pass.ready.is_some()).min_by_key(|pass| distance(pass))
}
