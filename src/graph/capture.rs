//! Numbers the nodes of a graph, and spells out its structure as words by which its plan is found.
//!
//! A loop captures the same graph in every step. Words are much quicker to make, hash and compare than a
//! [`GraphKey`], which is made only when there is no plan yet.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::key::{Destination, GraphKey, KeyNode, Root};
use super::node::NodeState;
use super::{Node, Op, Place};
use crate::device::{Span, heap};
use crate::error::Result;

/// Keeps all that values would hash. Only equal values hash the same sequence, so only those give equal words.
#[derive(Default)]
struct Words(Vec<u64>);

impl Hasher for Words {
    fn finish(&self) -> u64 {
        unreachable!("the words are the result")
    }

    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        for chunk in bytes.chunks(size_of::<u64>()) {
            let mut word = [0; size_of::<u64>()];
            word[..chunk.len()].copy_from_slice(chunk);
            self.0.push(u64::from_ne_bytes(word));
        }
    }
}

/// A graph's structure, and for each of its nodes what that leaves out.
#[derive(Default)]
pub struct Capture {
    pub nodes: Vec<Arc<Node>>,
    pub spans: Vec<Option<Span>>,
    pub scalars: Vec<u64>,
    pub roots: Vec<Root>,
    words: Words,
    /// The inputs of all nodes, and where each node's end.
    inputs: Vec<u32>,
    input_ends: Vec<u32>,
    needs_memory: Vec<bool>,
    is_held: Vec<bool>,
    allows_tf32: bool,
    /// The nodes that a visit has yet to number, and how often the graph itself holds each numbered one.
    unnumbered: Vec<Arc<Node>>,
    uses: Vec<u32>,
}

/// Gives `work` a node's op as a key has it.
#[inline]
fn with_key_op<T>(state: &NodeState, work: impl FnOnce(&Op) -> T) -> Result<T> {
    let without_value;
    Ok(work(match state {
        NodeState::Lost(cause) => return Err(cause.clone()),
        NodeState::Stored { span, .. } => {
            without_value = Op::Input { alignment: span.alignment() };
            &without_value
        }
        NodeState::Lazy { op: Op::Scalar(_), .. } => &Op::Scalar(0),
        NodeState::Lazy { op, .. } => op,
    }))
}

impl Capture {
    /// The most heap that its lists take for a node or an input, while they grow.
    const BYTES_EACH: usize = 512;
    /// Likewise for its key, and for planning that. The steps check for themselves.
    const PLANNING_BYTES: usize = 3 << 10;

    /// Empties it but keeps its memory, so that a loop's capture allocates nothing.
    pub fn clear(&mut self) {
        // Users first, so that none has to take a chain of inputs apart.
        self.nodes.drain(..).rev().for_each(drop);
        self.spans.clear();
        self.scalars.clear();
        self.roots.clear();
        self.words.0.clear();
        self.inputs.clear();
        self.input_ends.clear();
        self.needs_memory.clear();
        self.is_held.clear();
        self.unnumbered.clear();
        self.uses.clear();
    }

    #[inline]
    pub fn number(&self, node: &Arc<Node>) -> Option<usize> {
        let number = node.number.load(Relaxed) as usize;
        Arc::ptr_eq(self.nodes.get(number)?, node).then_some(number)
    }

    /// The numbers of a node's inputs.
    #[inline]
    pub fn inputs(&self, node: usize) -> impl ExactSizeIterator<Item = usize> {
        let start = node.checked_sub(1).map_or(0, |before| self.input_ends[before]);
        self.inputs[start as usize..self.input_ends[node] as usize].iter().map(|&input| input as usize)
    }

    /// Adds a root, unless it is stored or is one already.
    pub fn want(&mut self, node: &Arc<Node>) -> Result<()> {
        let known = self.number(node);
        let number = self.visit(node)?;
        let repeated = known.is_some() && self.roots.iter().any(|root| root.node == number);
        if !repeated && self.spans[number].is_none() {
            self.roots.push(Root { node: number, destination: None, is_brief: false });
        }
        Ok(())
    }

    /// [`Self::want`] for a root that [is brief](Root::is_brief). The caller holds it once for each call.
    pub fn want_briefly(&mut self, node: &Arc<Node>) -> Result<()> {
        let earlier = self.roots.len();
        self.want(node)?;
        self.roots[earlier..].iter_mut().for_each(|root| root.is_brief = true);
        let number = self.number(node).expect("it has been visited");
        // A stored node must look held, so that it gets a copy if an assignment overwrites it.
        self.uses[number] += u32::from(self.spans[number].is_none());
        Ok(())
    }

    /// Adds a lazy node as a root that goes to `place`. Assignments come first, and then [`Self::find_aliases`].
    pub fn assign(&mut self, node: &Arc<Node>, place: &Place) -> Result<()> {
        let number = self.visit(node)?;
        let destination =
            Destination { layout: place.layout, alignment: place.span.alignment(), aliases: SmallVec::new() };
        self.roots.push(Root { node: number, destination: Some(Box::new(destination)), is_brief: false });
        Ok(())
    }

    /// Notes which of `readers`, the stored nodes that overlap `place`, root number `root` must mind.
    pub fn find_aliases(&mut self, root: usize, place: &Place, readers: &[Arc<Node>]) {
        let alias = |reader: &Arc<Node>| {
            let number = self.number(reader)?;
            Some((
                number,
                self.spans[number].as_ref()?.address() == place.span.address() && reader.dtype == place.dtype,
            ))
        };
        let mut aliases: SmallVec<_> = readers.iter().filter_map(alias).collect();
        aliases.sort_unstable();
        self.roots[root].destination.as_mut().expect("an assignment").aliases = aliases;
    }

    /// Comes after the last root, while the caller holds no node of the graph on its own account.
    pub fn find_held(&mut self) {
        let stored_roots = self.roots.iter().filter(|root| self.needs_memory[root.node]).count();
        if self.roots.iter().any(|root| root.destination.is_some() || root.is_brief)
            || self.needs_memory.iter().filter(|&&needs| needs).count() > stored_roots
        {
            let is_held = |(node, &uses): (&Arc<Node>, &u32)| Arc::strong_count(node) > 1 + uses as usize;
            self.is_held.extend(self.nodes.iter().zip(&self.uses).map(is_held));
        }
    }

    /// In place of [`Self::find_held`], for a graph that is dropped before its plan runs.
    pub fn hold_nothing(&mut self) {
        self.is_held.resize(self.nodes.len(), false);
        self.roots.iter_mut().for_each(|root| root.is_brief = true);
    }

    /// Comes last.
    pub fn finish(&mut self, allows_tf32: bool) {
        self.allows_tf32 = allows_tf32;
        let is_held: &[u8] = bytemuck::cast_slice(&self.is_held);
        (&self.roots, is_held, allows_tf32, self.nodes.len()).hash(&mut self.words);
    }

    /// They are equal for two captures only if their keys are.
    pub fn words(&self) -> &[u64] {
        &self.words.0
    }

    /// The evaluator has been locked since the capture began, so no node has changed.
    pub fn key(&self) -> Result<GraphKey> {
        heap::check_room(self.nodes.len() + self.inputs.len(), Self::PLANNING_BYTES)?;
        let key_node = |(number, node): (usize, &Arc<Node>)| {
            let (op, inputs) = (with_key_op(&node.state.lock(), Op::clone)?, self.inputs(number).collect());
            Ok(KeyNode { op, inputs, shape: node.shape, dtype: node.dtype })
        };
        Ok(GraphKey {
            nodes: self.nodes.iter().enumerate().map(key_node).collect::<Result<_>>()?,
            roots: self.roots.clone(),
            is_held: self.is_held.clone(),
            allows_tf32: self.allows_tf32,
        })
    }

    /// Numbers `root` and all that it needs, inputs first.
    pub fn visit(&mut self, root: &Arc<Node>) -> Result<usize> {
        if let Some(number) = self.number(root) {
            return Ok(number);
        }
        self.unnumbered.clear();
        let mut next = Some(Arc::clone(root));
        while let Some(node) = next {
            if self.number(&node).is_none() {
                self.add(node)?;
            }
            next = self.unnumbered.pop();
        }
        Ok(self.number(root).expect("it has been added"))
    }

    /// Numbers `node` and its shallow inputs. If deep ones are unnumbered, it goes back behind them.
    fn add(&mut self, node: Arc<Node>) -> Result<()> {
        /// Recursion is faster than the list, and this much of it fits any stack.
        const SHALLOW: u32 = 32;
        let (state, waiting) = (node.state.lock(), self.unnumbered.len());
        let inputs = if let NodeState::Lazy { inputs, .. } = &*state { &inputs[..] } else { &[] };
        let mut numbers = SmallVec::<[u32; 4]>::new();
        heap::check_room(inputs.len(), Self::BYTES_EACH)?;
        for input in inputs {
            match self.number(input) {
                Some(number) => numbers.push(number as u32),
                None if input.depth() < SHALLOW => {
                    self.add(Arc::clone(input))?;
                    numbers.push(self.nodes.len() as u32 - 1);
                }
                None => self.unnumbered.push(Arc::clone(input)),
            }
        }
        if self.unnumbered.len() > waiting {
            drop(state);
            self.unnumbered.push(node);
            self.unnumbered[waiting..].reverse();
            return Ok(());
        }
        with_key_op(&state, |op| {
            op.hash(&mut self.words);
            self.needs_memory.push(op.needs_memory());
        })?;
        // The shape's own hash would spend a word on the rank, and check for room at each size.
        self.words.write_usize(inputs.len() << 16 | node.shape.len() << 8 | node.dtype as usize);
        self.words.0.extend(node.shape.iter().map(|&size| size as u64));
        for &number in &numbers {
            self.words.write_u32(number);
            self.inputs.push(number);
            self.uses[number as usize] += 1;
        }
        self.spans.push(if let NodeState::Stored { span, .. } = &*state { Some(span.clone()) } else { None });
        self.scalars.push(if let NodeState::Lazy { op: Op::Scalar(bits), .. } = *state { bits } else { 0 });
        drop(state);
        node.number.store(self.nodes.len() as u32, Relaxed);
        self.nodes.push(node);
        self.input_ends.push(self.inputs.len() as u32);
        self.uses.push(0);
        heap::check_growth(self.nodes.len(), Self::BYTES_EACH)
    }
}
