//! The CUDA driver, through cudarc's raw layer and each GPU's primary context.
//!
//! cudarc's safe layer does not fit a library: it leaves its own context current, allocates memory
//! that CUDA IPC refuses, and panics where the driver is missing.

mod driver;
mod foreign;
mod gpu;
mod graph;
mod library;
mod stream;

pub use driver::{check, device_count, driver_version};
pub use foreign::{Pinning, Residence};
pub use gpu::Gpu;
pub use graph::{CudaGraph, KernelNode, when_graph_is_gone};
pub(crate) use library::entry_points;
pub use library::{open_library, usable_versions};
pub(super) use stream::{Attached, download_async, launch_host, upload_async, zero_async};
pub use stream::{Event, Stream, copy_async};
