//! The layers of networks that are composed from other ops: their checks and their types.

use std::sync::Arc;

use super::indices::IndexRange;
use super::{Context, Tensor};
use crate::autograd::{BatchNorm, Norm, Var};
use crate::error::{Result, bail, ensure};
use crate::graph::Primitive::{Abs, Add, Div, Less, Mul, Rsqrt, Sub};
use crate::shape::{Axes, Dims};

/// What a batch norm keeps for each channel.
pub struct RunningStatistics<'a> {
    pub mean_and_variance: [Option<&'a Tensor>; 2],
    /// The weight of a batch's statistics in them. Without one, they stand in for the batch's.
    pub momentum: Option<f64>,
}

fn check_epsilon(epsilon: f64) -> Result<()> {
    ensure!((0.0..).contains(&epsilon), InvalidArgument, "epsilon is {epsilon}, but must be 0 or more");
    Ok(())
}

impl Tensor {
    /// Its value, unless that is not of a float type.
    pub(super) fn float_operand(&self, context: &Context) -> Result<Var> {
        ensure!(self.dtype().is_float(), Shape, "{self} is not of a float type; cast it first");
        self.var(context)
    }

    pub fn dropout(&self, context: &Arc<Context>, probability: f64, seed: u64) -> Result<Arc<Self>> {
        let is_probability = (0.0..=1.0).contains(&probability);
        ensure!(is_probability, InvalidArgument, "the probability {probability} is not between 0 and 1");
        let value = self.float_operand(context)?;
        Self::from_var(
            context,
            if probability == 0.0 { value.copy() } else { value.dropout(probability, seed) },
        )
    }

    /// A scale or a bias for this tensor, in the type that it is normalised in.
    fn coefficients(&self, context: &Context, given: Option<&Self>, shape: &[i64]) -> Result<Option<Var>> {
        let (dtype, shape) = (self.dtype().accumulator(), Dims::try_from(shape)?);
        let checked = |given: &Self| {
            ensure!(*given.shape() == shape, Shape, "normalising {self} takes shape {shape}, not {given}");
            given.operand(context, dtype, dtype)
        };
        given.map(checked).transpose()
    }

    /// Normalises over the last `axis_count` axes, and first subtracts their mean if it `centres`.
    pub fn norm(
        &self,
        context: &Arc<Context>,
        axis_count: usize,
        centres: bool,
        [scale, bias]: [Option<&Self>; 2],
        epsilon: f64,
    ) -> Result<Arc<Self>> {
        let rank = self.shape().len();
        ensure!(
            (1..=rank).contains(&axis_count),
            Shape,
            "cannot normalise the last {axis_count} axes of {self}"
        );
        check_epsilon(epsilon)?;
        let (axes, row) =
            (Axes::all(rank) - Axes::all(rank - axis_count), &self.shape()[rank - axis_count..]);
        let [scale, bias] = [self.coefficients(context, scale, row)?, self.coefficients(context, bias, row)?];
        let unit = Norm { axes, centres }.of(&self.float_operand(context)?, epsilon);
        let scaled = scale.iter().fold(unit, |value, scale| value.with(Mul, scale));
        let result = bias.iter().fold(scaled, |value, bias| value.with(Add, bias));
        Self::from_var(context, result.cast(self.dtype()))
    }

    /// Normalises over all axes but that of the channels.
    pub fn batch_norm(
        &self,
        context: &Arc<Context>,
        axis: i64,
        [scale, bias]: [Option<&Self>; 2],
        running: &RunningStatistics,
        epsilon: f64,
    ) -> Result<Arc<Self>> {
        check_epsilon(epsilon)?;
        let (axis, wide) = (self.axis(axis)?, self.float_operand(context)?.widened());
        let (channels, axes) = (self.shape()[axis], Axes::all(self.shape().len()) - Axes::one(axis));
        let per_channel = |given| -> Result<_> {
            Ok(self
                .coefficients(context, given, &[channels])?
                .map(|own| own.reshape(self.shape().replaced(axes, 1))))
        };
        let scale = per_channel(scale)?.unwrap_or_else(|| wide.constant(1.0));
        let (bias, kept) =
            (per_channel(bias)?.unwrap_or_else(|| wide.constant(-0.0)), running.mean_and_variance);
        let earlier =
            [per_channel(kept[0])?, per_channel(kept[1])?].map(|own| own.as_ref().map(Var::detached));
        let (mut updates, count) = (Vec::new(), self.shape().without(Axes::one(axis)).count() as f64);
        let result = match (running.momentum, &earlier) {
            (None, [Some(mean), Some(variance)]) => {
                // NaN if the running variance has overflowed, which would otherwise give plausible zeros.
                let padding = variance.with(Sub, variance).with(Add, &wide.constant(epsilon));
                let factor = variance.with(Add, &padding).map(Rsqrt).with(Mul, &scale);
                // The distance from a huge mean may be out of range, but half of it is not.
                let is_huge = wide.constant(1e30).with(Less, &mean.map(Abs));
                let share = is_huge.select(&wide.constant(0.5), &wide.constant(1.0));
                let distance = wide.with(Mul, &share).with(Sub, &mean.with(Mul, &share));
                distance.with(Mul, &factor.with(Div, &share)).with(Add, &bias)
            }
            (None, _) => {
                bail!(InvalidArgument, "outside training, it needs a running mean and a running variance")
            }
            (Some(momentum), _) => {
                ensure!(
                    (0.0..=1.0).contains(&momentum),
                    InvalidArgument,
                    "the momentum {momentum} is not between 0 and 1"
                );
                ensure!(
                    count != 1.0,
                    Shape,
                    "training needs more than one element for each channel, but the input is {self}"
                );
                let BatchNorm { result, mean, moments } =
                    Norm::of_batch(axes, &wide, [&scale, &bias], epsilon);
                let shares =
                    [mean.times(momentum), moments.unscaled_variance(momentum * count / (count - 1.0))];
                for ((tensor, earlier), share) in
                    kept.into_iter().zip(&earlier).zip(shares).filter(|_| count > 0.0)
                {
                    let updated =
                        earlier.as_ref().map(|earlier| earlier.times(1.0 - momentum).with(Add, &share));
                    updates
                        .extend(tensor.zip(updated.map(|updated| updated.reshape([channels].into()).node)));
                }
                result
            }
        };
        let result = Self::from_var(context, result.cast(self.dtype()))?;
        drop(earlier);
        context.assign_together(updates).map(|()| result)
    }

    /// Of these logits, whose classes lie along `axis`.
    pub fn cross_entropy(
        &self,
        context: &Arc<Context>,
        axis: i64,
        targets: &Self,
        ignored: i64,
        averages: bool,
    ) -> Result<Arc<Self>> {
        let (axis, logits) = (self.axis(axis)?, self.float_operand(context)?);
        let (size, shape) = (self.shape()[axis], self.shape().without(Axes::one(axis)));
        ensure!(
            *targets.shape() == shape,
            Shape,
            "with the classes on axis {axis} of {self}, the targets must have shape {shape}, but are {targets}"
        );
        let of = &format_args!("the {size} classes of {self}");
        let range = IndexRange { size, wraps: false, ignored: Some(ignored), of };
        let targets = targets.as_indices(context, &range, self.shape().replaced(Axes::one(axis), 1))?;
        let losses = logits.cross_entropy(axis, &targets);
        let result = if averages { losses.mean_over_targets(&targets) } else { losses.reshape(shape) };
        Self::from_var(context, result.cast(self.dtype()))
    }
}
