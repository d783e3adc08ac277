//! What a forked child must not share with its parent. The library refuses every call there.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::{Deref, Range};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::os::descriptor::past_standard;
use crate::os::{pages, reserve};
use crate::sync::wait;

/// Where the bytes are read from that a child gets in place of a shared mapping.
#[derive(Clone, Copy)]
pub enum CopySource {
    /// The mapping itself, unless it cannot be read at the time.
    Memory,
    /// The file behind it, whose holes then cost nothing.
    File { file: &'static File, offset: usize },
}

/// Private memory with the bytes that some pages had before the fork.
struct Snapshot {
    of: Range<usize>,
    copy: Option<usize>,
}

impl Snapshot {
    fn take(of: Range<usize>, source: CopySource) -> Self {
        let copy = pages::map_private(of.len()).ok();
        if let Some(copy) = copy {
            // SAFETY: the mapping is new, and that long. Huge pages make both the copy and the fork quicker.
            let bytes = unsafe {
                libc::madvise(copy as *mut _, of.len(), libc::MADV_HUGEPAGE);
                std::slice::from_raw_parts_mut(copy as *mut u8, of.len())
            };
            match source {
                CopySource::File { file, offset } if read_sparsely(file, offset, bytes).is_ok() => {}
                // SAFETY: the pages stay mapped while they are listed.
                _ => unsafe { bytes.as_mut_ptr().copy_from_nonoverlapping(of.start as _, of.len()) },
            }
        }
        Self { of, copy }
    }

    /// With no copy the pages become inaccessible: a child that only execs is unharmed, and none gets wrong bytes.
    fn put_in_place(&self) {
        let (address, len) = (self.of.start as *mut libc::c_void, self.of.len());
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        // SAFETY: both calls affect only pages of ours, and the library refuses every call in the child.
        unsafe {
            if self.copy.is_none_or(|copy| libc::mremap(copy as _, len, len, flags, address) != address) {
                libc::mprotect(address, len, libc::PROT_NONE);
            }
        }
    }
}

/// Fills zeroed `bytes` from `offset` on.
fn read_sparsely(file: &File, offset: usize, bytes: &mut [u8]) -> io::Result<()> {
    let len = bytes.len();
    let seek = |from: usize, what| {
        // SAFETY: the descriptor is open, and nothing depends on its position.
        match usize::try_from(unsafe { libc::lseek(file.as_raw_fd(), (offset + from) as i64, what) }) {
            Ok(found) => Ok((found - offset).min(len)),
            Err(_) => match io::Error::last_os_error() {
                past_the_data if past_the_data.raw_os_error() == Some(libc::ENXIO) => Ok(len),
                cause => Err(cause),
            },
        }
    };
    let mut start = seek(0, libc::SEEK_DATA)?;
    while start < len {
        let end = seek(start, libc::SEEK_HOLE)?;
        file.read_exact_at(&mut bytes[start..end], (offset + start) as u64)?;
        start = seek(end, libc::SEEK_DATA)?;
    }
    Ok(())
}

struct Belongings {
    sockets: BTreeSet<RawFd>,
    /// Lengths and sources, by address.
    mappings: BTreeMap<usize, (usize, CopySource)>,
}

impl Belongings {
    fn take_snapshots(&self) -> Vec<Snapshot> {
        let mut runs: Vec<(Range<usize>, CopySource)> = Vec::new();
        for (&address, &(len, source)) in &self.mappings {
            let pages = pages::around(&(address..address + len));
            match (source, runs.last_mut()) {
                (CopySource::Memory, _)
                    if ![address, address + len - 1].into_iter().all(pages::is_readable) => {}
                (CopySource::Memory, Some((run, CopySource::Memory))) if pages.start <= run.end => {
                    run.end = pages.end
                }
                _ => runs.push((pages, source)),
            }
        }
        runs.into_iter().map(|(pages, source)| Snapshot::take(pages, source)).collect()
    }
}

const NOTHING: Belongings = Belongings { sockets: BTreeSet::new(), mappings: BTreeMap::new() };

/// A fork waits for this lock.
fn belongings() -> MutexGuard<'static, Belongings> {
    static ALL: Mutex<Belongings> = Mutex::new(NOTHING);
    ALL.lock().unwrap_or_else(PoisonError::into_inner)
}

/// With no destructor, the thread-local works while its thread exits too.
type Forking = ManuallyDrop<Option<(MutexGuard<'static, Belongings>, Vec<Snapshot>)>>;
thread_local!(static FORKING: Cell<Forking> = const { Cell::new(ManuallyDrop::new(None)) });

pub fn prepare() {
    let all = belongings();
    let snapshots = all.take_snapshots();
    FORKING.set(ManuallyDrop::new(Some((all, snapshots))));
}

pub fn finish_in_parent() {
    let Some((all, snapshots)) = FORKING.take().take() else { return };
    drop(all);
    for Snapshot { of, copy } in snapshots {
        // SAFETY: only the child uses the copies.
        copy.into_iter().for_each(|copy| unsafe { pages::unmap(copy, of.len()) });
    }
}

pub fn finish_in_child() {
    reserve::inherit();
    let Some((mut all, snapshots)) = FORKING.take().take() else { return };
    for socket in std::mem::replace(&mut *all, NOTHING).sockets {
        // SAFETY: the library refuses every call in the child, so its owner never runs.
        unsafe { libc::close(socket) };
    }
    snapshots.iter().for_each(Snapshot::put_in_place);
}

/// Gives a child its own copy of memory that the kernel would share with it, or leave out.
///
/// # Safety
/// The bytes are not empty, and nothing else is mapped in their place until [`forget`].
pub unsafe fn preserve(address: usize, len: usize, source: CopySource) {
    belongings().mappings.insert(address, (len, source));
}

pub fn forget(address: usize) {
    belongings().mappings.remove(&address);
}

/// A socket that a child closes. Otherwise it would hide its parent's death from the peers.
pub struct Uninherited<S: AsRawFd>(Option<S>);

impl<S: AsRawFd + From<OwnedFd> + Into<OwnedFd>> Uninherited<S> {
    /// No fork comes between `open` and the entry in the list, so `open` must not block.
    pub fn made_by(open: impl FnOnce() -> io::Result<S>) -> io::Result<Self> {
        let mut all = belongings();
        let socket = S::from(past_standard(open()?.into())?);
        all.sockets.insert(socket.as_raw_fd());
        Ok(Self(Some(socket)))
    }

    pub fn new(socket: S) -> io::Result<Self> {
        Self::made_by(|| Ok(socket))
    }
}

impl<S: AsRawFd> Deref for Uninherited<S> {
    type Target = S;

    fn deref(&self) -> &S {
        self.0.as_ref().expect("it is open until it is dropped")
    }
}

impl<S: AsRawFd> Drop for Uninherited<S> {
    fn drop(&mut self) {
        let mut all = belongings();
        all.sockets.remove(&self.as_raw_fd());
        wait::uncancelled(|| self.0 = None);
    }
}
