//! Recording loads and stores by index, running sums and sorting. Callers have checked shapes and types.
//!
//! Indices are i64 of the indexed value's rank, and broadcast along the other axes. A negative one
//! stands for no element: it reads the first, and stores nothing.

use std::sync::Arc;

use smallvec::smallvec;

use super::Primitive::{Add, Equal, Less, Maximum, Mul, Where};
use super::{Call, Node, Number, Op, Primitive, Reduction, View};
use crate::dtype::DType;
use crate::shape::{Axes, Dims, Layout};

/// A longer scan is one of pieces and one of their totals, which gives it threads and bounds its error.
const LONGEST_SCAN: i64 = 4096;
const SCAN_PIECE: i64 = 1024;

/// Where a sort's `count` elements follow its positions.
pub fn sorted_elements_offset(count: i64) -> usize {
    (count as usize * size_of::<i64>()).next_multiple_of(256)
}

fn integer(value: i64) -> Arc<Node> {
    Node::scalar(Number::Integer(value), DType::I64)
}

/// The order that puts `first` axes in front of the others, and the one that undoes it.
fn leading(first: Axes, rank: usize) -> (Dims, Dims) {
    let order: Dims = first.iter().chain((Axes::all(rank) - first).iter()).map(|axis| axis as i64).collect();
    (order, order.inverse_order())
}

impl Node {
    fn with(self: &Arc<Self>, primitive: Primitive, other: &Arc<Self>) -> Arc<Self> {
        Self::apply(primitive, &[self, other], self.dtype)
    }

    pub(super) fn reshaped(self: &Arc<Self>, shape: impl Into<Dims>) -> Arc<Self> {
        self.view(&View::Reshape(shape.into()))
    }

    /// Each position along `axis` of `shape`, with size 1 on the other axes.
    pub fn positions(shape: &Dims, axis: usize) -> Arc<Self> {
        Self::index(shape.replaced(Axes::all(shape.len()) - Axes::one(axis), 1))
    }

    /// Where the one index of each line along `axis` points. Positions that fit 32 bits compare faster.
    pub fn marks(shape: &Dims, axis: usize, indices: &Arc<Self>) -> Arc<Self> {
        let dtype = if shape[axis] <= i32::MAX.into() { DType::I32 } else { DType::I64 };
        Self::positions(shape, axis).cast(dtype).with(Equal, &indices.cast(dtype))
    }

    /// The elements at `indices` along `axis`, which is not empty unless they are.
    pub fn gather(self: &Arc<Self>, axis: usize, indices: &Arc<Self>) -> Arc<Self> {
        let (along, zero) = (Axes::one(axis), Number::Integer(0));
        let shape = self.shape.replaced(along, indices.shape[axis]);
        if shape.count() == 0 {
            return Self::full(zero, shape, self.dtype);
        }
        let casts: Vec<_> = std::iter::successors(self.as_cast(), |cast| cast.as_cast()).collect();
        if let Some((uncast, between)) = casts.split_last() {
            let picked = uncast.gather(axis, indices);
            return between.iter().rev().chain([self]).fold(picked, |picked, cast| picked.cast(cast.dtype));
        }
        if shape[axis] == 1 && !self.is_backed_by_memory() && self.dtype.is_float() {
            // A pick from each row rides in the kernel that computes the rows, which then need no memory.
            let lowest = Self::scalar(Number::Float(f64::NEG_INFINITY), self.dtype);
            let marks = Self::marks(&self.shape, axis, &indices.with(Maximum, &integer(0)));
            return Self::apply(Where, &[&marks, self, &lowest], self.dtype).reduce(
                Reduction::Max,
                along,
                shape,
            );
        }
        let (source, whole) = self.source();
        let first = whole.slice(axis, 0, 1, 1).broadcast_to(&shape);
        let inputs = smallvec![source, indices.with(Maximum, &integer(0))];
        Self::lazy(Op::Gather(Box::new((first, whole.strides[axis]))), inputs, shape, self.dtype)
    }

    /// `base`, or zeros of `shape`, with these values stored or added at `indices` along `axis`. They have
    /// that shape but for the axis. Of several that are stored in one place, the last wins.
    pub fn scatter(
        self: &Arc<Self>,
        base: Option<&Arc<Self>>,
        shape: Dims,
        axis: usize,
        indices: &Arc<Self>,
        adds: bool,
    ) -> Arc<Self> {
        let (dtype, rank) = (self.dtype, shape.len());
        let unchanged = base.cloned().unwrap_or_else(|| Self::full(Number::Integer(0), shape, dtype));
        if self.shape.count() == 0 {
            return unchanged;
        }
        if self.shape[axis] == 1 {
            let changed = base.filter(|_| adds).map_or_else(|| Arc::clone(self), |base| base.with(Add, self));
            return Self::apply(Where, &[&Self::marks(&shape, axis, indices), &changed, &unchanged], dtype);
        }
        // The axes along which the indices differ number the rows, and each row is moved whole.
        let keyed = indices.shape.axes_where(|size| size > 1).with(axis);
        let (order, back) = leading(keyed, rank);
        let rows = shape.replaced(Axes::all(rank) - keyed, 1);
        let first_rows = Self::index(rows).view(&View::Slice { axis, start: 0, count: 1, step: 1 });
        let keys = match keyed == Axes::one(axis) {
            true => Arc::clone(indices),
            false => {
                let keys = indices.with(Mul, &integer(rows.dense_strides()[axis])).with(Add, &first_rows);
                Self::apply(Where, &[&indices.with(Less, &integer(0)), indices, &keys], DType::I64)
            }
        };
        // If the axis is the last of those, each line's keys are above those of the line before.
        let length = if keyed.iter().last() == Some(axis) { keys.shape[axis] } else { keys.shape.count() };
        let lines = Dims::from([keys.shape.count() / length, length]);
        let (keys, mut positions) = keys.reshaped(lines).sort(1, false, length);
        if lines[0] > 1 {
            positions = positions.with(Add, &Self::positions(&lines, 0).with(Mul, &integer(length)));
        }
        let values = self.unwidened().filter(|_| adds).unwrap_or_else(|| Arc::clone(self));
        let mut inputs: super::node::Inputs = smallvec![keys, positions, values.view(&View::Permute(order))];
        inputs.extend(base.map(|base| base.view(&View::Permute(order))));
        let permuted = Layout::dense(shape).permute(&order).shape;
        let call = Call::Scatter { adds, is_sorted: true };
        Self::lazy(Op::Call(call), inputs, permuted, dtype).view(&View::Permute(back))
    }

    /// The running sums along `axis`, of f32, f64 or i64.
    pub fn cumsum(self: &Arc<Self>, axis: usize) -> Arc<Self> {
        let (outer, length) = (self.shape[..axis].iter().product::<i64>(), self.shape[axis]);
        if self.shape.count() == 0 || length == 1 {
            return Arc::clone(self);
        }
        let inner = self.shape.count() / outer / length;
        let lines = self.reshaped([outer, length, inner]);
        if length <= LONGEST_SCAN {
            let shape = lines.shape;
            return Self::lazy(Op::Call(Call::Scan), smallvec![lines], shape, self.dtype)
                .reshaped(self.shape);
        }
        let slice =
            |node: &Arc<Self>, axis, start, count| node.view(&View::Slice { axis, start, count, step: 1 });
        let padded = |node: Arc<Self>, start, length| {
            let shape = node.shape.replaced(Axes::one(1), length);
            let part = Layout::dense(shape).slice(1, start, node.shape[1], 1);
            if shape == node.shape { node } else { Self::concat_at(shape, node.dtype, [(node, part)]) }
        };
        let pieces = (length + SCAN_PIECE - 1) / SCAN_PIECE;
        let within =
            padded(lines, 0, pieces * SCAN_PIECE).reshaped([outer, pieces, SCAN_PIECE, inner]).cumsum(2);
        // If the totals were rounded to f32, sums of positive terms could fall from one piece to the next.
        let wide = if self.dtype.is_float() { DType::F64 } else { self.dtype };
        let totals = slice(&slice(&within, 2, SCAN_PIECE - 1, 1), 1, 0, pieces - 1).cast(wide).cumsum(1);
        let sums = within.cast(wide).with(Add, &padded(totals, 1, pieces)).cast(self.dtype);
        let sums = sums.reshaped([outer, pieces * SCAN_PIECE, inner]);
        slice(&sums, 1, 0, length).reshaped(self.shape)
    }

    /// The first `wanted` elements in order along `axis`, and the positions that they come from.
    pub fn sort(self: &Arc<Self>, axis: usize, descending: bool, wanted: i64) -> (Arc<Self>, Arc<Self>) {
        let (count, rank) = (self.shape.count(), self.shape.len());
        let shape = self.shape.replaced(Axes::one(axis), wanted);
        if shape.count() == 0 {
            return [self.dtype, DType::I64].map(|dtype| Self::full(Number::Integer(0), shape, dtype)).into();
        }
        let (order, back) = leading(Axes::all(rank) - Axes::one(axis), rank);
        let lines = self.view(&View::Permute(order));
        let offset = sorted_elements_offset(count);
        let bytes = [offset as i64 + count * self.dtype.size() as i64].into();
        let matrix = lines.reshaped([count / self.shape[axis], self.shape[axis]]);
        let both =
            Self::lazy(Op::Call(Call::Sort { descending, wanted }), smallvec![matrix], bytes, DType::U8);
        let output = |offset, dtype| {
            let all = both.output(offset, lines.shape, dtype).view(&View::Permute(back));
            let first = View::Slice { axis, start: 0, count: wanted, step: 1 };
            if shape == all.shape { all } else { all.view(&first).copy() }
        };
        (output(offset, self.dtype), output(0, DType::I64))
    }
}
