//! Moves and loans.

use std::ffi::c_void;

use super::object::gpurdma_exchange;
use crate::device::Access;
use crate::error::{Result, bail};
use crate::exchange::{Side, State};
use crate::ffi::args::{self, UserData};
use crate::ffi::guard::{guard, report};
use crate::ffi::handle;
use crate::ffi::status::{GPURDMA_OK, gpurdma_status};
use crate::ffi::stream::{gpurdma_stream, stream_or};

/// Moves the exchange to the device on the context's stream, and blocks until it is there. On the host.
///
/// The struct's own fields are always sent afresh. `flags` must be 0.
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

/// Starts a move to the device on `stream`, or with null on the context's. On the host.
///
/// It blocks only for CPU tensor work on the host side, and while the stream's queue is full.
///
/// Errors: as for gpurdma_exchange_to_device(); INVALID_ARGUMENT for a stream of another device.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_exchange_to_device_async(
    exchange: *mut gpurdma_exchange,
    stream: *mut gpurdma_stream,
    flags: u32,
) -> gpurdma_status {
    guard(|| {
        let exchange = handle::get(exchange)?;
        args::flags(flags, 0, "flags")?;
        exchange.start_move(&stream_or(stream, exchange.stream())?, Side::Device, true)
    })
}

/// Also bring back the struct's own fields as the device has them, all but the buffers' pointers.
pub const GPURDMA_MOVE_FIELDS: u32 = 1;

fn wants_fields(flags: u32) -> Result<bool> {
    Ok(args::flags(flags, GPURDMA_MOVE_FIELDS, "flags")? != 0)
}

/// Moves the exchange to the host on the context's stream, and blocks until it is there.
///
/// On, or moving to, the device. It ends all loans, and follows the work that their streams hold by now.
/// Buffers are copied only if a mutable loan, an assignment or a transfer may have written them.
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

/// Starts a move to the host on `stream`, or with null on the context's.
///
/// It blocks as gpurdma_exchange_to_device_async() does, and is otherwise like gpurdma_exchange_to_host().
///
/// Errors: as for that; INVALID_ARGUMENT for a stream of another device.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_exchange_to_host_async(
    exchange: *mut gpurdma_exchange,
    stream: *mut gpurdma_stream,
    flags: u32,
) -> gpurdma_status {
    guard(|| {
        let exchange = handle::get(exchange)?;
        exchange.start_move(&stream_or(stream, exchange.stream())?, Side::Host, wants_fields(flags)?)
    })
}

/// Tells whether the exchange has arrived, that is, whether no move is pending. Any state. Never blocks.
///
/// Errors: INVALID_HANDLE, INVALID_ARGUMENT, DEVICE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_exchange_poll(
    exchange: *mut gpurdma_exchange,
    arrived: Option<&mut bool>,
) -> gpurdma_status {
    guard(|| {
        let state = handle::get(exchange)?.summary()?.state;
        *args::required(arrived, "arrived")? = matches!(state, State::OnHost | State::OnDevice);
        Ok(())
    })
}

/// Blocks until the pending move, if there is one, has ended. Any state.
///
/// Errors: TIMEOUT, after which the move is still pending; DEVICE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_exchange_wait(exchange: *mut gpurdma_exchange, timeout_ms: i64) -> gpurdma_status {
    guard(|| {
        let exchange = handle::get(exchange)?;
        exchange.wait(&args::deadline(timeout_ms, exchange.stream().timeout())?)
    })
}

/// Told how a move ended: GPURDMA_OK, TIMEOUT or DEVICE, which gpurdma_last_error() explains.
///
/// It runs on a thread of the library, after earlier callbacks for the same stream, and may call the
/// library and CUDA.
pub type gpurdma_move_callback = Option<extern "C" fn(status: gpurdma_status, user_data: *mut c_void)>;

/// Has `callback` called once, when the pending move has ended, or soon if there is none. Any state.
///
/// That holds even if the exchange is destroyed first. Never blocks.
///
/// Errors: INVALID_HANDLE, INVALID_ARGUMENT, IO, DEVICE; the callback is then never called.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_exchange_notify(
    exchange: *mut gpurdma_exchange,
    callback: gpurdma_move_callback,
    user_data: *mut c_void,
) -> gpurdma_status {
    guard(|| {
        let exchange = handle::get(exchange)?;
        let (callback, user_data) = (args::required(callback, "callback")?, UserData::new(user_data));
        exchange.notify(move |outcome| {
            callback(outcome.map_or_else(|failure| report(&failure), |()| GPURDMA_OK), user_data.get());
        })
    })
}

/// Makes later work on `stream` wait for the exchange's pending move, if there is one. Any state.
///
/// It blocks only where a GPU's stream is to wait for the CPU device. Errors: INVALID_HANDLE, TIMEOUT, DEVICE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_stream_wait_exchange(
    stream: *mut gpurdma_stream,
    exchange: *mut gpurdma_exchange,
) -> gpurdma_status {
    guard(|| handle::get(exchange)?.precede(&*handle::get(stream)?))
}

/// What a loan allows: a GPURDMA_LOAN_*.
pub type gpurdma_loan_kind = i32;
/// Reading. Several streams may have such a loan at once, and nothing has to come back after it.
pub const GPURDMA_LOAN_READ_ONLY: gpurdma_loan_kind = 1;
/// Reading and writing, by one stream.
pub const GPURDMA_LOAN_MUTABLE: gpurdma_loan_kind = 2;

/// Lends the exchange to the work that the caller enqueues next on `stream`, or with null on the context's.
///
/// On, or moving to, the device; the stream is ordered after the move and after conflicting work. It gives
/// the device struct, for a kernel, and in the optional `image` a host copy of that struct as it was sent,
/// whose pointers are device pointers. Both are valid until the loan ends: at gpurdma_exchange_end_loan(),
/// the move to the host, or a conflicting loan. It blocks only while the stream's queue is full.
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
    guard(|| {
        image.iter_mut().for_each(|image| **image = std::ptr::null());
        let device_struct = args::required(args::cleared(device_struct), "device_struct")?;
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

/// Says that all the work of the loan to `stream`, or with null to the context's, has been enqueued.
///
/// Tensors and regions may then use the device side again, and nothing waits for later work on that stream.
/// It blocks only while the stream's queue is full.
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
