//! Steps that compute each element from the same element of their operands.

use std::marker::PhantomData;

use half::{bf16, f16};

use super::isa::{Isa, Level};
use super::math::double::LARGEST_ANGLE;
use super::number::{ComputeNumber, Float, integer_power, random_bits};
use super::op::{BLOCK, Extent, StepCode, StepFn, StepOperand, block, map_blocks};
use crate::dtype::{ComputeType, DType};
use crate::graph::{Primitive, primitives};

/// Implements `StepCode` for a row of the table, in the compute types that its class allows.
macro_rules! implement_primitive {
    ($name:ident $operands:tt Float $cpu:expr) => {
        implement_primitive!(@in $name $operands [F32 f32, F64 f64] (Float<I>) $cpu);
    };
    ($name:ident $operands:tt Integer $cpu:expr) => {
        implement_primitive!(@in $name $operands [I64 i64] (ComputeNumber + Into<i64> + From<i64>) $cpu);
    };
    ($name:ident $operands:tt $any:ident $cpu:expr) => {
        implement_primitive!(@in $name $operands [F32 f32, F64 f64, I64 i64] (ComputeNumber) $cpu);
    };
    (@in $name:ident ($($operand:ident),+) [$($compute_type:ident $type:ty),+] ($($bound:tt)+) $cpu:expr) => {
        pub struct $name<T>(PhantomData<T>);

        impl $name<()> {
            #[inline(always)]
            #[allow(unused_variables)]
            fn element<I: Isa, T: $($bound)+>([$($operand),+, ..]: [T; 3]) -> T {
                $cpu
            }

            pub fn op(level: Level, compute_type: ComputeType) -> StepFn {
                match compute_type {
                    $(ComputeType::$compute_type => level.op::<$name<$type>>(),)+
                    #[allow(unreachable_patterns)]
                    _ => unreachable!("{} has no {compute_type:?} compute type", stringify!($name)),
                }
            }
        }

        $(impl StepCode for $name<$type> {
            #[inline(always)]
            unsafe fn run<I: Isa>(out: isize, operands: [StepOperand; 3], extent: &Extent) {
                // SAFETY: the addresses cover `extent`, and the CPU has `I`.
                unsafe {
                    map_blocks::<$type, $type, { Primitive::$name.arity() }>(out, operands, extent.len, #[inline(always)] |[a, b, c]| {
                        block(#[inline(always)] |lane| $name::element::<I, $type>([a[lane], b[lane], c[lane]]))
                    });
                    if const { matches!(Primitive::$name, Primitive::Sin | Primitive::Cos) && size_of::<$type>() == 8 } {
                        redo_large_angles(Primitive::$name, out, operands[0], extent.len);
                    }
                }
            }
        })+
    };
}

macro_rules! implement_primitives {
    ($_names:tt $($name:ident $operands:tt: $class:ident, $cuda:literal, $cpu:expr, $gradients:tt;)+) => {
        $(implement_primitive!($name $operands $class $cpu);)+

        pub fn apply(level: Level, primitive: Primitive, compute_type: ComputeType) -> StepFn {
            match primitive {
                $(Primitive::$name => $name::op(level, compute_type)),+
            }
        }
    };
}
primitives!(implement_primitives);

/// Mends the f64 sines or cosines at `out` whose angles are too large for the vector code.
///
/// # Safety
/// As for [`map_blocks`].
#[inline(always)]
unsafe fn redo_large_angles(primitive: Primitive, out: isize, angles: StepOperand, len: usize) {
    let function = if primitive == Primitive::Sin { libm::sin } else { libm::cos };
    let is_large = |angle: f64| angle.abs() > LARGEST_ANGLE;
    // SAFETY: the result and the operands hold `len` elements, and at least a block.
    unsafe {
        map_blocks::<f64, f64, 2>(
            out,
            [angles, StepOperand::dense(out), angles],
            len,
            #[inline(always)]
            |[angles, results, _]| match angles.iter().fold(false, |any, &angle| any | is_large(angle)) {
                true => {
                    block(|lane| if is_large(angles[lane]) { function(angles[lane]) } else { results[lane] })
                }
                false => results,
            },
        );
    }
}

/// A bool in memory, where any byte may stand.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
struct Flag(u8);

trait Cast<To>: Copy {
    /// # Safety
    /// The CPU must have `I`.
    unsafe fn cast<I: Isa>(from: [Self; BLOCK]) -> [To; BLOCK];
}

macro_rules! casts {
    ($($from:ty => $($to:ty),+: $element:expr;)+) => {
        $($(impl Cast<$to> for $from {
            #[inline(always)]
            unsafe fn cast<I: Isa>(from: [Self; BLOCK]) -> [$to; BLOCK] {
                let element: fn($from) -> $to = $element;
                block(#[inline(always)] |lane| element(from[lane]))
            }
        })+)+
    };
}
casts! {
    f32 => f32, f64, i64: |x| x as _;
    f64 => f32, f64, i64: |x| x as _;
    i64 => f32, f64, i64, i32, u8: |x| x as _;
    i32 => i64: |x| x.into();
    u8 => i64: |x| x.into();
    Flag => f32: |x| f32::from_bool(x.0 != 0);
    f32 => Flag: |x| Flag((x != 0.0).into());
    bf16 => f32: |x| f32::from_bits(u32::from(x.to_bits()) << 16);
    f32 => bf16: |x| bf16::from_bits((nearest_bf16(x) >> 16) as u16);
}

/// The nearest bf16, in the high half. The low half is of no use.
#[inline(always)]
fn nearest_bf16(x: f32) -> u32 {
    let bits = x.to_bits();
    if x.is_nan() { bits | 0x40_0000 } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) }
}

impl Cast<f32> for f16 {
    #[inline(always)]
    unsafe fn cast<I: Isa>(from: [Self; BLOCK]) -> [f32; BLOCK] {
        // SAFETY: the caller has checked that the CPU has `I`.
        unsafe { I::widen_f16(from) }
    }
}

impl Cast<f16> for f32 {
    #[inline(always)]
    unsafe fn cast<I: Isa>(from: [Self; BLOCK]) -> [f16; BLOCK] {
        // SAFETY: the caller has checked that the CPU has `I`.
        unsafe { I::narrow_f16(from) }
    }
}

struct Convert<From, To>(PhantomData<(From, To)>);

impl<From: Cast<To>, To: Copy> StepCode for Convert<From, To> {
    #[inline(always)]
    unsafe fn run<I: Isa>(out: isize, operands: [StepOperand; 3], extent: &Extent) {
        // SAFETY: the addresses cover `extent`, and the CPU has `I`.
        unsafe {
            map_blocks::<From, To, 1>(
                out,
                operands,
                extent.len,
                #[inline(always)]
                |[a, ..]| From::cast::<I>(a),
            )
        }
    }
}

/// Narrows and widens again.
struct Rounded<T, Narrow>(PhantomData<(T, Narrow)>);

impl<T: Cast<Narrow>, Narrow: Cast<T>> StepCode for Rounded<T, Narrow> {
    #[inline(always)]
    unsafe fn run<I: Isa>(out: isize, operands: [StepOperand; 3], extent: &Extent) {
        // SAFETY: the addresses cover `extent`, and the CPU has `I`.
        unsafe {
            map_blocks::<T, T, 1>(
                out,
                operands,
                extent.len,
                #[inline(always)]
                |[a, ..]| Narrow::cast::<I>(T::cast::<I>(a)),
            )
        }
    }
}

/// Between two compute types, or between any type and its compute type. From a type to itself, a copy.
pub fn convert(level: Level, from: DType, to: DType) -> StepFn {
    macro_rules! among {
        ($($from:ident $source:ty => $($to:ident $target:ty),+;)+) => {
            match (from, to) {
                $($((DType::$from, DType::$to) => level.op::<Convert<$source, $target>>(),)+)+
                _ => unreachable!("{from} meets {to} only through a compute type"),
            }
        };
    }
    among! {
        F32 f32 => F32 f32, F64 f64, I64 i64, F16 f16, BF16 bf16, Bool Flag;
        F64 f64 => F32 f32, F64 f64, I64 i64;
        I64 i64 => F32 f32, F64 f64, I64 i64, I32 i32, U8 u8;
        F16 f16 => F32 f32;
        BF16 bf16 => F32 f32;
        Bool Flag => F32 f32;
        I32 i32 => I64 i64;
        U8 u8 => I64 i64;
    }
}

/// To the nearest value of `dtype`, staying in its compute type.
pub fn round(level: Level, dtype: DType) -> StepFn {
    match dtype {
        DType::Bool => level.op::<Rounded<f32, Flag>>(),
        DType::U8 => level.op::<Rounded<i64, u8>>(),
        DType::I32 => level.op::<Rounded<i64, i32>>(),
        DType::F16 => level.op::<Rounded<f32, f16>>(),
        DType::BF16 => level.op::<Rounded<f32, bf16>>(),
        DType::I64 | DType::F32 | DType::F64 => convert(level, dtype, dtype),
    }
}
