//! Combining the ranks' elements. Sources are taken in the order given, so the bits repeat.

mod gpu;
mod host;
mod keys;
mod stores;

pub use gpu::{GpuReducer, ReduceLaunch, borrow};
pub use host::{TILE, reduce_on_host, reduce_on_host_with, reduce_writing_ahead};
pub use keys::OrderKeys;
pub use stores::{Stores, WriteAhead};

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
    /// Whether the sources are the results of [`Fold::two_sums`], and not terms.
    pub is_of_two_sums: bool,
    pub from: DType,
    /// The same as `from`, or another float type.
    pub to: DType,
}

/// How a mean of f64 is taken again where its sum has overflowed.
#[derive(Clone, Copy)]
struct SecondTry {
    /// The sources from this one on are summed.
    first_source: usize,
    /// What each is multiplied by.
    factor: f64,
    divisor: f64,
}

impl Fold {
    /// The whole reduction over `ranks`.
    pub fn new(reduction: ReduceOp, dtype: DType, ranks: usize) -> Self {
        Self {
            reduction,
            ranks: if reduction == ReduceOp::Mean { ranks } else { 1 },
            scaled_down_by: 1,
            is_of_two_sums: false,
            from: dtype,
            to: dtype,
        }
    }

    pub fn conversion(from: DType, to: DType) -> Self {
        Self { to, ..Self::new(ReduceOp::Sum, from, 1) }
    }

    /// A pass over some of the ranks.
    #[inline]
    pub fn partial(self) -> Self {
        Self { ranks: 1, ..self }
    }

    /// Splits off a pass that scales the terms of a mean down, so that their sum cannot overflow.
    pub fn scaling_pass(&mut self) -> Self {
        self.scaled_down_by = self.ranks.next_power_of_two();
        Self { ranks: self.scaled_down_by, scaled_down_by: 1, ..*self }
    }

    /// For a mean of f64 in several passes, what the first one computes. The plain sum may overflow, and the other,
    /// which is scaled down, may round the smallest terms. So both are carried on, as sums.
    #[inline]
    pub fn two_sums(&self) -> Option<[Self; 2]> {
        let of = |reduction| Self::new(reduction, DType::F64, self.ranks.next_power_of_two());
        (self.reduction == ReduceOp::Mean && self.from == DType::F64)
            .then(|| [of(ReduceOp::Sum), of(ReduceOp::Mean)])
    }

    /// What gives this mean from its [`Fold::two_sums`].
    pub fn of_two_sums(self) -> Self {
        Self { is_of_two_sums: true, ..self }
    }

    /// How many of `sources` are combined at first.
    #[inline]
    fn terms(&self, sources: usize) -> usize {
        if self.is_of_two_sums { 1 } else { sources }
    }

    /// What the sum is divided by, unless that is 1.
    #[inline]
    fn divisor(&self) -> Option<f64> {
        (self.ranks != self.scaled_down_by).then(|| self.ranks as f64 / self.scaled_down_by as f64)
    }

    #[inline]
    fn second_try(&self, sources: usize) -> Option<SecondTry> {
        let divisor = self.divisor().filter(|_| self.from == DType::F64 && sources > 1)?;
        Some(if self.is_of_two_sums {
            SecondTry {
                first_source: 1,
                factor: 1.0,
                divisor: divisor / self.ranks.next_power_of_two() as f64,
            }
        } else {
            let factor = 1.0 / sources.next_power_of_two() as f64;
            SecondTry { first_source: 0, factor, divisor: divisor * factor }
        })
    }

    /// Whether it works in f64, as it must to round once. One f32 sum of two halves rounds as the exact one does.
    #[inline]
    pub fn is_wide(&self, sources: usize) -> bool {
        let sums_halves = self.from.is_half() && self.reduction == ReduceOp::Sum && sources > 2;
        sums_halves || self.reduction == ReduceOp::Mean || self.from == DType::F64 || self.to == DType::F64
    }
}
