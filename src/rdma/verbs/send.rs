//! Posting to a send queue, by ibv_post_send or by the ibv_wr_* calls.

use std::ffi::c_int;

use rdma_mummy_sys::{self as sys, ibv_qp, ibv_qp_ex, ibv_send_wr};

use super::call::{blank, failure, outcome};
use super::cq::Feed;
use super::request::{add_buffer, add_operation, fill, new_chain};
use super::work_queue::SendSlot;
use crate::diagnostics::fault::{self, FaultSite};
use crate::error::{Error, Result, error};
use crate::rdma::abi::*;
use crate::rdma::provider::Bind;
use crate::rdma::{QpType, SendRequest};
use crate::sync::spin_lock::SpinLock;

/// How many of a list came before the one that the driver refused.
#[cold]
pub fn accepted<T>(list: &[T], refused: *mut T) -> usize {
    list.iter().position(|request| std::ptr::eq(request, refused)).unwrap_or(0)
}

#[cold]
pub fn refusal(code: c_int, index: usize) -> Error {
    match outcome(code).expect_err("a failure") {
        cause if cause.raw_os_error() == Some(libc::ENOMEM) => {
            error!(
                QueueFull,
                "the driver has no room for request {index} of the batch; poll, and post the rest again"
            )
        }
        cause => failure(format_args!("post request {index} of the batch"), cause),
    }
}

/// Kept between posts, so that they do not allocate.
struct PostScratch {
    single: ibv_send_wr,
    chain: Vec<ibv_send_wr>,
    refused: *mut ibv_send_wr,
    inline: Vec<u8>,
}

// SAFETY: its pointers are used only during a post.
unsafe impl Send for PostScratch {}

pub struct SendQueue {
    scratch: SpinLock<PostScratch>,
    feed: Feed,
    pair: *mut ibv_qp,
    /// Null on a basic queue pair.
    extended: *mut ibv_qp_ex,
    qp_type: QpType,
    /// Opcodes from here on need more than an address, a key and immediate data.
    first_special: u32,
    /// One less than a period of requests. A batch that ends one is signaled, so a full queue always drains.
    signal_mask: u32,
    /// Soft-RoCE's ibv_wr_set_sge_list counts each buffer as long as the first.
    miscounts_lists: bool,
}

// SAFETY: the queue pair is thread-safe, and its batches are built under the spin lock.
unsafe impl Send for SendQueue {}
// SAFETY: threads that share it post one at a time, under the spin lock.
unsafe impl Sync for SendQueue {}

impl SendQueue {
    pub fn new(
        feed: Feed,
        pair: *mut ibv_qp,
        extended: *mut ibv_qp_ex,
        qp_type: QpType,
        max_inline: u32,
        is_soft_roce: bool,
    ) -> Self {
        let depth = feed.work_queue.depth;
        let (links, bytes) = if extended.is_null() { (depth.min(32), 0) } else { (0, max_inline) };
        let names_peer = matches!(qp_type, QpType::Ud | QpType::XrcSend);
        Self {
            scratch: SpinLock::new(PostScratch {
                // SAFETY: it is a plain struct.
                single: unsafe { blank() },
                chain: new_chain(links as usize),
                refused: std::ptr::null_mut(),
                inline: Vec::with_capacity(bytes as usize),
            }),
            feed,
            pair,
            extended,
            qp_type,
            first_special: if names_peer { 0 } else { GPURDMA_WR_COMPARE_SWAP },
            signal_mask: (1 << (depth / 2).max(1).ilog2()) - 1,
            miscounts_lists: is_soft_roce,
        }
    }

    pub fn is_extended(&self) -> bool {
        !self.extended.is_null()
    }

    pub fn clear(&self) {
        let _scratch = self.scratch.lock();
        self.feed.clear();
    }

    /// What to add to the flags of the last of `count` requests.
    #[inline(always)]
    fn forced_flags(&self, first: u32, count: usize) -> u32 {
        let ends_period = (first & self.signal_mask) as usize + count > self.signal_mask as usize;
        if ends_period { GPURDMA_SEND_SIGNALED } else { 0 }
    }

    #[inline(always)]
    fn is_special(&self, request: &SendRequest) -> bool {
        request.opcode >= self.first_special || request.buffer_count != 1
    }

    /// # Safety
    /// There is at least one request, and the lists and inline data that they point at are valid.
    #[inline(always)]
    pub unsafe fn post(&self, requests: &[SendRequest], posted: &mut usize) -> Result<()> {
        // SAFETY: the caller's requests point at valid lists and inline data.
        unsafe {
            match requests {
                [only] if !self.is_special(only) && !fault::is_armed(FaultSite::Verbs) => {
                    self.post_one(only, posted)
                }
                _ => self.post_many(requests, posted),
            }
        }
    }

    /// For a driver whose doorbell is a cancellation point.
    ///
    /// # Safety
    /// As for [`SendQueue::post`].
    #[inline(never)]
    pub unsafe fn post_uncancelled(&self, requests: &[SendRequest], posted: &mut usize) -> Result<()> {
        // SAFETY: the caller's requests point at valid lists and inline data.
        crate::sync::wait::uncancelled(|| unsafe { self.post(requests, posted) })
    }

    /// The commonest post, with nothing to keep in registers across the driver's calls.
    ///
    /// # Safety
    /// As for [`SendQueue::post`], and the request is not special.
    #[inline(always)]
    unsafe fn post_one(&self, request: &SendRequest, posted: &mut usize) -> Result<()> {
        let work_queue = &*self.feed.work_queue;
        let Some(mut scratch) = self.scratch.try_lock().filter(|_| work_queue.room().1 != 0) else {
            // SAFETY: the caller's requests point at valid lists and inline data.
            return unsafe { self.post_many(std::slice::from_ref(request), posted) };
        };
        let count = work_queue.next();
        work_queue.advance_to(count.wrapping_add(1));
        *posted = 1;
        // SAFETY: the caller's requests point at valid lists and inline data. We hold the spin lock, and there is room.
        let code = unsafe {
            let (id, forced) = (work_queue.ring().enter(count, request.slot()), self.forced_flags(count, 1));
            if self.extended.is_null() {
                let PostScratch { single, refused, .. } = &mut *scratch;
                fill(single, id, request);
                single.send_flags |= forced;
                sys::ibv_post_send(self.pair, single, refused)
            } else {
                let pair = self.extended;
                ((*pair).wr_id, (*pair).wr_flags) = (id, request.flags | forced);
                sys::ibv_wr_start(pair);
                add_operation(pair, request);
                add_buffer(pair, &*request.buffers, request.flags);
                sys::ibv_wr_complete(pair)
            }
        };
        if code != 0 {
            work_queue.advance_to(work_queue.next().wrapping_sub(1));
            *posted = 0;
            return Err(refusal(code, 0));
        }
        Ok(())
    }

    /// # Safety
    /// As for [`SendQueue::post`].
    #[inline(never)]
    unsafe fn post_many(&self, requests: &[SendRequest], posted: &mut usize) -> Result<()> {
        fault::check(FaultSite::Verbs)?;
        let (mut scratch, work_queue) = (self.scratch.lock(), &*self.feed.work_queue);
        let (first, room) = work_queue.room();
        if room == 0 {
            return Err(self.feed.jam());
        }
        let fitting = &requests[..requests.len().min(room)];
        // SAFETY: the caller's requests point at valid lists and inline data. We hold the spin lock, and there is room.
        let (code, count) = unsafe {
            if self.extended.is_null() {
                self.post_basic(&mut scratch, first, fitting)
            } else {
                self.post_extended(&mut scratch, first, fitting)
            }
        };
        work_queue.advance_to(first.wrapping_add(count as u32));
        *posted = count;
        match code {
            0 if count == requests.len() => Ok(()),
            0 => Err(self.feed.jam()),
            _ => Err(refusal(code, count)),
        }
    }

    /// Returns the driver's code, and how many it took.
    ///
    /// # Safety
    /// As for [`SendQueue::post`] and [`WorkQueueView::enter`](super::work_queue::WorkQueueView::enter).
    #[inline(never)]
    unsafe fn post_basic(
        &self,
        scratch: &mut PostScratch,
        first: u32,
        requests: &[SendRequest],
    ) -> (c_int, usize) {
        let PostScratch { chain, refused, .. } = scratch;
        if chain.len() < requests.len() {
            *chain = new_chain(requests.len().next_power_of_two());
        }
        let (ring, first_special, head) =
            (self.feed.work_queue.ring(), self.first_special, chain.as_mut_ptr());
        // SAFETY: the chain has a link for each request, whose lists and inline data are valid for the call.
        let code = unsafe {
            let (mut link, mut count) = (head, first);
            for request in requests {
                fill(link, ring.enter(count, request.slot()), request);
                if request.opcode >= first_special {
                    self.fill_special(&mut *link, request);
                }
                (link, count) = (link.add(1), count.wrapping_add(1));
            }
            let last = link.sub(1);
            (*last).send_flags |= self.forced_flags(first, requests.len());
            (*last).next = std::ptr::null_mut();
            *refused = std::ptr::null_mut();
            let code = sys::ibv_post_send(self.pair, head, refused);
            (*last).next = link;
            code
        };
        (code, if code == 0 { requests.len() } else { accepted(chain, *refused) })
    }

    #[inline(never)]
    fn fill_special(&self, link: &mut ibv_send_wr, request: &SendRequest) {
        let &SendRequest { remote_address: remote_addr, remote_key: rkey, operand, compare, .. } = request;
        match request.opcode {
            GPURDMA_WR_COMPARE_SWAP => {
                link.wr.atomic = sys::atomic_t { remote_addr, compare_add: compare, swap: operand, rkey }
            }
            GPURDMA_WR_FETCH_ADD => {
                link.wr.atomic = sys::atomic_t { remote_addr, compare_add: operand, swap: 0, rkey }
            }
            GPURDMA_WR_INVALIDATE | GPURDMA_WR_SEND_INVALIDATE => {
                link.imm_data_invalidated_rkey_union.invalidated_rkey = rkey
            }
            GPURDMA_WR_TSO => {
                let (hdr_sz, mss) = (request.header_length as u16, request.segment_size as u16);
                link.bind_mw_tso_union.tso = sys::tso_t { hdr: request.header.cast_mut(), hdr_sz, mss };
            }
            _ => {}
        }
        link.qp_type.xrc.remote_srqn = request.remote_number;
        if self.qp_type == QpType::Ud {
            link.wr.ud = sys::ud_t {
                ah: request.ah.cast(),
                remote_qpn: request.remote_number,
                remote_qkey: request.remote_qkey,
            };
        }
    }

    /// As [`SendQueue::post_basic`]. The driver takes all or nothing.
    ///
    /// # Safety
    /// The same, and the queue pair is extended.
    #[inline(never)]
    unsafe fn post_extended(
        &self,
        scratch: &mut PostScratch,
        first: u32,
        requests: &[SendRequest],
    ) -> (c_int, usize) {
        let (ring, pair, mut count) = (self.feed.work_queue.ring(), self.extended, first);
        let (last, forced) =
            (requests.as_ptr_range().end.wrapping_sub(1), self.forced_flags(first, requests.len()));
        // SAFETY: the caller's requests point at valid lists and inline data. The batch that starts here ends here.
        unsafe {
            sys::ibv_wr_start(pair);
            for request in requests {
                ((*pair).wr_id, (*pair).wr_flags) = (ring.enter(count, request.slot()), request.flags);
                if std::ptr::eq(request, last) {
                    (*pair).wr_flags |= forced;
                }
                if !self.is_special(request) {
                    add_operation(pair, request);
                    add_buffer(pair, &*request.buffers, request.flags);
                } else if !self.add_special(&mut scratch.inline, request) {
                    return self.post_instead(scratch, first, requests);
                }
                count = count.wrapping_add(1);
            }
            let code = sys::ibv_wr_complete(pair);
            (code, if code == 0 { requests.len() } else { 0 })
        }
    }

    /// Abandons the batch, and posts it in runs: as a chain, but for what only ibv_wr_* can post.
    ///
    /// # Safety
    /// As for [`SendQueue::post_extended`], within a batch.
    #[cold]
    unsafe fn post_instead(
        &self,
        scratch: &mut PostScratch,
        first: u32,
        requests: &[SendRequest],
    ) -> (c_int, usize) {
        let (is_new, mut done) = (|request: &SendRequest| request.opcode >= GPURDMA_WR_FLUSH, 0);
        // SAFETY: the caller's requests point at valid lists and inline data. The new opcodes have no buffers, so they
        // never lead back here.
        unsafe {
            sys::ibv_wr_abort(self.extended);
            for run in requests.chunk_by(|one, next| is_new(one) == is_new(next)) {
                let post = if is_new(&run[0]) { Self::post_extended } else { Self::post_basic };
                let (code, taken) = post(self, scratch, first.wrapping_add(done as u32), run);
                done += taken;
                if code != 0 {
                    return (code, done);
                }
            }
        }
        (0, done)
    }

    /// False if the driver cannot be trusted with it.
    ///
    /// # Safety
    /// As for [`add_operation`], and the request's list and inline data are valid.
    #[inline(never)]
    unsafe fn add_special(&self, gathered: &mut Vec<u8>, request: &SendRequest) -> bool {
        let pair = self.extended;
        // SAFETY: a batch is open, and the request's list and inline data are valid.
        unsafe {
            add_operation(pair, request);
            match self.qp_type {
                QpType::Ud => sys::ibv_wr_set_ud_addr(
                    pair,
                    request.ah.cast(),
                    request.remote_number,
                    request.remote_qkey,
                ),
                // An invalidation takes no further calls.
                QpType::XrcSend if request.opcode != GPURDMA_WR_INVALIDATE => {
                    sys::ibv_wr_set_xrc_srqn(pair, request.remote_number)
                }
                _ => {}
            }
            match request.list() {
                _ if matches!(
                    request.opcode,
                    GPURDMA_WR_INVALIDATE | GPURDMA_WR_FLUSH | GPURDMA_WR_ATOMIC_WRITE
                ) => {}
                [only] => add_buffer(pair, only, request.flags),
                list if request.flags & GPURDMA_SEND_INLINE != 0 => {
                    gathered.clear();
                    for part in list.iter().filter(|part| part.length > 0) {
                        gathered.extend_from_slice(std::slice::from_raw_parts(
                            part.address as *const u8,
                            part.length as usize,
                        ));
                    }
                    sys::ibv_wr_set_inline_data(pair, gathered.as_mut_ptr().cast(), gathered.len());
                }
                [_, _, ..] if self.miscounts_lists => return false,
                list => sys::ibv_wr_set_sge_list(pair, list.len(), list.as_ptr().cast()),
            }
        }
        true
    }

    /// Returns the window's new key.
    pub fn bind(&self, bind: &Bind) -> Result<u32> {
        fault::check(FaultSite::Verbs)?;
        let (_scratch, work_queue) = (self.scratch.lock(), &*self.feed.work_queue);
        let (count, room) = work_queue.room();
        if room == 0 {
            return Err(self.feed.jam());
        }
        let (mw, mr) = (bind.window.raw().cast::<sys::ibv_mw>(), bind.region.raw().cast());
        let bind_info = sys::ibv_mw_bind_info {
            mr,
            addr: bind.address,
            length: bind.length,
            mw_access_flags: bind.access,
        };
        // SAFETY: we hold the spin lock, there is room, the region is live, and the window is ours alone.
        let (code, key) = unsafe {
            let wr_id = work_queue
                .ring()
                .enter(count, &SendSlot { id: bind.id, opcode: GPURDMA_WR_BIND, flags: bind.flags });
            let send_flags = bind.flags | self.forced_flags(count, 1);
            if (*mw).type_ == sys::ibv_mw_type::IBV_MW_TYPE_1 {
                (
                    sys::ibv_bind_mw(self.pair, mw, &mut sys::ibv_mw_bind { wr_id, send_flags, bind_info }),
                    (*mw).rkey,
                )
            } else {
                // The low byte of a type 2 key is ours to pick, and drivers expect it noted in the window.
                let rkey = (*mw).rkey & !0xff | (*mw).rkey.wrapping_add(1) & 0xff;
                let mut link = ibv_send_wr { wr_id, send_flags, opcode: GPURDMA_WR_BIND, ..blank() };
                link.bind_mw_tso_union.bind_mw = sys::bind_mw_t { mw, rkey, bind_info };
                // An extended queue pair takes this too.
                let code = sys::ibv_post_send(self.pair, &mut link, &mut std::ptr::null_mut());
                if code == 0 {
                    (*mw).rkey = rkey;
                }
                (code, rkey)
            }
        };
        if code != 0 {
            return Err(refusal(code, 0));
        }
        work_queue.advance_to(count.wrapping_add(1));
        Ok(key)
    }
}
