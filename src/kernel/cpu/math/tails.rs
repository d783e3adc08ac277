//! Functions that level off. Each is computed from its distance to the level, which keeps the tails accurate.

use std::f64::consts::SQRT_2;

use super::{Ieee, Real, exp_parts, mul_add, polynomial, select};
use crate::graph::{GELU_TANH, NORMAL_PEAK};
use crate::kernel::cpu::isa::Isa;

/// sigmoid(-|x|).
#[inline(always)]
pub fn sigmoid_tail<I: Isa, T: Real>(x: T) -> T {
    let (lowest, zero, one) = (T::constant(T::Format::EXP_RANGE[0]), T::constant(0.0), T::constant(1.0));
    // As in `exp`, nothing underflows to zero.
    let power = -x.absolute();
    let (fraction, shifted) = exp_parts::<I, T>(power.if_below(lowest, zero, power), None);
    let small = (fraction + one).scaled_down(shifted);
    power.if_below(lowest, zero, small / (small + one))
}

/// 1 - |tanh(x)|.
#[inline(always)]
pub fn tanh_tail<I: Isa, T: Real>(x: T) -> T {
    sigmoid_tail::<I, T>(x + x) * T::constant(2.0)
}

/// `tail` is 1 - |tanh(x)|.
#[inline(always)]
pub fn tanh_from<I: Isa, T: Ieee>(x: T, tail: T) -> T {
    let a = x.magnitude();
    let near = mul_add::<I, T>(a, a * a * polynomial::<I, T>(a * a, T::TANH), a);
    select(a < T::of(0.625), near, T::of(1.0) - tail).with_sign_of(x)
}

/// The square of `x`, the sigmoid in the tanh form of gelu, and its tail.
#[inline(always)]
fn gelu_tanh_parts<I: Isa, T: Real>(x: T) -> [T; 3] {
    let [linear, cubic] = GELU_TANH;
    // The tail is zero by then.
    let square = (x * x).at_most(T::constant(1000.0));
    let tail = sigmoid_tail::<I, T>(x * mul_add::<I, T>(square, T::constant(cubic), T::constant(linear)));
    [square, x.if_below(T::constant(0.0), tail, T::constant(1.0) - tail), tail]
}

#[inline(always)]
pub fn gelu_tanh<I: Isa, T: Real>(x: T) -> T {
    x * gelu_tanh_parts::<I, T>(x)[1]
}

#[inline(always)]
pub fn gelu_tanh_slope<I: Isa, T: Real>(x: T) -> T {
    let ([square, sigmoid, tail], [linear, cubic]) = (gelu_tanh_parts::<I, T>(x), GELU_TANH);
    let inner_slope = mul_add::<I, T>(square, T::constant(3.0 * cubic), T::constant(linear));
    mul_add::<I, T>(tail * (T::constant(1.0) - tail) * inner_slope, x, sigmoid)
}

/// exp(-rate * x^2), where `rate` is a power of two.
#[derive(Clone, Copy)]
struct Gaussian<T> {
    x: T,
    rate: f64,
}

impl<T: Real> Gaussian<T> {
    /// `instead` is for where it is 0.
    #[inline(always)]
    fn unless_vanished(self, value: T, instead: T) -> T {
        let reach = (T::Format::EXP_RANGE[0].into() / -self.rate).sqrt();
        T::constant(reach).if_below(self.x.absolute(), instead, value)
    }

    #[inline(always)]
    fn distance(self) -> T {
        self.unless_vanished(self.x.absolute(), T::constant(0.0))
    }

    /// Its value at `distance`, times `factor`. Only the last step can underflow.
    #[inline(always)]
    fn times<I: Isa>(self, distance: T, factor: T) -> T {
        // Rounding the square would cost the exponential as many units as the square is large.
        let (power, rest) = if I::FUSES {
            let scaled = distance * T::constant(-self.rate);
            let power = scaled * distance;
            (power, scaled.fused(distance, -power))
        } else {
            let coarse = T::constant(T::Format::rounder() * T::Format::SQUARE_GRID);
            let (head, rate) = ((distance + coarse) - coarse, T::constant(-self.rate));
            (head * head * rate, (distance - head) * (distance + head) * rate)
        };
        let (fraction, shifted) = exp_parts::<I, T>(power, Some(rest));
        // Adding 1 to the fraction first would cost a rounding.
        mul_add::<I, T>(fraction, factor, factor).scaled_down(shifted)
    }
}

/// `distance / (distance + c)`, and [`Ieee::NORMAL_TAIL`] there.
#[inline(always)]
fn normal_tail<I: Isa, T: Real>(distance: T) -> (T, T) {
    let share = distance / (distance + T::constant(T::Format::NORMAL_CENTRE));
    (share, polynomial::<I, T>(share - T::constant(0.5), T::Format::NORMAL_TAIL))
}

#[inline(always)]
pub fn erfc<I: Isa, T: Ieee>(x: T) -> T {
    let gaussian = Gaussian { x, rate: 1.0 };
    let (distance, root) = (gaussian.distance(), T::of(SQRT_2));
    let sum = mul_add::<I, T>(distance, root, T::NORMAL_CENTRE) * T::of(0.5);
    let centred = mul_add::<I, T>(distance, root, -T::NORMAL_CENTRE) * T::of(0.25) / sum;
    let tail = gaussian.unless_vanished(
        gaussian.times::<I>(distance, polynomial::<I, T>(centred, T::NORMAL_TAIL) / sum),
        T::ZERO,
    );
    let far = select(x < T::ZERO, T::of(2.0) - tail, tail);
    // 1 - x is exact where erf is near 1, so only the small rest of the series is rounded.
    let near = mul_add::<I, T>(-x, polynomial::<I, T>(x * x, T::ERF_NEAR), T::of(1.0) - x);
    select(x.magnitude() < T::of(1.0), near, far)
}

#[inline(always)]
pub fn gelu<I: Isa, T: Real>(x: T) -> T {
    let (gaussian, zero) = (Gaussian { x, rate: 0.5 }, T::constant(0.0));
    let distance = gaussian.distance();
    let (share, tail) = normal_tail::<I, T>(distance);
    let shortfall = gaussian.times::<I>(distance, share * tail);
    x * zero.if_below(x, T::constant(1.0), zero) - shortfall
}

#[inline(always)]
pub fn gelu_slope<I: Isa, T: Real>(x: T) -> T {
    let (gaussian, unit) = (Gaussian { x, rate: 0.5 }, 1.0 / T::Format::NORMAL_CENTRE.into());
    let distance = gaussian.distance();
    let (share, tail) = normal_tail::<I, T>(distance);
    let ratio = tail * mul_add::<I, T>(share, T::constant(-unit), T::constant(unit));
    let factor = mul_add::<I, T>(distance, T::constant(-NORMAL_PEAK), ratio);
    // An infinite argument gives NaN, as in PyTorch and on a GPU.
    let on_the_left = gaussian.unless_vanished(gaussian.times::<I>(distance, factor), x * T::constant(0.0));
    T::constant(0.0).if_below(x, T::constant(1.0) - on_the_left, on_the_left)
}
