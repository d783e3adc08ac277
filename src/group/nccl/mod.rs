//! Collectives on NCCL, under our deadlines and our control channel.

mod communicator;
mod library;
mod staged;
mod stragglers;

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;

pub use communicator::Communicator;
use staged::Staged;

use super::buffer::Buffer;
use super::collective::{Backup, Collective, CollectiveOp, Signature};
use super::control::{Control, Need};
use super::p2p::Outcome;
use super::reduce::GpuReducer;
use crate::device::{Device, Fence, Span, Storage, Stream};
use crate::error::{Error, Result, error};
use crate::sync::wait::Deadline;

/// Why NCCL cannot be used, if it cannot.
pub fn probe() -> Result<()> {
    library::Library::get().map(drop)
}

/// What it takes to give a failed collective's input back.
struct Undo {
    collective: Collective,
    backup: Option<Backup>,
}

struct PendingCollective {
    communicator: Arc<Communicator>,
    signature: Signature,
    need: Need,
    fence: Fence,
    outcome: Outcome,
    undo: Undo,
    _staged: Option<Staged>,
    /// Runs from when it is the oldest.
    deadline: Option<Deadline>,
    noticed_trouble: Option<Instant>,
}

/// A rank's communicators. They share one stream, so their collectives run in the order of the calls, as NCCL
/// demands.
pub struct Nccl {
    control: Arc<Control>,
    /// Of all the ranks.
    pub world: Arc<Communicator>,
    subgroups: Mutex<Vec<Weak<Communicator>>>,
    pending: Mutex<VecDeque<PendingCollective>>,
    reducer: Mutex<GpuReducer>,
}

impl Nccl {
    /// All ranks call it together.
    pub fn connect(control: &Arc<Control>, device: &'static Device) -> Result<Self> {
        let id: Vec<u8> = match control.rank {
            0 => Communicator::new_id(device).map(Vec::from).inspect(|id| control.mail(None, id))?,
            _ => control.collect(0)?,
        };
        let id = id.try_into().map_err(|_| error!(Format, "rank 0 sent a malformed NCCL id"))?;
        let stream = Stream::new(device, control.timeout)?;
        Ok(Self {
            control: Arc::clone(control),
            world: Communicator::connect(control, &stream, id, control.rank, control.size())?,
            subgroups: Mutex::default(),
            pending: Mutex::default(),
            reducer: Mutex::default(),
        })
    }

    pub fn connect_subgroup(&self, id: [u8; 128], rank: usize, size: usize) -> Result<Arc<Communicator>> {
        // NCCL's set-up may wait for the GPU to be idle.
        self.wait(None, &Deadline::after(std::time::Duration::MAX));
        let communicator = Communicator::connect(&self.control, self.stream(), id, rank, size)?;
        let mut subgroups = self.subgroups.lock();
        subgroups.retain(|other| other.strong_count() > 0);
        subgroups.push(Arc::downgrade(&communicator));
        Ok(communicator)
    }

    pub fn stream(&self) -> &Arc<Stream> {
        &self.world.stream
    }

    /// A reduce as an all-reduce, whose results have the right rounding and NaNs.
    fn for_all_ranks(&self, collective: &Collective) -> Result<Option<Collective>> {
        let Collective { operation: CollectiveOp::Reduce { reduction, .. }, input, output, .. } = collective
        else {
            return Ok(None);
        };
        let output = match output.bytes.len() {
            0 => {
                Buffer::over(Span::whole(Storage::on_stream(self.stream(), input.bytes.len())?), input.dtype)
            }
            _ => output.clone(),
        };
        Ok(Some(Collective::new(CollectiveOp::AllReduce(*reduction), input.clone(), output)))
    }

    /// Enqueues a collective after `start`. [`Nccl::watch`] sets its outcome.
    pub fn run(
        &self,
        communicator: &Arc<Communicator>,
        collective: &Collective,
        (signature, need): (Signature, Need),
        start: &Fence,
        outcome: Outcome,
    ) -> Result<Fence> {
        let (stream, replacement) = (self.stream(), self.for_all_ranks(collective)?);
        let collective = replacement.as_ref().unwrap_or(collective);
        let mut staged = Staged::plan(communicator, &mut self.reducer.lock(), collective)?;
        stream.wait_for(start)?;
        let backup = (collective.overwrites_input() && communicator.size > 1)
            .then(|| Backup::on_gpu(stream, collective.output.bytes, &collective.uses()));
        let undo = Undo { collective: collective.for_job(), backup: backup.and_then(Backup::or_warn) };
        let enqueued = match &mut staged {
            Some(staged) => staged.enqueue(communicator, &collective.uses(), need),
            None => communicator.run(collective, need),
        };
        match enqueued {
            Ok(fence) => {
                let pending = PendingCollective {
                    communicator: Arc::clone(communicator),
                    signature,
                    need,
                    fence: fence.clone(),
                    outcome,
                    undo,
                    _staged: staged,
                    deadline: None,
                    noticed_trouble: None,
                };
                self.pending.lock().push_back(pending);
                Ok(fence)
            }
            Err(failure) => {
                let mut pending = self.pending.lock();
                // First, or the abort would be taken for the cause.
                let failure = self.control.fail_here(failure);
                self.abort();
                let failure_here = self.undo(&undo, &failure);
                self.fail_all(&mut pending, &failure);
                Err(failure_here)
            }
        }
    }

    /// After an abort: waits until the GPU has let go of the buffers, and puts the input back.
    fn undo(&self, Undo { collective, backup }: &Undo, failure: &Error) -> Error {
        let stream = self.stream();
        let drain = || stream.synchronize(&stream.deadline());
        let restore = |backup: &Backup| backup.restore_on(stream, &collective.uses()).and_then(|()| drain());
        let is_restored = drain().is_ok() && backup.as_ref().is_some_and(|backup| restore(backup).is_ok());
        if collective.overwrites_input() && !is_restored {
            Backup::missed(failure.clone())
        } else {
            failure.clone()
        }
    }

    /// The latest first, since it may have overwritten an earlier one's result.
    fn fail_all(&self, pending: &mut VecDeque<PendingCollective>, failure: &Error) {
        let failures: Vec<_> = pending.iter().rev().map(|broken| self.undo(&broken.undo, failure)).collect();
        pending
            .drain(..)
            .rev()
            .zip(failures)
            .for_each(|(broken, failure)| drop(broken.outcome.set(Err(failure))));
    }

    /// Notes which collectives have ended, aborts those that never will, and says whether any are left.
    pub fn watch(&self) -> bool {
        let mut pending = self.pending.lock();
        while let Some(oldest) = pending.front_mut() {
            match self.has_ended(oldest) {
                Ok(false) => return true,
                Ok(true) => {
                    let outcome = pending.pop_front().map(|ended| Arc::clone(&ended.outcome));
                    outcome.into_iter().for_each(|outcome| drop(outcome.set(Ok(()))));
                }
                Err(failure) => {
                    self.abort();
                    self.fail_all(&mut pending, &failure);
                }
            }
        }
        false
    }

    fn has_ended(&self, pending: &mut PendingCollective) -> Result<bool> {
        let (control, need) = (&self.control, pending.need);
        if pending
            .communicator
            .has_passed(&pending.fence)
            .map_err(|cause| control.fail_engine(need, cause))?
        {
            return Ok(true);
        }
        control.check_pending(need, &mut pending.noticed_trouble)?;
        let deadline = pending.deadline.get_or_insert_with(|| Deadline::after(control.timeout));
        if deadline.remaining().is_zero() { Err(control.give_up(need, deadline)) } else { Ok(false) }
    }

    /// The collective that has been under way for longest.
    pub fn oldest(&self) -> Option<Signature> {
        self.pending.try_lock()?.front().map(|oldest| oldest.signature)
    }

    /// Waits for `outcome`, or with `None` for all collectives. Each has a deadline of its own.
    pub fn wait(&self, outcome: Option<&Outcome>, deadline: &Deadline) {
        let has_ended = || Ok(!self.watch() || outcome.is_some_and(|outcome| outcome.get().is_some()));
        let _ = deadline.poll(has_ended);
    }

    pub fn abort(&self) {
        let subgroups: Vec<_> = self.subgroups.lock().iter().filter_map(Weak::upgrade).collect();
        // Side by side, since one's abort may wait for a kernel of another that is ahead on the stream.
        let threads: Vec<_> = subgroups.iter().chain([&self.world]).map(|it| it.start_abort()).collect();
        threads.into_iter().for_each(Communicator::await_release);
    }
}
