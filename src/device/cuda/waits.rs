//! Keeps the library's driver calls that wait for all streams away from streams that wait for the library.
//!
//! Such a call can hold up other threads' calls meanwhile, and one of those may be what the stream waits for.

use parking_lot::{Condvar, Mutex};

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
}

/// Lives from before a stream is made to wait until it has been released.
pub struct HostWait(&'static HostWaits);

impl HostWaits {
    pub fn begin(&'static self) -> HostWait {
        self.state.lock().waiting += 1;
        HostWait(self)
    }

    /// Blocks until no stream waits, and lets none start to during `call`.
    pub fn exclude<T>(&self, call: impl FnOnce() -> T) -> T {
        let mut state = self.state.lock();
        self.ended.wait_while(&mut state, |state| state.waiting > 0);
        call()
    }

    /// [`HostWaits::exclude`] that leaves `call` for later in place of blocking.
    pub fn defer(&self, call: impl FnOnce() + Send + 'static) {
        let mut state = self.state.lock();
        if state.waiting == 0 { call() } else { state.deferred.push(Box::new(call)) }
    }
}

impl Drop for HostWait {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.waiting -= 1;
        if state.waiting == 0 {
            state.deferred.drain(..).for_each(|call| call());
            self.0.ended.notify_all();
        }
    }
}

#[cfg(test)]
#[test]
fn calls_come_after_the_last_wait() {
    let waits: &HostWaits = Box::leak(Box::default());
    let (sender, calls) = std::sync::mpsc::channel();
    let (first, second, other) = (waits.begin(), waits.begin(), sender.clone());
    waits.defer(move || other.send("deferred").unwrap());
    let blocked = std::thread::spawn(move || waits.exclude(|| sender.send("blocked").unwrap()));
    drop(first);
    assert!(calls.recv_timeout(std::time::Duration::from_millis(20)).is_err());
    drop(second);
    blocked.join().unwrap();
    assert_eq!(Vec::from_iter(calls), ["deferred", "blocked"]);
}
