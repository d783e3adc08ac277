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

/// What it takes to put back what a failed collective has overwritten.
struct Undo {
    collective: Collective,
    backup: Option<Backup>,
    /// That of the output's storage at the start.
    version: Option<u64>,
}

impl Undo {
    fn new(collective: &Collective, backup: Option<Backup>) -> Self {
        let collective = collective.for_job();
        Self { version: Self::version_of(&collective), collective, backup }
    }

    fn version_of(collective: &Collective) -> Option<u64> {
        collective.output.span.as_ref().map(|span| span.storage.version())
    }

    /// Whether it is certain that nothing else has written the output since the start.
    fn is_output_untouched(&self) -> bool {
        self.version.is_some() && self.version == Self::version_of(&self.collective)
    }
}

pub struct NcclCall {
    pub signature: Signature,
    pub need: Need,
    /// Whether the ranks agree on it, if they are still finding that out.
    pub check: Option<Outcome>,
    /// [`Nccl::watch`] sets it.
    pub outcome: Outcome,
}

impl NcclCall {
    fn verdict(&self) -> Option<Result<()>> {
        self.check.as_ref().map_or(Some(Ok(())), |check| check.get().cloned())
    }
}

struct PendingCollective {
    communicator: Arc<Communicator>,
    call: NcclCall,
    fence: Fence,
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
    /// Held from before a collective is enqueued until it is pending.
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

    /// Takes part in a refused collective with scratch memory, so that it ends on the ranks that have started it.
    pub fn play_along(
        &self,
        communicator: &Arc<Communicator>,
        refused: &Collective,
        call: NcclCall,
    ) -> Result<()> {
        let (Buffer { bytes: share, dtype, .. }, whole) = (refused.common(), communicator.size);
        let lens = match refused.operation {
            CollectiveOp::Gather { root } if root == communicator.rank => [share.len(), share.len() * whole],
            CollectiveOp::Scatter { root } if root == communicator.rank => [share.len() * whole, share.len()],
            _ => [refused.input.bytes.len(), refused.output.bytes.len()],
        };
        let [input, output] = lens.map(|len| {
            Storage::on_stream(self.stream(), len).map(|it| Buffer::over(Span::whole(it), *dtype))
        });
        self.run(communicator, &Collective::new(refused.operation, input?, output?), call, None).map(drop)
    }

    /// Enqueues a collective after `start`.
    pub fn run(
        &self,
        communicator: &Arc<Communicator>,
        collective: &Collective,
        call: NcclCall,
        start: Option<Fence>,
    ) -> Result<Fence> {
        // Ranks that turn out to disagree must find their outputs as they were.
        let is_source = collective.operation == CollectiveOp::Broadcast { root: communicator.rank };
        let is_tentative = call.check.is_some() && collective.output.bytes.len() > 0 && !is_source;
        let needs_backup = (is_tentative && !collective.is_disposable) || collective.overwrites_input();
        let (stream, replacement) = (self.stream(), self.for_all_ranks(collective)?);
        let collective = replacement.as_ref().unwrap_or(collective);
        let mut reducer = self.reducer.lock();
        let mut staged = Staged::plan(communicator, &mut reducer, collective)?;
        start.map_or(Ok(()), |start| stream.wait_for(&start))?;
        let backup = (needs_backup && communicator.size > 1)
            .then(|| Backup::on_gpu(stream, collective.output.bytes, &collective.uses()));
        let undo = Undo::new(collective, backup.and_then(Backup::or_warn));
        let enqueued = match &mut staged {
            Some(staged) => staged.enqueue(communicator, &collective.uses(), call.need),
            None => communicator.run(collective, call.need),
        };
        match enqueued {
            Ok(fence) => {
                let pending = PendingCollective {
                    communicator: Arc::clone(communicator),
                    call,
                    fence: fence.clone(),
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

    /// Waits until the GPU has let go of the buffers, and puts the input back.
    fn undo(&self, Undo { collective, backup, .. }: &Undo, failure: &Error) -> Error {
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
            .for_each(|(broken, failure)| drop(broken.call.outcome.set(Err(failure))));
    }

    /// Ends the oldest collective, which NCCL has finished. One that a rank has refused is undone.
    fn retire(&self, pending: &mut VecDeque<PendingCollective>) {
        let mut result = pending[0].call.verdict().expect("it has ended");
        if let (Err(refusal), Some(_)) = (&result, &pending[0].undo.backup) {
            let (undo, no_other) = (&pending[0].undo, self.reducer.try_lock().filter(|_| pending.len() == 1));
            let undone = no_other.map(|_held| self.undo(undo, refusal));
            // Later collectives may have used its output, and later writes to that are now lost.
            if undone.is_none() || !undo.is_output_untouched() {
                let failure = self.control.fail_here(refusal.clone());
                self.abort();
                return self.fail_all(pending, &failure);
            }
            result = undone.map_or(Ok(()), Err);
        }
        let outcome = pending.pop_front().map(|ended| Arc::clone(&ended.call.outcome));
        outcome.into_iter().for_each(|outcome| drop(outcome.set(result.clone())));
    }

    /// Notes which collectives have ended, aborts those that never will, and says whether any are left.
    pub fn watch(&self) -> bool {
        let mut pending = self.pending.lock();
        while let Some(oldest) = pending.front_mut() {
            match self.has_ended(oldest) {
                Ok(false) => return true,
                Ok(true) => self.retire(&mut pending),
                Err(failure) => {
                    self.abort();
                    self.fail_all(&mut pending, &failure);
                }
            }
        }
        false
    }

    fn has_ended(&self, pending: &mut PendingCollective) -> Result<bool> {
        let (control, need) = (&self.control, pending.call.need);
        let verdict = pending.call.verdict();
        if let Some(Err(failure)) = &verdict
            && control.check(need).is_err()
        {
            return Err(failure.clone());
        }
        if pending
            .communicator
            .has_passed(&pending.fence)
            .map_err(|cause| control.fail_engine(need, cause))?
            && verdict.is_some()
        {
            return Ok(true);
        }
        control.check_pending(need, &mut pending.noticed_trouble)?;
        let deadline = pending.deadline.get_or_insert_with(|| Deadline::after(control.timeout));
        if deadline.remaining().is_zero() { Err(control.give_up(need, deadline)) } else { Ok(false) }
    }

    /// The collective that has been under way for longest.
    pub fn oldest(&self) -> Option<Signature> {
        self.pending.try_lock()?.front().map(|oldest| oldest.call.signature)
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
