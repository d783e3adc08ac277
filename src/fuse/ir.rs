//! What back ends run. Nothing here knows a device, an address or a scalar's value.

use crate::dtype::{DType, Lane};
use crate::graph::{Primitive, Reduction};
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
    pub lane: Lane,
    /// It is constant along all other axes, so it can be computed outside their loops.
    pub varies: Axes,
}

/// A value must have the same bits in whichever kernel and position it is computed, or the
/// gradient of `max` finds no match. So back ends never contract or reorder these.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Instruction {
    /// Widens an element to its type's lane. A bool is 1 for any byte but 0.
    Load(Operand),
    /// The launch's scalar of this number: the lane's bits, in the low end of a u64.
    Scalar(usize),
    /// The i64 `offset + sum(index * strides)`.
    Index { offset: i64, strides: Dims },
    /// The first `arity` values are the operands. They all have this value's lane.
    Apply(Primitive, [usize; 3]),
    /// From another lane, as Rust's `as` does: floats saturate and NaN gives 0.
    Convert(usize),
    /// To the nearest f16 or bf16 in the f32 lane, or wrapped to u8 or i32 in the i64 lane.
    Narrow(DType, usize),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Output {
    /// It has the lane of `to.dtype`, and is narrowed as it is written.
    pub value: usize,
    /// A store may be in place: a `Load` may then read the very same element at the same index.
    /// A reduction fills a whole buffer of its own, without gaps, from offset 0, with positive strides.
    pub to: Operand,
    /// Combines the value, in its lane, over the axes where `to` has stride 0. The order must not
    /// depend on timing.
    pub reduction: Option<Reduction>,
}

impl Instruction {
    /// The values that it reads.
    pub fn operands(&self) -> &[usize] {
        match self {
            Self::Load(_) | Self::Scalar(_) | Self::Index { .. } => &[],
            Self::Apply(primitive, operands) => &operands[..primitive.arity()],
            Self::Convert(operand) | Self::Narrow(_, operand) => std::slice::from_ref(operand),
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

    pub fn operands(&self) -> impl Iterator<Item = &Operand> + Clone {
        self.loads().chain(self.outputs.iter().map(|output| &output.to))
    }

    /// The axes over which `output` is combined.
    pub fn reduced_axes(&self, output: &Output) -> Axes {
        if output.reduction.is_some() { Axes::all(self.shape.len()) - output.to.varies() } else { Axes::NONE }
    }
}

/// `result[batch, m, n] = left[batch, m, k] @ right[batch, k, n]` in a float type, with no size 0.
///
/// The launch's buffers are left, right and the dense result. Half types accumulate in f32.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Matmul {
    pub dtype: DType,
    pub batch: Dims,
    pub m: i64,
    pub n: i64,
    pub k: i64,
    /// For each side: the offset, then the strides of the batch axes, rows and columns. Batch
    /// strides may be 0. Each matrix is row- or column-major, perhaps with gaps between its lines.
    pub sides: [(i64, Dims); 2],
}

/// Sums rows into rows: selecting by index, and its gradient.
///
/// The launch's buffers are the dense source, a table of i64, and the dense `[rows, width]` result.
/// The table holds `rows + 1` starts, then source row numbers: row `r` is the sum, in order, of the
/// rows that `numbers[starts[r]..starts[r + 1]]` names. A single row is copied bit for bit; only
/// floats ever have several, and half types accumulate in f32. No size is 0.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RowMix {
    pub dtype: DType,
    pub rows: i64,
    pub width: i64,
}
