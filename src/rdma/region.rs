//! Registered memory.

use std::ops::Range;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::abi::*;
use super::provider::{self, Registration};
use super::{Buffer, Domain, Provider, RemoteRegion, Window};
use crate::device::cpu::Anchor;
use crate::device::cuda::Residence;
use crate::device::{Access, Device, MemoryKind, Span, Storage, Stream};
use crate::diagnostics::fault::{self, FaultSite};
use crate::error::{Result, bail, ensure, error};
use crate::os::mappings::{Mapping, Mappings};
use crate::sync::wait::Deadline;

pub(super) struct LiveRegion {
    pub inner: Box<dyn provider::Region>,
    /// Those that were bound to it.
    pub windows: Vec<Weak<Window>>,
    span: Span,
    user: User,
    _anchor: Option<Anchor>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum User {
    Program,
    /// The memory is that of a tensor or an exchange.
    Watched,
    /// Its peers keep mappings of their own.
    Group,
}

pub struct Region {
    open: Mutex<Option<LiveRegion>>,
    registration: Registration,
    address: usize,
    len: usize,
    pub(super) access: u32,
    pub(super) domain: Arc<Domain>,
}

fn check_request(domain: &Domain, len: usize, access: u32) -> Result<()> {
    const KNOWN: u32 = GPURDMA_ACCESS_ALL
        | GPURDMA_ACCESS_WINDOW_BIND
        | GPURDMA_ACCESS_ON_DEMAND
        | GPURDMA_ACCESS_FLUSH_GLOBAL
        | GPURDMA_ACCESS_FLUSH_PERSISTENT
        | GPURDMA_ACCESS_RELAXED_ORDERING;
    ensure!(access & !KNOWN == 0, InvalidArgument, "access has the unknown flags {:#x}", access & !KNOWN);
    let peers_write = access & (GPURDMA_ACCESS_REMOTE_WRITE | GPURDMA_ACCESS_REMOTE_ATOMIC) != 0;
    let we_write = access & GPURDMA_ACCESS_LOCAL_WRITE != 0;
    ensure!(we_write || !peers_write, InvalidArgument, "REMOTE_WRITE and REMOTE_ATOMIC need LOCAL_WRITE too");
    ensure!(len > 0, InvalidArgument, "a region cannot be empty");
    let most = domain.nic.info().max_region.min(1 << 52);
    ensure!(len as u64 <= most, Limit, "a region of {len} bytes is past the limit of {most}");
    Ok(())
}

/// A card would refuse such memory with a bare EFAULT or expose it to peers, and shm would crash on it.
fn check_mapped(bytes: Range<usize>, writable: bool) -> Result<()> {
    let mut reached = bytes.start;
    for Mapping { addresses, rights, .. } in Mappings::read()?.iter() {
        if addresses.contains(&reached) && rights.starts_with(b"r") {
            let is_fit = !writable || rights.starts_with(b"rw");
            ensure!(
                is_fit,
                InvalidArgument,
                "the memory at {reached:#x} is read-only, and the right to write it was asked for"
            );
            reached = addresses.end;
        }
        if reached >= bytes.end {
            return Ok(());
        }
    }
    bail!(
        InvalidArgument,
        "there is no host memory at {reached:#x}; for GPU memory, give a context of that GPU"
    )
}

/// The program may make a tensor over the same memory, or have one already.
fn disclosed(storage: Arc<Storage>) -> Span {
    storage.disclose();
    Span::whole(storage)
}

/// Refuses a tensor's or an exchange's memory that the program has imported from read-only pages.
pub fn check_pages_writable(span: &Span) -> Result<()> {
    let is_callers =
        span.storage.is_borrowed() && span.storage.memory() == MemoryKind::Host && span.len() > 0;
    if is_callers { check_mapped(span.address()..span.address() + span.len(), true) } else { Ok(()) }
}

/// Zeros that peers on this host can map: on the stream's GPU if it has one, and else on the host.
pub fn zeroed_span(stream: Option<&Arc<Stream>>, len: usize) -> Result<Span> {
    let Some(stream) = stream.filter(|stream| stream.device().gpu().is_some()) else {
        let storage = Storage::shareable(len)?;
        // SAFETY: the storage is new, idle and that long.
        unsafe { (storage.address() as *mut u8).write_bytes(0, len) };
        return Ok(disclosed(storage));
    };
    let storage = Storage::idle(stream.device(), len)?;
    stream.zero(&storage)?;
    storage.wait_for_streams(Access::Write, &stream.deadline())?;
    Ok(disclosed(storage))
}

/// The caller's memory, which may be on the GPU only if `device` is one.
///
/// Host memory must be mapped, and writable if `writes` says so. `None` leaves that unchecked.
///
/// # Safety
/// The memory stays valid while the result is in use.
pub unsafe fn borrowed_span(
    device: &'static Device,
    address: usize,
    len: usize,
    writes: Option<bool>,
) -> Result<Span> {
    let end = address.checked_add(len).filter(|_| address != 0 && len > 0);
    let end = end.ok_or_else(|| error!(InvalidArgument, "{len} bytes at {address:#x} are not memory"))?;
    let residence = |address| device.gpu().map(|gpu| gpu.residence(address)).transpose();
    let (device, memory) = if let first @ Some(Residence::Gpu(index)) = residence(address)? {
        ensure!(
            residence(end - 1)? == first,
            InvalidArgument,
            "{len} bytes at {address:#x} leave the GPU's memory"
        );
        (Device::cuda(index)?, MemoryKind::Device)
    } else {
        writes.map_or(Ok(()), |writes| check_mapped(address..end, writes))?;
        (Device::cpu(), MemoryKind::Host)
    };
    // SAFETY: the caller keeps the memory valid while the region or span is in use.
    Ok(disclosed(unsafe { Storage::borrowed(device, memory, address, len, None) }))
}

impl Region {
    /// For a group. Whoever posts requests sees to the span's gate and streams.
    pub fn new(domain: &Arc<Domain>, span: Span, access: u32) -> Result<Arc<Self>> {
        Self::register(domain, span, access, User::Group)
    }

    /// For the memory of a tensor or an exchange, with which each request is ordered.
    pub fn watched(domain: &Arc<Domain>, span: Span, access: u32) -> Result<Arc<Self>> {
        Self::register(domain, span, access, User::Watched)
    }

    /// [`Region::watched`], which refuses to make read-only memory writable.
    pub fn over_tensor(domain: &Arc<Domain>, span: Span, access: u32) -> Result<Arc<Self>> {
        // A gate that is closed to reads too will open again.
        if access & GPURDMA_ACCESS_LOCAL_WRITE != 0 && span.storage.check_gate(Access::Read).is_ok() {
            span.storage.check_gate(Access::Write).and_then(|()| check_pages_writable(&span))?;
        }
        Self::watched(domain, span, access)
    }

    fn register(domain: &Arc<Domain>, span: Span, access: u32, user: User) -> Result<Arc<Self>> {
        let (address, len) = (span.address(), span.len());
        check_request(domain, len, access)?;
        fault::check(FaultSite::Registration)?;
        let is_anchored = user == User::Group || domain.nic.provider() == Provider::Verbs;
        let _anchor = is_anchored.then(|| Anchor::new(address..address + len)).flatten();
        let inner = domain.inner.register(&span, access)?;
        let registration = inner.registration();
        if user == User::Watched {
            domain.watched.insert(registration.local_key, span.clone(), false);
        }
        let plain = (user == User::Program).then(|| span.clone());
        let open = Mutex::new(Some(LiveRegion { inner, windows: Vec::new(), span, user, _anchor }));
        let region = Arc::new(Self { open, registration, address, len, access, domain: Arc::clone(domain) });
        if let Some(span) = plain {
            let weak = Arc::downgrade(&region);
            span.storage.call_on_share(move || weak.upgrade().iter().for_each(|region| region.watch()));
            if !span.shared_aliases().is_empty() {
                region.watch();
            }
        }
        Ok(region)
    }

    /// For a region that was registered by its address, once a tensor lies over that memory.
    fn watch(&self) {
        if let Some(open) = &*self.open.lock() {
            self.domain.watched.insert(self.registration.local_key, open.span.clone(), true);
        }
    }

    /// Over a [`zeroed_span`].
    pub fn allocate(
        domain: &Arc<Domain>,
        stream: Option<&Arc<Stream>>,
        len: usize,
        access: u32,
    ) -> Result<Arc<Self>> {
        check_request(domain, len, access)?;
        Self::register(domain, zeroed_span(stream, len)?, access, User::Program)
    }

    /// Over a [`borrowed_span`].
    ///
    /// # Safety
    /// The memory stays valid until the region is closed.
    pub unsafe fn borrow(
        domain: &Arc<Domain>,
        device: &'static Device,
        address: usize,
        len: usize,
        access: u32,
    ) -> Result<Arc<Self>> {
        check_request(domain, len, access)?;
        let is_mapped = access & GPURDMA_ACCESS_ON_DEMAND == 0;
        let writes = is_mapped.then_some(access & GPURDMA_ACCESS_LOCAL_WRITE != 0);
        // SAFETY: the caller keeps the memory valid while the region or span is in use.
        Self::register(domain, unsafe { borrowed_span(device, address, len, writes) }?, access, User::Program)
    }

    pub(super) fn with_open<T>(&self, work: impl FnOnce(&mut LiveRegion) -> Result<T>) -> Result<T> {
        work(
            self.open
                .lock()
                .as_mut()
                .ok_or_else(|| error!(InvalidHandle, "the region has been destroyed"))?,
        )
    }

    pub fn info(&self) -> Result<gpurdma_region_info> {
        let Registration { local_key, remote_key, path } = self.registration;
        let (address, length, raw) =
            (self.address as _, self.len as u64, self.with_open(|open| Ok(open.inner.raw()))?);
        Ok(gpurdma_region_info {
            struct_size: 0,
            address,
            length,
            local_key,
            remote_key,
            access: self.access,
            path,
            raw,
        })
    }

    pub fn remote(&self) -> RemoteRegion {
        let (address, length) = (self.address as u64, self.len as u64);
        RemoteRegion { address, length, key: self.registration.remote_key, reserved: 0 }
    }

    /// `bytes` lie in the region, and are fewer than 4 GiB.
    #[inline]
    pub fn buffer(&self, bytes: Range<usize>) -> Buffer {
        let (address, length) = ((self.address + bytes.start) as u64, bytes.len() as u32);
        Buffer { address, length, key: self.registration.local_key }
    }

    pub(super) fn check_range(&self, offset: usize, len: usize) -> Result<()> {
        let fits = offset.checked_add(len).is_some_and(|end| end <= self.len);
        ensure!(
            fits,
            InvalidArgument,
            "{len} bytes at offset {offset} do not fit the region of {} bytes",
            self.len
        );
        Ok(())
    }

    pub fn checked_buffer(&self, offset: usize, len: usize) -> Result<Buffer> {
        self.check_range(offset, len)?;
        let most = self.domain.nic.info().max_message.min(u32::MAX.into());
        ensure!(
            len as u64 <= most,
            Limit,
            "a message holds at most {most} bytes, not {len}; send it in parts"
        );
        Ok(self.buffer(offset..offset + len))
    }

    /// Readies it for a peer's one-sided `access`.
    pub fn begin(&self, access: Access, deadline: &Deadline) -> Result<()> {
        self.with_open(|open| Ok(open.span.clone()))?.begin_on_host(access, deadline)
    }

    pub fn flush(&self) -> Result<()> {
        self.with_open(|open| open.inner.flush())
    }

    pub fn timeout(&self) -> std::time::Duration {
        self.domain.nic.timeout()
    }

    /// Ends all access, also through windows.
    pub fn close(&self) -> Result<()> {
        let Some(LiveRegion { inner, windows, span, user, _anchor }) = self.open.lock().take() else {
            return Ok(());
        };
        windows
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|window| window.release(self.registration.local_key));
        if user != User::Group {
            self.domain.watched.remove(self.registration.local_key);
        }
        // A leak is better than memory that a peer can still write after it is used again.
        inner.deregister().inspect_err(|_| std::mem::forget(span))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if let Err(cause) = self.close() {
            log::error!("{cause}");
        }
    }
}
