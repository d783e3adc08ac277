//! Queue pairs between the processes of one host.

use super::provider;
use crate::error::{Result, bail};

pub struct MappedRegion(std::ops::Range<usize>);

impl MappedRegion {
    pub fn address(&self) -> usize {
        self.0.start
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }
}

pub fn host_id() -> u64 {
    // SAFETY: it only reads a number.
    unsafe { libc::gethostid() as u64 }
}

pub fn open() -> Result<Box<dyn provider::Nic>> {
    bail!(Unsupported, "this build has no shm provider")
}
