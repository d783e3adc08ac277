//! A collective as one rank calls it, and the checks that this rank can make alone.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Label, traits};
use crate::device::{Access, Storage};
use crate::dtype::DType;
use crate::error::{Error, Result, ensure};
use crate::group::buffer::{Buffer, Bytes};
use crate::group::check_rank;
use crate::group::reduce::ReduceOp;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CollectiveOp {
    Barrier,
    AllReduce(ReduceOp),
    ReduceScatter(ReduceOp),
    AllGather,
    Broadcast {
        root: usize,
    },
    Reduce {
        reduction: ReduceOp,
        root: usize,
    },
    Gather {
        root: usize,
    },
    Scatter {
        root: usize,
    },
    AllToAll,
    /// With [`ElementCounts`].
    AllToAllV,
    AllGatherV,
}

impl CollectiveOp {
    #[inline]
    pub fn reduction(self) -> Option<ReduceOp> {
        match self {
            Self::AllReduce(reduction) | Self::ReduceScatter(reduction) | Self::Reduce { reduction, .. } => {
                Some(reduction)
            }
            _ => None,
        }
    }

    #[inline]
    pub fn root(self) -> Option<usize> {
        match self {
            Self::Broadcast { root }
            | Self::Reduce { root, .. }
            | Self::Gather { root }
            | Self::Scatter { root } => Some(root),
            _ => None,
        }
    }
}

/// The elements that this rank sends to each, and receives from each.
pub struct ElementCounts {
    pub sent: Vec<usize>,
    pub received: Vec<usize>,
}

/// Each after the rank that it goes to or comes from.
pub type Parts = Vec<(usize, Buffer)>;

pub struct Collective {
    pub operation: CollectiveOp,
    pub input: Buffer,
    pub output: Buffer,
    pub label: Label,
    pub counts: Option<Arc<ElementCounts>>,
    /// What is wrong with this rank's arguments, where others with the same ones would find nothing wrong.
    pub refusal: Option<Error>,
    /// The input is the library's own copy, which a failed call may spoil.
    pub is_disposable: bool,
}

fn nothing(dtype: DType) -> Buffer {
    Buffer::plain(Bytes::EMPTY, dtype)
}

#[inline]
fn check_alike(input: &Buffer, output: &Buffer) -> Result<()> {
    let (from, to) = (input.bytes, output.bytes);
    ensure!(
        input.dtype == output.dtype,
        Shape,
        "the input is {}, but the output is {}",
        input.dtype,
        output.dtype
    );
    ensure!(
        from.on_gpu() == to.on_gpu() || from.len().min(to.len()) == 0,
        InvalidArgument,
        "of the input and the output, only one is on the GPU"
    );
    Ok(())
}

#[inline]
fn check_ratio(input: &Buffer, output: &Buffer, share: &Buffer, shares: usize) -> Result<()> {
    let whole = if std::ptr::eq(share, input) { output } else { input };
    ensure!(
        share.bytes.len().checked_mul(shares) == Some(whole.bytes.len()),
        Shape,
        "the input has {} elements and the output {}, but one must have {shares} times the other's",
        input.count(),
        output.count()
    );
    Ok(())
}

/// `share` is the part of `whole` from the byte `start` on, or lies apart from it.
#[inline]
fn check_place(share: Bytes, whole: Bytes, start: usize) -> Result<()> {
    ensure!(
        share == whole.clipped(start, share.len()) || !share.overlaps(&whole),
        InvalidArgument,
        "the input and the output overlap; in place, the smaller must be this rank's share of the larger"
    );
    Ok(())
}

fn check_apart(input: &Buffer, output: &Buffer) -> Result<()> {
    ensure!(
        !input.bytes.overlaps(&output.bytes),
        InvalidArgument,
        "the input and the output of an all-to-all overlap"
    );
    Ok(())
}

fn check_counts(counts: &[usize], buffer: &Buffer, side: &str, size: usize) -> Result<()> {
    ensure!(counts.len() == size, InvalidArgument, "there are {} counts for {size} ranks", counts.len());
    let (sum, count) = (counts.iter().map(|&count| count as u128).sum::<u128>(), buffer.count());
    ensure!(sum == count as u128, Shape, "the counts add up to {sum}, but the {side} has {count} elements");
    Ok(())
}

/// `buffer` cut into consecutive parts, one for each rank.
fn cut(buffer: &Buffer, counts: impl Iterator<Item = usize>) -> Parts {
    let mut end = 0;
    let part = |(rank, count)| {
        end += count;
        (rank, buffer.part(end - count..end))
    };
    counts.enumerate().map(part).collect()
}

impl Collective {
    pub fn barrier() -> Self {
        Self::in_place(CollectiveOp::Barrier, nothing(DType::U8))
    }

    #[inline]
    pub fn in_place(operation: CollectiveOp, buffer: Buffer) -> Self {
        Self::new(operation, buffer.clone(), buffer)
    }

    #[inline]
    pub fn new(operation: CollectiveOp, input: Buffer, output: Buffer) -> Self {
        Self {
            operation,
            input,
            output,
            label: Label::PLAIN,
            counts: None,
            refusal: None,
            is_disposable: false,
        }
    }

    /// `payload` makes this rank's buffer ready for an access.
    pub fn broadcast(root: usize, rank: usize, payload: impl Fn(Access) -> Result<Buffer>) -> Result<Self> {
        let operation = CollectiveOp::Broadcast { root };
        match payload(if rank == root { Access::Read } else { Access::Write }) {
            Err(cause) if rank != root && traits::REFUSALS.contains(&cause.status()) => {
                let buffer = payload(Access::Read)?;
                Ok(Self { refusal: Some(cause), ..Self::in_place(operation, buffer) })
            }
            buffer => Ok(Self::in_place(operation, buffer?)),
        }
    }

    /// A reduce, gather or scatter. Every rank has a `share`, and only the root is asked for the `whole`.
    pub fn rooted(
        operation: CollectiveOp,
        (rank, size): (usize, usize),
        share: Buffer,
        whole: impl FnOnce() -> Result<Buffer>,
    ) -> Self {
        let scatters = matches!(operation, CollectiveOp::Scatter { .. });
        let checked = |whole: Buffer| {
            let (input, output) = if scatters { (&whole, &share) } else { (&share, &whole) };
            let (shares, place) = if operation.reduction().is_some() { (1, 0) } else { (size, rank) };
            check_alike(input, output)?;
            check_ratio(input, output, &share, shares)?;
            check_place(share.bytes, whole.bytes, place * share.bytes.len()).map(|()| whole)
        };
        let (whole, refusal) = match (operation.root() == Some(rank)).then(|| whole().and_then(checked)) {
            Some(Ok(whole)) => (whole, None),
            other => (nothing(share.dtype), other.and_then(Result::err)),
        };
        let (input, output) = if scatters { (whole, share) } else { (share, whole) };
        Self { refusal, ..Self::new(operation, input, output) }
    }

    /// An all-to-all, or with no `sent` an all-gather, whose counts differ from rank to rank.
    pub fn uneven(
        (rank, size): (usize, usize),
        (input, sent): (Buffer, Option<&[usize]>),
        (output, received): (Buffer, &[usize]),
    ) -> Self {
        let check = || {
            check_alike(&input, &output)?;
            check_counts(received, &output, "output", size)?;
            match sent {
                Some(sent) => {
                    check_counts(sent, &input, "input", size).and_then(|()| check_apart(&input, &output))
                }
                None => check_place(
                    input.bytes,
                    output.bytes,
                    received[..rank].iter().sum::<usize>() * input.dtype.size(),
                ),
            }?;
            let (own, expected) = (sent.map_or(input.count(), |sent| sent[rank]), received[rank]);
            ensure!(
                own == expected,
                Shape,
                "rank {rank} sends itself {own} elements, but its count for that is {expected}"
            );
            Ok(())
        };
        let (refusal, operation) =
            (check().err(), sent.map_or(CollectiveOp::AllGatherV, |_| CollectiveOp::AllToAllV));
        let counts = refusal.is_none().then(|| {
            Arc::new(ElementCounts {
                sent: sent.map_or(vec![input.count(); size], Vec::from),
                received: received.into(),
            })
        });
        Self { counts, refusal, ..Self::new(operation, input, output) }
    }

    /// Why `rank` refuses a call that others may accept with the very same arguments. It still takes part in the
    /// agreement, so that all refuse.
    #[inline]
    pub fn refusal(&self, rank: usize) -> Option<Error> {
        let (share, whole) = match self.operation {
            CollectiveOp::ReduceScatter(_) => (self.output.bytes, self.input.bytes),
            CollectiveOp::AllGather => (self.input.bytes, self.output.bytes),
            _ => return self.refusal.clone(),
        };
        check_place(share, whole, rank * share.len()).err()
    }

    /// What is wrong on every rank if it is on one.
    #[inline]
    pub fn check(&self, size: usize) -> Result<()> {
        let Self { operation, input, output, .. } = self;
        let evenly = |share, shares| {
            check_alike(input, output).and_then(|()| check_ratio(input, output, share, shares))
        };
        match operation {
            CollectiveOp::ReduceScatter(_) => evenly(output, size)?,
            CollectiveOp::AllGather => evenly(input, size)?,
            CollectiveOp::AllReduce(_) => {
                evenly(input, 1).and_then(|()| check_place(input.bytes, output.bytes, 0))?
            }
            CollectiveOp::AllToAll => {
                evenly(input, 1).and_then(|()| check_apart(input, output))?;
                ensure!(
                    input.count() % size == 0,
                    Shape,
                    "{} elements do not divide among {size} ranks",
                    input.count()
                );
            }
            _ => {}
        }
        operation.reduction().map_or(Ok(()), |reduction| reduction.check(input.dtype))?;
        operation.root().map_or(Ok(()), |root| check_rank(root, size))
    }

    /// Whether each rank has counts of its own, which the others have to confirm.
    #[inline]
    pub fn is_uneven(&self) -> bool {
        matches!(self.operation, CollectiveOp::AllToAllV | CollectiveOp::AllGatherV)
    }

    /// The buffer whose size is the same on all ranks, or else the larger.
    #[inline]
    pub fn common(&self) -> &Buffer {
        match self.operation {
            CollectiveOp::Scatter { .. } | CollectiveOp::AllGatherV => &self.output,
            CollectiveOp::AllToAllV if self.input.bytes.len() == 0 => &self.output,
            _ => &self.input,
        }
    }

    #[inline]
    pub fn is_on_gpu(&self) -> bool {
        self.common().bytes.on_gpu() && self.common().bytes.len() > 0
    }

    /// What this rank sends and receives, if the collective only moves data straight from rank to rank.
    pub fn parts(&self, rank: usize, size: usize) -> Option<(Parts, Parts)> {
        let Self { operation, input, output, counts, .. } = self;
        let evenly = |buffer: &Buffer| cut(buffer, std::iter::repeat_n(buffer.count() / size, size));
        let on_root = |buffer| if operation.root() == Some(rank) { evenly(buffer) } else { Vec::new() };
        let received = |counts: &ElementCounts| cut(output, counts.received.iter().copied());
        Some(match (*operation, counts.as_deref()) {
            (CollectiveOp::Gather { root }, _) => (vec![(root, input.clone())], on_root(output)),
            (CollectiveOp::Scatter { root }, _) => (on_root(input), vec![(root, output.clone())]),
            (CollectiveOp::AllToAll, _) => (evenly(input), evenly(output)),
            (CollectiveOp::AllToAllV, Some(counts)) => {
                (cut(input, counts.sent.iter().copied()), received(counts))
            }
            (CollectiveOp::AllGatherV, Some(counts)) => {
                ((0..size).map(|peer| (peer, input.clone())).collect(), received(counts))
            }
            _ => return None,
        })
    }

    pub fn uses(&self) -> SmallVec<[(&Storage, Access); 2]> {
        let sides = [(&self.input, Access::Read), (&self.output, Access::Write)];
        sides
            .into_iter()
            .filter_map(|(buffer, access)| Some((&*buffer.span.as_ref()?.storage, access)))
            .collect()
    }

    pub fn for_job(&self) -> Self {
        Self {
            input: self.input.for_job(),
            output: self.output.for_job(),
            counts: self.counts.clone(),
            refusal: self.refusal.clone(),
            ..*self
        }
    }
}
