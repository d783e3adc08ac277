//! Collectives on any wire.
//!
//! Each begins with an agreement of log n steps, which checks that all ranks make the same call and
//! carries small data along. Large data then moves in rounds through fixed slots, or, where ranks
//! can map each other's tensors, straight out of those.

mod agreement;
mod direct;
mod rounds;
mod signature;

use std::sync::Arc;

use smallvec::SmallVec;

use super::buffer::{Buffer, Bytes};
use super::channels::Arrival;
use super::control::Need;
use super::mesh::Mesh;
use super::reduce::{GpuReducer, Reduction};
use super::wire::{Geometry, Header, Ring};
use crate::device::{Access, Device, Storage};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use direct::Mappings;
pub use signature::Label;
use signature::Signature;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Barrier,
    AllReduce(Reduction),
    ReduceScatter(Reduction),
    AllGather,
    Broadcast { root: usize },
}

pub struct Collective {
    pub operation: Operation,
    pub input: Buffer,
    pub output: Buffer,
    pub label: Label,
}

impl Collective {
    pub fn barrier() -> Self {
        Self::in_place(Operation::Barrier, Buffer { bytes: Bytes::EMPTY, dtype: DType::U8, span: None })
    }

    pub fn in_place(operation: Operation, buffer: Buffer) -> Self {
        Self { operation, input: buffer.clone(), output: buffer, label: Label::PLAIN }
    }

    #[inline]
    pub fn check(&self, rank: usize, size: usize) -> Result<()> {
        let Self { operation, input, output, .. } = self;
        let (from, to) = (input.bytes, output.bytes);
        ensure!(
            input.dtype == output.dtype,
            Shape,
            "the input is {}, but the output is {}",
            input.dtype,
            output.dtype
        );
        ensure!(
            from.on_gpu() == to.on_gpu(),
            InvalidArgument,
            "of the input and the output, only one is on the GPU"
        );
        let (share, whole, shares) = match operation {
            Operation::ReduceScatter(_) => (to, from, size),
            Operation::AllGather => (from, to, size),
            _ => (from, to, 1),
        };
        ensure!(
            share.len().checked_mul(shares) == Some(whole.len()),
            Shape,
            "the input has {} elements and the output {}, but one must have {shares} times the other's",
            input.count(),
            output.count()
        );
        let own = whole.clipped(if shares == 1 { 0 } else { rank * share.len() }, share.len());
        ensure!(
            share == own || !share.overlaps(&whole),
            InvalidArgument,
            "the input and the output overlap; in place, the smaller must be this rank's share of the larger"
        );
        match *operation {
            Operation::AllReduce(reduction) | Operation::ReduceScatter(reduction) => {
                reduction.check(input.dtype)
            }
            Operation::Broadcast { root } => super::check_rank(root, size),
            Operation::Barrier | Operation::AllGather => Ok(()),
        }
    }

    pub fn uses(&self) -> SmallVec<[(&Storage, Access); 2]> {
        let sides = [(&self.input, Access::Read), (&self.output, Access::Write)];
        sides
            .into_iter()
            .filter_map(|(buffer, access)| Some((&*buffer.span.as_ref()?.storage, access)))
            .collect()
    }

    pub fn for_job(&self) -> Self {
        Self { input: self.input.for_job(), output: self.output.for_job(), ..*self }
    }
}

/// What one collective at a time works with.
pub struct Workspace {
    /// Host memory, which a GPU copies quickly.
    scratch: Arc<Storage>,
    reducer: GpuReducer,
    mappings: Mappings,
}

impl Workspace {
    pub fn new(device: &'static Device) -> Result<Self> {
        let scratch = Storage::pinned(device, 2 * Geometry::LARGEST)?;
        Ok(Self { scratch, reducer: GpuReducer::default(), mappings: Mappings::default() })
    }

    fn scratch(&self, half: usize, len: usize) -> Bytes {
        // SAFETY: the workspace outlives the collective.
        unsafe { Bytes::of(&self.scratch) }.clipped(half * Geometry::LARGEST, Geometry::LARGEST).part(0..len)
    }
}

/// What a rank's data allows. The agreement finds what holds on all ranks.
mod traits {
    pub const ON_GPU: u32 = 1;
    pub const MAPPABLE: u32 = 2;
}

/// One collective call, under way.
pub struct Run<'a> {
    mesh: &'a Mesh,
    workspace: &'a mut Workspace,
    collective: &'a Collective,
    signature: Signature,
    call: u64,
    rank: usize,
    size: usize,
    traits: u32,
    steps: u64,
}

impl<'a> Run<'a> {
    #[inline]
    pub fn new(mesh: &'a Mesh, workspace: &'a mut Workspace, collective: &'a Collective, call: u64) -> Self {
        let signature = Signature::of(collective, call, mesh.uses_nccl(collective));
        let (rank, size) = (mesh.control.rank, mesh.control.size());
        Self { mesh, workspace, collective, signature, call, rank, size, traits: 0, steps: 0 }
    }

    /// Only checks that the ranks agree, for a collective that NCCL will run.
    pub fn check(mut self) -> Result<()> {
        self.agree(None).and_then(|()| self.finish())
    }

    #[inline]
    pub fn execute(mut self) -> Result<()> {
        let Collective { input, output, .. } = self.collective;
        if self.size == 1 {
            return self.mesh.copier.copy(input.bytes, output.bytes);
        }
        let moved = if self.is_small() { self.small() } else { self.large() };
        moved.and_then(|()| self.finish()).map_err(|cause| self.mesh.control.fail_call(self.call, cause))
    }

    fn large(&mut self) -> Result<()> {
        let (offers, on_gpu) = (self.expose(), self.collective.input.bytes.on_gpu());
        self.traits =
            if on_gpu { traits::ON_GPU } else { 0 } | if offers.is_some() { traits::MAPPABLE } else { 0 };
        self.agree(None)?;
        if let Some(offers) = offers.filter(|_| self.traits & traits::MAPPABLE != 0) {
            return self.run_directly(&offers);
        }
        match self.collective.operation {
            Operation::AllReduce(reduction) => self.all_reduce(reduction),
            Operation::ReduceScatter(reduction) => self.reduce_scatter(reduction),
            Operation::AllGather => self.all_gather(),
            Operation::Broadcast { root } => self.broadcast(root),
            Operation::Barrier => Ok(()),
        }
    }

    /// The caller may stop polling after this.
    #[inline]
    fn finish(&mut self) -> Result<()> {
        let mut steps = self.steps;
        self.mesh.wait(self.need(None), |plane| {
            plane.channels.traffic.steps += std::mem::take(&mut steps);
            Ok((!plane.channels.wire.is_busy(None)).then_some(()))
        })
    }

    fn need(&self, peer: Option<usize>) -> Need {
        Need::Collective { call: self.call, peer }
    }

    /// The other ranks, from the next one on, so that not all turn to one rank at once.
    fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        (self.rank + 1..self.size).chain(0..self.rank)
    }

    #[inline]
    fn send(&self, peer: usize, ring: Ring, payload: Bytes) -> Result<()> {
        let header = Header { other: self.traits, ..self.signature.header() };
        self.mesh.wait(self.need(Some(peer)), |plane| {
            Ok(plane.channels.try_send(peer, header, ring, payload)?.then_some(()))
        })
    }

    /// The next step of `peer`, which has to be of this very call, with `len` bytes if that is known.
    #[inline]
    fn receive(&self, peer: usize, len: Option<usize>) -> Result<Arrival> {
        let arrival = self.mesh.wait(self.need(Some(peer)), |plane| Ok(plane.channels.next_step(peer)))?;
        let theirs = Signature::from_header(arrival.header());
        if theirs != self.signature {
            return Err(self
                .mesh
                .control
                .fail(&Signature::clash([(self.rank, self.signature), (peer, theirs)])));
        }
        ensure!(
            len.is_none_or(|len| arrival.header().len as usize == len),
            Format,
            "rank {peer} sent a malformed step"
        );
        Ok(arrival)
    }

    #[inline]
    fn free(&self, peer: usize, arrival: &Arrival) -> Result<()> {
        if arrival.holds_slot() { self.mesh.plane.lock().channels.free(peer, arrival) } else { Ok(()) }
    }

    fn receive_into(&self, peer: usize, target: Bytes) -> Result<()> {
        let mut arrival = self.receive(peer, Some(target.len()))?;
        self.mesh.copier.copy(arrival.payload(), target)?;
        self.free(peer, &arrival)
    }
}
