//! Kernels on the CPU: an interpreter whose every step is a SIMD loop over a cache-sized tile.
//!
//! `schedule` cuts the iteration space into tasks and tiles, `routine` turns the kernel into steps
//! for one shape of tile, and `program` runs them on the threads of `pool`.

mod isa;
mod lane;
mod math;
mod op;
mod pattern;
mod pool;
mod scratch;

mod bypass;
mod elementwise;
mod movement;
mod reduce;
mod shuffle;

mod schedule;

mod partials;
mod prefetch;

mod routine;

mod matmul;
mod program;
mod rows;

#[cfg(test)]
mod tests;

pub use isa::Level;
pub use matmul::matmul;
pub use pool::{set_thread_count, thread_count};
pub use program::Program;
pub use rows::mix_rows;
