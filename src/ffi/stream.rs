//! Streams.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::args::{self, UserData};
use super::context::gpurdma_context;
use super::guard::{allocating, create, guard};
use super::handle::{self, handle_kind};
use super::status::gpurdma_status;
use crate::device::Stream;
use crate::error::Result;

/// An in-order queue of work on a device: a CUDA stream, or a thread on the CPU device.
pub struct gpurdma_stream;
handle_kind!(gpurdma_stream => Stream);

/// The stream that a call was given, or `default` for null.
pub(crate) fn stream_or(stream: *mut gpurdma_stream, default: &Arc<Stream>) -> Result<Arc<Stream>> {
    Ok(Arc::clone(handle::get_optional(stream)?.as_deref().unwrap_or(default)))
}

/// Creates a stream on the context's device, which the caller destroys. Never blocks.
///
/// It has the context's timeout. On a GPU it does not synchronise with CUDA's default stream.
///
/// Errors: INVALID_HANDLE, DEVICE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_stream_create(
    context: *mut gpurdma_context,
    stream: Option<&mut *mut gpurdma_stream>,
) -> gpurdma_status {
    create(stream, || {
        let context = handle::get(context)?;
        Stream::new(context.device(), context.stream().timeout())
    })
}

/// Wraps your own cudaStream_t or CUstream in a handle, which the caller destroys. Never blocks.
///
/// Null means CUDA's legacy default stream. The CUDA stream must stay valid until the handle is destroyed.
///
/// Errors: INVALID_ARGUMENT if the stream does not belong to the context's GPU; UNSUPPORTED for
/// cudaStreamPerThread; DEVICE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_stream_wrap(
    context: *mut gpurdma_context,
    cuda_stream: *mut c_void,
    stream: Option<&mut *mut gpurdma_stream>,
) -> gpurdma_status {
    create(stream, || {
        let context = handle::get(context)?;
        // SAFETY: the header asks that it outlive the handle, and destroy detaches it.
        unsafe { Stream::wrap(context.device(), cuda_stream.cast(), context.stream().timeout()) }
    })
}

/// Gets a new handle to the context's stream. The caller destroys that handle. Never blocks.
///
/// Errors: INVALID_HANDLE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_context_stream(
    context: *mut gpurdma_context,
    stream: Option<&mut *mut gpurdma_stream>,
) -> gpurdma_status {
    create(stream, || {
        let stream = Arc::clone(handle::get(context)?.stream());
        stream.belongs_to_context.store(true, Ordering::Release);
        Ok(stream)
    })
}

/// Destroys the handle, and stops using your CUDA stream if it wraps one. Enqueued work still runs. Never
/// blocks.
///
/// Errors: INVALID_HANDLE, DEVICE; UNSUPPORTED during a capture, or OUT_OF_MEMORY if the CUDA driver has no
/// room, and then the handle stays valid.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_stream_destroy(stream: *mut gpurdma_stream) -> gpurdma_status {
    guard(|| {
        let ours = |stream: &Stream| !stream.belongs_to_context.load(Ordering::Acquire);
        if let Some(stream) = handle::get_optional(stream)?.filter(|stream| ours(stream)) {
            stream.check_detachable()?;
        }
        handle::destroy_with(stream, |stream| if ours(stream) { stream.detach() } else { Ok(()) })
    })
}

/// Gets the cudaStream_t, for launching your own kernels. It is null on the CPU device. Never blocks.
///
/// It is valid while the handle is. Errors: INVALID_HANDLE, INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_stream_native(
    stream: *mut gpurdma_stream,
    cuda_stream: Option<&mut *mut c_void>,
) -> gpurdma_status {
    guard(|| {
        *args::required(args::cleared(cuda_stream), "cuda_stream")? = handle::get(stream)?.native().cast();
        Ok(())
    })
}

/// Blocks until all work that is already queued on the stream has finished, including your own kernels.
///
/// Errors: TIMEOUT, DEVICE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_stream_synchronize(stream: *mut gpurdma_stream, timeout_ms: i64) -> gpurdma_status {
    guard(|| {
        let stream = handle::get(stream)?;
        stream.synchronize(&args::deadline(timeout_ms, stream.timeout())?)
    })
}

/// Makes later work on `stream` wait for the work that is already queued on `earlier`.
///
/// Blocks only if a GPU stream has to wait for a CPU stream.
///
/// Errors: INVALID_HANDLE, TIMEOUT, DEVICE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_stream_wait_stream(
    stream: *mut gpurdma_stream,
    earlier: *mut gpurdma_stream,
) -> gpurdma_status {
    allocating(|| handle::get(stream)?.wait_for(&handle::get(earlier)?.fence()?))
}

/// A host function for a stream to run. It runs on another thread, and must not call gpurdma or CUDA.
pub type gpurdma_host_function = Option<extern "C" fn(user_data: *mut c_void)>;

/// Runs `function` in stream order. On the CPU device this is how a program launches its own kernels.
///
/// It blocks only while the stream's queue is full. A GPU that has faulted never runs it.
///
/// Errors: INVALID_HANDLE, INVALID_ARGUMENT, TIMEOUT, DEVICE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_stream_launch_host(
    stream: *mut gpurdma_stream,
    function: gpurdma_host_function,
    user_data: *mut c_void,
) -> gpurdma_status {
    allocating(|| {
        let stream = handle::get(stream)?;
        let (function, user_data) = (args::required(function, "function")?, UserData::new(user_data));
        stream.launch_host(move || function(user_data.get()))
    })
}
