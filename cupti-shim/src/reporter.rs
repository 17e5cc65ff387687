//! The shim's one thread. It flushes CUPTI, finds the agent, and sends it the queue.

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{io, iter, mem, thread};

use tokenprobe_abi::shim::{Message, Passive};

use crate::libraries::Library;
use crate::link::Link;
use crate::settings::Level;
use crate::tracer::Tracer;
use crate::{clock, host};

const FLUSH_PERIOD: Duration = Duration::from_millis(50);
const RETRY_PERIOD: Duration = Duration::from_secs(1);
/// The longest that `cuInit` waits for an agent which is there to say whether it wants this process.
const WELCOME_WAIT: Duration = Duration::from_millis(200);
const RECORDS_PER_SEND: usize = 1024;
/// Some versions of CUPTI take ever more processor time in a long trace. The shim gives up after this many flushes in a
/// row that each took most of a flush period.
const COSTLY_FLUSHES: u32 = 40;
const COSTLY_FLUSH: u64 = clock::SECOND / 25;

pub(crate) struct Reporter {
    socket: PathBuf,
    agent: Option<Agent>,
    retry_at: Instant,
    costly_flushes: u32,
    retired: bool,
}

struct Agent {
    link: Link,
    told: Told,
    devices: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Told {
    Hello,
    Tracing,
    Passive,
}

impl Reporter {
    /// An agent that is listening already gets the process's work from its first kernel on.
    pub(crate) fn start(socket: PathBuf) {
        let mut reporter = Self { socket, agent: None, retry_at: Instant::now(), costly_flushes: 0, retired: false };
        reporter.talk(Instant::now() + WELCOME_WAIT);
        host::stop_at_exit();
        if host::spawn(move || reporter.run()).is_err() {
            host::debug(format_args!("cannot start a thread"));
            host::go_passive(Passive::Panicked);
            Tracer::get().inspect(|tracer| tracer.retire(Passive::Panicked));
        }
    }

    fn run(mut self) {
        let mut stage = None;
        loop {
            let deadline = Instant::now() + FLUSH_PERIOD;
            host::unless_exiting(|| self.tend_cupti());
            host::contain_panic(|| self.talk(deadline));
            // The driver sets itself up after it has called the shim, and CUPTI when it first records.
            let reached = Tracer::get().map(|tracer| (tracer.has_started(), tracer.devices.load(Relaxed) != 0));
            if mem::replace(&mut stage, reached) != reached {
                host::stop_at_exit();
            }
            let recording = !self.retired && Tracer::get().is_some_and(Tracer::has_started);
            let period_left = deadline.saturating_duration_since(Instant::now());
            let greeting = self.agent.as_ref().is_some_and(|agent| agent.told == Told::Hello);
            thread::sleep(if recording || greeting { period_left } else { RETRY_PERIOD });
        }
    }

    fn tend_cupti(&mut self) {
        let tracer = Tracer::get();
        if let Some(tracer) = tracer.filter(|tracer| tracer.has_started() && host::passive().is_none()) {
            let before = clock::thread_time();
            tracer.flush().unwrap_or_else(host::go_passive);
            self.costly_flushes =
                if clock::thread_time() - before < COSTLY_FLUSH { 0 } else { self.costly_flushes + 1 };
            if self.costly_flushes == COSTLY_FLUSHES {
                host::go_passive(Passive::TooCostly);
            }
        }
        if let Some(reason) = host::passive()
            && !mem::replace(&mut self.retired, true)
        {
            host::debug(format_args!("passive: {reason:?}"));
            tracer.inspect(|tracer| tracer.retire(reason));
        }
    }

    fn talk(&mut self, deadline: Instant) {
        if self.agent.is_none() && Instant::now() >= self.retry_at {
            self.retry_at = Instant::now() + RETRY_PERIOD;
            self.agent = Link::connect(&self.socket).ok().map(|link| Agent { link, told: Told::Hello, devices: 0 });
        }
        let Some(Err(error)) = self.agent.as_mut().map(|agent| agent.talk(deadline)) else { return };
        self.retry_at = Instant::now() + RETRY_PERIOD;
        if self.agent.take().is_some_and(|agent| agent.told != Told::Hello) {
            host::debug(format_args!("the agent has gone: {error}"));
        }
        if let Some(tracer) = Tracer::get() {
            host::unless_exiting(|| tracer.pause());
        }
    }
}

impl Agent {
    fn talk(&mut self, deadline: Instant) -> io::Result<()> {
        if !self.link.welcomed(if self.told == Told::Hello { deadline } else { Instant::now() })? {
            return Ok(());
        }
        if let Some(tracer) = Tracer::get() {
            // Enabling a kind allocates on the device, which could spoil a capture.
            if self.told == Told::Hello && host::passive().is_none() && !tracer.launches.capturing() {
                host::unless_exiting(|| self.begin(tracer));
            }
            if self.told == Told::Tracing && !self.send_queue(tracer, deadline)? {
                return Ok(());
            }
        }
        if let Some(reason) = host::passive()
            && mem::replace(&mut self.told, Told::Passive) != Told::Passive
        {
            self.link.stage(Message::Passive(reason));
        }
        self.link.send(deadline).map(drop)
    }

    fn begin(&mut self, tracer: &Tracer) {
        // What the last agent left is not this one's.
        while tracer.queue.pop().is_some() {}
        tracer.dropped.store(0, Relaxed);
        if let Err(reason) = tracer.resume() {
            return host::go_passive(reason);
        }
        let cupti_version = tracer.cupti.version;
        host::debug(format_args!("tracing: {:?} level, CUPTI {cupti_version}", tracer.level));
        self.link.stage(Message::Tracing { times_kernels: tracer.level == Level::Full, cupti_version });
        self.told = Told::Tracing;
    }

    /// Whether the queue was emptied in time.
    fn send_queue(&mut self, tracer: &Tracer, deadline: Instant) -> io::Result<bool> {
        while self.link.send(deadline)? {
            if tracer.queue.is_empty() {
                return Ok(true);
            }
            self.name_new_devices(tracer);
            iter::from_fn(|| tracer.queue.pop()).take(RECORDS_PER_SEND).for_each(|record| self.link.stage(record));
            if Instant::now() > deadline {
                // CUPTI is due its flush, however much the server launches.
                return self.link.send(deadline).map(|_| false);
            }
        }
        Ok(false)
    }

    fn name_new_devices(&mut self, tracer: &Tracer) {
        let new = tracer.devices.load(Relaxed) & !self.devices;
        self.devices |= new;
        for ordinal in (0..64).filter(|ordinal| new >> ordinal & 1 == 1) {
            host::unless_exiting(|| {
                device_uuid(ordinal).into_iter().for_each(|uuid| self.link.stage(Message::Device(uuid)))
            });
        }
    }
}

/// Ordinals differ between processes. This needs no context, and the driver is up, since the device has run work.
fn device_uuid(ordinal: i32) -> Option<[u8; 16]> {
    // SAFETY: that is its signature.
    let get: extern "C" fn(&mut [u8; 16], i32) -> u32 = unsafe { Library::driver()?.function(c"cuDeviceGetUuid") }?;
    let mut uuid = [0; 16];
    (get(&mut uuid, ordinal) == 0).then_some(uuid)
}
