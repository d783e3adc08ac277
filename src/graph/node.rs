//! A node is an immutable value: a recipe until it is evaluated, and dense bytes afterwards.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use smallvec::SmallVec;

use super::{Attention, ConvolutionArray, Geometry, Primitive, Reduction, dismantle};
use crate::device::Span;
use crate::dtype::DType;
use crate::error::Error;
use crate::shape::{Axes, Dims, Layout};
use crate::sync::spin_lock::SpinLock;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// Only in graph keys: a stored node, whose address is a multiple of `alignment`.
    Input {
        alignment: usize,
    },
    /// The bits of its compute type. Graph keys hold 0, so that plans do not depend on values.
    Scalar(u64),
    /// Each element's row-major number.
    Index,
    /// Over inputs that broadcast to the node's shape.
    Apply(Primitive),
    /// Also a copy, where the type stays.
    Cast,
    /// Over axes of the input. The node's shape may keep or drop them.
    Reduce(Reduction, Axes),
    /// Elements of the input, by their row-major numbers.
    View(Box<Layout>),
    /// Each input is added to its part of a node of zeros, or `overwrites` it. `gaps` unless the first layer
    /// covers it all.
    Concat {
        parts: Arc<[Part]>,
        gaps: bool,
        overwrites: bool,
    },
    /// Over a source and i64 indices, which are in range and broadcast to the node's shape. An element
    /// lies where the layout says, plus its index times the step.
    Gather(Box<(Layout, i64)>),
    /// A copy that always gets memory. One that is made `again`, for a backward pass, waits until that needs it.
    Checkpoint {
        again: bool,
    },
    Call(Call),
}

/// The parts of one layer are apart. Layers count from 0, and parts are in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Part {
    pub layout: Layout,
    pub layer: usize,
}

/// An op that no generated kernel can take in. Its operands are stored first.
///
/// One with several results is a node of bytes that holds them all, and each result is an `Output` of it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Call {
    /// Over inputs with equal batch axes. Half types may give f32. The planner may add a bias as a third input.
    Matmul,
    /// One of its three arrays, from the other two.
    Convolution {
        wanted: ConvolutionArray,
        geometry: Geometry,
    },
    Attention(Arc<Attention>),
    /// The running sums along the middle one of three axes.
    Scan,
    /// Of each row of a matrix, stably and with NaN as the largest: the i64 positions, then the elements.
    Sort {
        descending: bool,
        /// The rest of each row is undefined.
        wanted: i64,
    },
    /// Over sorted keys, their positions, values and perhaps a base, as `fuse::Scatter` describes.
    Scatter {
        adds: bool,
        /// Otherwise the keys are a matrix of lines, which also stands in for the positions.
        is_sorted: bool,
    },
    /// The input's bytes from here on.
    Output {
        offset: usize,
    },
}

impl Op {
    /// Whether its result is in memory, or on the chip, before anything uses it.
    pub fn needs_memory(&self) -> bool {
        matches!(self, Self::Reduce(..) | Self::Concat { .. } | Self::Checkpoint { .. } | Self::Call(_))
    }

    /// Whether it is a layer of a model: work for a library, around which a plan arranges its kernels.
    pub fn is_layer(&self) -> bool {
        matches!(self, Self::Call(Call::Matmul | Call::Convolution { .. } | Call::Attention(_)))
    }
}

pub(super) type Inputs = SmallVec<[Arc<Node>; 3]>;

pub(super) enum NodeState {
    Lazy {
        op: Op,
        inputs: Inputs,
    },
    /// `private` while no tensor can write the span, so that one may still take it over.
    Stored {
        span: Span,
        private: bool,
    },
    /// Its bytes are gone, and reading it gives this error.
    Lost(Error),
}

pub struct Node {
    pub shape: Dims,
    pub dtype: DType,
    /// The longest chain of unevaluated nodes that ends here, as of when it was recorded.
    depth: AtomicU32,
    /// Later than its inputs', and than that of all that its thread has recorded before.
    pub time: u64,
    /// Whether a layer was among those unevaluated nodes.
    follows_layer: bool,
    pub is_checkpoint: bool,
    /// It computes again, for a backward pass, what lies after a checkpoint.
    pub is_twin: bool,
    /// The most elements in any stored node that it is computed from.
    largest_source: i64,
    /// The same, also behind reductions and products, and of the whole storage that such a node lies in.
    largest_input: i64,
    pub(super) state: SpinLock<NodeState>,
    /// Its number in the latest capture that met it.
    pub(super) number: AtomicU32,
}

/// Elements in memory.
#[derive(Clone)]
pub struct Place {
    /// Exactly the extent of `layout`.
    pub span: Span,
    pub dtype: DType,
    pub layout: Layout,
}

impl Place {
    /// `layout` counts elements from the start of `span`, and lies inside it.
    pub fn new(span: &Span, dtype: DType, mut layout: Layout) -> Self {
        let extent = layout.extent();
        layout.offset = if extent.is_empty() { 0 } else { layout.offset - extent.start };
        Self {
            span: span.part(extent.start as usize * dtype.size()..extent.end as usize * dtype.size()),
            dtype,
            layout,
        }
    }

    /// The address of the element at index zero.
    pub fn address(&self) -> usize {
        self.span.address() + self.layout.offset as usize * self.dtype.size()
    }

    /// Whether the two have a byte in common. Interleaved ones, as the columns of a matrix are, have none.
    pub fn overlaps(&self, other: &Self) -> bool {
        let [own, theirs] = [self, other].map(|place| place.span.address());
        if own.max(theirs) >= (own + self.span.len()).min(theirs + other.span.len()) {
            return false;
        }
        self.layout.is_dense() && other.layout.is_dense() || {
            let mut starts = Vec::from_iter(self.addresses());
            starts.sort_unstable();
            other.addresses().any(|at| {
                let next = starts.partition_point(|start| start + self.dtype.size() <= at);
                starts.get(next).is_some_and(|&start| start < at + other.dtype.size())
            })
        }
    }

    fn addresses(&self) -> impl Iterator<Item = usize> {
        self.layout.positions().map(|position| self.span.address() + position as usize * self.dtype.size())
    }
}

impl Node {
    #[inline]
    pub(super) fn lazy(op: Op, inputs: Inputs, shape: Dims, dtype: DType) -> Arc<Self> {
        thread_local!(static CLOCK: Cell<u64> = const { Cell::new(0) });
        let (mut depth, mut largest_source, mut largest_input) = (1, 1, 0);
        let (mut latest_input, mut follows_layer) = (0, op.is_layer());
        for input in &inputs {
            latest_input = latest_input.max(input.time);
            follows_layer |= input.follows_layer && input.depth() > 0;
            let source = if input.depth() == 0 { input.shape.count() } else { input.largest_source };
            (depth, largest_source) = (depth.max(input.depth() + 1), largest_source.max(source));
            largest_input = largest_input.max(source).max(input.largest_input);
        }
        if op.needs_memory() {
            largest_source = shape.count();
        }
        let time = CLOCK.with(|clock| {
            clock.set(clock.get().max(latest_input) + 1);
            clock.get()
        });
        Arc::new(Self {
            shape,
            dtype,
            time,
            follows_layer,
            is_checkpoint: matches!(op, Op::Checkpoint { .. }),
            is_twin: false,
            depth: depth.into(),
            largest_source,
            largest_input,
            state: SpinLock::new(NodeState::Lazy { op, inputs }),
            number: u32::MAX.into(),
        })
    }

    /// The dense contents of `span`. Unless it is `private`, the caller sees to it that they stay.
    pub fn stored(span: Span, shape: Dims, dtype: DType, private: bool) -> Arc<Self> {
        Arc::new(Self {
            shape,
            dtype,
            time: 0,
            follows_layer: false,
            is_checkpoint: false,
            is_twin: false,
            depth: 0.into(),
            largest_source: shape.count(),
            largest_input: (span.storage.len() / dtype.size()) as i64,
            state: SpinLock::new(NodeState::Stored { span, private }),
            number: u32::MAX.into(),
        })
    }

    /// A stored node over the span of `place`, and the elements of `place` in it.
    pub fn in_place(Place { span, dtype, layout }: &Place) -> (Arc<Self>, Arc<Self>) {
        let is_dense = layout.is_dense();
        let shape = if is_dense { layout.shape } else { [(span.len() / dtype.size()) as i64].into() };
        let stored = Self::stored(span.clone(), shape, *dtype, false);
        let elements = if is_dense { Arc::clone(&stored) } else { stored.window(*layout) };
        (stored, elements)
    }

    pub fn bytes(&self) -> usize {
        self.shape.count() as usize * self.dtype.size()
    }

    pub fn depth(&self) -> u32 {
        self.depth.load(Relaxed)
    }

    pub fn largest_input(&self) -> i64 {
        self.largest_input
    }

    /// Whether the graph behind it should be evaluated now, so that it stays quick to plan and to
    /// free. A broadcast of smaller sources gets more room, since storing it is what fusion avoids.
    /// A model gets enough for a whole training step, in which the planner then makes the cuts.
    pub fn is_overdue(&self) -> bool {
        match self.depth() {
            ..96 => false,
            depth if self.follows_layer => depth >= 1 << 14,
            depth => depth >= 384 || self.shape.count() <= self.largest_source.max(1 << 12),
        }
    }

    /// From now on the value lies in `span`, and its recipe is forgotten.
    pub fn store(&self, span: Span, private: bool) {
        self.replace(NodeState::Stored { span, private });
    }

    pub fn lose(&self, cause: &Error) {
        self.replace(NodeState::Lost(cause.clone()));
    }

    fn replace(&self, state: NodeState) {
        let earlier = std::mem::replace(&mut *self.state.lock(), state);
        self.depth.store(0, Relaxed);
        drop(earlier);
    }

    pub fn span(&self) -> Option<Span> {
        match &*self.state.lock() {
            NodeState::Stored { span, .. } => Some(span.clone()),
            _ => None,
        }
    }

    /// What it is cast from, if it is an unevaluated cast.
    pub fn as_cast(&self) -> Option<Arc<Self>> {
        match &*self.state.lock() {
            NodeState::Lazy { op: Op::Cast, inputs } => Some(Arc::clone(&inputs[0])),
            _ => None,
        }
    }

    /// Whether it is or will be in memory anyway, but for views and casts.
    pub fn is_backed_by_memory(self: &Arc<Self>) -> bool {
        let mut node = Arc::clone(self);
        while let Some(source) = node.as_cast().or_else(|| Some(node.as_view()?.0)) {
            node = source;
        }
        !matches!(&*node.state.lock(), NodeState::Lazy { op, .. } if !op.needs_memory())
    }

    /// The node that this one views, and how.
    pub fn as_view(&self) -> Option<(Arc<Self>, Layout)> {
        match &*self.state.lock() {
            NodeState::Lazy { op: Op::View(layout), inputs } => Some((Arc::clone(&inputs[0]), **layout)),
            _ => None,
        }
    }

    /// The node that it views, or else itself, and where its elements lie there.
    pub fn source(self: &Arc<Self>) -> (Arc<Self>, Layout) {
        self.as_view().unwrap_or_else(|| (Arc::clone(self), Layout::dense(self.shape)))
    }

    /// Where its elements lie, if reading them takes no kernel.
    pub fn place(&self) -> Option<Place> {
        match self.as_view() {
            Some((viewed, layout)) => Some(Place::new(&viewed.span()?, self.dtype, layout)),
            None => Some(Place { span: self.span()?, dtype: self.dtype, layout: Layout::dense(self.shape) }),
        }
    }

    /// Whether reading it takes a kernel.
    pub fn needs_work(&self) -> bool {
        match &*self.state.lock() {
            NodeState::Lazy { op: Op::View(_), inputs } => inputs[0].depth() > 0,
            state => matches!(state, NodeState::Lazy { .. }),
        }
    }

    /// What has to be stored before it can be read without a kernel.
    pub fn into_work(self: Arc<Self>) -> Option<Arc<Self>> {
        let is_view = match &*self.state.lock() {
            NodeState::Lazy { op: Op::View(_), inputs } => (inputs[0].depth() > 0).then_some(true)?,
            state => matches!(state, NodeState::Lazy { .. }).then_some(false)?,
        };
        Some(if is_view { self.unshaped() } else { self })
    }

    /// The node that holds the same bytes in the same order: what a reshape reshapes.
    pub fn unshaped(self: &Arc<Self>) -> Arc<Self> {
        match self.as_view() {
            Some((viewed, layout)) if layout.is_dense() && layout.shape.count() == viewed.shape.count() => {
                viewed
            }
            _ => Arc::clone(self),
        }
    }

    /// Hands its span to the one tensor that may write it, if nobody has it yet.
    pub fn claim(&self) -> Option<Span> {
        match &mut *self.state.lock() {
            NodeState::Stored { span, private } => std::mem::take(private).then(|| span.clone()),
            _ => None,
        }
    }

    fn take_inputs(&mut self) -> Inputs {
        match self.state.get_mut() {
            NodeState::Lazy { inputs, .. } => std::mem::take(inputs),
            _ => Inputs::new(),
        }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if self.depth() >= 16 {
            dismantle(self.take_inputs(), |input| Some(Arc::into_inner(input)?.take_inputs()));
        }
    }
}
