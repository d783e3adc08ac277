//! Point-to-point operations: tagged messages, puts and gets. They advance whenever any thread polls.
//!
//! A send or put ends only when all of it has arrived.

mod matching;
mod messages;
mod quick;
mod wildcards;
mod windows;

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;

pub use matching::Filter;
use matching::{MatchKey, Matching};
pub use quick::HeadStart;
pub use windows::WindowTarget;
use windows::{LocalWindow, WindowQueue};

use super::buffer::{Buffer, Bytes};
use super::channels::Channels;
use super::control::Need;
use super::frame::{Arrival, FrameKind, Header, Ring};
use super::network::{Exposure, RemoteAccess};
use crate::device::{Access, Hold, heap};
use crate::dtype::DType;
use crate::error::{Error, Result, bail, ensure, error};

/// Set once, when an operation ends.
pub type Outcome<T = ()> = Arc<OnceLock<Result<T>>>;

/// How many operations may be open, and how many notifications a window keeps.
pub const MAX_OPEN: usize = 1 << 16;

/// What a receive has got.
#[derive(Clone, Copy, Default)]
pub struct Envelope {
    pub peer: usize,
    pub tag: u64,
    pub count: usize,
}

#[derive(Clone, Copy)]
pub enum TransferKind {
    Send { context: u32, peer: usize, tag: u64 },
    Receive { filter: Filter, allows_shorter: bool },
    Put { target: WindowTarget, notification: Option<u64> },
    Get { target: WindowTarget },
}

impl TransferKind {
    /// What it does to this rank's buffer.
    #[inline]
    pub fn access(&self) -> Access {
        if matches!(self, Self::Send { .. } | Self::Put { .. }) { Access::Read } else { Access::Write }
    }

    #[inline]
    pub fn peer(&self) -> Option<usize> {
        match *self {
            Self::Send { peer, .. } => Some(peer),
            Self::Receive { filter, .. } => filter.peer,
            Self::Put { target, .. } | Self::Get { target } => Some(target.peer),
        }
    }

    #[inline]
    pub fn need(&self) -> Need {
        let team = super::team::team_of(self.context());
        self.peer().map_or(Need::Message { team }, |peer| Need::Member { team, peer })
    }

    #[inline]
    pub fn context(&self) -> u32 {
        match *self {
            Self::Send { context, .. } => context,
            Self::Receive { filter, .. } => filter.context,
            Self::Put { target, .. } | Self::Get { target } => target.context,
        }
    }
}

/// An operation, for a report.
#[derive(Clone, Copy)]
pub struct TransferSummary {
    pub transfer: TransferKind,
    count: usize,
    dtype: DType,
}

impl TransferSummary {
    #[inline]
    fn of(transfer: TransferKind, buffer: &Buffer) -> Self {
        Self { transfer, count: buffer.count(), dtype: buffer.dtype }
    }
}

impl fmt::Display for TransferSummary {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let data = format!("{} {}", self.count, self.dtype);
        let peer = self.transfer.peer().map_or("any rank".into(), |peer| format!("rank {peer}"));
        match self.transfer {
            TransferKind::Send { tag, .. } => write!(out, "a send of {data} to {peer} with tag {tag}"),
            TransferKind::Receive { filter: Filter { tag: Some(tag), .. }, .. } => {
                write!(out, "a receive of {data} from {peer} with tag {tag}")
            }
            TransferKind::Receive { .. } => write!(out, "a receive of {data} from {peer} with any tag"),
            TransferKind::Put { .. } => write!(out, "a put of {data} to {peer}"),
            TransferKind::Get { .. } => write!(out, "a get of {data} from {peer}"),
        }
    }
}

/// How far a send has come.
#[derive(Default)]
struct SendState {
    /// Whether its offer lets the receiver decide on a match.
    is_ready: bool,
    /// Whether a receive has asked for it.
    is_paired: bool,
    claim: u32,
    /// What it counts against the peer's room for eager messages.
    eager_bytes: usize,
    exposure: Option<Exposure>,
}

/// How far a receive or a get has come.
#[derive(Default)]
struct ReceiveState {
    /// Of the send that it is paired with.
    key: Option<MatchKey>,
    /// What it will get.
    len: usize,
    arrived: usize,
    /// Whether its buffer may have been written.
    has_begun: bool,
}

struct ActiveTransfer {
    transfer: TransferKind,
    buffer: Buffer,
    /// Whether it has a request, so that it can be taken back, and may have nobody polling for it.
    is_background: bool,
    send: SendState,
    receive: ReceiveState,
    outcome: Outcome<Envelope>,
    /// Keeps an exchange from moving the buffer meanwhile.
    _hold: Option<Hold>,
}

impl ActiveTransfer {
    fn summary(&self) -> TransferSummary {
        TransferSummary::of(self.transfer, &self.buffer)
    }
}

/// Whose memory an [`OutgoingPayload`] reads.
#[derive(Clone, Copy, PartialEq)]
enum PayloadOwner {
    Transfer(u32),
    /// By its context and its id.
    Window(u32, u32),
}

/// Bytes that wait for slots. `header.position` advances with them.
struct OutgoingPayload {
    owner: PayloadOwner,
    header: Header,
    rest: Bytes,
    /// Follows the bytes.
    seal: Option<Header>,
}

#[derive(Default)]
pub struct PointToPoint {
    last_id: u32,
    open: FxHashMap<u32, ActiveTransfer>,
    /// How many of those have a request.
    background: usize,
    matching: Matching,
    room: heap::TableRoom,
    /// By peer.
    eager_bytes: FxHashMap<usize, usize>,
    /// By peer. None is empty.
    outgoing: FxHashMap<usize, VecDeque<OutgoingPayload>>,
    /// The receives, puts and gets that are reading or writing a peer's memory.
    accesses: Vec<(u32, RemoteAccess)>,
    windows: FxHashMap<(u32, u32), LocalWindow>,
    /// By peer.
    window_queues: FxHashMap<usize, WindowQueue>,
    /// The latest operation of the program's that has ended, with the channels' events then.
    pub last: Option<(u64, TransferSummary)>,
}

pub fn cancelled() -> Error {
    error!(WrongState, "the transfer was cancelled")
}

impl PointToPoint {
    /// Whether polling could make progress that no caller polls for.
    #[inline]
    pub fn needs_thread(&self) -> bool {
        self.background > 0 || !self.windows.is_empty()
    }

    /// Whether something can end without a frame's arriving.
    pub fn has_accesses(&self) -> bool {
        !self.accesses.is_empty()
    }

    pub fn summaries(&self) -> Vec<TransferSummary> {
        let mut open: Vec<_> = self.open.iter().collect();
        open.sort_by_key(|&(&id, _)| id.wrapping_sub(self.last_id).wrapping_sub(1));
        open.into_iter().map(|(_, open)| open.summary()).collect()
    }

    #[inline]
    pub fn check_room(&self, count: usize) -> Result<()> {
        let has_room = self.open.len() + count <= MAX_OPEN;
        ensure!(has_room, QueueFull, "at most {MAX_OPEN} transfers can be under way; wait for some first");
        self.room.check(self.open.len() + count + self.matching.offer_count)
    }

    /// Starts an operation, and gives its id. `buffer` stays valid until it ends or is forgotten.
    #[inline]
    pub fn start(
        &mut self,
        channels: &mut Channels,
        transfer: TransferKind,
        buffer: Buffer,
        is_background: bool,
        outcome: Outcome<Envelope>,
    ) -> Result<u32> {
        let mut ids = (1..).map(|step| self.last_id.wrapping_add(step));
        let id = ids.find(|id| !self.open.contains_key(id)).expect("fewer transfers than ids");
        self.last_id = id;
        self.insert(id, transfer, buffer, is_background, outcome);
        let started = match transfer {
            TransferKind::Send { context, peer, tag } => {
                self.offer(channels, id, MatchKey { context, peer, tag })
            }
            TransferKind::Receive { filter, .. } => {
                self.matching.add_receive(id, filter);
                self.make_pairs(channels, filter.key())
            }
            TransferKind::Put { target, .. } | TransferKind::Get { target } => {
                self.window_queues.entry(target.peer).or_default().waiting.push_back(id);
                self.start_waiting(channels, target.peer)
            }
        };
        started.map(|()| id).inspect_err(|_| drop(self.forget(channels, id, cancelled())))
    }

    #[inline]
    fn insert(
        &mut self,
        id: u32,
        transfer: TransferKind,
        buffer: Buffer,
        is_background: bool,
        outcome: Outcome<Envelope>,
    ) -> &mut ActiveTransfer {
        let _hold = buffer.span.as_ref().map(|span| span.storage.hold(transfer.access()));
        let (send, receive) = Default::default();
        self.background += usize::from(is_background);
        self.open.entry(id).or_insert(ActiveTransfer {
            transfer,
            buffer,
            is_background,
            send,
            receive,
            outcome,
            _hold,
        })
    }

    fn queue(&mut self, peer: usize, outgoing: OutgoingPayload) {
        self.outgoing.entry(peer).or_default().push_back(outgoing);
    }

    /// Lets go of an operation's buffer, and only then tells of its end.
    #[inline]
    fn finish(&mut self, channels: &mut Channels, id: u32, result: Result<Envelope>) {
        let Some(open) = self.open.remove(&id) else { return };
        self.accesses.retain(|&(owner, _)| owner != id);
        self.background -= usize::from(open.is_background);
        if let Some(peer) = open.transfer.peer() {
            if !self.outgoing.is_empty() {
                self.purge(peer, PayloadOwner::Transfer(id));
            }
            if open.send.eager_bytes > 0 {
                *self.eager_bytes.entry(peer).or_default() -= open.send.eager_bytes;
            }
            if let Some(neighbour) = channels.mailboxes.get(peer).filter(|_| open.send.claim != 0) {
                neighbour.free_claim(open.send.claim);
            }
        }
        if !super::team::is_collective(open.transfer.context()) {
            self.last = Some((channels.events, open.summary()));
        }
        let ActiveTransfer { outcome, buffer, send, _hold, .. } = open;
        drop((send, buffer, _hold));
        let _ = outcome.set(result);
    }

    fn purge(&mut self, peer: usize, owner: PayloadOwner) -> Vec<OutgoingPayload> {
        let Some(queue) = self.outgoing.get_mut(&peer) else { return Vec::new() };
        let (purged, kept): (Vec<_>, Vec<_>) = queue.drain(..).partition(|outgoing| outgoing.owner == owner);
        queue.extend(kept);
        purged
    }

    /// Ends an operation with `cause`, and all use of its buffer. A receive's message is left for the next one.
    pub fn forget(&mut self, channels: &mut Channels, id: u32, cause: Error) -> Result<()> {
        let Some(open) = self.open.get(&id) else { return Ok(()) };
        let forgotten = match open.transfer {
            TransferKind::Send { context, peer, tag } => {
                self.forget_send(channels, id, MatchKey { context, peer, tag }, cause)
            }
            TransferKind::Receive { filter, .. } => self.forget_receive(channels, id, &filter, cause),
            TransferKind::Put { target, .. } | TransferKind::Get { target } => {
                self.forget_access(channels, id, target, cause)
            }
        };
        channels.wake_waiters();
        forgotten
    }

    /// Acts on a frame that is not a collective's step.
    #[inline]
    pub fn accept(&mut self, channels: &mut Channels, peer: usize, mut arrival: Arrival) -> Result<()> {
        let header = arrival.header;
        match header.kind() {
            Some(FrameKind::Offer | FrameKind::Eager | FrameKind::Exposed) => {
                self.hear_offer(channels, peer, arrival)?
            }
            Some(FrameKind::Withdraw | FrameKind::Misfit) => self.hear_withdrawal(channels, peer, &header)?,
            Some(kind @ (FrameKind::Put | FrameKind::Seal | FrameKind::Fetch)) => {
                self.serve(channels, peer, kind, &header, arrival.payload())?
            }
            Some(kind) => self.hear_answer(channels, peer, kind, &header, arrival.payload())?,
            None => bail!(Format, "rank {peer} sent a malformed frame"),
        }
        channels.free(peer, &header)
    }

    /// A frame about an operation of ours, which may have been forgotten since.
    #[inline]
    fn hear_answer(
        &mut self,
        channels: &mut Channels,
        peer: usize,
        kind: FrameKind,
        header: &Header,
        payload: Bytes,
    ) -> Result<()> {
        let is_with_peer = |open: &&ActiveTransfer| {
            open.receive.key.map(|key| key.peer).or(open.transfer.peer()) == Some(peer)
        };
        match self.open.get(&header.id).filter(is_with_peer).map(|open| open.transfer) {
            Some(TransferKind::Send { tag, .. }) => self.answer_to_send(channels, peer, tag, kind, header),
            Some(TransferKind::Receive { .. }) => {
                self.answer_to_receive(channels, peer, kind, header, payload)
            }
            _ => self.answer_to_access(channels, peer, kind, header, payload),
        }
    }

    /// Sends what there are slots for, and notes which accesses have ended.
    #[inline]
    pub fn pump(&mut self, channels: &mut Channels) -> Result<()> {
        if !self.accesses.is_empty() {
            self.poll_accesses(channels)?;
        }
        if self.outgoing.is_empty() { Ok(()) } else { self.pump_queues(channels) }
    }

    fn poll_accesses(&mut self, channels: &mut Channels) -> Result<()> {
        // Polling the network has done the endpoint's work already.
        let (mut ended, mut works) = (Vec::new(), channels.network.is_none());
        self.accesses.retain(|(id, access)| {
            access.poll(std::mem::take(&mut works)).map(|result| ended.push((*id, result))).is_none()
        });
        for (id, result) in ended {
            channels.events += 1;
            // Frames can still carry the data, and tell if the peer has taken its memory back.
            let has_worked = result.inspect_err(|cause| log::info!("data goes in frames: {cause}")).is_ok();
            match self.open.get(&id).map(|open| open.transfer) {
                Some(TransferKind::Receive { .. }) => self.end_read(channels, id, has_worked)?,
                Some(TransferKind::Put { target, .. } | TransferKind::Get { target }) => {
                    self.end_access(channels, id, target, has_worked)?
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn pump_queues(&mut self, channels: &mut Channels) -> Result<()> {
        /// The receiver copies one piece out while the sender copies the next in.
        const PIECE: usize = 128 << 10;
        for (&peer, queue) in &mut self.outgoing {
            while let Some(next) = queue.front_mut() {
                let room = channels.max_payload(peer);
                let piece = next.rest.clipped(0, if next.rest.on_gpu() { room } else { room.min(PIECE) });
                if piece.len() > 0 {
                    if !channels.try_send(peer, next.header, Ring::Message, piece)? {
                        break;
                    }
                    next.header.position += piece.len() as u64;
                    next.rest = next.rest.clipped(piece.len(), usize::MAX);
                    continue;
                }
                next.seal.map_or(Ok(()), |seal| channels.tell(peer, seal))?;
                queue.pop_front();
            }
        }
        self.outgoing.retain(|_, queue| !queue.is_empty());
        Ok(())
    }
}

/// The `len` bytes of `whole` that a peer's frame names.
#[inline]
fn within(whole: Bytes, header: &Header, len: usize, peer: usize) -> Result<Bytes> {
    let part = whole.clipped(header.position as usize, len);
    ensure!(part.len() == len, Format, "rank {peer} reached past the end of a buffer");
    Ok(part)
}

#[cold]
fn out_of_turn(peer: usize) -> Error {
    error!(Format, "rank {peer} sent a frame out of turn")
}
