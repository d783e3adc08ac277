//! Recording convolutions. Callers have checked shapes and types.
//!
//! Channels come last. With 1 to 3 spatial axes, an input is `[batch, spatial.., groups * channels]`, a weight
//! `[groups * filters, spatial.., channels]` and an output `[batch, spatial.., groups * filters]`.

use std::sync::Arc;

use super::{Call, Node, Number, Op, View};
use crate::error::Result;
use crate::shape::{Dims, Layout};

pub const MAX_SPATIAL_AXES: usize = 3;

/// The three arrays of a convolution. Each follows from the other two, taken in this order: the input and
/// the weight as the gradients that the output has as its upstream gradient.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ConvolutionArray {
    Input,
    Weight,
    Output,
}

/// Along each spatial axis, output `o` meets input `o * stride + t * dilation - padding` through weight `t`.
/// Unused axes come last, with the values 1, 0 and 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Geometry {
    pub stride: [u16; MAX_SPATIAL_AXES],
    pub padding: [u16; MAX_SPATIAL_AXES],
    pub dilation: [u16; MAX_SPATIAL_AXES],
}

impl ConvolutionArray {
    pub fn others(self) -> [Self; 2] {
        match self {
            Self::Input => [Self::Weight, Self::Output],
            Self::Weight => [Self::Input, Self::Output],
            Self::Output => [Self::Input, Self::Weight],
        }
    }

    /// This array's item and those of the other two, in their order.
    pub fn among<T>(self, own: T, [first, second]: [T; 2]) -> [T; 3] {
        match self {
            Self::Input => [own, first, second],
            Self::Weight => [first, own, second],
            Self::Output => [first, second, own],
        }
    }
}

fn spatial(shape: &Dims) -> &[i64] {
    &shape[1..shape.len() - 1]
}

fn joined(parts: &[&[i64]]) -> Dims {
    parts.iter().copied().flatten().copied().collect()
}

impl Node {
    /// The array `wanted`, of `shape`, from the other two. Unless it `is_one_call` for the three shapes, it is composed of a matrix
    /// product and a copy of the input for each position of the weight.
    pub fn convolution(
        wanted: ConvolutionArray,
        given: [&Arc<Self>; 2],
        shape: Dims,
        geometry: Geometry,
        is_one_call: impl FnOnce([Dims; 3]) -> Result<bool>,
    ) -> Result<Arc<Self>> {
        let (dtype, shapes) = (given[0].dtype, wanted.among(shape, given.map(|node| node.shape)));
        if shapes.iter().any(|shape| shape.count() == 0) {
            return Ok(Self::full(Number::Integer(0), shape, dtype));
        }
        if is_one_call(shapes)? {
            let aligned = |node: &Arc<Self>| {
                if node.is_aligned() && node.source().0.is_aligned() { Arc::clone(node) } else { node.copy() }
            };
            let inputs = given.into_iter().map(aligned).collect();
            return Ok(Self::lazy(Op::Call(Call::Convolution { wanted, geometry }), inputs, shape, dtype));
        }
        Ok(Patches::new(shapes, geometry).composed(wanted, given).reshaped(shape))
    }
}

/// The sizes of a composed convolution.
struct Patches {
    groups: i64,
    filters: i64,
    /// The input as `[batch, spatial.., groups, channels]` within `[groups, batch, padded.., channels]`.
    inside: Layout,
    padded: Dims,
    /// `[groups * batch, output.., weight.., channels]`, within the same.
    windows: Layout,
    /// Of one group's matrix of patches.
    rows: i64,
    columns: i64,
}

impl Patches {
    fn new([input, weight, output]: [Dims; 3], geometry: Geometry) -> Self {
        let (last, margin) = (input.len() - 1, |axis: usize| i64::from(geometry.padding[axis]));
        let (batch, channels, groups) = (input[0], weight[last], input[last] / weight[last]);
        let sizes: Dims = (0..last - 1).map(|axis| input[axis + 1] + 2 * margin(axis)).collect();
        let padded = joined(&[&[groups, batch], &sizes, &[channels]]);
        let strides = padded.dense_strides();
        let steps = &strides[2..=last];
        let scaled =
            |by: [u16; 3]| steps.iter().zip(by).map(|(step, by)| step * i64::from(by)).collect::<Dims>();
        let inside = Layout {
            shape: joined(&[&input[..last], &[groups, channels]]),
            strides: joined(&[&strides[1..=last], &[strides[0], 1]]),
            offset: scaled(geometry.padding).iter().sum(),
        };
        let windows = Layout {
            shape: joined(&[&[groups * batch], spatial(&output), &weight[1..]]),
            strides: joined(&[&[strides[1]], &scaled(geometry.stride), &scaled(geometry.dilation), &[1]]),
            offset: 0,
        };
        let (rows, columns) = (output.count() / output[last], weight.count() / weight[0]);
        Self { groups, filters: weight[0] / groups, inside, padded, windows, rows, columns }
    }

    fn composed(&self, wanted: ConvolutionArray, [first, second]: [&Arc<Node>; 2]) -> Arc<Node> {
        let &Self { groups, filters, rows, columns, .. } = self;
        let permuted = |node: Arc<Node>, order: [i64; 3]| node.view(&View::Permute(order.into()));
        let weight = |node: &Arc<Node>| node.reshaped([groups, filters, columns]);
        let output = |order| permuted(second.reshaped([rows, groups, filters]), order);
        match wanted {
            ConvolutionArray::Output => {
                permuted(self.of(first).matmul(&permuted(weight(second), [0, 2, 1]), first.dtype), [1, 0, 2])
            }
            ConvolutionArray::Weight => output([1, 2, 0]).matmul(&self.of(first), first.dtype),
            ConvolutionArray::Input => self.added_up(&output([1, 0, 2]).matmul(&weight(first), first.dtype)),
        }
    }

    fn of(&self, input: &Arc<Node>) -> Arc<Node> {
        let padded =
            Node::concat_at(self.padded, input.dtype, [(input.reshaped(self.inside.shape), self.inside)]);
        padded.window(self.windows).reshaped([self.groups, self.rows, self.columns])
    }

    /// For each element of the input, the sum over the patches that have it.
    fn added_up(&self, patches: &Arc<Node>) -> Arc<Node> {
        let (shape, wide) = (self.windows.shape, patches.cast(patches.dtype.accumulator()));
        let mut parts = vec![[Layout::dense(shape), self.windows]];
        for axis in shape.len() / 2..shape.len() - 1 {
            let taps = |both: [Layout; 2]| {
                (0..shape[axis]).map(move |tap| both.map(|own| own.slice(axis, tap, 1, 1)))
            };
            parts = parts.into_iter().flat_map(taps).collect();
        }
        let parts = parts.into_iter().map(|[from, to]| (wide.window(from), to));
        Node::concat_at(self.padded, wide.dtype, parts).window(self.inside).cast(patches.dtype)
    }
}
