//! Machine code for a run of simple steps, as one AVX-512 loop.
//!
//! Steps hand their results on through the cache, and the stores set their pace. In one loop the
//! results stay in vector registers, and memory is busy all the while. The bits are the steps' own.

mod encode;
mod executable;
mod translate;

pub use encode::Loop;
pub use executable::Executable;
pub use translate::{can_translate, translate};
