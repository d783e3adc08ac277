//! All arenas: a static one that everybody shares, those that are held for someone, and those that blocks pin.
//!
//! `malloc` and `free` take the lock, so nothing is allocated or dropped under it.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::arena::Arena;
use crate::os::pages;

pub const SHARED_BYTES: usize = 16 << 20;

/// For whom an arena is held.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Holder {
    /// The call that this thread is in.
    Call(libc::pthread_t),
    List(usize),
}

struct Entry {
    arena: Arena,
    holder: Option<Holder>,
    next: Option<Box<Entry>>,
}

struct Arenas {
    shared: Arena,
    others: Option<Box<Entry>>,
}

static mut SHARED: [u8; SHARED_BYTES] = [0; _];
static ARENAS: Mutex<Arenas> = Mutex::new(Arenas {
    // SAFETY: only this arena uses the static's bytes.
    shared: unsafe { Arena::over_static((&raw mut SHARED).cast(), SHARED_BYTES) },
    others: None,
});

/// Around the other arenas that have blocks. They only widen while any has, so a reader need not see both at once.
static LOWEST: AtomicUsize = AtomicUsize::new(usize::MAX);
static HIGHEST: AtomicUsize = AtomicUsize::new(0);

/// In a child whose parent had the lock at the fork. The arenas may be half changed, so they are left alone.
static IS_OFF_LIMITS: AtomicBool = AtomicBool::new(false);

fn lock() -> Option<MutexGuard<'static, Arenas>> {
    (!IS_OFF_LIMITS.load(Relaxed)).then(|| ARENAS.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Call it first in a forked child. Holding the lock across the fork could deadlock with the program's handlers.
pub fn inherit() {
    IS_OFF_LIMITS.store(ARENAS.try_lock().is_err(), Relaxed);
}

impl Arenas {
    fn find_map<T>(
        &mut self,
        mut visit: impl FnMut(&mut Arena, &mut Option<Holder>) -> Option<T>,
    ) -> Option<T> {
        let mut rest = &mut self.others;
        while let Some(Entry { arena, holder, next }) = rest.as_deref_mut() {
            if let Some(found) = visit(arena, holder) {
                return Some(found);
            }
            rest = next;
        }
        None
    }

    fn with_arena_of<T>(&mut self, block: *mut c_void, mut visit: impl FnMut(&mut Arena) -> T) -> Option<T> {
        let mut visit = |arena: &mut Arena| arena.addresses().contains(&block.addr()).then(|| visit(arena));
        visit(&mut self.shared).or_else(|| self.find_map(|arena, _| visit(arena)))
    }

    fn allocate_from(
        &mut self,
        size: usize,
        alignment: usize,
        is_wanted: impl Fn(Option<Holder>) -> bool,
    ) -> Option<NonNull<u8>> {
        self.find_map(|arena, holder| {
            let block = is_wanted(*holder).then(|| arena.allocate(size, alignment))??;
            LOWEST.fetch_min(arena.addresses().start, Relaxed);
            HIGHEST.fetch_max(arena.addresses().end, Relaxed);
            Some(block)
        })
    }

    /// An entry that is neither held nor pinned, to be dropped once the lock is free.
    fn unlink_unused(&mut self) -> Option<Box<Entry>> {
        if self.find_map(|arena, _| (!arena.is_empty()).then_some(())).is_none() {
            LOWEST.store(usize::MAX, Relaxed);
            HIGHEST.store(0, Relaxed);
        }
        let mut rest = &mut self.others;
        while rest.as_ref().is_some_and(|entry| entry.holder.is_some() || !entry.arena.is_empty()) {
            rest = &mut rest.as_mut()?.next;
        }
        let mut unused = rest.take()?;
        *rest = unused.next.take();
        Some(unused)
    }

    fn release(&mut self, of: Holder) -> Option<Box<Entry>> {
        self.find_map(|arena, holder| holder.take_if(|holder| *holder == of).map(|_| arena.trim()))?;
        self.unlink_unused()
    }
}

pub fn shared_free_bytes() -> usize {
    lock().map_or(0, |arenas| arenas.shared.free_bytes())
}

/// Holds an empty arena of at least `bytes` for `holder`. If there is no room for one, it keeps the one that it has.
pub fn hold(holder: Holder, bytes: usize) -> bool {
    let Some(len) = bytes.checked_next_multiple_of(pages::size()) else { return false };
    let grow = |arena: &mut Arena, own: &mut _| (*own == Some(holder)).then(|| arena.grow(len));
    if lock().and_then(|mut arenas| arenas.find_map(grow)) == Some(true) {
        return true;
    }
    let Some(arena) = Arena::new(len) else { return false };
    let mut entry = Box::new(Entry { arena, holder: Some(holder), next: None });
    let Some(mut arenas) = lock() else { return false };
    let unused = arenas.release(holder);
    entry.next = arenas.others.take();
    arenas.others = Some(entry);
    drop((arenas, unused));
    true
}

pub fn release(holder: Holder) {
    let unused = lock().and_then(|mut arenas| arenas.release(holder));
    drop(unused);
}

/// What is held for other calls comes last, since they count on it.
pub fn allocate(caller: Holder, size: usize, alignment: usize) -> Option<NonNull<u8>> {
    let mut arenas = lock()?;
    (arenas.allocate_from(size, alignment, |holder| holder == Some(caller)))
        .or_else(|| arenas.shared.allocate(size, alignment))
        .or_else(|| arenas.allocate_from(size, alignment, |holder| !matches!(holder, Some(Holder::Call(_)))))
        .or_else(|| arenas.allocate_from(size, alignment, |_| true))
}

/// False for nearly all of the system's blocks, and for none of the arenas'.
#[inline(always)]
pub fn may_hold(block: *mut c_void) -> bool {
    block.addr().wrapping_sub((&raw const SHARED).addr()) < SHARED_BYTES
        || block.addr() < HIGHEST.load(Relaxed) && block.addr() >= LOWEST.load(Relaxed)
}

/// # Safety
/// `block` is live, and an arena's or the system's.
#[inline]
pub unsafe fn size_of_block(block: *mut c_void) -> Option<usize> {
    // SAFETY: a live block inside an arena is that arena's.
    let size = |_: &mut Arena| unsafe { Arena::size_of_block(block.cast()) };
    if may_hold(block) { lock()?.with_arena_of(block, size) } else { None }
}

/// Returns false if it is not an arena's.
///
/// # Safety
/// `block` is an arena's or the system's, and nothing uses it any more.
pub unsafe fn free(block: *mut c_void) -> bool {
    let Some(mut arenas) = lock() else { return true };
    // SAFETY: a live block inside an arena is that arena's.
    let is_ours = arenas.with_arena_of(block, |arena| unsafe { arena.free(block.cast()) }).is_some();
    let unused = is_ours.then(|| arenas.unlink_unused());
    drop((arenas, unused));
    is_ours
}
