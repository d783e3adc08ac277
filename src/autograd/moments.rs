//! Means and variances. Their terms are scaled by powers of two, which rounds nothing, so that a sum overflows
//! only if the result does.

use std::sync::Arc;

use super::{CustomRule, Var};
use crate::dtype::DType;
use crate::error::Result;
use crate::graph::Primitive::{Abs, Add, Div, Less, Maximum, Mul, Sub, UnitScale};
use crate::graph::Reduction;
use crate::shape::{Axes, Dims};

/// The sum of this many equal bf16 is exact in f32. So is any bf16 divided by it.
const BF16_SPARE: i64 = 1 << 16;
/// Likewise the sum of this many equal f16.
const F16_SPARE: i64 = 1 << 13;

/// The statistics of rows that have each been multiplied by a `scale`. None has a history.
pub struct Moments {
    pub scale: Var,
    /// The scaled elements less their mean, if that is subtracted.
    pub centred: Var,
    /// The mean of their squares.
    pub variance: Var,
}

/// Dividing by it keeps the sum of `count` terms in range.
fn headroom(count: i64) -> f64 {
    (count as u64).next_power_of_two() as f64
}

impl Moments {
    /// `shifted` has had a rough mean subtracted, whose error is `excess`. `squares` is its mean square.
    fn corrected(scale: Var, shifted: &Var, excess: &Var, squares: &Var) -> Self {
        let variance = squares.with(Sub, &excess.with(Mul, excess)).with(Maximum, &squares.constant(0.0));
        Self { scale, centred: shifted.with(Sub, excess), variance }
    }

    /// The variance of the rows as they were, times `factor`.
    pub fn unscaled_variance(&self, factor: f64) -> Var {
        self.variance.times(factor).with(Div, &self.scale).with(Div, &self.scale)
    }
}

impl Var {
    pub(super) fn row_length(&self, axes: Axes) -> i64 {
        axes.iter().map(|axis| self.shape()[axis]).product()
    }

    /// The mean over `axes`, which stay, of terms whose sum is in range.
    pub(super) fn row_means(&self, axes: Axes) -> Self {
        self.row_sums(axes).with(Div, &self.constant(self.row_length(axes) as f64))
    }

    fn mean_square(&self, axes: Axes) -> Self {
        self.with(Mul, self).row_means(axes)
    }

    /// `sum` of these floats, which is in the accumulator's type, divided by `counts`. It adds at `most` so many.
    pub(super) fn averaged(&self, most: i64, counts: &Self, sum: impl Fn(&Self) -> Self) -> Self {
        let (wide, headroom) = (self.widened(), headroom(most));
        let scaled_sum = || sum(&wide.detached().times(1.0 / headroom));
        let (plain_sum, source) = (sum(self), wide.node.unwidened().map(|narrow| narrow.dtype));
        let plain = plain_sum.with(Div, counts);
        let mean = match source {
            Some(DType::F16) => return plain,
            _ if most <= 1 => return plain,
            Some(DType::BF16) if most <= BF16_SPARE => scaled_sum().with(Div, counts).times(headroom),
            // Scaling rounds the tiniest terms, so its sum serves only where the plain one has overflowed.
            _ => {
                let (plain_sum, one) = (plain_sum.detached(), wide.constant(1.0));
                let fits = plain_sum.is_finite();
                let mean = fits.select(&plain_sum, &scaled_sum()).with(Div, counts);
                mean.with(Mul, &fits.select(&one, &wide.constant(headroom)))
            }
        };
        plain.relocated(mean.node)
    }

    /// Integers and masks give f32.
    pub fn mean(&self, axes: Axes, shape: Dims) -> Self {
        let count = self.row_length(axes);
        let sum = |terms: &Self| terms.widened().reduce(Reduction::Sum, axes, shape);
        if self.dtype().is_float() {
            let counts = Self::number(count as f64, self.dtype().accumulator());
            return self.averaged(count, &counts, sum).cast(self.dtype());
        }
        let mut total = sum(self).cast(DType::F64);
        if self.dtype() == DType::I64 {
            // The exact sum may have wrapped, and then the rough one is as good.
            let rough = sum(&self.cast(DType::F64));
            total = rough.map(Abs).with(Less, &rough.constant(2_f64.powi(62))).select(&total, &rough);
        }
        total.with(Div, &total.constant(count as f64)).cast(self.dtype().as_float())
    }

    /// Over `axes`, in the accumulator's type. The scale brings a row's largest magnitude, or else `floor`, near 1.
    pub fn moments(&self, axes: Axes, centres: bool, floor: f64) -> Moments {
        let (wide, count) = (self.detached().widened(), self.row_length(axes));
        let peaks = wide.map(Abs).reduce_keeping_axes(Reduction::Max, axes);
        let scale = peaks.with(UnitScale, &wide.constant(floor));
        let scaled = wide.with(Mul, &scale);
        if !centres {
            return Moments { scale, variance: scaled.mean_square(axes), centred: scaled };
        }
        // It does not wait for the scale, so it shares a pass with the peaks.
        let sums = wide.times(1.0 / headroom(count)).row_sums(axes);
        let mean = sums.with(Mul, &scale).with(Div, &wide.constant(count as f64 / headroom(count)));
        let shifted = scaled.with(Sub, &mean);
        if matches!((self.dtype(), count), (DType::F16, ..=F16_SPARE) | (DType::BF16, ..=BF16_SPARE)) {
            return Moments { scale, variance: shifted.mean_square(axes), centred: shifted };
        }
        // The first mean is rounded, and what it leaves is summed in the same pass as the squares.
        Moments::corrected(scale, &shifted, &shifted.row_means(axes), &shifted.mean_square(axes))
    }

    /// [`Var::moments`] around the mean, and that mean, from one pass over long rows. Tiny rows are not scaled up.
    ///
    /// Squares are taken around the mean of an eighth of the elements. That is within three deviations of the
    /// whole mean, so the variance loses at most three bits.
    pub fn moments_in_one_pass(&self, axes: Axes) -> (Moments, Self) {
        const PARTS: i64 = 8;
        let (wide, long) = (self.detached().widened(), axes.iter().find(|&axis| self.shape()[axis] >= PARTS));
        let sample = long.map(|axis| wide.narrow(axis, 0, (self.shape()[axis] + PARTS - 1) / PARTS));
        let sample = sample.as_ref().unwrap_or(&wide);
        let room = headroom(sample.row_length(axes));
        let guess = sample.times(1.0 / room).row_means(axes).times(room);
        let shifted = |scale: &Self| wide.with(Mul, scale).with(Sub, &guess.with(Mul, scale));
        // No pass has found the peaks, so the sums are taken twice. At this scale any row's squares fit, and
        // those of a row that needs it do not underflow.
        let small = wide.constant(2_f64.powi(if wide.dtype() == DType::F64 { -700 } else { -90 }));
        let (plain, shrunk) = (wide.with(Sub, &guess), shifted(&small));
        let (plain_squares, count) = (plain.with(Mul, &plain).row_sums(axes), self.row_length(axes));
        let fits = plain_squares.is_finite();
        let mean = |plain_sum: &Self, shrunk_terms: &Self| {
            fits.select(plain_sum, &shrunk_terms.row_sums(axes)).with(Div, &wide.constant(count as f64))
        };
        let excess = mean(&plain.row_sums(axes), &shrunk);
        let squares = mean(&plain_squares, &shrunk.with(Mul, &shrunk));
        let scale = fits.select(&wide.constant(1.0), &small);
        let mean = guess.with(Mul, &scale).with(Add, &excess).with(Div, &scale);
        (Moments::corrected(scale.clone(), &shifted(&scale), &excess, &squares), mean)
    }

    /// The squared distances from the mean, summed and divided by their number less `correction`.
    pub fn variance(&self, axes: Axes, shape: Dims, correction: f64) -> Self {
        let (moments, count) = (self.moments(axes, true, 0.0), self.row_length(axes) as f64);
        let divisor = (count - correction).max(0.0);
        let (value, rule) = (moments.unscaled_variance(count / divisor), Variance { axes, divisor });
        let inputs = [&self.widened(), &moments.centred, &moments.scale];
        Self::custom(value.node, &inputs, Arc::new(rule)).reshape(shape).cast(self.dtype())
    }
}

/// Over the rows, and the `centred` and `scale` of their [`Moments`].
struct Variance {
    axes: Axes,
    divisor: f64,
}

impl CustomRule for Variance {
    fn backward(&self, inputs: &[Var], _: &Var, upstream: &Var, _: &[bool]) -> Result<Vec<Option<Var>>> {
        let [rows, centred, scale] = inputs else { unreachable!("it was given three") };
        let (factor, size) = (upstream.times(2.0 / self.divisor), scale.constant(1.0).with(Div, scale));
        let gradient = centred.with(Mul, &factor.detached()).with(Mul, &size);
        if rows.tape.is_none() && factor.tape.is_none() {
            return Ok(vec![Some(gradient), None, None]);
        }
        // The plain formula lends its history, for a further derivative.
        let distances = rows.with(Sub, &rows.row_means(self.axes)).relocated(centred.with(Mul, &size).node);
        Ok(vec![Some(factor.with(Mul, &distances).relocated(gradient.node)), None, None])
    }

    fn is_differentiable(&self) -> bool {
        true
    }
}
