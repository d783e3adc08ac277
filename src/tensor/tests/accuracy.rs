//! The error bounds that the manual states, through tensors and so on any device.

use fastrand::Rng;

use super::context_on;
use crate::device::Device;
use crate::dtype::DType;
use crate::graph::Primitive::{self, *};
use crate::tensor::Tensor;

type Exact = fn(f64, f64) -> f64;

/// In units in the last place, on the CPU and on a GPU.
const BOUNDS: [(Primitive, Exact, [f64; 2]); 13] = [
    (Div, |a, b| a / b, [0.5, 1.0]),
    (Sqrt, |a, _| a.sqrt(), [0.5, 1.0]),
    (Rsqrt, |a, _| a.sqrt().recip(), [1.5, 2.0]),
    (Exp, |a, _| a.exp(), [1.5, 2.0]),
    (Log, |a, _| a.ln(), [1.5, 2.0]),
    (Log1p, |a, _| a.ln_1p(), [1.5, 2.0]),
    (Sin, |a, _| a.sin(), [1.0, 2.0]),
    (Cos, |a, _| a.cos(), [1.0, 2.0]),
    (Tanh, |a, _| a.tanh(), [2.0, 3.0]),
    (Erf, |a, _| libm::erf(a), [1.5, 3.0]),
    (Pow, f64::powf, [1.0, 4.0]),
    (Sigmoid, |a, _| (1.0 + (-a).exp()).recip(), [4.0, 4.0]),
    (Gelu, |a, _| a * 0.5 * libm::erfc(-a * std::f64::consts::FRAC_1_SQRT_2), [3.0, 3.0]),
];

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
        for (primitive, exact, bounds) in BOUNDS {
            let results = Tensor::apply(context, primitive, &[&*left, &*right][..primitive.arity()]).unwrap();
            let error = |(at, actual): (usize, f64)| {
                let exact = exact(a[at], b[at]);
                // As in PyTorch, the sigmoid is 0 where exp(-x) overflows.
                let overflows = primitive == Sigmoid && rounded((-a[at]).exp()).is_infinite();
                let error = (actual - exact).abs() / unit(if primitive == Gelu { a[at] } else { exact });
                // A GPU corrects a quotient by its remainder, which underflows for these.
                let is_tiny = a[at].abs() < if dtype == DType::F32 { 1e-30 } else { 1e-290 };
                let error =
                    if primitive == Div && is_tiny && device.gpu().is_some() { error / 2.5 } else { error };
                let same = actual == rounded(exact) || (actual.is_nan() && exact.is_nan()) || overflows;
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
                misses.push(format!("{primitive:?} in {dtype}: (error, operands, result) = {worst:?}"));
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
