//! Attention: one call of cuDNN where that takes it, and else a block of queries at a time.

use std::sync::Arc;

use super::{Context, Tensor};
use crate::autograd::{Blockwise, CustomRule, Var, added_along_keys};
use crate::device::cuda::Gpu;
use crate::dtype::DType;
use crate::error::{Error, Result, ensure, error};
use crate::graph::Primitive::LessEqual;
use crate::graph::{AttentionCall, Node, Reduction};
use crate::kernel::cuda::cudnn;
use crate::shape::{self, Axes, Dims};

const LENGTH: usize = 2;
/// cuDNN's backward pass repeats its bits only with memory for all scores, so it gets squares of them.
const MAX_SCORES: i64 = 1 << 28;
const MIN_SQUARE: i64 = 1024;

#[derive(Clone, Copy, Default)]
pub struct AttentionOptions<'a> {
    /// By default, one over the root of the heads' size.
    pub scale: Option<f64>,
    pub is_causal: bool,
    pub mask: Option<&'a Tensor>,
    pub dropout: f64,
    pub seed: u64,
}

/// Its step's inputs are q, k, v and any mask. After cuDNN's forward pass, the logsumexp and any bias follow.
struct AttentionRule {
    context: Arc<Context>,
    blockwise: Blockwise,
    own_inputs: usize,
}

impl AttentionRule {
    fn gpu(&self) -> &'static Gpu {
        self.context.device().gpu().expect("only a GPU has cuDNN")
    }

    fn call<'a>(&self, operands: impl Iterator<Item = &'a Var>, is_causal: bool) -> AttentionCall {
        let operands: Vec<_> = operands.map(|operand| Arc::clone(&operand.node)).collect();
        AttentionCall::new(&operands, self.blockwise.scale as f32, is_causal)
    }

    /// The inputs as cuDNN reads them, then the logsumexp and any bias; and the output.
    fn fused_forward(&self, inputs: &[Var]) -> Result<(Vec<Var>, Arc<Node>)> {
        ensure!(self.blockwise.is_on_gpu, Unsupported, "the device is the CPU");
        ensure!(inputs.iter().all(|input| input.shape().count() > 0), Unsupported, "an operand is empty");
        ensure!(self.blockwise.dropout == 0.0, Unsupported, "cuDNN's dropout would draw other numbers");
        let (mask, keys) = (inputs.get(3), inputs[1].shape()[LENGTH]);
        ensure!(mask.is_none_or(|mask| mask.dtype() == DType::Bool), Unsupported, "the mask is not of bools");
        // Finite, or a query that sees no key would give NaN. `sees_a_key` clears its row.
        let hidden = if inputs[0].dtype() == DType::F16 { -32768.0 } else { -1048576.0 };
        let bias = mask.map(|mask| {
            let bias = mask.select(&inputs[0].constant(0.0), &inputs[0].constant(hidden));
            Var::from(bias.broadcast_to(mask.shape().replaced(Axes::one(3), keys)).node.copy())
        });
        let mut saved: Vec<_> =
            inputs[..3].iter().map(|side| side.relocated(side.node.with_aligned_rows())).collect();
        let call = self.call(saved.iter().chain(&bias), self.blockwise.is_causal);
        let forward = Arc::clone(&call.attention);
        let [output, rows] = call
            .record()
            .try_into()
            .map_or_else(|_| unreachable!("two results"), |both: [_; 2]| both.map(Var::from));
        let backward = || {
            let is_one_call = bias.is_none() && rows.shape().count() * keys <= MAX_SCORES;
            let operands = saved.iter().chain([&output, &output, &rows]);
            (is_one_call && saved.iter().any(|side| side.tape.is_some()))
                .then(|| self.call(operands, self.blockwise.is_causal).attention)
        };
        cudnn::attention_before(self.gpu(), &forward, backward)?;
        saved.extend(mask.cloned().into_iter().chain([rows]).chain(bias));
        Ok((saved, output.node))
    }

    /// The gradients of q, k and v.
    fn fused_backward(&self, inputs: &[Var], output: &Var, upstream: &Var) -> Result<Vec<Option<Var>>> {
        let ([q, k, v], rows, bias) =
            ([0, 1, 2].map(|side| &inputs[side]), &inputs[self.own_inputs], inputs.get(self.own_inputs + 1));
        let upstream = Var::from(upstream.node.with_heads_inside());
        let (heads, queries, keys) = (q.shape()[0] * q.shape()[1], q.shape()[LENGTH], k.shape()[LENGTH]);
        let side = match heads.saturating_mul(queries).saturating_mul(keys) {
            ..=MAX_SCORES => queries.max(keys),
            _ => (1 << (MAX_SCORES / heads).max(1).isqrt().ilog2()).max(MIN_SQUARE),
        };
        let stretches = |length: i64| {
            (0..length).step_by(side as usize).map(move |start| (start, side.min(length - start)))
        };
        let (mut of_queries, mut of_keys) = (Vec::new(), vec![[None, None]; stretches(keys).count()]);
        for (row, height) in stretches(queries) {
            let [q, output, upstream, rows] =
                [q, output, &upstream, rows].map(|all| all.part(LENGTH, row, height));
            let (rows, mut total) = (if height == queries { rows } else { rows.copy() }, None);
            let seen = stretches(keys).take_while(|&(column, _)| column <= row || !self.blockwise.is_causal);
            for ((column, width), totals) in seen.zip(&mut of_keys) {
                let [k, v] = [k, v].map(|all| all.part(LENGTH, column, width));
                // Its backward pass reads a row of the bias for each query.
                let bias = bias.map(|all| {
                    let spread = all.broadcast_to(all.shape().replaced(Axes::one(LENGTH), queries));
                    spread.part(LENGTH, row, height).part(3, column, width).copy()
                });
                let operands = [&q, &k, &v, &output, &upstream, &rows].into_iter().chain(&bias);
                let call = self.call(operands, self.blockwise.is_causal && column == row);
                cudnn::attention(self.gpu(), &call.attention)?;
                let parts = call.record();
                for (total, part) in [&mut total].into_iter().chain(totals).zip(parts) {
                    *total = Some(added_along_keys(total.take(), part.into()));
                }
            }
            of_queries.extend(total);
        }
        let joined = |parts: Vec<Var>, whole: &Var| match &parts[..] {
            [only] => only.padded_to(whole.shape()),
            _ => {
                let parts: Vec<_> = parts.iter().map(|part| part.cast(whole.dtype().accumulator())).collect();
                Var::concat(&Vec::from_iter(&parts), LENGTH, *whole.shape())
            }
        };
        let of_side = |side: usize| of_keys.iter().filter_map(|totals| totals[side].clone()).collect();
        Ok([(of_queries, q), (of_side(0), k), (of_side(1), v)]
            .map(|(parts, whole)| Some(joined(parts, whole)))
            .into())
    }

    /// For each query, whether `mask` lets it see any of `keys`.
    fn sees_a_key(&self, mask: &Var, queries: i64, keys: i64) -> Var {
        let scores: Dims = [1, 1, queries, keys].into();
        let [row, column] = [2, 3].map(|axis| Var::from(Node::positions(&scores, axis)));
        let seen = match self.blockwise.is_causal {
            true => column.with(LessEqual, &row).select(mask, &mask.constant(0.0)),
            false => mask.clone(),
        };
        seen.reduce(Reduction::Max, Axes::one(3), seen.shape().replaced(Axes::one(3), 1))
    }

    fn note_blockwise(&self, result: &Var, pass: &str, reason: Error) {
        self.context
            .note(&result.node.source().0, reason.context(format_args!("attention in blocks, {pass}")));
    }
}

impl CustomRule for AttentionRule {
    fn backward(
        &self,
        inputs: &[Var],
        output: &Var,
        upstream: &Var,
        wanted: &[bool],
    ) -> Result<Vec<Option<Var>>> {
        let fused = match output.tape {
            _ if inputs.len() == self.own_inputs => Err(error!(Unsupported, "so was the forward pass")),
            Some(_) => Err(error!(Unsupported, "the gradient is to be differentiated")),
            None => cudnn::accepted_or_declined(self.fused_backward(inputs, output, upstream))?,
        };
        fused.or_else(|reason| {
            let gradients = self.blockwise.backward(&inputs[..self.own_inputs], upstream, wanted);
            gradients.iter().flatten().for_each(|own| self.note_blockwise(own, "backward", reason.clone()));
            Ok(gradients
                .into_iter()
                .zip(wanted)
                .map(|(gradient, &is_wanted)| gradient.filter(|_| is_wanted))
                .collect())
        })
    }

    fn is_differentiable(&self) -> bool {
        true
    }
}

impl Tensor {
    /// `softmax(q @ k^T * scale + mask) @ v` over [batch, heads, length, size], whose first axes may be missing.
    pub fn attention(
        context: &Arc<Context>,
        [q, k, v]: [&Self; 3],
        options: &AttentionOptions,
    ) -> Result<Arc<Self>> {
        let (rank, dtype) = (q.shape().len(), super::elementwise::promoted(&[q, k, v]));
        let misfit = |why: &str| {
            error!(Shape, "cannot attend with the queries {q}, the keys {k} and the values {v}: {why}")
        };
        let check = |holds: bool, why: &str| if holds { Ok(()) } else { Err(misfit(why)) };
        check(
            (2..=4).contains(&rank) && [k, v].iter().all(|side| side.shape().len() == rank),
            "each must be [batch, heads, length, size]",
        )?;
        check(dtype.is_float(), "they are not floats")?;
        let [qs, ks, vs] = [q, k, v].map(|side| side.shape().padded(4, 1));
        check(ks[..3] == vs[..3], "keys and values may differ only in their last size")?;
        check(qs[0] == ks[0], "their batch sizes differ")?;
        check(qs[3] == ks[3], "queries and keys differ in their last size")?;
        check(
            qs[1].checked_rem(ks[1]).unwrap_or(qs[1]) == 0,
            "the queries' heads are no multiple of the keys'",
        )?;
        let (scores, result) =
            (shape::checked(&[qs[0], qs[1], qs[2], ks[2]])?, shape::checked(&[qs[0], qs[1], qs[2], vs[3]])?);
        let &AttentionOptions { scale, is_causal, mask, dropout, seed } = options;
        let scale = scale.unwrap_or(1.0 / (qs[3].max(1) as f64).sqrt());
        ensure!(scale.is_finite(), InvalidArgument, "the scale is {scale}");
        ensure!(
            (0.0..=1.0).contains(&dropout),
            InvalidArgument,
            "the dropout, {dropout}, is not from 0 to 1"
        );

        let mut inputs = Vec::new();
        for (side, shape) in [(q, qs), (k, ks), (v, vs)] {
            inputs.push(side.var(context)?.cast(dtype).reshape(shape));
        }
        if let Some(mask) = mask {
            let is_usable = mask.dtype() == DType::Bool || mask.dtype().is_float();
            ensure!(is_usable, Shape, "the mask, {mask}, is neither of bools nor of floats");
            ensure!(
                shape::broadcasts_to(mask.shape(), &scores),
                Shape,
                "the mask, {mask}, does not broadcast to the scores, {scores}"
            );
            inputs.push(mask.var(context)?.reshape(mask.shape().padded(4, 1)));
        }
        let blockwise =
            Blockwise { scale, is_causal, dropout, seed, is_on_gpu: context.device().gpu().is_some() };
        let rule =
            Arc::new(AttentionRule { context: Arc::clone(context), blockwise, own_inputs: inputs.len() });
        let output = match cudnn::accepted_or_declined(rule.fused_forward(&inputs))? {
            Ok((saved, output)) => {
                let seeing = inputs.get(3).map(|mask| rule.sees_a_key(mask, qs[2], ks[2]));
                let output = Var::custom(output, &Vec::from_iter(&saved), rule);
                seeing.map_or(output.clone(), |seeing| seeing.select(&output, &output.constant(0.0)))
            }
            Err(reason) => {
                let output = blockwise.forward(&Vec::from_iter(inputs.iter().map(Var::detached)));
                rule.note_blockwise(&output, "forward", reason);
                Var::custom(output.node, &Vec::from_iter(&inputs), rule)
            }
        };
        Self::from_var(context, output.reshape(result[4 - rank..].iter().copied().collect()))
    }
}
