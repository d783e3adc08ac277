//! Ops that are written in terms of others, and so need no gradient rule.
//!
//! Half types are widened first and rounded once, at the end.

use super::Var;
use crate::dtype::DType;
use crate::graph::Primitive::{
    Abs, Add, Cos, Div, Equal, Floor, Less, Mul, MulOrZero, Neg, NotEqual, Sigmoid, Sin, Sub,
};
use crate::graph::{Node, Number, Reduction, View};
use crate::shape::{Axes, Dims, MAX_RANK};

impl Var {
    /// A number of this value's type.
    pub fn constant(&self, value: f64) -> Self {
        Self::number(value, self.dtype())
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

    /// Integers and masks give f32.
    pub fn mean(&self, axes: Axes, shape: Dims) -> Self {
        let mut sum = self.widened().reduce(Reduction::Sum, axes, shape);
        if !self.dtype().is_float() {
            sum = sum.cast(DType::F64);
        }
        if self.dtype() == DType::I64 {
            // The exact sum may have wrapped, and then the rough one is as good.
            let rough = self.cast(DType::F64).reduce(Reduction::Sum, axes, shape);
            sum = rough.map(Abs).with(Less, &rough.constant(2_f64.powi(62))).select(&sum, &rough);
        }
        let count: i64 = axes.iter().map(|axis| self.shape()[axis]).product();
        sum.with(Div, &sum.constant(count as f64)).cast(self.dtype().as_float())
    }

    /// Integers and masks give i64. Pairs are multiplied in turn, so no derivative divides by an element.
    ///
    /// The pairs are neighbours, in f64. A partial product is then the ratio of two running products, and
    /// overflows only after one of those has left the range of f32 or has become 0.
    pub fn product(&self, axes: Axes, shape: Dims) -> Self {
        let is_float = self.dtype().is_float();
        let (wide, times) = if is_float { (self.cast(DType::F64), MulOrZero) } else { (self.widened(), Mul) };
        let (zero, one, mut product) = (wide.constant(0.0), wide.constant(1.0), wide.clone());
        if self.shape().count() == 0 {
            product = product.reduce(Reduction::Sum, axes, shape).with(Add, &one);
        }
        for axis in
            (0..self.shape().len()).rev().filter(|&axis| axes.contains(axis) && self.shape().count() > 0)
        {
            let mut odd_ones = Vec::new();
            while let size @ 2.. = product.shape()[axis] {
                odd_ones.extend((size % 2 == 1).then(|| product.narrow(axis, size - 1, 1)));
                let every_other = |start| product.view(View::Slice { axis, start, count: size / 2, step: 2 });
                product = every_other(0).with(times, &every_other(1));
            }
            product = odd_ones.iter().rfold(product, |product, odd| product.with(times, odd));
        }
        let product = product.view(View::Reshape(shape));
        if !is_float {
            return product;
        }
        // A zero outweighs an overflow, but not an element that is itself infinite or NaN.
        let one_or_nan = wide.detached().with(Mul, &zero).sum(axes, shape).with(Add, &one);
        product.with(Mul, &product.is_zero().select(&one_or_nan, &one)).cast(self.dtype())
    }

    /// The squared distances from the mean, summed and divided by their number less `correction`.
    pub fn variance(&self, axes: Axes, shape: Dims, correction: f64) -> Self {
        let [_, variance] = self.centred(axes);
        let count = axes.iter().map(|axis| self.shape()[axis]).product::<i64>() as f64;
        let factor = variance.constant(count / (count - correction).max(0.0));
        variance.with(Mul, &factor).reshape(shape).cast(self.dtype())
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
