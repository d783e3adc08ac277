//! Asks for the next tile's memory a little at a time, between the steps of this one.
//!
//! Otherwise memory would idle while the steps compute, and they would wait while it loads.

use super::pattern::{Pattern, Run};
use super::schedule::memory_order;
use super::scratch::LINE;
use crate::shape::Dims;

/// A cache line, by its distance from a cursor.
#[derive(Clone, Copy)]
pub struct Line {
    cursor: u32,
    offset: i32,
}

/// The lines of a tile of `extent` at `cursor`.
pub fn lines(cursor: usize, strides: &Dims, extent: &Dims, sweep_axis: usize) -> Vec<Line> {
    let axes = memory_order(strides).into_iter();
    let pattern: Pattern =
        axes.map(|axis| Run { count: extent[axis] as usize, stride: strides[axis] as isize }).collect();
    let (row, line) = (pattern.run(0), LINE as isize);
    let (span, step) = (row.count as isize * row.stride.abs(), row.stride.abs().max(line));
    // A row may straddle one more line than its length suggests, unless the next tile takes that one.
    let is_continued = (strides[sweep_axis] * extent[sweep_axis]) as isize == row.count as isize * row.stride;
    let count = (span + step - 1) / step + isize::from(!is_continued && row.stride.abs() < line);
    let mut lines = Vec::new();
    pattern.rows(|_, start| {
        let offsets =
            (0..count).map(|at| start + (at * step).min(span - row.stride.abs()) * row.stride.signum());
        lines.extend(
            offsets
                .filter_map(|offset| Some(Line { cursor: cursor as u32, offset: offset.try_into().ok()? })),
        );
    });
    lines
}

/// # Safety
/// `cursors` holds the cursor of each line. The addresses need not be valid.
#[inline(always)]
pub unsafe fn fetch(lines: &[Line], cursors: &[isize]) {
    for line in lines {
        // SAFETY: as the caller promises.
        let address =
            unsafe { cursors.get_unchecked(line.cursor as usize) }.wrapping_add(line.offset as isize);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch is only a hint, and never faults.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T1>(address as *const i8);
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: a prefetch is only a hint, and never faults.
        unsafe {
            std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        }
    }
}
