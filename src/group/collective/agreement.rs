//! Recursive doubling: the steps with which every collective begins, and all that a small one takes.
//!
//! The pattern depends on nothing but the group's size, so ranks that disagree still meet. A rank
//! that sees another signature goes no further, and no rank finishes without having heard, at some
//! remove, from all.

use super::{Backup, Collective, CollectiveOp, CollectiveRun};
use crate::dtype::DType;
use crate::error::Result;
use crate::group::buffer::Bytes;
use crate::group::frame::Ring;
use crate::group::local::MailboxLayout;
use crate::group::reduce::{Fold, ReduceOp, reduce_on_host};

/// Host data to reduce along the way.
pub struct Rider {
    pub fold: Fold,
    pub input: Bytes,
    /// Written only once all ranks have agreed.
    pub output: Bytes,
}

impl CollectiveRun<'_> {
    /// Partial results travel as wide as they are summed, so that the whole is rounded once.
    #[inline]
    fn carried_type(&self) -> DType {
        let dtype = self.collective.input.dtype;
        let is_wide = |reduction| self.size > 2 && Fold::new(reduction, dtype, self.size).is_wide(self.size);
        if self.collective.operation.reduction().is_some_and(is_wide) { DType::F64 } else { dtype }
    }

    /// See [`Fold::two_sums`]. They travel side by side.
    #[inline]
    fn carried_sums(&self) -> Option<[Fold; 2]> {
        let reduction = self.collective.operation.reduction().filter(|_| self.size > 2)?;
        Fold::new(reduction, self.collective.input.dtype, self.size).two_sums()
    }

    /// The bytes of all ranks' data, where that is put side by side, and else of one rank's.
    #[inline]
    fn whole_len(&self) -> usize {
        let len = self.collective.common().bytes.len();
        match self.collective.operation {
            CollectiveOp::AllGather | CollectiveOp::Gather { .. } | CollectiveOp::Scatter { .. } => {
                len.saturating_mul(self.size)
            }
            _ => len,
        }
    }

    #[inline]
    fn carried_len(&self) -> usize {
        (self.whole_len() >> self.collective.input.dtype.size().ilog2())
            .saturating_mul(self.carried_type().size() << u8::from(self.carried_sums().is_some()))
    }

    /// Each step sends all the data, or half for an all-to-all, which costs nothing extra only between two ranks.
    #[inline]
    pub(super) fn is_small(&self) -> bool {
        let (len, is_pair) = (self.carried_len(), self.size == 2 && self.team.is_local);
        let fits_slot = len <= self.mesh.layout.slot_size(Ring::Collective);
        match self.collective.operation {
            CollectiveOp::AllToAllV | CollectiveOp::AllGatherV => false,
            CollectiveOp::AllToAll if !self.size.is_power_of_two() => len == 0,
            CollectiveOp::AllReduce(_) | CollectiveOp::AllToAll if is_pair => {
                len < Backup::LARGE_FROM && fits_slot
            }
            _ if is_pair => len <= 2 * MailboxLayout::MIN_SLOT && fits_slot,
            _ => len <= MailboxLayout::MIN_SLOT,
        }
    }

    #[inline]
    pub(super) fn small(&mut self) -> Result<()> {
        let Collective { operation, input, output, .. } = self.collective;
        match *operation {
            CollectiveOp::AllReduce(reduction)
                if self.carried_len() == input.bytes.len() && !input.bytes.on_gpu() =>
            {
                let fold = Fold::new(reduction, input.dtype, self.size);
                self.agree(Some(Rider { fold, input: input.bytes, output: output.bytes }))
            }
            CollectiveOp::AllToAll if input.bytes.len() > 0 => self.all_to_all_by_doubling(),
            CollectiveOp::Barrier | CollectiveOp::AllToAll => self.agree(None),
            _ => self.small_in_scratch(),
        }
    }

    fn small_in_scratch(&mut self) -> Result<()> {
        let Collective { operation, input, output, .. } = self.collective;
        let (carried, dtype, copier) = (self.carried_type(), input.dtype, &self.mesh.copier);
        let (work, plain) =
            (self.workspace.scratch(0, self.carried_len()), self.workspace.scratch(1, self.whole_len()));
        let two_sums = || [work.part(0..plain.len()), work.part(plain.len()..work.len())];
        let fold = if let Some([sum, scaled_down]) = self.carried_sums() {
            let [first, second] = two_sums();
            copier.copy(input.bytes, first)?;
            reduce_on_host(scaled_down, &[first], second);
            sum
        } else if let Some(reduction) = operation.reduction() {
            copier.copy(input.bytes, if carried == dtype { work } else { plain })?;
            if carried != dtype {
                reduce_on_host(Fold::conversion(dtype, carried), &[plain], work);
            }
            Fold::new(reduction, carried, self.size)
        } else {
            work.clear();
            let len = input.bytes.len();
            match *operation {
                CollectiveOp::Broadcast { root } if root != self.rank => {}
                CollectiveOp::Broadcast { .. } | CollectiveOp::Scatter { .. } => {
                    copier.copy(input.bytes, work.part(0..len))?
                }
                _ => copier.copy(input.bytes, work.clipped(self.rank * len, len))?,
            }
            // To gather is to take the largest of bytes that are zero on all ranks but one.
            Fold::new(ReduceOp::Max, DType::U8, self.size)
        };
        self.agree(Some(Rider { fold, input: work, output: work }))?;
        if !self.is_accepted() || output.bytes.len() == 0 {
            return Ok(());
        }
        let mut result = work;
        if self.carried_sums().is_some() {
            reduce_on_host(Fold::new(ReduceOp::Mean, dtype, self.size).of_two_sums(), &two_sums(), plain);
            result = plain;
        } else if carried != dtype {
            reduce_on_host(Fold::conversion(carried, dtype), &[work], plain);
            result = plain;
        }
        match *operation {
            CollectiveOp::ReduceScatter(_) | CollectiveOp::Scatter { .. } => {
                result = result.clipped(self.rank * output.bytes.len(), output.bytes.len())
            }
            CollectiveOp::Broadcast { root } if root == self.rank => result = input.bytes,
            _ => {}
        }
        self.mesh.copier.copy(result, output.bytes)
    }

    /// The agreement among a power of two of ranks, where each step swaps the blocks that lie on the wrong side.
    #[inline]
    fn all_to_all_by_doubling(&mut self) -> Result<()> {
        let (Collective { input, output, .. }, copier) = (self.collective, &self.mesh.copier);
        let (len, last_level) = (input.bytes.len(), self.size.ilog2() - 1);
        let mut blocks = input.bytes;
        if last_level > 0 {
            blocks = self.workspace.scratch(0, len);
            copier.copy(input.bytes, blocks)?;
        }
        for level in 0..=last_level {
            // Runs of this length belong to this rank's side and to the peer's in turn.
            let (peer, run, runs) =
                (self.rank ^ (1 << level), len >> (last_level + 1 - level), 1 << (last_level - level));
            let side = |whole: Bytes, rank: usize, index: usize| {
                whole.clipped((2 * index + (rank >> level & 1)) * run, run)
            };
            let mut packed = side(blocks, peer, 0);
            if runs > 1 {
                packed = self.workspace.scratch(1, len / 2);
                (0..runs).try_for_each(|index| {
                    copier.copy(side(blocks, peer, index), packed.clipped(index * run, run))
                })?;
            }
            self.send(peer, Ring::Collective, packed)?;
            let mut arrival = self.receive(peer, Some(len / 2))?;
            self.steps += 1;
            let (target, arrived) = (if runs > 1 { blocks } else { output.bytes }, arrival.payload());
            (0..runs).try_for_each(|index| {
                copier.copy(arrived.clipped(index * run, run), side(target, peer, index))
            })?;
            self.free(peer, &arrival)?;
            copier.copy(side(blocks, self.rank, 0), side(target, self.rank, 0))?;
        }
        Ok(())
    }

    /// Checks that all ranks make this call, and leaves in `self.traits` those that all have.
    #[inline]
    pub(super) fn agree(&mut self, rider: Option<Rider>) -> Result<()> {
        let nothing =
            Rider { fold: Fold::new(ReduceOp::Sum, DType::U8, 1), input: Bytes::EMPTY, output: Bytes::EMPTY };
        let Rider { fold, input, output } = rider.unwrap_or(nothing);
        // Ranks past the largest power of two go through a partner below it.
        let core = 1 << self.size.ilog2();
        if self.rank >= core {
            self.steps += 2;
            self.send(self.rank - core, Ring::Collective, input)?;
            let mut arrival = self.receive(self.rank - core, Some(output.len()))?;
            self.traits = arrival.header.other;
            self.mesh.copier.copy(arrival.payload(), output)?;
            return self.free(self.rank - core, &arrival);
        }
        let (partial, mut current) = (self.workspace.scratch(0, input.len()), input);
        let guest = Some(self.rank + core).filter(|&guest| guest < self.size);
        if let Some(guest) = guest {
            self.absorb(guest, fold.partial(), current, partial)?;
            current = partial;
        }
        for level in 0..core.ilog2() {
            let peer = self.rank ^ (1 << level);
            let is_last = 2 << level == core;
            // The output may be the input, so it is written only once nothing more can fail.
            let target = if is_last && guest.is_none() { output } else { partial };
            let fold = if is_last { fold } else { fold.partial() };
            self.send(peer, Ring::Collective, current)?;
            self.absorb(peer, fold, current, target)?;
            current = target;
        }
        if let Some(guest) = guest {
            self.steps += 1;
            self.send(guest, Ring::Collective, partial)?;
            self.mesh.copier.copy(partial, output)?;
        }
        Ok(())
    }

    /// Folds a peer's step with `own`, the lower rank's first, so that both get the same bits.
    #[inline]
    fn absorb(&mut self, peer: usize, fold: Fold, own: Bytes, target: Bytes) -> Result<()> {
        let mut arrival = self.receive(peer, Some(own.len()))?;
        self.traits &= arrival.header.other;
        self.steps += 1;
        let sources = if peer < self.rank { [arrival.payload(), own] } else { [own, arrival.payload()] };
        reduce_on_host(fold, &sources, target);
        self.free(peer, &arrival)
    }
}
