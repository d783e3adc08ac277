//! Moves and loans.

use std::ffi::c_void;

use super::object::gpurdma_exchange;
use crate::device::Access;
use crate::error::{Result, bail};
use crate::exchange::{ExchangeState, Side};
use crate::ffi::args::{self, UserData};
use crate::ffi::guard::{allocating, guard, report};
use crate::ffi::handle;
use crate::ffi::status::{GPURDMA_OK, gpurdma_status};
use crate::ffi::stream::{gpurdma_stream, stream_or};

/// Moves the exchange from the host to the device on the context's stream, and blocks until it has arrived.
///
/// The struct's own fields are copied on every move to the device. `flags` must be 0.
///
/// Errors: WRONG_STATE, also while a transfer uses the exchange; INVALID_ARGUMENT if a buffer's pointer was
/// changed; DEVICE; TIMEOUT, after which the move is still pending.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_exchange_to_device(
    exchange: *mut gpurdma_exchange,
    flags: u32,
    timeout_ms: i64,
) -> gpurdma_status {
    guard(|| {
        let exchange = handle::get(exchange)?;
        args::flags(flags, 0, "flags")?;
        exchange.move_now(Side::Device, true, &args::deadline(timeout_ms, exchange.stream().timeout())?)
    })
}

/// Starts moving the exchange from the host to the device on `stream`. A null stream means the context's.
///
/// Blocks only while CPU tensor work is using the host copy, or while the stream's queue is full.
///
/// Errors: as for gpurdma_exchange_to_device(); INVALID_ARGUMENT for a stream of another device.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_exchange_to_device_async(
    exchange: *mut gpurdma_exchange,
    stream: *mut gpurdma_stream,
    flags: u32,
) -> gpurdma_status {
    allocating(|| {
        let exchange = handle::get(exchange)?;
        args::flags(flags, 0, "flags")?;
        exchange.start_move(&stream_or(stream, exchange.stream())?, Side::Device, true)
    })
}

/// Also copy the struct's own fields back from the device, except for the buffers' pointers.
pub const GPURDMA_MOVE_FIELDS: u32 = 1;

fn wants_fields(flags: u32) -> Result<bool> {
    Ok(args::flags(flags, GPURDMA_MOVE_FIELDS, "flags")? != 0)
}

/// Moves the exchange to the host on the context's stream, and blocks until it has arrived. The exchange must
/// be on the device, or moving there.
///
/// This ends all loans, and the move runs after everything that is already queued on their streams. A buffer
/// is copied back only if a mutable loan, an assignment or a transfer may have written to it.
///
/// Errors: WRONG_STATE, also while a transfer uses the exchange; INVALID_ARGUMENT; DEVICE; TIMEOUT, after
/// which the move is still pending.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_exchange_to_host(
    exchange: *mut gpurdma_exchange,
    flags: u32,
    timeout_ms: i64,
) -> gpurdma_status {
    guard(|| {
        let exchange = handle::get(exchange)?;
        let deadline = args::deadline(timeout_ms, exchange.stream().timeout())?;
        exchange.move_now(Side::Host, wants_fields(flags)?, &deadline)
    })
}

/// Like gpurdma_exchange_to_host(), but only starts the move, on `stream`. A null stream means the context's.
///
/// Blocks in the same cases as gpurdma_exchange_to_device_async().
///
/// Errors: as for gpurdma_exchange_to_host(); INVALID_ARGUMENT for a stream of another device.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_exchange_to_host_async(
    exchange: *mut gpurdma_exchange,
    stream: *mut gpurdma_stream,
    flags: u32,
) -> gpurdma_status {
    allocating(|| {
        let exchange = handle::get(exchange)?;
        exchange.start_move(&stream_or(stream, exchange.stream())?, Side::Host, wants_fields(flags)?)
    })
}

/// Sets `arrived` to true if no move is pending, and otherwise to false. Allowed in any state. Never blocks.
/// Errors: INVALID_HANDLE, INVALID_ARGUMENT, DEVICE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_exchange_poll(
    exchange: *mut gpurdma_exchange,
    arrived: Option<&mut bool>,
) -> gpurdma_status {
    guard(|| {
        let state = handle::get(exchange)?.summary()?.state;
        *args::required(arrived, "arrived")? =
            matches!(state, ExchangeState::OnHost | ExchangeState::OnDevice);
        Ok(())
    })
}

/// Blocks until the pending move, if there is one, has finished. Allowed in any state. Errors: TIMEOUT, after
/// which the move is still pending; DEVICE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_exchange_wait(exchange: *mut gpurdma_exchange, timeout_ms: i64) -> gpurdma_status {
    guard(|| {
        let exchange = handle::get(exchange)?;
        exchange.wait(&args::deadline(timeout_ms, exchange.stream().timeout())?)
    })
}

/// Receives the result of a move: GPURDMA_OK, TIMEOUT or DEVICE. Within the callback, gpurdma_last_error()
/// explains a failure.
///
/// It runs on one of the library's threads, after earlier callbacks for the same stream. It may call gpurdma
/// and CUDA.
pub type gpurdma_move_callback = Option<extern "C" fn(status: gpurdma_status, user_data: *mut c_void)>;

/// Calls `callback` once when the pending move has finished, or soon if no move is pending. Allowed in any
/// state.
///
/// The callback runs even if you destroy the exchange first. Never blocks.
///
/// Errors: INVALID_HANDLE, INVALID_ARGUMENT, IO, DEVICE; the callback is then never called.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_exchange_notify(
    exchange: *mut gpurdma_exchange,
    callback: gpurdma_move_callback,
    user_data: *mut c_void,
) -> gpurdma_status {
    allocating(|| {
        let exchange = handle::get(exchange)?;
        let (callback, user_data) = (args::required(callback, "callback")?, UserData::new(user_data));
        exchange.notify(move |outcome| {
            callback(outcome.map_or_else(|failure| report(&failure), |()| GPURDMA_OK), user_data.get());
        })
    })
}

/// Makes later work on `stream` wait for the exchange's pending move, if there is one. Allowed in any state.
///
/// Blocks only if a GPU stream has to wait for the CPU device.
///
/// Errors: INVALID_HANDLE, TIMEOUT, DEVICE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_stream_wait_exchange(
    stream: *mut gpurdma_stream,
    exchange: *mut gpurdma_exchange,
) -> gpurdma_status {
    allocating(|| handle::get(exchange)?.precede(&*handle::get(stream)?))
}

/// What a loan allows: a GPURDMA_LOAN_*.
pub type gpurdma_loan_kind = i32;
/// The stream may only read. Several streams can hold such a loan at once, and nothing has to be copied back
/// after it.
pub const GPURDMA_LOAN_READ_ONLY: gpurdma_loan_kind = 1;
/// The stream may read and write. Only one stream can hold such a loan.
pub const GPURDMA_LOAN_MUTABLE: gpurdma_loan_kind = 2;

/// Lets the work that you enqueue next on `stream` use the exchange. A null stream means the context's. The
/// exchange must be on the device, or moving there.
///
/// The stream waits for the move and for any conflicting work. `device_struct` gets the struct's address on
/// the device, to pass to a kernel. The optional `image` gets a host copy of the struct as it was sent, with
/// the device pointers in it. Both are valid until gpurdma_exchange_end_loan(), a move to the host or a
/// conflicting loan ends the loan. Blocks only while the stream's queue is full.
///
/// Errors: WRONG_STATE, also while a transfer conflicts; INVALID_ARGUMENT; DEVICE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_exchange_lend(
    exchange: *mut gpurdma_exchange,
    stream: *mut gpurdma_stream,
    kind: gpurdma_loan_kind,
    device_struct: Option<&mut *mut c_void>,
    mut image: Option<&mut *const c_void>,
) -> gpurdma_status {
    image.iter_mut().for_each(|image| **image = std::ptr::null());
    let device_struct = args::cleared(device_struct);
    allocating(|| {
        let device_struct = args::required(device_struct, "device_struct")?;
        let exchange = handle::get(exchange)?;
        let access = match kind {
            GPURDMA_LOAN_READ_ONLY => Access::Read,
            GPURDMA_LOAN_MUTABLE => Access::Write,
            _ => bail!(InvalidArgument, "{kind} is not a GPURDMA_LOAN_*"),
        };
        let loan = exchange.lend(&stream_or(stream, exchange.stream())?, access)?;
        *device_struct = loan.device_struct as *mut c_void;
        image.into_iter().for_each(|image| *image = loan.image as *const c_void);
        Ok(())
    })
}

/// Ends the loan to `stream`. Call it after you have enqueued all work that uses the exchange. A null stream
/// means the context's.
///
/// Tensors and regions can then use the device copy again, and later moves do not wait for work that you add
/// to that stream. Blocks only while the stream's queue is full.
///
/// Errors: WRONG_STATE if there is no such loan, DEVICE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_exchange_end_loan(
    exchange: *mut gpurdma_exchange,
    stream: *mut gpurdma_stream,
) -> gpurdma_status {
    guard(|| {
        let exchange = handle::get(exchange)?;
        exchange.end_loan(&stream_or(stream, exchange.stream())?)
    })
}
