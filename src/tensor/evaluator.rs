//! A device's plans, compiled and ready to run.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::run::Segments;
use crate::device::Device;
use crate::diagnostics::profile;
use crate::error::{Result, error};
use crate::fuse::{Cache, MemoryPlan, Plan, PlanBuffer};
use crate::graph::Capture;
use crate::kernel::{Arguments, Sequence};

/// In graph nodes. With their kernels, that is some tens of megabytes.
const PLAN_CACHE_CAPACITY: usize = 1 << 14;

pub(super) struct Executable {
    pub plan: Plan,
    pub memory: MemoryPlan,
    pub sequence: Sequence,
    #[cfg(test)]
    key: crate::graph::GraphKey,
}

impl Executable {
    /// Fills `arguments` from the nodes' `addresses` and `scalars`, and the address of each root's `destination`.
    pub fn bind(
        &self,
        arguments: &mut Arguments,
        segments: &Segments,
        addresses: &[usize],
        scalars: &[u64],
        destination: impl Fn(usize) -> usize,
    ) {
        arguments.clear();
        for (step, &scratch) in self.plan.steps.iter().zip(&self.memory.scratch) {
            let buffers = step.reads.iter().chain(&step.writes).map(|&buffer| match buffer {
                PlanBuffer::Node(node) => addresses[node],
                PlanBuffer::Destination(root) => destination(root),
            });
            arguments.push(
                buffers,
                segments.address(scratch),
                step.scalars.iter().map(|&node| scalars[node]),
            );
        }
    }
}

/// By the words of their captures.
pub(super) struct Plans(Cache<Box<[u64]>, Arc<Executable>>);

/// All but the plans only keeps its memory from one evaluation to the next.
pub(super) struct EvaluatorState {
    pub plans: Plans,
    pub capture: Capture,
    pub addresses: Vec<usize>,
    pub arguments: Arguments,
}

/// A device's plans. Its lock also keeps nodes from changing under an evaluation.
pub(super) struct Evaluator(Mutex<EvaluatorState>);

impl Evaluator {
    pub fn of(device: &'static Device) -> &'static Self {
        static ENGINES: Mutex<Vec<(&'static Device, &'static Evaluator)>> = Mutex::new(Vec::new());
        let mut engines = ENGINES.lock();
        engines.iter().find(|(owner, _)| *owner == device).map(|&(_, evaluator)| evaluator).unwrap_or_else(
            || {
                let state = EvaluatorState {
                    plans: Plans(Cache::new(PLAN_CACHE_CAPACITY)),
                    capture: Capture::default(),
                    addresses: Vec::new(),
                    arguments: Arguments::default(),
                };
                let evaluator = &*Box::leak(Box::new(Self(Mutex::new(state))));
                engines.push((device, evaluator));
                evaluator
            },
        )
    }

    pub fn lock(&self, timeout: Duration) -> Result<MutexGuard<'_, EvaluatorState>> {
        let stuck = || {
            error!(
                Timeout,
                "timed out waiting for another evaluation on this device; does a callback call the library?"
            )
        };
        self.0.try_lock_for(timeout).ok_or_else(stuck)
    }
}

impl Plans {
    pub fn executable(&mut self, capture: &Capture, device: &'static Device) -> Result<Arc<Executable>> {
        let (words, weight) = (capture.words(), capture.nodes.len());
        if let Some(known) = self.0.get(words, weight) {
            #[cfg(test)]
            assert_eq!(known.key, capture.key()?, "equal words mean equal keys");
            return Ok(known);
        }
        let _range = profile::range(c"gpurdma plan and compile");
        let key = capture.key()?;
        let plan = Plan::new(&key, capture, device.gpu().is_some())?;
        device.counters.plans.add(1);
        let works: Vec<_> = plan.steps.iter().map(|step| &step.work).collect();
        works.iter().for_each(|work| log::debug!("planned {work}"));
        let sequence = Sequence::new(device, &works)?;
        let memory = MemoryPlan::new(&key, &plan, &sequence.scratch_bytes());
        let made = Arc::new(Executable {
            plan,
            memory,
            sequence,
            #[cfg(test)]
            key,
        });
        self.0.insert(words.into(), Arc::clone(&made), weight);
        Ok(made)
    }
}
