//! What all ranks must agree on in a collective call. Every step carries it.

use std::fmt;
use std::hash::BuildHasher;

use sha2::{Digest, Sha256};

use super::{Collective, CollectiveOp};
use crate::dtype::DType;
use crate::error::{Error, error};
use crate::group::frame::{FrameKind, Header};
use crate::group::reduce::ReduceOp;
use crate::group::team::{Team, team_of};

/// Tells apart calls that move the same elements: the library's own, and ops on other shapes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Label(u16);

impl Label {
    pub const PLAIN: Self = Self(0);
    pub const WINDOW: Self = Self(1);
    pub const GRADIENTS: Self = Self(2);
    pub const SPLIT: Self = Self(3);
    const UPDATE: u16 = 1 << 14;
    const SHAPED: u16 = 1 << 15;

    /// For a sharded optimiser that has updated the weights with these numbers.
    pub fn of_update(weights: &[usize]) -> Self {
        Self(Self::UPDATE + rustc_hash::FxBuildHasher.hash_one(weights) as u16 % Self::UPDATE)
    }

    pub fn of_shape(shape: &[i64]) -> Self {
        match shape {
            [] | [_] => Self::PLAIN,
            _ => Self(rustc_hash::FxBuildHasher.hash_one(shape) as u16 | Self::SHAPED),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Signature {
    context: u32,
    call: u32,
    count: u64,
    /// The operation, its reduction, the type, whether NCCL runs it, and two bytes each of root and label.
    form: [u8; 8],
}

const OPERATIONS: [&str; 11] = [
    "a barrier",
    "an all-reduce",
    "a reduce-scatter",
    "an all-gather",
    "a broadcast",
    "a reduce",
    "a gather",
    "a scatter",
    "an all-to-all",
    "an uneven all-to-all",
    "an uneven all-gather",
];
/// The count, where each rank has its own.
const UNEVEN: u64 = u64::MAX;

impl Signature {
    #[inline]
    pub fn of(collective: &Collective, team: &Team, call: u64) -> Self {
        let operation = match collective.operation {
            CollectiveOp::Barrier => 0,
            CollectiveOp::AllReduce(_) => 1,
            CollectiveOp::ReduceScatter(_) => 2,
            CollectiveOp::AllGather => 3,
            CollectiveOp::Broadcast { .. } => 4,
            CollectiveOp::Reduce { .. } => 5,
            CollectiveOp::Gather { .. } => 6,
            CollectiveOp::Scatter { .. } => 7,
            CollectiveOp::AllToAll => 8,
            CollectiveOp::AllToAllV => 9,
            CollectiveOp::AllGatherV => 10,
        };
        let root = collective.operation.root().map_or(0, |root| root as u16 + 1);
        let ([a, b], [c, d]) = (root.to_le_bytes(), collective.label.0.to_le_bytes());
        let reduction = collective.operation.reduction().map_or(u8::MAX, |reduction| reduction as u8);
        let (common, is_even) = (collective.common(), !collective.is_uneven());
        let on_nccl = is_even && team.communicator.is_some() && collective.is_on_gpu();
        Self {
            context: team.collective_context(),
            call: call as u32,
            count: if is_even { common.count() as u64 } else { UNEVEN },
            form: [operation, reduction, common.dtype as u8, on_nccl.into(), a, b, c, d],
        }
    }

    #[inline]
    pub fn header(&self) -> Header {
        Header {
            position: u64::from_le_bytes(self.form),
            amount: self.count,
            context: self.context,
            ..Header::new(FrameKind::Step, self.call)
        }
    }

    #[inline]
    pub fn from_header(header: &Header) -> Self {
        Self {
            context: header.context,
            call: header.id,
            count: header.amount,
            form: header.position.to_le_bytes(),
        }
    }

    /// An odd digest, which no sum of other calls' digests is likely to imitate.
    pub fn vote(&self) -> u64 {
        let words = [self.context.into(), self.call.into(), self.count, u64::from_le_bytes(self.form)];
        bytemuck::pod_read_unaligned::<u64>(&Sha256::digest(bytemuck::bytes_of(&words))[..8]) | 1
    }

    /// Its number, unless it is a subgroup's.
    pub fn call_of_whole(&self) -> Option<u64> {
        (team_of(self.context) == 0).then_some(self.call.into())
    }

    #[cold]
    pub fn clash(mut sides: [(usize, Self); 2]) -> Error {
        sides.sort_by_key(|&(rank, _)| rank);
        let [(low, first), (high, second)] = sides;
        let hint = if first.context != second.context {
            "; ranks that share several groups must call their collectives in one order"
        } else if first.call == second.call {
            ""
        } else {
            "; a call failed on one rank alone, and still counts"
        };
        error!(
            Mismatch,
            "the ranks disagree: on rank {low} {} is {first}, but on rank {high} {} is {second}{hint}",
            first.number(),
            second.number()
        )
    }

    fn number(&self) -> String {
        let subgroup =
            Some(team_of(self.context)).filter(|&id| id != 0).map(|id| format!(" of subgroup {id}"));
        format!("collective call {}{}", self.call, subgroup.unwrap_or_default())
    }

    /// Its number, and what it is.
    pub fn name(&self) -> String {
        format!("{}, {self}", self.number())
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [operation, reduction, dtype, on_nccl, a, b, c, d] = self.form;
        let (root, label) = (u16::from_le_bytes([a, b]), Label(u16::from_le_bytes([c, d])));
        match label {
            Label::WINDOW => return out.write_str("the creation of a window"),
            Label::GRADIENTS => return out.write_str("a reduction of gradients"),
            Label::SPLIT => return out.write_str("a split"),
            Label(digest @ Label::UPDATE..Label::SHAPED) => {
                return write!(
                    out,
                    "an optimiser's step (digest {digest:04x} of which weights have gradients)"
                );
            }
            _ => out.write_str(OPERATIONS.get(operation as usize).unwrap_or(&"unknown"))?,
        }
        if let Some(reduction) = ReduceOp::ALL.get(reduction as usize) {
            write!(out, " ({})", reduction.name())?;
        }
        if let Some(dtype) = DType::ALL.get(dtype as usize).filter(|_| operation != 0) {
            let count = Some(self.count).filter(|&count| count != UNEVEN).map(|count| format!("{count} "));
            write!(out, " of {}{dtype}", count.unwrap_or_default())?;
        }
        if label != Label::PLAIN {
            write!(out, " (shape digest {:04x})", label.0)?;
        }
        if let Some(root) = root.checked_sub(1) {
            write!(out, " {} root {root}", if matches!(operation, 5 | 6) { "to" } else { "from" })?;
        }
        out.write_str(if on_nccl == 1 { " in GPU memory" } else { "" })
    }
}
