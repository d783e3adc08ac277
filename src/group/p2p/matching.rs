//! Which receive meets which send.
//!
//! For one peer and tag, only the oldest send is ever paired, and with the oldest receive that would take it. So
//! whichever side takes its operation back, the other can wait for the next one, and the order holds.

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::group::frame::Arrival;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct MatchKey {
    pub context: u32,
    pub peer: usize,
    pub tag: u64,
}

/// The sends that a receive would take. `None` stands for any.
#[derive(Clone, Copy)]
pub struct Filter {
    pub context: u32,
    pub peer: Option<usize>,
    pub tag: Option<u64>,
}

impl Filter {
    #[inline]
    pub fn key(&self) -> Option<MatchKey> {
        Some(MatchKey { context: self.context, peer: self.peer?, tag: self.tag? })
    }

    fn takes(&self, key: &MatchKey) -> bool {
        self.context == key.context
            && self.peer.is_none_or(|peer| peer == key.peer)
            && self.tag.is_none_or(|tag| tag == key.tag)
    }
}

#[derive(Clone, Copy)]
struct PostedReceive {
    id: u32,
    age: u64,
    filter: Filter,
}

#[derive(Default)]
struct MatchQueue {
    /// The receive that has the oldest offer.
    paired: Option<PostedReceive>,
    receives: VecDeque<PostedReceive>,
    /// Each after its age.
    offers: VecDeque<(u64, Arrival)>,
}

#[derive(Default)]
pub struct Matching {
    lines: FxHashMap<MatchKey, Box<MatchQueue>>,
    /// Saves the next line its allocations.
    spare: Option<Box<MatchQueue>>,
    /// Unpaired receives for any peer or tag, the oldest first.
    wildcards: Vec<PostedReceive>,
    /// All offers by age, from the first wildcard on.
    by_age: Option<BTreeMap<u64, MatchKey>>,
    /// Whether a receive has been passed over for an older wildcard.
    has_deferred: bool,
    /// Counts receives and offers. The lower an age, the older.
    clock: u64,
}

impl Matching {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.lines.is_empty() && self.wildcards.is_empty()
    }

    #[inline]
    fn line(&mut self, key: MatchKey) -> &mut MatchQueue {
        self.lines.entry(key).or_insert_with(|| self.spare.take().unwrap_or_default())
    }

    #[inline]
    fn tidy(&mut self, key: &MatchKey) {
        let is_empty = |line: &MatchQueue| line.receives.is_empty() && line.offers.is_empty();
        if self.lines.get(key).is_some_and(|line| is_empty(line)) {
            self.spare = self.lines.remove(key);
        }
    }

    #[inline]
    pub fn add_receive(&mut self, id: u32, filter: Filter) {
        self.clock += 1;
        let receive = PostedReceive { id, age: self.clock, filter };
        match filter.key() {
            Some(key) => self.line(key).receives.push_back(receive),
            None => self.wildcards.push(receive),
        }
    }

    #[inline]
    pub fn add_offer(&mut self, key: MatchKey, offer: Arrival) {
        self.clock += 1;
        let age = self.clock;
        self.line(key).offers.push_back((age, offer));
        self.by_age.iter_mut().for_each(|by_age| _ = by_age.insert(age, key));
    }

    /// The receive that has the oldest offer of `key`, and that offer.
    #[inline]
    pub fn pair(&mut self, key: &MatchKey) -> Option<(u32, &mut Arrival)> {
        let line = self.lines.get_mut(key)?;
        Some((line.paired?.id, &mut line.offers.front_mut()?.1))
    }

    pub fn newest_offer(&mut self, key: &MatchKey) -> Option<&mut Arrival> {
        self.lines.get_mut(key)?.offers.back_mut().map(|(_, offer)| offer)
    }

    /// Ends a pair's receive and offer.
    #[inline]
    pub fn remove_pair(&mut self, key: &MatchKey) {
        let line = self.lines.get_mut(key).expect("a pair has its line");
        let (age, _) = line.offers.pop_front().expect("a pair has its offer");
        line.paired = None;
        self.by_age.iter_mut().for_each(|by_age| _ = by_age.remove(&age));
        self.tidy(key);
    }

    /// If it was paired, with `key`, its offer waits for the next receive.
    pub fn remove_receive(&mut self, id: u32, filter: &Filter, key: Option<MatchKey>) {
        match (key, filter.key()) {
            (Some(key), _) => self.line(key).paired = None,
            (None, Some(key)) => {
                let receives = &mut self.line(key).receives;
                receives.iter().position(|receive| receive.id == id).map(|place| receives.remove(place));
                self.tidy(&key);
            }
            (None, None) => self.wildcards.retain(|receive| receive.id != id),
        }
    }

    /// If it was paired, its receive waits for the next offer.
    pub fn remove_offer(&mut self, key: &MatchKey, id: u32) {
        let Some(line) = self.lines.get_mut(key) else { return };
        let Some(place) = line.offers.iter().position(|(_, offer)| offer.header.id == id) else { return };
        let age = line.offers.remove(place).map_or(0, |(age, _)| age);
        match line.paired.take_if(|_| place == 0) {
            Some(receive) if receive.filter.key().is_some() => line.receives.push_front(receive),
            Some(receive) => self
                .wildcards
                .insert(self.wildcards.partition_point(|other| other.age < receive.age), receive),
            None => {}
        }
        self.by_age.iter_mut().for_each(|by_age| _ = by_age.remove(&age));
        self.tidy(key);
    }

    /// Makes a pair if it can, after a change to the line `changed` or to the wildcards.
    #[inline]
    pub fn make_pair(&mut self, changed: Option<MatchKey>) -> Option<MatchKey> {
        if self.has_deferred || !self.wildcards.is_empty() {
            return self.make_pair_among_wildcards();
        }
        let line =
            self.lines.get_mut(&changed?).filter(|line| line.paired.is_none() && !line.offers.is_empty())?;
        line.paired = Some(line.receives.pop_front()?);
        changed
    }

    fn make_pair_among_wildcards(&mut self) -> Option<MatchKey> {
        let by_age = self.by_age.get_or_insert_with(|| {
            self.lines
                .iter()
                .flat_map(|(&key, line)| line.offers.iter().map(move |&(age, _)| (age, key)))
                .collect()
        });
        let (mut senders, mut has_deferred) = (FxHashSet::default(), false);
        for (&age, &key) in &*by_age {
            let is_senders_oldest = senders.insert((key.context, key.peer));
            let line = self.lines.get_mut(&key).expect("an offer has its line");
            if line.paired.is_some() || line.offers[0].0 != age {
                continue;
            }
            let exact_age = line.receives.front().map_or(u64::MAX, |receive| receive.age);
            let mut older = self.wildcards.iter().take_while(|wildcard| wildcard.age < exact_age);
            line.paired = match older.position(|wildcard| wildcard.filter.takes(&key)) {
                // A receive for any tag takes one sender's messages in their order.
                Some(place) if self.wildcards[place].filter.tag.is_none() && !is_senders_oldest => {
                    has_deferred |= !line.receives.is_empty();
                    None
                }
                Some(place) => Some(self.wildcards.remove(place)),
                None => line.receives.pop_front(),
            };
            if line.paired.is_some() {
                // The lines after this one have not been looked at.
                self.has_deferred |= has_deferred || !self.wildcards.is_empty();
                return Some(key);
            }
        }
        self.has_deferred = has_deferred;
        None
    }
}
