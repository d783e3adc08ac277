//! All of an endpoint's state, and one pass over the work that it has. [`driver`] decides who makes the passes.

mod admission;
mod driver;
mod posts;
mod revocation;

use std::collections::{BTreeMap, VecDeque};
use std::hash::BuildHasher;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

pub use driver::ProgressDriver;
use rustc_hash::FxHashMap;

use super::address::{check_name, random};
use super::control::{Acceptor, Identity, Listeners};
use super::network::{Completion, check_overrides};
use super::peer::{Notification, PeerEvent, PeerRecord, PeerState, RemoteRecord, Resources, TransferJob};
use super::poller::{self, Poller, Urgency};
use super::publications::Local;
use super::{Config, EndpointAddress};
use crate::error::{Error, Result};
use crate::os::descriptor::Bell;
use crate::{rdma, settings};

/// Sockets cost a system call, so a busy engine looks at them only this often.
const SOCKET_INTERVAL: Duration = Duration::from_micros(50);
/// With this many notifications untaken, no new peer gets in, and a lost one is not announced.
const MAX_INBOX: usize = 1 << 20;

pub struct ProgressEngine {
    peers: FxHashMap<u64, Box<PeerState>>,
    /// Those that each pass visits.
    active: Vec<u64>,
    listeners: Listeners,
    /// Until when no caller is accepted, for want of descriptors.
    deaf_until: Option<Instant>,
    acceptors: BTreeMap<u64, Acceptor>,
    revoking: Vec<u64>,
    /// Memory whose handle has gone while transfers still use it.
    retiring: Vec<Arc<Local>>,
    completions: Vec<Completion>,
    sockets_due: Instant,
    /// The program's descriptor, once it has asked for one.
    pub news: Option<Bell>,
    pub resources: Resources,
    sleeper: driver::Sleeper,
}

impl ProgressEngine {
    pub fn new(config: Config) -> Result<Self> {
        static PROCESS: OnceLock<[u8; 16]> = OnceLock::new();
        check_name(&config.name, "the endpoint's name")?;
        check_overrides(&config)?;
        let (poller, incarnation, now) = (Arc::new(Poller::new()?), random()?, Instant::now());
        let host = rustc_hash::FxBuildHasher.hash_one((rdma::host_id()?, settings::text("GPURDMA_HOST_ID")));
        let name = config.name.clone();
        let mut address = EndpointAddress {
            name: name.clone(),
            incarnation,
            secret: random()?,
            host,
            port: 0,
            interfaces: Vec::new(),
        };
        let listeners = Listeners::open(&config, &mut address, &poller)?;
        let identity = Identity {
            name,
            incarnation,
            process: *PROCESS.get_or_init(|| incarnation),
            transport: config.transport,
        };
        let mut resources = Resources {
            inbox_room: Default::default(),
            config,
            address,
            identity,
            network: Default::default(),
            copiers: Default::default(),
            publications: Default::default(),
            inbox: VecDeque::new(),
            has_news: false,
            news_count: 0,
            poller,
            next_id: poller::FIRST_ID,
            now,
        };
        // A transport that was asked for by name and is missing is an error now.
        if let Some(transport) = resources.config.transport {
            resources.network.check(transport, &resources.config, &resources.poller)?;
        }
        Ok(Self {
            peers: FxHashMap::default(),
            active: Vec::new(),
            listeners,
            deaf_until: None,
            acceptors: BTreeMap::new(),
            revoking: Vec::new(),
            retiring: Vec::new(),
            completions: Vec::new(),
            sockets_due: now,
            news: None,
            resources,
            sleeper: driver::Sleeper::default(),
        })
    }

    pub fn peer(&self, id: u64) -> Option<&PeerState> {
        self.peers.get(&id).map(|peer| &**peer)
    }

    pub fn peers(&self) -> impl Iterator<Item = &PeerState> {
        self.peers.values().map(|peer| &**peer)
    }

    /// A peer that the next pass will visit.
    #[inline]
    fn activate(&mut self, id: u64) -> Option<(&mut PeerState, &mut Resources)> {
        let peer = self.peers.get_mut(&id)?;
        if !std::mem::replace(&mut peer.is_active, true) {
            self.active.push(id);
        }
        Some((peer, &mut self.resources))
    }

    /// For a call of the program's. It fails if the peer is lost.
    #[inline]
    pub fn with_peer<T>(
        &mut self,
        record: &PeerRecord,
        work: impl FnOnce(&mut PeerState, &mut Resources) -> Result<T>,
    ) -> Result<T> {
        let Some((peer, resources)) = self.activate(record.id) else {
            return Err(record.cause_of_loss());
        };
        work(peer, resources)
    }

    /// The job fails if the peer is lost.
    #[inline]
    fn post(&mut self, job: TransferJob, peer: &PeerRecord, remote: &RemoteRecord, may_start: bool) {
        if let Some((peer, resources)) = self.activate(peer.id) {
            return peer.post(job, remote, may_start, resources);
        }
        job.fail(peer.cause_of_loss());
        self.resources.has_news = true;
    }

    /// For what the peer has brought about. A failure ends it.
    #[inline]
    fn attend<T>(
        &mut self,
        id: u64,
        work: impl FnOnce(&mut PeerState, &mut Resources) -> Result<T>,
    ) -> Option<T> {
        let (peer, resources) = self.activate(id)?;
        work(peer, resources).map_err(|cause| self.lose(id, cause, true)).ok()
    }

    #[cold]
    pub fn lose(&mut self, id: u64, cause: Error, is_announced: bool) {
        // Its last messages may be newer than the last poll.
        self.poll_cards(false);
        let Some(peer) = self.peers.remove(&id) else { return };
        let record = Arc::clone(&peer.record);
        let cause = peer.end(cause, &mut self.resources);
        if is_announced && self.resources.inbox.len() < MAX_INBOX {
            self.resources.inbox.push_back(Notification { peer: record, event: PeerEvent::PeerLost(cause) });
        }
    }

    fn lose_all(&mut self, cause: &Error) {
        self.peers
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.lose(id, cause.clone(), true));
    }

    fn poll_cards(&mut self, has_events: bool) -> bool {
        let (mut completions, mut failures) = (std::mem::take(&mut self.completions), Vec::new());
        self.resources.network.poll(has_events, &mut completions);
        let has_worked = !completions.is_empty();
        for completion in completions.drain(..) {
            let id = self.resources.network.peer_of(&completion);
            if let Some((peer, resources)) = id.and_then(|id| self.activate(id)) {
                failures
                    .extend(peer.complete(completion, resources).err().map(|cause| (peer.record.id, cause)));
            }
        }
        self.completions = completions;
        failures.into_iter().for_each(|(id, cause)| self.lose(id, cause, true));
        has_worked
    }

    fn read_sockets(&mut self) -> bool {
        self.sockets_due = self.resources.now + SOCKET_INTERVAL;
        let mut has_worked = false;
        for token in self.resources.poller.ready().filter(|&token| token != poller::WAKE_UP) {
            has_worked = true;
            match token {
                poller::LISTENER => self.accept_callers(),
                poller::CARD_EVENT => drop(self.poll_cards(true)),
                _ if self.acceptors.contains_key(&token) => self.greet_caller(token),
                _ if self.peer(token).is_some_and(PeerState::is_dialling) => self.dial(token),
                _ => drop(self.attend(token, PeerState::read_socket)),
            }
        }
        self.expire_callers();
        has_worked
    }

    /// Notices a peer's death before a call relies on it, if no pass has done so lately.
    #[inline]
    pub fn refresh(&mut self) {
        self.resources.now = Instant::now();
        if self.resources.now >= self.sockets_due {
            self.read_sockets();
        }
    }

    /// The same before a post, which must not stop to greet a caller or to pin memory for a peer. Only a peer on
    /// this host needs it, as its mapped memory still takes a copy after its death.
    #[inline]
    fn refresh_peer(&mut self, id: u64) {
        let now = Instant::now();
        self.resources.now = now;
        if now < self.sockets_due {
            return;
        }
        if let Some(peer) =
            self.peers.get_mut(&id).filter(|peer| peer.is_on_this_host() && now >= peer.socket_due)
        {
            peer.socket_due = now + SOCKET_INTERVAL;
            self.attend(id, PeerState::read_socket);
        }
    }

    /// Returns whether anything happened.
    #[inline]
    fn pass(&mut self, now: Instant) -> bool {
        self.resources.now = now;
        let mut has_worked = self.resources.network.has_cards() && self.poll_cards(false);
        if now >= self.sockets_due {
            has_worked |= self.read_sockets();
        }
        let mut index = 0;
        while let Some(&id) = self.active.get(index) {
            let Some(peer) = self.peers.get_mut(&id) else {
                self.active.swap_remove(index);
                continue;
            };
            index += 1;
            if peer.is_dialling() {
                self.dial(id);
                continue;
            }
            match peer.progress(&mut self.resources) {
                Ok(false) if peer.can_rest() => {
                    (peer.is_active, index) = (false, index - 1);
                    self.active.swap_remove(index);
                }
                Ok(was_busy) => has_worked |= was_busy,
                Err(cause) => {
                    self.lose(id, cause, true);
                    has_worked = true;
                }
            }
        }
        if !self.revoking.is_empty() || !self.retiring.is_empty() {
            has_worked |= self.release_memory();
        }
        has_worked | self.announce_news()
    }

    /// Returns whether there was any.
    #[inline]
    fn announce_news(&mut self) -> bool {
        let has_news = std::mem::take(&mut self.resources.has_news);
        self.resources.news_count += u64::from(has_news);
        self.news.iter().filter(|_| has_news).for_each(Bell::ring);
        has_news
    }

    /// Comes before a sleep, and one more pass after it.
    fn arm(&mut self) -> Urgency {
        let peers = self.active.iter().filter_map(|id| self.peers.get(id)).map(|peer| peer.arm());
        let timers = Urgency::Timer.only_if(!self.acceptors.is_empty() || self.deaf_until.is_some());
        let revocations = Urgency::Polling.only_if(!self.revoking.is_empty());
        peers.fold(timers.max(revocations), Urgency::max).max(self.resources.network.arm())
    }

    #[inline]
    pub fn take_notification(&mut self) -> Option<Notification> {
        let notification = self.resources.inbox.pop_front()?;
        if let (PeerEvent::Message(_), Some((peer, resources))) =
            (&notification.event, self.activate(notification.peer.id))
        {
            self.sleeper.is_outdated |= peer.note_taken(resources);
        }
        Some(notification)
    }
}

impl Drop for ProgressEngine {
    fn drop(&mut self) {
        self.release_memory();
        // A leak is better than memory that a stopped peer can still write after it is used again.
        self.resources.publications.by_id.drain().for_each(std::mem::forget);
    }
}
