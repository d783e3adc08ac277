//! Kernels that keep rows. The space is cut into blocks of whole rows that fit a core's cache, and each
//! block goes through all stages before the next is read.

use smallvec::SmallVec;

use super::isa::Level;
use super::pattern::{in_bytes, offset_at};
use super::pool;
use super::program::Program;
use super::schedule::{Grain, cover, product_over, steps_of};
use super::scratch::{LINE, Purpose, Scratch, ScratchNeeds};
use crate::error::Result;
use crate::fuse::{Instruction, Kernel, Operand, Output, Value};
use crate::graph::Primitive;
use crate::shape::{Axes, Dims};

/// A block leaves partial sums as long as a row, so it should have at least this many rows.
const MIN_SUMMED_ROWS: i64 = 16;
/// A value that takes this many steps is kept for later stages.
const COSTLY_STEPS: i64 = 8;

/// Where a block finds one of its buffers: in a buffer of the launch, or among the partial sums.
struct BlockBuffer {
    buffer: Option<usize>,
    first: isize,
    /// The bytes from one block to the next, along each axis.
    steps: Dims,
}

/// The stages for one shape of block.
struct BlockPrograms {
    programs: Vec<Program>,
    /// Of the temporaries, in scratch.
    offsets: Vec<usize>,
    bytes: usize,
}

pub struct RowProgram {
    grid: Dims,
    streams: Vec<BlockBuffer>,
    /// The scalars that follow the kernel's own: how far each `Index` moves from one block to the next.
    index_steps: Vec<Dims>,
    scalar_count: usize,
    /// For whole blocks, and for those at the end of this axis.
    whole: BlockPrograms,
    last: Option<(usize, BlockPrograms)>,
    /// Each combines the blocks' partial results, from this offset on, into this buffer.
    folds: Vec<(Program, usize, usize)>,
    partial_bytes: usize,
}

/// Whole rows, and then as much of the other axes as fits, from the innermost on.
fn choose_block(kernel: &Kernel, grain: Grain) -> Dims {
    let (shape, rows) = (&kernel.shape, kernel.row_axes());
    let others = Axes::all(shape.len()) - rows;
    let mut block = shape.replaced(others, 1);
    for axis in others.iter().rev() {
        let is_summed = kernel.outputs.iter().any(|output| kernel.reduced_axes(output).contains(axis));
        let is_inner = axis == shape.len() - 1;
        let least = if is_summed || is_inner { MIN_SUMMED_ROWS / product_over(&block, others) } else { 1 };
        let most = (grain.block_elements / block.count()).max(least).max(1);
        block[axis] = shape[axis].min(1 << most.ilog2());
        if block[axis] < shape[axis] {
            break;
        }
    }
    block
}

impl BlockPrograms {
    fn new(kernel: &Kernel, block: Dims, streams: &[BlockBuffer], level: Level, grain: Grain) -> Self {
        let kernel = Kernel { shape: block, ..kernel.clone() };
        // A value that a whole row shares is cheap whatever it takes.
        let is_costly = |number: usize| {
            let Value { instruction, varies, .. } = &kernel.values[number];
            steps_of(instruction) >= COSTLY_STEPS && product_over(&block, *varies) == block.count()
        };
        let stages = kernel.stages(streams.len(), is_costly);
        let (mut offsets, mut bytes) = (Vec::new(), 0);
        for size in &stages.temporaries {
            offsets.push(bytes);
            bytes += size.next_multiple_of(LINE);
        }
        // A stage finds in the cache what an earlier one has touched, and what all blocks share.
        let mut is_fresh: Vec<_> = streams
            .iter()
            .map(|own| own.buffer.is_some() && own.steps.iter().any(|&step| step != 0))
            .collect();
        let program = |stage: &Kernel| {
            let buffers =
                stage.operands().map(|operand| operand.buffer).filter(|&buffer| buffer < u64::BITS as usize);
            let fresh = buffers.filter(|&buffer| is_fresh.get_mut(buffer).is_some_and(std::mem::take));
            Program::with(stage, Ok(level), Grain { fresh: fresh.map(|buffer| 1 << buffer).sum(), ..grain })
        };
        let programs = stages.kernels.iter().map(program).collect();
        Self { programs, offsets, bytes }
    }
}

impl RowProgram {
    pub fn new(whole: &Kernel, level: Level, grain: Grain) -> Self {
        let (shape, block) = (whole.shape, choose_block(whole, grain));
        let grid = cover(&shape, &block);
        let block_steps = |strides: &Dims| {
            (0..shape.len())
                .map(|axis| if grid[axis] > 1 { strides[axis] * block[axis] } else { 0 })
                .collect()
        };
        let stream = |operand: &Operand| BlockBuffer {
            buffer: Some(operand.buffer),
            first: (operand.offset * operand.dtype.size() as i64) as isize,
            steps: in_bytes(&block_steps(&operand.strides), operand.dtype.size()),
        };
        // Each operand gets a buffer of its own, whose address moves from block to block.
        let mut streams: Vec<_> = whole.clone().operands_mut().map(|operand| stream(operand)).collect();
        let mut kernel = whole.clone();
        for (buffer, operand) in kernel.operands_mut().enumerate() {
            *operand = Operand { buffer, offset: 0, alignment: operand.dtype.size(), ..*operand };
        }
        let (mut folds, mut partial_bytes) = (Vec::new(), 0);
        for (output, original) in kernel.outputs.iter_mut().zip(&whole.outputs) {
            let split = whole.reduced_axes(original) & grid.axes_where(|blocks| blocks > 1);
            if !split.is_empty() {
                let (fold, strides) = fold_of(original, &shape, &grid, split);
                let dtype = output.to.dtype.compute_type().dtype();
                let steps = (0..shape.len())
                    .map(|axis| strides[axis] * if split.contains(axis) { 1 } else { block[axis] });
                streams[output.to.buffer] = BlockBuffer {
                    buffer: None,
                    first: partial_bytes as isize,
                    steps: in_bytes(&steps.collect(), dtype.size()),
                };
                output.to = Operand {
                    dtype,
                    strides: strides.replaced(split, 0),
                    alignment: dtype.size(),
                    ..output.to
                };
                folds.push((Program::with(&fold, Ok(level), grain), partial_bytes, original.to.buffer));
                partial_bytes += (fold.shape.count() as usize * dtype.size()).next_multiple_of(LINE);
            }
        }
        let scalars = whole.values.iter().filter_map(|value| match value.instruction {
            Instruction::Scalar(scalar) => Some(scalar + 1),
            _ => None,
        });
        let scalar_count = scalars.max().unwrap_or(0);
        let (kernel, indices) =
            with_moving_indices(kernel, scalar_count, grid.axes_where(|blocks| blocks > 1));

        let work = shape.count().saturating_mul(whole.values.len() as i64);
        let block_grain = if grid.count() == 1 { grain } else { grain.for_blocks(work, grid.count() as u64) };
        let stages = |block| BlockPrograms::new(&kernel, block, &streams, level, block_grain);
        let ragged = (0..shape.len()).find(|&axis| shape[axis] % block[axis] != 0);
        let last =
            ragged.map(|axis| (axis, stages(block.replaced(Axes::one(axis), shape[axis] % block[axis]))));
        let (whole, index_steps) = (stages(block), indices.iter().map(block_steps).collect());
        Self { grid, streams, index_steps, scalar_count, whole, last, folds, partial_bytes }
    }

    pub fn needs(&self) -> ScratchNeeds {
        let blocks = self.last.iter().map(|(_, last)| last).chain([&self.whole]).map(|stages| {
            ScratchNeeds::of_all(stages.programs.iter().map(Program::needs))
                .with(Purpose::Stages, stages.bytes)
        });
        let folds = self.folds.iter().map(|(fold, ..)| fold.needs());
        ScratchNeeds::of_all(blocks.chain(folds)).with(Purpose::Blocks, self.partial_bytes)
    }

    /// # Safety
    /// As for [`Program::run`].
    pub unsafe fn run(&self, buffers: &[usize], scalars: &[u64]) -> Result<()> {
        let mut partials = Scratch::take(Purpose::Blocks, self.partial_bytes)?;
        let (partials, numbering) = (partials.address(), self.grid.dense_strides());
        pool::for_each(self.grid.count() as usize, &|number| {
            let position: Dims = numbering
                .iter()
                .zip(self.grid.iter())
                .map(|(step, size)| number as i64 / step % size)
                .collect();
            let last = self.last.as_ref().filter(|&&(axis, _)| position[axis] == self.grid[axis] - 1);
            let stages = last.map_or(&self.whole, |(_, stages)| stages);
            let mut temporaries = Scratch::take(Purpose::Stages, stages.bytes)?;
            let address = |stream: &BlockBuffer| {
                let start = stream.buffer.map_or(partials, |buffer| buffers[buffer] as isize);
                (start + stream.first + offset_at(&stream.steps, &position)) as usize
            };
            let temporaries = stages.offsets.iter().map(|offset| temporaries.address() as usize + offset);
            let addresses: SmallVec<[_; 24]> = self.streams.iter().map(address).chain(temporaries).collect();
            let indices = self.index_steps.iter().map(|steps| offset_at(steps, &position) as u64);
            let scalars: SmallVec<[_; 16]> =
                scalars[..self.scalar_count].iter().copied().chain(indices).collect();
            // SAFETY: the addresses are this block's part of the caller's buffers, which no other block
            // writes, and scratch of the sizes that the stages and the partial sums asked for.
            stages.programs.iter().try_for_each(|program| unsafe { program.run(&addresses, &scalars) })
        })?;
        // SAFETY: every block has left its partial sums, and the output is the caller's.
        (self.folds.iter()).try_for_each(|(fold, start, to)| unsafe {
            fold.run(&[partials as usize + start, buffers[*to]], &[])
        })
    }
}

/// The kernel from the partial results of `output`, one for each block along `split`, to the output itself,
/// and the strides of those partial results.
fn fold_of(output: &Output, shape: &Dims, grid: &Dims, split: Axes) -> (Kernel, Dims) {
    let (to, kept) = (Operand { buffer: 1, ..output.to }, output.to.varies());
    let size = |axis: usize| {
        if split.contains(axis) {
            grid[axis]
        } else if kept.contains(axis) {
            shape[axis]
        } else {
            1
        }
    };
    let (sizes, compute_type): (Dims, _) = ((0..shape.len()).map(size).collect(), to.dtype.compute_type());
    let strides = sizes.dense_strides().replaced(Axes::all(shape.len()) - kept - split, 0);
    let from = Operand { buffer: 0, dtype: compute_type.dtype(), offset: 0, strides, alignment: 16 };
    let values = vec![Value { instruction: Instruction::Load(from), compute_type, varies: Axes::NONE }];
    (Kernel { shape: sizes, values, outputs: vec![Output { value: 0, to, ..*output }] }.tidied(), strides)
}

/// `kernel` with a scalar, from number `first` on, added to each `Index` that varies along the axes that are
/// `cut`, and the strides of those.
fn with_moving_indices(
    Kernel { shape, values: old, mut outputs }: Kernel,
    first: usize,
    cut: Axes,
) -> (Kernel, Vec<Dims>) {
    let (mut values, mut numbers, mut indices) = (Vec::new(), Vec::new(), Vec::new());
    for mut value in old {
        value.instruction.operands_mut().iter_mut().for_each(|operand| *operand = numbers[*operand]);
        if let Instruction::Index { strides, .. } = value.instruction
            && !(value.varies & cut).is_empty()
        {
            let sum = Instruction::Apply(Primitive::Add, [values.len(), values.len() + 1, 0]);
            values.push(Value {
                instruction: Instruction::Scalar(first + indices.len()),
                varies: Axes::NONE,
                ..value
            });
            values.push(value.clone());
            value.instruction = sum;
            indices.push(strides);
        }
        numbers.push(values.len());
        values.push(value);
    }
    outputs.iter_mut().for_each(|output| output.value = numbers[output.value]);
    (Kernel { shape, values, outputs }, indices)
}
