//! Joins device work to its submission, and merges runs of kernels: an eager server launches 100,000 a second.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tokenprobe_analysis::Timestamp;
use tokenprobe_analysis::gpu::{Activity, Interval, Work};

const MAX_PENDING: usize = 16_384;
/// Far more graph launches and copies than the driver lets a process queue.
const MAX_BOUNDARIES: usize = 8_192;
/// A run lasts as long as its kernels were busy, so the gaps between them move to its end. This bounds how far.
const MAX_IDLE_IN_RUN: Duration = Duration::from_micros(250);

#[derive(Default)]
pub(super) struct Activities {
    pending: Vec<Activity>,
    /// Recent graph launches and copies, at which a step may end and so a run must, with their times of submission.
    boundaries: BTreeMap<u32, Option<Timestamp>>,
    oldest_first: VecDeque<u32>,
}

impl Activities {
    pub(super) fn submitted(&mut self, order: u32, at: Option<Timestamp>) {
        if self.boundaries.insert(order, at).is_none() {
            self.oldest_first.push_back(order);
        }
        if self.oldest_first.len() > MAX_BOUNDARIES
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.boundaries.remove(&oldest);
        }
    }

    pub(super) fn add(&mut self, mut activity: Activity) {
        match self.boundaries.get(&activity.order) {
            Some(submitted) => activity.submitted = *submitted,
            None if matches!(activity.work, Work::Kernels { .. }) => {}
            None => self.submitted(activity.order, None),
        }
        self.pending.push(activity);
    }

    pub(super) fn is_full(&self) -> bool {
        self.pending.len() >= MAX_PENDING
    }

    pub(super) fn take_merged(&mut self) -> Vec<Activity> {
        self.pending.sort_by_key(|activity| (activity.stream, activity.order));
        let mut runs: Vec<Run> = Vec::new();
        for activity in self.pending.drain(..) {
            let joined = runs.last().and_then(|run| run.joined(activity, &self.boundaries));
            match joined {
                Some(longer) => *runs.last_mut().expect("it was just joined") = longer,
                None => runs.push(Run { merged: activity, idle: Duration::ZERO }),
            }
        }
        runs.sort_by_key(|run| run.merged.order);
        runs.into_iter().map(|run| run.merged).collect()
    }
}

struct Run {
    merged: Activity,
    idle: Duration,
}

impl Run {
    /// `next` comes no earlier than this run in the order of stream, then submission.
    fn joined(&self, next: Activity, boundaries: &BTreeMap<u32, Option<Timestamp>>) -> Option<Self> {
        let Self { merged, idle } = *self;
        let (Work::Kernels { count }, Work::Kernels { count: more }) = (merged.work, next.work) else { return None };
        let wrapped = next.order.wrapping_sub(merged.order) > u32::MAX / 2;
        if merged.stream != next.stream || wrapped || boundaries.range(merged.order..next.order).next().is_some() {
            return None;
        }
        let (ran, idle) = match (merged.ran, next.ran) {
            (None, None) => (None, idle),
            (Some(run), Some(next)) if run.start <= next.start => {
                let really_ended = run.end + idle;
                let end = run.end + next.end.since(next.start.max(really_ended));
                (Some(Interval { start: run.start, end }), idle + next.start.since(really_ended))
            }
            _ => return None,
        };
        let merged = Activity { work: Work::Kernels { count: count + more }, ran, ..merged };
        (idle <= MAX_IDLE_IN_RUN).then_some(Self { merged, idle })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(micros: u64) -> Timestamp {
        Timestamp::from_nanos(micros * 1000)
    }

    fn kernels(count: u32, order: u32, start: u64, end: u64) -> Activity {
        let ran = Some(Interval { start: at(start), end: at(end) });
        Activity { work: Work::Kernels { count }, order, stream: 7, submitted: None, ran }
    }

    fn merged(activities: &mut Activities, added: &[Activity]) -> Vec<Activity> {
        added.iter().for_each(|activity| activities.add(*activity));
        activities.take_merged()
    }

    #[test]
    fn kernels_merge_in_whatever_order_they_come_and_overlap_counts_once() {
        let added = [kernels(1, 5, 18, 30), kernels(1, 1, 0, 10), kernels(1, 3, 10, 20)];
        assert_eq!(merged(&mut Activities::default(), &added), [kernels(3, 1, 0, 30)]);
    }

    #[test]
    fn merging_a_host_bound_step_keeps_its_busy_time_exactly() {
        let step: Vec<_> = (0..1500).map(|n| kernels(1, n, u64::from(n) * 13, u64::from(n) * 13 + 3)).collect();
        let runs = merged(&mut Activities::default(), &step);
        let busy: Duration = runs.iter().filter_map(|run| run.ran).map(|ran| ran.end.since(ran.start)).sum();
        assert_eq!(busy, Duration::from_micros(1500 * 3));
        assert_eq!(runs.len(), 1500_usize.div_ceil(26));
    }

    #[test]
    fn a_copy_parts_two_runs_whether_its_record_came_earlier_or_is_still_to_come() {
        let around = [kernels(1, 1, 0, 10), kernels(1, 3, 10, 20)];
        let copy = Activity { work: Work::CopyToHost { bytes: 8 }, stream: 9, ..kernels(1, 2, 10, 12) };

        let mut early = Activities::default();
        assert_eq!(merged(&mut early, &[copy]), [copy]);
        assert_eq!(merged(&mut early, &around), around);

        let mut late = Activities::default();
        late.submitted(2, Some(at(1)));
        assert_eq!(merged(&mut late, &around), around);
        assert_eq!(merged(&mut late, &[copy]), [Activity { submitted: Some(at(1)), ..copy }]);
    }

    #[test]
    fn runs_keep_to_one_stream_and_to_one_side_of_the_wrap_and_never_mix_timed_with_untimed() {
        let first = kernels(1, 1, 0, 10);
        let next = kernels(1, 2, 10, 20);
        for other in [Activity { stream: 8, ..next }, Activity { ran: None, ..next }, Activity { order: !0, ..next }] {
            assert_eq!(merged(&mut Activities::default(), &[first, other]), [first, other]);
        }
    }

    #[test]
    fn submissions_that_never_run_are_forgotten() {
        let mut activities = Activities::default();
        (0..100_000).for_each(|order| activities.submitted(order, None));
        assert_eq!((activities.boundaries.len(), activities.oldest_first.len()), (MAX_BOUNDARIES, MAX_BOUNDARIES));
    }
}
