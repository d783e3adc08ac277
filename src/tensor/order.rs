//! Ops that follow the order of one axis, or find it.

use std::sync::Arc;

use super::{Context, Tensor};
use crate::error::{Result, ensure};

impl Tensor {
    /// Integers and masks give i64.
    pub fn cumsum(&self, context: &Arc<Context>, axis: i64) -> Result<Arc<Self>> {
        let sums = self.var(context)?.widened().cumsum(self.axis(axis)?);
        Self::from_var(context, if self.dtype().is_float() { sums.cast(self.dtype()) } else { sums })
    }

    /// The first `count` elements in order along `axis`, or all, and the positions that they come from.
    pub fn sort(
        &self,
        context: &Arc<Context>,
        axis: i64,
        descending: bool,
        count: Option<i64>,
    ) -> Result<[Arc<Self>; 2]> {
        let index = self.axis(axis)?;
        let size = self.shape()[index];
        let count = count.unwrap_or(size);
        ensure!(
            (0..=size).contains(&count),
            Shape,
            "cannot take {count} elements along axis {axis} of {self}"
        );
        let (sorted, positions) = self.var(context)?.sort(index, descending, count);
        Ok([Self::from_var(context, sorted)?, Self::from_var(context, positions.into())?])
    }
}
