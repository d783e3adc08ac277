//! Large all-reduces in place within one host, which write nothing until they can finish without their peers. So a
//! call that fails has not touched its input, and needs no backup.
//!
//! Ranks that can map each other's data can always finish, from a [`Journal`]. Other ranks first reduce their shares
//! into memory that all have mapped and that outlives its process, and copy them out once all have.

use std::sync::Arc;

use super::abandoned::{abandon, release_abandoned_if_due};
use super::direct::{BLOCK, Offer};
use super::journal::{Journal, JournaledReduction};
use super::rounds::share_of;
use super::{Backup, Collective, CollectiveOp, CollectiveRun};
use crate::device::{Device, Span, Storage};
use crate::dtype::DType;
use crate::error::{Error, Result, ensure};
use crate::group::buffer::{Buffer, Bytes};
use crate::group::reduce::{Fold, ReduceOp, Stores};

/// From this many bytes on all ranks together, the results would leave the caches before they are read.
const NON_TEMPORAL_FROM: usize = 32 << 20;

/// Holds this rank's journal, or its share of the result.
pub struct SharedMemory {
    storage: Arc<Storage>,
    bytes: Bytes,
    offer: Offer,
    pub is_journal: bool,
}

impl SharedMemory {
    fn new(len: usize, is_journal: bool) -> Option<Self> {
        // Smaller storage would be private.
        let storage = Storage::idle(Device::cpu(), len.max(Backup::LARGE_FROM)).ok()?;
        let buffer = Buffer::over(Span::whole(Arc::clone(&storage)).part(0..len), DType::U8);
        Some(Self { storage, bytes: buffer.bytes, offer: Offer::of(&buffer)?, is_journal })
    }
}

impl CollectiveRun<'_> {
    /// `None` if this call needs none, or cannot have it. It is a journal if the data `is_mappable` and one fits.
    pub(super) fn offer_memory(&self, is_mappable: bool) -> Option<SharedMemory> {
        let (Collective { operation, input, .. }, len) = (self.collective, self.collective.input.bytes.len());
        let suits = matches!(operation, CollectiveOp::AllReduce(_))
            && !input.bytes.on_gpu()
            && len >= Backup::LARGE_FROM
            && self.collective.overwrites_input();
        if !suits {
            return None;
        }
        release_abandoned_if_due();
        let journal = is_mappable.then(|| SharedMemory::new(Journal::size(len), true)).flatten();
        journal.or_else(|| SharedMemory::new(share_of(len, self.size), false))
    }

    /// If this rank has the result even so, the failure is the next call's.
    #[cold]
    fn break_off(&self, cause: Error, memory: SharedMemory, has_result: bool) -> Result<()> {
        let readers =
            self.peers().map(|peer| self.mesh.control.members[self.team.joined_ranks[peer]].clone());
        abandon(memory.storage, readers.collect());
        if !has_result {
            return Err(cause);
        }
        self.fail(cause);
        Ok(())
    }

    pub(super) fn all_reduce_with_journals(
        &mut self,
        reduction: ReduceOp,
        memory: SharedMemory,
        of_input: &Offer,
    ) -> Result<()> {
        let input = &self.collective.input;
        Journal::begin(memory.bytes);
        let [data, journals] = match self.map_all([(of_input, input.bytes), (&memory.offer, memory.bytes)]) {
            Ok(mapped) => mapped,
            Err(cause) => return self.break_off(cause, memory, false),
        };
        let fold = Fold::new(reduction, input.dtype, self.size);
        let work = JournaledReduction { fold, rank: self.rank, data, journals };
        work.commit();
        if let Err(cause) = self.agree(None).and_then(|()| self.overwrite_in_step(&work)) {
            return self.break_off(cause, memory, work.finish_alone());
        }
        self.count_shares_as_sent();
        // It says that all have finished reading.
        self.agree(None).or_else(|cause| {
            work.leave_result();
            self.break_off(cause, memory, true)
        })
    }

    fn overwrite_in_step(&mut self, work: &JournaledReduction) -> Result<()> {
        let check = || {
            ensure!(work.is_undisturbed(), WrongState, "another rank has broken off the call");
            Ok(())
        };
        check()?;
        let blocks = work.pieces(BLOCK);
        self.reduce_and_swap(blocks, &work.data, |block| work.store(blocks, block)).and_then(|()| check())
    }

    pub(super) fn all_reduce_in_two_phases(
        &mut self,
        reduction: ReduceOp,
        memory: SharedMemory,
    ) -> Result<()> {
        let whole = self.collective.input.bytes;
        let len = share_of(whole.len(), self.size);
        let stores =
            if whole.len() * self.size < NON_TEMPORAL_FROM { Stores::Cached } else { Stores::NonTemporal };
        let [shares] = self.map_all([(&memory.offer, memory.bytes.part(0..len))])?;
        let own = memory.bytes.clipped(0, whole.clipped(self.rank * len, len).len());
        // Peers' caches still hold the last call's result. From a core on another die, clearing takes those lines
        // back several times as fast as the stores of the reduction would.
        let reclaim = |piece: Bytes| {
            if stores == Stores::Cached {
                piece.clear();
            }
        };
        self.reduce_share(reduction, len, own, stores, reclaim)?;
        self.count_as_sent(|_| own.len());
        if let Err(cause) = self.confirm_reads() {
            return self.break_off(cause, memory, false);
        }
        // Its own share is still in this core's cache. Large ones go in one order on all ranks, so that each comes
        // from memory once and from the shared cache after that.
        let first = if stores == Stores::Cached { self.rank } else { 0 };
        for (rank, share) in shares.iter().enumerate().cycle().skip(first).take(self.size) {
            let target = whole.clipped(rank * len, len);
            stores.copy(share.clipped(0, target.len()), target);
        }
        self.agree(None).or_else(|cause| self.break_off(cause, memory, true))
    }
}
