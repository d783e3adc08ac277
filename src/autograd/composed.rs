//! Ops that are written in terms of others, and so need no gradient rule.
//!
//! Half types are widened first and rounded once, at the end.

use super::Var;
use crate::dtype::DType;
use crate::graph::Primitive::{
    Abs, Add, Cos, Div, Equal, Floor, Less, Mul, Neg, NotEqual, Sigmoid, Sin, Sub,
};
use crate::graph::{Node, Number, Reduction};
use crate::shape::{Axes, Dims, MAX_RANK};

impl Var {
    /// A number of this value's type.
    pub fn constant(&self, value: f64) -> Self {
        Self::number(value, self.dtype())
    }

    pub fn times(&self, factor: f64) -> Self {
        self.with(Mul, &self.constant(factor))
    }

    pub fn integer(value: i64) -> Self {
        Node::scalar(Number::Integer(value), DType::I64).into()
    }

    pub fn widened(&self) -> Self {
        self.cast(self.dtype().accumulator())
    }

    pub(super) fn reduce_keeping_axes(&self, reduction: Reduction, axes: Axes) -> Self {
        self.reduce(reduction, axes, self.shape().replaced(axes, 1))
    }

    pub(super) fn row_sums(&self, axes: Axes) -> Self {
        self.reduce_keeping_axes(Reduction::Sum, axes)
    }

    /// Integers and masks sum to i64.
    pub fn sum(&self, axes: Axes, shape: Dims) -> Self {
        let sum = self.widened().reduce(Reduction::Sum, axes, shape);
        if self.dtype().is_float() { sum.cast(self.dtype()) } else { sum }
    }

    /// The sum of at least one term, as a balanced tree, whose depth stays small.
    pub fn total(terms: &[Self]) -> Self {
        match terms.split_at(terms.len() / 2) {
            ([], only) => only[0].clone(),
            (left, right) => Self::total(left).with(Add, &Self::total(right)),
        }
    }

    /// Whether any element is not zero.
    pub fn any(&self, axes: Axes, shape: Dims) -> Self {
        self.cast(DType::Bool).reduce(Reduction::Max, axes, shape)
    }

    pub fn is_zero(&self) -> Self {
        self.with(Equal, &self.constant(0.0))
    }

    pub fn ceil(&self) -> Self {
        self.map(Neg).map(Floor).map(Neg)
    }

    pub fn tan(&self) -> Self {
        let wide = self.widened();
        wide.map(Sin).with(Div, &wide.map(Cos)).cast(self.dtype())
    }

    pub fn silu(&self) -> Self {
        let wide = self.widened();
        wide.with(Mul, &wide.map(Sigmoid)).cast(self.dtype())
    }

    pub fn is_nan(&self) -> Self {
        self.with(NotEqual, self)
    }

    pub fn is_finite(&self) -> Self {
        self.map(Abs).with(Less, &self.constant(f64::INFINITY))
    }

    /// An f64 with the sign of this i64 less `float`, which no conversion has rounded away.
    pub fn compared_with(&self, float: &Self) -> Self {
        let rough = self.cast(DType::F64).with(Sub, float);
        let saturates = float.with(Equal, &float.constant(2_f64.powi(63))).cast(DType::F64);
        let fine = self.with(Sub, &float.cast(DType::I64)).cast(DType::F64).with(Sub, &saturates);
        rough.with(Equal, &rough.constant(0.0)).select(&fine, &rough)
    }

    /// The matrix product of integers, in i64. The products fuse with their sum, so they take no memory.
    pub fn integer_matmul(&self, right: &Self, batch: &Dims) -> Self {
        let last_two = |side: &Self| [2, 1].map(|back| side.shape()[side.shape().len() - back]);
        let ([m, k], [_, n]) = (last_two(self), last_two(right));
        let shaped = |batch: &Dims, sizes: &[i64]| batch.iter().chain(sizes).copied().collect::<Dims>();
        // The products have one axis more than the result.
        let outer = if batch.len() + 3 > MAX_RANK { [batch.count()].into() } else { *batch };
        let spread = |side: &Self, sizes: [i64; 3]| {
            side.cast(DType::I64).broadcast_to(shaped(batch, &last_two(side))).reshape(shaped(&outer, &sizes))
        };
        let products = spread(self, [m, k, 1]).with(Mul, &spread(right, [1, k, n]));
        products.reduce(Reduction::Sum, Axes::one(outer.len() + 1), shaped(batch, &[m, n]))
    }

    /// The first position along `axis` of the `extreme`, or of a NaN.
    pub fn position_of(&self, extreme: Reduction, axis: usize, shape: Dims) -> Self {
        let (values, axes) = (self.detached(), Axes::one(axis));
        let matches =
            values.with(Equal, &values.reduce_keeping_axes(extreme, axes)).with(Add, &values.is_nan());
        let positions = Node::index(self.shape().replaced(Axes::all(self.shape().len()) - axes, 1)).into();
        matches.select(&positions, &Self::number(f64::MAX, DType::I64)).reduce(Reduction::Min, axes, shape)
    }
}
