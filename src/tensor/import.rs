//! How long the library uses memory that it has imported.

use std::cell::Cell;
use std::sync::Arc;

use super::Context;
use super::context::unheard;
use super::watch::Watch;
use crate::device::{Access, Span, Watcher};
use crate::error::{Result, Status, ensure};

thread_local!(static IS_STILL_IN_USE: Cell<bool> = const { Cell::new(false) });

/// Runs `destroy`, and fails if that has ended an import whose memory the caller cannot have back yet.
#[inline]
pub fn returning_imports<T>(destroy: impl FnOnce() -> Result<T>) -> Result<T> {
    IS_STILL_IN_USE.set(false);
    let outcome = destroy()?;
    ensure!(
        !IS_STILL_IN_USE.get(),
        Timeout,
        "timed out waiting for enqueued work on imported memory; keep that memory until the context has synchronised"
    );
    Ok(outcome)
}

/// Shared by the tensors over one import. With the last of them the caller has the memory back, and
/// has no way left to announce a write, so nothing may read it later.
pub(super) struct Import {
    pub context: Arc<Context>,
    pub span: Span,
}

impl Import {
    fn let_go(&self) -> Result<()> {
        let Span { storage, bytes } = &self.span;
        if !Watch::of(&self.span).readers(bytes).is_empty() {
            // A result such as a sum is cheaper than a copy of the source. What fails here stays lazy.
            let _ = self.context.shrink_backlog(Some(storage));
        }
        Watch::of(&self.span).prepare(Access::Write, bytes)
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        if let Err(cause) = unheard(|| self.let_go()) {
            let cause = cause.context("this value needs imported memory, which could not be copied");
            Watch::of(&self.span).readers(&self.span.bytes).iter().for_each(|reader| reader.lose(&cause));
        }
        // Any other failure is the stream's, and its next wait reports it.
        let waited = self.span.storage.wait_for_streams(Access::Write, &self.context.stream().deadline());
        if waited.is_err_and(|cause| cause.status() == Status::Timeout) {
            IS_STILL_IN_USE.set(true);
        }
    }
}
