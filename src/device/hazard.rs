//! Which unfinished stream work touches a block of memory.
//!
//! Work on one stream is ordered already and costs only a ticket. Another stream, or the host,
//! waits for the marks that it conflicts with. The marks stay with a block in the pool, so memory
//! that is freed while in use is never handed to work that could overtake that use.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Fence, Stream};
use crate::error::Result;
use crate::wait::Deadline;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    /// A write, with or without reads.
    Write,
}

/// One piece of enqueued work.
#[derive(Clone)]
pub(super) struct Mark {
    pub stream: Arc<Stream>,
    pub ticket: u64,
    /// Without it, a waiter has to wait for all that the stream holds by then.
    pub fence: Option<Fence>,
}

impl Mark {
    pub fn is_known_done(&self) -> bool {
        self.stream.is_known_past(self.ticket)
    }

    fn is_done(&self) -> bool {
        // A failed query is a sticky device error: nothing more will run.
        self.is_known_done()
            || self.fence.as_ref().map_or_else(|| self.stream.is_idle(), Fence::is_done).unwrap_or(true)
    }

    pub fn fence(&self) -> Result<Fence> {
        self.fence.clone().map_or_else(|| self.stream.fence_at(self.ticket), Ok)
    }

    pub fn wait(&self, deadline: &Deadline) -> Result<()> {
        if self.is_known_done() {
            return self.stream.check_health();
        }
        self.fence()?.wait(deadline)?;
        self.stream.note_past(self.ticket);
        Ok(())
    }
}

pub(super) type Marks = SmallVec<[Mark; 2]>;

#[derive(Default)]
pub(super) struct Hazards {
    write: Option<Mark>,
    /// Since that write: the latest read of each stream.
    reads: SmallVec<[Mark; 1]>,
}

impl Hazards {
    /// The work that must end before `access`.
    pub fn conflicts(&self, access: Access) -> impl Iterator<Item = &Mark> {
        self.write.iter().chain(if access == Access::Write { &self.reads[..] } else { &[] })
    }

    pub fn record(&mut self, access: Access, stream: &Arc<Stream>, ticket: u64, fence: Option<&Fence>) {
        let earlier = match access {
            Access::Write => {
                self.reads.retain(|read| Arc::ptr_eq(&read.stream, stream));
                self.write.as_mut()
            }
            Access::Read => self.reads.iter_mut().find(|read| Arc::ptr_eq(&read.stream, stream)),
        };
        if let Some(mark) = earlier.filter(|mark| Arc::ptr_eq(&mark.stream, stream)) {
            (mark.ticket, mark.fence) = (ticket.max(mark.ticket), fence.cloned());
            return;
        }
        let mark = Mark { stream: Arc::clone(stream), ticket, fence: fence.cloned() };
        match access {
            Access::Write => self.write = Some(mark),
            Access::Read => {
                self.reads.retain(|read| !read.is_known_done());
                self.reads.push(mark);
            }
        }
    }

    /// Whether `stream`, or with `None` the host, could do `access` without waiting for others.
    pub fn is_free_for(&self, access: Access, stream: Option<&Stream>) -> bool {
        self.conflicts(access)
            .all(|mark| stream.is_some_and(|own| std::ptr::eq(own, &*mark.stream)) || mark.is_done())
    }
}
