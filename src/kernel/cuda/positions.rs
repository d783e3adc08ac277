//! Comparisons of an element's position with a number, as in one-hot and causal masks. A thread subtracts its
//! first position from that number once, and then compares with constants, so positions take no registers.

use std::fmt::Write;

use rustc_hash::FxHashMap;

use super::source::{Writer, computed_type, line};
use crate::dtype::DType;
use crate::fuse::{Instruction, Kernel};
use crate::graph::Class;
use crate::shape::Dims;

pub struct PositionTest {
    /// Which of the two operands is the position.
    side: usize,
    /// The `Index` that it is.
    index: usize,
    strides: Dims,
}

/// The `Index` that the value of this number equals, if that counts in steps of 1.
pub fn as_position(kernel: &Kernel, number: usize) -> Option<(usize, Dims)> {
    let index = match kernel.values[number].instruction {
        Instruction::Narrow(DType::I32, index) => index,
        _ => number,
    };
    let Instruction::Index { offset, strides } = kernel.values[index].instruction else { return None };
    let lengths = strides.axes_where(|stride| stride != 0).iter().map(|axis| kernel.shape[axis]);
    let is_small = lengths.fold(offset.abs(), i64::saturating_add) <= i32::MAX.into();
    (is_small && strides.iter().all(|stride| stride.abs() <= 1)).then_some((index, strides))
}

pub fn as_position_test(kernel: &Kernel, number: usize) -> Option<PositionTest> {
    let Instruction::Apply(primitive, operands) = kernel.values[number].instruction else { return None };
    (0..2).filter(|_| primitive.class() == Class::Compare).find_map(|side| {
        let (index, strides) = as_position(kernel, operands[side])?;
        let shared_axes = kernel.values[index].varies & kernel.values[operands[1 - side]].varies;
        shared_axes.is_empty().then_some(PositionTest { side, index, strides })
    })
}

/// Tests are written out wherever they are used, since making one again is quicker than keeping it.
#[derive(Default)]
pub struct InlinedTests {
    /// By value, for each slot.
    expressions: FxHashMap<usize, Vec<String>>,
    /// The variables that hold the numbers, less the thread's first position.
    distances: Vec<String>,
}

impl InlinedTests {
    pub fn expression(&self, number: usize, slot: i64) -> Option<String> {
        Some(self.expressions.get(&number)?[slot as usize].clone())
    }
}

impl Writer<'_> {
    /// Defines the value of this number if it is a test of a position, in any type. Says whether it is.
    pub fn inline_position_test(&mut self, number: usize) -> bool {
        let value = &self.kernel.values[number];
        let expressions = match (&value.instruction, as_position_test(self.kernel, number)) {
            (Instruction::Convert(test), _) if self.tests.expressions.contains_key(test) => {
                let converted = |test| format!("{}({test})", computed_type(value.compute_type));
                self.tests.expressions[test].iter().map(converted).collect()
            }
            (Instruction::Apply(primitive, operands), Some(PositionTest { side, index, strides })) => {
                let other = operands[1 - side];
                let varies = self.kernel.values[other].varies;
                let name =
                    |writer: &Self, slot: &_| format!("v{number}_from{}", writer.slot_number(slot, varies));
                for slot in self.slots(varies) {
                    line!(
                        self,
                        "int {} = relative({}, origin{index});",
                        name(self, &slot),
                        self.value(other, &slot)
                    );
                    self.tests.distances.push(name(self, &slot));
                }
                let slots = self.slots(value.varies);
                let test = |slot| {
                    let mut sides = [self.index_distance(&strides, slot), name(self, slot)];
                    sides.rotate_left(side);
                    format!("i64({primitive:?}_<int>({}))", sides.join(", "))
                };
                slots.iter().map(test).collect()
            }
            _ => return false,
        };
        self.tests.expressions.insert(number, expressions);
        true
    }

    /// Between phases. It adds a zero that the assembler cannot know, or that would keep the earlier results.
    pub fn forget_position_tests(&mut self) {
        for distance in self.tests.distances.clone() {
            line!(self, "{distance} += blockIdx.y;");
        }
    }
}
