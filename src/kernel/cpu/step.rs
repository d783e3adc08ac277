//! What a step of a routine works on, before and after its registers have places.

use smallvec::SmallVec;

use super::op::BLOCK;
use super::pattern::Pattern;
use crate::dtype::DType;
use crate::graph::Primitive;

/// The cursor that points at the registers.
pub const REGISTERS: usize = 0;
/// The cursor that points at the launch's scalars.
pub const SCALARS: usize = 1;
/// The cursors from here on follow the streams from tile to tile.
pub const FIRST_STREAM: usize = 2;

/// Where a step finds or leaves elements.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum OperandLocation {
    Register(usize),
    Cursor(usize),
    Scalar(usize),
}

impl OperandLocation {
    pub fn cursor(self) -> u32 {
        (match self {
            Self::Register(_) => REGISTERS,
            Self::Scalar(_) => SCALARS,
            Self::Cursor(cursor) => cursor,
        }) as u32
    }
}

/// An address: a cursor's, plus bytes.
#[derive(Clone, Copy, Default)]
pub struct CursorOffset {
    pub cursor: u32,
    pub offset: u32,
}

/// Consecutive elements.
#[derive(Clone, Copy)]
pub struct Tile {
    pub home: OperandLocation,
    pub dtype: DType,
    pub len: usize,
    /// All are equal, and the home holds just one block of them.
    pub is_uniform: bool,
}

impl Tile {
    /// How many elements its home holds.
    pub fn stored_len(&self) -> usize {
        if self.is_uniform { BLOCK } else { self.len }
    }
}

/// What a step computes, if it goes through its operands in order.
#[derive(Clone)]
pub struct Formula {
    pub action: Action,
    pub out: Tile,
    pub operands: SmallVec<[Tile; 3]>,
    /// Of a copy whose stream is not dense.
    pub pattern: Option<Pattern>,
}

impl Formula {
    /// How many elements it goes through.
    pub fn loop_len(&self) -> usize {
        if matches!(self.action, Action::Fold(_)) { self.operands[0].len } else { self.out.stored_len() }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Apply(Primitive),
    /// To the result's type.
    Convert,
    /// To the nearest value of this type, staying in the compute type.
    Round(DType),
    /// Combines the operand, or the product of two, into the result.
    Merge(Primitive),
    /// Combines element `i` of the operand into element `i % BLOCK` of the result, which starts as the identity.
    Fold(Primitive),
    /// Copies around the caches. Unless it `is_aligned` to a line, all in its loop start equally far into one.
    NonTemporal {
        is_aligned: bool,
    },
}
