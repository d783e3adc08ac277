//! What all ranks must agree on in a collective call. Every step carries it.

use std::fmt;
use std::hash::BuildHasher;

use super::{Collective, Operation};
use crate::dtype::DType;
use crate::error::{Error, error};
use crate::group::reduce::Reduction;
use crate::group::wire::{Header, Kind};

/// Tells apart calls that move the same elements: the library's own, and ops on other shapes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Label(u16);

impl Label {
    pub const PLAIN: Self = Self(0);
    pub const WINDOW: Self = Self(1);
    pub const GRADIENTS: Self = Self(2);
    const SHAPED: u16 = 1 << 15;

    pub fn of_shape(shape: &[i64]) -> Self {
        match shape {
            [] | [_] => Self::PLAIN,
            _ => Self(rustc_hash::FxBuildHasher.hash_one(shape) as u16 | Self::SHAPED),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Signature {
    call: u32,
    count: u64,
    /// The operation, its reduction, the type, whether NCCL runs it, and two bytes each of root and label.
    form: [u8; 8],
}

const OPERATIONS: [&str; 5] =
    ["a barrier", "an all-reduce", "a reduce-scatter", "an all-gather", "a broadcast"];

impl Signature {
    #[inline]
    pub fn of(collective: &Collective, call: u64, on_nccl: bool) -> Self {
        let (operation, reduction, root) = match collective.operation {
            Operation::Barrier => (0, None, 0),
            Operation::AllReduce(reduction) => (1, Some(reduction), 0),
            Operation::ReduceScatter(reduction) => (2, Some(reduction), 0),
            Operation::AllGather => (3, None, 0),
            Operation::Broadcast { root } => (4, None, root as u16 + 1),
        };
        let ([a, b], [c, d]) = (root.to_le_bytes(), collective.label.0.to_le_bytes());
        let reduction = reduction.map_or(u8::MAX, |reduction| reduction as u8);
        let form = [operation, reduction, collective.input.dtype as u8, on_nccl.into(), a, b, c, d];
        Self { call: call as u32, count: collective.input.count() as u64, form }
    }

    #[inline]
    pub fn header(&self) -> Header {
        Header {
            position: u64::from_le_bytes(self.form),
            amount: self.count,
            ..Header::new(Kind::Step, self.call)
        }
    }

    #[inline]
    pub fn from_header(header: &Header) -> Self {
        Self { call: header.id, count: header.amount, form: header.position.to_le_bytes() }
    }

    #[cold]
    pub fn clash(mut sides: [(usize, Self); 2]) -> Error {
        sides.sort_by_key(|&(rank, _)| rank);
        let [(low, first), (high, second)] = sides;
        let hint = if first.call == second.call {
            ""
        } else {
            "; a call failed on one rank alone, and still counts"
        };
        error!(Mismatch, "the ranks disagree: on rank {low} {first}, but on rank {high} {second}{hint}")
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [operation, reduction, dtype, on_nccl, a, b, c, d] = self.form;
        let (root, label) = (u16::from_le_bytes([a, b]), Label(u16::from_le_bytes([c, d])));
        write!(out, "collective call {} is ", self.call)?;
        match label {
            Label::WINDOW => return out.write_str("the creation of a window"),
            Label::GRADIENTS => return out.write_str("a reduction of gradients"),
            _ => out.write_str(OPERATIONS.get(operation as usize).unwrap_or(&"unknown"))?,
        }
        if let Some(reduction) = Reduction::ALL.get(reduction as usize) {
            write!(out, " ({})", reduction.name())?;
        }
        if let Some(dtype) = DType::ALL.get(dtype as usize).filter(|_| operation != 0) {
            write!(out, " of {} {dtype}", self.count)?;
        }
        if label != Label::PLAIN {
            write!(out, " (shape digest {:04x})", label.0)?;
        }
        if let Some(root) = root.checked_sub(1) {
            write!(out, " from root {root}")?;
        }
        out.write_str(if on_nccl == 1 { " in GPU memory" } else { "" })
    }
}
