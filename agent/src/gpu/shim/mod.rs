//! The agent's end of the CUPTI shim's socket.
//!
//! Any local user can connect, so nothing that arrives is trusted: the kernel names the peer, and a peer that
//! misbehaves loses its own connection and no more.

mod activities;
mod peer;
mod remedy;
mod session;
#[cfg(test)]
mod tests;
mod trust;

use std::collections::HashSet;
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};
use tokenprobe_analysis::Pid;
use tokenprobe_analysis::gpu::GpuEvent;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc::Sender;
use tokio::task::{JoinHandle, JoinSet};

use crate::losses::{LossCounter, Losses, Stage};

#[derive(Clone, Copy)]
struct Limits {
    peers: usize,
    records_per_second: usize,
    silence: Duration,
}

/// One process launches at most a few hundred thousand kernels a second, and its shim speaks twenty times a second.
const LIMITS: Limits = Limits { peers: 256, records_per_second: 400_000, silence: Duration::from_secs(30) };
/// The pause after each connection, so that a storm of them cannot take a core.
const ACCEPT_PAUSE: Duration = Duration::from_millis(1);

/// Listens for shims until it is dropped.
pub(crate) struct ShimListener {
    path: PathBuf,
    inode: u64,
    accepting: JoinHandle<()>,
}

impl ShimListener {
    /// Serves the shims of the processes that `is_selected` accepts. Those that it turns away ask again every second.
    ///
    /// While `events` is full the shims are not read; they drop what they cannot queue, and say how much.
    pub(crate) async fn bind(
        path: &Path,
        is_selected: impl Fn(Pid) -> bool + Send + 'static,
        events: Sender<Vec<GpuEvent>>,
        losses: &Losses,
    ) -> anyhow::Result<Self> {
        Self::bind_within(LIMITS, path, is_selected, events, losses).await
    }

    async fn bind_within(
        limits: Limits,
        path: &Path,
        is_selected: impl Fn(Pid) -> bool + Send + 'static,
        events: Sender<Vec<GpuEvent>>,
        losses: &Losses,
    ) -> anyhow::Result<Self> {
        let listener = claim(path).await.with_context(|| {
            format!("cannot listen for shims on {} (TOKENPROBE_SHIM_SOCKET names another place)", path.display())
        })?;
        let inode = fs::metadata(path)?.ino();
        let accepting = tokio::spawn(accept(listener, is_selected, events, limits, Counters::new(losses)));
        Ok(Self { path: path.to_owned(), inode, accepting })
    }
}

impl Drop for ShimListener {
    fn drop(&mut self) {
        if fs::metadata(&self.path).is_ok_and(|socket| socket.ino() == self.inode) {
            // If this fails, the next agent finds a stale socket and replaces it.
            let _ = fs::remove_file(&self.path);
        }
        self.accepting.abort();
    }
}

/// Binds a socket that every user can reach, in place of a dead agent's but never of a live one's.
async fn claim(path: &Path) -> anyhow::Result<UnixListener> {
    if let Some(folder) = path.parent() {
        create_public_folder(folder)?;
    }
    match fs::symlink_metadata(path) {
        Ok(found) if !found.file_type().is_socket() => bail!("something that is not a socket is there"),
        Ok(_) => match UnixStream::connect(path).await {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => fs::remove_file(path)?,
            Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error.into()),
            _ => bail!("another agent is listening there"),
        },
        Err(_) => {}
    }
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok(listener)
}

/// Like `create_dir_all`, but what it creates is open to servers of other users whatever the umask.
pub(crate) fn create_public_folder(folder: &Path) -> io::Result<()> {
    let missing: Vec<_> = folder.ancestors().take_while(|path| *path != "" && !path.exists()).collect();
    fs::create_dir_all(folder)?;
    missing.into_iter().try_for_each(|created| fs::set_permissions(created, Permissions::from_mode(0o755)))
}

async fn accept(
    listener: UnixListener,
    is_selected: impl Fn(Pid) -> bool,
    events: Sender<Vec<GpuEvent>>,
    limits: Limits,
    counters: Counters,
) {
    let mut peers = JoinSet::new();
    let mut connected = HashSet::new();
    loop {
        tokio::time::sleep(ACCEPT_PAUSE).await;
        let Ok((stream, _)) = listener.accept().await else {
            counters.refused.add(1);
            continue;
        };
        while let Some(ended) = peers.try_join_next() {
            connected.retain(|pid| ended.as_ref().ok() != Some(pid));
        }
        let Some(pid) = peer_pid(&stream).filter(|pid| is_selected(*pid)) else { continue };
        if peers.len() >= limits.peers || !connected.insert(pid) {
            counters.refused.add(1);
            continue;
        }
        let (events, counters) = (events.clone(), counters.clone());
        peers.spawn(async move {
            peer::serve(stream, pid, events, limits, counters).await;
            pid
        });
    }
}

/// The kernel gives zero for a process outside the agent's PID namespace.
fn peer_pid(stream: &UnixStream) -> Option<Pid> {
    let pid = stream.peer_cred().ok()?.pid()?;
    (pid > 0).then(|| Pid(pid.cast_unsigned()))
}

#[derive(Clone)]
struct Counters {
    refused: LossCounter,
    wrong_version: LossCounter,
    garbage: LossCounter,
    silent: LossCounter,
    throttled: LossCounter,
    passive: LossCounter,
    dropped: LossCounter,
    untimed: LossCounter,
    implausible_time: LossCounter,
    distrusted: LossCounter,
}

impl Counters {
    fn new(losses: &Losses) -> Self {
        let counter = |reason| losses.counter(Stage::Gpu, reason);
        Self {
            refused: counter("shim_refused"),
            wrong_version: counter("shim_wrong_version"),
            garbage: counter("shim_garbage"),
            silent: counter("shim_silent"),
            throttled: counter("shim_throttled"),
            passive: counter("shim_passive"),
            dropped: counter("shim_dropped"),
            untimed: counter("shim_untimed"),
            implausible_time: counter("shim_implausible_time"),
            distrusted: counter("shim_distrusted"),
        }
    }
}
