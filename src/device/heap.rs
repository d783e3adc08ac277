//! Checks that keep a full heap from aborting the process. Work whose bookkeeping grows with its input asks for
//! room before it starts, or every so often as it goes.

use super::Device;
use crate::error::{Result, error};
use crate::os::reserve;

const ITEMS_BETWEEN_CHECKS: usize = 1024;

/// Fails unless the heap has room for about `bytes_each` for each of `count` items.
#[inline]
pub fn check_room(count: usize, bytes_each: usize) -> Result<()> {
    reserve::check_room(count.saturating_mul(bytes_each), || Device::cpu().trim_pools())
}

/// Fails while the heap is full.
#[inline]
pub fn check() -> Result<()> {
    check_room(0, 0)
}

/// [`check_room`] for a loop whose lists have reached `count` items, and may have to move to larger memory.
#[inline]
pub fn check_growth(count: usize, bytes_each: usize) -> Result<()> {
    if count.is_multiple_of(ITEMS_BETWEEN_CHECKS) { check_room(count, bytes_each) } else { Ok(()) }
}

/// Makes room for `more` entries in a list that outlives the call.
#[inline]
pub fn reserve<T>(list: &mut Vec<T>, more: usize) -> Result<()> {
    list.try_reserve(more)
        .map_err(|_| error!(OutOfMemory, "the heap has no room for a list of {}", list.len() + more))
}
