//! Dropout and cross entropy, written from other ops. Half types are widened first and rounded once.

use std::sync::Arc;

use super::Var;
use super::softmax::log_softmax_gradient;
use super::tape::Rule;
use crate::dtype::DType;
use crate::graph::Primitive::{Add, Div, Exp, LessEqual, Log1p, Mul, Neg, RandomBits, Sub};
use crate::graph::{Node, Reduction};
use crate::shape::Axes;

impl Var {
    /// The top `bits` of a random number for each of these counters. The seed is no part of a plan.
    pub fn random_bits(&self, seed: u64, bits: i64) -> Self {
        let draw = |key: &Self, counters: &Self, bits| {
            Self::apply(RandomBits, &[key, counters, &Self::integer(bits)], DType::I64)
        };
        // Scrambled first, or neighbouring seeds would give shifted copies of one stream.
        draw(&draw(&Self::integer(seed as i64), &Self::integer(-1), 63), self, bits)
    }

    /// The mask is computed again wherever it is needed, so it takes no memory.
    pub fn dropout(&self, probability: f64, seed: u64) -> Self {
        self.dropout_at(&Node::index(*self.shape()).into(), probability, seed)
    }

    /// [`Var::dropout`] of elements that have these `positions` in a larger whole.
    pub(super) fn dropout_at(&self, positions: &Self, probability: f64, seed: u64) -> Self {
        const BITS: i64 = 53;
        let draws = positions.random_bits(seed, BITS);
        let is_kept = Self::integer((probability * (1_i64 << BITS) as f64) as i64).with(LessEqual, &draws);
        let wide = self.widened();
        let scale = wide.constant(if probability < 1.0 { 1.0 / (1.0 - probability) } else { 0.0 });
        is_kept.select(&wide.with(Mul, &scale), &wide.constant(0.0)).cast(self.dtype())
    }

    /// The loss of each line of logits along `axis`, which stays, in the accumulator's type.
    /// It is 0 where the target is negative.
    pub fn cross_entropy(&self, axis: usize, targets: &Arc<Node>) -> Self {
        let (wide, axes) = (self.widened(), Axes::one(axis));
        let (values, marks) = (wide.detached(), Self::from(Node::marks(self.shape(), axis, targets)));
        let peaks = values.reduce_keeping_axes(Reduction::Max, axes);
        let weights = values.with(Sub, &peaks).map(Exp);
        // A target that dominates has the weight 1, in which the sum of the others would be lost.
        let terms = marks.select(&weights.with(Sub, &wide.constant(1.0)), &weights);
        let excess = terms.reduce_keeping_axes(Reduction::Sum, axes);
        let losses = excess.map(Log1p).with(Sub, &values.gather(axis, targets).with(Sub, &peaks));
        let rule = Rule::CrossEntropy(axes, Box::new([marks.node, terms.node, excess.node]));
        let losses = Self::made(losses.node, rule, &[&wide]);
        counted(targets).select(&losses, &wide.constant(0.0))
    }

    /// The mean of these losses over the `targets` that are not negative.
    pub fn mean_over_targets(&self, targets: &Arc<Node>) -> Self {
        let total = |terms: &Self| terms.sum(Axes::all(terms.shape().len()), [].into());
        self.averaged(self.shape().count(), &total(&counted(targets)).cast(self.dtype()), total)
    }
}

/// `g * (softmax(logits) - marks)`, from what [`Var::cross_entropy`] has kept.
pub(super) fn cross_entropy_gradient(logits: &Var, kept: &[Arc<Node>; 3], g: &Var, axes: Axes) -> Var {
    let [marks, terms, excess] = kept.clone().map(Var::from);
    if logits.tape.is_some() {
        // The kept values have no histories for a further derivative.
        let upstream = marks.select(&g.map(Neg), &g.constant(0.0));
        return log_softmax_gradient(&logits.log_softmax(axes), &upstream, axes);
    }
    let factor = g.with(Div, &excess.with(Add, &g.constant(1.0)));
    // With `g` first, a mean's count is planned before the rows, so that this can join their kernel.
    factor.with(Mul, &marks.select(&terms.with(Sub, &excess), &terms))
}

fn counted(targets: &Arc<Node>) -> Var {
    Var::integer(0).with(LessEqual, &Arc::clone(targets).into())
}
