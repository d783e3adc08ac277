//! Where things lie in a rank's mailbox. It is the same for all ranks of a host, whatever the size of a tensor.

use std::ops::Range;
use std::sync::atomic::AtomicU32;

use crate::group::frame::{DEPTH, Header, Inline, Ring};
use crate::sync::cache::CachePadded;

/// The frames that can lie unread between two ranks.
pub const CELLS: usize = 64;
/// The sends with a request that can be under way eagerly between two ranks.
pub const CLAIMS: usize = 64;

/// A frame with up to 16 bytes of payload lies within one cache line.
#[repr(C, align(128))]
pub struct FrameCell {
    /// How many frames have been sent with this one. It is written last.
    pub stamp: AtomicU32,
    pub header: Header,
    pub inline: Inline,
}

/// What one neighbour sends to the mailbox's owner.
#[repr(C)]
pub struct FrameQueue {
    pub cells: [FrameCell; CELLS],
    pub consumed: CachePadded<AtomicU32>,
    pub claims: CachePadded<[AtomicU32; CLAIMS]>,
}

/// The start of a mailbox, which is about its owner.
#[repr(C)]
pub struct MailboxHeader {
    /// A futex: 1 while it sleeps, or is about to.
    pub is_asleep: CachePadded<AtomicU32>,
    /// One more than the processor on which it last waited.
    pub processor: CachePadded<AtomicU32>,
}

#[derive(Clone, Copy, Debug)]
pub struct MailboxLayout {
    /// The other ranks of the host.
    neighbours: usize,
    host_slot: usize,
    /// 0 without a ring on the GPU.
    gpu_slot: usize,
    /// Whether all ranks' rings lie on the same GPU.
    pub is_on_one_gpu: bool,
}

impl MailboxLayout {
    /// No slot is smaller.
    pub const MIN_SLOT: usize = 16 << 10;
    /// No host slot is larger, so that a ring stays in the cache that cores share.
    pub const MAX_SLOT: usize = 512 << 10;

    /// With host rings alone, which take at most `max_bytes` if they can.
    pub fn new(neighbours: usize, max_bytes: usize) -> Self {
        let host_slot = ((1 << 20) / neighbours.next_power_of_two()).clamp(Self::MIN_SLOT, Self::MAX_SLOT);
        let mut layout = Self { neighbours, host_slot, gpu_slot: 0, is_on_one_gpu: false };
        while layout.host_bytes() > max_bytes && layout.host_slot > Self::MIN_SLOT {
            layout.host_slot /= 2;
        }
        layout
    }

    /// GPU slots are large: ranks that share a GPU take turns at it for each round.
    pub fn with_gpu_ring(self, is_on_one_gpu: bool) -> Self {
        Self { gpu_slot: (32 << 20) / self.neighbours.next_power_of_two(), is_on_one_gpu, ..self }
    }

    #[inline]
    pub fn slot_size(&self, ring: Ring) -> usize {
        if ring.on_gpu() { self.gpu_slot } else { self.host_slot }
    }

    pub fn host_bytes(&self) -> usize {
        self.slot(self.neighbours, Ring::Collective, 0).start
    }

    pub fn gpu_bytes(&self) -> usize {
        self.slot(self.neighbours, Ring::GpuCollective, 0).start
    }

    /// The offset of the queue of the neighbour with that index.
    pub fn queue(&self, row: usize) -> usize {
        size_of::<MailboxHeader>() + row * size_of::<FrameQueue>()
    }

    /// Within the host's or the GPU's part of the mailbox.
    #[inline]
    pub fn slot(&self, row: usize, ring: Ring, index: usize) -> Range<usize> {
        let first_host_slot = self.queue(self.neighbours).next_multiple_of(4096);
        let start = match ring {
            Ring::GpuCollective => (row * DEPTH + index) * self.gpu_slot,
            _ => first_host_slot + ((2 * row + ring as usize) * DEPTH + index) * self.host_slot,
        };
        start..start + self.slot_size(ring)
    }
}
