//! Operations that are still under way.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::Group;
use super::batch::Batch;
use super::buffer::Buffer;
use super::control::{Control, Need};
use super::p2p::{Envelope, Outcome, TransferKind};
use crate::device::Fence;
use crate::error::{Result, ensure, error};
use crate::sync::wait::Deadline;

pub enum RequestState {
    /// A collective that ended within the call.
    Ended,
    /// A collective on the group's thread.
    Job(Fence, Outcome),
    Nccl(Fence, Outcome),
    /// With their buffers, which live until they end.
    Transfers(Batch, SmallVec<[(TransferKind, Buffer); 1]>),
}

pub struct Request {
    group: Arc<Group>,
    pending: RequestState,
}

impl Request {
    pub(super) fn new(group: &Arc<Group>, pending: RequestState) -> Self {
        Self { group: Arc::clone(group), pending }
    }

    /// Its result, or `None` if it is still under way at the deadline.
    pub fn poll(&self, deadline: &Deadline) -> Option<Result<()>> {
        let mesh = self.group.mesh();
        match &self.pending {
            RequestState::Ended => Some(Ok(())),
            RequestState::Job(fence, outcome) => {
                outcome.get().is_none().then(|| fence.wait(deadline));
                outcome.get().cloned()
            }
            RequestState::Nccl(_, outcome) => {
                mesh.nccl
                    .iter()
                    .filter(|_| outcome.get().is_none())
                    .for_each(|nccl| nccl.wait(Some(outcome), deadline));
                outcome.get().cloned()
            }
            RequestState::Transfers(batch, _) => {
                batch.poll(mesh, deadline).is_none().then(|| batch.finish(mesh).map(drop))
            }
        }
    }

    /// After a time-out it is still under way.
    pub fn wait(&self, deadline: &Deadline) -> Result<()> {
        self.poll(deadline).unwrap_or_else(|| {
            let open = match &self.pending {
                RequestState::Transfers(batch, _) => {
                    batch.0.iter().find(|started| started.outcome.get().is_none())
                }
                _ => None,
            };
            Err(self.group.mesh().control.suspect(open.map_or(Need::Anyone, |open| open.need), deadline))
        })
    }

    /// Waits until it ends, or the group's time-out breaks the group.
    #[inline]
    pub fn finish(&self) -> Result<()> {
        let mesh = self.group.mesh();
        if let RequestState::Transfers(batch, _) = &self.pending {
            return batch.finish(mesh).map(drop);
        }
        // A collective has deadlines of its own.
        let deadline = Deadline::after(Duration::MAX);
        self.poll(&deadline).unwrap_or_else(|| Err(mesh.control.give_up(Need::Anyone, &deadline)))
    }

    /// What a receive has got.
    pub fn envelope(&self) -> Result<Envelope> {
        let RequestState::Transfers(batch, transfers) = &self.pending else {
            return Err(error!(InvalidArgument, "the request is a collective's, not a receive's"));
        };
        ensure!(
            matches!(transfers[..], [(TransferKind::Receive { .. }, _)]),
            InvalidArgument,
            "the request is not that of one receive"
        );
        let outcome = batch.0[0]
            .outcome
            .get()
            .ok_or_else(|| error!(WrongState, "the receive has not ended; wait for it first"))?;
        outcome.clone().map(|envelope| self.group.in_own_ranks(envelope))
    }

    /// Makes later work on the context's stream come after it. It blocks only where it has to.
    pub fn precede_stream(&self) -> Result<()> {
        let stream = self.group.context.stream();
        let is_cpu = stream.device().gpu().is_none();
        match &self.pending {
            RequestState::Job(fence, _) if is_cpu => stream.wait_for(fence),
            RequestState::Nccl(fence, _) => stream.wait_for(fence),
            RequestState::Transfers(Batch(all), _) if is_cpu && self.group.shared.jobs.is_some() => {
                let (batch, mesh) = (Batch(all.clone()), Arc::clone(&self.group.shared.mesh));
                if all.iter().all(|started| started.outcome.get().is_some()) {
                    return self.finish();
                }
                stream.launch_host(move || drop(batch.finish(&mesh)))
            }
            // A GPU stream must not wait for our threads: CUDA can hold up their copies until all streams are idle.
            _ => self.finish(),
        }
    }

    /// Takes back a single send or receive that has not been matched, and says whether it did.
    pub fn cancel(&self) -> Result<bool> {
        let RequestState::Transfers(Batch(all), _) = &self.pending else { return Ok(false) };
        let ([started], mesh) = (&all[..], self.group.mesh()) else { return Ok(false) };
        if started.outcome.get().is_some() {
            return Ok(false);
        }
        // The sender decides whether a match stands. If it is slow to say, its message waits for the next receive.
        let _ = mesh.poll(started.need, &Deadline::after(Control::GRACE), |plane| {
            Ok((started.outcome.get().is_some() || !plane.p2p.is_undecided(started.id)).then_some(()))
        });
        mesh.with_plane(|plane| {
            Ok(started.outcome.get().is_none() && plane.p2p.cancel(&mut plane.channels, started.id)?)
        })
    }

    /// Ends all use of its buffers: a transfer is broken off, and a collective waited for.
    #[inline]
    pub fn close(&self) {
        match &self.pending {
            RequestState::Transfers(batch, _) => batch.close(self.group.mesh()),
            RequestState::Job(_, outcome) | RequestState::Nccl(_, outcome) if outcome.get().is_none() => {
                drop(self.finish())
            }
            _ => {}
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.close();
    }
}
