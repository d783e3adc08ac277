//! The steps that are no generated kernel, and how each reads its operands.

use super::{Convolution, KeyLines, Matmul, Scan, Scatter, Sort, Work};
use std::sync::Arc;

use crate::dtype::DType;
use crate::graph::{Call, ConvolutionArray, Geometry, KeyNode, Op};
use crate::shape::{Dims, Layout};

/// Whether BLAS can take the last two axes as a matrix.
fn is_matrix(layout: &Layout) -> bool {
    let ([.., rows, columns], [.., row_step, column_step]) = (&layout.shape[..], &layout.strides[..]) else {
        return false;
    };
    let lines = |count: i64, step: i64, length: i64, along: i64| {
        (length == 1 || along == 1) && (count == 1 || step >= length)
    };
    layout.strides.iter().all(|&stride| stride >= 0)
        && (lines(*rows, *row_step, *columns, *column_step)
            || lines(*columns, *column_step, *rows, *row_step))
}

/// Gives an axis of size 1, whose stride says nothing, the one that BLAS expects.
fn matrix_side(Layout { shape, mut strides, offset }: Layout) -> (i64, Dims) {
    let (row, column) = (shape.len() - 2, shape.len() - 1);
    for (axis, other) in [(column, row), (row, column)].into_iter().filter(|&(axis, _)| shape[axis] == 1) {
        strides[axis] = if shape[other] > 1 && strides[other] == 1 { shape[other] } else { 1 };
    }
    (offset, strides)
}

/// The stored nodes from which `node` reads, and how its inputs lie there. None if it is no call.
pub fn operands<'a>(nodes: &'a [KeyNode], node: &'a KeyNode) -> impl Iterator<Item = (usize, Layout)> {
    let inputs = match node.op {
        // A scatter's base goes straight into the result.
        Op::Call(Call::Scatter { .. }) => &node.inputs[..3],
        Op::Call(_) => &node.inputs[..],
        _ => &[],
    };
    let is_readable = |position: usize, layout: &Layout| match node.op {
        Op::Call(Call::Matmul) if position < 2 => is_matrix(layout),
        // These rely on the alignment of what they were given.
        Op::Call(Call::Matmul | Call::Attention(_)) => false,
        _ => layout.is_dense() && layout.offset == 0,
    };
    inputs.iter().enumerate().map(move |(position, &input)| match &nodes[input].op {
        Op::View(layout) if is_readable(position, layout) => (nodes[input].inputs[0], **layout),
        _ => (input, Layout::dense(nodes[input].shape)),
    })
}

impl Convolution {
    /// `shapes` are those of the three arrays.
    pub fn new(wanted: ConvolutionArray, shapes: [Dims; 3], geometry: Geometry, dtype: DType) -> Self {
        let last = shapes[0].len() - 1;
        let [input, weight, output] =
            shapes.map(|own| [1, 2, 3].map(|axis| if axis < last { own[axis] } else { 1 }));
        let (batch, channels) = (shapes[0][0], shapes[1][last]);
        let groups = shapes[0][last] / channels;
        let filters = shapes[1][0] / groups;
        Self {
            wanted,
            dtype,
            allows_tf32: false,
            geometry,
            batch,
            groups,
            channels,
            filters,
            input,
            weight,
            output,
        }
    }
}

pub fn work(nodes: &[KeyNode], node: &KeyNode, call: &Call) -> Work {
    let (first, KeyNode { shape, dtype, .. }) = (&nodes[node.inputs[0]], node);
    match *call {
        Call::Matmul => {
            let mut sides = operands(nodes, node).map(|(_, layout)| matrix_side(layout));
            let (batch, [m, k]) = first.shape.split_last_chunk().expect("a matrix");
            Work::Matmul(Box::new(Matmul {
                dtype: first.dtype,
                result: *dtype,
                batch: batch.iter().copied().collect(),
                m: *m,
                n: shape[shape.len() - 1],
                k: *k,
                has_bias: node.inputs.len() > 2,
                allows_tf32: false,
                alignments: [1; 2],
                sides: [(); 2].map(|()| sides.next().expect("two operands")),
            }))
        }
        Call::Convolution { wanted, geometry } => {
            let shapes = wanted.among(*shape, [first.shape, nodes[node.inputs[1]].shape]);
            Work::Convolution(Box::new(Convolution::new(wanted, shapes, geometry, *dtype)))
        }
        Call::Attention(ref attention) => Work::Attention(Arc::clone(attention)),
        Call::Scan => Work::Scan(Scan { dtype: *dtype, outer: shape[0], length: shape[1], inner: shape[2] }),
        Call::Sort { descending, wanted } => Work::Sort(Sort {
            dtype: first.dtype,
            rows: first.shape[0],
            length: first.shape[1],
            descending,
            wanted,
        }),
        Call::Scatter { adds, is_sorted } => {
            let (values, count) = (&nodes[node.inputs[2]], first.shape.count());
            let (width, has_base) = (values.shape.count() / count, node.inputs.len() > 3);
            Work::Scatter(Scatter {
                from: values.dtype,
                to: *dtype,
                count,
                width,
                adds,
                has_base,
                alignment: values.dtype.size(),
                unsorted: (!is_sorted)
                    .then(|| KeyLines { count: first.shape[0], rows: shape.count() / first.shape[0] }),
            })
        }
        Call::Output { offset } => Work::Output { offset },
    }
}
