//! Optimisers: their weights and state.
//!
//! All state lies in tensors, counters included. So the update is ordinary ops and assignments, which are
//! recorded once, and the host never waits for them.

mod file;
mod rule;
mod shard;
mod step;
mod update;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;
pub use rule::UpdateRule;
use shard::Shard;

use crate::device::{Access, heap};
use crate::dtype::DType;
use crate::error::{Result, bail, ensure};
use crate::graph::Place;
use crate::graph::Primitive::Mul;
use crate::group::Group;
use crate::shape::Dims;
use crate::tensor::{Context, Tensor};

/// What the names of its own tensors start with in a file.
const PREFIX: &str = "optimizer.";

/// The loss scale stays within these, so that f32 holds both it and its reciprocal.
const LOSS_SCALES: [f64; 2] = [1.0 / (1 << 14) as f64, (1_u128 << 127) as f64];

pub struct Settings {
    pub rule: UpdateRule,
    pub max_norm: Option<f64>,
    /// The first loss scale, and after how many steps without overflow it doubles.
    pub scaling: Option<(f64, u64)>,
    /// The ranks among which the state is divided.
    pub group: Option<Arc<Group>>,
    /// For weights in bf16. In f16, the squares of most gradients would be 0.
    pub has_bf16_state: bool,
}

/// One tensor of the caller's.
#[derive(Clone)]
struct Weight {
    name: String,
    weights: Arc<Tensor>,
    place: Place,
    decay: f64,
    rate_factor: f64,
    /// It required no gradient when it was added, so it gets its state with its first gradient.
    was_frozen: bool,
    has_state: bool,
    /// With one, the moments and the master are those of its elements.
    shard: Option<Shard>,
    /// In the order of [`UpdateRule::moments`].
    moments: Vec<Arc<Tensor>>,
    /// The weights in f32, if they have a half type and the moments do not.
    master: Option<Arc<Tensor>>,
    /// How many updates it has had, if any and if the rule asks. Weights that have had equally many share one.
    count: Option<Arc<Tensor>>,
}

impl Weight {
    /// Those that this rank updates.
    fn own_weights(&self) -> &Arc<Tensor> {
        self.shard.as_ref().map_or(&self.weights, |shard| &shard.weights)
    }
}

/// Each is a single f64.
struct StepCounters {
    updates: Arc<Tensor>,
    skipped: Arc<Tensor>,
    loss_scale: Arc<Tensor>,
    /// The updates since the loss scale last changed.
    streak: Arc<Tensor>,
    gradient_norm: Arc<Tensor>,
}

pub struct Optimizer {
    context: Arc<Context>,
    settings: Settings,
    counters: StepCounters,
    slots: Mutex<Vec<Weight>>,
    /// The latest step's. Its lock comes after that on the slots.
    compiled: Mutex<Option<step::CompiledUpdate>>,
    /// Whether `counters.updates` may be more than 0. The lock on the slots guards it.
    has_stepped: AtomicBool,
}

pub struct Progress {
    pub steps: u64,
    pub skipped: u64,
    pub loss_scale: f64,
    pub gradient_norm: f64,
    pub state_bytes: usize,
}

fn check_amount(name: &str, value: f64) -> Result<()> {
    ensure!(
        (0.0..f64::INFINITY).contains(&value),
        InvalidArgument,
        "{name} is {value}, but must be finite and not negative"
    );
    Ok(())
}

/// In memory of its own.
fn filled(context: &Arc<Context>, dtype: DType, shape: Dims, value: f64) -> Result<Arc<Tensor>> {
    let tensor = Tensor::full(context, dtype, shape, value)?;
    tensor.begin(context, Access::Read).map(|_| tensor)
}

fn counter(context: &Arc<Context>, value: f64) -> Result<Arc<Tensor>> {
    Tensor::from_host(context, DType::F64, Dims::SCALAR, &value.to_ne_bytes())
}

impl Optimizer {
    pub fn new(context: &Arc<Context>, settings: Settings) -> Result<Self> {
        let loss_scale = settings.scaling.map_or(1.0, |(first, _)| first);
        settings.rule.check()?;
        check_amount("max_gradient_norm", settings.max_norm.unwrap_or(0.0))?;
        let is_in_range = (LOSS_SCALES[0]..=LOSS_SCALES[1]).contains(&loss_scale);
        ensure!(
            is_in_range,
            InvalidArgument,
            "loss_scale is {loss_scale}, but must be between 2^-14 and 2^127"
        );
        let number = |value| counter(context, value);
        let counters = StepCounters {
            updates: number(0.0)?,
            skipped: number(0.0)?,
            loss_scale: number(loss_scale)?,
            streak: number(0.0)?,
            gradient_norm: number(0.0)?,
        };
        Ok(Self {
            context: Arc::clone(context),
            settings,
            counters,
            slots: Mutex::default(),
            compiled: Mutex::default(),
            has_stepped: false.into(),
        })
    }

    pub fn add(&self, name: &str, weights: &Arc<Tensor>, decay: f64, rate_factor: f64) -> Result<()> {
        check_amount("weight_decay", decay).and(check_amount("rate_factor", rate_factor))?;
        let (context, mut slots) = (&self.context, self.slots.lock());
        let is_free =
            !name.starts_with(PREFIX) && name != "__metadata__" && slots.iter().all(|slot| slot.name != name);
        ensure!(
            is_free,
            InvalidArgument,
            "the name \"{name}\" is taken, or is reserved for the optimiser's own state"
        );
        weights.check_writable(context)?;
        let (place, was_frozen) = (weights.begin(context, Access::Read)?, !weights.requires_grad());
        let twin =
            slots.iter().find(|slot| Arc::ptr_eq(&slot.weights, weights) || slot.place.overlaps(&place));
        if let Some(Weight { name, .. }) = twin {
            bail!(InvalidArgument, "some or all of {weights} has been added already, as {name:?}");
        }
        heap::reserve(&mut slots, 1)?;
        let mut slot = Weight {
            name: name.into(),
            weights: Arc::clone(weights),
            place,
            decay,
            rate_factor,
            was_frozen,
            has_state: false,
            shard: None,
            moments: Vec::new(),
            master: None,
            count: None,
        };
        if !was_frozen {
            self.allocate_state(&mut slot)?;
        }
        slots.push(slot);
        Ok(())
    }

    fn allocate_state(&self, slot: &mut Weight) -> Result<()> {
        let (context, Weight { name, weights, .. }) = (&self.context, &*slot);
        let shard = self.settings.group.as_ref().map(|group| Shard::of(group, context, weights));
        let (shard, dtype) = (shard.transpose()?.flatten(), weights.dtype());
        let shape = *shard.as_ref().map_or(weights, |shard| &shard.weights).shape();
        let state_dtype =
            if dtype == DType::BF16 && self.settings.has_bf16_state { dtype } else { dtype.accumulator() };
        let zeros = || {
            filled(context, state_dtype, shape, 0.0)
                .map_err(|cause| cause.context(format_args!("the state for \"{name}\"")))
        };
        let moments = self.settings.rule.moments().iter().map(|_| zeros()).collect::<Result<_>>()?;
        let master = (state_dtype != dtype).then(zeros).transpose()?;
        (slot.shard, slot.moments, slot.master, slot.has_state) = (shard, moments, master, true);
        Ok(())
    }

    /// The backward pass of `loss` times the loss scale.
    pub fn backward(&self, context: &Arc<Context>, loss: &Tensor) -> Result<()> {
        let scaled = |_| {
            let ones = Tensor::full(context, DType::F64, *loss.shape(), 1.0)?;
            Tensor::apply(context, Mul, &[&ones, &self.counters.loss_scale])
        };
        loss.backward(context, self.settings.scaling.map(scaled).transpose()?.as_deref(), false)
    }

    fn read(&self, counter: &Tensor) -> Result<f64> {
        let mut bytes = [0; size_of::<f64>()];
        counter.read(&self.context, &mut bytes).map(|()| f64::from_ne_bytes(bytes))
    }

    /// It waits for the device.
    pub fn progress(&self) -> Result<Progress> {
        let (slots, counters) = (self.slots.lock(), &self.counters);
        let read = |counter| self.read(counter);
        let (skipped, state) =
            (read(&counters.skipped)?, slots.iter().flat_map(|slot| slot.moments.iter().chain(&slot.master)));
        Ok(Progress {
            steps: (read(&counters.updates)? + skipped) as u64,
            skipped: skipped as u64,
            loss_scale: read(&counters.loss_scale)?,
            gradient_norm: read(&counters.gradient_norm)?,
            state_bytes: state.map(|tensor| tensor.bytes()).sum(),
        })
    }
}
