//! Writes in place.

use std::sync::Arc;

use super::context::Assignment;
use super::watch::Watch;
use super::{Context, Tensor};
use crate::device::{Access, Watcher};
use crate::error::{Result, ensure};
use crate::graph::{Place, View};
use crate::shape;

/// Each holds on to what it is computed from.
const MOST_DEFERRED: usize = 256;

impl Tensor {
    /// Refuses a write that backward would not know of, and so would get wrong.
    pub fn check_no_history(&self, context: &Context) -> Result<()> {
        let has_history = self.tape_in(context).is_some_and(|tape| !tape.is_leaf());
        ensure!(
            !has_history,
            WrongState,
            "{self} has a history, which a write in place would falsify; write to gpurdma_op_detach of it, or in no-grad mode"
        );
        Ok(())
    }

    pub(super) fn check_writable(&self, context: &Context) -> Result<()> {
        self.check_no_history(context)?;
        ensure!(
            self.layout().is_injective(),
            Shape,
            "{self} repeats elements, as a broadcast does, so it cannot be written"
        );
        Ok(())
    }

    /// Overwrites the elements with those of `source`, broadcast and cast. It starts with the
    /// context's next evaluation, or when anything else uses this memory.
    pub fn assign(&self, context: &Arc<Context>, source: &Self) -> Result<()> {
        ensure!(
            shape::broadcasts_to(source.shape(), self.shape()),
            Shape,
            "{source} does not broadcast to {self}"
        );
        self.check_writable(context)?;
        let value = source.operand(context, self.dtype(), self.dtype())?.node;
        let place = self.claim(context)?;
        place
            .span
            .storage
            .check_gate_for(Access::Write, &place.span.bytes)
            .map_err(|cause| cause.context(self))?;
        if place.span.len() == 0 {
            return Ok(());
        }
        Watch::of(&place.span).before_read(&place.span.bytes)?;
        let node = value.view(&View::Broadcast(*self.shape())).copy();
        let mut agenda = context.agenda.lock();
        Watch::defer(&place, &node, context);
        let overdue = node.is_overdue() || agenda.assignments.len() >= MOST_DEFERRED;
        agenda.assignments.push(Assignment { node, place });
        drop(agenda);
        if overdue { context.start_assignments() } else { Ok(()) }
    }

    /// Its memory, for the caller's own code: a kernel on the context's stream, or on the CPU the
    /// calling thread, for which this waits.
    pub fn lend(&self, context: &Context, access: Access) -> Result<Place> {
        if access == Access::Write {
            self.check_no_history(context)?;
        }
        let (place, stream) = (self.begin(context, access)?, context.stream());
        match stream.device().gpu() {
            Some(_) => stream.enqueue(&[(&place.span.storage, access)], |_| Ok(()))?,
            None => place.span.storage.wait_for_streams(access, &stream.deadline())?,
        }
        Ok(place)
    }
}
