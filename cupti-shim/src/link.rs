//! The connection to the agent. Nothing here waits past a deadline, and nothing raises SIGPIPE.

use std::io::{self, ErrorKind, Read};
use std::mem;
use std::net::Shutdown;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use tokenprobe_abi::shim::{Hello, Record, WELCOME};
use zerocopy::IntoBytes;

use crate::clock;

static OPEN_SOCKET: AtomicI32 = AtomicI32::new(-1);

/// A child that kept the socket would hide its parent's death from the agent.
pub(crate) fn close_in_child() {
    let socket = OPEN_SOCKET.swap(-1, SeqCst);
    if socket >= 0 {
        // SAFETY: the thread that owns it does not exist in the child.
        unsafe { libc::close(socket) };
    }
}

pub(crate) struct Link {
    socket: UnixStream,
    welcomed: bool,
    unsent: Vec<u8>,
}

impl Link {
    pub(crate) fn connect(path: &Path) -> io::Result<Self> {
        // SAFETY: an address may be all zeroes.
        let mut address: libc::sockaddr_un = unsafe { mem::zeroed() };
        address.sun_family = libc::AF_UNIX as _;
        let path = path.as_os_str().as_bytes();
        if path.len() >= address.sun_path.len() {
            return Err(ErrorKind::InvalidFilename.into());
        }
        address.sun_path.as_mut_bytes()[..path.len()].copy_from_slice(path);

        // The standard library's `connect` would block while the agent's backlog is full.
        let kind = libc::SOCK_STREAM | libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC;
        // SAFETY: the descriptor is new, and so ours.
        let socket = unsafe { UnixStream::from_raw_fd(checked(libc::socket(libc::AF_UNIX, kind, 0))?) };
        // A clone is numbered from 3, so it never stands in for a standard stream that the host has closed.
        let socket = if socket.as_raw_fd() < 3 { socket.try_clone()? } else { socket };
        OPEN_SOCKET.store(socket.as_raw_fd(), SeqCst);
        let mut link = Self { socket, welcomed: false, unsent: Vec::new() };
        // SAFETY: the address has that size.
        checked(unsafe {
            libc::connect(link.socket.as_raw_fd(), (&raw const address).cast(), size_of_val(&address) as _)
        })?;

        link.unsent.extend_from_slice(Hello::new(clock::offset().unwrap_or(0)).as_bytes());
        link.send(Instant::now())?;
        Ok(link)
    }

    /// Whether the agent wants this process. An error once the agent has hung up.
    pub(crate) fn welcomed(&mut self, deadline: Instant) -> io::Result<bool> {
        if self.ready(libc::POLLIN, deadline) {
            let mut answer = [0];
            self.socket.read_exact(&mut answer)?;
            if answer != [WELCOME] || mem::replace(&mut self.welcomed, true) {
                return Err(ErrorKind::InvalidData.into());
            }
        }
        Ok(self.welcomed)
    }

    pub(crate) fn stage(&mut self, record: impl Into<Record>) {
        self.unsent.extend_from_slice(record.into().as_bytes());
    }

    /// Whether all that was staged has gone.
    pub(crate) fn send(&mut self, deadline: Instant) -> io::Result<bool> {
        while !self.unsent.is_empty() {
            let (socket, bytes) = (self.socket.as_raw_fd(), &self.unsent);
            // SAFETY: the bytes are readable.
            match checked(unsafe { libc::send(socket, bytes.as_ptr().cast(), bytes.len(), libc::MSG_NOSIGNAL) }) {
                Ok(sent) => drop(self.unsent.drain(..sent.cast_unsigned())),
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                Err(_) if self.ready(libc::POLLOUT, deadline) => {}
                Err(_) => return Ok(false),
            }
        }
        Ok(true)
    }

    fn ready(&self, events: i16, deadline: Instant) -> bool {
        let mut socket = libc::pollfd { fd: self.socket.as_raw_fd(), events, revents: 0 };
        let millis = deadline.saturating_duration_since(Instant::now()).as_millis();
        // SAFETY: it is given one entry.
        unsafe { libc::poll(&raw mut socket, 1, millis as _) > 0 }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // Ends the connection even if a child is forked between here and the close.
        let _ = self.socket.shutdown(Shutdown::Both);
        OPEN_SOCKET.store(-1, SeqCst);
    }
}

fn checked<T: PartialOrd + Default>(result: T) -> io::Result<T> {
    if result < T::default() { Err(io::Error::last_os_error()) } else { Ok(result) }
}
