//! Checks that keep a full heap from aborting the process. Work whose bookkeeping grows with its input asks for
//! room before it starts, or every so often as it goes.

use std::collections::VecDeque;

use super::Device;
use crate::error::{Error, Result, error};
use crate::os::reserve;

const BYTES_BETWEEN_CHECKS: usize = 256 << 10;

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

/// [`check_room`] for lists that have reached `count` items, and may have to move to larger memory. It looks only
/// at some counts, and so lets short lists live on the reserve.
#[inline]
pub fn check_growth(count: usize, bytes_each: usize) -> Result<()> {
    // An odd period, since a queue whose length rests on a multiple would be checked at every entry.
    let is_due = count > 0 && count.is_multiple_of((BYTES_BETWEEN_CHECKS / bytes_each) | 1);
    if is_due { check_room(count, bytes_each) } else { Ok(()) }
}

/// Makes room for `more` entries in a list that outlives the call.
#[inline]
pub fn reserve<T>(list: &mut Vec<T>, more: usize) -> Result<()> {
    list.try_reserve(more).map_err(|_| no_room(list.len() + more))
}

/// Makes room for `count` entries in all.
#[inline]
pub fn reserve_queue<T>(queue: &mut VecDeque<T>, count: usize) -> Result<()> {
    queue.try_reserve(count.saturating_sub(queue.len())).map_err(|_| no_room(count))
}

#[cold]
fn no_room(count: usize) -> Error {
    error!(OutOfMemory, "the heap has no room for a list of {count}")
}
