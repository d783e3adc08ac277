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

/// Posts `count` send requests in order, ringing the doorbell once. The queue pair must be in RTS, SQD, SQE
/// or ERR.
///
/// `posted`, which may be null, gets the number of requests that were accepted, even if the call fails. Those
/// will complete, and the rest have no effect. Blocks only while enqueued work uses a tensor or an exchange
/// that a request refers to.
///
/// Errors: QUEUE_FULL; INVALID_ARGUMENT, LIMIT or UNSUPPORTED if a request is invalid; WRONG_STATE or
/// INVALID_HANDLE if the queue pair cannot be used; NETWORK.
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
            handle::get_biased(qp)?.post_send(args::array(requests, count, "requests")?, posted, resolve)
        })
    })
}

/// Posts receive requests, in the same way as gpurdma_qp_post_send(). The queue pair can be in any state
/// except RESET. Errors: as for gpurdma_qp_post_send().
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
            handle::get_biased(qp)?.post_receive(args::array(requests, count, "requests")?, posted)
        })
    })
}

/// Posts receive requests, in the same way as gpurdma_qp_post_send(). Errors: as for that call.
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
        handle::get_biased(qp)?
            .post(SendRequest::send(id), &[handle::get(region)?.checked_buffer(offset, bytes)?])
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
    quick_guard(|| {
        handle::get_biased(qp)?.receive(id, &[handle::get(region)?.checked_buffer(offset, bytes)?])
    })
}
