//! Tensors: evaluation, gradients, DLPack and safetensors.
//!
//! A tensor starts as a lazy value. It gets memory of its own when something needs an address
//! that lasts, and from then on `watch` keeps lazy readers and later writers apart.

mod archive;
mod assign;
mod attention;
mod backlog;
mod checkpoint;
mod compiled;
mod context;
mod create;
mod custom;
pub mod dlpack;
mod einsum;
mod elementwise;
mod evaluate;
mod evaluator;
mod explain;
mod forking;
mod format;
mod gradients;
mod handle;
mod import;
mod indexing;
mod indices;
mod layers;
mod linear;
mod order;
mod rearrange;
mod reduce;
mod replacement;
mod run;
mod spatial;
mod transfer;
mod views;
mod watch;

pub use archive::Archive;
pub use attention::AttentionOptions;
pub use compiled::{ArgumentForm, AssignmentRecorder, BoundTensor, CompiledAssignments};
pub use context::Context;
pub use create::Distribution;
pub use custom::CustomOp;
pub use forking::start_assignments_before_fork;
pub use gradients::Lineage;
pub use handle::Tensor;
pub use import::returning_imports;
pub use layers::RunningStatistics;
pub use reduce::AxisReduction;
pub use spatial::{PoolingKind, Sliding};

#[cfg(test)]
pub(crate) mod tests;
