//! Random kernels over random layouts, against the plain evaluator.

use fastrand::Rng;

use super::case::{Case, ComputeValue, TestBuffer};
use super::plain;
use crate::dtype::{ComputeType, DType};
use crate::fuse::{Instruction, Operand, Output};
use crate::graph::{Class, Primitive, Reduction};
use crate::kernel::cpu::isa::Level;
use crate::kernel::cpu::jit::TRANSLATED;
use crate::kernel::cpu::schedule::Grain;
use crate::shape::{Axes, Dims};

fn shape(rng: &mut Rng, most: i64) -> Dims {
    let (rank, mut sizes) = (*rng.choice(&[1, 2, 2, 2, 3, 3, 3, 4, 5, 8]).unwrap(), Vec::new());
    for left in (0..rank).rev() {
        let room = ((most / sizes.iter().product::<i64>()) >> left).max(2);
        let largest = *rng.choice(&[4, 17, 70, room, room]).unwrap();
        sizes.push(rng.i64(2..=largest.min(room)));
    }
    rng.shuffle(&mut sizes);
    if rng.u8(..50) == 0 { [1].into() } else { sizes.into_iter().collect() }
}

fn axes(rng: &mut Rng, rank: usize) -> Axes {
    (0..rank).filter(|_| rng.bool()).collect()
}

pub fn element(rng: &mut Rng, compute_type: ComputeType) -> ComputeValue {
    match rng.u16(..4000) {
        _ if compute_type == ComputeType::I64 => {
            ComputeValue::Integer(rng.i64(..) >> rng.choice([0, 40, 61, 61]).unwrap())
        }
        0 => ComputeValue::Float(rng.choice([f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 1e-42]).unwrap()),
        1..400 => ComputeValue::Float(rng.i8(-2..3).into()),
        _ => ComputeValue::Float(rng.f64() * 4.0 - 1.0),
    }
}

/// Perhaps transposed. With `is_view`, perhaps also with gaps and running backwards.
fn operand(rng: &mut Rng, case: &mut Case, dtype: DType, missing: Axes, is_view: bool) -> Operand {
    let shape = case.kernel.shape;
    let mut order: Vec<_> = (Axes::all(shape.len()) - missing).iter().rev().collect();
    if rng.u8(..4) == 0 {
        rng.shuffle(&mut order);
    }
    let is_view = is_view && rng.u8(..3) == 0;
    let (mut strides, mut offset, mut step) = (Dims::filled(shape.len(), 0), 0, 1);
    for axis in order {
        step = step * (1 + i64::from(is_view && rng.u8(..5) == 0)) + i64::from(is_view && rng.u8(..3) == 0);
        strides[axis] = if is_view && rng.u8(..4) == 0 { -step } else { step };
        offset += (shape[axis] - 1) * (-strides[axis]).max(0);
        step *= shape[axis];
    }
    let mut buffer = TestBuffer::of(dtype, step as usize, |_| element(rng, dtype.compute_type()));
    if dtype == DType::Bool {
        buffer.bytes.fill_with(|| rng.u8(..3) * 127);
    }
    case.operand(buffer, offset, strides)
}

fn dtype_in(rng: &mut Rng, compute_type: ComputeType) -> DType {
    let others: Vec<_> =
        DType::ALL.into_iter().filter(|dtype| dtype.compute_type() == compute_type).collect();
    if rng.bool() { compute_type.dtype() } else { rng.choice(others).unwrap() }
}

fn add_value(rng: &mut Rng, case: &mut Case, main: ComputeType) {
    let (rank, count) = (case.kernel.shape.len(), case.kernel.values.len());
    let compute_type = if rng.u8(..10) == 0 {
        rng.choice([ComputeType::F32, ComputeType::F64, ComputeType::I64]).unwrap()
    } else {
        main
    };
    let peers: Vec<_> =
        (0..count).filter(|&value| case.kernel.values[value].compute_type == compute_type).collect();
    let peer = |rng: &mut Rng| *rng.choice(&peers).unwrap();
    match rng.u8(..20) {
        0 => case.scalar(compute_type, element(rng, compute_type)),
        1 if compute_type == ComputeType::I64 => {
            let strides = (0..rank).map(|_| rng.i64(-2..3)).collect();
            case.push(Instruction::Index { offset: rng.i64(-9..9), strides }, compute_type)
        }
        2 | 3 if peers.len() < count => {
            let others: Vec<_> = (0..count).filter(|value| !peers.contains(value)).collect();
            case.push(Instruction::Convert(rng.choice(others).unwrap()), compute_type)
        }
        kind if kind < 7 || peers.len() < 2 => {
            let (dtype, missing) =
                (dtype_in(rng, compute_type), if rng.bool() { Axes::NONE } else { axes(rng, rank) });
            let from = operand(rng, case, dtype, missing, true);
            case.load(from)
        }
        7 | 8 => case.push(Instruction::Narrow(dtype_in(rng, compute_type), peer(rng)), compute_type),
        9..13 => case.apply(Primitive::Mul, &[peer(rng), peer(rng)]),
        _ => {
            let excluded = if compute_type == ComputeType::I64 { Class::Float } else { Class::Integer };
            let primitives: Vec<_> =
                Primitive::ALL.iter().filter(|primitive| primitive.class() != excluded).collect();
            case.apply(*rng.choice(primitives).unwrap(), &[peer(rng), peer(rng), peer(rng)])
        }
    };
}

fn add_output(rng: &mut Rng, case: &mut Case, value: usize) {
    let (compute_type, rank) = (case.kernel.values[value].compute_type, case.kernel.shape.len());
    let reduction = rng.choice([None, None, None, Some(0), Some(0), Some(0), Some(1), Some(2)]).unwrap();
    let reduction = reduction.map(|kind| [Reduction::Sum, Reduction::Max, Reduction::Min][kind]);
    let is_free = |load: &&Operand| case.kernel.outputs.iter().all(|output| output.to.buffer != load.buffer);
    let twins = case
        .kernel
        .loads()
        .filter(is_free)
        .filter(|load| load.dtype.compute_type() == compute_type && load.varies() == Axes::all(rank));
    let to = match rng.choice(twins.copied().collect::<Vec<_>>()) {
        Some(twin) if reduction.is_none() && rng.bool() => twin,
        _ => {
            let (dtype, missing) =
                (dtype_in(rng, compute_type), if reduction.is_some() { axes(rng, rank) } else { Axes::NONE });
            let dtype =
                if dtype == DType::Bool && reduction == Some(Reduction::Sum) { DType::F32 } else { dtype };
            operand(rng, case, dtype, missing, reduction.is_none())
        }
    };
    case.kernel.outputs.push(Output { value, to, reduction });
}

fn case(rng: &mut Rng, most: i64) -> Case {
    let mut case = Case::new(shape(rng, most));
    let main = rng
        .choice([ComputeType::F32, ComputeType::F32, ComputeType::F32, ComputeType::F64, ComputeType::I64])
        .unwrap();
    (0..rng.u8(1..12)).for_each(|_| add_value(rng, &mut case, main));
    for value in 0..case.kernel.values.len() {
        let is_used = case.kernel.values.iter().any(|user| user.instruction.operands().contains(&value));
        (0..u8::from(!is_used) + u8::from(rng.u8(..6) == 0)).for_each(|_| add_output(rng, &mut case, value));
    }
    case
}

/// Whether it ran as machine code.
fn check(seed: u64, most: i64, grain: impl Fn(&mut Rng) -> Grain) -> bool {
    let rng = &mut Rng::with_seed(seed);
    let (case, grain) = (case(rng, most), grain(rng));
    // The best set has the most code of its own.
    let level = rng.choice(Level::available().chain(Level::available().last()).collect::<Vec<_>>()).unwrap();
    compare(seed, case, level, grain)
}

/// Steps stand in for machine code that cannot be made, so equal results alone would not show its loss.
pub fn compare_machine_code(case: &Case, grain: Grain) {
    for level in Level::available() {
        let made = compare(0, case.clone(), level, grain);
        assert_eq!(made, level.jit_set().is_some(), "machine code with {level:?} for {:?}", case.kernel);
    }
}

/// Whether it ran as machine code.
pub fn compare(seed: u64, mut case: Case, level: Level, grain: Grain) -> bool {
    let rng = &mut Rng::with_seed(seed);
    let (expected, magnitudes) = plain::evaluate(&case, level);
    let mut again = case.clone();
    let made = case.run(level, grain, 0).has_machine_code();
    again.run(level, Grain { jit_from: if rng.bool() { i64::MAX } else { 0 }, ..grain }, 8 * rng.usize(..8));
    for (first, second) in case.buffers.iter().zip(&again.buffers) {
        let bits = |element| match element {
            ComputeValue::Float(x) => if x.is_nan() { f64::NAN } else { x }.to_bits(),
            ComputeValue::Integer(x) => x as u64,
        };
        let mut pairs = (0..first.count()).map(|at| (first.get(at), second.get(at)));
        if let Some(pair) = pairs.find(|&(first, second)| bits(first) != bits(second)) {
            panic!("seed {seed} depends on its addresses or on machine code: {pair:?} in {:?}", case.kernel);
        }
    }
    for (number, (actual, expected)) in case.buffers.iter().zip(&expected).enumerate() {
        let output = case.kernel.outputs.iter().find(|output| output.to.buffer == number);
        let reduction = output.and_then(|output| output.reduction);
        let (epsilon, smallest, largest) = match actual.dtype {
            DType::F16 => (1e-3, 1e-7, 6e4),
            DType::BF16 => (8e-3, 1e-40, 3e38),
            DType::F32 => (4e-6, 1e-44, 3e38),
            _ => (1e-12, 0.0, 1e308),
        };
        for (at, &magnitude) in magnitudes[number].iter().enumerate() {
            let (actual, expected) = (actual.get(at), expected.get(at));
            let agree = match (actual, expected, reduction) {
                (ComputeValue::Float(a), ComputeValue::Float(b), _) if a.is_nan() && b.is_nan() => true,
                (ComputeValue::Float(a), ComputeValue::Float(b), None) => a.to_bits() == b.to_bits(),
                (ComputeValue::Float(a), ComputeValue::Float(b), Some(Reduction::Sum)) => {
                    let may_overflow = magnitude > largest && !(a.is_finite() && b.is_finite());
                    may_overflow || (a - b).abs() <= epsilon * magnitude + smallest
                }
                _ => actual == expected,
            };
            assert!(
                agree,
                "seed {seed}, buffer {number}[{at}]: {actual:?}, not {expected:?}, in {:?}",
                case.kernel
            );
        }
    }
    made
}

fn seeds(first: u64, count: u64) -> std::ops::Range<u64> {
    first..first + count * crate::settings::test_rounds()
}

#[test]
fn random_kernels_in_tiny_tiles_and_tasks_match_the_plain_evaluator() {
    let grain = |rng: &mut Rng| Grain {
        tile_bytes: 16 << rng.u8(..7),
        task_work: 1 << rng.u8(4..16),
        prefetch_from: 64,
        non_temporal_from: 1 << rng.u8(..20),
        jit_from: 0,
        hoist_from: 0,
        ..Grain::TUNED
    };
    let made = seeds(0, 1500).filter(|&seed| check(seed, 3000, grain)).count();
    let has_loops = Level::available().any(|level| level.jit_set().is_some());
    assert_eq!(made > seeds(0, 1500).count() / 4, has_loops, "{made} kernels ran as machine code");
}

#[test]
fn random_kernels_in_the_usual_grain_match_the_plain_evaluator() {
    seeds(1 << 32, 300).for_each(|seed| _ = check(seed, 200, |_| Grain::TUNED));
    seeds(2 << 32, 60).for_each(|seed| _ = check(seed, 100_000, |_| Grain::TUNED));
}

#[test]
fn transposes_of_every_width_match_the_plain_evaluator() {
    let (rng, grain) = (&mut Rng::with_seed(7), Grain { non_temporal_from: 0, jit_from: 0, ..Grain::TUNED });
    for dtype in [DType::U8, DType::BF16, DType::F32, DType::F64] {
        for [rows, columns] in [[192, 256], [203, 171], [3, 12_000]] {
            let mut case = Case::new([rows, columns].into());
            let [from, across, along] = [[1, rows], [1, rows], [columns, 1]].map(|strides| {
                let buffer =
                    TestBuffer::of(dtype, (rows * columns) as usize, |_| element(rng, dtype.compute_type()));
                case.operand(buffer, 0, strides.into())
            });
            let value = case.load(from);
            case.kernel.outputs.extend([across, along].map(|to| Output { value, to, reduction: None }));
            Level::available().for_each(|level| _ = compare(0, case.clone(), level, grain));
        }
    }
}

#[test]
fn each_simple_primitive_becomes_machine_code() {
    let (rng, grain) = (&mut Rng::with_seed(11), Grain { jit_from: 0, ..Grain::TUNED });
    for (primitive, dtype) in TRANSLATED.iter().flat_map(|&own| [(own, DType::F32), (own, DType::F64)]) {
        let mut case = Case::new([203].into());
        let load = |_| {
            let from = case.dense(dtype, Axes::NONE, |_| element(rng, dtype.compute_type()));
            case.load(from)
        };
        let operands: Vec<_> = (0..primitive.arity()).map(load).collect();
        let result = case.apply(primitive, &operands);
        case.output(result, Axes::NONE);
        compare_machine_code(&case, grain);
    }
}

#[test]
fn a_loop_with_more_streams_than_registers_matches_the_plain_evaluator() {
    let (rng, mut case) = (&mut Rng::with_seed(8), Case::new([9, 333].into()));
    let load = |_| {
        let from = case.dense(DType::F32, Axes::NONE, |_| element(rng, ComputeType::F32));
        case.load(from)
    };
    let loads: Vec<_> = (0..40).map(load).collect();
    for (&a, &b) in loads.iter().zip(loads.iter().rev()) {
        let difference = case.apply(Primitive::Sub, &[a, b]);
        case.output(difference, Axes::NONE);
    }
    compare_machine_code(&case, Grain::TUNED);
}

#[test]
fn rows_that_start_anywhere_in_a_line_match_the_plain_evaluator() {
    let (rng, grain) = (&mut Rng::with_seed(9), Grain { non_temporal_from: 0, jit_from: 0, ..Grain::TUNED });
    for (dtype, narrow) in [(DType::F32, DType::F16), (DType::F64, DType::F64)] {
        // Tiles of several rows, of one, and of parts of one.
        for columns in [97, 257, 399, 1031] {
            let mut case = Case::new([37, columns].into());
            let inputs =
                [(dtype, Axes::NONE), (narrow, Axes::NONE), (dtype, Axes::one(0)), (dtype, Axes::one(1))];
            let [x, upstream, column, row] = inputs.map(|(dtype, missing)| {
                let from = case.dense(dtype, missing, |_| element(rng, dtype.compute_type()));
                case.load(from)
            });
            let [scaled, gradient] =
                [[x, column], [upstream, row]].map(|pair| case.apply(Primitive::Mul, &pair));
            let least = case.apply(Primitive::Minimum, &[scaled, gradient]);
            case.output(least, Axes::NONE);
            case.output(gradient, Axes::NONE);
            case.output(scaled, Axes::one(0));
            case.output(scaled, Axes::one(1));
            compare_machine_code(&case, grain);
        }
    }
}

#[test]
fn ties_and_nans_round_to_half_types_at_every_length() {
    let (rng, grain) = (&mut Rng::with_seed(10), Grain { jit_from: 0, ..Grain::TUNED });
    // Around the ties of both types, and where a carry would reach the exponent or the sign.
    let highs = [0x0000, 0x3300, 0x3f80, 0x3f81, 0x477f, 0x7f7f, 0x7f80, 0x7fff, 0xbf81, 0xffff];
    let lows = [0x0000, 0x0001, 0x1000, 0x3000, 0x7fff, 0x8000, 0x8001, 0xf000, 0xffff];
    let mut edges: Vec<u32> = highs.iter().flat_map(|high| lows.map(|low| high << 16 | low)).collect();
    for (len, dtype) in (96..112).flat_map(|len| [(len, DType::F16), (len, DType::BF16)]) {
        rng.shuffle(&mut edges);
        let bytes = edges.iter().cycle().take(len).flat_map(|bits| bits.to_le_bytes()).collect();
        let mut case = Case::new([len as i64].into());
        let from = case.operand(TestBuffer { dtype: DType::F32, bytes }, 0, [1].into());
        let value = case.load(from);
        let rounded = case.push(Instruction::Narrow(dtype, value), ComputeType::F32);
        case.output(rounded, Axes::NONE);
        let to = case.dense(dtype, Axes::NONE, |_| ComputeValue::Integer(0));
        case.kernel.outputs.push(Output { value, to, reduction: None });
        compare_machine_code(&case, grain);
    }
}
