//! Elementwise ops: broadcasting checks and type promotion.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Context, Tensor};
use crate::autograd::Var;
use crate::dtype::{DType, Lane};
use crate::error::{Error, Result, ensure};
use crate::graph::{Class, Node, Primitive};
use crate::shape::{self, Dims};
use crate::short::Gather;

/// The type of a result, by PyTorch's rule: tensors with axes decide, and then those without and
/// plain numbers can only lift it from bool to integer, or from integer to float.
pub(super) fn promoted(operands: &[&Tensor]) -> DType {
    let mut tiers = [None::<DType>; 3];
    for operand in operands {
        let tier =
            &mut tiers[usize::from(operand.shape().is_empty()) + usize::from(operand.literal.is_some())];
        *tier = Some(tier.map_or(operand.dtype(), |dtype| dtype.promote(operand.dtype())));
    }
    let category = |dtype: DType| (dtype.is_float(), dtype != DType::Bool);
    let lifted = |stronger, weaker| if category(weaker) > category(stronger) { weaker } else { stronger };
    tiers.into_iter().flatten().reduce(lifted).expect("an op has operands")
}

/// The type in which an op that needs floats computes.
pub(super) fn as_float(dtype: DType) -> DType {
    if dtype.is_float() { dtype } else { DType::F32 }
}

fn check_broadcast(operands: &[&Tensor]) -> Result<()> {
    let shape = operands[1..]
        .iter()
        .try_fold(*operands[0].shape(), |shape: Dims, next| shape::broadcast(&shape, next.shape()));
    shape.map(drop).map_err(|clash| {
        let names: Vec<_> = operands.iter().map(ToString::to_string).collect();
        Error::from(clash).context(names.join(" with "))
    })
}

impl Tensor {
    /// Its value in `dtype`. A plain number is rounded to `literal_dtype` instead.
    pub(super) fn operand(&self, context: &Context, dtype: DType, literal_dtype: DType) -> Result<Var> {
        match self.literal {
            Some(number) => Ok(Node::scalar(number, literal_dtype).into()),
            None if dtype == self.dtype() => self.var(context),
            None => Ok(self.var(context)?.cast(dtype)),
        }
    }

    pub fn apply(context: &Arc<Context>, primitive: Primitive, operands: &[&Self]) -> Result<Arc<Self>> {
        check_broadcast(operands)?;
        let (masks, values) = operands.split_at(usize::from(primitive.class() == Class::Select));
        let dtype =
            if primitive.class() == Class::Float { as_float(promoted(values)) } else { promoted(values) };
        let signless = dtype == DType::Bool && matches!(primitive, Primitive::Sub | Primitive::Neg);
        ensure!(!signless, Shape, "a bool has no sign; compare it with 0, or cast it first");
        // Arithmetic does not round a single number to a half type first, which could make it infinite.
        let arithmetic = matches!(
            primitive,
            Primitive::Add | Primitive::Sub | Primitive::Mul | Primitive::Div | Primitive::Pow
        );
        let literal_dtype = if dtype.lane() == Lane::I64 || (arithmetic && dtype.is_half()) {
            dtype.accumulator()
        } else {
            dtype
        };

        let mut vars = SmallVec::<[Var; 3]>::new();
        for mask in masks {
            vars.push(mask.operand(context, DType::Bool, DType::Bool)?);
        }
        for value in values {
            let stays_wide = dtype.is_half() && value.shape().is_empty() && value.dtype() != dtype;
            vars.push(value.operand(
                context,
                if stays_wide { literal_dtype } else { dtype },
                literal_dtype,
            )?);
        }
        let exponent = operands
            .get(1)
            .and_then(|exponent| exponent.literal)
            .filter(|_| primitive == Primitive::Pow && vars[0].dtype() == dtype);
        let result = exponent.map(|exponent| vars[0].power(exponent.as_f64()));
        Self::from_var(
            context,
            result.unwrap_or_else(|| Var::apply(primitive, &vars.iter().gather::<[_; 3]>(), dtype)),
        )
    }

    /// Either bound may be missing.
    pub fn clamp(
        &self,
        context: &Arc<Context>,
        low: Option<&Self>,
        high: Option<&Self>,
    ) -> Result<Arc<Self>> {
        ensure!(low.is_some() || high.is_some(), InvalidArgument, "both bounds are null");
        let given: SmallVec<[_; 3]> = [Some(self), low, high].into_iter().flatten().collect();
        let unbounded = |sign: i64| match promoted(&given) {
            dtype if dtype.is_float() => {
                Self::number(context, crate::graph::Number::Float(f64::INFINITY * sign as f64))
            }
            _ => Self::number(context, crate::graph::Number::Integer(i64::MAX * sign + sign.min(0))),
        };
        let (lowest, highest) = (unbounded(-1), unbounded(1));
        Self::apply(context, Primitive::Clamp, &[self, low.unwrap_or(&lowest), high.unwrap_or(&highest)])
    }

    pub fn cast(&self, context: &Arc<Context>, dtype: DType) -> Result<Arc<Self>> {
        let value = self.operand(context, dtype, dtype)?;
        Self::from_var(context, if dtype == self.dtype() { value.copy() } else { value })
    }
}
