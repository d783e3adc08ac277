//! Which tensors want gradients, and where backward passes leave them.

use std::sync::{Arc, Weak};

use parking_lot::ReentrantMutex;
use smallvec::SmallVec;

use super::handle::{Base, Notes};
use super::{Context, Tensor};
use crate::autograd::{BackwardPass, Evaluate, Sink, Tape, Var, Wanted};
use crate::device::heap;
use crate::error::{Result, ensure, error};
use crate::graph::{Node, Number, Primitive};

/// Held from reading a gradient to replacing it, or one from another thread would be lost or count twice.
static ACCUMULATING: ReentrantMutex<()> = ReentrantMutex::new(());

impl Notes {
    /// The gradient, unless that is only the zeros that a reader was given.
    fn accumulated(&self) -> Option<Arc<Base>> {
        self.gradient.clone().filter(|base| !self.is_placeholder || base.was_written())
    }

    /// What the next pass adds to.
    fn running_total(&self) -> Option<Arc<Base>> {
        let gradient = self.accumulated()?;
        Some(self.unrounded.clone().filter(|_| !gradient.may_have_changed()).unwrap_or(gradient))
    }

    /// Gives what is replaced, to be dropped outside the lock.
    fn replace_gradient(&mut self, gradient: Option<Arc<Base>>) -> [Option<Arc<Base>>; 2] {
        self.is_placeholder = false;
        [std::mem::replace(&mut self.gradient, gradient), self.unrounded.take()]
    }
}

impl Sink for Tensor {
    fn total_with(&self, gradient: Arc<Node>) -> Result<Arc<Node>> {
        // Most gradients get one pass, and would pay for a wide copy in vain.
        let Some(earlier) = self.notes.lock().running_total() else { return Ok(gradient.cast(self.dtype())) };
        // Left lazy, the sum would hold on to the inputs of every pass since it was zeroed.
        let earlier = earlier.node(self.context())?;
        if earlier.needs_work() {
            self.context().evaluate_nodes(smallvec::smallvec![Arc::clone(&earlier)], true)?;
        }
        Ok(Node::apply(Primitive::Add, &[&earlier, &gradient], gradient.dtype))
    }

    fn keep(&self, total: Arc<Node>) {
        let context = self.context();
        let rounded = (total.dtype != self.dtype()).then(|| context.lazy_base(total.cast(self.dtype())));
        let total = context.lazy_base(total);
        context.expect(&total);
        let mut notes = self.notes.lock();
        let unrounded = rounded.is_some().then(|| Arc::clone(&total));
        let replaced = notes.replace_gradient(Some(rounded.unwrap_or(total)));
        notes.unrounded = unrounded;
        drop((notes, replaced));
    }
}

/// What a tensor's value has to do with gradients.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lineage {
    Constant,
    /// Or a view of one.
    Parameter,
    /// It has a history, or has lost one.
    Computed,
}

impl Tensor {
    /// As its own context sees it now, so in no-grad mode all are constant.
    #[inline]
    pub fn lineage(&self) -> Lineage {
        match self.tape_in(self.context()) {
            None => Lineage::Constant,
            Some(tape) if tape.is_of_a_leaf() => Lineage::Parameter,
            Some(_) => Lineage::Computed,
        }
    }

    pub fn requires_grad(&self) -> bool {
        self.notes.lock().tape.as_ref().is_some_and(|tape| !tape.is_cut())
    }

    fn tape(&self) -> Result<Arc<Tape>> {
        let tape = self.notes.lock().tape.clone().filter(|tape| !tape.is_cut());
        tape.ok_or_else(|| error!(WrongState, "{self} neither requires a gradient nor was computed, outside no-grad mode, from a tensor that does"))
    }

    /// Where a backward pass starts. One that is cut fails there, and says why.
    fn root_tape(&self) -> Result<Arc<Tape>> {
        self.tape().or_else(|untracked| self.tape_in(self.context()).ok_or(untracked))
    }

    /// Makes it a leaf that accumulates gradients, or stops that.
    pub fn set_requires_grad(self: &Arc<Self>, wanted: bool) -> Result<()> {
        if wanted {
            heap::check()?;
        }
        match self.tape().ok() {
            Some(tape) if wanted => tape.set_sink(Some(Arc::downgrade(self) as Weak<dyn Sink>)),
            Some(tape) => {
                ensure!(
                    !tape.is_recorded(),
                    WrongState,
                    "{self} has a history; use gpurdma_op_detach for a tensor without it"
                );
                tape.set_sink(None);
                self.notes.lock().tape = None;
            }
            None if wanted => {
                ensure!(
                    self.dtype().is_float(),
                    Shape,
                    "{self} is not of a float type, so it cannot have a gradient"
                );
                ensure!(
                    self.literal.is_none(),
                    InvalidArgument,
                    "a plain number cannot have a gradient; use gpurdma_op_full"
                );
                // One assignment to all of it only gave it its first value.
                let is_initialised = || self.place().is_some_and(|place| place.span.was_cut_whole());
                if self.tape_in(self.context()).is_some_and(|tape| tape.is_cut()) && !is_initialised() {
                    let remedy = format_args!("only gpurdma_op_detach of {self} can become a parameter");
                    return Err(Tape::cut_error().context(remedy));
                }
                let tape = &mut self.notes.lock().tape;
                tape.take_if(|tape| tape.is_cut());
                tape.get_or_insert_with(|| Tape::leaf(*self.shape(), self.dtype()))
                    .set_sink(Some(Arc::downgrade(self) as Weak<dyn Sink>));
            }
            None => {}
        }
        Ok(())
    }

    /// A new leaf with this value, in memory of its own.
    pub fn parameter(&self, context: &Arc<Context>) -> Result<Arc<Self>> {
        let leaf = Self::from_var(context, self.var(context)?.node.copy().into())?;
        leaf.set_name(self.name().as_deref());
        leaf.set_requires_grad(true)?;
        leaf.claim(context)?;
        Ok(leaf)
    }

    /// The same value, up to which backward computes again what lies after the checkpoint before.
    pub fn checkpoint(&self, context: &Arc<Context>) -> Result<Arc<Self>> {
        Self::from_var(context, self.var(context)?.checkpoint()?)
    }

    /// What has accumulated so far, which is zeros at first. Writes to it change the gradient.
    pub fn grad(&self, context: &Arc<Context>) -> Result<Arc<Self>> {
        self.check_device(context)?;
        ensure!(
            self.tape()?.has_sink(),
            WrongState,
            "{self} is an intermediate result; call gpurdma_tensor_set_requires_grad on it before backward to keep its gradient, or update a parameter with gpurdma_tensor_assign"
        );
        let zeros = || Base::value(Node::full(Number::Integer(0), *self.shape(), self.dtype()));
        let mut notes = self.notes.lock();
        notes.is_placeholder |= notes.gradient.is_none();
        let base = Arc::clone(notes.gradient.get_or_insert_with(zeros));
        Ok(Arc::new(Self::new(context, base, *self.shape(), self.dtype(), None)))
    }

    /// Whether a backward pass or a write has given it a gradient.
    pub fn has_grad(&self) -> bool {
        self.notes.lock().accumulated().is_some()
    }

    /// Its gradient, if it [has one](Self::has_grad). It then starts afresh.
    pub fn take_grad(&self) -> Result<Option<Arc<Node>>> {
        let _accumulating = ACCUMULATING.lock();
        let mut notes = self.notes.lock();
        let (taken, _replaced) = (notes.accumulated(), notes.replace_gradient(None));
        drop(notes);
        taken.map(|base| base.node(self.context())).transpose()
    }

    /// Replaces the gradient with the present value of `gradient`, or with zeros.
    pub fn set_grad(&self, gradient: Option<&Self>) -> Result<()> {
        let value = |gradient: &Self| {
            ensure!(gradient.shape() == self.shape(), Shape, "{gradient} cannot be the gradient of {self}");
            Ok(Base::value(gradient.operand(self.context(), self.dtype(), self.dtype())?.node))
        };
        let base = gradient.map(value).transpose()?;
        let _accumulating = ACCUMULATING.lock();
        let replaced = self.notes.lock().replace_gradient(base);
        drop(replaced);
        Ok(())
    }

    fn upstream(&self, context: &Context, given: Option<&Self>) -> Result<Var> {
        self.check_device(context)?;
        let Some(given) = given else {
            return Ok(Node::full(Number::Integer(1), *self.shape(), self.dtype()).into());
        };
        ensure!(
            given.shape() == self.shape(),
            Shape,
            "the upstream gradient, {given}, does not have the shape of {self}"
        );
        given.operand(context, self.dtype(), self.dtype())
    }

    /// Adds to the gradient of every tensor behind this one that wants it. Nothing is computed yet.
    pub fn backward(&self, context: &Context, upstream: Option<&Self>, keep_graph: bool) -> Result<()> {
        let pass = BackwardPass { wanted: Wanted::Sinks, keep_graph, differentiable: false };
        let gradients =
            pass.run(&self.root_tape()?, &self.upstream(context, upstream)?, context as &dyn Evaluate)?;
        let _accumulating = ACCUMULATING.lock();
        let mut totals = smallvec::SmallVec::<[_; 8]>::new();
        for (sink, gradient) in gradients.sinks() {
            totals.push(sink.total_with(Arc::clone(gradient))?);
        }
        // A loss is nearly always read, and then costs nothing beside its gradients. It comes after the
        // totals, which evaluate the pass before, or both passes' activations would be in memory at once.
        if self.shape().count() == 1 {
            context.expect(&self.base);
        }
        gradients.sinks().zip(totals).for_each(|((sink, _), total)| sink.keep(total));
        gradients.finish();
        Ok(())
    }

    /// The gradients with respect to `inputs`, without accumulating any.
    pub fn differentiate(
        &self,
        context: &Context,
        upstream: Option<&Self>,
        inputs: &[&Self],
        keep_graph: bool,
        differentiable: bool,
    ) -> Result<Vec<Arc<Self>>> {
        let mut tapes = SmallVec::<[_; 8]>::with_capacity(inputs.len());
        for input in inputs {
            tapes.push(input.tape()?);
        }
        let pass = BackwardPass {
            wanted: Wanted::Only(&tapes),
            keep_graph: keep_graph || differentiable,
            differentiable,
        };
        let gradients = pass.run(&self.root_tape()?, &self.upstream(context, upstream)?, context)?;
        let result = |(input, tape): (&&Self, &Arc<Tape>)| {
            let zeros = || Node::full(Number::Integer(0), *input.shape(), input.dtype()).into();
            let mut gradient: Var = gradients.of(tape).unwrap_or_else(zeros);
            if differentiable {
                // A constant gradient has the derivative zero, which is no error.
                gradient.tape.get_or_insert_with(|| Tape::leaf(*input.shape(), input.dtype()));
            }
            let gradient = Self::from_var(input.context(), gradient)?;
            input.context().expect(&gradient.base);
            Ok(gradient)
        };
        let results = inputs.iter().zip(&tapes).map(result).collect::<Result<_>>()?;
        gradients.finish();
        Ok(results)
    }
}
