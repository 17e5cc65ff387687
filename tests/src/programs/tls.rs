//! Small servers that end TLS with real libraries. Their sources are in tests/interop/tls/servers.

use std::env::consts::ARCH;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::tethered;
use crate::install::{cached, conda_forge, debian, on_path, pypi, run};

const ASGI: &str = include_str!("../../interop/tls/servers/asgi.py");
const C: &str = include_str!("../../interop/tls/servers/server.c");
const GO: &str = include_str!("../../interop/tls/servers/server.go");

/// Each takes a port, a certificate and a key as its arguments.
#[derive(Clone, Copy, Debug)]
pub enum TlsServer {
    Uvloop,
    Asyncio,
    /// Stripped, and one of them also position-independent and with C code ahead of Go's.
    Go,
    GoWithC,
    BoringSsl,
    StaticOpenSsl,
    StrippedOpenSsl,
}

impl TlsServer {
    pub const ALL: [Self; 7] = [
        Self::Uvloop,
        Self::Asyncio,
        Self::Go,
        Self::GoWithC,
        Self::BoringSsl,
        Self::StaticOpenSsl,
        Self::StrippedOpenSsl,
    ];

    /// Installs or builds it, and gives the command that starts it.
    pub fn command(self) -> Result<Command> {
        let program = match self {
            Self::Uvloop => return uvicorn("uvloop"),
            Self::Asyncio => return uvicorn("asyncio"),
            Self::Go => go()?.join("pure"),
            Self::GoWithC => go()?.join("with-c"),
            Self::BoringSsl => c()?.join("boringssl"),
            Self::StaticOpenSsl => c()?.join("static"),
            Self::StrippedOpenSsl => c()?.join("stripped"),
        };
        Ok(tethered(None, program))
    }
}

fn uvicorn(event_loop: &str) -> Result<Command> {
    let packages = pypi("uvicorn", &["uvicorn==0.58.0", "uvloop==0.24.0", "httptools==0.9.0"])?;
    let mut command = tethered(None, "python3");
    command.args(["-c", ASGI, event_loop]).env("PYTHONPATH", packages);
    Ok(command)
}

fn go() -> Result<PathBuf> {
    let go = match on_path("go") {
        Some(go) => go,
        None => conda_forge("go", &["go-nocgo"])?.join("bin/go"),
    };
    built("go-tls-server", "server.go", GO, |dir| {
        let build = |args: &[&str]| {
            run(Command::new(&go).arg("build").args(args).arg("server.go").env("CGO_ENABLED", "1").current_dir(dir))
        };
        build(&["-o", "pure", "-ldflags=-s -w"])?;
        build(&["-o", "with-c", "-ldflags=-s -w -linkmode=external", "-buildmode=pie"])
    })
}

fn c() -> Result<PathBuf> {
    let unpacked = debian("tls-libraries", &["libssl-dev", "android-libboringssl"])?;
    let libraries = unpacked.join(format!("usr/lib/{ARCH}-linux-gnu"));
    built("c-tls-server", "server.c", C, |dir| {
        let build = |args: &[&str], files: [&str; 2]| {
            let mut cc = Command::new("cc");
            cc.args(["-O2", "-pthread", "-Wl,--no-as-needed", "server.c"]).args(files.map(|file| libraries.join(file)));
            run(cc.args(args).current_dir(dir))
        };
        let search_path = format!("-Wl,-rpath,{}/android", libraries.display());
        build(&["-o", "boringssl", &search_path], ["android/libssl.so.0", "android/libcrypto.so.0"])?;
        build(&["-o", "static"], ["libssl.a", "libcrypto.a"])?;
        build(&["-o", "stripped", "-s"], ["libssl.a", "libcrypto.a"])
    })
}

/// Built again whenever the source changes.
fn built(name: &str, file: &str, source: &str, build: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    source.hash(&mut hasher);
    cached(name, &format!("{:x}", hasher.finish()), |dir| {
        fs::write(dir.join(file), source)?;
        build(dir)
    })
}
