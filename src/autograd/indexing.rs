//! Loads and stores by index, running sums and sorting, with their histories.
//!
//! Indices are as `graph::indexing` describes them.

use std::sync::Arc;

use super::Var;
use super::tape::Rule;
use crate::graph::{Node, View};
use crate::shape::Dims;

impl Var {
    pub fn gather(&self, axis: usize, indices: &Arc<Node>) -> Self {
        Self::made(self.node.gather(axis, indices), Rule::Gather(axis, Arc::clone(indices)), &[self])
    }

    /// `base`, or zeros of `shape`, with these values stored or added at `indices` along `axis`.
    pub fn scatter(
        &self,
        base: Option<&Self>,
        shape: Dims,
        axis: usize,
        indices: &Arc<Node>,
        adds: bool,
    ) -> Self {
        let node = self.node.scatter(base.map(|base| &base.node), shape, axis, indices, adds);
        let inputs: Vec<_> = [self].into_iter().chain(base).collect();
        Self::made(node, Rule::Scatter { axis, indices: Arc::clone(indices), adds }, &inputs)
    }

    /// Of f32, f64 or i64.
    pub fn cumsum(&self, axis: usize) -> Self {
        Self::made(self.node.cumsum(axis), Rule::Cumsum(axis), &[self])
    }

    pub fn flip(&self, axis: usize) -> Self {
        let count = self.shape()[axis];
        self.view(View::Slice { axis, start: count - 1, count, step: -1 })
    }

    /// The first `count` elements in order along `axis`, and the positions that they come from.
    pub fn sort(&self, axis: usize, descending: bool, count: i64) -> (Self, Arc<Node>) {
        let (sorted, positions) = self.node.sort(axis, descending, count);
        (Self::made(sorted, Rule::Gather(axis, Arc::clone(&positions)), &[self]), positions)
    }
}
