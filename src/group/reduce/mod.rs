//! Combining the ranks' elements. Sources are taken in the order given, so the bits repeat.

mod gpu;
mod host;
mod keys;
mod stores;

pub use gpu::{GpuReducer, ReduceLaunch, borrow};
pub use host::{reduce_on_host, reduce_on_host_with};
pub use keys::OrderKeys;
pub use stores::Stores;

use crate::dtype::DType;
use crate::error::{Result, ensure};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ReduceOp {
    Sum,
    Mean,
    Max,
    Min,
}

impl ReduceOp {
    pub const ALL: [Self; 4] = [Self::Sum, Self::Mean, Self::Max, Self::Min];

    pub fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Mean => "mean",
            Self::Max => "max",
            Self::Min => "min",
        }
    }

    #[inline]
    pub fn check(self, dtype: DType) -> Result<()> {
        ensure!(
            self != Self::Mean || dtype.is_float(),
            Shape,
            "a mean needs a float type, not {dtype}; sum instead"
        );
        ensure!(
            self != Self::Sum || dtype != DType::Bool,
            Shape,
            "bool has no sum; max is any, and min is all"
        );
        Ok(())
    }
}

/// One pass over some sources.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fold {
    pub reduction: ReduceOp,
    /// The ranks of a mean, and else 1.
    pub ranks: usize,
    /// What the sources have been divided by, to keep partial sums in range. A power of two.
    pub scaled_down_by: usize,
    pub from: DType,
    /// The same as `from`, or another float type.
    pub to: DType,
}

impl Fold {
    /// The whole reduction over `ranks`.
    pub fn new(reduction: ReduceOp, dtype: DType, ranks: usize) -> Self {
        Self {
            reduction,
            ranks: if reduction == ReduceOp::Mean { ranks } else { 1 },
            scaled_down_by: 1,
            from: dtype,
            to: dtype,
        }
    }

    pub fn conversion(from: DType, to: DType) -> Self {
        Self { to, ..Self::new(ReduceOp::Sum, from, 1) }
    }

    /// Splits off a pass over some of the ranks. Its result is divided by `headroom`, a power of two, if this is a mean.
    #[inline]
    pub fn partial(&mut self, headroom: usize) -> Self {
        let ranks = if self.reduction == ReduceOp::Mean { headroom } else { 1 };
        self.scaled_down_by *= ranks;
        Self { ranks, scaled_down_by: 1, ..*self }
    }

    /// What the sum is divided by, unless that is 1.
    #[inline]
    fn divisor(&self) -> Option<f64> {
        (self.ranks != self.scaled_down_by).then(|| self.ranks as f64 / self.scaled_down_by as f64)
    }

    /// Where a sum of f64 overflows before its division, it is taken again with terms that are this many times smaller.
    #[inline]
    fn headroom(&self, sources: usize) -> Option<f64> {
        (self.from == DType::F64 && sources > 1).then(|| sources.next_power_of_two() as f64)
    }

    /// Whether it works in f64, as it must to round once. One f32 sum of two halves rounds as the exact one does.
    #[inline]
    pub fn is_wide(&self, sources: usize) -> bool {
        let sums_halves = self.from.is_half() && self.reduction == ReduceOp::Sum && sources > 2;
        sums_halves || self.reduction == ReduceOp::Mean || self.from == DType::F64 || self.to == DType::F64
    }
}
