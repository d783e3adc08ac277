//! A wire of reliable connections, one to each peer: shm within a host and verbs between hosts.
//!
//! Frames are sends. Cargo is copied straight into the peer's slot where that can be mapped, and
//! otherwise goes there by an RDMA write, which the frame follows.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Arrivals, Exposure, Frame, Geometry, Mapped, Slot, Slots, Wire};
use crate::device::{Device, Span, Storage};
use crate::error::{Error, Result, Status, error};
use crate::group::buffer::{Bytes, Copier};
use crate::group::control::Control;
use crate::rdma::abi::{GPURDMA_ACCESS_ALL, GPURDMA_ACCESS_LOCAL_WRITE};
use crate::rdma::{
    Address, Attributes, Completion, CompletionQueue, CqOptions, Domain, Nic, Provider, QpOptions, QueuePair,
    Queues, Region, RemoteRegion, SendRequest,
};
use crate::wait::Deadline;

/// Of each queue, and so the frames that a peer's part of the mailbox holds for each direction.
const QUEUE_DEPTH: usize = 64;
const SIGNAL_EVERY: usize = 16;
const MOST_INLINE: usize = 64;
/// Marks the id of a work request, which also holds the peer and a sequence number.
const RECEIVE: u64 = 1 << 63;

/// One provider's share of the connections.
struct Fabric {
    domain: Arc<Domain>,
    completions: Arc<CompletionQueue>,
    mailbox: Arc<Region>,
    inboxes: Vec<Arc<Region>>,
    outbox: Option<Arc<Region>>,
}

/// What a peer needs to connect and to find our slots.
#[derive(Serialize, Deserialize)]
struct Card {
    address: Vec<u8>,
    inboxes: Vec<Vec<u8>>,
}

enum Post {
    Frame(Frame),
    /// Bytes of the outbox, and where they go in the peer's inbox.
    Write(Range<usize>, usize),
    /// A signaled write of nothing, whose completion stands for all before it.
    Flush,
}

struct Connection {
    pair: Arc<QueuePair>,
    fabric: usize,
    inbox: RemoteRegion,
    /// The peer's host and GPU inboxes.
    mapped: [Option<Mapped>; 2],
    /// Counts of work requests.
    posted: usize,
    signaled: usize,
    completed: usize,
    backlog: VecDeque<Post>,
    fault: Option<Error>,
}

pub struct QueuePairWire {
    /// By rank. They come first, so that they go before the memory that they use.
    connections: Vec<Option<Connection>>,
    fabrics: Vec<Fabric>,
    control: Arc<Control>,
    copier: Copier,
    device: &'static Device,
    geometry: Geometry,
    mailbox: Arc<Storage>,
    outbox: Slots,
    backlogged: usize,
    /// Mailbox cells to post again, which can wait until the caller has nothing better to do.
    spent: Vec<(usize, usize)>,
    polled: [Completion; 8],
}

/// Where a frame lies in the mailbox.
fn cell(peer: usize, receives: bool, sequence: usize) -> Range<usize> {
    let start = ((2 * peer + usize::from(receives)) * QUEUE_DEPTH + sequence % QUEUE_DEPTH) * Frame::SIZE;
    start..start + Frame::SIZE
}

fn request_id(peer: usize, sequence: usize) -> u64 {
    (peer as u64) << 32 | u64::from(sequence as u32)
}

impl Fabric {
    fn open(nic: &Arc<Nic>, mailbox: &Arc<Storage>, inbox: &Slots, peers: usize) -> Result<Self> {
        let domain = Domain::new(nic)?;
        let register =
            |storage: &Arc<Storage>, access| Region::new(&domain, Span::whole(Arc::clone(storage)), access);
        let mut inboxes = vec![register(&inbox.host, GPURDMA_ACCESS_ALL)?];
        // Without it the ranks go through the host.
        inboxes.extend(inbox.gpu.iter().filter_map(|gpu| {
            register(gpu, GPURDMA_ACCESS_ALL).inspect_err(|cause| log::warn!("{cause}")).ok()
        }));
        let (completions, mailbox) = (
            CompletionQueue::new(
                nic,
                &CqOptions { depth: (2 * QUEUE_DEPTH * peers) as _, ..Default::default() },
            )?,
            register(mailbox, GPURDMA_ACCESS_LOCAL_WRITE)?,
        );
        Ok(Self { domain, completions, mailbox, inboxes, outbox: None })
    }
}

impl QueuePairWire {
    /// All ranks call it together. `nics` has a card for each provider that `provider_for` gives.
    /// It takes the GPU rings out of `inbox` unless every rank can map all the others'.
    pub fn connect(
        control: &Arc<Control>,
        nics: &[Arc<Nic>],
        provider_for: impl Fn(usize) -> Provider,
        device: &'static Device,
        inbox: &mut Slots,
        copier: Copier,
    ) -> Result<Self> {
        let (rank, size) = (control.rank, control.size());
        let mailbox = Storage::idle(Device::cpu(), cell(size, false, 0).start)?;
        let peers_on = |nic: &Nic| {
            (0..size).filter(|&peer| peer != rank && provider_for(peer) == nic.provider()).count()
        };
        let fabrics = nics
            .iter()
            .map(|nic| Fabric::open(nic, &mailbox, inbox, peers_on(nic)))
            .collect::<Result<Vec<_>>>()?;
        let mut pairs = Vec::new();
        for peer in (0..size).filter(|&peer| peer != rank) {
            let index = nics
                .iter()
                .position(|nic| nic.provider() == provider_for(peer))
                .expect("a card for each provider");
            let fabric = &fabrics[index];
            let depth = QUEUE_DEPTH as _;
            let options = QpOptions {
                send_depth: depth,
                receive_depth: depth,
                max_inline: MOST_INLINE as _,
                ..Default::default()
            };
            let pair = QueuePair::new(&fabric.domain, &Queues::both(&fabric.completions), &options)?;
            let inboxes = fabric.inboxes.iter().map(|region| region.remote().to_bytes().to_vec()).collect();
            control.mail(Some(peer), &Card { address: pair.address()?.to_bytes().to_vec(), inboxes });
            pairs.push((peer, index, pair));
        }
        let mut wire = Self {
            connections: (0..size).map(|_| None).collect(),
            fabrics,
            control: Arc::clone(control),
            copier,
            device,
            geometry: inbox.geometry,
            mailbox,
            outbox: Slots::new(Geometry::new(size), rank, Device::cpu())?,
            backlogged: 0,
            spent: Vec::new(),
            polled: Default::default(),
        };
        let mut cards = Vec::new();
        for (peer, fabric, pair) in pairs {
            let card: Card = control.collect(peer)?;
            pair.connect(&Address::from_bytes(&card.address)?, &Attributes::default())?;
            let inbox = RemoteRegion::from_bytes(card.inboxes.first().map_or(&[], Vec::as_slice))?;
            let (mapped, backlog) = ([None, None], VecDeque::new());
            wire.connections[peer] = Some(Connection {
                pair,
                fabric,
                inbox,
                mapped,
                posted: 0,
                signaled: 0,
                completed: 0,
                backlog,
                fault: None,
            });
            wire.spent.extend((0..QUEUE_DEPTH).map(|sequence| (peer, sequence)));
            cards.push((peer, card));
        }
        wire.post_receives();
        control.all_gather(&())?;
        let mapped_all = cards
            .iter()
            .try_fold(true, |all, (peer, card)| Ok::<_, Error>(wire.map_inboxes(*peer, card)? && all))?;
        if control.all_gather(&mapped_all)?.contains(&false) {
            wire.connections.iter_mut().flatten().for_each(|connection| connection.mapped[1] = None);
            inbox.keep_to_host();
            wire.geometry = inbox.geometry;
        }
        Ok(wire)
    }

    /// Says whether the peer's GPU inbox is mapped.
    fn map_inboxes(&mut self, peer: usize, card: &Card) -> Result<bool> {
        let map = |on_gpu: bool| {
            let mapped =
                card.inboxes.get(usize::from(on_gpu)).map(|descriptor| self.map(peer, descriptor, on_gpu));
            let mapped =
                mapped.transpose().inspect_err(|cause| log::warn!("cannot map rank {peer}'s slots: {cause}"));
            mapped.ok().flatten().flatten().filter(|mapped| mapped.bytes.len() == self.geometry.area(on_gpu))
        };
        let mapped = [map(false), map(true)];
        let connection = self.connections[peer].as_mut().expect("a connection to each peer");
        let fabric = &mut self.fabrics[connection.fabric];
        if mapped[0].is_none() && fabric.outbox.is_none() {
            fabric.outbox = Some(Region::new(&fabric.domain, Span::whole(Arc::clone(&self.outbox.host)), 0)?);
        }
        connection.mapped = mapped;
        Ok(connection.mapped[1].is_some())
    }

    fn post_receives(&mut self) {
        for (peer, sequence) in self.spent.drain(..) {
            let Some(connection) =
                self.connections[peer].as_mut().filter(|connection| connection.fault.is_none())
            else {
                continue;
            };
            let buffer = self.fabrics[connection.fabric].mailbox.buffer(cell(peer, true, sequence));
            connection.fault = connection.pair.receive(RECEIVE | request_id(peer, sequence), &[buffer]).err();
        }
    }

    /// False means that the send queue is full. What goes to a failed peer is dropped.
    #[inline]
    fn try_post(&mut self, peer: usize, post: &Post) -> bool {
        let Some(connection) =
            self.connections[peer].as_mut().filter(|connection| connection.fault.is_none())
        else {
            return true;
        };
        if connection.posted - connection.completed == QUEUE_DEPTH {
            return false;
        }
        let (fabric, pair, sequence) =
            (&self.fabrics[connection.fabric], &connection.pair, connection.posted + 1);
        let signals = matches!(post, Post::Flush) || sequence - connection.signaled == SIGNAL_EVERY;
        let finish = |request: SendRequest| if signals { request } else { request.unsignaled() };
        let id = request_id(peer, sequence);
        let posted = match post {
            Post::Frame(frame) if frame.encoded().len() <= MOST_INLINE => {
                pair.post_inline(finish(SendRequest::send(id)), frame.encoded())
            }
            Post::Frame(frame) => {
                let (encoded, start) = (frame.encoded(), cell(peer, false, sequence).start);
                // SAFETY: the cell lies in the mailbox, and its last send has completed.
                unsafe {
                    std::ptr::copy_nonoverlapping(
                        encoded.as_ptr(),
                        (self.mailbox.address() + start) as *mut u8,
                        encoded.len(),
                    )
                };
                pair.post(
                    finish(SendRequest::send(id)),
                    &[fabric.mailbox.buffer(start..start + encoded.len())],
                )
            }
            Post::Write(bytes, offset) => {
                let outbox = fabric.outbox.as_ref().expect("an outbox wherever a peer is not mapped");
                pair.post(
                    finish(SendRequest::write(id, &connection.inbox, *offset as _)),
                    &[outbox.buffer(bytes.clone())],
                )
            }
            Post::Flush => pair.post(SendRequest::write(id, &connection.inbox, 0), &[]),
        };
        match posted {
            Err(cause) if cause.status() == Status::QueueFull => return false,
            Err(cause) => connection.fault = Some(cause),
            Ok(()) if signals => (connection.posted, connection.signaled) = (sequence, sequence),
            Ok(()) => connection.posted = sequence,
        }
        true
    }

    fn connection(&mut self, peer: usize) -> &mut Connection {
        self.connections[peer].as_mut().expect("a connection to each peer")
    }

    #[inline]
    fn submit(&mut self, peer: usize, post: Post) {
        if !(self.connection(peer).backlog.is_empty() && self.try_post(peer, &post)) {
            self.connection(peer).backlog.push_back(post);
            self.backlogged += 1;
        }
    }

    fn drain_backlogs(&mut self) {
        for peer in 0..self.connections.len() {
            while let Some(post) =
                self.connections[peer].as_mut().and_then(|connection| connection.backlog.pop_front())
            {
                if !self.try_post(peer, &post) {
                    self.connection(peer).backlog.push_front(post);
                    break;
                }
                self.backlogged -= 1;
            }
        }
    }

    #[inline]
    fn complete(&mut self, completion: &Completion, arrivals: &mut Arrivals) -> Result<()> {
        let (peer, sequence) = (((completion.id & !RECEIVE) >> 32) as usize, completion.id as u32);
        let connection = self.connections[peer].as_mut().expect("a connection to each peer");
        if let Err(cause) = completion.check() {
            connection
                .fault
                .get_or_insert_with(|| cause.context(format_args!("the connection to rank {peer} failed")));
        } else if completion.id & RECEIVE == 0 {
            connection.completed += sequence.wrapping_sub(connection.completed as u32) as usize;
        } else {
            let start = self.mailbox.address() + cell(peer, true, sequence as usize).start;
            // SAFETY: the cell lies in the mailbox, and nothing writes it until it is posted again.
            let encoded = unsafe {
                std::slice::from_raw_parts(start as *const u8, (completion.length as usize).min(Frame::SIZE))
            };
            arrivals.push_back((peer, Frame::decode(encoded)?));
            self.spent.push((peer, sequence as usize));
        }
        Ok(())
    }
}

impl Wire for QueuePairWire {
    fn send(&mut self, peer: usize, frame: &Frame, cargo: Option<(Bytes, Slot)>) -> Result<()> {
        if let Some((bytes, slot)) = cargo {
            let (rank, len) = (self.control.rank, bytes.len());
            let there = self.geometry.range(peer, rank, slot).start;
            let connection = self.connections[peer].as_ref().expect("a connection to each peer");
            match &connection.mapped[usize::from(slot.ring.on_gpu())] {
                Some(inbox) => self.copier.copy(bytes, inbox.bytes.part(there..there + len))?,
                None => {
                    // The slot is ours again because the peer has received what was in it.
                    self.copier.copy(bytes, self.outbox.get(peer, slot).part(0..len))?;
                    let here = self.outbox.geometry.range(rank, peer, slot).start;
                    self.submit(peer, Post::Write(here..here + len, there));
                }
            }
        }
        self.submit(peer, Post::Frame(*frame));
        Ok(())
    }

    fn poll(&mut self, arrivals: &mut Arrivals) -> Result<()> {
        self.post_receives();
        for fabric in 0..self.fabrics.len() {
            loop {
                let count = self.fabrics[fabric].completions.poll(&mut self.polled)?;
                for index in 0..count {
                    self.complete(&{ self.polled[index] }, arrivals)?;
                }
                if count < self.polled.len() {
                    break;
                }
            }
        }
        if self.backlogged > 0 {
            self.drain_backlogs();
        }
        Ok(())
    }

    fn is_busy(&self, peer: Option<usize>) -> bool {
        let is_backlogged = |peer: usize| {
            self.connections[peer].as_ref().is_some_and(|connection| !connection.backlog.is_empty())
        };
        self.backlogged > 0 && peer.is_none_or(is_backlogged)
    }

    fn is_flushed(&mut self, peer: usize) -> Result<bool> {
        let connection = self.connection(peer);
        let (is_idle, is_flushed) =
            (connection.backlog.is_empty(), connection.completed == connection.posted);
        if is_idle && connection.signaled != connection.posted {
            self.submit(peer, Post::Flush);
        }
        Ok(is_idle && is_flushed)
    }

    fn fault(&self, peer: usize) -> Option<&Error> {
        self.connections[peer].as_ref()?.fault.as_ref()
    }

    fn expose(&self, span: &Span) -> Option<Exposure> {
        let [fabric @ Fabric { outbox: None, .. }] = &self.fabrics[..] else { return None };
        let region = Region::new(&fabric.domain, span.clone(), GPURDMA_ACCESS_ALL).ok()?;
        Some(Exposure { descriptor: region.remote().to_bytes().to_vec(), _registration: Box::new(region) })
    }

    fn map(&self, peer: usize, descriptor: &[u8], on_gpu: bool) -> Result<Option<Mapped>> {
        let connection = self.connections[peer]
            .as_ref()
            .ok_or_else(|| error!(Internal, "no connection to rank {peer}"))?;
        let (remote, deadline) =
            (RemoteRegion::from_bytes(descriptor)?, Deadline::after(self.control.timeout));
        let mapping = connection.pair.map_remote(&remote, on_gpu.then_some(self.device), &deadline)?;
        Ok(mapping.map(|mapping| {
            // SAFETY: the mapping is kept beside it.
            let bytes = unsafe { Bytes::new(mapping.address(), mapping.len(), on_gpu) };
            Mapped { bytes, _mapping: Box::new(mapping) }
        }))
    }
}
