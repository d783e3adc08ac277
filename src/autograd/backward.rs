//! The backward pass: visits the history newest first, and undoes broadcasting in one place.

use std::collections::BTreeMap;
use std::collections::binary_heap::{BinaryHeap, PeekMut};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::rearrange::SliceUpdate;
use super::tape::{History, Rule, Step};
use super::{Sink, Tape, Var};
use crate::device::heap;
use crate::error::{Result, bail, ensure};
use crate::graph::small_list::CollectSmall;
use crate::graph::{Node, Primitive};
use crate::shape::{Axes, Layout};

const MAX_LAZY_SCATTERS: u8 = 4;
/// The most heap that lists take for each visit while they grow, and that the gradient of one input or piece takes.
const VISIT_BYTES: usize = 512;
const GRADIENT_BYTES: usize = 2 << 10;

/// Evaluates a node whose graph has grown long, so that a long pass stays in bounded pieces.
pub trait Evaluate: Send + Sync {
    fn evaluate_node(&self, node: &Arc<Node>) -> Result<()>;
}

#[derive(Clone, Copy)]
pub enum Wanted<'a> {
    /// Every value that has a sink.
    Sinks,
    Only(&'a [Arc<Tape>]),
}

pub struct BackwardPass<'a> {
    pub wanted: Wanted<'a>,
    pub keep_graph: bool,
    /// Gives the gradients histories, so that they can be differentiated in turn.
    pub differentiable: bool,
}

struct Visit {
    /// The tape's, which a search would otherwise have to fetch.
    number: u64,
    tape: Arc<Tape>,
    step: Option<Arc<Step>>,
    /// For each input, its visit if that is needed.
    parents: SmallVec<[Option<u32>; 2]>,
    freed: bool,
    sink: Option<Arc<dyn Sink>>,
    is_goal: bool,
    /// It is a goal, or leads to one.
    needed: bool,
    /// One for each shape that it was broadcast to, so that each is summed once.
    contributions: SmallVec<[Var; 1]>,
    /// Gradients of some of its elements, each with their row-major numbers. They are put together once.
    pieces: Vec<(Layout, Var)>,
    /// How many scatters in a row have stored into it.
    later_scatters: u8,
    /// Set once a lookup in it has contributed.
    lookups: Option<Box<Lookups>>,
    evaluator: Option<Arc<dyn Evaluate>>,
    /// In the accumulator's type.
    gradient: Option<Var>,
}

/// The gradients of lookups in one table, which share a scatter, so that each costs only its own size.
#[derive(Default)]
struct Lookups {
    /// By axis, and by the indices' sizes on the other axes: the indices, and the gradients.
    groups: BTreeMap<(usize, Vec<i64>), [Vec<Var>; 2]>,
    elements: i64,
}

/// The gradients of a pass, before anyone has received them.
pub struct Gradients(Vec<Visit>);

impl Visit {
    fn contribute(&mut self, gradient: Var, evaluator: &dyn Evaluate) -> Result<()> {
        let gradient = gradient.into_dtype(self.tape.dtype.accumulator());
        match self.contributions.iter_mut().find(|earlier| earlier.shape() == gradient.shape()) {
            Some(earlier) => *earlier = settled(earlier.with(Primitive::Add, &gradient), evaluator)?,
            None => self.contributions.push(gradient),
        }
        Ok(())
    }

    /// Lookups wait for each other until their gradients are as large as the table.
    fn add_lookup(
        &mut self,
        axis: usize,
        indices: &Arc<Node>,
        gradient: Var,
        evaluator: &dyn Evaluate,
    ) -> Result<()> {
        let lookups = self.lookups.get_or_insert_default();
        lookups.elements += gradient.shape().count();
        let group =
            lookups.groups.entry((axis, indices.shape.without(Axes::one(axis)).to_vec())).or_default();
        group[0].push(Arc::clone(indices).into());
        group[1].push(gradient);
        if lookups.elements < self.tape.shape.count() { Ok(()) } else { self.scatter_lookups(evaluator) }
    }

    fn whole_contribution(&self) -> Option<usize> {
        self.contributions.iter().position(|own| *own.shape() == self.tape.shape)
    }

    /// They go into what has been contributed so far, which spares a pass over the table.
    fn scatter_lookups(&mut self, evaluator: &dyn Evaluate) -> Result<()> {
        let Some(lookups) = self.lookups.as_deref_mut().map(std::mem::take) else { return Ok(()) };
        lookups.groups.into_iter().try_for_each(|((axis, _), group)| {
            heap::check_room(group[0].len(), GRADIENT_BYTES)?;
            let [indices, gradient] = group.map(|parts| match &parts[..] {
                [only] => only.clone(),
                _ => Var::joined(&Vec::from_iter(parts.iter().rev()), axis),
            });
            let base = self.whole_contribution().map(|at| self.contributions.remove(at));
            let gradient = gradient.into_dtype(self.tape.dtype.accumulator());
            let total = gradient.scatter(base.as_ref(), self.tape.shape, axis, &indices.node, true);
            self.contribute(settled(total, evaluator)?, evaluator)
        })
    }

    /// Takes the pieces, with those of one layout summed.
    fn summed_pieces(&mut self, evaluator: &dyn Evaluate) -> Result<(Vec<Layout>, Vec<Var>)> {
        let (mut places, mut layouts, mut parts) = (FxHashMap::default(), Vec::new(), Vec::<Var>::new());
        for (layout, piece) in std::mem::take(&mut self.pieces) {
            let piece = piece.into_dtype(self.tape.dtype.accumulator());
            let place = *places.entry(layout).or_insert(parts.len());
            match parts.get_mut(place) {
                Some(earlier) => *earlier = settled(earlier.with(Primitive::Add, &piece), evaluator)?,
                None => (layouts.push(layout), parts.push(piece)).1,
            }
        }
        Ok((layouts, parts))
    }

    /// Turns the pieces into one contribution.
    fn join_pieces(&mut self, evaluator: &dyn Evaluate) -> Result<()> {
        let (layouts, parts) = self.summed_pieces(evaluator)?;
        self.contribute(Var::concat_at(self.tape.shape, &Vec::from_iter(&parts), layouts.into()), evaluator)
    }

    fn total(&mut self) -> Option<Var> {
        let sums = std::mem::take(&mut self.contributions)
            .into_iter()
            .map(|own| if *own.shape() == self.tape.shape { own } else { own.sum_to(&self.tape.shape) });
        sums.reduce(|total, sum| total.with(Primitive::Add, &sum))
    }
}

fn settled(value: Var, evaluator: &dyn Evaluate) -> Result<Var> {
    if value.node.is_overdue() {
        evaluator.evaluate_node(&value.node)?;
    }
    Ok(value)
}

impl BackwardPass<'_> {
    /// Everything behind `root`, newest first, with what is needed marked.
    fn survey(&self, root: &Arc<Tape>) -> Result<Vec<Visit>> {
        let only = if let Wanted::Only(tapes) = self.wanted { tapes } else { &[] };
        let mut goals = only.iter().map(|tape| tape.number).gather::<[_; 8]>();
        goals.sort_unstable();
        // Within what malloc keeps at hand.
        let mut visits = Vec::<Visit>::with_capacity(1000 / size_of::<Visit>());
        // The number of a tape that is still to come, with the visit and the input that lead to it.
        let mut frontier = BinaryHeap::<(u64, u32, u32)>::with_capacity(8);
        // Nothing older than the oldest goal can lead to one.
        let is_of_use = |tape: &Tape| goals.first().is_none_or(|&oldest| tape.number >= oldest);
        let mut next = is_of_use(root).then(|| Arc::clone(root));
        while let Some(tape) = next {
            let (number, at) = (tape.number, visits.len() as u32);
            while let Some(edge) = frontier.peek_mut().filter(|edge| edge.0 == number) {
                let (_, user, input) = PeekMut::pop(edge);
                visits[user as usize].parents[input as usize] = Some(at);
            }
            if tape.is_cut() {
                return Err(Tape::cut_error());
            }
            let (step, freed) = match &*tape.history.lock() {
                History::Step(step) => (Some(Arc::clone(step)), false),
                other => (None, matches!(other, History::Freed)),
            };
            heap::check_growth(visits.len(), VISIT_BYTES)?;
            heap::check_room(step.as_ref().map_or(0, |step| step.parents.len()), VISIT_BYTES)?;
            let parents = step.iter().flat_map(|step| &step.parents).zip(0..).map(|(parent, input)| {
                let parent = parent.as_deref().filter(|parent| is_of_use(parent));
                parent.inspect(|parent| frontier.push((parent.number, at, input)));
                None
            });
            let parents = parents.gather();
            let sink =
                matches!(self.wanted, Wanted::Sinks).then(|| tape.sink.lock().as_ref()?.upgrade()).flatten();
            let is_goal = sink.is_some() || goals.binary_search(&number).is_ok();
            let freed = freed && goals.first() != Some(&number);
            visits.push(Visit {
                number,
                tape,
                step,
                parents,
                freed,
                sink,
                is_goal,
                needed: false,
                contributions: SmallVec::new(),
                pieces: Vec::new(),
                later_scatters: 0,
                lookups: None,
                evaluator: None,
                gradient: None,
            });
            next = frontier.peek().and_then(|&(_, user, input)| {
                visits[user as usize].step.as_ref()?.parents[input as usize].clone()
            });
        }
        for at in (0..visits.len()).rev() {
            if visits[at].freed {
                bail!(
                    WrongState,
                    "an earlier backward pass has freed this graph; give that one GPURDMA_GRAD_KEEP_GRAPH, or detach what is carried between steps"
                );
            }
            for input in 0..visits[at].parents.len() {
                visits[at].parents[input] =
                    visits[at].parents[input].filter(|&own| visits[own as usize].needed);
            }
            let leads_on = visits[at].parents.iter().any(Option::is_some);
            if let Some(Step { rule: Rule::Custom(rule), .. }) =
                visits[at].step.as_deref().filter(|_| leads_on && self.differentiable)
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

    /// Hands the pieces of a view or a cast to what it views, so that a slice of it costs only its own size.
    fn pass_pieces_on(
        &self,
        visits: &mut [Visit],
        at: usize,
        step: Option<&Step>,
        evaluator: &Option<Arc<dyn Evaluate>>,
    ) {
        let (earlier, later) = visits.split_at_mut(at + 1);
        let visit = &mut earlier[at];
        let (Some(window), [Some(parent)], false) =
            (step.and_then(|step| step.window(&visit.tape.shape)), &visit.parents[..], visit.is_goal)
        else {
            return;
        };
        let parent = &mut later[*parent as usize - at - 1];
        visit.pieces.retain(|(layout, piece)| {
            window.through(layout).map(|layout| parent.pieces.push((layout, piece.clone()))).is_none()
        });
        parent.evaluator.clone_from(evaluator);
        visit.freed = !self.keep_graph;
    }

    /// Shares the pieces of a slice update out between its base and its values, so that a buffer that is
    /// filled in a loop never needs a whole gradient. Those that cannot be cut stay.
    fn share_pieces_out(
        &self,
        visits: &mut [Visit],
        at: usize,
        update: SliceUpdate,
        inherited: &Option<Arc<dyn Evaluate>>,
        evaluator: &dyn Evaluate,
    ) -> Result<()> {
        let (layouts, pieces) = visits[at].summed_pieces(evaluator)?;
        for (layout, piece) in layouts.into_iter().zip(pieces) {
            let Some(parts) = update.cut(&visits[at].tape.shape, &layout, &piece) else {
                visits[at].pieces.push((layout, piece));
                continue;
            };
            for (input, layout, part) in parts {
                let Some(parent) = visits[at].parents[input] else { continue };
                let parent = &mut visits[parent as usize];
                parent.evaluator.clone_from(inherited);
                if layout.shape == parent.tape.shape && layout.is_dense() {
                    parent.contribute(part, evaluator)?;
                } else if layout.shape.count() > 0
                    || parent.pieces.is_empty() && parent.contributions.is_empty()
                {
                    // An empty piece gives zeros to an input that would get nothing.
                    parent.pieces.push((layout, part));
                }
            }
        }
        visits[at].freed = visits[at].parents.iter().any(Option::is_some) && !self.keep_graph;
        Ok(())
    }

    /// `upstream` is the gradient of the value that `root` is the history of.
    pub fn run(&self, root: &Arc<Tape>, upstream: &Var, first_evaluator: &dyn Evaluate) -> Result<Gradients> {
        let mut visits = self.survey(root)?;
        if let Some(first) = visits.first_mut() {
            first.contribute(
                if self.differentiable { upstream.clone() } else { upstream.detached() },
                first_evaluator,
            )?;
        }
        for at in 0..visits.len() {
            let (step, inherited) = (visits[at].step.take(), visits[at].evaluator.take());
            heap::check_growth(at, VISIT_BYTES)?;
            heap::check_room(visits[at].parents.len() + visits[at].pieces.len(), GRADIENT_BYTES)?;
            let update = step.as_deref().and_then(Step::contiguous_update);
            let own_evaluator = inherited.as_deref().unwrap_or(first_evaluator);
            if !visits[at].pieces.is_empty() {
                match update.filter(|_| !visits[at].is_goal) {
                    Some(update) => {
                        self.share_pieces_out(&mut visits, at, update, &inherited, own_evaluator)?
                    }
                    None => self.pass_pieces_on(&mut visits, at, step.as_deref(), &inherited),
                }
            }
            if !visits[at].pieces.is_empty() {
                visits[at].join_pieces(own_evaluator)?;
            }
            visits[at].scatter_lookups(own_evaluator)?;
            let Some(gradient) = visits[at].total() else { continue };
            let gradient = settled(gradient, own_evaluator)?;
            if step.is_none() {
                // Nothing else needs a leaf's gradient, so it is moved and not cloned.
                visits[at].gradient = visits[at].is_goal.then_some(gradient);
                continue;
            }
            if visits[at].is_goal {
                visits[at].gradient = Some(gradient.clone());
            }
            if let Some(update) = update {
                visits[at].pieces.push((Layout::dense(*gradient.shape()), gradient));
                self.share_pieces_out(&mut visits, at, update, &inherited, own_evaluator)?;
                debug_assert!(visits[at].pieces.is_empty(), "a whole gradient can be cut");
                continue;
            }
            let parents = std::mem::take(&mut visits[at].parents);
            let wanted = parents.iter().map(Option::is_some).gather::<[_; 8]>();
            let Some(mut step) = step.filter(|_| wanted.contains(&true)) else { continue };
            visits[at].freed = !self.keep_graph;
            if let Some((window, parent)) = step
                .picks_a_part(gradient.shape())
                .then(|| step.window(gradient.shape()).zip(parents[0]))
                .flatten()
            {
                visits[parent as usize].pieces.push((window, gradient));
                visits[parent as usize].evaluator = inherited;
                continue;
            }
            if let (Rule::Gather(axis, indices), Some(table)) = (&step.rule, parents[0]) {
                let table = &mut visits[table as usize];
                if table.lookups.is_some() || table.whole_contribution().is_some() {
                    table.add_lookup(*axis, indices, gradient, own_evaluator)?;
                    table.evaluator = inherited;
                    continue;
                }
                table.lookups = Some(Box::default());
            }
            if self.differentiable {
                step = Arc::new(step.with_histories(&visits[at].tape));
            }
            let evaluator =
                if let Rule::Custom(rule) = &step.rule { rule.evaluator().or(inherited) } else { inherited };
            let mut gradients = step.gradients(&gradient, &wanted)?;
            if let (Rule::Scatter { adds: false, .. }, [Some(_), Some(base)]) = (&step.rule, &parents[..]) {
                // Each has a whole gradient of its own, which that of its values keeps alive while it is lazy.
                visits[*base as usize].later_scatters = visits[at].later_scatters.saturating_add(1);
                if let Some(values) =
                    gradients[0].as_ref().filter(|_| visits[at].later_scatters >= MAX_LAZY_SCATTERS)
                {
                    let evaluator = evaluator.as_deref().unwrap_or(first_evaluator);
                    [&gradient, values].into_iter().try_for_each(|own| evaluator.evaluate_node(&own.node))?;
                }
            }
            for (gradient, &parent) in gradients.iter_mut().zip(&parents) {
                if let (Some(gradient), Some(parent)) = (gradient.take(), parent) {
                    let parent = &mut visits[parent as usize];
                    parent.contribute(gradient, evaluator.as_deref().unwrap_or(first_evaluator))?;
                    parent.evaluator.clone_from(&evaluator);
                }
            }
        }
        // Whoever receives them casts and lists each.
        heap::check_room(visits.iter().filter(|visit| visit.is_goal).count(), GRADIENT_BYTES)?;
        Ok(Gradients(visits))
    }
}

impl Gradients {
    /// `None` if the root does not depend on it.
    pub fn of(&self, tape: &Tape) -> Option<Var> {
        let visit = &self.0[self.0.binary_search_by(|visit| tape.number.cmp(&visit.number)).ok()?];
        Some(visit.gradient.as_ref()?.cast(tape.dtype))
    }

    pub fn sinks(&self) -> impl Iterator<Item = (&dyn Sink, &Arc<Node>)> {
        self.0.iter().filter_map(|visit| Some((visit.sink.as_deref()?, &visit.gradient.as_ref()?.node)))
    }

    /// Frees the steps that the pass went through, unless it keeps the graph.
    pub fn finish(self) {
        for visit in self.0.iter().filter(|visit| visit.freed && !visit.tape.is_view) {
            let step = std::mem::replace(&mut *visit.tape.history.lock(), History::Freed);
            drop(step);
        }
    }
}
