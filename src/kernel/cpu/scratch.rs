//! Working memory that a thread keeps from one kernel to the next.
//!
//! A kernel cannot fail once it is enqueued, since later work counts on its result. So a launch first sets aside
//! enough for one thread. Threads that can get none of their own take turns with that, and else it is never touched.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::{Mutex, MutexGuard};

use crate::error::{Error, Result, error};
use crate::os::reserve;

pub const LINE: usize = 64;

#[repr(C, align(64))]
#[derive(Clone, Copy)]
struct AlignedLine([u8; LINE]);

type AlignedLines = Vec<AlignedLine>;

/// A thread may hold one of each at a time, and takes them in this order, so taking turns cannot deadlock.
#[derive(Clone, Copy)]
pub enum Purpose {
    /// For the partial results of all blocks of rows.
    Blocks,
    /// For what one block of rows hands from stage to stage.
    Stages,
    /// For values that a kernel computes ahead of its main pass.
    Hoisted,
    /// For all tasks of the kernel that it started.
    Kernel,
    /// For the task that it is running.
    Task,
}

const PURPOSES: usize = 5;

thread_local! {
    static KEPT: [Cell<AlignedLines>; PURPOSES] = const { [const { Cell::new(Vec::new()) }; PURPOSES] };
}

/// Memory that is set aside for one purpose, as the capacity of `lines`.
struct Spare {
    lines: Mutex<AlignedLines>,
    /// How many bytes it is sure to keep.
    lasting: AtomicUsize,
    /// The [`ScratchReservation`]s that need more. It changes only under the lock.
    claims: AtomicUsize,
}

static SPARES: [Spare; PURPOSES] = [const {
    Spare { lines: Mutex::new(Vec::new()), lasting: AtomicUsize::new(0), claims: AtomicUsize::new(0) }
}; PURPOSES];

fn shortage(bytes: usize) -> Error {
    error!(OutOfMemory, "cannot allocate {bytes} bytes of working memory for a kernel")
}

fn untouched(bytes: usize) -> Option<AlignedLines> {
    let mut lines = Vec::new();
    reserve::without(|| lines.try_reserve_exact(bytes.div_ceil(LINE))).ok().map(|()| lines)
}

/// The most bytes that some work takes at once on one thread, for each purpose.
#[derive(Clone, Copy, Debug, Default)]
pub struct ScratchNeeds([usize; PURPOSES]);

/// Keeps more than [`Scratch::MAX_KEPT`] set aside, for one purpose.
pub struct Claim(&'static Spare);

/// It must live until the work has run.
pub type ScratchReservation = Vec<Arc<Claim>>;

impl ScratchNeeds {
    pub fn with(mut self, purpose: Purpose, bytes: usize) -> Self {
        self.0[purpose as usize] = self.0[purpose as usize].max(bytes);
        self
    }

    /// Of all, if they run in turn.
    pub fn of_all(all: impl Iterator<Item = Self>) -> Self {
        all.fold(Self::default(), |most, own| Self(std::array::from_fn(|at| most.0[at].max(own.0[at]))))
    }

    #[inline]
    pub fn reserve(&self) -> Result<ScratchReservation> {
        let mut claims = ScratchReservation::new();
        for (spare, &bytes) in SPARES.iter().zip(&self.0) {
            if bytes > spare.lasting.load(Relaxed) {
                claims.extend(spare.grow(bytes)?);
            }
        }
        Ok(claims)
    }

    /// Fails unless this covers what the thread has taken since the last call.
    #[cfg(test)]
    pub fn check_taken(&self) {
        let taken = TAKEN.take();
        assert!(taken.0.iter().zip(&self.0).all(|(taken, most)| taken <= most), "{taken:?} is over {self:?}");
    }

    #[cfg(test)]
    pub fn forget_taken() {
        TAKEN.take();
    }
}

#[cfg(test)]
thread_local!(static TAKEN: Cell<ScratchNeeds> = Cell::default());

impl Spare {
    #[cold]
    fn grow(&'static self, bytes: usize) -> Result<Option<Arc<Claim>>> {
        // Whoever holds the lock is running a kernel, which waits for nothing.
        let mut lines = self.lines.lock();
        if lines.capacity() * LINE < bytes {
            *lines = untouched(bytes).ok_or_else(|| shortage(bytes))?;
        }
        if bytes <= Scratch::MAX_KEPT {
            self.lasting.fetch_max(bytes, Relaxed);
            return Ok(None);
        }
        self.claims.fetch_add(1, Relaxed);
        Ok(Some(Arc::new(Claim(self))))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let Spare { lines, lasting, claims } = self.0;
        let mut lines = lines.lock();
        if claims.fetch_sub(1, Relaxed) == 1
            && let Some(smaller) = untouched(lasting.load(Relaxed))
        {
            *lines = smaller;
        }
    }
}

enum ScratchMemory {
    Own(AlignedLines),
    Spare(MutexGuard<'static, AlignedLines>),
}

/// Memory that starts on a cache line, and holds zeros or what an earlier use left.
pub struct Scratch {
    memory: ScratchMemory,
    purpose: Purpose,
}

impl Scratch {
    pub const MAX_KEPT: usize = 64 << 20;

    /// It fails only for more than has been [reserved](ScratchNeeds::reserve).
    pub fn take(purpose: Purpose, bytes: usize) -> Result<Self> {
        #[cfg(test)]
        TAKEN.set(TAKEN.get().with(purpose, bytes));
        let lines = KEPT.try_with(|kept| kept[purpose as usize].take()).unwrap_or_default();
        if lines.len() * LINE >= bytes {
            return Ok(Self { memory: ScratchMemory::Own(lines), purpose });
        }
        drop(lines);
        let (count, zeros) = (bytes.div_ceil(LINE), AlignedLine([0; LINE]));
        if let Some(mut lines) = untouched(bytes) {
            lines.resize(count, zeros);
            return Ok(Self { memory: ScratchMemory::Own(lines), purpose });
        }
        let mut lines = SPARES[purpose as usize].lines.lock();
        if lines.capacity() < count {
            return Err(shortage(bytes));
        }
        if lines.len() < count {
            lines.resize(count, zeros);
        }
        Ok(Self { memory: ScratchMemory::Spare(lines), purpose })
    }

    pub fn address(&mut self) -> isize {
        match &mut self.memory {
            ScratchMemory::Own(lines) => lines.as_mut_ptr() as isize,
            ScratchMemory::Spare(lines) => lines.as_mut_ptr() as isize,
        }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let ScratchMemory::Own(lines) = &mut self.memory
            && lines.len() * LINE <= Self::MAX_KEPT
        {
            // A thread that is exiting keeps nothing.
            let _ = KEPT.try_with(|kept| kept[self.purpose as usize].set(std::mem::take(lines)));
        }
    }
}
