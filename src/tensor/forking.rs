//! A forked child sees the assignments that came before the fork, so deferred ones start then.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::Context;
use crate::sync::threads;
use crate::sync::wait::Deadline;

static CPU_CONTEXTS: Mutex<Vec<Weak<Context>>> = Mutex::new(Vec::new());

pub(super) fn enlist(context: &Arc<Context>) {
    if context.device().gpu().is_none() {
        crate::sync::pruning::push_weak(&mut CPU_CONTEXTS.lock(), context);
    }
}

pub fn start_assignments_before_fork() {
    /// Starting them takes turns with other evaluations, which may be waiting for the thread that forks.
    const PATIENCE: Duration = Duration::from_secs(10);
    let mut contexts: Vec<_> = CPU_CONTEXTS.lock().iter().filter_map(Weak::upgrade).collect();
    contexts.retain(|context| !context.agenda.lock().assignments.is_empty());
    if contexts.is_empty() {
        return;
    }
    let start = move || {
        let failures = contexts.iter().filter_map(|context| context.start_assignments().err());
        failures.for_each(|cause| log::error!("before a fork: {cause}"));
    };
    let started = threads::spawn("gpurdma-fork", start)
        .and_then(|thread| Deadline::after(PATIENCE).poll(|| Ok(thread.is_finished())));
    if !matches!(started, Ok(true)) {
        log::warn!("deferred assignments could not start before a fork, so the child lacks them");
    }
}
