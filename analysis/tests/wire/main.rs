//! Socket bytes in, finished requests out, on a virtual clock.

mod captures;
mod probe;
