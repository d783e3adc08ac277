//! Collectives on NCCL, under our deadlines and our control channel.

mod ballot;
mod communicator;
mod library;
mod staged;
mod stragglers;

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use parking_lot::Mutex;

use ballot::Ballot;
pub use communicator::Communicator;
use staged::Staged;

use super::buffer::Buffer;
use super::collective::{Backup, Collective, CollectiveOp, Signature};
use super::control::{Control, Need};
use super::p2p::Outcome;
use super::reduce::GpuReducer;
use crate::device::{Device, Fence, Span, Storage, Stream};
use crate::error::{Error, Result, error};
use crate::kernel::cuda::Loaded;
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

/// What it takes to start a collective while the ranks are still comparing their calls.
pub struct EarlyStart {
    /// The kernel and the room that put the output back, if the call writes one on this rank.
    rollback: Option<(Loaded, Backup)>,
}

/// How a collective stands with the other ranks when NCCL gets it.
pub enum Standing {
    /// No rank has started early.
    Settled,
    /// Others have, and wait for this rank's vote.
    Voting { accepts: bool },
    /// The comparison sets the outcome later.
    Ahead(EarlyStart, Outcome),
}

pub struct NcclCall {
    pub signature: Signature,
    pub need: Need,
    /// [`Nccl::watch`] sets it.
    pub outcome: Outcome,
}

struct PendingCollective {
    communicator: Arc<Communicator>,
    call: NcclCall,
    verdict: Option<Outcome>,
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
    reducer: Mutex<GpuReducer>,
    rollback_kernel: OnceLock<Option<Loaded>>,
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
            rollback_kernel: OnceLock::new(),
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

    /// `None` if the ranks have to compare their calls first: for counts that only they can confirm, for arguments
    /// that NCCL must not see, and for want of memory or NVRTC.
    pub fn early_start(&self, communicator: &Communicator, collective: &Collective) -> Option<EarlyStart> {
        let (rank, output) = (communicator.rank, collective.output.bytes);
        if collective.is_uneven() || collective.refusal(rank).is_some() {
            return None;
        }
        if output.len() == 0 || !collective.writes_output(rank) {
            return Some(EarlyStart { rollback: None });
        }
        let kernel = *self.rollback_kernel.get_or_init(|| ballot::load_rollback(self.stream().device()).ok());
        Some(EarlyStart { rollback: Some((kernel?, Backup::reserve(self.stream(), output).ok()?)) })
    }

    /// A refused collective on scratch memory, so that it ends on the ranks that have started it.
    pub fn stand_in(&self, communicator: &Communicator, refused: &Collective) -> Result<Collective> {
        let (Buffer { bytes: share, dtype, .. }, ranks) = (refused.common(), communicator.size);
        let (share, is_root) = (share.len(), refused.operation.root() == Some(communicator.rank));
        let lens = match refused.operation {
            CollectiveOp::Gather { .. } if is_root => [share, share * ranks],
            CollectiveOp::Scatter { .. } if is_root => [share * ranks, share],
            _ => [refused.input.bytes.len(), refused.output.bytes.len()],
        };
        let [input, output] = lens.map(|len| -> Result<_> {
            let scratch = Storage::on_stream(self.stream(), len)?;
            // What it held before must not reach the other ranks.
            self.stream().zero(&scratch)?;
            Ok(Buffer::over(Span::whole(scratch), *dtype))
        });
        Ok(Collective::new(refused.operation, input?, output?))
    }

    /// Enqueues a collective after `start`.
    pub fn run(
        &self,
        communicator: &Arc<Communicator>,
        collective: &Collective,
        (call, standing): (NcclCall, Standing),
        start: &Fence,
    ) -> Result<Fence> {
        let (stream, replacement) = (self.stream(), self.for_all_ranks(collective)?);
        let collective = replacement.as_ref().unwrap_or(collective);
        let mut staged = Staged::plan(communicator, &mut self.reducer.lock(), collective)?;
        let (vote, rollback, verdict) = match standing {
            Standing::Settled => (None, None, None),
            Standing::Voting { accepts } => (Some(u64::from(accepts) * call.signature.vote()), None, None),
            Standing::Ahead(EarlyStart { rollback }, verdict) => {
                (Some(call.signature.vote()), rollback, Some(verdict))
            }
        };
        // Before the wait, so that the votes travel while the input is still being computed.
        let ballot = vote.map(|vote| Ballot::cast(communicator, vote, call.need)).transpose()?;
        stream.wait_for(start)?;
        let (uses, (kernel, mut backup)) = (collective.uses(), rollback.unzip());
        if backup.is_none() && collective.overwrites_input() && communicator.size > 1 {
            backup = Backup::or_warn(Backup::reserve(stream, collective.output.bytes));
        }
        backup.iter().try_for_each(|backup| backup.save_on(stream, &uses))?;
        let enqueued = match &mut staged {
            Some(staged) => staged.enqueue(communicator, &uses, call.need),
            None => communicator.run(collective, call.need),
        };
        let enqueued = enqueued.and_then(|fence| match (&ballot, kernel, &backup) {
            (Some(ballot), Some(kernel), Some(backup)) => {
                ballot.roll_back_unless_unanimous(communicator, kernel, backup, &uses)
            }
            _ => Ok(fence),
        });
        // From here on only the GPU puts a separate output back, since later work may write that.
        let backup = backup.filter(|_| enqueued.is_err() || collective.overwrites_input());
        let undo = Undo { collective: collective.for_job(), backup };
        match enqueued {
            Ok(fence) => {
                let pending = PendingCollective {
                    communicator: Arc::clone(communicator),
                    call,
                    verdict,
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
            .for_each(|(broken, failure)| drop(broken.call.outcome.set(Err(failure))));
    }

    /// Notes which collectives have ended, aborts those that never will, and says whether any are left.
    pub fn watch(&self) -> bool {
        let mut pending = self.pending.lock();
        while let Some(oldest) = pending.front_mut() {
            match self.result_of(oldest) {
                Ok(None) => return true,
                Ok(Some(result)) => {
                    let outcome = pending.pop_front().map(|ended| Arc::clone(&ended.call.outcome));
                    outcome.into_iter().for_each(|outcome| drop(outcome.set(result.clone())));
                }
                Err(failure) => {
                    self.abort();
                    self.fail_all(&mut pending, &failure);
                }
            }
        }
        false
    }

    /// How it has ended, if it has. An error if it never will.
    fn result_of(&self, pending: &mut PendingCollective) -> Result<Option<Result<()>>> {
        let (control, need) = (&self.control, pending.call.need);
        let has_passed = pending.communicator.has_passed(&pending.fence);
        let verdict = pending.verdict.as_ref().map_or(Some(Ok(())), |verdict| verdict.get().cloned());
        match (has_passed.map_err(|cause| control.fail_engine(need, cause))?, verdict) {
            (true, Some(Ok(()))) => return Ok(Some(Ok(()))),
            // The GPU has undone a refused call, but not one that failed for a lost rank.
            (true, Some(refusal)) => return control.check(need).map(|()| Some(refusal)),
            _ => {}
        }
        control.check_pending(need, &mut pending.noticed_trouble)?;
        let deadline = pending.deadline.get_or_insert_with(|| Deadline::after(control.timeout));
        if deadline.remaining().is_zero() { Err(control.give_up(need, deadline)) } else { Ok(None) }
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
