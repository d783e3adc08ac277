//! Asks for the next tile's memory a little at a time, between the steps of this one.
//!
//! Otherwise memory would idle while the steps compute, and they would wait while it loads.

use super::schedule::as_stored;
use super::scratch::LINE;
use crate::shape::Dims;

/// Four evenly spaced cache lines, by their distance from a cursor.
#[derive(Clone, Copy)]
pub struct Lines {
    cursor: u32,
    first: i32,
    spacing: i32,
}

/// The lines of a tile of `extent` at `cursor`, or with `only_ends` those at the ends of its rows.
pub fn lines(cursor: usize, strides: &Dims, extent: &Dims, sweep_axis: usize, only_ends: bool) -> Vec<Lines> {
    let pattern = as_stored(extent, strides);
    let (row, line) = (pattern.run(0), LINE as isize);
    let (span, step) = (row.count as isize * row.stride.abs(), row.stride.abs().max(line));
    // A row may straddle one more line than its length suggests, unless the next tile takes that one.
    let is_continued = (strides[sweep_axis] * extent[sweep_axis]) as isize == row.count as isize * row.stride;
    let count = (span + step - 1) / step + isize::from(!is_continued && row.stride.abs() < line);
    let (first, count, step) =
        if only_ends { (isize::from(is_continued), 2, span) } else { (0, count, step) };
    let along_row = (first..count).map(|at| (at * step).min(span - row.stride.abs()) * row.stride.signum());
    let mut starts = Vec::new();
    pattern.rows(|_, start| starts.push(start));
    // Evenly spaced lines are found along long rows, and across short ones.
    let offsets: Vec<isize> = match count {
        ..8 if starts.len() >= 4 => starts
            .chunks(4)
            .flat_map(|starts| {
                along_row.clone().flat_map(move |at| starts.iter().map(move |start| start + at))
            })
            .collect(),
        _ => starts.iter().flat_map(|start| along_row.clone().map(move |at| start + at)).collect(),
    };
    let (mut lines, mut rest) = (Vec::new(), &offsets[..]);
    while let [first, others @ ..] = rest {
        let spacing = others.first().map_or(0, |second| second - first);
        let count =
            (0..rest.len().min(4)).take_while(|&at| rest[at] == first + at as isize * spacing).count();
        // Fewer than four are spanned more finely, so that no other line is fetched.
        let (count, spacing) = match count {
            4 => (4, spacing),
            _ if spacing.abs() <= line => (count, spacing * (count as isize - 1) / 3),
            _ => (1, 0),
        };
        if let (Ok(first), Ok(spacing)) = ((*first).try_into(), spacing.try_into()) {
            lines.push(Lines { cursor: cursor as u32, first, spacing });
        }
        rest = &rest[count..];
    }
    lines
}

/// # Safety
/// `cursors` holds the cursor of all lines. The addresses need not be valid.
#[inline(always)]
pub unsafe fn fetch(lines: &[Lines], cursors: &[isize]) {
    for lines in lines {
        // SAFETY: `cursors` has an entry for the cursor of every line.
        let first = unsafe { cursors.get_unchecked(lines.cursor as usize) } + lines.first as isize;
        (0..4).for_each(|line| fetch_line(first + line * lines.spacing as isize));
    }
}

#[inline(always)]
fn fetch_line(address: isize) {
    // SAFETY: a prefetch is only a hint, and never faults.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address as *const i8);
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}
