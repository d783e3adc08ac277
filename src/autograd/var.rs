//! Values with histories, and the ops that have a gradient rule of their own.
//!
//! Callers have checked shapes and types. An op is recorded when an input has a history.

use std::sync::Arc;

use super::tape::{History, Rule, Step};
use super::{CustomRule, Tape};
use crate::dtype::DType;
use crate::graph::small_list::CollectSmall;
use crate::graph::{Node, Number, Primitive, Reduction, View};
use crate::shape::{self, Axes, Dims, Layout};

#[derive(Clone)]
pub struct Var {
    pub node: Arc<Node>,
    pub tape: Option<Arc<Tape>>,
}

impl From<Arc<Node>> for Var {
    fn from(node: Arc<Node>) -> Self {
        Self { node, tape: None }
    }
}

impl Var {
    #[inline]
    pub(super) fn made(node: Arc<Node>, rule: Rule, inputs: &[&Self]) -> Self {
        let mut tapes = inputs.iter().filter_map(|input| input.tape.as_ref());
        let tape = tapes.next().filter(|_| node.dtype.is_float()).map(|first| {
            // Nothing is kept for a backward pass that can only fail.
            if first.is_cut() && tapes.all(|tape| tape.is_cut()) {
                return Tape::cut();
            }
            let (needs_inputs, needs_output) = rule.needs();
            let step = Step {
                rule,
                inputs: if needs_inputs { inputs } else { &[] }.iter().map(|input| input.detached()).gather(),
                output: needs_output.then(|| Arc::clone(&node).into()),
                parents: inputs.iter().map(|input| input.tape.clone()).gather(),
            };
            Tape::new(node.shape, node.dtype, History::Step(Arc::new(step)))
        });
        Self { node, tape }
    }

    pub fn shape(&self) -> &Dims {
        &self.node.shape
    }

    pub fn dtype(&self) -> DType {
        self.node.dtype
    }

    pub fn detached(&self) -> Self {
        Arc::clone(&self.node).into()
    }

    pub fn number(value: f64, dtype: DType) -> Self {
        Node::scalar(Number::Float(value), dtype).into()
    }

    /// The operand that is [`Primitive::tail`] may be left out.
    pub fn apply(primitive: Primitive, operands: &[&Self], dtype: DType) -> Self {
        if let (Some(tail), &[operand]) = (primitive.tail(), operands) {
            let tail = Node::apply(tail, &[&operand.node], dtype.accumulator());
            return Self::apply(primitive, &[operand, &tail.into()], dtype);
        }
        let nodes: smallvec::SmallVec<[_; 3]> = operands.iter().map(|operand| &operand.node).gather();
        let node = Node::apply(primitive, &nodes, dtype);
        if let (Primitive::Mul, [left, right]) = (primitive, operands)
            && left
                .tape
                .as_ref()
                .zip(right.tape.as_ref())
                .is_some_and(|(left, right)| Arc::ptr_eq(left, right))
            && Arc::ptr_eq(&left.node, &right.node)
        {
            // One gradient of a square takes fewer operations than the sum of two.
            Self::made(node, Rule::Power(2.0), &[left])
        } else if super::rules::has_gradient(primitive) {
            Self::made(node, Rule::Apply(primitive), operands)
        } else {
            node.into()
        }
    }

    /// `primitive` on this value and `others`, all of one type.
    pub fn with(&self, primitive: Primitive, other: &Self) -> Self {
        Self::apply(primitive, &[self, other], self.dtype())
    }

    pub fn map(&self, primitive: Primitive) -> Self {
        Self::apply(primitive, &[self], self.dtype())
    }

    /// `yes` where this mask is set, else `no`.
    pub fn select(&self, yes: &Self, no: &Self) -> Self {
        Self::apply(Primitive::Where, &[self, yes, no], yes.dtype())
    }

    /// The usual exponents need no `pow`, which is slower and less exact.
    pub fn power(&self, exponent: f64) -> Self {
        use Primitive::{Div, Mul, Pow, Rsqrt, Sqrt};
        let base = self.detached().cast(self.dtype().accumulator());
        let number = |value| Self::number(value, self.dtype().accumulator());
        let power = match exponent {
            1.0 => base,
            2.0 => base.with(Mul, &base),
            3.0 => base.with(Mul, &base).with(Mul, &base),
            0.5 => base.map(Sqrt),
            -0.5 => base.map(Rsqrt),
            -1.0 => number(1.0).with(Div, &base),
            -2.0 => number(1.0).with(Div, &base.with(Mul, &base)),
            _ => base.with(Pow, &number(exponent)),
        };
        Self::made(power.node.cast(self.dtype()), Rule::Power(exponent), &[self])
    }

    /// Its derivative is a sigmoid. That of its formula would cancel in the third derivative near 0.
    pub fn softplus(&self) -> Self {
        use Primitive::{Abs, Add, Exp, Log1p, Neg, Relu};
        let wide = self.widened();
        let value = wide.detached();
        let result = value.map(Relu).with(Add, &value.map(Abs).map(Neg).map(Exp).map(Log1p));
        Self::made(result.node, Rule::Softplus, &[&wide]).cast(self.dtype())
    }

    pub fn cast(&self, dtype: DType) -> Self {
        if dtype == self.dtype() {
            self.clone()
        } else {
            Self::made(self.node.cast(dtype), Rule::Identity, &[self])
        }
    }

    /// [`Var::cast`] that spares a count where the type stays.
    pub fn into_dtype(self, dtype: DType) -> Self {
        if dtype == self.dtype() { self } else { self.cast(dtype) }
    }

    pub fn copy(&self) -> Self {
        Self::made(self.node.copy(), Rule::Identity, &[self])
    }

    pub fn reduce(&self, reduction: Reduction, axes: Axes, shape: Dims) -> Self {
        Self::made(self.node.reduce(reduction, axes, shape), Rule::Reduce(reduction, axes), &[self])
    }

    /// Undoes the broadcast of `shape` to this value's.
    pub fn sum_to(&self, shape: &Dims) -> Self {
        if shape == self.shape() {
            return self.clone();
        }
        let axes = shape.padded(self.shape().len(), 1).axes_where(|size| size == 1);
        self.reduce(Reduction::Sum, axes, *shape)
    }

    pub fn view(&self, view: View) -> Self {
        Self::made(self.node.view(&view), view.into(), &[self])
    }

    pub fn reshape(&self, shape: Dims) -> Self {
        if shape == *self.shape() { self.clone() } else { self.view(View::Reshape(shape)) }
    }

    pub fn broadcast_to(&self, shape: Dims) -> Self {
        if shape == *self.shape() { self.clone() } else { self.view(View::Broadcast(shape)) }
    }

    pub fn swap_axes(&self, first: usize, second: usize) -> Self {
        let mut order: Dims = (0..self.shape().len() as i64).collect();
        order.swap(first, second);
        if first == second { self.clone() } else { self.view(View::Permute(order)) }
    }

    /// With the last two axes swapped.
    pub fn transposed(&self) -> Self {
        self.swap_axes(self.shape().len() - 2, self.shape().len() - 1)
    }

    /// `count` positions of `axis`, from `start` on.
    pub fn part(&self, axis: usize, start: i64, count: i64) -> Self {
        if count == self.shape()[axis] {
            self.clone()
        } else {
            self.view(View::Slice { axis, start, count, step: 1 })
        }
    }

    /// The same value in another node.
    pub fn relocated(&self, node: Arc<Node>) -> Self {
        if Arc::ptr_eq(&node, &self.node) { self.clone() } else { Self::made(node, Rule::Identity, &[self]) }
    }

    pub(super) fn pick(&self, window: &Layout) -> Self {
        Self::made(self.node.pick(window), Rule::Pick(Box::new(*window)), &[self])
    }

    /// Zeros of `shape`, with each of `parts` added at its layout.
    pub fn concat_at(shape: Dims, parts: &[&Self], layouts: Arc<[Layout]>) -> Self {
        let placed = parts.iter().map(|part| Arc::clone(&part.node)).zip(layouts.iter().copied());
        Self::made(Node::concat_at(shape, parts[0].dtype(), placed), Rule::Concat(layouts), parts)
    }

    pub fn concat(parts: &[&Self], axis: usize, shape: Dims) -> Self {
        let mut end = 0;
        let layouts = parts.iter().map(|part| {
            let (start, count) = (end, part.shape()[axis]);
            end += count;
            Layout::dense(shape).slice(axis, start, count, 1)
        });
        Self::concat_at(shape, parts, layouts.collect())
    }

    /// With zeros after it, on each axis where `shape` is longer.
    pub fn padded_to(&self, shape: &Dims) -> Self {
        (0..shape.len()).filter(|&axis| shape[axis] > self.shape()[axis]).fold(self.clone(), |value, axis| {
            let along = |size| value.shape().replaced(Axes::one(axis), size);
            let zeros = value.constant(0.0).broadcast_to(along(shape[axis] - value.shape()[axis]));
            Self::concat(&[&value, &zeros], axis, along(shape[axis]))
        })
    }

    /// Both have rank 2 or more, and batch axes that broadcast.
    pub fn matmul(&self, right: &Self) -> Self {
        self.matmul_into(right, self.dtype())
    }

    /// [`Var::matmul`] with a result in `dtype`, as [`Node::matmul`] allows.
    pub fn matmul_into(&self, right: &Self, dtype: DType) -> Self {
        // A product with fewer columns leaves most of a vector idle, which costs more than a transposition.
        const NARROW: i64 = 32;
        let split = |side: &Self| {
            let (batch, matrix) = side.shape().split_at(side.shape().len() - 2);
            (batch.iter().copied().collect::<Dims>(), [matrix[0], matrix[1]])
        };
        let ((left_batch, [m, k]), (right_batch, [_, n])) = (split(self), split(right));
        let batch = shape::broadcast(&left_batch, &right_batch).expect("checked by the caller");
        let batched = |matrix: [i64; 2]| batch.iter().copied().chain(matrix).collect();
        if right_batch.count() == 1 && !batch.is_empty() {
            // One tall product, whose gradient also sums over the batch by itself.
            return self
                .reshape([batch.count() * m, k].into())
                .matmul_into(&right.reshape([k, n].into()), dtype)
                .reshape(batched([m, n]));
        }
        if left_batch.count() == 1 && batch.count() > 1 && n < m.min(NARROW) {
            return right.transposed().matmul_into(&self.transposed(), dtype).transposed();
        }
        let spread = |side: &Self, matrix| side.node.view(&View::Broadcast(batched(matrix)));
        Self::made(spread(self, [m, k]).matmul(&spread(right, [k, n]), dtype), Rule::Matmul, &[self, right])
    }

    /// The product with `right`, summed down to `shape`. The batch axes that it lacks join the inner
    /// axis, so that no product is ever held for each of their positions.
    pub(super) fn matmul_summed_to(&self, right: &Self, shape: &Dims) -> Self {
        let rank = self.shape().len().max(right.shape().len());
        let (mut batch, outer) = (self.shape().padded(rank, 1), Axes::all(rank - 2));
        batch = batch.replaced(Axes::all(rank) - outer, 1);
        batch.widen(&right.shape().padded(rank, 1).replaced(Axes::all(rank) - outer, 1));
        let summed = shape.padded(rank, 1).axes_where(|size| size == 1) & batch.axes_where(|size| size != 1);
        if summed.is_empty() {
            return self.matmul(right).reshape(*shape);
        }
        // As [kept batch axes, own axis, summed axes and inner axis].
        let folded = |side: &Self, own: usize, inner: usize| {
            let padded = side.shape().padded(rank, 1);
            let spread: Dims = (0..rank)
                .map(|axis| if summed.contains(axis) { batch[axis] } else { padded[axis] })
                .collect();
            let order = (outer - summed).with(own).iter().chain(summed.iter()).chain([inner]);
            let moved =
                side.broadcast_to(spread).view(View::Permute(order.map(|axis| axis as i64).collect()));
            let (kept, merged) = moved.shape().split_at((outer - summed).iter().count() + 1);
            moved.reshape(kept.iter().copied().chain([merged.iter().product()]).collect())
        };
        let (left, right) = (folded(self, rank - 2, rank - 1), folded(right, rank - 1, rank - 2));
        left.matmul(&right.transposed()).reshape(*shape)
    }

    /// `output`, as made from `inputs` by an op whose gradient is `rule`.
    pub fn custom(output: Arc<Node>, inputs: &[&Self], rule: Arc<dyn CustomRule>) -> Self {
        Self::made(output, Rule::Custom(rule), inputs)
    }
}
