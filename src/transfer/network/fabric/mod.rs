//! Lanes through libfabric: plain TCP, EFA and Slingshot.
//!
//! Each lane is a reliable-datagram endpoint of its own, which talks to one peer. Closing an endpoint is the only
//! way in libfabric to end the reads and writes that are under way, and this way it need end no other peer's.

mod providers;
mod sockets;
mod sys;

use std::collections::VecDeque;
use std::ffi::c_int;
use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use providers::Infos;
pub use providers::{check, open};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;
use sys::Libfabric;

use super::card::*;
use crate::device::Span;
use crate::device::cpu::Anchor;
use crate::error::{Error, Result, ensure, error};
use crate::sync::pruning::push_weak;
use crate::transfer::control::RemoteKey;
use crate::transfer::copy::gpu_of;
use crate::transfer::poller::{Poller, Urgency, WAKE_UP};
use crate::transfer::{Piece, Rights};

/// The most segments in one call. TCP and EFA take no more.
const MAX_IOVS: usize = 4;
const ADDRESS_ROOM: usize = 256;
const SOUND_READS_FROM: u32 = 1 << 16 | 18;

/// An object of libfabric, which starts with a [`sys::Fid`]. Its owner keeps its parents alive.
struct FabricObject<T>(NonNull<T>);

// SAFETY: the engine's lock makes the calls on one domain take turns.
unsafe impl<T> Send for FabricObject<T> {}

impl<T> FabricObject<T> {
    fn open(library: &Libfabric, action: &str, open: impl FnOnce(*mut *mut T) -> c_int) -> Result<Self> {
        let mut raw = null_mut();
        library.check(open(&mut raw), action)?;
        NonNull::new(raw).map(Self).ok_or_else(|| error!(Network, "libfabric cannot {action}"))
    }

    fn raw(&self) -> *mut T {
        self.0.as_ptr()
    }

    fn fid(&self) -> *mut sys::Fid {
        self.raw().cast()
    }

    fn bind<U>(&self, other: &FabricObject<U>, flags: u64) -> c_int {
        // SAFETY: both objects are open.
        unsafe { ((*self.fid()).ops.bind)(self.fid(), other.fid(), flags) }
    }

    fn enable(&self) -> c_int {
        // SAFETY: the object is open, and this command has no argument.
        unsafe { ((*self.fid()).ops.control)(self.fid(), sys::ENABLE, null_mut()) }
    }
}

impl<T> Drop for FabricObject<T> {
    fn drop(&mut self) {
        // SAFETY: the object is open, and is not used again.
        let code = unsafe { ((*self.fid()).ops.close)(self.fid()) };
        if code != 0 {
            log::error!("libfabric cannot close a {} (code {code})", std::any::type_name::<T>());
        }
    }
}

/// One call to libfabric.
struct FabricCall {
    id: u64,
    operation: NetworkOp,
    flags: u64,
    segments: SmallVec<[Piece; MAX_IOVS]>,
    local_key: u64,
    remote_key: u64,
}

/// The fields drop in this order.
struct FabricLane {
    endpoint: FabricObject<sys::Ep>,
    addresses: FabricObject<sys::Av>,
    peer: u64,
    /// What the provider had no room for yet.
    backlog: VecDeque<FabricCall>,
    /// How many calls of each slice have not completed.
    unfinished: FxHashMap<u32, usize>,
    /// The slices that read, until they have succeeded.
    reads: FxHashSet<u32>,
    /// The endpoint's own address.
    name: Vec<u8>,
    /// Whether all its requests have succeeded, once one has ended.
    is_working: Option<bool>,
}

impl FabricLane {
    /// # Safety
    /// The segments are registered memory that stays valid until the call completes or the lane closes.
    unsafe fn make(&self, call: &FabricCall) -> isize {
        let (mut local, mut remote) = ([[0; 2]; MAX_IOVS], [[0; 3]; MAX_IOVS]);
        for (index, segment) in call.segments.iter().enumerate() {
            local[index] = [segment.local, segment.len];
            remote[index] = [segment.remote as u64, segment.len as u64, call.remote_key];
        }
        let (keys, count, context) = ([call.local_key; MAX_IOVS], call.segments.len(), call.id);
        let (local, descriptors, remote) = (local.as_ptr(), keys.as_ptr(), remote.as_ptr());
        let message = |address| sys::Msg { local, descriptors, count, address, context, data: 0 };
        let address = self.peer;
        let rma =
            sys::RmaMsg { local, descriptors, count, address, remote, remote_count: count, context, data: 0 };
        let endpoint = self.endpoint.raw();
        // SAFETY: the segments are registered memory that lasts until the call completes, and the lists are read during
        // the call.
        unsafe {
            match call.operation {
                NetworkOp::Write => ((*endpoint).rma.write)(endpoint, &rma, call.flags),
                NetworkOp::Read => ((*endpoint).rma.read)(endpoint, &rma, call.flags),
                NetworkOp::Send { .. } => ((*endpoint).msg.send)(endpoint, &message(address), call.flags),
                NetworkOp::Receive => {
                    ((*endpoint).msg.receive)(endpoint, &message(sys::ANY_ADDRESS), call.flags)
                }
            }
        }
    }

    fn flush(&mut self, library: &Libfabric) -> Result<()> {
        while let Some(call) = self.backlog.front() {
            // SAFETY: whoever posts work keeps its memory until it completes or the lane closes.
            match unsafe { self.make(call) } {
                sys::TRY_AGAIN => break,
                code => library.check(code as c_int, "post a request")?,
            }
            self.backlog.pop_front();
        }
        Ok(())
    }
}

/// The fields drop in this order.
struct FabricCard {
    lanes: FxHashMap<LaneId, FabricLane>,
    queue: FabricObject<sys::Cq>,
    domain: FabricObject<sys::Domain>,
    fabric: FabricObject<sys::Fabric>,
    info: Infos,
    library: &'static Libfabric,
    /// The lanes that have a backlog.
    blocked: Vec<LaneId>,
    memory_mode: c_int,
    max_iovs: usize,
    /// A lane is one TCP connection, so the arrival of a request tells of all before it.
    is_ordered: bool,
    has_descriptor: bool,
    poller: Arc<Poller>,
    /// Before version 1.18, a TCP connection that ends in the middle of a read frees that read twice, which corrupts
    /// a pool of the whole domain. So all lanes are closed then, and connect again on a new domain.
    has_fragile_reads: bool,
    is_spoiled: bool,
    /// The lanes that were closed for that, until a poll has reported them.
    abandoned: Vec<LaneId>,
    /// What a new domain has to register.
    regions: Vec<Weak<FabricRegistration>>,
}

impl FabricCard {
    fn open(
        library: &'static Libfabric,
        info: &sys::Info,
        is_tcp: bool,
        poller: &Arc<Poller>,
    ) -> Result<Self> {
        // SAFETY: each call gets live objects and structs of the types that it declares.
        unsafe {
            let fabric = FabricObject::open(library, "open a fabric", |out| {
                (library.open_fabric)(info.fabric, out, null_mut())
            })?;
            let copy = Infos((library.duplicate_info)(info), library);
            ensure!(!copy.0.is_null(), OutOfMemory, "the heap is full");
            let domain: FabricObject<sys::Domain> = FabricObject::open(library, "open a domain", |out| {
                ((*fabric.raw()).ops.domain)(fabric.raw(), copy.0, out, null_mut())
            })?;
            let open_queue = |wait_object| {
                let mut wanted =
                    sys::CqAttr { format: sys::CQ_FORMAT_MSG, wait_object, ..Default::default() };
                FabricObject::<sys::Cq>::open(library, "open a completion queue", |out| {
                    ((*domain.raw()).ops.cq_open)(domain.raw(), &mut wanted, out, null_mut())
                })
            };
            let (queue, mut fd) = (open_queue(sys::WAIT_FD).or_else(|_| open_queue(sys::WAIT_NONE))?, -1);
            let has_descriptor =
                ((*queue.fid()).ops.control)(queue.fid(), sys::GET_WAIT, (&raw mut fd).cast()) == 0;
            if has_descriptor {
                poller.add(fd, WAKE_UP)?;
            }
            Ok(Self {
                lanes: FxHashMap::default(),
                queue,
                domain,
                fabric,
                info: copy,
                library,
                blocked: Vec::new(),
                memory_mode: (*info.domain).mr_mode,
                max_iovs: (*info.tx).iov_limit.min((*info.tx).rma_iov_limit).clamp(1, MAX_IOVS),
                is_ordered: is_tcp,
                has_descriptor,
                poller: Arc::clone(poller),
                has_fragile_reads: is_tcp && library.version < SOUND_READS_FROM,
                is_spoiled: false,
                abandoned: Vec::new(),
                regions: Vec::new(),
            })
        }
    }

    fn lane(&mut self, lane: LaneId) -> Result<&mut FabricLane> {
        self.lanes.get_mut(&lane).ok_or_else(connection_closed)
    }

    /// Comes when the lane's connection ends.
    fn abandon_lanes_if_reading(&mut self, lane: LaneId) {
        if self.has_fragile_reads && self.lanes.get(&lane).is_some_and(|lane| !lane.reads.is_empty()) {
            self.abandon_lanes();
        }
    }

    /// The domain is not polled again.
    fn abandon_lanes(&mut self) {
        self.abandoned.extend(self.lanes.drain().map(|(lane, _)| lane));
        self.is_spoiled = true;
    }

    /// Comes before a lane closes. TCP keeps a connection whose handshake has not ended beyond its endpoint, and
    /// then uses the freed endpoint for it. So it has to see such connections end first.
    fn end_handshakes(&mut self, lane: LaneId) {
        /// Each handles a limited number of sockets.
        const TURNS: usize = 4;
        let Some(lane) =
            self.lanes.get(&lane).filter(|lane| self.is_ordered && lane.is_working != Some(true))
        else {
            return;
        };
        let Ok(sockets) = sockets::bound_to(&lane.name) else { return self.abandon_lanes() };
        if sockets.len() > 1 {
            sockets::shut_down(&sockets);
            let queue = self.queue.raw();
            // SAFETY: the queue is open, and reading no entries only makes progress.
            (0..TURNS).for_each(|_| _ = unsafe { ((*queue).ops.read)(queue, null_mut(), 0) });
        }
    }

    /// Replaces the domain, which has no lanes. Regions keep their keys, so those that peers know stay valid.
    fn renew(&mut self) -> Result<()> {
        // SAFETY: the description is ours, and is not null.
        let mut fresh = Self::open(self.library, unsafe { &*self.info.0 }, true, &self.poller)?;
        let regions: Vec<_> = self.regions.iter().filter_map(Weak::upgrade).collect();
        let again =
            |region: &Arc<FabricRegistration>| fresh.register_span(&region.span, region.access, region.key);
        let raws = regions.iter().map(again).collect::<Result<Vec<_>>>()?;
        regions.iter().zip(raws).for_each(|(region, raw)| *region.raw.lock() = raw);
        (fresh.regions, fresh.abandoned) =
            (std::mem::take(&mut self.regions), std::mem::take(&mut self.abandoned));
        *self = fresh;
        Ok(())
    }

    fn register_span(&self, span: &Span, access: u64, key: u64) -> Result<FabricObject<sys::Mr>> {
        let (domain, address, len) = (&self.domain, span.address(), span.len());
        // SAFETY: the domain is open, and the region keeps the span.
        FabricObject::open(self.library, "register memory", |out| unsafe {
            let key = key >> (64 - 8 * (*(*self.info.0).domain).mr_key_size.clamp(1, 8));
            ((*domain.raw()).mr.register)(domain.fid(), address, len, access, 0, key, 0, out, null_mut())
        })
    }

    fn complete(&mut self, entry: &sys::CqEntry, completions: &mut Vec<Completion>) {
        let completion = Completion::new(entry.context, Ok(entry.len));
        let Some(lane) = self.lanes.get_mut(&completion.lane) else { return };
        lane.is_working.get_or_insert(true);
        match lane.unfinished.get_mut(&completion.tag) {
            Some(count @ 2..) => *count -= 1,
            _ => {
                lane.unfinished.remove(&completion.tag);
                lane.reads.remove(&completion.tag);
                completions.push(completion);
            }
        }
    }
}

fn connection_closed() -> Error {
    error!(Network, "the connection has closed")
}

/// The fields drop in this order.
struct FabricRegistration {
    raw: Mutex<FabricObject<sys::Mr>>,
    access: u64,
    key: u64,
    _anchor: Option<Anchor>,
    span: Span,
}

struct FabricRegion {
    _registered: Arc<FabricRegistration>,
    keys: MemoryKeys,
}

impl CardRegistration for FabricRegion {
    fn keys(&self) -> MemoryKeys {
        self.keys
    }

    fn close(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

impl Card for FabricCard {
    fn open_lane(&mut self, lane: LaneId) -> Result<Vec<u8>> {
        if self.is_spoiled {
            self.renew()?;
        }
        let (library, domain) = (self.library, self.domain.raw());
        let (mut address, mut len) = (vec![0; ADDRESS_ROOM], ADDRESS_ROOM);
        // SAFETY: each call gets live objects and structs of the types that it declares.
        unsafe {
            let mut wanted =
                sys::AvAttr { kind: (*(*self.info.0).domain).av_type, count: 1, ..Default::default() };
            let addresses = FabricObject::open(library, "open an address vector", |out| {
                ((*domain).ops.av_open)(domain, &mut wanted, out, null_mut())
            })?;
            let endpoint: FabricObject<sys::Ep> = FabricObject::open(library, "open an endpoint", |out| {
                ((*domain).ops.endpoint)(domain, self.info.0, out, null_mut())
            })?;
            library.check(endpoint.bind(&addresses, 0), "bind an address vector")?;
            library.check(endpoint.bind(&self.queue, sys::SEND | sys::RECV), "bind a completion queue")?;
            library.check(endpoint.enable(), "enable an endpoint")?;
            let named = ((*endpoint.raw()).cm.get_name)(endpoint.fid(), address.as_mut_ptr(), &mut len);
            library.check(named, "name an endpoint")?;
            address.truncate(len);
            let (backlog, unfinished, reads, is_working) = Default::default();
            let (peer, name) = (sys::ANY_ADDRESS, address.clone());
            self.lanes.insert(
                lane,
                FabricLane { endpoint, addresses, peer, backlog, unfinished, reads, name, is_working },
            );
        }
        Ok(address)
    }

    fn connect(&mut self, lane: LaneId, address: &[u8]) -> Result<()> {
        let lane = self.lane(lane)?;
        let (mut padded, vector) = (address.to_vec(), lane.addresses.raw());
        padded.resize(ADDRESS_ROOM, 0);
        // SAFETY: no address is longer than that, and the output is live.
        let inserted =
            unsafe { ((*vector).ops.insert)(vector, padded.as_ptr(), 1, &mut lane.peer, 0, null_mut()) };
        ensure!(inserted == 1, Network, "libfabric refuses the peer's address");
        Ok(())
    }

    fn close_lane(&mut self, lane: LaneId) {
        self.abandon_lanes_if_reading(lane);
        self.end_handshakes(lane);
        self.lanes.remove(&lane);
    }

    fn is_tcp(&self) -> bool {
        self.is_ordered
    }

    fn registers_per_lane(&self) -> bool {
        self.memory_mode & sys::MR_ENDPOINT != 0
    }

    fn register(
        &mut self,
        lane: LaneId,
        span: &Span,
        usage: AccessScope,
    ) -> Result<Box<dyn CardRegistration>> {
        ensure!(gpu_of(span).is_none(), Unsupported, "libfabric is given host memory only");
        let remote = |rights: Rights| {
            u64::from(rights.read) * sys::REMOTE_READ + u64::from(rights.write) * sys::REMOTE_WRITE
        };
        let local = |writes: bool| sys::SEND | sys::WRITE | (u64::from(writes) * (sys::RECV | sys::READ));
        let access = match usage {
            AccessScope::Local(writes) => local(writes),
            AccessScope::Remote(rights) => remote(rights),
        };
        // Where we pick the key it is random, so that only those who were told it can use it.
        let key = getrandom::u64().map_err(|cause| error!(Io, "cannot get random bytes: {cause}"))?;
        let (address, len) = (span.address(), span.len());
        let _anchor = (!self.is_ordered).then(|| Anchor::new(address..address + len)).flatten();
        let raw = self.register_span(span, access, key)?;
        if self.registers_per_lane() {
            let bound = raw.bind(&self.lane(lane)?.endpoint, 0);
            self.library.check(bound, "bind memory to an endpoint")?;
            self.library.check(raw.enable(), "enable registered memory")?;
        }
        let base = if self.memory_mode & sys::MR_VIRT_ADDR != 0 { address as u64 } else { 0 };
        // SAFETY: the region is open.
        let &sys::Mr { descriptor, key: granted, .. } = unsafe { &*raw.raw() };
        // TCP needs no descriptor, and this one may not outlast its domain.
        let local = if self.has_fragile_reads { 0 } else { descriptor };
        let keys = MemoryKeys { local, remote: RemoteKey { key: granted, base } };
        let _registered =
            Arc::new(FabricRegistration { raw: raw.into(), access, key, _anchor, span: span.clone() });
        push_weak(&mut self.regions, &_registered);
        Ok(Box::new(FabricRegion { _registered, keys }))
    }

    fn post(&mut self, work: &WorkRequest) -> Result<()> {
        let &WorkRequest { operation, local_key, remote_key, .. } = work;
        let (library, max_iovs, is_ordered) = (self.library, self.max_iovs, self.is_ordered);
        let lane = self.lane(work.lane)?;
        if matches!(operation, NetworkOp::Read) {
            lane.reads.insert(work.tag);
        }
        let calls = work.segments.chunks(max_iovs);
        let count = calls.len();
        if count > 1 {
            lane.unfinished.insert(work.tag, count);
        }
        for (index, segments) in calls.enumerate() {
            let level = match operation {
                NetworkOp::Read | NetworkOp::Receive => 0,
                NetworkOp::Write if is_ordered && index + 1 < count => sys::INJECT_COMPLETE,
                NetworkOp::Send { confirmed: false } if is_ordered => sys::INJECT_COMPLETE,
                _ => sys::DELIVERY_COMPLETE,
            };
            let (flags, segments) = (sys::COMPLETION | level, segments.into());
            lane.backlog.push_back(FabricCall {
                id: work.id(),
                operation,
                flags,
                segments,
                local_key,
                remote_key,
            });
        }
        lane.flush(library)?;
        if !lane.backlog.is_empty() && !self.blocked.contains(&work.lane) {
            self.blocked.push(work.lane);
        }
        Ok(())
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) -> Result<()> {
        let (queue, library, mut batch) = (self.queue.raw(), self.library, [sys::CqEntry::default(); 32]);
        while !self.is_spoiled {
            // SAFETY: the queue is open, and the batch has that room.
            match unsafe { ((*queue).ops.read)(queue, batch.as_mut_ptr(), batch.len()) } {
                sys::TRY_AGAIN => break,
                sys::ERROR_AVAILABLE => {
                    let mut entry = sys::CqError::default();
                    // SAFETY: the queue is open, and the entry is longer than any version's.
                    let code = unsafe { ((*queue).ops.read_error)(queue, &mut entry, 0) };
                    library.check(code as c_int, "read an error")?;
                    let cause = error!(Network, "a request failed: {}", library.describe(entry.code));
                    let failed = Completion::new(entry.context, Err(cause));
                    self.lanes.entry(failed.lane).and_modify(|lane| lane.is_working = Some(false));
                    self.abandon_lanes_if_reading(failed.lane);
                    completions.push(failed);
                }
                count => {
                    library.check(count as c_int, "poll")?;
                    batch[..count as usize].iter().for_each(|entry| self.complete(entry, completions));
                    if (count as usize) < batch.len() {
                        break;
                    }
                }
            }
        }
        let abandoned = |lane| Completion { lane, tag: 0, result: Err(connection_closed()) };
        completions.extend(self.abandoned.drain(..).map(abandoned));
        self.blocked.retain(|&id| {
            let Some(lane) = self.lanes.get_mut(&id) else { return false };
            if let Err(cause) = lane.flush(library) {
                completions.push(Completion { lane: id, tag: 0, result: Err(cause) });
            }
            !lane.backlog.is_empty()
        });
        if self.is_spoiled { self.renew() } else { Ok(()) }
    }

    fn arm(&mut self) -> Urgency {
        if !self.abandoned.is_empty() {
            return Urgency::Now;
        }
        if self.is_spoiled {
            return Urgency::Polling;
        }
        let fabric = self.fabric.raw();
        // SAFETY: the objects are open, and the list has one.
        if self.has_descriptor && unsafe { ((*fabric).ops.try_wait)(fabric, &mut self.queue.fid(), 1) } != 0 {
            return Urgency::Now;
        }
        Urgency::Polling.only_if(!self.blocked.is_empty() || !(self.has_descriptor || self.lanes.is_empty()))
    }
}
