//! Pages of this process's address space, as libc gives them.

use std::io;
use std::ops::Range;
use std::os::fd::RawFd;
use std::sync::LazyLock;

use super::limits;
use crate::sync::wait::uncancelled;

pub const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

pub fn size() -> usize {
    // SAFETY: it only reads a number.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The whole pages that hold `bytes`.
pub fn around(bytes: &Range<usize>) -> Range<usize> {
    bytes.start - bytes.start % size()..bytes.end.next_multiple_of(size())
}

pub fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start.max(other.start) < one.end.min(other.end)
}

/// The address of a new mapping for reading and writing. `flags` lacks `MAP_FIXED`.
pub fn map(len: usize, flags: i32, file: RawFd, offset: usize) -> io::Result<usize> {
    // SAFETY: a new mapping, at an address of the kernel's choice.
    let address = unsafe { libc::mmap(std::ptr::null_mut(), len, READ_WRITE, flags, file, offset as i64) };
    if address == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(address as usize) }
}

/// Zeros, which take no memory until they are touched.
pub fn map_private(len: usize) -> io::Result<usize> {
    map(len, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE, -1, 0)
}

/// Whether `len` more bytes could be mapped at this moment.
pub fn are_free(len: usize) -> bool {
    // Otherwise only a full table of mappings is in the way, and after `mlockall` a large probe would take real memory.
    let len = if are_limited() { len } else { size() };
    // SAFETY: the mapping is new.
    map_private(len).map(|start| unsafe { unmap(start, len) }).is_ok()
}

/// Whether the kernel may refuse memory. Otherwise it grants small requests, and ends a process when it runs out.
pub fn are_limited() -> bool {
    static IS_STRICT: LazyLock<bool> = LazyLock::new(|| {
        uncancelled(|| std::fs::read("/proc/sys/vm/overcommit_memory"))
            .is_ok_and(|mode| mode.starts_with(b"2"))
    });
    [libc::RLIMIT_AS, libc::RLIMIT_DATA].into_iter().any(|resource| limits::soft(resource).is_some())
        || *IS_STRICT
}

/// # Safety
/// The pages are a mapping of the caller's that nothing uses any more.
pub unsafe fn unmap(address: usize, len: usize) {
    // SAFETY: the pages are the caller's own mapping, and nothing uses them.
    unsafe {
        // The kernel merges neighbours, and with no mapping left it cannot split them again.
        if libc::munmap(address as *mut _, len) != 0 {
            libc::madvise(address as *mut _, len, libc::MADV_DONTNEED);
        }
    }
}

pub fn is_readable(address: usize) -> bool {
    // With no waiters to move, this only compares the word, and reports a fault where a load would raise one.
    let (word, operation) = (address & !3, libc::FUTEX_CMP_REQUEUE | libc::FUTEX_PRIVATE_FLAG);
    // SAFETY: the kernel checks the address, and writes nothing.
    let failed = unsafe { libc::syscall(libc::SYS_futex, word, operation, 0, 0_usize, word, 0) } < 0;
    !failed || io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
}
