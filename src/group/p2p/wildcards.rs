//! Receives for any peer or tag, and which offers a change may have made a match for.
//!
//! Only those are looked at, so a match takes about the same time however many receives and offers wait.

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;

use super::matching::{Filter, MatchKey, PostedReceive};

/// An offer's age and key.
type Offer = (u64, MatchKey);

#[derive(Default)]
pub(super) struct Wildcards {
    /// The unpaired ones, the oldest first. No list is empty.
    receives: FxHashMap<Filter, VecDeque<PostedReceive>>,
    /// The tag of every offer, by context, sender and age.
    offers: BTreeMap<(u32, usize, u64), u64>,
    /// By age.
    unchecked: BTreeMap<u64, MatchKey>,
    /// Offers that a receive would take if the older ones for any tag were gone: by the filter of those, and then
    /// by the ages of that receive and of the offer.
    held_up: FxHashMap<Filter, BTreeMap<(u64, u64), MatchKey>>,
}

impl Wildcards {
    pub fn is_empty(&self) -> bool {
        self.receives.is_empty()
    }

    /// The oldest offer of the first sender from `peer` on.
    fn oldest_from(&self, context: u32, peer: usize) -> Option<Offer> {
        let (&(_, peer, age), &tag) =
            self.offers.range((context, peer, 0)..=(context, usize::MAX, 0)).next()?;
        Some((age, MatchKey { context, peer, tag }))
    }

    pub fn recheck(&mut self, offer: Option<Offer>) {
        self.unchecked.extend(offer);
    }

    /// The oldest first.
    pub fn next_to_check(&mut self) -> Option<Offer> {
        self.unchecked.pop_first()
    }

    pub fn add_offer(&mut self, key: MatchKey, age: u64) {
        self.offers.insert((key.context, key.peer, age), key.tag);
    }

    pub fn remove_offer(&mut self, key: &MatchKey, age: u64) {
        self.offers.remove(&(key.context, key.peer, age));
        self.recheck(self.oldest_from(key.context, key.peer));
    }

    /// `oldest_with` gives the age of a key's oldest offer.
    pub fn add(&mut self, receive: PostedReceive, oldest_with: impl Fn(&MatchKey) -> Option<u64>) {
        let Filter { context, peer, tag } = receive.filter;
        let alike = self.receives.entry(receive.filter).or_default();
        alike.insert(alike.partition_point(|other| other.age < receive.age), receive);
        let mut next = self.oldest_from(context, peer.unwrap_or(0));
        while let Some((age, key)) = next {
            let tagged = tag.map(|tag| MatchKey { tag, ..key });
            self.recheck(tagged.map_or(Some((age, key)), |key| Some((oldest_with(&key)?, key))));
            next = self.oldest_from(context, key.peer + 1).filter(|_| peer.is_none());
        }
    }

    pub fn remove(&mut self, filter: &Filter, id: u32) {
        let Some(alike) = self.receives.get_mut(filter) else { return };
        alike.iter().position(|receive| receive.id == id).map(|place| alike.remove(place));
        let oldest = alike.front().map_or(u64::MAX, |receive| receive.age);
        if let Some(held_up) = self.held_up.get_mut(filter) {
            while let Some(freed) = held_up.first_entry().filter(|entry| entry.key().0 < oldest) {
                let ((_, age), key) = freed.remove_entry();
                self.unchecked.insert(age, key);
            }
        }
        if alike.is_empty() {
            self.receives.remove(filter);
            self.held_up.remove(filter);
        }
    }

    /// The oldest receive for the oldest offer of `key`, of the wildcards and those that are `exact`.
    pub fn take_receive(
        &mut self,
        key: MatchKey,
        age: u64,
        exact: &mut VecDeque<PostedReceive>,
    ) -> Option<PostedReceive> {
        let first =
            |peer, tag| self.receives.get(&Filter { context: key.context, peer, tag })?.front().copied();
        let by_tag = [exact.front().copied(), first(None, Some(key.tag))];
        let all = by_tag.into_iter().chain([first(Some(key.peer), None), first(None, None)]);
        let oldest = all.flatten().min_by_key(|receive| receive.age)?;
        // A receive for any tag takes one sender's messages in their order.
        if oldest.filter.tag.is_none() && self.oldest_from(key.context, key.peer)?.0 != age {
            if let Some(next) = by_tag.iter().flatten().map(|receive| receive.age).min() {
                self.held_up.entry(oldest.filter).or_default().insert((next, age), key);
            }
            return None;
        }
        match oldest.filter.key() {
            Some(_) => _ = exact.pop_front(),
            None => self.remove(&oldest.filter, oldest.id),
        }
        Some(oldest)
    }
}
