//! Who listens on which TCP port, according to `/proc`.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;

use procfs::net::TcpState;
use procfs::process::{FDTarget, Process};
use tokenprobe_abi::maps::Endpoint;
use tokenprobe_analysis::Pid;

use super::{Target, TargetError, proc};

/// Listening sockets by their inode, and their ports.
type Ports = BTreeMap<u64, u16>;

/// The processes that listen on a port of the agent's own network namespace.
pub(super) fn on_port(port: u16) -> Result<Target, TargetError> {
    let me = Process::myself()?;
    let mut ports = listening_beside(&me);
    ports.retain(|_, listening| *listening == port);
    if ports.is_empty() {
        return Err(TargetError::NobodyListens(port));
    }

    let holders = procfs::process::all_processes()?.flatten().filter(|process| !held_by(process, &ports).is_empty());
    let mut listeners: Vec<_> = holders.map(|process| Pid(process.pid.cast_unsigned())).collect();
    if listeners.is_empty() {
        return Err(TargetError::ListenerHidden(port));
    }
    // With socket activation init holds the port too, and every process descends from it.
    if listeners.len() > 1 {
        listeners.retain(|&pid| pid != Pid(1));
    }
    Ok(Target::Port { endpoint: Endpoint { namespace: namespace_of(&me)?, port: port.into() }, listeners })
}

/// Where these processes listen.
pub(crate) fn of_processes(pids: impl IntoIterator<Item = Pid>) -> Vec<Endpoint> {
    let mut namespaces = BTreeMap::new();
    let mut endpoints = Vec::new();
    for process in pids.into_iter().filter_map(|pid| proc(pid).ok()) {
        let Ok(namespace) = namespace_of(&process) else { continue };
        let ports = namespaces.entry(namespace).or_insert_with(|| listening_beside(&process));
        endpoints.extend(held_by(&process, ports).into_iter().map(|port| Endpoint { namespace, port: port.into() }));
    }
    endpoints.sort_by_key(|endpoint| (endpoint.port, endpoint.namespace));
    endpoints.dedup();
    endpoints
}

fn namespace_of(process: &Process) -> std::io::Result<u32> {
    Ok(fs::metadata(format!("/proc/{}/ns/net", process.pid))?.ino() as u32)
}

/// All listeners in the process's network namespace.
fn listening_beside(process: &Process) -> Ports {
    let sockets = [process.tcp(), process.tcp6()].into_iter().flatten().flatten();
    sockets
        .filter(|socket| socket.state == TcpState::Listen)
        .map(|socket| (socket.inode, socket.local_address.port()))
        .collect()
}

fn held_by(process: &Process, ports: &Ports) -> Vec<u16> {
    let descriptors = process.fd().into_iter().flatten().flatten();
    descriptors
        .filter_map(|descriptor| match descriptor.target {
            FDTarget::Socket(inode) => ports.get(&inode).copied(),
            _ => None,
        })
        .collect()
}
