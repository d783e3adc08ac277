//! Ops that are written in terms of others, and so need no gradient rule.
//!
//! Half types are widened first and rounded once, at the end.

use super::Var;
use crate::dtype::DType;
use crate::graph::Primitive::{Add, Clamp, Div, Equal, Exp, Log, NotEqual, Sub};
use crate::graph::{Node, Reduction};
use crate::shape::{Axes, Dims};

impl Var {
    fn widened(&self) -> Self {
        self.cast(self.dtype().accumulator())
    }

    fn reduce_keeping_axes(&self, reduction: Reduction, axes: Axes) -> Self {
        self.reduce(reduction, axes, self.shape().replaced(axes, 1))
    }

    /// Integers and masks sum to i64.
    pub fn sum(&self, axes: Axes, shape: Dims) -> Self {
        let sum = self.widened().reduce(Reduction::Sum, axes, shape);
        if self.dtype().is_float() { sum.cast(self.dtype()) } else { sum }
    }

    pub fn mean(&self, axes: Axes, shape: Dims) -> Self {
        let sum = self.widened().reduce(Reduction::Sum, axes, shape);
        let count: i64 = axes.iter().map(|axis| self.shape()[axis]).product();
        sum.with(Div, &Self::number(count as f64, sum.dtype())).cast(self.dtype())
    }

    pub fn logsumexp(&self, axes: Axes, shape: Dims) -> Self {
        let wide = self.widened();
        let peak = wide.detached().reduce_keeping_axes(Reduction::Max, axes);
        let largest = if wide.dtype() == DType::F64 { f64::MAX } else { f32::MAX.into() };
        let [low, high] = [-largest, largest].map(|bound| Self::number(bound, wide.dtype()));
        let shift = Self::apply(Clamp, &[&peak, &low, &high], wide.dtype());
        let total = wide.with(Sub, &shift).map(Exp).reduce(Reduction::Sum, axes, shape);
        total.map(Log).with(Add, &shift.reshape(shape)).cast(self.dtype())
    }

    fn below_peak(&self, axes: Axes) -> Self {
        let wide = self.widened();
        wide.with(Sub, &wide.detached().reduce_keeping_axes(Reduction::Max, axes))
    }

    pub fn softmax(&self, axes: Axes) -> Self {
        let weights = self.below_peak(axes).map(Exp);
        weights.with(Div, &weights.reduce_keeping_axes(Reduction::Sum, axes)).cast(self.dtype())
    }

    pub fn log_softmax(&self, axes: Axes) -> Self {
        let shifted = self.below_peak(axes);
        shifted
            .with(Sub, &shifted.map(Exp).reduce_keeping_axes(Reduction::Sum, axes).map(Log))
            .cast(self.dtype())
    }

    /// The first position along `axis` of the `extreme`, or of a NaN.
    pub fn position_of(&self, extreme: Reduction, axis: usize, shape: Dims) -> Self {
        let (values, axes) = (self.detached(), Axes::one(axis));
        let matches = values
            .with(Equal, &values.reduce_keeping_axes(extreme, axes))
            .with(Add, &values.with(NotEqual, &values));
        let positions = Node::index(self.shape().replaced(Axes::all(self.shape().len()) - axes, 1)).into();
        matches.select(&positions, &Self::number(f64::MAX, DType::I64)).reduce(Reduction::Min, axes, shape)
    }
}
