//! A strict stand-in for `libcuda.so.1`. It exports the real names with the real signatures, each variant at its own
//! address, and runs nothing: work takes simulated time on one device, and a wait sleeps until that time.
//! `tokenprobe_tests::cuda` stages it and wraps it.
//!
//! - `cuInit` loads `CUDA_INJECTION64_PATH` as the driver does: once a process, and again in a forked child.
//! - A stream runs its work in order. Streams run side by side, unless `cuStreamWaitEvent` ties them. The null stream
//!   is one more stream, in every variant.
//! - Work queued during a capture becomes the nodes of a graph, which share a launch's time equally.
//! - No memory is read or written by a copy. Addresses from `1 << 60` up are the device's.
//! - An unknown handle, a call before `cuInit`, a wait on a capturing stream, or a call from inside a CUPTI callback
//!   aborts the process with a message.
//!
//! | Beyond the real library | |
//! |---|---|
//! | `cudaDoubleNextDuration(nanos)` | How long this thread's next kernel, graph, memset or copy takes; else 2 µs |
//! | `cudaDoubleLastWork(&mut [u64; 3])` | The correlation id, true start and true end of this thread's last work |
//!
//! `CUDA_DOUBLE_VERSION` sets the driver's version, by default 13000. The device's UUID is
//! `GPU-d0d1d2d3-d4d5-d6d7-d8d9-dadbdcdddedf`; a number in `CUDA_VISIBLE_DEVICES` is added to its last byte.

mod device;
#[path = "../../link.rs"]
pub mod link;

use std::cell::Cell;
use std::ffi::CString;
use std::os::unix::ffi::OsStringExt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;
use std::{array, env, mem, process, slice, thread};

use device::{Handle, device};
use link::{Api, Hooks, Kind, now, require};

const SUCCESS: i32 = 0;
const NOT_INITIALIZED: i32 = 3;
const INVALID_DEVICE: i32 = 101;
const DEVICE_ADDRESSES: u64 = 1 << 60;

static INITIALIZED_BY: AtomicU32 = AtomicU32::new(0);
static LAST_CORRELATION: AtomicU32 = AtomicU32::new(0);
static HOOKS: OnceLock<&Hooks> = OnceLock::new();

thread_local! {
    static IN_CALL: Cell<bool> = const { Cell::new(false) };
    static CORRELATION: Cell<u32> = const { Cell::new(0) };
    static NEXT_DURATION: Cell<Option<u64>> = const { Cell::new(None) };
    static LAST_WORK: Cell<[u64; 3]> = const { Cell::new([0; 3]) };
}

#[unsafe(no_mangle)]
extern "C" fn cudaDoubleNextDuration(nanos: u64) -> i32 {
    NEXT_DURATION.set(Some(nanos));
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cudaDoubleLastWork(work: &mut [u64; 3]) -> i32 {
    *work = LAST_WORK.get();
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cudaDoubleAttach(hooks: &'static Hooks) {
    require(HOOKS.set(hooks).is_ok(), "a second copy of CUPTI");
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: u32) -> i32 {
    let before = INITIALIZED_BY.load(SeqCst);
    if before != process::id() {
        inject();
    }
    if before != 0 && before != process::id() {
        return NOT_INITIALIZED;
    }
    INITIALIZED_BY.store(process::id(), SeqCst);
    SUCCESS
}

fn inject() {
    let Some(path) = env::var_os("CUDA_INJECTION64_PATH") else { return };
    let path = CString::new(path.into_vec()).expect("a variable holds no NUL");
    // SAFETY: the variable names a library whose `InitializeInjection` has this signature.
    unsafe {
        let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
        if !library.is_null() {
            let initialize: Option<extern "C" fn() -> i32> =
                mem::transmute(libc::dlsym(library, c"InitializeInjection".as_ptr()));
            require(initialize.is_some_and(|initialize| initialize() == 1), "the driver would unload the injection");
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: &mut i32) -> i32 {
    *version = env::var("CUDA_DOUBLE_VERSION").map_or(13_000, |value| value.parse().expect("a number"));
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid(uuid: &mut [u8; 16], ordinal: i32) -> i32 {
    require(!IN_CALL.get(), "a CUDA call from a CUPTI callback");
    *uuid = array::from_fn(|index| 0xd0 + index as u8);
    uuid[15] += env::var("CUDA_VISIBLE_DEVICES").map_or(0, |gpu| gpu.parse().unwrap_or(0));
    if ordinal == 0 { SUCCESS } else { INVALID_DEVICE }
}

fn call(api: Api, body: impl FnOnce()) -> i32 {
    require(INITIALIZED_BY.load(SeqCst) == process::id(), "a CUDA call before cuInit, or in a forked child");
    require(!IN_CALL.replace(true), "a CUDA call from a CUPTI callback");
    let correlation = LAST_CORRELATION.fetch_add(1, SeqCst).wrapping_add(1);
    CORRELATION.set(correlation);
    let tell = |result| HOOKS.get().map(|hooks| (hooks.call)(api, correlation, result));
    tell(None);
    body();
    tell(Some(&SUCCESS));
    IN_CALL.set(false);
    SUCCESS
}

fn submit(kind: Kind, bytes: u64, graph: Handle, stream: Handle) {
    let request = device::Request { kind, bytes, graph, nanos: NEXT_DURATION.take().unwrap_or(2000) };
    let work = device().submit(request, stream, CORRELATION.get(), HOOKS.get().copied());
    LAST_WORK.set(work.map_or([0; 3], |work| [work.correlation.into(), work.start, work.end]));
}

fn copy(to: u64, bytes: u64, stream: Handle) {
    submit(if to < DEVICE_ADDRESSES { Kind::CopyToHost } else { Kind::CopyToDevice }, bytes, 0, stream);
}

/// Takes the time from the device and then sleeps without it, so that other threads go on submitting.
fn wait(until: impl FnOnce(&mut device::Device) -> u64) {
    let end = until(&mut device());
    thread::sleep(Duration::from_nanos(end.saturating_sub(now())));
}

/// The start of `CUlaunchConfig`.
#[repr(C)]
struct LaunchConfig {
    shape: [u32; 7],
    stream: Handle,
}

macro_rules! entry_points {
    ($([$($name:ident),+] $parameters:tt => $body:expr;)+) => {
        $($(
            #[unsafe(no_mangle)]
            extern "C" fn $name $parameters -> i32 {
                call(Api::$name, || $body)
            }
        )+)+
    };
}

entry_points! {
    [cuStreamCreate] (stream: &mut Handle, _flags: u32) => *stream = device().create_stream();
    [cuEventCreate] (event: &mut Handle, _flags: u32) => *event = device().create_event();

    [cuLaunchKernel, cuLaunchKernel_ptsz] (
        _function: u64, _grid_x: u32, _grid_y: u32, _grid_z: u32, _block_x: u32, _block_y: u32, _block_z: u32,
        _shared_bytes: u32, stream: Handle, _parameters: u64, _extra: u64
    ) => submit(Kind::Kernel, 0, 0, stream);
    [cuLaunchCooperativeKernel, cuLaunchCooperativeKernel_ptsz] (
        _function: u64, _grid_x: u32, _grid_y: u32, _grid_z: u32, _block_x: u32, _block_y: u32, _block_z: u32,
        _shared_bytes: u32, stream: Handle, _parameters: u64
    ) => submit(Kind::Kernel, 0, 0, stream);
    [cuLaunchKernelEx, cuLaunchKernelEx_ptsz] (config: &LaunchConfig, _function: u64, _parameters: u64, _extra: u64)
        => submit(Kind::Kernel, 0, 0, config.stream);
    [cuGraphLaunch, cuGraphLaunch_ptsz] (graph: Handle, stream: Handle) => submit(Kind::Graph, 0, graph, stream);

    [cuMemsetD8Async, cuMemsetD8Async_ptsz] (_to: u64, _value: u8, bytes: u64, stream: Handle)
        => submit(Kind::Memset, bytes, 0, stream);
    [cuMemcpyHtoDAsync_v2, cuMemcpyHtoDAsync_v2_ptsz] (_to: u64, _from: u64, bytes: u64, stream: Handle)
        => submit(Kind::CopyToDevice, bytes, 0, stream);
    [cuMemcpyDtoHAsync_v2, cuMemcpyDtoHAsync_v2_ptsz] (_to: u64, _from: u64, bytes: u64, stream: Handle)
        => submit(Kind::CopyToHost, bytes, 0, stream);
    [cuMemcpyDtoH_v2, cuMemcpyDtoH_v2_ptds] (_to: u64, _from: u64, bytes: u64) => {
        submit(Kind::CopyToHost, bytes, 0, 0);
        wait(|device| device.stream_end(0));
    };
    [cuMemcpyAsync, cuMemcpyAsync_ptsz] (to: u64, _from: u64, bytes: u64, stream: Handle) => copy(to, bytes, stream);
    [cuMemcpyBatchAsync_v2, cuMemcpyBatchAsync_v2_ptsz] (
        to: *const u64, _from: u64, sizes: *const u64, count: usize,
        _attributes: u64, _attribute_starts: u64, _attribute_count: usize, stream: Handle
    ) => {
        // SAFETY: the caller passes arrays of `count`.
        let (to, sizes) = unsafe { (slice::from_raw_parts(to, count), slice::from_raw_parts(sizes, count)) };
        to.iter().zip(sizes).for_each(|(to, bytes)| copy(*to, *bytes, stream));
    };

    [cuEventRecord, cuEventRecord_ptsz] (event: Handle, stream: Handle) => device().record(event, stream);
    [cuEventRecordWithFlags, cuEventRecordWithFlags_ptsz] (event: Handle, stream: Handle, _flags: u32)
        => device().record(event, stream);
    [cuStreamWaitEvent, cuStreamWaitEvent_ptsz] (stream: Handle, event: Handle, _flags: u32)
        => device().hold_until(stream, event);
    [cuEventSynchronize] (event: Handle) => wait(|device| *device.event(event));
    [cuStreamSynchronize, cuStreamSynchronize_ptsz] (stream: Handle) => wait(|device| device.stream_end(stream));
    [cuCtxSynchronize] () => wait(|device| device.end());
    [cuCtxSynchronize_v2] (_context: u64) => wait(|device| device.end());

    [cuStreamBeginCapture_v2, cuStreamBeginCapture_v2_ptsz] (stream: Handle, _mode: u32)
        => device().begin_capture(stream);
    [cuStreamEndCapture, cuStreamEndCapture_ptsz] (stream: Handle, graph: &mut Handle)
        => *graph = device().end_capture(stream);
    [cuGraphInstantiateWithFlags] (executable: &mut Handle, graph: Handle, _flags: u64) => *executable = graph;
}
