//! Writes out both sides of an axis of two halves that a kernel swaps.
//!
//! A swapped operand would be copied into place for each tile. Each half by itself can be read where it lies.

use rustc_hash::FxHashMap;

use crate::fuse::{Instruction, Kernel, Output, Value};

/// More would not fit the registers twice.
const MAX_VALUES: usize = 16;

/// `None` for a kernel that would not gain.
pub fn unrolled(kernel: &Kernel) -> Option<Kernel> {
    let is_swapped =
        |&axis: &usize| kernel.shape[axis] == 2 && kernel.loads().any(|from| from.strides[axis] < 0);
    let axis = (0..kernel.shape.len() - 1).find(is_swapped)?;
    let reduces = !kernel.row_axes().is_empty() || kernel.outputs.iter().any(|own| own.reduction.is_some());
    if reduces || kernel.values.len() > MAX_VALUES {
        return None;
    }
    let mut both = Kernel { shape: kernel.shape, values: Vec::new(), outputs: Vec::new() };
    both.shape[axis] = 1;
    let mut known = FxHashMap::default();
    for half in 0..2 {
        let mut numbers = Vec::new();
        for Value { mut instruction, compute_type, varies } in kernel.values.iter().cloned() {
            instruction.operands_mut().iter_mut().for_each(|operand| *operand = numbers[*operand]);
            match &mut instruction {
                Instruction::Load(from) | Instruction::Gather { from, .. } => {
                    from.offset += half * std::mem::take(&mut from.strides[axis])
                }
                Instruction::Index { offset, strides } => {
                    *offset += half * std::mem::take(&mut strides[axis])
                }
                _ => {}
            }
            numbers.push(*known.entry((instruction.clone(), compute_type)).or_insert_with(|| {
                both.values.push(Value { instruction, compute_type, varies });
                both.values.len() - 1
            }));
        }
        for Output { value, mut to, .. } in kernel.outputs.iter().cloned() {
            to.offset += half * std::mem::take(&mut to.strides[axis]);
            both.outputs.push(Output { value: numbers[value], to, reduction: None });
        }
    }
    Some(both.tidied())
}
