//! What a forked child must not share with its parent. The library refuses every call there.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::descriptor::past_standard;

/// A shared mapping of a file that stays open.
pub struct Block {
    pub len: usize,
    pub file: RawFd,
    pub offset: u64,
}

struct Belongings {
    sockets: BTreeSet<RawFd>,
    /// By address.
    blocks: BTreeMap<usize, Block>,
}

impl Belongings {
    fn renounce(&self) {
        for &socket in &self.sockets {
            // SAFETY: the library refuses every call in the child, so its owner never runs.
            unsafe { libc::close(socket) };
        }
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_FIXED | libc::MAP_NORESERVE;
        for (&address, &Block { len, file, offset }) in &self.blocks {
            // SAFETY: it replaces a mapping of ours with a private one of the same bytes.
            unsafe { libc::mmap(address as *mut _, len, protection, flags, file, offset as i64) };
        }
    }
}

const NOTHING: Belongings = Belongings { sockets: BTreeSet::new(), blocks: BTreeMap::new() };

/// A fork waits for this lock.
fn belongings() -> MutexGuard<'static, Belongings> {
    static ALL: Mutex<Belongings> = Mutex::new(NOTHING);
    ALL.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Call it at load. Earlier handlers prepare last, so a fork takes the program's own locks before ours.
pub fn install_handlers() {
    thread_local!(static FORKING: Cell<Option<MutexGuard<'static, Belongings>>> = const { Cell::new(None) });
    extern "C" fn before() {
        let _ = FORKING.try_with(|held| held.set(Some(belongings())));
    }
    extern "C" fn in_parent() {
        let _ = FORKING.try_with(Cell::take);
    }
    extern "C" fn in_child() {
        if let Ok(Some(mut all)) = FORKING.try_with(Cell::take) {
            ManuallyDrop::new(std::mem::replace(&mut *all, NOTHING)).renounce();
        }
    }
    // SAFETY: the library is never unloaded.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
}

/// Keeps a child's writes to the block from its parent.
///
/// # Safety
/// The block is mapped at `address` until [`forget_block`].
pub unsafe fn shield_block(address: usize, block: Block) {
    belongings().blocks.insert(address, block);
}

pub fn forget_block(address: usize) {
    belongings().blocks.remove(&address);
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
        self.0 = None;
    }
}
