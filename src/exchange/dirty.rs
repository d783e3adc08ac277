//! Which bytes of a buffer the next move has to copy.

use std::ops::Range;

use crate::device::heap;
use crate::error::Result;

#[derive(Default)]
pub struct Dirty {
    ranges: Vec<Range<usize>>,
    /// The caller has said what changed, so nothing but `ranges` did.
    pub exact: bool,
}

impl Dirty {
    /// Before [`Dirty::add`] is called `count` times.
    pub fn check_room(&self, count: usize) -> Result<()> {
        let total = self.ranges.len() + count;
        let may_move = total > self.ranges.capacity();
        if may_move { heap::check_room(total, 2 * size_of::<Range<usize>>()) } else { Ok(()) }
    }

    pub fn add(&mut self, range: Range<usize>) {
        if range.is_empty() {
            return;
        }
        if self.ranges.len() == self.ranges.capacity() {
            // Marking the same bytes again and again takes no more memory.
            self.merge();
            self.ranges.reserve(self.ranges.len());
        }
        self.ranges.push(range);
    }

    /// Sorts the ranges, and joins those that touch.
    pub fn merge(&mut self) {
        self.ranges.sort_unstable_by_key(|range| range.start);
        self.ranges.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            if touches {
                kept.end = kept.end.max(next.end);
            }
            touches
        });
    }

    pub fn ranges(&self) -> &[Range<usize>] {
        &self.ranges
    }

    pub fn clear(&mut self) {
        self.ranges.clear();
        self.exact = false;
    }
}

#[cfg(test)]
#[test]
fn merged_ranges_cover_exactly_what_was_marked() {
    let mut random = fastrand::Rng::with_seed(5);
    for _ in 0..200 {
        let (mut dirty, mut marked, mut covered) = (Dirty::default(), [false; 300], [false; 300]);
        for _ in 0..random.usize(..60) {
            let start = random.usize(..290);
            let range = start..start + random.usize(..10);
            marked[range.clone()].fill(true);
            dirty.add(range);
        }
        dirty.merge();
        dirty.ranges().iter().for_each(|range| covered[range.clone()].fill(true));
        assert_eq!(covered, marked);
        assert!(dirty.ranges().windows(2).all(|pair| pair[0].end < pair[1].start));
    }
}
