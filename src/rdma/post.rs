//! Posting. Plain requests go to the provider as they are; the others are checked and copied first.

use std::sync::Arc;

use smallvec::SmallVec;

use super::abi::*;
use super::admission::check_receive;
use super::watch::Account;
use super::work::total_length;
use super::{AddressHandle, Buffer, Domain, QpType, QueuePair, ReceiveRequest, SendRequest};
use crate::device::{Access, heap};
use crate::error::{Result, bail, ensure, error};

/// Batches up to this long are copied without allocating.
const USUAL_BATCH: usize = 32;

/// Turns the `ah` of a request into its object.
pub type Resolver = fn(*mut gpurdma_ah) -> Result<Arc<AddressHandle>>;

/// Posts the requests before the first that `prepare` refuses, and then reports that one.
#[inline(never)]
fn post_prepared<R>(
    account: &Account,
    requests: &[R],
    posted: &mut usize,
    mut prepare: impl FnMut(&R) -> Result<R>,
    id: fn(&R) -> u64,
    post: impl FnOnce(&[R], &mut usize) -> Result<()>,
) -> Result<()> {
    heap::check_room(requests.len(), 4 * size_of::<R>())?;
    let mut ready = SmallVec::<[R; USUAL_BATCH]>::new();
    let refusal = requests.iter().try_for_each(|request| prepare(request).map(|request| ready.push(request)));
    if !ready.is_empty() {
        post(&ready, posted).inspect_err(|_| account.withdraw(ready[*posted..].iter().map(id)))?;
    }
    refusal.map_err(|cause| cause.context(format_args!("request {} of the batch", ready.len())))
}

/// # Safety
/// The requests' lists are valid.
#[inline(always)]
pub(super) unsafe fn post_receives(
    domain: &Domain,
    account: &Account,
    max_buffers: u32,
    requests: &[ReceiveRequest],
    posted: &mut usize,
    post: impl FnOnce(&[ReceiveRequest], &mut usize) -> Result<()>,
) -> Result<()> {
    let is_plain = |request: &ReceiveRequest| {
        request.buffer_count == 1 && request.reserved == 0 && !request.buffers.is_null()
    };
    if !requests.is_empty() && domain.watched.is_empty() && requests.iter().all(is_plain) {
        return post(requests, posted);
    }
    let prepare = |request: &ReceiveRequest| {
        check_receive(request, max_buffers)?;
        // SAFETY: the caller's requests point at valid lists.
        let holds = domain.watched.begin(unsafe { request.list() }, Access::Write, &domain.nic)?;
        let id = if holds.is_empty() { request.id } else { account.enter(request.id, false, holds) };
        Ok(ReceiveRequest { id, ..*request })
    };
    post_prepared(account, requests, posted, prepare, |request| request.id, post)
}

impl QueuePair {
    /// `posted` starts at 0.
    ///
    /// # Safety
    /// The lists and the inline data that the requests point at are valid.
    #[inline(always)]
    pub unsafe fn post_send(
        &self,
        requests: &[SendRequest],
        posted: &mut usize,
        resolve: Resolver,
    ) -> Result<()> {
        // SAFETY: the caller's requests point at valid lists and inline data.
        unsafe {
            if !requests.is_empty()
                && self.has_reached(GPURDMA_QP_RTS)
                && self.domain.watched.is_empty()
                && self.rules.are_plain(requests)
            {
                self.inner.post_send(requests, posted)
            } else {
                self.post_checked(requests, posted, resolve)
            }
        }
    }

    /// # Safety
    /// As for [`QueuePair::post_send`].
    #[inline(never)]
    unsafe fn post_checked(
        &self,
        requests: &[SendRequest],
        posted: &mut usize,
        resolve: Resolver,
    ) -> Result<()> {
        self.check_can_send()?;
        let mut destinations = SmallVec::<[Arc<AddressHandle>; USUAL_BATCH]>::new();
        let prepare = |request: &SendRequest| {
            let mut request = *request;
            // SAFETY: the caller's requests point at valid lists.
            let buffers = unsafe { self.rules.check(&request).map(|()| request.list()) }?;
            if self.options.qp_type == QpType::Ud {
                destinations.push(self.address_datagram(&mut request, total_length(buffers), resolve)?);
            }
            if request.flags & GPURDMA_SEND_INLINE == 0 {
                let access = if request.fetches() { Access::Write } else { Access::Read };
                let holds = self.domain.watched.begin(buffers, access, &self.domain.nic)?;
                if !holds.is_empty() {
                    let is_silent = request.flags & GPURDMA_SEND_SIGNALED == 0 && !self.options.signal_all;
                    request.id = self.account.enter(request.id, is_silent, holds);
                    request.flags |= GPURDMA_SEND_SIGNALED;
                }
            }
            Ok(request)
        };
        // SAFETY: the caller's requests point at valid lists and inline data.
        let post = |ready: &[SendRequest], posted: &mut usize| unsafe { self.inner.post_send(ready, posted) };
        post_prepared(&self.account, requests, posted, prepare, |request| request.id, post)
    }

    /// Puts the provider's address handle in the request, and returns its owner.
    fn address_datagram(
        &self,
        request: &mut SendRequest,
        length: u64,
        resolve: Resolver,
    ) -> Result<Arc<AddressHandle>> {
        // Cards drop a longer one in silence.
        let mtu = self.domain.nic.mtu();
        let fits = length <= mtu.into() || request.opcode == GPURDMA_WR_TSO;
        ensure!(fits, Limit, "a datagram holds at most the port's MTU of {mtu} bytes, not {length}");
        let destination = if request.ah.is_null() {
            let Some((destination, peer)) = self.default_peer.read().clone() else {
                bail!(InvalidArgument, "a datagram needs `ah`, unless its queue pair was connected to a peer")
            };
            (request.remote_number, request.remote_qkey) = (peer.qp_number, peer.qkey);
            destination
        } else {
            resolve(request.ah)?
        };
        self.domain.check_owns(&destination.domain, "address handle")?;
        request.ah = destination.token().cast();
        Ok(destination)
    }

    /// # Safety
    /// The requests' lists are valid.
    #[inline(always)]
    pub unsafe fn post_receive(&self, requests: &[ReceiveRequest], posted: &mut usize) -> Result<()> {
        if self.capacity.receive_depth == 0 || !self.has_reached(GPURDMA_QP_INIT) {
            let has_queue = self.capacity.receive_depth != 0;
            ensure!(
                has_queue,
                InvalidArgument,
                "this queue pair has no receive queue; post to the shared one"
            );
            self.check_reached(GPURDMA_QP_INIT, "receives")?;
        }
        // SAFETY: the caller's requests point at valid lists.
        unsafe {
            let post =
                |requests: &[ReceiveRequest], posted: &mut usize| self.inner.post_receive(requests, posted);
            post_receives(
                &self.domain,
                &self.account,
                self.capacity.max_receive_buffers,
                requests,
                posted,
                post,
            )
        }
    }

    /// Posts one request that is not inline, with these buffers.
    #[inline]
    pub fn post(&self, request: SendRequest, buffers: &[Buffer]) -> Result<()> {
        // SAFETY: nothing is inline.
        unsafe {
            self.post_one(SendRequest { flags: request.flags & !GPURDMA_SEND_INLINE, ..request }, buffers)
        }
    }

    /// # Safety
    /// Inline data is valid.
    #[inline(always)]
    unsafe fn post_one(&self, request: SendRequest, buffers: &[Buffer]) -> Result<()> {
        let (buffer_count, header) = (buffers.len() as u32, std::ptr::null());
        let request = SendRequest { buffers: buffers.as_ptr(), buffer_count, header, ..request };
        // SAFETY: the list is a slice, and the caller keeps inline data valid for the call.
        unsafe {
            self.post_send(&[request], &mut 0, |_| Err(error!(Internal, "a request has an address handle")))
        }
    }

    #[inline]
    pub fn receive(&self, id: u64, buffers: &[Buffer]) -> Result<()> {
        let request =
            ReceiveRequest { id, buffers: buffers.as_ptr(), buffer_count: buffers.len() as u32, reserved: 0 };
        // SAFETY: the list is a slice.
        unsafe { self.post_receive(&[request], &mut 0) }
    }
}
