//! CUDA streams and events.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};

use cudarc::driver::sys::{self, CUresult, CUstream, CUstream_st};

use super::{Gpu, check};
use crate::error::{Result, catch_panic, ensure};

pub struct Stream {
    gpu: &'static Gpu,
    /// The caller's stream while one is wrapped, else `own`.
    active: AtomicPtr<CUstream_st>,
    /// Made up front even beside the caller's, so that letting go of that cannot fail for want of it.
    own: usize,
}

fn is_done(code: CUresult, name: &str) -> Result<bool> {
    if code == CUresult::CUDA_ERROR_NOT_READY { Ok(false) } else { check(code, name).map(|()| true) }
}

impl Stream {
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        let (_current, mut own) = (gpu.make_current()?, std::ptr::null_mut());
        // SAFETY: the context is current and the output is live.
        let code =
            unsafe { sys::cuStreamCreate(&mut own, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32) };
        check(code, "cuStreamCreate")?;
        Ok(Self { gpu, active: AtomicPtr::new(own), own: own as usize })
    }

    /// # Safety
    /// `raw` stays a valid stream until [`Stream::detach`].
    pub unsafe fn wrap(gpu: &'static Gpu, raw: CUstream) -> Result<Self> {
        const PER_THREAD: usize = 2;
        ensure!(
            raw as usize != PER_THREAD,
            Unsupported,
            "cudaStreamPerThread is another stream in each thread; create a stream instead"
        );
        let (_current, mut context) = (gpu.make_current()?, std::ptr::null_mut());
        let stream = Self::new(gpu)?;
        stream.active.store(raw, Ordering::Release);
        stream.uncaptured()?;
        // SAFETY: as the caller promises.
        check(unsafe { sys::cuStreamGetCtx(raw, &mut context) }, "cuStreamGetCtx")?;
        ensure!(
            context == gpu.context(),
            InvalidArgument,
            "the stream does not belong to the primary context of GPU {}",
            gpu.index
        );
        Ok(stream)
    }

    pub fn gpu(&self) -> &'static Gpu {
        self.gpu
    }

    pub fn raw(&self) -> CUstream {
        self.active.load(Ordering::Acquire)
    }

    pub fn detach(&self) -> Result<()> {
        if self.raw() as usize == self.own {
            return Ok(());
        }
        let ordered = self.record().and_then(|end| self.make_wait(self.own as CUstream, &end));
        self.active.store(self.own as CUstream, Ordering::Release);
        ordered
    }

    /// The stream, unless it is being captured: a replayed graph would use memory that we have reused.
    /// The context must be current.
    pub fn uncaptured(&self) -> Result<CUstream> {
        let (raw, mut status) = (self.raw(), sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE);
        // SAFETY: the stream is valid and the output is live.
        check(unsafe { sys::cuStreamIsCapturing(raw, &mut status) }, "cuStreamIsCapturing")?;
        let idle = status == sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        ensure!(
            idle,
            Unsupported,
            "the stream is being captured into a CUDA graph; make this call outside the capture"
        );
        Ok(raw)
    }

    pub fn is_idle(&self) -> Result<bool> {
        let _current = self.gpu.make_current_beside_captures()?;
        // SAFETY: the stream is valid and its context is current.
        is_done(unsafe { sys::cuStreamQuery(self.uncaptured()?) }, "cuStreamQuery")
    }

    pub fn record(&self) -> Result<Event> {
        let _current = self.gpu.make_current()?;
        let event = Event::unrecorded(self.gpu)?;
        // SAFETY: both are valid, and nobody else holds the event.
        check(unsafe { sys::cuEventRecord(event.raw(), self.uncaptured()?) }, "cuEventRecord")?;
        Ok(event)
    }

    pub fn wait_for(&self, event: &Event) -> Result<()> {
        let _current = self.gpu.make_current()?;
        self.make_wait(self.uncaptured()?, event)
    }

    fn make_wait(&self, stream: CUstream, event: &Event) -> Result<()> {
        let _current = self.gpu.make_current()?;
        // SAFETY: both are valid. The wait is for this recording, even if the event is recorded again.
        check(unsafe { sys::cuStreamWaitEvent(stream, event.raw(), 0) }, "cuStreamWaitEvent")
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and the driver lets its work finish.
        self.gpu.clean_up("cuStreamDestroy", || unsafe { sys::cuStreamDestroy_v2(self.own as CUstream) });
    }
}

pub(super) struct RawEvent(usize);

/// A recorded event. Its last holder returns it to the GPU's spares, so recording allocates nothing.
pub struct Event {
    gpu: &'static Gpu,
    shared: Arc<RawEvent>,
}

impl Event {
    fn unrecorded(gpu: &'static Gpu) -> Result<Self> {
        let spare = gpu.spare_events.lock().pop();
        if let Some(shared) = spare {
            return Ok(Self { gpu, shared });
        }
        let mut raw = std::ptr::null_mut();
        // SAFETY: the caller made the context current, and the output is live.
        let code =
            unsafe { sys::cuEventCreate(&mut raw, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32) };
        check(code, "cuEventCreate")?;
        Ok(Self { gpu, shared: Arc::new(RawEvent(raw as usize)) })
    }

    pub fn raw(&self) -> sys::CUevent {
        self.shared.0 as sys::CUevent
    }

    pub fn gpu(&self) -> &'static Gpu {
        self.gpu
    }

    pub fn is_done(&self) -> Result<bool> {
        let _current = self.gpu.make_current_beside_captures()?;
        // SAFETY: the event is valid, and its context is current.
        is_done(unsafe { sys::cuEventQuery(self.raw()) }, "cuEventQuery")
    }
}

impl Clone for Event {
    fn clone(&self) -> Self {
        Self { gpu: self.gpu, shared: Arc::clone(&self.shared) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if Arc::strong_count(&self.shared) == 1 {
            self.gpu.spare_events.lock().push(Arc::clone(&self.shared));
        }
    }
}

impl Drop for RawEvent {
    /// Reached only when two last holders race, and neither returns it to the spares.
    fn drop(&mut self) {
        // SAFETY: the event is ours and nobody holds it.
        let _ = unsafe { sys::cuEventDestroy_v2(self.0 as sys::CUevent) };
    }
}

/// # Safety
/// Both ranges stay valid until the copy ends, and the stream's context is current.
pub unsafe fn copy_async(from: usize, to: usize, len: usize, stream: CUstream) -> Result<()> {
    // SAFETY: as the caller promises. Unified addressing tells the driver the direction.
    check(unsafe { sys::cuMemcpyAsync(to as u64, from as u64, len, stream) }, "cuMemcpyAsync")
}

/// # Safety
/// As for [`copy_async`].
pub unsafe fn zero_async(address: usize, len: usize, stream: CUstream) -> Result<()> {
    // SAFETY: as the caller promises.
    check(unsafe { sys::cuMemsetD8Async(address as u64, 0, len, stream) }, "cuMemsetD8Async")
}

type HostWork = Box<dyn FnOnce() + Send>;

pub fn launch_host(stream: CUstream, work: HostWork) -> Result<()> {
    unsafe extern "C" fn run(work: *mut c_void) {
        // SAFETY: it is the box leaked below, and the driver calls at most once.
        let work = unsafe { Box::from_raw(work.cast::<HostWork>()) };
        let _ = catch_panic(|| {
            work();
            Ok(())
        });
    }
    let work = Box::into_raw(Box::new(work));
    // SAFETY: `run` takes the box back. If the launch fails it never runs, and we do.
    unsafe {
        check(sys::cuLaunchHostFunc(stream, Some(run), work.cast()), "cuLaunchHostFunc")
            .inspect_err(|_| drop(Box::from_raw(work)))
    }
}
