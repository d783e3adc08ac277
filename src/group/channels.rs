//! Flow control over a wire: which slots are free, and whose turn each frame is.

use std::collections::VecDeque;

use super::buffer::{Bytes, Copier};
use super::wire::{Arrivals, DEPTH, Frame, Header, Kind, Ring, Slot, Slots, Wire};
use crate::error::{Result, ensure};

/// Counts of payloads, modulo [`WRAP`].
#[derive(Clone, Copy, Default)]
struct Counts {
    sent: u8,
    /// Of those sent, the ones that the peer has freed.
    returned: u8,
    received: u8,
    freed: u8,
    /// The count of those freed that the peer knows.
    reported: u8,
}

const WRAP: u8 = 16;

fn distance(later: u8, earlier: u8) -> usize {
    (later.wrapping_sub(earlier) % WRAP) as usize
}

#[derive(Default)]
struct Peer {
    rings: [Counts; 4],
    steps: VecDeque<Arrival>,
}

/// A frame, and the slot that it holds until it is freed.
pub struct Arrival {
    frame: Frame,
    slot: Option<(Ring, Bytes)>,
}

impl Arrival {
    pub fn header(&self) -> &Header {
        &self.frame.header
    }

    /// Valid until the arrival is moved or freed.
    pub fn payload(&mut self) -> Bytes {
        // SAFETY: as stated.
        self.slot.map_or_else(|| unsafe { self.frame.inline() }, |(_, bytes)| bytes)
    }

    pub fn holds_slot(&self) -> bool {
        self.slot.is_some()
    }
}

/// What a rank has done in its group.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub bytes_sent: u64,
    pub messages_sent: u64,
    pub steps: u64,
}

pub struct Channels {
    pub wire: Box<dyn Wire>,
    pub copier: Copier,
    pub inbox: Slots,
    pub traffic: Traffic,
    rank: usize,
    peers: Vec<Peer>,
    arrivals: Arrivals,
    frames_received: u64,
}

impl Channels {
    pub fn new(wire: Box<dyn Wire>, copier: Copier, inbox: Slots, rank: usize, size: usize) -> Self {
        let peers = (0..size).map(|_| Peer::default()).collect();
        Self {
            wire,
            copier,
            inbox,
            traffic: Traffic::default(),
            rank,
            peers,
            arrivals: Arrivals::new(),
            frames_received: 0,
        }
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Sends `payload`, which fits a slot of `ring`. False means that no slot is free yet.
    #[inline]
    pub fn try_send(&mut self, peer: usize, header: Header, ring: Ring, payload: Bytes) -> Result<bool> {
        let mut frame = Frame::new(Header { len: payload.len() as u32, ..header });
        let rings = &mut self.peers[peer].rings;
        let mut cargo = None;
        if payload.len() == 0 || (payload.len() <= Frame::INLINE && !ring.on_gpu()) {
            // SAFETY: the frame stays here.
            self.copier.copy(payload, unsafe { frame.inline() })?;
        } else {
            let counts = &mut rings[ring as usize];
            if distance(counts.sent, counts.returned) >= DEPTH {
                return Ok(false);
            }
            cargo = Some((payload, Slot { ring, index: counts.sent as usize % DEPTH }));
            counts.sent = counts.sent.wrapping_add(1);
            frame.header.ring = ring as u8 + 1;
        }
        for (ring, counts) in rings.iter_mut().enumerate() {
            counts.reported = counts.freed;
            frame.header.freed |= u16::from(counts.freed % WRAP) << (4 * ring);
        }
        if peer == self.rank {
            if let Some((bytes, slot)) = cargo {
                self.copier.copy(bytes, self.inbox.get(peer, slot).part(0..bytes.len()))?;
            }
            self.arrivals.push_back((peer, frame));
            return Ok(true);
        }
        self.traffic.bytes_sent += payload.len() as u64;
        self.traffic.messages_sent += 1;
        self.wire.send(peer, &frame, cargo).map(|()| true)
    }

    /// Sends a frame with no payload, for which there is always room.
    pub fn tell(&mut self, peer: usize, header: Header) -> Result<()> {
        self.try_send(peer, header, Ring::Transfer, Bytes::EMPTY).map(drop)
    }

    /// Frees the arrival's slot. Every frame returns slots, so few need one of their own.
    pub fn free(&mut self, peer: usize, arrival: &Arrival) -> Result<()> {
        let Some((ring, _)) = arrival.slot else { return Ok(()) };
        let counts = &mut self.peers[peer].rings[ring as usize];
        counts.freed = counts.freed.wrapping_add(1);
        if distance(counts.freed, counts.reported) < DEPTH / 2 {
            return Ok(());
        }
        self.tell(peer, Header::new(Kind::Credit, 0))
    }

    #[inline]
    pub fn poll(&mut self) -> Result<()> {
        self.wire.poll(&mut self.arrivals)
    }

    /// Sorts what has come: steps wait for their collective, and the next other frame is returned.
    #[inline]
    pub fn next_arrival(&mut self) -> Result<Option<(usize, Arrival)>> {
        while let Some((peer, frame)) = self.arrivals.pop_front() {
            self.frames_received += 1;
            let (header, state) = (&frame.header, &mut self.peers[peer]);
            for (ring, counts) in state.rings.iter_mut().enumerate() {
                counts.returned = (header.freed >> (4 * ring)) as u8;
            }
            let ring = Ring::ALL.get((header.ring as usize).wrapping_sub(1)).copied();
            let room = ring.map_or(Frame::INLINE, |ring| self.inbox.geometry.slot_size(ring));
            ensure!(header.len as usize <= room && room > 0, Format, "rank {peer} sent a malformed frame");
            let slot = ring.map(|ring| {
                let received = &mut state.rings[ring as usize].received;
                let index = std::mem::replace(received, received.wrapping_add(1)) as usize % DEPTH;
                (ring, self.inbox.get(peer, Slot { ring, index }).part(0..header.len as usize))
            });
            match header.kind() {
                Some(Kind::Credit) => {}
                Some(Kind::Step) => state.steps.push_back(Arrival { frame, slot }),
                _ => return Ok(Some((peer, Arrival { frame, slot }))),
            }
        }
        Ok(None)
    }

    /// Grows whenever a frame comes or goes.
    pub fn events(&self) -> u64 {
        self.frames_received + self.traffic.messages_sent
    }

    pub fn has_arrivals(&self) -> bool {
        !self.arrivals.is_empty()
    }

    #[inline]
    pub fn next_step(&mut self, peer: usize) -> Option<Arrival> {
        self.peers[peer].steps.pop_front()
    }
}
