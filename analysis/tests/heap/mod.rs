//! An allocator that keeps count, for the tests of memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

#[derive(Clone, Copy, Default)]
pub(crate) struct Heap {
    pub(crate) allocations: usize,
    pub(crate) bytes: isize,
    pub(crate) peak: isize,
}

thread_local! {
    static HEAP: Cell<Heap> = const { Cell::new(Heap { allocations: 0, bytes: 0, peak: 0 }) };
}

struct Counting;

// SAFETY: Every call is passed on to the system's allocator, and the counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP.with(|heap| {
            let Heap { allocations, bytes, peak } = heap.get();
            let bytes = bytes + layout.size() as isize;
            heap.set(Heap { allocations: allocations + 1, bytes, peak: peak.max(bytes) });
        });
        // SAFETY: The caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP.with(|heap| heap.update(|heap| Heap { bytes: heap.bytes - layout.size() as isize, ..heap }));
        // SAFETY: The caller keeps the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// What `work` does to this thread's heap.
pub(crate) fn measure(work: impl FnOnce()) -> Heap {
    HEAP.set(Heap::default());
    work();
    HEAP.get()
}
