//! A group's sends and receives, and how any point-to-point operation starts.

use std::sync::Arc;

use smallvec::SmallVec;

use super::batch::Batch;
use super::buffer::Buffer;
use super::control::Need;
use super::p2p::{Envelope, Filter, TransferKind};
use super::request::{Request, RequestState};
use super::{Group, check_rank};
use crate::device::{Access, next_cut};
use crate::error::{Result, bail};

/// They run at once, so none may write what another uses.
fn check_apart(transfers: &[(TransferKind, Buffer)]) -> Result<()> {
    let bytes = |number: usize| transfers[number].1.bytes;
    let mut order: SmallVec<[_; 8]> =
        (0..transfers.len()).filter(|&number| bytes(number).len() > 0).collect();
    order.sort_unstable_by_key(|&number| bytes(number).address());
    // Of those so far, the one that reaches furthest, and the same of those that write.
    let (mut furthest, mut furthest_written) = (None::<usize>, None);
    for number in order {
        let writes = transfers[number].0.access() == Access::Write;
        let rival = if writes { furthest } else { furthest_written };
        if let Some(other) = rival.filter(|&other| bytes(other).overlaps(&bytes(number))) {
            let (first, second) = (other.min(number), other.max(number));
            bail!(
                InvalidArgument,
                "messages {first} and {second} overlap, and one receives; receive into other memory"
            );
        }
        let end = |number: usize| bytes(number).address() + bytes(number).len();
        furthest = furthest.filter(|&other| end(other) > end(number)).or(Some(number));
        furthest_written = if writes { Some(number) } else { furthest_written };
    }
    Ok(())
}

impl Group {
    #[inline]
    pub(super) fn joined_rank(&self, rank: usize) -> Result<usize> {
        check_rank(rank, self.size()).map(|()| self.team.joined_ranks[rank])
    }

    pub fn in_own_ranks(&self, envelope: Envelope) -> Envelope {
        Envelope { peer: self.team.rank_of(envelope.peer), ..envelope }
    }

    #[inline]
    pub fn send_to(&self, peer: usize, tag: u64) -> Result<TransferKind> {
        Ok(TransferKind::Send { context: self.team.message_context(), peer: self.joined_rank(peer)?, tag })
    }

    /// `None` stands for any.
    #[inline]
    pub fn receive_from(
        &self,
        peer: Option<usize>,
        tag: Option<u64>,
        allows_shorter: bool,
    ) -> Result<TransferKind> {
        let peer = peer.map(|peer| self.joined_rank(peer)).transpose()?;
        Ok(TransferKind::Receive {
            filter: Filter { context: self.team.message_context(), peer, tag },
            allows_shorter,
        })
    }

    /// Checks operations, and waits for the stream's earlier work.
    #[inline]
    fn make_ready(&self, transfers: &[(TransferKind, Buffer)]) -> Result<()> {
        if transfers.len() > 1 {
            check_apart(transfers)?;
        }
        for (transfer, buffer) in transfers {
            // A receive from any rank may still find a message of one that has left, or of this one.
            self.mesh().control.check(transfer.peer().map_or(Need::Anyone, |_| transfer.need()))?;
            self.check_reach(buffer)?;
        }
        self.wait_for_stream()?;
        for (transfer, buffer) in transfers {
            buffer.wait_for_streams(transfer.access(), self.timeout())?;
        }
        Ok(())
    }

    /// Runs operations side by side, and waits for them. It gives what the first has got.
    #[inline]
    pub fn run_transfers(&self, transfers: &[(TransferKind, Buffer)]) -> Result<Envelope> {
        self.make_ready(transfers).and_then(|()| Batch::run(self.mesh(), transfers))
    }

    #[inline]
    pub fn start_transfers(
        self: &Arc<Self>,
        mut transfers: SmallVec<[(TransferKind, Buffer); 1]>,
    ) -> Result<Request> {
        /// Less can wait for the progress thread's next look, or more likely for the caller's.
        const WAKES_FROM: usize = 256 << 10;
        self.make_ready(&transfers)?;
        for (_, buffer) in transfers.iter_mut().filter(|(transfer, _)| transfer.access() == Access::Write) {
            buffer.cut = Some(next_cut());
        }
        let operations = transfers.iter().map(|(transfer, buffer)| (*transfer, buffer, transfer.need()));
        let batch = Batch::start(self.mesh(), operations, true)?;
        if transfers.iter().any(|(_, buffer)| buffer.bytes.len() >= WAKES_FROM) {
            self.mesh().wake();
        }
        Ok(Request::new(self, RequestState::Transfers(batch, transfers)))
    }
}
