//! How an allocation that fails gets back storage that another thread keeps only in case it is needed again.
//!
//! The allocating thread may hold any lock, so it frees nothing itself. It says that memory is short, and waits.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use crate::error::{Error, Result, Status};
use crate::sync::wait::{self, Deadline};

static KEEPERS: AtomicUsize = AtomicUsize::new(0);
static WAITING: AtomicUsize = AtomicUsize::new(0);

/// Its owner keeps spare storage, and asks [`SpareKeeper::is_memory_short`] every few milliseconds while it has some.
pub struct SpareKeeper(());

impl SpareKeeper {
    pub fn new() -> Self {
        KEEPERS.fetch_add(1, Relaxed);
        Self(())
    }

    pub fn is_memory_short() -> bool {
        WAITING.load(Relaxed) > 0
    }
}

impl Drop for SpareKeeper {
    fn drop(&mut self) {
        KEEPERS.fetch_sub(1, Relaxed);
    }
}

/// After `allocate` has failed, tries it again for a while if memory is out and someone may have some to spare.
#[cold]
#[inline(never)]
pub(super) fn retry_with_spare_memory<T>(failure: Error, allocate: impl Fn() -> Result<T>) -> Result<T> {
    /// Storage that peers could reach is freed only once they have answered.
    const PATIENCE: Duration = Duration::from_millis(250);
    const PAUSE: Duration = Duration::from_millis(2);
    let is_out = |outcome: &Result<T>| outcome.as_ref().is_err_and(|it| it.status() == Status::OutOfMemory);
    let mut outcome = Err(failure);
    if is_out(&outcome) && KEEPERS.load(Relaxed) > 0 {
        let deadline = Deadline::after(PATIENCE);
        WAITING.fetch_add(1, Relaxed);
        while is_out(&outcome) && !deadline.remaining().is_zero() {
            wait::sleep(PAUSE);
            outcome = allocate();
        }
        WAITING.fetch_sub(1, Relaxed);
    }
    outcome
}
