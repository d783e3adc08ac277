//! softmax, log_softmax and logsumexp, and their gradients.
//!
//! Where one element dominates a row, its probability is 1 less the others'. The plain formulas lose the
//! others in that 1, so these sum them apart. Half types are widened first and rounded once, at the end.

use std::sync::Arc;

use super::Var;
use super::tape::Rule;
use crate::dtype::DType;
use crate::graph::Primitive::{Add, Clamp, Div, Equal, Exp, Expm1, Less, Log1p, Mul, Neg, Sub};
use crate::graph::{Node, Reduction};
use crate::shape::{Axes, Dims};

impl Var {
    fn row_peaks(&self, axes: Axes) -> Self {
        self.reduce_keeping_axes(Reduction::Max, axes)
    }

    /// The exponentials of values whose peak is 0, and by how much their sum exceeds 1.
    fn exponentials(&self, axes: Axes) -> (Self, Self) {
        let (weights, peaks) = (self.map(Exp), self.with(Equal, &self.constant(0.0)).cast(self.dtype()));
        let ties = peaks.row_sums(axes).with(Sub, &self.constant(1.0));
        let excess = weights.with(Sub, &peaks).row_sums(axes).with(Add, &ties);
        (weights, excess)
    }

    pub fn logsumexp(&self, axes: Axes, shape: Dims) -> Self {
        let wide = self.widened();
        let (values, one) = (wide.detached(), wide.constant(1.0));
        let largest = if wide.dtype() == DType::F64 { f64::MAX } else { f32::MAX.into() };
        let [low, high] = [-largest, largest].map(|bound| wide.constant(bound));
        let shift = Self::apply(Clamp, &[&values.row_peaks(axes), &low, &high], wide.dtype());
        let (weights, excess) = values.with(Sub, &shift).exponentials(axes);
        let factors = [weights.node, one.with(Div, &excess.with(Add, &one)).node];
        let result = excess.map(Log1p).with(Add, &shift).reshape(shape);
        Self::made(result.node, Rule::LogSumExp(axes, factors), &[&wide]).cast(self.dtype())
    }

    fn below_peak(&self, axes: Axes) -> Self {
        let values = self.detached();
        values.with(Sub, &values.row_peaks(axes))
    }

    pub fn softmax(&self, axes: Axes) -> Self {
        let wide = self.widened();
        let weights = wide.below_peak(axes).map(Exp);
        let result = weights.with(Mul, &wide.constant(1.0).with(Div, &weights.row_sums(axes)));
        Self::made(result.node, Rule::Softmax(axes), &[&wide]).cast(self.dtype())
    }

    pub fn log_softmax(&self, axes: Axes) -> Self {
        let wide = self.widened();
        let shifted = wide.below_peak(axes);
        let result = shifted.with(Sub, &shifted.exponentials(axes).1.map(Log1p));
        Self::made(result.node, Rule::LogSoftmax(axes), &[&wide]).cast(self.dtype())
    }
}

/// `g * softmax(x)`, from the `factors` that [`Var::logsumexp`] has kept.
pub(super) fn logsumexp_gradient(x: &Var, factors: &[Arc<Node>; 2], g: &Var, axes: Axes) -> Var {
    let ([weights, reciprocal], g) = (factors.clone().map(Var::from), g.reshape(x.shape().replaced(axes, 1)));
    if x.tape.is_none() {
        return g.with(Mul, &reciprocal).with(Mul, &weights);
    }
    g.with(Mul, &Var::made(weights.with(Mul, &reciprocal).node, Rule::Softmax(axes), &[x]))
}

/// `y * (g - sum(g * y))`.
pub(super) fn softmax_gradient(y: &Var, g: &Var, axes: Axes) -> Var {
    let dominates = y.constant(0.75).with(Less, y);
    let (minor, weighted) = (dominates.select(&y.constant(0.0), y), g.with(Mul, y));
    let apart = g.with(Mul, &minor.row_sums(axes)).with(Sub, &g.with(Mul, &minor).row_sums(axes));
    y.with(Mul, &dominates.select(&apart, &g.with(Sub, &weighted.row_sums(axes))))
}

/// `g - exp(y) * sum(g)`.
pub(super) fn log_softmax_gradient(y: &Var, g: &Var, axes: Axes) -> Var {
    let (dominates, zero) = (y.constant(-0.25).with(Less, y), y.constant(0.0));
    let minor_share = dominates.select(y, &zero).row_sums(axes).map(Expm1).map(Neg);
    let others = dominates.select(&dominates.select(&zero, g).row_sums(axes), &g.row_sums(axes));
    dominates.select(&g.with(Mul, &minor_share), g).with(Sub, &y.map(Exp).with(Mul, &others))
}
