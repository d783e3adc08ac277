//! A kernel as lists of steps, for tiles of one shape.

mod builder;
mod join;
mod lower;
mod registers;

use std::ops::Range;

pub use lower::{Residency, RoutineLayout, RowAlignment, TileStream, lower};
use smallvec::SmallVec;

use super::jit::{CodePages, Loop};
use super::op::{Extent, StepFn};
use super::prefetch::{self, Lines};
use super::step::{CursorOffset, Formula, OperandLocation};

/// When, in a sweep of tiles, a step runs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Before,
    EachTile,
    After,
}

/// A step whose registers have no places yet.
#[derive(Clone)]
struct Draft {
    phase: Phase,
    op: StepFn,
    /// The result, then the operands.
    homes: SmallVec<[OperandLocation; 4]>,
    extent: Extent,
    formula: Option<Formula>,
}

#[expect(clippy::large_enum_variant, reason = "most pieces are steps")]
enum RoutinePart {
    Step(Draft),
    Loop(Loop),
}

impl RoutinePart {
    fn registers(&self) -> SmallVec<[usize; 4]> {
        let register =
            |home| if let OperandLocation::Register(register) = home { Some(register) } else { None };
        match self {
            Self::Step(draft) => draft.homes.iter().copied().filter_map(register).collect(),
            Self::Loop(code) => code.homes().filter_map(register).collect(),
        }
    }
}

struct RoutineStep {
    /// The part of the routine's lines to prefetch first.
    lines: Range<u32>,
    call: StepCall,
}

#[expect(clippy::large_enum_variant, reason = "a box would cost each step a load")]
enum StepCall {
    /// The places are the result's, then the operands'.
    Op { op: StepFn, places: [CursorOffset; 4], extent: Extent },
    /// In the routine's code.
    Loop { offset: usize },
}

pub struct Routine {
    phases: [Vec<RoutineStep>; 3],
    lines: Vec<Lines>,
    code: Option<CodePages>,
    pub register_bytes: usize,
}

impl Routine {
    #[cfg(test)]
    pub fn has_machine_code(&self) -> bool {
        self.code.is_some()
    }

    /// # Safety
    /// `cursors` point at this routine's registers, at the scalars, and at a tile of its shape in each
    /// stream. `ahead` is as long.
    #[inline(always)]
    pub unsafe fn run(&self, phase: Phase, cursors: &[isize], ahead: &[isize]) {
        for RoutineStep { lines, call } in &self.phases[phase as usize] {
            // SAFETY: `lower` made the steps for these cursors, registers, lines and code.
            unsafe {
                prefetch::fetch(self.lines.get_unchecked(lines.start as usize..lines.end as usize), ahead);
                match call {
                    StepCall::Op { op, places, extent } => {
                        let [out, a, b, c] = places.map(|CursorOffset { cursor, offset }| {
                            cursors.get_unchecked(cursor as usize).wrapping_add(offset as isize)
                        });
                        op(out, a, b, c, extent);
                    }
                    &StepCall::Loop { offset } => {
                        self.code.as_ref().unwrap_unchecked().entry(offset)(cursors.as_ptr(), ahead.as_ptr());
                    }
                }
            }
        }
    }
}
