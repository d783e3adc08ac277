//! Lazy values: the table of primitives, and the nodes that record them.

mod primitive;

pub(crate) use primitive::primitives;
pub use primitive::{Class, Primitive, Reduction};
