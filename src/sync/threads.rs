//! Starting the library's own threads.

use std::time::Duration;

use super::wait::uncancelled;
use crate::error::{Error, Result, ensure};
use crate::os::{pages, reserve};

const STACK: usize = 2 << 20;
/// After a `dlopen`, glibc ends the process if a new thread has no memory for the thread-locals.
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
    let has_room =
        pages::are_free(STACK + ROOM_TO_START) || pages::are_free(ROOM_TO_START) && !pages::are_free(STACK);
    ensure!(has_room, OutOfMemory, "there is no room to start the thread {name}; raise `ulimit -v`");
    let (started, start) = std::sync::mpsc::sync_channel::<()>(0);
    let work = move || {
        drop(started);
        reserve::during(work)
    };
    let thread = with_signals_blocked(|| builder(name).spawn(work))
        .map_err(|cause| Error::os(format_args!("start the thread {name}"), cause))?;
    // Until it runs, the caller must not use up the room that it needs.
    let _ = uncancelled(|| start.recv_timeout(Duration::from_millis(100)));
    Ok(thread)
}

/// Runs `work` here and on up to `helpers` more threads. Those that cannot start leave their share to the others.
pub fn run_with_helpers(name: &str, helpers: usize, work: impl Fn() + Sync) {
    std::thread::scope(|scope| {
        if helpers > 0 && pages::are_free(helpers * (STACK + ROOM_TO_START)) {
            with_signals_blocked(|| {
                (0..helpers).for_each(|_| _ = builder(name).spawn_scoped(scope, || reserve::during(&work)))
            });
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
