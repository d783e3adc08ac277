//! A kernel that is ready to run.

use smallvec::SmallVec;

use super::hoist::hoist;
use super::isa::Level;
use super::plan::SweepPlan;
use super::schedule::Grain;
use super::scratch::{Purpose, Scratch, ScratchNeeds};
use crate::error::Result;
use crate::fuse::Kernel;

pub struct Program {
    /// Holds the error of a bad setting until it is run.
    plans: Result<Vec<SweepPlan>>,
    buffer_count: usize,
    /// Of the hoisted values, in scratch.
    offsets: Vec<usize>,
    bytes: usize,
}

impl Program {
    pub fn new(kernel: &Kernel) -> Self {
        Self::with(kernel, Level::chosen(), Grain::TUNED)
    }

    pub(super) fn with(kernel: &Kernel, level: Result<Level>, grain: Grain) -> Self {
        let stages = hoist(kernel, grain.hoist_from);
        let plans = level.map(|level| {
            stages.kernels.into_iter().map(|kernel| SweepPlan::new(kernel, level, grain)).collect()
        });
        Self { plans, buffer_count: kernel.buffer_count(), offsets: stages.offsets, bytes: stages.bytes }
    }

    #[cfg(test)]
    pub fn has_machine_code(&self) -> bool {
        self.plans.iter().flatten().any(SweepPlan::has_machine_code)
    }

    pub fn needs(&self) -> ScratchNeeds {
        ScratchNeeds::of_all(self.plans.iter().flatten().map(SweepPlan::needs))
            .with(Purpose::Hoisted, self.bytes)
    }

    /// Blocks until the kernel is done. This thread takes part.
    ///
    /// # Safety
    /// `buffers` and `scalars` hold all that the kernel names. Nothing else writes what it reads, or
    /// uses what it writes, meanwhile.
    pub unsafe fn run(&self, buffers: &[usize], scalars: &[u64]) -> Result<()> {
        let plans = self.plans.as_ref().map_err(Clone::clone)?;
        // SAFETY: the buffers hold all that the kernel names, nothing else writes them, and the scratch holds the
        // hoisted values.
        let run = |buffers: &[usize]| plans.iter().try_for_each(|plan| unsafe { plan.run(buffers, scalars) });
        if self.offsets.is_empty() {
            return run(buffers);
        }
        let mut scratch = Scratch::take(Purpose::Hoisted, self.bytes)?;
        let hoisted = self.offsets.iter().map(|offset| scratch.address() as usize + offset);
        run(&buffers[..self.buffer_count].iter().copied().chain(hoisted).collect::<SmallVec<[_; 16]>>())
    }
}
