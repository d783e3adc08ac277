//! Chooses the steps for each value and output.

use super::registers::{Draft, Home, assemble};
use super::{FIRST_STREAM, Phase, Routine};
use crate::dtype::DType;
use crate::fuse::{Instruction, Kernel, Output};
use crate::graph::Primitive;
use crate::kernel::cpu::isa::Level;
use crate::kernel::cpu::op::{BLOCK, Extent, Op};
use crate::kernel::cpu::partials::Partials;
use crate::kernel::cpu::pattern::{Pattern, Run};
use crate::kernel::cpu::reduce::Reducer;
use crate::kernel::cpu::schedule::Schedule;
use crate::kernel::cpu::scratch::LINE;
use crate::kernel::cpu::{elementwise, movement, prefetch};
use crate::shape::{Axes, Dims};

/// Something that has a position in each tile: a load, an index, a store or a box of partial results.
pub struct Stream {
    /// In bytes.
    pub strides: Dims,
    pub is_prefetched: bool,
}

/// What the routines of one kernel share.
pub struct Layout {
    pub level: Level,
    pub schedule: Schedule,
    /// One for each load and index in order, then one for each output.
    pub streams: Vec<Stream>,
    /// One for each output.
    pub partials: Vec<Option<Partials>>,
}

/// A value's elements in a tile.
#[derive(Clone, Copy)]
struct Tile {
    home: Home,
    /// All are equal, and the home holds just one block of them.
    is_uniform: bool,
}

struct Builder<'a> {
    kernel: &'a Kernel,
    layout: &'a Layout,
    extent: Dims,
    len: usize,
    /// The axes along which the tile has more than one element.
    spans: Axes,
    drafts: Vec<Draft>,
    register_sizes: Vec<usize>,
}

/// The routine for tiles of `extent`. With `in_place`, a tile is stored only when all of it has been read.
pub fn build(kernel: &Kernel, layout: &Layout, extent: Dims, in_place: bool) -> Routine {
    let (len, spans) = (extent.count() as usize, extent.axes_where(|size| size > 1));
    let drafts = Vec::with_capacity(2 * kernel.values.len() + 4 * kernel.outputs.len());
    let mut builder = Builder { kernel, layout, extent, len, spans, drafts, register_sizes: Vec::new() };
    builder.emit_all(in_place);
    let prefetched = layout.streams.iter().zip(FIRST_STREAM..).filter(|(stream, _)| stream.is_prefetched);
    let lines = prefetched.flat_map(|(stream, cursor)| {
        prefetch::lines(cursor, &stream.strides, &extent, layout.schedule.sweep_axis)
    });
    assemble(builder.drafts, &builder.register_sizes, lines.collect())
}

/// How an output takes its value.
struct Sink {
    /// A value, or two whose product is summed.
    factors: (usize, Option<usize>),
    /// It can be emitted once this value has been.
    ready: usize,
}

impl Builder<'_> {
    fn emit_all(&mut self, in_place: bool) {
        let (kernel, level) = (self.kernel, self.layout.level);
        let (sinks, is_needed) = self.plan_sinks(in_place);
        let mut tiles: Vec<Option<Tile>> = Vec::with_capacity(kernel.values.len());
        let mut cursors = FIRST_STREAM..;
        for (number, value) in kernel.values.iter().enumerate() {
            let mut ready: Vec<usize> =
                (0..sinks.len()).filter(|&output| sinks[output].ready == number).collect();
            let varies_in_sweep = value.varies.contains(self.layout.schedule.sweep_axis);
            let phase = if varies_in_sweep { Phase::EachTile } else { Phase::Before };
            let is_uniform = (value.varies & self.spans).is_empty();
            let dtype = value.lane.dtype();
            let mut compute = |builder: &mut Self, op: Op, operands: &[usize]| {
                // Straight into an output that takes the elements as they are.
                let direct = ready.iter().position(|&output| {
                    let Output { to, reduction, .. } = &kernel.outputs[output];
                    let is_plain = reduction.is_none() && to.dtype == dtype && !in_place;
                    is_plain
                        && varies_in_sweep
                        && !is_uniform
                        && builder.is_dense(builder.output_cursor(output), dtype)
                });
                let home = match direct {
                    Some(position) => Home::Cursor(builder.output_cursor(ready.remove(position))),
                    None => builder.register(dtype, is_uniform),
                };
                let operands = operands.iter().map(|&operand| tiles[operand].expect("operands come first"));
                builder.elementwise(phase, op, Tile { home, is_uniform }, operands)
            };
            let tile = match &value.instruction {
                _ if !is_needed[number] => None,
                Instruction::Load(operand) => {
                    let cursor = cursors.next().expect("endless");
                    // Another store may overwrite what this one is yet to copy.
                    let must_copy = in_place && sinks.iter().any(|sink| sink.factors.0 == number);
                    Some(self.load(phase, cursor, operand.dtype, is_uniform, must_copy))
                }
                Instruction::Index { .. } => {
                    Some(self.index(phase, cursors.next().expect("endless"), is_uniform))
                }
                Instruction::Scalar(scalar) => Some(self.splat(phase, Home::Scalar(*scalar), dtype)),
                Instruction::Apply(primitive, _) => Some(compute(
                    self,
                    elementwise::apply(level, *primitive, value.lane),
                    value.instruction.operands(),
                )),
                Instruction::Convert(from) => Some(compute(
                    self,
                    elementwise::convert(level, kernel.values[*from].lane.dtype(), dtype),
                    &[*from],
                )),
                Instruction::Narrow(to, from) => {
                    Some(compute(self, elementwise::round(level, *to), &[*from]))
                }
            };
            tiles.push(tile);
            // Reductions first: they may read what a store overwrites.
            ready.sort_by_key(|&output| kernel.outputs[output].reduction.is_none());
            for output in ready {
                let tile = |value: usize| tiles[value].expect("a sink's values are needed");
                let (first, second) = sinks[output].factors;
                match &self.layout.partials[output] {
                    Some(partials) => {
                        self.reduce(self.output_cursor(output), partials, tile(first), second.map(tile))
                    }
                    None => {
                        self.store(self.output_cursor(output), kernel.outputs[output].to.dtype, tile(first))
                    }
                }
            }
        }
    }

    /// Lets outputs absorb the last instruction of their value. Also tells which values still need a tile.
    fn plan_sinks(&self, in_place: bool) -> (Vec<Sink>, Vec<bool>) {
        let Kernel { values, outputs, .. } = self.kernel;
        let mut uses = vec![0_usize; values.len()];
        let operands = values.iter().flat_map(|value| value.instruction.operands().iter().copied());
        operands.chain(outputs.iter().map(|output| output.value)).for_each(|value| uses[value] += 1);
        let sinks = outputs.iter().zip(&self.layout.partials).map(|(output, partials)| {
            let mut factors = (output.value, None);
            match (&values[output.value].instruction, partials) {
                (&Instruction::Apply(Primitive::Mul, [a, b, _]), Some(partials))
                    if partials.reducer.is_float_sum() && uses[output.value] == 1 =>
                {
                    factors = (a, Some(b))
                }
                (&Instruction::Narrow(dtype, wide), None)
                    if dtype == output.to.dtype && dtype != dtype.lane().dtype() =>
                {
                    factors = (wide, None)
                }
                _ => {}
            }
            uses[output.value] -= usize::from(factors.0 != output.value);
            Sink {
                factors,
                ready: if in_place && partials.is_none() { values.len() - 1 } else { output.value },
            }
        });
        let sinks: Vec<_> = sinks.collect();
        sinks.iter().for_each(|sink| uses[sink.factors.0] += 1);
        let is_stream = |value: usize| values[value].instruction.operands().is_empty();
        (sinks, (0..values.len()).map(|value| uses[value] > 0 || is_stream(value)).collect())
    }

    fn output_cursor(&self, output: usize) -> usize {
        FIRST_STREAM + self.layout.streams.len() - self.kernel.outputs.len() + output
    }

    fn pattern(&self, cursor: usize) -> Pattern {
        Pattern::new(&self.extent, &self.layout.streams[cursor - FIRST_STREAM].strides)
    }

    /// Whether elementwise steps can work on the stream where it lies.
    fn is_dense(&self, cursor: usize, dtype: DType) -> bool {
        self.len >= BLOCK && self.pattern(cursor).is_dense(dtype.size())
    }

    fn register(&mut self, dtype: DType, is_uniform: bool) -> Home {
        let len = if is_uniform { BLOCK } else { self.len + BLOCK };
        self.register_sizes.push((len * dtype.size()).next_multiple_of(LINE));
        Home::Register(self.register_sizes.len() - 1)
    }

    fn emit(
        &mut self,
        phase: Phase,
        op: Op,
        out: Home,
        operands: impl IntoIterator<Item = Tile>,
        mut extent: Extent,
    ) {
        let mut homes = [Some(out), None, None, None];
        for (number, operand) in operands.into_iter().enumerate() {
            homes[number + 1] = Some(operand.home);
            extent.masks[number] = if operand.is_uniform { 0 } else { usize::MAX };
        }
        self.drafts.push(Draft { phase, op, homes, extent });
    }

    /// Emits a step that fills a new register for the whole tile.
    fn fill(
        &mut self,
        phase: Phase,
        op: Op,
        dtype: DType,
        operands: impl IntoIterator<Item = Tile>,
        extent: Extent,
    ) -> Tile {
        let home = self.register(dtype, false);
        self.emit(phase, op, home, operands, extent);
        Tile::at(home)
    }

    fn elementwise(
        &mut self,
        phase: Phase,
        op: Op,
        out: Tile,
        operands: impl IntoIterator<Item = Tile>,
    ) -> Tile {
        self.emit(phase, op, out.home, operands, Extent::flat(if out.is_uniform { BLOCK } else { self.len }));
        out
    }

    fn splat(&mut self, phase: Phase, from: Home, dtype: DType) -> Tile {
        let out = Tile { home: self.register(dtype, true), is_uniform: true };
        self.elementwise(phase, movement::splat(self.layout.level, dtype.size()), out, [Tile::at(from)])
    }

    fn load(&mut self, phase: Phase, cursor: usize, dtype: DType, is_uniform: bool, must_copy: bool) -> Tile {
        let (level, lane, memory) = (self.layout.level, dtype.lane().dtype(), Tile::at(Home::Cursor(cursor)));
        let raw = if is_uniform {
            self.splat(phase, memory.home, dtype)
        } else if self.is_dense(cursor, dtype) && !(must_copy && dtype == lane) {
            memory
        } else {
            self.fill(
                phase,
                movement::gather(level, dtype.size()),
                dtype,
                [memory],
                Extent::over(self.pattern(cursor)),
            )
        };
        if dtype == lane {
            return raw;
        }
        let out = Tile { home: self.register(lane, is_uniform), is_uniform };
        self.elementwise(phase, elementwise::convert(level, dtype, lane), out, [raw])
    }

    fn index(&mut self, phase: Phase, cursor: usize, is_uniform: bool) -> Tile {
        let pattern = if is_uniform { Pattern::new(&[BLOCK as i64], &[0]) } else { self.pattern(cursor) };
        let op = movement::enumerate(self.layout.level);
        Tile {
            is_uniform,
            ..self.fill(phase, op, DType::I64, [Tile::at(Home::Cursor(cursor))], Extent::over(pattern))
        }
    }

    fn store(&mut self, cursor: usize, dtype: DType, mut value: Tile) {
        let (level, lane, phase) = (self.layout.level, dtype.lane().dtype(), Phase::EachTile);
        let narrow = elementwise::convert(level, lane, dtype);
        if self.is_dense(cursor, dtype) {
            return self.emit(phase, narrow, Home::Cursor(cursor), [value], Extent::flat(self.len));
        }
        if dtype != lane || value.is_uniform {
            value = self.fill(phase, narrow, dtype, [value], Extent::flat(self.len));
        }
        self.emit(
            phase,
            movement::scatter(level, dtype.size()),
            Home::Cursor(cursor),
            [value],
            Extent::over(self.pattern(cursor)),
        );
    }

    fn reduce(&mut self, cursor: usize, partials: &Partials, first: Tile, second: Option<Tile>) {
        let Schedule { sweep_axis, task, tile, .. } = &self.layout.schedule;
        let (reducer, target) = (partials.reducer, self.pattern(cursor));
        let stays = partials.reduced.contains(*sweep_axis) && task[*sweep_axis] > tile[*sweep_axis];
        if !stays || target.is_dense(partials.lane.dtype().size()) && partials.lane == reducer.lane {
            return self.drain(Phase::EachTile, cursor, partials, first, second);
        }
        // All tiles of a sweep go to the same partial results, so they first meet in a register.
        let dtype = reducer.lane.dtype();
        let held = self.fill(Phase::Before, reducer.clear(), dtype, [], Extent::flat(self.len));
        let dense = Pattern::new(&[self.len as i64], &[dtype.size() as i64]);
        let (op, extent) = reducer.accumulate(dense, reducer.lane, second.is_some());
        self.emit(Phase::EachTile, op, held.home, std::iter::once(first).chain(second), extent);
        self.drain(Phase::After, cursor, partials, held, None);
    }

    /// Combines a tile, or the product of two, into the partial results.
    fn drain(
        &mut self,
        phase: Phase,
        cursor: usize,
        partials: &Partials,
        mut first: Tile,
        mut second: Option<Tile>,
    ) {
        let (reducer, mut target) = (partials.reducer, self.pattern(cursor));
        let (level, dtype) = (reducer.level, reducer.lane.dtype());
        while let Some(depth) = run_to_fold(&target) {
            if second.is_some() || first.is_uniform {
                let op = match second {
                    Some(_) => elementwise::apply(level, Primitive::Mul, reducer.lane),
                    None => elementwise::convert(level, dtype, dtype),
                };
                first = self.fill(
                    phase,
                    op,
                    dtype,
                    std::iter::once(first).chain(second.take()),
                    Extent::flat(self.len),
                );
            }
            let count = |runs: &[Run]| runs.iter().map(|run| run.count).product();
            let runs = target.runs();
            let (op, extent, factor) =
                reducer.fold(count(&runs[depth + 1..]), runs[depth].count, count(&runs[..depth]));
            first = self.fill(phase, op, dtype, [first], extent);
            let shrunk = |(at, run): (usize, &Run)| Run {
                count: run.count / if at == depth { factor } else { 1 },
                ..*run
            };
            target = runs.iter().enumerate().map(shrunk).collect();
        }
        let (op, extent) = reducer.accumulate(target, partials.lane, second.is_some());
        self.emit(phase, op, Home::Cursor(cursor), std::iter::once(first).chain(second), extent);
    }
}

/// The outermost run of `target` that is reduced, unless it is best left to the accumulating step.
fn run_to_fold(target: &Pattern) -> Option<usize> {
    let depth = target.runs().iter().rposition(|run| run.stride == 0)?;
    let are_rows_totalled = target.runs().len() == 1 || target.run(0).count >= Reducer::LONG_ROW;
    (depth > 0 || !are_rows_totalled).then_some(depth)
}

impl Tile {
    fn at(home: Home) -> Self {
        Self { home, is_uniform: false }
    }
}
