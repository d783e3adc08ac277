//! What an evaluation would run, as a plan and as text.

use std::fmt::Write;
use std::sync::Arc;

use super::run::Evaluation;
use super::{Context, Tensor};
use crate::device::heap;
use crate::error::{Error, Result};
use crate::fuse::{MemoryPlan, Plan};
use crate::graph::{Capture, GraphKey, Node};
use crate::kernel;
use crate::sync::pruning::push_pruning;

impl Context {
    /// `explain` tells of `note` while `node` is part of the graph.
    pub(super) fn note(&self, node: &Arc<Node>, note: Error) {
        push_pruning(&mut self.notes.lock(), (Arc::downgrade(node), note), |(node, _)| {
            node.strong_count() > 0
        });
    }

    /// The graph that [`Context::evaluate`] would run, and its plan.
    pub fn planned(&self, tensors: &[&Tensor]) -> Result<(Capture, GraphKey, Plan)> {
        let mut nodes = self.lazy_nodes(tensors)?;
        let expected = self.agenda.lock().expected.clone();
        nodes.extend(expected.iter().filter_map(|base| base.upgrade()?.lazy_node()));
        nodes.retain(|node| node.shape.count() > 0);
        let mut capture = Capture::default();
        let evaluator = self.evaluator.lock(self.stream().timeout())?;
        let agenda = self.agenda.lock();
        let readers =
            Evaluation::new(self, &agenda.assignments).capture(&mut capture, &Self::unreadable(nodes))?;
        let key = capture.key()?;
        drop((agenda, evaluator, readers));
        let plan = Plan::new(&key, &capture, self.device().gpu().is_some())?;
        Ok((capture, key, plan))
    }

    #[cfg(test)]
    pub fn plan(&self, tensors: &[&Tensor]) -> Result<Plan> {
        Ok(self.planned(tensors)?.2)
    }

    pub fn explain(&self, tensors: &[&Tensor]) -> Result<String> {
        let (capture, key, plan) = self.planned(tensors)?;
        let shared: usize = MemoryPlan::new(&key, &plan, &vec![0; plan.steps.len()]).segments.iter().sum();
        let mut text = format!(
            "{} step(s) on {}, whose intermediate values share {shared} bytes\n",
            plan.steps.len(),
            self.device()
        );
        let is_in_graph =
            |node: Arc<Node>| node.depth() > 0 && capture.nodes.iter().any(|own| Arc::ptr_eq(own, &node));
        let notes =
            self.notes.lock().clone().into_iter().filter(|(node, _)| node.upgrade().is_some_and(is_in_graph));
        for note in std::collections::BTreeSet::from_iter(notes.map(|(_, note)| note.to_string())) {
            let _ = writeln!(text, "{note}");
        }
        for (number, step) in (1..).zip(&plan.steps) {
            heap::check_room(text.len(), 4)?;
            let _ = writeln!(
                text,
                "step {number}: {}\n{}",
                step.work,
                kernel::cuda::describe(self.device(), &step.work)
            );
        }
        Ok(text)
    }
}
