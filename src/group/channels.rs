//! Frames to and from any rank, with flow control: which slots are free, and whose turn each frame is.

use std::collections::VecDeque;

use super::buffer::{BlockingCopier, Buffer, Bytes};
use super::frame::{Arrival, DEPTH, FrameKind, Header, INLINE, Inline, OwnedFrame, Payload, Ring};
use super::local::Mailboxes;
use super::network::{FrameTransport, MAX_PAYLOAD, OneSided, Packets, RemoteAccess};
use crate::error::{Error, Result, error};
use crate::transfer::Direction;

/// Counts of payloads, modulo [`WRAP`].
#[derive(Clone, Copy, Default)]
struct PayloadCounts {
    sent: u8,
    /// Of those sent, the ones that the peer has freed.
    returned: u8,
    freed: u8,
    /// The count of those freed that the peer knows.
    reported: u8,
}

const WRAP: u8 = 16;

fn distance(later: u8, earlier: u8) -> usize {
    (later.wrapping_sub(earlier) % WRAP) as usize
}

#[derive(Default)]
struct PeerChannels {
    rings: [PayloadCounts; 3],
    steps: VecDeque<Arrival>,
    traffic: Traffic,
}

/// What a rank has sent.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub bytes_sent: u64,
    pub messages_sent: u64,
}

/// What a look for the next frame has found.
pub enum NextFrame {
    Nothing,
    /// A step, which now waits for its collective, or only credit.
    Sorted,
    PointToPoint(usize, Arrival),
}

pub struct Channels {
    pub mailboxes: Mailboxes,
    /// To the ranks that have no mailbox here.
    pub network: Option<Box<dyn FrameTransport>>,
    pub one_sided: Option<OneSided>,
    pub copier: BlockingCopier,
    /// Grows whenever a frame comes or goes.
    pub events: u64,
    /// What has been copied into frames in host memory.
    pub bytes_staged: u64,
    rank: usize,
    peers: Vec<PeerChannels>,
    /// From the network, and from this rank itself.
    packets: Packets,
}

impl Channels {
    pub fn new(mailboxes: Mailboxes, copier: BlockingCopier, rank: usize, size: usize) -> Self {
        Self {
            mailboxes,
            network: None,
            one_sided: None,
            copier,
            events: 0,
            bytes_staged: 0,
            rank,
            peers: (0..size).map(|_| PeerChannels::default()).collect(),
            packets: Packets::new(),
        }
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    #[inline]
    pub fn traffic(&mut self, peer: usize) -> &mut Traffic {
        &mut self.peers[peer].traffic
    }

    /// The largest payload in host memory.
    #[inline]
    pub fn max_payload(&self, peer: usize) -> usize {
        if self.mailboxes.has(peer) { self.mailboxes.layout.slot_size(Ring::Message) } else { MAX_PAYLOAD }
    }

    /// Sends `payload`, which fits a slot of `ring`. False means that no slot is free yet.
    #[inline]
    pub fn try_send(&mut self, peer: usize, mut header: Header, ring: Ring, payload: Bytes) -> Result<bool> {
        let (state, len) = (&mut self.peers[peer], payload.len());
        let (mut number, needs_slot) = (0, len > INLINE || (len > 0 && ring.on_gpu()));
        if needs_slot {
            let counts = &mut state.rings[ring as usize];
            if distance(counts.sent, counts.returned) >= DEPTH {
                return Ok(false);
            }
            (number, header.ring) = (counts.sent as usize, ring as u8 + 1);
            counts.sent = counts.sent.wrapping_add(1);
        }
        header.len = len as u32;
        for (ring, counts) in state.rings.iter_mut().enumerate() {
            counts.reported = counts.freed;
            header.freed |= u16::from(counts.freed % WRAP) << (4 * ring);
        }
        self.events += 1;
        if peer != self.rank {
            state.traffic.messages_sent += 1;
            state.traffic.bytes_sent += len as u64;
            self.bytes_staged += if ring.on_gpu() { 0 } else { len as u64 };
        }
        let Some(neighbour) = self.mailboxes.get(peer) else {
            return self.send_packet(peer, &header, payload).map(|()| true);
        };
        let mut inline = Inline::default();
        let room = if needs_slot {
            neighbour.slot(ring, number)
        } else {
            // SAFETY: the words stay here.
            unsafe { Bytes::of_words(&mut inline) }
        };
        self.copier.copy(payload, room.part(0..len))?;
        self.mailboxes.send(peer, &header, &inline);
        Ok(true)
    }

    fn send_packet(&mut self, peer: usize, header: &Header, payload: Bytes) -> Result<()> {
        let mut packet = OwnedFrame::new(header);
        self.copier.copy(payload, packet.payload())?;
        if peer != self.rank {
            let network =
                self.network.as_mut().ok_or_else(|| error!(WrongState, "the group has been destroyed"))?;
            return network.send(peer, packet);
        }
        self.packets.push_back((peer, packet));
        self.wake_waiters();
        Ok(())
    }

    /// For what another thread of this rank may be asleep on, and no neighbour rings for.
    pub fn wake_waiters(&self) {
        self.mailboxes.doorbell.iter().for_each(|doorbell| doorbell.ring());
    }

    /// Sends a frame with no payload, for which there is always room.
    #[inline]
    pub fn tell(&mut self, peer: usize, header: Header) -> Result<()> {
        self.try_send(peer, header, Ring::Message, Bytes::EMPTY).map(drop)
    }

    /// [`Channels::tell`] with two words as the payload.
    pub fn tell_words(&mut self, peer: usize, header: Header, mut words: [u64; 2]) -> Result<()> {
        // SAFETY: the words outlive the send.
        self.try_send(peer, header, Ring::Message, unsafe { Bytes::of_words(&mut words) }).map(drop)
    }

    /// Frees the slot of the frame with that header. Every frame returns slots, so few need one of their own.
    #[inline]
    pub fn free(&mut self, peer: usize, header: &Header) -> Result<()> {
        let Some(ring) = header.ring() else { return Ok(()) };
        let counts = &mut self.peers[peer].rings[ring as usize];
        counts.freed = counts.freed.wrapping_add(1);
        if distance(counts.freed, counts.reported) < DEPTH / 2 {
            return Ok(());
        }
        self.tell(peer, Header::new(FrameKind::Credit, 0))
    }

    /// Moves a payload out of its slot, which can then be freed.
    pub fn keep(&self, arrival: &mut Arrival) -> Result<()> {
        if let Payload::Slot(bytes) = arrival.payload {
            let mut packet = OwnedFrame::new(&arrival.header);
            self.copier.copy(bytes, packet.payload())?;
            arrival.payload = Payload::Heap(packet);
        }
        Ok(())
    }

    #[inline]
    pub fn poll(&mut self) -> Result<()> {
        self.mailboxes.flush();
        self.network.as_mut().map_or(Ok(()), |network| network.poll(&mut self.packets))
    }

    #[inline]
    pub fn next(&mut self) -> Result<NextFrame> {
        let (peer, arrival) = match self.packets.pop_front() {
            Some((peer, packet)) => (peer, Arrival::of_packet(packet)),
            None => match self.mailboxes.receive()? {
                Some(found) => found,
                None => return Ok(NextFrame::Nothing),
            },
        };
        self.events += 1;
        let state = &mut self.peers[peer];
        for (ring, counts) in state.rings.iter_mut().enumerate() {
            counts.returned = (arrival.header.freed >> (4 * ring)) as u8;
        }
        match arrival.header.kind() {
            Some(FrameKind::Credit) => {}
            Some(FrameKind::Step) => state.steps.push_back(arrival),
            _ => return Ok(NextFrame::PointToPoint(peer, arrival)),
        }
        Ok(NextFrame::Sorted)
    }

    #[inline]
    pub fn next_step(&mut self, peer: usize) -> Option<Arrival> {
        self.peers[peer].steps.pop_front()
    }

    pub fn put_step_back(&mut self, peer: usize, step: Arrival) {
        self.peers[peer].steps.push_front(step);
    }

    /// Whether something for `peer`, or for anyone, would stall if we stopped polling.
    #[inline]
    pub fn is_busy(&self, peer: Option<usize>) -> bool {
        self.mailboxes.is_busy(peer) || self.network.as_ref().is_some_and(|network| network.is_busy(peer))
    }

    /// Why nothing more will come from `peer`.
    #[inline]
    pub fn fault(&self, peer: usize) -> Option<&Error> {
        self.network.as_ref()?.fault(peer).filter(|_| self.packets.is_empty() && !self.mailboxes.has(peer))
    }

    /// Whether all that was sent to `peer` would arrive if this rank left now. It may wait briefly.
    pub fn flush(&mut self, peer: usize) -> bool {
        !self.mailboxes.is_busy(Some(peer)) && self.network.as_mut().is_none_or(|network| network.flush(peer))
    }

    /// Starts a read or a write of what `peer` has exposed, if that can be done.
    pub fn access(
        &mut self,
        peer: usize,
        place: [u64; 2],
        buffer: &Buffer,
        direction: Direction,
        is_duplex: bool,
    ) -> Option<RemoteAccess> {
        self.one_sided.as_mut()?.start((peer, self.mailboxes.has(peer)), place, buffer, direction, is_duplex)
    }

    /// Drops the connections.
    pub fn close(&mut self) {
        self.peers.iter_mut().for_each(|peer| peer.steps.clear());
        (self.mailboxes, self.one_sided, self.network) = (Mailboxes::none(self.peers.len()), None, None);
    }
}
