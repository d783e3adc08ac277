//! A convolution or one of its gradients, by an engine that repeats its bits and keeps its precision.

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::{self as Name, *};
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::{self as Kind, *};
use cudarc::cudnn::sys::cudnnBackendNumericalNote_t::*;
use cudarc::cudnn::sys::cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION;

use super::descriptor::{Descriptor, list, one};
use super::graph::{OperationGraph, data_type};
use super::plan::{ExecutionPlan, Limits};
use crate::device::cuda::Gpu;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::fuse::Convolution;
use crate::graph::ConvolutionArray;
use crate::shape::{Dims, Layout};

const MIN_WORKSPACE_BYTES: usize = 64 << 20;

/// The operation, and its names for the input, the weight, the output, the settings, alpha and beta.
fn operation(wanted: ConvolutionArray) -> (Kind, [Name; 6]) {
    match wanted {
        ConvolutionArray::Output => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
            ],
        ),
        ConvolutionArray::Input => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
            ],
        ),
        ConvolutionArray::Weight => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
            ],
        ),
    }
}

/// cuDNN lists the channels second, wherever they lie.
fn channels_last(outer: i64, spatial: &[i64], channels: i64) -> Layout {
    let (shape, last) = (
        Dims::from_iter([outer].into_iter().chain(spatial.iter().copied()).chain([channels])),
        spatial.len() as i64 + 1,
    );
    Layout::dense(shape).permute(&Dims::from_iter([0, last].into_iter().chain(1..last)))
}

pub fn plan(gpu: &'static Gpu, sizes: &Convolution) -> Result<ExecutionPlan> {
    let &Convolution {
        wanted,
        dtype,
        allows_tf32,
        geometry,
        batch,
        groups,
        channels,
        filters,
        input,
        weight,
        output,
    } = sizes;
    super::version()?;
    ensure!(dtype != DType::F64, Unsupported, "it is in f64");
    // cuDNN has no convolution along a single axis.
    let rank = if (input[2], weight[2], geometry.padding[2]) == (1, 1, 0) { 2 } else { 3 };
    let layouts = [
        channels_last(batch, &input[..rank], groups * channels),
        channels_last(groups * filters, &weight[..rank], channels),
        channels_last(batch, &output[..rank], groups * filters),
    ];
    let largest = layouts.iter().map(|layout| layout.shape.count()).max().unwrap_or(0);
    ensure!(largest <= i32::MAX.into(), Unsupported, "an array has 2^31 elements or more");
    let (mut graph, buffers, (kind, names)) =
        (OperationGraph::new()?, wanted.among(2, [0, 1]), operation(wanted));
    let mut tensors = Vec::new();
    for array in 0..3 {
        tensors.push((names[array], graph.in_buffer(dtype, layouts[array], buffers[array], 0)?));
    }
    let [stride, padding, dilation] =
        [geometry.stride, geometry.padding, geometry.dilation].map(|own| own.map(i64::from));
    let settings = Descriptor::new(
        CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR,
        &[
            (CUDNN_ATTR_CONVOLUTION_COMP_TYPE, one(&data_type(DType::F32))),
            (CUDNN_ATTR_CONVOLUTION_CONV_MODE, one(&CUDNN_CROSS_CORRELATION)),
            (CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, one(&(rank as i64))),
            (CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, list(&padding[..rank])),
            (CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, list(&padding[..rank])),
            (CUDNN_ATTR_CONVOLUTION_DILATIONS, list(&dilation[..rank])),
            (CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, list(&stride[..rank])),
        ],
    )?;
    graph.add(
        kind,
        Some((names[3], settings)),
        &tensors,
        &[(names[4], one(&1.0_f32)), (names[5], one(&0.0_f32))],
    )?;

    let mut notes = vec![
        CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC,
        CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS,
        CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION,
    ];
    if dtype == DType::F32 && !allows_tf32 {
        notes.extend([
            CUDNN_NUMERICAL_NOTE_TENSOR_CORE,
            CUDNN_NUMERICAL_NOTE_FFT,
            CUDNN_NUMERICAL_NOTE_WINOGRAD,
        ]);
    }
    let workspace_bytes = (4 * largest as usize * dtype.size()).max(MIN_WORKSPACE_BYTES);
    ExecutionPlan::new(gpu, &format!("{sizes:?}"), graph, &Limits { notes: &notes, workspace_bytes })
}
