//! Socket bytes in, finished requests out, on a virtual clock.

mod captures;
mod endings;
mod event_streams;
mod http;
mod limits;
mod losses;
mod memory;
mod numbers;
mod probe;
mod properties;
mod secrets;
mod tokenizer;
mod traffic;
