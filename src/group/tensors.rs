//! Collectives on tensors, with their gradients, and the gradients of parameters across ranks.
//!
//! What is differentiated is the sum of all ranks' losses. Copying a value to every rank and summing
//! over the ranks are then each other's gradient, as broadcasting and summing are along an axis.

use std::hash::BuildHasher;
use std::sync::{Arc, Weak};

use super::{Buffer, Collective, Group, Label, Operation, Reduction};
use crate::device::{Access, Span, Storage};
use crate::dtype::DType;
use crate::error::{Result, bail, ensure, error};
use crate::graph::{Number, Primitive};
use crate::shape::{self, Dims, Layout};
use crate::tensor::{Context, CustomOp, Tensor};

/// Gradients travel in buckets of about this size, while the next bucket is computed.
const BUCKET_BYTES: usize = 16 << 20;
/// Of each gradient within its bucket, for the widest loads.
const ALIGNMENT: usize = 16;

fn scaled(context: &Arc<Context>, tensor: Arc<Tensor>, factor: f64) -> Result<Arc<Tensor>> {
    if factor == 1.0 {
        return Ok(tensor);
    }
    Tensor::apply(context, Primitive::Mul, &[&tensor, &Tensor::number(context, Number::Float(factor))])
}

struct Gradient {
    /// A graph that is kept for long does not keep its rank from leaving.
    group: Weak<Group>,
    of: Operation,
}

impl CustomOp for Gradient {
    fn backward(
        &self,
        context: &Arc<Context>,
        inputs: &[Arc<Tensor>],
        output: &Arc<Tensor>,
        upstream: &Arc<Tensor>,
        _: &[bool],
    ) -> Result<Vec<Option<Arc<Tensor>>>> {
        let group = self
            .group
            .upgrade()
            .ok_or_else(|| error!(WrongState, "backward needs a group that has been destroyed"))?;
        let across = |operation, tensor: &Tensor| group.apply(context, operation, tensor);
        let sum = |tensor: &Tensor| across(Operation::AllReduce(Reduction::Sum), tensor);
        let apply = |primitive, operands: &[&Tensor]| Tensor::apply(context, primitive, operands);
        let zero = Tensor::number(context, Number::Integer(0));
        // Ranks that tie for the extreme share its gradient, as elements along an axis do.
        let share = |extreme: &Tensor, gradient: &Tensor| {
            let ties = apply(Primitive::Equal, &[&inputs[0], extreme])?;
            let each = apply(Primitive::Div, &[gradient, &*sum(&*ties.cast(context, gradient.dtype())?)?])?;
            apply(Primitive::Where, &[&ties, &each, &zero])
        };
        let gradient = match self.of {
            Operation::AllReduce(Reduction::Sum | Reduction::Mean) => across(self.of, upstream)?,
            Operation::AllReduce(_) => share(output, &*sum(upstream)?)?,
            Operation::AllGather => across(Operation::ReduceScatter(Reduction::Sum), upstream)?
                .reshape(context, inputs[0].shape())?,
            Operation::ReduceScatter(reduction) => {
                let gathered = across(Operation::AllGather, upstream)?;
                match reduction {
                    Reduction::Sum => gathered,
                    Reduction::Mean => scaled(context, gathered, 1.0 / group.size() as f64)?,
                    Reduction::Max | Reduction::Min => {
                        share(&*across(Operation::AllGather, output)?, &gathered)?
                    }
                }
            }
            // The same ops on every rank, so that a second derivative makes the same calls on all.
            Operation::Broadcast { root } => {
                let is_root =
                    Tensor::full(context, DType::Bool, Dims::SCALAR, u8::from(root == group.rank()).into())?;
                apply(Primitive::Where, &[&is_root, &*sum(upstream)?, &zero])?
            }
            Operation::Barrier => unreachable!("a barrier has no tensor"),
        };
        Ok(vec![Some(gradient)])
    }

    fn is_differentiable(&self) -> bool {
        true
    }
}

/// Some parameters of one type, each with the place of its gradient.
struct Bucket<'a> {
    members: Vec<(&'a Tensor, usize)>,
    len: usize,
    dtype: DType,
}

/// Last parameters first, since backward reaches them first.
fn buckets<'a>(parameters: &[&'a Tensor]) -> Vec<Bucket<'a>> {
    let mut buckets: Vec<Bucket> = Vec::new();
    for &parameter in parameters.iter().rev() {
        let (len, dtype) = (parameter.bytes().next_multiple_of(ALIGNMENT), parameter.dtype());
        match buckets
            .iter_mut()
            .rfind(|bucket| bucket.dtype == dtype)
            .filter(|bucket| bucket.len + len <= BUCKET_BYTES)
        {
            Some(bucket) => {
                bucket.members.push((parameter, bucket.len));
                bucket.len += len;
            }
            None => buckets.push(Bucket { members: vec![(parameter, 0)], len, dtype }),
        }
    }
    buckets
}

impl Group {
    /// Gathering and scattering go along axis 0.
    fn result_shape(&self, operation: Operation, input: &Tensor) -> Result<Dims> {
        let (mut sizes, ranks) = (input.shape().to_vec(), self.size() as i64);
        match (operation, sizes.first_mut()) {
            (Operation::AllGather, Some(rows)) => *rows = rows.saturating_mul(ranks),
            (Operation::AllGather, None) => sizes.push(ranks),
            (Operation::ReduceScatter(_), Some(rows)) if *rows % ranks == 0 => *rows /= ranks,
            (Operation::ReduceScatter(_), _) => {
                bail!(Shape, "axis 0 of {input} does not divide among {ranks} ranks")
            }
            _ => {}
        }
        Ok(shape::checked(&sizes)?)
    }

    /// A collective as an op of `context`. It blocks.
    pub fn apply(
        self: &Arc<Self>,
        context: &Arc<Context>,
        operation: Operation,
        input: &Tensor,
    ) -> Result<Arc<Tensor>> {
        let mut is_counted = false;
        let forward = |inputs: &[Arc<Tensor>]| {
            let output = Tensor::empty(context, input.dtype(), self.result_shape(operation, input)?)?;
            let buffer = |tensor: &Tensor, access| {
                tensor.dense_span(context, access).map(|span| Buffer::over(span, input.dtype()))
            };
            let collective = Collective {
                operation,
                input: buffer(&inputs[0], Access::Read)?,
                output: buffer(&output, Access::Write)?,
                label: Label::of_shape(input.shape()),
            };
            is_counted = true;
            let gradient = Gradient { group: Arc::downgrade(self), of: operation };
            self.run(&Ok(collective)).map(|()| (output, gradient))
        };
        let result = Tensor::custom(context, &[input], forward);
        if is_counted { result } else { self.prepare(|| result) }
    }

    /// Checks that all ranks have parameters of the same shapes, and gives their weights.
    fn all_weights(&self, parameters: &[&Tensor], reduction: Reduction, weight: f64) -> Result<Vec<f64>> {
        let forms: Vec<_> =
            parameters.iter().map(|parameter| (*parameter.shape(), parameter.dtype())).collect();
        let elements = forms.iter().map(|(shape, _)| shape.count() as u64).sum();
        let own = [
            weight.to_bits(),
            reduction as u64,
            forms.len() as u64,
            elements,
            rustc_hash::FxBuildHasher.hash_one(&forms),
        ];
        let all = self.all_gather_words(Label::GRADIENTS, own)?;
        if let Some(odd) = all.iter().position(|words| words[1..] != all[0][1..]) {
            let describe = |[_, reduction, count, elements, digest]: [u64; 5]| {
                let reduction =
                    Reduction::ALL.get(reduction as usize).map_or("?", |reduction| reduction.name());
                format!(
                    "the {reduction} of {count} gradients with {elements} elements (shape digest {:04x})",
                    digest as u16
                )
            };
            let failure = error!(
                Mismatch,
                "the ranks disagree: rank 0 takes {}, but rank {odd} {}",
                describe(all[0]),
                describe(all[odd])
            );
            return Err(self.mesh.control.fail(&failure));
        }
        Ok(all.iter().map(|words| f64::from_bits(words[0])).collect())
    }

    /// Replaces each gradient with the sum over the ranks of weight times gradient, which for a mean
    /// is divided by the sum of the weights. If it breaks off, the gradients are cleared.
    pub fn reduce_gradients(
        self: &Arc<Self>,
        context: &Arc<Context>,
        parameters: &[&Tensor],
        reduction: Reduction,
        weight: f64,
    ) -> Result<()> {
        self.prepare(|| {
            let name = reduction.name();
            ensure!(
                matches!(reduction, Reduction::Sum | Reduction::Mean),
                InvalidArgument,
                "gradients have a sum or a mean, not a {name}"
            );
            ensure!(
                weight.is_finite() && weight >= 0.0,
                InvalidArgument,
                "the weight is {weight}; it must be finite and not negative"
            );
            let mut seen = rustc_hash::FxHashSet::default();
            parameters.iter().try_for_each(|&parameter| {
                parameter.grad(context)?;
                ensure!(
                    seen.insert(std::ptr::from_ref(parameter)),
                    InvalidArgument,
                    "{parameter} is listed twice"
                );
                Ok(())
            })
        })?;
        let weights = self.all_weights(parameters, reduction, weight)?;
        let total: f64 = weights.iter().sum();
        ensure!(
            reduction == Reduction::Sum || total > 0.0,
            InvalidArgument,
            "the weights of all ranks are 0, so there is no mean"
        );
        let factor = if reduction == Reduction::Mean { weight / total } else { weight };
        let is_plain_mean = reduction == Reduction::Mean && weights.iter().all(|&other| other == weight);
        // Divided before the sum, a half would be rounded twice, and a small one lost.
        let across =
            |dtype: DType| if is_plain_mean && dtype.is_half() { Reduction::Mean } else { Reduction::Sum };
        let contribution = |parameter: &Tensor| {
            let factor = if across(parameter.dtype()) == Reduction::Mean { 1.0 } else { factor };
            // A rank with no rows has a weight of 0, and perhaps gradients of NaN.
            if factor == 0.0 {
                Tensor::full(context, parameter.dtype(), *parameter.shape(), 0.0)
            } else {
                scaled(context, parameter.grad(context)?, factor)
            }
        };
        let reduced = if self.size() == 1 {
            parameters.iter().try_for_each(|parameter| parameter.set_grad(Some(&*contribution(parameter)?)))
        } else {
            self.reduce_buckets(context, &buckets(parameters), across, contribution)
                .map_err(|cause| self.mesh.control.fail_here(cause))
        };
        reduced.inspect_err(|_| parameters.iter().for_each(|parameter| drop(parameter.set_grad(None))))
    }

    fn reduce_buckets(
        self: &Arc<Self>,
        context: &Arc<Context>,
        buckets: &[Bucket],
        across: impl Fn(DType) -> Reduction,
        contribution: impl Fn(&Tensor) -> Result<Arc<Tensor>>,
    ) -> Result<()> {
        let mut requests = Vec::new();
        for (number, &Bucket { ref members, len, dtype }) in buckets.iter().enumerate() {
            let span = Span::whole(Storage::on_stream(context.stream(), len)?);
            let mut gradients = Vec::new();
            for &(parameter, start) in members {
                let place = span.part(start..start + parameter.bytes());
                let gradient = Tensor::over(context, &place, dtype, Layout::dense(*parameter.shape()))?;
                gradient.assign(context, &*contribution(parameter)?)?;
                gradients.push((parameter, gradient));
            }
            span.begin(Access::Write)?;
            let collective =
                Ok(Collective::in_place(Operation::AllReduce(across(dtype)), Buffer::over(span, dtype)));
            if number + 1 == buckets.len() {
                self.run(&collective)?;
            } else {
                requests.push(self.start(&collective)?);
            }
            gradients.iter().try_for_each(|(parameter, gradient)| parameter.set_grad(Some(gradient)))?;
        }
        requests.iter().try_for_each(|request| request.finish())
    }
}
