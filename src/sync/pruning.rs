//! Lists of weak references, which would otherwise grow without bound.

use std::sync::{Arc, Weak};

use crate::os::reserve;

/// Appends to a list from which dead entries go whenever it would have to grow.
pub fn push_pruning<T>(list: &mut Vec<T>, entry: T, is_alive: impl FnMut(&T) -> bool) {
    if list.len() == list.capacity() {
        list.retain(is_alive);
        list.reserve(list.len());
    }
    list.push(entry);
    reserve::allow_for_list(list.capacity() * size_of::<T>());
}

pub fn push_weak<T>(list: &mut Vec<Weak<T>>, object: &Arc<T>) {
    push_pruning(list, Arc::downgrade(object), |known| known.strong_count() > 0);
}

/// For a full heap, where each dead entry still holds the memory that its object had.
pub fn prune_now<T>(list: &mut Vec<Weak<T>>) {
    list.retain(|known| known.strong_count() > 0);
    if list.len() < list.capacity() / 4 {
        list.shrink_to_fit();
        reserve::forget_lists();
    }
}
