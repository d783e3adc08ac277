//! The allocations behind an exchange: its two slabs, and the memory of buffers outside them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::Side;
use super::guarded::{self, Mapping};
use crate::device::cuda::{Pinning, Residence};
use crate::device::{Access, Device, MemoryKind, Storage};
use crate::error::{Result, ensure};

pub struct Allocation {
    pub storage: Arc<Storage>,
    /// The memory is the caller's.
    pub adopted: bool,
    callers_view: Option<Mapping>,
    pinning: Mutex<Option<Pinning>>,
    /// The storage's version when the exchange last arrived on the device.
    arrival_version: AtomicU64,
}

impl Allocation {
    fn own(storage: Arc<Storage>, callers_view: Option<Mapping>) -> Arc<Self> {
        storage.log_writes();
        Arc::new(Self {
            storage,
            adopted: false,
            callers_view,
            pinning: None.into(),
            arrival_version: 0.into(),
        })
    }

    #[inline(always)]
    pub fn allocate(device: &'static Device, side: Side, len: usize, guard: bool) -> Result<Arc<Self>> {
        Ok(match side {
            Side::Device => Self::own(Storage::idle(device, len)?, None),
            Side::Host if guard => {
                guarded::allocate(device, len).map(|(own, view)| Self::own(own, Some(view)))?
            }
            Side::Host => Self::own(Storage::pinned(device, len)?, None),
        })
    }

    /// # Safety
    /// The range, which is not empty, stays valid until the block is dropped and its storage is idle.
    pub unsafe fn adopt(
        device: &'static Device,
        side: Side,
        address: usize,
        len: usize,
    ) -> Result<Arc<Self>> {
        let fits = len <= isize::MAX as usize && address.checked_add(len).is_some();
        ensure!(fits, InvalidArgument, "{len} bytes at {address:#x} run past the end of memory");
        let (mut memory, mut pinning) = (MemoryKind::Host, None);
        if let Some(gpu) = device.gpu() {
            let ends = [gpu.residence(address)?, gpu.residence(address + len - 1)?];
            if side == Side::Device {
                let here = ends == [Residence::Gpu(gpu.index); 2];
                ensure!(
                    here,
                    InvalidArgument,
                    "the device memory of {len} bytes at {address:#x} is not on {device}, or not all of it"
                );
                memory = MemoryKind::Device;
            } else {
                let on_gpu = ends.iter().any(|end| matches!(end, Residence::Gpu(_)));
                ensure!(!on_gpu, InvalidArgument, "the host memory at {address:#x} is on a GPU");
                // SAFETY: the caller keeps the range valid for the block's life.
                (memory, pinning) = (MemoryKind::Pinned, unsafe { gpu.pin(address, len) }?);
            }
        }
        // SAFETY: the caller keeps the range valid for the block's life.
        let storage = unsafe { Storage::borrowed(device, memory, address, len, None) };
        storage.log_writes();
        storage.disclose();
        Ok(Arc::new(Self {
            storage,
            adopted: true,
            callers_view: None,
            pinning: pinning.into(),
            arrival_version: 0.into(),
        }))
    }

    /// Lets adopted memory that overlaps the range be pinned anew. Copies work without, more slowly.
    pub fn unpin_under(&self, address: usize, len: usize) {
        let start = self.storage.address();
        if address < start + self.storage.len() && start < address.saturating_add(len) {
            *self.pinning.lock() = None;
        }
    }

    pub fn callers_address(&self) -> usize {
        self.callers_view.as_ref().map_or(self.storage.address(), |view| view.address)
    }

    /// Opens or shuts the caller's view, if it is guarded.
    pub fn expose(&self, exposed: bool) -> Result<()> {
        self.callers_view.as_ref().map_or(Ok(()), |view| view.expose(exposed))
    }

    pub fn announce(&self, access: Access) -> Result<()> {
        self.storage.announce(access, &(0..self.storage.len()))?;
        self.storage.vouch(access)
    }

    pub fn note_arrival(&self) {
        self.arrival_version.store(self.storage.version(), Relaxed);
    }

    /// Whether a mutable loan, an assignment or a receive has touched it since it arrived.
    pub fn was_written(&self) -> bool {
        self.arrival_version.load(Relaxed) != self.storage.version()
    }
}
