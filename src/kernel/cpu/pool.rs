//! The threads that help callers with their kernels. They exist only while there is work.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{LazyLock, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::error::{Error, Result, catch_panic, ensure};
use crate::settings;
use crate::sync::threads;

const MAX_THREADS: usize = 1024;
/// Bridges the gap between one kernel and the next, which is shorter than a sleep and a wake-up.
const SPIN: Duration = Duration::from_micros(100);
const LINGER: Duration = Duration::from_secs(1);

/// Zero stands for the default.
static THREAD_COUNT: AtomicUsize = AtomicUsize::new(0);

/// How many threads work on one kernel, its caller included.
pub fn thread_count() -> Result<usize> {
    static DEFAULT: LazyLock<Result<usize>> = LazyLock::new(|| match settings::number("GPURDMA_THREADS")? {
        None | Some(0) => {
            Ok(std::thread::available_parallelism().map_or(1, NonZeroUsize::get).min(MAX_THREADS))
        }
        Some(count) => {
            check_count(count).map(|()| count).map_err(|failure| failure.context("GPURDMA_THREADS"))
        }
    });
    match THREAD_COUNT.load(Ordering::Relaxed) {
        0 => DEFAULT.clone(),
        count => Ok(count),
    }
}

/// Zero returns to the default.
pub fn set_thread_count(count: usize) -> Result<()> {
    check_count(count)?;
    THREAD_COUNT.store(count, Ordering::Relaxed);
    Ok(())
}

fn check_count(count: usize) -> Result<()> {
    ensure!(count <= MAX_THREADS, Limit, "{count} threads are over the limit of {MAX_THREADS}");
    Ok(())
}

type TaskFn<'a> = dyn Fn(usize) -> Result<()> + Sync + 'a;

struct ParallelFor<'a> {
    task: &'a TaskFn<'a>,
    count: usize,
    next: AtomicUsize,
    max_helpers: usize,
    /// Grows only under the pool's lock, while the job is listed.
    helpers: AtomicUsize,
    failure: OnceLock<Error>,
}

impl ParallelFor<'_> {
    fn work(&self) {
        let tasks = std::iter::repeat_with(|| self.next.fetch_add(1, Ordering::Relaxed));
        if let Err(failure) =
            catch_panic(|| tasks.take_while(|&task| task < self.count).try_for_each(self.task))
        {
            self.next.store(self.count, Ordering::Relaxed);
            self.failure.get_or_init(|| failure);
        }
    }

    fn wants_help(&self) -> bool {
        self.next.load(Ordering::Relaxed) < self.count
            && self.helpers.load(Ordering::Relaxed) < self.max_helpers
    }
}

/// A job on the stack of a caller, who unlists it and waits for its helpers before leaving.
#[derive(Clone, Copy, PartialEq)]
struct ListedJob(*const ParallelFor<'static>);

// SAFETY: a job is `Sync`.
unsafe impl Send for ListedJob {}

struct ThreadPoolState {
    jobs: Vec<ListedJob>,
    workers: usize,
    sleepers: usize,
}

static STATE: Mutex<ThreadPoolState> =
    Mutex::new(ThreadPoolState { jobs: Vec::new(), workers: 0, sleepers: 0 });
static JOB_LISTED: Condvar = Condvar::new();
static HELPER_LEFT: Condvar = Condvar::new();
static JOBS_EVER: AtomicU64 = AtomicU64::new(0);

/// Calls `task` with each number below `count`, here and on idle workers, and waits for all calls.
pub fn for_each(count: usize, task: &TaskFn) -> Result<()> {
    let max_helpers = thread_count()?.min(count).saturating_sub(1);
    if max_helpers == 0 {
        return (0..count).try_for_each(task);
    }
    let job =
        ParallelFor { task, count, max_helpers, next: 0.into(), helpers: 0.into(), failure: OnceLock::new() };
    let listed = ListedJob((&raw const job).cast());
    list(listed, max_helpers);
    job.work();
    STATE.lock().jobs.retain(|&other| other != listed);
    let is_helped = || job.helpers.load(Ordering::Acquire) > 0;
    if spin_while(is_helped) {
        // Each helper is within one task of leaving, so this ends.
        HELPER_LEFT.wait_while(&mut STATE.lock(), |_| is_helped());
    }
    job.failure.into_inner().map_or(Ok(()), Err)
}

fn list(job: ListedJob, helpers: usize) {
    let mut state = STATE.lock();
    // If no thread can be started, the caller does all the work.
    while state.workers < helpers && threads::spawn("gpurdma-kernel", serve).is_ok() {
        state.workers += 1;
    }
    let awake = if state.jobs.is_empty() { state.workers - state.sleepers } else { 0 };
    let to_wake = helpers.saturating_sub(awake).min(state.sleepers);
    state.jobs.push(job);
    JOBS_EVER.fetch_add(1, Ordering::Release);
    drop(state);
    for _ in 0..to_wake {
        JOB_LISTED.notify_one();
    }
}

/// Polls for a short time, giving way to other threads, and returns whether `condition` still holds.
fn spin_while(condition: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while start.elapsed() < SPIN {
        for _ in 0..32 {
            if !condition() {
                return false;
            }
            std::hint::spin_loop();
        }
        std::thread::yield_now();
    }
    true
}

fn serve() {
    let mut state = STATE.lock();
    loop {
        // SAFETY: a job lives while it is listed, and then while it has helpers.
        let mut jobs = state.jobs.iter().map(|listed| unsafe { &*listed.0 });
        if let Some(job) = jobs.find(|job| job.wants_help()) {
            job.helpers.fetch_add(1, Ordering::Relaxed);
            MutexGuard::unlocked(&mut state, || job.work());
            job.helpers.fetch_sub(1, Ordering::Release);
            HELPER_LEFT.notify_all();
        } else if !await_job(&mut state) {
            state.workers -= 1;
            return;
        }
    }
}

/// Returns false if none came for a long time.
fn await_job(state: &mut MutexGuard<ThreadPoolState>) -> bool {
    let seen = JOBS_EVER.load(Ordering::Acquire);
    let no_news = || JOBS_EVER.load(Ordering::Acquire) == seen;
    MutexGuard::unlocked(state, || spin_while(no_news));
    state.sleepers += 1;
    let timed_out = JOB_LISTED.wait_while_for(state, |_| no_news(), LINGER).timed_out();
    state.sleepers -= 1;
    !(timed_out && no_news())
}
