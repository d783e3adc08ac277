//! Turns a graph into a device-free plan of fused kernels.

mod ir;

pub use ir::{Instruction, Kernel, Matmul, Operand, Output, RowMix, Value};
