//! Records the update: the gradients' norm, the counters, and each weight's new value and state.

use std::sync::Arc;

use super::rule::Factors;
use super::{LOSS_SCALES, Optimizer, Weight};
use crate::autograd::Var;
use crate::dtype::DType;
use crate::error::Result;
use crate::graph::Primitive::{Add, Div, Equal, LessEqual, Maximum, Minimum, Mul, Sqrt};
use crate::shape::{Axes, Dims};
use crate::tensor::{AssignmentRecorder, BoundTensor, Tensor};

/// What the weights with one type, equal settings and one count share.
struct SharedScalars {
    key: (DType, f64, f64, usize),
    factors: Factors,
    multiplier: Option<Var>,
}

pub struct UpdateRecorder<'a, 'b> {
    optimizer: &'a Optimizer,
    recorder: &'a mut AssignmentRecorder<'b>,
    /// Whether the assignments from here on take place, where only the device knows that.
    condition: Option<Var>,
}

fn exact(value: f64) -> Var {
    Var::number(value, DType::F64)
}

/// In f64, since the square of a finite f32 may not be one.
fn global_norm(gradients: &[(&Weight, Var)]) -> Var {
    let norm_of = |prepare: &dyn Fn(Var) -> Var| {
        let square = |(_, own): &(_, Var)| {
            let wide = prepare(own.cast(DType::F64));
            wide.with(Mul, &wide).sum(Axes::all(own.shape().len()), Dims::SCALAR)
        };
        Var::total(&Vec::from_iter(gradients.iter().map(square).chain([exact(0.0)]))).map(Sqrt)
    };
    let plain = norm_of(&|wide| wide);
    if gradients.iter().all(|(_, own)| own.dtype() != DType::F64) {
        return plain;
    }
    // Nor need that of an f64, and an infinite norm would clip the gradients to zeros.
    let small = 2_f64.powi(-700);
    plain.is_finite().select(&plain, &norm_of(&|wide| wide.times(small)).times(1.0 / small))
}

impl<'a, 'b> UpdateRecorder<'a, 'b> {
    /// Nothing is changed unless all index checks with these `outcomes` have passed.
    pub fn new(optimizer: &'a Optimizer, recorder: &'a mut AssignmentRecorder<'b>, outcomes: &[Var]) -> Self {
        let mut own = Self { optimizer, recorder, condition: None };
        outcomes.iter().for_each(|outcome| own.require(outcome.with(Equal, &Var::integer(i64::MIN))));
        own
    }

    fn require(&mut self, also: Var) {
        let both = self.condition.iter().fold(also, |also, earlier| also.with(Mul, earlier));
        self.condition = Some(self.recorder.store(both));
    }

    fn assign(&mut self, to: &BoundTensor, value: &Var) {
        let value = value.cast(to.value.dtype());
        let value = self.condition.iter().fold(value, |new, condition| condition.select(&new, &to.value));
        self.recorder.assign(to, &value);
    }

    /// What each gradient is multiplied by to undo the loss scale and to clip it, if that is needed.
    fn measure(&mut self, gradients: &[(&Weight, Var)]) -> Result<Option<Var>> {
        let Optimizer { settings, counters, .. } = self.optimizer;
        if settings.max_norm.is_none() && settings.scaling.is_none() {
            return Ok(None);
        }
        let (scale, latest_norm) =
            (self.recorder.bind(&counters.loss_scale)?, self.recorder.bind(&counters.gradient_norm)?);
        let norm = self.recorder.store(global_norm(gradients).with(Div, &scale.value));
        self.assign(&latest_norm, &norm);
        if let Some((_, interval)) = settings.scaling {
            let (streak, skipped) =
                (self.recorder.bind(&counters.streak)?, self.recorder.bind(&counters.skipped)?);
            let is_finite = norm.is_finite();
            let longer = is_finite.select(&streak.value.with(Add, &exact(1.0)), &exact(0.0));
            let is_due = exact(interval as f64).with(LessEqual, &longer);
            let doubled = scale.value.with(Mul, &exact(2.0)).with(Minimum, &exact(LOSS_SCALES[1]));
            let halved = scale.value.with(Mul, &exact(0.5)).with(Maximum, &exact(LOSS_SCALES[0]));
            self.assign(&scale, &is_finite.select(&is_due.select(&doubled, &scale.value), &halved));
            self.assign(&streak, &is_due.select(&exact(0.0), &longer));
            self.assign(&skipped, &skipped.value.with(Add, &is_finite.select(&exact(0.0), &exact(1.0))));
            self.require(is_finite);
        }
        let clipped =
            |limit| exact(limit).with(Div, &norm.with(Add, &exact(1e-6))).with(Minimum, &exact(1.0));
        Ok(Some(settings.max_norm.map_or_else(|| exact(1.0), clipped).with(Div, &scale.value)))
    }

    fn update(&mut self, slot: &Weight, gradient: &Var, shared: &SharedScalars) -> Result<()> {
        let gradient = slot.shard.iter().fold(gradient.clone(), |whole, shard| shard.part_of(&whole));
        let gradient = shared.multiplier.iter().fold(gradient, |gradient, by| gradient.with(Mul, by));
        let mut bind = |tensor: &Arc<Tensor>| self.recorder.bind(tensor);
        let (given, master) = (bind(slot.own_weights())?, slot.master.as_ref().map(&mut bind).transpose()?);
        let earlier = slot.moments.iter().map(bind).collect::<Result<Vec<_>>>()?;
        // Where the two disagree, the caller has written the weights since the last step.
        let weights = master.iter().fold(given.value.widened(), |widened, BoundTensor { value, .. }| {
            value.cast(given.value.dtype()).with(Equal, &given.value).select(value, &widened)
        });
        let mut moments: Vec<_> = earlier.iter().map(|moment| moment.value.widened()).collect();
        let weights = shared.factors.update(&weights, &gradient, &mut moments);
        earlier.iter().zip(&moments).for_each(|(to, moment)| self.assign(to, moment));
        master.iter().chain([&given]).for_each(|to| self.assign(to, &weights));
        Ok(())
    }

    /// The number of the update that `count` counts now.
    fn advance(&mut self, count: &Tensor) -> Result<Var> {
        let earlier = self.recorder.bind(count)?;
        let number = earlier.value.with(Add, &exact(1.0));
        self.assign(&earlier, &number);
        Ok(number)
    }

    /// The gradients are widened, and the recorder's number is the learning rate.
    pub fn record(mut self, gradients: &[(&Weight, Var)]) -> Result<()> {
        let Optimizer { settings, counters, .. } = self.optimizer;
        let multiplier = self.measure(gradients)?;
        let mut counts = vec![(&counters.updates, self.advance(&counters.updates)?)];
        let mut groups = Vec::<SharedScalars>::new();
        for (slot, gradient) in gradients {
            let own = slot.count.as_ref().unwrap_or(&counters.updates);
            let known = counts.iter().position(|(count, _)| Arc::ptr_eq(count, own));
            let count = known.unwrap_or(counts.len());
            if known.is_none() {
                counts.push((own, self.advance(own)?));
            }
            let key @ (dtype, decay, rate_factor, _) =
                (gradient.dtype(), slot.decay, slot.rate_factor, count);
            let group = groups.iter().position(|group| group.key == key).unwrap_or_else(|| {
                let rate = self.recorder.number().with(Mul, &exact(rate_factor));
                let mut store = |factor| self.recorder.store(factor);
                let factors = settings.rule.factors(&counts[count].1, &rate, decay, dtype, &mut store);
                let multiplier = multiplier.as_ref().map(|multiplier| store(multiplier.cast(dtype)));
                groups.push(SharedScalars { key, factors, multiplier });
                groups.len() - 1
            });
            self.update(slot, gradient, &groups[group])?;
        }
        Ok(())
    }
}
