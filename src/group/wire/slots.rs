//! The fixed memory through which payloads pass, whatever the size of a tensor.
//!
//! A rank has, for each peer, rings of slots that the peer fills. Collectives and transfers have
//! separate rings, so that a collective for which we are not ready never holds up a transfer.

use std::ops::Range;
use std::sync::Arc;

use crate::device::{Device, Storage};
use crate::error::Result;
use crate::group::buffer::Bytes;

/// The slots of a ring.
pub const DEPTH: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ring {
    Collective,
    Transfer,
    GpuCollective,
    GpuTransfer,
}

impl Ring {
    pub const ALL: [Self; 4] = [Self::Collective, Self::Transfer, Self::GpuCollective, Self::GpuTransfer];

    pub fn on_gpu(self) -> bool {
        matches!(self, Self::GpuCollective | Self::GpuTransfer)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Slot {
    pub ring: Ring,
    pub index: usize,
}

/// The same on all ranks.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    ranks: usize,
    /// By ring. 0 for a ring that the group lacks.
    slot_sizes: [usize; 4],
}

impl Geometry {
    /// No slot is smaller.
    pub const SMALLEST: usize = 16 << 10;
    /// No host slot is larger, so that a ring stays in the cache that cores share.
    pub const LARGEST: usize = 512 << 10;

    /// With host rings alone.
    pub fn new(ranks: usize) -> Self {
        let host = Self::share(1 << 20, ranks).clamp(Self::SMALLEST, Self::LARGEST);
        Self { ranks, slot_sizes: [host, host, 0, 0] }
    }

    /// GPU slots are large: ranks that share a GPU take turns at it for each round.
    pub fn with_gpu_rings(mut self, for_collectives: bool) -> Self {
        let size = |budget| Self::share(budget, self.ranks).max(128 << 10);
        let sizes = [if for_collectives { size(32 << 20) } else { 0 }, size(2 << 20)];
        self.slot_sizes[Ring::GpuCollective as usize..].copy_from_slice(&sizes);
        self
    }

    fn share(budget: usize, ranks: usize) -> usize {
        budget / (ranks - 1).next_power_of_two()
    }

    pub fn slot_size(&self, ring: Ring) -> usize {
        self.slot_sizes[ring as usize]
    }

    fn stride(&self, on_gpu: bool) -> usize {
        Ring::ALL
            .iter()
            .filter(|ring| ring.on_gpu() == on_gpu)
            .map(|&ring| self.slot_size(ring) * DEPTH)
            .sum()
    }

    /// The bytes of all rings in one kind of memory. A rank sends to itself through the host.
    pub fn area(&self, on_gpu: bool) -> usize {
        self.stride(on_gpu) * (self.ranks - usize::from(on_gpu))
    }

    /// Where, in the area of `owner`, the slot for `peer` lies.
    #[inline]
    pub fn range(&self, owner: usize, peer: usize, Slot { ring, index }: Slot) -> Range<usize> {
        let row = peer - usize::from(ring.on_gpu() && peer > owner);
        let before = if ring as usize % 2 == 1 { self.slot_sizes[ring as usize - 1] * DEPTH } else { 0 };
        let start = row * self.stride(ring.on_gpu()) + before + index * self.slot_size(ring);
        start..start + self.slot_size(ring)
    }
}

/// A rank's rings: those that peers fill, or a wire's mirror of them for what it sends.
#[derive(Clone)]
pub struct Slots {
    pub geometry: Geometry,
    rank: usize,
    pub host: Arc<Storage>,
    pub gpu: Option<Arc<Storage>>,
}

impl Slots {
    pub fn new(geometry: Geometry, rank: usize, device: &'static Device) -> Result<Self> {
        let gpu =
            (geometry.area(true) > 0).then(|| Storage::idle(device, geometry.area(true))).transpose()?;
        Ok(Self { geometry, rank, host: Storage::shareable(geometry.area(false))?, gpu })
    }

    /// Gives up the GPU rings.
    pub fn keep_to_host(&mut self) {
        (self.geometry, self.gpu) = (Geometry::new(self.geometry.ranks), None);
    }

    /// Valid while `self` lives.
    #[inline]
    pub fn get(&self, peer: usize, slot: Slot) -> Bytes {
        let storage = self.gpu.as_ref().filter(|_| slot.ring.on_gpu()).unwrap_or(&self.host);
        // SAFETY: the group holds its slots for as long as it moves data.
        unsafe { Bytes::of(storage) }.part(self.geometry.range(self.rank, peer, slot))
    }
}
