//! Tensors: evaluation, gradients, DLPack and safetensors.

mod context;

pub use context::Context;
