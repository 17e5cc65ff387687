//! Whether a shim's device times are worth having.
//!
//! CUPTI gives zeroes when it has run out of device memory, and a profiler may give it another clock. A shim in that
//! state still talks, and would keep the uprobes off while it showed nothing.

use std::time::Duration;

use tokenprobe_analysis::Timestamp;

/// It takes an unbroken run of records, this many and this long, to lose trust or to win it back.
const RECORDS: u32 = 100;
const LASTING: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Trust {
    lost: bool,
    /// When the run that speaks for a change began, and its length.
    run: Option<(Timestamp, u32)>,
}

impl Trust {
    pub(super) fn is_lost(&self) -> bool {
        self.lost
    }

    /// Whether this record tips the balance.
    pub(super) fn changes_with(&mut self, timed: bool, now: Timestamp) -> bool {
        let (since, records) = self.run.take().unwrap_or((now, 0));
        if timed != self.lost {
            return false;
        }
        if records < RECORDS || now.since(since) < LASTING {
            self.run = Some((since, records + 1));
            return false;
        }
        self.lost = !self.lost;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn changes(trust: &mut Trust, timed: impl Fn(u64) -> bool, records: u64, apart: Duration) -> usize {
        let at = |record| Timestamp::default() + apart * record as u32;
        (0..records).filter(|&record| trust.changes_with(timed(record), at(record))).count()
    }

    #[test]
    fn a_burst_a_trickle_or_a_scattering_of_untimed_records_loses_no_trust() {
        let millisecond = Duration::from_millis(1);
        assert_eq!(changes(&mut Trust::default(), |_| false, 1900, millisecond), 0);
        assert_eq!(changes(&mut Trust::default(), |_| false, 50, Duration::from_secs(60)), 0);
        assert_eq!(changes(&mut Trust::default(), |record| record % 1000 == 0, 60_000, millisecond), 0);
    }

    #[test]
    fn a_lasting_run_loses_trust_once_and_another_wins_it_back() {
        let mut trust = Trust::default();
        for timed in [false, true] {
            assert_eq!(changes(&mut trust, |_| timed, 10_000, Duration::from_millis(1)), 1);
            assert_eq!(trust.is_lost(), !timed);
        }
    }
}
