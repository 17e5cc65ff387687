//! The nine bytes before every frame.

pub(super) const LENGTH: usize = 9;

pub(super) const END_STREAM: u8 = 0x1;
pub(super) const ACK: u8 = 0x1;
pub(super) const END_HEADERS: u8 = 0x4;
pub(super) const PADDED: u8 = 0x8;
pub(super) const PRIORITY: u8 = 0x20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Data,
    Headers,
    Priority,
    Reset,
    Settings,
    PushPromise,
    Ping,
    GoAway,
    WindowUpdate,
    Continuation,
    /// ALTSVC, ORIGIN or PRIORITY_UPDATE.
    Extension,
    Unknown,
}

#[derive(Clone, Copy)]
pub(super) struct Header {
    pub(super) length: u32,
    pub(super) kind: Kind,
    flags: u8,
    pub(super) stream: u32,
}

impl Header {
    pub(super) fn parse(bytes: &[u8; LENGTH]) -> Self {
        let [high, middle, low, kind, flags, stream @ ..] = *bytes;
        let kind = match kind {
            0 => Kind::Data,
            1 => Kind::Headers,
            2 => Kind::Priority,
            3 => Kind::Reset,
            4 => Kind::Settings,
            5 => Kind::PushPromise,
            6 => Kind::Ping,
            7 => Kind::GoAway,
            8 => Kind::WindowUpdate,
            9 => Kind::Continuation,
            10 | 12 | 16 => Kind::Extension,
            _ => Kind::Unknown,
        };
        let stream = u32::from_be_bytes(stream) & (u32::MAX >> 1);
        Self { length: u32::from_be_bytes([0, high, middle, low]), kind, flags, stream }
    }

    pub(super) fn has(self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// Whether RFC 9113 lets a peer go on after it.
    pub(super) fn is_legal(self) -> bool {
        let Self { length, stream, .. } = self;
        match self.kind {
            Kind::Data | Kind::Headers | Kind::PushPromise => stream != 0 && length >= u32::from(self.has(PADDED)),
            Kind::Continuation | Kind::Priority => stream != 0,
            Kind::Reset => stream != 0 && length == 4,
            Kind::Settings => stream == 0 && length % 6 == 0 && (length == 0 || !self.has(ACK)),
            Kind::Ping => stream == 0 && length == 8,
            Kind::GoAway => stream == 0 && length >= 8,
            Kind::WindowUpdate => length == 4,
            Kind::Extension | Kind::Unknown => true,
        }
    }

    /// Whether peers send such frames. Much that is legal is more likely to be nine bytes of something else.
    pub(super) fn is_usual(self) -> bool {
        let (flags, lengths) = match self.kind {
            Kind::Data => (END_STREAM | PADDED, u32::from(!self.has(END_STREAM))..u32::MAX),
            Kind::Headers => (END_STREAM | END_HEADERS | PADDED | PRIORITY, 1..1 << 16),
            Kind::Continuation => (END_HEADERS, 0..1 << 16),
            Kind::Settings | Kind::Ping => (ACK, 0..1 << 8),
            Kind::Priority => (0, 5..6),
            Kind::Reset | Kind::GoAway | Kind::WindowUpdate | Kind::Extension => (0, 4..1 << 12),
            Kind::PushPromise | Kind::Unknown => return false,
        };
        let is_a_clients_stream = self.stream == 0 || self.stream % 2 == 1;
        self.is_legal() && self.flags & !flags == 0 && lengths.contains(&self.length) && is_a_clients_stream
    }
}
