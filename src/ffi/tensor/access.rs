//! A tensor's description, evaluation and contents.

use std::ffi::{c_char, c_void};
use std::sync::Arc;

use super::{GPURDMA_MAX_RANK, gpurdma_scope, gpurdma_tensor, statement, with_tensors};
use crate::device::Access;
use crate::ffi::args::{self, Growable};
use crate::ffi::context::{gpurdma_device_kind, kind_code};
use crate::ffi::dtype::{self, gpurdma_dtype};
use crate::ffi::guard::{create, quick_guard};
use crate::ffi::handle;
use crate::ffi::status::gpurdma_status;
use crate::tensor::returning_imports;

/// Describes a tensor.
#[repr(C)]
pub struct gpurdma_tensor_info {
    /// Set this to the struct's sizeof.
    pub struct_size: usize,
    /// The number of axes.
    pub rank: usize,
    /// The size of each axis.
    pub shape: [i64; GPURDMA_MAX_RANK],
    /// The stride of each axis in elements, for the address that gpurdma_tensor_begin_read() gives.
    pub strides: [i64; GPURDMA_MAX_RANK],
    /// The number of elements.
    pub count: i64,
    /// Their type.
    pub dtype: gpurdma_dtype,
    /// CPU or CUDA.
    pub device: gpurdma_device_kind,
    /// The GPU's index.
    pub device_index: u32,
    /// 1 if it requires a gradient or was computed from a tensor that does, else 0.
    pub requires_grad: u32,
    /// Its name, truncated to fit, or "".
    pub name: [c_char; 128],
}
// SAFETY: plain integers.
unsafe impl Growable for gpurdma_tensor_info {}

/// Gets another handle to the same tensor. The caller destroys that handle. Never blocks.
///
/// Errors: INVALID_HANDLE, INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_tensor_retain(
    tensor: *mut gpurdma_tensor,
    other: Option<&mut *mut gpurdma_tensor>,
) -> gpurdma_status {
    create(other, || Ok(Arc::clone(&*handle::get(tensor)?)))
}

/// Destroys the handle, even if a scope owns it. Tensors that were computed from this one keep their values.
///
/// Blocks only if this is the last tensor over memory that is imported, or exported through DLPack,
/// until the library has finished with that memory.
///
/// Errors: INVALID_HANDLE; TIMEOUT, after which the handle is gone but you must keep that memory unchanged
/// until the context has synchronised. An import's `release` is then called when the work ends. TIMEOUT also
/// comes at once if it cannot wait, as when the work's stream is being captured.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_tensor_destroy(tensor: *mut gpurdma_tensor) -> gpurdma_status {
    quick_guard(|| returning_imports(|| handle::destroy(tensor)))
}

/// Describes the tensor without evaluating it. Never blocks.
///
/// Errors: INVALID_HANDLE, INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_tensor_query(
    tensor: *mut gpurdma_tensor,
    info: *mut gpurdma_tensor_info,
) -> gpurdma_status {
    quick_guard(|| {
        let tensor = handle::get(tensor)?;
        let (layout, device) = (tensor.layout(), tensor.device());
        let answer = gpurdma_tensor_info {
            struct_size: 0,
            rank: layout.shape.len(),
            shape: layout.shape.to_array(),
            strides: layout.strides.to_array(),
            count: layout.shape.count(),
            dtype: dtype::code(tensor.dtype()),
            device: kind_code(device),
            device_index: device.index() as u32,
            requires_grad: tensor.requires_grad().into(),
            name: args::text_field(&tensor.name().unwrap_or_default()),
        };
        // SAFETY: the header asks for a valid struct.
        unsafe { args::answer(info, || Ok(answer)) }
    })
}

/// Gives the tensor a name, which errors then use. The text is copied; null removes it. Never blocks.
///
/// Errors: INVALID_HANDLE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_tensor_set_name(
    scope: *mut gpurdma_scope,
    tensor: *mut gpurdma_tensor,
    name: *const c_char,
) -> gpurdma_status {
    statement(scope, |_| {
        // SAFETY: the header asks for a C string or null.
        let name = unsafe { args::optional_text(name) }.map(args::with_room).transpose()?;
        handle::get(tensor)?.set_name(name.map(|name| name.to_string_lossy()).as_deref());
        Ok(())
    })
}

/// Enqueues the kernels that compute `tensors`, fused with pending gradients and deferred assignments.
///
/// Reading a tensor does this automatically. Call it to compute several results together, or to compute a
/// long-lived result only once. Blocks only while kernels compile, and on the CPU to run kernels that take
/// a few milliseconds at most.
///
/// If it fails, the calling thread's deferred assignments are dropped, and the message says how many. Other
/// threads' assignments either still run, or those threads get their own error.
///
/// Errors: OUT_OF_MEMORY; UNAVAILABLE without NVRTC or cuBLAS; DEVICE; UNSUPPORTED; INVALID_HANDLE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_tensor_eval(
    scope: *mut gpurdma_scope,
    tensors: *const *mut gpurdma_tensor,
    count: usize,
) -> gpurdma_status {
    statement(scope, |context| {
        // SAFETY: the header asks for arrays of the lengths given.
        unsafe { with_tensors(tensors, count, |tensors| context.evaluate(tensors)) }
    })
}

/// Describes what gpurdma_tensor_eval() would run: the kernels, the bytes that they move and, on a GPU, their
/// source.
///
/// As with snprintf, `text` is truncated to fit `capacity`, and the optional `length` gets its full length.
/// Nothing is compiled or run. Errors: INVALID_HANDLE, INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_tensor_explain(
    scope: *mut gpurdma_scope,
    tensors: *const *mut gpurdma_tensor,
    count: usize,
    capacity: usize,
    text: *mut c_char,
    length: Option<&mut usize>,
) -> gpurdma_status {
    statement(scope, |context| {
        // SAFETY: the header asks for arrays of the lengths given.
        unsafe {
            args::write_text(
                &with_tensors(tensors, count, |tensors| context.explain(tensors))?,
                capacity,
                text,
                length,
            )
        }
    })
}

/// Blocks until the tensor is computed, and copies it to the host in row-major order.
///
/// Errors: SHAPE if `bytes` is not the tensor's size; TIMEOUT; those of gpurdma_tensor_eval().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_tensor_read(
    scope: *mut gpurdma_scope,
    tensor: *mut gpurdma_tensor,
    bytes: usize,
    data: *mut c_void,
) -> gpurdma_status {
    statement(scope, |context| {
        // SAFETY: the header asks for arrays of the lengths given.
        handle::get(tensor)?.read(context, unsafe { args::array_mut(data.cast(), bytes, "data") }?)
    })
}

/// Gets the value of a tensor that has one element. Blocks until it has been computed.
///
/// Errors: LIMIT for an integer that a double cannot hold exactly; those of gpurdma_tensor_read().
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_tensor_item(
    scope: *mut gpurdma_scope,
    tensor: *mut gpurdma_tensor,
    value: Option<&mut f64>,
) -> gpurdma_status {
    statement(scope, |context| {
        let value = args::required(value, "value")?;
        *value = handle::get(tensor)?.item(context)?;
        Ok(())
    })
}

/// Gets the value of an integer or bool tensor that has one element. Blocks until it has been computed.
///
/// Errors: SHAPE for a float; those of gpurdma_tensor_read().
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_tensor_item_integer(
    scope: *mut gpurdma_scope,
    tensor: *mut gpurdma_tensor,
    value: Option<&mut i64>,
) -> gpurdma_status {
    statement(scope, |context| {
        let value = args::required(value, "value")?;
        *value = handle::get(tensor)?.integer_item(context)?;
        Ok(())
    })
}

/// Formats the tensor as text, and blocks until it has been computed. If it has more than 1000 elements, only
/// the first and last few along each axis are shown.
///
/// As with snprintf, `text` is truncated to fit `capacity`, and the optional `length` gets its full length.
/// Errors: as for gpurdma_tensor_read().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_tensor_format(
    scope: *mut gpurdma_scope,
    tensor: *mut gpurdma_tensor,
    capacity: usize,
    text: *mut c_char,
    length: Option<&mut usize>,
) -> gpurdma_status {
    statement(scope, |_| {
        // SAFETY: the header asks for arrays of the lengths given.
        unsafe { args::write_text(&handle::get(tensor)?.to_text()?, capacity, text, length) }
    })
}

/// Overwrites the tensor with row-major host data. Blocks while it copies, so you can reuse `data` as soon as
/// it returns.
///
/// Errors: SHAPE if `bytes` is not the tensor's size; TIMEOUT; those of gpurdma_tensor_assign().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_tensor_write(
    scope: *mut gpurdma_scope,
    tensor: *mut gpurdma_tensor,
    data: *const c_void,
    bytes: usize,
) -> gpurdma_status {
    statement(scope, |context| {
        // SAFETY: the header asks for arrays of the lengths given.
        handle::get(tensor)?.write(context, unsafe { args::array(data.cast(), bytes, "data") }?)
    })
}

/// Overwrites `tensor` in place with `source`, which is broadcast and cast to fit. The tensor's address does
/// not change. Ops that were recorded earlier still see the old values, and all later calls see the new ones.
///
/// Gradients do not flow through an assignment. A backward pass that would need them to fails, unless
/// `tensor` is a parameter.
///
/// The write is deferred, so that an optimiser's many updates can be fused. It is launched by the context's
/// next evaluation, scope reset or synchronize, or when anything else in the library uses the memory. If the
/// memory was imported, exported or registered, the write starts immediately, and on the CPU the call waits
/// for it. Otherwise the call blocks only as gpurdma_tensor_eval() does.
///
/// Errors: SHAPE; WRONG_STATE if `tensor` was computed from a tensor that requires a gradient, except in
/// no-grad mode; those of gpurdma_tensor_eval().
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_tensor_assign(
    scope: *mut gpurdma_scope,
    tensor: *mut gpurdma_tensor,
    source: *mut gpurdma_tensor,
) -> gpurdma_status {
    statement(scope, |context| handle::get(tensor)?.assign(context, &*handle::get(source)?))
}

/// Gets the address of the tensor's first element, so that your own code can read it. Use the strides from
/// gpurdma_tensor_query().
///
/// Call it before each use, although the address stays the same for the tensor's lifetime. On a GPU, the
/// contents are ready for work that you enqueue next on the context's stream. On the CPU, the call blocks
/// until they are ready.
///
/// Errors: TIMEOUT; WRONG_STATE; those of gpurdma_tensor_eval().
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_tensor_begin_read(
    scope: *mut gpurdma_scope,
    tensor: *mut gpurdma_tensor,
    data: Option<&mut *const c_void>,
) -> gpurdma_status {
    statement(scope, |context| {
        let data = args::required(data, "data")?;
        *data = handle::get(tensor)?.lend(context, Access::Read)?.address() as _;
        Ok(())
    })
}

/// Like gpurdma_tensor_begin_read(), but also tells the library that you are about to write to the tensor.
///
/// Call it before each write through a pointer, through DLPack or by a remote peer, so that ops that were
/// recorded earlier still see the old values. `data` may be null. Blocks as that call does.
///
/// Errors: TIMEOUT; WRONG_STATE, also if the tensor was computed from one that requires a gradient, except in
/// no-grad mode; those of gpurdma_tensor_eval().
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_tensor_begin_write(
    scope: *mut gpurdma_scope,
    tensor: *mut gpurdma_tensor,
    data: Option<&mut *mut c_void>,
) -> gpurdma_status {
    statement(scope, |context| {
        let address = handle::get(tensor)?.lend(context, Access::Write)?.address();
        data.into_iter().for_each(|data| *data = address as _);
        Ok(())
    })
}
