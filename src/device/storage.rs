//! The one storage type: the bytes behind an exchange buffer, a tensor and a registered region.

use std::any::Any;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::cuts::Cuts;
use super::gate::{Gate, Hold, Keeper};
use super::hazard::{Access, Hazards, Mark, Marks};
use super::pool::Block;
use super::release::release_after;
use super::{Device, Fence, Pool, Ranges, Stream, aliases, cpu};
use crate::error::Result;
use crate::sync::spin_lock::SpinLock;
use crate::sync::wait::Deadline;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryKind {
    Host,
    /// Host memory that a GPU copies from and to asynchronously.
    Pinned,
    Device,
}

/// Installed by the tensor layer, so that lazy tensors behave as values.
pub trait Watcher: Any + Send + Sync {
    /// Enqueues the deferred assignments to `bytes`, and before a write also what keeps their old
    /// contents for those who need them.
    fn prepare(&self, access: Access, bytes: &Range<usize>) -> Result<()>;
    /// Fails if the contents were computed from a bad index. It may wait to learn that.
    fn vouch(&self, access: Access) -> Result<()>;
}

/// Smaller storage is not counted, which spares small tensors two atomic operations.
const COUNTED_FROM: usize = 256;

/// How many storages are [shared](Storage::share).
static SHARED: AtomicUsize = AtomicUsize::new(0);

enum Backing {
    Pool { pool: &'static Pool, capacity: usize, file_offset: Option<u64>, sharing: cpu::Sharing },
    Caller { release: Mutex<Option<Box<dyn FnOnce() + Send>>> },
    View(Arc<Storage>),
}

pub struct Storage {
    address: usize,
    len: usize,
    memory: MemoryKind,
    device: &'static Device,
    owner: Backing,
    pub(super) hazards: SpinLock<Hazards>,
    version: AtomicU64,
    /// Only storage whose owner sets a gate has one.
    keeper: OnceLock<Arc<Mutex<Keeper>>>,
    watcher: OnceLock<Box<dyn Watcher>>,
    pub(super) cuts: OnceLock<Box<Mutex<Cuts>>>,
    /// How many tensors lie over it. Those that share a base count as one.
    pub tensors: AtomicUsize,
    on_share: OnceLock<Box<dyn Fn() + Send + Sync>>,
    is_listed: AtomicBool,
    is_aliased: AtomicBool,
    is_shared: AtomicBool,
    /// Whether work on it has gone into a CUDA graph of the caller's.
    pub(super) was_captured: AtomicBool,
    logs_writes: AtomicBool,
    /// What others have written, for an owner that asks.
    written: Mutex<Ranges>,
    is_written: AtomicBool,
}

impl Storage {
    fn new(
        address: usize,
        len: usize,
        memory: MemoryKind,
        device: &'static Device,
        owner: Backing,
        hazards: Hazards,
    ) -> Arc<Self> {
        if len >= COUNTED_FROM {
            device.bytes_in_storage.fetch_add(len, Ordering::Relaxed);
        }
        Arc::new(Self {
            address,
            len,
            memory,
            device,
            owner,
            hazards: SpinLock::new(hazards),
            version: AtomicU64::new(0),
            keeper: OnceLock::new(),
            watcher: OnceLock::new(),
            cuts: OnceLock::new(),
            tensors: AtomicUsize::new(0),
            on_share: OnceLock::new(),
            is_listed: false.into(),
            is_aliased: false.into(),
            is_shared: false.into(),
            was_captured: false.into(),
            logs_writes: false.into(),
            written: Mutex::default(),
            is_written: false.into(),
        })
    }

    fn from_pool(
        device: &'static Device,
        pool: &'static Pool,
        len: usize,
        is_for_peers: bool,
        stream: Option<&Stream>,
    ) -> Result<Arc<Self>> {
        let Block { address, capacity, file_offset, sharing, hazards, .. } =
            pool.take(device, len, is_for_peers, stream)?;
        Ok(Self::new(
            address,
            len,
            pool.memory(),
            device,
            Backing::Pool { pool, capacity, file_offset, sharing },
            hazards,
        ))
    }

    /// Uninitialised memory of the stream's device, to be written first on that stream.
    pub fn on_stream(stream: &Stream, len: usize) -> Result<Arc<Self>> {
        let device = stream.device();
        Self::from_pool(device, &device.memory, len, false, Some(stream))
    }

    /// Uninitialised memory of `device` that no work is using.
    pub fn idle(device: &'static Device, len: usize) -> Result<Arc<Self>> {
        Self::from_pool(device, &device.memory, len, false, None)
    }

    /// Uninitialised, idle host memory for asynchronous copies to and from `device`.
    pub fn pinned(device: &'static Device, len: usize) -> Result<Arc<Self>> {
        Self::from_pool(device, &device.pinned, len, false, None)
    }

    /// Uninitialised, idle host memory that has a [`Storage::file_offset`], however small it is, unless the
    /// shared file is full.
    pub fn shareable(len: usize) -> Result<Arc<Self>> {
        let device = Device::cpu();
        Self::from_pool(device, &device.memory, len, true, None)
    }

    /// Memory that the caller owns. `release` runs once the library has finished with it.
    ///
    /// # Safety
    /// `address..address + len` is `memory` of `device`, and stays valid until `release` runs.
    pub unsafe fn borrowed(
        device: &'static Device,
        memory: MemoryKind,
        address: usize,
        len: usize,
        release: Option<Box<dyn FnOnce() + Send>>,
    ) -> Arc<Self> {
        Self::new(
            address,
            len,
            memory,
            device,
            Backing::Caller { release: Mutex::new(release) },
            Hazards::default(),
        )
    }

    /// The same bytes, which it keeps alive, with none of their gate, watcher and stream work.
    pub fn view(self: &Arc<Self>) -> Arc<Self> {
        let owner = Backing::View(Arc::clone(self));
        let view = Self::new(self.address, self.len, self.memory, self.device, owner, Hazards::default());
        if self.len >= COUNTED_FROM {
            self.device.bytes_in_storage.fetch_sub(self.len, Ordering::Relaxed);
        }
        view
    }

    pub fn address(&self) -> usize {
        self.address
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn memory(&self) -> MemoryKind {
        self.memory
    }

    /// The device that allocated it. Pinned memory belongs to a GPU although the host can read it.
    pub fn device(&self) -> &'static Device {
        self.device
    }

    /// The device whose kernels work on it.
    pub fn compute_device(&self) -> &'static Device {
        if self.memory == MemoryKind::Device { self.device } else { Device::cpu() }
    }

    pub(super) fn owns_memory(&self) -> bool {
        matches!(self.owner, Backing::Pool { .. })
    }

    pub fn is_borrowed(&self) -> bool {
        matches!(self.owner, Backing::Caller { .. })
    }

    /// Where it lies in [`cpu::shared_file`]. A peer's mapping shows whichever storage has that offset.
    pub fn file_offset(&self) -> Option<u64> {
        match self.owner {
            Backing::Pool { file_offset, .. } => {
                file_offset.filter(|_| cpu::is_shared(&(self.address..self.address + self.len)))
            }
            Backing::Caller { .. } => None,
            Backing::View(ref viewed) => viewed.file_offset(),
        }
    }

    /// Grows with every write that the library knows of.
    pub fn version(&self) -> u64 {
        self.version.load(Ordering::Acquire)
    }

    pub fn note_write(&self) {
        self.version.fetch_add(1, Ordering::AcqRel);
    }

    /// The program knows its address. From now on it keeps in step with other storage over that memory.
    #[inline]
    pub fn disclose(self: &Arc<Self>) {
        if !self.is_listed.load(Ordering::Acquire) {
            let others = aliases::list(self);
            for other in &others {
                other.storage.is_aliased.store(true, Ordering::Release);
                self.is_aliased.store(true, Ordering::Release);
            }
            Span::whole(Arc::clone(self)).inherit_cuts(&others);
            self.is_listed.store(true, Ordering::Release);
        }
    }

    /// The parts of other storages that are these bytes, if any other has ever lain over this one.
    #[inline(always)]
    fn aliases(&self, bytes: &Range<usize>) -> Option<Vec<Span>> {
        self.is_aliased.load(Ordering::Acquire).then(|| aliases::of(self, bytes))
    }

    /// Someone may read it without asking first: its owner, another library or a peer.
    pub fn share(self: &Arc<Self>) {
        self.disclose();
        if !self.is_shared.swap(true, Ordering::AcqRel) {
            SHARED.fetch_add(1, Ordering::Relaxed);
            let others = self.aliases(&(0..self.len)).unwrap_or_default();
            others.iter().filter_map(|other| other.storage.on_share.get()).for_each(|call| call());
        }
    }

    /// From now on `call` runs whenever another storage over its memory becomes [shared](Self::share).
    pub fn call_on_share(&self, call: impl Fn() + Send + Sync + 'static) {
        self.on_share.get_or_init(|| Box::new(call));
    }

    pub fn is_shared(&self) -> bool {
        self.is_shared.load(Ordering::Acquire)
    }

    /// Makes [`Storage::take_written`] work. It comes before anyone else has the storage.
    pub fn log_writes(&self) {
        self.logs_writes.store(true, Ordering::Release);
    }

    /// How many ranges [`Storage::take_written`] would give.
    #[inline]
    pub fn written_count(&self) -> usize {
        if self.is_written.load(Ordering::Acquire) { self.written.lock().count() } else { 0 }
    }

    /// The bytes that anyone but the owner has written since the last call.
    #[inline]
    pub fn take_written(&self) -> Option<Ranges> {
        let mut written = self.is_written.load(Ordering::Acquire).then(|| self.written.lock())?;
        self.is_written.store(false, Ordering::Relaxed);
        Some(std::mem::take(&mut written))
    }

    pub fn set_gate(&self, gate: Gate) {
        self.keeper.get_or_init(Arc::default).lock().gate = gate;
    }

    /// Closes `bytes` for good.
    pub fn revoke(&self, bytes: Range<usize>, why: &'static str) {
        self.keeper.get_or_init(Arc::default).lock().revoked.push((bytes, why));
    }

    /// Whether an owner, such as an exchange, decides who may use it when.
    #[inline]
    pub fn is_gated(&self) -> bool {
        self.keeper.get().is_some()
    }

    /// Whether it is read-only for good. An owner that logs writes opens its gate again.
    pub fn is_constant(&self) -> bool {
        let is_read_only = |keeper: &Arc<Mutex<Keeper>>| matches!(keeper.lock().gate, Gate::ReadOnly(_));
        !self.logs_writes.load(Ordering::Acquire) && self.keeper.get().is_some_and(is_read_only)
    }

    /// The gate alone. [`Storage::check_gate_for`] also knows of revoked bytes.
    #[inline]
    pub fn check_gate(&self, access: Access) -> Result<()> {
        self.check_gate_for(access, &(0..0))
    }

    #[inline]
    pub fn check_gate_for(&self, access: Access, bytes: &Range<usize>) -> Result<()> {
        self.keeper.get().map_or(Ok(()), |keeper| keeper.lock().check(access, bytes))
    }

    /// Tells the owner of work that no stream orders, until the result is dropped.
    #[inline]
    pub fn hold(&self, access: Access) -> Hold {
        self.keeper.get().map_or_else(Hold::default, |keeper| Hold::new(keeper, access))
    }

    /// How many holds conflict with `access`.
    pub fn holds_against(&self, access: Access) -> usize {
        self.keeper.get().map_or(0, |keeper| keeper.lock().holds_against(access))
    }

    /// The watcher, installed on first use. Only one type ever is.
    pub fn watcher<W: Watcher + Default>(&self) -> &W {
        let watcher: &dyn Any = self.watcher.get_or_init(|| Box::new(W::default())).as_ref();
        watcher.downcast_ref().expect("one kind of watcher")
    }

    pub fn installed_watcher<W: Watcher>(&self) -> Option<&W> {
        (self.watcher.get()?.as_ref() as &dyn Any).downcast_ref()
    }

    /// Comes after the announcement, for anyone but a kernel of the tensor layer.
    #[inline]
    pub fn vouch(&self, access: Access) -> Result<()> {
        self.watcher.get().map_or(Ok(()), |watcher| watcher.vouch(access))
    }

    /// Lets lazy tensors prepare for `access` to `bytes`. For the owner, whom the gate does not bind.
    pub fn announce(&self, access: Access, bytes: &Range<usize>) -> Result<()> {
        self.announce_to_aliases(access, bytes)?;
        self.announce_here(access, bytes)
    }

    #[inline]
    pub fn announce_to_aliases(&self, access: Access, bytes: &Range<usize>) -> Result<()> {
        let Some(aliases) = self.aliases(bytes) else { return Ok(()) };
        aliases.iter().try_for_each(|other| other.storage.announce_here(access, &other.bytes))
    }

    fn announce_here(&self, access: Access, bytes: &Range<usize>) -> Result<()> {
        self.watcher.get().map_or(Ok(()), |watcher| watcher.prepare(access, bytes))?;
        if access == Access::Write {
            self.note_write();
        }
        Ok(())
    }

    /// Waits until no stream work conflicts with `access` by the host, or by a network card.
    pub fn wait_for_streams(&self, access: Access, deadline: &Deadline) -> Result<()> {
        self.wait_for_some_streams(access, deadline, |_| true)
    }

    pub fn wait_for_some_streams(
        &self,
        access: Access,
        deadline: &Deadline,
        is_awaited: impl Fn(&Arc<Stream>) -> bool,
    ) -> Result<()> {
        let mut conflicts = Marks::new();
        self.for_each_conflict(access, |mark| conflicts.push(mark.clone()));
        conflicts.iter().filter(|mark| is_awaited(&mark.stream)).try_for_each(|mark| mark.wait(deadline))
    }

    /// What [`Storage::wait_for_streams`] would wait for now.
    pub fn fences_before(&self, access: Access) -> Result<Vec<Fence>> {
        let mut conflicts = Marks::new();
        self.for_each_conflict(access, |mark| {
            conflicts.extend((!mark.is_known_done()).then(|| mark.clone()))
        });
        conflicts.iter().map(Mark::fence).collect()
    }

    /// The stream work on its memory that must end before `access`.
    #[inline]
    pub(super) fn for_each_conflict(&self, access: Access, mut visit: impl FnMut(&Mark)) {
        self.hazards.lock().conflicts(access).for_each(&mut visit);
        let Some(aliases) = self.aliases(&(0..self.len)) else { return };
        aliases.iter().for_each(|other| other.storage.hazards.lock().conflicts(access).for_each(&mut visit));
    }

    /// Whether [`Storage::wait_for_streams`] would return at once.
    pub fn is_free_for(&self, access: Access) -> bool {
        self.hazards.lock().is_free_for(access, None)
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        if *self.is_listed.get_mut() {
            aliases::unlist(self);
        }
        if *self.is_shared.get_mut() {
            SHARED.fetch_sub(1, Ordering::Relaxed);
        }
        if self.len >= COUNTED_FROM && !matches!(self.owner, Backing::View(_)) {
            self.device.bytes_in_storage.fetch_sub(self.len, Ordering::Relaxed);
        }
        let hazards = std::mem::take(self.hazards.get_mut());
        match &mut self.owner {
            &mut Backing::Pool { pool, capacity, file_offset, sharing } => {
                let (address, is_preserved) = (self.address, self.memory == MemoryKind::Pinned);
                let block = Block { address, capacity, file_offset, sharing, hazards, is_preserved };
                pool.give_back(self.device, block);
            }
            Backing::View(_) => {}
            Backing::Caller { release } => {
                let is_past = |mark: &&Mark| mark.wait(&mark.stream.deadline()).is_ok();
                let busy: Marks =
                    hazards.conflicts(Access::Write).filter(|mark| !is_past(mark)).cloned().collect();
                if let Some(release) = release.get_mut().take() {
                    release_after(busy, self.address, release);
                }
            }
        }
    }
}

/// Some bytes of a storage.
#[derive(Clone)]
pub struct Span {
    pub storage: Arc<Storage>,
    pub bytes: Range<usize>,
}

impl Span {
    pub fn whole(storage: Arc<Storage>) -> Self {
        Self { bytes: 0..storage.len(), storage }
    }

    /// The parts of [shared](Storage::share) storages that lie at these addresses.
    #[inline]
    pub fn shared_at(addresses: Range<usize>) -> Vec<Self> {
        if addresses.is_empty() || SHARED.load(Ordering::Relaxed) == 0 {
            return Vec::new();
        }
        aliases::at(addresses).into_iter().filter(|span| span.storage.is_shared()).collect()
    }

    /// Comes before the host writes `len` bytes at an address of the caller's, which may be an imported tensor's.
    pub fn begin_writing_at(address: usize, len: usize) -> Result<()> {
        Self::shared_at(address..address.saturating_add(len)).iter().try_for_each(|span| {
            span.storage.announce(Access::Write, &span.bytes)?;
            span.storage
                .wait_for_streams(Access::Write, &Deadline::after(crate::settings::default_timeout()?))
        })
    }

    /// The parts of other, [shared](Storage::share) storages that are these bytes.
    pub fn shared_aliases(&self) -> Vec<Self> {
        self.aliases().into_iter().filter(|span| span.storage.is_shared()).collect()
    }

    /// The parts of other storages that are these bytes.
    pub fn aliases(&self) -> Vec<Self> {
        self.storage.aliases(&self.bytes).unwrap_or_default()
    }

    /// `bytes` of this span, counted from its start.
    pub fn part(&self, bytes: Range<usize>) -> Self {
        assert!(bytes.start <= bytes.end && bytes.end <= self.len(), "a part lies inside its span");
        Self {
            storage: Arc::clone(&self.storage),
            bytes: self.bytes.start + bytes.start..self.bytes.start + bytes.end,
        }
    }

    pub fn address(&self) -> usize {
        self.storage.address() + self.bytes.start
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// A power of two up to 16 that divides its address.
    pub fn alignment(&self) -> usize {
        1 << self.address().trailing_zeros().min(4)
    }

    /// Comes before every `access` by anyone but the owner: checks the gate, and tells lazy tensors.
    /// The access itself then goes through [`Stream::enqueue`] or follows [`Span::begin_on_host`].
    pub fn begin(&self, access: Access) -> Result<()> {
        self.begin_unvouched(access)?;
        self.storage.vouch(access)
    }

    /// [`Span::begin`] for a kernel of the tensor layer.
    #[inline]
    pub fn begin_unvouched(&self, access: Access) -> Result<()> {
        self.storage.check_gate_for(access, &self.bytes)?;
        self.storage.announce(access, &self.bytes)?;
        if access == Access::Write {
            self.log_write();
        }
        Ok(())
    }

    /// Tells the owners of this memory that someone else writes it.
    #[inline]
    pub fn log_write(&self) {
        for span in self.storage.aliases(&self.bytes).iter().flatten().chain([self]) {
            if span.storage.logs_writes.load(Ordering::Acquire) {
                let mut written = span.storage.written.lock();
                written.insert(span.bytes.clone());
                span.storage.is_written.store(true, Ordering::Release);
            }
        }
    }

    /// [`Span::begin`] for an access that no stream orders.
    pub fn begin_on_host(&self, access: Access, deadline: &Deadline) -> Result<()> {
        self.begin(access)?;
        self.storage.wait_for_streams(access, deadline)
    }
}
