//! Evaluation: what starts one, and what becomes of deferred assignments when it fails.

use std::sync::Arc;

use smallvec::SmallVec;

use super::context::{Assignment, listener};
use super::evaluator::EvaluatorState;
use super::run::{Evaluation, Segments};
use super::watch::Watch;
use super::{Context, Tensor};
use crate::autograd::Evaluate;
use crate::device::{Span, Storage, heap};
use crate::diagnostics::profile;
use crate::error::{Error, Result};
use crate::graph::small_list::CollectSmall;
use crate::graph::{Node, Place};

type Nodes = SmallVec<[Arc<Node>; 8]>;

impl Context {
    /// Enqueues what stores `nodes`, and with it the deferred assignments.
    pub(super) fn store(&self, nodes: &[Arc<Node>]) -> Result<()> {
        self.store_with_brief(nodes, &[]).map(drop)
    }

    /// [`Context::store`], where the `brief` nodes may lie in the segments that it gives.
    fn store_with_brief(&self, nodes: &[Arc<Node>], brief: &[Arc<Node>]) -> Result<Segments> {
        for node in nodes.iter().chain(brief).filter(|node| node.shape.count() == 0) {
            node.store(Span::whole(Storage::on_stream(self.stream(), 0)?), true);
        }
        let mut evaluator = self.evaluator.lock(self.stream().timeout())?;
        let mut agenda = self.agenda.lock();
        if !agenda.failed.is_empty() {
            drop((agenda, evaluator));
            self.report_failed(|owner| Some(owner) == listener())?;
            evaluator = self.evaluator.lock(self.stream().timeout())?;
            agenda = self.agenda.lock();
        }
        let assignments = std::mem::take(&mut agenda.assignments);
        drop(agenda);
        if assignments.is_empty() && nodes.is_empty() && brief.is_empty() {
            return Ok(Segments::default());
        }
        let _range = profile::range(c"gpurdma eval");
        let offer = self.stream().offer_to_work();
        let mut run = Evaluation::new(self, &assignments);
        run.brief = brief;
        let outcome =
            run.attempt(&mut evaluator, nodes).map_err(|cause| self.recover(&mut evaluator, &mut run, cause));
        if outcome.is_ok() {
            assignments.iter().for_each(|assignment| Watch::settle(&assignment.place));
        }
        drop(evaluator);
        drop(offer);
        outcome.map(|()| run.segments)
    }

    /// After `failed`. The calling thread's assignments are dropped, as the error says, so that it can
    /// repeat its step. Those of other threads are tried by themselves, since their owners hear nothing.
    #[cold]
    fn recover(&self, evaluator: &mut EvaluatorState, failed: &mut Evaluation, cause: Error) -> Error {
        let caller = listener();
        failed.segments = Segments::default();
        let others: Vec<_> =
            failed.left_undone().filter(|left| Some(left.owner) != caller).cloned().collect();
        let mut lost = Vec::new();
        for own in others.chunk_by(|first, second| first.owner == second.owner) {
            let mut run = Evaluation::new(self, own);
            if let Err(cause) = run.attempt(evaluator, &[]) {
                lost.extend(run.left_undone().map(|left| (left.owner, left.place.clone(), cause.clone())));
            }
            failed.borrowed.append(&mut run.borrowed);
        }
        for Assignment { place, .. } in failed.assignments {
            let is_this = |(_, other, _): &(_, Place, _)| other.span.address() == place.span.address();
            if lost.iter().any(is_this) { Watch::forget_value(place) } else { Watch::settle(place) }
        }
        self.agenda.lock().failed.append(&mut lost);
        let own = failed.assignments.iter().filter(|assignment| Some(assignment.owner) == caller).count();
        match failed.left_undone().filter(|left| Some(left.owner) == caller).count() {
            0 => cause,
            dropped if dropped == own => {
                cause.context(format_args!("{own} deferred assignment(s) were dropped"))
            }
            dropped => cause.context(format_args!("{dropped} of {own} deferred assignment(s) were dropped")),
        }
    }

    /// Fails if assignments of the threads that `is_asked_for` picks were dropped in other threads' calls.
    pub(super) fn report_failed(&self, is_asked_for: impl Fn(u64) -> bool) -> Result<()> {
        let failed: Vec<_> =
            self.agenda.lock().failed.extract_if(.., |(owner, ..)| is_asked_for(*owner)).collect();
        failed.iter().for_each(|(_, place, _)| Watch::settle(place));
        failed.first().map_or(Ok(()), |(.., cause)| {
            Err(cause.clone().context(format_args!("{} deferred assignment(s) were dropped", failed.len())))
        })
    }

    /// Enqueues what makes `nodes` readable without a kernel, and what backward passes have made.
    pub(super) fn evaluate_nodes(&self, mut nodes: Nodes, with_expected: bool) -> Result<()> {
        if with_expected {
            self.take_expected(&mut nodes)?;
        }
        self.store(&Self::unreadable(nodes))
    }

    fn take_expected(&self, nodes: &mut Nodes) -> Result<()> {
        // The list keeps its memory, and no tensor is dropped under its lock.
        let mut agenda = self.agenda.lock();
        if !agenda.expected.is_empty() {
            heap::check_room(agenda.expected.len() + nodes.len(), 64)?;
        }
        let expected: SmallVec<[_; 8]> = agenda.expected.drain(..).gather();
        drop(agenda);
        expected.iter().filter_map(|base| base.upgrade()?.lazy_node()).for_each(|node| nodes.push(node));
        Ok(())
    }

    /// [`Context::flush`] that also stores `nodes` for `user`, who enqueues what reads them and keeps none.
    /// They can then lie where the evaluation's intermediate values were.
    pub fn with_stored<T>(
        &self,
        nodes: Vec<Arc<Node>>,
        user: impl FnOnce(&[Arc<Node>]) -> Result<T>,
    ) -> Result<T> {
        let mut expected = Nodes::new();
        self.take_expected(&mut expected)?;
        let segments = self.store_with_brief(&Self::unreadable(expected), &nodes)?;
        let outcome = user(&nodes);
        drop((nodes, segments));
        outcome
    }

    pub(super) fn unreadable(nodes: Nodes) -> Nodes {
        nodes.into_iter().filter_map(Node::into_work).gather()
    }

    pub(super) fn lazy_nodes(&self, tensors: &[&Tensor]) -> Result<Nodes> {
        tensors.iter().try_for_each(|tensor| tensor.check_device(self))?;
        Ok(tensors.iter().filter_map(|tensor| tensor.base.lazy_node()).gather())
    }

    /// Enqueues `tensors` in one plan with pending gradients and deferred assignments.
    pub fn evaluate(&self, tensors: &[&Tensor]) -> Result<()> {
        self.evaluate_nodes(self.lazy_nodes(tensors)?, true)
    }

    /// [`Context::evaluate`] that leaves other gradients for later.
    pub fn evaluate_only(&self, tensors: &[&Tensor]) -> Result<()> {
        self.evaluate_nodes(self.lazy_nodes(tensors)?, false)
    }

    /// Enqueues pending gradients and deferred assignments.
    pub fn flush(&self) -> Result<()> {
        // With nothing to enqueue, a full heap is no failure.
        let _ = self.check_heap();
        self.evaluate(&[])
    }

    pub fn start_assignments(&self) -> Result<()> {
        self.store(&[])
    }
}

impl Evaluate for Context {
    fn evaluate_node(&self, node: &Arc<Node>) -> Result<()> {
        self.store(std::slice::from_ref(node))
    }
}
