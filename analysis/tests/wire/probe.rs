//! Stands where the probes do: feeds socket events through `Wire` and `Analyzer`, and keeps all that comes out.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::time::{Duration, UNIX_EPOCH};

use tokenprobe_analysis::event::{Counting, RequestEvent, RequestEventKind};
use tokenprobe_analysis::report::Request;
use tokenprobe_analysis::socket::{Closure, Segment, SocketEvent, SocketEventKind};
use tokenprobe_analysis::tap::{Text, TextFilter};
use tokenprobe_analysis::{Analyzer, ConnectionId, Event, Fault, Pid, Report, RequestId, Timestamp, Wire, WireOutput};

/// The wall clock when the virtual one reads zero.
pub(crate) const WALL_AT_ZERO: Duration = Duration::from_secs(1_800_000_000);

/// Times are in milliseconds.
pub(crate) struct Probe {
    wire: Wire,
    analyzer: Option<Analyzer>,
    now: Timestamp,
    latest: HashMap<RequestId, Timestamp>,
    pub(crate) pid: Pid,
    pub(crate) connection: ConnectionId,
    pub(crate) received: u64,
    pub(crate) sent: u64,
    pub(crate) events: Vec<RequestEvent>,
    pub(crate) requests: Vec<Request>,
    pub(crate) ttfts: Vec<Duration>,
    pub(crate) gaps: Vec<(Duration, u32)>,
    pub(crate) faults: Vec<Fault>,
    pub(crate) mutes: Vec<u64>,
    pub(crate) texts: Vec<Text>,
}

impl Probe {
    pub(crate) fn new() -> Self {
        let mut probe = Self {
            wire: Wire::new(7),
            analyzer: Some(Analyzer::default()),
            now: Timestamp::default(),
            latest: HashMap::new(),
            pid: Pid(42),
            connection: ConnectionId(0),
            received: 0,
            sent: 0,
            events: Vec::new(),
            requests: Vec::new(),
            ttfts: Vec::new(),
            gaps: Vec::new(),
            faults: Vec::new(),
            mutes: Vec::new(),
            texts: Vec::new(),
        };
        probe.tick().open();
        probe
    }

    pub(crate) fn without_analyzer() -> Self {
        Self { analyzer: None, ..Self::new() }
    }

    pub(crate) fn tapped(filter: impl TextFilter + 'static) -> Self {
        let mut probe = Self::new();
        probe.wire.tap(Box::new(filter));
        probe
    }

    /// Tells what a tokenizer found for the latest request, as the agent does.
    pub(crate) fn count(&mut self, counting: Counting) -> &mut Self {
        let RequestEvent { id, at, .. } = *self.events.last().unwrap();
        self.analyze(RequestEvent { id, at, kind: RequestEventKind::Counting(counting) });
        self.collect()
    }

    pub(crate) fn live_output_tokens(&self) -> u64 {
        self.analyzer.iter().flat_map(Analyzer::live_requests).map(|request| request.output_tokens).sum()
    }

    /// Goes on with a new connection.
    pub(crate) fn open(&mut self) -> &mut Self {
        self.connection.0 += 1;
        (self.received, self.sent) = (3_000_000_000, 1_000_000);
        self.tell(SocketEventKind::Opened { server_address: Ipv4Addr::LOCALHOST.into() })
    }

    pub(crate) fn at(&mut self, millis: impl Into<f64>) -> &mut Self {
        self.now = timestamp(millis);
        self
    }

    pub(crate) fn tick(&mut self) -> &mut Self {
        self.wire.handle_tick(self.now, UNIX_EPOCH + WALL_AT_ZERO + self.now.since(Timestamp::default()));
        self.collect()
    }

    /// Lets the analyzer settle the steps that it holds tokens for.
    pub(crate) fn tick_analyzer(&mut self) -> &mut Self {
        self.analyzer.iter_mut().for_each(|analyzer| analyzer.handle_event(&Event::Tick(self.now)));
        self.collect()
    }

    pub(crate) fn read(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.read_part(bytes.as_ref(), bytes.as_ref().len(), None)
    }

    /// A read of `len` bytes, of which only the first were copied.
    pub(crate) fn read_part(&mut self, bytes: &[u8], len: usize, arrived: Option<f64>) -> &mut Self {
        let segment = Segment { position: self.received, len: len as u64, bytes };
        self.received += segment.len;
        self.tell(SocketEventKind::Received { segment, arrived: arrived.map(timestamp) })
    }

    pub(crate) fn write(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.write_part(bytes.as_ref(), bytes.as_ref().len())
    }

    pub(crate) fn write_part(&mut self, bytes: &[u8], len: usize) -> &mut Self {
        let segment = Segment { position: self.sent, len: len as u64, bytes };
        self.sent += segment.len;
        self.tell(SocketEventKind::Sent(segment))
    }

    pub(crate) fn miss_read(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.received += bytes.as_ref().len() as u64;
        self
    }

    pub(crate) fn miss_write(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.sent += bytes.as_ref().len() as u64;
        self
    }

    pub(crate) fn client_shutdown(&mut self) -> &mut Self {
        self.tell(SocketEventKind::ClientShutdown)
    }

    pub(crate) fn server_shutdown(&mut self) -> &mut Self {
        self.tell(SocketEventKind::ServerShutdown)
    }

    pub(crate) fn reset(&mut self, acknowledged: u64) -> &mut Self {
        self.tell(SocketEventKind::Closed(Closure::ByClient { acknowledged }))
    }

    /// The client closes, and then the server.
    pub(crate) fn close(&mut self) -> &mut Self {
        self.client_shutdown().server_shutdown().tell(SocketEventKind::Closed(Closure::ByServer))
    }

    pub(crate) fn stop(&mut self) -> &mut Self {
        self.wire.finish();
        self.collect()
    }

    pub(crate) fn tell(&mut self, kind: SocketEventKind<'_>) -> &mut Self {
        let event = SocketEvent { connection: self.connection, at: self.now, pid: self.pid, server_port: 8000, kind };
        self.wire.handle_socket(event);
        self.collect()
    }

    /// Whether every request that started has ended.
    pub(crate) fn is_idle(&self) -> bool {
        self.latest.is_empty()
    }

    /// The one request that has ended.
    #[track_caller]
    pub(crate) fn request(&self) -> &Request {
        assert_eq!(self.requests.len(), 1, "{:#?}", self.requests);
        &self.requests[0]
    }

    fn collect(&mut self) -> &mut Self {
        while let Some(output) = self.wire.poll_output() {
            match output {
                WireOutput::Request(event) => self.analyze(event),
                WireOutput::Text(_, text) => self.texts.push(text),
                WireOutput::Mute { received, .. } => self.mutes.push(received),
                WireOutput::Fault(fault) => self.faults.push(fault),
            }
        }
        while let Some(report) = self.analyzer.as_mut().and_then(Analyzer::poll_report) {
            match report {
                Report::FirstToken { ttft, .. } => self.ttfts.push(ttft),
                Report::Gap { gap, tokens, .. } => self.gaps.push((gap, tokens)),
                Report::Request(request) => self.requests.push(*request),
                Report::Step(_) => {}
            }
        }
        self
    }

    /// Holds every test to the order that `RequestEvent` promises.
    fn analyze(&mut self, event: RequestEvent) {
        let before = self.latest.insert(event.id, event.at);
        assert_eq!(before.is_none(), matches!(event.kind, RequestEventKind::Started(_)), "{event:?}");
        assert!(before <= Some(event.at), "{event:?} lies before {before:?}");
        if matches!(event.kind, RequestEventKind::Ended(_)) {
            self.latest.remove(&event.id);
        }
        if let Some(analyzer) = &mut self.analyzer {
            analyzer.handle_event(&Event::Request(event.clone()));
            // A finished request may wait for its steps, of which these tests say nothing.
            if self.latest.is_empty() {
                analyzer.finish();
            }
        }
        self.events.push(event);
    }
}

fn timestamp(millis: impl Into<f64>) -> Timestamp {
    Timestamp::from_nanos((millis.into() * 1e6).round() as u64)
}

/// To the microsecond.
pub(crate) fn millis(duration: impl Into<Option<Duration>>) -> Option<f64> {
    duration.into().map(|duration| (duration.as_secs_f64() * 1e6).round() / 1e3)
}
