//! The history of a value: how it was made, and from what.

use std::cmp::Ordering;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::{Evaluator, Var};
use crate::dtype::DType;
use crate::error::Result;
use crate::graph::{Node, Primitive, Reduction, View};
use crate::shape::{Axes, Dims};

/// The gradient of an op that the graph cannot see into.
pub trait CustomRule: Send + Sync {
    /// The gradient of each input, at least of the `wanted` ones. `None` stands for zeros.
    fn backward(
        &self,
        inputs: &[Var],
        output: &Var,
        upstream: &Var,
        wanted: &[bool],
    ) -> Result<Vec<Option<Var>>>;

    /// Whether what `backward` returns has a history of its own.
    fn is_differentiable(&self) -> bool;

    /// Who evaluates the inputs' gradients, if they are on another device.
    fn evaluator(&self) -> Option<Arc<dyn Evaluator>> {
        None
    }
}

/// A table for `Node::mix_rows`, which can also give the one that sends rows back.
pub trait RowTable: Send + Sync {
    /// The table and its number of rows.
    fn table(&self, transposed: bool) -> Result<(Arc<Node>, i64)>;
}

/// Whoever accumulates a gradient.
pub trait Sink: Send + Sync {
    fn receive(&self, gradient: Arc<Node>) -> Result<()>;
}

#[derive(Clone)]
pub(super) enum Rule {
    Apply(Primitive),
    /// With a plain number as the exponent.
    Power(f64),
    /// A cast or a broadcast: the backward pass undoes both for every op.
    Identity,
    Reduce(Reduction, Axes),
    View(View),
    /// The reverse of a slice.
    Pad(View),
    Concat(usize),
    Matmul,
    MixRows {
        table: Arc<dyn RowTable>,
        transposed: bool,
    },
    Custom(Arc<dyn CustomRule>),
}

#[derive(Clone)]
pub(super) struct Step {
    pub rule: Rule,
    pub inputs: SmallVec<[Var; 2]>,
    pub output: Arc<Node>,
}

pub(super) enum History {
    Leaf,
    Step(Step),
    /// A backward pass that did not keep the graph went through it.
    Freed,
}

pub struct Tape {
    /// Later ops have higher numbers, so every rank that runs one program visits them in one order.
    pub(super) number: u64,
    pub(super) shape: Dims,
    pub(super) dtype: DType,
    pub(super) history: Mutex<History>,
    pub(super) sink: Mutex<Option<Weak<dyn Sink>>>,
}

impl Tape {
    pub(super) fn new(shape: Dims, dtype: DType, history: History) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Arc::new(Self {
            number: NEXT.fetch_add(1, Relaxed),
            shape,
            dtype,
            history: Mutex::new(history),
            sink: Mutex::new(None),
        })
    }

    pub fn leaf(shape: Dims, dtype: DType) -> Arc<Self> {
        Self::new(shape, dtype, History::Leaf)
    }

    pub fn is_leaf(&self) -> bool {
        matches!(*self.history.lock(), History::Leaf)
    }

    /// Backward passes give this value's gradient to `sink`, for as long as that lives.
    pub fn set_sink(&self, sink: Option<Weak<dyn Sink>>) {
        *self.sink.lock() = sink;
    }

    pub fn has_sink(&self) -> bool {
        self.sink.lock().is_some()
    }

    fn take_parents(&mut self) -> impl Iterator<Item = Arc<Self>> + use<> {
        let inputs = match self.history.get_mut() {
            History::Step(step) => std::mem::take(&mut step.inputs),
            _ => SmallVec::new(),
        };
        inputs.into_iter().filter_map(|input| input.tape)
    }
}

impl PartialEq for Tape {
    fn eq(&self, other: &Self) -> bool {
        self.number == other.number
    }
}

impl Eq for Tape {}

impl PartialOrd for Tape {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Tape {
    fn cmp(&self, other: &Self) -> Ordering {
        self.number.cmp(&other.number)
    }
}

impl Drop for Tape {
    /// Without recursion, which a long chain would turn into a stack overflow.
    fn drop(&mut self) {
        let mut orphans: SmallVec<[Arc<Self>; 8]> = self.take_parents().collect();
        while let Some(orphan) = orphans.pop() {
            if let Some(mut tape) = Arc::into_inner(orphan) {
                orphans.extend(tape.take_parents());
            }
        }
    }
}
