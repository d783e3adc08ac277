//! A wire over the caller's MPI library, of which it uses only non-blocking point-to-point calls.

use std::collections::VecDeque;
use std::mem::offset_of;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::{Arrivals, DEPTH, Frame, Ring, Slot, Slots, Wire};
use crate::device::Device;
use crate::error::{Result, ensure, error};
use crate::group::buffer::{Bytes, Copier};
use crate::group::control::Control;
use crate::wait::Deadline;

/// Non-blocking messages in host memory, in order for each peer and tag. Requests are opaque numbers.
pub trait Messenger: Send + Sync {
    fn send(&self, peer: usize, tag: i32, bytes: Bytes) -> Result<u64>;
    /// From `peer`, or from anyone.
    fn receive(&self, peer: Option<usize>, tag: i32, bytes: Bytes) -> Result<u64>;
    /// Ends the request if it is complete.
    fn test(&self, request: u64) -> Result<bool>;
    /// Ends the request anyway, and says whether its memory is free again.
    fn cancel(&self, request: u64) -> bool;
    /// Whether the library's own threads may call it.
    fn allows_threads(&self) -> bool;
    /// Notes whether no more messages can arrive, which holds at first.
    fn set_quiet(&self, is_quiet: bool);
}

const FRAME_TAG: i32 = 0;
const CARGO_TAG: i32 = 1;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Envelope {
    sender: u32,
    /// 1 in the sender's last, which has no frame.
    is_farewell: u32,
    frame: Frame,
}

impl Envelope {
    /// # Safety
    /// The envelope stays where it is while the result is in use.
    unsafe fn bytes(&mut self) -> Bytes {
        // SAFETY: as the caller promises.
        unsafe { Bytes::new(std::ptr::from_mut(self) as usize, size_of::<Self>(), false) }
    }
}

struct Sending {
    request: u64,
    peer: usize,
    /// None for cargo, which lies in the outbox.
    envelope: Option<Box<Envelope>>,
}

pub struct MpiWire {
    messenger: Arc<dyn Messenger>,
    copier: Copier,
    rank: usize,
    /// The peers whose last message has not come.
    talkers: usize,
    inbox: Slots,
    outbox: Slots,
    sending: Vec<Sending>,
    letter: Box<Envelope>,
    letter_request: Option<u64>,
    /// Frames in order of arrival, each with the request for its cargo.
    receiving: VecDeque<(usize, Frame, Option<u64>)>,
    /// By peer and host ring.
    next_slots: Vec<[usize; 2]>,
}

impl MpiWire {
    pub fn new(
        messenger: Arc<dyn Messenger>,
        control: &Control,
        inbox: &Slots,
        copier: Copier,
    ) -> Result<Self> {
        let (rank, size) = (control.rank, control.size());
        Ok(Self {
            messenger,
            copier,
            rank,
            talkers: size - 1,
            inbox: inbox.clone(),
            outbox: Slots::new(inbox.geometry, rank, Device::cpu())?,
            sending: Vec::new(),
            letter: Box::new(Envelope::zeroed()),
            letter_request: None,
            receiving: VecDeque::new(),
            next_slots: vec![[0; 2]; size],
        })
    }

    fn send_envelope(&mut self, peer: usize, frame: &Frame, is_farewell: bool) -> Result<()> {
        let mut envelope =
            Box::new(Envelope { sender: self.rank as u32, is_farewell: is_farewell.into(), frame: *frame });
        // SAFETY: the box is kept until the request ends.
        let bytes = unsafe { envelope.bytes() }.part(0..offset_of!(Envelope, frame) + frame.encoded().len());
        let request = self.messenger.send(peer, FRAME_TAG, bytes)?;
        self.sending.push(Sending { request, peer, envelope: Some(envelope) });
        Ok(())
    }

    /// Takes all that the peers have sent, if they close soon too. In Open MPI, a message that
    /// outlives its communicator makes the next one with that id lose a message.
    fn drain(&mut self) -> Result<bool> {
        const PATIENCE: Duration = Duration::from_millis(500);
        for peer in (0..self.rank).chain(self.rank + 1..self.next_slots.len()) {
            self.send_envelope(peer, &Frame::zeroed(), true)?;
        }
        Deadline::after(PATIENCE).poll(|| {
            self.poll(&mut Arrivals::new())?;
            Ok(self.talkers == 0 && self.receiving.is_empty() && self.sending.is_empty())
        })
    }

    fn reap_sends(&mut self) -> Result<()> {
        for position in (0..self.sending.len()).rev() {
            if self.messenger.test(self.sending[position].request)? {
                self.sending.swap_remove(position);
            }
        }
        Ok(())
    }

    fn next_letter(&mut self) -> Result<Option<Envelope>> {
        let request = match self.letter_request {
            Some(request) => request,
            // SAFETY: the box is kept until the request ends.
            None => self.messenger.receive(None, FRAME_TAG, unsafe { self.letter.bytes() })?,
        };
        self.letter_request = (!self.messenger.test(request)?).then_some(request);
        Ok(self.letter_request.is_none().then_some(*self.letter))
    }

    fn receive_cargo(&mut self, peer: usize, frame: &Frame) -> Result<Option<u64>> {
        let Some(ring) = (frame.header.ring as usize).checked_sub(1) else { return Ok(None) };
        let next =
            self.next_slots[peer].get_mut(ring).ok_or_else(|| error!(Format, "a frame is malformed"))?;
        let slot = Slot { ring: Ring::ALL[ring], index: std::mem::replace(next, (*next + 1) % DEPTH) };
        let room = self.inbox.get(peer, slot).clipped(0, frame.header.len as usize);
        self.messenger.receive(Some(peer), CARGO_TAG, room).map(Some)
    }
}

impl Wire for MpiWire {
    fn send(&mut self, peer: usize, frame: &Frame, cargo: Option<(Bytes, Slot)>) -> Result<()> {
        self.send_envelope(peer, frame, false)?;
        if let Some((bytes, slot)) = cargo {
            // The slot is ours again because the peer has received what was in it.
            let staged = self.outbox.get(peer, slot).part(0..bytes.len());
            self.copier.copy(bytes, staged)?;
            let request = self.messenger.send(peer, CARGO_TAG, staged)?;
            self.sending.push(Sending { request, peer, envelope: None });
        }
        Ok(())
    }

    fn poll(&mut self, arrivals: &mut Arrivals) -> Result<()> {
        self.reap_sends()?;
        while let Some(Envelope { sender, is_farewell, frame }) = self.next_letter()? {
            if is_farewell != 0 {
                self.talkers = self.talkers.saturating_sub(1);
                continue;
            }
            let peer = sender as usize;
            ensure!(peer < self.next_slots.len(), Format, "a frame is malformed");
            let cargo = self.receive_cargo(peer, &frame)?;
            self.receiving.push_back((peer, frame, cargo));
        }
        let mut held_up = Vec::new();
        let mut position = 0;
        while let Some(&(peer, frame, cargo)) = self.receiving.get(position) {
            if !held_up.contains(&peer) && cargo.map_or(Ok(true), |request| self.messenger.test(request))? {
                self.receiving.remove(position);
                arrivals.push_back((peer, frame));
            } else {
                held_up.push(peer);
                position += 1;
            }
        }
        Ok(())
    }

    fn is_busy(&self, peer: Option<usize>) -> bool {
        self.sending.iter().any(|sending| peer.is_none_or(|peer| peer == sending.peer))
    }
}

impl Drop for MpiWire {
    fn drop(&mut self) {
        let is_quiet = self.drain().unwrap_or(false);
        self.messenger.set_quiet(is_quiet);
        let sends = self.sending.iter().map(|sending| sending.request);
        let cargo = self.receiving.iter().filter_map(|&(_, _, request)| request);
        let stuck =
            sends.chain(cargo).chain(self.letter_request).filter(|&request| !self.messenger.cancel(request));
        if stuck.count() > 0 {
            log::warn!("MPI may still use the buffers of a broken group, so they are never freed");
            let envelopes: Vec<_> = self.sending.drain(..).map(|sending| sending.envelope).collect();
            let letter = std::mem::replace(&mut self.letter, Box::new(Envelope::zeroed()));
            std::mem::forget((self.inbox.clone(), self.outbox.clone(), envelopes, letter));
        }
    }
}
