//! Gives each register a place in scratch, and reuses places so that they stay in the cache.

use super::{Phase, Routine, RoutinePart, RoutineStep, StepCall};
use crate::kernel::cpu::jit::CodePages;
use crate::kernel::cpu::prefetch::Lines;
use crate::kernel::cpu::scratch::LINE;
use crate::kernel::cpu::step::{CursorOffset, OperandLocation};

struct RegisterAllocator<'a> {
    sizes: &'a [usize],
    offsets: Vec<Option<usize>>,
    /// The size and offset of each place that is free again.
    free: Vec<(usize, usize)>,
    end: usize,
}

impl RegisterAllocator<'_> {
    fn of(&mut self, home: OperandLocation) -> CursorOffset {
        let offset =
            match home {
                OperandLocation::Cursor(_) => 0,
                OperandLocation::Scalar(scalar) => scalar * size_of::<u64>(),
                OperandLocation::Register(register) => *self.offsets[register].get_or_insert_with(|| {
                    match self.free.iter().rposition(|&(size, _)| size == self.sizes[register]) {
                        Some(position) => self.free.remove(position).1,
                        None => {
                            self.end += self.sizes[register];
                            self.end - self.sizes[register]
                        }
                    }
                }),
            };
        CursorOffset { cursor: home.cursor(), offset: offset as u32 }
    }

    fn release(&mut self, register: usize) {
        self.free.extend(self.offsets[register].take().map(|offset| (self.sizes[register], offset)));
    }
}

/// The routine of `pieces`, which are sorted by phase, unless their loops cannot be made executable.
///
/// `sizes` has each register's bytes. `lines` are shared out among the steps for each tile.
pub fn place_registers(
    pieces: Vec<(Phase, RoutinePart)>,
    sizes: &[usize],
    lines: Vec<Lines>,
) -> Option<Routine> {
    // For each register, its phase and last step. One that outlives its phase is never freed.
    let mut lives: Vec<Option<(Phase, usize)>> = vec![None; sizes.len()];
    for (number, &(phase, ref piece)) in pieces.iter().enumerate() {
        for register in piece.registers() {
            let (born, _) = lives[register].unwrap_or((phase, number));
            lives[register] = Some((born, if born == phase { number } else { usize::MAX }));
        }
    }

    let tile_steps = pieces.iter().filter(|(phase, _)| *phase == Phase::EachTile).count();
    let share = |step: usize| (lines.len() * step / tile_steps) as u32;
    let (mut phases, mut code): ([Vec<RoutineStep>; 3], _) = (Default::default(), Vec::new());
    let mut places = RegisterAllocator { sizes, offsets: vec![None; sizes.len()], free: Vec::new(), end: 0 };
    for (number, (phase, piece)) in pieces.into_iter().enumerate() {
        let registers = piece.registers();
        let call = match piece {
            RoutinePart::Step(draft) => {
                let places = std::array::from_fn(|at| {
                    draft.homes.get(at).map_or_else(CursorOffset::default, |&home| places.of(home))
                });
                StepCall::Op { op: draft.op, places, extent: draft.extent }
            }
            RoutinePart::Loop(unlinked) => {
                let offset = code.len().next_multiple_of(LINE);
                code.resize(offset, 0);
                code.extend(unlinked.linked(|home| places.of(home)));
                StepCall::Loop { offset }
            }
        };
        let ended = registers.into_iter().filter(|&register| lives[register] == Some((phase, number)));
        ended.for_each(|register| places.release(register));
        let steps = &mut phases[phase as usize];
        let lines = if phase == Phase::EachTile { share(steps.len())..share(steps.len() + 1) } else { 0..0 };
        steps.push(RoutineStep { lines, call });
    }
    let code = if code.is_empty() { None } else { Some(CodePages::new(&code)?) };
    Some(Routine { phases, lines, code, register_bytes: places.end })
}
