//! Ops that slide a window over 1 to 3 axes: their checks, and where the channels lie.

use std::sync::Arc;

use super::{Context, Tensor};
use crate::autograd::{ConvolutionSpec, Padding, Var, Windows};
use crate::error::{Error, Result, ensure};
use crate::fuse;
use crate::graph::{ConvolutionArray, Geometry, MAX_SPATIAL_AXES, Primitive, View};
use crate::kernel::cuda::cudnn;
use crate::shape::{self, Axes, Dims};

type PerAxis = [i64; MAX_SPATIAL_AXES];

/// A stride or a dilation of 0 stands for its default.
#[derive(Clone, Copy, Default)]
pub struct Sliding {
    pub stride: PerAxis,
    pub padding: PerAxis,
    pub dilation: PerAxis,
    pub channels_last: bool,
}

#[derive(Clone, Copy)]
pub enum PoolingKind {
    Max,
    Average { counts_padding: bool },
}

impl Sliding {
    /// The windows of `size` along spatial axis `number`, with no count yet.
    fn along(&self, number: usize, size: i64, default_stride: i64) -> Result<Windows> {
        let [stride, padding, dilation] = [self.stride, self.padding, self.dilation].map(|all| all[number]);
        for (name, value) in [("stride", stride), ("padding", padding), ("dilation", dilation)] {
            ensure!(value >= 0, InvalidArgument, "the {name} {value} is negative");
            ensure!(value <= u16::MAX.into(), Limit, "the {name} {value} is over the limit of {}", u16::MAX);
        }
        ensure!((1..=i32::MAX.into()).contains(&size), Shape, "a window cannot have size {size}");
        let (axis, stride) =
            (number + 2 - usize::from(self.channels_last), if stride == 0 { default_stride } else { stride });
        Ok(Windows { axis, count: 0, size, stride, padding, dilation: dilation.max(1) })
    }
}

/// The order of `rank` axes that moves axis 1 to the end.
fn channels_to_end(rank: usize) -> Dims {
    [0].into_iter().chain(2..rank as i64).chain([1]).collect()
}

impl Tensor {
    fn check_spatial(&self, axes: usize) -> Result<()> {
        ensure!((1..=MAX_SPATIAL_AXES).contains(&axes), Shape, "a window has 1 to 3 axes, not {axes}");
        let rank = self.shape().len();
        ensure!(
            rank == axes + 2,
            Shape,
            "{self} does not have a batch axis, a channel axis and {axes} more for the window"
        );
        Ok(())
    }

    /// How many of these windows fit. With `rounds_up`, the last may reach past the padding.
    fn count_windows(&self, windows: &Windows, rounds_up: bool) -> Result<i64> {
        let (&Windows { axis, stride, padding, .. }, extent) = (windows, windows.extent());
        let length = self.shape()[axis];
        let room = length + 2 * padding - extent + if rounds_up { stride - 1 } else { 0 };
        ensure!(
            room >= 0 && length > 0,
            Shape,
            "a window that spans {extent} does not fit axis {axis} of {self} with a padding of {padding}"
        );
        Ok(room / stride + i64::from(!rounds_up || room / stride * stride < length + padding))
    }

    /// As PyTorch's. It is transposed if there is an `output_padding`.
    pub fn convolution(
        &self,
        context: &Arc<Context>,
        weight: &Self,
        bias: Option<&Self>,
        sliding: &Sliding,
        groups: i64,
        output_padding: Option<PerAxis>,
    ) -> Result<Arc<Self>> {
        let (rank, kernel) = (weight.shape().len(), weight.shape());
        self.check_spatial(rank.saturating_sub(2))
            .map_err(|cause| cause.context(format_args!("the weight, {weight}")))?;
        let dtype = self.float_operand(context)?.dtype().promote(weight.dtype());
        ensure!(
            groups > 0 && kernel[0] % groups == 0,
            Shape,
            "axis 0 of the weight, {weight}, cannot be cut into {groups} groups"
        );
        let mut channels = [kernel[1].saturating_mul(groups), kernel[0]];
        channels.rotate_left(usize::from(output_padding.is_some()));
        let [taken, made] = channels;
        let given = self.shape()[if sliding.channels_last { rank - 1 } else { 1 }];
        ensure!(
            given == taken,
            Shape,
            "the weight, {weight}, takes {taken} channels in {groups} group(s), but {self} has {given}"
        );

        // The CPU's products are in f32 anyway, and its casts fuse with their neighbours.
        let is_cpu = context.device().gpu().is_none();
        let computed = if is_cpu { dtype.accumulator() } else { dtype };
        let last = |value: Var| value.view(View::Permute(channels_to_end(rank)));
        let (value, filters) =
            (self.var(context)?.cast(computed), last(weight.operand(context, computed, computed)?));
        let value = if sliding.channels_last { value } else { last(value) };
        let mut shape = *value.shape();
        let mut geometry = Geometry { stride: [1; 3], padding: [0; 3], dilation: [1; 3] };
        let (mut copies, mut margins) = ([shape[0], taken.max(made), 1, 1, 1], Vec::new());
        for number in 0..rank - 2 {
            let windows @ Windows { stride, padding, dilation, size, .. } =
                sliding.along(number, kernel[number + 2], 1)?;
            (geometry.stride[number], geometry.padding[number], geometry.dilation[number]) =
                (stride as u16, padding as u16, dilation as u16);
            let length = shape[number + 1];
            shape[number + 1] = match output_padding.map(|all| all[number]) {
                None => self.count_windows(&windows, false)?,
                Some(extra) => {
                    let is_small = (0..stride.max(dilation)).contains(&extra);
                    ensure!(
                        is_small,
                        InvalidArgument,
                        "the output padding {extra} must be less than the stride or the dilation"
                    );
                    let grown = (length - 1)
                        .saturating_mul(stride)
                        .saturating_add(windows.extent() + extra - 2 * padding);
                    ensure!(
                        grown > 0 && length > 0,
                        Shape,
                        "a padding of {padding} leaves nothing of axis {} of {self}",
                        windows.axis
                    );
                    if extra < stride {
                        grown
                    } else {
                        // No convolution has such an input, so both paddings are applied to the result.
                        geometry.padding[number] = 0;
                        margins.push((number + 1, padding, extra, grown));
                        grown.saturating_add(2 * padding - extra)
                    }
                }
            };
            copies[number + 2] =
                length.max(shape[number + 1]).saturating_add(2 * padding).saturating_mul(size);
        }
        shape::checked(&copies).map_err(|cause| Error::from(cause).context("the windows are too many"))?;
        shape[rank - 1] = made;

        let (wanted, given) = match output_padding {
            None => (ConvolutionArray::Output, [&value, &filters]),
            Some(_) => (ConvolutionArray::Input, [&filters, &value]),
        };
        let (gpu, allows_tf32) = (context.device().gpu(), context.allows_tf32());
        let is_one_call = Arc::new(move |wanted, shapes| {
            let sizes = fuse::Convolution {
                allows_tf32,
                ..fuse::Convolution::new(wanted, shapes, geometry, computed)
            };
            gpu.map_or(Ok(true), |gpu| {
                Ok(cudnn::accepted_or_declined(cudnn::convolution(gpu, &sizes))?.is_ok())
            })
        });
        let mut result = ConvolutionSpec { wanted, geometry, is_one_call }.apply(given, shape)?;
        for (axis, padding, extra, length) in margins {
            shape::checked(&result.shape().replaced(Axes::one(axis), result.shape()[axis] + extra))?;
            result = result.padded(axis, [0, extra], Padding::Constant(0.0)).narrow(axis, padding, length);
        }
        if let Some(bias) = bias {
            ensure!(
                **bias.shape() == [made],
                Shape,
                "the bias, {bias}, does not have the result's {made} channels"
            );
            result = result.with(Primitive::Add, &bias.operand(context, computed, computed)?);
        }
        if !sliding.channels_last {
            result = result.view(View::Permute(channels_to_end(rank).inverse_order()));
        }
        Self::from_var(context, result.cast(dtype))
    }

    pub fn pool(
        &self,
        context: &Arc<Context>,
        pool: PoolingKind,
        sizes: &[i64],
        sliding: &Sliding,
        rounds_up: bool,
    ) -> Result<Arc<Self>> {
        self.check_spatial(sizes.len())?;
        let (value, mut all) = (self.float_operand(context)?, Vec::new());
        let (mut shape, mut reach) = (*self.shape(), *self.shape());
        for (number, &size) in sizes.iter().enumerate() {
            let windows @ Windows { axis, padding, dilation, .. } = sliding.along(number, size, size)?;
            ensure!(
                padding <= size / 2,
                InvalidArgument,
                "the padding {padding} is over half of the window's size {size}"
            );
            ensure!(
                dilation == 1 || matches!(pool, PoolingKind::Max),
                InvalidArgument,
                "average pooling has no dilation"
            );
            shape[axis] = self.count_windows(&windows, rounds_up)?;
            reach[axis] = shape[axis].saturating_mul(size).max(reach[axis] + 2 * padding + windows.stride);
            all.push(Windows { count: shape[axis], ..windows });
        }
        shape::checked(&reach).map_err(|cause| Error::from(cause).context("the windows are too many"))?;
        let pooled = match pool {
            PoolingKind::Max => value.max_pool(&all),
            PoolingKind::Average { counts_padding } => value.average_pool(&all, counts_padding),
        };
        Self::from_var(context, pooled)
    }
}
