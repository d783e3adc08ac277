//! One buffer: how it is declared, and where it lies.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Side;
use super::block::Allocation;
use super::dirty::Dirty;
use crate::device::Span;
use crate::error::{Cause, Status};

/// What `cudaMalloc` gives, so that kernels written for it work unchanged.
pub const ALIGNMENT: usize = 256;
const POINTER: usize = size_of::<usize>();
const MAX_BUFFERS: usize = 1 << 20;
const LARGEST_STRUCT: usize = 1 << 30;
/// So that the sizes of all buffers add up without overflow.
const LARGEST_BUFFER: usize = 1 << 43;

/// A list with an entry for each buffer. Most structs have few, and then it allocates nothing.
pub type PerBuffer<T> = SmallVec<[T; 4]>;

/// In the order of the slabs, which makes what moves either way one run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MoveDirection {
    ToDevice,
    Both,
    ToHost,
    Scratch,
}

impl MoveDirection {
    pub fn moves_to(self, side: Side) -> bool {
        self == Self::Both || self == if side == Side::Device { Self::ToDevice } else { Self::ToHost }
    }
}

/// A buffer's size, and the caller's memory that it adopts on either side.
#[derive(Clone, Copy, Debug, Default)]
pub struct BufferSpec {
    pub len: usize,
    pub host: Option<usize>,
    pub device: Option<usize>,
}

impl BufferSpec {
    pub(super) fn adopts(&self, side: Side) -> Option<usize> {
        (if side == Side::Host { self.host } else { self.device }).filter(|_| self.len > 0)
    }

    pub(super) fn check(&self, index: usize, direction: MoveDirection) -> Result<(), Invalid> {
        if self.len > LARGEST_BUFFER {
            Err(Invalid::BufferTooLarge { index, len: self.len })
        } else if direction == MoveDirection::Scratch && self.host.is_some() {
            Err(Invalid::NoHostSide(index))
        } else if self
            .adopts(Side::Host)
            .zip(self.device)
            .is_some_and(|(host, device)| host.abs_diff(device) < self.len)
        {
            Err(Invalid::SidesOverlap(index))
        } else {
            Ok(())
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Declaration {
    /// Of its pointer, in the struct.
    pub offset: usize,
    pub direction: MoveDirection,
    pub extent: BufferSpec,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Invalid {
    #[error("the struct's size is 0; give its sizeof")]
    EmptyStruct,
    #[error("the struct has {0} bytes, and the limit is {LARGEST_STRUCT}; put its arrays in buffers")]
    StructTooLarge(usize),
    #[error("{0} buffers were declared, and the limit is {MAX_BUFFERS}")]
    TooManyBuffers(usize),
    #[error("buffer {index} would have {len} bytes, and the limit is {LARGEST_BUFFER}")]
    BufferTooLarge { index: usize, len: usize },
    #[error("buffer {index}'s pointer at offset {offset} lies outside the struct of {struct_bytes} bytes")]
    Outside { index: usize, offset: usize, struct_bytes: usize },
    #[error(
        "buffer {index}'s pointer at offset {offset} is misaligned; pointers lie at multiples of {POINTER}"
    )]
    Misaligned { index: usize, offset: usize },
    #[error("the pointers of buffers {first} and {second} overlap at offset {offset}")]
    Overlap { first: usize, second: usize, offset: usize },
    #[error("buffer {0} is device-only scratch, and has no host side")]
    NoHostSide(usize),
    #[error("the host and device memory given for buffer {0} overlap")]
    SidesOverlap(usize),
    #[error("there is no buffer {index}: the exchange has {count}, numbered from 0 as they were declared")]
    NoSuchBuffer { index: usize, count: usize },
    #[error("{len} bytes at offset {start} do not fit in buffer {index}, which has {size}")]
    PastTheEnd { index: usize, start: usize, len: usize, size: usize },
    #[error(
        "buffer {index}'s pointer at offset {offset} was changed from {ours:#x} to {found:#x}; \
         restore it or set it to null, and adopt memory that the buffer should use"
    )]
    PointerChanged { index: usize, offset: usize, ours: usize, found: usize },
}

impl Cause for Invalid {
    fn status(&self) -> Status {
        match self {
            Self::StructTooLarge(_) | Self::TooManyBuffers(_) | Self::BufferTooLarge { .. } => Status::Limit,
            _ => Status::InvalidArgument,
        }
    }
}

impl Declaration {
    /// The most heap that making an exchange takes for each buffer.
    pub const BOOKKEEPING_BYTES: usize = 1 << 10;

    /// The checks that need not read the declarations.
    pub fn check_counts(struct_bytes: usize, buffers: usize) -> crate::error::Result<()> {
        match struct_bytes {
            0 => Err(Invalid::EmptyStruct.into()),
            _ if struct_bytes > LARGEST_STRUCT => Err(Invalid::StructTooLarge(struct_bytes).into()),
            _ if buffers > MAX_BUFFERS => Err(Invalid::TooManyBuffers(buffers).into()),
            _ => Ok(()),
        }
    }

    pub(super) fn check_all(struct_bytes: usize, buffers: &[Self]) -> crate::error::Result<()> {
        Self::check_counts(struct_bytes, buffers.len())?;
        for (index, &Self { offset, direction, extent }) in buffers.iter().enumerate() {
            if offset.saturating_add(POINTER) > struct_bytes {
                return Err(Invalid::Outside { index, offset, struct_bytes }.into());
            }
            if offset % POINTER != 0 {
                return Err(Invalid::Misaligned { index, offset }.into());
            }
            extent.check(index, direction)?;
        }
        let mut offsets: PerBuffer<_> = buffers.iter().map(|buffer| buffer.offset).zip(0..).collect();
        offsets.sort_unstable();
        match offsets.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            Some(&[(offset, first), (_, second)]) => Err(Invalid::Overlap { first, second, offset }.into()),
            _ => Ok(()),
        }
    }
}

/// Where a buffer lies on one side.
#[derive(Clone)]
pub(super) struct BufferLocation {
    pub block: Arc<Allocation>,
    pub start: usize,
    /// How far the buffer can grow here.
    pub room: usize,
}

impl BufferLocation {
    /// Its first `len` bytes.
    pub fn span(&self, len: usize) -> Span {
        Span { storage: Arc::clone(&self.block.storage), bytes: self.start..self.start + len }
    }

    pub fn whole(block: Arc<Allocation>) -> Self {
        Self { start: 0, room: block.storage.len(), block }
    }

    pub fn address(&self) -> usize {
        self.block.storage.address() + self.start
    }
}

pub(super) struct ExchangeBuffer {
    pub offset: usize,
    pub direction: MoveDirection,
    pub len: usize,
    /// `None` for scratch.
    pub host: Option<BufferLocation>,
    pub device: BufferLocation,
    /// What the owning side has changed.
    pub dirty: Dirty,
    /// The device side has yet to get its first contents.
    pub fresh: bool,
}

impl ExchangeBuffer {
    pub fn place(&self, side: Side) -> Option<&BufferLocation> {
        if side == Side::Host { self.host.as_ref() } else { Some(&self.device) }
    }

    /// What the struct of that side holds for it.
    pub fn pointer(&self, side: Side) -> usize {
        self.place(side)
            .filter(|_| self.len > 0)
            .map_or(0, |place| place.block.callers_address() + place.start)
    }
}
