//! libcuda's functions as a server would call them.

use std::ffi::CString;
use std::path::Path;
use std::ptr;
use std::time::Duration;

use libloading::Library;

/// A stream, event or graph. Stream zero always exists.
pub type Handle = u64;

/// Memory on the simulated device. Any small address is the host's.
pub const DEVICE_ADDRESS: u64 = 1 << 60;

/// The truth about a piece of work, in nanoseconds of `CLOCK_MONOTONIC`. It is known as soon as the work is queued.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ran {
    pub correlation: u32,
    pub start: u64,
    pub end: u64,
}

/// A loaded library. Beyond [`Cuda::call`] and [`Cuda::init`], it must be the libcuda double.
pub struct Cuda(&'static Library);

type AnyFunction = extern "C" fn(u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64) -> u32;

impl Cuda {
    pub fn load(path: &Path) -> Self {
        // SAFETY: the tests load only libraries that are fit to be loaded, and never unload them.
        let library = unsafe { Library::new(path) }.unwrap_or_else(|error| panic!("{}: {error:?}", path.display()));
        Self(Box::leak(Box::new(library)))
    }

    /// Calls any function by name, such as a `_ptsz` variant. Arguments that are left out are zero.
    ///
    /// # Safety
    ///
    /// The function takes at most eleven integers or pointers, and these suit it.
    pub unsafe fn call(&self, name: &str, arguments: &[u64]) -> u32 {
        // SAFETY: on 64-bit Linux each such argument has a register or a stack slot, and spare ones are ignored.
        let function = unsafe { self.0.get::<AnyFunction>(name) }.unwrap_or_else(|_| panic!("no function {name}"));
        apply(*function, arguments)
    }

    /// Calls the variant that the real driver gives to a runtime of this CUDA `version`, such as 13000.
    ///
    /// # Safety
    ///
    /// As [`Cuda::call`].
    pub unsafe fn look_up_and_call(&self, name: &str, version: u64, flags: u64, arguments: &[u64]) -> u32 {
        let symbol = CString::new(name).expect("a name holds no NUL");
        let symbol = symbol.as_ptr().expose_provenance() as u64;
        let found: Option<AnyFunction> = written(|to| self.run("cuGetProcAddress_v2", &[symbol, to, version, flags]));
        apply(found.unwrap_or_else(|| panic!("CUDA {version} has no {name}")), arguments)
    }

    /// Loads the shim, if `CUDA_INJECTION64_PATH` names it. Zero is success.
    pub fn init(&self) -> u32 {
        // SAFETY: it takes flags.
        unsafe { self.call("cuInit", &[0]) }
    }

    pub fn stream(&self) -> Handle {
        written(|stream| self.run("cuStreamCreate", &[stream]))
    }

    pub fn event(&self) -> Handle {
        written(|event| self.run("cuEventCreate", &[event]))
    }

    /// A graph of this many kernels, made by stream capture.
    pub fn capture_graph(&self, stream: Handle, kernels: u64) -> Handle {
        self.run("cuStreamBeginCapture_v2", &[stream]);
        for _ in 0..kernels {
            self.launch_kernel(stream, Duration::ZERO);
        }
        self.end_capture(stream)
    }

    pub fn end_capture(&self, stream: Handle) -> Handle {
        let graph = written(|graph| self.run("cuStreamEndCapture", &[stream, graph]));
        written(|executable| self.run("cuGraphInstantiateWithFlags", &[executable, graph]))
    }

    pub fn launch_graph(&self, graph: Handle, stream: Handle, takes: Duration) -> Ran {
        self.submit("cuGraphLaunch", &[graph, stream], takes)
    }

    pub fn launch_kernel(&self, stream: Handle, takes: Duration) -> Ran {
        self.submit("cuLaunchKernel", &[1, 1, 1, 1, 1, 1, 1, 0, stream], takes)
    }

    pub fn copy_to_host(&self, bytes: u64, stream: Handle, takes: Duration) -> Ran {
        self.submit("cuMemcpyDtoHAsync_v2", &[1, DEVICE_ADDRESS, bytes, stream], takes)
    }

    pub fn copy_to_device(&self, bytes: u64, stream: Handle, takes: Duration) -> Ran {
        self.submit("cuMemcpyHtoDAsync_v2", &[DEVICE_ADDRESS, 1, bytes, stream], takes)
    }

    pub fn record(&self, event: Handle, stream: Handle) {
        self.run("cuEventRecord", &[event, stream]);
    }

    /// Later work on `stream` starts no earlier than `event`.
    pub fn stream_wait_event(&self, stream: Handle, event: Handle) {
        self.run("cuStreamWaitEvent", &[stream, event]);
    }

    pub fn wait_for_event(&self, event: Handle) {
        self.run("cuEventSynchronize", &[event]);
    }

    pub fn wait_for_stream(&self, stream: Handle) {
        self.run("cuStreamSynchronize", &[stream]);
    }

    pub fn last_work(&self) -> Ran {
        let [correlation, start, end]: [u64; 3] = written(|work| self.run("cudaDoubleLastWork", &[work]));
        Ran { correlation: correlation as u32, start, end }
    }

    fn submit(&self, name: &str, arguments: &[u64], takes: Duration) -> Ran {
        self.run("cudaDoubleNextDuration", &[takes.as_nanos() as u64]);
        self.run(name, arguments);
        self.last_work()
    }

    fn run(&self, name: &str, arguments: &[u64]) {
        // SAFETY: the methods above pass what each function takes.
        assert_eq!(unsafe { self.call(name, arguments) }, 0, "{name} failed");
    }
}

fn apply(function: AnyFunction, arguments: &[u64]) -> u32 {
    let [a, b, c, d, e, f, g, h, i, j, k] = std::array::from_fn(|at| arguments.get(at).copied().unwrap_or(0));
    function(a, b, c, d, e, f, g, h, i, j, k)
}

/// What `call` writes at the address that it is given.
fn written<T: Default>(call: impl FnOnce(u64)) -> T {
    let mut value = T::default();
    call(ptr::from_mut(&mut value).expose_provenance() as u64);
    value
}
