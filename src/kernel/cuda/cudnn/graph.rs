//! Builds the graph of small ops that cuDNN is to recognise.

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::{self as Name, *};
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::{self as Kind, *};
use cudarc::cudnn::sys::cudnnDataType_t::{self as DataType, *};
use cudarc::cudnn::sys::{cudnnPointwiseMode_t as Pointwise, cudnnReduceTensorOp_t as Reduction};

use super::descriptor::{AttributeValue, Descriptor, list, one};
use crate::device::heap;
use crate::dtype::DType;
use crate::error::Result;
use crate::shape::Layout;

/// Where a launch finds a tensor.
#[derive(Clone, Copy, Debug)]
pub enum TensorBinding {
    /// A buffer's address, plus bytes.
    Buffer(usize, usize),
    Scratch(usize),
    Number(f32),
}

#[derive(Clone, Copy)]
pub struct GraphTensor {
    number: usize,
    pub layout: Layout,
}

pub struct OperationGraph {
    pub(super) operations: Vec<Descriptor>,
    /// What the operations refer to. A tensor's id is one more than its number here.
    parts: Vec<Descriptor>,
    pub(super) bindings: Vec<(i64, TensorBinding)>,
    pub(super) scratch_bytes: usize,
}

pub fn data_type(dtype: DType) -> DataType {
    match dtype {
        DType::F16 => CUDNN_DATA_HALF,
        DType::BF16 => CUDNN_DATA_BFLOAT16,
        DType::F64 => CUDNN_DATA_DOUBLE,
        DType::I32 => CUDNN_DATA_INT32,
        DType::Bool => CUDNN_DATA_BOOLEAN,
        _ => CUDNN_DATA_FLOAT,
    }
}

impl OperationGraph {
    /// Fails unless cuDNN has room to make a plan of it.
    pub fn new() -> Result<Self> {
        heap::check_free(super::PLAN_BYTES, "cuDNN")?;
        Ok(Self { operations: Vec::new(), parts: Vec::new(), bindings: Vec::new(), scratch_bytes: 0 })
    }

    /// Without a binding, it exists only inside cuDNN's kernels.
    pub fn tensor(
        &mut self,
        dtype: DType,
        layout: Layout,
        binding: Option<TensorBinding>,
    ) -> Result<GraphTensor> {
        let (number, id) = (self.parts.len(), self.parts.len() as i64 + 1);
        self.parts.push(Descriptor::new(
            CUDNN_BACKEND_TENSOR_DESCRIPTOR,
            &[
                (CUDNN_ATTR_TENSOR_DATA_TYPE, one(&data_type(dtype))),
                (CUDNN_ATTR_TENSOR_DIMENSIONS, list(&layout.shape)),
                (CUDNN_ATTR_TENSOR_STRIDES, list(&layout.strides)),
                (CUDNN_ATTR_TENSOR_UNIQUE_ID, one(&id)),
                (CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, one(&16_i64)),
                (CUDNN_ATTR_TENSOR_IS_VIRTUAL, one(&binding.is_none())),
                (CUDNN_ATTR_TENSOR_IS_BY_VALUE, one(&matches!(binding, Some(TensorBinding::Number(_))))),
            ],
        )?);
        self.bindings.extend(binding.map(|binding| (id, binding)));
        Ok(GraphTensor { number, layout })
    }

    pub fn inner(&mut self, dtype: DType, layout: Layout) -> Result<GraphTensor> {
        self.tensor(dtype, layout, None)
    }

    /// In the launch's buffer of that number, from `bytes` on.
    pub fn in_buffer(
        &mut self,
        dtype: DType,
        layout: Layout,
        buffer: usize,
        bytes: usize,
    ) -> Result<GraphTensor> {
        self.tensor(
            dtype,
            layout,
            Some(TensorBinding::Buffer(buffer, bytes + layout.offset as usize * dtype.size())),
        )
    }

    /// `layout` is dense.
    pub fn in_scratch(&mut self, dtype: DType, layout: Layout) -> Result<GraphTensor> {
        let start = self.scratch_bytes;
        self.scratch_bytes += (layout.shape.count() as usize * dtype.size()).next_multiple_of(256);
        self.tensor(dtype, layout, Some(TensorBinding::Scratch(start)))
    }

    pub fn number(&mut self, value: f32) -> Result<GraphTensor> {
        self.tensor(DType::F32, Layout::dense([1; 4].into()), Some(TensorBinding::Number(value)))
    }

    /// Adds an operation over `tensors`. Its `settings` are a descriptor of their own, under a name.
    pub fn add(
        &mut self,
        kind: Kind,
        settings: Option<(Name, Descriptor)>,
        tensors: &[(Name, GraphTensor)],
        others: &[(Name, AttributeValue)],
    ) -> Result<()> {
        let tensors = tensors.iter().map(|&(name, tensor)| (name, one(&self.parts[tensor.number])));
        let attributes = tensors.chain(settings.iter().map(|(name, settings)| (*name, one(settings))));
        let operation = Descriptor::new(kind, &Vec::from_iter(attributes.chain(others.iter().copied())))?;
        self.operations.push(operation);
        self.parts.extend(settings.map(|(_, settings)| settings));
        Ok(())
    }

    pub fn matmul(
        &mut self,
        left: GraphTensor,
        right: GraphTensor,
        result: GraphTensor,
    ) -> Result<GraphTensor> {
        let settings = Descriptor::new(
            CUDNN_BACKEND_MATMUL_DESCRIPTOR,
            &[(CUDNN_ATTR_MATMUL_COMP_TYPE, one(&CUDNN_DATA_FLOAT))],
        )?;
        let tensors = [
            (CUDNN_ATTR_OPERATION_MATMUL_ADESC, left),
            (CUDNN_ATTR_OPERATION_MATMUL_BDESC, right),
            (CUDNN_ATTR_OPERATION_MATMUL_CDESC, result),
        ];
        let settings = Some((CUDNN_ATTR_OPERATION_MATMUL_DESC, settings));
        self.add(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR, settings, &tensors, &[]).map(|()| result)
    }

    /// Computes in `dtype`. Only a position has an `axis`.
    pub fn pointwise(
        &mut self,
        mode: Pointwise,
        dtype: DType,
        axis: Option<i64>,
        operands: &[GraphTensor],
        result: GraphTensor,
    ) -> Result<GraphTensor> {
        let precision = data_type(dtype);
        let mut settings =
            vec![(CUDNN_ATTR_POINTWISE_MODE, one(&mode)), (CUDNN_ATTR_POINTWISE_MATH_PREC, one(&precision))];
        settings.extend(axis.as_ref().map(|axis| (CUDNN_ATTR_POINTWISE_AXIS, one(axis))));
        let settings = Descriptor::new(CUDNN_BACKEND_POINTWISE_DESCRIPTOR, &settings)?;
        let names = [
            CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_TDESC,
        ];
        let tensors = names
            .into_iter()
            .zip(operands.iter().copied())
            .chain([(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, result)]);
        let settings = Some((CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, settings));
        self.add(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR, settings, &Vec::from_iter(tensors), &[])
            .map(|()| result)
    }

    /// [`OperationGraph::pointwise`] in f32, into an inner tensor like the first operand.
    pub fn apply(&mut self, mode: Pointwise, operands: &[GraphTensor]) -> Result<GraphTensor> {
        let result = self.inner(DType::F32, Layout::dense(operands[0].layout.shape))?;
        self.pointwise(mode, DType::F32, None, operands, result)
    }

    /// Over the axes on which `result` has size 1.
    pub fn reduce(
        &mut self,
        reduction: Reduction,
        operand: GraphTensor,
        result: GraphTensor,
    ) -> Result<GraphTensor> {
        let settings = [
            (CUDNN_ATTR_REDUCTION_COMP_TYPE, one(&CUDNN_DATA_FLOAT)),
            (CUDNN_ATTR_REDUCTION_OPERATOR, one(&reduction)),
        ];
        let settings = Some((
            CUDNN_ATTR_OPERATION_REDUCTION_DESC,
            Descriptor::new(CUDNN_BACKEND_REDUCTION_DESCRIPTOR, &settings)?,
        ));
        let tensors =
            [(CUDNN_ATTR_OPERATION_REDUCTION_XDESC, operand), (CUDNN_ATTR_OPERATION_REDUCTION_YDESC, result)];
        self.add(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR, settings, &tensors, &[]).map(|()| result)
    }

    /// With the last two of its four axes swapped, in `dtype`.
    pub fn transposed(&mut self, operand: GraphTensor, dtype: DType) -> Result<GraphTensor> {
        let result = self.inner(dtype, operand.layout.permute(&[0, 1, 3, 2]))?;
        let tensors =
            [(CUDNN_ATTR_OPERATION_RESHAPE_XDESC, operand), (CUDNN_ATTR_OPERATION_RESHAPE_YDESC, result)];
        self.add(CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR, None, &tensors, &[]).map(|()| result)
    }
}
