//! A little static memory for when `malloc` has nothing at all, so that a call can still say so.

use std::alloc::Layout;
use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicBool, Ordering};

const COUNT: usize = 256;

#[repr(C, align(64))]
struct Slot(UnsafeCell<[u8; 1 << 10]>);

// SAFETY: only whoever has set a slot's flag uses its bytes.
unsafe impl Sync for Slot {}

static SLOTS: [Slot; COUNT] = [const { Slot(UnsafeCell::new([0; _])) }; COUNT];
static IS_TAKEN: [AtomicBool; COUNT] = [const { AtomicBool::new(false) }; COUNT];

/// Null if `layout` is too large, or all are taken.
#[cold]
pub fn take(layout: Layout) -> *mut u8 {
    let fits = layout.size() <= size_of::<Slot>() && layout.align() <= align_of::<Slot>();
    let free = IS_TAKEN.iter().position(|is_taken| fits && !is_taken.swap(true, Ordering::Acquire));
    free.map_or(std::ptr::null_mut(), |index| SLOTS[index].0.get().cast())
}

/// The number of the slot that `block` is.
#[inline(always)]
pub fn find(block: *mut u8) -> Option<usize> {
    let offset = block.addr().wrapping_sub(SLOTS.as_ptr().addr());
    (offset < size_of_val(&SLOTS)).then_some(offset / size_of::<Slot>())
}

pub fn give_back(index: usize) {
    IS_TAKEN[index].store(false, Ordering::Release);
}
