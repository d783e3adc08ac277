//! A set of bytes, kept as ranges that neither overlap nor touch.

use std::collections::BTreeMap;
use std::ops::Range;

/// The end of each range, by its start.
#[derive(Default)]
pub struct Ranges(BTreeMap<usize, usize>);

impl Ranges {
    pub fn insert(&mut self, mut bytes: Range<usize>) {
        if bytes.is_empty() {
            return;
        }
        while let Some((&start, &end)) =
            self.0.range(..=bytes.end).next_back().filter(|&(_, &end)| end >= bytes.start)
        {
            self.0.remove(&start);
            bytes = start.min(bytes.start)..end.max(bytes.end);
        }
        self.0.insert(bytes.start, bytes.end);
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Its parts of `bytes`, the last first.
    pub fn within(&self, bytes: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let clipped = move |(&start, &end): (&usize, &usize)| start.max(bytes.start)..end.min(bytes.end);
        self.0.range(..bytes.end).rev().map(clipped).take_while(|part| !part.is_empty())
    }
}

#[cfg(test)]
#[test]
fn it_holds_what_was_inserted() {
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..200 {
        let (mut ranges, mut expected) = (Ranges::default(), [false; 120]);
        for _ in 0..10 {
            let [added, asked] = [(); 2].map(|()| random.usize(..100)).map(|at| at..at + random.usize(..20));
            expected[added.clone()].fill(true);
            ranges.insert(added);
            let mut found: Vec<_> = ranges.within(asked.clone()).flatten().collect();
            found.sort_unstable();
            assert!(found.into_iter().eq(asked.filter(|&at| expected[at])));
        }
    }
}
