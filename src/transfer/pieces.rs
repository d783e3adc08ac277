//! Which bytes a transfer moves.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::MAX_PIECES;
use crate::device::Storage;
use crate::device::heap;
use crate::error::{Result, ensure};

/// As the side that posts a transfer sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Write,
    Read,
}

impl Direction {
    /// The source and the destination.
    #[inline]
    pub(super) fn order<T>(self, local: T, remote: T) -> (T, T) {
        if self == Self::Write { (local, remote) } else { (remote, local) }
    }
}

/// Some bytes, by their offsets in this side's memory and in the peer's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Piece {
    pub local: usize,
    pub remote: usize,
    pub len: usize,
}

/// No memory is this large, and sums of a few such numbers cannot overflow.
pub(super) const MAX_OFFSET: usize = 1 << 52;

/// Pieces that have been checked and merged. They belong to no memory and no peer.
pub struct PieceList {
    pieces: Vec<Piece>,
    bytes: usize,
    local: Range<usize>,
    remote: Range<usize>,
    /// The list as the copy kernel reads it, on each GPU that has needed it.
    pub(super) tables: Mutex<Vec<(Arc<Storage>, usize)>>,
}

impl PieceList {
    pub fn new(given: impl ExactSizeIterator<Item = Piece>) -> Result<Self> {
        let count = given.len();
        ensure!(count <= MAX_PIECES, Limit, "a list holds at most {MAX_PIECES} pieces, not {count}");
        let (mut pieces, mut bytes) = (Vec::<Piece>::new(), 0);
        ensure!(
            heap::reserve(&mut pieces, count).is_ok(),
            OutOfMemory,
            "the heap has no room for the pieces"
        );
        for (index, piece) in given.enumerate().filter(|(_, piece)| piece.len > 0) {
            let fits = piece.local.max(piece.remote).saturating_add(piece.len).max(bytes) <= MAX_OFFSET;
            ensure!(fits, InvalidArgument, "piece {index} lies beyond any memory");
            bytes += piece.len;
            match pieces.last_mut() {
                Some(last)
                    if (last.local + last.len, last.remote + last.len) == (piece.local, piece.remote) =>
                {
                    last.len += piece.len
                }
                _ => pieces.push(piece),
            }
        }
        pieces.shrink_to_fit();
        let extent = |start: fn(&Piece) -> usize| {
            let end = pieces.iter().map(|piece| start(piece) + piece.len).max();
            pieces.iter().map(start).min().unwrap_or(0)..end.unwrap_or(0)
        };
        let (local, remote) = (extent(|piece| piece.local), extent(|piece| piece.remote));
        Ok(Self { pieces, bytes, local, remote, tables: Mutex::default() })
    }

    /// `count` pieces of `len` bytes, which start a stride apart on each side.
    pub fn strided(len: usize, count: usize, local_stride: usize, remote_stride: usize) -> Result<Self> {
        Self::new((0..count).map(|index| Piece {
            local: index.saturating_mul(local_stride),
            remote: index.saturating_mul(remote_stride),
            len,
        }))
    }

    pub fn pages(len: usize, local: &[u32], remote: &[u32]) -> Result<Self> {
        let start = |page: &u32| len.saturating_mul(*page as usize);
        let piece = |(local, remote)| Piece { local: start(local), remote: start(remote), len };
        Self::new(local.iter().zip(remote).map(piece))
    }

    pub fn count(&self) -> usize {
        self.pieces.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

#[derive(Clone)]
pub enum Pieces {
    One(Piece),
    List(Arc<PieceList>),
}

impl Pieces {
    /// This many bytes from the start of both sides.
    pub fn contiguous(len: usize) -> Self {
        Self::One(Piece { local: 0, remote: 0, len })
    }

    pub(super) fn as_slice(&self) -> &[Piece] {
        match self {
            Self::One(piece) => std::slice::from_ref(piece),
            Self::List(list) => &list.pieces,
        }
    }

    pub(super) fn bytes(&self) -> usize {
        match self {
            Self::One(piece) => piece.len,
            Self::List(list) => list.bytes,
        }
    }

    /// The local and the remote bytes that hold all pieces.
    pub(super) fn extents(&self) -> (Range<usize>, Range<usize>) {
        match self {
            &Self::One(Piece { local, remote, len }) => {
                (local..local.saturating_add(len), remote..remote.saturating_add(len))
            }
            Self::List(list) => (list.local.clone(), list.remote.clone()),
        }
    }
}

/// A place in a list of pieces.
#[derive(Clone, Copy, Default)]
pub(super) struct PieceCursor {
    index: usize,
    offset: usize,
}

impl PieceCursor {
    /// Visits what comes next, up to both limits, and counts its bytes. The last piece may be cut.
    #[inline]
    pub fn take(
        &mut self,
        pieces: &[Piece],
        max_bytes: usize,
        max_count: usize,
        mut visit: impl FnMut(Piece),
    ) -> usize {
        let mut bytes = 0;
        for piece in pieces[self.index..].iter().take(max_count) {
            if bytes == max_bytes {
                break;
            }
            let len = (piece.len - self.offset).min(max_bytes - bytes);
            visit(Piece { local: piece.local + self.offset, remote: piece.remote + self.offset, len });
            bytes += len;
            self.offset += len;
            if self.offset == piece.len {
                *self = Self { index: self.index + 1, offset: 0 };
            }
        }
        bytes
    }
}

#[cfg(test)]
#[test]
fn merged_and_sliced_pieces_move_the_same_bytes_in_the_same_order() {
    let mut random = fastrand::Rng::with_seed(1);
    let each_byte = |piece: Piece| (0..piece.len).map(move |at| (piece.local + at, piece.remote + at));
    for _ in 0..500 {
        let given: Vec<_> = (0..random.usize(..30))
            .map(|_| Piece { local: random.usize(..4), remote: random.usize(..4), len: random.usize(..4) })
            .collect();
        let list = PieceList::new(given.iter().copied()).unwrap();
        let touch = |pair: &[Piece]| {
            (pair[0].local + pair[0].len, pair[0].remote + pair[0].len) == (pair[1].local, pair[1].remote)
        };
        assert!(!list.pieces.windows(2).any(touch));
        let (mut cursor, mut moved) = (PieceCursor::default(), Vec::new());
        while moved.len() < list.bytes {
            let (most, before) = (random.usize(1..9), moved.len());
            let len = cursor.take(&list.pieces, most, 3, |piece| moved.extend(each_byte(piece)));
            assert!((1..=most).contains(&len) && moved.len() == before + len);
        }
        assert_eq!(moved, given.into_iter().flat_map(each_byte).collect::<Vec<_>>());
        assert!(
            moved.iter().all(|(local, remote)| list.local.contains(local) && list.remote.contains(remote))
        );
    }
}
