//! Tagged messages. Each starts with an offer, and ends with the receiver's word that it has all.
//!
//! A small message travels in its offer. A large one moves only once its receive is known: the receiver reads it
//! from the sender's memory where it can, and gets it in frames otherwise.

use super::matching::{Filter, MatchKey};
use super::{
    Envelope, OutgoingPayload, PayloadOwner, PointToPoint, TransferKind, cancelled, out_of_turn, within,
};
use crate::device::Access;
use crate::dtype::DType;
use crate::error::{Error, Result, error};
use crate::group::buffer::{Buffer, Bytes};
use crate::group::channels::Channels;
use crate::group::frame::{Arrival, FrameKind, Header, Ring};
use crate::group::local::Neighbour;
use crate::group::team::is_collective;
use crate::transfer::Direction;

const MAX_EAGER: usize = 64 << 10;
/// What a peer may have to keep of our messages before it has their receives.
const MAX_EAGER_BYTES: usize = 4 * MAX_EAGER;

/// Beside the type in an offer: its values leave a gradient history behind.
const HAS_HISTORY: u32 = 1 << 31;

/// A buffer's bytes and type, as frames give them.
type SizeAndType = (u64, u32);

#[inline]
pub(super) fn extent(buffer: &Buffer) -> SizeAndType {
    (buffer.bytes.len() as u64, buffer.dtype as u32)
}

#[inline]
pub(super) fn offer_header(kind: FrameKind, id: u32, key: MatchKey, buffer: &Buffer) -> Header {
    let (amount, dtype) = extent(buffer);
    let other = dtype | if buffer.sends_history() { HAS_HISTORY } else { 0 };
    Header { other, position: key.tag, amount, context: key.context, ..Header::new(kind, id) }
}

#[inline]
fn offered(header: &Header) -> SizeAndType {
    (header.amount, header.other & !HAS_HISTORY)
}

#[cold]
fn misfit(
    tag: u64,
    (sender, sent): (usize, SizeAndType),
    (receiver, expected): (usize, SizeAndType),
) -> Error {
    let [sent, expected] = [sent, expected].map(|(len, dtype)| {
        let dtype = DType::ALL.get(dtype as usize).copied().unwrap_or(DType::U8);
        format!("{} {dtype}", len / dtype.size() as u64)
    });
    error!(Mismatch, "rank {sender} sends {sent} with tag {tag}, but rank {receiver} receives {expected}")
}

#[inline]
fn max_eager(channels: &Channels, peer: usize, buffer: &Buffer) -> usize {
    let is_far = !channels.mailboxes.has(peer) && peer != channels.rank();
    let one_sided = channels.one_sided.as_ref().filter(|_| is_far);
    one_sided.map_or(MAX_EAGER, |it| it.max_in_frames(buffer).min(MAX_EAGER)).min(channels.max_payload(peer))
}

/// The key and the offset by which `peer` can read `buffer`, if that beats frames.
fn expose(channels: &mut Channels, peer: usize, open: &mut super::ActiveTransfer) -> Option<[u64; 2]> {
    let is_neighbour = channels.mailboxes.has(peer);
    if open.send.exposure.is_none()
        && open.buffer.bytes.len() > max_eager(channels, peer, &open.buffer)
        && peer != channels.rank()
    {
        let one_sided =
            channels.one_sided.as_mut().filter(|one_sided| one_sided.pays(&open.buffer, is_neighbour))?;
        open.send.exposure = one_sided.expose(&open.buffer, Access::Read);
    }
    open.send.exposure.as_ref().map(|exposure| [exposure.key, exposure.offset])
}

/// The sender's side.
impl PointToPoint {
    #[inline]
    pub(super) fn offer(&mut self, channels: &mut Channels, id: u32, key: MatchKey) -> Result<()> {
        let open = self.open.get_mut(&id).expect("it has just been opened");
        let (peer, bytes, offer) =
            (key.peer, open.buffer.bytes, offer_header(FrameKind::Offer, id, key, &open.buffer));
        let header = |kind| Header { kind: kind as u8, ..offer };
        // Only a claim lets a send be taken back once its receiver is free to decide.
        if bytes.len() <= max_eager(channels, peer, &open.buffer) {
            let in_use = self.eager_bytes.entry(peer).or_default();
            if open.is_background {
                open.send.claim =
                    channels.mailboxes.get(peer).and_then(|neighbour| neighbour.new_claim()).unwrap_or(0);
            }
            let (eager, may_go) = (
                Header { claim: open.send.claim, ..header(FrameKind::Eager) },
                !open.is_background || open.send.claim != 0,
            );
            if may_go
                && *in_use + bytes.len() <= MAX_EAGER_BYTES
                && channels.try_send(peer, eager, Ring::Message, bytes)?
            {
                *in_use += bytes.len();
                (open.send.is_ready, open.send.eager_bytes) = (true, bytes.len());
                return Ok(());
            }
        } else if !open.is_background
            && let Some(place) = expose(channels, peer, open)
        {
            open.send.is_ready = true;
            return channels.tell_words(peer, header(FrameKind::Exposed), place);
        }
        channels.tell(peer, offer)
    }

    /// Keeps the receiver from taking an eager send, and says whether that was in time.
    fn reclaim(&self, channels: &mut Channels, id: u32, peer: usize) -> bool {
        let claim = self.open[&id].send.claim;
        claim != 0 && channels.mailboxes.get(peer).is_some_and(|neighbour| neighbour.take_own_claim(claim))
    }

    pub(super) fn forget_send(
        &mut self,
        channels: &mut Channels,
        id: u32,
        key: MatchKey,
        cause: Error,
    ) -> Result<()> {
        self.reclaim(channels, id, key.peer);
        self.finish(channels, id, Err(cause));
        channels.tell(
            key.peer,
            Header { position: key.tag, context: key.context, ..Header::new(FrameKind::Withdraw, id) },
        )
    }

    #[inline]
    pub(super) fn answer_to_send(
        &mut self,
        channels: &mut Channels,
        peer: usize,
        tag: u64,
        kind: FrameKind,
        header: &Header,
    ) -> Result<()> {
        let (id, open) = (header.id, self.open.get_mut(&header.id).expect("the caller has looked"));
        let (own, theirs) = (extent(&open.buffer), (header.amount, header.position as u32));
        match kind {
            FrameKind::Done => {
                if let Some(exposure) = &mut open.send.exposure {
                    exposure.is_finished = true;
                    channels.traffic(peer).bytes_sent += own.0;
                }
                self.finish(channels, id, Ok(Envelope::default()));
            }
            FrameKind::Refuse | FrameKind::Accept | FrameKind::AcceptFrames if own != theirs => {
                let context = open.transfer.context();
                self.finish(channels, id, Err(misfit(tag, (channels.rank(), own), (peer, theirs))));
                if kind != FrameKind::Refuse {
                    let misfit = Header {
                        other: header.other,
                        position: tag,
                        context,
                        ..Header::new(FrameKind::Misfit, id)
                    };
                    channels.tell(peer, misfit)?;
                }
            }
            FrameKind::Accept | FrameKind::AcceptFrames => {
                open.send.is_paired = true;
                if let Some([position, amount]) =
                    (kind == FrameKind::Accept).then(|| expose(channels, peer, open)).flatten()
                {
                    return channels.tell(
                        peer,
                        Header { position, amount, ..Header::new(FrameKind::Read, header.other) },
                    );
                }
                open.send.exposure = None;
                let (header, rest) = (Header::new(FrameKind::Data, header.other), open.buffer.bytes);
                if rest.len() == 0 {
                    channels.tell(peer, header)?;
                }
                self.queue(
                    peer,
                    OutgoingPayload { owner: PayloadOwner::Transfer(id), header, rest, seal: None },
                );
            }
            FrameKind::Release => {
                open.send.is_paired = false;
                self.purge(peer, PayloadOwner::Transfer(id));
            }
            _ => return Err(out_of_turn(peer)),
        }
        Ok(())
    }
}

/// The receiver's side.
impl PointToPoint {
    #[inline]
    pub(super) fn hear_offer(&mut self, channels: &mut Channels, peer: usize, offer: Arrival) -> Result<()> {
        let (header, key) =
            (offer.header, MatchKey { context: offer.header.context, peer, tag: offer.header.position });
        self.room.check(self.open.len() + self.matching.offer_count)?;
        self.matching.add_offer(key, offer);
        let paired = self.make_pairs(channels, Some(key));
        match (header.ring(), self.matching.newest_offer(&key)) {
            (Some(_), Some(unpaired)) => channels.keep(unpaired).and(paired),
            _ => paired,
        }
    }

    #[inline]
    pub(super) fn make_pairs(
        &mut self,
        channels: &mut Channels,
        mut changed: Option<MatchKey>,
    ) -> Result<()> {
        while let Some(key) = self.matching.make_pair(changed) {
            self.begin(channels, key)?;
            changed = changed.or(Some(key));
        }
        Ok(())
    }

    /// Lets a new pair's receive take its message, or ask for it.
    #[inline]
    fn begin(&mut self, channels: &mut Channels, key: MatchKey) -> Result<()> {
        let (id, offer) = self.matching.pair(&key).expect("it has just been made");
        let (header, open) = (offer.header, self.open.get_mut(&id).expect("a receive that waits is open"));
        let is_lost = |neighbour: &mut Neighbour| !neighbour.take_its_claim(header.claim);
        if header.claim != 0 && channels.mailboxes.get(key.peer).is_none_or(is_lost) {
            self.matching.remove_offer(&key, header.id);
            return Ok(());
        }
        let (sent, mut own) = (offered(&header), extent(&open.buffer));
        if matches!(open.transfer, TransferKind::Receive { allows_shorter: true, .. }) && sent.1 == own.1 {
            own.0 = own.0.min(sent.0);
        }
        (open.receive.key, open.receive.len) = (Some(key), own.0 as usize);
        match header.kind() {
            Some(FrameKind::Offer) => self.ask(channels, key, FrameKind::Accept),
            _ if own != sent => {
                self.matching.remove_pair(&key);
                self.finish(channels, id, Err(misfit(key.tag, (key.peer, sent), (channels.rank(), own))));
                let refusal = Header {
                    position: own.1.into(),
                    amount: own.0,
                    ..Header::new(FrameKind::Refuse, header.id)
                };
                channels.tell(key.peer, refusal)
            }
            Some(FrameKind::Eager) if u64::from(header.len) == own.0 => {
                channels.copier.copy(offer.payload(), open.buffer.bytes.part(0..open.receive.len))?;
                self.deliver(channels, key)
            }
            _ => {
                let place = offer.words().ok_or_else(|| out_of_turn(key.peer))?;
                self.read(channels, key, place)
            }
        }
    }

    fn ask(&mut self, channels: &mut Channels, key: MatchKey, kind: FrameKind) -> Result<()> {
        let (id, offer) = self.matching.pair(&key).expect("only a pair asks");
        let open = &self.open[&id];
        let (position, amount) = (open.buffer.dtype as u64, open.receive.len as u64);
        channels.tell(key.peer, Header { other: id, position, amount, ..Header::new(kind, offer.header.id) })
    }

    fn read(&mut self, channels: &mut Channels, key: MatchKey, place: [u64; 2]) -> Result<()> {
        let (id, _) = self.matching.pair(&key).expect("only a pair reads");
        let open = self.open.get_mut(&id).expect("a receive that waits is open");
        let target = open.buffer.part(0..open.receive.len / open.buffer.dtype.size());
        open.receive.has_begun = true;
        match channels.access(key.peer, place, &target, Direction::Read, is_collective(key.context)) {
            Some(access) => self.accesses.push((id, access)),
            None => self.ask(channels, key, FrameKind::AcceptFrames)?,
        }
        Ok(())
    }

    pub(super) fn end_read(&mut self, channels: &mut Channels, id: u32, has_worked: bool) -> Result<()> {
        let key = self.open[&id].receive.key.expect("only a pair reads");
        if !has_worked {
            return self.ask(channels, key, FrameKind::AcceptFrames);
        }
        self.deliver(channels, key).and_then(|()| self.make_pairs(channels, Some(key)))
    }

    /// Ends the pair of `key`, whose message is whole.
    #[inline]
    fn deliver(&mut self, channels: &mut Channels, key: MatchKey) -> Result<()> {
        let (id, offer) = self.matching.pair(&key).expect("a receive with data has its send");
        let told = channels.tell(key.peer, Header::new(FrameKind::Done, offer.header.id));
        let open = &self.open[&id];
        let count = open.receive.len >> open.buffer.dtype.size().ilog2();
        if !is_collective(key.context) {
            open.buffer.note_history(open.receive.len, offer.header.other & HAS_HISTORY != 0);
        }
        self.matching.remove_pair(&key);
        self.finish(channels, id, Ok(Envelope { peer: key.peer, tag: key.tag, count }));
        told
    }

    pub(super) fn answer_to_receive(
        &mut self,
        channels: &mut Channels,
        peer: usize,
        kind: FrameKind,
        header: &Header,
        payload: Bytes,
    ) -> Result<()> {
        let open = self.open.get_mut(&header.id).expect("the caller has looked");
        match (kind, open.receive.key) {
            (FrameKind::Read, Some(key)) => self.read(channels, key, [header.position, header.amount]),
            (FrameKind::Data, Some(_)) => {
                let whole = open.buffer.bytes.part(0..open.receive.len);
                channels.copier.copy(payload, within(whole, header, payload.len(), peer)?)?;
                open.receive.arrived += payload.len();
                open.receive.has_begun = true;
                if open.receive.arrived < whole.len() {
                    Ok(())
                } else {
                    self.end_read(channels, header.id, true)
                }
            }
            _ => Err(out_of_turn(peer)),
        }
    }

    /// Drops a send that has ended without delivering. Its receive waits for the next, unless bytes have come
    /// or it is the one that did not fit.
    pub(super) fn hear_withdrawal(
        &mut self,
        channels: &mut Channels,
        peer: usize,
        header: &Header,
    ) -> Result<()> {
        let key = MatchKey { context: header.context, peer, tag: header.position };
        let mut failed = None;
        if let Some((id, offer)) = self.matching.pair(&key).filter(|(_, offer)| offer.header.id == header.id)
        {
            let open = self.open.get_mut(&id).expect("a receive that waits is open");
            open.receive.key = None;
            if header.kind() == Some(FrameKind::Misfit) && header.other == id {
                let sent = offered(&offer.header);
                failed = Some((id, misfit(key.tag, (peer, sent), (channels.rank(), extent(&open.buffer)))));
            } else if open.receive.has_begun {
                failed = Some((id, error!(WrongState, "rank {peer} broke off its send")));
            }
        }
        match failed {
            Some((id, cause)) => {
                self.matching.remove_pair(&key);
                self.finish(channels, id, Err(cause));
            }
            None => self.matching.remove_offer(&key, header.id),
        }
        self.make_pairs(channels, Some(key))
    }

    pub(super) fn forget_receive(
        &mut self,
        channels: &mut Channels,
        id: u32,
        filter: &Filter,
        cause: Error,
    ) -> Result<()> {
        // Its bytes may all be here. Its owner would then not ask for the message again.
        if self.accesses.iter().any(|(owner, access)| *owner == id && access.is_about_to_succeed()) {
            return self.end_read(channels, id, true);
        }
        let key = self.open[&id].receive.key;
        let send = key.and_then(|key| Some((key.peer, self.matching.pair(&key)?.1.header.id)));
        self.matching.remove_receive(id, filter, key);
        self.finish(channels, id, Err(cause));
        send.map_or(Ok(()), |(peer, send)| channels.tell(peer, Header::new(FrameKind::Release, send)))?;
        self.make_pairs(channels, key)
    }
}

impl PointToPoint {
    /// Whether a receive has asked for a send, and does not know yet if that was taken back first.
    pub fn is_undecided(&self, id: u32) -> bool {
        self.open.get(&id).is_some_and(|open| open.receive.key.is_some() && !open.receive.has_begun)
    }

    /// Takes back a send or receive none of whose data has been taken, and says whether it did.
    pub fn cancel(&mut self, channels: &mut Channels, id: u32) -> Result<bool> {
        let is_unmatched = self.open.get(&id).is_some_and(|open| match open.transfer {
            TransferKind::Send { peer, .. } if open.send.is_ready => self.reclaim(channels, id, peer),
            TransferKind::Send { .. } => !open.send.is_paired,
            TransferKind::Receive { .. } => !open.receive.has_begun,
            TransferKind::Put { .. } | TransferKind::Get { .. } => false,
        });
        if is_unmatched { self.forget(channels, id, cancelled()).map(|()| true) } else { Ok(false) }
    }
}
