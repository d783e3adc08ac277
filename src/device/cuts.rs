//! Bytes that were given a value with a gradient history, which stayed behind. A backward pass through them fails.
//!
//! The record lies with the storage, since moves and messages hand it on where no tensor exists yet.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::MutexGuard;

use super::{Span, Storage};

static CUTS: AtomicU64 = AtomicU64::new(0);

/// How many writes may have left a history behind, in the whole process.
#[inline]
pub fn cuts_so_far() -> u64 {
    CUTS.load(Relaxed)
}

/// The place of such a write in program order.
pub fn next_cut() -> u64 {
    CUTS.fetch_add(1, Relaxed) + 1
}

/// The write that some bytes come from.
#[derive(Clone)]
struct Cut {
    number: u64,
    /// Otherwise another rank has yet to say whether it sends a history.
    is_certain: bool,
    /// All that it overwrote, unless it left gaps.
    whole: Range<usize>,
}

/// Parts that do not overlap, each with its end, by its start.
#[derive(Default)]
pub(super) struct Cuts(BTreeMap<usize, (usize, Cut)>);

impl Cuts {
    /// Its parts of `bytes`, the last first.
    fn within(&self, bytes: &Range<usize>) -> impl Iterator<Item = (Range<usize>, &Cut)> {
        let clipped = |start: usize, end: usize| start.max(bytes.start)..end.min(bytes.end);
        let parts =
            self.0.range(..bytes.end).rev().map(move |(&start, (end, cut))| (clipped(start, *end), cut));
        parts.take_while(|(part, _)| !part.is_empty())
    }

    fn set(&mut self, bytes: &Range<usize>, cut: Option<Cut>) {
        let mut kept = Vec::from_iter(cut.map(|cut| (bytes.clone(), cut)));
        while self.within(bytes).next().is_some() {
            let start = *self.0.range(..bytes.end).next_back().expect("it overlaps").0;
            let (end, old) = self.0.remove(&start).expect("it was just found");
            kept.extend([(start..bytes.start, old.clone()), (bytes.end..end, old)]);
            kept.retain(|(part, _)| !part.is_empty());
        }
        let kept = kept.into_iter().filter(|(part, _)| !part.is_empty());
        self.0.extend(kept.map(|(part, cut)| (part.start, (part.end, cut))));
    }
}

impl Storage {
    /// Whether any of it may ever have lost a history.
    #[inline]
    pub fn has_cuts(&self) -> bool {
        self.cuts.get().is_some()
    }
}

impl Span {
    fn cuts(&self) -> MutexGuard<'_, Cuts> {
        self.storage.cuts.get_or_init(Box::default).lock()
    }

    /// Storages over the same bytes have the same cuts there.
    fn change_cuts(&self, change: impl Fn(&mut Cuts, &Range<usize>)) {
        self.aliases().iter().chain([self]).for_each(|span| change(&mut span.cuts(), &span.bytes));
    }

    /// It is overwritten, all of it if `is_gapless`, by a value whose history stays behind.
    pub fn note_cut(&self, number: u64, is_gapless: bool) {
        self.change_cuts(|cuts, bytes| {
            let whole = if is_gapless { bytes.clone() } else { 0..0 };
            cuts.set(bytes, Some(Cut { number, is_certain: true, whole }));
        });
    }

    /// All of it is overwritten by a value without a history.
    #[inline]
    pub fn clear_cuts(&self) {
        if self.storage.has_cuts() {
            self.change_cuts(|cuts, bytes| cuts.set(bytes, None));
        }
    }

    /// A write in the background may turn out to be a cut. The cuts that it has already stay.
    pub fn expect_cut(&self, number: u64) {
        self.change_cuts(|cuts, bytes| {
            let earlier = Vec::from_iter(cuts.within(bytes).map(|(part, cut)| (part, cut.clone())));
            cuts.set(bytes, Some(Cut { number, is_certain: false, whole: bytes.clone() }));
            earlier.into_iter().for_each(|(part, cut)| cuts.set(&part, Some(cut)));
        });
    }

    /// The [expected](Self::expect_cut) write is one, wherever no later write has replaced it.
    pub fn confirm_cut(&self, number: u64) {
        self.change_cuts(|cuts, bytes| {
            let unchanged = cuts.within(bytes).filter(|(_, cut)| cut.number <= number);
            for part in Vec::from_iter(unchanged.map(|(part, _)| part)) {
                cuts.set(&part, Some(Cut { number, is_certain: true, whole: bytes.clone() }));
            }
        });
    }

    /// Adds the cuts of `source`, which is as long, to this storage alone.
    fn add_cuts_of(&self, source: &Self) {
        if !source.storage.has_cuts() {
            return;
        }
        let here = |part: &Range<usize>| {
            let moved = |at: usize| {
                at.clamp(source.bytes.start, source.bytes.end) - source.bytes.start + self.bytes.start
            };
            moved(part.start)..moved(part.end)
        };
        let moved = |(part, cut): (_, &Cut)| (here(&part), Cut { whole: here(&cut.whole), ..*cut });
        let parts = Vec::from_iter(source.cuts().within(&source.bytes).map(moved));
        parts.into_iter().for_each(|(part, cut)| self.cuts().set(&part, Some(cut)));
    }

    /// It is overwritten with the contents of `source`, which lies elsewhere.
    pub fn copy_cuts_of(&self, source: &Self) {
        self.clear_cuts();
        if source.storage.has_cuts() {
            self.aliases().iter().chain([self]).for_each(|span| {
                let start = span.address() - self.address();
                span.add_cuts_of(&source.part(start..start + span.len()));
            });
        }
    }

    /// For all of a new storage: what has lost a history in another over its memory has lost it here too.
    pub(super) fn inherit_cuts(&self, aliases: &[Self]) {
        for other in aliases {
            let start = other.address() - self.address();
            self.part(start..start + other.len()).add_cuts_of(other);
        }
    }

    /// Whether some of it has lost a history, later than [`cuts_so_far`] was `since`.
    #[inline]
    pub fn is_cut(&self, since: u64) -> bool {
        self.storage.has_cuts()
            && self.cuts().within(&self.bytes).any(|(_, cut)| cut.is_certain && cut.number > since)
    }

    /// Whether the write that left a history behind in it overwrote all of it.
    pub fn was_cut_whole(&self) -> bool {
        let covers = |whole: &Range<usize>| whole.start <= self.bytes.start && self.bytes.end <= whole.end;
        self.cuts().within(&self.bytes).all(|(_, cut)| !cut.is_certain || covers(&cut.whole))
    }
}

#[cfg(test)]
#[test]
fn each_byte_knows_its_latest_write() {
    let mut random = fastrand::Rng::with_seed(3);
    let (mut cuts, mut expected) = (Cuts::default(), [None; 120]);
    for number in 0..2000 {
        let [changed, asked] = [(); 2].map(|()| random.usize(..100)).map(|at| at..at + random.usize(..20));
        let number = random.bool().then_some(number);
        expected[changed.clone()].fill(number);
        cuts.set(&changed, number.map(|number| Cut { number, is_certain: true, whole: 0..0 }));
        let mut found = [None; 120];
        cuts.within(&asked).for_each(|(part, cut)| found[part].fill(Some(cut.number)));
        assert_eq!(found[asked.clone()], expected[asked]);
    }
}
