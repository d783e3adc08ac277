//! What lets any rank finish an all-reduce in place alone, from its peers' memory, whatever has become of them.
//!
//! Each rank reduces its share a tile at a time, into its journal first and then over its input. So at any moment
//! a tile has either all its inputs or a whole result. A rank that breaks off leaves the whole result in its
//! journal before it reuses its memory. Whoever finds one there takes it, and trusts nothing else that it has read.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicUsize, fence};

use super::direct::ByRank;
use super::rounds::{Rounds, share_of};
use crate::group::buffer::Bytes;
use crate::group::frame::Ring;
use crate::group::reduce::{Fold, Stores, TILE, WriteAhead, reduce_on_host, reduce_writing_ahead};
use crate::sync::cache::LINE;

const MAX_TILE_BYTES: usize = TILE * size_of::<f64>();
const HEADER: usize = 2 * LINE;

/// A rank may leave and reuse its data's memory while it is `ENTERING`, and once it has `FAILED` or `FINISHED`.
mod state {
    pub const ENTERING: usize = 0;
    pub const READY: usize = 1;
    pub const BREAKING_OFF: usize = 2;
    pub const FAILED: usize = 3;
    pub const FINISHED: usize = 4;
}

/// A rank's words, its latest tile, and room for the result, which only a failure touches. Peers only read it.
#[derive(Clone, Copy)]
pub struct Journal(Bytes);

impl Journal {
    pub fn size(data: usize) -> usize {
        HEADER + MAX_TILE_BYTES + data
    }

    /// Starts this rank's own in `bytes`.
    pub fn begin(bytes: Bytes) {
        bytes.part(0..HEADER).clear();
    }

    fn word(&self, at: usize) -> &AtomicUsize {
        let address = self.0.part(at..at + size_of::<usize>()).address();
        // SAFETY: it is valid, aligned host memory. Loads are relaxed, as those of a read-only mapping must be.
        unsafe { AtomicUsize::from_ptr(address as *mut usize) }
    }

    fn state(&self) -> usize {
        fenced(|| self.word(0).load(Relaxed))
    }

    fn enter(&self, state: usize) {
        fenced(|| self.word(0).store(state, Relaxed));
    }

    /// See [`WriteAhead`].
    fn progress(&self) -> &AtomicUsize {
        self.word(LINE)
    }

    fn tile(&self, len: usize) -> Bytes {
        self.0.part(HEADER..HEADER + len)
    }

    fn result(&self) -> Bytes {
        self.0.clipped(HEADER + MAX_TILE_BYTES, usize::MAX)
    }
}

fn fenced<T>(access: impl FnOnce() -> T) -> T {
    fence(SeqCst);
    let value = access();
    fence(SeqCst);
    value
}

/// One rank's view of all ranks' data and journals.
pub struct JournaledReduction {
    pub fold: Fold,
    pub rank: usize,
    pub data: ByRank,
    pub journals: ByRank,
}

impl JournaledReduction {
    fn own(&self) -> Journal {
        Journal(self.journals[self.rank])
    }

    fn find(&self, is_meant: impl Fn(usize) -> bool) -> Option<Journal> {
        self.journals.iter().map(|&bytes| Journal(bytes)).find(|journal| is_meant(journal.state()))
    }

    /// The shares, in pieces of `len` bytes.
    pub fn pieces(&self, len: usize) -> Rounds {
        Rounds::new(Ring::Collective, share_of(self.data[0].len(), self.data.len()), len)
    }

    fn tiles(&self) -> Rounds {
        self.pieces(TILE * self.fold.to.size())
    }

    /// From here on, this rank breaks off only through [`JournaledReduction::finish_alone`].
    pub fn commit(&self) {
        self.own().enter(state::READY);
    }

    /// Whether all have committed and none has broken off. It must hold before the first write, and after the last
    /// read for the result to count.
    pub fn is_undisturbed(&self) -> bool {
        self.find(|state| state != state::READY).is_none()
    }

    /// Replaces the next piece of this rank's share with its result. `pieces` are whole tiles.
    pub fn store(&self, pieces: Rounds, piece: usize) {
        let (journal, sources) = (self.own(), pieces.of_all(&self.data, self.rank, piece));
        let write_ahead = WriteAhead { tile: journal.tile(MAX_TILE_BYTES), progress: journal.progress() };
        reduce_writing_ahead(self.fold, &sources, sources[self.rank], write_ahead);
    }

    /// For a rank that has the result, and breaks off while peers may still be reading it.
    pub fn leave_result(&self) {
        Stores::Cached.copy(self.data[self.rank], self.own().result());
        self.own().enter(state::FINISHED);
    }

    /// Its owner may be at work on it meanwhile.
    fn recover_tile(&self, owner: usize, tile: usize) {
        let (journal, tiles) = (Journal(self.journals[owner]), self.tiles());
        let target = tiles.piece(self.own().result(), owner, tile);
        let steps = || fenced(|| journal.progress().load(Relaxed)).saturating_sub(2 * tile).min(2);
        loop {
            let before = steps();
            match before {
                0 => reduce_on_host(self.fold, &tiles.of_all(&self.data, owner, tile), target),
                1 => Stores::Cached.copy(journal.tile(target.len()), target),
                _ => Stores::Cached.copy(tiles.piece(self.data[owner], owner, tile), target),
            }
            if steps() == before {
                return;
            }
        }
    }

    /// Gives this rank the result. If it returns false, some rank never committed, and nothing has been written.
    pub fn finish_alone(&self) -> bool {
        // After this, a rank that commits late finds the call disturbed, and so writes nothing.
        self.own().enter(state::BREAKING_OFF);
        if self.find(|state| state == state::ENTERING).is_some() {
            self.own().enter(state::FAILED);
            return false;
        }
        let finished = || self.find(|state| state == state::FINISHED);
        if finished().is_none() {
            for owner in 0..self.data.len() {
                (0..self.tiles().count).for_each(|tile| self.recover_tile(owner, tile));
            }
        }
        if self.find(|state| state == state::FAILED).is_some() {
            return false;
        }
        let source = finished().unwrap_or_else(|| {
            self.own().enter(state::FINISHED);
            self.own()
        });
        Stores::Cached.copy(source.result(), self.data[self.rank]);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dtype::DType;
    use crate::group::reduce::ReduceOp;

    const RANKS: usize = 3;
    const WORDS: usize = 7 * TILE + 3;

    fn input(rank: usize) -> Vec<u64> {
        (0..WORDS as u64).map(|at| at << (16 * rank)).collect()
    }

    fn ranks(data: &mut [Vec<u64>], journals: &mut [Vec<u64>]) -> Vec<JournaledReduction> {
        // SAFETY: the tests keep the vectors in place until they end.
        let bytes =
            |all: &mut [Vec<u64>]| all.iter_mut().map(|own| unsafe { Bytes::of_words(own) }).collect();
        let (data, journals): (ByRank, ByRank) = (bytes(data), bytes(journals));
        journals.iter().for_each(|&bytes| Journal::begin(bytes));
        let fold = Fold::new(ReduceOp::Sum, DType::I64, RANKS);
        let view = |rank| JournaledReduction { fold, rank, data: data.clone(), journals: journals.clone() };
        (0..RANKS).map(view).collect()
    }

    fn memory() -> [Vec<Vec<u64>>; 2] {
        [(0..RANKS).map(input).collect(), vec![vec![u64::MAX; Journal::size(8 * WORDS) / 8]; RANKS]]
    }

    #[test]
    fn survivors_get_the_sum_wherever_a_rank_has_died_and_whatever_the_others_do_next() {
        let sums: Vec<u64> = (0..WORDS as u64).map(|at| at + (at << 16) + (at << 32)).collect();
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let [mut data, mut journals] = memory();
            let ranks = ranks(&mut data, &mut journals);
            ranks.iter().for_each(JournaledReduction::commit);
            let tiles = ranks[0].tiles();
            let done = [(); RANKS].map(|()| random.usize(..tiles.count));
            for (owner, &count) in ranks.iter().zip(&done) {
                for tile in 0..count {
                    owner.store(tiles, tile);
                    // A peer has begun to copy it.
                    let peer = (owner.rank + random.usize(1..RANKS)) % RANKS;
                    tiles.piece(owner.data[peer], owner.rank, tile).clipped(0, 100).clear();
                }
            }
            if random.bool() {
                // It dies half-way through a store.
                ranks[0].store(tiles, done[0]);
                ranks[0].own().progress().store(2 * done[0] + 1, Relaxed);
                tiles.piece(ranks[0].data[0], 0, done[0]).clipped(64, 100).clear();
            }
            assert!(ranks[1].finish_alone() && data[1] == sums);
            ranks[1].data[1].clear();
            (done[2]..tiles.count).for_each(|tile| ranks[2].store(tiles, tile));
            assert!(!ranks[2].is_undisturbed() && ranks[2].finish_alone() && data[2] == sums);
        }
    }

    #[test]
    fn nothing_is_written_if_a_rank_fails_before_all_have_committed() {
        let [mut data, mut journals] = memory();
        let ranks = ranks(&mut data, &mut journals);
        ranks[..2].iter().for_each(JournaledReduction::commit);
        assert!(!ranks[0].finish_alone() && data[0] == input(0));
        ranks[0].data[0].clear();
        ranks[2].commit();
        for rank in &ranks[1..] {
            assert!(!rank.is_undisturbed() && !rank.finish_alone() && data[rank.rank] == input(rank.rank));
        }
    }
}
