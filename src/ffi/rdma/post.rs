//! Posting work requests.

use std::sync::Arc;

use super::qp::gpurdma_qp;
use super::region::gpurdma_region;
use super::srq::gpurdma_srq;
use crate::error::Result;
use crate::ffi::guard::quick_guard;
use crate::ffi::status::gpurdma_status;
use crate::ffi::{args, handle};
use crate::rdma::abi::*;
use crate::rdma::{AddressHandle, SendRequest};

fn resolve(ah: *mut gpurdma_ah) -> Result<Arc<AddressHandle>> {
    Ok(Arc::clone(&*handle::get(ah)?))
}

/// Runs `post` with a count that starts at 0: the caller's, if there is one.
#[inline(always)]
fn counting(posted: Option<&mut usize>, post: impl FnOnce(&mut usize) -> Result<()>) -> Result<()> {
    let mut unasked = 0;
    let posted = posted.unwrap_or(&mut unasked);
    *posted = 0;
    post(posted)
}

/// Posts `count` requests in order, with one doorbell. In RTS, SQD, SQE or ERR.
///
/// `posted`, which may be null, tells how many went in, also after a failure; those will complete, and the
/// rest are untouched. It blocks only for stream work on the memory of a tensor or an exchange.
///
/// Errors: QUEUE_FULL; INVALID_ARGUMENT, LIMIT or UNSUPPORTED for a request; WRONG_STATE or INVALID_HANDLE for
/// the queue pair; NETWORK.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_qp_post_send(
    qp: *mut gpurdma_qp,
    requests: *const gpurdma_send_request,
    count: usize,
    posted: Option<&mut usize>,
) -> gpurdma_status {
    quick_guard(move || {
        // SAFETY: the header asks for valid requests.
        counting(posted, |posted| unsafe {
            handle::get(qp)?.post_send(args::array(requests, count, "requests")?, posted, resolve)
        })
    })
}

/// Posts receives as gpurdma_qp_post_send() posts sends, in any state but RESET. Errors: as for that call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_qp_post_receive(
    qp: *mut gpurdma_qp,
    requests: *const gpurdma_receive_request,
    count: usize,
    posted: Option<&mut usize>,
) -> gpurdma_status {
    quick_guard(move || {
        // SAFETY: the header asks for valid requests.
        counting(posted, |posted| unsafe {
            handle::get(qp)?.post_receive(args::array(requests, count, "requests")?, posted)
        })
    })
}

/// Posts receives as gpurdma_qp_post_send() posts sends. Errors: as for that call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_srq_post_receive(
    srq: *mut gpurdma_srq,
    requests: *const gpurdma_receive_request,
    count: usize,
    posted: Option<&mut usize>,
) -> gpurdma_status {
    quick_guard(move || {
        // SAFETY: the header asks for valid requests.
        counting(posted, |posted| unsafe {
            handle::get(srq)?.post(args::array(requests, count, "requests")?, posted)
        })
    })
}

/// Posts one signaled send of `bytes` of a region, from `offset`. Errors: as for gpurdma_qp_post_send().
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_qp_send(
    qp: *mut gpurdma_qp,
    id: u64,
    region: *mut gpurdma_region,
    offset: usize,
    bytes: usize,
) -> gpurdma_status {
    quick_guard(|| {
        handle::get(qp)?.post(SendRequest::send(id), &[handle::get(region)?.checked_buffer(offset, bytes)?])
    })
}

/// Posts one receive into `bytes` of a region, from `offset`. Errors: as for gpurdma_qp_post_send().
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_qp_receive(
    qp: *mut gpurdma_qp,
    id: u64,
    region: *mut gpurdma_region,
    offset: usize,
    bytes: usize,
) -> gpurdma_status {
    quick_guard(|| handle::get(qp)?.receive(id, &[handle::get(region)?.checked_buffer(offset, bytes)?]))
}
