//! Matching packets with receives, and keeping the completions until they are polled.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Inbound;
use super::packet::{INVALID, Packet, PacketError, right_for, serve_one_sided};
use crate::device::heap;
use crate::rdma::abi::*;
use crate::rdma::shm::channel::{Head, PIECE, PROBE, PacketCell, SHORT, SHORT_BYTES, SOLICITED};
use crate::rdma::shm::engine::EngineContext;
use crate::rdma::shm::link::QpLocation;
use crate::rdma::shm::reach::{CheckedAddress, Way, copy_on_host};
use crate::rdma::shm::receives::{Receive, Receives, SharedReceives};
use crate::rdma::shm::{FailureStatus, MTU};
use crate::rdma::work::total_length;
use crate::rdma::{Completion, QpType};

/// A receive that has ended.
#[derive(Clone, Copy)]
struct CompletedReceive {
    id: u64,
    length: u32,
    immediate: u32,
    source: u32,
    status: u8,
    opcode: u8,
    flags: u8,
}

impl CompletedReceive {
    #[inline(always)]
    fn of(id: u64, head: &Head, source: u32) -> Self {
        let (opcode, flags) = match head.opcode.into() {
            GPURDMA_WR_SEND => (GPURDMA_WC_RECEIVE, 0),
            GPURDMA_WR_SEND_IMMEDIATE => (GPURDMA_WC_RECEIVE, GPURDMA_WC_HAS_IMMEDIATE),
            GPURDMA_WR_SEND_INVALIDATE => (GPURDMA_WC_RECEIVE, GPURDMA_WC_HAS_INVALIDATED),
            _ => (GPURDMA_WC_RECEIVE_WRITE_IMMEDIATE, GPURDMA_WC_HAS_IMMEDIATE),
        };
        let immediate = if flags == 0 { 0 } else { head.immediate };
        Self {
            id,
            length: head.total,
            immediate,
            source,
            status: 0,
            opcode: opcode as u8,
            flags: flags as u8,
        }
    }

    #[inline(always)]
    fn completion(self, qp_number: u32) -> Completion {
        let Self { id, length, immediate, source: source_qp_number, status, opcode, flags } = self;
        let (status, opcode, flags) = (status.into(), opcode.into(), flags.into());
        Completion {
            id,
            status,
            opcode,
            length,
            immediate,
            qp_number,
            source_qp_number,
            flags,
            ..Default::default()
        }
    }

    fn failed(id: u64, failure: FailureStatus) -> Self {
        Self {
            id,
            length: 0,
            immediate: 0,
            source: 0,
            status: failure as u8,
            opcode: GPURDMA_WC_RECEIVE as u8,
            flags: 0,
        }
    }
}

/// The receive queue, and what has come of its requests.
pub struct Inbox {
    pub own: Receives,
    pub shared: Option<Arc<SharedReceives>>,
    /// The receive that a message in pieces is filling.
    filling: Option<Receive>,
    arrivals: VecDeque<CompletedReceive>,
}

impl Inbox {
    pub fn new(depth: u32, shared: Option<Arc<SharedReceives>>) -> Self {
        Self { own: Receives::new(depth), shared, filling: None, arrivals: VecDeque::new() }
    }

    #[inline(always)]
    fn arrive(&mut self, context: &EngineContext, arrival: CompletedReceive, head_flags: u8) {
        self.arrivals.push_back(arrival);
        context.receive_alarm.note_completion(arrival.status != 0 || head_flags & SOLICITED != 0);
    }

    fn claim(&mut self, context: &EngineContext) -> Result<Receive, PacketError> {
        // Without memory for its completion, the message waits as it would for a receive.
        let arrivals = self.arrivals.len() + 1;
        if self.filling.is_none() && heap::reserve_queue(&mut self.arrivals, arrivals).is_err() {
            return Err(PacketError::NoReceive);
        }
        let next = self.filling.take().or_else(|| match &self.shared {
            Some(shared) => shared.take(&context.hub),
            None => self.own.posted.pop_front(),
        });
        next.ok_or(PacketError::NoReceive)
    }

    /// Whether a new completion would be the next to be polled.
    #[inline(always)]
    pub(super) fn is_plain(&self) -> bool {
        self.arrivals.is_empty() && self.filling.is_none()
    }

    /// Takes a small send into one buffer of host memory. It changes nothing unless it succeeds.
    #[inline(always)]
    pub(super) fn try_short_send(
        &mut self,
        context: &mut EngineContext,
        cell: &PacketCell,
        source: u32,
        out: &mut Completion,
    ) -> bool {
        let (head, Some(Receive { id, buffers })) = (cell.head(), self.own.posted.front()) else {
            return false;
        };
        let is_short = head.flags & !SOLICITED == SHORT
            && matches!(head.opcode.into(), GPURDMA_WR_SEND | GPURDMA_WR_SEND_IMMEDIATE);
        let [buffer] = &buffers[..] else { return false };
        if !is_short || head.total > SHORT_BYTES.min(buffer.length) {
            return false;
        }
        let Ok(CheckedAddress { address, gpu: None }) = context.reach.local(buffer, Way::Scatter) else {
            return false;
        };
        // SAFETY: the length fits both the cell's body and the checked buffer.
        unsafe { copy_on_host(cell.body(), address, head.total as usize) };
        *out = CompletedReceive::of(*id, &head, source).completion(context.number);
        self.own.posted.pop_front();
        self.own.occupied -= 1;
        true
    }

    pub(super) fn carry_out(
        &mut self,
        context: &mut EngineContext,
        inbound: &Inbound,
        head: Head,
    ) -> Result<(), PacketError> {
        let packet =
            Packet::read(&inbound.channel, inbound.channel.cell(inbound.consumed), head).ok_or(INVALID)?;
        if packet.detail.length >= PIECE / 4 {
            context.note_bulk();
        }
        let opcode = head.opcode.into();
        match (opcode, context.qp_type) {
            (GPURDMA_WR_SEND | GPURDMA_WR_SEND_IMMEDIATE, QpType::Ud) => {
                let fits = packet.detail.key == context.attributes.qkey
                    && packet.detail.length == head.total
                    && head.total <= MTU;
                if fits { self.take_send(context, &packet, &inbound.from) } else { Err(INVALID) }
            }
            (_, QpType::Ud) => Err(INVALID),
            (GPURDMA_WR_SEND | GPURDMA_WR_SEND_IMMEDIATE | GPURDMA_WR_SEND_INVALIDATE, _) => {
                self.take_send(context, &packet, &inbound.from)
            }
            (GPURDMA_WR_WRITE | GPURDMA_WR_WRITE_IMMEDIATE, _) | (_, QpType::Rc) => {
                serve_one_sided(context, &packet, right_for(opcode).ok_or(INVALID)?)?;
                if opcode == GPURDMA_WR_WRITE_IMMEDIATE && packet.is_last() {
                    let receive = self.claim(context)?;
                    self.arrive(
                        context,
                        CompletedReceive::of(receive.id, &head, inbound.from.number),
                        head.flags,
                    );
                }
                Ok(())
            }
            _ => Err(INVALID),
        }
    }

    fn take_send(
        &mut self,
        context: &mut EngineContext,
        packet: &Packet,
        from: &QpLocation,
    ) -> Result<(), PacketError> {
        if packet.detail.offset != 0 && self.filling.is_none() {
            return Err(INVALID);
        }
        let receive = self.claim(context)?;
        match fill(context, packet, &receive, from) {
            Ok(None) => self.filling = Some(receive),
            Ok(Some(arrival)) => self.arrive(context, arrival, packet.head.flags),
            Err(failure) => {
                self.arrive(context, CompletedReceive::failed(receive.id, failure), 0);
                let is_too_long = failure == GPURDMA_WC_LOCAL_LENGTH;
                return Err(PacketError::ReceiveFailed(if is_too_long {
                    GPURDMA_WC_REMOTE_INVALID_REQUEST
                } else {
                    GPURDMA_WC_REMOTE_OPERATION
                }));
            }
        }
        Ok(())
    }

    #[cold]
    pub fn flush(&mut self, context: &EngineContext) {
        while let Some(receive) = self.filling.take().or_else(|| self.own.posted.pop_front()) {
            self.arrive(context, CompletedReceive::failed(receive.id, GPURDMA_WC_FLUSHED), 0);
        }
    }

    /// Forgets its own receives, with no completion. A shared one completes, or nobody would know it was taken.
    pub fn clear(&mut self, context: &EngineContext) {
        if self.shared.is_some() {
            return self.flush(context);
        }
        self.arrivals.clear();
        self.own.posted.clear();
        (self.filling, self.own.occupied) = (None, 0);
    }

    #[inline(always)]
    fn vacate(&mut self, places: usize) {
        match &self.shared {
            Some(shared) => shared.vacate(places as u32),
            None => self.own.occupied -= places as u32,
        }
    }

    pub fn has_completions(&self) -> bool {
        !self.arrivals.is_empty()
    }

    pub fn harvest(&mut self, qp_number: u32, out: &mut [Completion]) -> usize {
        let count = out.len().min(self.arrivals.len());
        if count != 0 {
            out.iter_mut()
                .zip(self.arrivals.drain(..count))
                .for_each(|(out, arrival)| *out = arrival.completion(qp_number));
            self.vacate(count);
        }
        count
    }
}

/// Copies a piece of a send into its receive, and gives the arrival if it was the last.
fn fill(
    context: &mut EngineContext,
    packet: &Packet,
    receive: &Receive,
    from: &QpLocation,
) -> Result<Option<CompletedReceive>, FailureStatus> {
    let Packet { head, detail, .. } = packet;
    let lead = if context.qp_type == QpType::Ud { GPURDMA_GRH_BYTES } else { 0 };
    if u64::from(head.total) + u64::from(lead) > total_length(&receive.buffers) {
        return Err(GPURDMA_WC_LOCAL_LENGTH);
    }
    if head.flags & PROBE != 0 {
        let whole = receive.buffers.first().filter(|buffer| buffer.length >= head.total);
        packet.cell.set_words(whole.map_or([0; 2], |buffer| [buffer.address, buffer.key.into()]));
        return Ok(None);
    }
    let mut arrival = CompletedReceive::of(receive.id, head, from.number);
    // SAFETY: the packet has that much data.
    unsafe {
        context.reach.copy_list(
            &receive.buffers,
            Way::Scatter,
            lead + detail.offset,
            packet.data,
            detail.length,
        )
    }?;
    if lead != 0 {
        let header = route_header(from, context, head.total);
        // SAFETY: the header has that many bytes.
        unsafe {
            context.reach.copy_list(&receive.buffers, Way::Scatter, 0, header.as_ptr() as usize, lead)
        }?;
        (arrival.length, arrival.flags) = (head.total + lead, arrival.flags | GPURDMA_WC_HAS_GRH as u8);
    }
    let invalidates = packet.is_last() && u32::from(head.opcode) == GPURDMA_WR_SEND_INVALIDATE;
    if invalidates && !context.reach.keys.lock().invalidate(context.reach.domain, head.immediate) {
        return Err(GPURDMA_WC_LOCAL_OPERATION);
    }
    Ok(packet.is_last().then_some(arrival))
}

/// An InfiniBand global route header.
fn route_header(from: &QpLocation, context: &EngineContext, length: u32) -> [u8; GPURDMA_GRH_BYTES as usize] {
    let ([_, _, high, low], mut header) = (length.to_be_bytes(), [0; GPURDMA_GRH_BYTES as usize]);
    header[..8].copy_from_slice(&[0x60, 0, 0, 0, high, low, 0x1b, 1]);
    header[8..24].copy_from_slice(&from.gid);
    header[24..].copy_from_slice(&context.hub.gid);
    header
}
