//! Collectives on tensors, with their gradients.
//!
//! What is differentiated is the sum of all ranks' losses. Copying a value to every rank and summing
//! over the ranks are then each other's gradient, as broadcasting and summing are along an axis.

use std::sync::{Arc, Weak};

use super::{Buffer, Collective, CollectiveOp, Group, Label, ReduceOp};
use crate::device::Access;
use crate::dtype::DType;
use crate::error::{Result, bail, error};
use crate::graph::{Number, Primitive};
use crate::shape::{self, Dims};
use crate::tensor::{Context, CustomOp, Tensor};

/// `primitive` of `tensor` and `number`, in f64.
pub(super) fn widely(
    context: &Arc<Context>,
    tensor: &Tensor,
    primitive: Primitive,
    number: f64,
) -> Result<Arc<Tensor>> {
    let number = Tensor::full(context, DType::F64, Dims::SCALAR, number)?;
    Tensor::apply(context, primitive, &[&*tensor.cast(context, DType::F64)?, &number])
}

/// The rows that this rank sends to each, unless it sends them all to all, and those that it receives from each.
#[derive(Clone)]
pub struct RowCounts {
    pub sent: Option<Vec<usize>>,
    pub received: Vec<usize>,
}

struct Gradient {
    /// A graph that is kept for long does not keep its rank from leaving.
    group: Weak<Group>,
    of: CollectiveOp,
    rows: Option<RowCounts>,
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
        let across = |operation, tensor: &Tensor| group.apply(context, operation, None, tensor);
        let sum = |tensor: &Tensor| across(CollectiveOp::AllReduce(ReduceOp::Sum), tensor);
        let apply = |primitive, operands: &[&Tensor]| Tensor::apply(context, primitive, operands);
        let zero = Tensor::number(context, Number::Integer(0));
        // Ranks that tie for the extreme share its gradient, as elements along an axis do.
        let share = |extreme: &Tensor, gradient: &Tensor| {
            let ties = apply(Primitive::Equal, &[&inputs[0], extreme])?;
            let count = sum(&*ties.cast(context, DType::I32)?)?.cast(context, DType::F64)?;
            let each = apply(Primitive::Div, &[&*gradient.cast(context, DType::F64)?, &count])?;
            apply(Primitive::Where, &[&ties, &*each.cast(context, upstream.dtype())?, &zero])
        };
        let gradient = match self.of {
            CollectiveOp::AllReduce(ReduceOp::Sum | ReduceOp::Mean) => across(self.of, upstream)?,
            CollectiveOp::AllReduce(_) => share(output, &*sum(&*upstream.cast(context, DType::F64)?)?)?,
            CollectiveOp::AllGather => across(CollectiveOp::ReduceScatter(ReduceOp::Sum), upstream)?
                .reshape(context, inputs[0].shape())?,
            CollectiveOp::Gather { root } => {
                across(CollectiveOp::Scatter { root }, upstream)?.reshape(context, inputs[0].shape())?
            }
            CollectiveOp::Scatter { root } => across(CollectiveOp::Gather { root }, upstream)?,
            CollectiveOp::AllToAll => across(self.of, upstream)?,
            CollectiveOp::AllToAllV | CollectiveOp::AllGatherV => {
                let RowCounts { sent, received } =
                    self.rows.clone().expect("an uneven collective has its rows");
                if let Some(sent) = sent {
                    group.apply(
                        context,
                        self.of,
                        Some(RowCounts { sent: Some(received), received: sent }),
                        upstream,
                    )?
                } else {
                    let start = received[..group.rank()].iter().sum::<usize>() as i64;
                    sum(upstream)?.slice(context, 0, start, start + received[group.rank()] as i64, 1)?
                }
            }
            CollectiveOp::ReduceScatter(reduction) | CollectiveOp::Reduce { reduction, .. } => {
                let spread =
                    self.of.root().map_or(CollectiveOp::AllGather, |root| CollectiveOp::Broadcast { root });
                let gathered = across(spread, upstream)?;
                match reduction {
                    ReduceOp::Sum => gathered,
                    ReduceOp::Mean => widely(context, &gathered, Primitive::Div, group.size() as f64)?
                        .cast(context, gathered.dtype())?,
                    ReduceOp::Max | ReduceOp::Min => share(&*across(spread, output)?, &gathered)?,
                }
            }
            // The same ops on every rank, so that a second derivative makes the same calls on all.
            CollectiveOp::Broadcast { root } => {
                let is_root =
                    Tensor::full(context, DType::Bool, Dims::SCALAR, u8::from(root == group.rank()).into())?;
                apply(Primitive::Where, &[&is_root, &*sum(upstream)?, &zero])?
            }
            CollectiveOp::Barrier => unreachable!("a barrier has no tensor"),
        };
        Ok(vec![Some(gradient)])
    }

    fn is_differentiable(&self) -> bool {
        true
    }
}

impl Group {
    /// Gathering and scattering go along axis 0.
    fn result_shape(
        &self,
        operation: CollectiveOp,
        rows: Option<&RowCounts>,
        input: &Tensor,
    ) -> Result<Dims> {
        let (mut sizes, ranks) = (input.shape().to_vec(), self.size() as i64);
        match (operation, sizes.first_mut(), rows) {
            (_, Some(own), Some(rows)) => {
                *own =
                    rows.received.iter().fold(0_i64, |sum, &count| sum.saturating_add_unsigned(count as u64))
            }
            (_, None, Some(_)) => bail!(Shape, "{input} has no rows to count"),
            (CollectiveOp::AllGather | CollectiveOp::Gather { .. }, Some(rows), _) => {
                *rows = rows.saturating_mul(ranks)
            }
            (CollectiveOp::AllGather | CollectiveOp::Gather { .. }, None, _) => sizes.push(ranks),
            (CollectiveOp::ReduceScatter(_) | CollectiveOp::Scatter { .. }, Some(rows), _)
                if *rows % ranks == 0 =>
            {
                *rows /= ranks
            }
            (CollectiveOp::AllToAll, Some(rows), _) if *rows % ranks == 0 => {}
            (CollectiveOp::ReduceScatter(_) | CollectiveOp::Scatter { .. } | CollectiveOp::AllToAll, ..) => {
                bail!(Shape, "axis 0 of {input} does not divide among {ranks} ranks")
            }
            _ => {}
        }
        Ok(shape::checked(&sizes)?)
    }

    fn collective_on(
        &self,
        operation: CollectiveOp,
        rows: Option<&RowCounts>,
        shape: &[i64],
        from: Buffer,
        to: Buffer,
    ) -> Collective {
        let (place, label) = ((self.rank(), self.size()), Label::of_shape(shape));
        let collective = match (operation, rows) {
            (_, Some(RowCounts { sent, received })) => {
                let row = shape[1..].iter().product::<i64>() as usize;
                let elements =
                    |rows: &Vec<usize>| rows.iter().map(|rows| rows.saturating_mul(row)).collect::<Vec<_>>();
                let (sent, row_shape) = (sent.as_ref().map(elements), [&[0], &shape[1..]].concat());
                let collective =
                    Collective::uneven(place, (from, sent.as_deref()), (to, &elements(received)));
                return Collective { label: Label::of_shape(&row_shape), ..collective };
            }
            (CollectiveOp::Scatter { .. }, _) => Collective::rooted(operation, place, to, || Ok(from)),
            (CollectiveOp::Reduce { .. } | CollectiveOp::Gather { .. }, _) => {
                Collective::rooted(operation, place, from, || Ok(to))
            }
            _ => Collective::new(operation, from, to),
        };
        Collective { label, ..collective }
    }

    /// A collective as an op of `context`. It blocks. Only the uneven ones have `rows`.
    pub fn apply(
        self: &Arc<Self>,
        context: &Arc<Context>,
        operation: CollectiveOp,
        rows: Option<RowCounts>,
        input: &Tensor,
    ) -> Result<Arc<Tensor>> {
        let mut is_counted = false;
        let forward = |inputs: &[Arc<Tensor>]| {
            let shape = self.result_shape(operation, rows.as_ref(), input)?;
            let output = match operation {
                CollectiveOp::Reduce { root, .. } | CollectiveOp::Gather { root } if root != self.rank() => {
                    Tensor::full(context, input.dtype(), shape, 0.0)?
                }
                _ => Tensor::empty(context, input.dtype(), shape)?,
            };
            let buffer = |tensor: &Tensor, access| {
                tensor.dense_span(context, access).map(|span| Buffer::over(span, input.dtype()))
            };
            let (from, to) = (buffer(&inputs[0], Access::Read)?, buffer(&output, Access::Write)?);
            let collective = self.collective_on(operation, rows.as_ref(), input.shape(), from, to);
            is_counted = true;
            let gradient = Gradient { group: Arc::downgrade(self), of: operation, rows };
            self.run(&Ok(collective)).map(|()| (output, gradient))
        };
        let result = Tensor::custom(context, &[input], forward);
        if is_counted { result } else { self.prepare(|| result) }
    }
}
