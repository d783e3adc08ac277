//! A stretch of address space with an allocator of its own. It is not touched until its first block is taken.

use std::alloc::Layout;
use std::ops::Range;
use std::ptr::NonNull;

use talc::DefaultBinning;
use talc::base::Talc;
use talc::source::Manual;

use super::malloc::system;
use crate::os::pages;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    Static,
    Mapped,
    Heap,
}

pub struct Arena {
    start: *mut u8,
    len: usize,
    origin: Origin,
    allocator: Talc<Manual, DefaultBinning>,
    /// Where the allocator's part ends, once it has one.
    end: Option<NonNull<u8>>,
    used: usize,
}

// SAFETY: the memory is the arena's alone.
unsafe impl Send for Arena {}

/// Each block follows the layout of its allocation, since `free` is not told that.
const HEADER: usize = size_of::<Layout>();

impl Arena {
    const fn at(start: *mut u8, len: usize, origin: Origin) -> Self {
        Self { start, len, origin, allocator: Talc::new(Manual), end: None, used: 0 }
    }

    /// # Safety
    /// Nothing else uses the bytes, ever.
    pub const unsafe fn over_static(start: *mut u8, len: usize) -> Self {
        Self::at(start, len, Origin::Static)
    }

    /// `len` is whole pages. The heap may have them free when the address space is full.
    pub fn new(len: usize) -> Option<Self> {
        if let Ok(start) = pages::map_private(len) {
            return Some(Self::at(start as *mut u8, len, Origin::Mapped));
        }
        // SAFETY: it has no preconditions.
        let start = NonNull::new(unsafe { system::malloc(len) })?;
        Some(Self::at(start.as_ptr().cast(), len, Origin::Heap))
    }

    pub fn addresses(&self) -> Range<usize> {
        self.start.addr()..self.start.addr() + self.len
    }

    pub fn free_bytes(&self) -> usize {
        self.len - self.used
    }

    pub fn is_empty(&self) -> bool {
        self.used == 0
    }

    /// Makes an empty arena at least `len` long, which is whole pages, unless that needs a second one.
    pub fn grow(&mut self, len: usize) -> bool {
        if self.is_empty() && self.len < len && self.origin == Origin::Mapped {
            // SAFETY: the mapping is ours, and holds no block.
            let moved = unsafe { libc::mremap(self.start.cast(), self.len, len, libc::MREMAP_MAYMOVE) };
            if moved != libc::MAP_FAILED {
                (self.start, self.len, self.allocator, self.end) =
                    (moved.cast(), len, Talc::new(Manual), None);
            }
        }
        self.is_empty() && self.len >= len
    }

    /// Gives back the pages above the last block, so that a block that lives long does not pin them.
    pub fn trim(&mut self) {
        let (Origin::Mapped, Some(end)) = (self.origin, self.end) else { return };
        // SAFETY: `end` is the allocator's latest. Its own records stay, so the new end is inside the mapping.
        self.end = unsafe { self.allocator.truncate(end, std::ptr::null_mut()) };
        let kept = self
            .end
            .map_or(self.len, |end| end.addr().get() - self.start.addr())
            .next_multiple_of(pages::size());
        // SAFETY: the allocator has let go of these pages.
        if kept < self.len && unsafe { libc::munmap(self.start.add(kept).cast(), self.len - kept) } == 0 {
            self.len = kept;
        }
    }

    pub fn allocate(&mut self, size: usize, alignment: usize) -> Option<NonNull<u8>> {
        let offset = alignment.max(HEADER);
        let layout = Layout::from_size_align(size.checked_add(offset)?, offset).ok()?;
        if layout.size() > self.free_bytes() {
            return None;
        }
        // SAFETY: the memory is the arena's alone, the layout is not empty, and it has room for the header.
        unsafe {
            self.end = self.end.or_else(|| self.allocator.claim(self.start, self.len));
            let block = self.allocator.allocate(layout)?.add(offset);
            block.cast::<Layout>().sub(1).write(layout);
            self.used += layout.size();
            Some(block)
        }
    }

    /// # Safety
    /// `block` is from [`Arena::allocate`], and not freed.
    pub unsafe fn size_of_block(block: *mut u8) -> usize {
        // SAFETY: the header precedes the block.
        let layout = unsafe { block.cast::<Layout>().sub(1).read() };
        layout.size() - layout.align()
    }

    /// # Safety
    /// `block` is from this arena, and nothing uses it any more.
    pub unsafe fn free(&mut self, block: *mut u8) {
        // SAFETY: the header precedes the block, and the allocation starts one alignment before it.
        unsafe {
            let layout = block.cast::<Layout>().sub(1).read();
            self.allocator.deallocate(block.sub(layout.align()), layout);
            self.used -= layout.size();
        }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        match self.origin {
            // SAFETY: the mapping is ours. An arena is dropped only when it is empty.
            Origin::Mapped => unsafe { pages::unmap(self.start as usize, self.len) },
            // SAFETY: the block is ours, from the system's `malloc`.
            Origin::Heap => unsafe { system::free(self.start.cast()) },
            Origin::Static => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_blocks_make_room_for_one_that_fills_the_arena() {
        let mut arena = Arena::new(1 << 20).unwrap();
        let blocks = Vec::from_iter(std::iter::from_fn(|| arena.allocate(1000, 64)));
        assert!(blocks.len() > 900 && !arena.grow(1 << 20));
        // SAFETY: each is freed once.
        blocks.into_iter().for_each(|block| unsafe { arena.free(block.as_ptr()) });
        assert!(arena.grow(4 << 20) && arena.allocate(4_000_000, 16).is_some());
    }

    #[test]
    fn trimming_keeps_only_the_pages_of_live_blocks() {
        let mut arena = Arena::new(64 << 20).unwrap();
        let [kept, freed] = [100, 32 << 20].map(|size| arena.allocate(size, 16).unwrap());
        // SAFETY: the block is freed once, and the other is that long.
        unsafe {
            arena.free(freed.as_ptr());
            kept.write_bytes(3, 100);
            arena.trim();
            assert_eq!((arena.addresses().len(), kept.cast::<[u8; 100]>().read()), (pages::size(), [3; 100]));
        }
        assert!(arena.allocate(1 << 20, 16).is_none());
    }
}
