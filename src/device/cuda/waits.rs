//! Keeps the library's driver calls that wait for all streams away from streams that wait for the library.
//!
//! Such a call can hold up other threads' calls meanwhile, and one of those may be what the stream waits for.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::{Condvar, Mutex};

use crate::error::{Result, bail};
use crate::sync::wait::{self, Deadline};

thread_local! {
    /// Whether a stream may be waiting for what this thread is doing.
    static IS_AWAITED: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work` for which a stream may be waiting. Within it, [`HostWaits::exclude`] fails in place of blocking.
pub fn while_awaited<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_AWAITED.set(self.0);
        }
    }
    let _restore = Restore(IS_AWAITED.replace(true));
    work()
}

#[derive(Default)]
struct State {
    waiting: usize,
    deferred: Vec<Box<dyn FnOnce() + Send>>,
}

/// The streams of one GPU that wait for a thread.
#[derive(Default)]
pub struct HostWaits {
    state: Mutex<State>,
    ended: Condvar,
    refusals: AtomicU64,
}

/// Lives from before a stream is made to wait until it has been released.
pub struct HostWait(&'static HostWaits);

impl HostWaits {
    pub fn begin(&'static self) -> HostWait {
        self.state.lock().waiting += 1;
        HostWait(self)
    }

    /// Blocks until no stream waits, and lets none start to during the deferred calls and `call`.
    pub fn exclude<T>(&self, deadline: &Deadline, call: impl FnOnce() -> T) -> Result<T> {
        let mut state = self.state.lock();
        if state.waiting > 0 && IS_AWAITED.get() {
            self.refusals.fetch_add(1, Ordering::Relaxed);
            bail!(Unavailable, "CUDA would wait for a stream that waits for this very work");
        }
        self.ended.wait_while_until(&mut state, |state| state.waiting > 0, deadline.instant());
        if state.waiting > 0 {
            return Err(deadline.missed("a request that a stream is waiting for"));
        }
        state.deferred.drain(..).for_each(|call| call());
        Ok(call())
    }

    /// How often [`HostWaits::exclude`] has failed in place of blocking.
    pub fn refusals(&self) -> u64 {
        self.refusals.load(Ordering::Relaxed)
    }

    /// [`HostWaits::exclude`] that leaves `call` for later in place of blocking.
    pub fn defer(&self, call: impl FnOnce() + Send + 'static) {
        let mut state = self.state.lock();
        if state.waiting == 0 { call() } else { state.deferred.push(Box::new(call)) }
    }

    /// Makes the deferred calls, if there are any.
    pub fn catch_up(&self, deadline: &Deadline) -> Result<()> {
        if self.state.lock().deferred.is_empty() { Ok(()) } else { self.exclude(deadline, || ()) }
    }
}

impl Drop for HostWait {
    fn drop(&mut self) {
        let (waits, mut state) = (self.0, self.0.state.lock());
        state.waiting -= 1;
        if state.waiting == 0 {
            waits.ended.notify_all();
            // Not on this thread, which may have to release other streams. What is not done now is done next time.
            if !state.deferred.is_empty() {
                let _ =
                    wait::spawn("gpurdma-free", move || waits.catch_up(&Deadline::after(Default::default())));
            }
        }
    }
}

#[cfg(test)]
#[test]
fn calls_come_after_the_last_wait() {
    use std::time::Duration;
    let waits: &HostWaits = Box::leak(Box::default());
    let (short, long) = (Duration::from_millis(20), Deadline::after(Duration::from_secs(60)));
    let (sender, calls) = std::sync::mpsc::channel();
    let (first, second, other) = (waits.begin(), waits.begin(), sender.clone());
    waits.defer(move || other.send("deferred").unwrap());
    let blocked = std::thread::spawn(move || waits.exclude(&long, || sender.send("blocked").unwrap()));
    drop(first);
    assert!(while_awaited(|| waits.exclude(&long, || ())).is_err() && waits.refusals() == 1);
    assert!(waits.exclude(&Deadline::after(short), || ()).is_err() && calls.try_recv().is_err());
    drop(second);
    blocked.join().unwrap().unwrap();
    assert_eq!(Vec::from_iter(calls), ["deferred", "blocked"]);
}
