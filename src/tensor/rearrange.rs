//! Ops that cut, join, move or mask elements.

use std::sync::Arc;

use super::{Context, Tensor};
use crate::autograd::{Padding, Var};
use crate::device::heap;
use crate::error::{Result, ensure, error};
use crate::graph::View;
use crate::shape::{self, Axes};

impl Tensor {
    pub fn concat(context: &Arc<Context>, parts: &[&Self], axis: i64) -> Result<Arc<Self>> {
        let first = parts.first().ok_or_else(|| error!(InvalidArgument, "there are no tensors to join"))?;
        let axis = first.axis(axis)?;
        let mut shape = first.shape().replaced(Axes::one(axis), 0);
        for part in parts {
            let fits = part.shape().replaced(Axes::one(axis), 0) == shape.replaced(Axes::one(axis), 0);
            ensure!(fits, Shape, "cannot join {first} and {part}: they may differ only on axis {axis}");
            shape[axis] = shape[axis].saturating_add(part.shape()[axis]);
        }
        let (shape, dtype) = (shape::checked(&shape)?, super::elementwise::promoted(parts));
        let vars =
            parts.iter().map(|part| part.operand(context, dtype, dtype)).collect::<Result<Vec<_>>>()?;
        Self::from_var(context, Var::concat(&vars.iter().collect::<Vec<_>>(), axis, shape))
    }

    pub fn stack(context: &Arc<Context>, parts: &[&Self], axis: i64) -> Result<Arc<Self>> {
        let layer = |part: &&Self| {
            ensure!(
                part.shape() == parts[0].shape(),
                Shape,
                "cannot stack {} and {part}: their shapes differ",
                parts[0]
            );
            part.unsqueeze(context, axis)
        };
        let layers = parts.iter().map(layer).collect::<Result<Vec<_>>>()?;
        Self::concat(context, &layers.iter().map(Arc::as_ref).collect::<Vec<_>>(), axis)
    }

    /// Views that take `sizes` positions of `axis` in turn.
    pub fn split(&self, context: &Arc<Context>, axis: i64, sizes: &[i64]) -> Result<Vec<Arc<Self>>> {
        let (length, mut end) = (self.shape()[self.axis(axis)?], 0);
        ensure!(
            sizes.iter().all(|&size| size >= 0),
            Shape,
            "cannot split {self} into a part of negative size"
        );
        let total = sizes.iter().copied().fold(0, i64::saturating_add);
        ensure!(
            total == length,
            Shape,
            "the sizes add up to {total}, but axis {axis} of {self} has size {length}"
        );
        heap::check_room(sizes.len(), Self::BOOKKEEPING_BYTES)?;
        let part = |&size: &i64| {
            end += size;
            self.slice(context, axis, end - size, end, 1)
        };
        sizes.iter().map(part).collect()
    }

    /// Its value with `values`, broadcast and cast, in place of the slice that `bounds` describe.
    pub fn slice_update(
        &self,
        context: &Arc<Context>,
        axis: i64,
        bounds: [i64; 3],
        values: &Self,
    ) -> Result<Arc<Self>> {
        let View::Slice { axis, start, count, step } = self.slice_view(axis, bounds)? else {
            unreachable!("it is a slice")
        };
        let shape = self.shape().replaced(Axes::one(axis), count);
        ensure!(
            shape::broadcasts_to(values.shape(), &shape),
            Shape,
            "{values} does not broadcast to the slice of {self}, which has shape {shape}"
        );
        let values = values.operand(context, self.dtype(), self.dtype())?.broadcast_to(shape);
        Self::from_var(context, self.var(context)?.with_slice(axis, start, step, &values))
    }

    /// `widths` are pairs of before and after, from the last axis on. Negative ones cut.
    pub fn pad(&self, context: &Arc<Context>, widths: &[i64], padding: Padding) -> Result<Arc<Self>> {
        let ((pairs, odd), rank) = (widths.as_chunks::<2>(), self.shape().len());
        ensure!(
            odd.is_empty() && pairs.len() <= rank,
            Shape,
            "there are {} widths, but {self} takes two for each of up to {rank} axes",
            widths.len()
        );
        let mut value = self.var(context)?.copy();
        for (axis, &pair) in (0..rank).rev().zip(pairs).filter(|(_, pair)| **pair != [0, 0]) {
            let (size, added) = (self.shape()[axis], pair.map(|width| width.max(0)));
            let remaining = size.saturating_add(pair[0].min(0)).saturating_add(pair[1].min(0));
            let widest = match padding {
                Padding::Reflect => (size - 1).max(0),
                Padding::Circular => remaining,
                Padding::Replicate if size == 0 => 0,
                _ => i64::MAX,
            };
            ensure!(remaining >= 0, Shape, "the widths {pair:?} cut more than axis {axis} of {self} has");
            ensure!(
                added.iter().all(|&width| width <= widest),
                Shape,
                "the widths {pair:?} are over {widest}, the most that this mode can add to axis {axis} of {self}"
            );
            shape::checked(
                &value.shape().replaced(Axes::one(axis), added.into_iter().fold(size, i64::saturating_add)),
            )?;
            let first = added[0] - pair[0];
            value = match padding {
                Padding::Circular => value.part(axis, first, remaining).padded(axis, added, padding),
                _ => value.padded(axis, added, padding).narrow(axis, first, size + pair[0] + pair[1]),
            };
        }
        Self::from_var(context, value)
    }

    /// No axes means all of them.
    pub fn flip(&self, context: &Arc<Context>, axes: &[i64]) -> Result<Arc<Self>> {
        let flipped = self.axes_or_all(axes)?.iter().fold(self.var(context)?, |value, axis| value.flip(axis));
        Self::from_var(context, flipped.copy())
    }

    pub fn roll(&self, context: &Arc<Context>, axis: i64, shift: i64) -> Result<Arc<Self>> {
        Self::from_var(context, self.var(context)?.roll(self.axis(axis)?, shift))
    }

    pub fn triangle(&self, context: &Arc<Context>, diagonal: i64, is_upper: bool) -> Result<Arc<Self>> {
        ensure!(self.shape().len() >= 2, Shape, "{self} has no triangle, which takes two axes");
        Self::from_var(context, self.var(context)?.triangle(diagonal, is_upper))
    }
}
