//! The f64 functions that have no wider type to work in, and so keep their rounding errors in a second f64.
//!
//! That takes a fused multiply-add. Without one, `libm` computes them an element at a time.

use std::f64::consts::{FRAC_2_PI, FRAC_PI_2, LOG2_E};

use super::{Ieee, Real, normalised, polynomial, power_with_special_cases, select};
use crate::kernel::cpu::isa::Isa;

/// [`sin`] and [`cos`] are wrong beyond this.
pub const LARGEST_ANGLE: f64 = 1e9;

/// A rounded result, and what the rounding lost.
type DoubleDouble = (f64, f64);

#[inline(always)]
fn sum(a: f64, b: f64) -> DoubleDouble {
    let rounded = a + b;
    let taken = rounded - a;
    (rounded, (a - (rounded - taken)) + (b - taken))
}

/// For `|a| >= |b|`, or `a == 0`.
#[inline(always)]
fn ordered_sum(a: f64, b: f64) -> DoubleDouble {
    (a + b, b - ((a + b) - a))
}

#[inline(always)]
fn product(a: f64, b: f64) -> DoubleDouble {
    (a * b, a.mul_add(b, -(a * b)))
}

/// The sine of `x` and `quarters` quarter turns.
#[inline(always)]
fn turned_sine<I: Isa>(x: f64, quarters: u64) -> f64 {
    /// What `FRAC_PI_2` lacks.
    const BEYOND: [f64; 2] = [6.123233995736766e-17, -1.4973849048591698e-33];
    /// (sin(r) / r - 1) / r^2 and (cos(r) - 1 + r^2 / 2) / r^4, in r^2, for |r| <= pi / 4.
    const SIN: &[f64] = &[
        1.58961061315456e-10,
        -2.505074516562499e-08,
        2.755731360004322e-06,
        -0.0001984126982950486,
        0.00833333333332196,
        -0.1666666666666663,
    ];
    const COS: &[f64] = &[
        -1.1359041438999951e-11,
        2.0875710774542114e-09,
        -2.755731425306134e-07,
        2.480158728910544e-05,
        -0.0013888888888873448,
        0.041666666666666595,
    ];
    let shifted = x.mul_add(FRAC_2_PI, f64::rounder());
    let (minus_n, quarters) = (f64::rounder() - shifted, shifted.to_bits().wrapping_add(quarters));
    let middle = product(minus_n, BEYOND[0]);
    let (r, lost) = sum(minus_n.mul_add(FRAC_PI_2, x), middle.0);
    let (rest, square) = (lost + minus_n.mul_add(BEYOND[1], middle.1), r * r);
    let (head, head_lost) = ordered_sum(1.0, -0.5 * square);
    let sine = r + (r * square).mul_add(polynomial::<I, _>(square, SIN), rest * head);
    let cosine =
        head + (square * square).mul_add(polynomial::<I, _>(square, COS), rest.mul_add(-r, head_lost));
    f64::from_bits(select(quarters & 1 == 0, sine, cosine).to_bits() ^ (quarters >> 1 << 63))
}

#[inline(always)]
pub fn sin<I: Isa>(x: f64) -> f64 {
    if I::FUSES { select(x == 0.0, x, turned_sine::<I>(x, 0)) } else { libm::sin(x) }
}

#[inline(always)]
pub fn cos<I: Isa>(x: f64) -> f64 {
    if I::FUSES { turned_sine::<I>(x, 1) } else { libm::cos(x) }
}

/// ln(a) to about 64 bits, for a positive finite `a`.
#[inline(always)]
fn long_log<I: Isa>(a: f64) -> DoubleDouble {
    /// (2 atanh(s) / s - 2 - 2 s^2 / 3) / s^4, in s^2.
    const SERIES: &[f64] = &[
        0.1320143578666752,
        0.13256229316167964,
        0.15386784606660128,
        0.18181783720347466,
        0.22222222528126206,
        0.2857142857004743,
        0.40000000000002384,
    ];
    const TWO_THIRDS: DoubleDouble = (2.0 / 3.0, 3.700743415417188e-17);
    let (m, e) = normalised(a);
    // ln(m) = 2 atanh(s), where s = (m - 1) / (m + 1).
    let (above, below) = (m - 1.0, sum(1.0, m));
    let reciprocal = 1.0 / below.0;
    let s = above * reciprocal;
    let s_rest = s.mul_add(-below.1, s.mul_add(-below.0, above)) * reciprocal;
    let square = product(s, s);
    let cube = product(s, square.0);
    let factor =
        ordered_sum(TWO_THIRDS.0, square.0.mul_add(polynomial::<I, _>(square.0, SERIES), TWO_THIRDS.1));
    let curve = product(cube.0, factor.0);
    let curve_rest = s.mul_add(square.1, cube.1).mul_add(factor.0, cube.0.mul_add(factor.1, curve.1));
    let slope = 2.0 * square.0.mul_add(square.0 + 1.0, 1.0);
    let line = ordered_sum(e * f64::LN_2[0], s + s);
    let whole = ordered_sum(line.0, curve.0);
    ordered_sum(whole.0, e.mul_add(f64::LN_2[1], s_rest.mul_add(slope, curve_rest) + (line.1 + whole.1)))
}

#[inline(always)]
pub fn pow<I: Isa>(x: f64, y: f64) -> f64 {
    if !I::FUSES {
        return libm::pow(x, y);
    }
    let (a, [low, high]) = (x.abs(), f64::EXP_RANGE);
    let log = long_log::<I>(a);
    let (power, lost) = product(select(a == 0.0, f64::NEG_INFINITY, select(a < f64::INFINITY, log.0, a)), y);
    let (power, rest) = (power.clamp(low, high), select(power.abs() < -low, log.1.mul_add(y, lost), 0.0));
    let shifted = power.mul_add(LOG2_E, f64::rounder());
    let minus_n = f64::rounder() - shifted;
    let (r, rest) = sum(minus_n.mul_add(f64::LN_2[0], power), minus_n.mul_add(f64::LN_2[1], rest));
    let (line, line_lost) = ordered_sum(1.0, r);
    let size = line + (r * r).mul_add(polynomial::<I, _>(r, f64::EXP), rest.mul_add(line, line_lost));
    power_with_special_cases(x, y, size.scaled(shifted))
}
