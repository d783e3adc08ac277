//! Kernels on the CPU: an interpreter whose every step is a SIMD loop over a cache-sized tile.
//!
//! `schedule` cuts the iteration space into tasks and tiles, `routine` turns the kernel into steps
//! for one shape of tile, and `plan` runs them on the threads of `pool`. On x86-64, `jit` joins
//! simple steps into loops of machine code. A kernel that keeps rows takes each row as a tile if it can, and otherwise
//! `rows` runs it in stages.

mod isa;
mod math;
mod number;
mod op;
mod pattern;
mod pool;
mod scratch;
mod step;

mod elementwise;
mod jit;
mod movement;
mod non_temporal;
mod radix;
mod reduce;
mod shuffle;

mod schedule;

mod hoist;
mod partials;
mod prefetch;

mod routine;

mod plan;

mod indexing;
mod matmul;
mod program;
mod rows;

mod convolution;

mod job;

#[cfg(test)]
mod tests;

pub use isa::Level;
pub use job::Job;
pub use pool::{set_thread_count, thread_count};
pub use scratch::{ScratchNeeds, ScratchReservation};
