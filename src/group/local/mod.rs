//! Frames between the ranks of one host, through a mailbox of each that the others have mapped.
//!
//! A mailbox is a file of its own, which lasts as long as anyone maps it. So a rank that writes to one too late
//! harms nothing.

mod doorbell;
mod handover;
mod layout;

use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use serde::{Deserialize, Serialize};

pub use doorbell::Doorbell;
pub use layout::MailboxLayout;
use layout::{CELLS, CLAIMS, FrameCell, FrameQueue};

use super::buffer::Bytes;
use super::control::Control;
use super::frame::{Arrival, DEPTH, Header, INLINE, Inline, Payload, Ring};
use crate::device::cpu::{PeersExpected, shared_file};
use crate::device::{Device, Storage};
use crate::diagnostics::fault::{self, FaultSite};
use crate::error::{Result, bail, ensure};
use crate::os::descriptor::file_size_limit;
use crate::rdma::{MappedRegion, anonymous_file, export_gpu_memory};

/// A kernel reads one slot of each rank.
pub const MAX_RANKS_FOR_GPU_RING: usize = 32;

/// One rank's part of another's mailbox.
struct Row {
    mailbox: MappedRegion,
    /// The mailbox's part on the GPU, or empty.
    on_gpu: Bytes,
    index: usize,
    queue: usize,
}

impl Row {
    fn new(mailbox: &MappedRegion, layout: &MailboxLayout, index: usize) -> Self {
        assert!(layout.queue(index + 1) <= mailbox.len(), "a row of this mailbox");
        let queue = mailbox.address() + layout.queue(index);
        Self { mailbox: mailbox.clone(), on_gpu: Bytes::EMPTY, index, queue }
    }

    /// The cell of the frame that has `count` before it, and its stamp.
    #[inline]
    fn cell(&self, count: u32) -> (*mut FrameCell, &AtomicU32) {
        // SAFETY: the queue lies in the mapping, and a stamp is only ever used atomically.
        unsafe {
            let cell = &raw mut (*(self.queue as *mut FrameQueue)).cells[count as usize % CELLS];
            (cell, &(*cell).stamp)
        }
    }

    #[inline]
    fn consumed(&self) -> &AtomicU32 {
        // SAFETY: the queue lies in the mapping, and this word is only ever used atomically.
        unsafe { &(*(self.queue as *const FrameQueue)).consumed.0 }
    }

    /// Takes a claim, unless the other side has. A word's claims grow, so it never has to be reset.
    #[inline]
    fn take_claim(&self, claim: u32) -> bool {
        // SAFETY: the queue lies in the mapping, and these words are only ever used atomically.
        let word = unsafe { &(*(self.queue as *const FrameQueue)).claims.0[claim as usize % CLAIMS] };
        word.fetch_update(AcqRel, Acquire, |last| {
            (claim.wrapping_sub(last).cast_signed() > 0).then_some(claim)
        })
        .is_ok()
    }

    #[inline]
    fn slot(&self, layout: &MailboxLayout, ring: Ring, index: usize) -> Bytes {
        // SAFETY: the mapping lasts as long as the group moves data.
        let on_host = unsafe { Bytes::new(self.mailbox.address(), self.mailbox.len(), false) };
        if ring.on_gpu() { self.on_gpu } else { on_host }.part(layout.slot(self.index, ring, index % DEPTH))
    }
}

/// Another rank of this host.
pub struct Neighbour {
    rank: usize,
    layout: MailboxLayout,
    inbound: Row,
    outbound: Row,
    doorbell: Doorbell,
    tensors: File,
    _gpu_mapping: Option<MappedRegion>,
    sent: u32,
    /// Of those sent, as last seen.
    consumed: u32,
    received: u32,
    /// Payloads that have come, by ring.
    slots_received: [usize; 3],
    backlog: VecDeque<(Header, Inline)>,
    /// A bit for each claim word that no send of ours uses, and the last claim on each.
    free_claims: u64,
    last_claims: [u32; CLAIMS],
}

impl Neighbour {
    /// Where our payload with that number goes.
    #[inline]
    pub fn slot(&self, ring: Ring, number: usize) -> Bytes {
        self.outbound.slot(&self.layout, ring, number)
    }

    #[inline]
    fn try_send(&mut self, header: &Header, inline: &Inline) -> bool {
        if self.sent.wrapping_sub(self.consumed) as usize >= CELLS {
            self.consumed = self.outbound.consumed().load(Acquire);
            if self.sent.wrapping_sub(self.consumed) as usize >= CELLS {
                return false;
            }
        }
        let (cell, stamp) = self.outbound.cell(self.sent);
        self.sent = self.sent.wrapping_add(1);
        // SAFETY: the owner has consumed this cell, and does not read it again before it is stamped.
        unsafe {
            (*cell).header = *header;
            copy_inline(header, inline, &raw mut (*cell).inline);
        }
        stamp.store(self.sent, Release);
        self.doorbell.ring();
        true
    }

    #[inline]
    fn receive(&mut self) -> Result<Option<Arrival>> {
        let ((cell, stamp), count) = (self.inbound.cell(self.received), self.received.wrapping_add(1));
        if stamp.load(Acquire) != count {
            return Ok(None);
        }
        let mut inline = Inline::default();
        // SAFETY: the sender does not write a stamped cell again before it is consumed.
        let header = unsafe {
            let header = (*cell).header;
            copy_inline(&header, &raw const (*cell).inline, &mut inline);
            header
        };
        self.received = count;
        self.inbound.consumed().store(count, Release);
        let (ring, len) = (header.ring(), header.len as usize);
        let room = ring.map_or(INLINE, |ring| self.layout.slot_size(ring));
        ensure!(len <= room && room > 0, Format, "rank {} sent a malformed frame", self.rank);
        let payload = ring.map_or(Payload::Inline(inline), |ring| {
            let number = &mut self.slots_received[ring as usize];
            *number += 1;
            Payload::Slot(self.inbound.slot(&self.layout, ring, *number - 1).part(0..len))
        });
        Ok(Some(Arrival { header, payload }))
    }

    /// For a send that either this rank can take back or the neighbour can receive, whichever takes the claim first.
    #[inline]
    pub fn new_claim(&mut self) -> Option<u32> {
        let word = self.free_claims.trailing_zeros() as usize;
        let last = self.last_claims.get_mut(word)?;
        self.free_claims &= !(1 << word);
        // 0 stands for no claim.
        *last =
            last.wrapping_add(CLAIMS as u32).max(CLAIMS as u32) / CLAIMS as u32 * CLAIMS as u32 + word as u32;
        Some(*last)
    }

    #[inline]
    pub fn free_claim(&mut self, claim: u32) {
        self.free_claims |= 1 << (claim as usize % CLAIMS);
    }

    pub fn take_own_claim(&self, claim: u32) -> bool {
        self.outbound.take_claim(claim)
    }

    #[inline]
    pub fn take_its_claim(&self, claim: u32) -> bool {
        self.inbound.take_claim(claim)
    }

    /// Maps bytes of its tensors, for reading.
    pub fn map(&self, offset: u64, len: usize) -> Result<MappedRegion> {
        MappedRegion::of_file(&self.tensors, offset, len as u64, false)
    }
}

/// Leaves a cell's second cache line alone unless the payload reaches it.
///
/// # Safety
/// Both are valid, and nobody else writes them meanwhile.
#[inline(always)]
unsafe fn copy_inline(header: &Header, from: *const Inline, to: *mut Inline) {
    // SAFETY: both are whole arrays that are ours for now.
    unsafe {
        if header.ring == 0 && header.len > 16 { *to = *from } else { *to.cast::<[u64; 2]>() = *from.cast() }
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Introduction {
    listener: String,
    file_size_limit: u64,
}

pub struct Mailboxes {
    pub layout: MailboxLayout,
    /// Ours, if there are neighbours.
    pub doorbell: Option<Doorbell>,
    /// The part of our mailbox that lies on the GPU.
    pub on_gpu: Option<Arc<Storage>>,
    neighbours: Vec<Neighbour>,
    /// By rank.
    indices: Vec<Option<usize>>,
    /// Whose frames are looked for first.
    turn: usize,
    backlogged: usize,
    _peers_expected: Option<PeersExpected>,
}

impl Mailboxes {
    pub fn none(size: usize) -> Self {
        Self {
            layout: MailboxLayout::new(0, 0),
            doorbell: None,
            on_gpu: None,
            neighbours: Vec::new(),
            indices: vec![None; size],
            turn: 0,
            backlogged: 0,
            _peers_expected: None,
        }
    }

    /// All ranks call it together.
    pub fn connect(control: &Control) -> Result<Self> {
        let (own, listener) = (control.rank, handover::HandoverListener::new()?);
        let introduction =
            Introduction { listener: listener.name.clone(), file_size_limit: file_size_limit() };
        let all = control.all_gather(&introduction)?;
        let ranks: Vec<_> = (0..control.size()).filter(|&rank| control.shares_host(rank)).collect();
        let (mut mailboxes, place) = (Self::none(control.size()), ranks.partition_point(|&rank| rank < own));
        if ranks.len() == 1 {
            return Ok(mailboxes);
        }
        let limit = ranks.iter().map(|&rank| all[rank].file_size_limit as usize).min().unwrap_or(0);
        let layout = MailboxLayout::new(ranks.len() - 1, limit);
        let map = |file: &File| {
            fault::check(FaultSite::Allocation)?;
            MappedRegion::of_file(file, 0, layout.host_bytes() as u64, true)
        };
        let file = anonymous_file(layout.host_bytes())?;
        let mailbox = map(&file)?;
        // One at a time, since a user may have only so many descriptors on their way.
        for step in 1..ranks.len() {
            let next = &all[ranks[(place + step) % ranks.len()]].listener;
            handover::give(control, next, [file.as_fd(), shared_file()?])?;
            let (rank, [theirs, tensors]) = listener.take(control)?;
            let is_new = |_: &usize| rank != own && mailboxes.indices[rank].is_none();
            let Some(other) = ranks.binary_search(&rank).ok().filter(is_new) else {
                bail!(Format, "a process that is no rank of this host came with a mailbox");
            };
            let theirs = map(&theirs)?;
            mailboxes.indices[rank] = Some(mailboxes.neighbours.len());
            mailboxes.neighbours.push(Neighbour {
                rank,
                layout,
                inbound: Row::new(&mailbox, &layout, other - usize::from(other > place)),
                outbound: Row::new(&theirs, &layout, place - usize::from(place > other)),
                doorbell: Doorbell::of(&theirs),
                tensors,
                _gpu_mapping: None,
                sent: 0,
                consumed: 0,
                received: 0,
                slots_received: [0; 3],
                backlog: VecDeque::new(),
                free_claims: u64::MAX,
                last_claims: [0; CLAIMS],
            });
        }
        let doorbell = Some(Doorbell::of(&mailbox));
        Ok(Self { layout, doorbell, _peers_expected: Some(PeersExpected::new()), ..mailboxes })
    }

    /// Adds a ring on the GPU, if every rank can map all the others'. All ranks share this host, and call it together.
    pub fn add_gpu_ring(
        &mut self,
        control: &Control,
        device: &'static Device,
        is_one_gpu: bool,
    ) -> Result<()> {
        let (Some(gpu), layout) = (device.gpu(), self.layout.with_gpu_ring(is_one_gpu)) else {
            return Ok(());
        };
        let (storage, len) = (Storage::idle(device, layout.gpu_bytes())?, layout.gpu_bytes() as u64);
        let warn = |cause: &_| log::warn!("collectives on GPU memory go through the host: {cause}");
        let exported = export_gpu_memory(gpu, storage.address() as u64, len).inspect_err(warn).ok();
        let all = control.all_gather(&exported.map(|(handle, offset)| (handle.to_vec(), offset)))?;
        let map = |neighbour: &Neighbour| {
            let (handle, offset) = all[neighbour.rank].as_ref()?;
            MappedRegion::of_gpu(gpu, handle[..].try_into().ok()?, *offset, len).inspect_err(warn).ok()
        };
        let mappings: Option<Vec<_>> = self.neighbours.iter().map(map).collect();
        if control.all_gather(&mappings.is_some())?.contains(&false) {
            return Ok(());
        }
        for (neighbour, mapping) in self.neighbours.iter_mut().zip(mappings.into_iter().flatten()) {
            // SAFETY: the storage and the mapping are kept beside them.
            (neighbour.inbound.on_gpu, neighbour.outbound.on_gpu) =
                unsafe { (Bytes::of(&storage), Bytes::new(mapping.address(), mapping.len(), true)) };
            (neighbour.layout, neighbour._gpu_mapping) = (layout, Some(mapping));
        }
        (self.layout, self.on_gpu) = (layout, Some(storage));
        Ok(())
    }

    pub fn count(&self) -> usize {
        self.neighbours.len()
    }

    #[inline]
    pub fn has(&self, rank: usize) -> bool {
        self.indices[rank].is_some()
    }

    #[inline]
    pub fn get(&mut self, rank: usize) -> Option<&mut Neighbour> {
        self.indices[rank].map(|index| &mut self.neighbours[index])
    }

    pub fn doorbell_of(&self, rank: usize) -> Option<Doorbell> {
        self.indices[rank].map(|index| self.neighbours[index].doorbell.clone())
    }

    /// To a neighbour. It never waits: a frame that finds the queue full follows later.
    #[inline]
    pub fn send(&mut self, rank: usize, header: &Header, inline: &Inline) {
        let neighbour = self.get(rank).expect("a neighbour");
        if !(neighbour.backlog.is_empty() && neighbour.try_send(header, inline)) {
            neighbour.backlog.push_back((*header, *inline));
            self.backlogged += 1;
        }
    }

    /// The next frame, after its sender.
    #[inline]
    pub fn receive(&mut self) -> Result<Option<(usize, Arrival)>> {
        for _ in 0..self.neighbours.len() {
            self.turn = if self.turn + 1 < self.neighbours.len() { self.turn + 1 } else { 0 };
            let neighbour = &mut self.neighbours[self.turn];
            if let Some(arrival) = neighbour.receive()? {
                return Ok(Some((neighbour.rank, arrival)));
            }
        }
        Ok(None)
    }

    #[inline]
    pub fn flush(&mut self) {
        for neighbour in self.neighbours.iter_mut().take(if self.backlogged > 0 { usize::MAX } else { 0 }) {
            while let Some(&(header, inline)) = neighbour.backlog.front()
                && neighbour.try_send(&header, &inline)
            {
                neighbour.backlog.pop_front();
                self.backlogged -= 1;
            }
        }
    }

    /// Whether frames for `rank`, or for anyone, wait for room.
    #[inline]
    pub fn is_busy(&self, rank: Option<usize>) -> bool {
        let has_backlog = |index: usize| !self.neighbours[index].backlog.is_empty();
        self.backlogged > 0 && rank.is_none_or(|rank| self.indices[rank].is_some_and(has_backlog))
    }
}
