//! A struct and its buffers, owned by the host or by the device, and never by both.
//!
//! The buffers are packed into one slab on each side, behind the struct, so a move is one copy
//! however many there are. A buffer leaves the slabs only to grow or to adopt the caller's memory.

mod block;
mod buffer;
mod bulk;
mod contents;
mod dirty;
mod guarded;
mod host;
mod loans;
mod moves;
mod state;

use std::sync::Arc;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use smallvec::SmallVec;

pub use buffer::{BufferSpec, Declaration, MoveDirection, PerBuffer};
pub use contents::ExchangeOptions;
pub use state::{ExchangeState, Side};

use self::contents::ExchangeMemory;
use crate::device::{Access, Gate, Mark, Span, Stream};
use crate::error::{Result, ensure, error};
use crate::sync::wait::Deadline;

pub struct Exchange {
    /// For the moves and loans that name no stream.
    stream: Arc<Stream>,
    /// `None` once it is closed.
    inner: Mutex<Option<Inner>>,
}

struct Inner {
    contents: ExchangeMemory,
    owner: Side,
    /// The move that takes it to its owner, until that is seen to have ended.
    pending: Option<Mark>,
    loans: SmallVec<[(Arc<Stream>, Access); 2]>,
    /// The pending move overwrites the host struct, and so its pointers.
    fields_returning: bool,
    /// A span has been given out. Until then nobody looks at the gates.
    shared: bool,
}

/// What [`Exchange::summary`] tells.
pub struct Summary {
    pub state: ExchangeState,
    pub struct_bytes: usize,
    pub buffers: usize,
    pub loans: usize,
}

impl Exchange {
    /// An exchange on the host.
    ///
    /// # Safety
    /// The memory that the declarations adopt is valid until it is replaced or the exchange is closed.
    pub unsafe fn new(
        stream: &Arc<Stream>,
        struct_bytes: usize,
        buffers: &[Declaration],
        options: ExchangeOptions,
    ) -> Result<Self> {
        // SAFETY: the caller keeps adopted memory valid until it is replaced or released.
        let contents = unsafe { ExchangeMemory::new(stream.device(), struct_bytes, buffers, options) }?;
        let inner = Inner {
            contents,
            owner: Side::Host,
            pending: None,
            loans: SmallVec::new(),
            fields_returning: false,
            shared: false,
        };
        Ok(Self { stream: Arc::clone(stream), inner: Mutex::new(Some(inner)) })
    }

    pub fn stream(&self) -> &Arc<Stream> {
        &self.stream
    }

    fn lock(&self) -> Result<MappedMutexGuard<'_, Inner>> {
        MutexGuard::try_map(self.inner.lock(), Option::as_mut)
            .map_err(|_| error!(InvalidHandle, "the exchange has been destroyed"))
    }

    fn check_device(&self, stream: &Stream) -> Result<()> {
        let (ours, theirs) = (self.stream.device(), stream.device());
        ensure!(
            ours == theirs,
            InvalidArgument,
            "the exchange belongs to {ours}, but the stream to {theirs}"
        );
        Ok(())
    }

    /// Notices the end of a pending move, as every call that depends on it does.
    pub fn summary(&self) -> Result<Summary> {
        let mut inner = self.lock()?;
        inner.settle()?;
        Ok(Summary {
            state: inner.state(),
            struct_bytes: inner.contents.struct_bytes,
            buffers: inner.contents.buffers.len(),
            loans: inner.loans.len(),
        })
    }

    /// A buffer's size, direction and the offset of its pointer.
    pub fn describe(&self, index: usize) -> Result<(usize, MoveDirection, usize)> {
        self.lock()?.contents.buffer(index).map(|buffer| (buffer.len, buffer.direction, buffer.offset))
    }

    /// A buffer's bytes on one side, in any state. [`Span::begin`] admits an access to the host side
    /// while the exchange is on the host, and to the device side from the start of the move there
    /// to the start of the move back, as far as loans allow.
    pub fn span(&self, index: usize, side: Side) -> Result<Span> {
        let mut inner = self.lock()?;
        if !std::mem::replace(&mut inner.shared, true) {
            inner.set_gates();
        }
        inner.contents.span(index, side)
    }

    /// Ends all use of the caller's memory. The library's own lives on in spans and unfinished work.
    pub fn close(&self) -> Result<()> {
        let Some(mut inner) = self.inner.lock().take() else { return Ok(()) };
        let mut outcome = Ok(());
        for (stream, access) in std::mem::take(&mut inner.loans) {
            stream.note_use(inner.contents.blocks(Side::Device).map(|block| &*block.storage), access);
            outcome = outcome.and(stream.check_unbroken());
        }
        // Spans outlive the exchange, and from here on streams alone order their use.
        inner.pending = None;
        inner.set_gates();
        let gone = Gate::Closed("its exchange was destroyed while the other side owned it");
        inner.contents.blocks(inner.owner.other()).for_each(|block| block.storage.set_gate(gone));
        // A timeout comes first, since it tells the caller to keep adopted memory.
        inner.contents.release_foreign(&self.stream.deadline()).and(outcome)
    }

    /// Blocks until the move that is pending now, if any, has ended.
    pub fn wait(&self, deadline: &Deadline) -> Result<()> {
        let pending = self.lock()?.pending.clone();
        pending.map_or(Ok(()), |pending| self.wait_for_move(&pending, deadline))
    }

    fn wait_for_move(&self, pending: &Mark, deadline: &Deadline) -> Result<()> {
        pending.wait(deadline)?;
        self.inner.lock().as_mut().map_or(Ok(()), Inner::settle)
    }

    /// Calls `done` on a library thread once the move that is pending now, if any, has ended.
    pub fn notify(self: &Arc<Self>, done: impl FnOnce(Result<()>) + Send + 'static) -> Result<()> {
        let Some(pending) = self.lock()?.pending.clone() else {
            return self.stream.run_beside(|| done(Ok(())));
        };
        let (exchange, stream) = (Arc::clone(self), Arc::clone(pending.stream()));
        stream.run_beside(move || {
            let outcome = exchange.wait_for_move(&pending, &pending.stream().deadline());
            drop((exchange, pending));
            done(outcome);
        })
    }

    /// Makes later work on `stream` wait for the move that is pending now, if any.
    pub fn precede(&self, stream: &Stream) -> Result<()> {
        let pending = self.lock()?.pending.clone();
        pending.map_or(Ok(()), |pending| stream.wait_for(&pending.fence()?))
    }
}

#[cfg(test)]
mod tests;
