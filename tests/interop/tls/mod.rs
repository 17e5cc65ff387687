//! Servers that end TLS themselves.

pub(crate) mod scene;
mod streams;
mod unread;
