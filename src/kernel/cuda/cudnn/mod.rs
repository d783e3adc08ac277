//! cuDNN, found at run time. Its back end takes a graph of small ops, and picks an engine that runs it whole.

mod attention;
mod convolution;
mod descriptor;
mod graph;
mod library;
mod plan;

use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;

pub use library::version;
pub use plan::ExecutionPlan;

use super::module::side_by_side;
use crate::device::cuda::Gpu;
use crate::error::{Result, Status};
use crate::fuse::{Cache, Convolution, Work};
use crate::graph::Attention;

/// The most host memory that making a plan takes, for which cuDNN loads its engines and cuBLAS, and runs NVRTC.
pub(super) const PLAN_BYTES: usize = 2 << 30;

type CachedPlan = Arc<Mutex<Option<Result<Arc<ExecutionPlan>>>>>;

/// Each work is built once, also where cuDNN declines it, since that takes up to a second.
fn slot(gpu: &Gpu, work: Work) -> CachedPlan {
    static PLANS: LazyLock<Mutex<Cache<(usize, Work), CachedPlan>>> =
        LazyLock::new(|| Mutex::new(Cache::new(256)));
    let (key, mut plans) = ((gpu.index, work), PLANS.lock());
    plans.get(&key, 1).unwrap_or_else(|| {
        let slot = CachedPlan::default();
        plans.insert(key, Arc::clone(&slot), 1);
        slot
    })
}

/// Fails for lack of memory, which says nothing of the work and so is no reason to do it another way. Any other
/// failure stays inside.
pub fn accepted_or_declined<T>(outcome: Result<T>) -> Result<Result<T>> {
    match outcome {
        Err(cause) if cause.status() == Status::OutOfMemory => Err(cause),
        outcome => Ok(outcome),
    }
}

fn cached(
    gpu: &Gpu,
    work: Work,
    build: impl FnOnce() -> Result<ExecutionPlan>,
) -> Result<Arc<ExecutionPlan>> {
    let slot = slot(gpu, work);
    let mut slot = slot.lock();
    if let Some(known) = &*slot {
        return known.clone();
    }
    slot.insert(accepted_or_declined(build().map(Arc::new))?).clone()
}

/// [`attention`], and the first time also the plan that will be wanted `next`, side by side.
pub fn attention_before(
    gpu: &'static Gpu,
    first: &Arc<Attention>,
    next: impl FnOnce() -> Option<Arc<Attention>>,
) -> Result<Arc<ExecutionPlan>> {
    if let Some(known) = &*slot(gpu, Work::Attention(Arc::clone(first))).lock() {
        return known.clone();
    }
    let both = [Arc::clone(first)]
        .into_iter()
        .chain(attention::check_support(gpu, first).ok().and_then(|()| next()));
    side_by_side(&Vec::from_iter(both), |each| Ok(attention(gpu, each)))?.remove(0)
}

/// Its plan, or why cuDNN does not take it.
pub fn attention(gpu: &'static Gpu, attention: &Arc<Attention>) -> Result<Arc<ExecutionPlan>> {
    cached(gpu, Work::Attention(Arc::clone(attention)), || attention::plan(gpu, attention))
}

/// Its plan, or why cuDNN does not take it.
pub fn convolution(gpu: &'static Gpu, sizes: &Convolution) -> Result<Arc<ExecutionPlan>> {
    cached(gpu, Work::Convolution(Box::new(sizes.clone())), || {
        convolution::plan(gpu, sizes)
            .inspect_err(|cause| log::info!("cuDNN does not take a convolution: {cause}"))
    })
}
