//! Steps that move elements, unchanged, between a pattern in memory and a dense register.

use std::marker::PhantomData;

use super::isa::{Isa, Level};
use super::op::{BLOCK, Extent, Op, Source, Work, block, cover, keep_loop, read, write};
use super::pattern::Pattern;

/// Copies each row of `pattern` at `memory` from or to its place in `dense`.
///
/// # Safety
/// Both hold all of the pattern's elements.
#[inline(always)]
unsafe fn copy_rows<E: Copy + Default, const GATHER: bool>(dense: isize, memory: isize, pattern: &Pattern) {
    let (row, size) = (pattern.run(0), size_of::<E>() as isize);
    let ends = |in_dense: isize, in_memory: isize| {
        if GATHER { (in_memory, in_dense) } else { (in_dense, in_memory) }
    };
    macro_rules! in_blocks_of {
        ($width:literal) => {
            pattern.rows(
                #[inline(always)]
                |index, offset| {
                    let (from, to) = ends(dense + index as isize * size, memory + offset);
                    cover::<$width>(
                        row.count,
                        #[inline(always)]
                        // SAFETY: the row is at least one block long.
                        |at| unsafe { write::<E, $width>(to, at, read(from, at)) },
                    );
                },
            )
        };
    }
    let across = pattern.run(1);
    match (row.stride == size, row.count) {
        // SAFETY: as the caller promises.
        (false, 4..) if across.stride == size && across.count >= 4 => unsafe {
            transpose::<E, GATHER>(dense, memory, pattern)
        },
        (true, 16..) => in_blocks_of!(16),
        (true, 4..) => in_blocks_of!(4),
        _ => pattern.rows(
            #[inline(always)]
            |index, offset| {
                let (mut in_dense, mut in_memory) = (dense + index as isize * size, memory + offset);
                for _ in 0..row.count {
                    let (from, to) = ends(in_dense, in_memory);
                    // SAFETY: both are this element's places.
                    unsafe { write::<E, 1>(to, 0, read(from, 0)) };
                    keep_loop();
                    in_dense += size;
                    in_memory += row.stride;
                }
            },
        ),
    }
}

/// [`copy_rows`] where the pattern's second run is the dense one, and both are at least 4 long.
#[inline(always)]
unsafe fn transpose<E: Copy + Default, const GATHER: bool>(dense: isize, memory: isize, pattern: &Pattern) {
    let (row, across, size) = (pattern.run(0), pattern.run(1), size_of::<E>() as isize);
    let pitch = row.count as isize * size;
    let (from_pitch, to_pitch) = if GATHER { (row.stride, pitch) } else { (pitch, row.stride) };
    pattern.planes(
        #[inline(always)]
        |index, offset| {
            // Memory is walked along its lines, since lines a power of two apart evict each other.
            cover::<4>(
                row.count,
                #[inline(always)]
                |column| {
                    cover::<4>(
                        across.count,
                        #[inline(always)]
                        |line| {
                            let in_dense = dense + (index + column) as isize * size + line as isize * pitch;
                            let in_memory =
                                memory + offset + column as isize * row.stride + line as isize * size;
                            let (from, to) =
                                if GATHER { (in_memory, in_dense) } else { (in_dense, in_memory) };
                            // SAFETY: the square lies within the pattern.
                            unsafe {
                                let square = transposed::<E>(block(
                                    #[inline(always)]
                                    |at| read(from + at as isize * from_pitch, 0),
                                ));
                                for (at, line) in square.into_iter().enumerate() {
                                    write(to + at as isize * to_pitch, 0, line);
                                }
                            }
                        },
                    );
                },
            );
        },
    );
}

#[inline(always)]
fn transposed<E: Copy + Default>(square: [[E; 4]; 4]) -> [[E; 4]; 4] {
    // The compiler would move single elements.
    #[cfg(target_arch = "x86_64")]
    if size_of::<E>() == 4 {
        // SAFETY: the types are equally large and take any bits, and every x86-64 has SSE.
        unsafe {
            let [mut a, mut b, mut c, mut d] = std::mem::transmute_copy(&square);
            std::arch::x86_64::_MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d);
            return std::mem::transmute_copy(&[a, b, c, d]);
        }
    }
    block(
        #[inline(always)]
        |row| {
            block(
                #[inline(always)]
                |column| square[column][row],
            )
        },
    )
}

/// Fills a register, which has a block to spare at its end.
struct Gather<E>(PhantomData<E>);

impl<E: Copy + Default> Work for Gather<E> {
    #[inline(always)]
    unsafe fn run<I: Isa>(out: isize, [from, ..]: [Source; 3], extent: &Extent) {
        let row = extent.pattern.run(0);
        // SAFETY: as the caller promises. Repeats that overshoot a row are overwritten by the next
        // row, or fall in the spare block.
        unsafe {
            if extent.len < BLOCK {
                // Stale bits could be subnormal numbers, which are slow to compute on.
                write(out, 0, [E::default(); BLOCK]);
            }
            if row.stride != 0 {
                return copy_rows::<E, true>(out, from.address, &extent.pattern);
            }
            extent.pattern.rows(
                #[inline(always)]
                |index, offset| {
                    let ([element], mut at) = (read::<E, 1>(from.address + offset, 0), 0);
                    while at < row.count {
                        write(out, index + at, [element; 16]);
                        keep_loop();
                        at += 16;
                    }
                },
            );
        }
    }
}

struct Scatter<E>(PhantomData<E>);

impl<E: Copy + Default> Work for Scatter<E> {
    #[inline(always)]
    unsafe fn run<I: Isa>(out: isize, [from, ..]: [Source; 3], extent: &Extent) {
        // SAFETY: as the caller promises.
        unsafe { copy_rows::<E, false>(from.address, out, &extent.pattern) }
    }
}

/// Fills a uniform register from one element.
struct Splat<E>(PhantomData<E>);

impl<E: Copy> Work for Splat<E> {
    #[inline(always)]
    unsafe fn run<I: Isa>(out: isize, [from, ..]: [Source; 3], _: &Extent) {
        // SAFETY: as the caller promises.
        unsafe { write(out, 0, [read::<E, 1>(from.address, 0)[0]; BLOCK]) }
    }
}

/// Fills a register with the "addresses" of a pattern, as i64.
struct Enumerate;

impl Work for Enumerate {
    #[inline(always)]
    unsafe fn run<I: Isa>(out: isize, [first, ..]: [Source; 3], extent: &Extent) {
        let row = extent.pattern.run(0);
        extent.pattern.rows(
            #[inline(always)]
            |index, offset| {
                for at in 0..row.count {
                    let number = first.address.wrapping_add(offset + at as isize * row.stride);
                    // SAFETY: the register holds the pattern's elements.
                    unsafe { write(out, index + at, [number as i64]) };
                }
            },
        );
    }
}

macro_rules! by_size {
    ($($name:ident: $work:ident),+) => {
        $(pub fn $name(level: Level, size: usize) -> Op {
            match size {
                1 => level.op::<$work<u8>>(),
                2 => level.op::<$work<u16>>(),
                4 => level.op::<$work<u32>>(),
                _ => level.op::<$work<u64>>(),
            }
        })+
    };
}
by_size!(gather: Gather, scatter: Scatter, splat: Splat);

pub fn enumerate(level: Level) -> Op {
    level.op::<Enumerate>()
}
