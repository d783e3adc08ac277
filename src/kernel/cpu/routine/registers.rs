//! Gives each register a place in scratch, and reuses places so that they stay in the cache.

use super::{Phase, Place, REGISTERS, Routine, SCALARS, Step};
use crate::kernel::cpu::op::{Extent, Op};
use crate::kernel::cpu::prefetch::Lines;

/// Where a step finds or leaves elements.
#[derive(Clone, Copy, PartialEq)]
pub enum Home {
    Register(usize),
    Cursor(usize),
    Scalar(usize),
}

/// A step whose registers have no places yet.
pub struct Draft {
    pub phase: Phase,
    pub op: Op,
    /// The result, then the operands.
    pub homes: [Option<Home>; 4],
    pub extent: Extent,
}

impl Draft {
    fn registers(&self) -> impl Iterator<Item = usize> {
        self.homes.into_iter().filter_map(|home| match home {
            Some(Home::Register(register)) => Some(register),
            _ => None,
        })
    }
}

/// `sizes` has each register's bytes. `lines` are shared out among the steps for each tile.
pub fn assemble(mut drafts: Vec<Draft>, sizes: &[usize], lines: Vec<Lines>) -> Routine {
    drafts.sort_by_key(|draft| draft.phase);
    // For each register, its phase and last step. One that outlives its phase is never freed.
    let mut lives: Vec<Option<(Phase, usize)>> = vec![None; sizes.len()];
    for (number, draft) in drafts.iter().enumerate() {
        for register in draft.registers() {
            let (born, _) = lives[register].unwrap_or((draft.phase, number));
            lives[register] = Some((born, if born == draft.phase { number } else { usize::MAX }));
        }
    }

    let tile_steps = drafts.iter().filter(|draft| draft.phase == Phase::EachTile).count();
    let share = |step: usize| (lines.len() * step / tile_steps) as u32;
    let mut phases: [Vec<Step>; 3] = Default::default();
    let (mut offsets, mut free, mut end) = (vec![None; sizes.len()], Vec::<(usize, usize)>::new(), 0);
    for (number, draft) in drafts.into_iter().enumerate() {
        let places = draft.homes.map(|home| {
            let (cursor, offset) = match home {
                None => (REGISTERS, 0),
                Some(Home::Cursor(cursor)) => (cursor, 0),
                Some(Home::Scalar(scalar)) => (SCALARS, scalar * size_of::<u64>()),
                Some(Home::Register(register)) => {
                    let place = || match free.iter().rposition(|&(size, _)| size == sizes[register]) {
                        Some(position) => free.remove(position).1,
                        None => {
                            end += sizes[register];
                            end - sizes[register]
                        }
                    };
                    (REGISTERS, *offsets[register].get_or_insert_with(place))
                }
            };
            Place { cursor: cursor as u32, offset: offset as u32 }
        });
        for register in draft.registers().filter(|&register| lives[register] == Some((draft.phase, number))) {
            free.extend(offsets[register].take().map(|offset| (sizes[register], offset)));
        }
        let steps = &mut phases[draft.phase as usize];
        let lines =
            if draft.phase == Phase::EachTile { share(steps.len())..share(steps.len() + 1) } else { 0..0 };
        steps.push(Step { op: draft.op, places, lines, extent: draft.extent });
    }
    Routine { phases, lines, register_bytes: end }
}
