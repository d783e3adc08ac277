//! Lazy values: the table of primitives, the nodes that record them, and their graph keys for planning.

mod attention;
mod capture;
mod checkpoint;
mod convolution;
mod indexing;
mod key;
mod node;
mod parts;
mod primitive;
mod record;
pub mod small_list;
mod teardown;

pub use attention::{Attention, AttentionCall};
pub use capture::Capture;
pub use checkpoint::Recomputed;
pub use convolution::{ConvolutionArray, Geometry, MAX_SPATIAL_AXES};
pub use indexing::sorted_elements_offset;
pub use key::{Destination, GraphKey, KeyNode};
pub use node::{Call, Node, Op, Part, Place};
pub use parts::are_apart;
pub(crate) use primitive::primitives;
pub use primitive::{Class, GELU_TANH, NORMAL_PEAK, Primitive, Reduction};
pub use record::{Number, View};
pub use teardown::dismantle;
