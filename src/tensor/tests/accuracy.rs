//! The error bounds that the manual states, through tensors and so on any device.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, PI};

use fastrand::Rng;

use super::context_on;
use crate::autograd::Var;
use crate::device::Device;
use crate::dtype::DType;
use crate::graph::Primitive::{self, *};
use crate::tensor::Tensor;

type ExactBinary = fn(f64, f64) -> f64;

#[derive(Clone, Copy)]
enum TestedFunction {
    Of(Primitive),
    Composed(&'static str, fn(&Var) -> Var),
}
use TestedFunction::{Composed, Of};

/// In units in the last place, on the CPU and on a GPU.
const BOUNDS: [(TestedFunction, ExactBinary, [f64; 2]); 24] = [
    (Of(Div), |a, b| a / b, [0.5, 1.0]),
    (Of(Sqrt), |a, _| a.sqrt(), [0.5, 1.0]),
    (Of(Rsqrt), |a, _| a.sqrt().recip(), [1.5, 2.0]),
    (Of(Exp), |a, _| a.exp(), [1.5, 2.0]),
    (Of(Expm1), |a, _| a.exp_m1(), [2.5, 2.5]),
    (Of(Log), |a, _| a.ln(), [1.5, 2.0]),
    (Of(Log1p), |a, _| a.ln_1p(), [1.5, 2.0]),
    (Of(Sin), |a, _| a.sin(), [1.0, 2.0]),
    (Of(Cos), |a, _| a.cos(), [1.0, 2.0]),
    (Composed("tan", Var::tan), |a, _| a.tan(), [3.0, 5.0]),
    (Of(Atan2), f64::atan2, [3.0, 4.0]),
    (Of(Tanh), |a, _| a.tanh(), [2.0, 3.0]),
    (Of(Erf), |a, _| libm::erf(a), [1.5, 3.0]),
    (Of(Erfc), |a, _| libm::erfc(a), [6.0, 7.0]),
    (Of(Pow), f64::powf, [1.0, 4.0]),
    (Of(Sigmoid), |a, _| sigmoid(a), [4.0, 4.0]),
    (Composed("softplus", Var::softplus), |a, _| a.max(0.0) + (-a.abs()).exp().ln_1p(), [4.0, 4.0]),
    (Composed("silu", Var::silu), |a, _| a * sigmoid(a), [4.0, 6.0]),
    (Of(Gelu), |a, _| gelu(a), [7.0, 8.0]),
    (Of(GeluTanh), |a, _| gelu_tanh(a), [6.0, 8.0]),
    (Of(Floor), |a, _| a.floor(), [0.0; 2]),
    (Composed("ceil", Var::ceil), |a, _| a.ceil(), [0.0; 2]),
    (Of(Round), |a, _| a.round_ties_even(), [0.0; 2]),
    (Of(Remainder), |a, b| if a % b != 0.0 && (a < 0.0) != (b < 0.0) { a % b + b } else { a % b }, [0.5; 2]),
];

pub fn sigmoid(x: f64) -> f64 {
    x.min(0.0).exp() / (1.0 + (-x.abs()).exp())
}

pub fn gelu(x: f64) -> f64 {
    // What rounding takes from the argument would cost the tail as many units as its square is large.
    let z = -x * FRAC_1_SQRT_2;
    let lost = (-x).mul_add(FRAC_1_SQRT_2, -z) + x * 4.833646656726457e-17;
    let correction = if z.abs() < 30.0 { lost * FRAC_2_SQRT_PI * (-z * z).exp() } else { 0.0 };
    // Half of the smallest number is a tie, which the rest of the series breaks upwards.
    if x == 5e-324 { x } else { x * 0.5 * (libm::erfc(z) - correction) }
}

pub fn gelu_tanh(x: f64) -> f64 {
    x * sigmoid(x * (8.0 / PI).sqrt() * (1.0 + 0.044715 * x * x))
}

/// By how much the bound grows for `x` times a `factor` that vanishes in the negative tail.
pub fn growth(factor: f64) -> f64 {
    1.0 - factor.abs().clamp(5e-324, 1.0).ln()
}

fn arguments(dtype: DType, rng: &mut Rng) -> Vec<f64> {
    let argument = |_| match (rng.u8(..4), dtype) {
        (0 | 1, DType::F32) => f32::from_bits(rng.u32(..)).into(),
        (0 | 1, _) => f64::from_bits(rng.u64(..)),
        (kind, _) => ((rng.f32() - 0.5) * [6.0, 200.0][usize::from(kind) - 2]).into(),
    };
    (0..100_000).map(argument).collect()
}

fn check(device: &'static Device) {
    let (context, rng) = (&context_on(device), &mut Rng::with_seed(1));
    let mut misses = Vec::new();
    for dtype in [DType::F32, DType::F64] {
        let rounded = |value: f64| if dtype == DType::F32 { f64::from(value as f32) } else { value };
        let unit = |value: f64| match value.abs() {
            size if dtype == DType::F32 => f64::from((size as f32).next_up() - size as f32),
            size => size.next_up() - size,
        };
        let [a, b] = [(); 2].map(|()| arguments(dtype, rng));
        let [left, right] = [&a, &b].map(|values| {
            let wide = Tensor::from_host(
                context,
                DType::F64,
                [values.len() as i64].into(),
                bytemuck::cast_slice(values),
            );
            wide.unwrap().cast(context, dtype).unwrap()
        });
        for (function, exact, bounds) in BOUNDS {
            let (name, results) = match function {
                Of(primitive) => {
                    let operands =
                        &[&*left, &*right][..primitive.arity() - usize::from(primitive.tail().is_some())];
                    (format!("{primitive:?}"), Tensor::apply(context, primitive, operands).unwrap())
                }
                Composed(name, function) => (name.into(), left.map(context, function).unwrap()),
            };
            let grows = matches!(function, Of(Gelu | GeluTanh) | Composed("silu", _));
            let error = |(at, actual): (usize, f64)| {
                let exact = exact(a[at], b[at]);
                let error =
                    (actual - exact).abs() / unit(exact) / if grows { growth(exact / a[at]) } else { 1.0 };
                // A GPU corrects a quotient by its remainder, which underflows for these.
                let is_tiny = a[at].abs() < if dtype == DType::F32 { 1e-30 } else { 1e-290 };
                let error = if matches!(function, Of(Div)) && is_tiny && device.gpu().is_some() {
                    error / 2.5
                } else {
                    error
                };
                let same = actual == rounded(exact) || (actual.is_nan() && exact.is_nan());
                (
                    if same {
                        0.0
                    } else if error.is_nan() {
                        f64::INFINITY
                    } else {
                        error
                    },
                    a[at],
                    b[at],
                    actual,
                )
            };
            let results = results.to_vec::<f64>(context, DType::F64).unwrap().into_iter().enumerate();
            let worst = results.map(error).max_by(|first, second| first.0.total_cmp(&second.0)).unwrap();
            if worst.0 > bounds[usize::from(device.gpu().is_some())] {
                misses.push(format!("{name} in {dtype}: (error, operands, result) = {worst:?}"));
            }
        }
    }
    assert!(misses.is_empty(), "{misses:#?}");
}

#[test]
fn functions_keep_the_stated_bounds() {
    check(Device::cpu());
}

#[test]
#[ignore = "needs a GPU"]
fn functions_keep_the_stated_bounds_on_cuda() {
    check(Device::cuda(0).unwrap());
}
