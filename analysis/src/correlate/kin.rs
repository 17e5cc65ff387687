//! Which processes are one server: those that write its tokens, and the engines that drive its GPUs.

use std::collections::BTreeMap;
use std::iter;

use crate::Pid;
use crate::event::Process;

/// Workers of one target that answer on one port are one server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ServerKey {
    target: u32,
    pub(super) port: u16,
}

#[derive(Default)]
pub(super) struct Kin {
    processes: BTreeMap<Pid, Process>,
    /// Processes that have ended, and are remembered while their steps or tokens still wait.
    ended: Vec<Pid>,
    writers: BTreeMap<Pid, ServerKey>,
    /// What [`Self::nearest_server`] said since the processes last changed.
    engines: BTreeMap<Pid, Option<ServerKey>>,
}

impl Kin {
    pub(super) fn add(&mut self, process: &Process) {
        self.forget(process.pid);
        self.ended.retain(|&pid| pid != process.pid);
        self.processes.insert(process.pid, process.clone());
    }

    pub(super) fn end(&mut self, pid: Pid) {
        if self.writers.contains_key(&pid) || self.engines.contains_key(&pid) {
            self.ended.push(pid);
        } else {
            self.processes.remove(&pid);
        }
    }

    pub(super) fn forget_ended(&mut self, is_engine: impl Fn(Pid) -> bool, is_server: impl Fn(ServerKey) -> bool) {
        for pid in std::mem::take(&mut self.ended) {
            let last_writer = self.writers.get(&pid).is_some_and(|&key| is_server(key) && !self.has_writer(key, pid));
            if is_engine(pid) || last_writer { self.ended.push(pid) } else { self.forget(pid) }
        }
    }

    /// The server of a process that has read a request. One that listens on two ports still runs one batch.
    pub(super) fn serves(&mut self, pid: Pid, port: u16) -> ServerKey {
        let target = self.target(pid);
        *self.writers.entry(pid).or_insert_with(|| {
            self.engines.clear();
            ServerKey { target, port }
        })
    }

    pub(super) fn is_serving(&self, key: ServerKey) -> bool {
        self.writers.iter().any(|(pid, served)| *served == key && !self.ended.contains(pid))
    }

    pub(super) fn server_of_engine(&mut self, engine: Pid) -> Option<ServerKey> {
        if !self.engines.contains_key(&engine) {
            self.engines.insert(engine, self.nearest_server(engine));
        }
        self.engines[&engine]
    }

    /// The server with the writer that is the engine's closest relative. If two are as close, neither.
    fn nearest_server(&self, engine: Pid) -> Option<ServerKey> {
        let distance = |writer: Pid| {
            let common = |(up, ancestor)| Some((up, self.line(engine).position(|pid| pid == ancestor)?));
            self.line(writer).enumerate().find_map(common).unwrap_or((usize::MAX, usize::MAX))
        };
        let target = self.target(engine);
        let mut servers: Vec<_> = self
            .writers
            .iter()
            .filter(|(_, key)| key.target == target)
            .map(|(&pid, &key)| (distance(pid), key))
            .collect();
        servers.sort_unstable();
        let &(least, nearest) = servers.first()?;
        servers.iter().all(|&(distance, key)| key == nearest || distance > least).then_some(nearest)
    }

    /// A process, and then its ancestors.
    fn line(&self, pid: Pid) -> impl Iterator<Item = Pid> {
        iter::once(pid)
            .chain(self.processes.get(&pid).into_iter().flat_map(|process| process.ancestors.iter().copied()))
    }

    fn target(&self, pid: Pid) -> u32 {
        self.processes.get(&pid).map_or(0, |process| process.target)
    }

    fn has_writer(&self, key: ServerKey, besides: Pid) -> bool {
        self.writers.iter().any(|(&pid, &served)| served == key && pid != besides)
    }

    fn forget(&mut self, pid: Pid) {
        self.processes.remove(&pid);
        self.engines.remove(&pid);
        if self.writers.remove(&pid).is_some() {
            self.engines.clear();
        }
    }
}
