//! New tensors.

use std::sync::Arc;

use super::handle::Base;
use super::import::Import;
use super::{Context, Tensor};
use crate::autograd::Var;
use crate::device::{MemoryKind, Span, Storage};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::graph::Primitive::{Add, Cos, Log, Mul, Sqrt, Sub};
use crate::graph::{Node, Number};
use crate::shape::{Dims, Layout, MAX_ELEMENTS};

#[derive(Clone, Copy)]
pub enum Distribution {
    Uniform { low: f64, high: f64 },
    Normal { mean: f64, deviation: f64 },
}

/// Uniform in [0, 1), on the grid that `dtype` holds exactly, from the draws of these numbers.
fn unit_interval(seed: u64, draws: &Var, dtype: DType) -> Var {
    let bits = match dtype {
        DType::BF16 => 8,
        DType::F16 => 11,
        DType::F64 => 53,
        _ => 24,
    };
    let whole = draws.random_bits(seed, bits).cast(dtype.accumulator());
    whole.with(Mul, &Var::number(0.5_f64.powi(bits as i32), whole.dtype()))
}

impl Tensor {
    pub fn number(context: &Arc<Context>, number: Number) -> Arc<Self> {
        let dtype = if matches!(number, Number::Float(_)) { DType::F32 } else { DType::I64 };
        let mut tensor =
            Self::new(context, Base::value(Node::scalar(number, dtype)), Dims::SCALAR, dtype, None);
        tensor.literal = Some(number);
        Arc::new(tensor)
    }

    pub fn full(context: &Arc<Context>, dtype: DType, shape: Dims, value: f64) -> Result<Arc<Self>> {
        Self::from_var(context, Node::full(Number::Float(value), shape, dtype).into())
    }

    /// New memory, whose contents are for the caller to write on the context's stream.
    pub fn empty(context: &Arc<Context>, dtype: DType, shape: Dims) -> Result<Arc<Self>> {
        let storage = Storage::on_stream(context.stream(), shape.count() as usize * dtype.size())?;
        Self::over(context, &Span::whole(storage), dtype, Layout::dense(shape))
    }

    pub fn arange(
        context: &Arc<Context>,
        dtype: DType,
        start: f64,
        stop: f64,
        step: f64,
    ) -> Result<Arc<Self>> {
        let usable = [start, stop, step].iter().all(|value| value.is_finite()) && step != 0.0;
        ensure!(usable, InvalidArgument, "there is no range from {start} to {stop} in steps of {step}");
        let fits = |value: f64| value.abs() <= 2_f64.powi(63);
        let is_whole =
            start.fract() == 0.0 && step.fract() == 0.0 && [start, stop, step].into_iter().all(fits);
        let count = if is_whole {
            let end = if step > 0.0 { stop.ceil() } else { stop.floor() };
            let length = (end as i128 - start as i128) * step.signum() as i128;
            (length.max(0) as u128).div_ceil(step.abs() as u128) as f64
        } else {
            ((stop - start) / step).ceil().max(0.0)
        };
        ensure!(count as i64 <= MAX_ELEMENTS, Limit, "a range of {count} elements is over the limit of 2^48");
        let exact = if is_whole && start.max(step) < 2_f64.powi(63) { DType::I64 } else { DType::F64 };
        let mut numbers = Var::from(Node::index([count as i64].into())).cast(exact);
        // Kernels compare plain positions faster.
        if (start, step) != (0.0, 1.0) {
            numbers = numbers.with(Mul, &Var::number(step, exact)).with(Add, &Var::number(start, exact));
        }
        Self::from_var(context, numbers.cast(dtype))
    }

    /// Each element depends only on the seed and its row-major number, on every device.
    pub fn random(
        context: &Arc<Context>,
        dtype: DType,
        shape: Dims,
        distribution: Distribution,
        seed: u64,
    ) -> Result<Arc<Self>> {
        ensure!(dtype.is_float(), Shape, "random values need a float type, not {dtype}");
        let (numbers, wide) = (Var::from(Node::index(shape)), dtype.accumulator());
        let number = |value| Var::number(value, wide);
        let (standard, scale, shift) = match distribution {
            Distribution::Uniform { low, high } => (unit_interval(seed, &numbers, dtype), high - low, low),
            Distribution::Normal { mean, deviation } => {
                let first = numbers.with(Add, &numbers);
                let radius = number(1.0)
                    .with(Sub, &unit_interval(seed, &first, wide))
                    .map(Log)
                    .with(Mul, &number(-2.0))
                    .map(Sqrt);
                let angle = unit_interval(seed, &first.with(Add, &Var::integer(1)), wide)
                    .with(Mul, &number(std::f64::consts::TAU));
                (radius.with(Mul, &angle.map(Cos)), deviation, mean)
            }
        };
        ensure!(
            scale >= 0.0 && scale.is_finite() && shift.is_finite(),
            InvalidArgument,
            "the distribution's width, {scale}, is negative or it is not finite"
        );
        // In f64, so that the width does not overflow and the result is rounded once.
        let standard = standard.cast(DType::F64);
        let spread = standard.times(scale).with(Add, &standard.constant(shift));
        let tensor = Self::from_var(context, spread.cast(dtype))?;
        // Drawing again in every kernel that uses it would cost more than reading it.
        context.evaluate_only(&[&tensor])?;
        Ok(tensor)
    }

    /// A tensor over the caller's memory, which is the context's device's. If this fails, `release` never runs.
    ///
    /// # Safety
    /// All the elements stay valid until `release` runs.
    pub unsafe fn over_address(
        context: &Arc<Context>,
        dtype: DType,
        shape: Dims,
        strides: Option<&[i64]>,
        address: usize,
        release: Option<Box<dyn FnOnce() + Send>>,
    ) -> Result<Arc<Self>> {
        let strides = strides.map_or(Ok(shape.dense_strides()), Dims::try_from)?;
        let reach =
            |(&size, &stride): (&i64, &i64)| (size - 1).max(0).saturating_mul(stride.saturating_abs());
        let reach = shape.iter().zip(strides.iter()).map(reach).fold(0, i64::saturating_add);
        ensure!(
            reach <= MAX_ELEMENTS,
            Limit,
            "the strides {strides} of shape {shape} reach over the limit of 2^48 elements"
        );
        let strides = strides.replaced(shape.axes_where(|size| size <= 1), 1);
        let extent = Layout { shape, strides, offset: 0 }.extent();
        let (size, device) = (dtype.size(), context.device());
        let len = (extent.end - extent.start) as usize * size;
        ensure!(len == 0 || address != 0, InvalidArgument, "the data is null");
        ensure!(
            len == 0 || address.is_multiple_of(size),
            InvalidArgument,
            "the address {address:#x} is not a multiple of {size}, the size of {dtype}"
        );
        let start = address
            .checked_add_signed(extent.start as isize * size as isize)
            .filter(|start| start.checked_add(len).is_some());
        let start = start
            .ok_or_else(|| error!(InvalidArgument, "the strides {strides} lead out of the address space"))?;
        if let Some(gpu) = device.gpu().filter(|_| len > 0) {
            crate::kernel::cuda::check_reachable(gpu, start, len)?;
        }
        let memory = if device.gpu().is_some() { MemoryKind::Device } else { MemoryKind::Host };
        // SAFETY: the caller keeps the elements valid until `release` runs.
        let storage = unsafe { Storage::borrowed(device, memory, start, len, release) };
        storage.share();
        let span = Span::whole(storage);
        let import = Arc::new(Import { context: Arc::clone(context), span: span.clone() });
        Self::over_import(
            context,
            &span,
            dtype,
            Layout { shape, strides, offset: -extent.start },
            Some(import),
        )
    }
}
