//! JSON lines between the server's processes, over a socket pair.

use std::env;
use std::io::{BufRead, BufReader, Write, stdin};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{self, Command};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) struct Channel(BufReader<UnixStream>);

impl Channel {
    pub(crate) fn pair() -> (Self, Self) {
        let (one, other) = UnixStream::pair().expect("a socket pair");
        (Self(BufReader::new(one)), Self(BufReader::new(other)))
    }

    /// Starts this program again in another role, on the GPU with this number.
    #[expect(clippy::zombie_processes, reason = "the child lives as long as this process")]
    pub(crate) fn to_child(role: &str, gpu: u8) -> Self {
        let (ours, theirs) = Self::pair();
        let mut command = Command::new(env::current_exe().expect("/proc is mounted"));
        command.args(env::args().nth(1)).arg(role).env("CUDA_VISIBLE_DEVICES", gpu.to_string());
        command.stdin(OwnedFd::from(theirs.0.into_inner())).spawn().expect("this program starts");
        ours
    }

    pub(crate) fn to_parent() -> Self {
        Self(BufReader::new(stdin().as_fd().try_clone_to_owned().expect("standard input is open").into()))
    }

    /// For another thread to send on.
    pub(crate) fn duplicate(&self) -> Self {
        Self(BufReader::new(self.0.get_ref().try_clone().expect("a free descriptor")))
    }

    pub(crate) fn send(&self, message: &impl Serialize) {
        let line = serde_json::to_string(message).expect("it is plain data") + "\n";
        self.0.get_ref().write_all(line.as_bytes()).unwrap_or_else(|_| process::exit(0));
    }

    /// Ends the process if the other one has ended.
    pub(crate) fn receive<T: DeserializeOwned>(&mut self) -> T {
        let mut line = String::new();
        if !matches!(self.0.read_line(&mut line), Ok(1..)) {
            process::exit(0);
        }
        serde_json::from_str(&line).expect("the message that is due")
    }

    pub(crate) fn has_message(&self) -> bool {
        let mut socket = [PollFd::new(self.0.get_ref().as_fd(), PollFlags::POLLIN)];
        !self.0.buffer().is_empty() || poll(&mut socket, PollTimeout::ZERO) == Ok(1)
    }
}
