//! The table of elementwise primitives. A new one is a row here and an export in `ffi`.

/// Hands the table to the macro `$then`, which expands the columns that it needs.
///
/// A row is `Name(operands): Class, "CUDA", CPU, [gradient for each operand];`.
/// - The CUDA expression is C++ over operands of type `T`, with the helpers of `kernel/cuda/prelude.cuh`.
/// - The CPU expression is branch-free Rust over the traits of `kernel::cpu::lane`.
/// - Gradients are `Term`s of `autograd::rules` over the operands, the result `y` and its gradient `g`.
macro_rules! primitives {
    ($then:ident) => {
        $then! {
            (g, y)
            Add(a, b): Number, "plus(a, b)", a.plus(b), [g, g];
            Sub(a, b): Number, "minus(a, b)", a.minus(b), [g, -g];
            Mul(a, b): Number, "times(a, b)", a.times(b), [g * b, g * a];
            // Not -g * a / (b * b), whose divisor overflows or vanishes first.
            Div(a, b): Float, "quotient(a, b)", a / b, [g / b, -(g / b) * y];
            Pow(a, b): Float, "pow(a, b)", a.pow(b), [
                b.equal(0.0).select(0.0, g * (b * a.with(Pow, b - 1.0))),
                (a.equal(0.0) * b.at_least(0.0)).select(0.0, g * (y * a.map(Log)))
            ];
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
            Exp(a): Float, "exp(a)", a.exp(), [g * y];
            Log(a): Float, "log(a)", a.log(), [g / a];
            Log1p(a): Float, "log1p(a)", a.log1p(), [g / (a + 1.0)];
            Sqrt(a): Float, "root(a)", a.sqrt(), [g / (y * 2.0)];
            Rsqrt(a): Float, "rsqrt(a)", T::of(1.0) / a.sqrt(), [g * -0.5 * (y * y * y)];
            Sin(a): Float, "sin(a)", a.sin(), [g * a.map(Cos)];
            Cos(a): Float, "cos(a)", a.cos(), [-(g * a.map(Sin))];
            Tanh(a): Float, "tanh(a)", a.tanh(), [g * (-(y * y) + 1.0)];
            Sigmoid(a): Float, "quotient(T(1), 1 + exp(-a))", T::of(1.0) / (T::of(1.0) + (-a).exp()), [g * (-y + 1.0) * y];
            Erf(a): Float, "erf(a)", a.erf(), [g * ((-(a * a)).map(Exp) * FRAC_2_SQRT_PI)];
            Gelu(a): Float, "a * T(0.5) * (1 + erf(a * T(0.70710678118654752)))", a * T::of(0.5) * (T::of(1.0) + (a * T::of(FRAC_1_SQRT_2)).erf()), [
                g * (((a * FRAC_1_SQRT_2).map(Erf) + 1.0) * 0.5 + a * ((a * a * -0.5).map(Exp) * (FRAC_1_SQRT_2 * FRAC_2_SQRT_PI / 2.0)))
            ];
            // The top `c` bits of SplitMix64's output number `b` from the seed `a`.
            RandomBits(a, b, c): Integer, "random_bits(a, b, c)", random_bits(a, b, c), [];
        }
    };
}
pub(crate) use primitives;

/// Which element types a primitive takes and gives. Within a kernel, its operands and its result
/// always share one lane, and masks are 0 and 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Any type, kept. Integers wrap.
    Number,
    /// Floats, to which integers are promoted.
    Float,
    /// i64 alone.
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
}

/// How elements are combined over axes. `Max` and `Min` let a NaN win.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Reduction {
    Sum,
    Max,
    Min,
}
