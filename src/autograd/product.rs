//! The product over axes. Pairs are multiplied in turn, so no derivative divides by an element.
//!
//! The pairs are neighbours, so a partial product is the ratio of two running products. That can leave the
//! range of the elements' type while both stay within it. So narrower floats are multiplied in f64, and f64
//! keeps its exponent apart.

use super::Var;
use crate::dtype::DType;
use crate::graph::Primitive::{Abs, Add, Less, Mul, MulOrZero, Sub};
use crate::graph::{Reduction, View};
use crate::shape::{Axes, Dims};

/// 2^256. Multiplying by it rounds nothing, and the square of anything up to it is far from overflowing.
const SCALE: f64 = f64::from_bits((1023 + 256) << 52);
/// So many scalings bring any f64 within [`SCALE`] and its reciprocal.
const SCALINGS_IN: usize = 4;
/// So many take any value from there to 0 or infinity.
const SCALINGS_OUT: usize = 6;

/// `value` times [`SCALE`] to the power `exponent`.
struct PartialProduct {
    value: Var,
    exponent: Option<Var>,
}

impl PartialProduct {
    fn of(elements: &Var) -> Self {
        let value = if elements.dtype().is_float() { elements.cast(DType::F64) } else { elements.widened() };
        let exponent = (elements.dtype() == DType::F64).then(|| value.constant(0.0));
        (0..SCALINGS_IN).fold(Self { value, exponent }, |own, _| own.normalised())
    }

    /// The same number, with the exponent one higher where `rises` and one lower where `falls`.
    fn shifted(&self, exponent: &Var, rises: &Var, falls: &Var) -> Self {
        let [down, up, same] = [1.0 / SCALE, SCALE, 1.0].map(|factor| self.value.constant(factor));
        let [risen, fallen] = [rises, falls].map(|mask| mask.cast(DType::F64));
        Self {
            value: self.value.with(Mul, &rises.select(&down, &falls.select(&up, &same))),
            exponent: Some(exponent.with(Add, &risen).with(Sub, &fallen)),
        }
    }

    fn normalised(self) -> Self {
        let Some(exponent) = &self.exponent else { return self };
        let size = self.value.detached().map(Abs);
        let [zero, least, most] = [0.0, 1.0 / SCALE, SCALE].map(|bound| size.constant(bound));
        let is_small = zero.with(Less, &size).with(Mul, &size.with(Less, &least));
        self.shifted(exponent, &most.with(Less, &size), &is_small)
    }

    fn into_value(self) -> Var {
        let unscaled = |own: Self, _| {
            let Some(exponent) = &own.exponent else { return own };
            let zero = exponent.constant(0.0);
            own.shifted(exponent, &exponent.with(Less, &zero), &zero.with(Less, exponent))
        };
        (0..SCALINGS_OUT).fold(self, unscaled).value
    }

    fn slice(&self, axis: usize, start: i64, count: i64, step: i64) -> Self {
        let slice = |whole: &Var| whole.view(View::Slice { axis, start, count, step });
        Self { value: slice(&self.value), exponent: self.exponent.as_ref().map(slice) }
    }

    fn times(&self, other: &Self) -> Self {
        let times = if self.value.dtype().is_float() { MulOrZero } else { Mul };
        let exponents = self.exponent.as_ref().zip(other.exponent.as_ref());
        let exponent = exponents.map(|(own, other)| own.with(Add, other));
        Self { value: self.value.with(times, &other.value), exponent }.normalised()
    }

    fn along(mut self, axis: usize) -> Self {
        let mut odd_ones = Vec::new();
        while let size @ 2.. = self.value.shape()[axis] {
            odd_ones.extend((size % 2 == 1).then(|| self.slice(axis, size - 1, 1, 1)));
            self = self.slice(axis, 0, size / 2, 2).times(&self.slice(axis, 1, size / 2, 2));
        }
        odd_ones.iter().rfold(self, |product, odd| product.times(odd))
    }
}

impl Var {
    /// Integers and masks give i64.
    pub fn product(&self, axes: Axes, shape: Dims) -> Self {
        let elements = PartialProduct::of(self);
        let (zero, one) = (elements.value.constant(0.0), elements.value.constant(1.0));
        let product = if self.shape().count() == 0 {
            elements.value.reduce(Reduction::Sum, axes, shape).with(Add, &one)
        } else {
            let inner_first = (0..self.shape().len()).rev().filter(|&axis| axes.contains(axis));
            inner_first.fold(elements, PartialProduct::along).into_value().view(View::Reshape(shape))
        };
        if !self.dtype().is_float() {
            return product;
        }
        // A zero outweighs an overflow, but not an element that is itself infinite or NaN.
        let one_or_nan = self.detached().cast(DType::F64).with(Mul, &zero).sum(axes, shape).with(Add, &one);
        product.with(Mul, &product.is_zero().select(&one_or_nan, &one)).cast(self.dtype())
    }
}
