//! A copy of what a collective overwrites, to put back if the call fails.

use std::sync::Arc;

use super::Collective;
use crate::device::{Access, Device, Queue, Storage, Stream};
use crate::error::{Error, Result};
use crate::group::buffer::{BlockingCopier, Bytes};

pub struct Backup {
    pub original: Bytes,
    pub copy: Bytes,
    /// Holds the copy, unless that lies in the workspace.
    storage: Option<Arc<Storage>>,
}

impl Collective {
    /// Whether it writes over an input that its caller would need for a retry.
    pub fn overwrites_input(&self) -> bool {
        self.operation.reduction().is_some()
            && self.input.bytes.overlaps(&self.output.bytes)
            && !self.is_disposable
    }
}

impl Backup {
    /// Smaller ones fit the workspace.
    pub const LARGE_FROM: usize = 256 << 10;

    /// A collective that has room to run does not fail for want of room for its backup.
    pub fn or_warn(made: Result<Self>) -> Option<Self> {
        made.inspect_err(|cause| log::warn!("a reduction in place has no backup: {cause}")).ok()
    }

    /// `failure`, of a call whose input could not be put back.
    pub fn missed(failure: Error) -> Error {
        Error::new(
            failure.status(),
            format_args!("{failure}; the input is partly overwritten, so fill it again before a retry"),
        )
    }

    /// Of host memory, in `room`, which outlives it.
    pub fn within(copier: &BlockingCopier, original: Bytes, room: Bytes) -> Result<Self> {
        copier.copy(original, room).map(|()| Self { original, copy: room, storage: None })
    }

    /// Of host memory.
    pub fn on_host(copier: &BlockingCopier, original: Bytes) -> Result<Self> {
        let backup = Self::in_storage(original, Storage::idle(Device::cpu(), original.len())?);
        copier.copy(original, backup.copy).map(|()| backup)
    }

    /// Of GPU memory, before the later work of `stream`. The caller waits for that stream before it lets go of the
    /// memory.
    pub fn on_gpu(stream: &Arc<Stream>, original: Bytes) -> Result<Self> {
        let backup = Self::reserve(stream, original)?;
        backup.save_on(stream, &[]).map(|()| backup)
    }

    /// Room for [`Backup::save_on`] that stream.
    pub fn reserve(stream: &Arc<Stream>, original: Bytes) -> Result<Self> {
        Ok(Self::in_storage(original, Storage::on_stream(stream, original.len())?))
    }

    pub fn save_on(&self, stream: &Arc<Stream>, uses: &[(&Storage, Access)]) -> Result<()> {
        self.enqueue(stream, self.original, self.copy, uses)
    }

    /// For work on the copy.
    pub fn uses(&self) -> Option<(&Storage, Access)> {
        self.storage.as_deref().map(|storage| (storage, Access::Write))
    }

    fn in_storage(original: Bytes, storage: Arc<Storage>) -> Self {
        // SAFETY: the storage is kept beside it.
        Self { original, copy: unsafe { Bytes::of(&storage) }, storage: Some(storage) }
    }

    fn enqueue(
        &self,
        stream: &Arc<Stream>,
        from: Bytes,
        to: Bytes,
        uses: &[(&Storage, Access)],
    ) -> Result<()> {
        // SAFETY: the copy is marked as in use, and the original is the collective's until the stream has passed.
        let copy = |queue: Queue| unsafe { stream.copy_raw(queue, from.address(), to.address(), from.len()) };
        stream.enqueue_marked(uses.iter().copied().chain(self.uses()), false, copy).map(drop)
    }

    pub fn restore(&self, copier: &BlockingCopier) -> Result<()> {
        copier.copy(self.copy, self.original)
    }

    /// Enqueues [`Backup::restore`] on the stream that made the copy.
    pub fn restore_on(&self, stream: &Arc<Stream>, uses: &[(&Storage, Access)]) -> Result<()> {
        self.enqueue(stream, self.copy, self.original, uses)
    }
}
