//! The simulated device. Work is given its start and end as it is submitted, so nothing has to run.

use std::collections::BTreeMap;
use std::sync::{LazyLock, Mutex, MutexGuard};

use crate::link::{Hooks, Kind, Work, now, require};

/// A stream, event or graph. Its low bits are its id in CUPTI's records.
pub(crate) type Handle = u64;

const FIRST_HANDLE: Handle = 0x5500_0000_0010;
const NULL_STREAM_ID: u32 = 7;

#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub(crate) kind: Kind,
    pub(crate) bytes: u64,
    pub(crate) graph: Handle,
    pub(crate) nanos: u64,
}

#[derive(Default)]
struct Stream {
    busy_until: u64,
    captured: Option<Vec<Request>>,
}

pub(crate) struct Device {
    last_handle: Handle,
    streams: BTreeMap<Handle, Stream>,
    events: BTreeMap<Handle, u64>,
    graphs: BTreeMap<Handle, Vec<Request>>,
}

pub(crate) fn device() -> MutexGuard<'static, Device> {
    static DEVICE: LazyLock<Mutex<Device>> = LazyLock::new(|| {
        let streams = BTreeMap::from([(0, Stream::default())]);
        Mutex::new(Device { last_handle: FIRST_HANDLE, streams, events: BTreeMap::new(), graphs: BTreeMap::new() })
    });
    DEVICE.lock().expect("a panic here aborts")
}

impl Device {
    pub(crate) fn create_stream(&mut self) -> Handle {
        let handle = self.new_handle();
        self.streams.insert(handle, Stream::default());
        handle
    }

    pub(crate) fn create_event(&mut self) -> Handle {
        let handle = self.new_handle();
        self.events.insert(handle, 0);
        handle
    }

    /// `None` if the work was captured instead.
    pub(crate) fn submit(
        &mut self,
        request: Request,
        stream: Handle,
        correlation: u32,
        hooks: Option<&Hooks>,
    ) -> Option<Work> {
        let Request { kind, bytes, graph, nanos } = request;
        if let Some(captured) = &mut self.stream(stream).captured {
            require(kind != Kind::Graph, "a graph launch during a capture");
            captured.push(request);
            return None;
        }

        hooks.inspect(|hooks| (hooks.prepare)(kind, false));
        let start = now().max(self.stream(stream).busy_until);
        self.stream(stream).busy_until = start + nanos;
        let stream = if stream == 0 { NULL_STREAM_ID } else { stream as u32 };
        let work = Work { kind, correlation, stream, graph: graph as u32, bytes, start, end: start + nanos };
        hooks.inspect(|hooks| (hooks.work)(&work));

        if kind == Kind::Graph {
            let nodes = self.graphs.get(&graph).expect("misuse of CUDA: an unknown graph");
            let boundary = |index| start + nanos * index / nodes.len() as u64;
            for (index, &Request { kind, bytes, .. }) in (0..).zip(nodes) {
                hooks.inspect(|hooks| {
                    (hooks.prepare)(kind, true);
                    (hooks.work)(&Work { kind, bytes, start: boundary(index), end: boundary(index + 1), ..work });
                });
            }
        }
        Some(work)
    }

    pub(crate) fn record(&mut self, event: Handle, stream: Handle) {
        *self.event(event) = self.stream(stream).busy_until;
    }

    pub(crate) fn hold_until(&mut self, stream: Handle, event: Handle) {
        let happens = *self.event(event);
        let stream = self.stream(stream);
        stream.busy_until = stream.busy_until.max(happens);
    }

    /// When the event happens.
    pub(crate) fn event(&mut self, event: Handle) -> &mut u64 {
        self.events.get_mut(&event).expect("misuse of CUDA: an unknown event")
    }

    pub(crate) fn stream_end(&mut self, stream: Handle) -> u64 {
        require(self.stream(stream).captured.is_none(), "a wait on a stream that is capturing");
        self.stream(stream).busy_until
    }

    pub(crate) fn end(&self) -> u64 {
        self.streams.values().map(|stream| stream.busy_until).max().unwrap_or(0)
    }

    pub(crate) fn begin_capture(&mut self, stream: Handle) {
        require(self.stream(stream).captured.replace(Vec::new()).is_none(), "a capture within a capture");
    }

    pub(crate) fn end_capture(&mut self, stream: Handle) -> Handle {
        let nodes = self.stream(stream).captured.take().expect("misuse of CUDA: the stream is not capturing");
        let handle = self.new_handle();
        self.graphs.insert(handle, nodes);
        handle
    }

    fn stream(&mut self, stream: Handle) -> &mut Stream {
        self.streams.get_mut(&stream).expect("misuse of CUDA: an unknown stream")
    }

    fn new_handle(&mut self) -> Handle {
        self.last_handle += 0x10;
        self.last_handle
    }
}
