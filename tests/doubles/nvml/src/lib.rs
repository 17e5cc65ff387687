//! A strict stand-in for `libnvidia-ml.so.1`. Every figure that it gives is simulated.
//!
//! Its settings are a [`Machine`], which a test can change while the agent runs:
//!
//! ```text
//! let nvml = tokenprobe_tests::nvml::Nvml::with_one_gpu();      // the libcuda double's UUID, at 400 W
//! let agent = Agent::start_with(|command| nvml.give_to(command).args(["--pid", …]));
//! nvml.set_users(&[engine_pid]);                                // energy is read only for GPUs with a selected user
//! nvml.change(|machine| machine.gpus[0].lost = true);
//! ```
//!
//! The energy counter rises evenly at `watts`, so a stretch of t seconds costs `watts` × t joules.
//! What is no setting is fixed:
//!
//! | | |
//! |---|---|
//! | Utilisation | 87%, and 42% for memory |
//! | Memory | 20 GiB used of 80 GiB |
//! | Temperature, power limit | 61 °C, 700 W |
//! | Clocks | SM 1980 MHz, memory 2619 MHz |
//! | GPM | SM activity 75%, occupancy 25%, DRAM bandwidth 50%; tensor activity is not supported |
//!
//! A call before `nvmlInit_v2`, an unknown handle, a wrong structure version, a short buffer, and GPM samples that leak
//! or lie 100 ms apart or less abort the process with a message.

pub mod layout;
pub mod machine;

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, SystemTime};
use std::{env, fs, process, ptr, slice, thread};

use layout::*;
use machine::{Gpu, MACHINE_VARIABLE, Machine, Status};

const FIRST_HANDLE: usize = 0x1000;
const GIB: u64 = 1 << 30;

static INITIALISATIONS: AtomicU32 = AtomicU32::new(0);
/// Held during a call, as the real library holds its own.
static BUSY: Mutex<()> = Mutex::new(());
/// The GPU and time of each allocated sample, once it has been taken.
static SAMPLES: Mutex<BTreeMap<usize, Option<(usize, Duration)>>> = Mutex::new(BTreeMap::new());

#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = {
    extern "C" fn wait_for_calls() {
        drop(BUSY.lock());
    }
    wait_for_calls
};

fn require(rule_was_kept: bool, misuse: &str) {
    if !rule_was_kept {
        eprintln!("misuse of NVML: {misuse}");
        process::abort();
    }
}

fn now() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is writable.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

fn on_machine(function: &str, answer: impl FnOnce(&Machine) -> Result<(), Status>) -> Status {
    require(function == "nvmlInit_v2" || INITIALISATIONS.load(SeqCst) > 0, "a call while it is not initialised");
    let _busy = BUSY.lock();
    loop {
        // The file goes when its test ends, which may be just before the agent does.
        let Ok(text) = fs::read(env::var_os(MACHINE_VARIABLE).unwrap()) else { return Status::Unknown };
        let machine: Machine = serde_json::from_slice(&text).unwrap();
        if machine.hanging.as_deref() != Some(function) {
            let failure = machine.failing.get(function).copied();
            return failure.or_else(|| answer(&machine).err()).unwrap_or(Status::Success);
        }
        thread::sleep(Duration::from_millis(50));
    }
}

fn on_gpu(function: &str, handle: usize, answer: impl FnOnce(&Gpu) -> Result<(), Status>) -> Status {
    on_machine(function, |machine| {
        let gpu = machine.gpus.get(handle.wrapping_sub(FIRST_HANDLE));
        require(gpu.is_some(), "an unknown device");
        answer(gpu.filter(|gpu| !gpu.lost).ok_or(Status::GpuIsLost)?)
    })
}

fn put<T>(place: &mut T, value: T) -> Result<(), Status> {
    *place = value;
    Ok(())
}

fn put_text(buffer: *mut u8, length: u32, text: &str) -> Result<(), Status> {
    require(text.len() < length as usize, "a buffer too short for its text");
    // SAFETY: the caller's buffer holds `length` bytes.
    unsafe { ptr::copy_nonoverlapping(format!("{text}\0").as_ptr(), buffer, text.len() + 1) };
    Ok(())
}

fn put_list<T>(buffer: *mut T, count: &mut u32, items: Vec<T>) -> Result<(), Status> {
    let room = if buffer.is_null() { 0 } else { *count as usize };
    *count = items.len() as u32;
    if items.len() > room {
        return Err(Status::InsufficientSize);
    }
    // SAFETY: the caller's buffer has room for them.
    items.into_iter().enumerate().for_each(|(index, item)| unsafe { buffer.add(index).write(item) });
    Ok(())
}

fn supported(is_supported: bool) -> Result<(), Status> {
    is_supported.then_some(()).ok_or(Status::NotSupported)
}

/// Exports each function under its own name, by which a [`Machine`] makes it fail or hang.
macro_rules! export {
    ($($name:ident($($arg:ident: $type:ty),*) = $on:ident($($with:expr),+);)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($arg: $type),*) -> Status {
            $on(stringify!($name), $($with),+)
        }
    )*};
}

export! {
    nvmlInit_v2() = on_machine(|_| {
        INITIALISATIONS.fetch_add(1, SeqCst);
        Ok(())
    });
    nvmlShutdown() = on_machine(|_| {
        INITIALISATIONS.fetch_sub(1, SeqCst);
        Ok(())
    });
    nvmlSystemGetDriverVersion(text: *mut u8, length: u32) = on_machine(|_| put_text(text, length, "580.0.1"));
    nvmlDeviceGetCount_v2(count: &mut u32) = on_machine(|machine| put(count, machine.gpus.len() as u32));
    nvmlDeviceGetHandleByIndex_v2(index: u32, device: &mut usize) =
        on_gpu(FIRST_HANDLE + index as usize, |_| put(device, FIRST_HANDLE + index as usize));
    nvmlDeviceGetUUID(device: usize, text: *mut u8, length: u32) =
        on_gpu(device, |gpu| put_text(text, length, &gpu.uuid));
    nvmlDeviceGetName(device: usize, text: *mut u8, length: u32) =
        on_gpu(device, |_| put_text(text, length, "Simulated GPU"));
    nvmlDeviceGetMigMode(device: usize, current: &mut u32, pending: &mut u32) =
        on_gpu(device, |gpu| put(current, gpu.mig.into()).and(put(pending, gpu.mig.into())));
    nvmlDeviceGetUtilizationRates(device: usize, rates: &mut Utilization) =
        on_gpu(device, |gpu| supported(!gpu.mig).and_then(|()| put(rates, Utilization { gpu: 87, memory: 42 })));
    nvmlDeviceGetMemoryInfo_v2(device: usize, memory: &mut Memory) = on_gpu(device, |_| {
        require(memory.version == MEMORY_VERSION, "another version of nvmlMemory_v2_t");
        put(memory, Memory { version: MEMORY_VERSION, total: 80 * GIB, reserved: GIB, free: 59 * GIB, used: 20 * GIB })
    });
    nvmlDeviceGetPowerUsage(device: usize, milliwatts: &mut u32) =
        on_gpu(device, |gpu| put(milliwatts, gpu.watts * 1000));
    nvmlDeviceGetEnforcedPowerLimit(device: usize, milliwatts: &mut u32) = on_gpu(device, |_| put(milliwatts, 700_000));
    nvmlDeviceGetTotalEnergyConsumption(device: usize, millijoules: &mut u64) = on_gpu(device, |gpu| {
        let running = now().saturating_sub(Duration::from_nanos(gpu.energy_since));
        put(millijoules, (running * gpu.watts).as_millis() as u64)
    });
    nvmlDeviceGetTemperature(device: usize, sensor: u32, celsius: &mut u32) =
        on_gpu(device, |_| supported(sensor == TEMPERATURE_GPU).and_then(|()| put(celsius, 61)));
    nvmlDeviceGetClockInfo(device: usize, clock: u32, megahertz: &mut u32) = on_gpu(device, |_| match clock {
        CLOCK_SM => put(megahertz, 1980),
        CLOCK_MEMORY => put(megahertz, 2619),
        _ => Err(Status::NotSupported),
    });
    nvmlDeviceGetCurrentClocksThrottleReasons(device: usize, reasons: &mut u64) =
        on_gpu(device, |gpu| put(reasons, gpu.throttle_reasons));
    nvmlDeviceGetSupportedClocksThrottleReasons(device: usize, reasons: &mut u64) =
        on_gpu(device, |gpu| put(reasons, gpu.supported_throttle_reasons));
    nvmlDeviceGetComputeRunningProcesses_v3(device: usize, count: &mut u32, list: *mut ProcessInfo) =
        on_gpu(device, |gpu| put_list(list, count, processes(gpu)));
    nvmlDeviceGetProcessUtilization(device: usize, list: *mut ProcessSample, count: &mut u32, after: u64) =
        on_gpu(device, |gpu| put_list(list, count, process_samples(gpu, after)?));
    nvmlGpmQueryDeviceSupport(device: usize, support: &mut GpmSupport) = on_gpu(device, |gpu| {
        require(support.version == GPM_VERSION, "another version of nvmlGpmSupport_t");
        put(&mut support.supported, gpu.gpm.into())
    });
    nvmlGpmSampleAlloc(sample: &mut usize) = on_machine(|machine| {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        let mut samples = SAMPLES.lock().unwrap();
        require(samples.len() <= 2 * machine.gpus.len(), "GPM samples leak");
        *sample = NEXT.fetch_add(1, SeqCst);
        samples.insert(*sample, None);
        Ok(())
    });
    nvmlGpmSampleFree(sample: usize) = on_machine(|_| {
        require(SAMPLES.lock().unwrap().remove(&sample).is_some(), "freeing an unknown GPM sample");
        Ok(())
    });
    nvmlGpmSampleGet(device: usize, sample: usize) = on_gpu(device, |gpu| {
        supported(gpu.gpm && !gpu.mig)?;
        require(SAMPLES.lock().unwrap().insert(sample, Some((device, now()))).is_some(), "an unknown GPM sample");
        Ok(())
    });
    nvmlGpmMetricsGet(request: *mut GpmRequest) = on_machine(|_| gpm_metrics(request));
}

fn processes(gpu: &Gpu) -> Vec<ProcessInfo> {
    let instance = if gpu.mig { 1 } else { u32::MAX };
    let describe = |process: &machine::GpuProcess| ProcessInfo {
        pid: process.pid,
        used_memory: process.bytes.unwrap_or(u64::MAX),
        gpu_instance: instance,
        compute_instance: instance,
    };
    gpu.processes.iter().map(describe).collect()
}

/// The driver keeps older samples too: here, one of 100% from a minute ago.
fn process_samples(gpu: &Gpu, after: u64) -> Result<Vec<ProcessSample>, Status> {
    supported(!gpu.mig)?;
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros() as u64;
    let sample = |pid, micros, sm| ProcessSample { pid, micros, sm, memory: 0, encoder: 0, decoder: 0 };
    let kept =
        gpu.processes.iter().flat_map(|it| [sample(it.pid, now, it.percent), sample(it.pid, now - 60_000_000, 100)]);
    let samples: Vec<_> = kept.filter(|sample| sample.micros > after && sample.sm > 0).collect();
    if samples.is_empty() { Err(Status::NotFound) } else { Ok(samples) }
}

fn gpm_metrics(request: *mut GpmRequest) -> Result<(), Status> {
    // SAFETY: the caller's structure holds at least `count` metrics.
    let (GpmRequest { version, earlier, later, .. }, metrics) = unsafe {
        let first = (&raw mut (*request).metrics).cast::<GpmMetric>();
        (request.read(), slice::from_raw_parts_mut(first, (*request).count as usize))
    };
    require(version == GPM_VERSION, "another version of nvmlGpmMetricsGet_t");
    let taken = [earlier, later].map(|sample| SAMPLES.lock().unwrap().get(&sample).copied().flatten());
    let apart = Duration::from_millis(100);
    require(
        matches!(taken, [Some((gpu, from)), Some((same, until))] if gpu == same && from + apart < until),
        "GPM samples must be of one GPU, in order, and more than 100 ms apart",
    );
    for metric in metrics {
        (metric.status, metric.value) = match metric.id {
            GPM_SM_ACTIVITY => (Status::Success as u32, 75.0),
            GPM_SM_OCCUPANCY => (Status::Success as u32, 25.0),
            GPM_DRAM_BANDWIDTH => (Status::Success as u32, 50.0),
            _ => (Status::NotSupported as u32, 0.0),
        };
    }
    Ok(())
}
