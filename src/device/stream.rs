//! In-order asynchronous work, on a GPU or on the CPU alike.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use cudarc::driver::sys::CUstream;

use super::cpu::PlainJob;
use super::hazard::{Access, Mark, Marks};
use super::{Device, MemoryKind, Span, Storage, cpu, cuda};
use crate::error::{Error, Result, Status, bail};
use crate::os::reserve;
use crate::sync::wait::Deadline;

enum Backend {
    Cpu(Arc<cpu::JobQueue>),
    Cuda { stream: cuda::Stream, submitted: AtomicU64, completed: AtomicU64 },
}

pub struct Stream {
    device: &'static Device,
    backend: Backend,
    timeout: Duration,
    /// Waits for this stream's work on behalf of callbacks.
    notifier: OnceLock<Arc<cpu::JobQueue>>,
    /// A context, and no stream handle, decides when the caller's CUDA stream is let go.
    pub belongs_to_context: AtomicBool,
}

/// Where [`Stream::enqueue`] wants its work. A GPU's CUDA context is current meanwhile.
#[derive(Clone, Copy)]
pub enum Queue<'a> {
    Cpu(&'a Arc<cpu::JobQueue>),
    Cuda(CUstream),
}

/// What a copy crosses. The driver is a little quicker when it is told.
#[derive(Clone, Copy)]
pub enum CopyKind {
    Any,
    ToDevice,
    ToHost,
}

/// A point in a stream.
#[derive(Clone)]
pub enum Fence {
    Cpu(Arc<cpu::JobQueue>, u64),
    Cuda(cuda::Event),
}

impl Fence {
    pub fn is_done(&self) -> Result<bool> {
        match self {
            Self::Cpu(queue, ticket) => queue.check_health().map(|()| queue.is_past(*ticket)),
            Self::Cuda(event) => event.is_done(),
        }
    }

    pub fn wait(&self, deadline: &Deadline) -> Result<()> {
        match self {
            Self::Cpu(queue, ticket) => queue.wait(*ticket, deadline),
            Self::Cuda(event) => event.wait(deadline),
        }
    }
}

impl Stream {
    /// `timeout` bounds the waits of calls that take none of their own.
    pub fn new(device: &'static Device, timeout: Duration) -> Result<Arc<Self>> {
        let backend = match device.gpu() {
            Some(gpu) => Self::cuda_backend(cuda::Stream::new(gpu)?),
            None => Backend::Cpu(cpu::JobQueue::for_stream()),
        };
        Ok(Self::with_backend(device, backend, timeout))
    }

    /// Works on the caller's CUDA stream until [`Stream::detach`].
    ///
    /// # Safety
    /// `raw` is a stream of the device's primary context, or a default stream, until then.
    pub unsafe fn wrap(device: &'static Device, raw: CUstream, timeout: Duration) -> Result<Arc<Self>> {
        let Some(gpu) = device.gpu() else {
            bail!(InvalidArgument, "a CUDA stream was given, but the device is the CPU");
        };
        // SAFETY: the caller keeps `raw` a valid stream.
        let backend = Self::cuda_backend(unsafe { cuda::Stream::wrap(gpu, raw) }?);
        Ok(Self::with_backend(device, backend, timeout))
    }

    fn with_backend(device: &'static Device, backend: Backend, timeout: Duration) -> Arc<Self> {
        Arc::new(Self {
            device,
            backend,
            timeout,
            notifier: OnceLock::new(),
            belongs_to_context: false.into(),
        })
    }

    fn cuda_backend(stream: cuda::Stream) -> Backend {
        Backend::Cuda { stream, submitted: AtomicU64::new(0), completed: AtomicU64::new(0) }
    }

    /// Lets go of the caller's CUDA stream. Later work runs on a stream of ours, after the earlier.
    pub fn detach(&self) -> Result<()> {
        match &self.backend {
            Backend::Cuda { stream, .. } => stream.detach(),
            Backend::Cpu(_) => Ok(()),
        }
    }

    /// Fails where [`Stream::detach`] would lose the order of the work so far, and could later keep it.
    pub fn check_detachable(&self) -> Result<()> {
        let tried = match &self.backend {
            // The event then lies spare for the detach.
            Backend::Cuda { stream, .. } if stream.is_callers() => stream.record().map(drop),
            _ => self.check_uncaptured(),
        };
        tried.or_else(|cause| if Self::may_accept_later(&cause) { Err(cause) } else { Ok(()) })
    }

    /// Fails if the GPU has faulted or been reset. A stream that only refuses calls for now is not broken.
    pub fn check_unbroken(&self) -> Result<()> {
        self.check_uncaptured()
            .or_else(|cause| if Self::may_accept_later(&cause) { Ok(()) } else { Err(cause) })
    }

    /// Whether a stream refused a call for a reason that passes: a capture, or no room for the driver.
    pub(super) fn may_accept_later(cause: &Error) -> bool {
        matches!(cause.status(), Status::Unsupported | Status::OutOfMemory)
    }

    /// Fails while the stream is being captured into a CUDA graph.
    pub fn check_uncaptured(&self) -> Result<()> {
        let _current = self.device.gpu().map(cuda::Gpu::make_current).transpose()?;
        match &self.backend {
            Backend::Cuda { stream, .. } => stream.uncaptured().map(drop),
            Backend::Cpu(_) => Ok(()),
        }
    }

    pub fn is_captured(&self) -> bool {
        self.check_uncaptured().is_err_and(|cause| cause.status() == Status::Unsupported)
    }

    pub fn device(&self) -> &'static Device {
        self.device
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    pub fn deadline(&self) -> Deadline {
        Deadline::after(self.timeout)
    }

    /// The `CUstream`, or null on the CPU.
    pub fn native(&self) -> CUstream {
        match &self.backend {
            Backend::Cuda { stream, .. } => stream.raw(),
            Backend::Cpu(_) => std::ptr::null_mut(),
        }
    }

    /// On the CPU, the calling thread runs brief kernels that are enqueued from now on when it drops this.
    pub fn offer_to_work(&self) -> Option<impl Drop> {
        match &self.backend {
            Backend::Cpu(queue) => Some(queue.offer_to_work()),
            Backend::Cuda { .. } => None,
        }
    }

    /// Lets `launch` enqueue work that touches `uses`, after what other streams do to them.
    ///
    /// The work may use their addresses without holding the storages: memory is neither reused
    /// nor released before it ends.
    pub fn enqueue(
        self: &Arc<Self>,
        uses: &[(&Storage, Access)],
        launch: impl FnOnce(Queue) -> Result<()>,
    ) -> Result<()> {
        self.make_room_for_driver();
        self.enqueue_marked(uses.iter().copied(), false, launch).map(drop)
    }

    pub fn zero(self: &Arc<Self>, storage: &Storage) -> Result<()> {
        if storage.len() == 0 {
            return Ok(());
        }
        // SAFETY: the storage is that long, and the stream keeps it until the write ends.
        let zero = |queue: Queue| unsafe { Self::zero_raw(queue, storage.address(), storage.len()) };
        self.enqueue(&[(storage, Access::Write)], zero)
    }

    /// [`Stream::enqueue`] for work that others will wait for, without waiting for what follows it.
    pub fn enqueue_fenced(
        self: &Arc<Self>,
        uses: &[(&Storage, Access)],
        launch: impl FnOnce(Queue) -> Result<()>,
    ) -> Result<Fence> {
        self.make_room_for_driver();
        Ok(self.enqueue_marked(uses.iter().copied(), true, launch)?.fence.expect("a fence was asked for"))
    }

    fn make_room_for_driver(&self) {
        if self.device.gpu().is_some() {
            reserve::make_room_for_driver();
        }
    }

    /// [`Stream::enqueue`] for marks and copies that are polled or waited for later, `fenced` or not. It does not
    /// probe the heap, since moves promise to allocate nothing.
    pub fn enqueue_marked<'a>(
        self: &Arc<Self>,
        uses: impl Iterator<Item = (&'a Storage, Access)> + Clone,
        fenced: bool,
        launch: impl FnOnce(Queue) -> Result<()>,
    ) -> Result<Mark> {
        let _current = self.device.gpu().map(cuda::Gpu::make_current).transpose()?;
        self.enqueue_on(self.queue()?, uses, fenced, |mark| self.wait_for(&mark.fence()?), launch)
    }

    /// [`Stream::enqueue`] for work that can also become part of a CUDA graph that the caller is capturing, as
    /// `launch` is told. That graph then keeps the memory.
    pub fn enqueue_or_capture<'a>(
        self: &Arc<Self>,
        uses: impl Iterator<Item = (&'a Arc<Storage>, Access)> + Clone,
        launch: impl FnOnce(Queue, bool) -> Result<()>,
    ) -> Result<()> {
        self.device.gpu().map(|_| reserve::require_room_for_driver()).transpose()?;
        let _current = self.device.gpu().map(cuda::Gpu::make_current).transpose()?;
        let plain = uses.clone().map(|(storage, access)| (&**storage, access));
        match (self.queue(), &self.backend) {
            (Err(_), Backend::Cuda { stream, .. }) if self.is_captured() => {
                let (_beside, attached) = (stream.gpu().make_current_beside_captures()?, stream.attached());
                let (own, kept) =
                    (Arc::clone(self), Vec::from_iter(uses.map(|(storage, _)| Arc::clone(storage))));
                kept.iter().for_each(|storage| storage.was_captured.store(true, Ordering::Relaxed));
                // Freeing may call CUDA, which the driver's own thread must not.
                cuda::when_graph_is_gone(
                    attached.raw(),
                    Box::new(move || drop(own.run_beside(move || drop(kept)))),
                )?;
                // A graph cannot wait for work outside it.
                let wait = |mark: &Mark| mark.wait(&self.deadline());
                self.enqueue_on((Queue::Cuda(attached.raw()), Some(attached)), plain, false, wait, |queue| {
                    launch(queue, true)
                })
            }
            (queue, _) => self.enqueue_on(
                queue?,
                plain,
                false,
                |mark| self.wait_for(&mark.fence()?),
                |queue| launch(queue, false),
            ),
        }
        .map(drop)
    }

    fn enqueue_on<'a>(
        self: &Arc<Self>,
        (queue, attached): (Queue, Option<cuda::Attached>),
        uses: impl Iterator<Item = (&'a Storage, Access)> + Clone,
        fenced: bool,
        wait: impl FnMut(&Mark) -> Result<()>,
        launch: impl FnOnce(Queue) -> Result<()>,
    ) -> Result<Mark> {
        // The latest conflicting work of each other stream.
        let mut others = Marks::new();
        for (storage, access) in uses.clone() {
            storage.for_each_conflict(access, |mark| {
                if Arc::ptr_eq(&mark.stream, self) || mark.is_known_done() {
                    return;
                }
                match others.iter_mut().find(|other| Arc::ptr_eq(&other.stream, &mark.stream)) {
                    Some(other) if other.ticket >= mark.ticket => {}
                    Some(other) => *other = mark.clone(),
                    None => others.push(mark.clone()),
                }
            });
        }
        others.iter().try_for_each(wait)?;
        // Even a launch that fails may have enqueued a part. The ticket is drawn afterwards, so
        // that a concurrent synchronize cannot count the work as done before it is enqueued.
        let launched = launch(queue);
        let ticket = self.draw_ticket();
        let fence = fenced
            .then(|| match &attached {
                Some(stream) => stream.record().map(Fence::Cuda),
                None => self.fence_at(ticket),
            })
            .transpose();
        let work = Mark { stream: Arc::clone(self), ticket, fence: fence.clone().unwrap_or(None) };
        // A CPU stream runs on after a wait that failed.
        let awaited = if self.device.gpu().is_some() { &others[..] } else { &[] };
        uses.for_each(|(storage, access)| storage.hazards.lock().record(access, &work, awaited));
        launched.and(fence).map(|_| work)
    }

    /// Counts all that is enqueued by now, the caller's own work included, as a use of `storages`. It orders nothing
    /// and asks nothing of the device, so it cannot fail.
    pub fn note_use<'a>(self: &Arc<Self>, storages: impl Iterator<Item = &'a Storage>, access: Access) {
        let work = Mark { stream: Arc::clone(self), ticket: self.draw_ticket(), fence: None };
        storages.for_each(|storage| storage.hazards.lock().record(access, &work, &[]));
    }

    fn draw_ticket(&self) -> u64 {
        match &self.backend {
            Backend::Cpu(queue) => queue.last_ticket(),
            Backend::Cuda { submitted, .. } => submitted.fetch_add(1, Ordering::AcqRel) + 1,
        }
    }

    fn queue(&self) -> Result<(Queue<'_>, Option<cuda::Attached<'_>>)> {
        match &self.backend {
            Backend::Cpu(queue) => queue.make_room(self.timeout).map(|()| (Queue::Cpu(queue), None)),
            Backend::Cuda { stream, .. } => {
                stream.uncaptured().map(|attached| (Queue::Cuda(attached.raw()), Some(attached)))
            }
        }
    }

    /// Enqueues a copy between spans of one length. It tells neither gates nor watchers.
    pub fn copy(self: &Arc<Self>, from: &Span, to: &Span) -> Result<()> {
        assert_eq!(from.len(), to.len(), "a copy keeps its length");
        self.enqueue(&[(&from.storage, Access::Read), (&to.storage, Access::Write)], |queue| {
            let on_gpu = [from, to].iter().any(|span| span.storage.memory() == MemoryKind::Device);
            if on_gpu && matches!(queue, Queue::Cpu(_)) {
                bail!(InvalidArgument, "a stream of the CPU device cannot copy GPU memory");
            }
            // SAFETY: both spans are declared above, so they stay valid until the copy ends.
            unsafe { self.copy_raw(queue, from.address(), to.address(), from.len()) }
        })
    }

    /// [`Stream::copy`] within the device's reach, which can also become part of the caller's CUDA graph.
    pub fn copy_or_capture(self: &Arc<Self>, from: &Span, to: &Span) -> Result<()> {
        assert_eq!(from.len(), to.len(), "a copy keeps its length");
        let uses = [(&from.storage, Access::Read), (&to.storage, Access::Write)];
        // SAFETY: both spans are declared, so they stay valid until the copy ends.
        self.enqueue_or_capture(uses.into_iter(), |queue, _| unsafe {
            self.copy_raw(queue, from.address(), to.address(), from.len())
        })
    }

    /// A copy inside [`Stream::enqueue`].
    ///
    /// # Safety
    /// Both ranges are apart, within the queue's reach, and valid until the copy ends.
    pub unsafe fn copy_raw(&self, queue: Queue, from: usize, to: usize, len: usize) -> Result<()> {
        // SAFETY: the caller keeps both ranges valid until the copy ends.
        unsafe { self.copy_by(CopyKind::Any, queue, from, to, len) }
    }

    /// # Safety
    /// As for [`Stream::copy_raw`], and the ranges lie where `route` says.
    pub unsafe fn copy_by(
        &self,
        route: CopyKind,
        queue: Queue,
        from: usize,
        to: usize,
        len: usize,
    ) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        self.device.counters.copies.add(1);
        self.device.counters.bytes_copied.add(len as u64);
        match queue {
            // SAFETY: the caller keeps both ranges valid until the copy ends.
            Queue::Cuda(stream) => unsafe {
                match route {
                    CopyKind::Any => cuda::copy_async(from, to, len, stream),
                    CopyKind::ToDevice => cuda::upload_async(from, to, len, stream),
                    CopyKind::ToHost => cuda::download_async(from, to, len, stream),
                }
            },
            // SAFETY: the caller keeps both ranges valid until the copy ends.
            Queue::Cpu(queue) => unsafe { queue.submit_plain(PlainJob::Copy { from, to, len }) },
        }
    }

    /// Writes zeros inside [`Stream::enqueue`].
    ///
    /// # Safety
    /// The range is memory of the queue's device, and valid until the write ends.
    pub unsafe fn zero_raw(queue: Queue, address: usize, len: usize) -> Result<()> {
        // SAFETY: the caller keeps the range valid until it has been cleared.
        unsafe {
            match queue {
                Queue::Cuda(stream) => cuda::zero_async(address, len, stream),
                Queue::Cpu(queue) => queue.submit_plain(PlainJob::Zero { address, len }),
            }
        }
    }

    /// Runs `work` on a thread that may wait for this stream and call CUDA, after earlier such work.
    pub fn run_beside(&self, work: impl FnOnce() + Send + 'static) -> Result<()> {
        self.notifier.get_or_init(Arc::default).push(|| {
            work();
            Ok(())
        })
    }

    /// Runs `work` on a thread of the library or the driver, in stream order. It must not call CUDA.
    pub fn launch_host(self: &Arc<Self>, work: impl FnOnce() + Send + 'static) -> Result<()> {
        self.enqueue(&[], |queue| match queue {
            Queue::Cuda(stream) => cuda::launch_host(stream, Box::new(work)),
            Queue::Cpu(queue) => queue.push(|| {
                work();
                Ok(())
            }),
        })
    }

    /// The end of what has been enqueued so far.
    pub fn fence(&self) -> Result<Fence> {
        match &self.backend {
            Backend::Cpu(queue) => Ok(Fence::Cpu(Arc::clone(queue), queue.last_ticket())),
            Backend::Cuda { stream, .. } => stream.record().map(Fence::Cuda),
        }
    }

    /// A fence no earlier than the work that got `ticket`.
    pub(super) fn fence_at(&self, ticket: u64) -> Result<Fence> {
        match &self.backend {
            Backend::Cpu(queue) => Ok(Fence::Cpu(Arc::clone(queue), ticket)),
            Backend::Cuda { .. } => self.fence(),
        }
    }

    /// Makes later work wait for `fence`. Only a GPU that waits for the CPU device blocks the caller.
    pub fn wait_for(&self, fence: &Fence) -> Result<()> {
        match (&self.backend, fence) {
            (Backend::Cuda { stream, .. }, Fence::Cuda(event)) => stream.wait_for(event),
            (Backend::Cuda { .. }, Fence::Cpu(..)) => fence.wait(&self.deadline()),
            // SAFETY: a wait touches no memory.
            (Backend::Cpu(queue), _) => unsafe { queue.submit_plain(PlainJob::Wait(fence.clone())) },
        }
    }

    pub fn is_idle(&self) -> Result<bool> {
        match &self.backend {
            Backend::Cpu(queue) => Ok(queue.is_past(queue.last_ticket())),
            Backend::Cuda { stream, submitted, .. } => {
                let ticket = submitted.load(Ordering::Acquire);
                let idle = stream.is_idle()?;
                if idle {
                    self.note_past(ticket);
                }
                Ok(idle)
            }
        }
    }

    /// Waits for all that is enqueued, the caller's own work included.
    pub fn synchronize(&self, deadline: &Deadline) -> Result<()> {
        // An event would delay short work. Longer work needs one, as other threads may keep adding more.
        const WITHOUT_EVENT: Duration = Duration::from_micros(25);
        let (stream, ticket) = match &self.backend {
            Backend::Cpu(queue) => return queue.wait(queue.last_ticket(), deadline),
            Backend::Cuda { stream, submitted, .. } => (stream, submitted.load(Ordering::Acquire)),
        };
        if !stream.is_idle_within(deadline.remaining().min(WITHOUT_EVENT))? {
            stream.record()?.wait(deadline)?;
        }
        self.note_past(ticket);
        Ok(())
    }

    pub(super) fn is_known_past(&self, ticket: u64) -> bool {
        match &self.backend {
            Backend::Cpu(queue) => queue.is_past(ticket),
            Backend::Cuda { completed, .. } => completed.load(Ordering::Acquire) >= ticket,
        }
    }

    pub(super) fn note_past(&self, ticket: u64) {
        if let Backend::Cuda { completed, .. } = &self.backend {
            completed.fetch_max(ticket, Ordering::AcqRel);
        }
    }

    /// CUDA reports a failure from the query that sees it; a CPU stream has to be asked.
    pub(super) fn check_health(&self) -> Result<()> {
        match &self.backend {
            Backend::Cpu(queue) => queue.check_health(),
            Backend::Cuda { .. } => Ok(()),
        }
    }
}
