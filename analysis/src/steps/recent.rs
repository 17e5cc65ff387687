//! The median of the last few durations, which one stall does not move.

use std::time::Duration;

const KEPT: usize = 9;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Recent {
    nanos: [u64; KEPT],
    added: usize,
}

impl Recent {
    pub(crate) fn add(&mut self, duration: Duration) {
        self.nanos[self.added % KEPT] = duration.as_nanos().try_into().unwrap_or(u64::MAX);
        self.added += 1;
    }

    /// Of two in the middle, the shorter: noise only ever adds time.
    pub(crate) fn median(&self) -> Option<Duration> {
        let mut nanos = self.nanos;
        let kept = &mut nanos[..self.added.min(KEPT)];
        let middle = kept.len().checked_sub(1)? / 2;
        Some(Duration::from_nanos(*kept.select_nth_unstable(middle).1))
    }
}
