//! Reading and writing peers' memory through the group's endpoint, with a cache of registrations.
//!
//! Only the library's own storage is cached, and the cache holds it, so an address never comes to mean other memory.
//! It registers views, since the group has already ordered each operation with the streams and the lazy tensors.
//! The caller's memory is registered for one operation at a time, since the library cannot see it being freed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::Connections;
use crate::device::{self, Access, Device, Span, SpareKeeper, Storage};
use crate::error::Result;
use crate::group::buffer::Buffer;
use crate::sync::wait::Deadline;
use crate::transfer::{
    Direction, Memory, Pieces, Publication, Remote, Rights, Transfer, TransferRequest, Transport,
};

/// Between ranks of one host, less is quicker in frames.
const LOCAL_FROM: usize = 256 << 10;
const MAX_CACHED: usize = 1024;
/// A registration that has not been used for this long is dropped.
const CACHE_TIME: Duration = Duration::from_secs(10);

/// A key names a publication. That of one which serves a single message is odd.
fn is_lasting(key: u64) -> bool {
    key.is_multiple_of(2)
}

fn or_log<T>(attempt: Result<T>) -> Option<T> {
    attempt.inspect_err(|cause| log::info!("data goes in frames: {cause}")).ok()
}

fn close(memory: &Memory) -> Result<()> {
    memory.close(&memory.endpoint().patience())
}

struct PublishedBuffer {
    key: u64,
    publication: Publication,
    is_revoked: AtomicBool,
}

struct Cached {
    memory: Arc<Memory>,
    /// All of it, for reading.
    published: Option<Arc<PublishedBuffer>>,
    /// Held once more by the view that is registered, however many hold that.
    storage: Arc<Storage>,
    used: Instant,
    /// Whether it waits for [`OneSided::take_spare`] once it has no owner.
    is_recycled: bool,
}

impl Cached {
    fn is_in_use(&self) -> bool {
        self.published.as_ref().is_some_and(|published| Arc::strong_count(published) > 1)
    }

    fn has_owner(&self) -> bool {
        Arc::strong_count(&self.storage) > 2
    }
}

/// Memory that peers can reach. Dropping it ends their access, unless they are known to have finished.
pub struct Exposure {
    pub key: u64,
    pub offset: u64,
    published: Arc<PublishedBuffer>,
    /// Unless it is cached.
    own_memory: Option<Arc<Memory>>,
    pub is_finished: bool,
}

impl PublishedBuffer {
    /// Others who are reading the same storage turn to frames.
    fn revoke(&self, deadline: &Deadline) -> Result<()> {
        self.is_revoked.store(true, Ordering::Relaxed);
        self.publication.revoke(deadline)
    }
}

impl Exposure {
    /// After a failure a peer can still reach the memory.
    pub fn close(&mut self) -> Result<()> {
        match (self.own_memory.take(), std::mem::replace(&mut self.is_finished, true)) {
            (Some(memory), _) => close(&memory),
            (None, false) => self.published.revoke(&self.published.publication.endpoint().patience()),
            (None, true) => Ok(()),
        }
    }
}

impl Drop for Exposure {
    fn drop(&mut self) {
        self.close().unwrap_or_else(|cause| log::error!("{cause}"));
    }
}

/// A read or a write of a peer's memory. Dropping it ends all use of the local memory.
pub struct RemoteAccess {
    transfer: Transfer,
    /// Unless it is cached.
    own_memory: Option<Arc<Memory>>,
}

impl RemoteAccess {
    /// Whether it succeeds soon.
    pub fn is_about_to_succeed(&self) -> bool {
        const PATIENCE: Duration = Duration::from_millis(250);
        matches!(self.transfer.poll(&Deadline::after(PATIENCE)), Some(Ok(())))
    }

    /// `None` until it has ended. Only if it `works` does it move any transfer on.
    pub fn poll(&self, works: bool) -> Option<Result<()>> {
        if works { self.transfer.poll(&Deadline::after(Duration::ZERO)) } else { self.transfer.result() }
    }
}

impl Drop for RemoteAccess {
    fn drop(&mut self) {
        let closed = self.transfer.close().and(self.own_memory.as_deref().map_or(Ok(()), close));
        closed.unwrap_or_else(|cause| log::error!("{cause}"));
    }
}

pub struct OneSided {
    /// By the address of the storage's record.
    cache: FxHashMap<usize, Cached>,
    /// From the first use of the cache on.
    keeper: Option<SpareKeeper>,
    /// By peer and key.
    remotes: FxHashMap<(usize, u64), Remote>,
    /// How many remotes there were after the revoked ones were last dropped.
    swept_remotes: usize,
    connections: Arc<Connections>,
    device: &'static Device,
    last_key: u64,
    /// What reaches other hosts.
    network: Option<Transport>,
    pub registrations: u64,
}

impl OneSided {
    pub fn new(connections: &Arc<Connections>, device: &'static Device, network: Option<Transport>) -> Self {
        let (cache, remotes, connections) =
            (FxHashMap::default(), FxHashMap::default(), Arc::clone(connections));
        Self {
            cache,
            keeper: None,
            remotes,
            swept_remotes: 0,
            connections,
            device,
            last_key: 0,
            network,
            registrations: 0,
        }
    }

    /// Whether a peer's reading `buffer` beats sending it in frames.
    pub fn pays(&self, buffer: &Buffer, is_neighbour: bool) -> bool {
        let can_be_mapped = || cacheable(buffer).is_some_and(|span| span.storage.file_offset().is_some());
        !is_neighbour || (buffer.bytes.len() >= LOCAL_FROM && (buffer.bytes.on_gpu() || can_be_mapped()))
    }

    /// What the endpoint has copied through its own slots, for lack of a direct path.
    pub fn bytes_staged(&self) -> u64 {
        self.connections.used().map(|peer| peer.counters().bytes_staged).sum()
    }

    /// The most bytes of such a buffer that reach another host sooner in frames, which go in small pieces, than by a
    /// read.
    pub fn max_in_frames(&self, buffer: &Buffer) -> usize {
        let is_cached = |span: &Span| self.cache.contains_key(&(Arc::as_ptr(&span.storage) as usize));
        match self.network {
            _ if cacheable(buffer).is_some_and(is_cached) => 12 << 10,
            // It mostly means TCP, where each piece is a system call. A registration that is kept pays soonest.
            Some(Transport::Libfabric) => cacheable(buffer).map_or(48 << 10, |_| 24 << 10),
            _ => usize::MAX,
        }
    }

    /// For memory that will be sent many times.
    pub fn register_ahead(&mut self, buffer: &Buffer) {
        cacheable(buffer).and_then(|span| or_log(self.cached(span)));
    }

    pub fn has_cached(&self) -> bool {
        !self.cache.is_empty()
    }

    /// Lets go of storage that has no other owner left, or has long been unused.
    pub fn trim(&mut self) {
        let (now, keeps_spares) = (Instant::now(), !SpareKeeper::is_memory_short());
        self.cache.retain(|_, cached| {
            let is_wanted = cached.has_owner() || cached.is_recycled && keeps_spares;
            cached.is_in_use() || is_wanted && now - cached.used < CACHE_TIME
        });
    }

    /// Keeps `storage`, if it is registered, for [`OneSided::take_spare`].
    pub fn recycle(&mut self, storage: &Arc<Storage>) {
        self.cache.entry(Arc::as_ptr(storage) as usize).and_modify(|cached| cached.is_recycled = true);
    }

    /// Registered storage that its owners have let go of.
    pub fn take_spare(&mut self, device: &Device, len: usize) -> Option<Arc<Storage>> {
        let cached = self.cache.values_mut().find(|cached| {
            let fits = cached.storage.len() == len && std::ptr::eq(cached.storage.device(), device);
            cached.is_recycled && fits && !cached.has_owner() && !cached.is_in_use()
        })?;
        cached.is_recycled = false;
        Some(Arc::clone(&cached.storage))
    }

    /// Starts to end the peers' cached mappings of `buffer`, under which no pages can be taken back.
    pub fn unpublish(&mut self, buffer: &Buffer) {
        let cached =
            cacheable(buffer).and_then(|span| self.cache.get(&(Arc::as_ptr(&span.storage) as usize)));
        if let Some(published) = cached.and_then(|cached| cached.published.as_ref()) {
            // It goes on after this look.
            let _ = published.revoke(&Deadline::after(Duration::ZERO));
        }
    }

    fn register(&mut self, span: Span, is_writable: bool) -> Result<Arc<Memory>> {
        self.registrations += 1;
        Memory::new(&self.connections.endpoint, span, is_writable, false)
    }

    /// For one operation.
    fn register_once(&mut self, buffer: &Buffer, access: Access) -> Result<Arc<Memory>> {
        let (bytes, on_gpu) = (buffer.bytes, buffer.bytes.on_gpu());
        let (device, kind) = if on_gpu {
            (self.device, device::MemoryKind::Device)
        } else {
            (Device::cpu(), device::MemoryKind::Host)
        };
        // SAFETY: the buffer is valid until its operation ends, which closes the registration.
        let borrow =
            || Span::whole(unsafe { Storage::borrowed(device, kind, bytes.address(), bytes.len(), None) });
        let view = |span: &Span| Span { storage: span.storage.view(), bytes: span.bytes.clone() };
        self.register(cacheable(buffer).map_or_else(borrow, view), access == Access::Write)
    }

    fn cached(&mut self, span: &Span) -> Result<&mut Cached> {
        let (key, used) = (Arc::as_ptr(&span.storage) as usize, Instant::now());
        if !self.cache.contains_key(&key) {
            self.keeper.get_or_insert_with(SpareKeeper::new);
            self.trim();
            let oldest = self.cache.iter().min_by_key(|(_, cached)| cached.used).map(|(&key, _)| key);
            oldest.filter(|_| self.cache.len() >= MAX_CACHED).map(|oldest| self.cache.remove(&oldest));
            let memory = self.register(Span::whole(span.storage.view()), true)?;
            self.cache.insert(
                key,
                Cached {
                    memory,
                    published: None,
                    storage: Arc::clone(&span.storage),
                    used,
                    is_recycled: false,
                },
            );
        }
        let cached = self.cache.get_mut(&key).expect("it is there now");
        cached.used = used;
        Ok(cached)
    }

    /// Lets peers read `buffer` for one message, or with `Access::Write` read and write it as a window.
    pub fn expose(&mut self, buffer: &Buffer, access: Access) -> Option<Exposure> {
        self.last_key += 2;
        let publish = |memory: &Arc<Memory>, key: u64| {
            let rights = Rights { read: true, write: access == Access::Write };
            let publication = memory.publish(&key.to_string(), 0..memory.span().len(), rights)?;
            Ok(Arc::new(PublishedBuffer { key, publication, is_revoked: false.into() }))
        };
        let Some(span) = cacheable(buffer).filter(|_| access == Access::Read) else {
            let memory = or_log(self.register_once(buffer, access))?;
            let published = or_log(publish(&memory, self.last_key + u64::from(access == Access::Read)))?;
            return Some(Exposure {
                key: published.key,
                offset: 0,
                published,
                own_memory: Some(memory),
                is_finished: false,
            });
        };
        let key = self.last_key;
        let cached = or_log(self.cached(span))?;
        let published =
            match cached.published.take().filter(|published| !published.is_revoked.load(Ordering::Relaxed)) {
                Some(published) => published,
                None => or_log(publish(&cached.memory, key))?,
            };
        cached.published = Some(Arc::clone(&published));
        Some(Exposure {
            key: published.key,
            offset: span.bytes.start as u64,
            published,
            own_memory: None,
            is_finished: false,
        })
    }

    /// Starts a read or a write, from `offset` on, of what `peer` has exposed under `key`.
    pub fn start(
        &mut self,
        (peer, is_neighbour): (usize, bool),
        [key, offset]: [u64; 2],
        buffer: &Buffer,
        direction: Direction,
        is_duplex: bool,
    ) -> Option<RemoteAccess> {
        let (memory, local_offset, is_cached) = match cacheable(buffer) {
            Some(span) => (Arc::clone(&or_log(self.cached(span))?.memory), span.bytes.start, true),
            None => {
                let access = if direction == Direction::Read { Access::Write } else { Access::Read };
                (or_log(self.register_once(buffer, access))?, 0, false)
            }
        };
        let remote = match self.remotes.remove(&(peer, key)) {
            Some(remote) => remote,
            None => or_log(self.connections.peer(peer).and_then(|peer| peer.open(&key.to_string())))?,
        };
        let request = TransferRequest {
            local_offset,
            remote_offset: offset as usize,
            // It makes the bytes visible to the peer's kernels.
            notification: (direction == Direction::Write && !is_neighbour).then_some(&[]),
            direction,
            pieces: Pieces::contiguous(buffer.bytes.len()),
            after: Vec::new(),
            is_duplex,
        };
        let transfer = or_log(memory.post(&remote, request))?;
        if is_lasting(key) {
            self.keep(peer, key, remote);
        }
        Some(RemoteAccess { transfer, own_memory: (!is_cached).then_some(memory) })
    }

    fn keep(&mut self, peer: usize, key: u64, remote: Remote) {
        if self.remotes.len() > 2 * self.swept_remotes {
            self.remotes.retain(|_, remote| remote.result().is_none_or(|result| result.is_ok()));
            self.swept_remotes = self.remotes.len();
        }
        self.remotes.insert((peer, key), remote);
    }
}

/// The buffer's place in storage that only the library frees.
fn cacheable(buffer: &Buffer) -> Option<&Span> {
    buffer.span.as_ref().filter(|span| !span.storage.is_borrowed() && !span.storage.is_gated())
}
