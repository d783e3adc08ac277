//! Elementwise ops.

use std::sync::Arc;

use super::{gpurdma_scope, gpurdma_tensor, op};
use crate::error::Result;
use crate::ffi::dtype::{self, gpurdma_dtype};
use crate::ffi::handle;
use crate::graph::Primitive;
use crate::tensor::{Context, Tensor};

fn apply(
    context: &Arc<Context>,
    primitive: Primitive,
    operands: &[*mut gpurdma_tensor],
) -> Result<Arc<Tensor>> {
    // SAFETY: it is a slice.
    unsafe {
        super::with_tensors(operands.as_ptr(), operands.len(), |operands| {
            Tensor::apply(context, primitive, operands)
        })
    }
}

/// a + b, with broadcasting. Errors: SHAPE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_add(
    scope: *mut gpurdma_scope,
    a: *mut gpurdma_tensor,
    b: *mut gpurdma_tensor,
) -> *mut gpurdma_tensor {
    op(scope, |context| apply(context, Primitive::Add, &[a, b]))
}

/// a - b, with broadcasting. Errors: SHAPE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_sub(
    scope: *mut gpurdma_scope,
    a: *mut gpurdma_tensor,
    b: *mut gpurdma_tensor,
) -> *mut gpurdma_tensor {
    op(scope, |context| apply(context, Primitive::Sub, &[a, b]))
}

/// a * b, with broadcasting. Errors: SHAPE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_mul(
    scope: *mut gpurdma_scope,
    a: *mut gpurdma_tensor,
    b: *mut gpurdma_tensor,
) -> *mut gpurdma_tensor {
    op(scope, |context| apply(context, Primitive::Mul, &[a, b]))
}

/// a / b, as floats, with broadcasting. Errors: SHAPE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_div(
    scope: *mut gpurdma_scope,
    a: *mut gpurdma_tensor,
    b: *mut gpurdma_tensor,
) -> *mut gpurdma_tensor {
    op(scope, |context| apply(context, Primitive::Div, &[a, b]))
}

/// a to the power b, as floats, with broadcasting. Errors: SHAPE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_pow(
    scope: *mut gpurdma_scope,
    a: *mut gpurdma_tensor,
    b: *mut gpurdma_tensor,
) -> *mut gpurdma_tensor {
    op(scope, |context| apply(context, Primitive::Pow, &[a, b]))
}

/// The larger of a and b, or NaN if either is, with broadcasting. Errors: SHAPE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_maximum(
    scope: *mut gpurdma_scope,
    a: *mut gpurdma_tensor,
    b: *mut gpurdma_tensor,
) -> *mut gpurdma_tensor {
    op(scope, |context| apply(context, Primitive::Maximum, &[a, b]))
}

/// The smaller of a and b, or NaN if either is, with broadcasting. Errors: SHAPE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_minimum(
    scope: *mut gpurdma_scope,
    a: *mut gpurdma_tensor,
    b: *mut gpurdma_tensor,
) -> *mut gpurdma_tensor {
    op(scope, |context| apply(context, Primitive::Minimum, &[a, b]))
}

/// a == b, as bool, with broadcasting. Errors: SHAPE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_equal(
    scope: *mut gpurdma_scope,
    a: *mut gpurdma_tensor,
    b: *mut gpurdma_tensor,
) -> *mut gpurdma_tensor {
    op(scope, |context| apply(context, Primitive::Equal, &[a, b]))
}

/// a != b, as bool, with broadcasting. Errors: SHAPE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_not_equal(
    scope: *mut gpurdma_scope,
    a: *mut gpurdma_tensor,
    b: *mut gpurdma_tensor,
) -> *mut gpurdma_tensor {
    op(scope, |context| apply(context, Primitive::NotEqual, &[a, b]))
}

/// a < b, as bool, with broadcasting. Errors: SHAPE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_less(
    scope: *mut gpurdma_scope,
    a: *mut gpurdma_tensor,
    b: *mut gpurdma_tensor,
) -> *mut gpurdma_tensor {
    op(scope, |context| apply(context, Primitive::Less, &[a, b]))
}

/// a <= b, as bool, with broadcasting. Errors: SHAPE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_less_equal(
    scope: *mut gpurdma_scope,
    a: *mut gpurdma_tensor,
    b: *mut gpurdma_tensor,
) -> *mut gpurdma_tensor {
    op(scope, |context| apply(context, Primitive::LessEqual, &[a, b]))
}

/// a > b, as bool, with broadcasting. Errors: SHAPE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_greater(
    scope: *mut gpurdma_scope,
    a: *mut gpurdma_tensor,
    b: *mut gpurdma_tensor,
) -> *mut gpurdma_tensor {
    op(scope, |context| apply(context, Primitive::Less, &[b, a]))
}

/// a >= b, as bool, with broadcasting. Errors: SHAPE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_greater_equal(
    scope: *mut gpurdma_scope,
    a: *mut gpurdma_tensor,
    b: *mut gpurdma_tensor,
) -> *mut gpurdma_tensor {
    op(scope, |context| apply(context, Primitive::LessEqual, &[b, a]))
}

/// a where `condition` is not zero, and else b, with broadcasting. Errors: SHAPE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_where(
    scope: *mut gpurdma_scope,
    condition: *mut gpurdma_tensor,
    a: *mut gpurdma_tensor,
    b: *mut gpurdma_tensor,
) -> *mut gpurdma_tensor {
    op(scope, |context| apply(context, Primitive::Where, &[condition, a, b]))
}

/// a, held between `low` and `high`, with broadcasting. One of the two may be null. Errors: SHAPE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_clamp(
    scope: *mut gpurdma_scope,
    a: *mut gpurdma_tensor,
    low: *mut gpurdma_tensor,
    high: *mut gpurdma_tensor,
) -> *mut gpurdma_tensor {
    op(scope, |context| {
        let (low, high) = (handle::get_optional(low)?, handle::get_optional(high)?);
        handle::get(a)?.clamp(context, low.as_deref().map(Arc::as_ref), high.as_deref().map(Arc::as_ref))
    })
}

/// -a. Errors: SHAPE for a bool.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_neg(scope: *mut gpurdma_scope, a: *mut gpurdma_tensor) -> *mut gpurdma_tensor {
    op(scope, |context| apply(context, Primitive::Neg, &[a]))
}

/// |a|. Errors: only those of every op.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_abs(scope: *mut gpurdma_scope, a: *mut gpurdma_tensor) -> *mut gpurdma_tensor {
    op(scope, |context| apply(context, Primitive::Abs, &[a]))
}

/// -1, 0 or 1, by the sign of a; 0 for a NaN. Errors: only those of every op.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_sign(scope: *mut gpurdma_scope, a: *mut gpurdma_tensor) -> *mut gpurdma_tensor {
    op(scope, |context| apply(context, Primitive::Sign, &[a]))
}

/// a, or 0 where that is negative. Errors: only those of every op.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_relu(scope: *mut gpurdma_scope, a: *mut gpurdma_tensor) -> *mut gpurdma_tensor {
    op(scope, |context| apply(context, Primitive::Relu, &[a]))
}

/// e to the power a. Errors: only those of every op.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_exp(scope: *mut gpurdma_scope, a: *mut gpurdma_tensor) -> *mut gpurdma_tensor {
    op(scope, |context| apply(context, Primitive::Exp, &[a]))
}

/// The natural logarithm. Errors: only those of every op.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_log(scope: *mut gpurdma_scope, a: *mut gpurdma_tensor) -> *mut gpurdma_tensor {
    op(scope, |context| apply(context, Primitive::Log, &[a]))
}

/// log(1 + a), exact also for a small a. Errors: only those of every op.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_log1p(scope: *mut gpurdma_scope, a: *mut gpurdma_tensor) -> *mut gpurdma_tensor {
    op(scope, |context| apply(context, Primitive::Log1p, &[a]))
}

/// The square root. Errors: only those of every op.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_sqrt(scope: *mut gpurdma_scope, a: *mut gpurdma_tensor) -> *mut gpurdma_tensor {
    op(scope, |context| apply(context, Primitive::Sqrt, &[a]))
}

/// 1 / sqrt(a). Errors: only those of every op.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_rsqrt(scope: *mut gpurdma_scope, a: *mut gpurdma_tensor) -> *mut gpurdma_tensor {
    op(scope, |context| apply(context, Primitive::Rsqrt, &[a]))
}

/// The sine, of radians. Errors: only those of every op.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_sin(scope: *mut gpurdma_scope, a: *mut gpurdma_tensor) -> *mut gpurdma_tensor {
    op(scope, |context| apply(context, Primitive::Sin, &[a]))
}

/// The cosine, of radians. Errors: only those of every op.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_cos(scope: *mut gpurdma_scope, a: *mut gpurdma_tensor) -> *mut gpurdma_tensor {
    op(scope, |context| apply(context, Primitive::Cos, &[a]))
}

/// The hyperbolic tangent. Errors: only those of every op.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_tanh(scope: *mut gpurdma_scope, a: *mut gpurdma_tensor) -> *mut gpurdma_tensor {
    op(scope, |context| apply(context, Primitive::Tanh, &[a]))
}

/// 1 / (1 + exp(-a)). Errors: only those of every op.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_sigmoid(
    scope: *mut gpurdma_scope,
    a: *mut gpurdma_tensor,
) -> *mut gpurdma_tensor {
    op(scope, |context| apply(context, Primitive::Sigmoid, &[a]))
}

/// The error function. Errors: only those of every op.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_erf(scope: *mut gpurdma_scope, a: *mut gpurdma_tensor) -> *mut gpurdma_tensor {
    op(scope, |context| apply(context, Primitive::Erf, &[a]))
}

/// a * (1 + erf(a / sqrt(2))) / 2, which is not the approximation by tanh. Errors: only those of every op.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_gelu(scope: *mut gpurdma_scope, a: *mut gpurdma_tensor) -> *mut gpurdma_tensor {
    op(scope, |context| apply(context, Primitive::Gelu, &[a]))
}

/// a in another type. Floats round to nearest; to an integer they are cut towards zero, saturate in i64 and
/// then wrap, and NaN gives 0. Errors: only those of every op.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_cast(
    scope: *mut gpurdma_scope,
    a: *mut gpurdma_tensor,
    dtype: gpurdma_dtype,
) -> *mut gpurdma_tensor {
    op(scope, |context| handle::get(a)?.cast(context, dtype::parse(dtype)?))
}

/// The present value of a, dense and apart from it. Gradients flow through. Errors: only those of every op.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_copy(scope: *mut gpurdma_scope, a: *mut gpurdma_tensor) -> *mut gpurdma_tensor {
    op(scope, |context| {
        let a = handle::get(a)?;
        a.cast(context, a.dtype())
    })
}
