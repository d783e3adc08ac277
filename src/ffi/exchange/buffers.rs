//! The buffers of an exchange.

use std::ffi::c_void;

use super::object::{DIRECTIONS, extent, gpurdma_direction, gpurdma_exchange};
use crate::device::Span;
use crate::error::{Result, bail, ensure};
use crate::exchange::Side;
use crate::ffi::args::{self, Growable};
use crate::ffi::guard::{allocating, guard};
use crate::ffi::handle;
use crate::ffi::status::gpurdma_status;

/// One of a buffer's two copies: a GPURDMA_SIDE_*.
pub type gpurdma_side = i32;
/// The copy in host memory, usable while the exchange is on the host.
pub const GPURDMA_SIDE_HOST: gpurdma_side = 1;
/// The copy on the device. It is usable from the start of the move to the device until the start of the move
/// back.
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

/// Describes one buffer of an exchange.
#[repr(C)]
pub struct gpurdma_buffer_info {
    /// Set this to the struct's sizeof.
    pub struct_size: usize,
    /// The offset of the buffer's pointer in the struct.
    pub offset: usize,
    /// The buffer's current size.
    pub bytes: usize,
    /// Which moves copy it.
    pub direction: gpurdma_direction,
    /// Reserved. Leave it zero.
    pub reserved: u32,
}
// SAFETY: plain integers.
unsafe impl Growable for gpurdma_buffer_info {}

/// Describes a buffer. Allowed in any state. Never blocks.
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

/// Changes the size of a buffer. The exchange must be on the host.
///
/// The host copy keeps its contents, and any new bytes are zeroed unless the exchange has
/// GPURDMA_EXCHANGE_UNINITIALIZED. The device copy's contents are not kept. If the buffer outgrows its
/// memory, it gets new addresses, and tensors and regions over the old memory then give WRONG_STATE. Blocks
/// while enqueued work still uses the buffer.
///
/// Errors: WRONG_STATE, also while a transfer uses the exchange; OUT_OF_MEMORY, LIMIT, INVALID_ARGUMENT,
/// TIMEOUT.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_exchange_resize(
    exchange: *mut gpurdma_exchange,
    buffer: usize,
    bytes: usize,
) -> gpurdma_status {
    allocating(|| handle::get(exchange)?.resize(buffer, bytes))
}

/// Uses `bytes` of your own memory as a buffer, without a copy. The exchange must be on the host.
///
/// If you pass null for one side, the library allocates that side as gpurdma_exchange_resize() would.
/// Pageable host memory is pinned while it is adopted. You still own the memory. Keep it valid until the
/// exchange is destroyed or the buffer gets other memory, and for as long as a region over it exists. Blocks
/// while enqueued work still uses the buffer.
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
    allocating(|| unsafe { handle::get(exchange)?.adopt(buffer, extent(bytes, host_memory, device_memory)) })
}

/// Marks `bytes` of a buffer, starting at `offset`, as changed by the side that owns the exchange. Never
/// blocks.
///
/// If a buffer has any marks, the next move copies only the marked ranges. Mark 0 bytes to say that a buffer
/// is unchanged. A buffer's first move, and its first after a resize, always copies all of it. Not allowed
/// during a move to the host.
///
/// Errors: WRONG_STATE; INVALID_ARGUMENT, also if the buffer's direction excludes it from the next move.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_exchange_mark_dirty(
    exchange: *mut gpurdma_exchange,
    buffer: usize,
    offset: usize,
    bytes: usize,
) -> gpurdma_status {
    guard(|| handle::get(exchange)?.mark_dirty(buffer, offset, bytes))
}

/// Makes the next move copy only the ranges that are marked dirty by then, and skip buffers that have no
/// marks. Never blocks.
///
/// Not allowed during a move to the host.
///
/// Errors: WRONG_STATE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_exchange_mark_rest_clean(exchange: *mut gpurdma_exchange) -> gpurdma_status {
    guard(|| handle::get(exchange)?.mark_rest_clean())
}

/// Also upload each chunk to the device as soon as it has been imported, on the context's stream. The import
/// must fill the whole buffer. The next move then copies only the ranges that you mark dirty afterwards. Call
/// gpurdma_exchange_host() before you write to the buffer again.
pub const GPURDMA_IMPORT_SEND: u32 = 1;

/// Copies `bytes` of host memory into a buffer at `offset`, and marks that range dirty. The exchange must be
/// on the host.
///
/// Large copies use several threads. Blocks until `source` has been read.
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

/// Copies `bytes` of a buffer, starting at `offset`, to host memory. The exchange must be on the host.
///
/// Large copies use several threads. Blocks until the copy has finished.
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
        Span::begin_writing_at(destination as usize, bytes)?;
        // SAFETY: the header asks for that many bytes.
        unsafe { exchange.export(buffer, offset, destination as usize, bytes) }
    })
}
