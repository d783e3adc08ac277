//! The system's allocator, which falls back on the reserve and then on the spare slots.

use std::alloc::{GlobalAlloc, Layout, System};

use super::{reserve, spare_slots};

#[inline(always)]
fn with_second_try(allocate: impl Fn() -> *mut u8) -> *mut u8 {
    let block = allocate();
    if !block.is_null() {
        return block;
    }
    reserve::release();
    allocate()
}

struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

// SAFETY: a block comes from the system's allocator, where a call that fails changes nothing, or is a spare slot
// that holds its layout. Each goes back to where it came from.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: `GlobalAlloc`'s caller gives a layout that is not empty.
        let block = with_second_try(|| unsafe { System.alloc(layout) });
        if block.is_null() { spare_slots::take(layout) } else { block }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: `GlobalAlloc`'s caller gives a layout that is not empty.
        with_second_try(|| unsafe { System.alloc_zeroed(layout) })
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        if spare_slots::find(block).is_none() {
            // SAFETY: `GlobalAlloc`'s caller gives a block of ours with its layout, and this one came from `System`.
            let resized = with_second_try(|| unsafe { System.realloc(block, layout, size) });
            if !resized.is_null() {
                return resized;
            }
        }
        // SAFETY: the caller's size suits the alignment, and both blocks hold the bytes that are copied.
        unsafe {
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, size.min(layout.size()));
                self.dealloc(block, layout);
            }
            moved
        }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        match spare_slots::find(block) {
            Some(index) => spare_slots::give_back(index),
            // SAFETY: `GlobalAlloc`'s caller gives a block of ours with its layout, and this one came from `System`.
            None => unsafe { System.dealloc(block, layout) },
        }
    }
}
