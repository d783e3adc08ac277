//! Norms, and their gradients. These are written in terms of the normalised values, which are near 1 whatever
//! the inputs are, so no power of a deviation leaves the range.

use std::sync::Arc;

use super::moments::Moments;
use super::{CustomRule, Var};
use crate::dtype::DType;
use crate::error::Result;
use crate::graph::Primitive::{Add, Div, Mul, Neg, Rsqrt, Sub};
use crate::shape::Axes;

/// Beside a smaller epsilon, squares that underflow in f32 would count.
const MIN_UNSCALED_EPSILON: f64 = 1e-24;

/// The rows that are normalised, and whether their mean is subtracted.
#[derive(Clone, Copy)]
pub struct Norm {
    pub axes: Axes,
    pub centres: bool,
}

/// What a batch norm finds in training.
pub struct BatchNorm {
    pub result: Var,
    pub mean: Var,
    pub moments: Moments,
}

impl Moments {
    /// The inputs of a [`Norm`]'s rule: `rows`, their normalised values and `1 / sqrt(variance + epsilon)`.
    fn normalise(&self, rows: &Var, epsilon: f64) -> [Var; 3] {
        let is_double = self.scale.dtype() == DType::F64;
        // Scaled down with a huge row, epsilon may vanish. This stands in if that row is constant.
        let least = if epsilon > 0.0 { 2_f64.powi(if is_double { -1000 } else { -126 }) } else { 0.0 };
        let root = self.scale.times(epsilon.sqrt());
        let padding = root.with(Mul, &root).with(Add, &root.constant(least));
        let factor = self.variance.with(Add, &padding).map(Rsqrt);
        let unit = self.centred.with(Mul, &factor);
        if epsilon.sqrt() < if is_double { f64::MIN_POSITIVE } else { f32::MIN_POSITIVE.into() } {
            // A tiny row's own inverse deviation would overflow, so its gradient takes the scale last.
            return [rows.with(Mul, &self.scale), unit, factor];
        }
        let of_constant_row = factor.constant(epsilon.sqrt().recip());
        [rows.clone(), unit, self.variance.is_zero().select(&of_constant_row, &factor.with(Mul, &self.scale))]
    }
}

impl Norm {
    /// `rows / sqrt(variance + epsilon)`, in the accumulator's type.
    pub fn of(self, rows: &Var, epsilon: f64) -> Var {
        let moments = rows.moments(self.axes, self.centres, epsilon.sqrt());
        let [rows, unit, inverse] = moments.normalise(&rows.widened(), epsilon);
        self.with_history(&rows, &unit, &inverse)
    }

    /// The same for widened rows, around the mean, times a `scale` and plus a `bias` that are constant along a row.
    pub fn of_batch(axes: Axes, rows: &Var, [scale, bias]: [&Var; 2], epsilon: f64) -> BatchNorm {
        let (moments, mean) = if epsilon >= MIN_UNSCALED_EPSILON {
            rows.moments_in_one_pass(axes)
        } else {
            let mean = rows.detached().mean(axes, rows.shape().replaced(axes, 1));
            (rows.moments(axes, true, epsilon.sqrt()), mean)
        };
        let [rows, unit, inverse] = moments.normalise(rows, epsilon);
        let result = unit.with(Mul, &scale.detached()).with(Add, &bias.detached());
        let (inputs, rule) = ([&rows, &unit, &inverse, scale, bias], Self { axes, centres: true });
        BatchNorm { result: Var::custom(result.node, &inputs, Arc::new(rule)), mean, moments }
    }

    fn with_history(self, rows: &Var, unit: &Var, inverse: &Var) -> Var {
        Var::custom(Arc::clone(&unit.node), &[rows, unit, inverse], Arc::new(self))
    }
}

/// Over the rows, their normalised values and their inverse deviations, and perhaps a scale and a bias for each
/// row. Those two are here because their gradients are the sums that the rows' gradient needs anyway.
impl CustomRule for Norm {
    fn backward(&self, inputs: &[Var], _: &Var, upstream: &Var, _: &[bool]) -> Result<Vec<Option<Var>>> {
        let [rows, unit, inverse, affine @ ..] = inputs else { unreachable!("it was given three or five") };
        // They get histories only if the rows have one, for a further derivative.
        let unit = self.with_history(rows, unit, inverse);
        let inverse =
            Var::custom(Arc::clone(&inverse.node), &[rows, &unit], Arc::new(InverseDeviation(self.axes)));
        let count = rows.constant(rows.row_length(self.axes).max(1) as f64);
        let (sums, weighted) = (upstream.row_sums(self.axes), upstream.with(Mul, &unit).row_sums(self.axes));
        let centred =
            if self.centres { upstream.with(Sub, &sums.with(Div, &count)) } else { upstream.clone() };
        let factor = affine.first().map_or_else(|| inverse.clone(), |scale| inverse.with(Mul, scale));
        let of_rows = centred.with(Sub, &unit.with(Mul, &weighted.with(Div, &count))).with(Mul, &factor);
        Ok([Some(of_rows), None, None, Some(weighted), Some(sums)].into_iter().take(inputs.len()).collect())
    }

    fn is_differentiable(&self) -> bool {
        true
    }
}

/// Over the rows and their normalised values.
struct InverseDeviation(Axes);

impl CustomRule for InverseDeviation {
    fn backward(
        &self,
        inputs: &[Var],
        inverse: &Var,
        upstream: &Var,
        _: &[bool],
    ) -> Result<Vec<Option<Var>>> {
        let (unit, count) = (&inputs[1], inverse.constant(inputs[0].row_length(self.0).max(1) as f64));
        let factor = upstream.with(Mul, inverse).with(Div, &count).with(Mul, inverse).map(Neg);
        Ok(vec![Some(unit.with(Mul, &factor)), None])
    }

    fn is_differentiable(&self) -> bool {
        true
    }
}
