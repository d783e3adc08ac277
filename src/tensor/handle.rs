//! The tensor itself: a value or a place in memory, with its history.

use std::fmt;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::{Arc, Weak};

use super::Context;
use super::import::{Export, Import};
use super::watch::Watch;
use crate::autograd::{Evaluate, Tape, Var};
use crate::device::{Access, Device, Span, cuts_so_far};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::graph::{Node, Number, Place};
use crate::shape::{Dims, Layout};
use crate::sync::spin_lock::SpinLock;

enum Contents {
    Value(Arc<Node>),
    /// With the node that stood for it at a version of its storage.
    Memory(Box<Place>, u64, Weak<Node>),
}

impl Contents {
    fn memory(place: Place) -> Self {
        place.span.storage.tensors.fetch_add(1, Relaxed);
        Self::Memory(Box::new(place), 0, Weak::new())
    }
}

/// What a tensor shares with its views.
pub(super) struct Base(SpinLock<Contents>, pub Option<Arc<Import>>);

impl Base {
    pub fn value(node: Arc<Node>) -> Arc<Self> {
        Arc::new(Self(SpinLock::new(Contents::Value(node)), None))
    }

    pub fn memory(place: Place, import: Option<Arc<Import>>) -> Arc<Self> {
        Arc::new(Self(SpinLock::new(Contents::memory(place)), import))
    }

    /// Its value, as long as it has no memory of its own.
    pub fn lazy_node(&self) -> Option<Arc<Node>> {
        match &*self.0.lock() {
            Contents::Value(node) => Some(Arc::clone(node)),
            Contents::Memory(..) => None,
        }
    }

    fn place(&self) -> Option<Place> {
        match &*self.0.lock() {
            Contents::Value(_) => None,
            Contents::Memory(place, ..) => Some((**place).clone()),
        }
    }

    /// Whether the memory that it has claimed was written since.
    pub fn was_written(&self) -> bool {
        self.place().is_some_and(|place| place.span.storage.version() > 0)
    }

    /// Whether it has been written, or others can write it unseen.
    pub fn may_have_changed(&self) -> bool {
        self.was_written() || self.place().is_some_and(|place| place.span.storage.is_shared())
    }

    fn has_cuts(&self) -> bool {
        matches!(&*self.0.lock(), Contents::Memory(place, ..) if place.span.storage.has_cuts())
    }

    /// Its memory, if it has some and that is dense.
    fn dense_span(&self) -> Option<Span> {
        match &*self.0.lock() {
            Contents::Memory(place, ..) if place.layout.is_dense() => Some(place.span.clone()),
            _ => None,
        }
    }

    pub fn node(&self, context: &Context) -> Result<Arc<Node>> {
        let (place, version) = match &*self.0.lock() {
            Contents::Value(node) => return Ok(Arc::clone(node)),
            Contents::Memory(place, seen, node) => {
                let storage = &place.span.storage;
                storage.check_gate_for(Access::Read, &place.span.bytes)?;
                match (storage.version(), node.upgrade()) {
                    (version, Some(node)) if version == *seen => return Ok(node),
                    (version, _) => ((**place).clone(), version),
                }
            }
        };
        let node = Watch::value(&place, context.stream())?;
        if let Contents::Memory(_, seen, known) = &mut *self.0.lock() {
            (*seen, *known) = (version, Arc::downgrade(&node));
        }
        Ok(node)
    }

    /// Gives it dense memory of its own, which is its value's unless another tensor has that.
    fn claim(&self, context: &Context) -> Result<Place> {
        while let Some(value) = self.lazy_node() {
            let mut holder = value.unshaped();
            if holder.span().is_none() {
                context.store(std::slice::from_ref(&holder))?;
            }
            let span = loop {
                match holder.claim() {
                    Some(span) => break span,
                    None => holder = holder.copy(),
                }
                context.store(std::slice::from_ref(&holder))?;
            };
            Watch::protect(&holder, &span, context.stream());
            let mut contents = self.0.lock();
            if matches!(*contents, Contents::Value(_)) {
                let place = Place { span, dtype: value.dtype, layout: Layout::dense(value.shape) };
                *contents = Contents::memory(place);
            }
        }
        Ok(self.place().expect("a base keeps its memory"))
    }
}

impl Drop for Base {
    #[inline]
    fn drop(&mut self) {
        if let Contents::Memory(place, ..) = self.0.get_mut()
            && place.span.storage.tensors.fetch_sub(1, AcqRel) == 1
            && place.span.storage.is_shared()
        {
            Export::let_all_go(&place.span);
        }
    }
}

#[derive(Default)]
pub(super) struct Notes {
    pub tape: Option<Arc<Tape>>,
    pub gradient: Option<Arc<Base>>,
    /// What the gradient is rounded from, if it is of a half type and several passes have added to it.
    pub unrounded: Option<Arc<Base>>,
    /// The gradient began as zeros for a reader, and counts only once it is written.
    pub is_placeholder: bool,
    pub name: Option<Box<str>>,
}

pub struct Tensor {
    context: Arc<Context>,
    shape: Dims,
    dtype: DType,
    /// It is dropped before `base`, which may otherwise make a copy for the history's sake.
    pub(super) notes: SpinLock<Notes>,
    pub(super) base: Arc<Base>,
    /// For a view of a base that had no memory yet: its elements among the base's, in row-major order.
    pub(super) window: Option<Box<Layout>>,
    /// A number that takes the type of the tensor that it meets.
    pub(super) literal: Option<Number>,
    /// It ignores the histories that assignments had left behind when it was detached.
    pub(super) detached_after: u64,
}

impl Tensor {
    /// The most heap that a call takes for each tensor in an array.
    pub const BOOKKEEPING_BYTES: usize = 3 << 10;

    pub(super) fn new(
        context: &Arc<Context>,
        base: Arc<Base>,
        shape: Dims,
        dtype: DType,
        tape: Option<Arc<Tape>>,
    ) -> Self {
        let notes = SpinLock::new(Notes { tape, ..Notes::default() });
        Self {
            context: Arc::clone(context),
            shape,
            dtype,
            base,
            window: None,
            literal: None,
            detached_after: 0,
            notes,
        }
    }

    /// A result of the context's device.
    pub fn from_var(context: &Arc<Context>, Var { node, tape }: Var) -> Result<Arc<Self>> {
        if node.is_overdue() {
            context.evaluate_node(&node)?;
        }
        tape.iter().for_each(|tape| context.list_history(&node, tape));
        let (shape, dtype) = (node.shape, node.dtype);
        Ok(Arc::new(Self::new(context, context.lazy_base(node), shape, dtype, tape)))
    }

    /// A tensor in existing memory. `layout` counts elements from the start of `span`.
    pub fn over(context: &Arc<Context>, span: &Span, dtype: DType, layout: Layout) -> Result<Arc<Self>> {
        Self::over_import(context, span, dtype, layout, None)
    }

    pub(super) fn over_import(
        context: &Arc<Context>,
        span: &Span,
        dtype: DType,
        layout: Layout,
        import: Option<Arc<Import>>,
    ) -> Result<Arc<Self>> {
        let (home, device, extent) = (span.storage.compute_device(), context.device(), layout.extent());
        ensure!(home == device, InvalidArgument, "the memory is on {home}, but the context is on {device}");
        let (shape, size) = (layout.shape, dtype.size());
        let fits = extent.start >= 0 && extent.end as usize <= span.len() / size;
        ensure!(
            fits,
            Shape,
            "shape {shape} in {dtype} needs {} bytes, but the memory has {}",
            extent.end as usize * size,
            span.len()
        );
        let aligned = span.address().is_multiple_of(size) || extent.is_empty();
        ensure!(
            aligned,
            InvalidArgument,
            "the address {:#x} is not a multiple of {size}, the size of {dtype}",
            span.address()
        );
        Ok(Arc::new(Self::new(
            context,
            Base::memory(Place::new(span, dtype, layout), import),
            shape,
            dtype,
            None,
        )))
    }

    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    pub fn device(&self) -> &'static Device {
        self.context.device()
    }

    pub fn shape(&self) -> &Dims {
        &self.shape
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn bytes(&self) -> usize {
        self.shape.count() as usize * self.dtype.size()
    }

    /// How its elements lie, or will once it has memory.
    pub fn layout(&self) -> Layout {
        if let Some(window) = &self.window {
            return **window;
        }
        match &*self.base.0.lock() {
            Contents::Value(_) => Layout::dense(self.shape),
            Contents::Memory(place, ..) => place.layout,
        }
    }

    pub fn name(&self) -> Option<Box<str>> {
        self.notes.lock().name.clone()
    }

    pub fn set_name(&self, name: Option<&str>) {
        self.notes.lock().name = name.map(Box::from);
    }

    pub fn check_device(&self, context: &Context) -> Result<()> {
        let (own, other) = (self.device(), context.device());
        ensure!(
            own == other,
            InvalidArgument,
            "{self} is on {own}, but the scope is on {other}; move it with gpurdma_op_to_device"
        );
        Ok(())
    }

    /// Its value now, whatever is written to it later.
    pub(super) fn node(&self) -> Result<Arc<Node>> {
        let node = match self.window.as_deref().map(|window| (window, self.place())) {
            None => self.base.node(&self.context),
            Some((_, Some(place))) => place
                .span
                .storage
                .check_gate_for(Access::Read, &place.span.bytes)
                .and_then(|()| Watch::value(&place, self.context.stream())),
            Some((window, None)) => self.base.node(&self.context).map(|node| node.pick(window)),
        };
        node.map_err(|cause| cause.context(self))
    }

    /// Its value as an operand in `context`, with its history unless that is in no-grad mode.
    pub fn var(&self, context: &Context) -> Result<Var> {
        self.check_device(context)?;
        Ok(Var { node: self.node()?, tape: self.tape_in(context) })
    }

    pub(super) fn tape_in(&self, context: &Context) -> Option<Arc<Tape>> {
        if !context.grad_enabled() {
            return None;
        }
        let is_cut = || {
            cuts_so_far() > self.detached_after
                && self.base.has_cuts()
                && self.place().is_some_and(|place| place.span.is_cut(self.detached_after))
        };
        let own = self.notes.lock().tape.clone();
        own.or_else(|| is_cut().then(Tape::cut))
    }

    fn windowed(&self, place: Place) -> Place {
        match self.window.as_deref() {
            Some(window) => Place::new(&place.span, self.dtype, *window),
            None => place,
        }
    }

    /// Its own memory, if it has any yet.
    pub(super) fn place(&self) -> Option<Place> {
        self.base.place().map(|place| self.windowed(place))
    }

    /// Whether nothing but this reference leads to its elements.
    pub(super) fn is_unshared(self: &Arc<Self>) -> bool {
        let owns_memory = match &*self.base.0.lock() {
            Contents::Value(_) => true,
            Contents::Memory(place, ..) => Arc::strong_count(&place.span.storage) == 1,
        };
        owns_memory && Arc::strong_count(self) == 1 && Arc::strong_count(&self.base) == 1
    }

    /// Its own memory, at an address that lasts. Its value is enqueued if need be.
    pub(super) fn claim(&self, context: &Context) -> Result<Place> {
        self.check_device(context)?;
        ensure!(
            self.literal.is_none(),
            InvalidArgument,
            "a number from gpurdma_op_scalar or gpurdma_op_integer has no memory; use gpurdma_op_full"
        );
        Ok(self.windowed(self.base.claim(context)?))
    }

    /// Its own memory, made ready for `access` by work that goes through a stream.
    pub fn begin(&self, context: &Context, access: Access) -> Result<Place> {
        let place = self.claim(context)?;
        place.span.begin(access).map_err(|cause| cause.context(self))?;
        Ok(place)
    }

    /// Its own memory as one block, for a region, through which peers can see it from now on.
    pub fn own_span(&self) -> Result<Span> {
        ensure!(self.layout().is_dense(), Shape, "{self} has gaps or is transposed; use gpurdma_op_copy");
        let span = self.claim(self.context())?.span;
        span.storage.announce(Access::Read, &span.bytes)?;
        span.storage.share();
        Ok(span)
    }

    /// Its elements in row-major order, made ready for `access` by work that goes through a stream.
    /// Reading a strided tensor gives a copy; writing one is refused.
    pub fn dense_span(&self, context: &Context, access: Access) -> Result<Span> {
        if let Some(span) = self.base.dense_span().filter(|_| self.window.is_none()) {
            self.check_device(context)?;
            return span.begin(access).map(|()| span).map_err(|cause| cause.context(self));
        }
        let dense = self.layout().is_dense() && self.literal.is_none();
        if dense && (access == Access::Write || self.base.lazy_node().is_none()) {
            return Ok(self.begin(context, access)?.span);
        }
        ensure!(
            access == Access::Read,
            Shape,
            "{self} has gaps or is transposed, so it cannot be written as one block; use gpurdma_op_copy"
        );
        self.check_device(context)?;
        let mut node = self.node()?;
        loop {
            match node.place().filter(|place| place.layout.is_dense()) {
                Some(place) => return place.span.storage.vouch(Access::Read).map(|()| place.span),
                None if node.place().is_some() => node = node.copy(),
                None => context.evaluate_nodes(smallvec::smallvec![Arc::clone(&node)], true)?,
            }
        }
    }
}

impl fmt::Display for Tensor {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => write!(out, "tensor \"{name}\" ({} {})", self.dtype, self.shape),
            None => write!(out, "tensor ({} {})", self.dtype, self.shape),
        }
    }
}
