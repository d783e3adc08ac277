//! From source to loaded functions: by way of memory, the disk cache or NVRTC.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys;
use parking_lot::Mutex;

use super::cudnn::PLAN_BYTES;
use super::disk_cache::{self, CachedKernel};
use super::nvrtc;
use super::source::PRELUDE;
use crate::device::cuda::{Gpu, check};
use crate::device::{Device, Queue, heap};
use crate::error::{Result, catch_panic};
use crate::os::pages;
use crate::sync::threads;

/// The most that one more thread in [`side_by_side`] takes, with its stack and its own heap.
const HELPER_BYTES: usize = 512 << 20;

/// A module's one function. It is loaded for good: a kernel may be running at any time.
#[derive(Clone, Copy)]
pub struct Loaded(usize);

impl Loaded {
    fn load(gpu: &Gpu, code: &[u8]) -> Result<Self> {
        let _current = gpu.make_current_beside_captures()?;
        let (mut module, mut function) = (std::ptr::null_mut(), std::ptr::null_mut());
        // SAFETY: the code is NVRTC's own output, whole, which the driver copies. The outputs are live.
        unsafe {
            check(sys::cuModuleLoadData(&mut module, code.as_ptr().cast()), "cuModuleLoadData")?;
            check(
                sys::cuModuleGetFunction(&mut function, module, c"gpurdma_kernel".as_ptr()),
                "cuModuleGetFunction",
            )?;
        }
        Ok(Self(function as usize))
    }

    /// Launches may ask for that much shared memory. Up to 48 KiB, with the function's own, they may anyway.
    pub fn allow_shared_bytes(self, gpu: &Gpu, bytes: i32) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        let _current = gpu.make_current_beside_captures()?;
        let most = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the function is loaded for good.
        check(unsafe { sys::cuFuncSetAttribute(self.raw(), most, bytes) }, "cuFuncSetAttribute")
    }

    /// Launches a kernel whose parameters are all pointers or sizes. Its GPU's context must be current.
    ///
    /// # Safety
    /// The arguments are the kernel's, and all that they lead to stays valid until it ends.
    pub unsafe fn launch<const N: usize>(
        self,
        queue: Queue,
        (blocks, threads): (u32, u32),
        mut arguments: [usize; N],
    ) -> Result<()> {
        let Queue::Cuda(stream) = queue else { unreachable!("a kernel runs on a GPU's stream") };
        let mut pointers = arguments.each_mut().map(|argument| std::ptr::from_mut(argument).cast());
        let (pointers, none) = (pointers.as_mut_ptr(), std::ptr::null_mut());
        // SAFETY: the arguments are the kernel's, and what they point at lasts until it ends.
        let code = unsafe {
            sys::cuLaunchKernel(self.raw(), blocks, 1, 1, threads, 1, 1, 0, stream, pointers, none)
        };
        check(code, "cuLaunchKernel")
    }

    pub fn raw(self) -> sys::CUfunction {
        self.0 as sys::CUfunction
    }

    fn build(device: &Device, gpu: &Gpu, source: &str) -> Result<Self> {
        heap::check_for_driver()?;
        let source = format!("{PRELUDE}{source}");
        let cached = disk_cache::folder().map(|folder| CachedKernel::new(&folder, &source, gpu.architecture));
        if let Some(module) =
            cached.as_ref().and_then(CachedKernel::read).and_then(|code| Self::load(gpu, &code).ok())
        {
            device.counters.disk_cache_hits.add(1);
            return Ok(module);
        }
        let start = std::time::Instant::now();
        let code = nvrtc::compile(&source, gpu.architecture)?;
        log::debug!("compiled a kernel in {} ms", start.elapsed().as_millis());
        device.counters.compilations.add(1);
        if let Some(Err(cause)) = cached.map(|cached| cached.write(&code)) {
            log::warn!(
                "cannot keep a compiled kernel in the disk cache: {cause}; set GPURDMA_CACHE_DIR to a folder that can be written"
            );
        }
        Self::load(gpu, &code).map_err(|cause| {
            cause.context("the driver refuses a compiled kernel; is NVRTC newer than the driver?")
        })
    }

    /// Each source is built once, even if several threads ask at once.
    pub fn of(device: &Device, gpu: &Gpu, source: &str) -> Result<Self> {
        type Slot = Arc<Mutex<Option<Loaded>>>;
        static LOADED: Mutex<BTreeMap<(usize, String), Slot>> = Mutex::new(BTreeMap::new());
        let slot = Arc::clone(LOADED.lock().entry((gpu.index, source.to_owned())).or_default());
        let mut slot = slot.lock();
        let loaded = slot.map_or_else(|| Self::build(device, gpu, source), Ok)?;
        Ok(*slot.insert(loaded))
    }
}

/// What `job` gives for each of `items`, on as many threads as there are cores.
pub fn side_by_side<T: Sync, R: Send + Sync>(
    items: &[T],
    job: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let (results, next) = (Vec::from_iter(items.iter().map(|_| OnceLock::new())), AtomicUsize::new(0));
    let work = || {
        while let Some((item, result)) =
            Some(next.fetch_add(1, Relaxed)).and_then(|at| items.get(at).zip(results.get(at)))
        {
            result.get_or_init(|| catch_panic(|| job(item)));
        }
    };
    let cores = if items.len() > 1 { std::thread::available_parallelism().map_or(1, usize::from) } else { 1 };
    // Our own threads must not take the room that cuBLAS or cuDNN has just been found to have.
    let fits = |helpers: &usize| pages::are_free(PLAN_BYTES + helpers * HELPER_BYTES);
    let helpers = (1..cores.min(items.len())).rev().find(fits).unwrap_or(0);
    threads::run_with_helpers("gpurdma-nvrtc", helpers, work);
    results.into_iter().map(|result| result.into_inner().expect("each item has been taken")).collect()
}
