//! A large all-reduce in place within one host, which writes nothing until it can finish without its peers.
//!
//! Each rank reduces its share into memory that all have mapped, and that outlives its process. Once all have,
//! each copies the shares out. So a call that fails has not touched its input, and needs no backup.

use std::sync::Arc;

use parking_lot::Mutex;

use super::direct::{ByRank, Offer, Offers};
use super::rounds::share_of;
use super::{Backup, Collective, CollectiveOp, CollectiveRun};
use crate::device::{Device, Span, Storage};
use crate::dtype::DType;
use crate::error::Result;
use crate::group::buffer::{Buffer, Bytes};
use crate::group::control::Member;
use crate::group::reduce::{Fold, ReduceOp, Stores, reduce_on_host_with};

/// From this many bytes on all ranks together, the results would leave the caches before they are read.
const NON_TEMPORAL_FROM: usize = 32 << 20;

/// This rank's share of the result.
pub struct Share {
    storage: Arc<Storage>,
    bytes: Bytes,
    offer: Offer,
}

/// Memory of calls that broke off, each with the peers that may still be using it.
static ABANDONED: Mutex<Vec<(Arc<Storage>, Vec<Member>)>> = Mutex::new(Vec::new());

pub fn abandon(memory: Arc<Storage>, users: Vec<Member>) {
    ABANDONED.lock().push((memory, users));
}

/// Frees the abandoned memory whose users have all died or destroyed their group.
pub fn release_abandoned() {
    let mut abandoned = std::mem::take(&mut *ABANDONED.lock());
    abandoned.iter_mut().for_each(|(_, readers)| readers.retain(|reader| !reader.has_closed_its_group()));
    ABANDONED.lock().extend(abandoned.into_iter().filter(|(_, readers)| !readers.is_empty()));
}

impl CollectiveRun<'_> {
    /// `None` if this call needs no two phases, or cannot have them.
    pub(super) fn offer_share(&self) -> Option<Share> {
        let Collective { operation, input, .. } = self.collective;
        let suits = matches!(operation, CollectiveOp::AllReduce(_))
            && !input.bytes.on_gpu()
            && input.bytes.len() >= Backup::LARGE_FROM
            && self.collective.overwrites_input();
        let len = suits.then(|| share_of(input.bytes.len(), self.size))?;
        // Smaller storage would be private.
        let storage = Storage::idle(Device::cpu(), len.max(Backup::LARGE_FROM)).ok()?;
        let buffer = Buffer::over(Span::whole(Arc::clone(&storage)).part(0..len), DType::U8);
        Some(Share { storage, bytes: buffer.bytes, offer: Offer::of(&buffer)? })
    }

    /// `inputs` are there if all ranks can map each other's.
    pub(super) fn all_reduce_in_two_phases(
        &mut self,
        reduction: ReduceOp,
        share: Share,
        inputs: Option<&Offers>,
    ) -> Result<()> {
        let (whole, len) = (self.collective.input.bytes, share.bytes.len());
        let stores =
            if whole.len() * self.size < NON_TEMPORAL_FROM { Stores::Cached } else { Stores::NonTemporal };
        let [shares] = self.map_all([(&share.offer, share.bytes)])?;
        let own = share.bytes.clipped(0, whole.clipped(self.rank * len, len).len());
        if let Some((offer, _)) = inputs {
            let [inputs] = self.map_all([(offer, whole)])?;
            let sources: ByRank = inputs.iter().map(|input| input.clipped(self.rank * len, len)).collect();
            let fold = Fold::new(reduction, self.collective.input.dtype, self.size);
            reduce_on_host_with(fold, &sources, own, stores);
            self.count_as_sent(|peer| whole.clipped(peer * len, len).len());
        } else {
            self.reduce_share(reduction, len, own, stores)?;
        }
        self.count_as_sent(|_| own.len());

        let confirmed = self.confirm_reads();
        if confirmed.is_ok() {
            // Its own share is still in this core's cache. Large ones go in one order on all ranks, so that each
            // comes from memory once and from the shared cache after that.
            let first = if stores == Stores::Cached { self.rank } else { 0 };
            for (rank, share) in shares.iter().enumerate().cycle().skip(first).take(self.size) {
                let target = whole.clipped(rank * len, len);
                stores.copy(share.clipped(0, target.len()), target);
            }
        }
        // The result is whole, so a failure of this last step is the next call's.
        if let Err(cause) = confirmed.clone().and_then(|()| self.agree(None)) {
            self.fail(cause);
            let readers =
                self.peers().map(|peer| self.mesh.control.members[self.team.joined_ranks[peer]].clone());
            abandon(share.storage, readers.collect());
        }
        confirmed
    }
}
