//! The product over axes. Factors are multiplied in pairs, so no derivative divides by an element.
//!
//! Floats are multiplied in f64 with their exponents set apart, so a result leaves the range only at the end.

use std::sync::Arc;

use super::wide_range::{Jet, Split};
use super::{CustomRule, Var};
use crate::dtype::DType;
use crate::error::Result;
use crate::graph::Primitive::{Add, Mul};
use crate::graph::View;
use crate::shape::{Axes, Dims};

/// The most significands that are multiplied before the exponent is taken out again. Two such products fit in f64.
const MAX_FACTORS: i64 = 256;

/// A partial product, and how many significands it has taken in.
type Partial = (Var, i64);

/// Combines the elements along `axes`, which stay, by `times`.
fn in_pairs(elements: &Var, axes: Axes, mut times: impl FnMut(&Partial, &Partial) -> Partial) -> Var {
    let mut product = (elements.clone(), 1);
    for axis in (0..elements.shape().len()).rev().filter(|&axis| axes.contains(axis)) {
        let mut odd_ones = Vec::new();
        while let size @ 2.. = product.0.shape()[axis] {
            let part =
                |start, count, step| (product.0.view(View::Slice { axis, start, count, step }), product.1);
            odd_ones.extend((size % 2 == 1).then(|| part(size - 1, 1, 1)));
            product = times(&part(0, size / 2, 2), &part(1, size / 2, 2));
        }
        product = odd_ones.iter().rfold(product, |product, odd| times(&product, odd));
    }
    product.0
}

fn product_of(factors: &Split, axes: Axes) -> Split {
    let mut exponent = factors.exponent.row_sums(axes);
    let significand = in_pairs(&factors.significand, axes, |(left, left_factors), (right, right_factors)| {
        let (product, factors) = (left.with(Mul, right), left_factors + right_factors);
        if factors <= MAX_FACTORS {
            return (product, factors);
        }
        let split = Split::of(&product);
        exponent = exponent.with(Add, &split.exponent.row_sums(axes));
        (split.significand, 1)
    });
    Split { significand, exponent }
}

impl Var {
    /// Integers and masks give i64.
    pub fn product(&self, axes: Axes, shape: Dims) -> Self {
        if self.shape().count() == 0 {
            let zeros = self.sum(axes, shape);
            return zeros.with(Add, &zeros.constant(1.0));
        }
        if !self.dtype().is_float() {
            return in_pairs(&self.widened(), axes, |left, right| (left.0.with(Mul, &right.0), 1))
                .reshape(shape);
        }
        let wide = self.cast(DType::F64);
        let product = product_of(&Split::of(&wide), axes).value();
        Self::custom(product.node, &[&wide], Arc::new(Derivative(axes))).reshape(shape).cast(self.dtype())
    }
}

/// The product along `axes`, and for each element `outer` times the product of the others.
fn sweep(factors: &Jet, outer: &Jet, axes: Axes) -> (Jet, Jet) {
    let Some(axis) = axes.iter().find(|&axis| factors.shape()[axis] > 1) else {
        return (factors.clone(), outer.clone());
    };
    let size = factors.shape()[axis];
    let (longer, shorter) = (size - size / 2, size / 2);
    let (left, right) = (factors.part(axis, 0, longer), factors.part(axis, longer, shorter));
    let right = if shorter < longer { right.followed_by_one(axis) } else { right };
    let (product, others) = sweep(&left.times(&right), outer, axes);
    (product, others.times(&right).concat(&others.times(&left).part(axis, 0, shorter), axis))
}

/// Over the factors and some directions: the product's mixed derivative along those. With none it is the product.
///
/// It and its [`Gradient`] have only each other as derivatives. So each order starts from the factors, and not from
/// the order before, which may be out of range.
struct Derivative(Axes);

/// Over an upstream gradient and the inputs of a [`Derivative`]: the gradient of its factors.
struct Gradient(Axes);

impl Derivative {
    fn of(self, inputs: &[&Var]) -> Result<Var> {
        let factors = Jet::along(inputs[0], &inputs[1..])?;
        let value = sweep(&factors, &factors.one(self.0), self.0).0.mixed_derivative();
        Ok(Var::custom(value.node, inputs, Arc::new(self)))
    }
}

impl Gradient {
    fn of(self, upstream: &Var, inputs: &[&Var]) -> Result<Var> {
        let factors = Jet::along(inputs[0], &inputs[1..])?;
        let value = sweep(&factors, &factors.constant(upstream, self.0), self.0).1.mixed_derivative();
        Ok(Var::custom(value.node, &[&[upstream], inputs].concat(), Arc::new(self)))
    }
}

/// Of a [`Derivative`]'s first inputs. It is linear in each direction, whose gradient is thus that without it.
fn gradients(axes: Axes, upstream: &Var, inputs: &[&Var], wanted: &[bool]) -> Result<Vec<Option<Var>>> {
    let gradient = |own: usize| {
        let rest = inputs.iter().enumerate().filter(|&(at, _)| at == 0 || at != own);
        Gradient(axes).of(upstream, &Vec::from_iter(rest.map(|(_, &input)| input)))
    };
    wanted.iter().enumerate().map(|(own, &is_wanted)| is_wanted.then(|| gradient(own)).transpose()).collect()
}

impl CustomRule for Derivative {
    fn backward(&self, inputs: &[Var], _: &Var, upstream: &Var, wanted: &[bool]) -> Result<Vec<Option<Var>>> {
        gradients(self.0, upstream, &Vec::from_iter(inputs), wanted)
    }

    fn is_differentiable(&self) -> bool {
        true
    }
}

impl CustomRule for Gradient {
    fn backward(&self, inputs: &[Var], _: &Var, upstream: &Var, wanted: &[bool]) -> Result<Vec<Option<Var>>> {
        let further = Vec::from_iter(inputs[1..].iter().chain([upstream]));
        let of_upstream = wanted[0].then(|| Derivative(self.0).of(&further)).transpose()?;
        Ok([vec![of_upstream], gradients(self.0, &inputs[0], &further, &wanted[1..])?].concat())
    }

    fn is_differentiable(&self) -> bool {
        true
    }
}
