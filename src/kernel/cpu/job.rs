//! A step of a plan that is ready to run on the CPU.

use super::isa::Level;
use super::program::Program;
use super::rows::RowProgram;
use super::schedule::{Grain, fits_tiles, steps_per_element};
use super::scratch::ScratchNeeds;
use super::{convolution, indexing, matmul, pool};
use crate::error::Result;
use crate::fuse::{Kernel, KeyLines, Scatter, Sort, Work};

enum Prepared {
    /// Independent of each other.
    Kernels(Vec<Program>),
    /// Holds the error of a bad setting until it is run.
    Rows(Result<Box<RowProgram>>),
    /// With how many rows it sorts at once.
    Sort(Sort, usize),
    /// With how many lines it stores at once.
    UnsortedScatter(Scatter, KeyLines, usize),
    Call(Work),
}

pub struct Job {
    prepared: Prepared,
    /// About how many simple operations it takes, with those that fit into its wait for memory.
    pub cost: i64,
    pub needs: ScratchNeeds,
}

fn cost(work: &Work) -> i64 {
    const PER_BYTE: i64 = 8;
    let of_kernel = |kernel: &Kernel| {
        let bytes: i64 = kernel.operands().map(|operand| operand.bytes(&kernel.shape) as i64).sum();
        kernel.shape.count().saturating_mul(steps_per_element(kernel)).saturating_add(PER_BYTE * bytes)
    };
    match work {
        Work::Kernel(kernel) => of_kernel(kernel),
        Work::Batch(kernels) => kernels.iter().map(of_kernel).fold(0, i64::saturating_add),
        Work::Matmul(product) => {
            (product.batch.count() * product.m * product.n).saturating_mul(2 * product.k)
        }
        Work::Convolution(sizes) => (sizes.output.iter().chain(&sizes.weight))
            .fold(sizes.batch * sizes.groups, |cost, &size| cost.saturating_mul(size))
            .saturating_mul(2 * sizes.channels * sizes.filters),
        Work::Scan(scan) => (scan.outer * scan.length * scan.inner).saturating_mul(256),
        Work::Sort(sort) => (sort.rows * sort.length).saturating_mul(8192),
        Work::Scatter(scatter) => (scatter.count * (scatter.width + 16)).saturating_mul(64),
        Work::Attention(_) | Work::Output { .. } => 0,
    }
}

impl Job {
    pub fn new(work: &Work) -> Self {
        let prepared = match work {
            Work::Kernel(kernel) if fits_tiles(kernel) => Prepared::Kernels(vec![Program::new(kernel)]),
            Work::Kernel(kernel) => Prepared::Rows(
                Level::chosen().map(|level| Box::new(RowProgram::new(kernel, level, Grain::TUNED))),
            ),
            Work::Batch(kernels) => Prepared::Kernels(kernels.iter().map(Program::new).collect()),
            Work::Sort(sort) => {
                Prepared::Sort(*sort, indexing::lines_at_once(sort.rows, sort.rows * sort.length))
            }
            &Work::Scatter(scatter @ Scatter { unsorted: Some(lines), count, .. }) => {
                Prepared::UnsortedScatter(scatter, lines, indexing::lines_at_once(lines.count, count))
            }
            call => Prepared::Call(call.clone()),
        };
        let needs = match &prepared {
            Prepared::Kernels(programs) => ScratchNeeds::of_all(programs.iter().map(Program::needs)),
            Prepared::Rows(Ok(program)) => program.needs(),
            Prepared::Call(Work::Matmul(product)) => matmul::needs(product),
            Prepared::Call(Work::Convolution(sizes)) => convolution::needs(sizes),
            _ => ScratchNeeds::default(),
        };
        Self { prepared, cost: cost(work), needs }
    }

    /// What is as large as an operand comes from the plan, which fails for lack of it before anything runs.
    pub fn scratch_bytes(&self) -> usize {
        match &self.prepared {
            Prepared::Sort(sort, at_once) => at_once * indexing::room_for_a_row(sort),
            Prepared::UnsortedScatter(scatter, lines, at_once) => {
                at_once * indexing::room_for_sums(scatter, *lines)
            }
            _ => 0,
        }
    }

    /// Blocks until it is done. This thread takes part.
    ///
    /// # Safety
    /// The addresses cover all that the work touches, and nothing else writes what it reads, or uses what it writes.
    pub unsafe fn run(&self, buffers: &[usize], scratch: usize, scalars: &[u64]) -> Result<()> {
        fn all<const N: usize>(buffers: &[usize]) -> [usize; N] {
            buffers.try_into().expect("a call has its buffers")
        }
        /// Less than this is over before other threads have woken up.
        const SHARED_FROM: i64 = 8 * Grain::TUNED.task_work;
        #[cfg(test)]
        ScratchNeeds::forget_taken();
        // SAFETY: each of these asks for that promise and no other.
        let outcome = unsafe {
            match &self.prepared {
                Prepared::Kernels(programs) if programs.len() == 1 || self.cost < SHARED_FROM => {
                    programs.iter().try_for_each(|program| program.run(buffers, scalars))
                }
                Prepared::Kernels(programs) => {
                    pool::for_each(programs.len(), &|at| programs[at].run(buffers, scalars))
                }
                Prepared::Rows(program) => program.as_ref().map_err(Clone::clone)?.run(buffers, scalars),
                Prepared::Call(Work::Matmul(product)) => matmul::matmul(product, all(buffers)),
                Prepared::Call(Work::Convolution(sizes)) => convolution::convolution(sizes, all(buffers)),
                Prepared::Call(Work::Scan(scan)) => indexing::scan(scan, all(buffers)),
                Prepared::Sort(sort, at_once) => indexing::sort(sort, *at_once, all(buffers), scratch),
                Prepared::Call(Work::Scatter(scatter)) => indexing::scatter(scatter, all(buffers)),
                Prepared::UnsortedScatter(scatter, lines, at_once) => {
                    indexing::scatter_unsorted(scatter, (*lines, *at_once), all(buffers), scratch)
                }
                Prepared::Call(work) => unreachable!("{work} is never launched"),
            }
        };
        #[cfg(test)]
        self.needs.check_taken();
        outcome
    }
}
