//! Keeps missing events from turning into wrong numbers.

use std::collections::{BTreeMap, BTreeSet};

use tokenprobe_analysis::event::{Outcome, RequestEvent, RequestEventKind};
use tokenprobe_analysis::gpu::{GpuEvent, GpuEventKind};
use tokenprobe_analysis::{Event, Pid, RequestId, Timestamp};

/// Whatever a hole in the recording would damage.
#[derive(Default)]
pub(super) struct Live {
    /// With the time of each one's last event.
    requests: BTreeMap<RequestId, Timestamp>,
    gpu_users: BTreeSet<Pid>,
}

impl Live {
    /// Whether the event is of use. It is not if its request began in a hole, or was ended by one.
    pub(super) fn follow(&mut self, event: &Event) -> bool {
        match event {
            Event::Request(RequestEvent { id, at, kind }) => {
                let live = self.requests.contains_key(id) || matches!(kind, RequestEventKind::Started(_));
                if matches!(kind, RequestEventKind::Ended(_)) {
                    self.requests.remove(id);
                } else if live {
                    self.requests.insert(*id, *at);
                }
                return live;
            }
            Event::Gpu(event) => _ = self.gpu_users.insert(event.pid),
            Event::ProcessEnded(pid) => _ = self.gpu_users.remove(pid),
            _ => {}
        }
        true
    }

    /// The events that own up to a hole here. Nothing says whose events it swallowed, so every live request ends.
    pub(super) fn interrupt(&mut self) -> impl Iterator<Item = Event> {
        let Self { requests, gpu_users } = std::mem::take(self);
        let dropped = gpu_users.into_iter().map(|pid| Event::Gpu(GpuEvent { pid, kind: GpuEventKind::Dropped }));
        let ended =
            |(id, at)| Event::Request(RequestEvent { id, at, kind: RequestEventKind::Ended(Outcome::Incomplete) });
        dropped.chain(requests.into_iter().map(ended))
    }
}
