//! Contexts, and the counters and memory pools of their devices.

use std::ffi::{c_char, c_void};
use std::time::Duration;

use super::args::{self, Growable};
use super::guard::{create, guard};
use super::handle::{self, handle_kind};
use super::status::gpurdma_status;
use crate::device::{Device, DeviceKind, Pool, Stream};
use crate::error::{Result, bail, ensure};
use crate::settings;
use crate::tensor::Context;

/// Names a device and a stream on it, and holds the no-grad setting. Unlike CUDA, gpurdma has no current
/// device.
pub struct gpurdma_context;
handle_kind!(gpurdma_context => Context);

/// One of the GPURDMA_DEVICE_* constants.
pub type gpurdma_device_kind = i32;
/// The device that the environment variable GPURDMA_DEVICE names. If that is unset, a GPU if there is one,
/// and otherwise the CPU.
pub const GPURDMA_DEVICE_AUTO: gpurdma_device_kind = 0;
/// The CPU, with SIMD, threads and asynchronous streams.
pub const GPURDMA_DEVICE_CPU: gpurdma_device_kind = 1;
/// An NVIDIA GPU, in its primary context.
pub const GPURDMA_DEVICE_CUDA: gpurdma_device_kind = 2;

/// `None` is auto.
pub(crate) fn parse_kind(kind: gpurdma_device_kind) -> Result<Option<DeviceKind>> {
    match kind {
        GPURDMA_DEVICE_AUTO => Ok(None),
        GPURDMA_DEVICE_CPU => Ok(Some(DeviceKind::Cpu)),
        GPURDMA_DEVICE_CUDA => Ok(Some(DeviceKind::Cuda)),
        _ => bail!(InvalidArgument, "{kind} is not a GPURDMA_DEVICE_* kind"),
    }
}

pub(crate) fn kind_code(device: &Device) -> gpurdma_device_kind {
    match device.kind() {
        DeviceKind::Cpu => GPURDMA_DEVICE_CPU,
        DeviceKind::Cuda => GPURDMA_DEVICE_CUDA,
    }
}

/// The `timeout_ms` of an options struct, where 0 is the default.
pub(crate) fn own_timeout(timeout_ms: i64) -> Result<Duration> {
    args::timeout(timeout_ms)?.filter(|given| !given.is_zero()).map_or_else(settings::default_timeout, Ok)
}

/// Use the `cuda_stream` option even if it is null, which then means CUDA's default stream.
pub const GPURDMA_CONTEXT_USE_CUDA_STREAM: u32 = 1;

/// Options. Leave a field zero to get its default.
#[repr(C)]
pub struct gpurdma_context_options {
    /// Set this to the struct's sizeof.
    pub struct_size: usize,
    /// The kind of device.
    pub device: gpurdma_device_kind,
    /// The GPU's index. Ignored if GPURDMA_DEVICE_AUTO chooses the CPU.
    pub device_index: u32,
    /// Your own cudaStream_t or CUstream, which must stay valid until the context's handle is destroyed. By
    /// default the context creates its own stream.
    pub cuda_stream: *mut c_void,
    /// The timeout of calls that have no timeout argument. 0 and GPURDMA_TIMEOUT_DEFAULT mean the environment
    /// variable GPURDMA_TIMEOUT_MS, or five minutes if that is unset.
    pub timeout_ms: i64,
    /// GPURDMA_CONTEXT_* flags.
    pub flags: u32,
    /// Reserved. Leave it zero.
    pub reserved: u32,
}
// SAFETY: plain integers and a pointer.
unsafe impl Growable for gpurdma_context_options {}

/// Creates a context, which the caller destroys. `options` may be null.
///
/// The first context on a GPU blocks while the driver starts.
///
/// Errors: UNAVAILABLE if the requested device is missing; DEVICE; INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_context_create(
    options: *const gpurdma_context_options,
    context: Option<&mut *mut gpurdma_context>,
) -> gpurdma_status {
    create(context, || {
        // SAFETY: the header asks for a valid struct or null.
        let options = unsafe { args::options(options) }?;
        args::flags(options.reserved, 0, "reserved")?;
        let wraps = args::flags(options.flags, GPURDMA_CONTEXT_USE_CUDA_STREAM, "flags")? != 0
            || !options.cuda_stream.is_null();
        let (device, reason) = Device::choose(parse_kind(options.device)?, options.device_index as usize)?;
        let timeout = own_timeout(options.timeout_ms)?;
        let stream = if wraps {
            // SAFETY: the header asks that it outlive the handle, and destroy detaches it.
            unsafe { Stream::wrap(device, options.cuda_stream.cast(), timeout) }
        } else {
            Stream::new(device, timeout)
        };
        Ok(Context::new(stream?, reason))
    })
}

/// Destroys the handle, and stops using your CUDA stream if you passed one. Objects that were created from
/// the context stay usable.
///
/// Launches deferred assignments, but does not wait for enqueued work.
///
/// Errors: INVALID_HANDLE, DEVICE; UNSUPPORTED while your stream is being captured, or OUT_OF_MEMORY if
/// the CUDA driver has no room, and the handle then stays valid.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_context_destroy(context: *mut gpurdma_context) -> gpurdma_status {
    guard(|| {
        handle::get_optional(context)?.map_or(Ok(()), |context| context.stream().check_detachable())?;
        handle::destroy_with(context, |context| context.close())
    })
}

/// Launches deferred assignments, and then blocks until all work on the context's stream has finished.
///
/// Errors: TIMEOUT, DEVICE; SHAPE if an op on a GPU has found an out-of-range index.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_context_synchronize(
    context: *mut gpurdma_context,
    timeout_ms: i64,
) -> gpurdma_status {
    guard(|| {
        let context = handle::get(context)?;
        context.synchronize(&args::deadline(timeout_ms, context.stream().timeout())?)
    })
}

/// Lets f32 matrix products and convolutions on a GPU round their operands to TF32, which has a 10-bit
/// mantissa and is several times faster. This applies to everything that the context evaluates from now on.
///
/// By default they use full f32 precision. Never blocks.
///
/// Errors: INVALID_HANDLE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_context_set_tf32(context: *mut gpurdma_context, allowed: bool) -> gpurdma_status {
    guard(|| handle::get(context).map(|context| context.set_tf32(allowed)))
}

/// Describes a context's device and stream.
#[repr(C)]
pub struct gpurdma_context_info {
    /// Set this to the struct's sizeof.
    pub struct_size: usize,
    /// CPU or CUDA.
    pub device: gpurdma_device_kind,
    /// The GPU's index.
    pub device_index: u32,
    /// Its cudaStream_t, for the caller's own kernels. Null on the CPU.
    pub cuda_stream: *mut c_void,
    /// "cpu", or "cuda:0" and so on.
    pub device_name: [c_char; 32],
    /// Such as "NVIDIA H100 80GB HBM3".
    pub product_name: [c_char; 128],
    /// Why this device was picked.
    pub reason: [c_char; 256],
}
// SAFETY: plain integers and a pointer.
unsafe impl Growable for gpurdma_context_info {}

/// Describes the context. Never blocks.
///
/// Errors: INVALID_HANDLE, INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_context_query(
    context: *mut gpurdma_context,
    info: *mut gpurdma_context_info,
) -> gpurdma_status {
    guard(|| {
        let context = handle::get(context)?;
        let device = context.device();
        let answer = gpurdma_context_info {
            struct_size: 0,
            device: kind_code(device),
            device_index: device.index() as u32,
            cuda_stream: context.stream().native().cast(),
            device_name: args::text_field(&device.to_string()),
            product_name: args::text_field(device.name()),
            reason: args::text_field(&context.reason),
        };
        // SAFETY: the header asks for a valid struct.
        unsafe { args::answer(info, || Ok(answer)) }
    })
}

/// Counts the work of all contexts on a device since the process started.
#[repr(C)]
pub struct gpurdma_counters {
    /// Set this to the struct's sizeof.
    pub struct_size: usize,
    /// Kernels launched.
    pub launches: u64,
    /// Expression graphs that had to be planned, because no plan for their structure was cached.
    pub plans: u64,
    /// Kernels compiled by NVRTC.
    pub compilations: u64,
    /// Kernels loaded from the disk cache.
    pub disk_cache_hits: u64,
    /// Copies enqueued.
    pub copies: u64,
    /// Bytes in those copies.
    pub bytes_copied: u64,
    /// Evaluations that ran as one CUDA graph. Their kernels count as launches too.
    pub replays: u64,
}
// SAFETY: plain integers.
unsafe impl Growable for gpurdma_counters {}

/// Reads the counters of the context's device. Never blocks.
///
/// Errors: INVALID_HANDLE, INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_context_counters(
    context: *mut gpurdma_context,
    counters: *mut gpurdma_counters,
) -> gpurdma_status {
    guard(|| {
        let counted = &handle::get(context)?.device().counters;
        let answer = gpurdma_counters {
            struct_size: 0,
            launches: counted.launches.get(),
            plans: counted.plans.get(),
            compilations: counted.compilations.get(),
            disk_cache_hits: counted.disk_cache_hits.get(),
            copies: counted.copies.get(),
            bytes_copied: counted.bytes_copied.get(),
            replays: counted.replays.get(),
        };
        // SAFETY: the header asks for a valid struct.
        unsafe { args::answer(counters, || Ok(answer)) }
    })
}

/// One of a device's two memory pools, which all its contexts share.
pub type gpurdma_pool = i32;
/// The device's own memory, which kernels use.
pub const GPURDMA_POOL_DEVICE: gpurdma_pool = 1;
/// Pinned host memory, for copies to and from the device.
pub const GPURDMA_POOL_PINNED: gpurdma_pool = 2;

fn pool_of(context: *mut gpurdma_context, pool: gpurdma_pool) -> Result<(&'static Device, &'static Pool)> {
    let device = handle::get(context)?.device();
    ensure!(
        pool == GPURDMA_POOL_DEVICE || pool == GPURDMA_POOL_PINNED,
        InvalidArgument,
        "{pool} is not a GPURDMA_POOL_*"
    );
    Ok((device, if pool == GPURDMA_POOL_DEVICE { &device.memory } else { &device.pinned }))
}

/// The memory use of a pool.
#[repr(C)]
pub struct gpurdma_pool_info {
    /// Set this to the struct's sizeof.
    pub struct_size: usize,
    /// Bytes that live objects hold.
    pub bytes_in_use: u64,
    /// The highest `bytes_in_use` since the last gpurdma_pool_trim().
    pub peak_bytes_in_use: u64,
    /// Bytes kept for reuse.
    pub bytes_cached: u64,
    /// How many blocks the pool has had to allocate from the system.
    pub allocations: u64,
}
// SAFETY: plain integers.
unsafe impl Growable for gpurdma_pool_info {}

/// Describes a pool of the context's device. Never blocks.
///
/// Errors: INVALID_HANDLE, INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_pool_query(
    context: *mut gpurdma_context,
    pool: gpurdma_pool,
    info: *mut gpurdma_pool_info,
) -> gpurdma_status {
    guard(|| {
        let usage = pool_of(context, pool)?.1.usage();
        let answer = gpurdma_pool_info {
            struct_size: 0,
            bytes_in_use: usage.in_use as u64,
            peak_bytes_in_use: usage.peak_in_use as u64,
            bytes_cached: usage.cached as u64,
            allocations: usage.allocations,
        };
        // SAFETY: the header asks for a valid struct.
        unsafe { args::answer(info, || Ok(answer)) }
    })
}

/// Returns a pool's cached memory to the system, and resets its `peak_bytes_in_use`.
///
/// To free memory, CUDA first waits for all work on the GPU. That wait has no timeout.
///
/// Errors: INVALID_HANDLE, INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_pool_trim(context: *mut gpurdma_context, pool: gpurdma_pool) -> gpurdma_status {
    guard(|| {
        let (device, pool) = pool_of(context, pool)?;
        pool.trim_fully(device);
        Ok(())
    })
}

/// Limits the bytes that a pool caches for reuse, and frees any excess. Blocks like gpurdma_pool_trim().
///
/// The default is half of the device's memory. For pinned memory it is an eighth of the host's, up to 4 GiB.
/// A block that enqueued work still uses is trimmed only after that work has finished.
///
/// Errors: INVALID_HANDLE, INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_pool_set_cache_limit(
    context: *mut gpurdma_context,
    pool: gpurdma_pool,
    bytes: usize,
) -> gpurdma_status {
    guard(|| pool_of(context, pool).map(|(device, pool)| pool.set_cache_limit(device, bytes)))
}

/// Limits the bytes that live objects may hold from a pool. A call that would exceed the limit fails with
/// OUT_OF_MEMORY.
///
/// The default is SIZE_MAX. Never blocks.
///
/// Errors: INVALID_HANDLE, INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_pool_set_memory_limit(
    context: *mut gpurdma_context,
    pool: gpurdma_pool,
    bytes: usize,
) -> gpurdma_status {
    guard(|| pool_of(context, pool).map(|(_, pool)| pool.set_memory_limit(bytes)))
}
