//! Making exchanges, and asking about them.

use std::ffi::c_void;

use crate::device::heap;
use crate::error::{Result, bail};
use crate::exchange::{
    BufferSpec, Declaration, Exchange, ExchangeOptions, ExchangeState, MoveDirection, PerBuffer,
};
use crate::ffi::args;
use crate::ffi::args::Growable;
use crate::ffi::context::gpurdma_context;
use crate::ffi::guard::{create, guard};
use crate::ffi::handle::{self, handle_kind};
use crate::ffi::status::gpurdma_status;
use crate::settings;

/// A plain struct and the buffers that it points to, owned by either the host or a device.
pub struct gpurdma_exchange;
handle_kind!(gpurdma_exchange => Exchange);

/// Which moves copy a buffer: a GPURDMA_DIRECTION_*.
pub type gpurdma_direction = i32;
/// Copied to the device, and back to the host.
pub const GPURDMA_DIRECTION_BOTH: gpurdma_direction = 0;
/// An input: copied to the device, but never back.
pub const GPURDMA_DIRECTION_TO_DEVICE: gpurdma_direction = 1;
/// An output: copied to the host, but never to the device.
pub const GPURDMA_DIRECTION_TO_HOST: gpurdma_direction = 2;
/// Never copied. It exists only on the device, and its host pointer is null.
pub const GPURDMA_DIRECTION_SCRATCH: gpurdma_direction = 3;

pub(super) const DIRECTIONS: [(gpurdma_direction, MoveDirection); 4] = [
    (GPURDMA_DIRECTION_BOTH, MoveDirection::Both),
    (GPURDMA_DIRECTION_TO_DEVICE, MoveDirection::ToDevice),
    (GPURDMA_DIRECTION_TO_HOST, MoveDirection::ToHost),
    (GPURDMA_DIRECTION_SCRATCH, MoveDirection::Scratch),
];

/// Declares one buffer. Only `offset` and `bytes` need a value.
#[repr(C)]
pub struct gpurdma_buffer {
    /// The offset of the buffer's pointer in the struct, such as `offsetof(scene, camera.rays)`.
    pub offset: usize,
    /// Its size. An empty buffer's pointers are null.
    pub bytes: usize,
    /// Which moves copy it.
    pub direction: gpurdma_direction,
    /// Reserved. Leave it zero.
    pub reserved: u32,
    /// Null, or host memory to adopt, as gpurdma_exchange_adopt() does.
    pub host_memory: *mut c_void,
    /// Null, or device memory to adopt.
    pub device_memory: *mut c_void,
    /// Reserved. Leave it zero.
    pub reserved2: u64,
}

pub(super) fn extent(bytes: usize, host: *mut c_void, device: *mut c_void) -> BufferSpec {
    let given = |memory: *mut c_void| (!memory.is_null()).then_some(memory as usize);
    BufferSpec { len: bytes, host: given(host), device: given(device) }
}

fn declaration(index: usize, buffer: &gpurdma_buffer) -> Result<Declaration> {
    let Some(&(_, direction)) = DIRECTIONS.iter().find(|&&(code, _)| code == buffer.direction) else {
        bail!(
            InvalidArgument,
            "buffer {index}'s direction {} is not a GPURDMA_DIRECTION_*",
            buffer.direction
        );
    };
    if buffer.reserved != 0 || buffer.reserved2 != 0 {
        bail!(InvalidArgument, "buffer {index}'s reserved fields are not zero");
    }
    let extent = extent(buffer.bytes, buffer.host_memory, buffer.device_memory);
    Ok(Declaration { offset: buffer.offset, direction, extent })
}

/// Do not zero new buffer memory, which saves time.
pub const GPURDMA_EXCHANGE_UNINITIALIZED: u32 = 1;
/// For debugging: any access through a host pointer crashes while the exchange is not on the host. Adopted
/// memory is not guarded. The environment variable GPURDMA_EXCHANGE_GUARD=1 sets this for all exchanges.
pub const GPURDMA_EXCHANGE_GUARD: u32 = 2;

/// Options. Leave a field zero to get its default.
#[repr(C)]
pub struct gpurdma_exchange_options {
    /// Set this to the struct's sizeof.
    pub struct_size: usize,
    /// GPURDMA_EXCHANGE_* flags.
    pub flags: u32,
    /// Reserved. Leave it zero.
    pub reserved: u32,
}
// SAFETY: plain integers.
unsafe impl Growable for gpurdma_exchange_options {}

/// Creates an exchange for the context's device, which the caller destroys. `options` may be null.
///
/// The exchange starts on the host. Everything in it is zero, except for the buffers' pointers. Other calls
/// identify a buffer by its index in `buffers`. Blocks if the pools have to allocate memory.
///
/// Errors: INVALID_ARGUMENT if offsets overlap, are misaligned or lie outside the struct; OUT_OF_MEMORY;
/// LIMIT beyond 2^20 buffers, 8 TiB in a buffer or 1 GiB in the struct; DEVICE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_exchange_create(
    context: *mut gpurdma_context,
    struct_bytes: usize,
    buffers: *const gpurdma_buffer,
    buffer_count: usize,
    options: *const gpurdma_exchange_options,
    exchange: Option<&mut *mut gpurdma_exchange>,
) -> gpurdma_status {
    create(exchange, || {
        let context = handle::get(context)?;
        Declaration::check_counts(struct_bytes, buffer_count)?;
        // SAFETY: the header asks for a valid array, and a valid struct or null.
        let (buffers, options) =
            unsafe { (args::array(buffers, buffer_count, "buffers")?, args::options(options)?) };
        args::flags(options.reserved, 0, "reserved")?;
        let flags =
            args::flags(options.flags, GPURDMA_EXCHANGE_UNINITIALIZED | GPURDMA_EXCHANGE_GUARD, "flags")?;
        let options = ExchangeOptions {
            uninitialized: flags & GPURDMA_EXCHANGE_UNINITIALIZED != 0,
            guard: flags & GPURDMA_EXCHANGE_GUARD != 0
                || settings::flag("GPURDMA_EXCHANGE_GUARD")? == Some(true),
        };
        heap::check_room(buffer_count, Declaration::BOOKKEEPING_BYTES)?;
        let mut declared = PerBuffer::with_capacity(buffer_count);
        for (index, buffer) in buffers.iter().enumerate() {
            declared.push(declaration(index, buffer)?);
        }
        // SAFETY: the header asks that adopted memory outlive its use, and destroy closes the exchange.
        unsafe { Exchange::new(context.stream(), struct_bytes, &declared, options) }
    })
}

/// Destroys the exchange in any state, and ends its loans. Its pointers become invalid.
///
/// Its memory is not reused until enqueued work has finished, and tensors over the owning side stay usable.
/// If the memory is adopted or guarded, the call blocks until work on it has finished. CUDA waits for the
/// whole GPU, with no timeout, when it unpins such memory or frees memory that exceeds a pool's cache limit.
///
/// Errors: INVALID_HANDLE, DEVICE; TIMEOUT, after which the handle is destroyed but adopted memory may still
/// be in use. That also comes at once if it cannot wait, as when the work's stream is being captured.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_exchange_destroy(exchange: *mut gpurdma_exchange) -> gpurdma_status {
    guard(|| handle::destroy_with(exchange, |exchange| exchange.close()))
}

/// Who owns an exchange: a GPURDMA_STATE_*.
pub type gpurdma_exchange_state = i32;
/// The host may read and write it.
pub const GPURDMA_STATE_ON_HOST: gpurdma_exchange_state = 1;
/// It is moving to the device. You can already lend it or move it back, because streams keep those steps in
/// order.
pub const GPURDMA_STATE_MOVING_TO_DEVICE: gpurdma_exchange_state = 2;
/// The device owns it. You can lend it to a stream, or move it back.
pub const GPURDMA_STATE_ON_DEVICE: gpurdma_exchange_state = 3;
/// It is moving to the host. Neither side may use it.
pub const GPURDMA_STATE_MOVING_TO_HOST: gpurdma_exchange_state = 4;

/// Describes an exchange and its current state.
#[repr(C)]
pub struct gpurdma_exchange_info {
    /// Set this to the struct's sizeof.
    pub struct_size: usize,
    /// The size of the caller's struct.
    pub struct_bytes: usize,
    /// How many buffers it has.
    pub buffer_count: usize,
    /// Who owns it.
    pub state: gpurdma_exchange_state,
    /// How many streams it is lent to.
    pub loan_count: u32,
}
// SAFETY: plain integers.
unsafe impl Growable for gpurdma_exchange_info {}

/// Describes the exchange, after polling its pending move. Allowed in any state. Never blocks.
///
/// Errors: INVALID_HANDLE, INVALID_ARGUMENT, DEVICE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_exchange_query(
    exchange: *mut gpurdma_exchange,
    info: *mut gpurdma_exchange_info,
) -> gpurdma_status {
    guard(|| {
        let summary = handle::get(exchange)?.summary()?;
        let answer = gpurdma_exchange_info {
            struct_size: 0,
            struct_bytes: summary.struct_bytes,
            buffer_count: summary.buffers,
            state: match summary.state {
                ExchangeState::OnHost => GPURDMA_STATE_ON_HOST,
                ExchangeState::MovingToDevice => GPURDMA_STATE_MOVING_TO_DEVICE,
                ExchangeState::OnDevice => GPURDMA_STATE_ON_DEVICE,
                ExchangeState::MovingToHost => GPURDMA_STATE_MOVING_TO_HOST,
            },
            loan_count: summary.loans as u32,
        };
        // SAFETY: the header asks for a valid struct.
        unsafe { args::answer(info, || Ok(answer)) }
    })
}

/// Gets the struct's address on the host. You may read and write the struct and its buffers until the next
/// move to the device. The exchange must be on the host.
///
/// The address never changes. Do not change the buffers' pointers. Unevaluated tensors that were computed
/// from the host copy keep the values that it has at this call. Blocks while enqueued work still uses the
/// host copy.
///
/// Errors: WRONG_STATE, TIMEOUT, DEVICE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_exchange_host(
    exchange: *mut gpurdma_exchange,
    host_struct: Option<&mut *mut c_void>,
) -> gpurdma_status {
    guard(|| {
        let out = args::required(args::cleared(host_struct), "host_struct")?;
        *out = handle::get(exchange)?.host()? as *mut c_void;
        Ok(())
    })
}
