//! The history of a value: how it was made, and from what.

use std::cmp::Ordering;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use smallvec::{SmallVec, smallvec};

use super::rearrange::SliceUpdate;
use super::{Evaluate, Var};
use crate::dtype::DType;
use crate::error::{Error, Result, error};
use crate::graph::{Node, Primitive, Reduction, View, dismantle};
use crate::shape::{Axes, Dims, Layout};
use crate::sync::spin_lock::SpinLock;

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
    fn evaluator(&self) -> Option<Arc<dyn Evaluate>> {
        None
    }
}

/// Whoever accumulates a gradient.
pub trait Sink: Send + Sync {
    /// What it has so far, plus `gradient`, which is not rounded to a half type. Nothing changes yet, so that a
    /// pass can fail as a whole.
    fn total_with(&self, gradient: Arc<Node>) -> Result<Arc<Node>>;

    fn keep(&self, total: Arc<Node>);
}

#[derive(Clone)]
pub(super) enum Rule {
    Apply(Primitive),
    /// With a plain number as the exponent.
    Power(f64),
    Softplus,
    /// A cast or a broadcast: the backward pass undoes both for every op.
    Identity,
    Checkpoint,
    Reduce(Reduction, Axes),
    Softmax(Axes),
    LogSoftmax(Axes),
    /// With the exponentials and the reciprocal of their sum, whose product is the derivative.
    LogSumExp(Axes, [Arc<Node>; 2]),
    /// With the nodes that `layers::cross_entropy_gradient` takes.
    CrossEntropy(Axes, Box<[Arc<Node>; 3]>),
    View(View),
    /// The elements at these row-major numbers.
    Pick(Box<Layout>),
    /// Where each input went.
    Concat(Arc<[Layout]>),
    /// Of a base and values.
    Update(SliceUpdate),
    Matmul,
    /// Along an axis, at indices.
    Gather(usize, Arc<Node>),
    /// Of values, and perhaps into a base.
    Scatter {
        axis: usize,
        indices: Arc<Node>,
        adds: bool,
    },
    Cumsum(usize),
    Custom(Arc<dyn CustomRule>),
}

impl From<View> for Rule {
    fn from(view: View) -> Self {
        if matches!(view, View::Broadcast(_)) { Self::Identity } else { Self::View(view) }
    }
}

impl Rule {
    /// Whether the gradients are computed from the inputs, and from the output. A step keeps nothing else alive.
    pub fn needs(&self) -> (bool, bool) {
        use Primitive::{Add, Neg, Sub};
        match self {
            Self::Identity | Self::Checkpoint | Self::View(_) | Self::Pick(_) | Self::Concat(_) => {
                (false, false)
            }
            Self::Apply(Add | Sub | Neg)
            | Self::Reduce(Reduction::Sum, _)
            | Self::Gather(..)
            | Self::Scatter { .. }
            | Self::Update(_)
            | Self::Cumsum(_) => (false, false),
            Self::Matmul | Self::Power(_) | Self::Softplus | Self::CrossEntropy(..) => (true, false),
            _ => (true, true),
        }
    }
}

#[derive(Clone)]
pub(super) struct Step {
    pub rule: Rule,
    /// Without their histories, as most backward passes want them.
    pub inputs: SmallVec<[Var; 2]>,
    pub output: Option<Var>,
    pub parents: SmallVec<[Option<Arc<Tape>>; 2]>,
}

impl Step {
    /// All the values that it keeps.
    pub fn nodes(&self) -> impl Iterator<Item = &Arc<Node>> {
        let own = match &self.rule {
            Rule::Gather(_, node) | Rule::Scatter { indices: node, .. } => std::slice::from_ref(node),
            Rule::LogSumExp(_, nodes) => &nodes[..],
            Rule::CrossEntropy(_, nodes) => &nodes[..],
            _ => &[],
        };
        self.inputs.iter().chain(&self.output).map(|value| &value.node).chain(own)
    }

    pub fn nodes_mut(&mut self) -> impl Iterator<Item = &mut Arc<Node>> {
        let own = match &mut self.rule {
            Rule::Gather(_, node) | Rule::Scatter { indices: node, .. } => std::slice::from_mut(node),
            Rule::LogSumExp(_, nodes) => &mut nodes[..],
            Rule::CrossEntropy(_, nodes) => &mut nodes[..],
            _ => &mut [],
        };
        self.inputs.iter_mut().chain(&mut self.output).map(|value| &mut value.node).chain(own)
    }

    /// The same with histories, for gradients that are differentiated again. `tape` is its own.
    pub fn with_histories(&self, tape: &Arc<Tape>) -> Self {
        let with = |value: &Var, tape| Var { node: Arc::clone(&value.node), tape };
        let inputs = self.inputs.iter().zip(&self.parents).map(|(input, parent)| with(input, parent.clone()));
        Self {
            rule: self.rule.clone(),
            inputs: inputs.collect(),
            output: self.output.as_ref().map(|output| with(output, Some(Arc::clone(tape)))),
            parents: self.parents.clone(),
        }
    }
}

pub(super) enum History {
    Leaf,
    Step(Arc<Step>),
    /// A backward pass that did not keep the graph went through it.
    Freed,
    /// The value comes from memory that was given a value with a history, and from nothing else that has one.
    Cut,
}

pub struct Tape {
    /// Later ops have higher numbers, so every rank that runs one program visits them in one order.
    pub(super) number: u64,
    pub(super) shape: Dims,
    pub(super) dtype: DType,
    /// A view keeps no value alive and follows its tensor's updates, so no backward pass frees its step.
    pub(super) is_view: bool,
    pub(super) history: SpinLock<History>,
    pub(super) sink: SpinLock<Option<Weak<dyn Sink>>>,
}

impl Tape {
    pub(super) fn new(shape: Dims, dtype: DType, history: History) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Arc::new(Self {
            number: NEXT.fetch_add(1, Relaxed),
            shape,
            dtype,
            is_view: false,
            history: SpinLock::new(history),
            sink: SpinLock::new(None),
        })
    }

    pub fn leaf(shape: Dims, dtype: DType) -> Arc<Self> {
        Self::new(shape, dtype, History::Leaf)
    }

    /// The history of a view of the value that this is the history of.
    pub fn viewed(self: &Arc<Self>, view: View, shape: Dims) -> Arc<Self> {
        if self.is_cut() {
            return Self::cut();
        }
        let step = Step {
            rule: view.into(),
            inputs: SmallVec::new(),
            output: None,
            parents: smallvec![Some(Arc::clone(self))],
        };
        let mut tape = Self::new(shape, self.dtype, History::Step(Arc::new(step)));
        Arc::get_mut(&mut tape).expect("it is new").is_view = true;
        tape
    }

    pub fn cut() -> Arc<Self> {
        Self::new(Dims::SCALAR, DType::Bool, History::Cut)
    }

    pub fn cut_error() -> Error {
        error!(
            WrongState,
            "this value comes from memory that was assigned or sent a value with a history, and no gradient flows \
             through an assignment, a move or a group's payload; build it with gpurdma_op_concat, \
             gpurdma_op_to_device or a collective op such as gpurdma_op_all_reduce, or use gpurdma_op_detach if \
             it is meant as a constant"
        )
    }

    /// No other tape has a type that is no float, so this takes no lock.
    pub fn is_cut(&self) -> bool {
        self.dtype == DType::Bool
    }

    /// Whether an op made the value from others that have histories.
    pub fn is_recorded(&self) -> bool {
        matches!(*self.history.lock(), History::Step(_) | History::Freed)
    }

    /// Whether the value is a leaf, or a view of one.
    pub fn is_of_a_leaf(self: &Arc<Self>) -> bool {
        let mut tape = Arc::clone(self);
        loop {
            let viewed = match &*tape.history.lock() {
                History::Step(step) if tape.is_view => step.parents[0].clone(),
                history => return matches!(history, History::Leaf),
            };
            tape = viewed.expect("a view has a history only if its tensor has");
        }
    }

    /// Backward passes give this value's gradient to `sink`, for as long as that lives.
    pub fn set_sink(&self, sink: Option<Weak<dyn Sink>>) {
        *self.sink.lock() = sink;
    }

    pub fn has_sink(&self) -> bool {
        self.sink.lock().is_some()
    }

    /// `None` unless it alone holds a step.
    fn take_parents(&mut self) -> Option<SmallVec<[Option<Arc<Self>>; 2]>> {
        let History::Step(step) = self.history.get_mut() else { return None };
        Some(std::mem::take(&mut Arc::get_mut(step)?.parents)).filter(|parents| !parents.is_empty())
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
    fn drop(&mut self) {
        if let Some(parents) = self.take_parents() {
            dismantle(parents, |parent| Arc::into_inner(parent?)?.take_parents());
        }
    }
}
