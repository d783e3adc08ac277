//! One evaluation: capture the graph, find its plan, take all its memory, and only then launch.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Context;
use super::context::Assignment;
use super::evaluator::{EvaluatorState, Executable};
use super::indices::NodeDoubts;
use super::watch::{Watch, preserve};
use crate::device::{Access, Span, Storage, Stream, heap};
use crate::error::{Result, error};
use crate::fuse::{MemoryPlan, Plan, PlanBuffer, SegmentOffset, ValueLocation};
use crate::graph::{Capture, Node};

/// Stored nodes, each with the number of the assignment that overwrites its bytes.
type Readers = SmallVec<[(usize, Arc<Node>); 8]>;

/// The memory that a plan's short-lived values share.
#[derive(Default)]
pub(super) struct Segments(SmallVec<[Arc<Storage>; 2]>);

impl Segments {
    pub fn new(stream: &Stream, memory: &MemoryPlan) -> Result<Self> {
        let mut segments = Self::default();
        for &bytes in &memory.segments {
            segments.0.push(Storage::on_stream(stream, bytes).map_err(|cause| {
                let all: usize = memory.segments.iter().sum();
                cause.context(format_args!("the {all} bytes of an evaluation's intermediate values"))
            })?);
        }
        Ok(segments)
    }

    pub fn uses(&self) -> impl Iterator<Item = (&Arc<Storage>, Access)> + Clone {
        self.0.iter().map(|segment| (segment, Access::Write))
    }

    pub fn address(&self, slot: SegmentOffset) -> usize {
        self.0.get(slot.segment).map_or(0, |segment| segment.address() + slot.offset)
    }
}

impl Drop for Segments {
    /// The pool hands out first what it got last, so the next step has the same addresses and can be replayed.
    fn drop(&mut self) {
        self.0.reverse();
    }
}

pub(super) struct Evaluation<'a> {
    context: &'a Context,
    pub assignments: &'a [Assignment],
    /// Readers of what an assignment overwrites that nothing will need afterwards, so they got no copy.
    doomed: Readers,
    /// The assignments that have been enqueued.
    done: SmallVec<[usize; 8]>,
    /// The caller's memory, whose release callbacks must not run under the evaluator's lock.
    pub borrowed: Vec<Span>,
    /// More roots, which the caller lets go before it does `segments`.
    pub brief: &'a [Arc<Node>],
    pub segments: Segments,
}

impl<'a> Evaluation<'a> {
    pub fn new(context: &'a Context, assignments: &'a [Assignment]) -> Self {
        Self {
            context,
            assignments,
            doomed: SmallVec::new(),
            done: SmallVec::new(),
            borrowed: Vec::new(),
            brief: &[],
            segments: Segments::default(),
        }
    }

    /// On failure, `done` says which assignments took place.
    pub fn attempt(&mut self, evaluator: &mut EvaluatorState, roots: &[Arc<Node>]) -> Result<()> {
        // A panic must not leave its nodes for the next evaluation.
        let outcome = crate::error::catch_panic(|| self.execute(evaluator, roots));
        evaluator.capture.clear();
        for (_, reader) in self.doomed.iter().filter(|(root, _)| outcome.is_err() && self.done.contains(root))
        {
            reader.lose(&error!(
                WrongState,
                "this value needs memory that a failed evaluation has overwritten; compute it afresh"
            ));
        }
        outcome
    }

    pub fn left_undone(&self) -> impl Iterator<Item = &'a Assignment> {
        self.assignments
            .iter()
            .enumerate()
            .filter(|(root, _)| !self.done.contains(root))
            .map(|(_, left)| left)
    }

    /// Fills `capture`. Gives who reads what each assignment overwrites.
    pub fn capture(&self, capture: &mut Capture, roots: &[Arc<Node>]) -> Result<Readers> {
        for Assignment { node, place, .. } in self.assignments {
            // Another context may have evaluated it already, on the way to something else.
            capture.assign(&if node.depth() == 0 { node.copy() } else { Arc::clone(node) }, place)?;
        }
        roots.iter().try_for_each(|root| capture.want(root))?;
        self.brief.iter().try_for_each(|root| capture.want_briefly(root))?;
        capture.find_held();
        let mut readers = Readers::new();
        for (root, Assignment { place, .. }) in self.assignments.iter().enumerate() {
            let own = Watch::of(&place.span).readers(&place.span.bytes);
            capture.find_aliases(root, place, &own);
            own.into_iter().for_each(|reader| readers.push((root, reader)));
        }
        capture.finish(self.context.allows_tf32());
        Ok(readers)
    }

    fn execute(&mut self, evaluator: &mut EvaluatorState, roots: &[Arc<Node>]) -> Result<()> {
        let readers = self.capture(&mut evaluator.capture, roots)?;
        let spans = evaluator.capture.spans.iter().flatten();
        self.borrowed.extend(spans.filter(|span| span.storage.is_borrowed()).cloned());
        if evaluator.capture.roots.is_empty() {
            return Ok(());
        }
        let EvaluatorState { plans, capture, addresses, arguments } = evaluator;
        let (executable, stream) = (plans.executable(capture, self.context.device())?, self.context.stream());
        let Executable { plan, memory, sequence, .. } = &*executable;
        let mut survivors = Vec::new();
        for (root, reader) in readers {
            match capture.number(&reader) {
                Some(number) if !plan.lasts[number] => self.doomed.push((root, reader)),
                _ => survivors.push(reader),
            }
        }
        preserve(&survivors, stream)?;
        let doubts = NodeDoubts::of(capture);
        self.allocate(memory, capture, addresses)?;
        // For the launches' arguments and jobs. The results may have taken what was free.
        heap::check_room(capture.nodes.len() + plan.steps.len(), 256)?;
        let destination = |root: usize| self.assignments[root].place.span.address();
        executable.bind(arguments, &self.segments, addresses, &capture.scalars, destination);

        let inputs = capture.spans.iter().enumerate().filter_map(|(node, span)| {
            span.as_ref()
                .filter(|_| capture.inputs(node).len() == 0)
                .map(|span| (&span.storage, Access::Read))
        });
        let results = memory.homes.iter().filter(|(_, home)| *home == ValueLocation::Own);
        let results = results.filter_map(|&(node, _)| capture.spans[node].as_ref());
        let written = results.chain(self.assignments.iter().map(|assignment| &assignment.place.span));
        let written = written.map(|span| (&span.storage, Access::Write)).chain(self.segments.uses());
        let mut started = 0;
        // SAFETY: the plan was made for this device and for a key with these sizes and alignments.
        let outcome = unsafe { sequence.launch(stream, inputs.chain(written), arguments, &mut started) };
        self.complete(plan, started, capture, &doubts);
        outcome
    }

    /// Gives each node that the plan writes its address, and each that lasts its span.
    fn allocate(
        &mut self,
        memory: &MemoryPlan,
        capture: &mut Capture,
        addresses: &mut Vec<usize>,
    ) -> Result<()> {
        let stream = self.context.stream();
        self.segments = Segments::new(stream, memory)?;
        let segments = &self.segments;
        addresses.clear();
        addresses.extend(capture.spans.iter().map(|span| span.as_ref().map_or(0, Span::address)));
        for &(number, home) in &memory.homes {
            let node = &capture.nodes[number];
            (addresses[number], capture.spans[number]) = match home {
                ValueLocation::Shared(slot) => (segments.address(slot), None),
                ValueLocation::Lent(slot) => {
                    let storage = Arc::clone(&segments.0[slot.segment]);
                    (
                        segments.address(slot),
                        Some(Span { storage, bytes: slot.offset..slot.offset + node.bytes() }),
                    )
                }
                ValueLocation::Within(call, offset) => (
                    addresses[call] + offset,
                    capture.spans[call].as_ref().map(|all| all.part(offset..offset + node.bytes())),
                ),
                ValueLocation::Own => {
                    heap::check()?;
                    let storage = Storage::on_stream(stream, node.bytes()).map_err(|cause| {
                        cause.context(format_args!("a result of shape {} in {}", node.shape, node.dtype))
                    })?;
                    (storage.address(), Some(Span::whole(storage)))
                }
            };
        }
        Ok(())
    }

    /// Lets nodes and assignments know what the first `started` steps have done for them.
    fn complete(&mut self, plan: &Plan, started: usize, capture: &mut Capture, doubts: &NodeDoubts) {
        for step in &plan.steps[..started] {
            for &(number, buffer) in &step.completes {
                let node = &capture.nodes[number];
                match buffer {
                    PlanBuffer::Node(_) => {
                        let span =
                            capture.spans[number].take().expect("a lasting node has memory of its own");
                        doubts.pass_on(number, &span, true);
                        node.store(span, true);
                    }
                    PlanBuffer::Destination(root) if self.assignments[root].place.layout.is_dense() => {
                        let span = &self.assignments[root].place.span;
                        node.store(span.clone(), false);
                        Watch::protect(node, span, self.context.stream());
                    }
                    PlanBuffer::Destination(_) => {}
                }
            }
            for &buffer in &step.writes {
                if let PlanBuffer::Destination(root) = buffer {
                    doubts.pass_on(capture.roots[root].node, &self.assignments[root].place.span, false);
                    self.done.push(root);
                }
            }
        }
    }
}
