//! The product over axes. Neighbours are multiplied in pairs, so no derivative divides by an element.
//!
//! Floats are multiplied in f64 with their exponents set apart, so a product leaves the range only at the end.

use std::sync::Arc;

use super::{BackwardPass, CustomRule, Evaluate, Tape, Var, Wanted};
use crate::dtype::DType;
use crate::error::Result;
use crate::graph::Primitive::{Add, Exponent, Ldexp, Mul, MulOrZero, Neg, Sub};
use crate::graph::{Node, View};
use crate::shape::{Axes, Dims};

/// The most significands that are multiplied before the exponent is taken out again. A derivative at a zero
/// gathers twice as many bits from each such round, and all of those must fit in f64.
const MAX_FACTORS: i64 = 32;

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

/// An f64 as `significand * 2^exponent`. The exponent has no history.
struct Split {
    significand: Var,
    exponent: Var,
}

impl Split {
    fn of(value: &Var) -> Self {
        let exponent = value.detached().map(Exponent);
        Self { significand: value.with(Ldexp, &exponent.map(Neg)), exponent }
    }

    fn product(&self, axes: Axes) -> Self {
        let mut exponent = self.exponent.row_sums(axes);
        let significand =
            in_pairs(&self.significand, axes, |(left, left_factors), (right, right_factors)| {
                let (product, factors) = (left.with(Mul, right), left_factors + right_factors);
                if factors <= MAX_FACTORS {
                    return (product, factors);
                }
                let split = Self::of(&product);
                exponent = exponent.with(Add, &split.exponent.row_sums(axes));
                (split.significand, 1)
            });
        Self { significand, exponent }
    }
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
        let Split { significand, exponent } = Split::of(&wide.detached()).product(axes);
        let product =
            Self::custom(significand.with(Ldexp, &exponent).node, &[&wide], Arc::new(Product(axes)));
        product.reshape(shape).cast(self.dtype())
    }
}

/// Differentiates the significands' product, and only then applies the exponents. The other way round, a product
/// that is out of range would take derivatives with it that are not.
struct Product(Axes);

impl CustomRule for Product {
    fn backward(&self, inputs: &[Var], _: &Var, upstream: &Var, _: &[bool]) -> Result<Vec<Option<Var>>> {
        let (mut factors, differentiable) = (Split::of(&inputs[0]), inputs[0].tape.is_some());
        let leaf = || Tape::leaf(*inputs[0].shape(), DType::F64);
        let goal = [Arc::clone(factors.significand.tape.get_or_insert_with(leaf))];
        let Split { significand, exponent } = factors.product(self.0);
        let (root, ones) =
            (significand.tape.as_ref(), significand.constant(1.0).broadcast_to(*exponent.shape()));
        let pass = BackwardPass { wanted: Wanted::Only(&goal), keep_graph: true, differentiable };
        let gradients = pass.run(root.expect("its factors have a history"), &ones, self)?;
        let others = gradients.of(&goal[0]).expect("a product depends on its factors");
        let upstream = Split::of(upstream);
        let exponents = exponent.with(Add, &upstream.exponent).with(Sub, &factors.exponent);
        Ok(vec![Some(upstream.significand.with(MulOrZero, &others).with(Ldexp, &exponents))])
    }

    fn is_differentiable(&self) -> bool {
        true
    }
}

/// The tree is shallow enough to leave evaluating to the pass around it.
impl Evaluate for Product {
    fn evaluate_node(&self, _: &Arc<Node>) -> Result<()> {
        Ok(())
    }
}
