//! Host memory. It is private unless a local peer may want to map it, so a fork copies it only on a write.

use std::alloc::Layout;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::shared;
use crate::error::{Error, Result, ensure};
use crate::os::{pages, reserve};

/// Smaller private blocks come from the heap, and smaller tensors are not worth sharing.
const LARGE_FROM: usize = 256 << 10;
const HEAP_ALIGNMENT: usize = 256;

static PEERS_EXPECTED: AtomicUsize = AtomicUsize::new(0);

/// While one lives, new large blocks are shared.
pub struct PeersExpected(());

impl PeersExpected {
    pub fn new() -> Self {
        PEERS_EXPECTED.fetch_add(1, Ordering::Relaxed);
        Self(())
    }
}

impl Drop for PeersExpected {
    fn drop(&mut self) {
        PEERS_EXPECTED.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Whether a block should lie in the shared file. One that finds no room there is private, which only costs
/// its peers a second copy.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sharing {
    Never,
    /// Only up to a limit, since a fork has to copy all that is shared.
    InCase,
    Wanted,
}

impl Sharing {
    /// For a block that nobody has asked to share.
    #[inline]
    pub fn usual(capacity: usize) -> Self {
        let may_pay = capacity >= LARGE_FROM && PEERS_EXPECTED.load(Ordering::Relaxed) != 0;
        if may_pay { Self::InCase } else { Self::Never }
    }
}

/// The machine's memory and swap, in bytes.
pub fn memory_size() -> usize {
    static SIZE: LazyLock<usize> = LazyLock::new(|| {
        // SAFETY: all zeros is a valid `sysinfo`, and the call only fills it.
        let info = unsafe {
            let mut info: libc::sysinfo = std::mem::zeroed();
            libc::sysinfo(&mut info);
            info
        };
        (info.totalram + info.totalswap) as usize * info.mem_unit as usize
    });
    *SIZE
}

pub fn check_fits(bytes: usize) -> Result<()> {
    let size = memory_size();
    ensure!(bytes <= size, OutOfMemory, "{bytes} bytes are more than the {size} that this machine has");
    Ok(())
}

fn heap_layout(capacity: usize) -> Layout {
    Layout::from_size_align(capacity, HEAP_ALIGNMENT).expect("a small size and a power of two")
}

/// The address of a new block, and its offset in the shared file if it lies there.
pub fn allocate(capacity: usize, sharing: Sharing) -> Result<(usize, Option<u64>)> {
    // The kernel maps any size, and would kill us only when it is touched.
    check_fits(capacity)?;
    if sharing != Sharing::Never {
        let max_in_use =
            if sharing == Sharing::Wanted { usize::MAX } else { (memory_size() / 8).min(4 << 30) };
        match shared::allocate(capacity, max_in_use) {
            Ok((address, offset)) => return Ok((address, Some(offset))),
            Err(cause) => log::info!("peers cannot map a block of {capacity} bytes: {cause}"),
        }
    }
    if capacity >= LARGE_FROM {
        let mapped = pages::map_private(capacity).or_else(|_| {
            shared::trim();
            pages::map_private(capacity)
        });
        return Ok((mapped.map_err(|cause| Error::os("map host memory", cause))?, None));
    }
    // SAFETY: size classes are never zero.
    let address = reserve::without(|| unsafe { std::alloc::alloc(heap_layout(capacity)) });
    ensure!(!address.is_null(), OutOfMemory, "the heap is full");
    Ok((address as usize, None))
}

/// # Safety
/// The arguments describe a block from [`allocate`] that nothing uses any more.
pub unsafe fn free(address: usize, capacity: usize, file_offset: Option<u64>) {
    // SAFETY: the block came from `allocate`, and the caller has finished with it.
    unsafe {
        match file_offset {
            Some(_) => shared::free(address, capacity),
            None if capacity >= LARGE_FROM => pages::unmap(address, capacity),
            None => std::alloc::dealloc(address as *mut u8, heap_layout(capacity)),
        }
    }
}

/// Small blocks come from the heap, which by itself gives back only what lies at its end.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no preconditions.
    unsafe {
        libc::malloc_trim(0)
    };
}
