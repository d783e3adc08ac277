//! Posting to a send queue, by ibv_post_send or by the ibv_wr_* calls.

use std::ffi::c_int;

use rdma_mummy_sys::{self as sys, ibv_qp, ibv_qp_ex, ibv_send_wr};

use super::call::{blank, failure, outcome};
use super::cq::Feed;
use super::lane::{Lane, Slot};
use crate::error::{Error, Result, error};
use crate::fault::{self, Site};
use crate::rdma::abi::*;
use crate::rdma::latch::Latch;
use crate::rdma::provider::{Bind, queue_full};
use crate::rdma::{QpType, SendRequest};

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
struct Scratch {
    chain: Vec<ibv_send_wr>,
    inline: Vec<u8>,
}

// SAFETY: its pointers are used only during a post.
unsafe impl Send for Scratch {}

pub struct SendQueue {
    scratch: Latch<Scratch>,
    feed: Feed,
    pair: *mut ibv_qp,
    /// Null on a basic queue pair.
    extended: *mut ibv_qp_ex,
    qp_type: QpType,
    /// Opcodes from here on need more than an address, a key and immediate data.
    first_special: u32,
    /// A request whose count has none of these bits is signaled, so that a full queue always drains.
    signal_mask: u32,
    /// Soft-RoCE's ibv_wr_set_sge_list counts each buffer as long as the first.
    miscounts_lists: bool,
}

// SAFETY: the queue pair is thread-safe, and its batches are built under the latch.
unsafe impl Send for SendQueue {}
// SAFETY: the same.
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
        let depth = feed.lane.depth;
        let (links, bytes) = if extended.is_null() { (depth.min(32), 0) } else { (0, max_inline) };
        let names_peer = matches!(qp_type, QpType::Ud | QpType::XrcSend);
        Self {
            scratch: Latch::new(Scratch {
                chain: Vec::with_capacity(links as usize),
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

    /// The id and the flags with which a request travels.
    ///
    /// # Safety
    /// As for [`Lane::enter`].
    #[inline(always)]
    unsafe fn enter(&self, lane: &Lane, count: u32, slot: Slot) -> (u64, u32) {
        let flags =
            if count & self.signal_mask == 0 { slot.flags | GPURDMA_SEND_SIGNALED } else { slot.flags };
        // SAFETY: as the caller promises.
        (unsafe { lane.enter(count, slot) }, flags)
    }

    /// # Safety
    /// There is at least one request, and the lists and inline data that they point at are valid.
    #[inline(always)]
    pub unsafe fn post(&self, requests: &[SendRequest], posted: &mut usize) -> Result<()> {
        fault::check(Site::Verbs)?;
        let (mut scratch, lane) = (self.scratch.lock(), &*self.feed.lane);
        let (first, room) = lane.room();
        if room == 0 {
            return Err(queue_full("send", lane.depth));
        }
        let fitting = &requests[..requests.len().min(room)];
        // SAFETY: as the caller promises. We hold the latch, and there is room.
        let (code, count) = unsafe {
            if self.extended.is_null() {
                self.post_basic(&mut scratch.chain, first, fitting)
            } else {
                self.post_extended(&mut scratch, first, fitting)
            }
        };
        lane.advance_to(first.wrapping_add(count as u32));
        *posted = count;
        match code {
            0 if count == requests.len() => Ok(()),
            0 => Err(queue_full("send", lane.depth)),
            _ => Err(refusal(code, count)),
        }
    }

    /// Returns the driver's code, and how many it took.
    ///
    /// # Safety
    /// As for [`SendQueue::post`] and [`Lane::enter`].
    #[inline(always)]
    unsafe fn post_basic(
        &self,
        chain: &mut Vec<ibv_send_wr>,
        first: u32,
        requests: &[SendRequest],
    ) -> (c_int, usize) {
        if chain.len() < requests.len() {
            // SAFETY: it is a plain struct.
            chain.resize_with(requests.len(), || unsafe { blank() });
        }
        let (lane, head, mut count, mut refused) =
            (&*self.feed.lane, chain.as_mut_ptr(), first, std::ptr::null_mut());
        // SAFETY: the chain has a link for each request, and the caller vouches for the rest.
        let code = unsafe {
            let mut next = head;
            for request in requests {
                let link = &mut *next;
                next = next.add(1);
                (link.wr_id, link.send_flags) = self.enter(lane, count, request.slot());
                (link.next, link.opcode) = (next, request.opcode);
                (link.sg_list, link.num_sge) =
                    (request.buffers.cast_mut().cast(), request.buffer_count as c_int);
                link.imm_data_invalidated_rkey_union.imm_data = request.immediate.to_be();
                link.wr.rdma = sys::rdma_t { remote_addr: request.remote_address, rkey: request.remote_key };
                if request.opcode >= self.first_special {
                    self.fill_special(link, request);
                }
                count = count.wrapping_add(1);
            }
            (*next.sub(1)).next = std::ptr::null_mut();
            sys::ibv_post_send(self.pair, head, &mut refused)
        };
        (code, if code == 0 { requests.len() } else { accepted(chain, refused) })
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
    #[inline(always)]
    unsafe fn post_extended(
        &self,
        scratch: &mut Scratch,
        first: u32,
        requests: &[SendRequest],
    ) -> (c_int, usize) {
        let (lane, pair, mut count) = (&*self.feed.lane, self.extended, first);
        // SAFETY: as the caller promises. The batch that starts here ends here.
        unsafe {
            sys::ibv_wr_start(pair);
            for request in requests {
                ((*pair).wr_id, (*pair).wr_flags) = self.enter(lane, count, request.slot());
                let is_special = request.opcode >= self.first_special || request.buffer_count != 1;
                if is_special {
                    if !self.add_special(&mut scratch.inline, request) {
                        return self.post_instead(&mut scratch.chain, first, requests);
                    }
                } else {
                    self.add_operation(request);
                    self.add_buffer(&*request.buffers, request.flags);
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
    #[inline(never)]
    unsafe fn post_instead(
        &self,
        chain: &mut Vec<ibv_send_wr>,
        first: u32,
        requests: &[SendRequest],
    ) -> (c_int, usize) {
        let is_new = |request: &SendRequest| request.opcode >= GPURDMA_WR_FLUSH;
        let (mut done, mut scratch) = (0, Scratch { chain: Vec::new(), inline: Vec::new() });
        // SAFETY: as the caller promises. The new opcodes have no buffers, so they never lead back here.
        unsafe {
            sys::ibv_wr_abort(self.extended);
            for run in requests.chunk_by(|one, next| is_new(one) == is_new(next)) {
                let count = first.wrapping_add(done as u32);
                let (code, taken) = if is_new(&run[0]) {
                    self.post_extended(&mut scratch, count, run)
                } else {
                    self.post_basic(chain, count, run)
                };
                done += taken;
                if code != 0 {
                    return (code, done);
                }
            }
        }
        (0, done)
    }

    /// # Safety
    /// A batch is open, and the queue pair was created for this opcode.
    #[inline(always)]
    unsafe fn add_operation(&self, request: &SendRequest) {
        let (pair, key, address) = (self.extended, request.remote_key, request.remote_address);
        // SAFETY: as the caller promises.
        unsafe {
            match request.opcode {
                GPURDMA_WR_WRITE => sys::ibv_wr_rdma_write(pair, key, address),
                GPURDMA_WR_SEND => sys::ibv_wr_send(pair),
                _ => self.add_rarer_operation(request),
            }
        }
    }

    /// # Safety
    /// As for [`SendQueue::add_operation`].
    #[inline(never)]
    unsafe fn add_rarer_operation(&self, request: &SendRequest) {
        let &SendRequest { remote_key: key, remote_address: address, immediate, operand, .. } = request;
        let pair = self.extended;
        // SAFETY: as the caller promises, so the driver has the call.
        unsafe {
            match request.opcode {
                GPURDMA_WR_WRITE_IMMEDIATE => {
                    sys::ibv_wr_rdma_write_imm(pair, key, address, immediate.to_be())
                }
                GPURDMA_WR_SEND_IMMEDIATE => sys::ibv_wr_send_imm(pair, immediate.to_be()),
                GPURDMA_WR_READ => sys::ibv_wr_rdma_read(pair, key, address),
                GPURDMA_WR_COMPARE_SWAP => {
                    sys::ibv_wr_atomic_cmp_swp(pair, key, address, request.compare, operand)
                }
                GPURDMA_WR_FETCH_ADD => sys::ibv_wr_atomic_fetch_add(pair, key, address, operand),
                GPURDMA_WR_INVALIDATE => sys::ibv_wr_local_inv(pair, key),
                GPURDMA_WR_SEND_INVALIDATE => sys::ibv_wr_send_inv(pair, key),
                GPURDMA_WR_TSO => {
                    sys::ibv_wr_send_tso(
                        pair,
                        request.header.cast_mut(),
                        request.header_length as u16,
                        request.segment_size as u16,
                    );
                }
                GPURDMA_WR_FLUSH => {
                    let (placement, whole) = (
                        immediate & !GPURDMA_FLUSH_WHOLE_REGION,
                        immediate & GPURDMA_FLUSH_WHOLE_REGION != 0,
                    );
                    (*pair).wr_flush.unwrap_unchecked()(
                        pair,
                        key,
                        address,
                        operand as usize,
                        placement as u8,
                        whole.into(),
                    );
                }
                _ => (*pair).wr_atomic_write.unwrap_unchecked()(
                    pair,
                    key,
                    address,
                    (&raw const request.operand).cast(),
                ),
            }
        }
    }

    /// # Safety
    /// An operation that takes data has just been added, and inline data is valid.
    #[inline(always)]
    unsafe fn add_buffer(&self, buffer: &gpurdma_sge, flags: u32) {
        // SAFETY: as the caller promises.
        unsafe {
            if flags & GPURDMA_SEND_INLINE == 0 {
                sys::ibv_wr_set_sge(self.extended, buffer.key, buffer.address, buffer.length);
            } else {
                sys::ibv_wr_set_inline_data(self.extended, buffer.address as _, buffer.length as usize);
            }
        }
    }

    /// False if the driver cannot be trusted with it.
    ///
    /// # Safety
    /// As for [`SendQueue::add_operation`], and the request's list and inline data are valid.
    #[inline(never)]
    unsafe fn add_special(&self, gathered: &mut Vec<u8>, request: &SendRequest) -> bool {
        let pair = self.extended;
        // SAFETY: as the caller promises.
        unsafe {
            self.add_operation(request);
            match self.qp_type {
                QpType::Ud => sys::ibv_wr_set_ud_addr(
                    pair,
                    request.ah.cast(),
                    request.remote_number,
                    request.remote_qkey,
                ),
                QpType::XrcSend => sys::ibv_wr_set_xrc_srqn(pair, request.remote_number),
                _ => {}
            }
            match request.list() {
                _ if matches!(
                    request.opcode,
                    GPURDMA_WR_INVALIDATE | GPURDMA_WR_FLUSH | GPURDMA_WR_ATOMIC_WRITE
                ) => {}
                [only] => self.add_buffer(only, request.flags),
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
        fault::check(Site::Verbs)?;
        let (_scratch, lane) = (self.scratch.lock(), &*self.feed.lane);
        let (count, room) = lane.room();
        if room == 0 {
            return Err(queue_full("send", lane.depth));
        }
        let (mw, mr) = (bind.window.raw().cast::<sys::ibv_mw>(), bind.region.raw().cast());
        let bind_info = sys::ibv_mw_bind_info {
            mr,
            addr: bind.address,
            length: bind.length,
            mw_access_flags: bind.access,
        };
        // SAFETY: we hold the latch, there is room, the region is live, and the window is ours alone.
        let (code, key) = unsafe {
            let (wr_id, send_flags) =
                self.enter(lane, count, Slot { id: bind.id, opcode: GPURDMA_WR_BIND, flags: bind.flags });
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
        lane.advance_to(count.wrapping_add(1));
        Ok(key)
    }
}

impl SendRequest {
    #[inline(always)]
    fn slot(&self) -> Slot {
        Slot { id: self.id, opcode: self.opcode, flags: self.flags }
    }
}
