//! Socket bytes to request events.

use std::collections::VecDeque;
use std::time::SystemTime;

use strum::{EnumIter, IntoStaticStr};

use crate::event::RequestEvent;
use crate::socket::SocketEvent;
use crate::{ConnectionId, Timestamp};

/// Follows every connection, and tells what its inference requests are doing.
pub struct Wire {
    outputs: VecDeque<WireOutput>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum WireOutput {
    Request(RequestEvent),
    /// Nothing on this connection is of use before its next request, which begins at or after `received`. The probes
    /// may stop copying until a read begins with `POST`.
    Mute {
        connection: ConnectionId,
        received: u64,
    },
    Fault(Fault),
}

/// Input that cost a request, or part of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr, EnumIter)]
#[strum(serialize_all = "snake_case")]
pub enum Fault {
    /// A connection spoke something other than HTTP/1.
    NotHttp,
    /// A response whose request was not seen, as when the agent attaches in mid-stream.
    RequestUnseen,
    /// Bytes of an inference exchange went unseen.
    BytesLost,
    InvalidHttp,
    InvalidJson,
}

impl Wire {
    /// `seed` makes the trace and span ids.
    pub fn new(_seed: u64) -> Self {
        Self { outputs: VecDeque::new() }
    }

    /// Says what time it is on both clocks, before the first event and then every few milliseconds.
    pub fn handle_tick(&mut self, _now: Timestamp, _wall: SystemTime) {}

    pub fn handle_socket(&mut self, _event: SocketEvent<'_>) {}

    /// Ends every live request, as `incomplete` unless its answer was whole: the agent is stopping.
    pub fn finish(&mut self) {}

    pub fn poll_output(&mut self) -> Option<WireOutput> {
        self.outputs.pop_front()
    }
}
