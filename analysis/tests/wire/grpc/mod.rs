//! Triton's and KServe's gRPC.

mod calls;
mod messages;
mod tensors;
mod troubles;

use self::messages::STREAM_INFER;
use crate::http2::peers::{END_STREAM, Peers};
use crate::probe::Probe;

/// A `ModelStreamInfer` on stream 1, whose head the server has written.
fn streaming() -> (Probe, Peers) {
    let (mut probe, mut peers) = Peers::connected();
    probe.read(peers.post_head(1, STREAM_INFER)).write(peers.head(1, "application/grpc"));
    (probe, peers)
}

impl Peers {
    fn trailers(&mut self, stream: u32, status: &str) -> Vec<u8> {
        let fields = [("grpc-status", status), ("grpc-message", "hunter2")];
        self.server.headers(stream, END_STREAM, &fields[..if status == "0" { 1 } else { 2 }])
    }
}

impl Probe {
    /// One request on stream 1 that starts at this time, with tokens 10 and 30 ms later.
    fn infer_at(&mut self, start: u32, id: &str, is_marked: bool) -> &mut Self {
        use messages::Message;
        self.at(start).read(Message::request(id).on(1)).at(start + 10).write(Message::token(id, false).on(1));
        self.at(start + 30).write(Message::token(id, is_marked).on(1))
    }
}

const RIGHT: crate::http2::Figures = ("ok", Some(2), [Some(10.0), Some(20.0), Some(30.0)]);
