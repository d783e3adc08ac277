//! Who does the engine's work: a caller that waits or polls, and otherwise the endpoint's thread.
//!
//! Whoever finds nothing to do spins for a while, and then sleeps. One thread at a time sleeps on the descriptors,
//! and the others until that one wakes. While the program keeps calling, the endpoint's thread only naps, so peers
//! need no system call to be heard.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::ProgressEngine;
use super::posts::PostQueue;
use crate::error::{Result, catch_panic};
use crate::sync::threads;
use crate::sync::wait::Deadline;
use crate::transfer::Config;
use crate::transfer::peer::{PeerRecord, RemoteRecord, TransferJob};
use crate::transfer::poller::{Poller, Urgency};

/// How long after its last work a thread spins. Then it yields, as its peer may be waiting for the same core.
const SPIN: Duration = Duration::from_micros(3);
const CALLER_YIELDS: Duration = Duration::from_millis(2);
const THREAD_YIELDS: Duration = Duration::from_micros(200);
/// A yield that lasts this long shows that every core is busy. A sleeper then gets one back sooner.
const CROWDED_YIELD: Duration = Duration::from_millis(1);
const CROWDED_FOR: Duration = Duration::from_millis(20);
const CROWDED_SPIN: Duration = Duration::from_micros(10);
const HEAD_START: Duration = Duration::from_micros(100);
const NAP: Duration = Duration::from_millis(1);
const TICK: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(super) struct Sleeper {
    is_woken: bool,
    /// The engine has changed in a way that the sleeper has to see.
    pub is_outdated: bool,
    crowded_until: Option<Instant>,
}

pub struct ProgressDriver {
    engine: Mutex<ProgressEngine>,
    posts: PostQueue,
    poller: Arc<Poller>,
    /// A thread sleeps on the descriptors. It changes under the lock.
    is_asleep: AtomicBool,
    /// For the threads that wait behind the sleeper.
    changed: Condvar,
    waiters: AtomicUsize,
    /// Counts the program's calls, unless it watches a descriptor.
    calls: AtomicU64,
    thread: OnceLock<Thread>,
    /// The endpoint's thread waits for the last caller to leave.
    is_parked: AtomicBool,
    /// A caller is posting a transfer that will keep that thread busy.
    has_posted: AtomicBool,
    is_stopping: AtomicBool,
}

type Locked<'a> = MutexGuard<'a, ProgressEngine>;

/// A caller that does the engine's work for now.
struct Waiter<'a>(&'a ProgressDriver);

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        if self.0.waiters.fetch_sub(1, SeqCst) == 1 && self.0.is_parked.load(SeqCst) {
            self.0.hurry();
        }
    }
}

impl ProgressDriver {
    pub fn start(config: Config) -> Result<(Arc<Self>, JoinHandle<()>)> {
        let engine = ProgressEngine::new(config)?;
        let driver = Arc::new(Self {
            poller: Arc::clone(&engine.resources.poller),
            engine: Mutex::new(engine),
            posts: PostQueue::default(),
            is_asleep: false.into(),
            changed: Condvar::new(),
            waiters: 0.into(),
            calls: 0.into(),
            thread: OnceLock::new(),
            is_parked: false.into(),
            has_posted: false.into(),
            is_stopping: false.into(),
        });
        let shared = Arc::clone(&driver);
        let thread = threads::spawn("gpurdma-transfer", move || {
            while let Err(cause) = catch_panic(|| shared.serve()) {
                shared.call(|engine| engine.lose_all(&cause));
            }
        })?;
        driver.thread.get_or_init(|| thread.thread().clone());
        Ok((driver, thread))
    }

    pub fn stop(&self) {
        self.is_stopping.store(true, SeqCst);
        self.call(|_| {});
        self.hurry();
    }

    /// Comes before the call that posts a long transfer, and lets that call return before the work begins.
    pub fn announce_post(&self) {
        self.has_posted.store(true, Relaxed);
    }

    /// Ends the nap of the endpoint's thread.
    pub fn hurry(&self) {
        self.thread.get().inspect(|thread| thread.unpark());
    }

    #[inline]
    fn wake_sleeper(&self, engine: &mut ProgressEngine) {
        let sleeper = &mut engine.sleeper;
        sleeper.is_outdated = false;
        if self.is_asleep.load(Relaxed) && !std::mem::replace(&mut sleeper.is_woken, true) {
            self.poller.bell.ring();
        }
    }

    #[inline]
    fn leave(&self, engine: &mut ProgressEngine) {
        if engine.announce_news() || engine.sleeper.is_outdated {
            self.wake_sleeper(engine);
        }
        if engine.news.is_none() {
            self.calls.store(self.calls.load(Relaxed) + 1, Relaxed);
        }
    }

    /// For a call that changes nothing.
    pub fn look<T>(&self, look: impl FnOnce(&ProgressEngine) -> T) -> T {
        look(&self.engine.lock())
    }

    /// For a call that may leave work behind.
    #[inline]
    pub fn call<T>(&self, work: impl FnOnce(&mut ProgressEngine) -> T) -> T {
        self.call_locked(&mut self.engine.lock(), work)
    }

    #[inline]
    fn call_locked<T>(&self, engine: &mut ProgressEngine, work: impl FnOnce(&mut ProgressEngine) -> T) -> T {
        self.posts.drain_into(engine);
        let result = work(engine);
        engine.sleeper.is_outdated = true;
        self.leave(engine);
        result
    }

    /// It does not wait for the lock. Every later call and wait finds the job in the engine.
    #[inline]
    pub fn post(&self, job: TransferJob, peer: &Arc<PeerRecord>, remote: &Arc<RemoteRecord>) {
        if let Some(mut engine) = self.engine.try_lock() {
            return self.call_locked(&mut engine, |engine| {
                engine.refresh_peer(peer.id);
                engine.post(job, peer, remote, true);
            });
        }
        if self.posts.push(job, peer, remote) {
            // A sleeper sets its flag and then looks at the queue, so one of the two sees the other.
            if self.is_asleep.load(SeqCst) {
                self.poller.bell.ring();
            }
            self.hurry();
        }
    }

    #[inline]
    fn pass(&self, engine: &mut ProgressEngine, now: Instant) -> bool {
        let has_worked = self.posts.drain_into(engine) | engine.pass(now);
        if has_worked {
            // It may wait for this, or this may have taken the event that was to wake it.
            self.wake_sleeper(engine);
        }
        has_worked
    }

    /// Lets others have the lock, and if there has long been no work the core too. Returns whether work turned up.
    #[inline]
    fn rest(&self, engine: &mut Locked, idle: Duration, yields: Duration, limit: Duration) -> bool {
        let now = engine.resources.now;
        let is_crowded = engine.sleeper.crowded_until.is_some_and(|until| now < until);
        if idle < if is_crowded { CROWDED_SPIN } else { SPIN } {
            MutexGuard::unlocked_fair(engine, std::hint::spin_loop);
        } else if idle < yields && !is_crowded {
            let start = Instant::now();
            if MutexGuard::unlocked_fair(engine, || (thread::yield_now(), start.elapsed()).1) > CROWDED_YIELD
            {
                engine.sleeper.crowded_until = Some(Instant::now() + CROWDED_FOR);
            }
        } else {
            return self.sleep(engine, idle, limit);
        }
        false
    }

    #[cold]
    fn sleep(&self, engine: &mut Locked, idle: Duration, limit: Duration) -> bool {
        if self.is_asleep.load(Relaxed) {
            self.changed.wait_for(engine, limit);
            return false;
        }
        let limit = limit.min(match engine.arm() {
            Urgency::Now => Duration::ZERO,
            Urgency::Polling => (idle / 16).min(2 * NAP),
            Urgency::Timer => TICK,
            Urgency::Never => Duration::MAX,
        });
        if engine.pass(Instant::now()) {
            return true;
        }
        self.is_asleep.store(true, SeqCst);
        let limit = if self.posts.is_empty() { limit } else { Duration::ZERO };
        engine.sleeper.is_outdated = false;
        // A peer's reads and writes by TCP are work that no pass reports.
        let has_heard = MutexGuard::unlocked_fair(engine, || self.poller.sleep(limit));
        engine.sleeper.is_woken = false;
        self.is_asleep.store(false, Relaxed);
        engine.sockets_due = engine.resources.now;
        self.changed.notify_all();
        has_heard
    }

    /// Works until `look` finds something, or the deadline passes. It makes at least one pass before it gives up.
    #[inline]
    pub fn wait<T>(
        &self,
        deadline: &Deadline,
        mut look: impl FnMut(&mut ProgressEngine) -> Option<T>,
    ) -> Option<T> {
        self.waiters.fetch_add(1, SeqCst);
        let (_waiter, end) = (Waiter(self), deadline.instant());
        let mut engine = self.engine.lock();
        engine.sleeper.is_outdated |= self.posts.drain_into(&mut engine);
        let (mut found, mut last_work) = (look(&mut engine), None);
        while found.is_none() {
            let now = Instant::now();
            let has_worked = self.pass(&mut engine, now);
            found = look(&mut engine);
            if found.is_some() || now >= end {
                break;
            }
            last_work = last_work.filter(|_| !has_worked);
            if self.rest(&mut engine, now - *last_work.get_or_insert(now), CALLER_YIELDS, end - now) {
                last_work = None;
            }
        }
        self.leave(&mut engine);
        found
    }

    /// Stays out of the way of callers that wait. If one waits for long, it is that caller who ends this.
    fn stand_by(&self, has_napped: bool) {
        self.is_parked.store(has_napped, SeqCst);
        if self.waiters.load(SeqCst) > 0 {
            thread::park_timeout(if has_napped { Duration::from_secs(3600) } else { NAP });
        }
        self.is_parked.store(false, SeqCst);
    }

    fn serve(&self) -> Result<()> {
        let (mut calls, mut last_work, mut has_napped) = (0, Instant::now(), false);
        let mut was_idle = true;
        while !self.is_stopping.load(SeqCst) {
            let is_called = std::mem::replace(&mut calls, self.calls.load(Relaxed)) != calls;
            if self.waiters.load(SeqCst) > 0 {
                self.stand_by(has_napped && !is_called);
                (has_napped, was_idle) = (true, true);
                continue;
            }
            has_napped = false;
            if self.has_posted.swap(false, Relaxed) && was_idle {
                // This thread may have taken the core of the caller that woke it, before that call has returned.
                thread::sleep(HEAD_START);
                if self.waiters.load(SeqCst) > 0 {
                    continue;
                }
            }
            let (mut engine, now) = (self.engine.lock(), Instant::now());
            was_idle = !self.pass(&mut engine, now);
            if !was_idle {
                last_work = now;
            } else if is_called && now - last_work > CROWDED_SPIN {
                drop(engine);
                thread::park_timeout(NAP);
                continue;
            } else if !self.is_stopping.load(SeqCst)
                && self.rest(&mut engine, now - last_work, THREAD_YIELDS, Duration::from_secs(3600))
            {
                last_work = Instant::now();
            }
            MutexGuard::unlock_fair(engine);
        }
        Ok(())
    }
}
