//! What back ends run. Nothing here knows a device, an address or a scalar's value.

use crate::dtype::{ComputeType, DType};
use crate::graph::{ConvolutionArray, Geometry, Primitive, Reduction};
use crate::shape::{Axes, Dims};

/// One pass over an iteration space, with any number of inputs and outputs.
///
/// A launch supplies an address for each `Operand::buffer` and the bits of each scalar.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// Collapsed as far as all operands allow, outermost first in the order of most traffic.
    /// Every size is at least 2, except in the space `[1]`.
    pub shape: Dims,
    /// In order of evaluation. Each refers only to earlier ones, and none is dead.
    pub values: Vec<Value>,
    pub outputs: Vec<Output>,
}

/// Elements of a buffer: at `index`, the element `offset + sum(index * strides)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Operand {
    pub buffer: usize,
    pub dtype: DType,
    pub offset: i64,
    /// Zero along broadcast and reduced axes. They may be negative.
    pub strides: Dims,
    /// The buffer's address is a multiple of this: a power of two, from the element's size to 16.
    pub alignment: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Value {
    pub instruction: Instruction,
    pub compute_type: ComputeType,
    /// It is constant along all other axes, so it can be computed outside their loops.
    pub varies: Axes,
}

/// A value must have the same bits in whichever kernel and position it is computed, or the
/// gradient of `max` finds no match. So back ends never contract or reorder these.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Instruction {
    /// Widens an element to its compute type. A bool is 1 for any byte but 0.
    Load(Operand),
    /// The launch's scalar of this number: the compute type's bits, in the low end of a u64.
    Scalar(usize),
    /// The i64 `offset + sum(index * strides)`.
    Index { offset: i64, strides: Dims },
    /// The first `arity` values are the operands. They all have this value's compute type.
    Apply(Primitive, [usize; 3]),
    /// From another compute type, as Rust's `as` does: floats saturate and NaN gives 0.
    Convert(usize),
    /// To the nearest f16 or bf16 within f32, or wrapped to u8 or i32 within i64.
    Narrow(DType, usize),
    /// A load from `step` elements further on for each unit of the i64 value `index`, which is in range.
    Gather { from: Operand, index: usize, step: i64 },
    /// Combines a value over a row: the axes where `strides`, which number the rows, are 0. All of a
    /// kernel's have the same rows. Its order may differ from kernel to kernel, so no other computes it again.
    Reduce { reduction: Reduction, value: usize, strides: Dims },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Output {
    /// It has the compute type of `to.dtype`, and is narrowed as it is written.
    pub value: usize,
    /// A store may be in place: a `Load` may then read the very same element at the same index.
    /// That of a `Reduce` has stride 0 along the row, and like a reduction it has a buffer of its own.
    /// A reduction fills a whole buffer of its own, without gaps, from offset 0, with positive strides.
    pub to: Operand,
    /// Combines the value, in its compute type, over the axes where `to` has stride 0. The order must not
    /// depend on timing.
    pub reduction: Option<Reduction>,
}

impl Instruction {
    /// The values that it reads.
    pub fn operands(&self) -> &[usize] {
        match self {
            Self::Load(_) | Self::Scalar(_) | Self::Index { .. } => &[],
            Self::Apply(primitive, operands) => &operands[..primitive.arity()],
            Self::Convert(operand)
            | Self::Narrow(_, operand)
            | Self::Gather { index: operand, .. }
            | Self::Reduce { value: operand, .. } => std::slice::from_ref(operand),
        }
    }

    pub fn operands_mut(&mut self) -> &mut [usize] {
        match self {
            Self::Load(_) | Self::Scalar(_) | Self::Index { .. } => &mut [],
            Self::Apply(primitive, operands) => &mut operands[..primitive.arity()],
            Self::Convert(operand)
            | Self::Narrow(_, operand)
            | Self::Gather { index: operand, .. }
            | Self::Reduce { value: operand, .. } => std::slice::from_mut(operand),
        }
    }

    /// How it moves through the iteration space by itself.
    pub(super) fn strides_mut(&mut self) -> Option<&mut Dims> {
        match self {
            Self::Load(Operand { strides, .. })
            | Self::Gather { from: Operand { strides, .. }, .. }
            | Self::Index { strides, .. }
            | Self::Reduce { strides, .. } => Some(strides),
            _ => None,
        }
    }
}

impl Operand {
    /// The axes along which it moves.
    pub fn varies(&self) -> Axes {
        self.strides.axes_where(|stride| stride != 0)
    }

    /// The bytes that it touches in a space of `shape`.
    pub fn bytes(&self, shape: &Dims) -> u64 {
        self.varies().iter().map(|axis| shape[axis] as u64).product::<u64>() * self.dtype.size() as u64
    }
}

impl Kernel {
    pub fn loads(&self) -> impl Iterator<Item = &Operand> + Clone {
        self.values.iter().filter_map(|value| match &value.instruction {
            Instruction::Load(operand) => Some(operand),
            _ => None,
        })
    }

    pub fn gathers(&self) -> impl Iterator<Item = &Operand> + Clone {
        self.values.iter().filter_map(|value| match &value.instruction {
            Instruction::Gather { from, .. } => Some(from),
            _ => None,
        })
    }

    pub fn operands(&self) -> impl Iterator<Item = &Operand> + Clone {
        self.loads().chain(self.gathers()).chain(self.outputs.iter().map(|output| &output.to))
    }

    pub fn operands_mut(&mut self) -> impl Iterator<Item = &mut Operand> {
        let read = self.values.iter_mut().filter_map(|value| match &mut value.instruction {
            Instruction::Load(from) | Instruction::Gather { from, .. } => Some(from),
            _ => None,
        });
        read.chain(self.outputs.iter_mut().map(|output| &mut output.to))
    }

    /// How many of a launch's buffers it names.
    pub fn buffer_count(&self) -> usize {
        self.operands().map(|operand| operand.buffer + 1).max().unwrap_or(0)
    }

    /// The axes of its `Reduce` instructions, if it has any.
    pub fn row_axes(&self) -> Axes {
        let reduction =
            self.values.iter().find(|value| matches!(value.instruction, Instruction::Reduce { .. }));
        reduction.map_or(Axes::NONE, |reduction| Axes::all(self.shape.len()) - reduction.varies)
    }

    /// For each value, whether computing `wanted` takes it, where those that `is_given` picks take nothing.
    pub fn needed_for(
        &self,
        wanted: impl Iterator<Item = usize>,
        is_given: impl Fn(usize) -> bool,
    ) -> Vec<bool> {
        let mut needed = vec![false; self.values.len()];
        wanted.for_each(|value| needed[value] = true);
        for (number, value) in self.values.iter().enumerate().rev() {
            if needed[number] && !is_given(number) {
                value.instruction.operands().iter().for_each(|&operand| needed[operand] = true);
            }
        }
        needed
    }

    /// The axes over which `output` is combined.
    pub fn reduced_axes(&self, output: &Output) -> Axes {
        if output.reduction.is_some() { Axes::all(self.shape.len()) - output.to.varies() } else { Axes::NONE }
    }
}

/// `result[batch, m, n] = left[batch, m, k] @ right[batch, k, n]` in a float type, with no size 0.
///
/// The launch's buffers are left, right, any bias of `n` elements, and the dense result. Half types accumulate in f32.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Matmul {
    pub dtype: DType,
    /// Only on a GPU may this differ from `dtype`, or there be a bias.
    pub result: DType,
    pub has_bias: bool,
    pub allows_tf32: bool,
    /// Of the sides' buffers.
    pub alignments: [usize; 2],
    pub batch: Dims,
    pub m: i64,
    pub n: i64,
    pub k: i64,
    /// For each side: the offset, then the strides of the batch axes, rows and columns. Batch
    /// strides may be 0. Each matrix is row- or column-major, perhaps with gaps between its lines.
    pub sides: [(i64, Dims); 2],
}

/// One of the three dense arrays that `graph::convolution` describes, in a float type.
///
/// The launch's buffers are the other two, in the order of [`ConvolutionArray`], and then the result. No size is 0.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Convolution {
    pub wanted: ConvolutionArray,
    pub dtype: DType,
    pub allows_tf32: bool,
    pub geometry: Geometry,
    pub batch: i64,
    pub groups: i64,
    /// Those of one group: the input's channels, and the output's.
    pub channels: i64,
    pub filters: i64,
    /// Each array's spatial sizes. Unused axes come last, with size 1.
    pub input: [i64; 3],
    pub weight: [i64; 3],
    pub output: [i64; 3],
}

/// The running sums along the middle axis of a dense `[outer, length, inner]` array of f32, f64 or i64.
///
/// The launch's buffers are that array and the result. No size is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scan {
    pub dtype: DType,
    pub outer: i64,
    pub length: i64,
    pub inner: i64,
}

/// Sorts each row of a dense matrix. Equal elements keep their order, and NaN is the largest.
///
/// The launch's buffers are the matrix and the result: the i64 position from which each sorted element
/// comes, and the elements from [`Sort::elements_offset`] on. No size is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sort {
    pub dtype: DType,
    pub rows: i64,
    pub length: i64,
    pub descending: bool,
    /// Only that many at the start of each row need to be written.
    pub wanted: i64,
}

impl Sort {
    pub fn elements_offset(&self) -> usize {
        crate::graph::sorted_elements_offset(self.rows * self.length)
    }
}

/// Puts `count` rows of `width` values into the rows of a result that has been filled already.
///
/// The launch's buffers are the sorted i64 keys, the position of the row that each belongs to, the dense
/// values and the result. A key is a row of the result. Negative ones stand for none, and may lie between the others.
/// Rows with one key are summed in their compute type, in an order that only the sizes decide, or else the last one
/// wins. No size is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scatter {
    /// Both have one compute type. Unless it `adds`, they are the same.
    pub from: DType,
    pub to: DType,
    pub count: i64,
    pub width: i64,
    pub adds: bool,
    /// Otherwise the result is zeros, which need not be read.
    pub has_base: bool,
    /// Of the values' address.
    pub alignment: usize,
    /// On the CPU, keys of single values may come in the order of those. The positions are then not read.
    pub unsorted: Option<KeyLines>,
}

/// Keys in `count` lines of one length. Each line has its own `rows` of the result, after those of the line before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KeyLines {
    pub count: i64,
    pub rows: i64,
}
