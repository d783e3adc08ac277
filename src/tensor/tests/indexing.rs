//! Sorting, running sums, and loads and stores by index, against plain loops.

use std::sync::Arc;

use fastrand::Rng;

use super::context_on;
use crate::autograd::Var;
use crate::device::Device;
use crate::dtype::DType::{self, *};
use crate::error::Status;
use crate::shape::{Axes, Dims, Layout};
use crate::tensor::indices::IndexRange;
use crate::tensor::{Context, Tensor};

fn upload(context: &Arc<Context>, dtype: DType, shape: Dims, values: &[f64]) -> Var {
    let tensor = Tensor::from_host(context, F64, shape, bytemuck::cast_slice(values)).unwrap();
    tensor.var(context).unwrap().cast(dtype)
}

/// Whole numbers below `limit`, whose sums are exact.
fn random(context: &Arc<Context>, rng: &mut Rng, dtype: DType, shape: Dims, limit: i64) -> (Var, Vec<f64>) {
    let values: Vec<_> = (0..shape.count()).map(|_| rng.i64(0..limit) as f64).collect();
    (upload(context, dtype, shape, &values), values)
}

fn download(context: &Arc<Context>, value: Var) -> Vec<f64> {
    Tensor::from_var(context, value).unwrap().to_vec(context, F64).unwrap()
}

/// A shape with one axis that may be long, and that axis.
fn random_shape(rng: &mut Rng) -> (Dims, usize) {
    let mut shape: Dims = (0..rng.usize(1..4)).map(|_| rng.choice([1, 2, 5, 19]).unwrap()).collect();
    let axis = rng.usize(..shape.len());
    shape[axis] = 1;
    shape[axis] = (rng.choice([1, 3, 33, 300, 2049, 9000]).unwrap()).min(200_000 / shape.count());
    (shape, axis)
}

/// The row-major numbers of each line along `axis`.
fn lines(shape: Dims, axis: usize) -> impl Iterator<Item = Vec<usize>> {
    let (whole, step) = (Layout::dense(shape), shape.dense_strides()[axis]);
    let line = move |first| (0..shape[axis]).map(|at| (first + at * step) as usize).collect();
    whole.slice(axis, 0, 1, 1).positions().map(line)
}

fn check_sort(context: &Arc<Context>, rng: &mut Rng) {
    let ((shape, axis), descending) = (random_shape(rng), rng.bool());
    let dtype = rng.choice([F32, BF16, F64, I32, I64]).unwrap();
    let special = [-0.0, f64::NAN, f64::INFINITY, f64::NEG_INFINITY];
    let number =
        |_| *special.get(rng.usize(..30)).filter(|_| dtype.is_float()).unwrap_or(&f64::from(rng.i8(..)));
    let values: Vec<_> = (0..shape.count()).map(number).collect();
    let wanted = rng.choice([1, 5, 600, i64::MAX, i64::MAX]).unwrap().min(shape[axis]);
    let (sorted, positions) = upload(context, dtype, shape, &values).sort(axis, descending, wanted);
    let (sorted, positions) = (download(context, sorted), download(context, positions.into()));
    for (line, first) in lines(shape, axis).zip(lines(shape.replaced(Axes::one(axis), wanted), axis)) {
        let mut order: Vec<_> = (0..line.len()).collect();
        order.sort_by(|&first, &second| {
            let order = (values[line[first]] + 0.0).total_cmp(&(values[line[second]] + 0.0));
            if descending { order.reverse() } else { order }
        });
        for (&at, from) in first.iter().zip(order) {
            let is_same =
                sorted[at] == values[line[from]] || sorted[at].is_nan() && values[line[from]].is_nan();
            assert!(positions[at] == from as f64 && is_same, "{dtype} {shape} along {axis}, at {at}");
        }
    }
}

fn check_cumsum(context: &Arc<Context>, rng: &mut Rng) {
    let ((shape, axis), dtype) = (random_shape(rng), rng.choice([F32, F64, I64]).unwrap());
    let (value, mut sums) = random(context, rng, dtype, shape, 9);
    lines(shape, axis).for_each(|line| line.windows(2).for_each(|pair| sums[pair[1]] += sums[pair[0]]));
    assert!(download(context, value.cumsum(axis)) == sums, "{dtype} {shape} along {axis}");
}

fn check_gather_and_scatter(context: &Arc<Context>, rng: &mut Rng) {
    let (picked, axis) = random_shape(rng);
    let shared = (0..picked.len()).filter(|&other| other != axis && rng.bool()).collect();
    check_picks(context, rng, picked, axis, shared);
}

/// The indices are the same along the `shared` axes.
fn check_picks(context: &Arc<Context>, rng: &mut Rng, picked: Dims, axis: usize, shared: Axes) {
    let size = rng.choice([1, 2, 40, 500]).unwrap();
    let (shape, dtype) = (picked.replaced(Axes::one(axis), size), rng.choice([F32, F64, I32, BF16]).unwrap());
    let (indices, numbers) = random(context, rng, I64, picked.replaced(shared, 1), size);
    let numbers: Vec<_> = Layout::dense(*indices.shape())
        .broadcast_to(&picked)
        .positions()
        .map(|at| numbers[at as usize])
        .collect();
    let ((base, old), (values, new)) =
        (random(context, rng, dtype, shape, 9), random(context, rng, dtype, picked, 9));
    let (adds, has_base) = (rng.bool(), rng.bool());
    let (mut gathered, mut scattered) =
        (new.clone(), if has_base { old.clone() } else { vec![0.0; old.len()] });
    for (line, whole) in lines(picked, axis).zip(lines(shape, axis)) {
        for at in line {
            let place = whole[numbers[at] as usize];
            (gathered[at], scattered[place]) =
                (old[place], new[at] + if adds { scattered[place] } else { 0.0 });
        }
    }
    let what = format!("{dtype} {shape} along {axis} at {}, adds {adds}, base {has_base}", indices.shape());
    assert!(download(context, base.gather(axis, &indices.node)) == gathered, "gather of {what}");
    let result = values.scatter(has_base.then_some(&base), shape, axis, &indices.node, adds);
    let rounded = download(context, upload(context, dtype, shape, &scattered));
    assert!(download(context, result) == rounded, "scatter of {what}");
}

fn check_bad_indices(context: &Arc<Context>) {
    let tensor = |value: Var| Tensor::from_var(context, value).unwrap();
    let range = IndexRange { size: 3, wraps: false, ignored: Some(-100), of: &"the table" };
    let checked = |numbers: [f64; 3]| {
        tensor(upload(context, I64, [3].into(), &numbers)).checked_indices(context, &range, false)
    };
    let table = upload(context, F32, [3].into(), &[5.0, 6.0, 7.0]);
    let (good, bad) = (checked([2.0, -100.0, 0.0]).unwrap(), checked([1.0, -7.0, 0.0]).unwrap());
    let (right, wrong) = (tensor(table.gather(0, &good)), tensor(table.gather(0, &bad).cumsum(0)));
    let weights = tensor(table.copy());
    weights.assign(context, &tensor(table.scatter(Some(&table), [3].into(), 0, &bad, true))).unwrap();
    context.evaluate(&[&right, &wrong]).unwrap();

    let read = |tensor: &Tensor| tensor.to_vec::<f32>(context, F32);
    assert_eq!(read(&right).unwrap(), [7.0, 5.0, 5.0]);
    for depends in [&weights, &wrong, &wrong] {
        let failure = read(depends).unwrap_err();
        assert!(
            failure.status() == Status::Shape
                && failure.to_string().contains("index -7 is out of range for the table")
        );
    }
    assert_eq!(read(&weights).unwrap(), [12.0, 11.0, 7.0]);
    context.synchronize(&context.stream().deadline()).unwrap();

    checked([3.0, 0.0, 0.0]).unwrap();
    assert!(context.synchronize(&context.stream().deadline()).unwrap_err().to_string().contains("index 3"));
    context.synchronize(&context.stream().deadline()).unwrap();
}

fn check_all(device: &'static Device, seeds: u64) {
    let context = &context_on(device);
    for seed in 0..seeds * crate::settings::test_rounds() {
        let rng = &mut Rng::with_seed(seed);
        [check_sort, check_cumsum, check_gather_and_scatter].iter().for_each(|check| check(context, rng));
    }
    check_bad_indices(context);
}

#[test]
fn indexing_matches_plain_loops() {
    check_all(Device::cpu(), 100);
}

#[test]
#[ignore = "needs a GPU"]
fn indexing_matches_plain_loops_on_cuda() {
    let device = Device::cuda(0).unwrap();
    check_all(device, 40);
    // Enough rows for threads that take several columns.
    for seed in 0..8 {
        let picked = [2100, 1024 + seed as i64 % 2 * 2].into();
        check_picks(&context_on(device), &mut Rng::with_seed(seed), picked, 0, Axes::one(1));
    }
}

#[test]
fn the_cpu_stores_single_values_without_a_sort() {
    let context = &context_on(Device::cpu());
    let table = |dtype, values: [f64; 6]| upload(context, dtype, [2, 3].into(), &values);
    let (values, base) = (table(F32, [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]), table(F32, [10.0; 6]));
    let indices = table(I64, [2.0, -1.0, 2.0, 1.0, 0.0, -1.0]);
    for (adds, expected) in
        [(true, [10.0, 10.0, 14.0, 15.0, 14.0, 10.0]), (false, [10.0, 10.0, 3.0, 5.0, 4.0, 10.0])]
    {
        let result = values.scatter(Some(&base), [2, 3].into(), 1, &indices.node, adds);
        let plan = context.explain(&[&Tensor::from_var(context, result.clone()).unwrap()]).unwrap();
        assert!(plan.contains("store by index") && !plan.contains("sort"), "{plan}");
        assert_eq!(download(context, result), expected);
    }
}
