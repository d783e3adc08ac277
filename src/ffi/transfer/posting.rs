//! Reads and writes.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use super::memory::{gpurdma_memory, gpurdma_remote};
use super::pieces::gpurdma_pieces;
use crate::error::Result;
use crate::ffi::args;
use crate::ffi::guard::{allocating, guard};
use crate::ffi::handle::{self, handle_kind};
use crate::ffi::rdma::growable;
use crate::ffi::status::gpurdma_status;
use crate::ffi::stream::gpurdma_stream;
use crate::sync::wait::Deadline;
use crate::transfer::{Direction, Pieces, Transfer, TransferRequest};

/// A read or a write that runs in the background. Transfers can complete in any order.
pub struct gpurdma_transfer;
handle_kind!(gpurdma_transfer => Transfer);

/// Options for a read or a write. Leave a field zero to get its default.
#[repr(C)]
pub struct gpurdma_transfer_options {
    /// Set this to the struct's sizeof.
    pub struct_size: usize,
    /// Added to the local offset of each piece, so that one list serves every layer of a cache.
    pub local_offset: usize,
    /// Added to the remote offset of each piece.
    pub remote_offset: usize,
    /// If this is not null, the peer receives a copy of it as a notification, but only after the transfer has
    /// succeeded.
    pub notification: *const c_void,
    /// The notification's size, which can be 0.
    pub notification_bytes: usize,
    /// If this is not null, the transfer starts after the work that is already queued on this stream.
    pub after: *mut gpurdma_stream,
}
growable!(gpurdma_transfer_options);

/// # Safety
/// `options` is null or a valid struct, whose notification has that many readable bytes.
unsafe fn post(
    direction: Direction,
    (memory, remote, pieces): (*mut gpurdma_memory, *mut gpurdma_remote, *mut gpurdma_pieces),
    options: *const gpurdma_transfer_options,
    out: Option<&mut *mut gpurdma_transfer>,
) -> Result<()> {
    let out = args::cleared(out);
    let (memory, remote, list) = (handle::get(memory)?, handle::get(remote)?, handle::get_optional(pieces)?);
    // SAFETY: the options are null or a valid struct, and so is all that they point at.
    let (options, bytes) = unsafe {
        let options = args::options(options)?;
        let bytes =
            args::array(options.notification.cast::<u8>(), options.notification_bytes, "the notification")?;
        (options, bytes)
    };
    let request = TransferRequest {
        direction,
        pieces: list
            .map_or_else(|| Pieces::contiguous(memory.span().len()), |list| Pieces::List(Arc::clone(&list))),
        local_offset: options.local_offset,
        remote_offset: options.remote_offset,
        is_duplex: false,
        notification: (!options.notification.is_null()).then_some(bytes),
        after: handle::get_optional(options.after)?
            .iter()
            .map(|stream| stream.fence())
            .collect::<Result<_>>()?,
    };
    let transfer = Arc::new(memory.post(&remote, request)?);
    let Some(out) = out else { return transfer.finish() };
    *out =
        handle::insert::<gpurdma_transfer>(Arc::clone(&transfer)).inspect_err(|_| drop(transfer.close()))?;
    Ok(())
}

/// Starts writing pieces of `memory` to the remote. If `pieces` is null, it writes all of `memory`. Do not
/// change the local data until the transfer has finished.
///
/// It returns immediately, and outputs a transfer that the caller destroys. If `transfer` is null, it instead
/// blocks until the transfer has finished. After the endpoint's timeout it gives the transfer up, as
/// gpurdma_transfer_destroy() does, and the error says if a part may still land at the peer.
///
/// Errors: INVALID_ARGUMENT if a piece is outside either memory, or the publication does not allow this
/// access; WRONG_STATE if the remote has been revoked; PEER_LOST; LIMIT; QUEUE_FULL as for
/// gpurdma_peer_notify(); those of gpurdma_transfer_wait().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_transfer_write(
    memory: *mut gpurdma_memory,
    remote: *mut gpurdma_remote,
    pieces: *mut gpurdma_pieces,
    options: *const gpurdma_transfer_options,
    transfer: Option<&mut *mut gpurdma_transfer>,
) -> gpurdma_status {
    // SAFETY: the header asks for a valid struct or null.
    guard(|| unsafe { post(Direction::Write, (memory, remote, pieces), options, transfer) })
}

/// Starts reading pieces of the remote into `memory`. A null `pieces` or `transfer` has the same meaning as
/// in gpurdma_transfer_write().
///
/// Errors: as for gpurdma_transfer_write(); WRONG_STATE if `memory` is read-only.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_transfer_read(
    memory: *mut gpurdma_memory,
    remote: *mut gpurdma_remote,
    pieces: *mut gpurdma_pieces,
    options: *const gpurdma_transfer_options,
    transfer: Option<&mut *mut gpurdma_transfer>,
) -> gpurdma_status {
    // SAFETY: the header asks for a valid struct or null.
    guard(|| unsafe { post(Direction::Read, (memory, remote, pieces), options, transfer) })
}

/// Blocks until the transfer has finished, and returns its status.
///
/// After a success, all its data has arrived, and its notification will be delivered even if this process
/// dies. After a failure, any part of the data may have been moved.
///
/// Errors: TIMEOUT, after which the transfer continues; PEER_LOST; WRONG_STATE if it was cancelled or the
/// remote was revoked; LIMIT if `ulimit -l` is exceeded; NETWORK; DEVICE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_transfer_wait(transfer: *mut gpurdma_transfer, timeout_ms: i64) -> gpurdma_status {
    guard(|| {
        let transfer = handle::get(transfer)?;
        transfer.wait(&args::deadline(timeout_ms, transfer.timeout())?)
    })
}

/// Sets `done` to whether the transfer has finished, and if so returns its status. Never blocks.
///
/// Errors: those of gpurdma_transfer_wait().
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_transfer_poll(
    transfer: *mut gpurdma_transfer,
    done: Option<&mut bool>,
) -> gpurdma_status {
    guard(|| {
        let done = args::required(done, "done")?;
        let result = handle::get(transfer)?.poll(&Deadline::after(Duration::ZERO));
        *done = result.is_some();
        result.unwrap_or(Ok(()))
    })
}

/// Makes later work on `stream` wait until the transfer has finished. Never blocks.
///
/// The stream also continues if the transfer fails, or after the endpoint's timeout. So check the transfer's
/// status before you trust the results.
///
/// Errors: DEVICE; those of gpurdma_transfer_wait() if it has failed already.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_transfer_precede_stream(
    transfer: *mut gpurdma_transfer,
    stream: *mut gpurdma_stream,
) -> gpurdma_status {
    allocating(|| handle::get(transfer)?.precede_stream(&*handle::get(stream)?))
}

/// Cancels the transfer, and waits for the parts that are already in flight. After it succeeds, the transfer
/// writes no more data on either side.
///
/// Unless all its data had already been moved, the transfer finishes with WRONG_STATE and sends no
/// notification.
///
/// Errors: TIMEOUT if a stopped peer is holding up a part, and you can then repeat the call; PEER_LOST if the
/// peer was lost before it confirmed part of a write. After either error, that part may still be written.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_transfer_cancel(
    transfer: *mut gpurdma_transfer,
    timeout_ms: i64,
) -> gpurdma_status {
    guard(|| {
        let transfer = handle::get(transfer)?;
        transfer.cancel(&args::deadline(timeout_ms, transfer.timeout())?)
    })
}

/// Destroys the handle, and cancels the transfer if it has not finished.
///
/// It waits up to 10 s for the peer, or not at all if gpurdma_transfer_cancel() has already timed out on this
/// transfer. Then it resets the connection if need be, so that the transfer uses the local memory no more.
///
/// Errors: INVALID_HANDLE; TIMEOUT if part of a write may still land at the peer, or a GPU does not finish its
/// copy.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_transfer_destroy(transfer: *mut gpurdma_transfer) -> gpurdma_status {
    guard(|| handle::destroy_with(transfer, |transfer| transfer.close()))
}
