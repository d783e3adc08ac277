//! Activation checkpoints: what lies between two of them is recorded a second time, for the backward pass.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::smallvec;

use super::node::{Inputs, NodeState};
use super::{Node, Op};
use crate::device::heap;
use crate::error::Result;

/// For some nodes, twins that compute the same from the checkpoints before them.
#[derive(Default)]
pub struct Recomputed(FxHashMap<*const Node, (Arc<Node>, Arc<Node>)>);

impl Recomputed {
    /// For the unevaluated nodes from the latest checkpoint behind `ends` up to them.
    pub fn up_to<'a>(ends: impl Iterator<Item = &'a Arc<Node>>) -> Result<Self> {
        let entry = |node: &Arc<Node>| ((node.time, Arc::as_ptr(node)), Arc::clone(node));
        let (mut frontier, mut between) = (BTreeMap::from_iter(ends.map(entry)), Vec::new());
        while let Some(latest) = frontier.last_entry().filter(|latest| !latest.get().is_checkpoint) {
            let node = latest.remove();
            if let NodeState::Lazy { op, inputs } = &*node.state.lock() {
                heap::check_room(inputs.len(), 128)?;
                frontier.extend(inputs.iter().map(entry));
                between.push((Arc::clone(&node), op.clone(), inputs.clone()));
                heap::check_growth(between.len(), 512)?;
            }
        }
        heap::check_room(between.len() + frontier.len(), 1 << 10)?;
        let mut twins = Self::default();
        for start in frontier.into_values().filter(|node| node.is_checkpoint) {
            twins.add(&start, Op::Checkpoint { again: true }, smallvec![Arc::clone(&start)]);
        }
        for (node, op, inputs) in between.into_iter().rev() {
            if inputs.iter().any(|input| twins.0.contains_key(&Arc::as_ptr(input))) {
                twins.add(&node, op, inputs.iter().map(|input| twins.of(input)).collect());
            }
        }
        Ok(twins)
    }

    fn add(&mut self, node: &Arc<Node>, op: Op, inputs: Inputs) {
        let mut twin = Node::lazy(op, inputs, node.shape, node.dtype);
        Arc::get_mut(&mut twin).expect("it is new").is_twin = true;
        self.0.insert(Arc::as_ptr(node), (Arc::clone(node), twin));
    }

    /// Its twin, or itself if it has none.
    pub fn of(&self, node: &Arc<Node>) -> Arc<Node> {
        Arc::clone(self.0.get(&Arc::as_ptr(node)).map_or(node, |(_, twin)| twin))
    }
}

impl Node {
    pub fn checkpoint(self: &Arc<Self>) -> Arc<Self> {
        Self::lazy(Op::Checkpoint { again: false }, smallvec![Arc::clone(self)], self.shape, self.dtype)
    }
}
