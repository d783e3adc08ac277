//! A device, a stream, the no-grad mode, and the work that has been promised but not started.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use rustc_hash::FxHashSet;

use super::backlog::Backlog;
use super::evaluator::Evaluator;
use super::handle::Base;
use super::indices::Doubts;
use crate::device::{Device, Stream};
use crate::error::{Error, Result, catch_panic};
use crate::graph::{Node, Place};
use crate::sync::pruning::push_weak;
use crate::sync::spin_lock::SpinLock;
use crate::sync::wait::Deadline;

/// A write that waits for the next evaluation, so that several can share a kernel.
#[derive(Clone)]
pub(super) struct Assignment {
    pub node: Arc<Node>,
    pub place: Place,
    /// The thread that made it, and that has to hear if it fails.
    pub owner: u64,
}

#[derive(Default)]
pub(super) struct Agenda {
    pub assignments: Vec<Assignment>,
    /// What backward passes have made. It joins the next evaluation if it is still alive by then.
    pub expected: Vec<Weak<Base>>,
    /// Assignments that failed in another thread's call, until their owner has heard of it.
    pub failed: Vec<(u64, Place, Error)>,
}

/// Never used again for another thread. It needs no destructor, so it works while the thread exits too.
pub(super) fn thread_number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    thread_local!(static OWN: u64 = NEXT.fetch_add(1, Relaxed));
    OWN.with(|&own| own)
}

thread_local!(static IS_UNHEARD: Cell<bool> = const { Cell::new(false) });

/// The thread that gets the error if the call under way fails.
pub(super) fn listener() -> Option<u64> {
    (!IS_UNHEARD.get()).then(thread_number)
}

/// For `work` whose error nobody gets. The owners of assignments that it drops hear of that in their next call.
pub(super) fn unheard<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let before = IS_UNHEARD.replace(true);
    let outcome = catch_panic(work);
    IS_UNHEARD.set(before);
    outcome
}

pub struct Context {
    stream: Arc<Stream>,
    /// Why this device was picked.
    pub reason: String,
    threads_without_grad: SpinLock<FxHashSet<u64>>,
    /// Spares most contexts that lock.
    has_been_without_grad: AtomicBool,
    allows_tf32: AtomicBool,
    /// What `explain` has to say of some nodes.
    pub(super) notes: SpinLock<Vec<(Weak<Node>, Error)>>,
    pub(super) evaluator: &'static Evaluator,
    pub(super) agenda: SpinLock<Agenda>,
    pub(super) backlog: Backlog,
    pub(super) index_checks: SpinLock<Doubts>,
}

impl Context {
    pub fn new(stream: Arc<Stream>, reason: String) -> Arc<Self> {
        log::info!("a context uses {} ({}): {reason}", stream.device(), stream.device().name());
        let evaluator = Evaluator::of(stream.device());
        let context = Arc::new(Self {
            stream,
            reason,
            threads_without_grad: SpinLock::default(),
            has_been_without_grad: AtomicBool::new(false),
            allows_tf32: AtomicBool::new(false),
            notes: SpinLock::default(),
            evaluator,
            agenda: SpinLock::default(),
            backlog: Backlog::default(),
            index_checks: SpinLock::default(),
        });
        super::forking::enlist(&context);
        context
    }

    pub fn stream(&self) -> &Arc<Stream> {
        &self.stream
    }

    pub fn device(&self) -> &'static Device {
        self.stream.device()
    }

    pub fn grad_enabled(&self) -> bool {
        !(self.has_been_without_grad.load(Relaxed)
            && self.threads_without_grad.lock().contains(&thread_number()))
    }

    /// For the calling thread. Returns the earlier mode.
    pub fn set_grad_enabled(&self, enabled: bool) -> bool {
        self.has_been_without_grad.fetch_or(!enabled, Relaxed);
        let mut threads = self.threads_without_grad.lock();
        if enabled { !threads.remove(&thread_number()) } else { threads.insert(thread_number()) }
    }

    pub fn allows_tf32(&self) -> bool {
        self.allows_tf32.load(Relaxed)
    }

    /// For all that it evaluates from now on.
    pub fn set_tf32(&self, allowed: bool) {
        self.allows_tf32.store(allowed && self.device().gpu().is_some(), Relaxed);
    }

    pub(super) fn expect(&self, base: &Arc<Base>) {
        push_weak(&mut self.agenda.lock().expected, base);
    }

    pub fn synchronize(&self, deadline: &Deadline) -> Result<()> {
        self.flush()?;
        self.stream.synchronize(deadline)?;
        self.report_bad_indices()
    }

    /// Starts what is deferred while the caller's stream is still there, and lets go of that.
    pub fn close(&self) -> Result<()> {
        let started = self.start_assignments();
        started.and(self.report_failed(|_| true)).and(self.stream.detach())
    }
}

impl Drop for Context {
    /// The memory that an assignment is for may outlive every tensor.
    fn drop(&mut self) {
        if let Err(cause) = self.start_assignments() {
            log::error!("{cause}");
        }
    }
}
