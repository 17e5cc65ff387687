//! A limit on the text that is held, wherever it waits.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::Miss;

/// The bytes that are left.
pub(super) struct Budget(Arc<AtomicUsize>);

/// A part of a budget, which goes back when this is dropped.
pub(super) struct Lease {
    left: Arc<AtomicUsize>,
    bytes: usize,
}

impl Budget {
    pub(super) fn new(bytes: usize) -> Self {
        Self(Arc::new(AtomicUsize::new(bytes)))
    }

    pub(super) fn lease(&self) -> Lease {
        Lease { left: Arc::clone(&self.0), bytes: 0 }
    }
}

impl Lease {
    pub(super) fn resize(&mut self, bytes: usize) -> Result<(), Miss> {
        if bytes != self.bytes {
            let change = |left: usize| (left + self.bytes).checked_sub(bytes);
            self.left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, change).map_err(|_| Miss::Behind)?;
            self.bytes = bytes;
        }
        Ok(())
    }

    /// Another lease on the same budget.
    pub(super) fn another(&self, bytes: usize) -> Result<Self, Miss> {
        let mut lease = Self { left: Arc::clone(&self.left), bytes: 0 };
        lease.resize(bytes).map(|()| lease)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.left.fetch_add(self.bytes, Ordering::Relaxed);
    }
}
