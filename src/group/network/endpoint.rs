//! The group's endpoint, and frames as its notifications: over verbs or libfabric.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::{FrameTransport, MAX_PAYLOAD, Packets};
use crate::error::{Error, Result, Status, error};
use crate::group::control::Control;
use crate::group::frame::OwnedFrame;
use crate::sync::wait::Deadline;
use crate::transfer::{Endpoint, EndpointAddress, MAX_NOTIFICATION_BYTES, Peer, PeerEvent};

/// The endpoints of all ranks, each named by its rank. A connection is made when it is first used.
pub struct Connections {
    pub endpoint: Arc<Endpoint>,
    peers: Vec<(EndpointAddress, OnceLock<Result<Peer>>)>,
}

impl Connections {
    /// All ranks call it together.
    pub fn introduce(control: &Control, endpoint: Arc<Endpoint>) -> Result<Arc<Self>> {
        let all = control.all_gather(endpoint.address())?;
        Ok(Arc::new(Self {
            endpoint,
            peers: all.into_iter().map(|address| (address, OnceLock::new())).collect(),
        }))
    }

    /// The peers that this rank has turned to.
    pub fn used(&self) -> impl Iterator<Item = &Peer> {
        self.peers.iter().filter_map(|(_, peer)| peer.get()?.as_ref().ok())
    }

    /// Fails unless all of `ranks` can be reached by the deadline.
    pub fn probe(&self, ranks: &[usize], deadline: &Deadline) -> Result<()> {
        let reach =
            |rank| self.peer(rank).and_then(|peer| peer.notify(&[]).and_then(|()| peer.flush(deadline)));
        let explain = |rank, cause: Error| cause.context(format_args!("its cards do not reach rank {rank}"));
        ranks.iter().try_for_each(|&rank| reach(rank).map_err(|cause| explain(rank, cause)))
    }

    pub fn peer(&self, rank: usize) -> Result<&Peer> {
        let (address, peer) = &self.peers[rank];
        peer.get_or_init(|| self.endpoint.add_peer(address.clone())).as_ref().map_err(Error::clone)
    }
}

pub struct EndpointTransport {
    connections: Arc<Connections>,
    /// By peer: pieces of frames for which it has no room yet. None is empty.
    backlogs: FxHashMap<usize, VecDeque<Vec<u8>>>,
    /// By peer: the frame of which more is to come, and how much of it is here.
    partial: FxHashMap<usize, (OwnedFrame, usize)>,
    /// By peer: whether anything was sent since it last confirmed all.
    is_unconfirmed: Vec<bool>,
    faults: FxHashMap<usize, Error>,
}

impl EndpointTransport {
    pub fn new(connections: &Arc<Connections>) -> Self {
        let (backlogs, partial, faults) = Default::default();
        let is_unconfirmed = vec![false; connections.peers.len()];
        Self { connections: Arc::clone(connections), backlogs, partial, is_unconfirmed, faults }
    }

    fn note_fault(&mut self, peer: usize, cause: &Error) {
        self.faults
            .entry(peer)
            .or_insert_with(|| error!(Network, "the connection to rank {peer} failed: {cause}"));
    }

    /// False means that the peer has no room. What goes to a failed peer is dropped.
    fn try_notify(&mut self, peer: usize, piece: &[u8]) -> bool {
        match self.connections.peer(peer).and_then(|peer| peer.notify(piece)) {
            Err(cause) if cause.status() == Status::QueueFull => return false,
            // The peer's loss follows its last frames, as a notification.
            Err(cause) if cause.status() != Status::PeerLost => self.note_fault(peer, &cause),
            _ => {}
        }
        true
    }

    /// Gives the frame that `piece` completes.
    fn reassemble(&mut self, peer: usize, piece: &[u8]) -> Result<Option<OwnedFrame>> {
        let (packet, filled) = match self.partial.remove(&peer) {
            None => (OwnedFrame::beginning_with(piece, MAX_PAYLOAD)?, piece.len()),
            Some((mut packet, filled)) => {
                let room = packet.encoded_mut().get_mut(filled..filled + piece.len());
                room.ok_or_else(|| error!(Format, "rank {peer} sent a malformed frame"))?
                    .copy_from_slice(piece);
                (packet, filled + piece.len())
            }
        };
        if filled == packet.encoded().len() {
            return Ok(Some(packet));
        }
        self.partial.insert(peer, (packet, filled));
        Ok(None)
    }
}

impl FrameTransport for EndpointTransport {
    fn send(&mut self, peer: usize, packet: OwnedFrame) -> Result<()> {
        self.is_unconfirmed[peer] = true;
        for piece in packet.encoded().chunks(MAX_NOTIFICATION_BYTES) {
            if self.backlogs.contains_key(&peer) || !self.try_notify(peer, piece) {
                self.backlogs.entry(peer).or_default().push_back(piece.into());
            }
        }
        Ok(())
    }

    fn poll(&mut self, arrived: &mut Packets) -> Result<()> {
        for (peer, mut backlog) in std::mem::take(&mut self.backlogs) {
            while backlog.front().is_some_and(|piece| self.try_notify(peer, piece)) {
                backlog.pop_front();
            }
            self.backlogs.extend((!backlog.is_empty()).then_some((peer, backlog)));
        }
        // Only the first look does the endpoint's work.
        let (now, mut has_worked) = (Deadline::after(Duration::ZERO), false);
        while let Some(notification) = self.connections.endpoint.receive_unless(&now, || has_worked) {
            has_worked = true;
            let peer =
                notification.peer.name.parse().ok().filter(|&peer: &usize| peer < self.is_unconfirmed.len());
            match (peer, notification.event) {
                // An empty one follows a put, or is a probe.
                (Some(peer), PeerEvent::Message(piece)) if !piece.is_empty() => {
                    arrived.extend(self.reassemble(peer, &piece)?.map(|packet| (peer, packet)))
                }
                (Some(peer), PeerEvent::PeerLost(cause)) => self.note_fault(peer, &cause),
                _ => {}
            }
        }
        Ok(())
    }

    fn is_busy(&self, peer: Option<usize>) -> bool {
        peer.map_or(!self.backlogs.is_empty(), |peer| self.backlogs.contains_key(&peer))
    }

    fn flush(&mut self, peer: usize) -> bool {
        const PATIENCE: Duration = Duration::from_millis(100);
        if self.is_unconfirmed[peer] && !self.is_busy(Some(peer)) {
            let flushed = self.connections.peer(peer).and_then(|peer| peer.flush(&Deadline::after(PATIENCE)));
            self.is_unconfirmed[peer] = flushed.is_err_and(|cause| cause.status() == Status::Timeout);
        }
        !self.is_unconfirmed[peer]
    }

    fn endpoint(&self) -> Option<&Arc<Endpoint>> {
        Some(&self.connections.endpoint)
    }

    fn fault(&self, peer: usize) -> Option<&Error> {
        self.faults.get(&peer)
    }
}
