//! One step: evaluates the gradients, and runs the update that fits them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::update::UpdateRecorder;
use super::{Optimizer, Weight, check_amount, counter};
use crate::device::{Access, heap};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::graph::Node;
use crate::group::{Collective, Label};
use crate::shape::Layout;
use crate::tensor::{ArgumentForm, AssignmentRecorder, CompiledAssignments, Context, Tensor};

/// It serves for as long as the same weights get gradients, and those lie in memory as before.
pub struct CompiledUpdate {
    /// For each gradient, the number of its weight and its elements in its argument.
    gradients: Vec<(usize, Layout)>,
    forms: Vec<ArgumentForm>,
    assignments: CompiledAssignments,
}

impl Optimizer {
    /// Each weight's gradient, if it has one. Those that do then have their state, and share no count with the others.
    fn take_gradients(&self, context: &Arc<Context>, slots: &mut [Weight]) -> Result<Vec<Option<Arc<Node>>>> {
        let gradients = slots.iter().map(|slot| slot.weights.take_grad()).collect::<Result<Vec<_>>>()?;
        let check_not_captured = |name: &str| {
            ensure!(
                !context.stream().is_captured(),
                Unsupported,
                "\"{name}\" starts or stops getting gradients in a captured step; run one such step before the capture"
            );
            Ok(())
        };
        let (updates, is_first) = (&self.counters.updates, !self.has_stepped.swap(true, Relaxed));
        let (mut unused, mut advancing) =
            (is_first.then(|| Arc::clone(updates)), vec![(Arc::clone(updates), None)]);
        for (slot, _) in slots.iter_mut().zip(&gradients).filter(|(_, gradient)| gradient.is_some()) {
            if !slot.has_state {
                check_not_captured(&slot.name).and_then(|()| self.allocate_state(slot))?;
            }
            if slot.count.is_none() && self.settings.rule.counts_updates() {
                if unused.is_none() {
                    unused = Some(check_not_captured(&slot.name).and_then(|()| counter(context, 0.0))?);
                }
                slot.count.clone_from(&unused);
            }
            let is_new = |own: &&Arc<Tensor>| !advancing.iter().any(|(count, _)| Arc::ptr_eq(count, own));
            advancing.extend(slot.count.as_ref().filter(is_new).map(|own| (Arc::clone(own), None)));
        }
        // Those that are left out go on with a copy.
        for (slot, _) in slots.iter_mut().zip(&gradients).filter(|(_, gradient)| gradient.is_none()) {
            let is_own = |count| slot.count.as_ref().is_some_and(|own| Arc::ptr_eq(count, own));
            let Some(at) = advancing.iter().position(|(count, _)| is_own(count)) else { continue };
            let (count, copy) = &mut advancing[at];
            if copy.is_none() {
                let made = check_not_captured(&slot.name).and_then(|()| count.cast(context, DType::F64))?;
                *copy = Some(made.begin(context, Access::Read).map(|_| made)?);
            }
            slot.count.clone_from(copy);
        }
        Ok(gradients)
    }

    /// `arguments` are the stored nodes that hold the `gradients`, and then the outcomes of index checks.
    fn compile(
        &self,
        context: &Context,
        slots: &[Weight],
        gradients: &[(usize, Layout)],
        arguments: &[Arc<Node>],
    ) -> Result<CompiledAssignments> {
        heap::check_room(arguments.len(), 32 << 10)?;
        let mut recorder = AssignmentRecorder::new(context);
        let mut argument = |at: usize, layout| recorder.argument(at, &arguments[at], layout);
        let outcomes: Vec<_> =
            (gradients.len()..arguments.len()).map(|at| argument(at, Layout::dense([].into()))).collect();
        let gradients = gradients.iter().enumerate();
        let gradients: Vec<_> =
            gradients.map(|(at, &(slot, layout))| (&slots[slot], argument(at, layout).widened())).collect();
        gradients.iter().try_for_each(|(slot, _)| slot.weights.check_writable(context))?;
        UpdateRecorder::new(self, &mut recorder, &outcomes).record(&gradients)?;
        recorder.compile()
    }

    /// Gives the numbers of the weights that it has updated.
    fn update(&self, context: &Arc<Context>, slots: &mut [Weight], rate: f64) -> Result<Vec<usize>> {
        heap::check_room(slots.len(), 1 << 10)?;
        // A failure may leave the weights with other counts than it has.
        let latest = self.compiled.lock().take();
        let (mut gradients, mut sources) = (Vec::with_capacity(slots.len()), Vec::with_capacity(slots.len()));
        for (slot, gradient) in self.take_gradients(context, slots)?.into_iter().enumerate() {
            let Some(gradient) = gradient else { continue };
            // The update widens and rearranges as it reads.
            let (source, layout) = gradient.unwidened().unwrap_or(gradient).source();
            gradients.push((slot, layout));
            sources.push(source);
        }
        context.with_stored(sources, |sources| {
            let captured = context.await_checks(sources)?;
            let arguments: Vec<_> = sources.iter().cloned().chain(captured.outcomes()).collect();
            let forms: Vec<_> = arguments.iter().map(|node| ArgumentForm::of(node)).collect();
            let mut assignments = match latest {
                Some(latest) if latest.gradients == gradients && latest.forms == forms => latest.assignments,
                _ => self.compile(context, slots, &gradients, &arguments)?,
            };
            // SAFETY: the context has stored the arguments, and they have the forms that it was compiled for.
            unsafe { assignments.run(context, &arguments, rate) }?;
            captured.attach_to(&self.counters.updates);
            let updated = gradients.iter().map(|&(slot, _)| slot).collect();
            *self.compiled.lock() = Some(CompiledUpdate { gradients, forms, assignments });
            Ok(updated)
        })
    }

    /// Uses up the gradients, and enqueues the updates after all that is pending.
    pub fn step(&self, context: &Arc<Context>, rate: f64) -> Result<()> {
        check_amount("the learning rate", rate)?;
        self.counters.updates.check_device(context)?;
        let mut slots = self.slots.lock();
        let updated = self.update(context, &mut slots, rate);
        let Some(group) = &self.settings.group else { return updated.map(drop) };
        let gather = |updated: Vec<usize>| {
            let label = Label::of_update(&updated);
            updated.iter().try_for_each(|&slot| {
                let Weight { shard: Some(shard), weights, .. } = &slots[slot] else { return Ok(()) };
                group.run(&shard.gathering(group, context, weights).map(|own| Collective { label, ..own }))
            })
        };
        updated.and_then(gather).map_err(|cause| group.break_off(cause))
    }
}
