//! Any tiling of any kernel must compile, and give what the CPU gives.

use std::collections::BTreeSet;
use std::sync::Arc;

use fastrand::Rng;

use super::entry::Generated;
use super::generate::generate;
use super::launch::Launcher;
use super::module::side_by_side;
use super::source::PRELUDE;
use super::tiling::Tiling;
use super::{Chip, nvrtc, row_search, search};
use crate::device::{Access, Device, Span};
use crate::dtype::{ComputeType, DType};
use crate::fuse::{Instruction, Kernel, Scan, Scatter, Sort, Work};
use crate::graph::{Class, Primitive, Reduction};
use crate::kernel::Compiled;
use crate::shape::Dims;
use crate::tensor::tests::layers::TestLayer;
use crate::tensor::tests::{context_on, strided};
use crate::tensor::{AxisReduction, Context, Distribution, Tensor};

pub(super) const HOPPER: Chip =
    Chip { multiprocessors: 132, architecture: 90, threads: 2048, shared_bytes: 228 << 10 };

pub(super) fn kernels_of(context: &Context, tensors: &[&Tensor]) -> Vec<Kernel> {
    let steps = context.plan(tensors).unwrap().steps.into_iter();
    steps.filter_map(|step| if let Work::Kernel(kernel) = step.work { Some(kernel) } else { None }).collect()
}

/// A product of broadcasts that is stored, and reduced in several ways.
fn random_kernel(rng: &mut Rng) -> Kernel {
    let context = &context_on(Device::cpu());
    let dtype = rng
        .choice([DType::F32, DType::F32, DType::F64, DType::F16, DType::BF16, DType::I64, DType::U8])
        .unwrap();
    let rank = rng.usize(1..=4);
    let size = |_| {
        (20_000_f64.powf((0.3 + rng.f64()) / rank as f64) as i64).max(2) * rng.choice([1, 1, 2, 4]).unwrap()
    };
    let space: Vec<_> = (0..rank).map(size).collect();
    let mut value = strided(context, rng, dtype, &space).unwrap();
    for primitive in [Primitive::Add, Primitive::Mul] {
        let shape: Vec<_> = space.iter().map(|&size| if rng.bool() { 1 } else { size }).collect();
        let operand = strided(context, rng, dtype, &shape).unwrap();
        context
            .evaluate(&[&value, &operand].map(|tensor| &**tensor)[usize::from(primitive == Primitive::Mul)..])
            .unwrap();
        value = Tensor::apply(context, primitive, &[&value, &operand]).unwrap();
    }
    let reducers = [
        AxisReduction::Sum,
        AxisReduction::Sum,
        AxisReduction::Extreme(Reduction::Max),
        AxisReduction::Extreme(Reduction::Min),
    ];
    let reduced = reducers.map(|reducer| {
        let axes: Vec<_> = (0..rank as i64).filter(|_| rng.bool()).collect();
        value.reduce(context, reducer, &axes, false).unwrap()
    });
    let wanted: Vec<_> =
        reduced.iter().filter(|_| rng.u8(..4) > 0).chain([&value]).map(|tensor| &**tensor).collect();
    kernels_of(context, &wanted).swap_remove(0)
}

/// Random contents for each of a kernel's buffers, the same on every device.
pub(super) fn buffers(context: &Arc<Context>, kernel: &Kernel) -> Vec<Arc<Tensor>> {
    let buffer = |number: usize| {
        let operands = kernel.operands().filter(|operand| operand.buffer == number);
        let reach = |strides: &Dims| {
            kernel
                .shape
                .iter()
                .zip(strides.iter())
                .map(|(size, &stride)| (size - 1) * stride.max(0))
                .sum::<i64>()
        };
        let count = operands.clone().map(|operand| operand.offset + reach(&operand.strides) + 1).max()?;
        let dtype = operands.clone().next()?.dtype;
        let range = Distribution::Uniform { low: 0.25, high: if dtype.is_float() { 0.75 } else { 9.0 } };
        let values = Tensor::random(
            context,
            if dtype.is_float() { dtype } else { DType::F32 },
            [count].into(),
            range,
            number as u64,
        );
        Some(values.unwrap().cast(context, dtype).unwrap())
    };
    (0..).map_while(buffer).collect()
}

pub(super) fn spans(context: &Context, buffers: &[Arc<Tensor>]) -> Vec<Span> {
    buffers.iter().map(|buffer| buffer.dense_span(context, Access::Write).unwrap()).collect()
}

pub(super) fn launch(context: &Context, kernel: &Kernel, compiled: &Compiled, spans: &[Span]) {
    let mut scalars = [0; 32];
    for value in &kernel.values {
        if let Instruction::Scalar(scalar) = value.instruction {
            let number = 0.75 + scalar as f64 / 8.0;
            scalars[scalar] = if value.compute_type == ComputeType::F64 {
                number.to_bits()
            } else {
                (number as f32).to_bits().into()
            };
        }
    }
    // SAFETY: `buffers` sized them for the kernel, and pooled memory is aligned.
    unsafe { compiled.launch(context.stream(), &[], &spans.iter().collect::<Vec<_>>(), &scalars) }.unwrap();
}

pub(super) fn results(context: &Arc<Context>, kernel: &Kernel, compiled: &Compiled) -> Vec<Vec<f64>> {
    let buffers = buffers(context, kernel);
    launch(context, kernel, compiled, &spans(context, &buffers));
    buffers.iter().map(|buffer| buffer.to_vec(context, DType::F64).unwrap()).collect()
}

fn compile(generated: &Generated, architecture: u32) {
    for source in generated.entries.iter().map(|entry| &entry.source) {
        if let Err(cause) = nvrtc::compile(&format!("{PRELUDE}{source}"), architecture) {
            panic!("{cause} in\n{source}");
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_every_primitive_and_cast_in_every_type() {
    let context = &context_on(Device::cpu());
    for dtype in DType::ALL {
        let x = Tensor::empty(context, dtype, [7].into()).unwrap();
        let suits = |primitive: &&Primitive| primitive.class() != Class::Integer || dtype == DType::I64;
        let mut values: Vec<_> = Primitive::ALL
            .iter()
            .filter(suits)
            .filter_map(|&primitive| Tensor::apply(context, primitive, &vec![&*x; primitive.arity()]).ok())
            .collect();
        values.extend(DType::ALL.map(|other| x.cast(context, other).unwrap()));
        let kernels = kernels_of(context, &values.iter().map(|value| &**value).collect::<Vec<_>>());
        assert!(
            kernels
                .iter()
                .flat_map(|kernel| &kernel.values)
                .filter(|value| matches!(value.instruction, Instruction::Apply(..)))
                .count()
                > 24
        );
        let calls = [
            Work::Scan(Scan { dtype: dtype.accumulator(), outer: 2, length: 40, inner: 3 }),
            Work::Sort(Sort { dtype, rows: 2, length: 3000, descending: false, wanted: 3000 }),
            Work::Scatter(Scatter {
                from: dtype,
                to: dtype,
                count: 4000,
                width: 1000,
                adds: true,
                has_base: true,
                alignment: 16,
                unsorted: None,
            }),
        ];
        let works = kernels.into_iter().map(Work::Kernel).chain(calls);
        works.for_each(|work| {
            compile(&generate(&work, HOPPER).unwrap(), if dtype.is_half() { 75 } else { 90 })
        });
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_gives_ptx_for_a_gpu_that_it_does_not_know() {
    let generated = generate(&Work::Kernel(random_kernel(&mut Rng::with_seed(1))), HOPPER).unwrap();
    let code = |architecture| {
        nvrtc::compile(&format!("{PRELUDE}{}", generated.entries[0].source), architecture).unwrap()
    };
    assert!(code(90).starts_with(b"\x7fELF"));
    assert!(String::from_utf8(code(95)).unwrap().contains(".target sm_90\n"));
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_random_tilings() {
    for seed in 0..24 {
        let rng = &mut Rng::with_seed(seed);
        let kernel = random_kernel(rng);
        compile(&Generated::default().with_tiled(&kernel, &search::wander(&kernel, HOPPER, 12, rng)), 90);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn random_tilings_agree_with_the_cpu_and_repeat_on_cuda() {
    let (cpu, gpu) = (context_on(Device::cpu()), context_on(Device::cuda(0).unwrap()));
    let mut cases = Vec::new();
    for seed in 0..40 {
        let rng = &mut Rng::with_seed(seed);
        let kernel = random_kernel(rng);
        cases.extend(
            [0, 6, 12, 40].map(|turns| (kernel.clone(), search::wander(&kernel, HOPPER, turns, rng))),
        );
    }
    let launchers = side_by_side(&cases, |(kernel, tiling)| {
        Launcher::of_source(gpu.device(), &Generated::default().with_tiled(kernel, tiling))
    });
    for ((kernel, tiling), launcher) in cases.iter().zip(launchers.unwrap()) {
        let expected =
            results(&cpu, kernel, &Compiled::new(cpu.device(), &Work::Kernel(kernel.clone())).unwrap());
        let compiled = Compiled::Cuda(Arc::new(launcher));
        let actual = results(&gpu, kernel, &compiled);
        assert!(actual == results(&gpu, kernel, &compiled), "{tiling:?} does not repeat {kernel:?}");
        for output in &kernel.outputs {
            let tolerance = match (output.reduction, output.to.dtype) {
                (Some(Reduction::Sum), DType::F16 | DType::BF16) => 1e-2,
                (Some(Reduction::Sum), DType::F32 | DType::F64) => 1e-4,
                _ => 0.0,
            };
            let (actual, expected) = (&actual[output.to.buffer], &expected[output.to.buffer]);
            let wrong = actual
                .iter()
                .zip(expected)
                .enumerate()
                .find(|(_, (a, e))| a != e && !((*a - *e).abs() / e.abs()).le(&tolerance));
            assert_eq!(wrong, None, "{output:?} with {tiling:?} of {kernel:?}");
        }
    }
}

/// The kernels of random layers that keep rows, each with its best tiling and some others that can run.
fn row_cases(seeds: u64, chip: Chip) -> Vec<(Kernel, Option<Tiling>)> {
    let mut cases = Vec::new();
    for seed in 0..seeds {
        let rng = &mut Rng::with_seed(seed);
        let dtype = rng.choice([DType::F32, DType::BF16, DType::BF16, DType::F16, DType::F64]).unwrap();
        let length =
            (3.0 * 20_000_f64.powf(rng.f64())) as i64 * rng.choice([1, 1, 2, 8]).unwrap() % 70_000 + 2;
        let others = (rng.i64(300_000..2_000_000) / length).max(3);
        let (shape, axis) = match rng.u8(..6) {
            0 => (vec![length.min(700), others], 0),
            1 => (vec![others / 12 + 2, length.min(700), rng.i64(2..40)], 1),
            2 => (vec![length], 0),
            _ => (vec![others, length], 1),
        };
        for step in TestLayer::ALL[seed as usize % 4]
            .plans(dtype, &shape, axis)
            .into_iter()
            .flat_map(|plan| plan.steps)
        {
            let Work::Kernel(kernel) = step.work else { continue };
            let search = row_search::RowSearch::new(&kernel, kernel.row_axes(), chip);
            let candidates = if kernel.row_axes().is_empty() { continue } else { search.candidates() };
            let some = (0..3).filter_map(|_| rng.choice(&candidates).copied());
            let tilings: Vec<_> = [None, search.best()].into_iter().chain(some.map(Some)).collect();
            cases.extend(tilings.into_iter().map(|tiling| (kernel.clone(), tiling)));
        }
    }
    cases
}

fn generate_row_case((kernel, tiling): &(Kernel, Option<Tiling>), chip: Chip) -> Generated {
    tiling.map_or_else(
        || super::generate::in_stages(kernel, chip),
        |tiling| Generated::default().with_tiled(kernel, &tiling),
    )
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_kernels_that_keep_rows_and_batches() {
    let turing = Chip { multiprocessors: 40, architecture: 75, threads: 1024, shared_bytes: 64 << 10 };
    for (seeds, chip) in [(4, HOPPER), (1, turing)] {
        row_cases(seeds, chip)
            .iter()
            .for_each(|case| compile(&generate_row_case(case, chip), chip.architecture));
    }
    let batch = generate(&Work::Batch(vec![random_kernel(&mut Rng::with_seed(1)); 3]), HOPPER).unwrap();
    assert!(batch.entries.len() <= 2);
    compile(&batch, 90);
}

#[test]
#[ignore = "needs a GPU"]
fn rows_agree_with_the_cpu_and_repeat_in_any_tiling_on_cuda() {
    let (cpu, gpu) = (context_on(Device::cpu()), context_on(Device::cuda(0).unwrap()));
    let chip = gpu.device().gpu().unwrap().into();
    let cases = row_cases(40, chip);
    let launchers =
        side_by_side(&cases, |case| Launcher::of_source(gpu.device(), &generate_row_case(case, chip)));
    for ((kernel, tiling), launcher) in cases.iter().zip(launchers.unwrap()) {
        let expected =
            results(&cpu, kernel, &Compiled::new(cpu.device(), &Work::Kernel(kernel.clone())).unwrap());
        let compiled = Compiled::Cuda(Arc::new(launcher));
        let actual = results(&gpu, kernel, &compiled);
        assert!(actual == results(&gpu, kernel, &compiled), "{tiling:?} does not repeat {kernel:?}");
        for to in kernel.outputs.iter().map(|output| output.to) {
            let (actual, expected) = (&actual[to.buffer], &expected[to.buffer]);
            let scale = expected
                .iter()
                .filter(|value| value.is_finite())
                .fold(0.0, |most, value| value.abs().max(most));
            let tolerance = scale * if to.dtype.is_half() { 1e-2 } else { 2e-4 };
            let wrong =
                actual.iter().zip(expected).position(|(a, e)| a != e && !(a - e).abs().le(&tolerance));
            let wrong = wrong.map(|at| (at, actual[at], expected[at]));
            assert_eq!(wrong, None, "{to:?} with {tiling:?} of {kernel}");
        }
    }
}

#[test]
fn a_batch_size_that_keeps_changing_needs_few_kernels() {
    let context = &context_on(Device::cpu());
    let mut sources = BTreeSet::new();
    for rows in (100..4000).step_by(13) {
        let [x, scale, upstream] = [[rows, 512], [1, 512], [rows, 512]]
            .map(|shape| Tensor::empty(context, DType::F32, shape.into()).unwrap());
        scale.set_requires_grad(true).unwrap();
        let y = Tensor::apply(context, Primitive::Mul, &[&x, &scale]).unwrap();
        y.backward(context, Some(&upstream), false).unwrap();
        let generated = kernels_of(context, &[&y])
            .into_iter()
            .filter_map(|kernel| generate(&Work::Kernel(kernel), HOPPER));
        sources.extend(generated.flat_map(|generated| generated.entries).map(|entry| entry.source));
    }
    assert!((1..=10).contains(&sources.len()), "300 sizes need {} kernels", sources.len());
}

#[test]
fn misaligned_rows_are_not_written_in_short_pieces() {
    let context = &context_on(Device::cpu());
    let [x, a, b, upstream] = [[2048, 35, 663], [1, 1, 663], [2048, 1, 663], [2048, 35, 663]]
        .map(|shape| Tensor::empty(context, DType::F16, shape.into()).unwrap());
    [&x, &a, &b].iter().for_each(|input| input.set_requires_grad(true).unwrap());
    let sum = Tensor::apply(context, Primitive::Add, &[&x, &a]).unwrap();
    let y = Tensor::apply(context, Primitive::Sub, &[&sum, &b]).unwrap();
    y.backward(context, Some(&upstream), false).unwrap();
    let kernels = kernels_of(context, &[&y]);
    let largest = kernels.iter().max_by_key(|kernel| kernel.shape.count()).unwrap();
    let tiling = search::choose(largest, HOPPER);
    assert!(tiling.splits[2].extent() >= 128, "{tiling:?}");
}

#[test]
fn one_thread_alone_stores_a_single_element() {
    let context = &context_on(Device::cpu());
    let x = Tensor::empty(context, DType::F32, [1, 1].into()).unwrap();
    let doubled = Tensor::apply(context, Primitive::Add, &[&x, &x]).unwrap();
    let kernel = kernels_of(context, &[&doubled]).remove(0);
    let source = &generate(&Work::Kernel(kernel), HOPPER).unwrap().entries[0].source;
    let stores: Vec<_> = source.lines().filter(|line| line.contains("(to + ")).collect();
    assert!(matches!(stores[..], [store] if store.trim_start().starts_with("if (in0_0) ")), "{source}");
}
