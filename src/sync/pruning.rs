//! Lists of weak references, which would otherwise grow without bound.

use std::sync::{Arc, Weak};

/// Appends to a list from which dead entries go whenever it would have to grow.
pub fn push_pruning<T>(list: &mut Vec<T>, entry: T, is_alive: impl FnMut(&T) -> bool) {
    if list.len() == list.capacity() {
        list.retain(is_alive);
        list.reserve(list.len());
    }
    list.push(entry);
}

pub fn push_weak<T>(list: &mut Vec<Weak<T>>, object: &Arc<T>) {
    push_pruning(list, Arc::downgrade(object), |known| known.strong_count() > 0);
}
