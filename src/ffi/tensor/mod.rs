//! Tensors, and the scopes that own them.

mod access;
pub(super) mod archive;
mod attention;
mod create;
mod custom;
mod dlpack;
mod elementwise;
mod exchange;
mod functions;
mod gradients;
mod indexing;
mod layers;
mod order;
mod rearrange;
mod reduce;
mod scope;
mod spatial;
mod views;

use std::sync::Arc;

pub(crate) use scope::{gpurdma_scope, op, statement};
use smallvec::SmallVec;

use super::args;
use super::handle::{self, handle_kind};
use crate::device::heap;
use crate::error::Result;
use crate::shape::{self, Dims};
use crate::tensor::Tensor;

/// An array of up to GPURDMA_MAX_RANK axes on one device. Tensors are lazy: an op is only recorded, and runs
/// when its result is needed. An op always sees the contents that its inputs had when it was recorded.
pub struct gpurdma_tensor;
handle_kind!(gpurdma_tensor => Tensor);

/// The most axes that a tensor can have.
pub const GPURDMA_MAX_RANK: usize = 8;

/// # Safety
/// As for [`args::array`].
pub(crate) unsafe fn sizes<'a>(numbers: *const i64, count: usize, name: &str) -> Result<&'a [i64]> {
    if count > GPURDMA_MAX_RANK {
        return Err(shape::ShapeError::Rank(count).into());
    }
    // SAFETY: the caller's pointer has that many elements for the length of the call.
    unsafe { args::array(numbers, count, name) }
}

/// # Safety
/// As for [`args::array`].
pub(crate) unsafe fn parse_shape(shape: *const i64, rank: usize) -> Result<Dims> {
    // SAFETY: the caller's pointer has that many elements for the length of the call.
    Ok(shape::checked(unsafe { sizes(shape, rank, "shape") }?)?)
}

/// Runs `work` on an array of tensors.
///
/// # Safety
/// As for [`args::array`].
pub(crate) unsafe fn with_tensors<T>(
    tensors: *const *mut gpurdma_tensor,
    count: usize,
    work: impl FnOnce(&[&Tensor]) -> Result<T>,
) -> Result<T> {
    // SAFETY: the caller's pointer has that many elements for the length of the call.
    let handles = unsafe { args::array(tensors, count, "the array of tensors") }?;
    heap::check_room(count, Tensor::BOOKKEEPING_BYTES)?;
    let (mut held, mut tensors) = (SmallVec::<[_; 4]>::new(), SmallVec::<[&Tensor; 8]>::new());
    for &tensor in handles {
        held.push(handle::get(tensor)?);
    }
    held.iter().for_each(|tensor| tensors.push(Arc::as_ref(tensor)));
    work(&tensors)
}

/// Runs `work` on tensors of which any may be null.
fn with_optional<T, const N: usize>(
    tensors: [*mut gpurdma_tensor; N],
    work: impl FnOnce([Option<&Tensor>; N]) -> Result<T>,
) -> Result<T> {
    let held = tensors
        .into_iter()
        .map(|tensor| handle::get_optional(tensor))
        .collect::<Result<SmallVec<[_; 4]>>>()?;
    work(std::array::from_fn(|at| held[at].as_deref().map(Arc::as_ref)))
}
