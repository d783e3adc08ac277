//! Heap memory that is set aside, because Rust aborts the process when an allocation fails.
//!
//! The first failure frees the reserve, which lets the calls under way end. Further work is then
//! refused until it can be set aside again. Work that needs more than the reserve first tries the heap.

use std::ffi::c_void;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};

use crate::error::{Result, ensure};

/// It is never touched, so it costs only address space.
const SIZES: [usize; 3] = [16 << 20, 4 << 20, 1 << 20];
/// A thread other than the first gets heaps of 64 MiB, each out of twice that. Once there is no room for
/// another, malloc gives each of its allocations a page, which is about this many times their size.
const PAGE_WASTE: usize = 16;
const THREAD_HEAP: usize = 128 << 20;

static RESERVE: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
/// What is left of the reserve for one call, once the longest list has grown.
static SPARE_BYTES: AtomicUsize = AtomicUsize::new(0);
static LIST_BYTES: AtomicUsize = AtomicUsize::new(0);

/// Fails unless the heap has room for `bytes`, and the reserve is there. `make_room` frees what is only cached.
#[inline]
pub fn check_room(bytes: usize, make_room: fn()) -> Result<()> {
    let is_covered = bytes < SPARE_BYTES.load(Ordering::Relaxed) / PAGE_WASTE;
    if is_covered && !RESERVE.load(Ordering::Relaxed).is_null() { Ok(()) } else { try_heap(bytes, make_room) }
}

/// For a list that grows where nothing may fail, and now takes `bytes`. The reserve will cover its next doubling.
#[inline]
pub fn allow_for_list(bytes: usize) {
    if bytes > SIZES[2] / 4 && 2 * bytes > LIST_BYTES.load(Ordering::Relaxed) {
        LIST_BYTES.fetch_max(2 * bytes, Ordering::Relaxed);
        if !refill(SIZES[0]) {
            release();
        }
    }
}

/// A list has shrunk. Those that are still long say so again with their next entries.
pub fn forget_lists() {
    LIST_BYTES.store(0, Ordering::Relaxed);
}

#[cold]
fn try_heap(bytes: usize, make_room: fn()) -> Result<()> {
    const REMEDY: &str = "destroy something, or raise `ulimit -v` or vm.max_map_count";
    let is_there = !RESERVE.load(Ordering::Relaxed).is_null();
    let is_whole = is_there && SPARE_BYTES.load(Ordering::Relaxed) == SIZES[0];
    let has_reserve = is_whole || refill(SIZES[0]) || !RESERVE.load(Ordering::Relaxed).is_null() || {
        make_room();
        SIZES.into_iter().any(refill)
    };
    ensure!(has_reserve, OutOfMemory, "the heap is full; {REMEDY}");
    if bytes < SPARE_BYTES.load(Ordering::Relaxed) / PAGE_WASTE {
        return Ok(());
    }
    // SAFETY: they have no preconditions.
    let is_first_thread = unsafe { libc::gettid() == libc::getpid() };
    let waste = if is_first_thread { 0 } else { bytes.saturating_mul(PAGE_WASTE).min(THREAD_HEAP) };
    let needed = bytes.saturating_add(waste);
    let fits = has_room(needed) || {
        make_room();
        has_room(needed)
    };
    ensure!(fits, OutOfMemory, "the heap has no room for the {needed} bytes that this may take; {REMEDY}");
    Ok(())
}

/// In several blocks, since the kernel refuses a single one that exceeds the machine's memory.
fn has_room(bytes: usize) -> bool {
    const MAX_BLOCKS: usize = 64;
    let size = bytes.div_ceil(MAX_BLOCKS).max(bytes.min(1 << 30));
    let mut blocks = [std::ptr::null_mut(); MAX_BLOCKS];
    let fits = blocks.iter_mut().zip((0..bytes).step_by(size.max(1))).all(|(block, start)| {
        *block = allocate(size.min(bytes - start));
        !block.is_null()
    });
    // SAFETY: each is null or from `malloc`.
    blocks.into_iter().for_each(|block| unsafe { libc::free(block) });
    fits
}

fn allocate(bytes: usize) -> *mut c_void {
    // SAFETY: it has no preconditions. In sight of its `free`, the compiler would assume that it succeeds.
    std::hint::black_box(unsafe { libc::malloc(bytes) })
}

fn refill(spare_bytes: usize) -> bool {
    let block = allocate(spare_bytes + LIST_BYTES.load(Ordering::Relaxed));
    if !block.is_null() {
        SPARE_BYTES.store(spare_bytes, Ordering::Relaxed);
        replace(block);
    }
    !block.is_null()
}

#[cold]
pub(super) fn release() {
    replace(std::ptr::null_mut());
}

fn replace(block: *mut c_void) {
    // SAFETY: the reserve is null or from `malloc`, and the swap makes it ours alone.
    unsafe { libc::free(RESERVE.swap(block, Ordering::AcqRel)) };
}
