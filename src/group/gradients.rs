//! The gradients of parameters, combined across the ranks.

use std::hash::BuildHasher;
use std::sync::Arc;

use super::network::OneSided;
use super::weighting::Weighting;
use super::{Buffer, Collective, CollectiveOp, Group, Label, ReduceOp};
use crate::device::{Access, Span, Storage, heap};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::shape::{Dims, Layout};
use crate::tensor::{Context, Tensor};

/// Gradients travel in buckets of about this size, while the next bucket is computed.
const BUCKET_BYTES: usize = 16 << 20;
/// Of each gradient within its bucket, for the widest loads.
const ALIGNMENT: usize = 16;

/// The most heap that the tensors and the assignment for one parameter take.
const PARAMETER_BYTES: usize = 8 << 10;

/// Parameters, each with a gradient.
pub(super) type Gradients<'a> = Vec<(&'a Tensor, Arc<Tensor>)>;

/// Some parameters whose gradients travel as one type, each with the place of its gradient.
struct Bucket<'a> {
    members: Vec<(&'a Tensor, usize)>,
    len: usize,
    dtype: DType,
}

fn bytes_as(tensor: &Tensor, dtype: DType) -> usize {
    tensor.shape().count() as usize * dtype.size()
}

impl<'a> Bucket<'a> {
    /// Assigns the members' contributions to their places in `span`, and gives those.
    fn fill(
        &self,
        context: &Arc<Context>,
        span: &Span,
        contribution: impl Fn(&Tensor) -> Result<Arc<Tensor>>,
    ) -> Result<Gradients<'a>> {
        let fill_place = |&(parameter, start): &(&'a Tensor, usize)| {
            let end = start + bytes_as(parameter, self.dtype);
            let layout = Layout::dense(*parameter.shape());
            let gradient = Tensor::over(context, &span.part(start..end), self.dtype, layout)?;
            gradient.assign(context, &*contribution(parameter)?)?;
            // The padding travels too, and what its memory held before must not reach the other ranks.
            let padding = end..end.next_multiple_of(ALIGNMENT);
            if !padding.is_empty() {
                let shape = Dims::filled(1, padding.len() as i64);
                let zeros = Tensor::full(context, DType::U8, shape, 0.0)?;
                Tensor::over(context, &span.part(padding), DType::U8, Layout::dense(shape))?
                    .assign(context, &zeros)?;
            }
            Ok((parameter, gradient))
        };
        self.members.iter().map(fill_place).collect()
    }
}

/// Last parameters first, since backward reaches them first.
fn buckets<'a>(parameters: &[&'a Tensor], carried: Option<DType>) -> Vec<Bucket<'a>> {
    let mut buckets: Vec<Bucket> = Vec::new();
    for &parameter in parameters.iter().rev() {
        let dtype = carried.unwrap_or(parameter.dtype());
        let len = bytes_as(parameter, dtype).next_multiple_of(ALIGNMENT);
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
    /// Checks that all ranks have parameters of the same shapes, and gives their weights. It also says
    /// whether each rank lacks some gradient.
    fn all_weights(
        &self,
        parameters: &[&Tensor],
        reduction: ReduceOp,
        weight: f64,
    ) -> Result<(Vec<f64>, bool)> {
        let forms: Vec<_> =
            parameters.iter().map(|parameter| (*parameter.shape(), parameter.dtype())).collect();
        let elements = forms.iter().map(|(shape, _)| shape.count() as u64).sum();
        let own = [
            weight.to_bits(),
            parameters.iter().any(|parameter| !parameter.has_grad()).into(),
            reduction as u64,
            forms.len() as u64,
            elements,
            rustc_hash::FxBuildHasher.hash_one(&forms),
        ];
        let all = self.all_gather_words(Label::GRADIENTS, own)?;
        if let Some(odd) = all.iter().position(|words| words[2..] != all[0][2..]) {
            let describe = |[_, _, reduction, count, elements, digest]: [u64; 6]| {
                let reduction =
                    ReduceOp::ALL.get(reduction as usize).map_or("?", |reduction| reduction.name());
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
            return Err(self.mesh().control.fail(&failure));
        }
        Ok((
            all.iter().map(|words| f64::from_bits(words[0])).collect(),
            all.iter().all(|words| words[1] == 1),
        ))
    }

    /// For each parameter, whether it has a gradient on any rank.
    fn has_grad_anywhere(&self, parameters: &[&Tensor]) -> Result<Vec<bool>> {
        const WORDS: usize = 64;
        let mut answers = Vec::new();
        for chunk in parameters.chunks(64 * WORDS) {
            let mut own = [0; WORDS];
            for (at, parameter) in chunk.iter().enumerate() {
                own[at / 64] |= u64::from(parameter.has_grad()) << (at % 64);
            }
            let all = self.all_gather_words(Label::GRADIENTS, own)?;
            answers.extend(
                (0..chunk.len()).map(|at| all.iter().any(|words| words[at / 64] >> (at % 64) & 1 == 1)),
            );
        }
        Ok(answers)
    }

    /// Replaces each gradient with the sum over the ranks of weight times gradient, which for a mean
    /// is divided by the sum of the weights. If it fails, the gradients stay as they were.
    pub fn reduce_gradients(
        self: &Arc<Self>,
        context: &Arc<Context>,
        parameters: &[&Tensor],
        reduction: ReduceOp,
        weight: f64,
    ) -> Result<()> {
        self.prepare(|| {
            let name = reduction.name();
            ensure!(
                matches!(reduction, ReduceOp::Sum | ReduceOp::Mean),
                InvalidArgument,
                "gradients have a sum or a mean, not a {name}"
            );
            ensure!(
                weight.is_finite() && weight >= 0.0,
                InvalidArgument,
                "the weight is {weight}; it must be finite and not negative"
            );
            heap::check_room(parameters.len(), PARAMETER_BYTES)?;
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
        self.prepare(|| if self.has_windows() { self.wait_for_stream() } else { Ok(()) })?;
        let (weights, all_lack_some) = self.all_weights(parameters, reduction, weight)?;
        // One that no rank has used stays without a gradient, or an optimiser would update it.
        let mut is_used =
            if all_lack_some { self.has_grad_anywhere(parameters)? } else { Vec::new() }.into_iter();
        let parameters =
            &Vec::from_iter(parameters.iter().copied().filter(|_| is_used.next().unwrap_or(true)));
        let largest = weights.iter().copied().fold(0.0, f64::max);
        let is_mean = reduction == ReduceOp::Mean;
        ensure!(
            !is_mean || largest > 0.0,
            InvalidArgument,
            "the weights of all ranks are 0, so there is no mean"
        );
        // Without weights to speak of, the collective itself rounds once. Otherwise the products travel in f64.
        let is_plain = weights.iter().all(|&weight| weight == if is_mean { largest } else { 1.0 });
        let reduced = if is_plain {
            self.combine(context, parameters, None, reduction, |parameter| parameter.grad(context))
        } else {
            Weighting { group: self, context, weights: &weights, largest, is_mean }.reduce(parameters)
        };
        let reduced = reduced
            .map_err(|cause| if self.size() == 1 { cause } else { self.mesh().control.fail_here(cause) })?;
        reduced.iter().try_for_each(|(parameter, gradient)| parameter.set_grad(Some(gradient)))
    }

    /// Each parameter, with the ranks' contributions to it combined. They travel as `carried`, if given.
    pub(super) fn combine<'a>(
        self: &Arc<Self>,
        context: &Arc<Context>,
        parameters: &[&'a Tensor],
        carried: Option<DType>,
        reduction: ReduceOp,
        contribution: impl Fn(&Tensor) -> Result<Arc<Tensor>>,
    ) -> Result<Gradients<'a>> {
        if self.size() == 1 {
            return parameters.iter().map(|&parameter| Ok((parameter, contribution(parameter)?))).collect();
        }
        let buckets = buckets(parameters, carried);
        let (mut requests, mut gradients, mut storages) = (Vec::new(), Vec::new(), Vec::new());
        for (number, bucket) in buckets.iter().enumerate() {
            let span = Span::whole(self.bucket_storage(context, bucket.len)?);
            storages.push(Arc::clone(&span.storage));
            gradients.extend(bucket.fill(context, &span, &contribution)?);
            span.begin(Access::Write)?;
            let collective =
                Collective::in_place(CollectiveOp::AllReduce(reduction), Buffer::over(span, bucket.dtype));
            let collective = Ok(Collective { is_disposable: true, ..collective });
            if number + 1 == buckets.len() {
                self.run(&collective)?;
            } else {
                requests.push(self.start(&collective)?);
            }
        }
        requests.iter().try_for_each(|request| request.finish())?;
        if let Some(one_sided) = &mut self.mesh().plane.lock().channels.one_sided {
            storages.iter().for_each(|storage| one_sided.recycle(storage));
        }
        Ok(gradients)
    }

    /// An earlier step's if its gradients are gone, since a network card takes long to register memory.
    fn bucket_storage(&self, context: &Context, len: usize) -> Result<Arc<Storage>> {
        let take = |one_sided: &mut OneSided| one_sided.take_spare(context.device(), len);
        let spare = self.mesh().plane.lock().channels.one_sided.as_mut().and_then(take);
        let is_clean = |spare: &Arc<Storage>| !spare.is_shared() && spare.vouch(Access::Read).is_ok();
        spare.filter(is_clean).map_or_else(|| Storage::on_stream(context.stream(), len), Ok)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::Device;
    use crate::tensor::tests::context_on;

    #[test]
    fn a_filled_bucket_keeps_nothing_of_what_it_held() {
        let context = &context_on(Device::cpu());
        let vector = |count, value| Tensor::full(context, DType::F32, Dims::filled(1, count), value);
        let parameters = [1, 4, 3].map(|count| vector(count, 0.0).unwrap());
        let bucket = &buckets(&parameters.each_ref().map(|parameter| &**parameter), None)[0];
        let memory = vector(12, 9.0).unwrap();
        let span = memory.dense_span(context, Access::Write).unwrap();
        bucket
            .fill(context, &span, |parameter| vector(parameter.shape()[0], parameter.shape()[0] as f64))
            .unwrap();
        assert_eq!(memory.to_vec::<i32>(context, DType::I32).unwrap(), [3, 3, 3, 0, 4, 4, 4, 4, 1, 0, 0, 0]);
    }
}
