//! Host memory. Large blocks lie in one sparse memfd, so that a local peer can map them.

use std::alloc::Layout;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::{LazyLock, OnceLock};

use parking_lot::Mutex;

use crate::descriptor::{file_size_limit, memory_file};
use crate::error::{Error, Result, ensure, error};
use crate::fork::{self, Block};

/// Smaller blocks come from the heap, since a process may only have so many mappings.
pub const SHAREABLE_FROM: usize = 256 << 10;
const HEAP_ALIGNMENT: usize = 256;
const HUGE_PAGE: usize = 2 << 20;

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

/// The file behind every block that has a file offset. It can grow, and can never shrink.
pub fn shared_file() -> Result<BorrowedFd<'static>> {
    file().map(File::as_fd)
}

fn file() -> Result<&'static File> {
    static FILE: OnceLock<File> = OnceLock::new();
    if let Some(file) = FILE.get() {
        return Ok(file);
    }
    let file = memory_file(c"gpurdma").map_err(|cause| Error::os("create the shared-memory file", cause))?;
    Ok(FILE.get_or_init(|| file))
}

/// Sets the length of a shared-memory file.
pub fn grow_file(file: &File, bytes: u64) -> Result<()> {
    let limit = file_size_limit();
    ensure!(
        bytes <= limit,
        OutOfMemory,
        "shared memory counts as a file, and {bytes} bytes are past the file size limit of {limit}; use `ulimit -f unlimited`"
    );
    file.set_len(bytes).map_err(|cause| Error::os("grow a shared-memory file", cause))
}

fn heap_layout(capacity: usize) -> Layout {
    Layout::from_size_align(capacity, HEAP_ALIGNMENT).expect("a small size and a power of two")
}

/// The address of a new block, and its offset in the shared file if it lies there.
pub fn allocate(capacity: usize) -> Result<(usize, Option<u64>)> {
    if capacity < SHAREABLE_FROM {
        // SAFETY: size classes are never zero.
        let address = unsafe { std::alloc::alloc(heap_layout(capacity)) };
        return if address.is_null() {
            Err(error!(OutOfMemory, "the heap is full"))
        } else {
            Ok((address as usize, None))
        };
    }
    // The kernel maps a sparse file of any size, and would kill us only when it is touched.
    check_fits(capacity)?;
    static FILE_END: Mutex<u64> = Mutex::new(0);
    let file = file()?;
    let offset = {
        let mut end = FILE_END.lock();
        let grown = *end + capacity.next_multiple_of(HUGE_PAGE) as u64;
        grow_file(file, grown)?;
        std::mem::replace(&mut *end, grown)
    };
    let protection = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: a new mapping, at an address of the kernel's choice, of a part of the file that is ours alone.
    let address = unsafe {
        libc::mmap(
            std::ptr::null_mut(),
            capacity,
            protection,
            libc::MAP_SHARED,
            file.as_raw_fd(),
            offset as i64,
        )
    };
    if address == libc::MAP_FAILED {
        return Err(Error::errno("map host memory"));
    }
    // SAFETY: advice about our own mapping changes no contents.
    unsafe { libc::madvise(address, capacity, libc::MADV_HUGEPAGE) };
    // SAFETY: `free` forgets it before it unmaps it.
    unsafe { fork::shield_block(address as usize, Block { len: capacity, file: file.as_raw_fd(), offset }) };
    Ok((address as usize, Some(offset)))
}

/// # Safety
/// The arguments describe a block from [`allocate`] that nothing uses any more.
pub unsafe fn free(address: usize, capacity: usize, file_offset: Option<u64>) {
    // SAFETY: as the caller promises.
    unsafe {
        if file_offset.is_none() {
            return std::alloc::dealloc(address as *mut u8, heap_layout(capacity));
        }
        fork::forget_block(address);
        libc::madvise(address as *mut _, capacity, libc::MADV_REMOVE);
        libc::munmap(address as *mut _, capacity);
    }
}
