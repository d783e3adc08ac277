//! Writes to host memory that go through the caches, or around them.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicUsize, fence};

use crate::group::buffer::Bytes;
use crate::sync::cache::{LINE, fence_non_temporal};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stores {
    Cached,
    /// A line is not read before it is overwritten, which saves a third of a large copy's traffic.
    NonTemporal,
}

/// Each tile of a result goes through here to its target, so that a process that dies leaves it whole in one of them.
#[derive(Clone, Copy)]
pub struct WriteAhead<'a> {
    pub tile: Bytes,
    /// Two for each tile that has been stored, and one while the next is only in `tile`.
    pub progress: &'a AtomicUsize,
}

impl WriteAhead<'_> {
    /// `store` writes the tile to the address that it is given.
    #[inline(always)]
    pub(super) fn store<T>(&self, target: *mut T, store: impl Fn(*mut T)) {
        let before = self.progress.load(Relaxed);
        for (address, progress) in [(self.tile.address() as *mut T, before + 1), (target, before + 2)] {
            store(address);
            self.progress.store(progress, Release);
            fence(Release);
        }
    }
}

/// # Safety
/// Both hold `len` bytes and lie apart. `to` and `len` are multiples of [`LINE`].
#[inline(always)]
pub unsafe fn stream_lines(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise is passed on, and the processor has the instructions.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx") {
            return stream_lines_with_avx(from, to, len);
        }
        // Arm cores notice by themselves when whole lines are overwritten.
        to.copy_from_nonoverlapping(from, len);
    }
}

/// # Safety
/// As for [`stream_lines`], on a processor with AVX.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
#[inline]
unsafe fn stream_lines_with_avx(from: *const u8, to: *mut u8, len: usize) {
    use std::arch::x86_64::{_mm256_loadu_si256, _mm256_stream_si256};
    for at in (0..len).step_by(32) {
        // SAFETY: both vectors lie within `len`, and the target's is aligned.
        unsafe { _mm256_stream_si256(to.add(at).cast(), _mm256_loadu_si256(from.add(at).cast())) };
    }
}

impl Stores {
    /// Orders this thread's stores before its next message.
    #[inline]
    pub fn fence(self) {
        if self == Self::NonTemporal {
            fence_non_temporal();
        }
    }

    pub fn copy(self, from: Bytes, to: Bytes) {
        let len = to.len();
        assert!(from.len() == len && !from.on_gpu() && !to.on_gpu() && !from.overlaps(&to), "a host copy");
        let head = if self == Self::Cached { len } else { (to.address().wrapping_neg() % LINE).min(len) };
        let tail = len - (len - head) % LINE;
        let (from, to) = (from.address() as *const u8, to.address() as *mut u8);
        // SAFETY: `Bytes` are valid memory, and the three parts make up the whole. The middle one is whole lines.
        unsafe {
            to.copy_from_nonoverlapping(from, head);
            stream_lines(from.add(head), to.add(head), tail - head);
            to.add(tail).copy_from_nonoverlapping(from.add(tail), len - tail);
        }
        self.fence();
    }
}
