//! Lets one thread use an object without counting that use, which would take two locked instructions.
//!
//! That thread only sets a flag. Whoever retires the object pays for both sides' fences, with `membarrier`.

use std::sync::LazyLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, compiler_fence};

use libc::{
    MEMBARRIER_CMD_PRIVATE_EXPEDITED, MEMBARRIER_CMD_QUERY, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED,
};

fn membarrier(command: libc::c_int) -> Option<libc::c_long> {
    // SAFETY: it takes no memory.
    Some(unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) }).filter(|&answer| answer >= 0)
}

static HAS_MEMBARRIER: LazyLock<bool> = LazyLock::new(|| {
    let needed = libc::c_long::from(MEMBARRIER_CMD_PRIVATE_EXPEDITED);
    membarrier(MEMBARRIER_CMD_QUERY).is_some_and(|commands| commands & needed != 0)
});

fn fence_all_threads() -> bool {
    [MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, MEMBARRIER_CMD_PRIVATE_EXPEDITED]
        .into_iter()
        .all(|command| membarrier(command).is_some())
}

#[inline(always)]
fn this_thread() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

#[derive(Default)]
pub struct Bias {
    /// 0 until it is claimed. It never changes after that, so only one thread ever writes `is_inside`.
    thread: AtomicUsize,
    is_inside: AtomicBool,
    /// A count has been taken for that thread, which either side may have to give back.
    is_counted: AtomicBool,
}

impl Bias {
    /// Favours this thread, unless another has come first. The caller's use is counted.
    #[inline]
    pub fn claim(&self) {
        if self.thread.load(Relaxed) == 0 && *HAS_MEMBARRIER {
            let _ = self.thread.compare_exchange(0, this_thread(), SeqCst, SeqCst);
        }
    }

    /// Whether this thread may go uncounted. It must then check that the object is not retired, and later leave.
    #[inline(always)]
    pub fn enter(&self) -> bool {
        let may = self.thread.load(Relaxed) == this_thread() && !self.is_inside.load(Relaxed);
        if may {
            self.is_inside.store(true, Relaxed);
            compiler_fence(SeqCst);
        }
        may
    }

    /// Whether the caller has to give back the count of [`Bias::retire`].
    #[inline(always)]
    pub fn leave(&self) -> bool {
        self.is_inside.store(false, Release);
        compiler_fence(SeqCst);
        self.is_counted.load(Relaxed) && self.is_counted.swap(false, AcqRel)
    }

    /// For an object that has been marked as retired, and that has one more count for the favoured thread. Returns
    /// whether the caller has to give that back.
    pub fn retire(&self) -> bool {
        let thread = self.thread.load(SeqCst);
        if thread == 0 {
            return true;
        }
        self.is_counted.store(true, Release);
        let is_outside = (thread == this_thread() || fence_all_threads()) && !self.is_inside.load(Acquire);
        is_outside && self.is_counted.swap(false, AcqRel)
    }
}
