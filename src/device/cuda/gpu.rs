//! One GPU: its primary context, its properties and its memory.

use std::cell::Cell;
use std::ffi::CStr;
use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use parking_lot::Mutex;

use super::stream::RawEvent;
use super::{check, device_count};
use crate::device::{cpu, heap};
use crate::error::{Result, ensure};
use crate::os::reserve;

pub struct Gpu {
    pub index: usize,
    pub name: String,
    pub memory_size: usize,
    pub multiprocessors: u32,
    /// Of each multiprocessor.
    pub resident_threads: u32,
    pub shared_bytes: u32,
    /// As in `sm_90`.
    pub architecture: u32,
    raw: sys::CUdevice,
    /// Retained for good, and shared with the CUDA runtime API.
    context: usize,
    /// A reset keeps the context's address, destroys all that we made in it, and changes this.
    context_id: u64,
    pub(super) spare_events: Mutex<Vec<Arc<RawEvent>>>,
}

/// While it lives, a GPU's context is current. Then the caller's is again.
pub struct Current {
    pushed: bool,
    callers_capture_mode: Option<sys::CUstreamCaptureMode>,
    _one_thread: PhantomData<*const ()>,
}

impl Drop for Current {
    fn drop(&mut self) {
        if let Some(mode) = &mut self.callers_capture_mode {
            // SAFETY: it undoes this thread's own exchange.
            let _ = unsafe { sys::cuThreadExchangeStreamCaptureMode(mode) };
        }
        if self.pushed {
            // SAFETY: it undoes this thread's own push.
            let _ = unsafe { sys::cuCtxPopCurrent_v2(&mut std::ptr::null_mut()) };
        }
    }
}

fn attribute(device: sys::CUdevice, attribute: Attribute) -> Result<i32> {
    let mut value = 0;
    // SAFETY: the device came from the driver, and the output is a live integer.
    check(unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, device) }, "cuDeviceGetAttribute")?;
    Ok(value)
}

fn context_id(context: sys::CUcontext) -> Result<u64> {
    let mut id = 0;
    // SAFETY: a primary context's handle stays valid, and the output is a live integer.
    check(unsafe { sys::cuCtxGetId(context, &mut id) }, "cuCtxGetId").map(|()| id)
}

impl Gpu {
    pub(in crate::device) fn open(index: usize) -> Result<Self> {
        let count = device_count()?;
        ensure!(
            index < count,
            Unavailable,
            "there is no GPU {index}: the driver reports {count}; check CUDA_VISIBLE_DEVICES"
        );
        heap::check_for_driver()?;
        reserve::keep_spare_for_driver();
        let (mut raw, mut context, mut memory_size, mut name) = (0, std::ptr::null_mut(), 0, [0_u8; 256]);
        // SAFETY: the driver is initialised, and each output is live and of the size given.
        unsafe {
            check(sys::cuDeviceGet(&mut raw, index as i32), "cuDeviceGet")?;
            check(
                sys::cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, raw),
                "cuDeviceGetName",
            )?;
            check(sys::cuDeviceTotalMem_v2(&mut memory_size, raw), "cuDeviceTotalMem")?;
            check(sys::cuDevicePrimaryCtxRetain(&mut context, raw), "cuDevicePrimaryCtxRetain")?;
        }
        let major = attribute(raw, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(raw, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Ok(Self {
            index,
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            memory_size,
            multiprocessors: attribute(raw, Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as u32,
            resident_threads: attribute(raw, Attribute::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?
                as u32,
            shared_bytes: attribute(raw, Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?
                as u32,
            architecture: (major * 10 + minor) as u32,
            raw,
            context: context as usize,
            context_id: context_id(context)?,
            spare_events: Mutex::default(),
        })
    }

    pub fn raw(&self) -> sys::CUdevice {
        self.raw
    }

    pub fn context(&self) -> sys::CUcontext {
        self.context as sys::CUcontext
    }

    pub fn attribute(&self, which: Attribute) -> Result<i32> {
        attribute(self.raw, which)
    }

    pub(in crate::device) fn check_not_reset(&self) -> Result<()> {
        if context_id(self.context())? == self.context_id {
            return Ok(());
        }
        check(sys::CUresult::CUDA_ERROR_CONTEXT_IS_DESTROYED, "using the GPU")
    }

    /// Comes before every driver call that needs a context.
    pub fn make_current(&self) -> Result<Current> {
        // The driver allocates for each thread that it has not seen.
        thread_local!(static HAS_CALLED: Cell<bool> = const { Cell::new(false) });
        if !HAS_CALLED.get() {
            reserve::require_room_for_driver()?;
            HAS_CALLED.set(true);
        }
        self.check_not_reset()?;
        let mut current = std::ptr::null_mut();
        // SAFETY: the output is live, and our context is retained for good.
        let pushed = unsafe {
            check(sys::cuCtxGetCurrent(&mut current), "cuCtxGetCurrent")?;
            let differs = current != self.context();
            if differs {
                check(sys::cuCtxPushCurrent_v2(self.context()), "cuCtxPushCurrent")?;
            }
            differs
        };
        Ok(Current { pushed, callers_capture_mode: None, _one_thread: PhantomData })
    }

    /// [`Gpu::make_current`] for calls that allocate, free, load or query. Without it they would
    /// break a graph capture that the program has under way on any other stream.
    pub fn make_current_beside_captures(&self) -> Result<Current> {
        let mut current = self.make_current()?;
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the mode is live, and the guard puts the caller's back.
        let code = unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
        check(code, "cuThreadExchangeStreamCaptureMode")?;
        current.callers_capture_mode = Some(mode);
        Ok(current)
    }

    /// [`Gpu::make_current_beside_captures`] for calls that allocate, pin or share memory, for which the driver needs heap.
    pub fn make_current_to_create(&self) -> Result<Current> {
        reserve::require_room_for_driver().and_then(|()| self.make_current_beside_captures())
    }

    /// Not stream-ordered memory, which CUDA IPC refuses.
    pub(in crate::device) fn allocate(&self, bytes: usize) -> Result<usize> {
        let (_current, mut address) = (self.make_current_to_create()?, 0);
        // SAFETY: the context is current and the output is live.
        check(unsafe { sys::cuMemAlloc_v2(&mut address, bytes) }, "cuMemAlloc")?;
        Ok(address as usize)
    }

    pub(in crate::device) fn allocate_pinned(&self, bytes: usize) -> Result<usize> {
        // The driver would lock page after page until the kernel killed something.
        cpu::check_fits(bytes)?;
        let (_current, mut address) = (self.make_current_to_create()?, std::ptr::null_mut());
        // SAFETY: the context is current and the output is live.
        let code = unsafe { sys::cuMemHostAlloc(&mut address, bytes, sys::CU_MEMHOSTALLOC_PORTABLE) };
        check(code, "cuMemHostAlloc")?;
        Ok(address as usize)
    }

    /// # Safety
    /// `address` came from [`Gpu::allocate`], and nothing uses it any more.
    pub(in crate::device) unsafe fn free(&self, address: usize) {
        // SAFETY: the address came from `allocate`, and nothing uses it.
        self.clean_up("cuMemFree", || unsafe { sys::cuMemFree_v2(address as u64) });
    }

    /// # Safety
    /// `address` came from [`Gpu::allocate_pinned`], and nothing uses it any more.
    pub(in crate::device) unsafe fn free_pinned(&self, address: usize) {
        // SAFETY: the address came from `allocate_pinned`, and nothing uses it.
        self.clean_up("cuMemFreeHost", || unsafe { sys::cuMemFreeHost(address as *mut _) });
    }

    /// Makes a driver call whose failure nobody could act on.
    pub fn clean_up(&self, name: &str, call: impl FnOnce() -> sys::CUresult) {
        reserve::make_room_for_driver();
        if let Err(cause) = self.make_current_beside_captures().and_then(|_current| check(call(), name)) {
            log::warn!("{cause}");
        }
    }
}
