//! The gradient of each op with respect to one input, still at the shape that it was broadcast to.

use std::borrow::Cow;
use std::cell::RefCell;
use std::f64::consts::FRAC_2_SQRT_PI;
use std::ops::{Add, Div, Mul, Neg, Sub};

use smallvec::SmallVec;

use super::Var;
use super::layers::cross_entropy_gradient;
use super::rearrange::SliceUpdate;
use super::softmax::{log_softmax_gradient, logsumexp_gradient, softmax_gradient};
use super::tape::{Rule, Step};
use crate::dtype::DType;
use crate::error::Result;
use crate::graph::small_list::CollectSmall;
use crate::graph::{Class, GELU_TANH, NORMAL_PEAK, Primitive, Reduction, View, primitives};
use crate::shape::{Axes, Dims, Layout};

/// The values in the gradient expressions of one op.
struct GradientTerms<'a> {
    /// The operands, the output and its gradient.
    given: &'a [Cow<'a, Var>],
    made: RefCell<SmallVec<[Var; 4]>>,
    dtype: DType,
}

/// A value in the table's gradient column. It is `Copy`, so that a rule reads like its formula.
#[derive(Clone, Copy)]
struct Term<'a> {
    terms: &'a GradientTerms<'a>,
    number: usize,
}

impl GradientTerms<'_> {
    fn add(&self, value: Var) -> Term<'_> {
        let mut made = self.made.borrow_mut();
        made.push(value);
        Term { terms: self, number: self.given.len() + made.len() - 1 }
    }

    fn with_values<T>(&self, terms: &[Term], work: impl FnOnce(&[&Var]) -> T) -> T {
        let made = self.made.borrow();
        let value = |term: &Term| {
            self.given
                .get(term.number)
                .map_or_else(|| &made[term.number - self.given.len()], |given| &**given)
        };
        work(&terms.iter().map(value).gather::<[_; 3]>())
    }

    fn apply(&self, primitive: Primitive, operands: &[Term]) -> Term<'_> {
        self.add(
            self.with_values(operands, |values| {
                Var::apply(primitive, values, values[values.len() - 1].dtype())
            }),
        )
    }
}

trait IntoTerm<'a> {
    fn among(self, terms: &'a GradientTerms) -> Term<'a>;
}

impl<'a> IntoTerm<'a> for Term<'a> {
    fn among(self, _: &'a GradientTerms) -> Self {
        self
    }
}

impl<'a> IntoTerm<'a> for f64 {
    fn among(self, terms: &'a GradientTerms) -> Term<'a> {
        terms.add(Var::number(self, terms.dtype))
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident),+) => {$(
        impl<'a, R: IntoTerm<'a>> $operator<R> for Term<'a> {
            type Output = Self;
            fn $method(self, other: R) -> Self {
                self.with(Primitive::$operator, other)
            }
        }
    )+};
}
operators!(Add add, Sub sub, Mul mul, Div div);

impl Neg for Term<'_> {
    type Output = Self;
    fn neg(self) -> Self {
        self.map(Primitive::Neg)
    }
}

impl<'a> Term<'a> {
    fn map(self, primitive: Primitive) -> Self {
        self.terms.apply(primitive, &[self])
    }

    fn with(self, primitive: Primitive, other: impl IntoTerm<'a>) -> Self {
        self.terms.apply(primitive, &[self, other.among(self.terms)])
    }

    fn zeros(self) -> Self {
        let shape = self.terms.with_values(&[self], |values| *values[0].shape());
        self.terms.add(Var::number(0.0, self.terms.dtype).broadcast_to(shape))
    }

    fn equal(self, other: impl IntoTerm<'a>) -> Self {
        self.with(Primitive::Equal, other)
    }

    fn less(self, other: Self) -> Self {
        self.with(Primitive::Less, other)
    }

    fn at_most(self, other: impl IntoTerm<'a>) -> Self {
        self.with(Primitive::LessEqual, other)
    }

    fn at_least(self, other: impl IntoTerm<'a>) -> Self {
        other.among(self.terms).at_most(self)
    }

    fn select(self, yes: impl IntoTerm<'a>, no: impl IntoTerm<'a>) -> Self {
        self.terms.apply(Primitive::Where, &[self, yes.among(self.terms), no.among(self.terms)])
    }

    /// Nothing where the operand `lost`, and half at a `tie`.
    fn share_unless(self, lost: Self, tie: Self) -> Self {
        lost.select(0.0, tie.select(self * 0.5, self))
    }

    fn clamp(self, low: f64, high: f64) -> Self {
        self.terms.apply(Primitive::Clamp, &[self, low.among(self.terms), high.among(self.terms)])
    }

    /// `self / (self^2 + other^2)`, or 0 where both are 0. They are scaled so that their squares stay in range.
    fn over_squared_norm(self, other: Self) -> Self {
        let limit = if self.terms.dtype == DType::F64 { 1e300 } else { 1e36 };
        let larger = self.map(Primitive::Abs).with(Primitive::Maximum, other.map(Primitive::Abs));
        let bounded = larger.clamp(1.0 / limit, limit);
        let scale = self.terms.add(self.terms.with_values(&[bounded], |values| values[0].detached()));
        let (own, other) = (self / scale, other / scale);
        own / larger.equal(0.0).select(1.0, own * own + other * other) / scale
    }

    /// The second derivative. Past the clamp it is 0, and the square would overflow.
    fn gelu_curvature(self) -> Self {
        let x = self.clamp(-40.0, 40.0);
        let minus_square = -(x * x);
        (minus_square + 2.0) * NORMAL_PEAK * (minus_square * 0.5).map(Primitive::Exp)
    }

    /// As [`Term::gelu_curvature`].
    fn gelu_tanh_curvature(self) -> Self {
        let (x, [linear, cubic]) = (self.clamp(-30.0, 30.0), GELU_TANH);
        let curve = x * x * cubic;
        let (inner, slope) = (x * (curve + linear), curve * 3.0 + linear);
        let bend = x * slope * slope * (inner * 0.5).map(Primitive::Tanh);
        (slope * 2.0 + curve * 6.0 - bend) * inner.map(Primitive::SigmoidSlope)
    }
}

macro_rules! define_gradients {
    (($g:ident, $y:ident) $($name:ident($($operand:ident),+): $class:ident, $cuda:literal, $cpu:expr, [$($gradient:expr),*];)+) => {
        pub(super) fn has_gradient(primitive: Primitive) -> bool {
            match primitive {
                $(Primitive::$name => !stringify!($($gradient)*).is_empty()),+
            }
        }

        #[allow(unused_variables)]
        fn gradient<'a>(primitive: Primitive, operands: &[Term<'a>], $y: Term<'a>, $g: Term<'a>, input: usize) -> Term<'a> {
            use Primitive::*;
            match (primitive, operands) {
                $(($name, &[$($operand),+]) => {
                    let rules: &[&dyn Fn() -> Term<'a>] = &[$(&|| $gradient),*];
                    rules[input]()
                })+
                _ => unreachable!("a primitive has its arity"),
            }
        }
    };
}
primitives!(define_gradients);

fn widened(value: &Var, dtype: DType) -> Cow<'_, Var> {
    let widens = value.dtype() != dtype && value.dtype().is_float();
    if widens { Cow::Owned(value.cast(dtype)) } else { Cow::Borrowed(value) }
}

impl Step {
    /// The shape of the first input, which has a history.
    fn input_shape(&self) -> &Dims {
        &self.parents[0].as_ref().expect("its gradient is wanted").shape
    }

    /// Which elements of its input the output, of `shape`, is, if it only picks or casts them.
    pub(super) fn window(&self, shape: &Dims) -> Option<Layout> {
        match &self.rule {
            Rule::View(view) => view.of(&Layout::dense(*self.input_shape())),
            Rule::Pick(window) => Some(**window),
            Rule::Identity => (self.input_shape() == shape).then(|| Layout::dense(*shape)),
            _ => None,
        }
    }

    /// Whether its gradient, of `shape`, covers only a part of its input, and so is handed on as a piece.
    pub(super) fn picks_a_part(&self, shape: &Dims) -> bool {
        match self.rule {
            Rule::View(View::Slice { .. }) => shape != self.input_shape(),
            ref rule => matches!(rule, Rule::Pick(_)),
        }
    }

    /// What it is, if it is a slice update whose gradient is handed on in pieces.
    pub(super) fn contiguous_update(&self) -> Option<SliceUpdate> {
        if let Rule::Update(update) = self.rule { update.is_contiguous().then_some(update) } else { None }
    }

    /// The gradient of each `wanted` input, from `upstream`, which is that of the output.
    pub(super) fn gradients(&self, upstream: &Var, wanted: &[bool]) -> Result<SmallVec<[Option<Var>; 3]>> {
        let each = |rule: &mut dyn FnMut(usize) -> Var| {
            (0..wanted.len()).map(|input| wanted[input].then(|| rule(input))).gather()
        };
        let (first, output) = (|| &self.inputs[0], || self.output.as_ref().expect("the rule needs it"));
        Ok(match &self.rule {
            Rule::Identity | Rule::Checkpoint | Rule::Apply(Primitive::Add) => {
                each(&mut |_| upstream.clone())
            }
            Rule::Apply(Primitive::Sub | Primitive::Neg) => each(&mut |input| {
                if input + 1 == wanted.len() { upstream.map(Primitive::Neg) } else { upstream.clone() }
            }),
            &Rule::Apply(primitive) => {
                // Gradients of half types are computed in f32.
                let dtype = upstream.dtype();
                let widened = |value| widened(value, dtype);
                let mut given = self.inputs.iter().map(widened).gather::<[_; 5]>();
                // A result in a half type has lost bits, or all of them, that its derivative needs.
                given.push(if output().dtype() != dtype && primitive.class() == Class::Float {
                    let operands = given.iter().map(|operand| &**operand).gather::<[_; 3]>();
                    Cow::Owned(Var::apply(primitive, &operands, dtype))
                } else {
                    widened(output())
                });
                given.push(Cow::Borrowed(upstream));
                let terms = GradientTerms { given: &given, made: RefCell::default(), dtype };
                let all: [_; 5] = std::array::from_fn(|number| Term { terms: &terms, number });
                let (operands, rest) = all.split_at(self.inputs.len());
                each(&mut |input| {
                    let result = gradient(primitive, operands, rest[0], rest[1], input);
                    terms.with_values(&[result], |values| values[0].clone())
                })
            }
            &Rule::Power(exponent) => each(&mut |_| {
                let factor = Var::number(exponent, upstream.dtype());
                if exponent == 0.0 {
                    return factor.broadcast_to(*first().shape());
                }
                let lowered = first().cast(upstream.dtype()).power(exponent - 1.0);
                upstream.with(Primitive::Mul, &factor).with(Primitive::Mul, &lowered)
            }),
            Rule::Softplus => each(&mut |_| upstream.with(Primitive::Mul, &first().map(Primitive::Sigmoid))),
            &Rule::Reduce(reduction, axes) => each(&mut |_| {
                let kept = self.input_shape().replaced(axes, 1);
                if reduction == Reduction::Sum {
                    return upstream.reshape(kept).broadcast_to(*self.input_shape());
                }
                let winners = first().with(Primitive::Equal, &output().reshape(kept)).cast(upstream.dtype());
                upstream
                    .reshape(kept)
                    .with(Primitive::Div, &winners.sum_to(&kept))
                    .with(Primitive::Mul, &winners)
            }),
            &Rule::Softmax(axes) => each(&mut |_| softmax_gradient(output(), upstream, axes)),
            &Rule::LogSoftmax(axes) => each(&mut |_| log_softmax_gradient(output(), upstream, axes)),
            Rule::LogSumExp(axes, factors) => {
                each(&mut |_| logsumexp_gradient(first(), factors, upstream, *axes))
            }
            Rule::CrossEntropy(axes, kept) => {
                each(&mut |_| cross_entropy_gradient(first(), kept, upstream, *axes))
            }
            Rule::View(View::Permute(order)) => {
                each(&mut |_| upstream.view(View::Permute(order.inverse_order())))
            }
            // Only one that takes every element gets here, and it is its own reverse.
            &Rule::View(slice @ View::Slice { .. }) => each(&mut |_| upstream.view(slice)),
            Rule::View(_) => each(&mut |_| upstream.reshape(*self.input_shape())),
            Rule::Pick(_) => unreachable!("its gradient is a piece"),
            Rule::Update(update) => each(&mut |input| update.gradient(upstream, input)),
            Rule::Concat(layouts) => each(&mut |input| upstream.pick(&layouts[input])),
            Rule::Matmul => {
                let upstream = upstream.cast(first().dtype());
                each(&mut |input| {
                    let (own, other) = (&self.inputs[input], self.inputs[1 - input].transposed());
                    let [left, right] = if input == 0 { [&upstream, &other] } else { [&other, &upstream] };
                    // A gradient lies as its operand does, so that the two can be read side by side.
                    match own.node.is_transposed() {
                        true => right
                            .transposed()
                            .matmul_summed_to(&left.transposed(), own.transposed().shape())
                            .transposed(),
                        false => left.matmul_summed_to(right, own.shape()),
                    }
                })
            }
            Rule::Gather(axis, indices) => {
                each(&mut |_| upstream.scatter(None, *self.input_shape(), *axis, indices, true))
            }
            Rule::Scatter { axis, indices, adds } => each(&mut |input| {
                let values = upstream.shape().replaced(Axes::one(*axis), indices.shape[*axis]);
                let zeros = Var::number(0.0, upstream.dtype()).broadcast_to(values);
                match (input, adds) {
                    (0, _) => upstream.gather(*axis, indices),
                    (_, true) => upstream.clone(),
                    (_, false) => zeros.scatter(Some(upstream), *upstream.shape(), *axis, indices, false),
                }
            }),
            &Rule::Cumsum(axis) => each(&mut |_| upstream.flip(axis).cumsum(axis).flip(axis)),
            Rule::Custom(rule) => {
                rule.backward(&self.inputs, output(), &upstream.cast(output().dtype()), wanted)?.into()
            }
        })
    }
}
