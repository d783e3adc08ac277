//! Large collectives within a host, a slot at a time.
//!
//! Each rank owns a share of the elements and gets that share straight from all the others. So the
//! traffic is the least possible, and a sum is rounded once, by its owner. Sending runs one round
//! ahead of receiving, which needs three of a ring's slots.

use smallvec::SmallVec;

use super::direct::ByRank;
use super::{Collective, CollectiveRun, traits};
use crate::error::Result;
use crate::group::buffer::{Buffer, Bytes};
use crate::group::frame::{Arrival, Ring};
use crate::group::reduce::{Fold, ReduceOp, Stores, reduce_on_host_with};

/// Below it, going through the host beats a kernel, for which ranks on one GPU would take turns.
const GPU_FROM: usize = 1 << 20;

/// How the ranks' shares are cut into pieces.
#[derive(Clone, Copy)]
pub struct Rounds {
    pub ring: Ring,
    share: usize,
    piece: usize,
    pub count: usize,
}

impl Rounds {
    pub fn new(ring: Ring, share: usize, piece: usize) -> Self {
        Self { ring, share, piece, count: share.div_ceil(piece) }
    }

    pub fn piece(&self, whole: Bytes, rank: usize, round: usize) -> Bytes {
        whole.clipped(rank * self.share, self.share).clipped(round * self.piece, self.piece)
    }

    /// That piece of each of `wholes`.
    pub fn of_all(&self, wholes: &[Bytes], rank: usize, round: usize) -> ByRank {
        wholes.iter().map(|&whole| self.piece(whole, rank, round)).collect()
    }
}

/// The bytes of each rank's share of an all-reduce: whole cache lines, so the last may be short.
pub fn share_of(len: usize, ranks: usize) -> usize {
    len.div_ceil(ranks).next_multiple_of(64)
}

impl CollectiveRun<'_> {
    fn rounds(&self, share: usize) -> Rounds {
        let (layout, Collective { input, output, .. }) = (&self.mesh.layout, self.collective);
        let on_gpu = self.traits & traits::ON_GPU != 0
            && layout.slot_size(Ring::GpuCollective) > 0
            && input.bytes.len().max(output.bytes.len()) >= GPU_FROM;
        let ring = if on_gpu { Ring::GpuCollective } else { Ring::Collective };
        Rounds::new(ring, share, layout.slot_size(ring))
    }

    /// Sends each peer this round's piece of its share.
    fn scatter(&mut self, rounds: Rounds, round: usize) -> Result<()> {
        if round >= rounds.count {
            return Ok(());
        }
        self.steps += 1;
        let input = self.collective.input.bytes;
        self.peers().try_for_each(|peer| self.send(peer, rounds.ring, rounds.piece(input, peer, round)))
    }

    pub(super) fn spread(&mut self, ring: Ring, piece: Bytes) -> Result<()> {
        self.steps += 1;
        self.peers().try_for_each(|peer| self.send(peer, ring, piece))
    }

    fn gather(&self, rounds: Rounds, round: usize) -> Result<()> {
        let output = self.collective.output.bytes;
        self.peers().try_for_each(|peer| self.receive_into(peer, rounds.piece(output, peer, round)))
    }

    /// [`CollectiveRun::gather`] that writes nothing until all pieces have come, and so cannot break off half-way.
    fn gather_last(&self, rounds: Rounds) -> Result<()> {
        let piece = |peer| rounds.piece(self.collective.output.bytes, peer, rounds.count - 1);
        let mut arrivals = SmallVec::<[(usize, Arrival); 4]>::new();
        for peer in self.peers() {
            arrivals.push((peer, self.receive(peer, Some(piece(peer).len()))?));
        }
        for (peer, arrival) in &mut arrivals {
            self.mesh.copier.copy(arrival.payload(), piece(*peer))?;
            self.free(*peer, arrival)?;
        }
        Ok(())
    }

    /// Reduces this round's piece of our share into `target`, and gives the handiest copy of the result.
    fn reduce_piece(
        &mut self,
        reduction: ReduceOp,
        rounds: Rounds,
        round: usize,
        target: Bytes,
        stores: Stores,
    ) -> Result<Bytes> {
        let (copier, input) = (&self.mesh.copier, &self.collective.input);
        let fold = Fold::new(reduction, input.dtype, self.size);
        let (mut own, mut result) = (rounds.piece(input.bytes, self.rank, round), target);
        if own.on_gpu() && !rounds.ring.on_gpu() {
            result = self.workspace.scratch(0, own.len());
            copier.copy(std::mem::replace(&mut own, result), result)?;
        }
        let mut arrivals = SmallVec::<[(usize, Arrival); 4]>::new();
        for peer in (0..self.size).filter(|&peer| peer != self.rank) {
            arrivals.push((peer, self.receive(peer, Some(own.len()))?));
        }
        let mut sources: SmallVec<[Bytes; 8]> =
            arrivals.iter_mut().map(|(_, arrival)| arrival.payload()).collect();
        sources.insert(self.rank, own);
        if rounds.ring.on_gpu() {
            self.fold(fold, &sources, &Buffer::plain(result, input.dtype))?;
        } else {
            reduce_on_host_with(fold, &sources, result, stores);
        }
        arrivals.iter().try_for_each(|(peer, arrival)| self.free(*peer, arrival))?;
        copier.copy(result, target).map(|()| result)
    }

    pub(super) fn all_reduce(&mut self, reduction: ReduceOp) -> Result<()> {
        let output = self.collective.output.bytes;
        let whole = self.rounds(output.len());
        if whole.ring.on_gpu() && self.mesh.layout.is_on_one_gpu {
            return self.all_reduce_by_leader(reduction, whole);
        }
        let rounds = self.rounds(share_of(output.len(), self.size));
        self.scatter(rounds, 0)?;
        self.back_up(if rounds.count == 1 { rounds.piece(output, self.rank, 0) } else { output });
        for round in 0..rounds.count {
            self.scatter(rounds, round + 1)?;
            let target = rounds.piece(output, self.rank, round);
            let result = self.reduce_piece(reduction, rounds, round, target, Stores::Cached)?;
            if round > 0 {
                self.gather(rounds, round - 1)?;
            }
            self.spread(rounds.ring, result)?;
        }
        self.gather_last(rounds)
    }

    /// Reduces this rank's share into `target`. Each rank's has `len` bytes, as far as the input goes. Each
    /// piece of the target goes to `prepare` just before it is written.
    pub(super) fn reduce_share(
        &mut self,
        reduction: ReduceOp,
        len: usize,
        target: Bytes,
        stores: Stores,
        prepare: impl Fn(Bytes),
    ) -> Result<()> {
        let rounds = self.rounds(len);
        self.scatter(rounds, 0)?;
        for round in 0..rounds.count {
            self.scatter(rounds, round + 1)?;
            let piece = rounds.piece(target, 0, round);
            prepare(piece);
            self.reduce_piece(reduction, rounds, round, piece, stores)?;
        }
        Ok(())
    }

    pub(super) fn reduce_scatter(&mut self, reduction: ReduceOp) -> Result<()> {
        let output = self.collective.output.bytes;
        if self.rounds(output.len()).count > 1 {
            self.back_up(output);
        }
        self.reduce_share(reduction, output.len(), output, Stores::Cached, |_| ())
    }

    pub(super) fn all_gather(&mut self) -> Result<()> {
        let (input, output) = (self.collective.input.bytes, self.collective.output.bytes);
        let rounds = self.rounds(input.len());
        for round in 0..rounds.count {
            let piece = rounds.piece(input, 0, round);
            self.spread(rounds.ring, piece)?;
            self.mesh.copier.copy(piece, rounds.piece(output, self.rank, round))?;
            if round > 0 {
                self.gather(rounds, round - 1)?;
            }
        }
        self.gather(rounds, rounds.count - 1)
    }

    pub(super) fn all_to_all(&mut self) -> Result<()> {
        let (input, output) = (self.collective.input.bytes, self.collective.output.bytes);
        let rounds = self.rounds(input.len() / self.size);
        self.scatter(rounds, 0)?;
        for round in 0..rounds.count {
            self.scatter(rounds, round + 1)?;
            self.mesh
                .copier
                .copy(rounds.piece(input, self.rank, round), rounds.piece(output, self.rank, round))?;
            self.gather(rounds, round)?;
        }
        Ok(())
    }

    /// A pipeline along the ranks from the root on, in which each sends the data at most once.
    pub(super) fn broadcast(&mut self, root: usize) -> Result<()> {
        let (input, output) = (self.collective.input.bytes, self.collective.output.bytes);
        let rounds = self.rounds(input.len());
        let (previous, next) = ((self.rank + self.size - 1) % self.size, (self.rank + 1) % self.size);
        for round in 0..rounds.count {
            let piece = rounds.piece(output, 0, round);
            if self.rank == root {
                self.mesh.copier.copy(rounds.piece(input, 0, round), piece)?;
            } else {
                self.receive_into(previous, piece)?;
            }
            if next != root {
                self.send(next, rounds.ring, piece)?;
            }
            self.steps += 1;
        }
        Ok(())
    }
}
