//! One NCCL communicator. It never blocks, so every wait is ours and can end.

use std::ffi::c_int;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use cudarc::driver::sys::CUstream;
use parking_lot::{Mutex, MutexGuard};

use super::library::{Comm, IN_PROGRESS, Library, NcclConfig, SUCCESS, UniqueId};
use super::stragglers;
use crate::device::{Access, Device, Fence, Queue, Storage, Stream};
use crate::dtype::DType;
use crate::error::{Result, Status, bail, ensure, error};
use crate::group::buffer::Buffer;
use crate::group::collective::{Collective, CollectiveOp};
use crate::group::control::{Control, Need};
use crate::group::reduce::ReduceOp;
use crate::sync::threads;
use crate::sync::wait::Deadline;

pub struct Communicator {
    library: &'static Library,
    control: Arc<Control>,
    pub stream: Arc<Stream>,
    pub rank: usize,
    pub size: usize,
    /// None once aborted. NCCL wants one thread at a time.
    raw: Mutex<Option<usize>>,
}

const BYTE: c_int = 1;

fn type_code(dtype: DType) -> c_int {
    match dtype {
        DType::Bool | DType::U8 => BYTE,
        DType::I32 => 2,
        DType::I64 => 4,
        DType::F16 => 6,
        DType::F32 => 7,
        DType::F64 => 8,
        DType::BF16 => 9,
    }
}

fn reduction_code(reduction: ReduceOp) -> c_int {
    match reduction {
        ReduceOp::Sum => 0,
        ReduceOp::Max => 2,
        ReduceOp::Min => 3,
        ReduceOp::Mean => 4,
    }
}

impl Communicator {
    /// For the first rank to make, and to give to the others.
    pub fn new_id(device: &'static Device) -> Result<[u8; 128]> {
        let (library, mut id) = (Library::get()?, UniqueId([0; 128]));
        let _current = device.gpu().map(|gpu| gpu.make_current()).transpose()?;
        // SAFETY: the output is live.
        library.check(unsafe { (library.get_unique_id)(&mut id) }, "ncclGetUniqueId").map(|()| id.0)
    }

    /// All its ranks call it together.
    pub fn connect(
        control: &Arc<Control>,
        stream: &Arc<Stream>,
        id: [u8; 128],
        rank: usize,
        size: usize,
    ) -> Result<Arc<Self>> {
        let library = Library::get()?;
        let Some(gpu) = stream.device().gpu() else { bail!(Unavailable, "NCCL needs a GPU") };
        let (_current, mut raw) = (gpu.make_current()?, std::ptr::null_mut());
        // SAFETY: the context is current, and the output and the configuration are live.
        let code = unsafe {
            (library.init_rank)(
                &mut raw,
                size as c_int,
                UniqueId(id),
                rank as c_int,
                &NcclConfig::NON_BLOCKING,
            )
        };
        let (control, stream) = (Arc::clone(control), Arc::clone(stream));
        let held = Mutex::new((!raw.is_null()).then_some(raw as usize));
        let communicator = Arc::new(Self { library, control, stream, rank, size, raw: held });
        communicator.settle(raw, code, "ncclCommInitRankConfig", Need::Anyone)?;
        Ok(communicator)
    }

    fn state(&self, raw: Comm, name: &str) -> Result<c_int> {
        let mut state = 0;
        // SAFETY: the communicator is not aborted, and the output is live.
        let code = unsafe { (self.library.get_async_error)(raw, &mut state) };
        self.library.check(code, "ncclCommGetAsyncError")?;
        self.library.check(state, name).map(|()| state)
    }

    /// Waits until the call that returned `code` has done its part on the host.
    fn settle(&self, raw: Comm, code: c_int, name: &str, need: Need) -> Result<()> {
        let settled = self.library.check(code, name);
        let settled =
            settled.and_then(|()| self.control.wait(need, || Ok(self.state(raw, name)? != IN_PROGRESS)));
        settled.map_err(|cause| match cause.status() {
            Status::Network => self.control.fail_engine(need, cause),
            _ => cause,
        })
    }

    fn enqueue(
        &self,
        uses: &[(&Storage, Access)],
        need: Need,
        launch: impl FnOnce(Comm, CUstream) -> (c_int, &'static str),
    ) -> Result<Fence> {
        let held = self.raw.lock();
        let raw = held.ok_or_else(|| self.aborted())? as Comm;
        let enqueued = self.stream.enqueue_fenced(uses, |queue| {
            let Queue::Cuda(stream) = queue else { unreachable!("a communicator is on a GPU") };
            let (code, name) = launch(raw, stream);
            self.settle(raw, code, name, need)
        });
        drop(held);
        enqueued
    }

    fn aborted(&self) -> crate::error::Error {
        self.control.fail(&error!(Network, "NCCL was aborted on rank {}", self.control.rank))
    }

    pub fn run(&self, collective: &Collective, need: Need) -> Result<Fence> {
        let Collective { operation, input, output, .. } = collective;
        let (from, to, library) = (input.bytes.address(), output.bytes.address(), self.library);
        let dtype = type_code(input.dtype);
        // SAFETY: the sizes were checked, and the memory is marked as in use or is the caller's to keep.
        self.enqueue(&collective.uses(), need, |raw, stream| unsafe {
            match *operation {
                CollectiveOp::AllReduce(reduction) => {
                    let code = (library.all_reduce)(
                        from,
                        to,
                        input.count(),
                        dtype,
                        reduction_code(reduction),
                        raw,
                        stream,
                    );
                    (code, "ncclAllReduce")
                }
                CollectiveOp::ReduceScatter(reduction) => {
                    let code = (library.reduce_scatter)(
                        from,
                        to,
                        output.count(),
                        dtype,
                        reduction_code(reduction),
                        raw,
                        stream,
                    );
                    (code, "ncclReduceScatter")
                }
                CollectiveOp::AllGather => {
                    ((library.all_gather)(from, to, input.count(), dtype, raw, stream), "ncclAllGather")
                }
                CollectiveOp::Broadcast { root } => (
                    (library.broadcast)(from, to, input.count(), dtype, root as c_int, raw, stream),
                    "ncclBroadcast",
                ),
                _ => (self.send_and_receive(collective, raw, stream), "ncclGroupEnd"),
            }
        })
    }

    /// Enqueues a collective that only moves parts from rank to rank.
    ///
    /// # Safety
    /// The communicator is not aborted, and the collective's memory is valid until the stream has passed.
    unsafe fn send_and_receive(&self, collective: &Collective, raw: Comm, stream: CUstream) -> c_int {
        let (sends, receives) =
            collective.parts(self.rank, self.size).expect("NCCL has a call for each other kind");
        let [own_source, own_target] = [&sends, &receives]
            .map(|parts| parts.iter().find(|(peer, _)| *peer == self.rank).map(|(_, part)| part.bytes));
        let library = self.library;
        // SAFETY: the caller keeps the communicator and the memory valid, and the group is always ended.
        unsafe {
            let mut codes = vec![(library.group_start)()];
            for (parts, call) in [(&sends, library.send), (&receives, library.receive)] {
                for &(peer, Buffer { bytes, .. }) in parts {
                    if bytes.len() > 0 && (peer != self.rank || own_source != own_target) {
                        codes.push(call(bytes.address(), bytes.len(), BYTE, peer as c_int, raw, stream));
                    }
                }
            }
            let last = (library.group_end)();
            codes.into_iter().find(|code| ![SUCCESS, IN_PROGRESS].contains(code)).unwrap_or(last)
        }
    }

    /// Whether the work before `fence` has ended well. An abort ends it too, but badly.
    pub fn has_passed(&self, fence: &Fence) -> Result<bool> {
        let is_done = fence.is_done()?;
        let Some(held) = self.raw.try_lock() else { return Ok(false) };
        ensure!(held.is_some(), Network, "NCCL was aborted");
        held.map(|raw| self.state(raw as Comm, "NCCL")).transpose()?;
        Ok(is_done)
    }

    /// Sends what NCCL still holds for slower ranks, and frees it. A broken group's is aborted.
    pub fn finalize(&self) {
        let held = self.raw.lock();
        let Some(raw) = held.map(|raw| raw as Comm) else { return };
        let finalize = || {
            self.control.check(Need::Anyone)?;
            let _current = self.stream.device().gpu().map(|gpu| gpu.make_current()).transpose()?;
            // SAFETY: the communicator is not aborted, and we hold it.
            self.library.check(unsafe { (self.library.finalize)(raw) }, "ncclCommFinalize")?;
            let has_ended = || Ok(self.state(raw, "ncclCommFinalize")? != IN_PROGRESS);
            self.control.poll(Need::Anyone, &Deadline::after(self.control.timeout), has_ended)
        };
        Self::await_release(match finalize() {
            Ok(true) => self.release(held, self.library.destroy, "ncclCommDestroy"),
            _ => self.release(held, self.library.abort, "ncclCommAbort"),
        });
    }

    /// Ends its kernels and frees it.
    pub fn abort(&self) {
        Self::await_release(self.start_abort());
    }

    pub fn start_abort(&self) -> Option<JoinHandle<()>> {
        self.release(self.raw.lock(), self.library.abort, "ncclCommAbort")
    }

    /// NCCL can hang even here, so a thread makes the `call`.
    fn release(
        &self,
        mut held: MutexGuard<Option<usize>>,
        call: unsafe extern "C" fn(Comm) -> c_int,
        name: &str,
    ) -> Option<JoinHandle<()>> {
        let raw = held.take()?;
        drop(held);
        log::debug!("rank {} calls {name}", self.control.rank);
        let device = self.stream.device();
        let thread = threads::spawn("gpurdma-nccl", move || {
            let _current = device.gpu().map(|gpu| gpu.make_current());
            // SAFETY: it was taken out above, so nobody uses it again.
            unsafe { call(raw as Comm) };
        });
        thread.inspect_err(|cause| log::error!("a communicator is left behind: {cause}")).ok()
    }

    pub fn await_release(thread: Option<JoinHandle<()>>) {
        const PATIENCE: Duration = Duration::from_secs(10);
        let has_ended = |thread: &JoinHandle<()>| Deadline::after(PATIENCE).poll(|| Ok(thread.is_finished()));
        if let Some(thread) = thread.filter(|thread| !matches!(has_ended(thread), Ok(true))) {
            log::error!("NCCL has not finished freeing a communicator, so that is left behind");
            stragglers::await_at_exit(thread);
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.abort();
    }
}
