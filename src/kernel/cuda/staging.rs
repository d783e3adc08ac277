//! Tiles that pass through shared memory. Loads are then several tiles ahead without taking registers,
//! and rows that start off 16-byte boundaries still move 16 bytes at a time.

use std::fmt::Write;

use super::source::{ThreadSlot, Writer, line, stored_type};
use super::tiling::Tiling;
use crate::dtype::DType;
use crate::fuse::{Instruction, Kernel, Operand};
use crate::shape::Axes;

pub const SOURCE: &str = include_str!("staging.cuh");
/// Narrower stores go through shared memory.
const WIDE_STORE_BYTES: i64 = 8;

/// An operand whose part of each tile is one run of memory.
#[derive(Clone, Copy)]
pub struct StagedOperand {
    /// The axes along which it moves within a tile, and the outermost of them.
    axes: Axes,
    outermost: Option<usize>,
    /// Every tile starts on a 16-byte boundary.
    is_aligned: bool,
    /// The shared memory for one tile.
    pub bytes: i64,
}

impl Tiling {
    fn run(&self, kernel: &Kernel, operand: &Operand) -> Option<StagedOperand> {
        let (varies, size) = (operand.varies(), operand.dtype.size() as i64);
        if self.stages == 0 || !varies.contains(self.loop_axis) {
            return None;
        }
        let extent = |axis: usize| self.splits[axis].extent();
        let is_whole = |axis: usize| axis != self.loop_axis && extent(axis) >= kernel.shape[axis];
        let mut order: Vec<_> = varies.iter().filter(|&axis| extent(axis) > 1).collect();
        order.sort_by_key(|&axis| operand.strides[axis]);
        let next = |step, &axis: &usize| {
            let leaves_no_gap = is_whole(axis) || Some(&axis) == order.last();
            (operand.strides[axis] == step && leaves_no_gap).then(|| step * kernel.shape[axis])
        };
        order.iter().try_fold(1, next)?;
        let starts =
            varies.iter().filter(|&axis| !is_whole(axis)).map(|axis| extent(axis) * operand.strides[axis]);
        let is_aligned =
            operand.alignment == 16 && starts.chain([operand.offset]).all(|start| start * size % 16 == 0);
        let elements: i64 = order.iter().map(|&axis| extent(axis)).product();
        let bytes = (elements * size + 15) / 16 * 16 + if is_aligned { 0 } else { 16 };
        Some(StagedOperand {
            axes: order.iter().copied().collect(),
            outermost: order.last().copied(),
            is_aligned,
            bytes,
        })
    }

    pub fn staged_load(&self, kernel: &Kernel, from: &Operand) -> Option<StagedOperand> {
        // Positions past the end get any bits from shared memory, which would not do for an index.
        self.run(kernel, from).filter(|_| from.dtype != DType::I64 || kernel.gathers().next().is_none())
    }

    pub fn staged_store(&self, kernel: &Kernel, to: &Operand) -> Option<StagedOperand> {
        let width = self.packing(to).map_or(1, |(_, width)| width) * to.dtype.size() as i64;
        self.run(kernel, to).filter(|_| to.varies() == self.all() && width < WIDE_STORE_BYTES)
    }

    /// The shared memory for all tiles that are on their way.
    pub fn staging_bytes(&self, kernel: &Kernel) -> i64 {
        let loads = kernel.loads().filter_map(|from| self.staged_load(kernel, from));
        let stores = kernel.outputs.iter().filter_map(|output| self.staged_store(kernel, &output.to));
        loads.map(|run| run.bytes * self.stages).chain(stores.map(|run| run.bytes * 2)).sum()
    }
}

impl Writer<'_> {
    /// Declares `{name}_run`, which gives a tile's address from its start on the loop axis, `{name}_count`
    /// and `{name}_room`, for `copies` of it. Gives the template arguments that move it.
    fn declare_run(
        &mut self,
        name: &str,
        operand: &Operand,
        constness: &str,
        run: StagedOperand,
        copies: i64,
    ) -> String {
        let (pointer, tiling) = (self.pointer(operand, constness), self.tiling);
        let steps = self.steps(&operand.strides).names.clone();
        let start = |axis: usize| if axis == tiling.loop_axis { "at".into() } else { format!("first{axis}") };
        let terms: Vec<_> =
            operand.varies().iter().map(|axis| format!("{} * {}", start(axis), steps[axis])).collect();
        let count = run.outermost.map_or("1".into(), |axis| {
            format!("min(n{axis} - {}, I({})) * {}", start(axis), tiling.splits[axis].extent(), steps[axis])
        });
        let room = self.take_shared(run.bytes * copies);
        line!(self, "const auto {name}_run = [=](I at) {{ return {pointer} + ({}); }};", terms.join(" + "));
        line!(self, "const auto {name}_count = [=](I at) {{ return int({count}); }};");
        line!(
            self,
            "const auto {name}_room = [=](int copy) {{ return shared + {room} + copy * {}; }};",
            run.bytes
        );
        format!("{}, {}, {}", tiling.block_size(), run.bytes, run.is_aligned)
    }

    /// Before the loop over tiles: starts the first ones' loads.
    pub fn open_staging(&mut self) {
        let (kernel, tiling) = (self.kernel, self.tiling);
        let (mut fetches, mut writes) = (String::new(), String::new());
        for (number, value) in kernel.values.iter().enumerate() {
            let Instruction::Load(from) = &value.instruction else { continue };
            let Some(run) = tiling.staged_load(kernel, from) else { continue };
            let name = format!("in{number}");
            let sizes = self.declare_run(&name, from, "const ", run, tiling.stages);
            let _ = write!(
                fetches,
                "start_fetch<{sizes}>({name}_room(stage), {name}_run(at), {name}_count(at), arrivals + stage); "
            );
        }
        for (number, output) in kernel.outputs.iter().enumerate() {
            let Some(run) = tiling.staged_store(kernel, &output.to) else { continue };
            let name = format!("out{number}");
            let sizes = self.declare_run(&name, &output.to, "", run, 2);
            let _ =
                write!(writes, "write_run<{sizes}>({name}_room(turn), {name}_run(at), {name}_count(at)); ");
        }
        let stages = tiling.stages;
        line!(self, "__shared__ u64 arrivals[{stages}];");
        line!(self, "open_stages<{stages}>(arrivals);");
        let fetches = format!("if (at < end) {{ {fetches}}} end_of_tile_fetches(arrivals + stage);");
        line!(self, "const auto fetch_tile = [=](I at, int stage) {{ if (is_fetcher()) {{ {fetches} }} }};");
        line!(self, "const auto write_tile = [=](I at, int turn) {{ {writes}}};");
        line!(self, "#pragma unroll 1");
        line!(
            self,
            "for (int stage = 0; stage < {}; stage++) fetch_tile(start + stage * step, stage);",
            stages - 1
        );
        line!(self, "int stage = {};", stages - 1);
    }

    /// At the start of each tile. The room of the tile before is free for another, and its results can leave.
    pub fn advance_staging(&mut self) {
        let (axis, stages) = (self.tiling.loop_axis, self.tiling.stages);
        line!(self, "const int spent = stage;");
        line!(self, "stage = stage == {} ? 0 : stage + 1;", stages - 1);
        line!(self, "await_tile<{}>(arrivals + stage, unsigned(trip) / {stages});", stages - 2);
        line!(self, "fetch_tile(first{axis} + {} * step, spent);", stages - 1);
        line!(self, "if (trip > 0) write_tile(first{axis} - step, turn ^ 1);");
    }

    /// After the loop over tiles.
    pub fn close_staging(&mut self) {
        line!(self, "change_tiles();");
        line!(self, "write_tile(start + (trip - 1) * step, (trip - 1) & 1);");
        line!(self, "await_writes();");
    }

    /// The address in shared memory of the first of `pack`, in the present tile of the run `name`.
    pub fn staged_address(
        &mut self,
        name: &str,
        copy: &str,
        operand: &Operand,
        run: StagedOperand,
        slot: &ThreadSlot,
    ) -> String {
        let (tiling, stored) = (self.tiling, stored_type(operand.dtype));
        let steps = &self.steps(&operand.strides).names;
        let term = |axis: usize| {
            let split = tiling.splits[axis];
            format!(
                " + t{axis} * {} * {step} + {} * {step}",
                split.vector,
                split.position(slot[axis]),
                step = steps[axis]
            )
        };
        let lead = format!("lead<{}>({name}_run(first{}))", run.is_aligned, tiling.loop_axis);
        format!("({stored} *)({name}_room({copy}) + {lead}){}", run.axes.iter().map(term).collect::<String>())
    }
}
