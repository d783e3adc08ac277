//! Which unfinished stream work touches a block of memory.
//!
//! Work on one stream is ordered already and costs only a ticket. Another stream, or the host,
//! waits for the marks that it conflicts with. The marks stay with a block in the pool, so memory
//! that is freed while in use is never handed to work that could overtake that use.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Fence, Stream};
use crate::error::{Result, Status};
use crate::sync::wait::Deadline;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    /// A write, with or without reads.
    Write,
}

/// One piece of enqueued work.
#[derive(Clone)]
pub struct Mark {
    pub(super) stream: Arc<Stream>,
    pub(super) ticket: u64,
    /// Without it, a waiter has to wait for all that the stream holds by then.
    pub(super) fence: Option<Fence>,
}

impl Mark {
    pub fn stream(&self) -> &Arc<Stream> {
        &self.stream
    }

    pub fn is_known_done(&self) -> bool {
        self.stream.is_known_past(self.ticket)
    }

    fn shares_stream(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.stream, &other.stream)
    }

    /// Whether the work has ended once all of `awaited` has.
    fn is_covered_by(&self, awaited: &[Self]) -> bool {
        self.is_known_done()
            || awaited.iter().any(|mark| mark.shares_stream(self) && mark.ticket >= self.ticket)
    }

    /// It never goes back, although threads that share its stream may report out of order.
    fn advance_to(&mut self, work: &Self) {
        if work.ticket >= self.ticket {
            (self.ticket, self.fence) = (work.ticket, work.fence.clone());
        }
    }

    /// Whether the work has ended. Repeated polls see it end even if the stream is never idle.
    pub fn poll(&mut self) -> Result<bool> {
        let done = self.is_known_done()
            || self.fence.as_ref().map_or_else(|| self.stream.is_idle(), Fence::is_done)?;
        if done {
            self.stream.note_past(self.ticket);
            self.stream.check_health()?;
        } else if self.fence.is_none() {
            self.fence = Some(self.fence()?);
        }
        Ok(done)
    }

    /// Whether the work will touch its memory no more.
    pub(super) fn has_let_go(&mut self) -> bool {
        // After a device error CUDA runs nothing more. A CPU stream does run on after a failure.
        self.poll().unwrap_or_else(|cause| {
            self.is_known_done() || (self.stream.device().gpu().is_some() && cause.status() == Status::Device)
        })
    }

    pub fn fence(&self) -> Result<Fence> {
        self.fence.clone().map_or_else(|| self.stream.fence_at(self.ticket), Ok)
    }

    pub fn wait(&self, deadline: &Deadline) -> Result<()> {
        if self.is_known_done() {
            return self.stream.check_health();
        }
        match &self.fence {
            None if self.stream.device().gpu().is_some() => self.stream.synchronize(deadline)?,
            _ => self.fence()?.wait(deadline)?,
        }
        self.stream.note_past(self.ticket);
        Ok(())
    }
}

pub(super) type Marks = SmallVec<[Mark; 2]>;

#[derive(Default)]
pub(super) struct Hazards {
    write: Option<Mark>,
    /// Since that write: the latest read of each stream. Also earlier work that it may overtake.
    reads: SmallVec<[Mark; 1]>,
}

impl Hazards {
    /// The work that must end before `access`.
    pub fn conflicts(&self, access: Access) -> impl Iterator<Item = &Mark> {
        self.write.iter().chain(if access == Access::Write { &self.reads[..] } else { &[] })
    }

    /// Adds work that cannot end before `awaited` has.
    pub fn record(&mut self, access: Access, work: &Mark, awaited: &[Mark]) {
        if access == Access::Read {
            return self.add_read(work);
        }
        // A write stands for what it waited for, but not for what other threads enqueued meanwhile.
        self.reads.retain(|read| read.shares_stream(work) || !read.is_covered_by(awaited));
        match &mut self.write {
            Some(write) if write.shares_stream(work) => write.advance_to(work),
            write => {
                if let Some(raced) = write.replace(work.clone()).filter(|old| !old.is_covered_by(awaited)) {
                    self.add_read(&raced);
                }
            }
        }
    }

    fn add_read(&mut self, work: &Mark) {
        match self.reads.iter_mut().find(|read| read.shares_stream(work)) {
            Some(read) => read.advance_to(work),
            None => {
                self.reads.retain(|read| !read.is_known_done());
                self.reads.push(work.clone());
            }
        }
    }

    /// Whether `stream`, or with `None` the host, could do `access` without waiting for others.
    #[inline(always)]
    pub fn is_free_for(&mut self, access: Access, stream: Option<&Stream>) -> bool {
        // Idle memory is the usual case in a pool, and needs no call.
        self.write.is_none() && self.reads.is_empty() || self.have_conflicts_let_go(access, stream)
    }

    fn have_conflicts_let_go(&mut self, access: Access, stream: Option<&Stream>) -> bool {
        let reads = if access == Access::Write { &mut self.reads[..] } else { &mut [] };
        (self.write.iter_mut().chain(reads))
            .all(|mark| stream.is_some_and(|own| std::ptr::eq(own, &*mark.stream)) || mark.has_let_go())
    }
}
