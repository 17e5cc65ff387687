//! What the probes saw on a server's sockets: the input of [`Wire`](crate::Wire).

use std::net::IpAddr;

use crate::{ConnectionId, Pid, Timestamp};

/// One thing that happened on an accepted connection. Any event may be the first, or be lost.
#[derive(Clone, Copy, Debug)]
pub struct SocketEvent<'a> {
    pub connection: ConnectionId,
    pub at: Timestamp,
    /// The process that last read from the connection or wrote to it.
    pub pid: Pid,
    pub server_port: u16,
    pub kind: SocketEventKind<'a>,
}

#[derive(Clone, Copy, Debug)]
pub enum SocketEventKind<'a> {
    /// The probes met the connection, which may have been open for long.
    Opened { server_address: IpAddr },
    /// The client is a selected process too, so its requests may be a relay's inner hops.
    CalledBy(Pid),
    /// The server read.
    Received {
        segment: Segment<'a>,
        /// When the segment's first byte reached the socket, where the kernel saw that.
        arrived: Option<Timestamp>,
    },
    /// The server wrote. A segment of no length says only where the stream stands. Ahead of a request's first read
    /// and of a shutdown, it reveals lost writes that no later write would.
    Sent(Segment<'a>),
    /// The server had something to write and the socket had no room for it.
    Full,
    /// The client's FIN arrived: a close or a half-close, which look the same until the server writes. The server
    /// may not have read the request yet.
    ClientShutdown,
    /// The server sent its FIN, by `close`, `shutdown` or dying.
    ServerShutdown,
    /// The connection is gone; no event follows.
    Closed(Closure),
}

/// The last event of a connection says who ended it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Closure {
    /// Both sides shut down, or the server reset the connection.
    ByServer,
    /// The client reset the connection or stopped answering. It acknowledged the bytes before this position.
    ByClient { acknowledged: u64 },
    /// The connection's last records were lost, so nothing is known of how it ended.
    Unseen,
}

/// A run of bytes in one direction of a connection.
#[derive(Clone, Copy)]
pub struct Segment<'a> {
    /// Where the run lies in the stream. The origin is arbitrary; a jump ahead means that bytes went unseen.
    pub position: u64,
    /// How many bytes the server moved.
    pub len: u64,
    /// The first of those bytes. Fewer than `len`, even none, when the probes were short of room.
    pub bytes: &'a [u8],
}

// By hand, so that no log line or panic message can hold a prompt.
impl std::fmt::Debug for Segment<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} of {} bytes at {}", self.bytes.len(), self.len, self.position)
    }
}
