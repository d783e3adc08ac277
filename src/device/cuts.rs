//! Bytes that were given a value with a gradient history, which stayed behind. A backward pass through them fails.
//!
//! The record lies with the storage, since moves and messages hand it on where no tensor exists yet.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::MutexGuard;

use super::{Ranges, Span, Storage};

static CUTS: AtomicU64 = AtomicU64::new(0);

/// How many writes have left a history behind, in the whole process.
#[inline]
pub fn cuts_so_far() -> u64 {
    CUTS.load(Relaxed)
}

#[derive(Default)]
pub(super) struct Cuts {
    bytes: Ranges,
    /// What [`cuts_so_far`] was after the latest of those writes.
    latest: u64,
    /// What that one overwrote, unless it left gaps.
    latest_bytes: Range<usize>,
}

impl Storage {
    /// Whether any of it has ever lost a history.
    #[inline]
    pub fn has_cuts(&self) -> bool {
        self.cuts.get().is_some()
    }
}

impl Span {
    fn cuts(&self) -> MutexGuard<'_, Cuts> {
        self.storage.cuts.get_or_init(Box::default).lock()
    }

    /// It is overwritten, all of it if `is_gapless`, by a value whose history stays behind.
    pub fn note_cut(&self, is_gapless: bool) {
        let number = CUTS.fetch_add(1, Relaxed) + 1;
        for span in self.aliases().iter().chain([self]) {
            let mut cuts = span.cuts();
            cuts.bytes.insert(span.bytes.clone());
            cuts.latest = number;
            cuts.latest_bytes = if is_gapless { span.bytes.clone() } else { 0..0 };
        }
    }

    /// All of it is overwritten by a value without a history.
    #[inline]
    pub fn clear_cuts(&self) {
        // Storages over the same bytes have the same cuts there.
        if self.storage.has_cuts() {
            self.aliases().iter().chain([self]).for_each(|span| span.cuts().bytes.remove(&span.bytes));
        }
    }

    /// Adds the cuts of `source`, which is as long, to this storage alone.
    fn add_cuts_of(&self, source: &Self) {
        if !source.storage.has_cuts() {
            return;
        }
        let here = |part: Range<usize>| {
            let moved = |at: usize| {
                at.clamp(source.bytes.start, source.bytes.end) - source.bytes.start + self.bytes.start
            };
            moved(part.start)..moved(part.end)
        };
        let theirs = source.cuts();
        let parts = Vec::from_iter(theirs.bytes.within(source.bytes.clone()).map(here));
        let (latest, latest_bytes) = (theirs.latest, here(theirs.latest_bytes.clone()));
        drop(theirs);
        if parts.is_empty() {
            return;
        }
        let mut own = self.cuts();
        parts.into_iter().for_each(|part| own.bytes.insert(part));
        if latest > own.latest || !latest_bytes.is_empty() {
            (own.latest, own.latest_bytes) = (own.latest.max(latest), latest_bytes);
        }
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
        self.storage.has_cuts() && {
            let cuts = self.cuts();
            cuts.latest > since && cuts.bytes.within(self.bytes.clone()).next().is_some()
        }
    }

    /// Whether the latest write that left a history behind in its storage overwrote all of it.
    pub fn was_cut_whole(&self) -> bool {
        let latest = &self.cuts().latest_bytes;
        latest.start <= self.bytes.start && self.bytes.end <= latest.end
    }
}
