//! How many kernels an evaluation takes, and what it stores. Plans know no device.

use super::layers::{TestLayer, TestTensor};
use crate::dtype::DType;
use crate::fuse::{Plan, Work};
use crate::graph::Primitive::{Add, Div, Mul, Sqrt, Sub};
use crate::tensor::Tensor;

/// For each kernel, the elements of each output.
fn outputs(plan: &Plan) -> Vec<Vec<u64>> {
    let sizes = |work: &Work| {
        let Work::Kernel(kernel) = work else { return Vec::new() };
        let mut sizes: Vec<_> =
            kernel.outputs.iter().map(|output| output.to.bytes(&kernel.shape) / 4).collect();
        sizes.sort_unstable();
        sizes
    };
    plan.steps.iter().map(|step| sizes(&step.work)).collect()
}

#[test]
fn a_broadcast_and_all_its_gradients_take_one_kernel() {
    let [a, b] = TestTensor::leaves([&[2, 1, 4], &[3, 1]]);
    assert_eq!(outputs(&a.with(Add, &b).with(Mul, &a).step()), [[3, 8, 24]]);

    let [x, m, s, g, b] = TestTensor::leaves([&[6, 5], &[6, 1], &[6, 1], &[5], &[5]]);
    assert_eq!(
        outputs(&x.with(Add, &m).with(Div, &s).with(Mul, &g).with(Add, &b).step()),
        [[5, 5, 6, 6, 30, 30]]
    );

    let [x, u, v] = TestTensor::leaves([&[7, 3, 5], &[3, 1], &[7, 1, 5]]);
    assert_eq!(outputs(&x.with(Mul, &u).with(Div, &v).step()), [[3, 35, 105, 105]]);
}

#[test]
fn a_gradient_that_is_the_upstream_one_is_not_written() {
    let [x, b] = TestTensor::leaves([&[6, 5], &[5]]);
    assert_eq!(outputs(&x.with(Add, &b).step()), [[5, 30]]);
}

#[test]
fn a_loss_shares_its_kernel_with_its_gradients() {
    let [p, q, w] = TestTensor::leaves([&[7, 1, 4], &[1, 5, 4], &[7, 5, 1]]);
    let difference = p.with(Sub, &q);
    assert_eq!(outputs(&difference.with(Mul, &difference).with(Mul, &w).sum(&[]).step()), [[1, 20, 28, 35]]);
}

#[test]
fn a_classifier_never_stores_its_largest_space() {
    let [x, mu, s, b] = TestTensor::leaves([&[50, 1, 16], &[10, 16], &[10, 16], &[10]]);
    x.0.set_requires_grad(false).unwrap();
    let z = x.with(Sub, &mu).with(Div, &s);
    let logits = b.with(Sub, &z.with(Mul, &z).sum(&[2]));
    let sizes = outputs(&TestTensor(logits.0.softmax(x.context(), 1, true).unwrap()).sum(&[]).step());
    assert!(sizes.len() <= 6 && sizes.iter().flatten().all(|&size| size <= 500), "{sizes:?}");
}

#[test]
fn adam_updates_a_parameter_and_its_moments_in_one_kernel() {
    let [p, m, v, g] = TestTensor::leaves([&[9, 4]; 4]);
    p.context().set_grad_enabled(false);
    let assign = |target: &TestTensor, value: TestTensor| target.0.assign(p.context(), &value.0).unwrap();
    assign(&m, m.times(0.9).with(Add, &g.times(0.1)));
    assign(&v, v.times(0.999).with(Add, &g.with(Mul, &g).times(0.001)));
    assign(&p, p.with(Sub, &m.times(0.01).with(Div, &v.with(Sqrt, &v))));
    assert_eq!(outputs(&p.context().plan(&[]).unwrap()), [[36, 36, 36]]);
}

#[test]
fn views_take_no_kernel() {
    let [x] = TestTensor::leaves([&[6, 5]]);
    let viewed = x.0.permute(x.context(), &[1, 0]).unwrap().slice(x.context(), 1, 1, 5, 2).unwrap();
    assert!(x.context().plan(&[&viewed]).unwrap().steps.is_empty());
}

#[test]
fn a_norm_or_a_softmax_takes_one_kernel_each_way_over_any_axis() {
    for layer in [TestLayer::LayerNorm, TestLayer::RmsNorm, TestLayer::Softmax] {
        for (dtype, axis) in [(DType::F32, 2), (DType::BF16, 2), (DType::F32, 1), (DType::F16, 0)] {
            let steps: Vec<_> =
                layer.plans(dtype, &[3, 5, 7], axis).iter().map(|plan| plan.steps.len()).collect();
            assert_eq!(steps, [1, 1], "{layer:?} in {dtype} over axis {axis}");
        }
    }
}

#[test]
fn only_row_results_that_backward_needs_are_stored() {
    let plans = TestLayer::LayerNorm.plans(DType::F32, &[6, 5], 1);
    // Each of its two means has a plain sum and a scaled one.
    assert_eq!([outputs(&plans[0]), outputs(&plans[1])], [vec![vec![6, 6, 6, 6, 30]], vec![vec![5, 5, 30]]]);
}

#[test]
fn a_loss_over_classes_reads_them_once_for_itself_and_its_gradient() {
    let sizes = outputs(&TestLayer::CrossEntropy.plans(DType::F32, &[6, 50], 1)[0]);
    assert!(sizes[0].contains(&300) && sizes[1..].iter().flatten().all(|&size| size == 1), "{sizes:?}");
}

#[test]
fn rows_reach_through_reshapes() {
    let [x, scale] = TestTensor::leaves([&[2, 12, 5], &[12, 1]]);
    let y = x.reshape(&[2, 3, 20]).centred(&[2]).normalised(&[2]).reshape(&[2, 12, 5]).with(Mul, &scale);
    assert_eq!(x.context().plan(&[&y.0]).unwrap().steps.len(), 1);
}

#[test]
fn another_rows_result_ends_the_kernel() {
    let [x] = TestTensor::leaves([&[5, 5]]);
    let y = x.with(Sub, &x.sum(&[1]));
    assert_eq!(outputs(&x.context().plan(&[&y.0]).unwrap()), [[5], [25]]);
}

#[test]
fn an_optimiser_over_many_tensors_takes_one_step() {
    let [first] = TestTensor::leaves([&[2]]);
    let context = first.context();
    context.set_grad_enabled(false);
    for number in 0..60 {
        let [p, m, g] = [(); 3].map(|()| TestTensor::leaf(context, DType::F32, &[2 + number % 3, 5]));
        m.0.assign(context, &m.times(0.9).with(Add, &g).0).unwrap();
        p.0.assign(context, &p.with(Sub, &m.times(0.01)).0).unwrap();
    }
    let steps = context.plan(&[]).unwrap().steps;
    assert!(
        matches!(&steps[..], [step] if matches!(&step.work, Work::Batch(kernels) if kernels.len() == 60))
    );
}

/// The bytes that all kernels of a plan write.
fn written(plan: &Plan) -> u64 {
    let kernels = plan.steps.iter().flat_map(|step| match &step.work {
        Work::Kernel(kernel) => std::slice::from_ref(kernel),
        Work::Batch(kernels) => kernels,
        _ => &[],
    });
    kernels.flat_map(|kernel| kernel.outputs.iter().map(|output| output.to.bytes(&kernel.shape))).sum()
}

#[test]
fn the_gradients_of_slices_cost_their_own_size() {
    // Each window of two rows overlaps the next, and each is a slice of a view of its own.
    for height in [1, 2] {
        let [x] = TestTensor::leaves([&[41, 8]]);
        let window = |row| x.reshape(&[41, 2, 4]).slice(0, row, row + height);
        let squares = (0..=41 - height).map(|row| window(row).with(Mul, &window(row)));
        let loss = squares.reduce(|sum, square| sum.with(Add, &square)).unwrap();
        let bytes = written(&loss.step());
        assert!(bytes <= (2 * height as u64 - 1) * 41 * 8 * 4 + 1000, "{bytes} bytes");
    }
}

#[test]
fn a_broadcast_matrix_gets_its_gradient_from_one_product() {
    let [a, b] = TestTensor::leaves([&[30, 30], &[50, 30, 2]]);
    let plan = TestTensor(Tensor::matmul(&a.0, a.context(), &b.0).unwrap()).step();
    let products = plan.steps.iter().filter_map(|step| match &step.work {
        Work::Matmul(product) => Some(product.batch.count() * product.m * product.n),
        _ => None,
    });
    assert_eq!(products.max(), Some(50 * 30 * 2));
}
