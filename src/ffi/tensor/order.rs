//! Running sums and sorting.

use super::scope::several;
use super::{gpurdma_scope, gpurdma_tensor, op};
use crate::ffi::status::gpurdma_status;
use crate::ffi::{args, handle};

/// The running sums along `axis`. Half types accumulate in f32, and integers and bools give i64.
/// Errors: SHAPE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_cumsum(
    scope: *mut gpurdma_scope,
    a: *mut gpurdma_tensor,
    axis: i64,
) -> *mut gpurdma_tensor {
    op(scope, |context| handle::get(a)?.cumsum(context, axis))
}

/// Sorts the elements along `axis`. The sort is stable, and NaN counts as the largest. Errors: SHAPE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_sort(
    scope: *mut gpurdma_scope,
    a: *mut gpurdma_tensor,
    axis: i64,
    descending: bool,
) -> *mut gpurdma_tensor {
    op(scope, |context| handle::get(a)?.sort(context, axis, descending, None).map(|[sorted, _]| sorted))
}

/// The i64 indices that sort a along `axis`, in the order of gpurdma_op_sort(). Errors: SHAPE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_op_argsort(
    scope: *mut gpurdma_scope,
    a: *mut gpurdma_tensor,
    axis: i64,
    descending: bool,
) -> *mut gpurdma_tensor {
    op(scope, |context| handle::get(a)?.sort(context, axis, descending, None).map(|[_, positions]| positions))
}

/// The `k` largest or smallest elements along `axis` and their i64 positions, as tensors that the scope owns.
///
/// They are the first `k` results of gpurdma_op_sort() and gpurdma_op_argsort(). Never blocks.
///
/// Errors: SHAPE, and those that any op can give.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_tensor_topk(
    scope: *mut gpurdma_scope,
    a: *mut gpurdma_tensor,
    axis: i64,
    k: i64,
    largest: bool,
    values: Option<&mut *mut gpurdma_tensor>,
    positions: Option<&mut *mut gpurdma_tensor>,
) -> gpurdma_status {
    let mut made = [std::ptr::null_mut(); 2];
    let status = several(scope, &mut made, |context| {
        args::required(values.as_ref(), "values").and(args::required(positions.as_ref(), "positions"))?;
        Ok(handle::get(a)?.sort(context, axis, largest, Some(k))?.into())
    });
    values.into_iter().for_each(|values| *values = made[0]);
    positions.into_iter().for_each(|positions| *positions = made[1]);
    status
}
