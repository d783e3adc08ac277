//! Loops of machine code that do more than pair off dense elements.

use fastrand::Rng;

use super::case::{Case, ComputeValue, TestBuffer};
use super::random::{compare, compare_machine_code, element};
use crate::dtype::{ComputeType, DType};
use crate::fuse::{Instruction, Output, Value};
use crate::graph::{Primitive, Reduction};
use crate::kernel::cpu::isa::Level;
use crate::kernel::cpu::jit::{JitIsa, TRACED};
use crate::kernel::cpu::schedule::Grain;
use crate::shape::Axes;

const EAGER: Grain = Grain { jit_from: 0, prefetch_from: 64, ..Grain::TUNED };

#[test]
fn traced_functions_have_the_bits_of_their_steps() {
    let rng = &mut Rng::with_seed(1);
    let edges = [0.0, -0.0, 1e-45, 14.42, 14.43, -14.42, -14.43, 88.7, 88.8, -87.4, -103.9, -104.1, f32::MAX];
    for (&primitive, len) in TRACED.iter().flat_map(|own| [40, 64, 127, 20_011].map(|len| (own, len))) {
        let mut case = Case::new([len].into());
        let argument = |at: usize| match rng.u8(..3) {
            _ if at < edges.len() => edges[at],
            0 => f32::from_bits(rng.u32(..)),
            kind => (rng.f32() - 0.5) * [10.0, 220.0][usize::from(kind) - 1],
        };
        let mut arguments = (0..).map(argument).map(|x| ComputeValue::Float(x.into()));
        let from = case.dense(DType::F32, Axes::NONE, |_| arguments.next().unwrap());
        let x = case.load(from);
        let result = case.apply(primitive, &[x]);
        case.output(result, Axes::NONE);
        for level in Level::available() {
            let made = compare(0, case.clone(), level, EAGER);
            assert_eq!(made, level.jit_set() == Some(JitIsa::Avx512), "{primitive:?} with {level:?}");
        }
    }
}

#[test]
fn functions_that_are_short_of_registers_match_the_plain_evaluator() {
    let rng = &mut Rng::with_seed(2);
    for count in [2, 4, 7, 12, 30] {
        let mut case = Case::new([3, 333].into());
        let from = case.dense(DType::F32, Axes::NONE, |_| element(rng, ComputeType::F32));
        let mut values = vec![case.load(from)];
        (0..count).for_each(|at| values.push(case.apply(TRACED[at % TRACED.len()], &[values[at / 2]])));
        let total = values.into_iter().reduce(|total, value| case.apply(Primitive::Add, &[total, value]));
        case.output(total.unwrap(), Axes::NONE);
        compare_machine_code(&case, EAGER);
    }
}

#[test]
fn short_rows_that_are_flipped_repeated_or_spread_match_the_plain_evaluator() {
    let rng = &mut Rng::with_seed(3);
    for dtype in [DType::F32, DType::BF16, DType::F64] {
        for (row, function) in
            [16, 32, 48, 80].into_iter().flat_map(|row| [(row, Primitive::Neg), (row, Primitive::Exp)])
        {
            let mut case = Case::new([37, 2, row].into());
            let views = [(row, [2 * row, -row, 1]), (0, [row, 0, 1]), (3, [2 * row + 5, row + 1, 1])];
            let [flipped, repeated, spread] = views.map(|(offset, strides)| {
                let buffer =
                    TestBuffer::of(dtype, 80 * row as usize + 200, |_| element(rng, dtype.compute_type()));
                case.operand(buffer, offset, strides.into())
            });
            let factors = [case.load(flipped), case.load(repeated)];
            let product = case.apply(Primitive::Mul, &factors);
            let value = case.apply(function, &[product]);
            case.kernel.outputs.push(Output { value, to: spread, reduction: None });
            case.output(product, Axes::NONE);
            compare_machine_code(&case, EAGER);
            compare_machine_code(&case, Grain { non_temporal_from: 0, ..EAGER });
        }
    }
}

/// Each row's total of `terms`, once for each element of the row.
fn row_totals(terms: &[f32], len: usize, reduction: Reduction, level: Level, grain: Grain) -> Vec<f64> {
    let mut case = Case::new([(terms.len() / len) as i64, len as i64].into());
    let from = case.dense(DType::F32, Axes::NONE, |at| ComputeValue::Float(terms[at].into()));
    let instruction = Instruction::Reduce { reduction, value: case.load(from), strides: [1, 0].into() };
    case.kernel.values.push(Value { instruction, compute_type: ComputeType::F32, varies: Axes::one(0) });
    let totals = case.output(1, Axes::NONE);
    case.run(level, grain, 0);
    (0..terms.len()).map(|at| case.buffers[totals].get(at).float()).collect()
}

#[test]
fn totals_of_rows_are_right_and_the_same_everywhere() {
    let rng = &mut Rng::with_seed(4);
    for len in (256..290).chain([8191, 8192, 8193]) {
        // Below zero, above it, and with a NaN that comes first, last or anywhere.
        let mut terms: Vec<_> =
            (0..5 * len).map(|at| rng.f32() + if at < len { -2.0 } else { 1.0 }).collect();
        [2 * len, 4 * len - 1, 4 * len + rng.usize(..len)].into_iter().for_each(|at| terms[at] = f32::NAN);
        let exactly: [fn(f64, f64) -> f64; 3] = [|a, b| a + b, f64::max, f64::min];
        for (reduction, combine) in [Reduction::Sum, Reduction::Max, Reduction::Min].into_iter().zip(exactly)
        {
            let ways = Level::available()
                .flat_map(|level| [(level, EAGER), (level, Grain { jit_from: i64::MAX, ..EAGER })]);
            let all: Vec<_> =
                ways.map(|(level, grain)| row_totals(&terms, len, reduction, level, grain)).collect();
            for totals in &all {
                assert_eq!(totals[..2 * len], all[0][..2 * len], "{reduction:?} of {len}");
                assert!(totals[2 * len..].iter().all(|total| total.is_nan()), "{reduction:?} of {len}");
            }
            for (row, totals) in terms.chunks(len).zip(all[0].chunks(len)).take(2) {
                let exact = row.iter().copied().map(f64::from).reduce(combine).unwrap();
                let tolerance = if reduction == Reduction::Sum { 1e-6 } else { 0.0 };
                assert!(
                    totals.iter().all(|total| (total / exact - 1.0).abs() <= tolerance),
                    "{reduction:?} of {len}"
                );
            }
        }
    }
}
