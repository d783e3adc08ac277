//! Elementwise ops: broadcasting checks and type promotion.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Context, Tensor};
use crate::autograd::Var;
use crate::dtype::{ComputeType, DType};
use crate::error::{Error, Result, ensure};
use crate::graph::small_list::CollectSmall;
use crate::graph::{Class, Node, Number, Primitive};
use crate::shape::{self, Dims};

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

fn check_broadcast(operands: &[&Tensor]) -> Result<()> {
    let shape = operands[1..]
        .iter()
        .try_fold(*operands[0].shape(), |shape: Dims, next| shape::broadcast(&shape, next.shape()));
    shape.map(drop).map_err(|clash| {
        let names: Vec<_> = operands.iter().map(ToString::to_string).collect();
        Error::from(clash).context(names.join(" with "))
    })
}

/// Refuses what has no result in `dtype`, as far as that is known before evaluation.
fn check_domain(primitive: Primitive, dtype: DType, operands: &[&Tensor]) -> Result<()> {
    let number = || operands[1].literal.map(Number::as_f64);
    match primitive {
        Primitive::Sub | Primitive::Neg | Primitive::Remainder => {
            ensure!(dtype != DType::Bool, Shape, "a bool has no sign; compare it with 0, or cast it first");
            let divides_by_zero =
                primitive == Primitive::Remainder && !dtype.is_float() && number() == Some(0.0);
            ensure!(!divides_by_zero, InvalidArgument, "{} cannot be divided by the integer 0", operands[0]);
        }
        Primitive::IntegerPow => ensure!(
            number().is_none_or(|exponent| exponent >= 0.0),
            InvalidArgument,
            "a negative power of {} is no integer; give the exponent as a float",
            operands[0]
        ),
        Primitive::Maximum | Primitive::Minimum | Primitive::Clamp | Primitive::Where => {
            let (lowest, highest) = match dtype {
                DType::U8 => (0.0, u8::MAX.into()),
                DType::I32 => (i32::MIN.into(), i32::MAX.into()),
                _ => return Ok(()),
            };
            let is_below = |operand: &&Tensor| operand.literal.is_some_and(|own| own.as_f64() < lowest);
            let is_above = |operand: &&Tensor| operand.literal.is_some_and(|own| own.as_f64() > highest);
            // A bound that is never reached does no harm.
            let is_picked = match primitive {
                Primitive::Maximum => operands.iter().any(is_above),
                Primitive::Minimum => operands.iter().any(is_below),
                Primitive::Clamp => {
                    is_below(&operands[2])
                        || operands[..2].iter().all(is_below)
                        || is_above(&operands[2]) && operands[..2].iter().any(is_above)
                }
                _ => operands[1..].iter().any(|operand| is_below(operand) || is_above(operand)),
            };
            ensure!(
                !is_picked,
                InvalidArgument,
                "the result would be a number outside {dtype}, which holds {lowest} to {highest}; cast the tensor first"
            );
        }
        _ => {}
    }
    Ok(())
}

impl Tensor {
    /// Whether it has integers that `float` may round.
    fn is_rounded_by(&self, float: DType) -> bool {
        match self.literal {
            Some(Number::Integer(value)) => !Number::is_exact_in(value, float),
            Some(Number::Float(_)) => false,
            None => matches!(self.dtype(), DType::I32 | DType::I64),
        }
    }

    /// Compares the integers on this `side` with the floats on the other, and rounds neither.
    fn compare_exactly(
        context: &Arc<Context>,
        comparison: Primitive,
        operands: &[&Self],
        side: usize,
    ) -> Result<Arc<Self>> {
        let (whole, float) =
            (operands[side].var(context)?, operands[1 - side].operand(context, DType::F64, DType::F64)?);
        let sides = match whole.dtype() {
            DType::I64 => [whole.compared_with(&float.detached()), float.constant(0.0)],
            _ => [whole.cast(DType::F64), float],
        };
        Self::from_var(context, sides[side].with(comparison, &sides[1 - side]))
    }

    /// A `function` of floats, to which integers are promoted.
    pub fn map(&self, context: &Arc<Context>, function: impl FnOnce(&Var) -> Var) -> Result<Arc<Self>> {
        let dtype = self.dtype().as_float();
        Self::from_var(context, function(&self.operand(context, dtype, dtype)?))
    }

    /// A `rounding` to whole numbers, which integers are already.
    pub fn round(&self, context: &Arc<Context>, rounding: fn(&Var) -> Var) -> Result<Arc<Self>> {
        if self.dtype().is_float() { self.map(context, rounding) } else { self.cast(context, self.dtype()) }
    }

    /// `primitive` on whether each operand is not zero.
    pub fn logical(context: &Arc<Context>, primitive: Primitive, operands: [&Self; 2]) -> Result<Arc<Self>> {
        check_broadcast(&operands)?;
        let [left, right] = operands.map(|operand| operand.operand(context, DType::Bool, DType::Bool));
        Self::from_var(context, left?.with(primitive, &right?))
    }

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
        let dtype = promoted(values);
        let (primitive, dtype) = match (primitive, dtype.compute_type()) {
            (Primitive::Pow, ComputeType::I64) => (Primitive::IntegerPow, dtype),
            _ if primitive.class() == Class::Float => (primitive, dtype.as_float()),
            _ => (primitive, dtype),
        };
        check_domain(primitive, dtype, operands)?;
        if primitive.class() == Class::Compare
            && dtype.is_float()
            && let Some(side) = operands.iter().position(|operand| operand.is_rounded_by(dtype))
        {
            return Self::compare_exactly(context, primitive, operands, side);
        }
        // Arithmetic does not round a single number or an integer to a half type first, which could make it infinite.
        let arithmetic = {
            use Primitive::*;
            matches!(primitive, Add | Sub | Mul | Div | Pow | Remainder | Atan2)
        };
        let literal_dtype = if dtype.compute_type() == ComputeType::I64 || (arithmetic && dtype.is_half()) {
            dtype.accumulator()
        } else {
            dtype
        };

        let mut vars = SmallVec::<[Var; 3]>::new();
        for mask in masks {
            vars.push(mask.operand(context, DType::Bool, DType::Bool)?);
        }
        for value in values {
            let stays_wide = value.shape().is_empty() && value.dtype() != dtype
                || dtype.is_half() && value.is_rounded_by(dtype);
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
            dtype if dtype.is_float() => Self::number(context, Number::Float(f64::INFINITY * sign as f64)),
            _ => Self::number(context, Number::Integer(i64::MAX * sign + sign.min(0))),
        };
        let (lowest, highest) = (unbounded(-1), unbounded(1));
        Self::apply(context, Primitive::Clamp, &[self, low.unwrap_or(&lowest), high.unwrap_or(&highest)])
    }

    pub fn cast(&self, context: &Arc<Context>, dtype: DType) -> Result<Arc<Self>> {
        let value = self.operand(context, dtype, dtype)?;
        Self::from_var(context, if dtype == self.dtype() { value.copy() } else { value })
    }
}
