//! What the CUPTI shim and the agent say to each other over a Unix stream socket.
//!
//! The shim sends a [`Hello`]. An agent that wants the process answers with the one byte [`WELCOME`], and any other
//! agent hangs up. From then on the shim sends [`Record`]s and the agent says nothing. Both ends are on one machine,
//! so numbers are in its byte order.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, transmute};

pub const LIBRARY: &str = "libtokenprobe_cupti.so";
pub const DEFAULT_SOCKET: &str = "/run/tokenprobe/shim.sock";

pub const MAGIC: [u8; 4] = *b"TKPS";
/// Raised by any change that an older agent would misread. A shim lives as long as its server, and so meets newer agents.
pub const VERSION: u32 = 1;
pub const WELCOME: u8 = b'W';

/// The same in every version of the protocol, so that any agent can tell which one a shim speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Hello {
    pub magic: [u8; 4],
    pub version: u32,
    /// Nanoseconds by which a time namespace puts the shim's `CLOCK_MONOTONIC` ahead of the host's.
    pub clock_offset: i64,
}

impl Hello {
    pub const fn new(clock_offset: i64) -> Self {
        Self { magic: MAGIC, version: VERSION, clock_offset }
    }
}

/// What a [`Record`] says. Times are nanoseconds of the shim's `CLOCK_MONOTONIC`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// The first message of a shim that traces.
    Tracing { times_kernels: bool, cupti_version: u32 },
    /// The last message: the shim will not trace for as long as its process lives.
    Passive(Passive),
    /// Work ran on the GPU with this UUID.
    Device([u8; 16]),
    /// The host asked for a graph launch, or for a copy that may be to the host.
    Submitted { correlation: u32, at: u64 },
    /// The host launched a kernel that will get no [`Message::Ran`], as at the light level.
    KernelSubmitted { correlation: u32, at: u64 },
    /// Work on the device. Both times are zero if CUPTI could not take them.
    Ran { work: Work, correlation: u32, stream: u32, start: u64, end: u64 },
    /// This many records were lost since the last `Flushed`.
    Dropped(u64),
    /// All work that ended before this time has been sent or counted as dropped. Comes every flush period.
    Flushed(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    Graph {
        id: u32,
    },
    /// A kernel, a memset, or a copy to or within the device.
    Kernel,
    CopyToHost {
        bytes: u64,
    },
}

/// Why a shim does not trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Passive {
    UnknownLevel,
    CuptiMissing,
    /// The library lacks a function that the shim calls.
    CuptiIncomplete,
    CuptiVersion(u32),
    /// Another profiler had subscribed first.
    Held,
    /// A call returned this `CUptiResult`.
    CuptiFailed(u32),
    /// CUPTI has shut down.
    CuptiFatal,
    /// Another profiler replaced the shim's buffer callbacks.
    TakenOver,
    /// CUPTI held on to the whole buffer pool.
    BuffersExhausted,
    Panicked,
    /// Flushing took most of a core.
    TooCostly,
}

/// A [`Message`] on the wire. All have one size, so there is no length for the agent to distrust.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Record {
    kind: u64,
    small: [u32; 2],
    large: [u64; 3],
}

const TRACING: u64 = 1;
const PASSIVE: u64 = 2;
const DEVICE: u64 = 3;
const SUBMITTED: u64 = 4;
const KERNEL_SUBMITTED: u64 = 5;
const GRAPH: u64 = 6;
const KERNEL: u64 = 7;
const COPY_TO_HOST: u64 = 8;
const DROPPED: u64 = 9;
const FLUSHED: u64 = 10;

impl From<Message> for Record {
    fn from(message: Message) -> Self {
        let (kind, small, large) = match message {
            Message::Tracing { times_kernels, cupti_version } => {
                (TRACING, [times_kernels.into(), cupti_version], [0; 3])
            }
            Message::Passive(reason) => (PASSIVE, reason.encode(), [0; 3]),
            Message::Device(uuid) => {
                let [first, second]: [u64; 2] = transmute!(uuid);
                (DEVICE, [0; 2], [first, second, 0])
            }
            Message::Submitted { correlation, at } => (SUBMITTED, [correlation, 0], [at, 0, 0]),
            Message::KernelSubmitted { correlation, at } => (KERNEL_SUBMITTED, [correlation, 0], [at, 0, 0]),
            Message::Ran { work, correlation, stream, start, end } => {
                let (kind, detail) = match work {
                    Work::Graph { id } => (GRAPH, id.into()),
                    Work::Kernel => (KERNEL, 0),
                    Work::CopyToHost { bytes } => (COPY_TO_HOST, bytes),
                };
                (kind, [correlation, stream], [start, end, detail])
            }
            Message::Dropped(records) => (DROPPED, [0; 2], [records, 0, 0]),
            Message::Flushed(through) => (FLUSHED, [0; 2], [through, 0, 0]),
        };
        Self { kind, small, large }
    }
}

impl Record {
    /// `None` if no shim of this version would have sent it.
    pub fn message(self) -> Option<Message> {
        let Self { kind, small, large: [first, second, detail] } = self;
        let ran = |work| Message::Ran { work, correlation: small[0], stream: small[1], start: first, end: second };
        Some(match kind {
            TRACING => Message::Tracing { times_kernels: small[0] != 0, cupti_version: small[1] },
            PASSIVE => Message::Passive(Passive::decode(small)?),
            DEVICE => Message::Device(transmute!([first, second])),
            SUBMITTED => Message::Submitted { correlation: small[0], at: first },
            KERNEL_SUBMITTED => Message::KernelSubmitted { correlation: small[0], at: first },
            GRAPH => ran(Work::Graph { id: detail.try_into().ok()? }),
            KERNEL => ran(Work::Kernel),
            COPY_TO_HOST => ran(Work::CopyToHost { bytes: detail }),
            DROPPED => Message::Dropped(first),
            FLUSHED => Message::Flushed(first),
            _ => return None,
        })
    }
}

impl Passive {
    /// A reason, which is never zero, and its detail.
    pub const fn encode(self) -> [u32; 2] {
        match self {
            Self::UnknownLevel => [1, 0],
            Self::CuptiMissing => [2, 0],
            Self::CuptiIncomplete => [3, 0],
            Self::CuptiVersion(version) => [4, version],
            Self::Held => [5, 0],
            Self::CuptiFailed(result) => [6, result],
            Self::CuptiFatal => [7, 0],
            Self::TakenOver => [8, 0],
            Self::BuffersExhausted => [9, 0],
            Self::Panicked => [10, 0],
            Self::TooCostly => [11, 0],
        }
    }

    pub const fn decode([reason, detail]: [u32; 2]) -> Option<Self> {
        Some(match reason {
            1 => Self::UnknownLevel,
            2 => Self::CuptiMissing,
            3 => Self::CuptiIncomplete,
            4 => Self::CuptiVersion(detail),
            5 => Self::Held,
            6 => Self::CuptiFailed(detail),
            7 => Self::CuptiFatal,
            8 => Self::TakenOver,
            9 => Self::BuffersExhausted,
            10 => Self::Panicked,
            11 => Self::TooCostly,
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Shims that are running now send these words. To change a line here is to raise [`VERSION`].
    #[test]
    fn version_1_keeps_its_encoding() {
        let ran = |work| Message::Ran { work, correlation: 11, stream: 12, start: 13, end: 14 };
        let uuid = u64::from_ne_bytes([7; 8]);
        let cases = [
            (Message::Tracing { times_kernels: true, cupti_version: 26 }, 1, [1, 26], [0; 3]),
            (Message::Passive(Passive::CuptiVersion(22)), 2, [4, 22], [0; 3]),
            (Message::Device([7; 16]), 3, [0; 2], [uuid, uuid, 0]),
            (Message::Submitted { correlation: 11, at: 13 }, 4, [11, 0], [13, 0, 0]),
            (Message::KernelSubmitted { correlation: 11, at: 13 }, 5, [11, 0], [13, 0, 0]),
            (ran(Work::Graph { id: 15 }), 6, [11, 12], [13, 14, 15]),
            (ran(Work::Kernel), 7, [11, 12], [13, 14, 0]),
            (ran(Work::CopyToHost { bytes: 15 }), 8, [11, 12], [13, 14, 15]),
            (Message::Dropped(15), 9, [0; 2], [15, 0, 0]),
            (Message::Flushed(13), 10, [0; 2], [13, 0, 0]),
        ];
        for (message, kind, small, large) in cases {
            assert_eq!(Record::from(message), Record { kind, small, large });
            assert_eq!(Record::from(message).message(), Some(message));
        }
        assert_eq!((VERSION, size_of::<Hello>(), size_of::<Record>()), (1, 16, 40));
    }

    #[test]
    fn every_passive_reason_survives_the_wire() {
        for reason in 1..=11 {
            assert_eq!(Passive::decode([reason, 0]).map(Passive::encode), Some([reason, 0]));
        }
        assert_eq!(Passive::decode([0, 0]), None);
    }
}
