//! The lanes to one peer: choosing, connecting and replacing them, and the frames and slices on them.
//!
//! When a lane fails, both sides close their end and say so on the socket. Only then is its work sent again, so
//! the first attempt cannot land after the second. The side that dialled keeps trying to connect it anew.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::Network;
use super::card::*;
use super::messages::{DeliveryState, HEADER_BYTES, MESSAGE_BYTES, Messages, WINDOW};
use super::pairing::pair_cards;
use crate::device::{Device, MemoryKind, Span, Storage};
use crate::error::{Error, Result, bail, ensure, error};
use crate::os::descriptor;
use crate::os::pages;
use crate::transfer::control::{CardInfo, ControlMessage, RemoteKey};
use crate::transfer::copy::Slots;
use crate::transfer::poller::Urgency;
use crate::transfer::{Direction, Piece, Transport};

/// While other lanes work, the pause doubles with each failure in a row, this many times.
const RETRY_PAUSE: Duration = Duration::from_millis(500);
const MAX_DOUBLINGS: u32 = 4;
/// The last lane is tried again at once, this many times in a row.
const PROMPT_RETRIES: u32 = 4;
/// libfabric does not say when it lacks descriptors, so we look once no lane has worked for this long.
const SHORTAGE_AFTER: Duration = Duration::from_secs(2);
const DESCRIPTORS_OF_A_LANE: usize = 8;

/// A tag is one of these, and an index.
const SLICE: u32 = 1 << 16;
const SEND: u32 = 2 << 16;
const ACKNOWLEDGE: u32 = 3 << 16;
const RECEIVE: u32 = 4 << 16;
const INDEX: u32 = 0xffff;

#[derive(Clone, Copy, PartialEq, Eq)]
enum LaneState {
    Down {
        until: Instant,
    },
    Offered,
    /// It is connected, and nothing has passed through it yet.
    Probing,
    Up,
    /// Our end is closed, and the peer has not said the same.
    Closing,
}

#[derive(Clone, Copy)]
struct Lane {
    card: usize,
    /// The sum of its cards' ranks.
    cost: u32,
    state: LaneState,
    id: LaneId,
    /// That of the session's buffers.
    key: u64,
    slices: usize,
    /// Since it last worked.
    failures: u32,
    is_acknowledging: bool,
    /// Only a message through this lane proves that its writes are in the peer's memory.
    has_written: bool,
}

/// Staging slots that cards can reach.
pub struct Staging {
    pub slots: Slots,
    span: Span,
    owner: u64,
}

pub struct Session {
    pub transport: Transport,
    peer: u64,
    is_dialer: bool,
    lanes: Vec<Lane>,
    messages: Messages,
    /// A window of sends, and then for each lane its receives and an acknowledgement.
    buffers: Span,
    /// For this side's transfers, and for the peer's.
    staging: [Option<Staging>; 2],
    /// The first of three ids, for the registrations of the buffers and of both sets of slots.
    owner: u64,
    down_since: Option<Instant>,
    last_failure: Option<Error>,
    next_lane: usize,
    /// For the caller to send on the socket.
    pub unsent: Vec<ControlMessage>,
    /// Why no better transport is used.
    pub obstacles: Vec<String>,
    /// The most slices of a two-way exchange under way, if its lanes are short TCP connections.
    pub duplex_window: Option<usize>,
}

impl Session {
    pub const IDS: u64 = 3;

    /// `None` if no card here can connect to one of `theirs`.
    pub fn new(
        transport: Transport,
        cards: Range<usize>,
        theirs: &[CardInfo],
        is_dialer: bool,
        peer: u64,
        owner: u64,
        network: &Network,
    ) -> Result<Option<Self>> {
        let (ours, now) = (network.describe(cards.clone()), Instant::now());
        let pairs = if is_dialer { pair_cards(&ours, theirs) } else { pair_cards(theirs, &ours) };
        if pairs.is_empty() {
            return Ok(None);
        }
        let lane = |(pair, cost): ([usize; 2], u32)| Lane {
            card: cards.start + pair[usize::from(!is_dialer)],
            cost,
            state: LaneState::Down { until: now },
            id: 0,
            key: 0,
            failures: 0,
            slices: 0,
            is_acknowledging: false,
            has_written: false,
        };
        let buffers =
            Storage::idle(Device::cpu(), (WINDOW + pairs.len() * (MAX_MESSAGES + 1)) * MESSAGE_BYTES)?;
        Ok(Some(Self {
            transport,
            peer,
            is_dialer,
            lanes: pairs.into_iter().map(lane).collect(),
            messages: Messages::default(),
            buffers: Span::whole(buffers),
            staging: [None, None],
            owner,
            down_since: Some(now),
            last_failure: None,
            next_lane: 0,
            unsent: Vec::new(),
            obstacles: Vec::new(),
            duplex_window: None,
        }))
    }

    pub fn close(&self, network: &mut Network) {
        self.lanes.iter().for_each(|lane| network.close_lane(lane.card, lane.id));
        for owner in self.owner..self.owner + Self::IDS {
            network.deregister(owner).unwrap_or_else(|cause| log::error!("{cause}"));
        }
    }

    pub fn is_tcp(&self, network: &Network) -> bool {
        network.cards[self.lanes[0].card].inner.is_tcp()
    }

    pub fn lane_count(&self) -> usize {
        self.lanes.len()
    }

    /// The lanes that are up and cheapest.
    fn best_lanes(&self) -> impl Iterator<Item = usize> + Clone {
        let up = (0..self.lanes.len()).filter(|&lane| self.lanes[lane].state == LaneState::Up);
        let least = up.clone().map(|lane| self.lanes[lane].cost).min();
        up.filter(move |&lane| Some(self.lanes[lane].cost) == least)
    }

    /// The names of the cards that carry data now.
    pub fn cards(&self, network: &Network) -> Vec<String> {
        let name = |lane: usize| {
            let info = &network.cards[self.lanes[lane].card].info;
            format!("{} ({})", info.name, info.link)
        };
        self.best_lanes().map(name).collect()
    }

    /// Whether a lane is up, and none of the cheapest is still on its first attempt.
    pub fn is_settled(&self) -> bool {
        let least = self.lanes.iter().map(|lane| lane.cost).min();
        let is_pending =
            |lane: &Lane| Some(lane.cost) == least && lane.state != LaneState::Up && lane.failures == 0;
        self.down_since.is_none() && !self.lanes.iter().any(is_pending)
    }

    fn send_buffer(&self, number: u64) -> usize {
        self.buffers.address() + number as usize % WINDOW * MESSAGE_BYTES
    }

    fn lane_buffer(&self, lane: usize, index: usize) -> usize {
        self.buffers.address() + (WINDOW + lane * (MAX_MESSAGES + 1) + index) * MESSAGE_BYTES
    }

    fn post_message(
        &self,
        lane: usize,
        operation: NetworkOp,
        tag: u32,
        bytes: Range<usize>,
        network: &mut Network,
    ) -> Result<()> {
        let (lane, segments) =
            (&self.lanes[lane], &[Piece { local: bytes.start, remote: 0, len: bytes.len() }]);
        let work =
            WorkRequest { lane: lane.id, tag, operation, segments, local_key: lane.key, remote_key: 0 };
        network.cards[lane.card].inner.post(&work)
    }

    fn post_receive(&self, lane: usize, index: usize, network: &mut Network) -> Result<()> {
        let start = self.lane_buffer(lane, index);
        self.post_message(
            lane,
            NetworkOp::Receive,
            RECEIVE | index as u32,
            start..start + MESSAGE_BYTES,
            network,
        )
    }

    fn acknowledge(&mut self, lane: usize, network: &mut Network) -> Result<()> {
        let (start, confirmed) =
            (self.lane_buffer(lane, MAX_MESSAGES), self.lanes[lane].state != LaneState::Up);
        // SAFETY: the buffer is ours, and its last send has completed.
        unsafe { (start as *mut [u8; HEADER_BYTES]).write(self.messages.header(0)) };
        self.lanes[lane].is_acknowledging = true;
        self.post_message(
            lane,
            NetworkOp::Send { confirmed },
            ACKNOWLEDGE,
            start..start + HEADER_BYTES,
            network,
        )
    }

    fn open_lane(&mut self, index: usize, network: &mut Network) -> Result<Vec<u8>> {
        let lane = &mut self.lanes[index];
        let address;
        (lane.id, address) = network.open_lane(lane.card, self.peer)?;
        lane.key =
            network.keys(self.owner, lane.card, lane.id, &self.buffers, AccessScope::Local(true))?.local;
        Ok(address)
    }

    fn connect_lane(&mut self, lane: usize, address: &[u8], network: &mut Network) -> Result<()> {
        network.cards[self.lanes[lane].card].inner.connect(self.lanes[lane].id, address)?;
        self.lanes[lane].state = LaneState::Probing;
        (0..MAX_MESSAGES).try_for_each(|index| self.post_receive(lane, index, network))
    }

    fn fail_lane(&mut self, index: usize, cause: Error, network: &mut Network) {
        let lane = &mut self.lanes[index];
        network.close_lane(lane.card, lane.id);
        self.unsent.push(ControlMessage::LaneClosed { lane: index, why: cause.to_string() });
        let card = &mut network.cards[lane.card];
        let cause = cause.context(&card.info.name);
        log::log!(if lane.state == LaneState::Up { log::Level::Warn } else { log::Level::Debug }, "{cause}");
        card.counters.errors += 1;
        card.counters.retries += lane.slices as u64;
        *lane = Lane {
            state: LaneState::Closing,
            failures: lane.failures.saturating_add(1),
            id: 0,
            slices: 0,
            is_acknowledging: false,
            has_written: false,
            ..*lane
        };
        self.messages.lose_lane(index);
        self.last_failure = Some(cause);
        if self.best_lanes().next().is_none() {
            self.down_since.get_or_insert_with(Instant::now);
        }
    }

    /// Closes our end of every lane, after which the peer reaches no memory here. They connect again once it answers.
    pub fn reset(&mut self, network: &mut Network) {
        for lane in 0..self.lanes.len() {
            if !matches!(self.lanes[lane].state, LaneState::Down { .. } | LaneState::Closing) {
                self.fail_lane(
                    lane,
                    error!(Network, "the connection was reset to take memory back"),
                    network,
                );
            }
        }
    }

    fn on_lane(
        &mut self,
        lane: usize,
        network: &mut Network,
        work: impl FnOnce(&mut Self, &mut Network) -> Result<()>,
    ) {
        if let Err(cause) = work(self, network) {
            self.fail_lane(lane, cause, network);
        }
    }

    /// Takes a message about a lane. Gives the lane if its unfinished slices can now be sent again.
    pub fn hear(&mut self, message: ControlMessage, network: &mut Network) -> Result<Option<usize>> {
        let state = |lane: usize| self.lanes.get(lane).map(|lane| lane.state);
        match message {
            ControlMessage::OfferLane { lane, address }
                if matches!(state(lane), Some(LaneState::Down { .. })) =>
            {
                self.on_lane(lane, network, |session, network| {
                    let own = session.open_lane(lane, network)?;
                    session.connect_lane(lane, &address, network)?;
                    session.unsent.push(ControlMessage::AnswerLane { lane, address: own });
                    Ok(())
                });
            }
            ControlMessage::AnswerLane { lane, address } if state(lane) == Some(LaneState::Offered) => {
                self.on_lane(lane, network, |session, network| {
                    session.connect_lane(lane, &address, network)?;
                    session.acknowledge(lane, network)
                });
            }
            ControlMessage::AnswerLane { lane, .. } if state(lane) == Some(LaneState::Closing) => {}
            ControlMessage::LaneClosed { lane, why } if state(lane).is_some() => {
                if state(lane) != Some(LaneState::Closing) {
                    self.fail_lane(lane, error!(Network, "at the peer: {why}"), network);
                }
                // The peer's keys would be void on a new lane.
                ensure!(!network.cards[self.lanes[lane].card].inner.registers_per_lane(), Network, "{why}");
                let pauses = match (self.down_since, self.lanes[lane].failures) {
                    (Some(_), failures) => u32::from(failures > PROMPT_RETRIES),
                    (None, failures) => 1 << (failures - 1).min(MAX_DOUBLINGS),
                };
                let until = Instant::now() + RETRY_PAUSE * pauses;
                self.lanes[lane].state = LaneState::Down { until };
                return Ok(Some(lane));
            }
            _ => bail!(Format, "it sent a message out of turn"),
        }
        Ok(None)
    }

    /// Gives the slice that has arrived, if it is that.
    pub fn complete(&mut self, completion: Completion, network: &mut Network) -> Result<Option<usize>> {
        let Some(lane) = self.lanes.iter().position(|lane| lane.id == completion.lane) else {
            return Ok(None);
        };
        let len = match completion.result {
            Ok(len) => len,
            Err(cause) => {
                self.fail_lane(lane, cause, network);
                return Ok(None);
            }
        };
        (self.lanes[lane].state, self.lanes[lane].failures, self.down_since) = (LaneState::Up, 0, None);
        let index = (completion.tag & INDEX) as usize;
        match completion.tag & !INDEX {
            SLICE => return Ok(Some(index)),
            SEND => self.messages.complete(index),
            ACKNOWLEDGE => self.lanes[lane].is_acknowledging = false,
            _ => {
                let start = self.lane_buffer(lane, index) as *const u8;
                // SAFETY: the buffer is ours and that long, and its receive has completed.
                let message = unsafe { std::slice::from_raw_parts(start, len.min(MESSAGE_BYTES)) };
                self.messages.receive(message)?;
                self.on_lane(lane, network, |session, network| session.post_receive(lane, index, network));
            }
        }
        Ok(None)
    }

    /// Offers the lanes that are down, and fails once none has been up for `outage`.
    pub fn maintain(&mut self, now: Instant, outage: Duration, network: &mut Network) -> Result<()> {
        for lane in 0..self.lanes.len() {
            // A long pause is cut short once the other lanes have failed too.
            let is_due = |until: Instant| {
                let pause = until.saturating_duration_since(now.max(Instant::now()));
                pause.is_zero() || self.down_since.is_some() && pause > RETRY_PAUSE
            };
            if self.is_dialer && matches!(self.lanes[lane].state, LaneState::Down { until } if is_due(until))
            {
                self.on_lane(lane, network, |session, network| {
                    let address = session.open_lane(lane, network)?;
                    session.lanes[lane].state = LaneState::Offered;
                    session.unsent.push(ControlMessage::OfferLane { lane, address });
                    Ok(())
                });
            }
        }
        let down_for = self.down_since.map_or(Duration::ZERO, |since| now.saturating_duration_since(since));
        if down_for > SHORTAGE_AFTER && !descriptor::has_room_for(DESCRIPTORS_OF_A_LANE) {
            return Err(Error::os("connect", std::io::Error::from_raw_os_error(libc::EMFILE)));
        }
        if down_for > outage {
            let cause = self.last_failure.take().unwrap_or_else(|| error!(Network, "nothing came back"));
            let (transport, waited) = (self.transport.name(), outage.as_millis());
            return Err(
                cause.context(format_args!("no connection by {transport} has worked for {waited} ms"))
            );
        }
        Ok(())
    }

    pub fn urgency(&self) -> Urgency {
        Urgency::Timer.only_if(self.lanes.iter().any(|lane| lane.state != LaneState::Up))
    }

    fn add_message(&mut self, parts: [&[u8]; 2], confirmed: bool, lane: Option<usize>) {
        let len = parts[0].len() + parts[1].len();
        assert!(HEADER_BYTES + len <= MESSAGE_BYTES, "frames are checked when they are made");
        let (number, header) = self.messages.add(len, confirmed, lane);
        let mut at = self.send_buffer(number) as *mut u8;
        for part in [&header[..], parts[0], parts[1]] {
            // SAFETY: the message fits its buffer, which the window has just given us.
            unsafe {
                at.copy_from_nonoverlapping(part.as_ptr(), part.len());
                at = at.add(part.len());
            }
        }
    }

    /// Queues a frame, which arrives after the writes that have completed. Returns false if there is no room.
    pub fn send(&mut self, body: &[u8], kind: u8, confirmed: bool) -> bool {
        let Some(chosen) = self.best_lanes().next() else { return false };
        for lane in (0..self.lanes.len()).filter(|&lane| lane != chosen).chain([chosen]) {
            if lane == chosen || self.lanes[lane].has_written {
                if !self.messages.has_room() {
                    return false;
                }
                self.add_message(
                    if lane == chosen { [body, std::slice::from_ref(&kind)] } else { [&[], &[]] },
                    confirmed,
                    Some(lane),
                );
                self.lanes[lane].has_written = false;
            }
        }
        true
    }

    /// Posts the messages that wait, and an acknowledgement if one is due.
    pub fn flush(&mut self, network: &mut Network) {
        loop {
            let Some(best) = self.best_lanes().next() else { return };
            let waiting = self.messages.outgoing.iter_mut().find_map(|message| match message.state {
                DeliveryState::Unsent(wanted) => Some((message, wanted)),
                _ => None,
            });
            let Some((message, wanted)) = waiting else {
                if self.messages.owes_acknowledgement() && !self.lanes[best].is_acknowledging {
                    self.on_lane(best, network, |session, network| session.acknowledge(best, network));
                }
                return;
            };
            let lane = wanted.filter(|&lane| self.lanes[lane].state == LaneState::Up).unwrap_or(best);
            message.state = DeliveryState::Sending(lane);
            let (number, len, operation) =
                (message.number, message.len, NetworkOp::Send { confirmed: message.confirmed });
            let (tag, start) = (SEND | (number as usize % WINDOW) as u32, self.send_buffer(number));
            self.on_lane(lane, network, |session, network| {
                session.post_message(lane, operation, tag, start..start + len, network)
            });
        }
    }

    pub fn receive(&mut self) -> Option<Vec<u8>> {
        self.messages.arrived.pop_front()
    }

    /// How many frames have been handed over. Those that asked for confirmation are at the peer.
    pub fn frames_delivered(&self) -> u64 {
        self.messages.frames_delivered
    }

    /// The keys of memory on each lane. It is registered once for `owner`.
    pub fn keys(
        &self,
        owner: u64,
        span: &Span,
        usage: AccessScope,
        network: &mut Network,
    ) -> Result<Vec<MemoryKeys>> {
        self.lanes.iter().map(|lane| network.keys(owner, lane.card, lane.id, span, usage)).collect()
    }

    pub fn local_key(
        &self,
        lane: usize,
        owner: u64,
        span: &Span,
        usage: AccessScope,
        network: &mut Network,
    ) -> Result<u64> {
        Ok(network.keys(owner, self.lanes[lane].card, self.lanes[lane].id, span, usage)?.local)
    }

    /// The slots for this side's transfers or for the peer's, which are made when they are first needed.
    pub fn staging(&mut self, for_peer: bool) -> Result<&mut Staging> {
        let place = &mut self.staging[usize::from(for_peer)];
        if place.is_none() {
            // New pages hold nothing that a peer should not read, and take no memory until they are used.
            let address =
                pages::map_private(Slots::BYTES).map_err(|cause| Error::os("map staging slots", cause))?;
            // SAFETY: the mapping is that long, and the span keeps it for the slots and for the cards.
            let (span, slots) = unsafe {
                let unmap = Box::new(move || pages::unmap(address, Slots::BYTES));
                let storage =
                    Storage::borrowed(Device::cpu(), MemoryKind::Host, address, Slots::BYTES, Some(unmap));
                (Span::whole(storage), Slots::new(address))
            };
            *place = Some(Staging { slots, span, owner: self.owner + 1 + u64::from(for_peer) });
        }
        Ok(place.as_mut().expect("it has been made"))
    }

    pub fn staging_keys(&mut self, for_peer: bool, network: &mut Network) -> Result<Vec<MemoryKeys>> {
        let Staging { span, owner, .. } = self.staging(for_peer)?;
        let (span, owner) = (span.clone(), *owner);
        self.keys(
            owner,
            &span,
            if for_peer {
                AccessScope::Remote(crate::transfer::Rights::ALL)
            } else {
                AccessScope::Local(true)
            },
            network,
        )
    }

    pub fn has_room_for_slice(&self) -> bool {
        self.best_lanes().any(|lane| self.lanes[lane].slices < MAX_SLICES)
    }

    /// The least busy of the best lanes, if it has room. Among equals they take turns.
    pub fn pick_lane(&mut self) -> Option<usize> {
        let load = |&lane: &usize| (self.lanes[lane].slices, lane < self.next_lane);
        let lane = self.best_lanes().min_by_key(load).filter(|&lane| self.lanes[lane].slices < MAX_SLICES)?;
        self.next_lane = lane + 1;
        Some(lane)
    }

    /// The remote side of each segment is an offset. If the lane fails, [`Session::hear`] names it later.
    pub fn post_slice(
        &mut self,
        lane: usize,
        slice: usize,
        direction: Direction,
        segments: &mut [Piece],
        (local_key, remote): (u64, RemoteKey),
        network: &mut Network,
    ) {
        segments
            .iter_mut()
            .for_each(|segment| segment.remote = segment.remote.wrapping_add(remote.base as usize));
        let operation = if direction == Direction::Write { NetworkOp::Write } else { NetworkOp::Read };
        self.lanes[lane].slices += 1;
        let (Lane { card, id, .. }, tag) = (self.lanes[lane], SLICE | slice as u32);
        let work = WorkRequest { lane: id, tag, operation, segments, local_key, remote_key: remote.key };
        self.on_lane(lane, network, |_, network| network.cards[card].inner.post(&work));
    }

    pub fn finish_slice(
        &mut self,
        lane: usize,
        direction: Direction,
        len: usize,
        time: Duration,
        network: &mut Network,
    ) {
        let lane = &mut self.lanes[lane];
        lane.slices -= 1;
        lane.has_written |= direction == Direction::Write;
        network.cards[lane.card].counters.add_transfer(direction, len, time);
    }
}
