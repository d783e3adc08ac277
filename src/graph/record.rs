//! Recording: each call makes a node and computes nothing. Callers have checked shapes and types.

use std::sync::Arc;

use half::{bf16, f16};
use smallvec::smallvec;

use super::{Call, Class, Node, Op, Primitive, Reduction};
use crate::dtype::{ComputeType, DType, RoundToOdd};
use crate::graph::small_list::CollectSmall;
use crate::shape::{Axes, Dims, Layout};

/// A number from the program, before it has an element type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    Float(f64),
    Integer(i64),
}

impl Number {
    pub fn as_f64(self) -> f64 {
        match self {
            Self::Float(value) => value,
            Self::Integer(value) => value as f64,
        }
    }

    /// Whether the float type `dtype` holds that integer.
    pub fn is_exact_in(integer: i64, dtype: DType) -> bool {
        let bits = Self::Integer(integer).bits(dtype);
        let nearest =
            if dtype == DType::F64 { f64::from_bits(bits) } else { f32::from_bits(bits as u32).into() };
        nearest as i128 == integer.into()
    }

    /// The nearest value of `dtype`, as the bits of its compute type.
    fn bits(self, dtype: DType) -> u64 {
        let float = self.as_f64();
        let integer = if let Self::Integer(value) = self { value } else { float as i64 };
        let single = || match self {
            Self::Float(value) => (if dtype.is_half() { value.round_to_odd() } else { value }) as f32,
            Self::Integer(value) => (if dtype.is_half() { value.round_to_odd() } else { value }) as f32,
        };
        match dtype {
            DType::Bool => f32::from(float != 0.0).to_bits().into(),
            DType::U8 => (integer as u8).into(),
            DType::I32 => i64::from(integer as i32) as u64,
            DType::I64 => integer as u64,
            DType::F16 => f16::from_f32(single()).to_f32().to_bits().into(),
            DType::BF16 => bf16::from_f32(single()).to_f32().to_bits().into(),
            DType::F32 => single().to_bits().into(),
            DType::F64 => float.to_bits(),
        }
    }
}

/// A rearrangement of elements that needs no arithmetic.
#[derive(Clone, Copy, Debug)]
pub enum View {
    Reshape(Dims),
    Permute(Dims),
    Slice { axis: usize, start: i64, count: i64, step: i64 },
    Broadcast(Dims),
}

impl View {
    /// `None` for a reshape that strides cannot express.
    pub fn of(&self, layout: &Layout) -> Option<Layout> {
        match *self {
            Self::Reshape(shape) => layout.reshape(&shape),
            Self::Permute(order) => Some(layout.permute(&order)),
            Self::Slice { axis, start, count, step } => Some(layout.slice(axis, start, count, step)),
            Self::Broadcast(shape) => Some(layout.broadcast_to(&shape)),
        }
    }
}

impl Node {
    pub fn scalar(value: Number, dtype: DType) -> Arc<Self> {
        Self::lazy(Op::Scalar(value.bits(dtype)), smallvec![], Dims::SCALAR, dtype)
    }

    pub fn full(value: Number, shape: Dims, dtype: DType) -> Arc<Self> {
        Self::scalar(value, dtype).view(&View::Broadcast(shape))
    }

    pub fn index(shape: Dims) -> Arc<Self> {
        Self::lazy(Op::Index, smallvec![], shape, DType::I64)
    }

    /// `primitive` in `dtype`. The operands have that type's compute type, apart from a mask.
    pub fn apply(primitive: Primitive, operands: &[&Arc<Self>], dtype: DType) -> Arc<Self> {
        debug_assert!(
            operands.len() == primitive.arity()
                && operands[operands.len() - 1].dtype.compute_type() == dtype.compute_type()
        );
        let mut shape = operands[0].shape;
        operands[1..].iter().for_each(|operand| shape.widen(&operand.shape));
        let primitive =
            if (primitive, dtype) == (Primitive::Add, DType::Bool) { Primitive::Maximum } else { primitive };
        let dtype = if primitive.class() == Class::Compare { DType::Bool } else { dtype };
        let inputs = operands.iter().map(|&operand| Arc::clone(operand)).gather();
        Self::lazy(Op::Apply(primitive), inputs, shape, dtype)
    }

    pub fn cast(self: &Arc<Self>, dtype: DType) -> Arc<Self> {
        match dtype {
            _ if dtype == self.dtype => Arc::clone(self),
            DType::Bool => Self::apply(
                Primitive::NotEqual,
                &[self, &Self::scalar(Number::Integer(0), self.dtype)],
                self.dtype,
            ),
            // The way to a half type leads through f32, which must not round too.
            DType::F16 | DType::BF16 if matches!(self.dtype, DType::I32 | DType::I64 | DType::F64) => {
                let short = Self::apply(Primitive::RoundToOdd, &[self], self.dtype);
                Self::lazy(Op::Cast, smallvec![short], self.shape, dtype)
            }
            _ => self
                .unwidened()
                .filter(|narrow| narrow.dtype == dtype)
                .unwrap_or_else(|| Self::lazy(Op::Cast, smallvec![Arc::clone(self)], self.shape, dtype)),
        }
    }

    /// The same numbers in a half type, if this node only widens them.
    pub fn unwidened(&self) -> Option<Arc<Self>> {
        let narrow = |wide: &Self| wide.as_cast().filter(|narrow| narrow.dtype.is_half());
        match (self.dtype == DType::F32).then(|| self.as_view())? {
            Some((viewed, layout)) => Some(narrow(&viewed)?.pick(&layout)),
            None => narrow(self),
        }
    }

    /// The same value in a node of its own, which gets dense bytes of its own.
    pub fn copy(self: &Arc<Self>) -> Arc<Self> {
        Self::lazy(Op::Cast, smallvec![Arc::clone(self)], self.shape, self.dtype)
    }

    /// `shape` holds as many elements as remain. Only a sum may be over nothing.
    pub fn reduce(self: &Arc<Self>, reduction: Reduction, axes: Axes, shape: Dims) -> Arc<Self> {
        debug_assert!(
            reduction != Reduction::Sum
                || self.dtype.compute_type() == ComputeType::I64
                || self.dtype.is_float()
        );
        match axes & self.shape.axes_where(|size| size != 1) {
            _ if self.shape.count() == 0 => Self::full(Number::Integer(0), shape, self.dtype),
            Axes::NONE => self.view(&View::Reshape(shape)),
            axes => Self::lazy(Op::Reduce(reduction, axes), smallvec![Arc::clone(self)], shape, self.dtype),
        }
    }

    /// Picks elements by their row-major numbers. `self` is not itself a view.
    pub fn window(self: &Arc<Self>, layout: Layout) -> Arc<Self> {
        if layout.shape == self.shape && layout.is_dense() {
            return Arc::clone(self);
        }
        Self::lazy(Op::View(Box::new(layout)), smallvec![Arc::clone(self)], layout.shape, self.dtype)
    }

    /// [`Node::window`] for any node.
    pub fn pick(self: &Arc<Self>, window: &Layout) -> Arc<Self> {
        // A loop that reads back what it has written then needs no copy of its buffer for each step.
        if let Some(values) = self.pick_past_updates(window) {
            return values;
        }
        match self.as_view().and_then(|(viewed, layout)| Some((viewed, layout.through(window)?))) {
            Some((viewed, layout)) => viewed.window(layout),
            None => self.window(*window),
        }
    }

    pub fn view(self: &Arc<Self>, view: &View) -> Arc<Self> {
        match self.as_view().and_then(|(viewed, layout)| Some((viewed, view.of(&layout)?))) {
            Some((viewed, layout)) => viewed.window(layout),
            None => self.window(view.of(&Layout::dense(self.shape)).expect("a dense layout takes any view")),
        }
    }

    /// One result of this call, which starts at `offset` among its bytes.
    pub(super) fn output(self: &Arc<Self>, offset: usize, shape: Dims, dtype: DType) -> Arc<Self> {
        Self::lazy(Op::Call(Call::Output { offset }), smallvec![Arc::clone(self)], shape, dtype)
    }

    /// Whether its matrices lie column by column.
    pub fn is_transposed(&self) -> bool {
        let strides = self.as_view().map(|(_, layout)| layout.strides);
        matches!(strides.as_deref(), Some(&[.., 1, column_step]) if column_step > 1)
    }

    /// Both have one float type and equal batch axes. `dtype` is that type, or on a GPU its accumulator.
    pub fn matmul(self: &Arc<Self>, right: &Arc<Self>, dtype: DType) -> Arc<Self> {
        let (mut shape, last) = (self.shape, self.shape.len() - 1);
        shape[last] = right.shape[last];
        if self.shape.count() == 0 || right.shape.count() == 0 {
            return Self::full(Number::Integer(0), shape, dtype);
        }
        Self::lazy(Op::Call(Call::Matmul), smallvec![Arc::clone(self), Arc::clone(right)], shape, dtype)
    }
}
