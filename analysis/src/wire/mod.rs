//! Socket bytes to request events.
//!
//! | Layer | Module | Job |
//! |---|---|---|
//! | Transport | `transport`; `http1` and `connection`; `http2` | Bytes to messages, each response to its request, recovery |
//! | gRPC | `grpc` | A call's messages to requests, and to the JSON that Triton has for them over HTTP |
//! | Framing | `body`, `framing` | A body, inflated if need be, to JSON documents of bounded size |
//! | Dialect | `dialect`, `answer` | What a document says of the answer |
//!
//! An `exchange` carries one inference request through the last two, and decides how it ended. `relay` folds an
//! inner hop into the request that caused it.

mod answer;
mod body;
mod connection;
mod dialect;
mod exchange;
mod framing;
mod grpc;
mod headers;
mod http1;
mod http2;
mod outbox;
mod provider;
mod relay;
pub mod tap;
mod teller;
mod traceparent;
mod transport;

use std::collections::VecDeque;
use std::time::SystemTime;

use rustc_hash::FxHashMap;
use strum::{EnumIter, IntoStaticStr};

use self::outbox::Outbox;
use self::tap::{Text, TextFilter};
use self::transport::Transport;
use crate::event::RequestEvent;
use crate::socket::{SocketEvent, SocketEventKind};
use crate::{ConnectionId, RequestId, Timestamp};

/// With this many connections, those that have no live request are forgotten. Their next request picks them up again.
const MAX_CONNECTIONS: usize = 100_000;
/// Well under `MAX_CONNECTIONS`, so that forgetting always makes room for many.
const MAX_LIVE_REQUESTS: usize = 50_000;
/// For the unfinished lines, events and documents of all connections together.
const BUFFER_BUDGET: usize = 32 << 20;
/// What a connection may hold even when the budget is spent, so that a few greedy ones cannot starve the rest.
const BUFFER_ALLOWANCE: usize = 1 << 10;

/// Follows every connection, and tells what its inference requests are doing.
pub struct Wire {
    connections: FxHashMap<ConnectionId, Box<Transport>>,
    /// When to look at a connection again. All waits are equally long, so these come in order.
    deadlines: VecDeque<(Timestamp, ConnectionId)>,
    buffered: usize,
    outbox: Outbox,
}

#[derive(Debug)]
pub enum WireOutput {
    Request(RequestEvent),
    /// Only after [`Wire::tap`].
    Text(RequestId, Text),
    /// Nothing on this connection is of use before its next request, which begins at or after `received`. The probes
    /// may stop copying until a read begins with `POST`.
    Mute {
        connection: ConnectionId,
        /// Zero if no read was seen.
        received: u64,
    },
    Fault(Fault),
}

/// Input that cost a request, or part of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr, EnumIter)]
#[strum(serialize_all = "snake_case")]
pub enum Fault {
    /// A connection spoke something other than HTTP/1 or HTTP/2.
    NotHttp,
    /// A response whose request was not seen, as when the agent attaches in mid-stream.
    RequestUnseen,
    /// Bytes of an inference exchange went unseen.
    BytesLost,
    /// Part of a request's body went unseen. The request is timed all the same.
    ParametersUnread,
    InvalidHttp,
    InvalidJson,
    InvalidProtobuf,
    /// A response was compressed in a way that could not be undone, so its tokens could not be seen.
    Compressed,
    /// A relay's inner hop fitted none of its requests, so its counts went to nobody.
    HopUnclaimed,
    /// Input went past one of the limits in docs/definitions.md.
    LimitExceeded,
}

impl Wire {
    /// `seed` makes the trace and span ids.
    pub fn new(seed: u64) -> Self {
        Self { connections: FxHashMap::default(), deadlines: VecDeque::new(), buffered: 0, outbox: Outbox::new(seed) }
    }

    /// Has the text of the requests that `filter` wants handed over too.
    pub fn tap(&mut self, filter: Box<dyn TextFilter>) {
        self.outbox.text_filter = Some(filter);
    }

    /// Says what time it is on both clocks, before the first event and then every few milliseconds. Deadlines pass by
    /// `now`, so the socket events before it should have been handled.
    pub fn handle_tick(&mut self, now: Timestamp, wall: SystemTime) {
        self.outbox.set_clock(now, wall);
        while let Some((_, id)) = self.deadlines.pop_front_if(|(deadline, _)| *deadline <= now) {
            self.update(id, |connection, outbox| connection.handle_deadline(now, outbox));
        }
        self.outbox.release(now);
    }

    pub fn handle_socket(&mut self, event: SocketEvent<'_>) {
        let id = event.connection;
        if !self.connections.contains_key(&id) {
            self.make_room();
            self.connections.insert(id, Box::default());
        }
        self.update(id, |connection, outbox| connection.handle(&event, outbox));
        if matches!(event.kind, SocketEventKind::Closed(_)) {
            self.buffered -= self.connections.remove(&id).map_or(0, |connection| connection.buffered());
        }
    }

    /// Ends every live request, as `incomplete` unless its answer was whole: the agent is stopping.
    pub fn finish(&mut self) {
        for (_, mut connection) in self.connections.drain() {
            connection.stop(&mut self.outbox);
        }
        self.outbox.release_all();
        self.deadlines.clear();
        self.buffered = 0;
    }

    pub fn poll_output(&mut self) -> Option<WireOutput> {
        self.outbox.pop()
    }

    /// Changes a connection, and keeps the account of its buffers and its deadline.
    fn update(&mut self, id: ConnectionId, change: impl FnOnce(&mut Transport, &mut Outbox)) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        let (held, deadline) = (connection.buffered(), connection.deadline());
        change(connection, &mut self.outbox);

        let others = self.buffered - held;
        let mut holds = connection.buffered();
        if holds > held.max(BUFFER_ALLOWANCE) && others + holds > BUFFER_BUDGET {
            connection.abandon(Fault::LimitExceeded, &mut self.outbox);
            holds = connection.buffered();
        }
        self.buffered = others + holds;
        if let Some(next) = connection.deadline().filter(|next| Some(*next) != deadline) {
            self.deadlines.push_back((next, id));
        }
    }

    fn make_room(&mut self) {
        if self.connections.len() >= MAX_CONNECTIONS {
            self.connections.retain(|_, connection| connection.has_live_request());
            self.buffered = self.connections.values().map(|connection| connection.buffered()).sum();
            self.outbox.fault(Fault::LimitExceeded);
        }
    }
}
