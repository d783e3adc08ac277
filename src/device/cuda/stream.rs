//! CUDA streams and events.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{self, CUresult, CUstream};
use parking_lot::{RwLock, RwLockReadGuard};

use super::gpu::Current;
use super::{Gpu, check};
use crate::device::heap;
use crate::error::{Result, catch_panic, ensure};
use crate::os::reserve;
use crate::sync::wait::Deadline;

pub struct Stream {
    gpu: &'static Gpu,
    /// The caller's stream while one is wrapped, else `own`. Any thread may poll it, on behalf of
    /// a pool for one, so the lock keeps the caller from destroying it under such a call.
    active: RwLock<usize>,
    /// Made up front even beside the caller's, so that letting go of that cannot fail for want of it.
    own: usize,
}

/// A stream that is not detached while this lives. Its holder keeps the context current.
pub struct Attached<'a> {
    gpu: &'static Gpu,
    raw: RwLockReadGuard<'a, usize>,
}

impl Attached<'_> {
    pub fn raw(&self) -> CUstream {
        *self.raw as CUstream
    }

    pub fn record(&self) -> Result<Event> {
        Event::record(self.gpu, self.raw())
    }
}

fn is_done(code: CUresult, name: &str) -> Result<bool> {
    if code == CUresult::CUDA_ERROR_NOT_READY { Ok(false) } else { check(code, name).map(|()| true) }
}

/// Most calls cannot be replayed: they wait on the host, or change who owns memory.
fn check_uncaptured(stream: CUstream) -> Result<()> {
    let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: the stream is valid and the output is live.
    check(unsafe { sys::cuStreamIsCapturing(stream, &mut status) }, "cuStreamIsCapturing")?;
    ensure!(
        status == sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE,
        Unsupported,
        "the stream is being captured into a CUDA graph; make this call outside the capture"
    );
    Ok(())
}

impl Stream {
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        heap::check_for_driver()?;
        let (_current, mut own) = (gpu.make_current()?, std::ptr::null_mut());
        // SAFETY: the context is current and the output is live.
        let code =
            unsafe { sys::cuStreamCreate(&mut own, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32) };
        check(code, "cuStreamCreate")?;
        Ok(Self { gpu, active: RwLock::new(own as usize), own: own as usize })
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
        check_uncaptured(raw)?;
        *stream.active.write() = raw as usize;
        // SAFETY: the caller keeps `raw` a valid stream.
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
        *self.active.read_recursive() as CUstream
    }

    pub fn is_callers(&self) -> bool {
        self.raw() as usize != self.own
    }

    pub fn detach(&self) -> Result<()> {
        let mut active = self.active.write();
        let (callers, own) = (std::mem::replace(&mut *active, self.own) as CUstream, self.own as CUstream);
        if callers == own {
            return Ok(());
        }
        let _current = self.gpu.make_current()?;
        check_uncaptured(callers)?;
        Event::record(self.gpu, callers)?.hold_up(own)
    }

    /// The context must be current.
    pub fn attached(&self) -> Attached<'_> {
        Attached { gpu: self.gpu, raw: self.active.read_recursive() }
    }

    /// [`Stream::attached`], unless it is being captured.
    pub fn uncaptured(&self) -> Result<Attached<'_>> {
        let attached = self.attached();
        check_uncaptured(attached.raw()).map(|()| attached)
    }

    pub fn is_idle(&self) -> Result<bool> {
        self.is_idle_within(Duration::ZERO)
    }

    /// Looks at least once. The wait must be short, since it holds up [`Stream::detach`].
    pub fn is_idle_within(&self, wait: Duration) -> Result<bool> {
        let (_current, stream) = (self.gpu.make_current_beside_captures()?, self.uncaptured()?);
        // SAFETY: the stream is valid and its context is current.
        Deadline::after(wait).poll(|| is_done(unsafe { sys::cuStreamQuery(stream.raw()) }, "cuStreamQuery"))
    }

    pub fn record(&self) -> Result<Event> {
        let (_current, stream) = (self.gpu.make_current()?, self.uncaptured()?);
        stream.record()
    }

    pub fn wait_for(&self, event: &Event) -> Result<()> {
        let (_current, stream) = (self.gpu.make_current()?, self.uncaptured()?);
        event.hold_up(stream.raw())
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
        reserve::require_room_for_driver()?;
        let mut raw = std::ptr::null_mut();
        // SAFETY: the caller made the context current, and the output is live.
        let code =
            unsafe { sys::cuEventCreate(&mut raw, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32) };
        check(code, "cuEventCreate")?;
        Ok(Self { gpu, shared: Arc::new(RawEvent(raw as usize)) })
    }

    fn record(gpu: &'static Gpu, stream: CUstream) -> Result<Self> {
        let event = Self::unrecorded(gpu)?;
        // SAFETY: both are valid, and nobody else holds the event.
        check(unsafe { sys::cuEventRecord(event.raw(), stream) }, "cuEventRecord").map(|()| event)
    }

    /// Makes later work on `stream` wait for this recording, even if the event is recorded again.
    fn hold_up(&self, stream: CUstream) -> Result<()> {
        // SAFETY: both are valid.
        check(unsafe { sys::cuStreamWaitEvent(stream, self.raw(), 0) }, "cuStreamWaitEvent")
    }

    pub fn raw(&self) -> sys::CUevent {
        self.shared.0 as sys::CUevent
    }

    pub fn is_done(&self) -> Result<bool> {
        self.gpu.make_current_beside_captures().and_then(|current| self.query(&current))
    }

    /// Polls, since the driver's own wait has no time-out.
    pub fn wait(&self, deadline: &Deadline) -> Result<()> {
        let current = self.gpu.make_current_beside_captures()?;
        let done = deadline.poll(|| self.query(&current))?;
        if done { Ok(()) } else { Err(deadline.missed("work on a CUDA stream")) }
    }

    fn query(&self, _: &Current) -> Result<bool> {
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
    // SAFETY: the caller keeps both ranges valid until the copy ends. Unified addressing tells the driver the
    // direction.
    check(unsafe { sys::cuMemcpyAsync(to as u64, from as u64, len, stream) }, "cuMemcpyAsync")
}

/// # Safety
/// As for [`copy_async`], from the host to the GPU.
pub unsafe fn upload_async(from: usize, to: usize, len: usize, stream: CUstream) -> Result<()> {
    // SAFETY: the caller keeps both ranges valid until the copy ends.
    check(unsafe { sys::cuMemcpyHtoDAsync_v2(to as u64, from as _, len, stream) }, "cuMemcpyHtoDAsync")
}

/// # Safety
/// As for [`copy_async`], from the GPU to the host.
pub unsafe fn download_async(from: usize, to: usize, len: usize, stream: CUstream) -> Result<()> {
    // SAFETY: the caller keeps both ranges valid until the copy ends.
    check(unsafe { sys::cuMemcpyDtoHAsync_v2(to as _, from as u64, len, stream) }, "cuMemcpyDtoHAsync")
}

/// # Safety
/// As for [`copy_async`].
pub unsafe fn zero_async(address: usize, len: usize, stream: CUstream) -> Result<()> {
    // SAFETY: the caller keeps the range valid until it has been cleared.
    check(unsafe { sys::cuMemsetD8Async(address as u64, 0, len, stream) }, "cuMemsetD8Async")
}

pub(super) type HostWork = Box<dyn FnOnce() + Send>;

/// Lets `register` hand `work` to the driver, which calls the function with the pointer at most once.
pub(super) fn hand_over(
    work: HostWork,
    register: impl FnOnce(sys::CUhostFn, *mut c_void) -> Result<()>,
) -> Result<()> {
    unsafe extern "C" fn run(work: *mut c_void) {
        // SAFETY: it is the box leaked below, and the driver calls at most once.
        let work = unsafe { Box::from_raw(work.cast::<HostWork>()) };
        let _ = catch_panic(|| {
            work();
            Ok(())
        });
    }
    let work = Box::into_raw(Box::new(work));
    // SAFETY: `run` takes the box back. If the driver refuses, it never runs, and we do.
    register(Some(run), work.cast()).inspect_err(|_| drop(unsafe { Box::from_raw(work) }))
}

pub fn launch_host(stream: CUstream, work: HostWork) -> Result<()> {
    hand_over(work, |run, work| {
        // SAFETY: the stream is valid, and the function takes that pointer.
        check(unsafe { sys::cuLaunchHostFunc(stream, run, work) }, "cuLaunchHostFunc")
    })
}
