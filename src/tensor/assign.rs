//! Writes in place.

use std::sync::Arc;

use smallvec::SmallVec;

use super::context::{Assignment, thread_number};
use super::watch::Watch;
use super::{Context, Tensor};
use crate::autograd::Var;
use crate::device::{Access, Span, Storage, Watcher, heap, next_cut};
use crate::error::{Result, ensure};
use crate::graph::{Node, Place, View};
use crate::shape;

/// Each holds on to what it is computed from.
const MAX_DEFERRED: usize = 1 << 14;
/// Each use of a storage looks through these.
const MAX_DEFERRED_IN_STORAGE: usize = 1024;

impl Tensor {
    /// Refuses a write that backward would not know of, and so would get wrong.
    pub fn check_no_history(&self, context: &Context) -> Result<()> {
        let has_history =
            context.grad_enabled() && self.notes.lock().tape.as_ref().is_some_and(|tape| tape.is_recorded());
        ensure!(
            !has_history,
            WrongState,
            "{self} has a history, which a write in place would falsify; write to gpurdma_op_detach of it, or in no-grad mode"
        );
        Ok(())
    }

    pub fn check_writable(&self, context: &Context) -> Result<()> {
        self.check_no_history(context)?;
        ensure!(
            self.layout().is_injective(),
            Shape,
            "{self} repeats elements, as a broadcast does, so it cannot be written"
        );
        Ok(())
    }

    /// Overwrites the elements with those of `source`, broadcast and cast. It starts with the
    /// context's next evaluation, or when anything else uses this memory: at once if others can see that.
    pub fn assign(&self, context: &Arc<Context>, source: &Self) -> Result<()> {
        ensure!(
            shape::broadcasts_to(source.shape(), self.shape()),
            Shape,
            "{source} does not broadcast to {self}"
        );
        self.check_writable(context)?;
        let Var { node, tape } = source.operand(context, self.dtype(), self.dtype())?;
        let Some(place) = self.destination(context)? else { return Ok(()) };
        context.check_backlog()?;
        let is_gapless = place.span.len() == self.bytes();
        if tape.is_some() && !self.requires_grad() {
            place.span.note_cut(next_cut(), is_gapless);
        } else if is_gapless {
            place.span.clear_cuts();
        }
        context.defer([(place, node)])
    }

    /// Its memory unless that is empty, once earlier assignments to it have started.
    fn destination(&self, context: &Context) -> Result<Option<Place>> {
        let place = self.claim(context)?;
        let Span { storage, bytes } = &place.span;
        storage.check_gate_for(Access::Write, bytes).map_err(|cause| cause.context(self))?;
        if bytes.is_empty() {
            return Ok(None);
        }
        Watch::of(&place.span).prepare(Access::Read, bytes)?;
        storage.announce_to_aliases(Access::Write, bytes)?;
        Ok(Some(place))
    }

    /// Its memory, for the caller's own code: a kernel on the context's stream, or on the CPU the
    /// calling thread, for which this waits.
    pub fn lend(&self, context: &Context, access: Access) -> Result<Place> {
        if access == Access::Write {
            self.check_no_history(context)?;
        }
        let (place, stream) = (self.begin(context, access)?, context.stream());
        place.span.storage.disclose();
        match stream.device().gpu() {
            Some(_) => stream.enqueue(&[(&place.span.storage, access)], |_| Ok(()))?,
            None => place.span.storage.wait_for_streams(access, &stream.deadline())?,
        }
        Ok(place)
    }
}

impl Context {
    /// Assigns values without histories to separate tensors. If one is refused, none takes place.
    pub fn assign_together(self: &Arc<Self>, writes: Vec<(&Tensor, Arc<Node>)>) -> Result<()> {
        let mut placed = Vec::with_capacity(writes.len());
        for (tensor, node) in writes {
            tensor.check_writable(self)?;
            placed.extend(tensor.destination(self)?.map(|place| (place, node.cast(tensor.dtype()))));
        }
        let mut starts: Vec<_> = placed.iter().map(|(place, _)| place.address()).collect();
        starts.sort_unstable();
        ensure!(
            starts.windows(2).all(|pair| pair[0] != pair[1]),
            InvalidArgument,
            "two of the tensors to be written are the same memory"
        );
        self.defer(placed)
    }

    fn defer(self: &Arc<Self>, writes: impl IntoIterator<Item = (Place, Arc<Node>)>) -> Result<()> {
        let (mut agenda, mut shared, mut is_due) = (self.agenda.lock(), SmallVec::<[_; 1]>::new(), false);
        let writes = writes.into_iter();
        heap::reserve(&mut agenda.assignments, writes.size_hint().0)?;
        for (place, value) in writes {
            place.span.log_write();
            let node = value.view(&View::Broadcast(place.layout.shape)).copy();
            is_due |= Watch::defer(&place, &node, self) > MAX_DEFERRED_IN_STORAGE;
            is_due |= node.is_overdue() || agenda.assignments.len() >= MAX_DEFERRED;
            shared.extend(place.span.storage.is_shared().then(|| Arc::clone(&place.span.storage)));
            agenda.assignments.push(Assignment { node, place, owner: thread_number() });
        }
        drop(agenda);
        if is_due || !shared.is_empty() {
            self.start_assignments()?;
        }
        self.await_shared(shared.iter())
    }

    /// Waits for the CPU's writes to those of the storages that others may read without asking.
    pub(super) fn await_shared<'a>(&self, written: impl Iterator<Item = &'a Arc<Storage>>) -> Result<()> {
        for storage in written.filter(|storage| storage.is_shared() && self.device().gpu().is_none()) {
            storage.wait_for_streams(Access::Read, &self.stream().deadline())?;
            storage.vouch(Access::Read)?;
        }
        Ok(())
    }
}
