//! Gives memory back to its owner once the work on it has ended, however long that takes.

use std::sync::Arc;
use std::time::Duration;

use super::hazard::Marks;
use crate::error::Error;
use crate::sync::wait::Deadline;

/// Calls `release` now if the `busy` work has let go of the memory at `address`, and else later on another thread.
pub(super) fn release_after(mut busy: Marks, address: usize, release: Box<dyn FnOnce() + Send>) {
    busy.retain(|mark| !mark.has_let_go());
    let Some(mut mark) = busy.pop() else { return release() };
    // A leak is better than a release under running work.
    let give_up =
        move |cause: Error| log::error!("the caller's memory at {address:#x} is never released: {cause}");
    // No caller waits for this, and whatever else that thread has to do comes later in the stream.
    let started =
        Arc::clone(mark.stream()).run_beside(move || match mark.wait(&Deadline::after(Duration::MAX)) {
            Err(cause) if !mark.has_let_go() => give_up(cause),
            _ => release_after(busy, address, release),
        });
    started.unwrap_or_else(give_up);
}
