//! The backward pass: visits the history newest first, and undoes broadcasting in one place.

use std::collections::BinaryHeap;
use std::sync::Arc;

use smallvec::SmallVec;

use super::tape::{History, Rule, Step};
use super::{Sink, Tape, Var};
use crate::error::{Result, bail, ensure};
use crate::graph::{Node, Primitive};

/// Evaluates a node whose graph has grown long, so that a long pass stays in bounded pieces.
pub trait Evaluator: Send + Sync {
    fn evaluate_node(&self, node: &Arc<Node>) -> Result<()>;
}

#[derive(Clone, Copy)]
pub enum Wanted<'a> {
    /// Every value that has a sink.
    Sinks,
    Only(&'a [Arc<Tape>]),
}

pub struct Pass<'a> {
    pub wanted: Wanted<'a>,
    pub keep_graph: bool,
    /// Gives the gradients histories, so that they can be differentiated in turn.
    pub differentiable: bool,
}

struct Visit {
    tape: Arc<Tape>,
    step: Option<Step>,
    freed: bool,
    sink: Option<Arc<dyn Sink>>,
    is_goal: bool,
    /// It is a goal, or leads to one.
    needed: bool,
    /// One for each shape that it was broadcast to, so that each is summed once.
    contributions: SmallVec<[Var; 1]>,
    evaluator: Option<Arc<dyn Evaluator>>,
    gradient: Option<Var>,
}

/// The gradients of a pass, before anyone has received them.
pub struct Gradients(Vec<Visit>);

fn position(visits: &[Visit], tape: &Tape) -> Option<usize> {
    visits.binary_search_by(|visit| tape.number.cmp(&visit.tape.number)).ok()
}

impl Visit {
    fn contribute(&mut self, gradient: &Var, evaluator: &dyn Evaluator) -> Result<()> {
        let gradient = gradient.cast(self.tape.dtype.accumulator());
        match self.contributions.iter_mut().find(|earlier| earlier.shape() == gradient.shape()) {
            Some(earlier) => *earlier = settled(earlier.with(Primitive::Add, &gradient), evaluator)?,
            None => self.contributions.push(gradient),
        }
        Ok(())
    }

    fn total(&mut self) -> Option<Var> {
        let sums = self
            .contributions
            .drain(..)
            .map(|own| if *own.shape() == self.tape.shape { own } else { own.sum_to(&self.tape.shape) });
        sums.reduce(|total, sum| total.with(Primitive::Add, &sum))
    }
}

fn settled(value: Var, evaluator: &dyn Evaluator) -> Result<Var> {
    if value.node.is_overdue() {
        evaluator.evaluate_node(&value.node)?;
    }
    Ok(value)
}

impl Pass<'_> {
    /// Everything behind `root`, newest first, with what is needed marked.
    fn survey(&self, root: &Arc<Tape>) -> Result<Vec<Visit>> {
        let mut goals: Vec<_> = if let Wanted::Only(tapes) = self.wanted {
            tapes.iter().map(|tape| tape.number).collect()
        } else {
            Vec::new()
        };
        goals.sort_unstable();
        let mut visits = Vec::with_capacity(8);
        let mut frontier = BinaryHeap::from([Arc::clone(root)]);
        // Nothing older than the oldest goal can lead to one.
        while let Some(tape) =
            frontier.pop().filter(|tape| goals.first().is_none_or(|&oldest| tape.number >= oldest))
        {
            let number = tape.number;
            if visits.last().is_some_and(|last: &Visit| last.tape == tape) {
                continue;
            }
            let (step, freed) = match &*tape.history.lock() {
                History::Step(step) => (Some(step.clone()), false),
                other => (None, matches!(other, History::Freed)),
            };
            let parents = step.iter().flat_map(|step| &step.inputs).filter_map(|input| input.tape.as_ref());
            parents.for_each(|parent| frontier.push(Arc::clone(parent)));
            let sink =
                matches!(self.wanted, Wanted::Sinks).then(|| tape.sink.lock().as_ref()?.upgrade()).flatten();
            let is_goal = sink.is_some() || goals.binary_search(&number).is_ok();
            let freed = freed && goals.first() != Some(&number);
            visits.push(Visit {
                tape,
                step,
                freed,
                sink,
                is_goal,
                needed: false,
                contributions: SmallVec::new(),
                evaluator: None,
                gradient: None,
            });
        }
        for at in (0..visits.len()).rev() {
            if visits[at].freed {
                bail!(
                    WrongState,
                    "an earlier backward pass has freed this graph; give that one GPURDMA_GRAD_KEEP_GRAPH, or detach what is carried between steps"
                );
            }
            let leads_on = Self::wanted_inputs(&visits, visits[at].step.as_ref()).contains(&true);
            if let Some(Step { rule: Rule::Custom(rule), .. }) =
                visits[at].step.as_ref().filter(|_| leads_on && self.differentiable)
            {
                ensure!(
                    rule.is_differentiable(),
                    Unsupported,
                    "the gradient of a custom op cannot be differentiated again"
                );
            }
            visits[at].needed = leads_on || visits[at].is_goal;
        }
        Ok(visits)
    }

    fn wanted_inputs(visits: &[Visit], step: Option<&Step>) -> SmallVec<[bool; 8]> {
        let is_needed = |input: &Var| {
            input.tape.as_ref().and_then(|tape| position(visits, tape)).is_some_and(|at| visits[at].needed)
        };
        step.map_or(&[][..], |step| &step.inputs).iter().map(is_needed).collect()
    }

    /// `upstream` is the gradient of the value that `root` is the history of.
    pub fn run(
        &self,
        root: &Arc<Tape>,
        upstream: &Var,
        first_evaluator: &dyn Evaluator,
    ) -> Result<Gradients> {
        let mut visits = self.survey(root)?;
        if let Some(first) = visits.first_mut() {
            first.contribute(
                &if self.differentiable { upstream.clone() } else { upstream.detached() },
                first_evaluator,
            )?;
        }
        for at in 0..visits.len() {
            let (step, inherited) = (visits[at].step.take(), visits[at].evaluator.take());
            let Some(gradient) = visits[at].total() else { continue };
            let gradient = settled(gradient, inherited.as_deref().unwrap_or(first_evaluator))?;
            if visits[at].is_goal {
                visits[at].gradient = Some(gradient.cast(visits[at].tape.dtype));
            }
            let wanted = Self::wanted_inputs(&visits, step.as_ref());
            let Some(mut step) = step.filter(|_| wanted.contains(&true)) else { continue };
            let parents: SmallVec<[_; 3]> =
                step.inputs.iter().map(|input| position(&visits, input.tape.as_ref()?)).collect();
            if !self.differentiable {
                step.inputs.iter_mut().for_each(|input| input.tape = None);
            }
            let output = Var {
                node: Arc::clone(&step.output),
                tape: self.differentiable.then(|| Arc::clone(&visits[at].tape)),
            };
            let evaluator =
                if let Rule::Custom(rule) = &step.rule { rule.evaluator().or(inherited) } else { inherited };
            for ((gradient, parent), wanted) in
                step.gradients(&output, &gradient, &wanted)?.into_iter().zip(parents).zip(wanted)
            {
                if let (Some(gradient), Some(parent), true) = (gradient, parent, wanted) {
                    visits[parent].contribute(&gradient, evaluator.as_deref().unwrap_or(first_evaluator))?;
                    visits[parent].evaluator.clone_from(&evaluator);
                }
            }
            visits[at].freed = !self.keep_graph;
        }
        Ok(Gradients(visits))
    }
}

impl Gradients {
    /// `None` if the root does not depend on it.
    pub fn of(&self, tape: &Tape) -> Option<Var> {
        self.0[position(&self.0, tape)?].gradient.clone()
    }

    pub fn sinks(&self) -> impl Iterator<Item = (&dyn Sink, &Arc<Node>)> {
        self.0.iter().filter_map(|visit| Some((visit.sink.as_deref()?, &visit.gradient.as_ref()?.node)))
    }

    /// Frees the steps that the pass went through, unless it keeps the graph.
    pub fn finish(self) {
        for visit in self.0.iter().filter(|visit| visit.freed) {
            let step = std::mem::replace(&mut *visit.tape.history.lock(), History::Freed);
            drop(step);
        }
    }
}
