//! What the server reads.

use super::{Connection, Footing, Pending, is_binary};
use crate::Timestamp;
use crate::socket::Segment;
use crate::wire::Fault;
use crate::wire::exchange::{Exchange, Origin};
use crate::wire::http1::{Head, Piece, Reader, Side};
use crate::wire::outbox::Outbox;

/// Requests on one connection whose responses have not ended.
const MAX_PIPELINED: usize = 64;
/// How much unexplained text is let pass, waiting for the server's reply, before the connection is muted.
const MAX_DOUBTFUL: u64 = 64 << 10;

impl Connection {
    pub(super) fn handle_read(&mut self, segment: Segment<'_>, origin: Origin, outbox: &mut Outbox) {
        let expected = self.received.replace(segment.position.wrapping_add(segment.len));
        if let Some(expected) = expected.filter(|expected| *expected != segment.position) {
            self.miss_reads(segment.position.wrapping_sub(expected), self.may_jump, origin.read, outbox);
            // If the probes woke for this read, they need telling again.
            self.wants_mute |= self.requests.is_none();
        }

        // What began in an earlier read may fail in this one, which then gets a chance of its own.
        let began_here = self.requests.as_ref().is_some_and(Reader::is_between_messages);
        self.read_requests(segment.bytes, origin, outbox);
        if self.requests.is_none()
            && self.footing != Footing::Overrun
            && !began_here
            && Side::resumes_requests(segment.bytes)
        {
            self.requests = Some(Reader::new(Side::Requests));
            self.read_requests(segment.bytes, origin, outbox);
        }

        let uncopied = segment.len.saturating_sub(segment.bytes.len() as u64);
        if uncopied > 0 {
            self.miss_reads(uncopied, false, origin.read, outbox);
        }
        if let Footing::Doubtful(length) = &mut self.footing {
            *length = length.saturating_add(segment.len);
            if is_binary(segment.bytes) || *length > MAX_DOUBTFUL {
                self.settle_doubt(Fault::NotHttp, outbox);
            }
        }
    }

    fn read_requests(&mut self, bytes: &[u8], origin: Origin, outbox: &mut Outbox) {
        let Err(fault) = self.try_read_requests(bytes, origin, outbox) else { return };
        self.has_met_a_request |= fault != Fault::NotHttp;
        match (fault, self.footing) {
            (Fault::NotHttp, Footing::New) => self.footing = Footing::Doubtful(0),
            (Fault::NotHttp, Footing::Doubtful(_) | Footing::Lost) => {}
            _ => outbox.fault(fault),
        }
        self.lose_requests(origin.read, outbox);
    }

    fn try_read_requests(&mut self, segment: &[u8], origin: Origin, outbox: &mut Outbox) -> Result<(), Fault> {
        let mut bytes = segment;
        while let Some(requests) = &mut self.requests {
            if requests.is_between_messages() {
                // Clients may put an empty line between requests.
                while let [b'\r' | b'\n', rest @ ..] = bytes {
                    bytes = rest;
                }
                if bytes.is_empty() {
                    break;
                }
                let arrived = origin.arrived.filter(|_| bytes.len() == segment.len());
                self.origin = Some(Origin { arrived, ..origin });
            }
            match (requests.next(&mut bytes)?, self.asking()) {
                (None, _) => break,
                (Some(Piece::Head(head)), _) => self.begin_request(&head, outbox)?,
                (Some(Piece::Body(body)), Some(exchange)) => exchange.read_request_body(body, outbox),
                (Some(Piece::End), Some(exchange)) => exchange.end_request_body(origin.read, outbox),
                (Some(Piece::Body(_) | Piece::End), None) => {}
            }
        }
        Ok(())
    }

    fn begin_request(&mut self, head: &Head, outbox: &mut Outbox) -> Result<(), Fault> {
        let (method, length, facts) = head.request()?;
        if matches!(self.footing, Footing::Doubtful(_) | Footing::Lost) {
            self.settle_doubt(Fault::NotHttp, outbox);
            self.miss_responses(Fault::BytesLost, outbox);
            self.responses = Some(Reader::new(Side::Responses));
            self.may_jump = true;
        }
        if self.pending.len() == MAX_PIPELINED {
            self.footing = Footing::Overrun;
            return Err(Fault::LimitExceeded);
        }
        (self.footing, self.has_met_a_request) = (Footing::Firm, true);
        self.requests.insert(Reader::new(Side::Requests)).expect_body(length);

        let mut exchange = facts.zip(self.origin).and_then(|(facts, origin)| Exchange::start(origin, facts, outbox));
        if let (Some(exchange), Some(at)) = (&mut exchange, self.client_shutdown) {
            exchange.note_client_shutdown(at, outbox);
        }
        // An upload is muted at once. Other requests wait for their response's head, without which a pipelined
        // request could be given that response.
        self.wants_mute = exchange.is_none() && !length.is_empty();
        self.pending.push_back(Pending { method, exchange });
        Ok(())
    }

    /// The exchange that a request body belongs to.
    fn asking(&mut self) -> Option<&mut Exchange> {
        self.pending.back_mut()?.exchange.as_deref_mut()
    }

    fn miss_reads(&mut self, unseen: u64, is_expected: bool, at: Timestamp, outbox: &mut Outbox) {
        let Some(requests) = &mut self.requests else { return };
        let was_in_body = requests.is_in_body();
        if requests.skip(unseen) {
            if let Some(exchange) = self.asking() {
                exchange.miss_request_body(at, outbox);
            }
            return;
        }
        if !was_in_body && !is_expected {
            outbox.fault(Fault::BytesLost);
        }
        self.lose_requests(at, outbox);
    }

    /// The responses to the requests that were seen can still be followed.
    pub(super) fn lose_requests(&mut self, at: Timestamp, outbox: &mut Outbox) {
        if let Some(exchange) = self.asking() {
            exchange.miss_request_body(at, outbox);
        }
        self.requests = None;
        if self.pending.is_empty() {
            self.responses = None;
        }
        self.lose_footing();
    }
}
