//! Exponents and powers of two, which keep partial results in range and round nothing.

use super::{Ieee, normalised, select};

/// `floor(log2(|x|))`, or 0 where that is not finite.
#[inline(always)]
pub fn exponent<T: Ieee>(x: T) -> T {
    let (size, one) = (x.absolute(), T::of(1.0));
    let (m, e) = normalised(size);
    select((size > T::ZERO) & (size < T::HIGHEST), select(m < one, e - one, e), T::ZERO)
}

/// `x * 2^exponent`, for a whole exponent of any size.
#[inline(always)]
pub fn ldexp<T: Ieee>(x: T, exponent: T) -> T {
    // As far as `scaled` reaches. Twice that takes any number out of the range.
    let reach = self::exponent(T::SMALLEST_NORMAL) * T::of(-2.0);
    let exponent = select(exponent.is_nan(), T::LOWEST, exponent);
    let first = exponent.maximum(-reach).minimum(reach);
    let rest = (exponent - first).maximum(-reach).minimum(reach);
    x.scaled(first + T::rounder()).scaled(rest + T::rounder())
}

/// The power of two that brings `size` to between 1 and 2, or the nearest that is a normal number.
#[inline(always)]
pub fn unit_scale<T: Ieee>(size: T) -> T {
    size.maximum(T::SMALLEST_NORMAL).minimum(T::of(1.0) / T::SMALLEST_NORMAL).inverse_binade()
}
