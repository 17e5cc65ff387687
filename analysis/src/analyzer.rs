//! Timing events to reports.

use std::collections::VecDeque;

use crate::tracker::Tracker;
use crate::{Event, Report};

/// Its reports depend on nothing but the events and their order, so a replay equals the live run.
#[derive(Default)]
pub struct Analyzer {
    tracker: Tracker,
    reports: VecDeque<Report>,
}

impl Analyzer {
    pub fn handle_event(&mut self, event: &Event) {
        if let Event::Request(event) = event {
            self.reports.extend(self.tracker.handle(event));
        }
    }

    /// Whether nothing waits for a deadline, so that a tick would change nothing.
    pub fn is_idle(&self) -> bool {
        true
    }

    /// Reports all that still waits: no more events will come.
    pub fn finish(&mut self) {
        self.reports.extend(self.tracker.finish().into_iter().map(Report::Request));
    }

    pub fn poll_report(&mut self) -> Option<Report> {
        self.reports.pop_front()
    }
}
