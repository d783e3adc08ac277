//! Carrying out the packets that come to a queue pair.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::channel::{
    CELLS, Cell, Channel, Detail, Head, PIECE, PROBE, SHORT, SHORT_BYTES, SOLICITED, Standing,
};
use super::engine::Context;
use super::link::{Endpoint, Link};
use super::reach::{Place, Way, copy_on_host};
use super::receives::{Receive, Receives, SharedReceives};
use super::{Failure, MTU};
use crate::rdma::abi::*;
use crate::rdma::work::total_length;
use crate::rdma::{Completion, QpType};

/// The right that a one-sided request needs.
pub fn right_for(opcode: u32) -> Option<u32> {
    match opcode {
        GPURDMA_WR_WRITE | GPURDMA_WR_WRITE_IMMEDIATE | GPURDMA_WR_ATOMIC_WRITE => {
            Some(GPURDMA_ACCESS_REMOTE_WRITE)
        }
        GPURDMA_WR_READ => Some(GPURDMA_ACCESS_REMOTE_READ),
        GPURDMA_WR_COMPARE_SWAP | GPURDMA_WR_FETCH_ADD => Some(GPURDMA_ACCESS_REMOTE_ATOMIC),
        _ => None,
    }
}

/// The pause that a `min_rnr_timer` stands for: 0.01 ms, 0.02, 0.03, 0.04, 0.06, 0.08, 0.12 and so on.
fn rnr_pause(code: u32) -> Duration {
    let code = if code == 0 { 32 } else { code };
    Duration::from_micros(if code == 1 { 10 } else { (10 + 5 * u64::from(code % 2)) << (code / 2) })
}

/// The responder's end of a channel.
pub struct Inbound {
    pub channel: Channel,
    pub link: Arc<Link>,
    pub from: Endpoint,
    pub psn: u32,
    consumed: u32,
    /// What the requester learns when this end is dropped.
    farewell: Failure,
}

impl Inbound {
    pub fn new(channel: Channel, link: Arc<Link>, from: Endpoint, psn: u32) -> Self {
        Self { channel, link, from, psn, consumed: 0, farewell: GPURDMA_WC_RETRY_EXCEEDED }
    }

    pub fn announce(&self, standing: Standing) {
        self.channel.set_standing(standing);
        self.link.wake(self.from.number);
    }

    #[inline(always)]
    fn has_packet(&self) -> bool {
        self.channel.cell(self.consumed).holds(self.consumed)
    }

    fn is_deserted(&self) -> bool {
        self.channel.is_abandoned() || self.link.is_dead()
    }
}

impl Drop for Inbound {
    fn drop(&mut self) {
        self.channel.set_standing(Standing::Closed(self.farewell));
        if !self.channel.is_abandoned() {
            self.link.wake(self.from.number);
        }
    }
}

/// Why a packet was not carried out.
enum Hitch {
    NoReceive,
    /// The requester is at fault, and learns this.
    Refused(Failure),
    /// The receive has ended with an error, and the requester learns this.
    ReceiveFailed(Failure),
}

const INVALID: Hitch = Hitch::Refused(GPURDMA_WC_REMOTE_INVALID_REQUEST);

/// A packet whose fields have been copied out and checked against each other.
struct Packet<'a> {
    head: Head,
    detail: Detail,
    cell: &'a Cell,
    /// `detail.length` bytes in the channel.
    data: usize,
}

impl<'a> Packet<'a> {
    fn read(channel: &Channel, cell: &'a Cell, head: Head) -> Option<Self> {
        if head.flags & SHORT != 0 {
            let detail = Detail { length: head.total, ..Default::default() };
            return (head.total <= SHORT_BYTES).then_some(Self { head, detail, cell, data: cell.body() });
        }
        let detail = cell.detail();
        let fits = detail.offset.checked_add(detail.length)? <= head.total;
        Some(Self { head, detail, cell, data: channel.data_of(cell, &detail).filter(|_| fits)? })
    }

    fn is_last(&self) -> bool {
        self.detail.offset + self.detail.length == self.head.total
    }
}

/// A receive that has ended.
#[derive(Clone, Copy)]
struct Arrival {
    id: u64,
    length: u32,
    immediate: u32,
    source: u32,
    status: u8,
    opcode: u8,
    flags: u8,
}

impl Arrival {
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

    fn failed(id: u64, failure: Failure) -> Self {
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
    arrivals: VecDeque<Arrival>,
}

impl Inbox {
    #[inline(always)]
    fn arrive(&mut self, context: &Context, arrival: Arrival, head_flags: u8) {
        self.arrivals.push_back(arrival);
        context.receive_alarm.note_completion(arrival.status != 0 || head_flags & SOLICITED != 0);
    }

    fn claim(&mut self, context: &Context) -> Result<Receive, Hitch> {
        let next = self.filling.take().or_else(|| match &self.shared {
            Some(shared) => shared.take(&context.hub),
            None => self.own.posted.pop_front(),
        });
        next.ok_or(Hitch::NoReceive)
    }

    /// The way of a small send into one buffer of host memory. It changes nothing unless it succeeds.
    #[inline(always)]
    fn try_short_send(&mut self, context: &mut Context, cell: &Cell, head: &Head, source: u32) -> bool {
        let Some(Receive { id, buffers }) = self.own.posted.front() else { return false };
        let is_short = head.flags & !SOLICITED == SHORT
            && matches!(head.opcode.into(), GPURDMA_WR_SEND | GPURDMA_WR_SEND_IMMEDIATE)
            && context.qp_type == QpType::Rc;
        let [buffer] = &buffers[..] else { return false };
        if !is_short || head.total > SHORT_BYTES.min(buffer.length) || self.filling.is_some() {
            return false;
        }
        let Ok(Place { address, gpu: None }) = context.reach.local(buffer, Way::Scatter) else {
            return false;
        };
        // SAFETY: the length fits both the cell's body and the checked buffer.
        unsafe { copy_on_host(cell.body(), address, head.total as usize) };
        self.arrive(context, Arrival::of(*id, head, source), head.flags);
        self.own.posted.pop_front();
        true
    }

    #[inline(never)]
    fn carry_out(&mut self, context: &mut Context, inbound: &Inbound, head: Head) -> Result<(), Hitch> {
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
                    self.arrive(context, Arrival::of(receive.id, &head, inbound.from.number), head.flags);
                }
                Ok(())
            }
            _ => Err(INVALID),
        }
    }

    fn take_send(&mut self, context: &mut Context, packet: &Packet, from: &Endpoint) -> Result<(), Hitch> {
        if packet.detail.offset != 0 && self.filling.is_none() {
            return Err(INVALID);
        }
        let receive = self.claim(context)?;
        match fill(context, packet, &receive, from) {
            Ok(None) => self.filling = Some(receive),
            Ok(Some(arrival)) => self.arrive(context, arrival, packet.head.flags),
            Err(failure) => {
                self.arrive(context, Arrival::failed(receive.id, failure), 0);
                let is_too_long = failure == GPURDMA_WC_LOCAL_LENGTH;
                return Err(Hitch::ReceiveFailed(if is_too_long {
                    GPURDMA_WC_REMOTE_INVALID_REQUEST
                } else {
                    GPURDMA_WC_REMOTE_OPERATION
                }));
            }
        }
        Ok(())
    }

    #[cold]
    pub fn flush(&mut self, context: &Context) {
        while let Some(receive) = self.filling.take().or_else(|| self.own.posted.pop_front()) {
            self.arrive(context, Arrival::failed(receive.id, GPURDMA_WC_FLUSHED), 0);
        }
    }

    /// Forgets every receive, with no completion.
    pub fn clear(&mut self) {
        let taken = self.arrivals.drain(..).count()
            + self.filling.take().iter().count()
            + self.own.posted.drain(..).count();
        self.vacate(taken);
    }

    #[inline(always)]
    fn vacate(&mut self, places: usize) {
        match &self.shared {
            Some(shared) => shared.vacate(places as u32),
            None => self.own.occupied -= places as u32,
        }
    }

    #[inline(always)]
    pub fn completions(&self) -> usize {
        self.arrivals.len()
    }

    #[inline(always)]
    pub fn harvest(&mut self, qp_number: u32, out: &mut [Completion]) -> usize {
        let mut count = 0;
        while count < out.len()
            && let Some(Arrival { id, length, immediate, source, status, opcode, flags }) =
                self.arrivals.pop_front()
        {
            let (status, opcode, flags) = (status.into(), opcode.into(), flags.into());
            out[count] = Completion {
                id,
                status,
                opcode,
                length,
                immediate,
                qp_number,
                source_qp_number: source,
                flags,
                ..Default::default()
            };
            count += 1;
        }
        if count != 0 {
            self.vacate(count);
        }
        count
    }
}

/// Copies a piece of a send into its receive, and gives the arrival if it was the last.
fn fill(
    context: &mut Context,
    packet: &Packet,
    receive: &Receive,
    from: &Endpoint,
) -> Result<Option<Arrival>, Failure> {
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
    let mut arrival = Arrival::of(receive.id, head, from.number);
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
fn route_header(from: &Endpoint, context: &Context, length: u32) -> [u8; GPURDMA_GRH_BYTES as usize] {
    let ([_, _, high, low], mut header) = (length.to_be_bytes(), [0; GPURDMA_GRH_BYTES as usize]);
    header[..8].copy_from_slice(&[0x60, 0, 0, 0, high, low, 0x1b, 1]);
    header[8..24].copy_from_slice(&from.gid);
    header[24..].copy_from_slice(&context.hub.gid);
    header
}

fn serve_one_sided(context: &mut Context, packet: &Packet, right: u32) -> Result<(), Hitch> {
    let Packet { head, detail, .. } = packet;
    let opcode = head.opcode.into();
    let is_atomic = right == GPURDMA_ACCESS_REMOTE_ATOMIC || opcode == GPURDMA_WR_ATOMIC_WRITE;
    if context.attributes.access & right == 0 || is_atomic && (head.total != 8 || detail.address % 8 != 0) {
        return Err(INVALID);
    }
    if head.total == 0 {
        return Ok(());
    }
    // The whole message is checked with each piece, so that a refusal leaves the target untouched.
    let whole = context.reach.remote(detail.key, detail.address, head.total, right, context.number);
    let whole = whole.ok_or(Hitch::Refused(GPURDMA_WC_REMOTE_ACCESS))?;
    let piece = Place { address: whole.address + detail.offset as usize, ..whole };
    let way = if opcode == GPURDMA_WR_READ { Way::Gather } else { Way::Scatter };
    // SAFETY: the piece lies in the message, which lies in the region. The packet has that much data.
    let done = unsafe {
        match is_atomic {
            true => context
                .reach
                .atomic(opcode, whole, packet.cell.words())
                .map(|old| packet.cell.set_words([old, 0])),
            false => context.reach.copy(piece, way, packet.data, detail.length as usize),
        }
    };
    done.map_err(|_| Hitch::Refused(GPURDMA_WC_REMOTE_OPERATION))
}

pub struct Responder {
    /// At most one, unless the queue pair is UD.
    pub inbounds: Vec<Inbound>,
    /// Channels that the queue pair is not ready for.
    offers: Vec<Inbound>,
    pub inbox: Inbox,
    /// Since when the next packet has lacked a receive.
    starved_since: Option<Instant>,
    /// Whether the first packet in RTR is still to come.
    pub awaits_first: bool,
}

impl Responder {
    pub fn new(depth: u32, shared: Option<Arc<SharedReceives>>) -> Self {
        let inbox = Inbox { own: Receives::new(depth), shared, filling: None, arrivals: VecDeque::new() };
        Self { inbounds: Vec::new(), offers: Vec::new(), inbox, starved_since: None, awaits_first: false }
    }

    pub fn offer(&mut self, context: &mut Context, inbound: Inbound) {
        let Some(inbound) = self.try_accept(context, inbound) else { return };
        inbound.announce(Standing::Waiting);
        self.offers.push(inbound);
    }

    /// Follows a change of the queue pair's attributes.
    pub fn reconsider(&mut self, context: &mut Context) {
        let offers = std::mem::take(&mut self.offers).into_iter().filter(|offer| !offer.is_deserted());
        self.offers = offers.filter_map(|offer| self.try_accept(context, offer)).collect();
        self.inbounds.iter().for_each(|inbound| self.publish_access(context, inbound));
    }

    fn try_accept(&mut self, context: &mut Context, inbound: Inbound) -> Option<Inbound> {
        let is_peer = match context.qp_type {
            QpType::Ud => true,
            QpType::Rc => inbound.from == context.peer() && inbound.psn == context.attributes.rq_psn,
            _ => inbound.from == context.peer(),
        };
        if !is_peer || !(GPURDMA_QP_RTR..GPURDMA_QP_ERR).contains(&context.attributes.state) {
            return Some(inbound);
        }
        if context.qp_type != QpType::Ud {
            self.disconnect();
        }
        self.publish_access(context, &inbound);
        inbound.announce(Standing::Listening);
        self.inbounds.push(inbound);
        context.summon_service();
        None
    }

    /// The first request has to be a packet, or there would be no event for it.
    fn publish_access(&self, context: &Context, inbound: &Inbound) {
        let access =
            if self.awaits_first { 0 } else { context.attributes.access | GPURDMA_ACCESS_LOCAL_WRITE };
        inbound.channel.access.store(access, Ordering::SeqCst);
    }

    pub fn disconnect(&mut self) {
        self.inbounds.clear();
        self.starved_since = None;
    }

    pub fn withdraw_offers(&mut self) {
        self.offers.clear();
    }

    /// Drops the channels that nothing more will come through.
    pub fn prune(&mut self) {
        self.offers.retain(|offer| !offer.is_deserted());
        self.inbounds.retain(|inbound| !inbound.is_deserted() || inbound.has_packet());
    }

    #[inline(always)]
    pub fn is_starved(&self) -> bool {
        self.starved_since.is_some()
    }

    /// Carries out packets until `enough` receives have ended, or a ring's worth of each channel is done.
    #[inline(always)]
    pub fn advance(&mut self, context: &mut Context, enough: usize) {
        let mut index = 0;
        while let Some(inbound) = self.inbounds.get(index) {
            if inbound.has_packet() {
                // Datagrams are taken from all channels, so that none starves.
                self.consume(context, index, if context.qp_type == QpType::Ud { usize::MAX } else { enough });
            }
            index += 1;
        }
    }

    #[inline(always)]
    fn consume(&mut self, context: &mut Context, index: usize, enough: usize) {
        if (self.awaits_first || self.is_starved()) && !self.resume(context, index) {
            return;
        }
        let (inbound, inbox) = (&mut self.inbounds[index], &mut self.inbox);
        let (first, mut hitch) = (inbound.consumed, None);
        loop {
            let cell = inbound.channel.cell(inbound.consumed);
            let head = cell.head();
            let is_short = inbox.try_short_send(context, cell, &head, inbound.from.number);
            if !is_short
                && let Err(cause) = inbox.carry_out(context, inbound, head)
                && context.qp_type == QpType::Rc
            {
                hitch = Some((cause, head));
                break;
            }
            inbound.consumed = inbound.consumed.wrapping_add(1);
            if !is_short {
                inbound.channel.consumed.0.store(inbound.consumed, Ordering::Release);
            }
            if inbox.completions() >= enough
                || inbound.consumed.wrapping_sub(first) == CELLS
                || !inbound.has_packet()
            {
                break;
            }
        }
        if inbound.consumed != first {
            inbound.channel.consumed.0.store(inbound.consumed, Ordering::Release);
            if inbound.channel.wake_requester.take() {
                inbound.link.wake(inbound.from.number);
            }
            self.starved_since = None;
            context.note_traffic();
        }
        if let Some((hitch, head)) = hitch {
            self.handle(context, hitch, &head);
        }
    }

    /// Returns whether the channel is still there.
    #[cold]
    fn resume(&mut self, context: &mut Context, index: usize) -> bool {
        if std::mem::take(&mut self.awaits_first) {
            context.raise(GPURDMA_EVENT_ESTABLISHED);
            self.publish_access(context, &self.inbounds[index]);
        }
        // A requester that has given up would not have sent the message again.
        if self.is_starved() && self.inbounds[index].channel.is_abandoned() {
            self.disconnect();
        }
        !self.inbounds.is_empty()
    }

    /// Only a reliable connection stops for a hitch. The others lose the packet.
    #[cold]
    fn handle(&mut self, context: &mut Context, hitch: Hitch, head: &Head) {
        self.inbounds[0].farewell = match hitch {
            Hitch::NoReceive => {
                let since = *self.starved_since.get_or_insert_with(Instant::now);
                let pause = rnr_pause(context.attributes.min_rnr_timer);
                if head.rnr_retry >= 7 || since.elapsed() < pause * head.rnr_retry.into() {
                    return context.summon_service();
                }
                GPURDMA_WC_RNR_RETRY_EXCEEDED
            }
            Hitch::Refused(failure) => {
                let is_access = failure == GPURDMA_WC_REMOTE_ACCESS;
                context.attributes.state = GPURDMA_QP_ERR;
                context.raise(if is_access {
                    GPURDMA_EVENT_QP_ACCESS_ERROR
                } else {
                    GPURDMA_EVENT_QP_REQUEST_ERROR
                });
                failure
            }
            Hitch::ReceiveFailed(failure) => {
                context.attributes.state = GPURDMA_QP_ERR;
                failure
            }
        };
        self.disconnect();
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn rnr_pauses_are_those_of_infiniband() {
        let pauses = [1, 2, 3, 4, 5, 12, 13, 31, 0].map(|code| super::rnr_pause(code).as_micros());
        assert_eq!(pauses, [10, 20, 30, 40, 60, 640, 960, 491_520, 655_360]);
    }
}
