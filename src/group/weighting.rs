//! Sums and means of gradients in which each rank has a weight.
//!
//! The products travel in f64. The weights are scaled by a power of two, which changes no bit of a result unless a
//! product or a sum leaves the range of f64.

use std::sync::Arc;

use super::gradients::Gradients;
use super::tensors::widely;
use super::{Group, ReduceOp};
use crate::dtype::DType;
use crate::error::Result;
use crate::graph::Primitive;
use crate::shape::Dims;
use crate::tensor::{AxisReduction, Context, Tensor};

/// Scaled up by this many bits, a product of a subnormal gradient is not rounded to another subnormal.
const GUARD_BITS: i32 = 64;

pub(super) struct Weighting<'a> {
    pub group: &'a Arc<Group>,
    pub context: &'a Arc<Context>,
    /// Of all ranks.
    pub weights: &'a [f64],
    pub largest: f64,
    pub is_mean: bool,
}

impl Weighting<'_> {
    pub fn reduce<'p>(&self, parameters: &[&'p Tensor]) -> Result<Gradients<'p>> {
        let unit = if self.is_mean { -libm::ilogb(self.largest) } else { 0 };
        let no_overflow = unit - 1 - self.weights.len().next_power_of_two().ilog2().cast_signed();
        let (wide, narrow): (Vec<_>, Vec<_>) =
            parameters.iter().partition(|parameter| parameter.dtype() == DType::F64);
        // No one scale suits all of f64. The ranks get the same sums, so all or none of them try the other.
        let mut reduced = self.reduce_scaled(&wide, unit + GUARD_BITS)?;
        if !self.are_all_finite(&reduced)? {
            for ((_, first), (_, second)) in reduced.iter_mut().zip(self.reduce_scaled(&wide, no_overflow)?) {
                *first = Tensor::apply(
                    self.context,
                    Primitive::Where,
                    &[&*self.is_finite(first)?, first, &second],
                )?;
            }
        }
        reduced.extend(self.reduce_scaled(&narrow, no_overflow)?);
        Ok(reduced)
    }

    /// With the weights times 2 to the `exponent`.
    fn reduce_scaled<'p>(&self, parameters: &[&'p Tensor], exponent: i32) -> Result<Gradients<'p>> {
        let (context, weight) = (self.context, self.weights[self.group.rank()]);
        let scaled = |&weight: &f64| libm::scalbn(weight, exponent);
        let contribution = |parameter: &Tensor| {
            if weight == 0.0 {
                // A rank with no rows may have gradients of NaN.
                return Tensor::full(context, DType::F64, *parameter.shape(), 0.0);
            }
            let gradient = parameter.grad(context)?;
            if scaled(&weight).is_normal() {
                return widely(context, &gradient, Primitive::Mul, scaled(&weight));
            }
            // The product may be in range although the scaled weight is not.
            let (fraction, own) = libm::frexp(weight);
            let shifted = widely(context, &gradient, Primitive::Ldexp, (own + exponent).into())?;
            widely(context, &shifted, Primitive::Mul, fraction)
        };
        let mut reduced =
            self.group.combine(context, parameters, Some(DType::F64), ReduceOp::Sum, contribution)?;
        let divisor = if self.is_mean { self.weights.iter().map(scaled).sum() } else { scaled(&1.0) };
        let is_mean_scaled_up = self.is_mean && divisor < 1.0;
        for (parameter, sum) in &mut reduced {
            let mut result = widely(context, sum, Primitive::Div, divisor)?;
            if is_mean_scaled_up && parameter.dtype() == DType::F64 {
                // The roundings of the sums may push a mean of finite values just past the largest.
                let capped = widely(context, &result, Primitive::Minimum, f64::MAX)?;
                let capped = widely(context, &capped, Primitive::Maximum, f64::MIN)?;
                result = Tensor::apply(context, Primitive::Where, &[&*self.is_finite(sum)?, &capped, sum])?;
            }
            *sum = result.cast(context, parameter.dtype())?;
        }
        Ok(reduced)
    }

    fn is_finite(&self, gradient: &Tensor) -> Result<Arc<Tensor>> {
        let size = Tensor::apply(self.context, Primitive::Abs, &[gradient])?;
        widely(self.context, &size, Primitive::Less, f64::INFINITY)
    }

    fn are_all_finite(&self, gradients: &Gradients) -> Result<bool> {
        if gradients.is_empty() {
            return Ok(true);
        }
        let mut all = Tensor::full(self.context, DType::Bool, Dims::SCALAR, 1.0)?;
        for (_, gradient) in gradients {
            let own = self.is_finite(gradient)?.reduce(self.context, AxisReduction::All, &[], false)?;
            all = Tensor::apply(self.context, Primitive::Where, &[&own, &all, &own])?;
        }
        Ok(all.item(self.context)? != 0.0)
    }
}
