//! Large collectives between ranks that can map each other's tensors, with no slots in between.
//!
//! A rank only ever reads its peers' memory. So one that was given up on, and wakes up later, cannot
//! spoil a tensor that the survivors are using again.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::rounds::{Rounds, share_of};
use super::{Collective, CollectiveOp, CollectiveRun};
use crate::device::cpu::Anchor;
use crate::error::{Result, error};
use crate::group::buffer::{Buffer, Bytes};
use crate::group::frame::Ring;
use crate::group::reduce::{Fold, ReduceOp, reduce_on_host};
use crate::rdma::MappedRegion;

/// Peers copy a reduced block once it has left our core's cache for the shared one, which serves them
/// nearly three times as fast.
pub const BLOCK: usize = 512 << 10;

/// Peers' memory by rank, offset in that rank's shared file, and length. A rank has one such file for good.
#[derive(Default)]
pub struct Mappings(FxHashMap<(usize, u64, usize), MappedRegion>);

impl Mappings {
    /// Far below the kernel's limit on a process's mappings.
    const MAX: usize = 4096;

    /// Only between calls, when none is in use.
    pub fn limit(&mut self) {
        if self.0.len() >= Self::MAX {
            self.0.clear();
        }
    }
}

/// A buffer that peers can map while this lives.
pub struct Offer {
    /// In the shared file.
    offset: u64,
    _anchor: Anchor,
}

impl Offer {
    pub fn of(buffer: &Buffer) -> Option<Self> {
        let (span, start) = (buffer.span.as_ref()?, buffer.bytes.address());
        let _anchor =
            span.storage.file_offset().and_then(|_| Anchor::new(start..start + buffer.bytes.len()))?;
        // Again, since its pages could be withdrawn until they were anchored.
        Some(Self { offset: span.storage.file_offset()? + span.bytes.start as u64, _anchor })
    }
}

/// Of the input, and of an all-reduce's output.
pub type Offers = (Offer, Option<Offer>);

pub type ByRank = SmallVec<[Bytes; 8]>;

impl CollectiveRun<'_> {
    pub(super) fn offer_buffers(&self) -> Option<Offers> {
        let Collective { operation, input, output, .. } = self.collective;
        match operation {
            CollectiveOp::AllReduce(_) => Some((Offer::of(input)?, Some(Offer::of(output)?))),
            CollectiveOp::ReduceScatter(_)
            | CollectiveOp::AllGather
            | CollectiveOp::Broadcast { .. }
            | CollectiveOp::AllToAll => Some((Offer::of(input)?, None)),
            _ => None,
        }
    }

    fn map(&mut self, peer: usize, offset: u64, len: usize) -> Result<Bytes> {
        let peer = self.team.joined_ranks[peer];
        let mapping = match self.workspace.mappings.0.entry((peer, offset, len)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let mapped =
                    self.mesh.plane.lock().channels.mailboxes.get(peer).map(|it| it.map(offset, len));
                place.insert(mapped.ok_or_else(|| error!(WrongState, "the group has been destroyed"))??)
            }
        };
        // SAFETY: mappings are dropped only between calls.
        Ok(unsafe { Bytes::new(mapping.address(), len, false) })
    }

    /// For each of this rank's buffers, those of all ranks, which have its length.
    pub(super) fn map_all<const N: usize>(&mut self, own: [(&Offer, Bytes); N]) -> Result<[ByRank; N]> {
        let mut offsets = own.map(|(offer, _)| offer.offset);
        // SAFETY: the words outlive the sends.
        self.spread(Ring::Collective, unsafe { Bytes::of_words(&mut offsets) })?;
        let mut all = own.map(|(_, bytes)| ByRank::from_elem(bytes, self.size));
        for peer in self.peers() {
            let theirs: Option<[u64; N]> = self.receive(peer, None)?.words();
            let theirs = theirs.ok_or_else(|| error!(Format, "rank {peer} sent a malformed step"))?;
            for (buffers, offset) in all.iter_mut().zip(theirs) {
                buffers[peer] = self.map(peer, offset, buffers[peer].len())?;
            }
        }
        Ok(all)
    }

    pub(super) fn run_directly(&mut self, (of_input, of_output): &Offers) -> Result<()> {
        let Collective { operation, input, output, .. } = self.collective;
        let read_output = of_output.as_ref().map_or((of_input, input.bytes), |offer| (offer, output.bytes));
        let [inputs, outputs] = self.map_all([(of_input, input.bytes), read_output])?;
        self.back_up(output.bytes);
        let (copier, len, share) = (&self.mesh.copier, input.bytes.len(), input.bytes.len() / self.size);
        match *operation {
            CollectiveOp::AllReduce(reduction) => self.all_reduce_mapped(reduction, &inputs, &outputs)?,
            CollectiveOp::ReduceScatter(reduction) => {
                let sources: ByRank =
                    inputs.iter().map(|whole| whole.clipped(self.rank * share, share)).collect();
                reduce_on_host(Fold::new(reduction, input.dtype, self.size), &sources, output.bytes);
                self.count_as_sent(|_| share);
            }
            CollectiveOp::Broadcast { root } => {
                copier.copy(inputs[root], output.bytes)?;
                self.count_as_sent(|_| if root == self.rank { len } else { 0 });
            }
            _ => {
                let (start, len) =
                    if *operation == CollectiveOp::AllToAll { (self.rank * share, share) } else { (0, len) };
                for rank in self.peers().chain([self.rank]) {
                    copier.copy(inputs[rank].clipped(start, len), output.bytes.clipped(rank * len, len))?;
                }
                self.count_as_sent(|_| len);
            }
        }
        self.confirm_reads()
    }

    /// The first step says that all have finished reading. The second says that none had given up, and so perhaps
    /// reused its memory, before that.
    pub(super) fn confirm_reads(&mut self) -> Result<()> {
        self.agree(None).and_then(|()| self.agree(None))
    }

    fn all_reduce_mapped(&mut self, reduction: ReduceOp, inputs: &[Bytes], outputs: &[Bytes]) -> Result<()> {
        let (fold, rank) = (Fold::new(reduction, self.collective.input.dtype, self.size), self.rank);
        let rounds = Rounds::new(Ring::Collective, share_of(outputs[rank].len(), self.size), BLOCK);
        let reduce = |round| {
            reduce_on_host(
                fold,
                &rounds.of_all(inputs, rank, round),
                rounds.piece(outputs[rank], rank, round),
            );
        };
        self.reduce_and_swap(rounds, outputs, reduce).map(|()| self.count_shares_as_sent())
    }

    /// In each round, it has `reduce` fill a piece of this rank's share, and copies the peers' pieces before that.
    pub(super) fn reduce_and_swap(
        &mut self,
        rounds: Rounds,
        outputs: &[Bytes],
        mut reduce: impl FnMut(usize),
    ) -> Result<()> {
        for round in 0..=rounds.count {
            if round < rounds.count {
                reduce(round);
                self.spread(rounds.ring, Bytes::EMPTY)?;
            }
            // A peer's word also says that it has read that block of our input, which may be our output.
            for peer in self.peers().filter(|_| round > 0) {
                self.receive(peer, Some(0))?;
                let [from, to] = [peer, self.rank].map(|rank| rounds.piece(outputs[rank], peer, round - 1));
                self.mesh.copier.copy(from, to)?;
            }
        }
        Ok(())
    }

    pub(super) fn count_shares_as_sent(&self) {
        let whole = self.collective.output.bytes;
        let share = share_of(whole.len(), self.size);
        let len_of = |rank: usize| whole.clipped(rank * share, share).len();
        self.count_as_sent(|peer| len_of(peer) + len_of(self.rank));
    }
}
