//! The CPU as a device: host memory, and streams that really run in the background.

mod memory;
mod queue;

pub use memory::{SHAREABLE_FROM, check_fits, grow_file, memory_size, shared_file};
pub(super) use memory::{allocate, free};
pub use queue::JobQueue;
pub(super) use queue::PlainJob;
