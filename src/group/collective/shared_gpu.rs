//! A large all-reduce among ranks that all use one GPU.
//!
//! Their processes take turns at the GPU, and a turn costs as much as copying hundreds of megabytes. So rank 0 does
//! the whole reduction in one turn. The others only copy their input in before it, and the result out after it.

use smallvec::SmallVec;

use super::CollectiveRun;
use super::rounds::Rounds;
use crate::error::Result;
use crate::group::buffer::{Buffer, Bytes};
use crate::group::frame::{Arrival, DEPTH};
use crate::group::reduce::{Fold, ReduceOp};

const LEADER: usize = 0;
/// A sender can count on all slots but one, whose return it may not have heard of.
const PIECES_IN_A_TURN: usize = DEPTH - 1;

/// Of one turn: each piece of the input, with that of the output.
type CopyPairs = SmallVec<[(Bytes, Bytes); PIECES_IN_A_TURN]>;

impl CollectiveRun<'_> {
    /// `rounds` cut the whole buffer into slots.
    pub(super) fn all_reduce_by_leader(&mut self, reduction: ReduceOp, rounds: Rounds) -> Result<()> {
        let (input, output) = (self.collective.input.bytes, self.collective.output.bytes);
        for first in (0..rounds.count).step_by(PIECES_IN_A_TURN) {
            let pieces: CopyPairs = (first..rounds.count.min(first + PIECES_IN_A_TURN))
                .map(|round| (rounds.piece(input, 0, round), rounds.piece(output, 0, round)))
                .collect();
            self.steps += 2;
            let mut arrivals = if self.rank == LEADER {
                self.receive_pieces(1..self.size, &pieces)?
            } else {
                pieces.iter().try_for_each(|&(own, _)| self.send(LEADER, rounds.ring, own))?;
                self.receive_pieces(LEADER..LEADER + 1, &pieces)?
            };
            // Only now, since the copy takes a turn too. With the whole result here, nothing more can fail.
            if first == 0 && (self.rank == LEADER || rounds.count > PIECES_IN_A_TURN) {
                self.back_up(output);
            }
            let senders = arrivals.len() / pieces.len();
            for (&(own, target), arrivals) in pieces.iter().zip(arrivals.chunks_mut(senders)) {
                let theirs = arrivals.iter_mut().map(|(_, arrival)| arrival.payload());
                let mut sources: SmallVec<[Bytes; 8]> = theirs.collect();
                if self.rank == LEADER {
                    sources.insert(LEADER, own);
                    let dtype = self.collective.input.dtype;
                    self.fold(
                        Fold::new(reduction, dtype, self.size),
                        &sources,
                        &Buffer::plain(target, dtype),
                    )?;
                } else {
                    self.mesh.copier.copy(sources[0], target)?;
                }
                arrivals.iter().try_for_each(|(peer, arrival)| self.free(*peer, arrival))?;
            }
            for &(_, result) in pieces.iter().filter(|_| self.rank == LEADER) {
                self.peers().try_for_each(|peer| self.send(peer, rounds.ring, result))?;
            }
        }
        Ok(())
    }

    /// Piece by piece, each after its sender. Working before all have come would take turns away from the senders.
    fn receive_pieces(
        &self,
        senders: std::ops::Range<usize>,
        pieces: &CopyPairs,
    ) -> Result<Vec<(usize, Arrival)>> {
        let wanted = pieces.iter().flat_map(|(own, _)| senders.clone().map(|peer| (peer, own.len())));
        wanted.map(|(peer, len)| Ok((peer, self.receive(peer, Some(len))?))).collect()
    }
}
