//! Machine code for a run of steps, as one AVX2 or AVX-512 loop.
//!
//! Steps hand their results on through the cache, and the stores set their pace. In one loop the
//! results stay in vector registers, and memory is busy all the while. The bits are the steps' own.

mod assembler;
mod avx2;
mod avx512;
mod executable;
mod listing;
mod trace;
mod translate;

pub use assembler::Loop;
pub use executable::CodePages;
pub use listing::JitIsa;
pub use translate::{can_translate, translate};
#[cfg(test)]
pub use {trace::TRACED, translate::TRANSLATED};
