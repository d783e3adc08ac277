//! The launches and source of each kind of step.

use super::entry::{Argument, EntryPoint, Generated};
use super::fold::Folds;
use super::tiling::Tiling;
use super::{Chip, indexing, row_search, search, source};
use crate::fuse::{Kernel, Work};

impl Generated {
    /// Adds a kernel's launch, and the one that folds its partial results.
    pub fn with_tiled(mut self, kernel: &Kernel, tiling: &Tiling) -> Self {
        let mut folds = Folds::new(&mut self);
        let entry = source::entry(kernel, tiling, &mut folds).finished();
        let folds = folds.finish();
        self.entries.extend([entry].into_iter().chain(folds));
        self
    }
}

/// For rows that do not fit the chip: a pass over memory for each stage.
pub fn in_stages(kernel: &Kernel, chip: Chip) -> Generated {
    let (buffers, mut generated) = (kernel.buffer_count(), Generated::default());
    let stages = kernel.stages(buffers, |_| false);
    let starts: Vec<_> = stages.temporaries.iter().map(|&bytes| generated.take_scratch(bytes)).collect();
    for stage in &stages.kernels {
        generated = generated.with_tiled(stage, &search::choose(stage, chip));
    }
    for argument in generated.entries.iter_mut().flat_map(|entry| &mut entry.arguments) {
        if let Argument::Buffer(buffer, bytes) = *argument
            && let Some(temporary) = buffer.checked_sub(buffers)
        {
            *argument = Argument::Scratch(starts[temporary] + bytes);
        }
    }
    generated
}

/// All get one tiling, so that they have the same code.
fn batch(kernels: &[Kernel], chip: Chip) -> Generated {
    let largest = kernels.iter().max_by_key(|kernel| kernel.shape[0]).expect("a batch has members");
    let mut all = largest.clone();
    // Together they fill the GPU, so their blocks can be larger. A longer sum would get another launch.
    if all.outputs.iter().all(|output| output.reduction.is_none()) {
        all.shape[0] *= kernels.iter().map(|kernel| kernel.shape[0]).sum::<i64>() / largest.shape[0];
    }
    let (common, mut generated) =
        (Tiling { is_batched: true, ..search::choose(&all, chip) }, Generated::default());
    let mut folds = Folds::new(&mut generated);
    let entry = |kernel: &Kernel| {
        let mut tiling = common;
        if kernel.shape[0] % tiling.splits[0].vector != 0 {
            tiling.splits[0].vector = 1;
        }
        source::entry(kernel, &tiling, &mut folds)
    };
    let launches = EntryPoint::batched(kernels.iter().map(entry).collect());
    generated.entries = launches.into_iter().chain(folds.finish()).collect();
    generated
}

/// `None` for work that is not a kernel of ours.
pub fn generate(work: &Work, chip: Chip) -> Option<Generated> {
    Some(match work {
        Work::Kernel(kernel) if kernel.row_axes().is_empty() => {
            Generated::default().with_tiled(kernel, &search::choose(kernel, chip))
        }
        Work::Kernel(kernel) => match row_search::RowSearch::new(kernel, kernel.row_axes(), chip).best() {
            Some(tiling) => Generated::default().with_tiled(kernel, &tiling),
            None => in_stages(kernel, chip),
        },
        Work::Batch(kernels) => batch(kernels, chip),
        Work::Scan(scan) => indexing::scan(scan),
        Work::Sort(sort) => indexing::sort(sort),
        Work::Scatter(scatter) => indexing::scatter(scatter),
        Work::Output { .. } => Generated::default(),
        Work::Matmul(_) | Work::Convolution(_) | Work::Attention(_) => return None,
    })
}
