//! Steps that combine elements. Those that accumulate touch nothing past their extent. Those that fold
//! go from register to register, and may use the spare block of both.

use std::marker::PhantomData;

use super::isa::{Isa, Level};
use super::number::ComputeNumber;
use super::op::{BLOCK, Extent, StepCode, StepFn, StepOperand, block, cover, keep_loop, read, write};
use super::pattern::Pattern;
use crate::dtype::ComputeType;
use crate::graph::{Primitive, Reduction};

/// The elements of a vector, whatever the instruction set, so that all sets sum in one order.
const LANES: usize = 16;

/// A load of part of a vector that was stored across two lines would wait for the store to finish.
#[repr(align(64))]
struct Aligned<T>([T; LANES]);

trait Combine: 'static {
    fn identity<T: ComputeNumber>() -> T;
    fn combine<T: ComputeNumber>(a: T, b: T) -> T;

    #[inline(always)]
    fn blocks<T: ComputeNumber, const N: usize>(a: [T; N], b: [T; N]) -> [T; N] {
        block(
            #[inline(always)]
            |lane| Self::combine(a[lane], b[lane]),
        )
    }

    /// Combines each of `N` pairs of neighbours.
    #[inline(always)]
    fn pairs<T: ComputeNumber, const N: usize>(terms: &[T]) -> [T; N] {
        block(
            #[inline(always)]
            |pair| Self::combine(terms[2 * pair], terms[2 * pair + 1]),
        )
    }

    /// In the order in which the rows of a batch are halved together.
    #[inline(always)]
    fn lanes<T: ComputeNumber>(vector: [T; LANES]) -> T {
        let [a, b] = Self::pairs(&Self::pairs::<T, 4>(&Self::pairs::<T, 8>(&vector)));
        Self::combine(a, b)
    }
}

macro_rules! combiners {
    ($($name:ident: $identity:ident, $method:ident;)+) => {
        $(struct $name;

        impl Combine for $name {
            #[inline(always)]
            fn identity<T: ComputeNumber>() -> T {
                T::$identity
            }

            #[inline(always)]
            fn combine<T: ComputeNumber>(a: T, b: T) -> T {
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

/// The elements of one operand, or with `PRODUCT` their products with another's.
struct Summands<T, const PRODUCT: bool>(StepOperand, StepOperand, PhantomData<T>);

impl<T: ComputeNumber, const PRODUCT: bool> Summands<T, PRODUCT> {
    /// # Safety
    /// They must be readable.
    #[inline(always)]
    unsafe fn take<const N: usize>(&mut self) -> [T; N] {
        // SAFETY: the caller's elements are readable.
        let (a, b): ([T; N], [T; N]) =
            unsafe { (self.0.read(), if PRODUCT { self.1 } else { self.0 }.read()) };
        self.skip(N as isize);
        if !PRODUCT {
            return a;
        }
        block(
            #[inline(always)]
            |lane| a[lane].times(b[lane]),
        )
    }

    #[inline(always)]
    fn skip(&mut self, count: isize) {
        self.0.skip::<T>(count);
        if PRODUCT {
            self.1.skip::<T>(count);
        }
    }

    /// Combines the next `count` into one vector.
    ///
    /// The last few are read as a whole vector that starts `back` earlier. `is_last` says which they are.
    #[inline(always)]
    unsafe fn combined<C: Combine>(&mut self, count: usize, back: usize, is_last: &[T; LANES]) -> [T; LANES] {
        let [mut even, mut odd] = [[C::identity::<T>(); LANES]; 2];
        // SAFETY: the caller promises these vectors.
        unsafe {
            let mut pairs = count / (2 * LANES);
            if pairs >= 4 {
                // Two chains would each wait for their last result.
                let [mut third, mut fourth] = [even, odd];
                for _ in 0..pairs / 2 {
                    (even, odd) = (C::blocks(even, self.take()), C::blocks(odd, self.take()));
                    (third, fourth) = (C::blocks(third, self.take()), C::blocks(fourth, self.take()));
                }
                (even, odd, pairs) = (C::blocks(even, third), C::blocks(odd, fourth), pairs % 2);
            }
            for _ in 0..pairs {
                (even, odd) = (C::blocks(even, self.take()), C::blocks(odd, self.take()));
            }
            if count & LANES != 0 {
                even = C::blocks(even, self.take());
            }
            if !count.is_multiple_of(LANES) {
                self.skip(-(back as isize));
                let terms: [T; LANES] = self.take();
                self.skip((back + count % LANES) as isize - LANES as isize);
                odd = C::blocks(
                    odd,
                    block(
                        #[inline(always)]
                        |lane| {
                            std::hint::select_unpredictable(
                                is_last[lane] == T::ZERO,
                                C::identity(),
                                terms[lane],
                            )
                        },
                    ),
                );
            }
        }
        C::blocks(even, odd)
    }

    /// Combines the next `N` into the next `N` partial results. All must be valid.
    #[inline(always)]
    unsafe fn merge<C: Combine, Partial: ComputeNumber + From<T>, const N: usize>(
        &mut self,
        partials: &mut StepOperand,
    ) {
        // SAFETY: the addresses hold the elements that are merged.
        unsafe {
            let (old, terms) = (partials.read(), self.take::<N>());
            write::<Partial, N>(
                partials.address,
                0,
                C::blocks(
                    old,
                    block(
                        #[inline(always)]
                        |lane| terms[lane].into(),
                    ),
                ),
            );
        }
        partials.skip::<Partial>(N as isize);
    }
}

/// For each row of the pattern, combines as many consecutive terms into the one partial result there.
struct Totals<T, C, Partial, const PRODUCT: bool>(PhantomData<(T, C, Partial)>);

impl<T: ComputeNumber, C: Combine, Partial: ComputeNumber + From<T>, const PRODUCT: bool> StepCode
    for Totals<T, C, Partial, PRODUCT>
{
    #[inline(always)]
    unsafe fn run<I: Isa>(out: isize, [a, b, _]: [StepOperand; 3], extent: &Extent) {
        let (count, mut terms) = (extent.pattern.run(0).count, Summands::<T, PRODUCT>(a, b, PhantomData));
        // A row that is shorter than a vector lies in a register, and may be read past its end.
        let back = if count < LANES { 0 } else { LANES - count % LANES };
        let is_last = block(
            #[inline(always)]
            |lane| T::from_bool((lane as u32).wrapping_sub(back as u32) < (count % LANES) as u32),
        );
        let rows = extent.pattern.run(1);
        // A batch passes through memory, where it would wait for the stores that go around the caches.
        if rows.count == 1 {
            // SAFETY: the addresses cover `extent`, and the CPU has `I`.
            return unsafe {
                // In sight of the halving, the compiler would break the loop's vectors into pieces.
                let total =
                    C::lanes(std::hint::black_box(Aligned(terms.combined::<C>(count, back, &is_last))).0);
                write(out, 0, C::blocks(read(out, 0), [Partial::from(total)]));
            };
        }
        // Rows become a vector each, and those of a batch are then halved together.
        let mut batch = [[C::identity::<T>(); LANES]; LANES];
        let batch = batch.as_mut_ptr() as isize;
        extent.pattern.planes(
            #[inline(always)]
            // SAFETY: the addresses cover `extent`, the CPU has `I`, and the batch holds a vector for each of its rows.
            |_, offset| unsafe {
                for first in (0..rows.count).step_by(LANES) {
                    let len = LANES.min(rows.count - first);
                    for row in 0..len {
                        write(batch, row * LANES, terms.combined::<C>(count, back, &is_last));
                    }
                    for level in 1..=LANES.ilog2() {
                        for at in (0..(len * LANES) >> level).step_by(LANES) {
                            write(batch, at, Groups::<T, C, 2>::vector(batch, at));
                            keep_loop();
                        }
                    }
                    for row in 0..len {
                        let (to, [total]) =
                            (out + offset + (first + row) as isize * rows.stride, read::<T, 1>(batch, row));
                        write(to, 0, C::blocks(read(to, 0), [Partial::from(total)]));
                        keep_loop();
                    }
                }
            },
        );
    }
}

/// Combines each term into its partial result, where the pattern's rows are dense.
struct Merge<T, C, Partial, const PRODUCT: bool>(PhantomData<(T, C, Partial)>);

impl<T: ComputeNumber, C: Combine, Partial: ComputeNumber + From<T>, const PRODUCT: bool> StepCode
    for Merge<T, C, Partial, PRODUCT>
{
    #[inline(always)]
    unsafe fn run<I: Isa>(out: isize, [a, b, _]: [StepOperand; 3], extent: &Extent) {
        let (count, mut terms) = (extent.pattern.run(0).count, Summands::<T, PRODUCT>(a, b, PhantomData));
        extent.pattern.rows(
            #[inline(always)]
            // SAFETY: the addresses cover `extent`, and the CPU has `I`.
            |_, offset| unsafe {
                let row = &mut StepOperand::dense(out + offset);
                for _ in 0..count / BLOCK {
                    terms.merge::<C, Partial, BLOCK>(row);
                }
                for _ in 0..count % BLOCK / 8 {
                    terms.merge::<C, Partial, 8>(row);
                }
                for _ in 0..count % 8 {
                    terms.merge::<C, Partial, 1>(row);
                }
            },
        );
    }
}

/// Combines term `i` into element `i % BLOCK` of one block, which starts as the identity.
struct FoldToBlock<T, C>(PhantomData<(T, C)>);

impl<T: ComputeNumber, C: Combine> StepCode for FoldToBlock<T, C> {
    #[inline(always)]
    unsafe fn run<I: Isa>(out: isize, [mut terms, ..]: [StepOperand; 3], extent: &Extent) {
        let mut partials = [C::identity::<T>(); BLOCK];
        // SAFETY: the terms cover `extent`, the result holds a block, and the CPU has `I`.
        unsafe {
            for _ in 0..extent.len / BLOCK {
                // With the term first, the test for a NaN does not wait for the partial result.
                partials = C::blocks(terms.read(), partials);
                terms.skip::<T>(BLOCK as isize);
            }
            write(out, 0, partials);
            for at in 0..extent.len % BLOCK {
                write::<T, 1>(out, at, C::blocks(read(terms.address, at), read(out, at)));
            }
        }
    }
}

/// Fills a uniform register with the total of one block.
struct BlockTotal<T, C>(PhantomData<(T, C)>);

impl<T: ComputeNumber, C: Combine> BlockTotal<T, C> {
    #[inline(always)]
    fn halved<const HALF: usize>(terms: &[T]) -> [T; HALF] {
        block(
            #[inline(always)]
            |lane| C::combine(terms[lane], terms[HALF + lane]),
        )
    }
}

impl<T: ComputeNumber, C: Combine> StepCode for BlockTotal<T, C> {
    #[inline(always)]
    unsafe fn run<I: Isa>(out: isize, [from, ..]: [StepOperand; 3], _: &Extent) {
        // SAFETY: both addresses hold a block, and the CPU has `I`.
        unsafe {
            let eighths = Self::halved::<8>(&Self::halved::<16>(&from.read::<T, BLOCK>()));
            let [a, b] = Self::halved(&Self::halved::<4>(&eighths));
            write(out, 0, [C::combine(a, b); BLOCK]);
        }
    }
}

/// Sets partial results to the identity.
struct Clear<T, C>(PhantomData<(T, C)>);

impl<T: ComputeNumber, C: Combine> StepCode for Clear<T, C> {
    #[inline(always)]
    unsafe fn run<I: Isa>(out: isize, _: [StepOperand; 3], extent: &Extent) {
        // SAFETY: the addresses cover `extent`, and the CPU has `I`. There is at least a block.
        cover::<BLOCK>(
            extent.len,
            #[inline(always)]
            |at| unsafe { write(out, at, [C::identity::<T>(); BLOCK]) },
        );
    }
}

/// Combines each `GROUP` neighbours into one of `len` results.
struct Groups<T, C, const GROUP: usize>(PhantomData<(T, C)>);

impl<T: ComputeNumber, C: Combine, const GROUP: usize> Groups<T, C, GROUP> {
    /// The results from number `at`, whose groups must be readable.
    #[inline(always)]
    unsafe fn vector(from: isize, at: usize) -> [T; LANES] {
        // SAFETY: the caller's elements are readable.
        let groups: [[T; GROUP]; LANES] = unsafe { read(from, at) };
        let members = |member: usize| {
            block::<T, LANES>(
                #[inline(always)]
                |lane| groups[lane][member],
            )
        };
        let mut totals = members(0);
        for member in 1..GROUP {
            totals = C::blocks(totals, members(member));
        }
        totals
    }
}

impl<T: ComputeNumber, C: Combine, const GROUP: usize> StepCode for Groups<T, C, GROUP> {
    #[inline(always)]
    unsafe fn run<I: Isa>(out: isize, [from, ..]: [StepOperand; 3], extent: &Extent) {
        // SAFETY: the addresses cover `extent`, and the CPU has `I`.
        cover::<LANES>(
            extent.len,
            #[inline(always)]
            |at| unsafe { write(out, at, Self::vector(from.address, at)) },
        );
    }
}

/// Combines the middle axis of a dense `[outer, len, inner]`. The pattern holds the other two sizes.
struct Columns<T, C>(PhantomData<(T, C)>);

impl<T: ComputeNumber, C: Combine> Columns<T, C> {
    /// The rows that are combined one after another. Longer chains of additions lose too much.
    const CHAIN: usize = 64;

    /// The `N` columns from `at`, in `PLANES` planes from `plane`. Columns past a row's end spill into the next plane.
    #[inline(always)]
    unsafe fn combine<const N: usize, const PLANES: usize>(
        out: isize,
        from: isize,
        extent: &Extent,
        plane: usize,
        at: usize,
    ) {
        let inner = extent.pattern.run(0).count;
        let (plane_len, mut row) = (extent.len * inner, StepOperand::dense(from));
        row.skip::<T>((plane * plane_len + at) as isize);
        let mut totals = [[C::identity::<T>(); N]; PLANES];
        // SAFETY: `from` and `out` are valid for what `extent` describes, and do not overlap.
        unsafe {
            for first in (0..extent.len).step_by(Self::CHAIN) {
                let mut chains = [[C::identity::<T>(); N]; PLANES];
                for _ in first..extent.len.min(first + Self::CHAIN) {
                    for (number, chain) in chains.iter_mut().enumerate() {
                        *chain = C::blocks(*chain, read(row.address, number * plane_len));
                    }
                    row.skip::<T>(inner as isize);
                }
                for (totals, chain) in totals.iter_mut().zip(chains) {
                    *totals = C::blocks(*totals, chain);
                }
            }
            for (number, totals) in totals.into_iter().enumerate() {
                write(out, (plane + number) * inner + at, totals);
            }
        }
    }

    #[inline(always)]
    unsafe fn in_blocks_of<const N: usize>(out: isize, from: isize, extent: &Extent) {
        let (inner, outer) = (extent.pattern.run(0).count, extent.pattern.run(1).count);
        // SAFETY: `from` and `out` are valid for what `extent` describes, and do not overlap.
        unsafe {
            for plane in (0..outer / 4).map(|group| 4 * group) {
                cover::<N>(
                    inner,
                    #[inline(always)]
                    |at| Self::combine::<N, 4>(out, from, extent, plane, at),
                );
            }
            for plane in outer / 4 * 4..outer {
                cover::<N>(
                    inner,
                    #[inline(always)]
                    |at| Self::combine::<N, 1>(out, from, extent, plane, at),
                );
            }
        }
    }
}

impl<T: ComputeNumber, C: Combine> StepCode for Columns<T, C> {
    #[inline(always)]
    unsafe fn run<I: Isa>(out: isize, [from, ..]: [StepOperand; 3], extent: &Extent) {
        // SAFETY: the addresses cover `extent`, and the CPU has `I`.
        unsafe {
            match extent.pattern.run(0).count {
                ..=4 => Self::in_blocks_of::<4>(out, from.address, extent),
                _ => Self::in_blocks_of::<16>(out, from.address, extent),
            }
        }
    }
}

/// The steps of one reduction in one compute type.
#[derive(Clone, Copy)]
pub struct Reducer {
    pub level: Level,
    pub reduction: Reduction,
    pub compute_type: ComputeType,
}

/// The `StepFn` of `$work`, in which `$t` and `$c` stand for the reducer's compute type and combiner.
macro_rules! op {
    ($reducer:expr, |$t:ident, $c:ident| $work:ty) => {{
        fn op<$t: ComputeNumber, $c: Combine>(level: Level) -> StepFn {
            level.op::<$work>()
        }
        fn in_type<T: ComputeNumber>(reducer: Reducer) -> StepFn {
            match reducer.reduction {
                Reduction::Sum => op::<T, Sum>(reducer.level),
                Reduction::Max => op::<T, Max>(reducer.level),
                Reduction::Min => op::<T, Min>(reducer.level),
            }
        }
        match $reducer.compute_type {
            ComputeType::F32 => in_type::<f32>($reducer),
            ComputeType::F64 => in_type::<f64>($reducer),
            ComputeType::I64 => in_type::<i64>($reducer),
        }
    }};
}

/// Only sums of floats have products or a wider partial result.
macro_rules! accumulating_op {
    ($reducer:expr, $work:ident, $partial:expr, $product:expr) => {
        match ($reducer.compute_type, $partial, $product) {
            (ComputeType::F32, ComputeType::F64, false) => $reducer.level.op::<$work<f32, Sum, f64, false>>(),
            (ComputeType::F32, ComputeType::F64, true) => $reducer.level.op::<$work<f32, Sum, f64, true>>(),
            (ComputeType::F32, _, true) => $reducer.level.op::<$work<f32, Sum, f32, true>>(),
            (ComputeType::F64, _, true) => $reducer.level.op::<$work<f64, Sum, f64, true>>(),
            _ => op!($reducer, |T, C| $work<T, C, T, false>),
        }
    };
}

impl Reducer {
    /// Whether `rows` of `len` terms are best totalled one by one, rather than folded.
    pub fn totals_rows(rows: usize, len: usize) -> bool {
        rows == 1 || len > LANES
    }

    pub fn is_float_sum(reduction: Reduction, compute_type: ComputeType) -> bool {
        reduction == Reduction::Sum && compute_type != ComputeType::I64
    }

    /// The compute type for long chains of partial results.
    pub fn wide_type(self) -> ComputeType {
        if Self::is_float_sum(self.reduction, self.compute_type) {
            ComputeType::F64
        } else {
            self.compute_type
        }
    }

    /// What combines two terms.
    pub fn primitive(self) -> Primitive {
        match self.reduction {
            Reduction::Sum => Primitive::Add,
            Reduction::Max => Primitive::Maximum,
            Reduction::Min => Primitive::Minimum,
        }
    }

    pub fn in_type(self, compute_type: ComputeType) -> Self {
        Self { compute_type, ..self }
    }

    pub fn clear(self) -> StepFn {
        op!(self, |T, C| Clear<T, C>)
    }

    pub fn fold_to_block(self) -> StepFn {
        op!(self, |T, C| FoldToBlock<T, C>)
    }

    pub fn block_total(self) -> StepFn {
        op!(self, |T, C| BlockTotal<T, C>)
    }

    /// Combines dense terms into partial results of compute type `partial`, at `pattern`.
    pub fn accumulate(self, pattern: Pattern, partial: ComputeType, product: bool) -> (StepFn, Extent) {
        if pattern.run(0).stride == 0 && pattern.count() > 1 {
            return (accumulating_op!(self, Totals, partial, product), Extent::over(pattern));
        }
        let pattern = pattern.in_dense_rows(partial.dtype().size());
        (accumulating_op!(self, Merge, partial, product), Extent::over(pattern))
    }

    /// A step that combines a factor of the middle axis of a dense `[outer, middle, inner]`, and that factor.
    pub fn fold(self, outer: usize, middle: usize, inner: usize) -> ((StepFn, Extent), usize) {
        let fits =
            |group: usize| inner == 1 && middle.is_multiple_of(group) && outer * middle >= group * LANES;
        let group = [2, 3, 5, 7].into_iter().find(|&group| fits(group));
        if let Some(group) = group {
            let op = match group {
                2 => op!(self, |T, C| Groups<T, C, 2>),
                3 => op!(self, |T, C| Groups<T, C, 3>),
                5 => op!(self, |T, C| Groups<T, C, 5>),
                _ => op!(self, |T, C| Groups<T, C, 7>),
            };
            return ((op, Extent::flat(outer * middle / group)), group);
        }
        // Short rows leave lanes idle, so several are first taken as one.
        let joined =
            (12_usize.div_ceil(inner)..=middle / 4).find(|&rows| middle.is_multiple_of(rows)).unwrap_or(1);
        let extent =
            Extent { pattern: Pattern::of_sizes(inner * joined, outer), ..Extent::flat(middle / joined) };
        ((op!(self, |T, C| Columns<T, C>), extent), middle / joined)
    }
}
