//! Memory that is set aside, because Rust aborts the process when an allocation fails.
//!
//! When `malloc` fails, the calls under way go on in arenas that only this library can allocate from, and further
//! work is refused until the heap has room again. Work that needs more than a share of the static arena first holds
//! one of its own. An arena costs only address space until it is used.

mod arena;
mod arenas;
mod malloc;
mod spare;

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

pub use arenas::inherit;
use arenas::{Holder, SHARED_BYTES};
pub use spare::keep_from_now_on as keep_spare_for_driver;

use super::pages;
use crate::error::{Result, ensure};

/// Any number of calls count on this much of the shared arena.
pub const SMALL_BYTES: usize = 128 << 10;
/// So many calls at a time count on so much of it, which spares them two system calls.
const SHARES: usize = 4;
const SHARE_BYTES: usize = 1 << 20;
/// `malloc` serves this much without a system call.
const DRIVER_CALL_BYTES: usize = 60 << 10;

const REMEDY: &str = "destroy something, or raise `ulimit -v` or vm.max_map_count";

/// Whether an allocation has failed since the heap was last found to have room.
static MAY_BE_FULL: AtomicBool = AtomicBool::new(false);
/// How many threads are in a call that has asked for more than [`SMALL_BYTES`].
static LARGE_CALLS: AtomicUsize = AtomicUsize::new(0);
/// What the next doubling of the longest list in [`allow_for_list`] takes.
static LIST_BYTES: AtomicUsize = AtomicUsize::new(0);
/// Holds that, and makes up for what blocks that live long have taken of the shared arena.
const STANDING: Holder = Holder::List(0);

thread_local! {
    /// The most that the thread's call has asked for, if it is a large one.
    static ASKED: Cell<Option<usize>> = const { Cell::new(None) };
    static CAN_FAIL: Cell<bool> = const { Cell::new(false) };
}

fn this_call() -> Holder {
    // SAFETY: it has no preconditions.
    Holder::Call(unsafe { libc::pthread_self() })
}

/// After the system's allocator has failed.
#[cold]
fn allocate(size: usize, alignment: usize) -> *mut c_void {
    if CAN_FAIL.get() {
        return std::ptr::null_mut();
    }
    MAY_BE_FULL.store(true, Relaxed);
    arenas::allocate(this_call(), size, alignment).map_or(std::ptr::null_mut(), |block| block.as_ptr().cast())
}

/// Runs an allocation whose failure is handled, and which therefore leaves the reserve to those whose is not.
pub fn without<T>(allocate: impl FnOnce() -> T) -> T {
    CAN_FAIL.set(true);
    let result = allocate();
    CAN_FAIL.set(false);
    result
}

/// Runs `call`, which does not unwind, and then lets go of what it has held. A call within another leaves that to it.
#[inline(always)]
pub fn during<T>(call: impl FnOnce() -> T) -> T {
    let is_within_large = LARGE_CALLS.load(Relaxed) > 0 && is_in_large_call();
    let result = call();
    if LARGE_CALLS.load(Relaxed) > 0 && !is_within_large {
        end_large_call();
    }
    result
}

/// Out of line, or the compiler would look the thread-local up in every call.
#[cold]
#[inline(never)]
fn is_in_large_call() -> bool {
    ASKED.get().is_some()
}

#[cold]
#[inline(never)]
fn end_large_call() {
    if ASKED.take().is_some() {
        LARGE_CALLS.fetch_sub(1, Relaxed);
        arenas::release(this_call());
    }
}

/// Fails if the heap is full. Otherwise the call can allocate `bytes` whatever other threads take meanwhile.
/// `make_room` frees what is only cached.
#[inline]
pub fn check_room(bytes: usize, make_room: fn()) -> Result<()> {
    if bytes <= SMALL_BYTES && !MAY_BE_FULL.load(Relaxed) { Ok(()) } else { hold_for_call(bytes, make_room) }
}

fn succeeds(attempt: impl Fn() -> bool, make_room: fn()) -> bool {
    attempt() || {
        make_room();
        attempt()
    }
}

fn require(bytes: usize, attempt: impl Fn() -> bool, make_room: fn()) -> Result<()> {
    let fits = succeeds(attempt, make_room);
    ensure!(fits, OutOfMemory, "the heap has no room for the {bytes} bytes that this may take; {REMEDY}");
    Ok(())
}

#[cold]
fn hold_for_call(bytes: usize, make_room: fn()) -> Result<()> {
    if MAY_BE_FULL.load(Relaxed) {
        ensure!(
            succeeds(|| spare::refill() && has_room(SHARE_BYTES) && hold_standing(), make_room),
            OutOfMemory,
            "the heap is full; {REMEDY}"
        );
        MAY_BE_FULL.store(false, Relaxed);
    }
    let asked = ASKED.get();
    if bytes <= SMALL_BYTES && asked.is_none() {
        return Ok(());
    }
    if asked.is_none() {
        LARGE_CALLS.fetch_add(1, Relaxed);
        ASKED.set(Some(SMALL_BYTES));
    }
    let most = bytes.max(asked.unwrap_or(0));
    if most > SHARE_BYTES || LARGE_CALLS.load(Relaxed) > SHARES {
        // A step's needs come on top of what the steps around it have yet to allocate.
        let needed = most.saturating_mul(2);
        require(needed, || arenas::hold(this_call(), needed), make_room)?;
    }
    ASKED.set(Some(most));
    Ok(())
}

/// Fails unless `bytes` of address space are free at this moment. It is for other libraries, which cannot use
/// the reserve.
pub fn check_free(bytes: usize, make_room: fn()) -> Result<()> {
    require(bytes, || pages::are_free(bytes), make_room)
}

/// Before a call of the CUDA driver, cuBLAS or cuDNN that allocates little. It is quick unless the heap is full, and
/// says whether there is room now.
#[inline]
pub fn make_room_for_driver() -> bool {
    has_room(DRIVER_CALL_BYTES) || {
        MAY_BE_FULL.store(true, Relaxed);
        spare::give_up_a_piece();
        has_room(DRIVER_CALL_BYTES)
    }
}

/// [`make_room_for_driver`] for a call that can still be refused.
#[inline]
pub fn require_room_for_driver() -> Result<()> {
    ensure!(make_room_for_driver(), OutOfMemory, "the heap is full; {REMEDY}");
    Ok(())
}

fn has_room(bytes: usize) -> bool {
    // SAFETY: the block is freed at once. In sight of that, the compiler would assume that `malloc` succeeds.
    unsafe {
        let block = std::hint::black_box(malloc::system::malloc(bytes));
        malloc::system::free(block);
        !block.is_null()
    }
}

fn hold_standing() -> bool {
    let shortfall = (SHARED_BYTES * 3 / 4).saturating_sub(arenas::shared_free_bytes());
    match LIST_BYTES.load(Relaxed) + shortfall {
        0 => {
            arenas::release(STANDING);
            true
        }
        bytes => arenas::hold(STANDING, bytes),
    }
}

/// For a list that grows where nothing may fail, and now takes `bytes`. The reserve will cover its next doubling.
#[inline]
pub fn allow_for_list(bytes: usize) {
    if 2 * bytes > SHARE_BYTES && 3 * bytes > LIST_BYTES.load(Relaxed) {
        LIST_BYTES.fetch_max(3 * bytes, Relaxed);
        if !hold_standing() {
            MAY_BE_FULL.store(true, Relaxed);
        }
    }
}

/// A list has shrunk. Those that are still long say so again with their next entries.
pub fn forget_lists() {
    if LIST_BYTES.swap(0, Relaxed) > 0 {
        arenas::release(STANDING);
        // The next check holds what is still needed.
        MAY_BE_FULL.store(true, Relaxed);
    }
}

/// Room for lists that outlive the call, and grow in a later one or on another thread.
pub struct ListRoom {
    holder: Holder,
    bytes: AtomicUsize,
}

impl Default for ListRoom {
    fn default() -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(1);
        Self { holder: Holder::List(COUNT.fetch_add(1, Relaxed)), bytes: SHARE_BYTES.into() }
    }
}

impl ListRoom {
    #[inline]
    pub fn hold(&self, bytes: usize, make_room: fn()) -> Result<()> {
        if bytes > self.bytes.load(Relaxed) {
            let bytes = bytes.next_power_of_two();
            require(bytes, || arenas::hold(self.holder, bytes), make_room)?;
            self.bytes.fetch_max(bytes, Relaxed);
        }
        Ok(())
    }

    #[inline]
    pub fn release(&self) {
        if self.bytes.load(Relaxed) > SHARE_BYTES {
            self.bytes.store(SHARE_BYTES, Relaxed);
            arenas::release(self.holder);
        }
    }
}

impl Drop for ListRoom {
    fn drop(&mut self) {
        self.release();
    }
}
