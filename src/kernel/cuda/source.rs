//! Writes the CUDA source of a tiled kernel. Sizes, strides and scalars are arguments, so that
//! kernels which differ only in those share one binary.

use std::collections::BTreeSet;
use std::fmt::Write;

use super::entry::{Argument, EntryPoint};
use super::fold::Folds;
use super::positions::InlinedTests;
use super::tiling::Tiling;
use super::{rows, staging};
use crate::dtype::{ComputeType, DType};
use crate::fuse::{Instruction, Kernel, Operand, Value};
use crate::graph::{Class, Primitive};
use crate::shape::{Axes, Dims};

pub const PRELUDE: &str = concat!(include_str!("prelude.cuh"), include_str!("access.cuh"));
/// Numbers past this are written into the source.
const MAX_ARGUMENTS: usize = 300;

pub fn stored_type(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool => "mask",
        DType::U8 => "unsigned char",
        DType::I32 => "int",
        DType::F32 => "float",
        DType::F64 => "double",
        DType::I64 | DType::F16 | DType::BF16 => dtype.name(),
    }
}

pub fn computed_type(compute_type: ComputeType) -> &'static str {
    stored_type(compute_type.dtype())
}

/// One of a thread's positions: a number on each axis, below that axis's `Split::slots`.
pub type ThreadSlot = Dims;

/// Strides as the source names them.
pub struct Steps {
    strides: Dims,
    pub names: Vec<String>,
}

pub struct Writer<'a> {
    pub kernel: &'a Kernel,
    pub tiling: &'a Tiling,
    pub entry: EntryPoint,
    /// The axes on which a tile can stick out of the space.
    pub ragged: Axes,
    /// Those on which it steps back instead.
    overlapping: Axes,
    steps: Vec<Steps>,
    pub tests: InlinedTests,
    /// The shared memory that is spoken for.
    shared_end: i64,
}

macro_rules! line {
    ($writer:expr, $($text:tt)+) => {{
        let text = format!($($text)+);
        let _ = writeln!($writer.entry.body, "  {text}");
    }};
}
pub(super) use line;

impl Writer<'_> {
    pub fn number(&mut self, kind: &str, value: i64) -> String {
        if self.entry.arguments.len() < MAX_ARGUMENTS {
            self.entry.parameter(kind, Argument::Number(value))
        } else {
            format!("{kind}({value})")
        }
    }

    /// Where that many more bytes of shared memory start.
    pub fn take_shared(&mut self, bytes: i64) -> i64 {
        self.shared_end += bytes;
        self.shared_end - bytes
    }

    /// Every slot that differs on `axes`, the innermost fastest.
    pub fn slots(&self, axes: Axes) -> Vec<ThreadSlot> {
        let along = |slots: Vec<ThreadSlot>, axis: usize| {
            let count = self.tiling.splits[axis].slots();
            slots
                .iter()
                .flat_map(|slot| (0..count).map(move |at| slot.replaced(Axes::one(axis), at)))
                .collect()
        };
        axes.iter().fold(vec![Dims::filled(self.tiling.rank, 0)], along)
    }

    /// The position of `slot` among [`Self::slots`] of `axes`.
    pub fn slot_number(&self, slot: &ThreadSlot, axes: Axes) -> i64 {
        axes.iter().fold(0, |number, axis| number * self.tiling.splits[axis].slots() + slot[axis])
    }

    pub fn value(&self, number: usize, slot: &ThreadSlot) -> String {
        let slot = self.slot_number(slot, self.kernel.values[number].varies);
        self.tests.expression(number, slot).unwrap_or_else(|| format!("v{number}_{slot}"))
    }

    /// The test that `position` on a ragged axis is the tile's own.
    pub fn owns(&self, axis: usize, position: &str) -> String {
        if self.overlapping.contains(axis) {
            format!("{position} >= first{axis}")
        } else {
            format!("{position} < n{axis}")
        }
    }

    /// `if (...) ` for `slot` being the tile's own on `axes`, and for `more`.
    pub fn guard(&self, slot: &ThreadSlot, axes: Axes, more: &[String]) -> String {
        let inside = (axes & self.ragged)
            .iter()
            .map(|axis| format!("in{axis}_{}", slot[axis] / self.tiling.splits[axis].vector));
        let tests: Vec<_> = inside.chain(more.iter().cloned()).collect();
        if tests.is_empty() { String::new() } else { format!("if ({}) ", tests.join(" && ")) }
    }

    /// The test that leaves out the threads that only fill up the last warp.
    pub fn working(&self) -> Vec<String> {
        let threads = self.tiling.threads(self.tiling.all());
        (threads < self.tiling.block_size()).then(|| format!("t < {threads}")).into_iter().collect()
    }

    pub fn steps(&mut self, strides: &Dims) -> &Steps {
        let known = self.steps.iter().position(|steps| steps.strides == *strides).unwrap_or_else(|| {
            let names = strides
                .iter()
                .map(|&stride| if stride.abs() <= 1 { stride.to_string() } else { self.number("I", stride) })
                .collect();
            self.steps.push(Steps { strides: *strides, names });
            self.steps.len() - 1
        });
        &self.steps[known]
    }

    /// The thread's first element. The compiler shares it between operands with the same strides.
    pub fn origin(&mut self, strides: &Dims) -> String {
        let steps = self.steps(strides);
        let terms: Vec<_> = strides
            .axes_where(|stride| stride != 0)
            .iter()
            .map(|axis| format!("i{axis} * {}", steps.names[axis]))
            .collect();
        if terms.is_empty() { "0".into() } else { terms.join(" + ") }
    }

    /// How far `slot` lies from the thread's first element. One that sticks out stands for the last that
    /// does not, so loads need no test. With one, the assembler waits for each load before the next.
    pub fn distance(&mut self, strides: &Dims, slot: &ThreadSlot) -> String {
        self.distance_within(strides, slot, self.ragged - self.overlapping)
    }

    /// The same for an `Index`. Where that gives no address, it may count on past the end.
    pub fn index_distance(&mut self, strides: &Dims, slot: &ThreadSlot) -> String {
        match self.kernel.gathers().next() {
            Some(_) => self.distance(strides, slot),
            None => self.distance_within(strides, slot, Axes::NONE),
        }
    }

    fn distance_within(&mut self, strides: &Dims, slot: &ThreadSlot, ragged: Axes) -> String {
        let (tiling, steps) = (self.tiling, self.steps(strides));
        let moved = (slot.axes_where(|at| at > 0) | ragged) & strides.axes_where(|stride| stride != 0);
        let term = |axis: usize| match (tiling.splits[axis], slot[axis], &steps.names[axis]) {
            (split, at, step) if ragged.contains(axis) => {
                format!("(d{axis}_{} + {}) * {step}", at / split.vector, at % split.vector)
            }
            (split, at, step) => format!("{} * {step}", split.position(at)),
        };
        if moved.is_empty() { "0".into() } else { moved.iter().map(term).collect::<Vec<_>>().join(" + ") }
    }

    pub fn pointer(&mut self, operand: &Operand, constness: &str) -> String {
        let argument = Argument::Buffer(operand.buffer, operand.offset * operand.dtype.size() as i64);
        self.entry.parameter(&format!("{constness}{} *", stored_type(operand.dtype)), argument)
    }

    /// Whether it compares integers that fit 32 bits. The compiler would take four times the instructions.
    fn compares_ints(&self, primitive: Primitive, operands: &[usize]) -> bool {
        let is_int = |&operand: &usize| match self.kernel.values[operand].instruction {
            Instruction::Narrow(dtype, _) | Instruction::Load(Operand { dtype, .. }) => dtype == DType::I32,
            _ => false,
        };
        primitive.class() == Class::Compare && operands.iter().all(is_int)
    }

    fn compute(&mut self, number: usize, Value { instruction, compute_type, varies }: &Value) {
        let kind = computed_type(*compute_type);
        if matches!(instruction, Instruction::Load(_) | Instruction::Gather { .. }) {
            return self.unpack(number);
        }
        if self.inline_position_test(number) {
            return;
        }
        let given = match *instruction {
            Instruction::Scalar(scalar) => self.entry.parameter(kind, Argument::Scalar(scalar)),
            Instruction::Index { offset, strides } => {
                let (offset, origin) = (self.number("i64", offset), self.origin(&strides));
                line!(self, "const i64 origin{number} = {offset} + ({origin});");
                format!("origin{number}")
            }
            _ => String::new(),
        };
        let mut definitions = Vec::new();
        for slot in self.slots(*varies) {
            let operands = instruction
                .operands()
                .iter()
                .map(|&operand| self.value(operand, &slot))
                .collect::<Vec<_>>()
                .join(", ");
            let expression = match instruction {
                Instruction::Index { strides, .. } => {
                    format!("{given} + ({})", self.index_distance(strides, &slot))
                }
                Instruction::Apply(primitive, operands) if self.compares_ints(*primitive, &operands[..2]) => {
                    format!(
                        "{primitive:?}_<int>({}, {})",
                        self.value(operands[0], &slot),
                        self.value(operands[1], &slot)
                    )
                }
                Instruction::Apply(primitive, _) => format!("{primitive:?}_({operands})"),
                Instruction::Convert(_) if *compute_type == ComputeType::I64 => {
                    format!("{operands} == {operands} ? i64({operands}) : 0")
                }
                Instruction::Convert(_) => format!("{kind}({operands})"),
                Instruction::Narrow(dtype, _) => {
                    format!("rounded<{}>({operands})", stored_type(*dtype))
                }
                _ => given.clone(),
            };
            definitions.push(format!("{} = {expression}", self.value(number, &slot)));
        }
        line!(self, "const {kind} {};", definitions.join(", "));
    }

    /// The values before the loop over tiles. All loads come first, so that they are in flight together.
    fn invariants(&mut self) {
        let values = self.kernel.values.iter().enumerate();
        let values = values.filter(|(_, value)| !value.varies.contains(self.tiling.loop_axis));
        let values: Vec<_> = values.collect();
        values.iter().for_each(|&(number, _)| self.start_load(number));
        values.iter().for_each(|&(number, value)| self.compute(number, value));
    }

    /// The other values, and the outputs. Here too loads come first, and so precede any store in place.
    fn tile(&mut self) {
        let (kernel, tiling) = (self.kernel, self.tiling);
        let is_due =
            |&number: &usize| tiling.trips == 1 || kernel.values[number].varies.contains(tiling.loop_axis);
        let (due, phases, depths) =
            ((0..kernel.values.len()).filter(is_due), rows::phases(kernel), kernel.depths());
        due.clone().for_each(|number| self.start_load(number));
        for phase in 0..=depths.iter().copied().max().unwrap_or(0) {
            let is_reduction =
                |&number: &usize| matches!(kernel.values[number].instruction, Instruction::Reduce { .. });
            let own = due.clone().filter(|&number| phases[number] == phase);
            if phase > 0 {
                self.reduce_rows(own.clone().filter(is_reduction), phase);
                self.forget_position_tests();
            }
            own.filter(|number| !is_reduction(number))
                .for_each(|number| self.compute(number, &kernel.values[number]));
            for (number, output) in
                kernel.outputs.iter().enumerate().filter(|(_, output)| depths[output.value] == phase)
            {
                match output.reduction {
                    None => self.store_output(number, output),
                    Some(_) if kernel.reduced_axes(output).contains(tiling.loop_axis) => {
                        self.accumulate_output(number, output)
                    }
                    Some(_) => {}
                }
            }
        }
    }

    /// `tile` and `i`: where the tile and the thread start on an axis, given `first`, the tile's first own.
    fn coordinates(&mut self, axis: usize) {
        let (split, overlaps) = (self.tiling.splits[axis], self.overlapping.contains(axis));
        let (vector, first) = (split.vector, format!("first{axis}"));
        let tile = if overlaps { format!("min({first}, n{axis} - {})", split.extent()) } else { first };
        line!(self, "const I tile{axis} = {tile}, i{axis} = tile{axis} + t{axis} * {vector};");
        for repeat in 0..if self.ragged.contains(axis) { split.repeats } else { 0 } {
            let position = split.position(repeat * vector);
            // Rows stick out only with their last repeats, and the others need no test.
            let spare = self.tiling.blocks(&self.kernel.shape, Axes::one(axis)) * split.extent()
                - self.kernel.shape[axis];
            if self.tiling.rows.contains(axis) && position + split.threads * vector <= split.extent() - spare
            {
                line!(self, "const bool in{axis}_{repeat} = true; const I d{axis}_{repeat} = {position};");
                continue;
            }
            line!(
                self,
                "const bool in{axis}_{repeat} = {};",
                self.owns(axis, &format!("i{axis} + {position}"))
            );
            if !overlaps {
                line!(self, "const I d{axis}_{repeat} = min(I({position}), n{axis} - {vector} - i{axis});");
            }
        }
    }

    fn prologue(&mut self) {
        let (tiling, shape) = (self.tiling, self.kernel.shape);
        line!(self, "const unsigned t = threadIdx.x;");
        // The blocks of a cluster are neighbours.
        let order: Vec<_> =
            tiling.rows.iter().rev().chain((tiling.all() - tiling.rows).iter().rev()).collect();
        for &axis in &order {
            let size = self.number("I", shape[axis]);
            line!(
                self,
                "const I n{axis} = {size}; const int t{axis} = t / {} % {};",
                tiling.thread_step(axis),
                tiling.splits[axis].threads
            );
            match tiling.blocks(&shape, Axes::one(axis)) {
                _ if Some(&axis) == order.last() => line!(self, "const unsigned b{axis} = block;"),
                1 => line!(self, "const unsigned b{axis} = 0;"),
                blocks => {
                    let blocks = self.number("unsigned", blocks);
                    line!(self, "const unsigned b{axis} = block % {blocks}; block /= {blocks};");
                }
            }
            if axis != tiling.loop_axis {
                line!(self, "const I first{axis} = I(b{axis}) * {};", tiling.reach(axis));
                self.coordinates(axis);
            }
        }
    }
}

/// Whether any offset, also of a position that sticks out, needs more than 32 bits.
fn needs_wide_indices(kernel: &Kernel, tiling: &Tiling) -> bool {
    let indices = kernel.values.iter().filter_map(|value| {
        if let Instruction::Index { strides, .. } = &value.instruction { Some(strides) } else { None }
    });
    let reach = |strides: &Dims| {
        (0..tiling.rank)
            .map(|axis| {
                i128::from(kernel.shape[axis] + tiling.reach(axis)) * i128::from(strides[axis].abs().max(1))
            })
            .sum::<i128>()
    };
    kernel
        .operands()
        .map(|operand| &operand.strides)
        .chain(indices)
        .any(|strides| reach(strides) > i32::MAX.into())
}

fn definitions(kernel: &Kernel, tiling: &Tiling) -> String {
    let mut text = format!("typedef {} I;\n", if needs_wide_indices(kernel, tiling) { "i64" } else { "int" });
    let used: BTreeSet<_> = kernel
        .values
        .iter()
        .filter_map(|value| {
            if let Instruction::Apply(primitive, _) = value.instruction { Some(primitive) } else { None }
        })
        .collect();
    for primitive in used {
        let operands: Vec<_> = primitive.operand_names().iter().map(|name| format!("T {name}")).collect();
        let _ = writeln!(
            text,
            "template <class T> INLINE T {primitive:?}_({}) {{ return {}; }}",
            operands.join(", "),
            primitive.cuda()
        );
    }
    text
}

/// The unfinished function. Partial results are left to `folds`.
pub fn entry(kernel: &Kernel, tiling: &Tiling, folds: &mut Folds) -> EntryPoint {
    let (keeps_rows, is_staged) = (!kernel.row_axes().is_empty(), tiling.stages > 0);
    let helpers = [(keeps_rows, rows::SOURCE), (is_staged, staging::SOURCE)]
        .map(|(used, text)| if used { text } else { "" });
    let entry = EntryPoint {
        source: helpers.concat() + &definitions(kernel, tiling),
        blocks: tiling.blocks(&kernel.shape, tiling.all()),
        threads: tiling.block_size(),
        shared_bytes: tiling.dynamic_shared_bytes(kernel),
        resident: tiling.resident,
        cluster: if keeps_rows { tiling.cluster(&kernel.shape) } else { 0 },
        ..EntryPoint::default()
    };
    let (ragged, overlapping) = (tiling.ragged(&kernel.shape), tiling.overlapping(&kernel.shape));
    let (axis, shared_end) = (tiling.loop_axis, 2 * tiling.shared_bytes(kernel).0);
    let mut writer = Writer {
        kernel,
        tiling,
        entry,
        ragged,
        overlapping,
        steps: Vec::new(),
        tests: InlinedTests::default(),
        shared_end,
    };

    line!(writer, "extern __shared__ __align__(16) char shared[];");
    if keeps_rows {
        writer.open_rows();
    }
    line!(writer, "follow_previous_launch();");
    writer.prologue();
    writer.open_reductions();
    let extent = tiling.splits[axis].extent();
    if tiling.trips == 1 {
        line!(writer, "const I first{axis} = I(b{axis}) * {extent}; const int trip = 0, turn = 0;");
        writer.coordinates(axis);
    } else {
        if keeps_rows {
            // Blocks take turns with the tiles, so that all of them work on the same stretch of memory.
            let step = writer.number("I", tiling.blocks(&kernel.shape, Axes::one(axis)) * extent);
            line!(writer, "const I start = I(b{axis}) * {extent}, end = n{axis}, step = {step};");
        } else {
            let reach = writer.number("I", tiling.reach(axis));
            line!(
                writer,
                "const I start = I(b{axis}) * {reach}, end = min(start + {reach}, n{axis}), step = {extent};"
            );
        }
        if is_staged {
            writer.open_staging();
        }
        writer.invariants();
        line!(writer, "int trip = 0;");
        line!(writer, "#pragma unroll 1");
        line!(writer, "for (I first{axis} = start; first{axis} < end; first{axis} += step, trip++) {{");
        line!(writer, "const int turn = trip & 1;");
        writer.coordinates(axis);
        if is_staged {
            writer.advance_staging();
        }
    }
    writer.tile();
    writer.reduce_tile(folds);
    if tiling.trips > 1 {
        line!(writer, "}}");
    }
    if is_staged {
        writer.close_staging();
    }
    writer.close_reductions(folds);
    writer.entry
}
