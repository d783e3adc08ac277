//! Turns a graph's sketch into a device-free plan of fused kernels.
//!
//! `roles` decides which items get memory, `tasks` what computing each one takes, `schedule` which
//! tasks share a kernel, `lower` what that kernel computes, and `space` its loop axes.

mod cache;
mod ir;
mod lower;
mod plan;
mod roles;
mod schedule;
mod space;
mod tasks;

pub use cache::Cache;
pub use ir::{Instruction, Kernel, Matmul, Operand, Output, RowMix, Value};
pub use plan::{Buffer, Plan, Step, Work};
pub use schedule::MOST_REDUCTIONS;
