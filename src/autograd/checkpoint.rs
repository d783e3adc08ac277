//! Activation checkpoints: the steps since the last one are made to read values that are computed again.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::tape::{History, Rule, Step};
use super::{Tape, Var};
use crate::device::heap;
use crate::error::Result;
use crate::graph::Recomputed;

/// The steps from the latest checkpoint behind `end` up to it.
fn segment(end: Option<Arc<Tape>>) -> Result<Vec<(Arc<Tape>, Step)>> {
    let (mut frontier, mut steps) = (BTreeSet::from_iter(end), Vec::new());
    while let Some(tape) = frontier.pop_last() {
        let step = if let History::Step(step) = &*tape.history.lock() { Step::clone(step) } else { continue };
        if matches!(step.rule, Rule::Checkpoint) {
            break;
        }
        heap::check_room(step.parents.len(), 128)?;
        frontier.extend(step.parents.iter().flatten().cloned());
        steps.push((tape, step));
        heap::check_growth(steps.len(), 1 << 10)?;
    }
    Ok(steps)
}

impl Var {
    /// The same value. Backward keeps it, and computes again what lies between it and the checkpoint before.
    pub fn checkpoint(&self) -> Result<Self> {
        let mut steps = segment(self.tape.clone())?;
        let twins =
            Recomputed::up_to(steps.iter_mut().flat_map(|(_, step)| step.nodes_mut()).map(|node| &*node))?;
        for (tape, mut step) in steps {
            step.nodes_mut().for_each(|node| *node = twins.of(node));
            let earlier = match &mut *tape.history.lock() {
                History::Step(earlier) => Some(std::mem::replace(earlier, Arc::new(step))),
                _ => None,
            };
            drop(earlier);
        }
        Ok(Self::made(self.node.checkpoint(), Rule::Checkpoint, &[self]))
    }
}
