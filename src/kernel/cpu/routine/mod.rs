//! A kernel as lists of steps, for tiles of one shape.

mod builder;
mod lower;
mod registers;

use std::ops::Range;

pub use lower::{Layout, Reach, Stream, lower};

use super::op::{Extent, Op};
use super::prefetch::{self, Lines};

/// The cursor that points at the registers.
pub const REGISTERS: usize = 0;
/// The cursor that points at the launch's scalars.
pub const SCALARS: usize = 1;
/// The cursors from here on follow the streams from tile to tile.
pub const FIRST_STREAM: usize = 2;

/// An address: a cursor's, plus bytes.
#[derive(Clone, Copy, Default)]
struct Place {
    cursor: u32,
    offset: u32,
}

#[repr(C)]
struct Step {
    op: Op,
    /// The result, then the operands.
    places: [Place; 4],
    /// The part of the routine's lines to prefetch first.
    lines: Range<u32>,
    extent: Extent,
}

/// When, in a sweep of tiles, a step runs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Before,
    EachTile,
    After,
}

pub struct Routine {
    phases: [Vec<Step>; 3],
    lines: Vec<Lines>,
    pub register_bytes: usize,
}

impl Routine {
    /// # Safety
    /// `cursors` point at this routine's registers, at the scalars, and at a tile of its shape in each
    /// stream. `ahead` is as long.
    #[inline(always)]
    pub unsafe fn run(&self, phase: Phase, cursors: &[isize], ahead: &[isize]) {
        for step in &self.phases[phase as usize] {
            // SAFETY: `lower` made the steps for these cursors, registers and lines.
            unsafe {
                let address = |place: usize| {
                    let Place { cursor, offset } = step.places[place];
                    cursors.get_unchecked(cursor as usize).wrapping_add(offset as isize)
                };
                prefetch::fetch(
                    self.lines.get_unchecked(step.lines.start as usize..step.lines.end as usize),
                    ahead,
                );
                (step.op)(address(0), address(1), address(2), address(3), &step.extent);
            }
        }
    }
}
