//! Deadlines, and polling that gives up the core when the wait grows long.

use std::ffi::c_int;
use std::time::{Duration, Instant};

use crate::error::{Error, Result, ensure, error};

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

const STACK: usize = 2 << 20;
/// glibc ends the process if a new thread can allocate nothing.
const ROOM_TO_START: usize = 512 << 10;

fn builder(name: &str) -> std::thread::Builder {
    std::thread::Builder::new().name(name.to_owned()).stack_size(STACK)
}

/// Starts a library thread. It takes no asynchronous signals, which belong to the host program.
pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<std::thread::JoinHandle<T>> {
    // Where no new stack fits, the thread gets that of an earlier one or fails to start.
    let has_room = has_address_space(STACK + ROOM_TO_START)
        || has_address_space(ROOM_TO_START) && !has_address_space(STACK);
    ensure!(has_room, OutOfMemory, "there is no room to start the thread {name}; raise `ulimit -v`");
    let (started, start) = std::sync::mpsc::sync_channel::<()>(0);
    let work = move || {
        drop(started);
        work()
    };
    let thread = with_signals_blocked(|| builder(name).spawn(work))
        .map_err(|cause| Error::os(format_args!("start the thread {name}"), cause))?;
    // Until it runs, the caller must not use up the room that it needs.
    let _ = uncancelled(|| start.recv_timeout(Duration::from_millis(100)));
    Ok(thread)
}

fn has_address_space(len: usize) -> bool {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: a new mapping, which nothing else knows of, is made and removed.
    unsafe {
        let probe = libc::mmap(std::ptr::null_mut(), len, libc::PROT_NONE, flags, -1, 0);
        probe != libc::MAP_FAILED && libc::munmap(probe, len) == 0
    }
}

/// Runs `work` here and on up to `helpers` more threads. Those that cannot start leave their share to the others.
pub fn run_with_helpers(name: &str, helpers: usize, work: impl Fn() + Sync) {
    std::thread::scope(|scope| {
        if helpers > 0 && has_address_space(helpers * (STACK + ROOM_TO_START)) {
            with_signals_blocked(|| (0..helpers).for_each(|_| _ = builder(name).spawn_scoped(scope, &work)));
        }
        work();
    });
}

/// Runs `start`, whose threads inherit a mask that blocks asynchronous signals.
pub fn with_signals_blocked<T>(start: impl FnOnce() -> T) -> T {
    // SAFETY: all-zero signal sets are valid, and both outlive the calls that fill them.
    let before = unsafe {
        let (mut blocked, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut blocked);
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL] {
            libc::sigdelset(&mut blocked, fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut before);
        before
    };
    let started = start();
    // SAFETY: `before` is the mask that this thread had.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut()) };
    started
}
