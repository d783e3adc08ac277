//! Turns a graph's key into a device-free plan of fused kernels.
//!
//! `rewrite` folds small ops into their neighbours, `roles` and `levels` decide which nodes get memory,
//! `tasks` what computing each one takes, `order` and `schedule` which tasks share a kernel, `lower` what
//! that kernel computes, `space` its loop axes, `batch` which kernels share a launch, and `memory` where
//! each value lies.

mod batch;
mod cache;
mod calls;
mod ir;
mod levels;
mod lower;
mod memory;
mod order;
mod plan;
mod rewrite;
mod roles;
mod schedule;
mod space;
mod stages;
mod tasks;
mod work;

pub use cache::Cache;
pub use ir::{
    Convolution, Instruction, Kernel, KeyLines, Matmul, Operand, Output, Scan, Scatter, Sort, Value,
};
pub use memory::{MemoryPlan, SegmentOffset, ValueLocation};
pub use plan::{Plan, PlanBuffer, PlanStep};
pub use schedule::MAX_REDUCTIONS;
pub use work::Work;
