//! Elementary functions without branches or tables. `tests/accuracy.rs` holds their error bounds.
//!
//! Each computes every case and then selects. The polynomials are fits at Chebyshev nodes, highest power first.

pub mod double;
pub mod scaling;
pub mod tails;

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_PI_2, FRAC_PI_4, LOG2_E, PI};
use std::ops::{Add, Div, Mul, Neg, Sub};

use super::isa::Isa;
use super::number::{Arithmetic, methods};

/// A float, or a stand-in for one: `jit` turns the functions that need no more than this into machine code.
pub trait Real:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self> + Neg<Output = Self>
{
    type Format: Ieee;

    fn constant(value: impl Into<f64>) -> Self;
    fn absolute(self) -> Self;
    /// A NaN stays.
    fn at_most(self, limit: Self) -> Self;
    fn if_below(self, limit: Self, yes: Self, no: Self) -> Self;
    fn fused(self, factor: Self, addend: Self) -> Self;
    /// `self * 2^n` with one rounding, where `shifted` is `n + rounder()`.
    fn scaled(self, shifted: Self) -> Self;
    /// The same in fewer steps, for a small number and an `n` that is not positive.
    fn scaled_down(self, shifted: Self) -> Self;
}

/// The format of a float type, and the constants that depend on its precision.
pub trait Ieee: Arithmetic + Real<Format = Self> + Into<f64> {
    const FRACTION_BITS: u32;
    const SMALLEST_NORMAL: Self;
    /// Beyond these, exp is zero or infinite.
    const EXP_RANGE: [Self; 2];
    /// ln 2 as a short head, whose products with exponents are exact, and a tail.
    const LN_2: [Self; 2];
    /// (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2.
    const EXP: &[Self];
    /// (tanh(x) / x - 1) / x^2, in x^2, for |x| <= 5/8.
    const TANH: &[Self];
    /// From here on, erf rounds to 1.
    const ERF_END: Self;
    /// erf(x) / x - 1, in x^2, up to 1.
    const ERF_NEAR: &[Self];
    /// ln(erfc(x)), in x - 1, from 1 to the end.
    const ERF_FAR: &[Self];
    /// The `c` of `NORMAL_TAIL`.
    const NORMAL_CENTRE: Self;
    /// P(X > x) exp(x^2 / 2) (x + c) for a normal X, in x / (x + c) - 1/2, from 0 to where that chance is zero.
    const NORMAL_TAIL: &[Self];
    /// Up to there, the multiples of this have exact squares.
    const SQUARE_GRID: Self;
    /// (atan(x) / x - 1) / x^2, in x^2, for |x| <= 1/2.
    const ATAN: &[Self];

    fn with_sign_of(self, other: Self) -> Self;
    fn is_whole(self) -> bool;
    /// `2^-floor(log2(self))`, for a positive normal number.
    fn inverse_binade(self) -> Self;
    /// A positive normal number as `m * 2^e`, with `m` from sqrt(1/2) to sqrt(2).
    fn split(self) -> (Self, Self);
    /// ln(1 + f) - f, for such an `m = 1 + f`.
    fn log_beyond_linear<I: Isa>(f: Self) -> Self;

    /// Adding it rounds a small number to an integer, which then stands in the sum's low bits.
    #[inline(always)]
    fn rounder() -> Self {
        Self::of((3_u64 << (Self::FRACTION_BITS - 1)) as f64)
    }
}

macro_rules! real {
    ($float:ty, $integer:ty) => {
        impl Real for $float {
            type Format = Self;

            methods! {
                fn constant(value: impl Into<f64>) -> Self = value.into() as Self;
                fn absolute(self) -> Self = self.abs();
                fn at_most(self, limit: Self) -> Self = select(limit < self, limit, self);
                fn if_below(self, limit: Self, yes: Self, no: Self) -> Self = select(self < limit, yes, no);
                fn fused(self, factor: Self, addend: Self) -> Self = self.mul_add(factor, addend);
            }

            #[inline(always)]
            fn scaled(self, shifted: Self) -> Self {
                let n = shifted.to_bits().wrapping_sub(Self::rounder().to_bits()) as $integer;
                // In two halves, since 2^n itself may be out of range.
                self * power_of_two!(n >> 1) * power_of_two!(n.wrapping_sub(n >> 1))
            }

            #[inline(always)]
            fn scaled_down(self, shifted: Self) -> Self {
                const SPARE: $integer = 64;
                self * power_of_two!((shifted.to_bits() as $integer).wrapping_add(SPARE))
                    * power_of_two!(-SPARE)
            }
        }
    };
}

/// Only the low bits of the exponent count.
macro_rules! power_of_two {
    ($exponent:expr) => {
        Self::from_bits(($exponent.wrapping_add((Self::MAX_EXP - 1).into()) << Self::FRACTION_BITS) as _)
    };
}
real!(f32, i32);
real!(f64, i64);

macro_rules! format {
    ($integer:ty) => {
        const FRACTION_BITS: u32 = Self::MANTISSA_DIGITS - 1;
        const SMALLEST_NORMAL: Self = Self::MIN_POSITIVE;

        methods! {
            fn with_sign_of(self, other: Self) -> Self = self.copysign(other);
            fn is_whole(self) -> bool = self.round_ties_even() == self;
        }

        #[inline(always)]
        fn inverse_binade(self) -> Self {
            let exponent = self.to_bits() & Self::INFINITY.to_bits();
            Self::from_bits((2 * Self::of(1.0).to_bits()).wrapping_sub(exponent))
        }

        #[inline(always)]
        fn split(self) -> (Self, Self) {
            let bits = self.to_bits() as $integer;
            let e = bits.wrapping_sub(Self::of(FRAC_1_SQRT_2).to_bits() as $integer) >> Self::FRACTION_BITS;
            (Self::from_bits(bits.wrapping_sub(e << Self::FRACTION_BITS) as _), e as i32 as Self)
        }
    };
}

impl Ieee for f32 {
    format!(i32);
    const EXP_RANGE: [Self; 2] = [-104.0, 89.0];
    const LN_2: [Self; 2] = [0.69311523, 3.1946183e-5];
    const EXP: &[Self] = &[0.001392625, 0.008363233, 0.041666552, 0.16666576, 0.5];
    const TANH: &[Self] = &[-0.006096714, 0.02099718, -0.053850908, 0.1333277, -0.33333328];
    const ERF_END: Self = 4.0;
    const ERF_NEAR: &[Self] =
        &[7.875875e-05, -0.00080168643, 0.0051890872, -0.026854211, 0.11283594, -0.37612626, 0.12837917];
    const ERF_FAR: &[Self] = &[
        1.6371514e-06,
        -3.296083e-05,
        0.00032023957,
        -0.0020543009,
        0.010077808,
        -0.04157574,
        -0.8431047,
        -2.6389678,
        -1.8496056,
    ];
    const NORMAL_CENTRE: Self = 4.0;
    const NORMAL_TAIL: &[Self] = &[
        -0.06875961,
        0.044841703,
        0.2009288,
        -0.22462071,
        -0.24078625,
        0.9664509,
        -1.4921887,
        1.5485479,
        -1.2157931,
        0.75528514,
    ];
    const SQUARE_GRID: Self = 1.0 / 256.0;
    const ATAN: &[Self] = &[0.04225686, -0.08235506, 0.110068806, -0.142798, 0.19999875, -0.33333334];

    #[inline(always)]
    fn log_beyond_linear<I: Isa>(f: Self) -> Self {
        const SERIES: &[f32] = &[
            0.06971612,
            -0.11479734,
            0.1168542,
            -0.12425687,
            0.14249058,
            -0.16667803,
            0.20000716,
            -0.24999997,
            0.3333333,
            -0.5,
        ];
        f * f * polynomial::<I, _>(f, SERIES)
    }
}

impl Ieee for f64 {
    format!(i64);
    const EXP_RANGE: [Self; 2] = [-746.0, 710.0];
    const LN_2: [Self; 2] = [0.6931471803691238, 1.9082149292705877e-10];
    const EXP: &[Self] = &[
        2.09147553258932e-09,
        2.5105312729622103e-08,
        2.755727347871858e-07,
        2.755725517000089e-06,
        2.480158732567746e-05,
        0.0001984126987500228,
        0.0013888888888883711,
        0.008333333333326084,
        0.04166666666666667,
        0.1666666666666667,
        0.5,
    ];
    const TANH: &[Self] = &[
        6.485163482793113e-06,
        -3.12011014257974e-05,
        9.257116129556769e-05,
        -0.0002375906496055562,
        0.0005896606577757043,
        -0.0014557754120478055,
        0.0035921217511549622,
        -0.008863235103240878,
        0.021869488519008305,
        -0.05396825396789699,
        0.13333333333333042,
        -0.3333333333333333,
    ];
    const ERF_END: Self = 6.0;
    const ERF_NEAR: &[Self] = &[
        -7.783071541978582e-10,
        1.3712628546197462e-08,
        -1.6206608295934612e-07,
        1.6447154860430853e-06,
        -1.492471250893426e-05,
        0.00012055293465187195,
        -0.0008548325919650351,
        0.005223977605729017,
        -0.026866170643026575,
        0.11283791670943219,
        -0.3761263890318347,
        0.12837916709551256,
    ];
    const ERF_FAR: &[Self] = &[
        1.047341153770059e-12,
        -2.9015708903910352e-11,
        3.7046132320967235e-10,
        -2.8788010414339036e-09,
        1.4977742628588534e-08,
        -5.2249883732665156e-08,
        9.804535030042457e-08,
        1.4200179480896493e-07,
        -2.058619090926798e-06,
        9.607755664981423e-06,
        -2.7158262996272553e-05,
        2.6277410528530206e-05,
        0.0002373226649579709,
        -0.0019779026186569136,
        0.010033825383799103,
        -0.04156109804289497,
        -0.8431072563586063,
        -2.6389675142347904,
        -1.8496055099332482,
    ];
    const NORMAL_CENTRE: Self = 5.0;
    const NORMAL_TAIL: &[Self] = &[
        0.004363818442125522,
        0.007662721048354249,
        -0.005436481876630369,
        -0.017225365811634367,
        0.005734125870759545,
        0.028390554676686754,
        -0.011068400297727338,
        -0.04537455231644978,
        0.03261625494763438,
        0.06832669610395128,
        -0.10191461614555757,
        -0.060800780575652386,
        0.27898834000743244,
        -0.20425456446386703,
        -0.3831522272089355,
        1.3308842751559302,
        -2.2117964385918154,
        2.6403258587265683,
        -2.5082652533705176,
        1.981222463879904,
        -1.3307650057801133,
        0.769193049750063,
    ];
    const SQUARE_GRID: Self = 1.0 / 1048576.0;
    const ATAN: &[Self] = &[
        -0.009215792047089858,
        0.025006503566489507,
        -0.03806653672057366,
        0.04628024868570153,
        -0.05240099507994713,
        0.05879578429582425,
        -0.06666435677235948,
        0.07692294712540285,
        -0.09090908620322523,
        0.11111111100917376,
        -0.14285714285599188,
        0.19999999999999488,
        -0.3333333333333333,
    ];

    #[inline(always)]
    fn log_beyond_linear<I: Isa>(f: Self) -> Self {
        /// (2 atanh(s) / s - 2) / s^2, in s^2.
        const SERIES: &[f64] = &[
            0.14616449685043406,
            0.15331721600556042,
            0.18182889125261723,
            0.2222221113479508,
            0.28571428625975487,
            0.39999999999899505,
            0.666666666666667,
        ];
        // ln(1 + f) = 2 atanh(s), and 2s = f - s f.
        let s = f / (2.0 + f);
        s * mul_add::<I, _>(s * s, polynomial::<I, _>(s * s, SERIES), -f)
    }
}

#[inline(always)]
fn mul_add<I: Isa, T: Real>(a: T, b: T, c: T) -> T {
    if I::FUSES { a.fused(b, c) } else { a * b + c }
}

#[inline(always)]
fn polynomial<I: Isa, T: Real>(x: T, coefficients: &[T::Format]) -> T {
    let mut sum = T::constant(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = mul_add::<I, T>(sum, x, T::constant(coefficient));
    }
    sum
}

#[inline(always)]
fn select<T>(condition: bool, yes: T, no: T) -> T {
    std::hint::select_unpredictable(condition, yes, no)
}

/// exp(x + rest) as `(1 + fraction) * 2^n`. It gives the fraction, and `n` as [`Real::scaled`] takes it.
#[inline(always)]
fn exp_parts<I: Isa, T: Real>(x: T, rest: Option<T>) -> (T, T) {
    let (rounder, [head, tail]) = (T::constant(T::Format::rounder()), T::Format::LN_2);
    // With a fused product, the rest is only a rounding error.
    let whole = rest.filter(|_| !I::FUSES).map_or(x, |rest| x + rest);
    let shifted = mul_add::<I, T>(whole, T::constant(LOG2_E), rounder);
    let minus_n = rounder - shifted;
    let rough = mul_add::<I, T>(minus_n, T::constant(head), x);
    let r = mul_add::<I, T>(minus_n, T::constant(tail), rest.map_or(rough, |rest| rough + rest));
    (mul_add::<I, T>(r * r, polynomial::<I, T>(r, T::Format::EXP), r), shifted)
}

/// exp for arguments within `EXP_RANGE`, and NaN.
#[inline(always)]
fn exp_in_range<I: Isa, T: Real>(x: T) -> T {
    let (fraction, shifted) = exp_parts::<I, T>(x, None);
    (fraction + T::constant(1.0)).scaled(shifted)
}

#[inline(always)]
pub fn expm1<I: Isa, T: Ieee>(x: T) -> T {
    // Beyond this, either term is lost in the other.
    let (far, one) = (T::of(40.0), T::of(1.0));
    let (fraction, shifted) = exp_parts::<I, T>(select(x < -far, -far, x).at_most(T::EXP_RANGE[1]), None);
    let power = one.scaled(shifted);
    let near = mul_add::<I, T>(power, fraction, power - one);
    select(x > far, (fraction + one).scaled(shifted), near).with_sign_of(x)
}

#[inline(always)]
pub fn exp<I: Isa, T: Real>(x: T) -> T {
    let ([lowest, highest], zero) = (T::Format::EXP_RANGE, T::constant(0.0));
    // Underflowing to zero costs some CPUs a hundred cycles, and masked logits do it all the time.
    let in_range = x.if_below(T::constant(lowest), zero, x.at_most(T::constant(highest)));
    x.if_below(T::constant(lowest), zero, exp_in_range::<I, T>(in_range))
}

/// [`Ieee::split`], also for subnormal numbers.
#[inline(always)]
fn normalised<T: Ieee>(x: T) -> (T, T) {
    let subnormal = x < T::SMALLEST_NORMAL;
    let (m, e) = select(subnormal, x * T::of((1_u64 << T::FRACTION_BITS) as f64), x).split();
    (m, select(subnormal, e - T::of(T::FRACTION_BITS.into()), e))
}

/// ln(x) + `correction`, which is small.
#[inline(always)]
fn corrected_log<I: Isa, T: Ieee>(x: T, correction: T) -> T {
    let (m, e) = normalised(x);
    let f = m - T::of(1.0);
    let small = T::log_beyond_linear::<I>(f) + mul_add::<I, T>(e, T::LN_2[1], correction);
    let finite = mul_add::<I, T>(e, T::LN_2[0], f + small);
    let not_positive = select(x == T::ZERO, T::LOWEST, T::of(f64::NAN));
    select(x > T::ZERO, select(x == T::HIGHEST, x, finite), not_positive)
}

#[inline(always)]
pub fn log<I: Isa, T: Ieee>(x: T) -> T {
    corrected_log::<I, T>(x, -T::ZERO)
}

#[inline(always)]
pub fn log1p<I: Isa, T: Ieee>(x: T) -> T {
    let sum = x + T::of(1.0);
    let lost = x - (sum - T::of(1.0));
    select(sum == T::of(1.0), x, corrected_log::<I, T>(sum, lost / sum))
}

#[inline(always)]
pub fn atan2<I: Isa, T: Ieee>(y: T, x: T) -> T {
    let (rise, run, one) = (y.magnitude(), x.magnitude(), T::of(1.0));
    let slope = select(rise == run, T::from_bool(rise != T::ZERO), rise.minimum(run) / rise.maximum(run));
    let is_steep = slope > T::of(0.5);
    let t = select(is_steep, (slope - one) / (slope + one), slope);
    let small = mul_add::<I, T>(t, t * t * polynomial::<I, T>(t * t, T::ATAN), t);
    let octant = select(is_steep, small + T::of(FRAC_PI_4), small);
    let quadrant = select(rise > run, T::of(FRAC_PI_2) - octant, octant);
    select(one.with_sign_of(x) < T::ZERO, T::of(PI) - quadrant, quadrant).with_sign_of(y)
}

/// The angle `x` in turns, from -1/2 to 1/2, right even for the largest f32.
#[inline(always)]
fn turns<I: Isa>(x: f32) -> f64 {
    /// 1 / (2 pi) in pieces of 28 bits, whose products with an f32 are exact, and a remainder.
    const PIECES: [f64; 5] = [
        0.15915494039654732,
        2.6953480142255515e-09,
        4.038449450981451e-18,
        1.9241762118391763e-26,
        4.1707168783816406e-35,
    ];
    const REMAINDER: f64 = 3.877041902507235e-43;
    let (x, mut turns) = (f64::from(x), -0.0);
    for piece in PIECES {
        turns = mul_add::<I, _>(x, piece, turns);
        turns -= turns.round_ties_even();
    }
    mul_add::<I, _>(x, REMAINDER, turns)
}

/// sin(2 pi t) for |t| <= 1/4.
#[inline(always)]
fn sin_of_turns<I: Isa>(t: f64) -> f32 {
    const SERIES: &[f64] = &[
        -14.393966295455941,
        42.009779303153906,
        -76.70427987604262,
        81.60522617402967,
        -41.341702116744,
        6.283185307072264,
    ];
    (t * polynomial::<I, _>(t * t, SERIES)) as f32
}

#[inline(always)]
pub fn sin<I: Isa>(x: f32) -> f32 {
    let t = turns::<I>(x);
    select(x == 0.0, x, sin_of_turns::<I>(select(t.abs() > 0.25, 0.5_f64.copysign(t) - t, t)))
}

#[inline(always)]
pub fn cos<I: Isa>(x: f32) -> f32 {
    sin_of_turns::<I>(0.25 - turns::<I>(x).abs())
}

/// erf for |x| <= 1.
#[inline(always)]
fn erf_near<I: Isa, T: Ieee>(x: T) -> T {
    mul_add::<I, T>(x, polynomial::<I, T>(x * x, T::ERF_NEAR), x)
}

#[inline(always)]
pub fn erf<I: Isa, T: Ieee>(x: T) -> T {
    let (a, one) = (x.magnitude().at_most(T::ERF_END), T::of(1.0));
    let far = one - exp_in_range::<I, T>(polynomial::<I, T>(a - one, T::ERF_FAR));
    select(a < one, erf_near::<I, T>(a), far).with_sign_of(x)
}

/// Works in f64, whose spare bits keep large exponents accurate and small powers exact.
#[inline(always)]
pub fn pow<I: Isa>(x: f32, y: f32) -> f32 {
    /// log2((1 + s) / (1 - s)) / s, in s^2.
    const LOG2: &[f64] = &[
        0.28288502340748234,
        0.31990680380701336,
        0.41220922406110433,
        0.5770779426603044,
        0.9617966941122649,
        2.885390081777851,
    ];
    /// 2^r for |r| <= 1/2.
    const EXP2: &[f64] = &[
        1.325080551750225e-06,
        1.5303700711365693e-05,
        0.00015403475186530786,
        0.0013333478473685416,
        0.00961812913523614,
        0.055504109063258665,
        0.24022650695888503,
        0.6931471805568324,
        1.0,
    ];
    let a = x.abs();
    let (m, e) = f64::from(a).split();
    let s = (m - 1.0) / (m + 1.0);
    let log2 = mul_add::<I, _>(s, polynomial::<I, _>(s * s, LOG2), e);
    let log2 = select(a == 0.0, f64::NEG_INFINITY, select(a < f32::INFINITY, log2, a.into()));
    let power = (log2 * f64::from(y)).clamp(-200.0, 200.0);
    let shifted = power + f64::rounder();
    let size = polynomial::<I, _>(power - (shifted - f64::rounder()), EXP2).scaled(shifted) as f32;
    power_with_special_cases(x, y, size)
}

/// `x^y` as C defines it, where `size` is `|x|^y`.
#[inline(always)]
fn power_with_special_cases<T: Ieee>(x: T, y: T, size: T) -> T {
    let one = T::of(1.0);
    let is_odd = y.is_whole() & !(y * T::of(0.5)).is_whole();
    let is_undefined = (x < T::ZERO) & (x > T::LOWEST) & !y.is_whole();
    let is_one = (y == T::ZERO) | (x == one) | (x == -one) & (y.magnitude() == T::HIGHEST);
    select(is_one, one, select(is_undefined, T::of(f64::NAN), select(is_odd, size.with_sign_of(x), size)))
}
