//! Gives memory back to its owner once the work on it has ended, however long that takes.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::hazard::{Access, Mark, Marks};
use super::{Storage, Stream};
use crate::error::{Error, Result, Status, bail};
use crate::sync::wait::Deadline;

impl Storage {
    /// Waits until its owner can have the memory back. It gives a timeout whenever work may still use the memory,
    /// also if it could not wait at all. Any other failure is that of work which has ended.
    pub fn wait_until_unused(&self, deadline: &Deadline) -> Result<()> {
        let (mut conflicts, mut outcome) = (Marks::new(), Ok(()));
        self.for_each_conflict(Access::Write, |mark| conflicts.push(mark.clone()));
        for mark in &mut conflicts {
            match mark.wait(deadline) {
                Ok(()) => {}
                // The owner has to keep it for the graph's launches anyway.
                Err(_) if self.was_captured.load(Ordering::Relaxed) && mark.stream().is_captured() => {}
                Err(cause) if cause.status() == Status::Timeout => return Err(cause),
                Err(cause) if mark.has_let_go() => outcome = outcome.and(Err(cause)),
                Err(cause) => bail!(Timeout, "keep your memory until the work on it has ended: {cause}"),
            }
        }
        outcome
    }
}

/// Calls `release` now if the `busy` work has let go of the memory at `address`, and else later on another thread.
pub(super) fn release_after(mut busy: Marks, address: usize, release: Box<dyn FnOnce() + Send>) {
    busy.retain(|mark| !mark.has_let_go());
    let Some(mut mark) = busy.pop() else { return release() };
    // A leak is better than a release under running work.
    let give_up =
        move |cause: Error| log::error!("the caller's memory at {address:#x} is never released: {cause}");
    // No caller waits for this, and whatever else that thread has to do comes later in the stream.
    let started = Arc::clone(mark.stream()).run_beside(move || match wait_patiently(&mut mark) {
        Ok(()) => release_after(busy, address, release),
        Err(cause) => give_up(cause),
    });
    started.unwrap_or_else(give_up);
}

/// Waits until the work has let go of its memory, through captures of its stream and times of a full heap.
fn wait_patiently(mark: &mut Mark) -> Result<()> {
    const PAUSE: Duration = Duration::from_millis(10);
    loop {
        match mark.wait(&Deadline::after(Duration::MAX)) {
            Ok(()) => return Ok(()),
            Err(_) if mark.has_let_go() => return Ok(()),
            Err(cause) if Stream::may_accept_later(&cause) => std::thread::sleep(PAUSE),
            Err(cause) => return Err(cause),
        }
    }
}
