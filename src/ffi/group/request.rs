//! Requests.

use std::time::Duration;

use crate::error::Result;
use crate::ffi::args::{self, Growable};
use crate::ffi::guard::{allocating, guard};
use crate::ffi::handle::{self, handle_kind};
use crate::ffi::status::{GPURDMA_TIMEOUT_DEFAULT, gpurdma_status};
use crate::group::{Envelope, Request};
use crate::sync::wait::Deadline;

/// A group's operation that runs in the background.
///
/// If you pass null as a call's last argument, `request`, the call blocks until the operation has finished.
/// Otherwise it outputs a request, which the caller destroys. Either way, the operation starts after the work
/// that is already queued on the stream of the group's context.
///
/// The library's later work on a collective's tensors and exchange buffers waits for the collective
/// automatically. Do not touch any other memory of an operation, or any memory of a send, receive, put or
/// get, until the request has finished. An exchange that holds such memory cannot be moved until then. Check
/// the request's status before you trust the result.
pub struct gpurdma_request;
handle_kind!(gpurdma_request => Request);

#[inline]
pub(super) fn deliver(request: Request, out: &mut *mut gpurdma_request) -> Result<()> {
    handle::insert(request).map(|handle| *out = handle)
}

/// Describes a received message.
#[repr(C)]
pub struct gpurdma_envelope {
    /// Set this to the struct's sizeof.
    pub struct_size: usize,
    /// Its sender.
    pub peer: u32,
    /// Reserved. Leave it zero.
    pub reserved: u32,
    /// Its tag.
    pub tag: u64,
    /// The number of elements in it.
    pub count: usize,
}
// SAFETY: plain integers.
unsafe impl Growable for gpurdma_envelope {}

impl From<Envelope> for gpurdma_envelope {
    fn from(Envelope { peer, tag, count }: Envelope) -> Self {
        Self { struct_size: 0, peer: peer as u32, reserved: 0, tag, count }
    }
}

/// Describes the message that a finished receive got. Never blocks.
///
/// Errors: WRONG_STATE if the receive has not finished; INVALID_ARGUMENT if the request is not a single
/// receive; those of the receive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_request_envelope(
    request: *mut gpurdma_request,
    envelope: *mut gpurdma_envelope,
) -> gpurdma_status {
    // SAFETY: the header asks for a valid struct.
    guard(|| unsafe { args::answer(envelope, || Ok(handle::get(request)?.envelope()?.into())) })
}

/// Blocks until the operation has finished, and returns its status.
///
/// If an explicit `timeout_ms` expires, the operation continues. With GPURDMA_TIMEOUT_DEFAULT, the wait
/// behaves like a blocking call, so a timeout breaks the group.
///
/// Errors: TIMEOUT, and those of the operation.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_request_wait(request: *mut gpurdma_request, timeout_ms: i64) -> gpurdma_status {
    guard(|| {
        let request = handle::get(request)?;
        if timeout_ms == GPURDMA_TIMEOUT_DEFAULT {
            return request.finish();
        }
        request.wait(&args::deadline(timeout_ms, Duration::ZERO)?)
    })
}

/// Sets `done` to whether the operation has finished, and if so returns its status. Never blocks.
///
/// Errors: those of the operation.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_request_poll(
    request: *mut gpurdma_request,
    done: Option<&mut bool>,
) -> gpurdma_status {
    guard(|| {
        let done = args::required(done, "done")?;
        let result = handle::get(request)?.poll(&Deadline::after(Duration::ZERO));
        *done = result.is_some();
        result.unwrap_or(Ok(()))
    })
}

/// Makes later work on the stream of the group's context, including your own kernels, wait for the operation.
///
/// The stream also continues if the operation fails, so check the request before you trust the results.
///
/// Does not block on the CPU device, or for a collective that runs on NCCL. For any other operation on a GPU, and
/// if the group's engine is MPI without `MPI_THREAD_MULTIPLE`, it blocks the host until that has finished.
///
/// Errors: DEVICE, and those of the operation if it has finished.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_request_precede_stream(request: *mut gpurdma_request) -> gpurdma_status {
    allocating(|| handle::get(request)?.precede_stream())
}

/// Cancels a send or receive that has not been matched yet, and sets `cancelled` to whether that succeeded.
/// It does not block, except that a receive that is just being matched waits up to 250 ms for the sender to
/// confirm.
///
/// A cancelled request finishes with WRONG_STATE, and other messages match as if it had never been made.
/// Otherwise the operation is unaffected. Batches and other kinds of operation cannot be cancelled.
///
/// Errors: DEVICE, NETWORK.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_request_cancel(
    request: *mut gpurdma_request,
    cancelled: Option<&mut bool>,
) -> gpurdma_status {
    guard(|| {
        let cancelled = args::required(cancelled, "cancelled")?;
        *cancelled = handle::get(request)?.cancel()?;
        Ok(())
    })
}

/// Destroys the request, after which the library no longer uses the operation's memory. It waits for an
/// unfinished collective, and aborts any other operation.
///
/// The message of an unfinished receive goes to the next receive. If a send has already started to move data,
/// the matching receive fails with WRONG_STATE.
///
/// Errors: INVALID_HANDLE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_request_destroy(request: *mut gpurdma_request) -> gpurdma_status {
    guard(|| {
        handle::destroy_with(request, |request| {
            request.close();
            Ok(())
        })
    })
}
