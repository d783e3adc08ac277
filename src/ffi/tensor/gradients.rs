//! Autograd.

use std::sync::Arc;

use super::scope::several_at;
use super::{gpurdma_scope, gpurdma_tensor, op, statement, with_tensors};
use crate::ffi::context::gpurdma_context;
use crate::ffi::guard::guard;
use crate::ffi::status::gpurdma_status;
use crate::ffi::{args, handle};
use crate::tensor::Context;

/// Keep the graph, so that you can run backward through it again, like PyTorch's retain_graph.
pub const GPURDMA_GRAD_KEEP_GRAPH: u32 = 1;
/// Make the gradients differentiable themselves, like PyTorch's create_graph. This also keeps the graph.
pub const GPURDMA_GRAD_DIFFERENTIABLE: u32 = 2;

/// Turns gradient recording on or off for the calling thread. It is on by default.
///
/// While it is off (no-grad mode), backward cannot reach through the ops that this thread records in the
/// context's scopes. The optional `previous` gets the earlier setting. Never blocks.
///
/// Errors: INVALID_HANDLE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_context_set_grad_enabled(
    context: *mut gpurdma_context,
    enabled: bool,
    previous: Option<&mut bool>,
) -> gpurdma_status {
    guard(|| {
        let earlier = handle::get(context)?.set_grad_enabled(enabled);
        previous.into_iter().for_each(|previous| *previous = earlier);
        Ok(())
    })
}

/// Sets whether backward passes accumulate a gradient for this tensor. On an intermediate result, true keeps
/// its gradient, like PyTorch's retain_grad.
///
/// Never blocks. Errors: SHAPE unless it is a float; WRONG_STATE for false on an intermediate result, and
/// for true on a buffer that was filled piece by piece with values that have a history, or on a result
/// computed from one (pass gpurdma_op_detach() of it instead); INVALID_HANDLE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_tensor_set_requires_grad(
    scope: *mut gpurdma_scope,
    tensor: *mut gpurdma_tensor,
    required: bool,
) -> gpurdma_status {
    statement(scope, |_| handle::get(tensor)?.set_requires_grad(required))
}

/// Makes a trainable copy of a. The copy has its own memory and requires a gradient, and no gradient flows
/// back to a. It is enqueued immediately. Errors: SHAPE unless it is a float; those of gpurdma_tensor_eval().
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_parameter(
    scope: *mut gpurdma_scope,
    a: *mut gpurdma_tensor,
) -> *mut gpurdma_tensor {
    op(scope, |context| handle::get(a)?.parameter(context))
}

/// A view of a through which no gradient flows. Errors: only those that any op can give.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_detach(
    scope: *mut gpurdma_scope,
    a: *mut gpurdma_tensor,
) -> *mut gpurdma_tensor {
    op(scope, |context| handle::get(a)?.detach(context))
}

/// The gradient that a has accumulated, which is initially zeros. Writing to the result changes a's gradient,
/// but a later backward pass does not change the result. Errors: WRONG_STATE unless a requires a gradient. An
/// intermediate result needs gpurdma_tensor_set_requires_grad() first.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_grad(scope: *mut gpurdma_scope, a: *mut gpurdma_tensor) -> *mut gpurdma_tensor {
    op(scope, |context| handle::get(a)?.grad(context))
}

/// Resets the tensor's gradient to zeros, without launching a kernel. Blocks only if the old gradient is
/// exported through DLPack, as gpurdma_tensor_destroy() does.
///
/// Errors: INVALID_HANDLE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_tensor_zero_grad(
    scope: *mut gpurdma_scope,
    tensor: *mut gpurdma_tensor,
) -> gpurdma_status {
    statement(scope, |_| handle::get(tensor)?.set_grad(None))
}

/// Computes the gradients of `output`, and adds them to those of all tensors that it depends on and that
/// require one.
///
/// `upstream` is the gradient of `output`, and has its shape. Null means all ones. `flags` may be
/// GPURDMA_GRAD_KEEP_GRAPH. The gradients are only recorded here. They run at the next evaluation, fused with
/// the forward pass. Blocks only in custom ops and collectives, and as gpurdma_tensor_eval() does.
///
/// Errors: WRONG_STATE if `output` does not depend on any tensor that requires a gradient, or an earlier pass
/// has freed the graph; SHAPE; CALLBACK; those of gpurdma_tensor_eval().
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_tensor_backward(
    scope: *mut gpurdma_scope,
    output: *mut gpurdma_tensor,
    upstream: *mut gpurdma_tensor,
    flags: u32,
) -> gpurdma_status {
    statement(scope, |context| {
        let keep_graph = args::flags(flags, GPURDMA_GRAD_KEEP_GRAPH, "flags")? != 0;
        let upstream = handle::get_optional(upstream)?;
        handle::get(output)?.backward(context, upstream.as_deref().map(Arc::as_ref), keep_graph)
    })
}

/// Outputs the gradients of `output` with respect to `inputs`, as `count` new tensors that the scope owns.
/// The inputs' accumulated gradients do not change.
///
/// An input that the output does not depend on gets zeros. `upstream` may be null, and `flags` are
/// GPURDMA_GRAD_*. Otherwise it works and blocks like gpurdma_tensor_backward().
///
/// Errors: as for that call; UNSUPPORTED for GPURDMA_GRAD_DIFFERENTIABLE through a custom op.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_tensor_differentiate(
    scope: *mut gpurdma_scope,
    output: *mut gpurdma_tensor,
    upstream: *mut gpurdma_tensor,
    inputs: *const *mut gpurdma_tensor,
    count: usize,
    flags: u32,
    gradients: *mut *mut gpurdma_tensor,
) -> gpurdma_status {
    let make = |context: &Arc<Context>| {
        let flags = args::flags(flags, GPURDMA_GRAD_KEEP_GRAPH | GPURDMA_GRAD_DIFFERENTIABLE, "flags")?;
        let (keep_graph, differentiable) =
            (flags & GPURDMA_GRAD_KEEP_GRAPH != 0, flags & GPURDMA_GRAD_DIFFERENTIABLE != 0);
        let (output, upstream) = (handle::get(output)?, handle::get_optional(upstream)?);
        let upstream = upstream.as_deref().map(Arc::as_ref);
        // SAFETY: the header asks for arrays of the lengths given.
        unsafe {
            with_tensors(inputs, count, |inputs| {
                output.differentiate(context, upstream, inputs, keep_graph, differentiable)
            })
        }
    };
    // SAFETY: the header asks for room for `count` gradients.
    unsafe { several_at(scope, gradients, count, "gradients", make) }
}

/// Returns the same value, marked as an activation checkpoint. Backward keeps this value, and recomputes the
/// values between it and the previous checkpoint, except those that have already been evaluated.
///
/// Mark the input of the first layer and the output of every layer. The gradients do not change. Errors: only
/// those that any op can give.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_checkpoint(
    scope: *mut gpurdma_scope,
    a: *mut gpurdma_tensor,
) -> *mut gpurdma_tensor {
    op(scope, |context| handle::get(a)?.checkpoint(context))
}
