//! Max and average pooling, as reductions over a view of the windows.
//!
//! In a gradient each element collects from the windows that hold it, so that it fuses with what follows.

use std::sync::Arc;

use super::{CustomRule, Var};
use crate::dtype::DType;
use crate::error::Result;
use crate::graph::Primitive::{Add, Equal, Less, LessEqual, Maximum, Minimum, Mul, Sub};
use crate::graph::{Node, Reduction};
use crate::shape::{Axes, Dims, Layout};

/// Where more windows hold one element, the axes are pooled one after the other.
const MAX_OVERLAP: i64 = 9;

/// The windows along one axis: number `o` has the positions `o * stride + t * dilation - padding`.
#[derive(Clone, Copy)]
pub struct Windows {
    pub axis: usize,
    pub count: i64,
    pub size: i64,
    pub stride: i64,
    pub padding: i64,
    pub dilation: i64,
}

/// An axis as `periods` of `period` positions. Those of period `q` lie only in windows `q + first..=q + last`.
struct Periods {
    period: i64,
    periods: i64,
    first: i64,
    last: i64,
}

impl Windows {
    pub fn extent(&self) -> i64 {
        (self.size - 1) * self.dilation + 1
    }

    /// The padding before an axis of `length`, and how far the last window reaches past its end.
    fn margins(&self, length: i64) -> (usize, [i64; 2]) {
        (self.axis, [self.padding, (self.count - 1) * self.stride + self.extent() - self.padding - length])
    }

    fn periods(&self, length: i64) -> Periods {
        let period = if self.count == 1 { length } else { self.stride };
        let periods = (length + period - 1) / period;
        let first = -((self.extent() - 1 - self.padding) / period).min(periods - 1);
        Periods { period, periods, first, last: ((period - 1 + self.padding) / period).min(self.count - 1) }
    }
}

impl Var {
    /// With `fill` before and after these axes, in one copy. A negative margin, which only comes after, cuts.
    fn framed(&self, margins: impl Iterator<Item = (usize, [i64; 2])> + Clone, fill: f64) -> Self {
        let mut shape = *self.shape();
        margins.clone().for_each(|(axis, [before, after])| shape[axis] += before + after);
        let (mut inside, mut layouts) = (Layout::dense(shape), Vec::new());
        for (axis, [before, after]) in margins {
            let [end, after] = [shape[axis] - after.max(0), after.max(0)];
            layouts.extend([inside.slice(axis, 0, before, 1), inside.slice(axis, end, after, 1)]);
            inside = inside.slice(axis, before, end - before, 1);
        }
        if inside.shape == shape {
            return self.corner(&shape);
        }
        let borders = layouts.iter().map(|border| self.constant(fill).broadcast_to(border.shape));
        let parts: Vec<_> = borders.chain([self.corner(&inside.shape)]).collect();
        Self::concat_at(shape, &Vec::from_iter(&parts), layouts.into_iter().chain([inside]).collect())
    }

    /// Without a history. The positions within a window are new last axes, which it also gives.
    fn windows(&self, all: &[Windows], fill: f64) -> (Self, Axes) {
        let framed = self.detached().framed(all.iter().map(|own| own.margins(self.shape()[own.axis])), fill);
        let mut layout = Layout::dense(*framed.shape());
        for own in all {
            layout.shape.push(own.size);
            layout.strides.push(layout.strides[own.axis] * own.dilation);
            layout = layout.slice(own.axis, 0, own.count, own.stride);
        }
        (framed.pick(&layout), Axes::all(layout.shape.len()) - Axes::all(self.shape().len()))
    }

    /// `pool` over all axes at once, or over each in turn. From the last on, so that the same element wins a tie.
    fn pooled(&self, all: &[Windows], pool: impl Fn(&Self, &[Windows]) -> Self) -> Self {
        let overlaps =
            all.iter().map(|own| own.periods(self.shape()[own.axis])).map(|own| own.last - own.first + 1);
        let together = if overlaps.fold(1, i64::saturating_mul) <= MAX_OVERLAP { all.len() } else { 1 };
        all.chunks(together).rev().fold(self.clone(), |value, some| pool(&value, some))
    }

    /// The first of equal elements gets the gradient.
    pub fn max_pool(&self, all: &[Windows]) -> Self {
        self.pooled(all, |input, all| {
            let ((windows, axes), shape) = (input.windows(all, f64::NEG_INFINITY), input.shape());
            let (peaks, pooled) =
                (windows.reduce_keeping_axes(Reduction::Max, axes), windows.shape().without(axes));
            let winners = input.tape.as_ref().map(|_| {
                let (positions, wins) =
                    (positions(shape, all), windows.with(Equal, &peaks).with(Add, &windows.is_nan()));
                wins.select(&positions.windows(all, f64::INFINITY).0, &positions.constant(f64::INFINITY))
                    .reduce(Reduction::Min, axes, pooled)
            });
            let saved: Vec<_> = [input].into_iter().chain(&winners).collect();
            Self::custom(peaks.reshape(pooled).node, &saved, Arc::new(Pooling { all: all.into() }))
        })
    }

    /// The sum of each window, in the accumulator's type. There is no dilation.
    fn sum_pool(&self, all: &[Windows]) -> Self {
        self.pooled(all, |input, all| {
            let (windows, axes) = input.windows(all, 0.0);
            let sums = windows.widened().sum(axes, windows.shape().without(axes));
            Self::custom(sums.node, &[input], Arc::new(Pooling { all: all.into() }))
        })
    }

    /// What a window has beyond the padding never counts.
    pub fn average_pool(&self, all: &[Windows], counts_padding: bool) -> Self {
        let (mut shape, dtype) = (*self.shape(), self.dtype().accumulator());
        all.iter().for_each(|own| shape[own.axis] = own.count);
        let counted = |own: &Windows| {
            let (length, margin) = (self.shape()[own.axis], if counts_padding { own.padding } else { 0 });
            if own.margins(length).1.iter().all(|&reach| reach <= margin) {
                return Self::number(own.size as f64, dtype);
            }
            let numbers = Self::from(Node::positions(&shape, own.axis));
            let edge = |at| {
                numbers.with(Mul, &Self::integer(own.stride)).with(Add, &Self::integer(at - own.padding))
            };
            let end = edge(own.size).with(Minimum, &Self::integer(length + margin));
            end.with(Sub, &edge(0).with(Maximum, &Self::integer(-margin))).cast(dtype)
        };
        let counts =
            all.iter().map(counted).reduce(|all, own| all.with(Mul, &own)).expect("it pools an axis");
        let most = all.iter().map(|own| own.size.min(self.shape()[own.axis])).product();
        self.averaged(most, &counts, |terms| terms.sum_pool(all)).cast(self.dtype())
    }
}

/// Numbers the positions of the pooled axes of `shape`. Floats compare faster than integers.
fn positions(shape: &Dims, all: &[Windows]) -> Var {
    let own = shape.replaced(Axes::all(shape.len()) - all.iter().map(|own| own.axis).collect(), 1);
    Var::from(Node::index(own)).cast(if own.count() <= 1 << f32::MANTISSA_DIGITS {
        DType::F32
    } else {
        DType::F64
    })
}

/// Its step's inputs are what was pooled and, except for a sum, the position of each maximum.
struct Pooling {
    all: Vec<Windows>,
}

impl CustomRule for Pooling {
    fn backward(&self, inputs: &[Var], _: &Var, upstream: &Var, _: &[bool]) -> Result<Vec<Option<Var>>> {
        let shape = inputs[0].shape();
        let axes: Vec<_> = self.all.iter().map(|own| (own, own.periods(shape[own.axis]))).collect();
        // Each pooled axis becomes two: the periods, and the positions within one.
        let split = |whole: &Dims, is_spread: bool| {
            let sizes = |axis: usize| match axes.iter().find(|(own, _)| own.axis == axis) {
                Some((_, own)) => vec![own.periods, if is_spread { own.period } else { 1 }],
                None => vec![whole[axis]],
            };
            (0..whole.len()).flat_map(sizes).collect::<Dims>()
        };
        let margins =
            axes.iter().map(|(own, cut)| (own.axis, [-cut.first, cut.periods + cut.last - own.count]));
        let tails = axes.iter().map(|(own, cut)| (own.axis, [0, cut.periods * cut.period - shape[own.axis]]));
        let (space, gradients) = (split(shape, true), upstream.framed(margins.clone(), 0.0).widened());
        let contest = inputs.get(1).map(|winners| {
            let own = positions(shape, &self.all).framed(tails.clone(), -1.0);
            (winners.framed(margins, -1.0), own.reshape(split(own.shape(), true)))
        });

        let mut choices = vec![Vec::new()];
        for (_, cut) in &axes {
            let longer =
                |earlier: Vec<i64>| (cut.first..=cut.last).map(move |own| [&earlier[..], &[own]].concat());
            choices = choices.into_iter().flat_map(longer).collect();
        }
        let term = |shifts: &Vec<i64>| {
            let shifted = |framed: &Var| {
                let part = axes.iter().zip(shifts).fold(framed.clone(), |part, ((own, cut), shift)| {
                    part.narrow(own.axis, shift - cut.first, cut.periods)
                });
                part.reshape(split(shape, false))
            };
            let masks: Vec<_> = match &contest {
                Some((winners, own)) => vec![shifted(winners).with(Equal, own)],
                None => (axes.iter().zip(shifts).enumerate())
                    .flat_map(|(earlier, ((own, cut), shift))| {
                        let within = Var::from(Node::positions(&space, own.axis + earlier + 1));
                        let (start, end) =
                            (shift * cut.period - own.padding, shift * cut.period - own.padding + own.size);
                        let after_start = (start > 0).then(|| Var::integer(start).with(LessEqual, &within));
                        after_start
                            .into_iter()
                            .chain((end < cut.period).then(|| within.with(Less, &Var::integer(end))))
                    })
                    .collect(),
            };
            masks.iter().fold(shifted(&gradients), |term, mask| mask.select(&term, &term.constant(0.0)))
        };
        let mut covered = *shape;
        tails.for_each(|(axis, [_, tail])| covered[axis] += tail);
        let sums = Var::total(&choices.iter().map(term).collect::<Vec<_>>());
        Ok(vec![Some(sums.broadcast_to(space).reshape(covered).corner(shape))])
    }

    fn is_differentiable(&self) -> bool {
        true
    }
}
