//! Sees to it that every connection ends with one `Closed` event, and that this is its last.

use std::collections::hash_map::Entry;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use tokenprobe_analysis::socket::{Closure, SocketEvent, SocketEventKind};
use tokenprobe_analysis::{ConnectionId, Pid, Timestamp};

/// How long a closure waits for the write that it overtook. A write that failed leaves no record.
const WRITE_DEADLINE: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct Endings {
    open: FxHashMap<ConnectionId, (Pid, u16)>,
    /// A client can read `[DONE]` and reset the connection before the server's write of it has returned.
    held: FxHashMap<ConnectionId, Held>,
}

struct Held {
    closed: SocketEvent<'static>,
    until: Timestamp,
}

impl Endings {
    /// Whether to pass the event on now.
    pub(super) fn admit(&mut self, event: &SocketEvent<'_>, writing: bool) -> bool {
        if let SocketEventKind::Closed(closure) = event.kind {
            self.open.remove(&event.connection);
            if writing {
                let SocketEvent { connection, at, pid, server_port, .. } = *event;
                let closed = SocketEvent { connection, at, pid, server_port, kind: SocketEventKind::Closed(closure) };
                self.held.insert(connection, Held { closed, until: at + WRITE_DEADLINE });
            }
            return !writing;
        }
        if let Entry::Vacant(unknown) = self.open.entry(event.connection) {
            match (self.held.get_mut(&event.connection), event.kind) {
                (Some(held), SocketEventKind::Sent(_)) => held.until = held.closed.at,
                (Some(_), _) => {}
                (None, _) => _ = unknown.insert((event.pid, event.server_port)),
            }
        }
        true
    }

    /// The closures that need wait no longer.
    pub(super) fn due(&mut self, now: Timestamp) -> impl Iterator<Item = SocketEvent<'static>> {
        self.held.extract_if(move |_, held| held.until <= now).map(|(_, held)| held.closed)
    }

    pub(super) fn open(&self) -> FxHashSet<ConnectionId> {
        self.open.keys().copied().collect()
    }

    /// Closes a connection that the kernel no longer has, unless its own closure has come by now.
    pub(super) fn close_unseen(&mut self, connection: ConnectionId, at: Timestamp) -> Option<SocketEvent<'static>> {
        let (pid, server_port) = self.open.remove(&connection)?;
        Some(SocketEvent { connection, at, pid, server_port, kind: SocketEventKind::Closed(Closure::Unseen) })
    }
}

#[cfg(test)]
mod tests {
    use tokenprobe_analysis::socket::Segment;

    use super::*;

    const CLOSED: SocketEventKind<'_> = SocketEventKind::Closed(Closure::ByClient { acknowledged: 0 });
    const SENT: SocketEventKind<'_> = SocketEventKind::Sent(Segment { position: 0, len: 1, bytes: b"x" });

    fn ms(ms: u64) -> Timestamp {
        Timestamp::from_nanos(ms * 1_000_000)
    }

    fn event(kind: SocketEventKind<'_>) -> SocketEvent<'_> {
        SocketEvent { connection: ConnectionId(1), at: ms(1000), pid: Pid(2), server_port: 3, kind }
    }

    #[test]
    fn closure_that_overtook_a_write_follows_it() {
        let mut endings = Endings::default();
        assert!(!endings.admit(&event(CLOSED), true));
        assert_eq!(endings.due(ms(1010)).count(), 0);
        assert!(endings.admit(&event(SENT), false));
        assert_eq!(endings.due(ms(1020)).count(), 1);
        assert!(endings.open().is_empty());
    }

    #[test]
    fn closure_does_not_wait_for_ever_for_a_write_that_failed() {
        let mut endings = Endings::default();
        endings.admit(&event(CLOSED), true);
        assert_eq!(endings.due(ms(1199)).count(), 0);
        assert_eq!(endings.due(ms(1200)).count(), 1);
    }

    #[test]
    fn connection_is_closed_as_unseen_only_if_its_closure_never_came() {
        let mut endings = Endings::default();
        endings.admit(&event(SENT), false);
        assert!(endings.close_unseen(ConnectionId(1), ms(2000)).is_some());
        endings.admit(&event(SENT), false);
        endings.admit(&event(CLOSED), false);
        assert!(endings.close_unseen(ConnectionId(1), ms(2000)).is_none());
    }
}
