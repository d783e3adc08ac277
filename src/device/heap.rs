//! Checks that keep a full heap from aborting the process. Work whose bookkeeping grows with its input asks for
//! room before it starts, or every so often as it goes, and has that room until its call returns.

use std::collections::VecDeque;

use super::Device;
use crate::error::{Result, ensure};
use crate::os::reserve::{self, SMALL_BYTES};

fn trim_pools() {
    Device::cpu().trim_pools();
}

/// Holds about `bytes_each` for each of `count` items, and fails if the heap has no room for that.
#[inline]
pub fn check_room(count: usize, bytes_each: usize) -> Result<()> {
    reserve::check_room(count.saturating_mul(bytes_each), trim_pools)
}

/// Fails while the heap is full.
#[inline]
pub fn check() -> Result<()> {
    check_room(0, 0)
}

/// Fails unless another `library` could allocate `bytes` now.
pub fn check_free(bytes: usize, library: &str) -> Result<()> {
    reserve::check_free(bytes, trim_pools).map_err(|cause| cause.context(library))
}

/// Before the CUDA driver opens a GPU, or makes a stream, a module or a graph.
pub fn check_for_driver() -> Result<()> {
    check_free(128 << 20, "the CUDA driver")
}

/// [`check_room`] for a call's lists that have reached `count` items, and may have to move to larger memory. It
/// looks only at some counts.
#[inline]
pub fn check_growth(count: usize, bytes_each: usize) -> Result<()> {
    // An odd period, since a queue whose length rests on a multiple would be checked at every entry.
    let is_due = count > 0 && count.is_multiple_of((2 * SMALL_BYTES / bytes_each) | 1);
    if is_due { check_room(count, bytes_each) } else { Ok(()) }
}

/// Room for the tables that list an object's transfers, messages or publications, which outlive any call.
#[derive(Default)]
pub struct TableRoom(reserve::ListRoom);

impl TableRoom {
    /// The most heap that an entry takes while the tables grow.
    const ENTRY_BYTES: usize = 2 << 10;

    /// Before they get `count` entries. Short ones live on the shared reserve, even when the heap is full.
    #[inline]
    pub fn check(&self, count: usize) -> Result<()> {
        if count <= SMALL_BYTES / Self::ENTRY_BYTES {
            self.0.release();
            return Ok(());
        }
        check().and_then(|()| self.0.hold(count * Self::ENTRY_BYTES, trim_pools))
    }
}

/// Makes room for `more` entries in a list that outlives the call.
#[inline]
pub fn reserve<T>(list: &mut Vec<T>, more: usize) -> Result<()> {
    if more <= list.capacity() - list.len() {
        return Ok(());
    }
    grow(list.len() + more, size_of::<T>(), || list.try_reserve(more).is_ok())
}

/// Makes room for `count` entries in all.
#[inline]
pub fn reserve_queue<T>(queue: &mut VecDeque<T>, count: usize) -> Result<()> {
    if count <= queue.capacity() {
        return Ok(());
    }
    grow(count, size_of::<T>(), || queue.try_reserve(count - queue.len()).is_ok())
}

/// A short list may live on the reserve.
#[cold]
fn grow(count: usize, bytes_each: usize, mut try_reserve: impl FnMut() -> bool) -> Result<()> {
    let is_short = count.saturating_mul(bytes_each) <= SMALL_BYTES / 16;
    let fits = if is_short { try_reserve() } else { reserve::without(try_reserve) };
    ensure!(fits, OutOfMemory, "the heap has no room for a list of {count}");
    Ok(())
}
