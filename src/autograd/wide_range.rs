//! Arithmetic that neither overflows nor underflows, on numbers and on their derivatives. Nothing has a history.

use super::Var;
use crate::device::heap;
use crate::dtype::DType;
use crate::error::Result;
use crate::graph::Primitive::{Add, Exponent, Ldexp, Maximum, Mul, Neg, Sub};
use crate::shape::{Axes, Dims};

/// The heap that one product of coefficients takes, with its share of the views around it.
const PRODUCT_BYTES: usize = 8 << 10;

/// Puts a zero's exponent, which means nothing, below that of any other number.
const BELOW_ALL: f64 = -1e30;

/// `significand * 2^exponent`, both in f64. An exponent of minus infinity marks a term that is absent.
#[derive(Clone)]
pub struct Split {
    pub significand: Var,
    pub exponent: Var,
}

impl Split {
    pub fn of(value: &Var) -> Self {
        let (value, exponent) = (value.detached(), value.detached().map(Exponent));
        Self { significand: value.with(Ldexp, &exponent.map(Neg)), exponent }
    }

    fn absent(shape: Dims) -> Self {
        let [significand, exponent] =
            [0.0, f64::NEG_INFINITY].map(|value| Var::number(value, DType::F64).broadcast_to(shape));
        Self { significand, exponent }
    }

    /// For a product, which an absent factor makes 0 even if the other is infinite.
    fn zero_if_absent(self) -> Self {
        let zero = self.significand.constant(0.0);
        Self { significand: self.exponent.is_finite().select(&self.significand, &zero), ..self }
    }

    pub fn value(&self) -> Var {
        self.significand.with(Ldexp, &self.exponent)
    }

    fn times(&self, other: &Self) -> Self {
        let significand = self.significand.with(Mul, &other.significand);
        Self { significand, exponent: self.exponent.with(Add, &other.exponent) }
    }

    fn plus(&self, other: &Self) -> Self {
        let size = |Self { significand, exponent }: &Self| {
            significand.is_zero().select(&exponent.with(Add, &exponent.constant(BELOW_ALL)), exponent)
        };
        let exponent = size(self).with(Maximum, &size(other));
        let aligned = |term: &Self| term.significand.with(Ldexp, &term.exponent.with(Sub, &exponent));
        Self { significand: aligned(self).with(Add, &aligned(other)), exponent }
    }

    fn normalised(&self) -> Self {
        let Self { significand, exponent } = Self::of(&self.significand);
        Self { significand, exponent: exponent.with(Add, &self.exponent) }
    }
}

/// A value with its mixed derivatives along every subset of some directions, by the subset's bits. `None` is absent.
#[derive(Clone)]
pub struct Jet(Vec<Option<Split>>);

impl Jet {
    /// `values`, each moving along all `directions`. It fails without room for a tree of products over them.
    pub fn along(values: &Var, directions: &[&Var]) -> Result<Self> {
        let levels = values.shape().count().ilog2() as usize + values.shape().len();
        heap::check_room(3_usize.saturating_pow(directions.len() as u32), 3 * levels * PRODUCT_BYTES)?;
        let mut derivatives = vec![None; 1 << directions.len()];
        derivatives[0] = Some(Split::of(values));
        for (bit, direction) in directions.iter().enumerate() {
            derivatives[1 << bit] = Some(Split::of(&direction.broadcast_to(*values.shape())));
        }
        Ok(Self(derivatives))
    }

    /// One that does not move, with an element for each row along `axes`.
    pub fn constant(&self, value: &Var, axes: Axes) -> Self {
        let value = Split::of(&value.broadcast_to(self.shape().replaced(axes, 1)));
        Self((0..self.0.len()).map(|subset| (subset == 0).then(|| value.clone())).collect())
    }

    pub fn one(&self, axes: Axes) -> Self {
        self.constant(&Var::number(1.0, DType::F64), axes)
    }

    pub fn shape(&self) -> &Dims {
        self.0[0].as_ref().expect("the value itself is there").significand.shape()
    }

    fn or_absent(&self, subset: usize) -> Split {
        self.0[subset].clone().unwrap_or_else(|| Split::absent(*self.shape()))
    }

    /// Along all the directions.
    pub fn mixed_derivative(&self) -> Var {
        self.or_absent(self.0.len() - 1).value()
    }

    /// By the product rule.
    pub fn times(&self, other: &Self) -> Self {
        let derivative = |subset: usize| {
            let shares = std::iter::successors(Some(subset), |share| Some(share.checked_sub(1)? & subset));
            let terms =
                shares.filter_map(|own| Some(self.0[own].as_ref()?.times(other.0[subset ^ own].as_ref()?)));
            let terms = terms.map(|term| if subset == 0 { term } else { term.zero_if_absent() });
            terms.reduce(|sum, term| sum.plus(&term)).as_ref().map(Split::normalised)
        };
        Self((0..self.0.len()).map(derivative).collect())
    }

    pub fn part(&self, axis: usize, start: i64, count: i64) -> Self {
        let part = |Split { significand, exponent }: &Split| Split {
            significand: significand.part(axis, start, count),
            exponent: exponent.part(axis, start, count),
        };
        Self(self.0.iter().map(|derivative| derivative.as_ref().map(part)).collect())
    }

    pub fn concat(&self, other: &Self, axis: usize) -> Self {
        let shape = self.shape().replaced(Axes::one(axis), self.shape()[axis] + other.shape()[axis]);
        let joined = |subset: usize| {
            self.0[subset].as_ref().or(other.0[subset].as_ref())?;
            let (first, second) = (self.or_absent(subset), other.or_absent(subset));
            Some(Split {
                significand: Var::concat(&[&first.significand, &second.significand], axis, shape),
                exponent: Var::concat(&[&first.exponent, &second.exponent], axis, shape),
            })
        };
        Self((0..self.0.len()).map(joined).collect())
    }

    pub fn followed_by_one(&self, axis: usize) -> Self {
        self.concat(&self.one(Axes::one(axis)), axis)
    }
}
