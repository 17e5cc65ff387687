//! Where in a process the plaintext of its TLS can be seen, and what to say when that is nowhere.

mod go;
mod pclntab;

use std::fmt;

use anyhow::Result;
use aya::programs::uprobe::UProbeLink;
use tokenprobe_abi::maps::SslFunction;
use tokenprobe_analysis::Pid;

use super::Library;
use crate::probes::{Probes, Uprobe};

/// Looked into as soon as a process listens, beside its executable. Its other libraries can be hundreds, and are looked
/// into only once TLS has gone unread.
const LIKELY_NAMES: &[&str] = &["libssl", "libboringssl", "_ssl.", "cygrpc."];

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum TlsMode {
    /// Probe OpenSSL, BoringSSL and Go's crypto/tls in the selected processes that listen
    Auto,
    /// Attach no TLS probe; connections that go unread are still counted
    Off,
}

/// Why the plaintext of a connection went unseen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Unread {
    SwitchedOff,
    NoSymbols,
    NotAttached,
    NotPaired,
}

impl fmt::Display for Unread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::SwitchedOff => "--tls is off",
            Self::NoSymbols => {
                "it has no OpenSSL, BoringSSL or Go crypto/tls that can be found, as with rustls or a stripped static \
                 build: use a build with symbols, or end TLS in a proxy in front of it"
            }
            Self::NotAttached => "its TLS library could not be probed, for the reason that was logged",
            Self::NotPaired => {
                "the connection began before the probes were in place, its handshake failed, or it is served by another \
                 library than the one that is probed, such as rustls"
            }
        })
    }
}

/// The places to probe in one file.
pub(crate) struct Hooks {
    pub(crate) library: &'static str,
    /// In the order to attach them: a call's end before its entry, so that none is entered and never left.
    places: Vec<(Uprobe, u64, u64)>,
}

impl Hooks {
    /// Go's come first: a Go program that links OpenSSL for some other purpose still serves with its own.
    pub(crate) fn find(file: &Library) -> Result<Option<Self>> {
        let go = go::places(file)?;
        let (library, places) =
            if go.is_empty() { ("OpenSSL's API", ssl_places(file)?) } else { ("Go's crypto/tls", go) };
        Ok((!places.is_empty()).then_some(Self { library, places }))
    }

    pub(super) fn has_return_probes(&self) -> bool {
        self.places.iter().any(|(uprobe, ..)| matches!(uprobe, Uprobe::SslReturned))
    }

    pub(super) fn attach(&self, probes: &mut Probes, pid: Pid, file: &Library) -> Result<Vec<UProbeLink>> {
        let attach = |&(uprobe, offset, cookie)| probes.attach_uprobe(uprobe, pid, &file.file(), offset, cookie);
        self.places.iter().map(attach).collect()
    }
}

pub(super) fn is_likely(file: &Library) -> bool {
    file.is_called(LIKELY_NAMES) || file.is_executable()
}

fn ssl_places(file: &Library) -> Result<Vec<(Uprobe, u64, u64)>> {
    if !file.mentions("SSL_do_handshake")? {
        return Ok(Vec::new());
    }
    let mut functions = Vec::from_iter(file.functions(|name| {
        Some(match name {
            "SSL_do_handshake" => SslFunction::HANDSHAKE,
            "SSL_read" => SslFunction::READ,
            "SSL_read_ex" => SslFunction::READ_EX,
            "SSL_write" => SslFunction::WRITE,
            "SSL_write_ex" => SslFunction::WRITE_EX,
            "SSL_free" => SslFunction::FREE,
            _ => return None,
        })
    })?);
    // Reads and the handshake pair a stream, and go last so that none of its writes is then missed.
    functions.sort_by_key(|(_, function)| *function != SslFunction::FREE && !function.writes());
    let places = functions.into_iter().flat_map(|(offset, function)| {
        let returned = (function != SslFunction::FREE).then_some(Uprobe::SslReturned);
        returned.into_iter().chain([Uprobe::SslEntered]).map(move |uprobe| (uprobe, offset, function.0))
    });
    Ok(places.collect())
}
