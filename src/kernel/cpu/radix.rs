//! Stable sorting by keys of 64 bits, with as many passes as the keys have bits that differ.

/// A key, and below it a position, which keeps equal keys in their order.
pub type Entry = u128;

const MAX_DIGIT_BITS: u32 = 11;
/// With fewer entries for each pass, comparing them takes less time than going through the counts.
const ENTRIES_PER_PASS: usize = 256;

fn entry(key: u64, position: usize) -> Entry {
    Entry::from(key) << u64::BITS | position as Entry
}

/// `entries` have rising positions, and `spare` is as long. The result is one of the two.
fn sorted<'a>(mut entries: &'a mut [Entry], mut spare: &'a mut [Entry]) -> &'a [Entry] {
    if entries.is_sorted() {
        return entries;
    }
    let key = |entry: &Entry| (entry >> u64::BITS) as u64;
    let differing = entries.iter().fold(0, |bits, entry| bits | key(entry) ^ key(&entries[0]));
    let (lowest, end) = (differing.trailing_zeros(), u64::BITS - differing.leading_zeros());
    let passes = (end - lowest).div_ceil(MAX_DIGIT_BITS);
    if entries.len() < passes as usize * ENTRIES_PER_PASS {
        entries.sort_unstable();
        return entries;
    }
    let bits = (end - lowest).div_ceil(passes);
    for shift in (lowest..end).step_by(bits as usize) {
        let digit = |entry: &Entry| (key(entry) >> shift) as usize & ((1 << bits) - 1);
        let mut next = [0; 1 << MAX_DIGIT_BITS];
        entries.iter().for_each(|entry| next[digit(entry)] += 1);
        next[..1 << bits].iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        for entry in &*entries {
            spare[next[digit(entry)]] = *entry;
            next[digit(entry)] += 1;
        }
        std::mem::swap(&mut entries, &mut spare);
    }
    entries
}

/// Collects entries, and drops those that cannot be among the least few.
pub struct Selection<'a> {
    entries: &'a mut [Entry],
    len: usize,
    wanted: usize,
    /// So many entries are thinned out to the wanted ones.
    room: usize,
    /// Then the key that a new entry has to beat.
    bound: Option<u64>,
}

impl<'a> Selection<'a> {
    /// `entries` has room for all that will be offered.
    pub fn new(entries: &'a mut [Entry], wanted: usize) -> Self {
        let room = if wanted <= entries.len() / 8 { 2 * wanted + 8 } else { usize::MAX };
        Self { entries, len: 0, wanted, room, bound: None }
    }

    /// Positions rise.
    #[inline(always)]
    pub fn offer(&mut self, key: u64, position: usize) {
        if self.bound.is_none_or(|bound| key < bound) {
            self.entries[self.len] = entry(key, position);
            self.len += 1;
            if self.len == self.room {
                self.thin_out();
            }
        }
    }

    #[cold]
    fn thin_out(&mut self) {
        let (_, last, _) = self.entries[..self.len].select_nth_unstable(self.wanted - 1);
        (self.bound, self.len) = (Some((*last >> u64::BITS) as u64), self.wanted);
    }

    /// The wanted entries in order. `spare` is as long as the room for all.
    pub fn sorted(self, spare: &'a mut [Entry]) -> &'a [Entry] {
        let entries = &mut self.entries[..self.len];
        if self.bound.is_none() {
            return &sorted(entries, spare)[..self.wanted];
        }
        entries.sort_unstable();
        &entries[..self.wanted]
    }
}

#[cfg(test)]
#[test]
fn any_bits_of_the_keys_may_differ() {
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..300 {
        let (mask, fixed) = (u64::MAX >> random.u32(..64) << random.u32(..64), random.u64(..));
        let mut entries: Vec<_> =
            (0..random.usize(..2500)).map(|at| entry(random.u64(..) & mask ^ fixed, at)).collect();
        let (mut expected, mut spare) = (entries.clone(), entries.clone());
        expected.sort_unstable();
        assert_eq!(sorted(&mut entries, &mut spare), expected);
    }
}
