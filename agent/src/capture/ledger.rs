//! Makes up for records that are lost or overtaken: a lost write shows as a jump even if no other write follows, and
//! every connection ends with one `Closed` event, which is its last.

use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use tokenprobe_analysis::socket::{Closure, Segment, SocketEvent, SocketEventKind};
use tokenprobe_analysis::{ConnectionId, Pid, Timestamp};

/// How long a closure waits for the write that it overtook. A write that failed leaves no record.
const WRITE_DEADLINE: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct Ledger {
    open: FxHashMap<ConnectionId, Open>,
    /// A client can read `[DONE]` and reset the connection before the server's write of it has returned.
    held: FxHashMap<ConnectionId, Held>,
}

struct Open {
    pid: Pid,
    server_port: u16,
    /// Where the last write that was seen ended.
    written: u64,
}

struct Held {
    closed: SocketEvent<'static>,
    until: Timestamp,
}

impl Ledger {
    /// An empty write at the socket's own position, if that is ahead of the writes that were seen.
    pub(super) fn unseen_writes<'a>(&self, event: &SocketEvent<'a>, written: u64) -> Option<SocketEvent<'a>> {
        let seen = self.open.get(&event.connection).map_or(0, |open| open.written);
        let kind = SocketEventKind::Sent(Segment { position: written, len: 0, bytes: &[] });
        (written > seen).then_some(SocketEvent { kind, ..*event })
    }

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
        let written = match event.kind {
            SocketEventKind::Sent(segment) => segment.position + segment.len,
            _ => 0,
        };
        match self.held.get_mut(&event.connection) {
            Some(held) if written > 0 => held.until = held.closed.at,
            Some(_) => {}
            None => {
                let new = Open { pid: event.pid, server_port: event.server_port, written };
                let open = self.open.entry(event.connection).or_insert(new);
                open.written = open.written.max(written);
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
        let Open { pid, server_port, .. } = self.open.remove(&connection)?;
        Some(SocketEvent { connection, at, pid, server_port, kind: SocketEventKind::Closed(Closure::Unseen) })
    }
}

#[cfg(test)]
mod tests {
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
    fn only_a_position_ahead_of_the_seen_writes_is_a_jump() {
        let mut ledger = Ledger::default();
        ledger.admit(&event(SENT), false);
        let jumps = [0, 1, 2].map(|written| ledger.unseen_writes(&event(CLOSED), written).is_some());
        assert_eq!(jumps, [false, false, true]);
    }

    #[test]
    fn closure_that_overtook_a_write_follows_it() {
        let mut ledger = Ledger::default();
        assert!(!ledger.admit(&event(CLOSED), true));
        assert_eq!(ledger.due(ms(1010)).count(), 0);
        assert!(ledger.admit(&event(SENT), false));
        assert_eq!(ledger.due(ms(1020)).count(), 1);
        assert!(ledger.open().is_empty());
    }

    #[test]
    fn closure_does_not_wait_for_ever_for_a_write_that_failed() {
        let mut ledger = Ledger::default();
        ledger.admit(&event(CLOSED), true);
        assert_eq!(ledger.due(ms(1199)).count(), 0);
        assert_eq!(ledger.due(ms(1200)).count(), 1);
    }

    #[test]
    fn connection_is_closed_as_unseen_only_if_its_closure_never_came() {
        let mut ledger = Ledger::default();
        ledger.admit(&event(SENT), false);
        assert!(ledger.close_unseen(ConnectionId(1), ms(2000)).is_some());
        ledger.admit(&event(SENT), false);
        ledger.admit(&event(CLOSED), false);
        assert!(ledger.close_unseen(ConnectionId(1), ms(2000)).is_none());
    }
}
