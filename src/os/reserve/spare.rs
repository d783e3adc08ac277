//! Address space for the CUDA driver, which crashes when `malloc` fails.
//!
//! Work under way cannot be refused, so when the heap is full a piece of this goes back to the system for the driver
//! to use. New work is then refused until the piece is held again.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use crate::os::pages;

const PIECE_BYTES: usize = 2 << 20;

static IS_WANTED: AtomicBool = AtomicBool::new(false);
/// Their addresses, or 0.
static PIECES: [AtomicUsize; 8] = [const { AtomicUsize::new(0) }; _];

pub fn keep_from_now_on() {
    IS_WANTED.store(true, Relaxed);
    refill();
}

/// Whether all that is wanted is held.
pub fn refill() -> bool {
    let hold = |piece: &AtomicUsize| {
        piece.load(Relaxed) != 0
            || pages::map_private(PIECE_BYTES).map(|start| exchange(piece, start)).is_ok()
    };
    !IS_WANTED.load(Relaxed) || PIECES.iter().all(hold)
}

pub fn give_up_a_piece() {
    PIECES.iter().any(|piece| exchange(piece, 0));
}

/// Puts `start` in the place of `piece`, and says whether that has freed a mapping.
fn exchange(piece: &AtomicUsize, start: usize) -> bool {
    let before = piece.swap(start, Relaxed);
    if before != 0 {
        // SAFETY: the mapping is ours and never touched, and only this thread has taken it from the list.
        unsafe { pages::unmap(before, PIECE_BYTES) };
    }
    before != 0
}
