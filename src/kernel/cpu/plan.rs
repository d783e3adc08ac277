//! One pass over a space: its schedule and routines, and the loops over its tasks and tiles.

use std::sync::OnceLock;

use super::isa::Level;
use super::op::BLOCK;
use super::partials::{Partials, ScratchSizes};
use super::pattern::{in_bytes, offset_at};
use super::routine::{self, Phase, Residency, Routine, RoutineLayout, RowAlignment, TileStream};
use super::schedule::{Grain, MAX_SWEEP, Schedule};
use super::scratch::{LINE, Purpose, Scratch, ScratchNeeds};
use super::step::{FIRST_STREAM, REGISTERS, SCALARS};
use super::{jit, pool};
use crate::dtype::DType;
use crate::error::Result;
use crate::fuse::{Instruction, Kernel, Operand};
use crate::shape::Dims;
use crate::sync::cache::fence_non_temporal;

/// Where a stream's element at index 0 is.
enum Start {
    Buffer {
        buffer: usize,
        bytes: isize,
    },
    Index(isize),
    /// In the task's own box, for the output of this number.
    Partials(usize),
}

pub struct SweepPlan {
    kernel: Kernel,
    layout: RoutineLayout,
    starts: Vec<Start>,
    /// How far each cursor moves from one tile of a sweep to the next.
    sweep_steps: Vec<isize>,
    /// The streams of the loads and stores that would be in place if they started at one address.
    twins: Vec<(usize, usize)>,
    /// The stores that count on starting at a cache line.
    aligned: Vec<usize>,
    /// For each tile shape.
    routines: Vec<Routine>,
    /// These serve any addresses.
    in_place_routines: OnceLock<Vec<Routine>>,
    is_non_temporal: bool,
    /// Without the cursors and registers.
    scratch: ScratchSizes,
}

/// What the tasks of one run share.
struct SweepContext<'a> {
    routines: &'a [Routine],
    buffers: &'a [usize],
    scalars: &'a [u64],
    scratch: isize,
}

impl SweepPlan {
    pub fn new(owned: Kernel, level: Level, grain: Grain) -> Self {
        let kernel = &owned;
        let schedule = Schedule::new(kernel, grain);
        let mut scratch = ScratchSizes::default();
        let outputs = kernel.outputs.iter();
        let partials: Vec<_> =
            outputs.map(|output| Partials::new(kernel, output, &schedule, level, &mut scratch)).collect();

        let work = kernel.shape.count().saturating_mul(kernel.values.len() as i64);
        let jit = level.jit_set().filter(|_| work >= grain.jit_from);
        let traffic: u64 = kernel.operands().map(|operand| grain.footprint(operand, &kernel.shape)).sum();
        // Fetching the lines is all the reading that a fill does, so avoiding that pays sooner.
        let non_temporal_from = grain.non_temporal_from / if kernel.loads().next().is_none() { 4 } else { 1 };
        let in_buffer = |operand: &Operand| {
            let (size, bytes) = (operand.dtype.size(), grain.footprint(operand, &kernel.shape));
            let exceeds = |limit: u64| traffic >= limit && bytes >= limit / 8;
            let (first, strides) = (operand.offset * size as i64, in_bytes(&operand.strides, size));
            let reach = match () {
                () if exceeds(non_temporal_from) => Residency::Memory(match () {
                    () if schedule.keeps_to_lines(first, &strides, size) => RowAlignment::Aligned,
                    () if jit.is_some_and(jit::JitIsa::has_non_temporal_stores)
                        && stores_keep_step(kernel) =>
                    {
                        RowAlignment::InStep
                    }
                    () => RowAlignment::Anywhere,
                }),
                () if exceeds(grain.prefetch_from) => Residency::Far,
                () => Residency::Near,
            };
            (Start::Buffer { buffer: operand.buffer, bytes: first as isize }, TileStream { strides, reach })
        };
        let inputs = kernel.values.iter().filter_map(|value| match &value.instruction {
            Instruction::Load(operand) => Some(in_buffer(operand)),
            Instruction::Gather { from, .. } => {
                Some((in_buffer(from).0, TileStream { reach: Residency::Near, ..in_buffer(from).1 }))
            }
            &Instruction::Index { offset, strides } => {
                Some((Start::Index(offset as isize), TileStream { strides, reach: Residency::Near }))
            }
            _ => None,
        });
        let outputs =
            kernel.outputs.iter().zip(&partials).enumerate().map(
                |(number, (output, partials))| match partials {
                    Some(partials) => (
                        Start::Partials(number),
                        TileStream { strides: partials.strides, reach: Residency::Near },
                    ),
                    None => in_buffer(&output.to),
                },
            );
        let (starts, streams): (Vec<_>, Vec<_>) = inputs.chain(outputs).unzip();

        let first_output = streams.len() - kernel.outputs.len();
        let pairs =
            (0..first_output).flat_map(|load| (first_output..streams.len()).map(move |store| (load, store)));
        let is_memory = |stream: usize| matches!(starts[stream], Start::Buffer { .. });
        let twins = pairs.filter(|&(load, store)| is_memory(load) && is_memory(store)).collect();

        let axis = schedule.sweep_axis;
        let steps = streams.iter().map(|stream| (stream.strides[axis] * schedule.tile[axis]) as isize);
        let sweep_steps = [0; FIRST_STREAM].into_iter().chain(steps).collect();
        let aligned = (first_output..streams.len())
            .filter(|&store| {
                matches!(
                    streams[store].reach,
                    Residency::Memory(RowAlignment::Aligned | RowAlignment::InStep)
                )
            })
            .collect();
        let layout = RoutineLayout { level, jit, schedule, streams, partials };
        let routines = build_routines(kernel, &layout, false);
        Self {
            kernel: owned,
            layout,
            starts,
            sweep_steps,
            twins,
            aligned,
            routines,
            in_place_routines: OnceLock::new(),
            is_non_temporal: traffic >= non_temporal_from,
            scratch,
        }
    }

    #[cfg(test)]
    pub fn has_machine_code(&self) -> bool {
        self.routines.iter().any(Routine::has_machine_code)
    }

    fn cursor_bytes(&self) -> usize {
        (3 * (FIRST_STREAM + self.layout.streams.len()) * size_of::<isize>()).next_multiple_of(LINE)
    }

    pub fn needs(&self) -> ScratchNeeds {
        let registers = self.routines.iter().map(|routine| routine.register_bytes).max().unwrap_or(0);
        // The routines that work in place are not built yet. They may hold each stream's tile in two more registers.
        let tile = (self.layout.schedule.tile.count() as usize + 6 * BLOCK) * size_of::<u64>();
        let task = self.cursor_bytes() + registers + 2 * self.starts.len() * tile + self.scratch.task;
        ScratchNeeds::default().with(Purpose::Kernel, self.scratch.kernel).with(Purpose::Task, task)
    }

    /// # Safety
    /// As for [`super::Program::run`].
    pub unsafe fn run(&self, buffers: &[usize], scalars: &[u64]) -> Result<()> {
        let address = |stream: usize| self.starts[stream].address(buffers);
        let is_in_place = self.twins.iter().any(|&(load, store)| address(load) == address(store));
        let routines = match is_in_place
            || self.aligned.iter().any(|&store| address(store) % LINE as isize != 0)
        {
            true => self.in_place_routines.get_or_init(|| build_routines(&self.kernel, &self.layout, true)),
            false => &self.routines,
        };
        let mut scratch = Scratch::take(Purpose::Kernel, self.scratch.kernel)?;
        let launch = SweepContext { routines, buffers, scalars, scratch: scratch.address() };
        let schedule = &self.layout.schedule;
        // SAFETY: the buffers hold all that the kernel names, nothing else writes them, and tasks write disjoint
        // memory.
        pool::for_each(schedule.grid.count() as usize, &|task| unsafe { self.run_task(&launch, task) })?;

        let shared = || self.layout.partials.iter().flatten().filter(|partials| partials.copies > 1);
        let finish = |mut number: usize| {
            for partials in shared() {
                if number < partials.boxes {
                    // SAFETY: all tasks are done, and boxes cover disjoint outputs.
                    unsafe { partials.finish_shared(schedule, number, launch.scratch, buffers) };
                    break;
                }
                number -= partials.boxes;
            }
            Ok(())
        };
        const WORTH_THREADS: usize = 256 << 10;
        let boxes = shared().map(|partials| partials.boxes).sum();
        if self.scratch.kernel < WORTH_THREADS {
            (0..boxes).try_for_each(finish)
        } else {
            pool::for_each(boxes, &finish)
        }
    }

    unsafe fn run_task(&self, launch: &SweepContext, number: usize) -> Result<()> {
        let RoutineLayout { schedule, streams, partials, .. } = &self.layout;
        let cursor_count = FIRST_STREAM + streams.len();
        let cursor_bytes = self.cursor_bytes();
        let register_bytes = launch.routines.iter().map(|routine| routine.register_bytes).max().unwrap_or(0);
        let mut scratch = Scratch::take(Purpose::Task, cursor_bytes + register_bytes + self.scratch.task)?;
        let registers = scratch.address() + cursor_bytes as isize;
        let boxes = registers + register_bytes as isize;
        // SAFETY: the start of the scratch is initialised, aligned, and used for nothing else.
        let cursors =
            unsafe { std::slice::from_raw_parts_mut(scratch.address() as *mut isize, 3 * cursor_count) };
        let (firsts, cursors) = cursors.split_at_mut(cursor_count);

        let (origin, extent) = schedule.task_box(number);
        (firsts[REGISTERS], firsts[SCALARS]) = (registers, launch.scalars.as_ptr() as isize);
        for ((first, start), stream) in firsts[FIRST_STREAM..].iter_mut().zip(&self.starts).zip(streams) {
            *first = match start {
                // SAFETY: both scratches have the sizes that the partial results asked for.
                &Start::Partials(output) => unsafe {
                    partials[output].as_ref().expect("a reduction").begin(number, boxes, launch.scratch)
                },
                _ => start.address(launch.buffers).wrapping_add(offset_at(&stream.strides, &origin)),
            };
        }
        // SAFETY: the launch's buffers hold all that the kernel names, and no other task writes this one's part.
        unsafe {
            self.run_sweeps(launch.routines, &extent, firsts, cursors);
            if self.is_non_temporal {
                fence_non_temporal();
            }
            for (partials, &address) in partials.iter().zip(&firsts[cursor_count - partials.len()..]) {
                if let Some(partials) = partials.as_ref().filter(|partials| partials.copies == 1) {
                    partials.finish(|_| address, &origin, &extent, launch.buffers);
                }
            }
        }
        Ok(())
    }

    /// Visits the tiles of a task of `extent`, whose first is at `firsts`. `cursors` has room for two more such sets.
    unsafe fn run_sweeps(
        &self,
        routines: &[Routine],
        extent: &Dims,
        firsts: &[isize],
        cursors: &mut [isize],
    ) {
        let RoutineLayout { schedule, streams, .. } = &self.layout;
        let (mut here, mut ahead) = cursors.split_at_mut(firsts.len());
        here.copy_from_slice(firsts);
        ahead.copy_from_slice(firsts);
        let (axis, mut position) = (schedule.sweep_axis, Dims::filled(extent.len(), 0));
        loop {
            let routine = &routines[schedule.variant_at(&position, extent)];
            // A tile that is cut short along the sweep has another routine, and so a sweep of its own.
            let tiles = ((extent[axis] - position[axis]) / schedule.tile[axis]).clamp(1, MAX_SWEEP);
            let has_more = schedule.advance(&mut position, tiles, extent);
            for tile in 1..=tiles {
                std::mem::swap(&mut here, &mut ahead);
                if tile < tiles {
                    for ((ahead, here), step) in ahead.iter_mut().zip(&*here).zip(&self.sweep_steps) {
                        *ahead = here.wrapping_add(*step);
                    }
                } else if has_more {
                    for ((ahead, first), stream) in
                        ahead.iter_mut().zip(firsts).skip(FIRST_STREAM).zip(streams)
                    {
                        *ahead = first.wrapping_add(offset_at(&stream.strides, &position));
                    }
                }
                // SAFETY: the cursors are at a tile of this routine's shape.
                unsafe {
                    if tile == 1 {
                        routine.run(Phase::Before, here, ahead);
                    }
                    routine.run(Phase::EachTile, here, ahead);
                    if tile == tiles {
                        routine.run(Phase::After, here, ahead);
                    }
                }
            }
            if !has_more {
                return;
            }
        }
    }
}

/// Whether the outputs that are not reduced meet [`RowAlignment::InStep`].
fn stores_keep_step(kernel: &Kernel) -> bool {
    let stores = || kernel.outputs.iter().filter(|output| output.reduction.is_none()).map(|output| output.to);
    stores().next().is_some_and(|first| {
        let is_like_first =
            |to: Operand| (to.dtype, to.strides, to.offset) == (first.dtype, first.strides, 0);
        matches!(first.dtype, DType::F32 | DType::F64) && stores().all(is_like_first)
    })
}

fn build_routines(kernel: &Kernel, layout: &RoutineLayout, in_place: bool) -> Vec<Routine> {
    let tiles = (0..layout.schedule.variants()).map(|variant| layout.schedule.tile_of(variant));
    tiles.map(|tile| routine::lower(kernel, layout, tile, in_place)).collect()
}

impl Start {
    fn address(&self, buffers: &[usize]) -> isize {
        match *self {
            Self::Buffer { buffer, bytes } => buffers[buffer] as isize + bytes,
            Self::Index(first) => first,
            Self::Partials(_) => 0,
        }
    }
}
