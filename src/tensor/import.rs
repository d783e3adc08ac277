//! How long the library uses memory that it has imported or exported.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use super::Context;
use super::context::unheard;
use super::watch::Watch;
use crate::device::{Access, Span, Watcher};
use crate::error::{Result, Status, ensure};

thread_local!(static IS_STILL_IN_USE: Cell<bool> = const { Cell::new(false) });

/// Runs `destroy`, and fails if that has let go of memory that its other user cannot have yet.
#[inline]
pub fn returning_imports<T>(destroy: impl FnOnce() -> Result<T>) -> Result<T> {
    IS_STILL_IN_USE.set(false);
    let outcome = destroy()?;
    ensure!(
        !IS_STILL_IN_USE.get(),
        Timeout,
        "work on imported or exported memory timed out, or could not be waited for, as during a capture; keep that memory, and do not write it, until the context has synchronised"
    );
    Ok(outcome)
}

/// Shared by the tensors over one import. With the last of them the caller has the memory back, and
/// has no way left to announce a write, so nothing may read it later.
pub(super) struct Import {
    pub context: Arc<Context>,
    pub span: Span,
}

impl Drop for Import {
    fn drop(&mut self) {
        let_go(&self.context, &self.span);
    }
}

/// Memory that a DLPack consumer may write, for as long as the consumer has it.
pub(super) struct Export {
    pub bytes: Range<usize>,
    pub context: Arc<Context>,
}

impl Export {
    /// The last tensor over the storage of `span` is gone, so the program cannot announce a consumer's writes.
    #[cold]
    pub fn let_all_go(span: &Span) {
        let watch = Watch::of(span);
        for export in watch.exports() {
            // On a GPU the consumer orders itself after the stream, but cannot know of a copy that starts now.
            if export.context.device().gpu().is_none() || !watch.readers(&export.bytes).is_empty() {
                let_go(&export.context, &Span { bytes: export.bytes.clone(), ..span.clone() });
            }
        }
    }
}

/// Computes or copies what still reads `span`, and waits for that.
fn let_go(context: &Context, span: &Span) {
    let (watch, Span { storage, bytes }) = (Watch::of(span), span);
    let moved = unheard(|| {
        if !watch.readers(bytes).is_empty() {
            // A result such as a sum is cheaper than a copy of the source. What fails here stays lazy.
            let _ = context.shrink_backlog(Some(storage));
        }
        watch.prepare(Access::Write, bytes)
    });
    if let Err(cause) = moved {
        let cause = cause.context("this value needs imported or exported memory, which could not be copied");
        watch.readers(bytes).iter().for_each(|reader| reader.lose(&cause));
    }
    // Any other failure is the stream's, and its next wait reports it.
    let waited = storage.wait_until_unused(&context.stream().deadline());
    if waited.is_err_and(|cause| cause.status() == Status::Timeout) {
        IS_STILL_IN_USE.set(true);
    }
}
