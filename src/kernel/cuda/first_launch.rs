//! cuBLAS and cuDNN have the driver load a kernel when they first launch it, and that crashes without room.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::device::heap;
use crate::error::Result;

/// Their modules hold hundreds of kernels.
const MODULE_BYTES: usize = 512 << 20;

#[derive(Default)]
pub struct FirstLaunch {
    is_past: AtomicBool,
}

impl FirstLaunch {
    /// Comes before every launch by `library`.
    pub fn check_room(&self, library: &str) -> Result<()> {
        if !self.is_past.load(Relaxed) {
            heap::check_free(MODULE_BYTES, library)?;
            self.is_past.store(true, Relaxed);
        }
        Ok(())
    }
}
