//! The few CUPTI functions that the shim calls, all common to CUDA 12 and 13.
//!
//! cudarc's own calls would search for a library themselves, panic on a missing symbol, and return Rust enums, for
//! which a value from a newer CUPTI is undefined behaviour. So these are typed with plain integers.

use std::ffi::{CStr, c_void};

use cudarc::cupti::sys::CUptiResult;
use tokenprobe_abi::shim::Passive;

use crate::host;
use crate::libraries::Library;

pub(crate) type Subscriber = usize;
type Callback = unsafe extern "C" fn(user: usize, domain: u32, id: u32, data: *const c_void);
type BufferRequested = unsafe extern "C" fn(buffer: *mut *mut u8, size: *mut usize, max_records: *mut usize);
type BufferCompleted = unsafe extern "C" fn(context: usize, stream: u32, buffer: *mut u8, size: usize, valid: usize);

pub(crate) struct Cupti {
    pub(crate) version: u32,
    pub(crate) subscribe: extern "C" fn(&mut Subscriber, Callback, user: usize) -> Status,
    pub(crate) enable_callback: extern "C" fn(enable: u32, Subscriber, domain: u32, id: u32) -> Status,
    pub(crate) register_clock: extern "C" fn(extern "C" fn() -> u64) -> Status,
    /// For attributes whose value is a `size_t`.
    pub(crate) set_attribute: extern "C" fn(attribute: u32, size: &mut usize, value: &mut usize) -> Status,
    pub(crate) register_buffers: extern "C" fn(BufferRequested, BufferCompleted) -> Status,
    pub(crate) enable: extern "C" fn(kind: u32) -> Status,
    pub(crate) disable: extern "C" fn(kind: u32) -> Status,
    pub(crate) flush: extern "C" fn(flags: u32) -> Status,
    pub(crate) dropped: extern "C" fn(context: usize, stream: u32, dropped: &mut usize) -> Status,
    pub(crate) next_record: unsafe extern "C" fn(buffer: *mut u8, valid: usize, record: &mut *mut u8) -> Status,
}

/// A `CUptiResult`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Status(u32);

impl Status {
    pub(crate) fn is(self, result: CUptiResult) -> bool {
        self.0 == result as u32
    }

    pub(crate) fn check(self) -> Result<(), Passive> {
        if self.is(CUptiResult::CUPTI_SUCCESS) {
            Ok(())
        } else if self.is(CUptiResult::CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED) {
            Err(Passive::Held)
        } else {
            Err(Passive::CuptiFailed(self.0))
        }
    }
}

impl Cupti {
    pub(crate) fn resolve(library: &Library) -> Result<Self, Passive> {
        let mut version = 0;
        // SAFETY: each type is the one that the function has in the headers of every version that `is_safe` accepts.
        unsafe {
            function::<extern "C" fn(&mut u32) -> Status>(library, c"cuptiGetVersion")?(&mut version).check()?;
            if !is_safe(version) {
                return Err(Passive::CuptiVersion(version));
            }
            Ok(Self {
                version,
                subscribe: function(library, c"cuptiSubscribe")?,
                enable_callback: function(library, c"cuptiEnableCallback")?,
                register_clock: function(library, c"cuptiActivityRegisterTimestampCallback")?,
                set_attribute: function(library, c"cuptiActivitySetAttribute")?,
                register_buffers: function(library, c"cuptiActivityRegisterCallbacks")?,
                enable: function(library, c"cuptiActivityEnable")?,
                disable: function(library, c"cuptiActivityDisable")?,
                flush: function(library, c"cuptiActivityFlushAll")?,
                dropped: function(library, c"cuptiActivityGetNumDroppedRecords")?,
                next_record: function(library, c"cuptiActivityGetNextRecord")?,
            })
        }
    }
}

/// CUDA 12 counts its versions, and 24 is 12.6, before which tracing whole graphs can crash. CUDA 13 writes them as
/// MMmmpp, and its first can crash in a flush. A later major version may drop these functions or move fields.
fn is_safe(version: u32) -> bool {
    matches!(version, 24..100 | 130_001..140_000)
}

/// # Safety
///
/// As [`Library::function`].
unsafe fn function<F>(library: &Library, name: &CStr) -> Result<F, Passive> {
    // SAFETY: the caller's promise.
    unsafe { library.function(name) }.ok_or_else(|| {
        host::debug(format_args!("CUPTI has no {name:?}"));
        Passive::CuptiIncomplete
    })
}
