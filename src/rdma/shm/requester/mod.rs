//! A send queue: its requests, from the post to the poll of their completions.

mod issue;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use self::issue::IssueProgress;
pub use self::issue::PostedRequest;
use super::FailureStatus;
use super::channel::ChannelStatus;
use super::engine::EngineContext;
use super::keys::BoundWindow;
use super::link::QpLocation;
use super::outbound::{Outbound, has_reached};
use super::reach::{Way, copy_on_host};
use super::receives::{Buffers, keep};
use crate::device::heap;
use crate::error::Result;
use crate::rdma::abi::*;
use crate::rdma::provider::queue_full;
use crate::rdma::work::{completion_opcode, total_length};
use crate::rdma::{Buffer, Completion, QpType, SendRequest};

/// A request that could not be issued during its post.
struct DeferredRequest {
    request: SendRequest,
    buffers: Buffers,
    destination: QpLocation,
    binding: Option<Box<BoundWindow>>,
    /// What `buffers` points at, if the request is inline.
    _inline: Vec<u8>,
}

// SAFETY: the pointers in `request` are never followed.
unsafe impl Send for DeferredRequest {}

impl DeferredRequest {
    fn new(work: &PostedRequest) -> Self {
        let (mut buffers, mut inline) = (keep(work.buffers), Vec::new());
        if work.way() == Way::Inline {
            inline = vec![0; total_length(work.buffers) as usize];
            let whole = Buffer { address: inline.as_mut_ptr() as u64, length: inline.len() as u32, key: 0 };
            work.buffers.iter().fold(whole.address as usize, |to, buffer| {
                // SAFETY: inline data is valid during its post, and there is room for all of it.
                unsafe { copy_on_host(buffer.address as usize, to, buffer.length as usize) };
                to + buffer.length as usize
            });
            buffers = keep(&[whole]);
        }
        let binding = work.binding.cloned().map(Box::new);
        Self { request: *work.request, buffers, destination: work.destination, binding, _inline: inline }
    }

    fn work(&self) -> PostedRequest<'_> {
        PostedRequest {
            request: &self.request,
            buffers: &self.buffers,
            destination: self.destination,
            binding: self.binding.as_deref(),
        }
    }
}

/// What a completion needs to know of its request.
#[derive(Clone, Copy)]
struct Ticket {
    id: u64,
    length: u32,
    /// It has ended once this many packets are acknowledged.
    end: u32,
    opcode: u8,
    signaled: bool,
}

struct Ended {
    ticket: Ticket,
    status: u32,
    /// Its own place in the queue, and those of the unsignaled requests before it.
    places: u32,
}

/// A wait for the responder.
#[derive(Default)]
struct Stall {
    polls: u32,
    since: Option<Instant>,
    nudged: bool,
    should_yield: bool,
}

impl Stall {
    fn duration(&mut self) -> Duration {
        self.since.get_or_insert_with(Instant::now).elapsed()
    }
}

#[derive(Default)]
pub struct Requester {
    /// The connection, or the way to the latest datagram's destination.
    pub outbound: Option<Outbound>,
    other_destinations: FxHashMap<QpLocation, Outbound>,
    backlog: VecDeque<DeferredRequest>,
    /// How far the first of the backlog has come.
    cursor: IssueProgress,
    in_flight: VecDeque<Ticket>,
    signaled_in_flight: u32,
    ended: VecDeque<Ended>,
    occupied: u32,
    /// The places that the lists have memory for. It grows up to the depth.
    places: u32,
    ended_unsignaled: u32,
    /// Whether it has refused a request, and none has ended since.
    is_jammed: bool,
    stall: Stall,
}

impl Requester {
    /// A responder that is polling answers well within this.
    const NUDGE_AFTER: Duration = Duration::from_micros(30);
    /// The least that a responder gets to notice a new channel, since a thread has to run for that.
    const TIME_TO_NOTICE: Duration = Duration::from_secs(10);

    /// # Safety
    /// The request's list and inline data are valid, and a datagram's `ah` points at a GID.
    #[inline(always)]
    pub unsafe fn post(
        &mut self,
        context: &mut EngineContext,
        request: &SendRequest,
        binding: Option<&BoundWindow>,
    ) -> Result<()> {
        if self.occupied == self.places {
            self.make_room(context)?;
        }
        let is_next = self.backlog.is_empty() && context.attributes.state == GPURDMA_QP_RTS;
        if !is_next {
            heap::check()?;
        }
        self.occupied += 1;
        // SAFETY: the caller's requests point at valid lists.
        let buffers = unsafe { request.list() };
        let work = PostedRequest { request, buffers, destination: QpLocation::default(), binding };
        if !(is_next && self.try_shortcut(context, &work)) {
            let is_datagram = context.qp_type == QpType::Ud;
            // SAFETY: a datagram's `ah` points at a GID.
            let gid = if is_datagram { unsafe { *request.ah.cast() } } else { Default::default() };
            self.post_in_general(
                context,
                &PostedRequest { destination: QpLocation { gid, number: request.remote_number }, ..work },
                is_next,
            );
        }
        Ok(())
    }

    /// Adds places, or else frees those of unsignaled requests that have ended, and that no completion stands for.
    #[cold]
    fn make_room(&mut self, context: &mut EngineContext) -> Result<()> {
        let places = (2 * self.places + 1).min(context.attributes.capacity.send_depth);
        if places > self.places {
            heap::check()?;
            heap::reserve_queue(&mut self.backlog, places as usize)?;
            heap::reserve_queue(&mut self.in_flight, places as usize)?;
            heap::reserve_queue(&mut self.ended, places as usize)?;
            self.places = places;
            return Ok(());
        }
        self.advance(context);
        let freed = std::mem::take(&mut self.ended_unsignaled);
        self.occupied -= freed;
        if freed != 0 {
            return Ok(());
        }
        // The layer above hides some completions.
        if self.has_completions() {
            context.send_alarm.note_room()
        } else {
            self.is_jammed = true
        }
        Err(queue_full("send", self.occupied))
    }

    #[inline(never)]
    fn post_in_general(&mut self, context: &mut EngineContext, work: &PostedRequest, is_next: bool) {
        let outcome = if is_next { self.issue(context, work) } else { Ok(false) };
        if outcome == Ok(true) {
            return self.retire(context);
        }
        self.backlog.push_back(DeferredRequest::new(work));
        self.cursor.failure = self.cursor.failure.or(outcome.err());
        if self.cursor.failure.is_some() || context.flushes_sends() {
            self.advance(context);
        }
    }

    /// Follows a batch of posts.
    #[inline(always)]
    pub fn ring_doorbell(&mut self, context: &mut EngineContext) {
        if let Some(outbound) = &mut self.outbound {
            outbound.ring_doorbell();
            if !outbound.is_sound() {
                context.summon_service();
            }
        }
    }

    #[inline(always)]
    fn launch(&mut self, ticket: Ticket) {
        self.signaled_in_flight += u32::from(ticket.signaled);
        self.in_flight.push_back(ticket);
    }

    #[inline(always)]
    fn end(&mut self, context: &EngineContext, ticket: Ticket, status: u32) {
        self.ended_unsignaled += 1;
        if self.is_jammed {
            self.is_jammed = false;
            context.send_alarm.note_room();
        }
        if ticket.signaled || status != GPURDMA_WC_SUCCESS {
            self.ended.push_back(Ended {
                ticket,
                status,
                places: std::mem::take(&mut self.ended_unsignaled),
            });
            context.send_alarm.note_completion(status != GPURDMA_WC_SUCCESS);
        }
    }

    /// Ends the requests that are acknowledged, or need not be.
    fn retire(&mut self, context: &EngineContext) {
        let acknowledged = self
            .outbound
            .as_ref()
            .filter(|_| context.qp_type == QpType::Rc)
            .map(|outbound| outbound.acknowledged);
        while let Some(&ticket) = self
            .in_flight
            .front()
            .filter(|ticket| acknowledged.is_none_or(|count| has_reached(count, ticket.end)))
        {
            self.in_flight.pop_front();
            self.signaled_in_flight -= u32::from(ticket.signaled);
            self.end(context, ticket, GPURDMA_WC_SUCCESS);
        }
    }

    /// Ends the oldest request with `failure`, and flushes the others.
    #[cold]
    pub fn flush(&mut self, context: &EngineContext, mut failure: FailureStatus) {
        self.await_copy(context);
        self.in_flight.extend(self.backlog.drain(..).map(|waiting| waiting.work().ticket(context, 0)));
        while let Some(ticket) = self.in_flight.pop_front() {
            self.end(context, ticket, std::mem::replace(&mut failure, GPURDMA_WC_FLUSHED));
        }
        (self.signaled_in_flight, self.cursor, self.stall) = Default::default();
    }

    pub fn await_copy(&mut self, context: &EngineContext) {
        if let Some(outbound) =
            self.outbound.as_mut().filter(|outbound| outbound.borrowings.copying.is_some())
        {
            let _ = context.reach.await_copies().inspect_err(|cause| log::warn!("{cause}"));
            let _ = outbound.finish_copy(context);
        }
    }

    /// Stops all traffic. What the responder has carried out still counts as a success.
    pub fn disconnect(&mut self, context: &mut EngineContext) {
        self.await_copy(context);
        if let Some(outbound) = &mut self.outbound {
            outbound.refresh(&mut context.reach);
        }
        if self.outbound.is_some() {
            self.retire(context);
        }
        self.flush(context, GPURDMA_WC_FLUSHED);
        self.outbound = None;
        self.other_destinations.clear();
    }

    #[cold]
    fn fail(&mut self, context: &mut EngineContext, failure: FailureStatus) {
        self.flush(context, failure);
        context.attributes.state =
            if context.qp_type == QpType::Rc { GPURDMA_QP_ERR } else { GPURDMA_QP_SQE };
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.is_empty() && self.backlog.is_empty()
    }

    /// Whether a request has begun and not ended.
    pub fn is_sending(&self) -> bool {
        !self.in_flight.is_empty() || self.cursor.has_begun() || self.is_copying()
    }

    pub fn is_copying(&self) -> bool {
        self.outbound.as_ref().is_some_and(|outbound| outbound.borrowings.copying.is_some())
    }

    /// Whether a poll should look at the responder's count. Each look costs the responder a cache miss.
    #[inline(always)]
    pub fn awaits_news(&self) -> bool {
        self.signaled_in_flight != 0
            || !self.backlog.is_empty()
            || self.outbound.as_ref().is_some_and(|outbound| {
                !outbound.fetches.is_empty() || !outbound.is_sound() && !self.in_flight.is_empty()
            })
    }

    /// Whether it waits for something that rings no doorbell.
    pub fn needs_clock(&self, context: &EngineContext) -> bool {
        let is_patient =
            context.qp_type == QpType::Rc && self.outbound.as_ref().is_some_and(Outbound::is_sound);
        self.is_copying() || !(is_patient || self.is_idle())
    }

    #[inline(never)]
    pub fn advance(&mut self, context: &mut EngineContext) {
        if context.flushes_sends() {
            return self.flush(context, GPURDMA_WC_FLUSHED);
        }
        if self.outbound.as_mut().is_some_and(|outbound| outbound.refresh(&mut context.reach)) {
            self.stall = Stall::default();
            context.note_traffic();
        }
        if !self.backlog.is_empty() {
            self.issue_backlog(context);
        }
        self.retire(context);
        if self.is_idle() {
            return self.stall = Stall::default();
        }
        let own_failure = self.cursor.failure.filter(|_| self.in_flight.is_empty());
        match own_failure.or_else(|| self.connection_failure(context)) {
            Some(failure) => self.fail(context, failure),
            None => self.nudge(),
        }
    }

    fn issue_backlog(&mut self, context: &mut EngineContext) {
        let mut backlog = std::mem::take(&mut self.backlog);
        while let Some(waiting) = backlog.front().filter(|_| self.cursor.failure.is_none()) {
            if context.attributes.state != GPURDMA_QP_RTS && !self.cursor.has_begun() && !self.is_copying() {
                break;
            }
            match self.issue(context, &waiting.work()) {
                Ok(true) => drop(backlog.pop_front()),
                Ok(false) => break,
                Err(failure) => self.cursor.failure = Some(failure),
            }
        }
        self.backlog = backlog;
        self.outbound.iter_mut().for_each(Outbound::ring_doorbell);
    }

    fn connection_failure(&mut self, context: &EngineContext) -> Option<FailureStatus> {
        let is_held_back = context.attributes.state == GPURDMA_QP_SQD && !self.is_sending();
        let outbound = self.outbound.as_ref().filter(|_| context.qp_type == QpType::Rc && !is_held_back)?;
        let least = match outbound.channel.status() {
            ChannelStatus::Unseen => Self::TIME_TO_NOTICE,
            ChannelStatus::Waiting => Duration::ZERO,
            _ => Duration::MAX,
        };
        let (timeout, tries) = (context.attributes.timeout, context.attributes.retry_count + 1);
        let allowed = (Duration::from_nanos(4096 << timeout) * tries).max(least);
        let is_overdue = timeout != 0 && least != Duration::MAX && self.stall.duration() > allowed;
        outbound.broken.or(is_overdue.then_some(GPURDMA_WC_RETRY_EXCEEDED))
    }

    /// Wakes the responder's service thread if its program seems to have stopped polling.
    fn nudge(&mut self) {
        let stall = &mut self.stall;
        stall.polls = stall.polls.wrapping_add(1);
        if let Some(outbound) =
            self.outbound.as_ref().filter(|outbound| outbound.borrowings.copying.is_none())
            && stall.polls.is_multiple_of(32)
            && stall.duration() > Self::NUDGE_AFTER
        {
            stall.should_yield = true;
            if !std::mem::replace(&mut stall.nudged, true) {
                outbound.link.wake(outbound.to.number);
            }
        }
    }

    /// Whether the thread that it waits for may be waiting for this core.
    #[inline(always)]
    pub fn should_yield(&mut self) -> bool {
        self.stall.should_yield && std::mem::take(&mut self.stall.should_yield)
    }

    #[inline(always)]
    pub fn has_completions(&self) -> bool {
        !self.ended.is_empty()
    }

    #[inline(always)]
    pub fn harvest(&mut self, qp_number: u32, out: &mut [Completion]) -> usize {
        let mut count = 0;
        while count < out.len()
            && let Some(Ended { ticket, status, places }) = self.ended.pop_front()
        {
            let opcode = completion_opcode(ticket.opcode.into());
            out[count] = Completion {
                id: ticket.id,
                status,
                opcode,
                length: ticket.length,
                qp_number,
                ..Default::default()
            };
            self.occupied -= places;
            count += 1;
        }
        count
    }
}
