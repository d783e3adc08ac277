//! A reduction's partial results: each task fills a dense box of its own, and boxes that cover the
//! same outputs are combined in a fixed order.

use super::isa::Level;
use super::op::{BLOCK, Extent, StepFn};
use super::pattern::{Pattern, in_bytes, offset_at};
use super::reduce::Reducer;
use super::schedule::{Schedule, cover, product_over};
use super::scratch::LINE;
use super::{elementwise, movement};
use crate::dtype::ComputeType;
use crate::fuse::{Kernel, Operand, Output};
use crate::shape::{Axes, Dims};

/// Longer chains of additions to an f32 lose too much, so their partial results are f64.
pub const MAX_CHAIN: i64 = 256;

/// In bytes.
#[derive(Default)]
pub struct ScratchSizes {
    pub task: usize,
    pub kernel: usize,
}

pub struct Partials {
    pub reducer: Reducer,
    /// The compute type of the partial results.
    pub compute_type: ComputeType,
    pub reduced: Axes,
    /// Within a box, in bytes. Boxes at the edges keep these, and so have gaps.
    pub strides: Dims,
    /// The number of tasks that contribute to each output. With one, the task finishes its box at once.
    pub copies: usize,
    /// The number of boxes that cover the output.
    pub boxes: usize,
    /// Where the boxes start: in the task's scratch with one copy, else in the kernel's.
    start: usize,
    box_bytes: usize,
    to: Operand,
    clear: StepFn,
    scatter: StepFn,
}

impl Partials {
    /// None if each tile finishes its own part of the output.
    ///
    /// It takes its memory from the end of the task's or the kernel's scratch, whose sizes it adds to.
    pub fn new(
        kernel: &Kernel,
        output: &Output,
        schedule: &Schedule,
        level: Level,
        scratch: &mut ScratchSizes,
    ) -> Option<Self> {
        let reducer =
            Reducer { level, reduction: output.reduction?, compute_type: output.to.dtype.compute_type() };
        let reduced = kernel.reduced_axes(output);
        let chain = product_over(&cover(&schedule.task, &schedule.tile), reduced);
        if product_over(&schedule.tile, reduced) == product_over(&schedule.shape, reduced) {
            return None;
        }
        let compute_type = if chain > MAX_CHAIN { reducer.wide_type() } else { reducer.compute_type };
        let (extent, size) = (schedule.task.replaced(reduced, 1), compute_type.dtype().size());
        let strides = in_bytes(&extent.dense_strides().replaced(reduced, 0), size);
        let box_bytes = ((extent.count() as usize).max(BLOCK) * size).next_multiple_of(LINE);
        let (tasks, copies) =
            (schedule.grid.count() as usize, product_over(&schedule.grid, reduced) as usize);
        let (end, bytes) = if copies == 1 {
            (&mut scratch.task, box_bytes)
        } else {
            (&mut scratch.kernel, tasks * box_bytes)
        };
        let start = std::mem::replace(end, *end + bytes);
        let (clear, scatter) =
            (reducer.in_type(compute_type).clear(), movement::scatter(level, output.to.dtype.size()));
        Some(Self {
            reducer,
            compute_type,
            reduced,
            strides,
            copies,
            boxes: tasks / copies,
            start,
            box_bytes,
            to: output.to,
            clear,
            scatter,
        })
    }

    /// The address of the box of task `number`, which is set to the identity.
    ///
    /// # Safety
    /// The addresses are those of scratch of the sizes that `new` asked for.
    pub unsafe fn begin(&self, number: usize, task_scratch: isize, kernel_scratch: isize) -> isize {
        let address = if self.copies == 1 {
            task_scratch + self.start as isize
        } else {
            self.shared_box(number, kernel_scratch)
        };
        // SAFETY: the box is this task's alone.
        unsafe {
            (self.clear)(address, 0, 0, 0, &Extent::flat(self.box_bytes / self.compute_type.dtype().size()))
        };
        address
    }

    fn shared_box(&self, task: usize, kernel_scratch: isize) -> isize {
        kernel_scratch + (self.start + task * self.box_bytes) as isize
    }

    /// Combines all copies of box `number` into the output.
    ///
    /// # Safety
    /// All tasks are done, and the addresses are the launch's.
    pub unsafe fn finish_shared(
        &self,
        schedule: &Schedule,
        number: usize,
        kernel_scratch: isize,
        buffers: &[usize],
    ) {
        let steps = schedule.grid.dense_strides();
        let task_along = |axes: Axes, mut number: usize| {
            axes.iter().rev().fold(0, |task, axis| {
                let position = number % schedule.grid[axis] as usize;
                number /= schedule.grid[axis] as usize;
                task + position * steps[axis] as usize
            })
        };
        let first = task_along(self.to.varies(), number);
        let copy = |copy| self.shared_box(first + task_along(self.reduced, copy), kernel_scratch);
        let (origin, extent) = schedule.task_box(first);
        // SAFETY: all tasks are done, and the addresses are the launch's.
        unsafe { self.finish(copy, &origin, &extent, buffers) };
    }

    /// Writes the box of the task at `origin` to the output. `copy` gives the address of each copy.
    ///
    /// # Safety
    /// The copies are complete, and nothing else uses them or this part of the output.
    pub unsafe fn finish(
        &self,
        copy: impl Fn(usize) -> isize,
        origin: &Dims,
        extent: &Dims,
        buffers: &[usize],
    ) {
        let (size, extent) = (self.to.dtype.size(), extent.replaced(self.reduced, 1));
        let strides = in_bytes(&self.to.strides, size);
        let to = buffers[self.to.buffer] as isize + offset_at(&strides, origin);
        // SAFETY: the copies are complete, and nothing else uses them or this part of the output.
        unsafe {
            let used = Pattern::new(&extent, &self.strides);
            if !used.is_dense(self.compute_type.dtype().size()) {
                (0..self.copies).for_each(|number| self.close_gaps(copy(number), used));
            }
            if self.copies > 1 || self.compute_type.dtype() != self.to.dtype {
                self.combine_into_first(&copy, extent.count() as usize);
            }
            (self.scatter)(to, copy(0), 0, 0, &Extent::over(Pattern::new(&extent, &strides)));
        }
    }

    unsafe fn close_gaps(&self, address: isize, used: Pattern) {
        let size = self.compute_type.dtype().size();
        let (used, address) = (used.in_dense_rows(size), address as *mut u8);
        // SAFETY: rows only move towards the start of the box.
        used.rows(|index, offset| unsafe {
            address.add(index * size).copy_from(address.offset(offset), used.run(0).count * size)
        });
    }

    /// Leaves `count` elements of the output's type at the start of the first copy.
    unsafe fn combine_into_first(&self, copy: &impl Fn(usize) -> isize, count: usize) {
        const CHUNK: usize = 512;
        let (reducer, size) = (self.reducer.in_type(self.compute_type), self.to.dtype.size());
        let (wide, partial_size) = (reducer.wide_type(), self.compute_type.dtype().size());
        let mut buffers = [[0_u64; CHUNK]; 2];
        for start in (0..count).step_by(CHUNK) {
            let [mut result, mut spare] = buffers.each_mut().map(|buffer| buffer.as_mut_ptr() as isize);
            let len = CHUNK.min(count - start);
            let (merge, extent) =
                reducer.accumulate(Pattern::new(&[len as i64], &[wide.dtype().size() as i64]), wide, false);
            // SAFETY: the buffers hold a chunk of any type. The result is no wider than the partial
            // results, so it overwrites only chunks that have been read.
            unsafe {
                reducer.in_type(wide).clear()(result, 0, 0, 0, &extent);
                (0..self.copies).for_each(|number| {
                    merge(result, copy(number) + (start * partial_size) as isize, 0, 0, &extent)
                });
                let types = [wide.dtype(), self.reducer.compute_type.dtype(), self.to.dtype];
                for pair in types.windows(2).filter(|pair| pair[0] != pair[1]) {
                    elementwise::convert(reducer.level, pair[0], pair[1])(spare, result, 0, 0, &extent);
                    std::mem::swap(&mut result, &mut spare);
                }
                (copy(0) as *mut u8)
                    .add(start * size)
                    .copy_from_nonoverlapping(result as *const u8, len * size);
            }
        }
    }
}
