//! Writes the CUDA source of a tiled kernel. Sizes, strides and scalars are arguments, so that
//! kernels which differ only in those share one binary.

use std::collections::BTreeSet;
use std::fmt::Write;

use super::fold::Folds;
use super::tiling::Tiling;
use crate::dtype::{DType, Lane};
use crate::fuse::{Instruction, Kernel, Operand, Value};
use crate::shape::{Axes, Dims};

pub const PRELUDE: &str = include_str!("prelude.cuh");
/// A launch has 4 KiB for them. Numbers past this are written into the source.
const MOST_ARGUMENTS: usize = 300;

/// What a launch passes for a parameter.
#[derive(Clone, Copy, Debug)]
pub enum Argument {
    /// A buffer's address, plus bytes.
    Buffer(usize, i64),
    /// The scratch's address, plus bytes.
    Scratch(i64),
    Scalar(usize),
    Number(i64),
}

/// A function named `gpurdma_kernel`, and its launch.
#[derive(Default)]
pub struct Entry {
    /// Without the prelude.
    pub source: String,
    pub declarations: Vec<String>,
    pub arguments: Vec<Argument>,
    pub blocks: i64,
    pub threads: i64,
}

pub struct Generated {
    /// The kernel, and then the fold if there are partial results.
    pub entries: Vec<Entry>,
    pub scratch_bytes: usize,
}

impl Entry {
    /// Adds a parameter, and gives its name.
    pub fn parameter(&mut self, kind: &str, argument: Argument) -> String {
        let name = format!("p{}", self.arguments.len());
        self.declarations.push(format!("{kind} {name}"));
        self.arguments.push(argument);
        name
    }

    /// Ends the source with the function.
    pub fn with_body(mut self, body: &str) -> Self {
        let (threads, parameters) = (self.threads, self.declarations.join(", "));
        let _ = write!(
            self.source,
            "extern \"C\" __global__ __launch_bounds__({threads}) void gpurdma_kernel({parameters}) {{\n  follow_previous_launch();\n{body}}}\n"
        );
        self
    }
}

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

pub fn lane_type(lane: Lane) -> &'static str {
    stored_type(lane.dtype())
}

/// One of a thread's positions: a number on each axis, below that axis's `Split::slots`.
pub type Slot = Dims;

/// Strides as the source names them.
pub struct Steps {
    strides: Dims,
    pub names: Vec<String>,
}

pub struct Writer<'a> {
    pub kernel: &'a Kernel,
    pub tiling: &'a Tiling,
    pub entry: Entry,
    pub body: String,
    /// The axes on which a tile can stick out of the space.
    pub ragged: Axes,
    /// Those on which it steps back instead.
    overlapping: Axes,
    steps: Vec<Steps>,
}

macro_rules! line {
    ($writer:expr, $($text:tt)+) => {{
        let text = format!($($text)+);
        let _ = writeln!($writer.body, "  {text}");
    }};
}
pub(super) use line;

impl Writer<'_> {
    pub fn number(&mut self, kind: &str, value: i64) -> String {
        if self.entry.arguments.len() < MOST_ARGUMENTS {
            self.entry.parameter(kind, Argument::Number(value))
        } else {
            format!("{kind}({value})")
        }
    }

    /// Every slot that differs on `axes`, the innermost fastest.
    pub fn slots(&self, axes: Axes) -> Vec<Slot> {
        let along = |slots: Vec<Slot>, axis: usize| {
            let count = self.tiling.splits[axis].slots();
            slots
                .iter()
                .flat_map(|slot| (0..count).map(move |at| slot.replaced(Axes::one(axis), at)))
                .collect()
        };
        axes.iter().fold(vec![Dims::filled(self.tiling.rank, 0)], along)
    }

    /// The position of `slot` among [`Self::slots`] of `axes`.
    pub fn slot_number(&self, slot: &Slot, axes: Axes) -> i64 {
        axes.iter().fold(0, |number, axis| number * self.tiling.splits[axis].slots() + slot[axis])
    }

    pub fn value(&self, number: usize, slot: &Slot) -> String {
        format!("v{number}_{}", self.slot_number(slot, self.kernel.values[number].varies))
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
    pub fn guard(&self, slot: &Slot, axes: Axes, more: &[String]) -> String {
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
    fn origin(&mut self, strides: &Dims) -> String {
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
    fn distance(&mut self, strides: &Dims, slot: &Slot) -> String {
        let (tiling, ragged, steps) = (self.tiling, self.ragged - self.overlapping, self.steps(strides));
        let moved = (slot.axes_where(|at| at > 0) | ragged) & strides.axes_where(|stride| stride != 0);
        let term = |axis: usize| match (tiling.splits[axis], slot[axis], &steps.names[axis]) {
            (split, at, step) if ragged.contains(axis) => {
                format!("(d{axis}_{} + {}) * {step}", at / split.vector, at % split.vector)
            }
            (split, at, step) => format!("{} * {step}", split.position(at)),
        };
        if moved.is_empty() { "0".into() } else { moved.iter().map(term).collect::<Vec<_>>().join(" + ") }
    }

    /// The slots of `operand`, in the groups that one instruction moves.
    fn packs(&self, operand: &Operand) -> Vec<Vec<Slot>> {
        let (axis, width) = self.tiling.packing(operand).unwrap_or((0, 1));
        let firsts = self.slots(operand.varies()).into_iter().filter(|slot| slot[axis] % width == 0);
        firsts
            .map(|first| (0..width).map(|lane| first.replaced(Axes::one(axis), first[axis] + lane)).collect())
            .collect()
    }

    pub fn pointer(&mut self, operand: &Operand, constness: &str) -> String {
        let argument = Argument::Buffer(operand.buffer, operand.offset * operand.dtype.size() as i64);
        self.entry.parameter(&format!("{constness}{} *", stored_type(operand.dtype)), argument)
    }

    fn load(&mut self, number: usize, operand: &Operand) {
        let (pointer, origin, stored) =
            (self.pointer(operand, "const "), self.origin(&operand.strides), stored_type(operand.dtype));
        line!(self, "const {stored} *from{number} = {pointer} + ({origin});");
        for (count, pack) in self.packs(operand).iter().enumerate() {
            let (kind, distance) =
                (format!("Pack<{stored}, {}>", pack.len()), self.distance(&operand.strides, &pack[0]));
            line!(
                self,
                "const {kind} l{number}_{count} = fetch((const {kind} *)(from{number} + ({distance})));"
            );
        }
    }

    /// Writes `value` of each slot at `pointer`, where `tests` hold.
    pub fn store(
        &mut self,
        to: &Operand,
        pointer: &str,
        tests: &[String],
        value: impl Fn(&Self, &Slot) -> String,
    ) {
        let (origin, stored) = (self.origin(&to.strides), stored_type(to.dtype));
        // A single element has stride 0, and still one owner: in place, a late thread would read the new value.
        let owned = to.varies() | self.kernel.shape.axes_where(|size| size == 1);
        line!(self, "{{ {stored} *to = {pointer} + ({origin});");
        for pack in self.packs(to) {
            let lanes: Vec<_> =
                pack.iter().map(|slot| format!("narrow<{stored}>({})", value(self, slot))).collect();
            let (guard, distance) =
                (self.guard(&pack[0], owned, tests), self.distance(&to.strides, &pack[0]));
            line!(
                self,
                "  {guard}*(Pack<{stored}, {}> *)(to + ({distance})) = {{{{{}}}}};",
                pack.len(),
                lanes.join(", ")
            );
        }
        line!(self, "}}");
    }

    fn compute(&mut self, number: usize, Value { instruction, lane, varies }: &Value) {
        let kind = lane_type(*lane);
        if let Instruction::Load(operand) = instruction {
            for (count, pack) in self.packs(operand).iter().enumerate() {
                let lanes: Vec<_> = pack
                    .iter()
                    .enumerate()
                    .map(|(at, slot)| {
                        format!("{} = widen(l{number}_{count}.at[{at}])", self.value(number, slot))
                    })
                    .collect();
                line!(self, "const {kind} {};", lanes.join(", "));
            }
            return;
        }
        let given = match *instruction {
            Instruction::Scalar(scalar) => self.entry.parameter(kind, Argument::Scalar(scalar)),
            Instruction::Index { offset, strides } => {
                format!("{} + ({})", self.number("i64", offset), self.origin(&strides))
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
                    format!("{given} + ({})", self.distance(strides, &slot))
                }
                Instruction::Apply(primitive, _) => format!("{primitive:?}_({operands})"),
                Instruction::Convert(_) if *lane == Lane::I64 => {
                    format!("{operands} == {operands} ? i64({operands}) : 0")
                }
                Instruction::Convert(_) => format!("{kind}({operands})"),
                Instruction::Narrow(dtype, _) => {
                    format!("widen(narrow<{}>({operands}))", stored_type(*dtype))
                }
                Instruction::Scalar(_) | Instruction::Load(_) => given.clone(),
            };
            definitions.push(format!("{} = {expression}", self.value(number, &slot)));
        }
        line!(self, "const {kind} {};", definitions.join(", "));
    }

    /// The values that vary along `wanted` axes. All loads come first, so that they are in flight
    /// together, and precede any store in place.
    fn values(&mut self, wanted: impl Fn(Axes) -> bool) {
        let values = self.kernel.values.iter().enumerate().filter(|(_, value)| wanted(value.varies));
        for (number, value) in values.clone() {
            if let Instruction::Load(operand) = &value.instruction {
                self.load(number, operand);
            }
        }
        values.for_each(|(number, value)| self.compute(number, value));
    }

    /// `tile` and `i`: where the tile and the thread start on an axis, given `first`, the tile's first own.
    fn coordinates(&mut self, axis: usize) {
        let (split, overlaps) = (self.tiling.splits[axis], self.overlapping.contains(axis));
        let (vector, first) = (split.vector, format!("first{axis}"));
        let tile = if overlaps { format!("min({first}, n{axis} - {})", split.extent()) } else { first };
        line!(self, "const I tile{axis} = {tile}, i{axis} = tile{axis} + t{axis} * {vector};");
        for repeat in 0..if self.ragged.contains(axis) { split.repeats } else { 0 } {
            let position = split.position(repeat * vector);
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
        line!(self, "const unsigned t = threadIdx.x; unsigned block = blockIdx.x;");
        for axis in (0..tiling.rank).rev() {
            let size = self.number("I", shape[axis]);
            line!(
                self,
                "const I n{axis} = {size}; const int t{axis} = t / {} % {};",
                tiling.thread_step(axis),
                tiling.splits[axis].threads
            );
            match tiling.blocks(&shape, Axes::one(axis)) {
                _ if axis == 0 => line!(self, "const unsigned b0 = block;"),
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

pub fn generate(kernel: &Kernel, tiling: &Tiling) -> Generated {
    let entry = Entry {
        source: definitions(kernel, tiling),
        blocks: tiling.blocks(&kernel.shape, tiling.all()),
        threads: tiling.block_size(),
        ..Entry::default()
    };
    let (ragged, overlapping) = (tiling.ragged(&kernel.shape), tiling.overlapping(&kernel.shape));
    let mut writer =
        Writer { kernel, tiling, entry, body: String::new(), ragged, overlapping, steps: Vec::new() };
    let (axis, mut folds) = (tiling.loop_axis, Folds::default());

    writer.prologue();
    let extent = tiling.splits[axis].extent();
    if tiling.trips == 1 {
        line!(writer, "const I first{axis} = I(b{axis}) * {extent}, turn = 0;");
        writer.coordinates(axis);
        writer.values(|_| true);
        writer.open_reductions();
    } else {
        writer.values(|varies| !varies.contains(axis));
        writer.open_reductions();
        let reach = writer.number("I", tiling.reach(axis));
        line!(writer, "const I start = I(b{axis}) * {reach}, end = min(start + {reach}, n{axis});");
        line!(writer, "#pragma unroll 1");
        line!(
            writer,
            "for (I first{axis} = start, turn = 0; first{axis} < end; first{axis} += {extent}, turn ^= 1) {{"
        );
        writer.coordinates(axis);
        writer.values(|varies| varies.contains(axis));
    }
    for output in kernel.outputs.iter().filter(|output| output.reduction.is_none()) {
        let (pointer, working) = (writer.pointer(&output.to, ""), writer.working());
        writer.store(&output.to, &pointer, &working, |writer, slot| writer.value(output.value, slot));
    }
    writer.reduce_tile(&mut folds);
    if tiling.trips > 1 {
        line!(writer, "}}");
    }
    writer.close_reductions(&mut folds);

    let (entry, scratch_bytes) = (writer.entry.with_body(&writer.body), folds.scratch_bytes);
    Generated { entries: [entry].into_iter().chain(folds.finish()).collect(), scratch_bytes }
}
