//! Cuts an iteration space into tasks, which threads share out, and those into tiles.
//!
//! Only shapes and strides decide, never the number of threads, so sums do not depend on it.

use std::ops::RangeInclusive;

use smallvec::SmallVec;

use super::pattern::{Pattern, Run};
use super::scratch::{LINE, Scratch};
use crate::dtype::ComputeType;
use crate::fuse::{Instruction, Kernel, Operand};
use crate::graph::Class;
use crate::shape::{Axes, Dims, MAX_RANK};

/// Sizes that suit the caches. Tests shrink them, to reach every edge with small kernels.
#[derive(Clone, Copy, Debug)]
pub struct Grain {
    /// Of one value in one tile, so that a dozen fit the first-level cache.
    pub tile_bytes: i64,
    /// The least work that is worth another thread's while, in elements times steps.
    pub task_work: i64,
    /// A kernel that moves less than this is likely to find it in the cache.
    pub prefetch_from: u64,
    /// A kernel that moves this much would push its own results out of the cache.
    pub non_temporal_from: u64,
    /// The least work that pays for writing machine code.
    pub jit_from: i64,
    /// The least work that pays for a stage of its own. Unlike machine code, that may change the order of a sum.
    pub hoist_from: i64,
    /// Of a block of whole rows, so that a few of its arrays fit the second-level cache.
    pub block_elements: i64,
    /// How many such blocks a kernel runs on, and a bit for each buffer of which every block meets a new part.
    pub blocks: u64,
    pub fresh: u64,
}

impl Grain {
    pub const TUNED: Self = Self {
        tile_bytes: 2048,
        task_work: 1 << 18,
        prefetch_from: 1 << 20,
        non_temporal_from: 32 << 20,
        jit_from: 1 << 16,
        hoist_from: 1 << 18,
        block_elements: 1 << 15,
        blocks: 1,
        fresh: 0,
    };

    /// For one thread's pass over one of so many `blocks`, of a kernel with that much work in all.
    pub fn for_blocks(self, work: i64, blocks: u64) -> Self {
        let least = if work >= self.jit_from { 0 } else { i64::MAX };
        Self { task_work: i64::MAX / 4, jit_from: least, hoist_from: least, blocks, ..self }
    }

    /// The bytes of `operand` that all blocks together touch.
    pub fn footprint(&self, operand: &Operand, shape: &Dims) -> u64 {
        let is_fresh = self.fresh.checked_shr(operand.buffer as u32).is_some_and(|bits| bits & 1 == 1);
        operand.bytes(shape) * if is_fresh { self.blocks } else { 1 }
    }
}

/// The most tiles in a sweep, which bounds the rounding errors of sums held in registers.
pub const MAX_SWEEP: i64 = 64;

#[derive(Clone, Debug)]
pub struct Schedule {
    pub shape: Dims,
    /// A task's extent, a multiple of the tile's. At the far edges of the space, both are cut short.
    pub task: Dims,
    pub tile: Dims,
    /// The number of tasks along each axis.
    pub grid: Dims,
    /// Tiles follow each other along this axis, in sweeps. What does not vary along it is computed
    /// once for each sweep.
    pub sweep_axis: usize,
    /// The axes, at most two, whose last tile is cut short.
    pub ragged: Axes,
}

pub fn div_ceil(a: i64, b: i64) -> i64 {
    (a + b - 1) / b
}

/// How many boxes of `extent` cover `shape`, along each axis.
pub fn cover(shape: &Dims, extent: &Dims) -> Dims {
    shape.iter().zip(extent.iter()).map(|(&size, &extent)| div_ceil(size, extent)).collect()
}

pub fn product_over(sizes: &Dims, axes: Axes) -> i64 {
    axes.iter().map(|axis| sizes[axis]).product()
}

/// A shorter row does not pay for the steps on its totals, and the values of a longer one outgrow the cache.
const TILE_ROWS: RangeInclusive<i64> = 256..=16384;

/// Whether a plain program can run `kernel`: it keeps no rows, or each of its rows makes a good tile.
pub fn fits_tiles(kernel: &Kernel) -> bool {
    let (rows, rank) = (kernel.row_axes(), kernel.shape.len());
    let are_innermost =
        rows.iter().next().is_some_and(|first| first > 0 && rows == Axes::all(rank) - Axes::all(first));
    rows.is_empty() || are_innermost && TILE_ROWS.contains(&product_over(&kernel.shape, rows))
}

impl Schedule {
    pub fn new(kernel: &Kernel, grain: Grain) -> Self {
        let (shape, rows) = (kernel.shape, kernel.row_axes());
        let tile = if rows.is_empty() {
            choose_tile(kernel, grain)
        } else {
            shape.replaced(Axes::all(shape.len()) - rows, 1)
        };
        let task = choose_task(kernel, &tile, grain);
        let tiles = cover(&task, &tile);
        let axes = 0..shape.len();
        let sweep_axis = axes
            .clone()
            .max_by_key(|&axis| (!rows.contains(axis), tiles[axis].min(4)))
            .expect("a space has an axis");
        let ragged = axes.filter(|&axis| shape[axis] % tile[axis] != 0).collect();
        Self { shape, task, tile, grid: cover(&shape, &task), sweep_axis, ragged }
    }

    /// Whether all rows of all tiles start on a cache line, in a buffer that does. All three are in bytes.
    pub fn keeps_to_lines(&self, first: i64, strides: &Dims, size: usize) -> bool {
        let (mut row, mut starts) = (size as i64, first);
        for axis in memory_order(strides) {
            let is_in_row = strides[axis] == row;
            if is_in_row {
                row *= self.tile[axis];
            }
            let is_cut = self.tile[axis] < self.shape[axis];
            starts |= if is_in_row { if is_cut { row } else { 0 } } else { strides[axis] };
        }
        starts % LINE as i64 == 0
    }

    /// The number of tile shapes.
    pub fn variants(&self) -> usize {
        1 << self.ragged.iter().count()
    }

    /// The shape of the tiles that are cut short along the ragged axes whose bits `variant` has.
    pub fn tile_of(&self, variant: usize) -> Dims {
        let mut tile = self.tile;
        for (_, axis) in self.ragged.iter().enumerate().filter(|(bit, _)| variant >> bit & 1 == 1) {
            tile[axis] = self.shape[axis] % tile[axis];
        }
        tile
    }

    /// The variant of the tile at `position` in a task of `extent`.
    #[inline]
    pub fn variant_at(&self, position: &Dims, extent: &Dims) -> usize {
        let is_short = |axis: usize| extent[axis] - position[axis] < self.tile[axis];
        self.ragged.iter().rev().fold(0, |variant, axis| variant * 2 + usize::from(is_short(axis)))
    }

    /// The first index and the extent of task `number`.
    pub fn task_box(&self, mut number: usize) -> (Dims, Dims) {
        let (mut origin, mut extent) = (Dims::filled(self.shape.len(), 0), self.task);
        for axis in (0..self.shape.len()).rev().filter(|&axis| self.grid[axis] > 1) {
            origin[axis] = number as i64 % self.grid[axis] * self.task[axis];
            extent[axis] = extent[axis].min(self.shape[axis] - origin[axis]);
            number /= self.grid[axis] as usize;
        }
        (origin, extent)
    }

    /// Moves `position` past a sweep of `tiles`, in a task of `extent`. Returns false at its end.
    #[inline]
    pub fn advance(&self, position: &mut Dims, tiles: i64, extent: &Dims) -> bool {
        let others = (0..self.shape.len()).rev().filter(|&axis| axis != self.sweep_axis);
        for (axis, tiles) in std::iter::once((self.sweep_axis, tiles)).chain(others.map(|axis| (axis, 1))) {
            position[axis] += tiles * self.tile[axis];
            if position[axis] < extent[axis] {
                return true;
            }
            position[axis] = 0;
        }
        false
    }
}

/// The axes along which `operand` moves, from its shortest stride to its longest.
pub fn memory_order(strides: &Dims) -> SmallVec<[usize; MAX_RANK]> {
    let mut axes: SmallVec<[usize; MAX_RANK]> =
        strides.axes_where(|stride| stride != 0).iter().rev().collect();
    axes.sort_by_key(|&axis| strides[axis].abs());
    axes
}

/// A box of `extent`, in the order in which memory holds it.
pub fn as_stored(extent: &Dims, strides: &Dims) -> Pattern {
    memory_order(strides)
        .into_iter()
        .map(|axis| Run { count: extent[axis] as usize, stride: strides[axis] as isize })
        .collect()
}

/// The operands that tiles read and write, which leaves out reductions.
fn streams(kernel: &Kernel) -> impl Iterator<Item = &Operand> {
    kernel
        .loads()
        .chain(kernel.outputs.iter().filter(|output| output.reduction.is_none()).map(|output| &output.to))
}

/// Whole inner axes, then part of one more. If that would use only slivers of an operand's cache
/// lines, the tile first grows along that operand's own inner axes.
fn choose_tile(kernel: &Kernel, grain: Grain) -> Dims {
    let shape = &kernel.shape;
    let is_wide =
        kernel.values.iter().any(|value| value.compute_type != ComputeType::F32 && !value.varies.is_empty());
    let budget = grain.tile_bytes / if is_wide { 8 } else { 4 };
    let inner_first = || (0..shape.len()).rev();
    let natural = grown(Dims::filled(shape.len(), 1), shape, inner_first(), budget);

    // Such a tile outgrows the first-level cache, but memory serves its longer rows faster.
    let side = (budget * 8).isqrt();
    let is_crossed = |operand: &&Operand| {
        let touched = product_over(&natural, operand.varies());
        let order = memory_order(&operand.strides);
        let unbroken =
            order.iter().position(|&axis| natural[axis] < shape[axis]).map_or(order.len(), |last| last + 1);
        let run: i64 = order[..unbroken].iter().map(|&axis| natural[axis]).product();
        run < side / 4 && touched > run * side / 4 && operand.bytes(shape) as i64 > 16 * grain.tile_bytes
    };
    let Some(crossed) = streams(kernel).filter(is_crossed).max_by_key(|operand| operand.bytes(shape)) else {
        return natural;
    };
    let across = grown(Dims::filled(shape.len(), 1), shape, memory_order(&crossed.strides).into_iter(), side);
    grown(across, shape, inner_first(), budget * 8)
}

/// Grows `tile` along `axes` in turn to about `budget` elements. At most one axis is left in part.
fn grown(mut tile: Dims, shape: &Dims, axes: impl Iterator<Item = usize>, budget: i64) -> Dims {
    for axis in axes {
        let (size, rest) = (shape[axis], tile.count() / tile[axis]);
        if size * rest <= budget * 3 / 2 {
            tile[axis] = size;
            continue;
        }
        // Equal parts, each of whole vectors where that is possible.
        let most = (budget / rest).max(1);
        let vectors = [5, 4].map(|lanes_log2: u32| 1 << lanes_log2.saturating_sub(rest.trailing_zeros()));
        let unit = vectors.into_iter().find(|&unit| unit <= most).unwrap_or(1);
        let even = div_ceil(size, div_ceil(size, most / unit * unit));
        tile[axis] = tile[axis].max(div_ceil(even, unit) * unit).min(size);
        break;
    }
    tile
}

/// About how many simple steps it takes.
pub fn steps_of(instruction: &Instruction) -> i64 {
    match instruction {
        Instruction::Scalar(_) => 0,
        Instruction::Apply(primitive, _) if primitive.class() == Class::Float => 8,
        _ => 1,
    }
}

pub fn steps_per_element(kernel: &Kernel) -> i64 {
    kernel.values.iter().map(|value| steps_of(&value.instruction)).sum::<i64>() + kernel.outputs.len() as i64
}

/// Halves the task along the cheapest axis, again and again, while that is worth its price.
fn choose_task(kernel: &Kernel, tile: &Dims, grain: Grain) -> Dims {
    let (shape, steps) = (&kernel.shape, steps_per_element(kernel));
    let mut task = *shape;
    let is_worth_splitting = |task: &Dims| task.count().saturating_mul(steps) >= 2 * grain.task_work;
    if !is_worth_splitting(&task) {
        return task;
    }
    let mut cost = traffic(kernel, &task).expect("one task shares no partial results");
    let whole = cost.max(shape.count() as f64 * steps as f64 / 2.0);
    while is_worth_splitting(&task) {
        // The first splits bring in threads, the next even out their load, and the rest only
        // keep partial results in the cache.
        let tolerance = match cover(shape, &task).count() {
            ..8 => 0.5,
            8..128 => 0.01,
            _ if task.count() > grain.task_work => 0.001,
            _ => break,
        };
        let halved = (0..shape.len()).filter(|&axis| task[axis] > tile[axis]).filter_map(|axis| {
            let mut half = task;
            half[axis] = div_ceil(task[axis], 2 * tile[axis]) * tile[axis];
            Some((traffic(kernel, &half)?, half))
        });
        match halved.min_by(|a, b| a.0.total_cmp(&b.0)) {
            Some(best) if best.0 - cost <= tolerance * whole => (cost, task) = best,
            _ => break,
        }
    }
    task
}

/// An estimate of the bytes moved with tasks of this extent, unless their partial results take too much memory.
fn traffic(kernel: &Kernel, task: &Dims) -> Option<f64> {
    /// What it costs to jump to another place in memory.
    const JUMP: f64 = 256.0;
    let (shape, grid) = (&kernel.shape, cover(&kernel.shape, task));
    let repeats = |operand: &Operand| (grid.count() / product_over(&grid, operand.varies())) as f64;
    let stream = |operand: &Operand| {
        let mut run = operand.dtype.size() as f64;
        for axis in memory_order(&operand.strides) {
            run *= task[axis] as f64;
            if task[axis] < shape[axis] {
                break;
            }
        }
        operand.bytes(shape) as f64 * repeats(operand) * (1.0 + JUMP / run)
    };
    let shared =
        kernel.outputs.iter().filter(|output| output.reduction.is_some() && repeats(&output.to) > 1.0);
    let partials: f64 = shared
        .map(|output| grid.count() as f64 * (product_over(task, output.to.varies()) + 32) as f64 * 8.0)
        .sum();
    (partials <= Scratch::MAX_KEPT as f64 / 2.0)
        .then(|| streams(kernel).map(stream).sum::<f64>() + 2.0 * partials)
}
