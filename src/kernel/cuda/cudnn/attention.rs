//! Attention, spelled out in the small ops that cuDNN's flash kernels match.

use cudarc::cudnn::sys::cudnnPointwiseMode_t::*;
use cudarc::cudnn::sys::cudnnReduceTensorOp_t::{CUDNN_REDUCE_TENSOR_ADD, CUDNN_REDUCE_TENSOR_MAX};

use super::graph::{GraphTensor, OperationGraph};
use super::plan::{ExecutionPlan, Limits};
use crate::device::cuda::Gpu;
use crate::dtype::DType::{self, F32};
use crate::error::{Result, ensure};
use crate::graph::Attention;
use crate::shape::{Axes, Layout};

const TRANSPOSED: [i64; 4] = [0, 1, 3, 2];
/// Below this many scores, a length that may never come again is not worth a plan of its own.
const MIN_ODD_SCORES: i64 = 1 << 24;

/// Fails for what cuDNN cannot do, or is known to get wrong.
pub fn check_support(gpu: &Gpu, attention: &Attention) -> Result<()> {
    let ([q, k, v], dtype) = ([0, 1, 2].map(|side| attention.operands[side].shape), attention.dtype);
    ensure!(dtype.is_half(), Unsupported, "cuDNN takes f16 and bf16, not {dtype}");
    let largest = if gpu.architecture == 90 { 256 } else { 128 };
    let has_usable_sizes = [q[3], v[3]].iter().all(|size| size % 8 == 0 && (8..=largest).contains(size));
    ensure!(has_usable_sizes, Unsupported, "cuDNN takes head sizes that are multiples of 8, up to {largest}");
    let scores = q[0] * q[1] * q[2] * k[2];
    let is_worth_it = attention.is_backward || q[2] % 64 == 0 && k[2] % 64 == 0 || scores >= MIN_ODD_SCORES;
    ensure!(scores > 0 && is_worth_it, Unsupported, "it is small, and its lengths are no multiples of 64");
    ensure!(q[2] > 1 && k[2] > 1, Unsupported, "a length is 1");
    let scale = f32::from_bits(attention.scale);
    ensure!(scale.is_normal() && scale > 0.0, Unsupported, "the scale is not positive");
    let version = super::version()?;
    ensure!(
        gpu.architecture >= 80 && version >= 91_002,
        Unsupported,
        "cuDNN's attention needs Ampere and version 9.10.2"
    );
    let needs_whole_tiles = attention.has_bias || attention.is_backward && version <= 91_500;
    ensure!(
        k[2] % 128 == 0 || !needs_whole_tiles,
        Unsupported,
        "cuDNN gives wrong values here unless the keys are a multiple of 128"
    );
    ensure!(
        !attention.is_backward || gpu.architecture <= 90,
        Unsupported,
        "cuDNN's gradients would not repeat bit for bit on this GPU"
    );
    Ok(())
}

struct AttentionBuilder<'a> {
    graph: OperationGraph,
    attention: &'a Attention,
}

/// A stride along an axis of size 1 means nothing to us, but cuDNN checks it.
fn with_plain_strides(mut layout: Layout) -> Layout {
    let past_all = (layout.extent().end - layout.extent().start + 7) / 8 * 8;
    layout.strides = match layout.is_dense() {
        true => layout.shape.dense_strides(),
        false => layout.strides.replaced(layout.shape.axes_where(|size| size == 1), past_all),
    };
    layout
}

impl AttentionBuilder<'_> {
    fn operand(&mut self, number: usize, dtype: DType, order: [i64; 4]) -> Result<GraphTensor> {
        self.graph.in_buffer(
            dtype,
            with_plain_strides(self.attention.operands[number]).permute(&order),
            number,
            0,
        )
    }

    fn side(&mut self, number: usize) -> Result<GraphTensor> {
        self.operand(number, self.attention.dtype, [0, 1, 2, 3])
    }

    fn result(&mut self, number: usize, dtype: DType) -> Result<GraphTensor> {
        let (bytes, layout) = self.attention.results[number];
        self.graph.in_buffer(dtype, with_plain_strides(layout), self.attention.operands.len(), bytes)
    }

    fn product(&mut self, left: GraphTensor, right: GraphTensor, dtype: DType) -> Result<GraphTensor> {
        let shape = left.layout.shape.replaced(Axes::one(3), right.layout.shape[3]);
        let result = self.graph.inner(dtype, Layout::dense(shape))?;
        self.graph.matmul(left, right, result)
    }

    /// `q @ k^T * scale + bias`.
    fn scores(
        &mut self,
        q: GraphTensor,
        transposed_k: GraphTensor,
        scale: GraphTensor,
    ) -> Result<GraphTensor> {
        let products = self.product(q, transposed_k, F32)?;
        let scaled = self.graph.apply(CUDNN_POINTWISE_MUL, &[products, scale])?;
        if !self.attention.has_bias {
            return Ok(scaled);
        }
        let bias = self.side(self.attention.operands.len() - 1)?;
        self.graph.apply(CUDNN_POINTWISE_ADD, &[scaled, bias])
    }

    fn causally_masked(&mut self, scores: GraphTensor) -> Result<GraphTensor> {
        if !self.attention.is_causal {
            return Ok(scores);
        }
        let mut positions = |axis| {
            let result = self.graph.inner(DType::I32, scores.layout)?;
            self.graph.pointwise(CUDNN_POINTWISE_GEN_INDEX, F32, Some(axis), &[scores], result)
        };
        let (row, column) = (positions(2)?, positions(3)?);
        let (is_seen, hidden) =
            (self.graph.inner(DType::Bool, scores.layout)?, self.graph.number(f32::NEG_INFINITY)?);
        self.graph.pointwise(CUDNN_POINTWISE_CMP_GE, DType::Bool, None, &[row, column], is_seen)?;
        self.graph.apply(CUDNN_POINTWISE_BINARY_SELECT, &[scores, hidden, is_seen])
    }

    fn forward(&mut self, scale: GraphTensor) -> Result<()> {
        let dtype = self.attention.dtype;
        let (q, k, v) = (self.side(0)?, self.operand(1, dtype, TRANSPOSED)?, self.side(2)?);
        let (output, logsumexp) = (self.result(0, dtype)?, self.result(1, F32)?);
        let scores = self.scores(q, k, scale)?;
        let (scores, graph) = (self.causally_masked(scores)?, &mut self.graph);
        let (peaks, totals) = (graph.inner(F32, logsumexp.layout)?, graph.inner(F32, logsumexp.layout)?);
        graph.reduce(CUDNN_REDUCE_TENSOR_MAX, scores, peaks)?;
        let shifted = graph.apply(CUDNN_POINTWISE_SUB, &[scores, peaks])?;
        let exponentials = graph.apply(CUDNN_POINTWISE_EXP, &[shifted])?;
        graph.reduce(CUDNN_REDUCE_TENSOR_ADD, exponentials, totals)?;
        let logarithms = graph.apply(CUDNN_POINTWISE_LOG, &[totals])?;
        graph.pointwise(CUDNN_POINTWISE_ADD, F32, None, &[peaks, logarithms], logsumexp)?;
        let weights = graph.inner(dtype, scores.layout)?;
        graph.pointwise(CUDNN_POINTWISE_DIV, F32, None, &[exponentials, totals], weights)?;
        graph.matmul(weights, v, output).map(drop)
    }

    /// Result `number` is `weights^T @ rows`, summed over the heads that share their keys.
    fn sum_for_keys(
        &mut self,
        weights: GraphTensor,
        rows: GraphTensor,
        number: usize,
    ) -> Result<GraphTensor> {
        let dtype = self.attention.dtype;
        let (transposed, result) = (self.graph.transposed(weights, dtype)?, self.result(number, dtype)?);
        if result.layout.shape[1] == rows.layout.shape[1] {
            return self.graph.matmul(transposed, rows, result);
        }
        let of_each_head = self.product(transposed, rows, dtype)?;
        self.graph.reduce(CUDNN_REDUCE_TENSOR_ADD, of_each_head, result)
    }

    /// The queries' gradient goes straight to its result. By way of f32 sums, cuDNN would use atomics.
    fn backward(&mut self, scale: GraphTensor) -> Result<()> {
        let dtype = self.attention.dtype;
        let (q, k, v) =
            (self.side(0)?, self.operand(1, dtype, TRANSPOSED)?, self.operand(2, dtype, TRANSPOSED)?);
        let (output, upstream, logsumexp) =
            (self.side(3)?, self.side(4)?, self.operand(5, F32, [0, 1, 2, 3])?);
        let (graph, rows) = (&mut self.graph, Layout::dense(logsumexp.layout.shape));
        let (terms, sums) = (graph.apply(CUDNN_POINTWISE_MUL, &[upstream, output])?, graph.inner(F32, rows)?);
        graph.reduce(CUDNN_REDUCE_TENSOR_ADD, terms, sums)?;
        let (one, means) = (graph.number(1.0)?, graph.in_scratch(F32, rows)?);
        graph.pointwise(CUDNN_POINTWISE_MUL, F32, None, &[sums, one], means)?;

        let scores = self.scores(q, k, scale)?;
        let shifted = self.graph.apply(CUDNN_POINTWISE_SUB, &[scores, logsumexp])?;
        let shifted = self.causally_masked(shifted)?;
        let weights = self.graph.apply(CUDNN_POINTWISE_EXP, &[shifted])?;
        self.sum_for_keys(weights, upstream, 2)?;

        let of_weights = self.product(upstream, v, F32)?;
        let centred = self.graph.apply(CUDNN_POINTWISE_SUB, &[of_weights, means])?;
        let of_scores = self.graph.apply(CUDNN_POINTWISE_MUL, &[centred, weights])?;
        let of_products = self.graph.apply(CUDNN_POINTWISE_MUL, &[of_scores, scale])?;
        self.sum_for_keys(of_products, q, 1)?;
        let (keys, of_queries) = (self.graph.transposed(k, F32)?, self.result(0, dtype)?);
        self.graph.matmul(of_products, keys, of_queries).map(drop)
    }
}

pub fn plan(gpu: &'static Gpu, attention: &Attention) -> Result<ExecutionPlan> {
    check_support(gpu, attention)?;
    let mut builder = AttentionBuilder { graph: OperationGraph::new()?, attention };
    let scale = builder.graph.number(f32::from_bits(attention.scale))?;
    if attention.is_backward { builder.backward(scale) } else { builder.forward(scale) }?;
    ExecutionPlan::new(
        gpu,
        &format!("{attention:?}"),
        builder.graph,
        &Limits { notes: &[], workspace_bytes: usize::MAX },
    )
}
