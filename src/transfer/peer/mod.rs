//! All that an endpoint knows of one peer. It has one connection, and is gone for good when that ends.
//!
//! [`connection`] makes that, and [`frames`] sends notifications. [`remotes`], [`jobs`] and [`slices`] carry out
//! this side's transfers, and [`serving`] lets the peer carry out its own.

mod connection;
mod frames;
mod jobs;
mod quota;
mod remotes;
mod serving;
mod slices;

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use connection::Carrier;
pub use jobs::TransferJob;
pub use remotes::{Path, RemoteRecord};
use rustc_hash::FxHashMap;

use super::address::Random;
use super::control::{ControlLink, ControlMessage, Dialer, Identity};
use super::copy::Copiers;
use super::network::Network;
use super::poller::{Poller, Urgency};
use super::publications::Publications;
use super::signal::Signal;
use super::{Config, EndpointAddress, TransferCounters};
use crate::device::heap::TableRoom;
use crate::error::{Error, Result, Status};
use crate::sync::wait::Deadline;

/// What an endpoint's peers share.
pub struct Resources {
    pub config: Config,
    pub address: EndpointAddress,
    pub identity: Identity,
    pub network: Network,
    pub copiers: Copiers,
    pub publications: Publications,
    pub inbox: VecDeque<Notification>,
    pub inbox_room: TableRoom,
    /// A notification has arrived or a transfer has ended, and the program's descriptor does not show it yet.
    pub has_news: bool,
    /// How often that has been announced.
    pub news_count: u64,
    pub poller: Arc<Poller>,
    pub next_id: u64,
    /// When the work under way began.
    pub now: Instant,
}

impl Resources {
    /// The first of `count` numbers that nothing else of this endpoint has.
    pub fn new_ids(&mut self, count: u64) -> u64 {
        self.next_id += count;
        self.next_id - count
    }
}

pub enum PeerEvent {
    Message(Vec<u8>),
    /// It comes after all the peer's messages.
    PeerLost(Error),
}

pub struct Notification {
    pub peer: Arc<PeerRecord>,
    pub event: PeerEvent,
}

/// What outlives a peer, for its handles.
pub struct PeerRecord {
    /// A peer that is added again gets another.
    pub id: u64,
    pub name: String,
    quota: quota::Quota,
    pub(super) end: OnceLock<End>,
}

impl PeerRecord {
    /// For one that the engine lists no more.
    pub(super) fn cause_of_loss(&self) -> Error {
        self.end.get().expect("a peer that is not listed has ended").cause.clone()
    }
}

pub(super) struct End {
    pub cause: Error,
    pub counters: TransferCounters,
    /// The writes of which a part may still land, if the peer lives.
    pub unsettled: Vec<u64>,
}

pub struct PeerState {
    pub record: Arc<PeerRecord>,
    pub incarnation: Random,
    pub counters: TransferCounters,
    /// Whether the engine visits it in every pass.
    pub is_active: bool,
    /// When a post next looks at its socket.
    pub socket_due: Instant,
    /// Until it is connected.
    dialer: Option<Dialer>,
    wants_connection: bool,
    link: Option<ControlLink>,
    carrier: Carrier,
    is_same_process: bool,
    frames: frames::Frames,
    remotes: FxHashMap<u64, remotes::RemoteState>,
    /// Remotes that a GPU is unmapping. The owner hears of it afterwards.
    unmapping: VecDeque<(u64, Arc<Signal>)>,
    jobs: jobs::Jobs,
    slices: slices::Slices,
    /// The publications that it has open, by its number for each.
    grants: FxHashMap<u64, u64>,
    serving: VecDeque<serving::Serving>,
    /// For the remotes and the grants.
    room: TableRoom,
}

impl PeerState {
    pub fn new(id: u64, name: String, incarnation: Random, dialer: Option<Dialer>) -> Self {
        Self {
            record: Arc::new(PeerRecord { id, name, quota: Default::default(), end: OnceLock::new() }),
            incarnation,
            counters: TransferCounters::default(),
            is_active: false,
            socket_due: Instant::now(),
            dialer,
            wants_connection: false,
            link: None,
            carrier: Carrier::None,
            is_same_process: false,
            frames: Default::default(),
            remotes: FxHashMap::default(),
            unmapping: VecDeque::new(),
            jobs: Default::default(),
            slices: Default::default(),
            grants: FxHashMap::default(),
            serving: VecDeque::new(),
            room: TableRoom::default(),
        }
    }

    fn tell(&mut self, message: &ControlMessage) {
        self.link.iter_mut().for_each(|link| link.send(message));
    }

    /// Does a little of all that can be done, and says whether there was any. A failure ends the peer.
    #[inline]
    pub fn progress(&mut self, resources: &mut Resources) -> Result<bool> {
        if let Carrier::Network(session) = &mut self.carrier {
            session.maintain(resources.now, resources.config.outage(), &mut resources.network)?;
        }
        let mut has_worked = self.receive_frames(resources)?;
        if !self.serving.is_empty() {
            has_worked |= self.finish_serving();
        }
        if !self.unmapping.is_empty() {
            has_worked |= self.finish_unmapping();
        }
        if !self.jobs.is_empty() {
            has_worked |=
                self.poll_slices(resources) | self.admit_jobs(resources) | self.issue_jobs(resources);
        }
        Ok(self.flush(resources) | has_worked)
    }

    /// How soon it needs [`PeerState::progress`], if nothing arrives.
    pub fn urgency(&self) -> Urgency {
        let carrier = match &self.carrier {
            Carrier::Shm(_) => Urgency::Polling.only_if(self.frames.is_backed_up()),
            Carrier::Network(session) => session.urgency(),
            _ => Urgency::Timer.only_if(self.is_dialling()),
        };
        let awaits_stream = !self.serving.is_empty() || self.slices.is_copying() || self.jobs.awaits_stream();
        carrier.max(Urgency::Polling.only_if(awaits_stream || !self.unmapping.is_empty()))
    }

    /// Whether it can go without [`PeerState::progress`] until something arrives or is posted.
    pub fn can_rest(&self) -> bool {
        !matches!(self.carrier, Carrier::Shm(_)) && self.jobs.is_empty() && self.urgency() == Urgency::Never
    }

    /// Comes before a sleep.
    pub fn arm(&self) -> Urgency {
        match &self.carrier {
            Carrier::Shm(channel) if !channel.arm() => Urgency::Now,
            _ => self.urgency(),
        }
    }

    /// Closes the connection, and fails all that is unfinished. Gives the error that they get.
    pub fn end(mut self, cause: Error, resources: &mut Resources) -> Error {
        /// Far more than any copy takes.
        const PATIENCE: Duration = Duration::from_secs(10);
        self.drain_frames(resources);
        self.tell(&ControlMessage::Received(self.frames.received));
        self.tell(&ControlMessage::Goodbye(cause.to_string()));
        let status = match cause.status() {
            setup @ (Status::Unavailable | Status::Mismatch) => setup,
            _ => Status::PeerLost,
        };
        let cause = Error::new(status, format_args!("the peer {:?} is lost: {cause}", self.record.name));
        log::info!("{cause}");

        let deadline = Deadline::after(PATIENCE);
        let fences = self.slices.fences().chain(self.serving.iter().map(|serving| &serving.fence));
        let is_stuck = { fences }
            .any(|fence| fence.wait(&deadline).is_err_and(|cause| cause.status() == Status::Timeout));
        let has_hung_up = self.link.as_ref().is_some_and(|link| link.has_hung_up);
        let unsettled = self.slices.unsettled_jobs(&self.jobs, is_stuck, has_hung_up);
        if is_stuck {
            log::error!("a GPU does not finish its copies, so their memory is never released");
            std::mem::forget((
                self.jobs.memories(),
                std::mem::take(&mut self.serving),
                std::mem::take(&mut self.remotes),
            ));
        }
        match &self.carrier {
            Carrier::Network(session) => session.close(&mut resources.network),
            Carrier::Shm(channel) => {
                channel.close();
                (0..if is_stuck { 0 } else { self.slices.launches() }).for_each(|_| channel.end_launch());
                if has_hung_up {
                    let _ = channel.borrower.hung_up.set(Instant::now());
                }
            }
            _ => {}
        }
        for (&remote, &publication) in &self.grants {
            resources.publications.release(publication, self.record.id, remote);
        }
        self.counters.errors += self.jobs.len() as u64;
        let _ = self.record.end.set(End { cause: cause.clone(), counters: self.counters, unsettled });
        self.jobs.abandon(&cause);
        self.frames.abandon(&cause);
        self.remotes.values().for_each(|remote| remote.record.opened.set(Err(cause.clone())));
        resources.has_news = true;
        resources.copiers.dispose((self.carrier, self.remotes));
        cause
    }
}
