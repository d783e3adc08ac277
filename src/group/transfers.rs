//! Tagged messages, puts and gets: state that advances whenever any thread polls.
//!
//! Data flows only once its destination is known, so it never has to be kept, and a slot is freed
//! as soon as it arrives.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;

use super::buffer::{Buffer, Bytes};
use super::channels::{Arrival, Channels};
use super::wire::{Header, Kind, Ring};
use crate::device::{Access, Hold};
use crate::dtype::DType;
use crate::error::{Error, Result, bail, ensure, error};

/// Set once, when an operation ends.
pub type Outcome = Arc<OnceLock<Result<()>>>;

/// How many notifications a window keeps, and how many transfers may be open.
const MOST: usize = 1 << 16;

#[derive(Clone, Copy)]
pub enum Transfer {
    Send { tag: u64 },
    Receive { tag: u64 },
    Put { window: u32, offset: usize, notification: Option<u64> },
    Get { window: u32, offset: usize },
}

impl Transfer {
    /// What it does to this rank's buffer.
    pub fn access(self) -> Access {
        if matches!(self, Self::Send { .. } | Self::Put { .. }) { Access::Read } else { Access::Write }
    }
}

struct Open {
    transfer: Transfer,
    peer: usize,
    bytes: Bytes,
    dtype: DType,
    arrived: usize,
    /// The id of the send that a receive has met, or of the receive that a send has.
    partner: Option<u32>,
    outcome: Outcome,
    /// Keeps an exchange from moving the buffer meanwhile.
    hold: Option<Hold>,
}

impl Open {
    /// Lets go of the buffer before anyone can learn of the end.
    fn end(self, result: Result<()>) {
        drop(self.hold);
        let _ = self.outcome.set(result);
    }
}

/// Whose memory an [`Outgoing`] reads.
#[derive(Clone, Copy, PartialEq)]
enum Owner {
    Transfer(u32),
    Window(u32),
}

/// Bytes that wait for slots. `header.position` advances with them.
struct Outgoing {
    owner: Owner,
    header: Header,
    rest: Bytes,
    /// Follows the bytes.
    seal: Option<Header>,
}

struct Window {
    bytes: Bytes,
    notifications: VecDeque<(usize, u64)>,
}

#[derive(Default)]
pub struct Transfers {
    last_id: u32,
    open: FxHashMap<u32, Open>,
    /// By peer and tag, oldest first: receives with no send yet, and sends with no receive.
    posted: FxHashMap<(usize, u64), VecDeque<u32>>,
    offers: FxHashMap<(usize, u64), VecDeque<Header>>,
    /// By peer. None is empty.
    outgoing: FxHashMap<usize, VecDeque<Outgoing>>,
    windows: FxHashMap<u32, Window>,
}

/// Changes one queue of a map that keeps no empty ones.
fn with_queue<T, R>(
    queues: &mut FxHashMap<(usize, u64), VecDeque<T>>,
    key: (usize, u64),
    change: impl FnOnce(&mut VecDeque<T>) -> R,
) -> R {
    let queue = queues.entry(key).or_default();
    let result = change(queue);
    if queue.is_empty() {
        queues.remove(&key);
    }
    result
}

fn misfit(tag: u64, [sender, receiver]: [(usize, u64, u32); 2]) -> Error {
    let describe = |(_, len, dtype): (usize, u64, u32)| {
        let dtype = DType::ALL.get(dtype as usize).copied().unwrap_or(DType::U8);
        format!("{} {dtype}", len / dtype.size() as u64)
    };
    let (sent, expected) = (describe(sender), describe(receiver));
    error!(
        Mismatch,
        "rank {} sends {sent} with tag {tag}, but rank {} receives {expected}", sender.0, receiver.0
    )
}

impl Transfers {
    /// Whether polling could make progress that somebody waits for.
    pub fn is_active(&self) -> bool {
        !(self.open.is_empty() && self.windows.is_empty())
    }

    /// Starts a transfer, and gives its id. `buffer` stays valid until it ends or is forgotten.
    pub fn start(
        &mut self,
        channels: &mut Channels,
        transfer: Transfer,
        peer: usize,
        buffer: &Buffer,
        outcome: Outcome,
    ) -> Result<u32> {
        ensure!(self.open.len() < MOST, QueueFull, "{MOST} transfers are under way; wait for some first");
        let mut ids = (1..).map(|step| self.last_id.wrapping_add(step));
        let id = ids.find(|id| !self.open.contains_key(id)).expect("fewer transfers than ids");
        let Buffer { bytes, dtype, .. } = *buffer;
        self.last_id = id;
        let hold = buffer.span.as_ref().map(|span| span.storage.hold(transfer.access()));
        self.open.insert(id, Open { transfer, peer, bytes, dtype, arrived: 0, partner: None, outcome, hold });
        let header =
            |kind, other, position, amount| Header { other, position, amount, ..Header::new(kind, id) };
        let len = bytes.len() as u64;
        let started = match transfer {
            Transfer::Send { tag } => channels.tell(peer, header(Kind::Offer, dtype as u32, tag, len)),
            Transfer::Receive { tag } => self.post(channels, id, (peer, tag), VecDeque::push_back),
            Transfer::Put { window, offset, notification } => {
                let seal =
                    header(Kind::Seal, window, notification.unwrap_or(0), notification.is_some().into());
                let header = header(Kind::Put, window, offset as u64, 0);
                self.queue(
                    peer,
                    Outgoing { owner: Owner::Transfer(id), header, rest: bytes, seal: Some(seal) },
                );
                Ok(())
            }
            Transfer::Get { .. } if len == 0 => {
                self.finish(id, Ok(()));
                Ok(())
            }
            Transfer::Get { window, offset } => {
                channels.tell(peer, header(Kind::Fetch, window, offset as u64, len))
            }
        };
        started.map(|()| id).inspect_err(|_| drop(self.forget(channels, id)))
    }

    fn queue(&mut self, peer: usize, outgoing: Outgoing) {
        self.outgoing.entry(peer).or_default().push_back(outgoing);
    }

    fn finish(&mut self, id: u32, result: Result<()>) {
        if let Some(open) = self.open.remove(&id) {
            self.purge(open.peer, Owner::Transfer(id));
            open.end(result);
        }
    }

    fn purge(&mut self, peer: usize, owner: Owner) -> Vec<Outgoing> {
        let Some(queue) = self.outgoing.get_mut(&peer) else { return Vec::new() };
        let (purged, kept): (Vec<_>, Vec<_>) = queue.drain(..).partition(|outgoing| outgoing.owner == owner);
        queue.extend(kept);
        purged
    }

    /// Ends all use of a transfer's buffer.
    pub fn forget(&mut self, channels: &mut Channels, id: u32) -> Result<()> {
        let Some(&Open { transfer, peer, .. }) = self.open.get(&id) else { return Ok(()) };
        self.finish(id, Err(error!(WrongState, "the transfer was cancelled")));
        match transfer {
            Transfer::Send { tag } => {
                channels.tell(peer, Header { position: tag, ..Header::new(Kind::Withdraw, id) })
            }
            Transfer::Receive { tag } => {
                with_queue(&mut self.posted, (peer, tag), |posted| posted.retain(|&other| other != id));
                Ok(())
            }
            Transfer::Put { .. } | Transfer::Get { .. } => Ok(()),
        }
    }

    /// Takes back a send or receive that has not been matched, and says whether it did.
    pub fn cancel(&mut self, channels: &mut Channels, id: u32) -> Result<bool> {
        let is_unmatched = self.open.get(&id).is_some_and(|open| {
            matches!(open.transfer, Transfer::Send { .. } | Transfer::Receive { .. })
                && open.partner.is_none()
        });
        if is_unmatched { self.forget(channels, id).map(|()| true) } else { Ok(false) }
    }

    /// Matches the receive `id` with the oldest send of `key`, or lets it wait for one.
    fn post(
        &mut self,
        channels: &mut Channels,
        id: u32,
        key: (usize, u64),
        enqueue: fn(&mut VecDeque<u32>, u32),
    ) -> Result<()> {
        match with_queue(&mut self.offers, key, VecDeque::pop_front) {
            Some(offer) => self.pair(channels, id, &offer),
            None => {
                with_queue(&mut self.posted, key, |posted| enqueue(posted, id));
                Ok(())
            }
        }
    }

    /// A receive that had met the send waits for the next one, unless bytes have come or that would break the order.
    fn withdraw(&mut self, channels: &mut Channels, key: (usize, u64), send: u32) -> Result<()> {
        with_queue(&mut self.offers, key, |offers| offers.retain(|offer| offer.id != send));
        let mut receives = self.open.iter().filter(|(_, open)| {
            matches!(open.transfer, Transfer::Receive { tag } if (open.peer, tag) == key)
                && open.partner.is_some()
        });
        let Some((&id, met)) = receives.clone().find(|(_, open)| open.partner == Some(send)) else {
            return Ok(());
        };
        if met.arrived > 0 || receives.any(|(other, _)| other.wrapping_sub(id).cast_signed() > 0) {
            self.finish(id, Err(error!(WrongState, "rank {} cancelled its send", key.0)));
            return Ok(());
        }
        self.open.entry(id).and_modify(|open| open.partner = None);
        self.post(channels, id, key, VecDeque::push_front)
    }

    /// Matches the receive `id` with a send.
    fn pair(&mut self, channels: &mut Channels, id: u32, offer: &Header) -> Result<()> {
        let open = self.open.get_mut(&id).expect("a posted receive is open");
        let (peer, len, dtype) = (open.peer, open.bytes.len() as u64, open.dtype as u32);
        open.partner = Some(offer.id);
        if (offer.amount, offer.other) != (len, dtype) {
            let sides = [(peer, offer.amount, offer.other), (channels.rank(), len, dtype)];
            self.finish(id, Err(misfit(offer.position, sides)));
            return channels
                .tell(peer, Header { other: dtype, amount: len, ..Header::new(Kind::Misfit, offer.id) });
        }
        channels.tell(peer, Header { other: id, ..Header::new(Kind::Accept, offer.id) })
    }

    pub fn open_window(&mut self, id: u32, bytes: Bytes) {
        self.windows.insert(id, Window { bytes, notifications: VecDeque::new() });
    }

    /// Ends all use of a window's memory.
    pub fn close_window(&mut self, channels: &mut Channels, id: u32) -> Result<()> {
        self.windows.remove(&id);
        let peers: Vec<_> = self.outgoing.keys().copied().collect();
        let gets: Vec<_> =
            peers.into_iter().map(|peer| (peer, self.purge(peer, Owner::Window(id)))).collect();
        gets.iter().try_for_each(|(peer, gets)| {
            gets.iter().try_for_each(|get| channels.tell(*peer, Header::new(Kind::NoWindow, get.header.id)))
        })
    }

    pub fn next_notification(&mut self, window: u32) -> Option<(usize, u64)> {
        self.windows.get_mut(&window)?.notifications.pop_front()
    }

    /// Acts on a frame that is not part of a collective.
    pub fn accept(&mut self, channels: &mut Channels, peer: usize, mut arrival: Arrival) -> Result<()> {
        let (header, payload) = (*arrival.header(), arrival.payload());
        match header.kind() {
            Some(Kind::Offer) => {
                match with_queue(&mut self.posted, (peer, header.position), VecDeque::pop_front) {
                    Some(id) => self.pair(channels, id, &header)?,
                    None => with_queue(&mut self.offers, (peer, header.position), |offers| {
                        offers.push_back(header)
                    }),
                }
            }
            Some(Kind::Withdraw) => self.withdraw(channels, (peer, header.position), header.id)?,
            Some(kind @ (Kind::Put | Kind::Seal | Kind::Fetch)) => {
                self.serve(channels, peer, kind, &header, payload)?
            }
            Some(kind) => self.hear_answer(channels, peer, kind, &header, payload)?,
            None => bail!(Format, "rank {peer} sent a malformed frame"),
        }
        channels.free(peer, &arrival)
    }

    /// The target's side of a put or get.
    fn serve(
        &mut self,
        channels: &mut Channels,
        peer: usize,
        kind: Kind,
        header: &Header,
        payload: Bytes,
    ) -> Result<()> {
        let Some(window) = self.windows.get_mut(&header.other) else {
            return if kind == Kind::Put {
                Ok(())
            } else {
                channels.tell(peer, Header::new(Kind::NoWindow, header.id))
            };
        };
        match kind {
            Kind::Put => channels.copier.copy(payload, within(window.bytes, header, payload.len(), peer)?),
            Kind::Fetch => {
                let rest = within(window.bytes, header, header.amount as usize, peer)?;
                let (owner, header) = (Owner::Window(header.other), Header::new(Kind::Data, header.id));
                self.queue(peer, Outgoing { owner, header, rest, seal: None });
                Ok(())
            }
            _ if header.amount == 0 => channels.tell(peer, Header::new(Kind::Done, header.id)),
            _ if window.notifications.len() == MOST => {
                channels.tell(peer, Header::new(Kind::NoRoom, header.id))
            }
            _ => {
                window.notifications.push_back((peer, header.position));
                channels.tell(peer, Header::new(Kind::Done, header.id))
            }
        }
    }

    /// A frame about a transfer of ours, which may have been forgotten since.
    fn hear_answer(
        &mut self,
        channels: &mut Channels,
        peer: usize,
        kind: Kind,
        header: &Header,
        payload: Bytes,
    ) -> Result<()> {
        let id = header.id;
        let Some(open) = self.open.get_mut(&id).filter(|open| open.peer == peer) else { return Ok(()) };
        match (kind, open.transfer) {
            (Kind::Accept, Transfer::Send { .. }) => {
                let (header, rest) = (Header::new(Kind::Data, header.other), open.bytes);
                open.partner = Some(header.id);
                if rest.len() == 0 {
                    channels.tell(peer, header)?;
                }
                self.queue(peer, Outgoing { owner: Owner::Transfer(id), header, rest, seal: None });
            }
            (Kind::Misfit, Transfer::Send { tag }) => {
                let own = (channels.rank(), open.bytes.len() as u64, open.dtype as u32);
                self.finish(id, Err(misfit(tag, [own, (peer, header.amount, header.other)])));
            }
            (Kind::Data, Transfer::Receive { .. } | Transfer::Get { .. }) => {
                channels.copier.copy(payload, within(open.bytes, header, payload.len(), peer)?)?;
                open.arrived += payload.len();
                if open.arrived >= open.bytes.len() {
                    self.finish(id, Ok(()));
                }
            }
            (Kind::Done, Transfer::Put { .. }) => self.finish(id, Ok(())),
            (Kind::NoWindow, _) => {
                self.finish(id, Err(error!(WrongState, "rank {peer} has destroyed its window")))
            }
            (Kind::NoRoom, _) => self.finish(
                id,
                Err(error!(
                    QueueFull,
                    "the data arrived, but rank {peer} has {MOST} notifications that it has not taken"
                )),
            ),
            _ => bail!(Format, "rank {peer} sent a frame out of turn"),
        }
        Ok(())
    }

    /// Sends what there are slots for.
    #[inline]
    pub fn pump(&mut self, channels: &mut Channels) -> Result<()> {
        if self.outgoing.is_empty() { Ok(()) } else { self.pump_queues(channels) }
    }

    fn pump_queues(&mut self, channels: &mut Channels) -> Result<()> {
        for (&peer, queue) in &mut self.outgoing {
            while let Some(next) = queue.front_mut() {
                let has_gpu_ring =
                    peer != channels.rank() && channels.inbox.geometry.slot_size(Ring::GpuTransfer) > 0;
                let ring =
                    if next.rest.on_gpu() && has_gpu_ring { Ring::GpuTransfer } else { Ring::Transfer };
                let piece = next.rest.clipped(0, channels.inbox.geometry.slot_size(ring));
                if piece.len() > 0 {
                    if !channels.try_send(peer, next.header, ring, piece)? {
                        break;
                    }
                    next.header.position += piece.len() as u64;
                    next.rest = next.rest.clipped(piece.len(), usize::MAX);
                    continue;
                }
                match (next.seal, next.owner) {
                    (Some(seal), _) => channels.tell(peer, seal)?,
                    // The sender may stop polling once its send has ended.
                    (None, Owner::Transfer(_)) if channels.wire.is_busy(Some(peer)) => break,
                    (None, Owner::Transfer(id)) => {
                        self.open.remove(&id).into_iter().for_each(|open| open.end(Ok(())))
                    }
                    (None, Owner::Window(_)) => {}
                }
                queue.pop_front();
            }
        }
        self.outgoing.retain(|_, queue| !queue.is_empty());
        Ok(())
    }
}

/// The `len` bytes of `whole` that a peer's frame names.
fn within(whole: Bytes, header: &Header, len: usize, peer: usize) -> Result<Bytes> {
    let part = whole.clipped(header.position as usize, len);
    ensure!(part.len() == len, Format, "rank {peer} reached past the end of a buffer");
    Ok(part)
}
