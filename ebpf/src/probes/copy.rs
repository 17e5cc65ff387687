//! Copies a call's bytes from the server's buffers into the ring, piece by piece.

use aya_ebpf::helpers::bpf_probe_read_user;
use aya_ebpf::helpers::generated::bpf_probe_read_user as read_user;
use tokenprobe_abi::maps::Call;
use tokenprobe_abi::ring::{Loss, SocketRecord};

use super::ring::{self, RING};

/// Enough for the longest `iovec` array, 1,024 entries, and for more bytes than the ring takes.
const MAX_PIECES: u32 = 2048;

// A reservation's size must be a constant, so a piece takes the smallest of these that fits. Staging it in a per-CPU
// buffer would allow any size, but copies twice, and a uprobe can be preempted between the two.
const TINY: u32 = 64;
const SMALL: u32 = 448;
const MEDIUM: u32 = 4032;
const LARGE: u32 = 32_704;

/// The bytes of a call that are still to be copied.
#[repr(C)]
pub struct Bytes {
    /// The next piece's header.
    record: SocketRecord,
    address: u64,
    /// What is left of the buffer at `address`.
    contiguous: u64,
    vectors: u64,
    vectors_left: u64,
    left: u32,
    fill_limit: u32,
}

impl Bytes {
    /// The first `len` bytes of the call's buffers: what it moved, not what it was offered.
    #[inline(always)]
    pub(super) fn of(call: &Call, len: u32, record: SocketRecord) -> Self {
        let (contiguous, [vectors, count]) = buffers_of(call, len);
        // The count is an int in `readv`, and in musl's `msghdr`.
        let vectors_left = u64::from(count as u32);
        let mut bytes =
            Self { record, address: call.args[1], contiguous, vectors, vectors_left, left: len, fill_limit: 0 };
        bytes.refill();
        bytes
    }

    /// Copies for as long as the ring is below `fill_limit`, and tells the length of what is then left.
    #[inline(always)]
    pub(super) fn send(&mut self, fill_limit: u32) {
        self.fill_limit = fill_limit;
        // SAFETY: a pointer to `self`.
        unsafe { send_pieces(self) };
    }

    #[inline(always)]
    pub(super) fn send_length(&mut self) {
        (self.record.len, self.record.copied) = (self.left, 0);
        ring::send(&self.record);
    }

    #[inline(always)]
    fn refill(&mut self) {
        if self.contiguous == 0 && self.vectors_left > 0 {
            [self.address, self.contiguous] = user_pair(self.vectors);
            self.vectors += 16;
            self.vectors_left -= 1;
        }
    }

    #[inline(always)]
    fn send_piece(&mut self) -> Result<(), Loss> {
        let fill = ring::fill();
        if fill > self.fill_limit {
            return Err(Loss::RingShort);
        }
        let wake = ring::wake_if_filling(fill);
        let len = match self.contiguous.min(self.left.into()) as u32 {
            0 if self.vectors_left == 0 => return Err(Loss::UnreadableBuffer),
            0 => 0,
            len @ ..=TINY => self.copy::<TINY>(len, wake)?,
            len @ ..=SMALL => self.copy::<SMALL>(len, wake)?,
            len @ ..LARGE => self.copy::<MEDIUM>(len, wake)?,
            len => self.copy::<LARGE>(len, wake)?,
        };
        self.record.position += u64::from(len);
        if len > 0 {
            self.record.arrived = 0;
        }
        self.address += u64::from(len);
        self.contiguous -= u64::from(len);
        self.left -= len;
        self.refill();
        Ok(())
    }

    #[inline(always)]
    fn copy<const SIZE: u32>(&self, len: u32, wake: u64) -> Result<u32, Loss> {
        let mut entry = RING.reserve_bytes(size_of::<SocketRecord>() + SIZE as usize, 0).ok_or(Loss::RingShort)?;
        let header = entry.as_mut_ptr().cast::<SocketRecord>();
        // Hidden from the compiler, which would drop the bound as proven; the verifier has to see it.
        let len = core::hint::black_box(u64::from(len)).min(SIZE.into()) as u32;
        // SAFETY: the entry is aligned to 8 and has room for a header and `SIZE` bytes. The helper checks the source.
        let failed = unsafe {
            header.write(SocketRecord { len, copied: len, ..self.record });
            read_user(header.add(1).cast(), len, self.address as *const _) != 0
        };
        if failed {
            entry.discard(wake);
            return Err(Loss::UnreadableBuffer);
        }
        entry.submit(wake);
        Ok(len)
    }
}

/// The length of a call's one buffer, or else the address and the length of its `iovec` array.
#[inline(always)]
fn buffers_of(call: &Call, len: u32) -> (u64, [u64; 2]) {
    if call.signature.takes_message() {
        // `msg_iov` and `msg_iovlen`.
        (0, user_pair(call.args[1] + 16))
    } else if call.signature.takes_vector() {
        (0, [call.args[1], call.args[2]])
    } else {
        (len.into(), [call.args[1], 0])
    }
}

/// The first bytes of a call's first buffer, then zeros, and last how many they are. They are looked at in the kernel only.
#[derive(Clone, Copy)]
pub(super) struct Opening(pub [u8; 8]);

impl Opening {
    #[inline(never)]
    pub(super) fn of(call: &Call, len: u32) -> Self {
        let [address, room] = match buffers_of(call, len) {
            (0, [vectors, _]) => user_pair(vectors),
            (room, [address, _]) => [address, room],
        };
        let mut first = 0_u64;
        // Hidden from the compiler, so that the verifier sees the bound.
        let len = core::hint::black_box(room.min(len.into())).min(7);
        // SAFETY: `first` has room for eight bytes, and the helper checks the source.
        unsafe { read_user((&raw mut first).cast(), len as u32, address as *const _) };
        Self((first | len << 56).to_le_bytes())
    }

    /// Whether they start with `word`, as far as they go.
    #[inline(always)]
    pub(super) fn may_begin(self, word: [u8; 4]) -> bool {
        let first = u64::from_le_bytes(self.0);
        let len = (first >> 56).min(4);
        (first ^ u64::from(u32::from_le_bytes(word))) & ((1 << (8 * len)) - 1) == 0
    }
}

#[inline(always)]
fn user_pair(address: u64) -> [u64; 2] {
    // SAFETY: the helper checks the address.
    unsafe { bpf_probe_read_user(address as *const [u64; 2]) }.unwrap_or_default()
}

/// As a global function its loop is verified once, whatever paths lead to it.
///
/// # Safety
///
/// As for [`send_piece`].
#[unsafe(no_mangle)]
#[inline(never)]
pub unsafe extern "C" fn send_pieces(bytes: *mut Bytes) -> i32 {
    // SAFETY: by the contract above.
    let Some(bytes) = (unsafe { bytes.as_mut() }) else { return 0 };
    let mut pieces = 0;
    // SAFETY: a reference.
    while unsafe { send_piece(bytes) } != 0 {
        pieces += 1;
        if pieces == MAX_PIECES {
            ring::count(Loss::TooManyPieces);
            break;
        }
    }
    if bytes.left > 0 {
        bytes.send_length();
    }
    core::hint::black_box(0)
}

/// Sends one piece, and says whether to go on. As a global function it is verified once, not for each turn of the loop.
///
/// # Safety
///
/// `bytes` is null or valid; the verifier assumes that it may be null.
#[unsafe(no_mangle)]
#[inline(never)]
pub unsafe extern "C" fn send_piece(bytes: *mut Bytes) -> i32 {
    // SAFETY: by the contract above.
    let Some(bytes) = (unsafe { bytes.as_mut() }) else { return 0 };
    match bytes.send_piece() {
        Ok(()) => (bytes.left > 0).into(),
        Err(loss) => {
            ring::count(loss);
            0
        }
    }
}
