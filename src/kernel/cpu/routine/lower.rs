//! Chooses the steps for each value and output of a kernel.

use super::builder::{ReductionInput, RoutineBuilder, TileMemory};
use super::join::join;
use super::registers::place_registers;
use super::{Phase, Routine, RoutinePart};
use crate::dtype::DType;
use crate::fuse::{Instruction, Kernel, Output};
use crate::graph::Primitive;
use crate::kernel::cpu::isa::Level;
use crate::kernel::cpu::jit;
use crate::kernel::cpu::non_temporal;
use crate::kernel::cpu::op::{Extent, StepFn};
use crate::kernel::cpu::partials::Partials;
use crate::kernel::cpu::pattern::Pattern;
use crate::kernel::cpu::prefetch;
use crate::kernel::cpu::reduce::Reducer;
use crate::kernel::cpu::schedule::{Schedule, as_stored, memory_order};
use crate::kernel::cpu::step::{Action, FIRST_STREAM, OperandLocation, Tile};
use crate::shape::Dims;
use smallvec::SmallVec;

/// Something that has a position in each tile: a load, an index, an output or a box of partial results.
pub struct TileStream {
    /// In bytes.
    pub strides: Dims,
    pub reach: Residency,
}

/// Where a stream's elements are likely to be.
#[derive(Clone, Copy, PartialEq)]
pub enum Residency {
    /// In this core's caches.
    Near,
    /// In a shared cache.
    Far,
    /// In no cache.
    Memory(RowAlignment),
}

/// Where the rows of a stream's tiles start, in a buffer that starts at a cache line.
#[derive(Clone, Copy, PartialEq)]
pub enum RowAlignment {
    /// At a line, so that no two share one.
    Aligned,
    /// As far into a line as those of every other store, each of which fills a line with a vector.
    InStep,
    Anywhere,
}

/// What the routines of one kernel share.
pub struct RoutineLayout {
    pub level: Level,
    /// The set in which steps are joined into loops of machine code, if they are.
    pub jit: Option<jit::JitIsa>,
    pub schedule: Schedule,
    /// One for each load and index in order, then one for each output.
    pub streams: Vec<TileStream>,
    /// For each output, if it is reduced over more than a tile.
    pub partials: Vec<Option<Partials>>,
}

/// The routine for tiles of `extent`. With `in_place`, a tile is stored only when all of it has been read.
pub fn lower(kernel: &Kernel, layout: &RoutineLayout, extent: Dims, in_place: bool) -> Routine {
    let drafts = Vec::with_capacity(2 * kernel.values.len() + 4 * kernel.outputs.len());
    let builder =
        RoutineBuilder { level: layout.level, phase: Phase::Before, drafts, register_sizes: Vec::new() };
    let (sinks, uses) = plan_sinks(kernel, in_place);
    let tiles = Vec::with_capacity(kernel.values.len());
    let mut lowering = Lowering { kernel, layout, extent, in_place, builder, sinks, tiles, next_stream: 0 };
    for (number, uses) in uses.into_iter().enumerate() {
        let is_absorbed = uses == 0 && !kernel.values[number].instruction.operands().is_empty();
        let tile = (!is_absorbed).then(|| lowering.value(number));
        lowering.tiles.push(tile);
        // Reductions first: they may read what a store overwrites.
        for reduces in [true, false] {
            let is_due = |sink: &mut OutputMode| {
                sink.due == number && kernel.outputs[sink.output].reduction.is_some() == reduces
            };
            let due: Vec<_> = lowering.sinks.extract_if(.., is_due).collect();
            due.iter().for_each(|sink| lowering.output(sink));
        }
    }
    lowering.builder.drafts.sort_by_key(|draft| draft.phase);
    // Where the system forbids new code, the steps run one by one.
    let jit = layout.jit.and_then(|set| lowering.finish(Some(set)));
    jit.or_else(|| lowering.finish(None)).expect("steps need no executable memory")
}

/// How an output takes its value.
struct OutputMode {
    output: usize,
    /// A value, or two whose product is summed.
    factors: (usize, Option<usize>),
    /// It is emitted right after this value.
    due: usize,
}

/// Lets outputs absorb the last instruction of their value, and counts the uses that each value has left.
fn plan_sinks(Kernel { values, outputs, .. }: &Kernel, in_place: bool) -> (Vec<OutputMode>, Vec<usize>) {
    let mut uses = vec![0; values.len()];
    let operands = values.iter().flat_map(|value| value.instruction.operands().iter().copied());
    operands.chain(outputs.iter().map(|output| output.value)).for_each(|value| uses[value] += 1);
    let sinks = outputs.iter().enumerate().map(|(output, &Output { value, to, reduction })| {
        let sums_floats =
            reduction.is_some_and(|reduction| Reducer::is_float_sum(reduction, values[value].compute_type));
        let factors = match values[value].instruction {
            Instruction::Apply(Primitive::Mul, [a, b, _]) if sums_floats && uses[value] == 1 => (a, Some(b)),
            Instruction::Narrow(dtype, wide)
                if reduction.is_none() && dtype == to.dtype && dtype.is_half() && uses[value] == 1 =>
            {
                (wide, None)
            }
            _ => (value, None),
        };
        uses[value] -= usize::from(factors.0 != value);
        OutputMode {
            output,
            factors,
            due: if in_place && reduction.is_none() { values.len() - 1 } else { value },
        }
    });
    (sinks.collect(), uses)
}

struct Lowering<'a> {
    kernel: &'a Kernel,
    layout: &'a RoutineLayout,
    extent: Dims,
    in_place: bool,
    builder: RoutineBuilder,
    /// Those that are yet to be emitted.
    sinks: Vec<OutputMode>,
    /// Of the values so far, unless an output absorbed them.
    tiles: Vec<Option<Tile>>,
    next_stream: usize,
}

impl Lowering<'_> {
    fn finish(&self, jit: Option<jit::JitIsa>) -> Option<Routine> {
        let RoutineBuilder { drafts, register_sizes, .. } = &self.builder;
        let mut far: Vec<_> = (0..self.layout.streams.len())
            .filter(|&stream| self.is_prefetched(stream))
            .map(|stream| OperandLocation::Cursor(FIRST_STREAM + stream))
            .collect();
        let passes = 1 + self.kernel.depths().into_iter().max().unwrap_or(0);
        let pieces = match jit {
            Some(set) => join(set, drafts, self.in_place, passes, &mut far),
            None => drafts.iter().map(|draft| (draft.phase, RoutinePart::Step(draft.clone()))).collect(),
        };
        let lines = far.into_iter().flat_map(|home| {
            let (cursor, stream) = (home.cursor() as usize, home.cursor() as usize - FIRST_STREAM);
            let (strides, axis) = (&self.layout.streams[stream].strides, self.layout.schedule.sweep_axis);
            prefetch::lines(cursor, strides, &self.extent, axis, self.is_non_temporal(stream))
        });
        place_registers(pieces, register_sizes, lines.collect())
    }

    fn memory(&self, stream: usize, dtype: DType) -> TileMemory {
        let pattern = Pattern::new(&self.extent, &self.layout.streams[stream].strides);
        TileMemory { home: OperandLocation::Cursor(FIRST_STREAM + stream), dtype, pattern }
    }

    /// The step that writes this output with non-temporal stores, if one should.
    fn non_temporal_store(&self, output: usize) -> Option<(StepFn, Extent)> {
        let Output { to, reduction, .. } = self.kernel.outputs[output];
        let TileStream { strides, reach } = &self.layout.streams[self.first_output() + output];
        match *reach {
            // In place, the lines have just been read.
            Residency::Memory(rows) if reduction.is_none() && !self.in_place => non_temporal::store(
                self.layout.level,
                as_stored(&self.extent, strides),
                to.dtype.size(),
                rows == RowAlignment::Aligned,
            ),
            _ => None,
        }
    }

    fn is_non_temporal(&self, stream: usize) -> bool {
        stream.checked_sub(self.first_output()).and_then(|output| self.non_temporal_store(output)).is_some()
    }

    fn is_prefetched(&self, stream: usize) -> bool {
        let TileStream { strides, reach } = &self.layout.streams[stream];
        let needs_no_line =
            *reach == Residency::Memory(RowAlignment::Aligned) && self.is_non_temporal(stream);
        *reach != Residency::Near && strides[self.layout.schedule.sweep_axis] != 0 && !needs_no_line
    }

    fn first_output(&self) -> usize {
        self.layout.streams.len() - self.kernel.outputs.len()
    }

    fn next_input(&mut self, dtype: DType) -> TileMemory {
        self.next_stream += 1;
        self.memory(self.next_stream - 1, dtype)
    }

    fn output_memory(&self, output: usize, dtype: DType) -> TileMemory {
        self.memory(self.first_output() + output, dtype)
    }

    fn value(&mut self, number: usize) -> Tile {
        let value = &self.kernel.values[number];
        let dtype = value.compute_type.dtype();
        let varies_in_sweep = value.varies.contains(self.layout.schedule.sweep_axis);
        self.builder.phase = if varies_in_sweep { Phase::EachTile } else { Phase::Before };
        match value.instruction {
            Instruction::Load(operand) => {
                let from = self.next_input(operand.dtype);
                let tile = self.builder.load(from);
                // One store may overwrite what another is yet to copy.
                let is_at_risk = self.in_place
                    && tile.home == from.home
                    && self.sinks.iter().any(|sink| sink.factors.0 == number);
                if is_at_risk { self.builder.copy(tile, dtype) } else { tile }
            }
            Instruction::Index { .. } => {
                let of = self.next_input(dtype);
                self.builder.index(of)
            }
            Instruction::Gather { from, index, step } => {
                let (from, indices) =
                    (self.next_input(from.dtype), self.tiles[index].expect("operands come first"));
                self.builder.load_by_index(from, indices, step)
            }
            Instruction::Reduce { reduction, value: terms, .. } => {
                // The tile is one row.
                let reducer =
                    Reducer { level: self.layout.level, reduction, compute_type: value.compute_type };
                self.builder.spread_total(reducer, self.tiles[terms].expect("operands come first"))
            }
            Instruction::Scalar(scalar) => {
                let pattern = Pattern::new(&[self.extent.count()], &[0]);
                self.builder.load(TileMemory { home: OperandLocation::Scalar(scalar), dtype, pattern })
            }
            Instruction::Apply(primitive, _) => self.compute(number, Action::Apply(primitive)),
            Instruction::Convert(_) => self.compute(number, Action::Convert),
            Instruction::Narrow(DType::I32, index) if self.is_small_index(index) => {
                self.tiles[index].expect("operands come first")
            }
            Instruction::Narrow(to, _) => self.compute(number, Action::Round(to)),
        }
    }

    /// Whether this value is an index that always fits an i32.
    fn is_small_index(&self, number: usize) -> bool {
        let Instruction::Index { offset, strides } = self.kernel.values[number].instruction else {
            return false;
        };
        let extent = crate::shape::Layout { shape: self.kernel.shape, strides, offset }.extent();
        i32::try_from(extent.start).and(i32::try_from(extent.end)).is_ok()
    }

    fn compute(&mut self, number: usize, action: Action) -> Tile {
        let value = &self.kernel.values[number];
        let dtype = value.compute_type.dtype();
        let operands: SmallVec<[Tile; 3]> = value
            .instruction
            .operands()
            .iter()
            .map(|&operand| self.tiles[operand].expect("operands come first"))
            .collect();
        let is_uniform = operands.iter().all(|operand| operand.is_uniform);
        // Straight into an output that takes the elements as they are.
        let may_store = self.builder.phase == Phase::EachTile && !is_uniform && !self.in_place;
        let direct = self.sinks.iter().enumerate().find_map(|(position, sink)| {
            let Output { value, to, reduction } = self.kernel.outputs[sink.output];
            let is_plain = may_store
                && value == number
                && reduction.is_none()
                && to.dtype == dtype
                && self.non_temporal_store(sink.output).is_none();
            Some((position, is_plain.then(|| self.output_memory(sink.output, dtype))?.as_tile()?))
        });
        let out = match direct {
            Some((position, out)) => {
                self.sinks.remove(position);
                out
            }
            None => self.builder.register(dtype, self.extent.count() as usize, is_uniform),
        };
        self.builder.elementwise(action, out, &operands)
    }

    fn output(&mut self, &OutputMode { output, factors, .. }: &OutputMode) {
        let Output { to, reduction, .. } = self.kernel.outputs[output];
        let tile = |value: usize| self.tiles[value].expect("a sink uses its values");
        let terms = ReductionInput(tile(factors.0), factors.1.map(tile));
        self.builder.phase = Phase::EachTile;
        if let Some(partials) = &self.layout.partials[output] {
            return self.accumulate(
                partials,
                terms,
                self.output_memory(output, partials.compute_type.dtype()),
            );
        }
        let memory = self.output_memory(output, to.dtype);
        let Some(reduction) = reduction else {
            if terms.0.is_uniform && memory.pattern.without_repeats().count() == 1 {
                let first = Tile { len: 1, is_uniform: false, ..terms.0 };
                return self.builder.store(TileMemory { pattern: Pattern::POINT, ..memory }, first);
            }
            return self.store(output, memory, terms.0);
        };
        let reducer = Reducer { level: self.layout.level, reduction, compute_type: to.dtype.compute_type() };
        let totals = self.builder.total(reducer, terms, memory.pattern);
        self.builder.store(TileMemory { pattern: memory.pattern.without_repeats(), ..memory }, totals);
    }

    fn store(&mut self, output: usize, to: TileMemory, mut value: Tile) {
        let Some(step) = self.non_temporal_store(output) else { return self.builder.store(to, value) };
        let TileStream { strides, reach } = &self.layout.streams[self.first_output() + output];
        // Whole lines can only be written from a tile that has the order of memory.
        let (mut packed, mut size) = (*strides, to.dtype.size() as i64);
        for axis in memory_order(strides) {
            (packed[axis], size) = (size, size * self.extent[axis]);
        }
        let pattern = Pattern::new(&self.extent, &packed);
        if !pattern.is_dense(to.dtype.size()) {
            let reordered = self.builder.register(to.dtype, value.len, false);
            self.builder.store(TileMemory { home: reordered.home, pattern, ..to }, value);
            value = reordered;
        }
        let is_aligned = *reach == Residency::Memory(RowAlignment::Aligned);
        let action = (*reach != Residency::Memory(RowAlignment::Anywhere))
            .then_some(Action::NonTemporal { is_aligned });
        self.builder.store_by(
            step,
            action,
            TileMemory { pattern: as_stored(&self.extent, strides), ..to },
            value,
        );
    }

    fn accumulate(&mut self, partials: &Partials, terms: ReductionInput, to: TileMemory) {
        let (Schedule { sweep_axis, task, tile, .. }, reducer) = (&self.layout.schedule, partials.reducer);
        let stays = partials.reduced.contains(*sweep_axis) && task[*sweep_axis] > tile[*sweep_axis];
        let builder = &mut self.builder;
        if !stays || to.pattern.is_dense(to.dtype.size()) && partials.compute_type == reducer.compute_type {
            return builder.accumulate(reducer, terms, to);
        }
        // All tiles of a sweep go to the same partial results, so they first meet in a register.
        builder.phase = Phase::Before;
        let held = builder.cleared(reducer, terms.0.len);
        builder.phase = Phase::EachTile;
        let pattern = Pattern::new(&[held.len as i64], &[held.dtype.size() as i64]);
        builder.accumulate(reducer, terms, TileMemory { home: held.home, dtype: held.dtype, pattern });
        builder.phase = Phase::After;
        builder.accumulate(reducer, ReductionInput(held, None), to);
    }
}
