//! A CPU stream's jobs, run in order by a thread that exists only while there is work.
//!
//! Waking that thread, and being woken by it, takes tens of microseconds. So callers run brief work themselves.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::device::Fence;
use crate::error::{Error, Result, catch_panic};
use crate::sync::threads;
use crate::sync::wait::Deadline;

/// The queues of streams.
static ALL: Mutex<Vec<Weak<JobQueue>>> = Mutex::new(Vec::new());

/// Waits for the work that streams hold now, so that a child sees its results.
///
/// A callback, or a wait for another stream or a peer, may itself be waiting for the thread that forks.
/// So the waiting ends once no queue has computed or copied for a while.
pub fn finish_before_fork() {
    const PATIENCE: Duration = Duration::from_secs(2);
    let queues: Vec<_> = ALL.lock().iter().filter_map(Weak::upgrade).collect();
    let mut pending: Vec<_> = queues.iter().map(|queue| (queue, queue.last_ticket())).collect();
    let mut last_work = Instant::now();
    let _ = Deadline::after(crate::settings::default_timeout().unwrap_or(PATIENCE)).poll(|| {
        pending.retain(|(queue, ticket)| !queue.is_past(*ticket));
        if pending.iter().any(|(queue, _)| !queue.may_be_blocked.load(Ordering::Relaxed)) {
            last_work = Instant::now();
        }
        Ok(pending.is_empty() || last_work.elapsed() > PATIENCE)
    });
    if !pending.is_empty() {
        log::warn!("a CPU stream is stalled, so a forked child lacks the results of its remaining work");
    }
}

enum StreamJob {
    Call(Box<dyn FnOnce() -> Result<()> + Send>),
    /// It ends without anyone's help.
    Kernel(Box<dyn FnOnce() -> Result<()> + Send>),
    /// The jobs of a move, which must not allocate.
    Plain(PlainJob),
}

pub(in crate::device) enum PlainJob {
    Copy {
        from: usize,
        to: usize,
        len: usize,
    },
    Zero {
        address: usize,
        len: usize,
    },
    /// It has no limit, as on a GPU: giving up would let later jobs run early. Callers' waits have their own.
    Wait(Fence),
}

impl PlainJob {
    /// Whether it takes less time than handing it to the worker.
    fn is_short(&self) -> bool {
        matches!(*self, Self::Copy { len, .. } | Self::Zero { len, .. } if len <= 32 << 10)
    }

    fn run(self) -> Result<()> {
        // SAFETY: `submit_plain` requires memory that stays valid until now, and a copy's ranges to lie apart.
        unsafe {
            match self {
                Self::Copy { from, to, len } => (to as *mut u8).copy_from_nonoverlapping(from as _, len),
                Self::Zero { address, len } => (address as *mut u8).write_bytes(0, len),
                Self::Wait(fence) => return fence.wait(&Deadline::after(Duration::MAX)),
            }
        }
        Ok(())
    }
}

#[derive(Default)]
struct JobQueueState {
    jobs: VecDeque<StreamJob>,
    has_worker: bool,
    running: bool,
    /// The live [`WorkOffer`]s.
    offers: usize,
    /// Unless it is 0, nothing runs, and all jobs are kernels of this total cost that wait for an offer's end.
    withheld: i64,
}

impl JobQueueState {
    fn is_idle(&self) -> bool {
        !self.running && self.jobs.is_empty()
    }
}

/// While it lives, brief kernels on an idle stream do not wake the worker. Dropping it runs them.
pub struct WorkOffer<'a>(&'a JobQueue);

impl Drop for WorkOffer<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.offers -= 1;
        self.0.run_withheld(&mut state);
    }
}

#[derive(Default)]
pub struct JobQueue {
    state: Mutex<JobQueueState>,
    job_ready: Condvar,
    job_done: Condvar,
    submitted: AtomicU64,
    completed: AtomicU64,
    /// Whether the running job is one that can wait for others.
    may_be_blocked: AtomicBool,
    /// Sticky, like a CUDA error: what follows a failed job would compute on garbage.
    failure: OnceLock<Error>,
}

impl JobQueue {
    /// How far a producer may run ahead, which bounds the memory that queued jobs hold.
    const DEPTH: u64 = 1024;
    const WORKER_LINGER: Duration = Duration::from_millis(100);
    /// A sleep and a wake-up cost more than this much spinning.
    const SPIN: Duration = Duration::from_micros(10);
    /// The costs below which a kernel runs at once, and kernels wait for an offer: microseconds, and a millisecond.
    const SHORT: i64 = 1 << 22;
    const BRIEF: i64 = 1 << 28;

    pub fn for_stream() -> Arc<Self> {
        let queue = Arc::default();
        crate::sync::pruning::push_weak(&mut ALL.lock(), &queue);
        queue
    }

    /// For a caller who is about to push kernels while it holds a lock, and can run them afterwards.
    pub fn offer_to_work(&self) -> WorkOffer<'_> {
        self.state.lock().offers += 1;
        WorkOffer(self)
    }

    /// [`JobQueue::push`] for a job that waits for nothing, and takes about `cost` simple operations.
    pub fn push_kernel(
        self: &Arc<Self>,
        cost: i64,
        job: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<()> {
        // After a failure it would store what it computes from garbage.
        let queue = Arc::clone(self);
        let job = move || if queue.failure.get().is_none() { job() } else { Ok(()) };
        let mut state = self.state.lock();
        let is_idle = state.is_idle();
        if is_idle && cost < Self::SHORT {
            self.run_at_once(&mut state, job);
            return self.check_health();
        }
        let (job, total) = (StreamJob::Kernel(Box::new(job)), state.withheld.saturating_add(cost));
        if state.offers == 0 || !is_idle && state.withheld == 0 || total >= Self::BRIEF {
            return self.hand_over(state, job);
        }
        state.jobs.push_back(job);
        state.withheld = total;
        self.submitted.fetch_add(1, Ordering::AcqRel);
        Ok(())
    }

    /// Enqueues `job` for the worker thread.
    pub fn push(self: &Arc<Self>, job: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
        self.hand_over(self.state.lock(), StreamJob::Call(Box::new(job)))
    }

    /// # Safety
    /// The job's memory stays valid until it has run, and a copy's ranges lie apart.
    pub(in crate::device) unsafe fn submit_plain(self: &Arc<Self>, job: PlainJob) -> Result<()> {
        let mut state = self.state.lock();
        if !state.is_idle() || !job.is_short() {
            return self.hand_over(state, StreamJob::Plain(job));
        }
        self.run_at_once(&mut state, || job.run());
        Ok(())
    }

    fn run_at_once(&self, state: &mut MutexGuard<JobQueueState>, job: impl FnOnce() -> Result<()>) {
        self.submitted.fetch_add(1, Ordering::AcqRel);
        self.run(state, job);
        self.pass_on(state);
    }

    fn hand_over(self: &Arc<Self>, mut state: MutexGuard<JobQueueState>, job: StreamJob) -> Result<()> {
        if !state.has_worker {
            let queue = Arc::clone(self);
            threads::spawn("gpurdma-stream", move || queue.work())?;
            state.has_worker = true;
        }
        state.jobs.push_back(job);
        state.withheld = 0;
        self.submitted.fetch_add(1, Ordering::AcqRel);
        drop(state);
        self.job_ready.notify_one();
        Ok(())
    }

    fn run_withheld(&self, state: &mut MutexGuard<JobQueueState>) {
        if std::mem::take(&mut state.withheld) > 0 {
            for _ in 0..state.jobs.len() {
                let Some(StreamJob::Kernel(job)) = state.jobs.pop_front() else {
                    unreachable!("only kernels are withheld")
                };
                self.run(state, job);
            }
            self.pass_on(state);
        }
    }

    /// After a caller's own run, during which the worker could not start what others pushed.
    fn pass_on(&self, state: &JobQueueState) {
        if !state.jobs.is_empty() {
            self.job_ready.notify_one();
        }
    }

    fn run(&self, state: &mut MutexGuard<JobQueueState>, job: impl FnOnce() -> Result<()>) {
        state.running = true;
        // Jobs other than kernels run after a failure too: they may release resources or report completion.
        if let Err(failure) = MutexGuard::unlocked(state, || catch_panic(job)) {
            self.failure.get_or_init(|| failure.context("earlier work on this stream failed"));
        }
        state.running = false;
        self.completed.fetch_add(1, Ordering::AcqRel);
        self.job_done.notify_all();
    }

    fn work(&self) {
        let mut state = self.state.lock();
        loop {
            if !state.running
                && state.withheld == 0
                && let Some(job) = state.jobs.pop_front()
            {
                let may_block = matches!(job, StreamJob::Call(_) | StreamJob::Plain(PlainJob::Wait(_)));
                self.may_be_blocked.store(may_block, Ordering::Relaxed);
                self.run(&mut state, || match job {
                    StreamJob::Call(call) | StreamJob::Kernel(call) => call(),
                    StreamJob::Plain(plain) => plain.run(),
                });
                self.may_be_blocked.store(false, Ordering::Relaxed);
            } else if self.job_ready.wait_for(&mut state, Self::WORKER_LINGER).timed_out()
                && state.jobs.is_empty()
            {
                state.has_worker = false;
                return;
            }
        }
    }

    pub fn last_ticket(&self) -> u64 {
        self.submitted.load(Ordering::Acquire)
    }

    pub fn is_past(&self, ticket: u64) -> bool {
        self.completed.load(Ordering::Acquire) >= ticket
    }

    pub fn check_health(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(failure.clone()))
    }

    /// Waits while the queue is full.
    pub fn make_room(&self, timeout: Duration) -> Result<()> {
        match self.last_ticket().saturating_sub(Self::DEPTH) {
            oldest if self.is_past(oldest) => self.check_health(),
            oldest => self.wait(oldest + Self::DEPTH / 2, &Deadline::after(timeout)),
        }
    }

    pub fn wait(&self, ticket: u64, deadline: &Deadline) -> Result<()> {
        if !self.is_past(ticket) {
            if !deadline.is_poll() {
                self.run_withheld(&mut self.state.lock());
            }
            let start = Instant::now();
            while !self.is_past(ticket) && start.elapsed() < Self::SPIN {
                std::hint::spin_loop();
            }
            let mut state = self.state.lock();
            if self
                .job_done
                .wait_while_until(&mut state, |_| !self.is_past(ticket), deadline.instant())
                .timed_out()
            {
                return Err(deadline.missed("work on a CPU stream"));
            }
        }
        self.check_health()
    }
}
