//! Which receive meets which send.
//!
//! For one peer and tag, only the oldest send is ever paired, and with the oldest receive that would take it. So
//! whichever side takes its operation back, the other can wait for the next one, and the order holds.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::wildcards::Wildcards;
use crate::group::frame::Arrival;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct MatchKey {
    pub context: u32,
    pub peer: usize,
    pub tag: u64,
}

/// The sends that a receive would take. `None` stands for any.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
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
}

#[derive(Clone, Copy)]
pub(super) struct PostedReceive {
    pub id: u32,
    pub age: u64,
    pub filter: Filter,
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
    /// From the first receive for any peer or tag on.
    wildcards: Option<Box<Wildcards>>,
    /// Counts receives and offers. The lower an age, the older.
    clock: u64,
    pub offer_count: usize,
}

impl Matching {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.lines.is_empty() && self.wildcards.as_ref().is_none_or(|wildcards| wildcards.is_empty())
    }

    #[inline]
    fn line(&mut self, key: MatchKey) -> &mut MatchQueue {
        self.lines.entry(key).or_insert_with(|| self.spare.take().unwrap_or_default())
    }

    /// Has the oldest offer of `key` looked at again, if there are wildcards to consider.
    #[inline]
    fn touch(&mut self, key: &MatchKey) {
        if let Some(wildcards) = &mut self.wildcards {
            wildcards.recheck(
                self.lines.get(key).and_then(|line| line.offers.front()).map(|&(age, _)| (age, *key)),
            );
        }
    }

    fn add_wildcard(&mut self, receive: PostedReceive) {
        let lines = &self.lines;
        let wildcards = self.wildcards.get_or_insert_with(|| {
            let mut wildcards = Box::<Wildcards>::default();
            for (&key, line) in lines {
                line.offers.iter().for_each(|&(age, _)| wildcards.add_offer(key, age));
                wildcards.recheck(line.offers.front().map(|&(age, _)| (age, key)));
            }
            wildcards
        });
        wildcards.add(receive, |key| Some(lines.get(key)?.offers.front()?.0));
    }

    /// After a change to that line.
    #[inline]
    fn tidy(&mut self, key: &MatchKey) {
        self.touch(key);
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
            Some(key) => {
                self.line(key).receives.push_back(receive);
                self.touch(&key);
            }
            None => self.add_wildcard(receive),
        }
    }

    #[inline]
    pub fn add_offer(&mut self, key: MatchKey, offer: Arrival) {
        self.clock += 1;
        self.offer_count += 1;
        let age = self.clock;
        self.line(key).offers.push_back((age, offer));
        self.wildcards.iter_mut().for_each(|wildcards| wildcards.add_offer(key, age));
        self.touch(&key);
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
        self.offer_count -= 1;
        line.paired = None;
        self.wildcards.iter_mut().for_each(|wildcards| wildcards.remove_offer(key, age));
        self.tidy(key);
    }

    /// If it was paired, with `key`, its offer waits for the next receive.
    pub fn remove_receive(&mut self, id: u32, filter: &Filter, key: Option<MatchKey>) {
        match (key, filter.key()) {
            (Some(key), _) => {
                self.line(key).paired = None;
                self.touch(&key);
            }
            (None, Some(key)) => {
                let receives = &mut self.line(key).receives;
                receives.iter().position(|receive| receive.id == id).map(|place| receives.remove(place));
                self.tidy(&key);
            }
            (None, None) => self.wildcards.iter_mut().for_each(|wildcards| wildcards.remove(filter, id)),
        }
    }

    /// If it was paired, its receive waits for the next offer.
    pub fn remove_offer(&mut self, key: &MatchKey, id: u32) {
        let Some(line) = self.lines.get_mut(key) else { return };
        let Some(place) = line.offers.iter().position(|(_, offer)| offer.header.id == id) else { return };
        let age = line.offers.remove(place).map_or(0, |(age, _)| age);
        self.offer_count -= 1;
        match line.paired.take_if(|_| place == 0) {
            Some(receive) if receive.filter.key().is_some() => line.receives.push_front(receive),
            Some(receive) => self.add_wildcard(receive),
            None => {}
        }
        self.wildcards.iter_mut().for_each(|wildcards| wildcards.remove_offer(key, age));
        self.tidy(key);
    }

    /// Makes a pair if it can, after a change to the line `changed` or to the wildcards.
    #[inline]
    pub fn make_pair(&mut self, changed: Option<MatchKey>) -> Option<MatchKey> {
        if self.wildcards.is_some() {
            return self.make_pair_among_wildcards();
        }
        let line =
            self.lines.get_mut(&changed?).filter(|line| line.paired.is_none() && !line.offers.is_empty())?;
        line.paired = Some(line.receives.pop_front()?);
        changed
    }

    fn make_pair_among_wildcards(&mut self) -> Option<MatchKey> {
        let wildcards = self.wildcards.as_mut()?;
        while let Some((age, key)) = wildcards.next_to_check() {
            let is_open = |line: &&mut Box<MatchQueue>| {
                line.paired.is_none() && line.offers.front().is_some_and(|&(oldest, _)| oldest == age)
            };
            let Some(line) = self.lines.get_mut(&key).filter(is_open) else { continue };
            line.paired = wildcards.take_receive(key, age, &mut line.receives);
            if line.paired.is_some() {
                return Some(key);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::group::frame::{FrameKind, Header, Payload};

    type Receive = (u32, Filter);

    /// The rule, by looking at everything. Offers are the oldest first, and a paired one has its receive.
    #[derive(Default)]
    struct Model {
        offers: Vec<(u32, MatchKey, Option<Receive>)>,
        receives: Vec<Receive>,
    }

    impl Model {
        fn make_pair(&mut self) -> Option<(u32, u32)> {
            (0..self.offers.len()).find_map(|at| {
                let ((offer, key, paired), earlier) = (self.offers[at], &self.offers[..at]);
                let takes = |(_, own): &Receive| {
                    own.context == key.context
                        && own.peer.is_none_or(|peer| peer == key.peer)
                        && own.tag.is_none_or(|tag| tag == key.tag)
                };
                let place = self.receives.iter().position(takes).filter(|_| paired.is_none())?;
                let is_any_tag = self.receives[place].1.tag.is_none();
                let precedes = |(_, own, _): &(_, MatchKey, _)| {
                    (own.context, own.peer) == (key.context, key.peer) && (is_any_tag || own.tag == key.tag)
                };
                let receive = (!earlier.iter().any(precedes)).then(|| self.receives.remove(place))?;
                self.offers[at].2 = Some(receive);
                Some((receive.0, offer))
            })
        }
    }

    #[test]
    fn pairs_follow_the_rule_whatever_is_taken_back() {
        let (mut random, mut pairs) = (fastrand::Rng::with_seed(4), 0);
        for _ in 0..300 {
            let (mut matching, mut model) = (Matching::default(), Model::default());
            for id in 0..120 {
                let mut key =
                    MatchKey { context: random.u32(..8) / 7, peer: random.usize(..3), tag: random.u64(..3) };
                match random.u8(..10) {
                    0..3 => {
                        let payload = Payload::Inline(Default::default());
                        matching
                            .add_offer(key, Arrival { header: Header::new(FrameKind::Offer, id), payload });
                        model.offers.push((id, key, None));
                    }
                    3..6 => {
                        let (peer, tag) =
                            (random.bool().then_some(key.peer), random.bool().then_some(key.tag));
                        model.receives.push((id, Filter { context: key.context, peer, tag }));
                        matching.add_receive(id, Filter { context: key.context, peer, tag });
                    }
                    6 if !model.receives.is_empty() => {
                        let (id, filter) = model.receives.remove(random.usize(..model.receives.len()));
                        matching.remove_receive(id, &filter, None);
                    }
                    action if !model.offers.is_empty() => {
                        let at = random.usize(..model.offers.len());
                        let (offer, own, paired) = model.offers.remove(at);
                        key = own;
                        match (action, paired) {
                            (7, Some((id, filter))) => {
                                matching.remove_receive(id, &filter, Some(key));
                                model.offers.insert(at, (offer, key, None));
                            }
                            (8, Some(_)) => matching.remove_pair(&key),
                            _ => {
                                matching.remove_offer(&key, offer);
                                model.receives.extend(paired);
                                model.receives.sort_by_key(|&(id, _)| id);
                            }
                        }
                    }
                    _ => {}
                }
                loop {
                    let made = matching.make_pair(Some(key)).and_then(|key| matching.pair(&key));
                    let made = made.map(|(id, offer)| (id, offer.header.id));
                    assert_eq!(made, model.make_pair());
                    let Some(_) = made else { break };
                    pairs += 1;
                }
            }
        }
        assert!(pairs > 3000, "{pairs}");
    }
}
