//! Graph in, graph out: gradients are ordinary nodes, so they fuse with the forward pass.

mod attention;
mod backward;
mod checkpoint;
mod composed;
mod convolution;
mod indexing;
mod kept;
mod layers;
mod moments;
mod norm;
mod pooling;
mod product;
mod rearrange;
mod rules;
mod softmax;
mod tape;
mod var;
mod wide_range;

pub use attention::{Blockwise, added_along_keys};
pub use backward::{BackwardPass, Evaluate, Wanted};
pub use convolution::ConvolutionSpec;
pub use kept::KeptValues;
pub use norm::{BatchNorm, Norm};
pub use pooling::Windows;
pub use rearrange::Padding;
pub use tape::{CustomRule, Sink, Tape};
pub use var::Var;
