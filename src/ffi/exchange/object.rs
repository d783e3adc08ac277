//! Making exchanges, and asking about them.

use std::ffi::c_void;

use crate::error::{Result, bail};
use crate::exchange::{Declaration, Direction, Exchange, Extent, Options, State};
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
/// Both moves.
pub const GPURDMA_DIRECTION_BOTH: gpurdma_direction = 0;
/// An input: it never comes back.
pub const GPURDMA_DIRECTION_TO_DEVICE: gpurdma_direction = 1;
/// An output: it is never sent.
pub const GPURDMA_DIRECTION_TO_HOST: gpurdma_direction = 2;
/// Neither: it is only on the device, and its host pointer is null.
pub const GPURDMA_DIRECTION_SCRATCH: gpurdma_direction = 3;

pub(super) const DIRECTIONS: [(gpurdma_direction, Direction); 4] = [
    (GPURDMA_DIRECTION_BOTH, Direction::Both),
    (GPURDMA_DIRECTION_TO_DEVICE, Direction::ToDevice),
    (GPURDMA_DIRECTION_TO_HOST, Direction::ToHost),
    (GPURDMA_DIRECTION_SCRATCH, Direction::Scratch),
];

/// Declares one buffer. Only `offset` and `bytes` need a value.
#[repr(C)]
pub struct gpurdma_buffer {
    /// Where its pointer lies in the struct, such as `offsetof(scene, camera.rays)`.
    pub offset: usize,
    /// Its size. An empty buffer's pointers are null.
    pub bytes: usize,
    /// Which moves copy it.
    pub direction: gpurdma_direction,
    /// Zero.
    pub reserved: u32,
    /// Null, or host memory to adopt, as gpurdma_exchange_adopt() does.
    pub host_memory: *mut c_void,
    /// Null, or device memory to adopt.
    pub device_memory: *mut c_void,
    /// Zero.
    pub reserved2: u64,
}

pub(super) fn extent(bytes: usize, host: *mut c_void, device: *mut c_void) -> Extent {
    let given = |memory: *mut c_void| (!memory.is_null()).then_some(memory as usize);
    Extent { len: bytes, host: given(host), device: given(device) }
}

fn declaration((index, buffer): (usize, &gpurdma_buffer)) -> Result<Declaration> {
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

/// Leave new buffer bytes as they are found, and save the time of filling them with zeros.
pub const GPURDMA_EXCHANGE_UNINITIALIZED: u32 = 1;
/// For debugging: host pointers fault at once while the exchange is not on the host, unless their memory
/// is adopted. The environment variable GPURDMA_EXCHANGE_GUARD=1 sets it for all exchanges.
pub const GPURDMA_EXCHANGE_GUARD: u32 = 2;

/// Zeros are the defaults.
#[repr(C)]
pub struct gpurdma_exchange_options {
    /// sizeof this struct.
    pub struct_size: usize,
    /// GPURDMA_EXCHANGE_* flags.
    pub flags: u32,
    /// Zero.
    pub reserved: u32,
}
// SAFETY: plain integers.
unsafe impl Growable for gpurdma_exchange_options {}

/// Creates an exchange for the context's device, which the caller destroys. `options` may be null.
///
/// It starts on the host, all zeros but for the pointers. Later calls name a buffer by its index in
/// `buffers`. It blocks while memory that the pools lack is allocated.
///
/// Errors: INVALID_ARGUMENT if offsets overlap, are misaligned or lie outside the struct; OUT_OF_MEMORY;
/// LIMIT past 2^20 buffers, 8 TiB in a buffer or 1 GiB in the struct; DEVICE.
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
        let options = Options {
            uninitialized: flags & GPURDMA_EXCHANGE_UNINITIALIZED != 0,
            guard: flags & GPURDMA_EXCHANGE_GUARD != 0
                || settings::flag("GPURDMA_EXCHANGE_GUARD")? == Some(true),
        };
        let buffers = buffers.iter().enumerate().map(declaration).collect::<Result<Vec<_>>>()?;
        // SAFETY: the header asks that adopted memory outlive its use, and destroy closes the exchange.
        unsafe { Exchange::new(context.stream(), struct_bytes, &buffers, options) }
    })
}

/// Destroys the exchange in any state, and ends its loans. Its pointers are invalid from then on.
///
/// Work that is already enqueued finishes before the memory is reused, and tensors over the owning side
/// stay usable. It blocks until work on adopted or guarded memory has ended. CUDA waits for the whole GPU,
/// without a time-out, when it unpins such memory, or frees what a pool's cap leaves no room for.
///
/// Errors: INVALID_HANDLE, DEVICE; TIMEOUT, after which adopted memory may still be in use.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_exchange_destroy(exchange: *mut gpurdma_exchange) -> gpurdma_status {
    guard(|| handle::destroy_with(exchange, |exchange| exchange.close()))
}

/// Who owns an exchange: a GPURDMA_STATE_*.
pub type gpurdma_exchange_state = i32;
/// The host may read and write it.
pub const GPURDMA_STATE_ON_HOST: gpurdma_exchange_state = 1;
/// It can be lent, and moved back, already: streams keep the order.
pub const GPURDMA_STATE_MOVING_TO_DEVICE: gpurdma_exchange_state = 2;
/// It can be lent.
pub const GPURDMA_STATE_ON_DEVICE: gpurdma_exchange_state = 3;
/// Neither side may use it.
pub const GPURDMA_STATE_MOVING_TO_HOST: gpurdma_exchange_state = 4;

/// What an exchange is, and where.
#[repr(C)]
pub struct gpurdma_exchange_info {
    /// sizeof this struct, set by the caller.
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

/// Describes the exchange, after polling its pending move. Any state. Never blocks.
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
                State::OnHost => GPURDMA_STATE_ON_HOST,
                State::MovingToDevice => GPURDMA_STATE_MOVING_TO_DEVICE,
                State::OnDevice => GPURDMA_STATE_ON_DEVICE,
                State::MovingToHost => GPURDMA_STATE_MOVING_TO_HOST,
            },
            loan_count: summary.loans as u32,
        };
        // SAFETY: the header asks for a valid struct.
        unsafe { args::answer(info, || Ok(answer)) }
    })
}

/// Gives the host struct, to read and write with its buffers until the next move to the device. On the host.
///
/// Its address never changes. Leave its buffer pointers alone. Lazy tensors over the host side keep the
/// values of the time of this call, and it blocks while stream work still uses that side.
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
