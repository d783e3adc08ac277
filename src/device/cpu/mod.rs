//! The CPU as a device: host memory, and streams that really run in the background.

mod memory;
mod queue;
mod shared;

pub use memory::{PeersExpected, check_fits, memory_size};
pub(super) use memory::{Sharing, allocate, free, trim_heap};
pub use queue::JobQueue;
pub(super) use queue::{PlainJob, finish_before_fork};
pub use shared::{Anchor, detach, grow_file, is_shared, shared_file, withdraw};
