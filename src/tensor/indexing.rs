//! Ops that load or store by index: their checks of shapes and of the indices.

use std::sync::Arc;

use super::indices::IndexRange;
use super::{Context, Tensor};
use crate::autograd::Var;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::graph::{Node, Primitive, View};
use crate::shape::{self, Axes, Dims, Layout};

impl Tensor {
    /// Its elements as indices in `range`, under `shape`. Those in host memory are checked at once.
    pub(super) fn as_indices(
        &self,
        context: &Arc<Context>,
        range: &IndexRange,
        shape: Dims,
    ) -> Result<Arc<Node>> {
        let waits = self.device().gpu().is_none();
        Ok(self.checked_indices(context, range, waits)?.view(&View::Reshape(shape)))
    }

    /// `indices` as positions along `axis`, under `shape`.
    fn positions(
        &self,
        context: &Arc<Context>,
        axis: usize,
        indices: &Self,
        shape: Dims,
        wraps: bool,
    ) -> Result<Arc<Node>> {
        let of = &format_args!("axis {axis} of {self}");
        indices.as_indices(context, &IndexRange { size: self.shape()[axis], wraps, ignored: None, of }, shape)
    }

    /// The shape of `count` indices that stand for whole slices across `axis`.
    fn line(&self, axis: usize, count: i64) -> Dims {
        Dims::filled(self.shape().len(), 1).replaced(Axes::one(axis), count)
    }

    /// The positions `indices` of `axis`, whose place the axes of `indices` take.
    pub fn select(
        &self,
        context: &Arc<Context>,
        axis: i64,
        indices: &Self,
        wraps: bool,
    ) -> Result<Arc<Self>> {
        let axis = self.axis(axis)?;
        let shape =
            shape::checked(&[&self.shape()[..axis], indices.shape(), &self.shape()[axis + 1..]].concat())?;
        let positions =
            self.positions(context, axis, indices, self.line(axis, indices.shape().count()), wraps)?;
        Self::from_var(context, self.var(context)?.gather(axis, &positions).reshape(shape))
    }

    pub fn embedding(&self, context: &Arc<Context>, indices: &Self) -> Result<Arc<Self>> {
        ensure!(self.shape().len() == 2, Shape, "the table, {self}, is not a matrix");
        self.select(context, 0, indices, false)
    }

    /// Refuses `indices` of another rank, or that are larger than it on an axis other than those `excused`.
    fn check_covers(&self, indices: &Self, excused: Axes) -> Result<()> {
        let (own, theirs) = (self.shape(), indices.shape());
        ensure!(own.len() == theirs.len(), Shape, "the indices, {indices}, do not have the rank of {self}");
        (Axes::all(own.len()) - excused).iter().try_for_each(|axis| {
            ensure!(
                theirs[axis] <= own[axis],
                Shape,
                "the indices, {indices}, are longer than {self} on axis {axis}"
            );
            Ok(())
        })
    }

    /// The part that `indices` can reach along `axis`, and the positions there.
    fn reached(&self, context: &Arc<Context>, axis: usize, indices: &Self) -> Result<(Dims, Arc<Node>)> {
        self.check_covers(indices, Axes::one(axis))?;
        // Indices that are broadcast along an axis move whole slices, which takes far less sorting.
        let Layout { shape, strides, .. } = indices.layout();
        let repeats = strides.axes_where(|stride| stride == 0) & shape.axes_where(|size| size > 1);
        let mut distinct = None::<Arc<Self>>;
        for axis in (repeats - Axes::one(axis)).iter() {
            let first = View::Slice { axis, start: 0, count: 1, step: 1 };
            distinct = Some(distinct.as_deref().unwrap_or(indices).view(indices.context(), first)?);
        }
        let distinct = distinct.as_deref().unwrap_or(indices);
        let positions = self.positions(context, axis, distinct, *distinct.shape(), false)?;
        Ok((indices.shape().replaced(Axes::one(axis), self.shape()[axis]), positions))
    }

    pub fn gather(&self, context: &Arc<Context>, axis: i64, indices: &Self) -> Result<Arc<Self>> {
        let axis = self.axis(axis)?;
        let (reached, positions) = self.reached(context, axis, indices)?;
        Self::from_var(context, self.var(context)?.corner(&reached).gather(axis, &positions))
    }

    /// `values` take this tensor's type, and may be a single number.
    pub fn scatter(
        &self,
        context: &Arc<Context>,
        axis: i64,
        indices: &Self,
        values: &Self,
        adds: bool,
    ) -> Result<Arc<Self>> {
        let (axis, given) = (self.axis(axis)?, values.operand(context, self.dtype(), self.dtype())?);
        let given = if values.shape().is_empty() {
            given.broadcast_to(*indices.shape())
        } else {
            values.check_covers(indices, Axes::NONE)?;
            given.corner(indices.shape())
        };
        let ((reached, positions), whole) = (self.reached(context, axis, indices)?, self.var(context)?);
        Self::from_var(
            context,
            whole.with_corner(scattered(&whole.corner(&reached), axis, &positions, &given, adds)),
        )
    }

    pub fn index_add(
        &self,
        context: &Arc<Context>,
        axis: i64,
        indices: &Self,
        values: &Self,
    ) -> Result<Arc<Self>> {
        let (axis, count) = (self.axis(axis)?, indices.shape().count());
        ensure!(indices.shape().len() <= 1, Shape, "the indices, {indices}, are not a vector");
        let shape = self.shape().replaced(Axes::one(axis), count);
        ensure!(
            *values.shape() == shape,
            Shape,
            "{count} indices along axis {axis} of {self} need values of shape {shape}, not {values}"
        );
        let positions = self.positions(context, axis, indices, self.line(axis, count), false)?;
        let given = values.operand(context, self.dtype(), self.dtype())?;
        Self::from_var(context, scattered(&self.var(context)?, axis, &positions, &given, true))
    }

    pub fn one_hot(&self, context: &Arc<Context>, classes: i64) -> Result<Arc<Self>> {
        ensure!(classes > 0, InvalidArgument, "the number of classes, {classes}, is not positive");
        let (shape, last) = (shape::checked(&[self.shape(), &[classes][..]].concat())?, self.shape().len());
        let range =
            IndexRange { size: classes, wraps: false, ignored: None, of: &format_args!("{classes} classes") };
        let indices = Var::from(self.as_indices(context, &range, shape.replaced(Axes::one(last), 1))?);
        Self::from_var(
            context,
            indices.with(Primitive::Equal, &Node::positions(&shape, last).into()).cast(DType::I64),
        )
    }
}

fn scattered(base: &Var, axis: usize, positions: &Arc<Node>, values: &Var, adds: bool) -> Var {
    // A sum of bools may be over 1.
    let dtype = if adds && base.dtype() == DType::Bool { DType::I32 } else { base.dtype() };
    values
        .cast(dtype)
        .scatter(Some(&base.cast(dtype)), *base.shape(), axis, positions, adds)
        .cast(base.dtype())
}
