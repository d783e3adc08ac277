//! Steps that combine elements. Unlike elementwise steps, they touch nothing past their extent.

use std::marker::PhantomData;

use super::isa::{Isa, Level};
use super::lane::Number;
use super::op::{BLOCK, Extent, Op, Source, Work, block, cover, keep_loop, read, write};
use super::pattern::Pattern;
use crate::dtype::Lane;
use crate::graph::Reduction;

trait Combine: 'static {
    fn identity<T: Number>() -> T;
    fn combine<T: Number>(a: T, b: T) -> T;

    #[inline(always)]
    fn blocks<T: Number, const N: usize>(a: [T; N], b: [T; N]) -> [T; N] {
        block(
            #[inline(always)]
            |lane| Self::combine(a[lane], b[lane]),
        )
    }

    /// Combines a block's halves into one block of `HALF`.
    #[inline(always)]
    fn halves<T: Number, const N: usize, const HALF: usize>(a: [T; N]) -> [T; HALF] {
        block(
            #[inline(always)]
            |lane| Self::combine(a[lane], a[lane + HALF]),
        )
    }
}

macro_rules! combiners {
    ($($name:ident: $identity:ident, $method:ident;)+) => {
        $(struct $name;

        impl Combine for $name {
            #[inline(always)]
            fn identity<T: Number>() -> T {
                T::$identity
            }

            #[inline(always)]
            fn combine<T: Number>(a: T, b: T) -> T {
                a.$method(b)
            }
        })+
    };
}
combiners! {
    Sum: ZERO, plus;
    Max: LOWEST, maximum;
    Min: HIGHEST, minimum;
}

/// Elements of the first operand, or with `PRODUCT` their products with the second's.
///
/// # Safety
/// They must be readable.
#[inline(always)]
unsafe fn terms<T: Number, const N: usize, const PRODUCT: bool>(
    operands: [Source; 3],
    index: usize,
) -> [T; N] {
    // SAFETY: as the caller promises.
    unsafe {
        let a: [T; N] = operands[0].read(index);
        if !PRODUCT {
            return a;
        }
        let b: [T; N] = operands[1].read(index);
        block(
            #[inline(always)]
            |lane| a[lane].times(b[lane]),
        )
    }
}

/// Advances `at` towards `end` in whole blocks of `$width`.
macro_rules! in_blocks {
    ($at:ident, $end:expr, $width:expr, $body:expr) => {
        while $end - $at >= $width {
            $body;
            keep_loop();
            $at += $width;
        }
    };
}

/// Combines the terms from `at` to `end`.
///
/// # Safety
/// They must be readable.
#[inline(always)]
unsafe fn row_total<T: Number, C: Combine, const PRODUCT: bool>(
    operands: [Source; 3],
    mut at: usize,
    end: usize,
) -> T {
    // SAFETY: as the caller promises.
    unsafe {
        let mut wide = [C::identity::<T>(); BLOCK];
        in_blocks!(at, end, BLOCK, wide = C::blocks(wide, terms::<T, BLOCK, PRODUCT>(operands, at)));
        let mut narrow: [T; 8] = C::halves(C::halves::<T, BLOCK, 16>(wide));
        in_blocks!(at, end, 8, narrow = C::blocks(narrow, terms::<T, 8, PRODUCT>(operands, at)));
        let mut total: [T; 1] = C::halves(C::halves::<T, 4, 2>(C::halves(narrow)));
        in_blocks!(at, end, 1, total = C::blocks(total, terms::<T, 1, PRODUCT>(operands, at)));
        total[0]
    }
}

/// For each row of the pattern, combines as many consecutive terms into the one partial result there.
struct Totals<T, C, Partial, const PRODUCT: bool>(PhantomData<(T, C, Partial)>);

impl<T: Number, C: Combine, Partial: Number + From<T>, const PRODUCT: bool> Work
    for Totals<T, C, Partial, PRODUCT>
{
    #[inline(always)]
    unsafe fn run<I: Isa>(out: isize, operands: [Source; 3], extent: &Extent) {
        let count = extent.pattern.run(0).count;
        extent.pattern.rows(
            #[inline(always)]
            // SAFETY: as the caller promises.
            |index, offset| unsafe {
                let total = Partial::from(row_total::<T, C, PRODUCT>(operands, index, index + count));
                write(out + offset, 0, C::blocks(read(out + offset, 0), [total]));
            },
        );
    }
}

/// Combines each term into its partial result, where the pattern's rows are dense.
struct Merge<T, C, Partial, const PRODUCT: bool>(PhantomData<(T, C, Partial)>);

impl<T: Number, C: Combine, Partial: Number + From<T>, const PRODUCT: bool> Merge<T, C, Partial, PRODUCT> {
    #[inline(always)]
    unsafe fn block<const N: usize>(row: isize, at: usize, operands: [Source; 3], index: usize) {
        // SAFETY: as the caller of `run` promises.
        unsafe {
            let terms = terms::<T, N, PRODUCT>(operands, index + at);
            write::<Partial, N>(
                row,
                at,
                C::blocks(
                    read(row, at),
                    block(
                        #[inline(always)]
                        |lane| terms[lane].into(),
                    ),
                ),
            );
        }
    }
}

impl<T: Number, C: Combine, Partial: Number + From<T>, const PRODUCT: bool> Work
    for Merge<T, C, Partial, PRODUCT>
{
    #[inline(always)]
    unsafe fn run<I: Isa>(out: isize, operands: [Source; 3], extent: &Extent) {
        let count = extent.pattern.run(0).count;
        extent.pattern.rows(
            #[inline(always)]
            // SAFETY: as the caller promises.
            |index, offset| unsafe {
                let mut at = 0;
                in_blocks!(at, count, BLOCK, Self::block::<BLOCK>(out + offset, at, operands, index));
                in_blocks!(at, count, 8, Self::block::<8>(out + offset, at, operands, index));
                in_blocks!(at, count, 1, Self::block::<1>(out + offset, at, operands, index));
            },
        );
    }
}

/// Sets partial results to the identity.
struct Clear<T, C>(PhantomData<(T, C)>);

impl<T: Number, C: Combine> Work for Clear<T, C> {
    #[inline(always)]
    unsafe fn run<I: Isa>(out: isize, _: [Source; 3], extent: &Extent) {
        // SAFETY: as the caller promises, for at least a block.
        cover::<BLOCK>(
            extent.len,
            #[inline(always)]
            |at| unsafe { write(out, at, [C::identity::<T>(); BLOCK]) },
        );
    }
}

/// Combines each `GROUP` neighbours into one of `len` results.
struct Groups<T, C, const GROUP: usize>(PhantomData<(T, C)>);

impl<T: Number, C: Combine, const GROUP: usize> Work for Groups<T, C, GROUP> {
    #[inline(always)]
    unsafe fn run<I: Isa>(out: isize, [from, ..]: [Source; 3], extent: &Extent) {
        #[inline(always)]
        unsafe fn groups<T: Number, C: Combine, const GROUP: usize, const N: usize>(
            out: isize,
            from: isize,
            at: usize,
        ) {
            // SAFETY: as the caller of `run` promises.
            unsafe {
                let groups: [[T; GROUP]; N] = read(from, at);
                let mut totals: [T; N] = block(
                    #[inline(always)]
                    |lane| groups[lane][0],
                );
                #[allow(clippy::needless_range_loop)]
                for member in 1..GROUP {
                    totals = C::blocks(
                        totals,
                        block(
                            #[inline(always)]
                            |lane| groups[lane][member],
                        ),
                    );
                }
                write(out, at, totals);
            }
        }
        // SAFETY: as the caller promises.
        unsafe {
            match extent.len {
                16.. => cover::<16>(
                    extent.len,
                    #[inline(always)]
                    |at| groups::<T, C, GROUP, 16>(out, from.address, at),
                ),
                _ => cover::<1>(
                    extent.len,
                    #[inline(always)]
                    |at| groups::<T, C, GROUP, 1>(out, from.address, at),
                ),
            }
        }
    }
}

/// Combines the middle axis of a dense `[outer, len, inner]`. The pattern holds the other two sizes.
struct Columns<T, C>(PhantomData<(T, C)>);

impl<T: Number, C: Combine> Columns<T, C> {
    #[inline(always)]
    unsafe fn in_blocks_of<const N: usize>(out: isize, from: isize, extent: &Extent) {
        let (inner, outer) = (extent.pattern.run(0).count, extent.pattern.run(1).count);
        for plane in 0..outer {
            cover::<N>(
                inner,
                #[inline(always)]
                // SAFETY: as the caller of `run` promises, and rows are at least a block long.
                |at| unsafe {
                    let first = plane * extent.len * inner + at;
                    let mut totals: [T; N] = read(from, first);
                    for row in 1..extent.len {
                        totals = C::blocks(totals, read(from, first + row * inner));
                        keep_loop();
                    }
                    write(out, plane * inner + at, totals);
                },
            );
        }
    }
}

impl<T: Number, C: Combine> Work for Columns<T, C> {
    #[inline(always)]
    unsafe fn run<I: Isa>(out: isize, [from, ..]: [Source; 3], extent: &Extent) {
        // SAFETY: as the caller promises.
        unsafe {
            match extent.pattern.run(0).count {
                16.. => Self::in_blocks_of::<16>(out, from.address, extent),
                4.. => Self::in_blocks_of::<4>(out, from.address, extent),
                2.. => Self::in_blocks_of::<2>(out, from.address, extent),
                _ => Self::in_blocks_of::<1>(out, from.address, extent),
            }
        }
    }
}

/// The steps of one reduction in one lane.
#[derive(Clone, Copy)]
pub struct Reducer {
    pub level: Level,
    pub reduction: Reduction,
    pub lane: Lane,
}

/// The `Op` of `$work`, in which `$t` and `$c` stand for the reducer's lane and combiner.
macro_rules! op {
    ($reducer:expr, |$t:ident, $c:ident| $work:ty) => {{
        fn op<$t: Number, $c: Combine>(level: Level) -> Op {
            level.op::<$work>()
        }
        fn in_lane<T: Number>(reducer: Reducer) -> Op {
            match reducer.reduction {
                Reduction::Sum => op::<T, Sum>(reducer.level),
                Reduction::Max => op::<T, Max>(reducer.level),
                Reduction::Min => op::<T, Min>(reducer.level),
            }
        }
        match $reducer.lane {
            Lane::F32 => in_lane::<f32>($reducer),
            Lane::F64 => in_lane::<f64>($reducer),
            Lane::I64 => in_lane::<i64>($reducer),
        }
    }};
}

/// Only sums of floats have products or a wider partial result.
macro_rules! accumulating_op {
    ($reducer:expr, $work:ident, $partial:expr, $product:expr) => {
        match ($reducer.lane, $partial, $product) {
            (Lane::F32, Lane::F64, false) => $reducer.level.op::<$work<f32, Sum, f64, false>>(),
            (Lane::F32, Lane::F64, true) => $reducer.level.op::<$work<f32, Sum, f64, true>>(),
            (Lane::F32, _, true) => $reducer.level.op::<$work<f32, Sum, f32, true>>(),
            (Lane::F64, _, true) => $reducer.level.op::<$work<f64, Sum, f64, true>>(),
            _ => op!($reducer, |T, C| $work<T, C, T, false>),
        }
    };
}

impl Reducer {
    /// Rows this long are worth totalling one by one.
    pub const LONG_ROW: usize = 32;

    pub fn is_float_sum(self) -> bool {
        self.reduction == Reduction::Sum && self.lane != Lane::I64
    }

    /// The lane for long chains of partial results.
    pub fn wide_lane(self) -> Lane {
        if self.is_float_sum() { Lane::F64 } else { self.lane }
    }

    pub fn in_lane(self, lane: Lane) -> Self {
        Self { lane, ..self }
    }

    pub fn clear(self) -> Op {
        op!(self, |T, C| Clear<T, C>)
    }

    /// Combines dense terms into partial results of lane `partial`, at `pattern`.
    pub fn accumulate(self, pattern: Pattern, partial: Lane, product: bool) -> (Op, Extent) {
        if pattern.run(0).stride == 0 {
            return (accumulating_op!(self, Totals, partial, product), Extent::over(pattern));
        }
        let pattern = pattern.in_dense_rows(partial.dtype().size());
        (accumulating_op!(self, Merge, partial, product), Extent::over(pattern))
    }

    /// A step that combines a factor of the middle axis of a dense `[outer, middle, inner]`, and that factor.
    pub fn fold(self, outer: usize, middle: usize, inner: usize) -> (Op, Extent, usize) {
        let group = [2, 3, 5, 7].into_iter().find(|&group| inner == 1 && middle.is_multiple_of(group));
        if let Some(group) = group {
            let op = match group {
                2 => op!(self, |T, C| Groups<T, C, 2>),
                3 => op!(self, |T, C| Groups<T, C, 3>),
                5 => op!(self, |T, C| Groups<T, C, 5>),
                _ => op!(self, |T, C| Groups<T, C, 7>),
            };
            return (op, Extent::flat(outer * middle / group), group);
        }
        // Short rows leave lanes idle, so several are first taken as one.
        let joined =
            (16_usize.div_ceil(inner)..=middle / 2).find(|&rows| middle.is_multiple_of(rows)).unwrap_or(1);
        let extent =
            Extent { pattern: Pattern::of_sizes(inner * joined, outer), ..Extent::flat(middle / joined) };
        (op!(self, |T, C| Columns<T, C>), extent, middle / joined)
    }
}
