//! Large copies and fills on the host. One core reaches a fraction of what PCIe carries.

use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use crate::error::{Result, catch_panic};
use crate::sync::threads;

/// Long enough to be worth a thread's start, and a DMA's.
const CHUNK: usize = 2 << 20;
/// More than this only contend for memory.
const MAX_THREADS: usize = 12;

/// Calls `work` for chunks that cover `0..len`, from several threads. Returns a failure, if there is any.
pub fn in_chunks(len: usize, work: impl Fn(Range<usize>) -> Result<()> + Sync) -> Result<()> {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, Into::into));
    if len < 4 * CHUNK {
        return work(0..len);
    }
    let (next, outcome) = (AtomicUsize::new(0), Mutex::new(Ok(())));
    let take_chunks = || {
        let starts = std::iter::repeat_with(|| next.fetch_add(CHUNK, Ordering::Relaxed));
        let mut chunks = starts.take_while(|&start| start < len).map(|start| start..len.min(start + CHUNK));
        if let Err(failure) = catch_panic(|| chunks.try_for_each(&work)) {
            *outcome.lock() = Err(failure);
        }
    };
    let threads = (len / (2 * CHUNK)).min(*CORES).min(MAX_THREADS);
    threads::run_with_helpers("gpurdma-copy", threads.saturating_sub(1), take_chunks);
    outcome.into_inner()
}

/// Copies `len` bytes, and tells `copied` of each part as soon as it is there.
///
/// # Safety
/// Both ranges are host memory that nothing else writes meanwhile.
pub unsafe fn copy(
    from: usize,
    to: usize,
    len: usize,
    copied: impl Fn(Range<usize>) -> Result<()> + Sync,
) -> Result<()> {
    let part = |part: Range<usize>| {
        // SAFETY: both ranges are host memory that nothing else writes meanwhile.
        unsafe { std::ptr::copy((from + part.start) as *const u8, (to + part.start) as *mut u8, part.len()) };
        copied(part)
    };
    match len {
        0 => Ok(()),
        _ if from.abs_diff(to) < len => part(0..len),
        _ => in_chunks(len, part),
    }
}

/// # Safety
/// The range is host memory that nothing else uses meanwhile.
#[inline(always)]
pub unsafe fn zero(address: usize, len: usize) -> Result<()> {
    in_chunks(len, |part| {
        // SAFETY: the range is host memory that nothing else uses meanwhile.
        unsafe { ((address + part.start) as *mut u8).write_bytes(0, part.len()) };
        Ok(())
    })
}
