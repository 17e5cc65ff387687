//! Which requests one selected process makes of another, as Ollama does of its runner. Nothing is copied here.
//!
//! The two ends of a connection share their sequence numbers, so a write on one names the read on the other, even
//! across network namespaces and on connections that are older than the agent.

use aya_ebpf::macros::map;
use aya_ebpf::maps::LruHashMap;
use tokenprobe_abi::maps::Connection;
use tokenprobe_abi::ring::{RecordKind, SocketRecord};

use super::kernel::{Sock, current_pid, now};
use super::{connection, ring};

/// The most that a server is expected to have received of a request when it first reads.
const LARGEST_BACKLOG: u32 = 8 << 20;

/// By the ports of an outgoing connection, as its accepting end sees them.
#[map]
static CALLERS: LruHashMap<u32, Caller> = LruHashMap::with_max_entries(8192, 0);

#[derive(Clone, Copy)]
#[repr(C)]
struct Caller {
    pid: u32,
    /// The sequence number of its first write since it last received anything, which is where a request begins.
    request: u32,
    received: u32,
}

/// A selected process writes to a socket that is not traced.
#[inline(never)]
pub(super) fn note_write(sock: Sock) {
    if !sock.is_tcp() || sock.is_accepted() {
        return;
    }
    // The peer's port is kept in network order and the local one in the host's, so this gives the other end's view.
    let (ports, received) = (sock.ports().swap_bytes(), sock.next_to_receive());
    if caller(ports).is_none_or(|caller| caller.received != received) {
        let _ = CALLERS.insert(ports, Caller { pid: current_pid(), request: sock.next_to_write(), received }, 0);
    }
}

#[inline(always)]
pub(super) fn is_called(sock: Sock) -> bool {
    caller(sock.ports()).is_some_and(|caller| sock.next_to_receive().wrapping_sub(caller.request) <= LARGEST_BACKLOG)
}

/// Names the caller of the request that begins with this read, if that is a selected process.
#[inline(never)]
pub(super) fn tell(sock: Sock, connection: &Connection) {
    #[repr(C)]
    struct Called(SocketRecord, [u32; 2]);

    if let Some(caller) = caller(sock.ports()).filter(|caller| caller.request == connection.received as u32) {
        let record = SocketRecord { copied: 4, ..connection::record(RecordKind::Called, sock, connection, now()) };
        ring::send(&Called(record, [caller.pid, 0]));
    }
}

#[inline(always)]
fn caller(ports: u32) -> Option<Caller> {
    // SAFETY: copied at once.
    unsafe { CALLERS.get(ports) }.copied()
}
