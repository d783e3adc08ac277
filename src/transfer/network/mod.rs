//! Between hosts: an endpoint's cards and registrations. Each peer has a [`Session`] over some of them.

mod card;

mod fabric;
#[cfg(any(test, fuzzing))]
mod puppet;
mod verbs;

mod messages;
mod pairing;
mod session;

use std::net::IpAddr;
use std::ops::Range;
use std::sync::Arc;

pub use card::{AccessScope, Completion, MAX_SEGMENTS, MAX_SLICES, MemoryKeys};
use card::{Card, CardRegistration, LaneId};
#[cfg(any(test, fuzzing))]
pub use puppet::Puppeteer;
use rustc_hash::FxHashMap;
pub use session::Session;
pub use verbs::check_overrides;

use super::control::CardInfo;
use super::poller::{Poller, Urgency};
use super::{Config, TransferCounters, Transport};
use crate::device::Span;
use crate::error::{Result, Status};

type Opened = Vec<(CardInfo, Box<dyn Card>)>;

struct OpenCard {
    inner: Box<dyn Card>,
    info: CardInfo,
    counters: TransferCounters,
}

struct Registered {
    card: usize,
    /// 0 if it serves all lanes of the card.
    lane: LaneId,
    /// A refusal is remembered too.
    inner: Result<Box<dyn CardRegistration>>,
}

/// Cards are opened when a peer first needs them.
#[derive(Default)]
pub struct Network {
    /// By the id of the memory, publication or session that they are for. They are dropped before the cards.
    registrations: FxHashMap<u64, Vec<Registered>>,
    cards: Vec<OpenCard>,
    /// The cards of verbs, and those of libfabric for each interface.
    sets: FxHashMap<Option<IpAddr>, Range<usize>>,
    /// The peer of each open lane.
    peers: FxHashMap<LaneId, u64>,
    last_lane: LaneId,
}

impl Network {
    /// The cards of a transport. libfabric's TCP uses the interface that has `ip`.
    pub fn open(
        &mut self,
        transport: Transport,
        ip: IpAddr,
        config: &Config,
        poller: &Arc<Poller>,
    ) -> Result<Range<usize>> {
        let key = (transport == Transport::Libfabric).then_some(ip);
        if !self.sets.contains_key(&key) {
            let opened = key.map_or_else(|| verbs::open(config, poller), |ip| fabric::open(ip, poller))?;
            self.sets.insert(key, self.cards.len()..self.cards.len() + opened.len());
            let adopt = |(info, inner)| OpenCard { inner, info, counters: TransferCounters::default() };
            self.cards.extend(opened.into_iter().map(adopt));
        }
        Ok(self.sets[&key].clone())
    }

    /// Fails if this machine lacks the transport.
    pub fn check(&mut self, transport: Transport, config: &Config, poller: &Arc<Poller>) -> Result<()> {
        match transport {
            Transport::Shm => Ok(()),
            Transport::Verbs => self.open(transport, [0, 0, 0, 0].into(), config, poller).map(drop),
            Transport::Libfabric => fabric::check(),
        }
    }

    pub fn has_cards(&self) -> bool {
        !self.cards.is_empty()
    }

    pub fn describe(&self, cards: Range<usize>) -> Vec<CardInfo> {
        self.cards[cards].iter().map(|card| card.info.clone()).collect()
    }

    pub fn counters(&self) -> Vec<(String, TransferCounters)> {
        self.cards.iter().map(|card| (card.info.name.clone(), card.counters)).collect()
    }

    fn open_lane(&mut self, card: usize, peer: u64) -> Result<(LaneId, Vec<u8>)> {
        self.last_lane += 1;
        let address = self.cards[card].inner.open_lane(self.last_lane)?;
        self.peers.insert(self.last_lane, peer);
        Ok((self.last_lane, address))
    }

    fn close_lane(&mut self, card: usize, lane: LaneId) {
        if self.peers.remove(&lane).is_none() {
            return;
        }
        if self.cards[card].inner.registers_per_lane() {
            self.registrations.values_mut().for_each(|all| all.retain(|one| one.lane != lane));
        }
        self.cards[card].inner.close_lane(lane);
    }

    pub fn peer_of(&self, completion: &Completion) -> Option<u64> {
        self.peers.get(&completion.lane).copied()
    }

    pub fn is_registered(&self, owner: u64) -> bool {
        self.registrations.contains_key(&owner)
    }

    /// Registers the memory unless `owner` has done so.
    fn keys(
        &mut self,
        owner: u64,
        card: usize,
        lane: LaneId,
        span: &Span,
        usage: AccessScope,
    ) -> Result<MemoryKeys> {
        let (all, device) = (self.registrations.entry(owner).or_default(), &mut self.cards[card].inner);
        let lane = if device.registers_per_lane() { lane } else { 0 };
        let keys = |one: &Registered| one.inner.as_ref().map(|inner| inner.keys()).map_err(Clone::clone);
        if let Some(known) = all.iter().find(|one| (one.card, one.lane) == (card, lane)) {
            return keys(known);
        }
        match device.register(lane, span, usage) {
            Err(cause) if cause.status() != Status::Unsupported => return Err(cause),
            inner => all.push(Registered { card, lane, inner }),
        }
        keys(&all[all.len() - 1])
    }

    /// After a failure the memory may still be in use.
    pub fn deregister(&mut self, owner: u64) -> Result<()> {
        let all = self.registrations.remove(&owner).unwrap_or_default();
        all.into_iter().filter_map(|one| one.inner.ok()).try_for_each(CardRegistration::close)
    }

    /// A card that cannot be polled fails all its lanes in time, by their time-outs or its events.
    pub fn poll(&mut self, has_events: bool, completions: &mut Vec<Completion>) {
        for card in &mut self.cards {
            if let Err(cause) = card.inner.poll(completions) {
                card.counters.errors += 1;
                log::debug!("{}: {cause}", card.info.name);
            }
            if has_events {
                card.inner.check_events(completions);
            }
        }
    }

    pub fn arm(&mut self) -> Urgency {
        self.cards.iter_mut().map(|card| card.inner.arm()).max().unwrap_or(Urgency::Never)
    }
}
