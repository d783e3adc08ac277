//! Deadlines, and polling that gives up the core when the wait grows long.

use std::ffi::c_int;
use std::time::{Duration, Instant};

use crate::error::{Error, Result, error};

/// The moment at which a wait gives up.
#[derive(Clone, Copy, Debug)]
pub struct Deadline {
    start: Instant,
    allowed: Duration,
}

impl Deadline {
    /// Far enough to mean "no limit", near enough for `Instant` arithmetic.
    const LONGEST: Duration = Duration::from_secs(100 * 365 * 86_400);

    pub fn after(allowed: Duration) -> Self {
        Self { start: Instant::now(), allowed: allowed.min(Self::LONGEST) }
    }

    pub fn instant(&self) -> Instant {
        self.start + self.allowed
    }

    /// Whether it allowed no time from the start.
    pub fn is_poll(&self) -> bool {
        self.allowed.is_zero()
    }

    pub fn remaining(&self) -> Duration {
        self.allowed.saturating_sub(self.start.elapsed())
    }

    /// The error for having waited in vain for `what`.
    #[cold]
    pub fn missed(&self, what: impl std::fmt::Display) -> Error {
        error!(Timeout, "timed out after {} ms waiting for {what}", self.allowed.as_millis())
    }

    /// Polls `ready` until it says yes, and returns false if the deadline comes first.
    pub fn poll(&self, mut ready: impl FnMut() -> Result<bool>) -> Result<bool> {
        while !ready()? {
            match self.start.elapsed() {
                waited if waited >= self.allowed => return Ok(false),
                waited => pause(waited),
            }
        }
        Ok(true)
    }
}

/// How long a wait keeps its core.
pub const SPIN: Duration = Duration::from_micros(20);
/// How long it yields, before it starts to nap.
pub const YIELD: Duration = Duration::from_millis(8);

/// Between two polls. It spins, then yields, then naps for a small share of the time already `waited`, so the
/// delay that it adds stays near one percent of the wait.
#[inline]
pub fn pause(waited: Duration) {
    const LONGEST_NAP: Duration = Duration::from_millis(2);
    match waited {
        _ if waited < SPIN => std::hint::spin_loop(),
        _ if waited < YIELD => std::thread::yield_now(),
        _ => sleep((waited / 256).min(LONGEST_NAP)),
    }
}

/// Runs `work` with `pthread_cancel` put off, since its unwinding through our frames would abort the process.
#[inline]
pub fn uncancelled<T>(work: impl FnOnce() -> T) -> T {
    const DISABLE: c_int = 1;
    unsafe extern "C" {
        safe fn pthread_setcancelstate(state: c_int, before: &mut c_int) -> c_int;
    }
    let mut before = DISABLE;
    pthread_setcancelstate(DISABLE, &mut before);
    let result = work();
    if before != DISABLE {
        pthread_setcancelstate(before, &mut 0);
    }
    result
}

/// A sleep that is no cancellation point.
pub fn sleep(duration: Duration) {
    uncancelled(|| std::thread::sleep(duration));
}
