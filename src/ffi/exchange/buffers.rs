//! The buffers of an exchange.

use std::ffi::c_void;

use super::object::{DIRECTIONS, extent, gpurdma_direction, gpurdma_exchange};
use crate::device::Span;
use crate::error::{Result, bail, ensure};
use crate::exchange::Side;
use crate::ffi::args::{self, Growable};
use crate::ffi::guard::guard;
use crate::ffi::handle;
use crate::ffi::status::gpurdma_status;

/// One of a buffer's two copies: a GPURDMA_SIDE_*.
pub type gpurdma_side = i32;
/// The copy in host memory, usable while the exchange is on the host.
pub const GPURDMA_SIDE_HOST: gpurdma_side = 1;
/// The copy on the device, usable from the start of the move there to the start of the move back.
pub const GPURDMA_SIDE_DEVICE: gpurdma_side = 2;

/// The bytes that a tensor or a region over a buffer covers.
pub(crate) fn buffer_span(
    exchange: *mut gpurdma_exchange,
    buffer: usize,
    side: gpurdma_side,
) -> Result<Span> {
    let exchange = handle::get(exchange)?;
    match side {
        GPURDMA_SIDE_HOST => exchange.span(buffer, Side::Host),
        GPURDMA_SIDE_DEVICE => exchange.span(buffer, Side::Device),
        _ => bail!(InvalidArgument, "{side} is not a GPURDMA_SIDE_*"),
    }
}

/// What a buffer is now.
#[repr(C)]
pub struct gpurdma_buffer_info {
    /// sizeof this struct, set by the caller.
    pub struct_size: usize,
    /// Where its pointer lies in the struct.
    pub offset: usize,
    /// Its size.
    pub bytes: usize,
    /// Which moves copy it.
    pub direction: gpurdma_direction,
    /// Zero.
    pub reserved: u32,
}
// SAFETY: plain integers.
unsafe impl Growable for gpurdma_buffer_info {}

/// Describes a buffer. Any state. Never blocks.
///
/// Errors: INVALID_HANDLE, INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_exchange_query_buffer(
    exchange: *mut gpurdma_exchange,
    buffer: usize,
    info: *mut gpurdma_buffer_info,
) -> gpurdma_status {
    guard(|| {
        let (bytes, direction, offset) = handle::get(exchange)?.describe(buffer)?;
        let &(direction, _) = DIRECTIONS.iter().find(|known| known.1 == direction).expect("a code for each");
        let answer = gpurdma_buffer_info { struct_size: 0, offset, bytes, direction, reserved: 0 };
        // SAFETY: the header asks for a valid struct.
        unsafe { args::answer(info, || Ok(answer)) }
    })
}

/// Gives a buffer another size. On the host.
///
/// The host side keeps its contents and grows by zeros; the device side starts afresh. A buffer that
/// outgrows its place gets new pointers, and tensors and regions over the old place then give WRONG_STATE.
/// It blocks while stream work still uses the buffer.
///
/// Errors: WRONG_STATE, also while a transfer uses the exchange; OUT_OF_MEMORY, LIMIT, INVALID_ARGUMENT, TIMEOUT.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_exchange_resize(
    exchange: *mut gpurdma_exchange,
    buffer: usize,
    bytes: usize,
) -> gpurdma_status {
    guard(|| handle::get(exchange)?.resize(buffer, bytes))
}

/// Makes `bytes` of the caller's memory the buffer, without a copy. On the host.
///
/// For a side that is null the library provides the memory, as gpurdma_exchange_resize() would. Pageable
/// host memory is pinned meanwhile. The memory stays the caller's, and must be valid until the exchange is
/// destroyed or the buffer gets other memory, and as long as a region over it lives. It blocks while stream work
/// still uses the buffer.
///
/// Errors: as for gpurdma_exchange_resize(); INVALID_ARGUMENT for memory of the wrong kind; DEVICE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_exchange_adopt(
    exchange: *mut gpurdma_exchange,
    buffer: usize,
    host_memory: *mut c_void,
    device_memory: *mut c_void,
    bytes: usize,
) -> gpurdma_status {
    // SAFETY: the header asks that the memory outlive its use.
    guard(|| unsafe { handle::get(exchange)?.adopt(buffer, extent(bytes, host_memory, device_memory)) })
}

/// Says that the side that owns the exchange has changed `bytes` of a buffer, from `offset`. Never blocks.
///
/// The next move copies only the marked ranges of a buffer that has any marks; marking 0 bytes says that it
/// is unchanged. A buffer's first move, also after a resize, is always whole. Not while moving to the host.
///
/// Errors: WRONG_STATE; INVALID_ARGUMENT, also if the next move never copies this buffer.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_exchange_mark_dirty(
    exchange: *mut gpurdma_exchange,
    buffer: usize,
    offset: usize,
    bytes: usize,
) -> gpurdma_status {
    guard(|| handle::get(exchange)?.mark_dirty(buffer, offset, bytes))
}

/// Says that in all buffers, only what is marked dirty before the next move has changed. Never blocks.
///
/// Not while moving to the host. Errors: WRONG_STATE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_exchange_mark_rest_clean(exchange: *mut gpurdma_exchange) -> gpurdma_status {
    guard(|| handle::get(exchange)?.mark_rest_clean())
}

/// The import fills the whole buffer, and each part goes on to the device at once, on the context's stream.
/// The next move then copies only what is marked dirty afterwards; call gpurdma_exchange_host() before writing.
pub const GPURDMA_IMPORT_SEND: u32 = 1;

/// Copies `bytes` of host memory into a buffer, at `offset`. On the host.
///
/// Large copies use several threads. It blocks until `source` has been read. The range counts as dirty.
///
/// Errors: WRONG_STATE, INVALID_ARGUMENT, TIMEOUT; DEVICE, after which the range is undefined.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_exchange_import(
    exchange: *mut gpurdma_exchange,
    buffer: usize,
    offset: usize,
    source: *const c_void,
    bytes: usize,
    flags: u32,
) -> gpurdma_status {
    guard(|| {
        let exchange = handle::get(exchange)?;
        let send = args::flags(flags, GPURDMA_IMPORT_SEND, "flags")? != 0;
        ensure!(!source.is_null() || bytes == 0, InvalidArgument, "source is null");
        // SAFETY: the header asks for that many bytes.
        unsafe { exchange.import(buffer, offset, source as usize, bytes, send) }
    })
}

/// Copies `bytes` of a buffer, from `offset`, to host memory. On the host.
///
/// Large copies use several threads. It blocks until they are there.
///
/// Errors: WRONG_STATE, INVALID_ARGUMENT, TIMEOUT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_exchange_export(
    exchange: *mut gpurdma_exchange,
    buffer: usize,
    offset: usize,
    bytes: usize,
    destination: *mut c_void,
) -> gpurdma_status {
    guard(|| {
        let exchange = handle::get(exchange)?;
        ensure!(!destination.is_null() || bytes == 0, InvalidArgument, "destination is null");
        // SAFETY: the header asks for that many bytes.
        unsafe { exchange.export(buffer, offset, destination as usize, bytes) }
    })
}
