//! Attention from ordinary ops, a block of queries at a time, so that its memory is linear in the length.
//!
//! Its inputs are q, k and v as [batch, heads, length, size], and perhaps a mask of four axes. Backward
//! computes each block's weights again, from ops that can be differentiated in turn.

use super::Var;
use super::softmax::softmax_gradient;
use crate::dtype::DType;
use crate::graph::Primitive::{Add, Div, Exp, LessEqual, Maximum, Mul, Sub};
use crate::graph::{Node, Reduction};
use crate::shape::{Axes, Dims, Layout};

const LENGTH: usize = 2;
const KEYS: usize = 3;

#[derive(Clone, Copy)]
pub struct Blockwise {
    pub scale: f64,
    pub is_causal: bool,
    pub dropout: f64,
    pub seed: u64,
    pub is_on_gpu: bool,
}

/// Some queries, and how many keys they may see.
#[derive(Clone, Copy)]
struct QueryBlock {
    start: i64,
    count: i64,
    keys: i64,
}

impl QueryBlock {
    /// Its part of something that broadcasts to all scores.
    fn window(self, whole: &Dims) -> Layout {
        let (start, count) = if whole[LENGTH] == 1 { (0, 1) } else { (self.start, self.count) };
        Layout::dense(*whole).slice(LENGTH, start, count, 1).slice(KEYS, 0, self.keys.min(whole[KEYS]), 1)
    }
}

/// `total + part`, where `total` may be shorter. It gets memory, so that the parts need not all be kept.
pub fn added_along_keys(total: Option<Var>, part: Var) -> Var {
    let Some(total) = total else { return part };
    let (shared, all) = (total.shape()[LENGTH], part.shape()[LENGTH]);
    let sum = total.widened().with(Add, &part.part(LENGTH, 0, shared).widened());
    Var::concat(&[&sum, &part.part(LENGTH, shared, all - shared).widened()], LENGTH, *part.shape())
}

/// The blocks one after another, with the heads of each position side by side in memory.
fn joined(blocks: Vec<Var>, length: i64) -> Var {
    let swapped: Vec<_> = blocks.iter().map(|block| block.swap_axes(1, LENGTH)).collect();
    Var::concat(&Vec::from_iter(&swapped), 1, swapped[0].shape().replaced(Axes::one(1), length))
        .swap_axes(1, LENGTH)
}

/// The operands as the products read them.
struct Sides<'a> {
    options: &'a Blockwise,
    q: Var,
    k: Var,
    v: Var,
    mask: Option<&'a Var>,
}

impl<'a> Sides<'a> {
    fn new(options: &'a Blockwise, inputs: &'a [Var]) -> Self {
        let [q, k, v] = [0, 1, 2].map(|side| options.operand(&inputs[side]));
        Self { options, q, k, v, mask: inputs.get(3) }
    }

    fn scores_shape(&self) -> Dims {
        self.q.shape().replaced(Axes::one(KEYS), self.k.shape()[LENGTH])
    }

    fn blocks(&self) -> impl Iterator<Item = QueryBlock> {
        let (queries, keys) = (self.q.shape()[LENGTH], self.k.shape()[LENGTH]);
        // On a GPU each length of a row is another kernel.
        let (height, key_step) =
            if self.options.is_on_gpu { (256, (keys / 1024 * 256).max(256)) } else { (128, 128) };
        (0..queries.max(1)).step_by(height as usize).map(move |start| {
            let count = height.min(queries - start);
            let seen = if self.options.is_causal {
                (start + count + key_step - 1) / key_step * key_step
            } else {
                keys
            };
            QueryBlock { start, count, keys: keys.min(seen) }
        })
    }

    /// The heads that share their keys become rows of one matrix.
    fn grouped(&self, rows: &Var) -> Var {
        let (shape, heads) = (rows.shape(), self.k.shape()[1]);
        rows.cast(self.q.dtype())
            .reshape([shape[0], heads, shape[1] / heads.max(1) * shape[2], shape[3]].into())
    }

    /// `rows @ right` for each head.
    fn product(&self, rows: &Var, right: &Var, dtype: DType) -> Var {
        let shape = rows.shape().replaced(Axes::one(3), right.shape()[3]);
        self.grouped(rows).matmul_into(right, dtype).reshape(shape)
    }

    /// `weights^T @ rows`, summed over the heads that share their keys.
    fn product_for_keys(&self, weights: &Var, rows: &Var) -> Var {
        self.grouped(weights).transposed().matmul_into(&self.grouped(rows), self.q.dtype().accumulator())
    }

    /// The softmax of the block's scores. A query that may see no key has zeros.
    fn weights(&self, block: QueryBlock) -> Var {
        let (queries, keys) =
            (self.q.part(LENGTH, block.start, block.count), self.k.part(LENGTH, 0, block.keys));
        let products = self.product(&queries, &keys.transposed(), self.q.dtype().accumulator());
        let mut scores = products.times(self.options.scale);
        let hidden = scores.constant(f64::NEG_INFINITY);
        if let Some(mask) = self.mask.map(|mask| mask.pick(&block.window(mask.shape()))) {
            scores = match mask.dtype() {
                DType::Bool => mask.select(&scores, &hidden),
                _ => scores.with(Add, &mask.cast(scores.dtype())),
            };
        }
        if self.options.is_causal {
            let dtype = if self.scores_shape().iter().all(|&size| size <= i32::MAX.into()) {
                DType::I32
            } else {
                DType::I64
            };
            let [row, column] =
                [LENGTH, KEYS].map(|axis| Var::from(Node::positions(scores.shape(), axis)).cast(dtype));
            scores = column
                .with(LessEqual, &row.with(Add, &row.constant(block.start as f64)))
                .select(&scores, &hidden);
        }
        let (axes, lowest) =
            (Axes::one(KEYS), if scores.dtype() == DType::F64 { f64::MIN } else { f32::MIN.into() });
        let peaks = scores
            .detached()
            .reduce_keeping_axes(Reduction::Max, axes)
            .with(Maximum, &scores.constant(lowest));
        let weights = scores.with(Sub, &peaks).map(Exp);
        let totals = weights.reduce_keeping_axes(Reduction::Sum, axes).with(Maximum, &scores.constant(0.5));
        weights.with(Mul, &scores.constant(1.0).with(Div, &totals))
    }

    fn dropped(&self, values: &Var, block: QueryBlock) -> Var {
        let (&Blockwise { dropout, seed, .. }, all) = (self.options, self.scores_shape());
        if dropout == 0.0 {
            return values.clone();
        }
        values.dropout_at(&Node::index(all).pick(&block.window(&all)).into(), dropout, seed)
    }
}

impl Blockwise {
    /// cuBLAS wants one step from each matrix to the next, and the CPU multiplies in f32 anyway.
    fn operand(&self, side: &Var) -> Var {
        if self.is_on_gpu { side.copy() } else { side.widened() }
    }

    pub fn forward(&self, inputs: &[Var]) -> Var {
        let sides = Sides::new(self, inputs);
        let output = |block: QueryBlock| {
            let weights = sides.dropped(&sides.weights(block), block);
            sides
                .product(&weights, &sides.v.part(LENGTH, 0, block.keys), sides.v.dtype())
                .cast(inputs[0].dtype())
        };
        joined(sides.blocks().map(output).collect(), sides.q.shape()[LENGTH])
    }

    /// The gradient of each input that is `wanted`.
    pub fn backward(&self, inputs: &[Var], upstream: &Var, wanted: &[bool]) -> Vec<Option<Var>> {
        let (sides, upstream) = (Sides::new(self, inputs), self.operand(upstream));
        let (mut of_queries, mut of_keys, mut of_values) = (Vec::new(), None, None);
        let (mut of_mask, mut mask_windows) = (Vec::new(), Vec::new());
        for block in sides.blocks() {
            let [queries, upstream] =
                [&sides.q, &upstream].map(|rows| rows.part(LENGTH, block.start, block.count));
            let [keys, values] = [&sides.k, &sides.v].map(|rows| rows.part(LENGTH, 0, block.keys));
            let of_weights = sides.product(&upstream, &values.transposed(), values.dtype().accumulator());
            let (weights, of_weights) = (sides.weights(block), sides.dropped(&of_weights, block));
            let of_scores = softmax_gradient(&weights, &of_weights, Axes::one(KEYS));
            if let Some(window) = sides.mask.filter(|_| wanted[3]).map(|mask| block.window(mask.shape())) {
                of_mask.push(of_scores.sum_to(&window.shape));
                mask_windows.push(window);
            }
            let of_products = of_scores.times(self.scale).cast(keys.dtype());
            let used = sides.dropped(&weights, block).cast(keys.dtype());
            of_values = Some(added_along_keys(of_values, sides.product_for_keys(&used, &upstream)));
            of_keys = Some(added_along_keys(of_keys, sides.product_for_keys(&of_products, &queries)));
            of_queries.push(sides.product(&of_products, &keys, keys.dtype()));
        }
        let of_mask = sides
            .mask
            .filter(|_| wanted[3])
            .map(|mask| Var::concat_at(*mask.shape(), &Vec::from_iter(&of_mask), mask_windows.into()));
        vec![
            Some(joined(of_queries, sides.q.shape()[LENGTH])),
            of_keys.map(|seen| seen.padded_to(sides.k.shape())),
            of_values.map(|seen| seen.padded_to(sides.v.shape())),
            of_mask,
        ]
    }
}
