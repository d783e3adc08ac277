//! Finds the unevaluated values that histories keep for backward, and that no tensor may stand for.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use super::Tape;
use super::tape::{History, Rule};
use crate::device::heap;
use crate::error::Result;
use crate::graph::Node;
use crate::sync::pruning::{prune_now, push_weak};

/// Some histories on one device. A step that keeps nothing of interest is looked at only once.
#[derive(Default)]
pub struct KeptValues {
    tapes: Vec<Weak<Tape>>,
    /// Steps with lower numbers have been looked at.
    first_unseen: u64,
}

impl KeptValues {
    /// It stands for all that lies behind it too.
    #[inline]
    pub fn add(&mut self, tape: &Arc<Tape>) {
        push_weak(&mut self.tapes, tape);
    }

    pub fn prune(&mut self) {
        prune_now(&mut self.tapes);
    }

    pub fn merge(&mut self, mut other: Self) {
        self.tapes.append(&mut other.tapes);
        self.first_unseen = self.first_unseen.max(other.first_unseen);
    }

    /// The values that are `wanted`, once for each time that a step holds one. A step that has none is
    /// forgotten.
    pub fn find(&mut self, is_wanted: impl Fn(&Node) -> bool) -> Result<Vec<Arc<Node>>> {
        heap::check_room(self.tapes.len(), 128)?;
        let numbered = |tape: Arc<Tape>| (tape.number, tape);
        let mut frontier =
            BTreeMap::from_iter(self.tapes.drain(..).filter_map(|tape| tape.upgrade()).map(numbered));
        // After a failure, the next look starts afresh from the newer steps.
        let (mut found, first_unseen) = (Vec::new(), std::mem::take(&mut self.first_unseen));
        let newest = frontier.last_key_value().map_or(0, |(number, _)| number + 1);
        while let Some((_, tape)) = frontier.pop_last() {
            let step =
                if let History::Step(step) = &*tape.history.lock() { Arc::clone(step) } else { continue };
            // What lies behind it is on another device.
            if matches!(&step.rule, Rule::Custom(rule) if rule.evaluator().is_some()) {
                continue;
            }
            heap::check_room(step.parents.len(), 128)?;
            let unseen = step.parents.iter().flatten().filter(|parent| parent.number >= first_unseen);
            frontier.extend(unseen.cloned().map(numbered));
            let earlier = found.len();
            found.extend(step.nodes().filter(|node| is_wanted(node)).cloned());
            if found.len() > earlier {
                self.tapes.push(Arc::downgrade(&tape));
                heap::check_growth(self.tapes.len(), 256)?;
            }
        }
        self.first_unseen = first_unseen.max(newest);
        Ok(found)
    }
}
