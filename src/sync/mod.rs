//! Locks, deadlines, threads, cache lines and lists of weak references.

pub mod bias;
pub mod cache;
pub mod pruning;
pub mod spin_lock;
pub mod threads;
pub mod wait;
