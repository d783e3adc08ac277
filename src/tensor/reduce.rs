//! Ops over axes.

use std::sync::Arc;

use super::{Context, Tensor};
use crate::autograd::Var;
use crate::dtype::DType;
use crate::error::{Error, Result, ensure};
use crate::graph::Reduction;
use crate::shape::{self, Axes, Dims};

#[derive(Clone, Copy, PartialEq)]
pub enum AxisReduction {
    Sum,
    Mean,
    Extreme(Reduction),
    LogSumExp,
    Product,
    Variance { correction: f64 },
    Any,
    All,
}

impl Tensor {
    pub(super) fn axis(&self, axis: i64) -> Result<usize> {
        shape::axis(axis, self.shape().len()).map_err(|cause| Error::from(cause).context(self))
    }

    pub(super) fn axes(&self, axes: &[i64]) -> Result<Axes> {
        shape::axes(axes, self.shape().len()).map_err(|cause| Error::from(cause).context(self))
    }

    pub(super) fn axes_or_all(&self, axes: &[i64]) -> Result<Axes> {
        if axes.is_empty() { Ok(Axes::all(self.shape().len())) } else { self.axes(axes) }
    }

    fn reduced_shape(&self, axes: Axes, keep_axes: bool) -> Dims {
        if keep_axes { self.shape().replaced(axes, 1) } else { self.shape().without(axes) }
    }

    fn check_has_extreme(&self, axes: Axes) -> Result<()> {
        ensure!(
            axes.iter().all(|axis| self.shape()[axis] > 0),
            Shape,
            "{self} is empty along an axis, which then has no largest or smallest element"
        );
        Ok(())
    }

    fn float_var(&self, context: &Context) -> Result<Var> {
        Ok(self.var(context)?.cast(self.dtype().as_float()))
    }

    /// No axes means all of them.
    pub fn reduce(
        &self,
        context: &Arc<Context>,
        reducer: AxisReduction,
        axes: &[i64],
        keep_axes: bool,
    ) -> Result<Arc<Self>> {
        let axes = self.axes_or_all(axes)?;
        let shape = self.reduced_shape(axes, keep_axes);
        let result = match reducer {
            AxisReduction::Sum => self.var(context)?.sum(axes, shape),
            AxisReduction::Mean => self.var(context)?.mean(axes, shape),
            AxisReduction::LogSumExp => self.float_var(context)?.logsumexp(axes, shape),
            AxisReduction::Product => self.var(context)?.product(axes, shape),
            AxisReduction::Variance { correction } => {
                ensure!(correction.is_finite(), InvalidArgument, "the correction is {correction}");
                let exact = if self.dtype().is_float() { self.dtype() } else { DType::F64 };
                self.var(context)?.cast(exact).variance(axes, shape, correction).cast(self.dtype().as_float())
            }
            AxisReduction::Any => self.var(context)?.any(axes, shape),
            AxisReduction::All => self.var(context)?.is_zero().any(axes, shape).is_zero(),
            AxisReduction::Extreme(extreme) => {
                self.check_has_extreme(axes).and(self.var(context))?.reduce(extreme, axes, shape)
            }
        };
        Self::from_var(context, result)
    }

    pub fn softmax(&self, context: &Arc<Context>, axis: i64, logarithm: bool) -> Result<Arc<Self>> {
        let (axes, value) = (Axes::one(self.axis(axis)?), self.float_var(context)?);
        Self::from_var(context, if logarithm { value.log_softmax(axes) } else { value.softmax(axes) })
    }

    pub fn position_of(
        &self,
        context: &Arc<Context>,
        extreme: Reduction,
        axis: i64,
        keep_axis: bool,
    ) -> Result<Arc<Self>> {
        let axis = self.axis(axis)?;
        self.check_has_extreme(Axes::one(axis))?;
        Self::from_var(
            context,
            self.var(context)?.position_of(extreme, axis, self.reduced_shape(Axes::one(axis), keep_axis)),
        )
    }

    pub fn sum_to_shape(&self, context: &Arc<Context>, sizes: &[i64]) -> Result<Arc<Self>> {
        let shape = shape::checked(sizes)?;
        ensure!(
            shape::broadcasts_to(&shape, self.shape()),
            Shape,
            "shape {shape} does not broadcast to {self}"
        );
        let axes = shape.padded(self.shape().len(), 1).axes_where(|size| size == 1);
        Self::from_var(context, self.var(context)?.sum(axes, shape))
    }
}
