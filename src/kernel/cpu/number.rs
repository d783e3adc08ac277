//! What the CPU column of the table of primitives may use. All but remainders and powers of integers
//! is free of branches once inlined, so that loops over it vectorise.

use std::ops::{Add, Div, Mul, Neg, Sub};

use super::isa::Isa;
use super::math::{self, scaling, tails};
use crate::dtype::RoundToOdd;

/// f32, f64 or i64. Integers wrap.
pub trait ComputeNumber: Copy + Default + PartialOrd + RoundToOdd + 'static {
    const ZERO: Self;
    const LOWEST: Self;
    const HIGHEST: Self;

    fn from_bool(condition: bool) -> Self;
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn negated(self) -> Self;
    fn magnitude(self) -> Self;
    fn is_nan(self) -> bool;
    /// What a division that rounds towards zero leaves. An integer divided by 0 leaves 0.
    fn left_over(self, divisor: Self) -> Self;

    /// What a division that rounds down leaves, which has the divisor's sign.
    #[inline(always)]
    fn modulo(self, divisor: Self) -> Self {
        let left = self.left_over(divisor);
        if left != Self::ZERO && (left < Self::ZERO) != (divisor < Self::ZERO) {
            left.plus(divisor)
        } else {
            left
        }
    }

    /// A NaN wins.
    #[inline(always)]
    fn maximum(self, other: Self) -> Self {
        let larger = if self > other { self } else { other };
        if self.is_nan() { self } else { larger }
    }

    /// A NaN wins.
    #[inline(always)]
    fn minimum(self, other: Self) -> Self {
        let smaller = if self < other { self } else { other };
        if self.is_nan() { self } else { smaller }
    }
}

/// f32 or f64, with the functions as instruction set `I` computes them.
pub trait Float<I: Isa>: Arithmetic {
    fn sqrt(self) -> Self;
    fn exp(self) -> Self;
    fn log(self) -> Self;
    fn log1p(self) -> Self;
    fn floor(self) -> Self;
    /// Ties go to the even number.
    fn round(self) -> Self;
    fn exponent(self) -> Self;
    fn ldexp(self, exponent: Self) -> Self;
    fn unit_scale(self) -> Self;
    fn expm1(self) -> Self;
    fn sigmoid_tail(self) -> Self;
    fn tanh_tail(self) -> Self;
    fn tanh_from(self, tail: Self) -> Self;
    fn atan2(self, x: Self) -> Self;
    fn erfc(self) -> Self;
    fn gelu(self) -> Self;
    fn gelu_slope(self) -> Self;
    fn gelu_tanh(self) -> Self;
    fn gelu_tanh_slope(self) -> Self;
    fn sin(self) -> Self;
    fn cos(self) -> Self;
    fn erf(self) -> Self;
    fn pow(self, exponent: Self) -> Self;
}

pub trait Arithmetic:
    ComputeNumber
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
    fn of(constant: f64) -> Self;
}

/// The methods of a trait, each as one inlined expression.
macro_rules! methods {
    ($(fn $name:ident($($parameter:tt)*) -> $result:ty = $body:expr;)+) => {
        $(
            #[inline(always)]
            fn $name($($parameter)*) -> $result {
                $body
            }
        )+
    };
}
pub(super) use methods;

impl ComputeNumber for i64 {
    const ZERO: Self = 0;
    const LOWEST: Self = Self::MIN;
    const HIGHEST: Self = Self::MAX;

    methods! {
        fn from_bool(condition: bool) -> Self = condition.into();
        fn plus(self, other: Self) -> Self = self.wrapping_add(other);
        fn minus(self, other: Self) -> Self = self.wrapping_sub(other);
        fn times(self, other: Self) -> Self = self.wrapping_mul(other);
        fn negated(self) -> Self = self.wrapping_neg();
        fn magnitude(self) -> Self = self.wrapping_abs();
        fn is_nan(self) -> bool = false;
        fn left_over(self, divisor: Self) -> Self = self.checked_rem(divisor).unwrap_or(0);
    }
}

macro_rules! float {
    ($float:ty, $sin:expr, $cos:expr, $pow:expr) => {
        impl ComputeNumber for $float {
            const ZERO: Self = 0.0;
            const LOWEST: Self = Self::NEG_INFINITY;
            const HIGHEST: Self = Self::INFINITY;

            methods! {
                fn from_bool(condition: bool) -> Self = if condition { 1.0 } else { 0.0 };
                fn plus(self, other: Self) -> Self = self + other;
                fn minus(self, other: Self) -> Self = self - other;
                fn times(self, other: Self) -> Self = self * other;
                fn negated(self) -> Self = -self;
                fn magnitude(self) -> Self = self.abs();
                fn is_nan(self) -> bool = <$float>::is_nan(self);
                fn left_over(self, divisor: Self) -> Self = self % divisor;
            }
        }

        impl Arithmetic for $float {
            methods! {
                fn of(constant: f64) -> Self = constant as Self;
            }
        }

        impl<I: Isa> Float<I> for $float {
            methods! {
                fn sqrt(self) -> Self = <$float>::sqrt(self);
                fn exp(self) -> Self = math::exp::<I, _>(self);
                fn log(self) -> Self = math::log::<I, _>(self);
                fn log1p(self) -> Self = math::log1p::<I, _>(self);
                fn floor(self) -> Self = <$float>::floor(self);
                fn round(self) -> Self = self.round_ties_even();
                fn exponent(self) -> Self = scaling::exponent(self);
                fn ldexp(self, exponent: Self) -> Self = scaling::ldexp(self, exponent);
                fn unit_scale(self) -> Self = scaling::unit_scale(self);
                fn expm1(self) -> Self = math::expm1::<I, _>(self);
                fn sigmoid_tail(self) -> Self = tails::sigmoid_tail::<I, _>(self);
                fn tanh_tail(self) -> Self = tails::tanh_tail::<I, _>(self);
                fn tanh_from(self, tail: Self) -> Self = tails::tanh_from::<I, _>(self, tail);
                fn atan2(self, x: Self) -> Self = math::atan2::<I, _>(self, x);
                fn erfc(self) -> Self = tails::erfc::<I, _>(self);
                fn gelu(self) -> Self = tails::gelu::<I, _>(self);
                fn gelu_slope(self) -> Self = tails::gelu_slope::<I, _>(self);
                fn gelu_tanh(self) -> Self = tails::gelu_tanh::<I, _>(self);
                fn gelu_tanh_slope(self) -> Self = tails::gelu_tanh_slope::<I, _>(self);
                fn sin(self) -> Self = $sin(self);
                fn cos(self) -> Self = $cos(self);
                fn erf(self) -> Self = math::erf::<I, _>(self);
                fn pow(self, exponent: Self) -> Self = $pow(self, exponent);
            }
        }
    };
}
float!(f32, math::sin::<I>, math::cos::<I>, math::pow::<I>);
float!(f64, math::double::sin::<I>, math::double::cos::<I>, math::double::pow::<I>);

/// It wraps. With a negative exponent it is cut towards zero, and 0 for the base 0.
#[inline(always)]
pub fn integer_power<T: Into<i64> + From<i64>>(base: T, exponent: T) -> T {
    let (mut base, exponent): (i64, i64) = (base.into(), exponent.into());
    let (mut power, mut bits) =
        (i64::from(exponent >= 0 || base.unsigned_abs() == 1), exponent.unsigned_abs());
    while bits != 0 {
        power = power.wrapping_mul(if bits & 1 == 1 { base } else { 1 });
        (base, bits) = (base.wrapping_mul(base), bits >> 1);
    }
    T::from(power)
}

/// The top `bits` bits of SplitMix64's output number `index`, counted from 0, from `seed`.
#[inline(always)]
pub fn random_bits<T: Into<i64> + From<i64>>(seed: T, index: T, bits: T) -> T {
    let (seed, index, bits) = (seed.into() as u64, index.into() as u64, bits.into() as u32);
    let mut state = seed.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    state = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    state = (state ^ state >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    T::from((state ^ state >> 31).wrapping_shr(64_u32.wrapping_sub(bits)) as i64)
}
