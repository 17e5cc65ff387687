//! Living in somebody else's process: its forks, its exit, its signals and its standard error.

use std::ffi::{c_int, c_void};
use std::io::{self, Write};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::{Duration, Instant};
use std::{fmt, mem, process, ptr, thread};

use tokenprobe_abi::shim::Passive;
use zerocopy::transmute;

use crate::tracer::Tracer;
use crate::{link, settings};

/// The longest that `exit` waits for the shim to come out of CUPTI.
const EXIT_WAIT: Duration = Duration::from_millis(500);

static OWNER: AtomicU32 = AtomicU32::new(0);
static PASSIVE: AtomicU64 = AtomicU64::new(0);
static DEBUG: AtomicBool = AtomicBool::new(false);
static EXITING: AtomicBool = AtomicBool::new(false);
static THREADS_IN_CUPTI: AtomicU32 = AtomicU32::new(0);

// `atexit` and `pthread_atfork` are wrappers of these that come from a static part of glibc, which the shim does not link.
unsafe extern "C" {
    fn __cxa_atexit(handler: extern "C" fn(*mut c_void), argument: *mut c_void, library: *mut c_void) -> c_int;
    fn __register_atfork(
        prepare: Option<extern "C" fn()>,
        parent: Option<extern "C" fn()>,
        child: Option<extern "C" fn()>,
        library: *mut c_void,
    ) -> c_int;
}

/// Makes the shim's state this process's. False if it is somebody's already, as it is in a forked child.
pub(crate) fn claim() -> bool {
    OWNER.compare_exchange(0, process::id(), SeqCst, SeqCst).is_ok()
}

/// False in a forked child, where the shim's thread is gone, its locks may be held for ever, and CUPTI hangs.
pub(crate) fn is_owner() -> bool {
    OWNER.load(Relaxed) == process::id()
}

pub(crate) fn watch() {
    DEBUG.store(settings::debug(), Relaxed);
    // The shim has its own copy of the standard library, so a host written in Rust keeps its hook.
    panic::set_hook(Box::new(|panic| debug(format_args!("{panic}"))));
    // SAFETY: the handler is never unloaded, and takes no lock.
    unsafe { __register_atfork(None, None, Some(in_forked_child), ptr::null_mut()) };
}

extern "C" fn in_forked_child() {
    // In a new PID namespace a child can have its parent's number.
    OWNER.store(u32::MAX, SeqCst);
    Tracer::get().inspect(|tracer| tracer.abandon());
    link::close_in_child();
}

/// Handlers run last to first, so this is called again whenever CUPTI or the driver may have registered more.
pub(crate) fn stop_at_exit() {
    extern "C" fn stop(_: *mut c_void) {
        EXITING.store(true, SeqCst);
        let began = Instant::now();
        while is_owner() && THREADS_IN_CUPTI.load(SeqCst) > 0 && began.elapsed() < EXIT_WAIT {
            thread::sleep(Duration::from_millis(1));
        }
    }
    // SAFETY: the handler is never unloaded.
    unsafe { __cxa_atexit(stop, ptr::null_mut(), ptr::null_mut()) };
}

/// Runs what calls CUPTI or the driver, unless exit handlers are about to take them apart.
pub(crate) fn unless_exiting(work: impl FnOnce()) {
    THREADS_IN_CUPTI.fetch_add(1, SeqCst);
    if !EXITING.load(SeqCst) {
        contain_panic(work);
    }
    THREADS_IN_CUPTI.fetch_sub(1, SeqCst);
}

/// A panic that reached C would abort the server.
pub(crate) fn contain_panic(work: impl FnOnce()) {
    if panic::catch_unwind(AssertUnwindSafe(work)).is_err() {
        go_passive(Passive::Panicked);
    }
}

/// For good; the first reason stands. It only sets a flag, so any callback may call it.
pub(crate) fn go_passive(reason: Passive) {
    let _ = PASSIVE.compare_exchange(0, transmute!(reason.encode()), SeqCst, SeqCst);
}

pub(crate) fn passive() -> Option<Passive> {
    Passive::decode(transmute!(PASSIVE.load(SeqCst)))
}

/// Starts a thread that the host's signals never land on, because it inherits a full mask.
pub(crate) fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let builder = thread::Builder::new().name("tokenprobe".into()).stack_size(2 << 20);
    // SAFETY: a signal set may be all zeroes, and the calls only read and write the two sets.
    unsafe {
        let (mut all, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&raw mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const all, &raw mut before);
        let spawned = builder.spawn(work);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const before, ptr::null_mut());
        spawned.map(drop)
    }
}

pub(crate) fn debug(message: fmt::Arguments) {
    if DEBUG.load(Relaxed) {
        let _ = io::stderr().write_all(format!("tokenprobe shim [{}]: {message}\n", process::id()).as_bytes());
    }
}
