//! Kernels on a GPU: `tiling` and `cost` choose a schedule, `source` writes CUDA for it, and
//! `module` compiles and loads that.

mod access;
mod blas;
mod cost;
pub mod cudnn;
mod disk_cache;
mod entry;
mod fold;
mod generate;
mod indexing;
mod launch;
mod module;
mod nvrtc;
mod positions;
mod reduce;
mod replay;
mod row_search;
mod rows;
mod search;
mod source;
mod staging;
mod tiling;

use cudarc::driver::sys;

pub use blas::is_available as has_cublas;
pub use launch::{Launcher, describe};
pub use module::Loaded;
pub use nvrtc::version as nvrtc_version;
pub use replay::Replay;

use crate::device::cuda::Gpu;
use crate::error::{Result, ensure};

/// What a tiling depends on.
#[derive(Clone, Copy)]
struct Chip {
    multiprocessors: i64,
    /// As in `sm_90`.
    architecture: u32,
    /// Of one multiprocessor.
    threads: i64,
    shared_bytes: i64,
}

impl From<&Gpu> for Chip {
    fn from(gpu: &Gpu) -> Self {
        Self {
            multiprocessors: gpu.multiprocessors.into(),
            architecture: gpu.architecture,
            threads: gpu.resident_threads.into(),
            shared_bytes: gpu.shared_bytes.into(),
        }
    }
}

/// Refuses the caller's memory unless kernels on `gpu` can use it: a fault there would end CUDA for the process.
pub fn check_reachable(gpu: &Gpu, start: usize, len: usize) -> Result<()> {
    let _current = gpu.make_current()?;
    for address in [start, start + len - 1] {
        let (mut on_device, wanted) = (0_u64, sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER);
        // SAFETY: the driver only looks the address up, and the output is a live device pointer.
        let code = unsafe { sys::cuPointerGetAttribute((&raw mut on_device).cast(), wanted, address as u64) };
        let reachable = code == sys::CUresult::CUDA_SUCCESS && on_device == address as u64;
        ensure!(
            reachable,
            InvalidArgument,
            "GPU {} cannot reach the address {address:#x}; is it host memory, or is the shape too large?",
            gpu.index
        );
    }
    Ok(())
}

/// What [`Loaded::all`] compiles for a source. It needs no GPU.
#[cfg(test)]
pub fn compile_for_test(source: &str, architecture: u32) -> Result<Vec<u8>> {
    nvrtc::compile(&format!("{}{source}", source::PRELUDE), architecture)
}

#[cfg(test)]
mod tests;
