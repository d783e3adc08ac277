//! Reduction in host memory, a tile at a time, in loops that the compiler turns into SIMD.

use std::mem::MaybeUninit;

use half::{bf16, f16};

use super::stores::{Stores, WriteAhead, stream_lines};
use super::{Fold, ReduceOp, SecondTry};
use crate::dtype::{DType, RoundToOdd};
use crate::group::buffer::Bytes;
use crate::sync::cache::LINE;

/// Short, so that the sources are streamed side by side.
pub const TILE: usize = 128;

/// A type in which elements are combined.
trait ComputeElement: Copy {
    fn plus(self, other: Self) -> Self;
    fn maximum(self, other: Self) -> Self;
    fn minimum(self, other: Self) -> Self;
}

macro_rules! compute_elements {
    (floats $($float:ty),+; integers $($integer:ty),+) => {
        $(impl ComputeElement for $float {
            #[inline(always)]
            fn plus(self, other: Self) -> Self { self + other }
            #[inline(always)]
            fn maximum(self, other: Self) -> Self { if self.is_nan() | (self > other) { self } else { other } }
            #[inline(always)]
            fn minimum(self, other: Self) -> Self { if self.is_nan() | (self < other) { self } else { other } }
        })+
        $(impl ComputeElement for $integer {
            #[inline(always)]
            fn plus(self, other: Self) -> Self { self.wrapping_add(other) }
            #[inline(always)]
            fn maximum(self, other: Self) -> Self { self.max(other) }
            #[inline(always)]
            fn minimum(self, other: Self) -> Self { self.min(other) }
        })+
    };
}
compute_elements!(floats f32, f64; integers u8, i32, i64);

/// A type in memory.
trait StoredType<L>: Copy {
    fn widen(self) -> L;
    fn narrow(value: L) -> Self;
}

impl<L: ComputeElement> StoredType<L> for L {
    #[inline(always)]
    fn widen(self) -> L {
        self
    }

    #[inline(always)]
    fn narrow(value: L) -> Self {
        value
    }
}

/// Any byte but 0 is true.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct BoolByte(u8);

macro_rules! elements {
    ($($element:ty: $compute:ty, $widen:expr, $narrow:expr;)+) => {
        $(impl StoredType<$compute> for $element {
            #[inline(always)]
            fn widen(self) -> $compute { $widen(self) }
            #[inline(always)]
            fn narrow(value: $compute) -> Self { $narrow(value) }
        })+
    };
}
elements! {
    f16: f32, f16::to_f32_const, f16::from_f32_const;
    bf16: f32, bf16::to_f32_const, bf16::from_f32_const;
    f16: f64, |half: f16| half.to_f32_const().into(), |wide: f64| f16::from_f32_const(wide.round_to_odd() as f32);
    bf16: f64, |half: bf16| half.to_f32_const().into(), |wide: f64| bf16::from_f32_const(wide.round_to_odd() as f32);
    f32: f64, f64::from, |wide| wide as f32;
    BoolByte: u8, |flag: BoolByte| u8::from(flag.0 != 0), BoolByte;
}

/// # Safety
/// `bytes` is aligned host memory that holds the elements up to `start + len`, and is not written meanwhile.
#[inline(always)]
unsafe fn elements<'a, E>(bytes: &Bytes, start: usize, len: usize) -> &'a [E] {
    // SAFETY: `bytes` holds these aligned elements, and nothing writes them meanwhile.
    unsafe { std::slice::from_raw_parts((bytes.address() as *const E).add(start), len) }
}

/// # Safety
/// `target` is aligned, has room for the tile, and lies apart from it.
#[inline(always)]
unsafe fn store<L: Copy, T: StoredType<L>>(tile: &[L], target: *mut T) {
    // SAFETY: the caller's promise is passed on.
    let target = unsafe { std::slice::from_raw_parts_mut(target, tile.len()) };
    for (element, value) in target.iter_mut().zip(tile) {
        *element = T::narrow(*value);
    }
}

struct FoldPass<'a> {
    sources: &'a [Bytes],
    target: Bytes,
    count: usize,
    stores: Stores,
    write_ahead: Option<WriteAhead<'a>>,
}

impl FoldPass<'_> {
    /// The target may be one of the sources: a tile is read whole before it is written.
    #[inline(always)]
    fn tile<L: ComputeElement, F: StoredType<L>, T: StoredType<L>>(
        &self,
        start: usize,
        len: usize,
        combine: impl Fn(L, L) -> L,
        finish: impl Fn(usize, &mut [L]),
    ) {
        let mut tile = [MaybeUninit::<L>::uninit(); TILE];
        let tile = &mut tile[..len];
        // SAFETY: `reduce_on_host` checked the lengths and the alignment, and the first loop fills the tile.
        unsafe {
            let source = |bytes| elements::<F>(bytes, start, len);
            let rest = match self.sources {
                [first, second, rest @ ..] => {
                    for ((value, first), second) in tile.iter_mut().zip(source(first)).zip(source(second)) {
                        value.write(combine(first.widen(), second.widen()));
                    }
                    rest
                }
                only => {
                    for (value, element) in tile.iter_mut().zip(source(&only[0])) {
                        value.write(element.widen());
                    }
                    &[]
                }
            };
            let tile = std::slice::from_raw_parts_mut(tile.as_mut_ptr().cast::<L>(), len);
            for bytes in rest {
                for (value, element) in tile.iter_mut().zip(source(bytes)) {
                    *value = combine(*value, element.widen());
                }
            }
            finish(start, tile);
            let target = (self.target.address() as *mut T).add(start);
            if self.stores == Stores::NonTemporal && len == TILE {
                let narrow: [T; TILE] = std::array::from_fn(|at| T::narrow(tile[at]));
                return stream_lines(narrow.as_ptr().cast(), target.cast(), size_of_val(&narrow));
            }
            match self.write_ahead {
                Some(write_ahead) if len > 0 => write_ahead.store(
                    target,
                    #[inline(always)]
                    |to| store(tile, to),
                ),
                _ => store(tile, target),
            }
        }
    }

    #[inline(always)]
    fn tiles<L: ComputeElement, F: StoredType<L>, T: StoredType<L>>(
        &self,
        combine: impl Fn(L, L) -> L + Copy,
        finish: impl Fn(usize, &mut [L]) + Copy,
    ) {
        let whole = self.count - self.count % TILE;
        if whole > 0 {
            pulp::Arch::new().dispatch(
                #[inline(always)]
                || {
                    for start in (0..whole).step_by(TILE) {
                        self.tile::<L, F, T>(start, TILE, combine, finish);
                    }
                },
            );
        }
        self.tile::<L, F, T>(whole, self.count - whole, combine, finish);
    }

    fn sum_in_f64<F: StoredType<f64>, T: StoredType<f64>>(&self, fold: Fold) {
        let (divisor, second_try) = (fold.divisor(), fold.second_try(self.sources.len()));
        FoldPass { sources: &self.sources[..fold.terms(self.sources.len())], ..*self }.tiles::<f64, F, T>(
            f64::plus,
            #[inline(always)]
            |start, sums| {
                let Some(divisor) = divisor else { return };
                sums.iter_mut().for_each(|sum| *sum /= divisor);
                if let Some(second_try) = second_try
                    && !sums.iter().fold(true, |all_fit, sum| all_fit & sum.is_finite())
                {
                    self.redo_overflows::<F>(start, sums, second_try);
                }
            },
        );
    }

    #[cold]
    fn redo_overflows<F: StoredType<f64>>(&self, start: usize, means: &mut [f64], second_try: SecondTry) {
        let SecondTry { first_source, factor, divisor } = second_try;
        for (at, mean) in means.iter_mut().enumerate().filter(|(_, mean)| !mean.is_finite()) {
            // SAFETY: the element is of a tile that has not been written yet.
            let term = |bytes| unsafe { elements::<F>(bytes, start + at, 1) }[0].widen() * factor;
            *mean = self.sources[first_source..].iter().map(term).sum::<f64>() / divisor;
        }
    }

    fn run<L: ComputeElement, F: StoredType<L>, T: StoredType<L>>(&self, reduction: ReduceOp) {
        match reduction {
            ReduceOp::Sum | ReduceOp::Mean => self.tiles::<L, F, T>(L::plus, |_, _| ()),
            ReduceOp::Max => self.tiles::<L, F, T>(L::maximum, |_, _| ()),
            ReduceOp::Min => self.tiles::<L, F, T>(L::minimum, |_, _| ()),
        }
    }
}

/// Writes the fold of `sources` to `target`. All hold one count of elements, in host memory.
#[inline]
pub fn reduce_on_host(fold: Fold, sources: &[Bytes], target: Bytes) {
    reduce_on_host_with(fold, sources, target, Stores::Cached);
}

/// [`reduce_on_host`], whose non-temporal stores need a target that starts on a cache line.
#[inline]
pub fn reduce_on_host_with(fold: Fold, sources: &[Bytes], target: Bytes, stores: Stores) {
    run_pass(fold, sources, target, stores, None);
}

/// [`reduce_on_host`], in tiles of [`TILE`] elements.
pub fn reduce_writing_ahead(fold: Fold, sources: &[Bytes], target: Bytes, write_ahead: WriteAhead) {
    let (tile, size) = (write_ahead.tile, fold.to.size());
    assert!(tile.len() >= TILE * size && tile.address().is_multiple_of(size), "room for a tile");
    run_pass(fold, sources, target, Stores::Cached, Some(write_ahead));
}

#[inline]
fn run_pass(fold: Fold, sources: &[Bytes], target: Bytes, stores: Stores, write_ahead: Option<WriteAhead>) {
    let count = sources[0].len() >> fold.from.size().ilog2();
    if count == 0 {
        return;
    }
    let fits = |all: &[Bytes], size: usize| {
        all.iter()
            .all(|bytes| bytes.len() == count * size && bytes.address() & (size - 1) == 0 && !bytes.on_gpu())
    };
    assert!(fits(sources, fold.from.size()) && fits(&[target], fold.to.size()), "operands that fit together");
    assert!(stores == Stores::Cached || target.address().is_multiple_of(LINE), "a target of whole lines");
    let (pass, reduction) = (FoldPass { sources, target, count, stores, write_ahead }, fold.reduction);
    let is_wide = fold.is_wide(sources.len());
    match (fold.from, fold.to) {
        (DType::F32, DType::F32) if is_wide => pass.sum_in_f64::<f32, f32>(fold),
        (DType::F16, DType::F16) if is_wide => pass.sum_in_f64::<f16, f16>(fold),
        (DType::BF16, DType::BF16) if is_wide => pass.sum_in_f64::<bf16, bf16>(fold),
        (DType::F64, DType::F64) if reduction == ReduceOp::Mean => pass.sum_in_f64::<f64, f64>(fold),
        (DType::F32, DType::F32) => pass.run::<f32, f32, f32>(reduction),
        (DType::F64, DType::F64) => pass.run::<f64, f64, f64>(reduction),
        (DType::I32, DType::I32) => pass.run::<i32, i32, i32>(reduction),
        (DType::I64, DType::I64) => pass.run::<i64, i64, i64>(reduction),
        (DType::U8, DType::U8) => pass.run::<u8, u8, u8>(reduction),
        (DType::Bool, DType::Bool) => pass.run::<u8, BoolByte, BoolByte>(reduction),
        (DType::F16, DType::F16) => pass.run::<f32, f16, f16>(reduction),
        (DType::BF16, DType::BF16) => pass.run::<f32, bf16, bf16>(reduction),
        (DType::F16, DType::F64) => pass.sum_in_f64::<f16, f64>(fold),
        (DType::F64, DType::F16) => pass.sum_in_f64::<f64, f16>(fold),
        (DType::BF16, DType::F64) => pass.sum_in_f64::<bf16, f64>(fold),
        (DType::F64, DType::BF16) => pass.sum_in_f64::<f64, bf16>(fold),
        (DType::F32, DType::F64) => pass.sum_in_f64::<f32, f64>(fold),
        (DType::F64, DType::F32) => pass.sum_in_f64::<f64, f32>(fold),
        (from, to) => unreachable!("no fold turns {from} into {to}"),
    }
    stores.fence();
}
