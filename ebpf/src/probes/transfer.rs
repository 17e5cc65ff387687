//! A read or write on a traced connection, whichever hook saw it.
//!
//! Positions come from the socket's own sequence numbers. Bytes that no probe saw, say by `sendfile`, are then a
//! visible hole rather than a silent one.

use aya_ebpf::macros::map;
use aya_ebpf::maps::HashMap;
use tokenprobe_abi::maps::{Call, Connection, PendingCall};
use tokenprobe_abi::ring::{Loss, RING_BYTES, RecordKind, SocketRecord};

use super::callers;
use super::connection::{self, widen};
use super::copy::Bytes;
use super::kernel::{Sock, Task, current_pid, current_thread, now, state};
use super::ring;
use super::selection::Scope;

const EAGAIN: i64 = 11;
const MSG_OOB: u64 = 0x1;
const MSG_PEEK: u64 = 0x2;
const MSG_TRUNC: u64 = 0x20;
const MSG_ERRQUEUE: u64 = 0x2000;

/// How much of one request is copied. The rest is only measured.
const REQUEST_BUDGET: u64 = 64 << 20;

// How full the ring may be for bytes to go in. Bulk gives way first, so that an upload or a large reply cannot cost
// other streams their tokens; the last sixteenth is for the records that say what was left out.
const BULK_LIMIT: u32 = RING_BYTES / 2;
const REQUEST_START_LIMIT: u32 = RING_BYTES / 4 * 3;
const TOKEN_LIMIT: u32 = RING_BYTES / 16 * 15;
const LARGEST_TOKEN_WRITE: u32 = 16 << 10;

#[map]
static CALLS: HashMap<u32, PendingCall> = HashMap::with_max_entries(16_384, 0);

#[inline(always)]
pub(super) fn pending() -> Option<&'static PendingCall> {
    // SAFETY: only this thread changes its own entry.
    unsafe { CALLS.get(current_thread()) }
}

#[inline(always)]
pub(super) fn forget(thread: u32) {
    let _ = CALLS.remove(thread);
}

/// Remembers a call until it returns, if it is on a traced connection.
#[inline(always)]
pub(super) fn entered(call: &Call) {
    let Some(scope) = Scope::of_current() else { return };
    let Some((sock, connection)) = connection_of(call, scope) else { return forget(current_thread()) };
    let mut pending = PendingCall {
        call: *call,
        entered: now(),
        sock: sock.0,
        connection: connection.id,
        position: 0,
        room: 0,
        port: connection.ports >> 16,
    };
    if call.signature.writes() {
        connection.sent = widen(sock.next_to_write(), connection.sent);
        if connection::is_muted(connection) {
            return forget(current_thread());
        }
        connection.writing = 1;
        pending.position = connection.sent;
        pending.room = sock.room();
    }
    if CALLS.insert(current_thread(), pending, 0).is_err() {
        ring::count(Loss::TooManyCalls);
    }
}

#[inline(always)]
fn connection_of(call: &Call, scope: Scope) -> Option<(Sock, &'static mut Connection)> {
    let sock = Task::current().sock(call.descriptor())?;
    let connection = connection::traced(sock, scope);
    if connection.is_none() && call.signature.writes() {
        callers::note_write(sock);
    }
    Some((sock, connection?))
}

#[inline(always)]
pub(super) fn read_returned(call: &Call, result: i64) {
    if result <= 0 || call.flags() & (MSG_PEEK | MSG_OOB | MSG_ERRQUEUE) != 0 {
        return;
    }
    let Some((sock, connection)) = Scope::of_current().and_then(|scope| connection_of(call, scope)) else { return };
    let len = result as u32;
    let sequence = end_of_data_read(sock).wrapping_sub(len);
    connection.received = widen(sequence, connection.received);

    let [newer, older] = connection.arrivals;
    let arrival = if newer.sequence == u64::from(sequence) { newer } else { older };
    let record = SocketRecord {
        position: connection.received,
        arrived: if arrival.sequence == u64::from(sequence) { arrival.at } else { 0 },
        ..connection::record(RecordKind::Received, sock, connection, now())
    };

    let mut bytes = Bytes::of(call, len, record);
    let begins_post = bytes.may_begin(*b"POST");
    if begins_post {
        connection.latest_post = connection.received;
        callers::tell(sock, connection, sequence);
    }
    if connection::is_muted(connection) {
        return;
    }
    if call.flags() & MSG_TRUNC != 0 {
        // The kernel threw the bytes away, and the buffer holds something else.
        bytes.send_length();
    } else if connection.latest_post != 0 && connection.received > connection.latest_post + REQUEST_BUDGET {
        ring::count(Loss::RequestTooLarge);
        bytes.send_length();
    } else {
        bytes.send(if begins_post { REQUEST_START_LIMIT } else { BULK_LIMIT });
    }
}

/// The sequence number after the last byte that the server has read. Reading up to a FIN consumes its number too.
#[inline(always)]
fn end_of_data_read(sock: Sock) -> u32 {
    let has_fin = matches!(sock.state(), state::CLOSE_WAIT | state::LAST_ACK | state::CLOSING);
    let next = sock.next_to_read();
    if has_fin && next == sock.next_to_receive() { next.wrapping_sub(1) } else { next }
}

#[inline(always)]
pub(super) fn write_returned(pending: &PendingCall, result: i64) {
    let sock = Sock(pending.sock);
    let len = result.max(0) as u32;
    // Stamped at entry: on loopback the client has the bytes, and may have taken the CPU, before the call returns.
    let mut record = SocketRecord {
        kind: RecordKind::Full as u8,
        padding: 0,
        port: pending.port as u16,
        pid: current_pid(),
        connection: pending.connection,
        at: pending.entered,
        position: pending.position,
        arrived: 0,
        written: 0,
        len: 0,
        copied: 0,
    };
    // libc gives -1 for any error, so the room tells whether it was EAGAIN.
    if result == -EAGAIN || len > pending.room || sock.room() == 0 {
        ring::send(&record);
        // The call may have waited for room, so its bytes left at its end.
        record.at = now();
    }
    if len > 0 {
        record.kind = RecordKind::Sent as u8;
        Bytes::of(&pending.call, len, record).send(if len > LARGEST_TOKEN_WRITE { BULK_LIMIT } else { TOKEN_LIMIT });
    }
    if let Some(connection) = connection::lookup(sock) {
        connection.writing = 0;
    }
}
