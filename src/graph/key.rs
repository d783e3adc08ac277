//! A graph's structure without its addresses and scalars: all that a plan depends on.

use smallvec::SmallVec;

use super::Op;
use crate::dtype::DType;
use crate::shape::{Dims, Layout};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyNode {
    pub op: Op,
    /// Earlier nodes.
    pub inputs: SmallVec<[usize; 3]>,
    pub shape: Dims,
    pub dtype: DType,
}

impl KeyNode {
    pub fn bytes(&self) -> usize {
        self.shape.count() as usize * self.dtype.size()
    }
}

/// Memory that an assignment overwrites.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Destination {
    pub layout: Layout,
    pub alignment: usize,
    /// The inputs that overlap it, and whether each starts where it does and has its type.
    pub aliases: SmallVec<[(usize, bool); 1]>,
}

/// A node whose value is wanted: in new memory, or at a destination.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Root {
    pub node: usize,
    pub destination: Option<Box<Destination>>,
    /// It is let go right after the evaluation, unless something else holds it.
    pub is_brief: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GraphKey {
    pub nodes: Vec<KeyNode>,
    pub roots: Vec<Root>,
    /// For each node, whether something outside the graph holds it. Empty where no plan would care.
    pub is_held: Vec<bool>,
    /// Products of f32 may round their operands to TF32.
    pub allows_tf32: bool,
}

impl GraphKey {
    pub fn is_held(&self, node: usize) -> bool {
        self.is_held.get(node).is_none_or(|&is_held| is_held)
    }
}
