//! Devices, and the storage, streams and fences that all three parts share.

mod aliases;
mod counters;
pub mod cpu;
pub mod cuda;
mod cuts;
mod free_list;
mod gate;
mod hazard;
pub mod heap;
mod optional_library;
mod pool;
mod ranges;
mod release;
mod shortage;
mod storage;
mod stream;

use std::fmt;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

pub use counters::Counters;
pub use cuts::{cuts_so_far, next_cut};
pub use free_list::FreeList;
pub use gate::{Gate, Hold};
pub use hazard::{Access, Mark};
pub use optional_library::OptionalLibrary;
pub use pool::Pool;
pub use ranges::Ranges;
pub use shortage::SpareKeeper;
pub use storage::{MemoryKind, Span, Storage, Watcher};
pub use stream::{CopyKind, Fence, Queue, Stream};

use crate::error::{Result, ensure};
use crate::settings;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceKind {
    Cpu,
    Cuda,
}

/// The CPU or one GPU. Devices live as long as the process.
pub struct Device {
    gpu: Option<cuda::Gpu>,
    /// Where its kernels read and write.
    pub memory: Pool,
    /// Host memory that it copies from and to asynchronously.
    pub pinned: Pool,
    pub counters: Counters,
    bytes_in_storage: AtomicUsize,
}

static OPEN_GPUS: Mutex<Vec<&'static Device>> = Mutex::new(Vec::new());

impl Device {
    fn new(gpu: Option<cuda::Gpu>) -> Self {
        let (own, pinned) = if gpu.is_some() {
            (MemoryKind::Device, MemoryKind::Pinned)
        } else {
            (MemoryKind::Host, MemoryKind::Host)
        };
        let capacity = gpu.as_ref().map_or_else(cpu::memory_size, |gpu| gpu.memory_size);
        Self {
            gpu,
            memory: Pool::new(own, capacity / 2),
            pinned: Pool::new(pinned, (cpu::memory_size() / 8).min(4 << 30)),
            counters: Counters::default(),
            bytes_in_storage: 0.into(),
        }
    }

    pub fn cpu() -> &'static Self {
        static CPU: LazyLock<Device> = LazyLock::new(|| Device::new(None));
        &CPU
    }

    pub fn cuda(index: usize) -> Result<&'static Self> {
        let mut opened = OPEN_GPUS.lock();
        if let Some(&device) = opened.iter().find(|device| device.index() == index) {
            return Ok(device);
        }
        let device = Box::leak(Box::new(Self::new(Some(cuda::Gpu::open(index)?))));
        opened.push(device);
        Ok(device)
    }

    /// `None` is auto.
    pub fn kind_from_environment() -> Result<Option<DeviceKind>> {
        let words = [("auto", None), ("cpu", Some(DeviceKind::Cpu)), ("cuda", Some(DeviceKind::Cuda))];
        Ok(settings::choice("GPURDMA_DEVICE", &words)?.flatten())
    }

    /// Resolves `auto` (`None`) to a kind of device, and says why.
    pub fn choose_kind(asked: Option<DeviceKind>) -> Result<(DeviceKind, String)> {
        if let Some(kind) = asked {
            return Ok((kind, "asked for by the program".into()));
        }
        if let Some(kind) = Self::kind_from_environment()? {
            return Ok((kind, "asked for by GPURDMA_DEVICE".into()));
        }
        Ok(match cuda::device_count() {
            Ok(count) => (DeviceKind::Cuda, format!("the CUDA driver reports {count} GPU(s)")),
            Err(absent) => (DeviceKind::Cpu, absent.to_string()),
        })
    }

    /// The device for a request, and why. `index` counts GPUs, so auto may still pick the CPU.
    pub fn choose(asked: Option<DeviceKind>, index: usize) -> Result<(&'static Self, String)> {
        let named_cpu = asked == Some(DeviceKind::Cpu);
        ensure!(index == 0 || !named_cpu, Unavailable, "the CPU is device 0; there is no CPU device {index}");
        match Self::choose_kind(asked)? {
            (DeviceKind::Cpu, reason) => Ok((Self::cpu(), reason)),
            (DeviceKind::Cuda, reason) => Ok((Self::cuda(index)?, reason)),
        }
    }

    /// Returns all idle blocks to the system.
    pub fn trim_pools(&self) {
        [&self.memory, &self.pinned].into_iter().for_each(|pool| pool.trim_to(self, 0));
    }

    pub fn gpu(&self) -> Option<&cuda::Gpu> {
        self.gpu.as_ref()
    }

    pub fn kind(&self) -> DeviceKind {
        if self.gpu.is_some() { DeviceKind::Cuda } else { DeviceKind::Cpu }
    }

    pub fn index(&self) -> usize {
        self.gpu.as_ref().map_or(0, |gpu| gpu.index)
    }

    /// In its pools and in the caller's memory, apart from small storage.
    pub fn bytes_in_storage(&self) -> usize {
        self.bytes_in_storage.load(Relaxed)
    }

    /// The product name.
    pub fn name(&self) -> &str {
        self.gpu.as_ref().map_or("CPU", |gpu| &gpu.name)
    }
}

/// Leaves host memory as a child should see it, and no more of it shared than is in use.
pub fn settle_before_fork() {
    cpu::finish_before_fork();
    let device = Device::cpu();
    [&device.memory, &device.pinned].into_iter().for_each(|pool| pool.trim_shared(device));
    OPEN_GPUS.lock().iter().for_each(|gpu| gpu.pinned.forget_cached());
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.gpu {
            Some(gpu) => write!(out, "cuda:{}", gpu.index),
            None => out.write_str("cpu"),
        }
    }
}

#[cfg(test)]
mod tests;
