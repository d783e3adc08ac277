//! How many kernels an evaluation takes, and what it stores. Plans know no device.

use std::sync::Arc;

use super::context_on;
use crate::device::Device;
use crate::dtype::DType;
use crate::fuse::{Plan, Work};
use crate::graph::Number;
use crate::graph::Primitive::{self, Add, Div, Mul, Sqrt, Sub};
use crate::shape::Dims;
use crate::tensor::{Context, Reducer, Tensor};

#[derive(Clone)]
struct Term(Arc<Tensor>);

impl Term {
    fn leaves<const N: usize>(shapes: [&[i64]; N]) -> [Self; N] {
        let context = context_on(Device::cpu());
        shapes.map(|shape| {
            let leaf = Tensor::empty(&context, DType::F32, Dims::try_from(shape).unwrap()).unwrap();
            leaf.set_requires_grad(true).unwrap();
            Self(leaf)
        })
    }

    fn context(&self) -> &Arc<Context> {
        self.0.context()
    }

    fn with(&self, primitive: Primitive, other: &Self) -> Self {
        Self(Tensor::apply(self.context(), primitive, &[&*self.0, &*other.0][..primitive.arity()]).unwrap())
    }

    fn times(&self, number: f64) -> Self {
        self.with(Mul, &Self(Tensor::number(self.context(), Number::Float(number))))
    }

    fn sum(&self, axes: &[i64]) -> Self {
        Self(self.0.reduce(self.context(), Reducer::Sum, axes, false).unwrap())
    }

    /// The plan for this value and the gradients behind it.
    fn step(&self) -> Plan {
        let upstream = Tensor::empty(self.context(), DType::F32, *self.0.shape()).unwrap();
        self.0.backward(self.context(), Some(&upstream), false).unwrap();
        self.context().plan(&[&self.0]).unwrap()
    }
}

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
    let [a, b] = Term::leaves([&[2, 1, 4], &[3, 1]]);
    assert_eq!(outputs(&a.with(Add, &b).with(Mul, &a).step()), [[3, 8, 24]]);

    let [x, m, s, g, b] = Term::leaves([&[6, 5], &[6, 1], &[6, 1], &[5], &[5]]);
    assert_eq!(
        outputs(&x.with(Add, &m).with(Div, &s).with(Mul, &g).with(Add, &b).step()),
        [[5, 5, 6, 6, 30, 30]]
    );

    let [x, u, v] = Term::leaves([&[7, 3, 5], &[3, 1], &[7, 1, 5]]);
    assert_eq!(outputs(&x.with(Mul, &u).with(Div, &v).step()), [[3, 35, 105, 105]]);
}

#[test]
fn a_gradient_that_is_the_upstream_one_is_not_written() {
    let [x, b] = Term::leaves([&[6, 5], &[5]]);
    assert_eq!(outputs(&x.with(Add, &b).step()), [[5, 30]]);
}

#[test]
fn a_loss_shares_its_kernel_with_its_gradients() {
    let [p, q, w] = Term::leaves([&[7, 1, 4], &[1, 5, 4], &[7, 5, 1]]);
    let difference = p.with(Sub, &q);
    assert_eq!(outputs(&difference.with(Mul, &difference).with(Mul, &w).sum(&[]).step()), [[1, 20, 28, 35]]);
}

#[test]
fn a_classifier_never_stores_its_largest_space() {
    let [x, mu, s, b] = Term::leaves([&[50, 1, 16], &[10, 16], &[10, 16], &[10]]);
    x.0.set_requires_grad(false).unwrap();
    let z = x.with(Sub, &mu).with(Div, &s);
    let logits = b.with(Sub, &z.with(Mul, &z).sum(&[2]));
    let sizes = outputs(&Term(logits.0.softmax(x.context(), 1, true).unwrap()).sum(&[]).step());
    assert!(sizes.len() <= 6 && sizes.iter().flatten().all(|&size| size <= 500), "{sizes:?}");
}

#[test]
fn adam_updates_a_parameter_and_its_moments_in_one_kernel() {
    let [p, m, v, g] = Term::leaves([&[9, 4]; 4]);
    p.context().set_grad_enabled(false);
    let assign = |target: &Term, value: Term| target.0.assign(p.context(), &value.0).unwrap();
    assign(&m, m.times(0.9).with(Add, &g.times(0.1)));
    assign(&v, v.times(0.999).with(Add, &g.with(Mul, &g).times(0.001)));
    assign(&p, p.with(Sub, &m.times(0.01).with(Div, &v.with(Sqrt, &v))));
    assert_eq!(outputs(&p.context().plan(&[]).unwrap()), [[36, 36, 36]]);
}

#[test]
fn views_take_no_kernel() {
    let [x] = Term::leaves([&[6, 5]]);
    let viewed = x.0.permute(x.context(), &[1, 0]).unwrap().slice(x.context(), 1, 1, 5, 2).unwrap();
    assert!(x.context().plan(&[&viewed]).unwrap().steps.is_empty());
}
