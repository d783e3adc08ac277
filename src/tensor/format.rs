//! A tensor as a number or as text.

use std::sync::Arc;

use half::{bf16, f16};

use super::{Context, Tensor};
use crate::device::heap;
use crate::dtype::DType;
use crate::error::{Result, bail, ensure};
use crate::graph::Number;

/// A larger tensor shows only the ends of each long axis.
const MAX_SHOWN: i64 = 1000;
const EDGE: i64 = 3;

/// The element at the start of `bytes`.
fn decode(dtype: DType, bytes: &[u8]) -> Number {
    use bytemuck::pod_read_unaligned as read;
    let bytes = &bytes[..dtype.size()];
    match dtype {
        DType::Bool => Number::Integer((bytes[0] != 0).into()),
        DType::U8 => Number::Integer(bytes[0].into()),
        DType::I32 => Number::Integer(read::<i32>(bytes).into()),
        DType::I64 => Number::Integer(read(bytes)),
        DType::F16 => Number::Float(read::<f16>(bytes).into()),
        DType::BF16 => Number::Float(read::<bf16>(bytes).into()),
        DType::F32 => Number::Float(read::<f32>(bytes).into()),
        DType::F64 => Number::Float(read(bytes)),
    }
}

fn element(dtype: DType, bytes: &[u8]) -> String {
    match (decode(dtype, bytes), dtype) {
        (Number::Integer(value), DType::Bool) => (value != 0).to_string(),
        (Number::Integer(value), _) => value.to_string(),
        (Number::Float(value), DType::F64) => format!("{value:?}"),
        (Number::Float(value), _) => format!("{:?}", value as f32),
    }
}

/// `axes` holds how many positions each axis shows, and whether some were left out between them.
fn nest(axes: &[(i64, bool)], indent: usize, elements: &mut impl Iterator<Item = String>) -> String {
    let Some((&(count, shortened), inner)) = axes.split_first() else {
        return elements.next().unwrap_or_default();
    };
    let mut parts: Vec<_> = (0..count).map(|_| nest(inner, indent + 1, elements)).collect();
    if shortened {
        parts.insert(EDGE as usize, "...".into());
    }
    let separator = if inner.is_empty() { ", ".into() } else { format!(",\n{:1$}", "", indent + 1) };
    format!("[{}]", parts.join(&separator))
}

impl Tensor {
    fn only_element(&self, context: &Context) -> Result<Number> {
        ensure!(self.shape().count() == 1, Shape, "{self} does not have exactly one element");
        let mut bytes = [0; 8];
        self.read(context, &mut bytes[..self.dtype().size()])?;
        Ok(self.literal.unwrap_or(decode(self.dtype(), &bytes)))
    }

    /// Its one element, unless that would be rounded.
    pub fn item(&self, context: &Context) -> Result<f64> {
        match self.only_element(context)? {
            Number::Integer(whole) if whole as f64 as i128 != whole.into() => bail!(
                Limit,
                "{self} holds {whole}, which a double cannot; use gpurdma_tensor_item_integer, or cast it to f64"
            ),
            number => Ok(number.as_f64()),
        }
    }

    pub fn integer_item(&self, context: &Context) -> Result<i64> {
        match self.only_element(context)? {
            Number::Integer(whole) => Ok(whole),
            Number::Float(_) => bail!(Shape, "{self} does not hold integers; use gpurdma_tensor_item"),
        }
    }

    /// Its description and its elements. This waits for its value.
    pub fn to_text(self: &Arc<Self>) -> Result<String> {
        let (context, dtype) = (self.context(), self.dtype());
        let heading = format!("{self} on {}", self.device());
        if self.shape().count() == 0 {
            return Ok(format!("{heading}\n[]"));
        }
        let (mut shown, mut axes) = (self.alias(context, None), Vec::new());
        for (axis, &size) in (0..).zip(self.shape().iter()) {
            let shortened = self.shape().count() > MAX_SHOWN && size > 2 * EDGE;
            if shortened {
                let (head, tail) =
                    (shown.slice(context, axis, 0, EDGE, 1)?, shown.slice(context, axis, -EDGE, size, 1)?);
                shown = Self::concat(context, &[&head, &tail], axis)?;
            }
            axes.push((if shortened { 2 * EDGE } else { size }, shortened));
        }
        let bytes = shown.to_vec::<u8>(context, dtype)?;
        heap::check_room(bytes.len() / dtype.size(), 160)?;
        Ok(format!(
            "{heading}\n{}",
            nest(&axes, 0, &mut bytes.chunks(dtype.size()).map(|bytes| element(dtype, bytes)))
        ))
    }
}
