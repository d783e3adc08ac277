//! Assignments that are recorded and planned once, and then run many times without a graph.

use std::sync::Arc;

use super::evaluator::Executable;
use super::run::Segments;
use super::{Context, Tensor};
use crate::autograd::Var;
use crate::device::{Access, Device, Span};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::fuse::ValueLocation;
use crate::graph::{Capture, Node, Place, View};
use crate::shape::Layout;

/// Where an input of the plan lies.
enum Source {
    /// A tensor's memory, which never moves.
    Fixed(Span, Access),
    /// The stored node at this position among a run's arguments.
    Argument(usize),
}

/// What a plan depends on of an argument.
#[derive(PartialEq)]
pub struct ArgumentForm {
    dtype: DType,
    elements: i64,
    alignment: usize,
}

impl ArgumentForm {
    pub fn of(stored: &Node) -> Self {
        let alignment = stored.span().map_or(0, |span| span.alignment());
        Self { dtype: stored.dtype, elements: stored.shape.count(), alignment }
    }
}

/// The values that it gives out stand for what memory holds when the assignments run. Only it may evaluate them.
pub struct AssignmentRecorder<'a> {
    context: &'a Context,
    inputs: Vec<(Arc<Node>, Source)>,
    /// Each with the input that stands for the earlier contents.
    writes: Vec<(Arc<Node>, Place, Arc<Node>)>,
    stored: Vec<Arc<Node>>,
    number: Var,
}

/// A tensor that the assignments read or overwrite.
pub struct BoundTensor {
    pub value: Var,
    place: Place,
    input: usize,
}

impl<'a> AssignmentRecorder<'a> {
    pub fn new(context: &'a Context) -> Self {
        let number = Var::number(0.0, DType::F64);
        Self { context, inputs: Vec::new(), writes: Vec::new(), stored: Vec::new(), number }
    }

    /// An f64 that each run gives anew.
    pub fn number(&self) -> Var {
        self.number.clone()
    }

    /// No two tensors share an element, and none is asked for twice.
    pub fn bind(&mut self, tensor: &Tensor) -> Result<BoundTensor> {
        let place = tensor.claim(self.context)?;
        let (node, value) = Node::in_place(&place);
        self.inputs.push((node, Source::Fixed(place.span.clone(), Access::Read)));
        Ok(BoundTensor { value: value.into(), place, input: self.inputs.len() - 1 })
    }

    /// The elements at `layout` of the argument at `position`, which has the form of `example`.
    pub fn argument(&mut self, position: usize, example: &Node, layout: Layout) -> Var {
        let span = example.span().expect("an argument is stored");
        let node = Node::stored(span, [example.shape.count()].into(), example.dtype, false);
        self.inputs.push((Arc::clone(&node), Source::Argument(position)));
        node.window(layout).into()
    }

    /// Has `value` computed once, and not by each assignment that uses it.
    pub fn store(&mut self, value: Var) -> Var {
        self.stored.push(Arc::clone(&value.node));
        value
    }

    /// `value` is broadcast and cast.
    pub fn assign(&mut self, to: &BoundTensor, value: &Var) {
        let (earlier, source) = &mut self.inputs[to.input];
        if to.place.span.len() > 0 {
            let value = value.node.cast(to.place.dtype).view(&View::Broadcast(to.place.layout.shape)).copy();
            self.writes.push((value, to.place.clone(), Arc::clone(earlier)));
            *source = Source::Fixed(to.place.span.clone(), Access::Write);
        }
    }

    pub fn compile(self) -> Result<CompiledAssignments> {
        let (device, stream) = (self.context.device(), self.context.stream());
        let mut evaluator = self.context.evaluator.lock(stream.timeout())?;
        let mut capture = Capture::default();
        self.writes.iter().try_for_each(|(value, place, _)| capture.assign(value, place))?;
        self.stored.iter().try_for_each(|node| capture.want(node))?;
        for (root, (_, place, earlier)) in self.writes.iter().enumerate() {
            capture.find_aliases(root, place, std::slice::from_ref(earlier));
        }
        capture.hold_nothing();
        capture.finish(false);
        Ok(CompiledAssignments {
            device,
            executable: evaluator.plans.executable(&capture, device)?,
            inputs: self.inputs.into_iter().map(|(node, source)| (capture.number(&node), source)).collect(),
            destinations: self.writes.iter().map(|(_, place, _)| place.span.address()).collect(),
            number: capture.number(&self.number.node),
            addresses: vec![0; capture.nodes.len()],
            scalars: capture.scalars,
        })
    }
}

pub struct CompiledAssignments {
    device: &'static Device,
    executable: Arc<Executable>,
    /// Each with its node's number, if the plan reads it.
    inputs: Vec<(Option<usize>, Source)>,
    destinations: Vec<usize>,
    /// The node of [`AssignmentRecorder::number`].
    number: Option<usize>,
    /// By node.
    addresses: Vec<usize>,
    scalars: Vec<u64>,
}

impl CompiledAssignments {
    fn fixed(&self) -> impl Iterator<Item = (&Span, Access)> + Clone {
        self.inputs.iter().filter_map(|(_, source)| match source {
            Source::Fixed(span, access) => Some((span, *access)),
            Source::Argument(_) => None,
        })
    }

    /// Enqueues them all. If one is refused or memory runs out, none takes place.
    ///
    /// # Safety
    /// `arguments` are stored on the context's device, and have the forms of the recorded examples.
    pub unsafe fn run(&mut self, context: &Context, arguments: &[Arc<Node>], number: f64) -> Result<()> {
        let (own, other, stream) = (self.device, context.device(), context.stream());
        ensure!(own == other, InvalidArgument, "the tensors are on {own}, but the scope is on {other}");
        self.fixed().try_for_each(|(span, access)| span.begin_unvouched(access))?;

        // Under this lock, no argument moves to a copy.
        let mut evaluator = context.evaluator.lock(stream.timeout())?;
        let given: Vec<_> =
            arguments.iter().map(|node| node.span().expect("an argument is stored")).collect();
        let (memory, segments) = (&self.executable.memory, Segments::new(stream, &self.executable.memory)?);
        for (node, source) in self.inputs.iter().filter_map(|(node, source)| Some(((*node)?, source))) {
            self.addresses[node] = match source {
                Source::Fixed(span, _) => span.address(),
                &Source::Argument(position) => given[position].address(),
            };
        }
        for &(node, home) in &memory.homes {
            let (ValueLocation::Shared(slot) | ValueLocation::Lent(slot)) = home else {
                unreachable!("nothing is held, and there is no library call")
            };
            self.addresses[node] = segments.address(slot);
        }
        self.number.into_iter().for_each(|node| self.scalars[node] = number.to_bits());
        let launch = &mut evaluator.arguments;
        self.executable
            .bind(launch, &segments, &self.addresses, &self.scalars, |root| self.destinations[root]);
        let spans = self.fixed().chain(given.iter().map(|span| (span, Access::Read)));
        let uses = spans.map(|(span, access)| (&span.storage, access)).chain(segments.uses());
        let offer = stream.offer_to_work();
        // SAFETY: the plan was made for this device, these tensors and arguments of these forms.
        unsafe { self.executable.sequence.launch(stream, uses, launch, &mut 0) }?;
        drop(evaluator);
        drop(offer);
        let written = self.fixed().filter(|&(_, access)| access == Access::Write);
        context.await_shared(written.map(|(span, _)| &span.storage))
    }
}
