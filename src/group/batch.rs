//! Point-to-point operations that have been started together, and waiting for them.

use std::sync::Arc;

use smallvec::SmallVec;

use super::buffer::Buffer;
use super::control::Need;
use super::mesh::{Mesh, Plane};
use super::p2p::{self, Envelope, HeadStart, Outcome, TransferKind};
use crate::error::{Error, Result};
use crate::sync::wait::Deadline;

#[derive(Clone)]
pub struct Started {
    pub id: u32,
    pub need: Need,
    pub outcome: Outcome<Envelope>,
}

impl Started {
    /// Breaks it off. Its outcome is set only once nothing uses its buffer.
    fn forget(&self, mesh: &Mesh, cause: Error) {
        if self.outcome.get().is_none() {
            let _ = mesh.with_plane(|plane| plane.p2p.forget(&mut plane.channels, self.id, cause));
        }
    }

    /// Waits until it ends, or the group's time-out breaks the group.
    #[inline]
    fn finish(&self, mesh: &Mesh) -> Result<Envelope> {
        if self.outcome.get().is_none()
            && let Err(failure) = mesh.wait(self.need, |_| Ok(self.outcome.get()))
        {
            self.forget(mesh, failure);
        }
        self.outcome.get().expect("it has ended").clone()
    }
}

/// Its owner has to [`Batch::close`] it, unless all has ended.
#[derive(Default)]
pub struct Batch(pub SmallVec<[Started; 2]>);

impl Batch {
    /// The buffers stay valid until their operations end. Only those `in_background` can be taken back, and go on
    /// while nobody waits for them.
    #[inline]
    pub fn start<'a>(
        mesh: &Mesh,
        operations: impl ExactSizeIterator<Item = (TransferKind, &'a Buffer, Need)>,
        in_background: bool,
    ) -> Result<Self> {
        let mut batch = Self::default();
        let started = mesh.with_plane(|plane| {
            plane.p2p.check_room(operations.len())?;
            for (transfer, buffer, need) in operations {
                let outcome = Outcome::default();
                let id = plane.p2p.start(
                    &mut plane.channels,
                    transfer,
                    buffer.clone(),
                    in_background,
                    Arc::clone(&outcome),
                )?;
                batch.0.push(Started { id, need, outcome });
            }
            Ok(())
        });
        started.inspect_err(|_| batch.close(mesh)).map(|()| batch)
    }

    /// Starts operations and waits for them, as [`Batch::finish`] does.
    #[inline]
    pub fn run(mesh: &Mesh, transfers: &[(TransferKind, Buffer)]) -> Result<Envelope> {
        let (mut batch, mut fault) = (ScopedBatch(mesh, Self::default()), None);
        let ended: Result<_> = mesh.with_plane(|Plane { p2p, channels, .. }| {
            p2p.check_room(transfers.len())?;
            let mut head = HeadStart::default();
            fault = p2p.take_head_start(channels, transfers, mesh.quick_looks(), &mut head).err();
            if transfers.iter().all(|(transfer, _)| head.result_of(transfer).is_some()) {
                return Ok(transfers.first().and_then(|(first, _)| head.result_of(first)));
            }
            for operation in transfers {
                let outcome = Outcome::default();
                let id = p2p.resume(channels, operation, &head, Arc::clone(&outcome))?;
                batch.1.0.push(Started { id, need: operation.0.need(), outcome });
            }
            if let Some((peer, arrival)) = head.stray {
                fault = p2p.accept(channels, peer, arrival).err();
            }
            Ok(None)
        });
        fault.map_or(Ok(()), |fault| Err(mesh.control.fail_engine(Need::Anyone, fault)))?;
        ended?.map_or_else(|| batch.finish(), Ok)
    }

    /// Waits for all, and gives the first failure, or else what the first has got.
    #[inline]
    pub fn finish(&self, mesh: &Mesh) -> Result<Envelope> {
        let mut result = Ok(Envelope::default());
        for (index, started) in self.0.iter().enumerate() {
            match started.finish(mesh) {
                Ok(envelope) if index == 0 => result = Ok(envelope),
                Ok(_) => {}
                Err(failure) => {
                    if mesh.control.check(Need::Anyone).is_err() {
                        self.0.iter().for_each(|other| other.forget(mesh, failure.clone()));
                    }
                    result = result.and(Err(failure));
                }
            }
        }
        result
    }

    /// One that is still under way at the deadline.
    pub fn poll(&self, mesh: &Mesh, deadline: &Deadline) -> Option<&Started> {
        self.0.iter().filter(|started| started.outcome.get().is_none()).find(|started| {
            if let Err(failure) = mesh.poll(started.need, deadline, |_| Ok(started.outcome.get())) {
                started.forget(mesh, failure);
            }
            started.outcome.get().is_none()
        })
    }

    /// Breaks off what has not ended.
    #[inline]
    pub fn close(&self, mesh: &Mesh) {
        for started in self.0.iter().filter(|started| started.outcome.get().is_none()) {
            started.forget(mesh, p2p::cancelled());
        }
    }
}

/// A batch that is closed when it goes.
pub struct ScopedBatch<'a>(pub &'a Mesh, pub Batch);

impl ScopedBatch<'_> {
    #[inline]
    pub fn finish(&self) -> Result<Envelope> {
        self.1.finish(self.0)
    }
}

impl Drop for ScopedBatch<'_> {
    #[inline]
    fn drop(&mut self) {
        self.1.close(self.0);
    }
}
