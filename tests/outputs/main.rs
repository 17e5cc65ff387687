//! Every output, seen from outside: the real binary replays made-up recordings, so none of this needs root.

mod collector;
mod json;
mod metrics;
mod otlp;
mod recording;
mod replay;
mod script;
mod spans;
mod steps;
mod terminal;
