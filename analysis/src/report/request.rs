//! A finished request. docs/definitions.md defines each figure; what is unknown is `None`.

use std::sync::Arc;
use std::time::Duration;

use strum::IntoStaticStr;

use super::{Series, Stall, Steps};
use crate::event::{Outcome, Parameters, RequestHead, Speculation};
use crate::{RequestId, Timestamp};

#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub id: RequestId,
    pub start: Timestamp,
    pub head: RequestHead,
    pub parameters: Parameters,
    pub series: Arc<Series>,
    pub response_id: Option<Arc<str>>,
    pub streamed: bool,
    pub http_status: Option<u16>,
    /// Absent where the call went on after this request.
    pub grpc_status: Option<u8>,
    pub outcome: Outcome,
    /// In the order of the choices.
    pub finish_reasons: Vec<Arc<str>>,

    pub socket_wait: Option<Duration>,
    pub ttft: Option<Duration>,
    pub time_to_first_answer: Option<Duration>,
    /// From the start to the last token, which ends the decode phase.
    pub time_to_last_token: Option<Duration>,
    /// Absent where the agent missed the end.
    pub duration: Option<Duration>,
    pub tpot: Option<Duration>,
    pub tbt: Option<GapSummary>,

    /// Those that the agent saw, which for an `incomplete` request may not be all.
    pub token_events: u64,
    pub input_tokens: Option<Count>,
    pub cached_input_tokens: Option<u64>,
    pub output_tokens: Option<Count>,
    pub reasoning_tokens: Option<u64>,
    pub speculation: Option<Speculation>,

    pub steps: Option<Steps>,
    /// The worst, in the order of their tokens.
    pub stalls: Vec<Stall>,
}

#[rustfmt::skip]
const GRPC_STATUSES: [&str; 17] = [
    "OK", "CANCELLED", "UNKNOWN", "INVALID_ARGUMENT", "DEADLINE_EXCEEDED", "NOT_FOUND", "ALREADY_EXISTS",
    "PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION", "ABORTED", "OUT_OF_RANGE", "UNIMPLEMENTED",
    "INTERNAL", "UNAVAILABLE", "DATA_LOSS", "UNAUTHENTICATED",
];

impl Request {
    pub fn grpc_status_name(&self) -> Option<&'static str> {
        GRPC_STATUSES.get(usize::from(self.grpc_status?)).copied()
    }

    pub fn decode_tokens_per_second(&self) -> Option<f64> {
        rate(1, self.tpot?)
    }

    pub fn total_tokens_per_second(&self) -> Option<f64> {
        // A reply that is written whole after its client left counts tokens that were made after the duration ended.
        if self.outcome == Outcome::Aborted && !self.streamed {
            return None;
        }
        rate(self.output_tokens?.tokens, self.duration?)
    }
}

fn rate(tokens: u64, time: Duration) -> Option<f64> {
    (!time.is_zero()).then(|| tokens as f64 / time.as_secs_f64())
}

/// A number of tokens, and how it is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Count {
    pub tokens: u64,
    pub source: CountSource,
}

/// Best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum CountSource {
    /// By the server.
    Reported,
    /// By the model's tokenizer, from the text on the wire.
    Tokenizer,
    /// One token for each token event: an estimate.
    Events,
}

/// The times between a request's tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GapSummary {
    /// How the number of tokens in each event is known.
    pub source: CountSource,
    pub count: u64,
    pub mean: Duration,
    pub p50: Duration,
    pub p99: Duration,
    pub max: Duration,
}
