//! The table of elementwise primitives. A new one is a row here and an export in `ffi`.

/// Hands the table to the macro `$then`, which expands the columns that it needs.
///
/// A row is `Name(operands): Class, "CUDA", CPU, [gradient for each operand];`.
/// - The CUDA expression is C++ over operands of type `T`, with the helpers of `kernel/cuda/prelude.cuh`.
/// - The CPU expression is branch-free Rust over the traits of `kernel::cpu::number`.
/// - Gradients are `Term`s of `autograd::rules` over the operands, the result `y` and its gradient `g`.
///   They must not cancel in either tail, as `1 - y * y` does for tanh.
macro_rules! primitives {
    ($then:ident) => {
        $then! {
            (g, y)
            Add(a, b): Number, "plus(a, b)", a.plus(b), [g, g];
            Sub(a, b): Number, "minus(a, b)", a.minus(b), [g, -g];
            Mul(a, b): Number, "times(a, b)", a.times(b), [g * b, g * a];
            // Not -g * a / (b * b), whose divisor overflows or vanishes first.
            Div(a, b): Float, "quotient(a, b)", a / b, [g / b, -(g / b) * y];
            // Zero where `a` is, even if `b` is infinite or NaN.
            MulOrZero(a, b): Float, "a == 0 ? a : a * b", if a == T::ZERO { a } else { a * b }, [g.with(MulOrZero, b), a.with(MulOrZero, g)];
            // No `select` hides an infinite term here, since the next derivative would multiply it by 0.
            Pow(a, b): Float, "pow(a, b)", a.pow(b), [
                b.with(MulOrZero, g).with(MulOrZero, a.with(Pow, b - 1.0)),
                g * (y * (a.equal(0.0) * b.at_least(0.0)).select(1.0, a).map(Log))
            ];
            IntegerPow(a, b): Integer, "integer_power(a, b)", integer_power(a, b), [];
            Remainder(a, b): Number, "modulo(a, b)", a.modulo(b), [
                g,
                -g * b.equal(0.0).select(a / b, y.equal(b).select(-1.0, ((a - y) / b).map(Round)))
            ];
            Atan2(a, b): Float, "atan2(a, b)", a.atan2(b), [g * b.over_squared_norm(a), -g * a.over_squared_norm(b)];
            Maximum(a, b): Number, "maximum(a, b)", a.maximum(b), [g.share_unless(a.less(b), a.equal(b)), g.share_unless(b.less(a), a.equal(b))];
            Minimum(a, b): Number, "minimum(a, b)", a.minimum(b), [g.share_unless(b.less(a), a.equal(b)), g.share_unless(a.less(b), a.equal(b))];
            Clamp(a, b, c): Number, "minimum(maximum(a, b), c)", a.maximum(b).minimum(c), [
                (a.at_least(b) * c.at_least(a)).select(g, 0.0),
                (a.less(b) * b.less(c)).select(g, 0.0),
                (c.less(a) + c.less(b)).select(g, 0.0)
            ];
            Less(a, b): Compare, "a < b", T::from_bool(a < b), [];
            LessEqual(a, b): Compare, "a <= b", T::from_bool(a <= b), [];
            Equal(a, b): Compare, "a == b", T::from_bool(a == b), [];
            NotEqual(a, b): Compare, "a != b", T::from_bool(a != b), [];
            Where(a, b, c): Select, "a != 0 ? b : c", if a != T::ZERO { b } else { c }, [a, a.select(g, 0.0), a.select(0.0, g)];
            Neg(a): Number, "negated(a)", a.negated(), [-g];
            Abs(a): Number, "magnitude(a)", a.magnitude(), [g * a.map(Sign)];
            Sign(a): Number, "T(a > 0) - T(a < 0)", T::from_bool(a > T::ZERO).minus(T::from_bool(a < T::ZERO)), [g.zeros()];
            Relu(a): Number, "a < 0 ? T(0) : a", if a < T::ZERO { T::ZERO } else { a }, [a.at_most(0.0).select(0.0, g)];
            Floor(a): Float, "floor(a)", a.floor(), [g.zeros()];
            Round(a): Float, "rint(a)", a.round(), [g.zeros()];
            RoundToOdd(a): Number, "round_to_odd(a)", a.round_to_odd(), [];
            // floor(log2(|a|)), or 0 where that is not finite.
            Exponent(a): Float, "a != 0 && isfinite(a) ? logb(a) : T(0)", a.exponent(), [];
            // `a * 2^b`, for a whole `b`.
            Ldexp(a, b): Float, "ldexp(a, (int)rint(fmin(fmax(b, T(-4096)), T(4096))))", a.ldexp(b), [g.with(Ldexp, b), g.zeros()];
            // The power of two that brings the larger of two magnitudes to between 1 and 2, or the nearest normal one.
            UnitScale(a, b): Float, "unit_scale(fmax(a, b))", a.maximum(b).unit_scale(), [];
            Exp(a): Float, "exp(a)", a.exp(), [g * y];
            Expm1(a): Float, "expm1(a)", a.expm1(), [g * a.map(Exp)];
            Log(a): Float, "log(a)", a.log(), [g / a];
            Log1p(a): Float, "log1p(a)", a.log1p(), [g / (a + 1.0)];
            Sqrt(a): Float, "root(a)", a.sqrt(), [g / (y * 2.0)];
            Rsqrt(a): Float, "rsqrt(a)", T::of(1.0) / a.sqrt(), [g * -0.5 * y * y * y];
            Sin(a): Float, "sin(a)", a.sin(), [g * a.map(Cos)];
            Cos(a): Float, "cos(a)", a.cos(), [-(g * a.map(Sin))];
            // 1 - |tanh(a)|, which is `b` in the next two rows.
            TanhTail(a): Float, "tanh_tail(a)", a.tanh_tail(), [];
            Tanh(a, b): Float, "tanh_from(a, b)", a.tanh_from(b), [g * a.with(TanhSlope, b)];
            TanhSlope(a, b): Float, "b * (2 - b)", b * (T::of(2.0) - b), [g * y * -2.0 * a.with(Tanh, b)];
            // sigmoid(-|a|), likewise.
            SigmoidTail(a): Float, "sigmoid_tail(a)", a.sigmoid_tail(), [];
            Sigmoid(a, b): Float, "a < 0 ? b : 1 - b", if a < T::ZERO { b } else { T::of(1.0) - b }, [g * a.with(SigmoidSlope, b)];
            SigmoidSlope(a, b): Float, "b * (1 - b)", b * (T::of(1.0) - b), [g * y * (a * -0.5).map(Tanh)];
            Erf(a): Float, "erf(a)", a.erf(), [g * ((-(a * a)).map(Exp) * FRAC_2_SQRT_PI)];
            Erfc(a): Float, "erfc(a)", a.erfc(), [g * ((-(a * a)).map(Exp) * -FRAC_2_SQRT_PI)];
            Gelu(a): Float, "a * normal(a).below", a.gelu(), [g * a.map(GeluSlope)];
            GeluSlope(a): Float, "gelu_slope(a)", a.gelu_slope(), [g * a.gelu_curvature()];
            GeluTanh(a): Float, "gelu_tanh(a).value", a.gelu_tanh(), [g * a.map(GeluTanhSlope)];
            GeluTanhSlope(a): Float, "gelu_tanh(a).slope", a.gelu_tanh_slope(), [g * a.gelu_tanh_curvature()];
            // The top `c` bits of SplitMix64's output number `b` from the seed `a`.
            RandomBits(a, b, c): Integer, "random_bits(a, b, c)", random_bits(a, b, c), [];
        }
    };
}
pub(crate) use primitives;

/// 1 / sqrt(2 pi).
pub const NORMAL_PEAK: f64 = 0.3989422804014327;
/// The tanh form of gelu is `x * sigmoid(x * (linear + cubic * x^2))`.
pub const GELU_TANH: [f64; 2] = [4.0 * NORMAL_PEAK, 4.0 * NORMAL_PEAK * 0.044715];

/// Which element types a primitive takes and gives. Within a kernel, its operands and its result
/// always share one compute type, and masks are 0 and 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Any type, kept. Integers wrap.
    Number,
    /// Floats, to which integers are promoted.
    Float,
    /// Integers alone.
    Integer,
    /// Any type, giving bool.
    Compare,
    /// A bool, then operands as for `Number`.
    Select,
}

macro_rules! define_primitives {
    ($_names:tt $($name:ident($($operand:ident),+): $class:ident, $cuda:literal, $cpu:expr, $gradients:tt;)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum Primitive {
            $($name),+
        }

        impl Primitive {
            #[cfg(test)]
            pub const ALL: &[Self] = &[$(Self::$name),+];

            pub const fn class(self) -> Class {
                match self {
                    $(Self::$name => Class::$class),+
                }
            }

            pub const fn operand_names(self) -> &'static [&'static str] {
                match self {
                    $(Self::$name => &[$(stringify!($operand)),+]),+
                }
            }

            pub const fn cuda(self) -> &'static str {
                match self {
                    $(Self::$name => $cuda),+
                }
            }
        }
    };
}
primitives!(define_primitives);

impl Primitive {
    pub const fn arity(self) -> usize {
        self.operand_names().len()
    }

    /// What gives its second operand from its first. That holds the costly part, which a function and its
    /// derivatives then share.
    pub const fn tail(self) -> Option<Self> {
        match self {
            Self::Tanh | Self::TanhSlope => Some(Self::TanhTail),
            Self::Sigmoid | Self::SigmoidSlope => Some(Self::SigmoidTail),
            _ => None,
        }
    }
}

/// How elements are combined over axes. `Max` and `Min` let a NaN win.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Reduction {
    Sum,
    Max,
    Min,
}
