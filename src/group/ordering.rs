//! Making a stream wait for an operation that the host drives, without making the caller wait.
//!
//! CUDA waits for all streams when it loads a kernel, and may hold up other threads' calls meanwhile. So no GPU
//! stream may wait for an operation whose kernels, or those that follow it, have yet to be loaded. That is the case
//! the first time, which the caller therefore waits for. A later one that still lacks a kernel reduces on the host.

use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashSet};

use super::buffer::Buffer;
use crate::device::{Device, Fence, Stream};
use crate::dtype::DType;
use crate::error::Result;
use crate::sync::wait::Deadline;
use crate::transfer::signal::Signal;

/// Which kinds of operation have used CUDA before.
#[derive(Default)]
pub struct WarmUp {
    seen: Mutex<FxHashSet<u64>>,
    /// The end of the latest collective that was the first of its kind.
    latest_first: Mutex<Option<Fence>>,
}

/// What a kernel for `buffer` depends on.
pub fn form_of(buffer: &Buffer) -> (usize, DType, bool, usize) {
    (buffer.bytes.len(), buffer.dtype, buffer.bytes.on_gpu(), buffer.bytes.address() % 16)
}

impl WarmUp {
    const MAX_KINDS: usize = 1 << 16;

    pub fn is_first(&self, device: &Device, kind: impl Hash) -> bool {
        // A load that was refused after all makes every kind new again.
        let kind = (kind, device.gpu().map(|gpu| gpu.host_waits.refusals()));
        let mut seen = self.seen.lock();
        if seen.len() == Self::MAX_KINDS {
            seen.clear();
        }
        seen.insert(FxBuildHasher.hash_one(kind))
    }

    pub fn note_collective(&self, device: &Device, kind: impl Hash, end: &Fence) {
        if self.is_first(device, kind) {
            *self.latest_first.lock() = Some(end.clone());
        }
    }

    /// Waits for the collectives that may load kernels. Each has deadlines of its own.
    pub fn wait(&self) -> Result<()> {
        let latest = self.latest_first.lock().clone();
        latest.map_or(Ok(()), |end| end.wait(&Deadline::after(Duration::MAX)))
    }
}

/// Holds up later work on `stream` until `wait`, which runs on a thread of the library, has returned.
pub fn hold_stream(stream: &Arc<Stream>, wait: impl FnOnce() + Send + 'static) -> Result<()> {
    let Some(gpu) = stream.device().gpu() else { return stream.launch_host(wait) };
    let (ended, waiting) = (Arc::<Signal>::default(), gpu.host_waits.begin());
    let set = Arc::clone(&ended);
    stream.run_beside(move || {
        wait();
        set.set(Ok(()));
    })?;
    ended.precede(stream, Deadline::after(Duration::MAX))?;
    // This runs after the work that releases the stream.
    stream.run_beside(move || drop(waiting))
}
