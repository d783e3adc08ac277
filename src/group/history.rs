//! No gradient flows through a payload. So memory that receives values with a history is marked as an assignment
//! would mark it, and a backward pass through it fails.

use super::buffer::Buffer;
use super::collective::{Collective, CollectiveOp};
use crate::device::{Span, cuts_so_far, next_cut};
use crate::tensor::Lineage;

impl Buffer {
    /// Its first `len` bytes are overwritten, by values that leave a history behind or by plain ones.
    #[inline]
    pub(super) fn note_history(&self, len: usize, is_cut: bool) {
        if is_cut || self.span.as_ref().map_or_else(|| cuts_so_far() > 0, |span| span.storage.has_cuts()) {
            let number = is_cut.then(|| self.cut.unwrap_or_else(next_cut));
            self.change_cuts(len, |span| {
                number.map_or_else(|| span.clear_cuts(), |it| span.note_cut(it, true))
            });
        }
    }

    #[cold]
    fn change_cuts(&self, len: usize, change: impl Fn(&Span)) {
        match &self.span {
            // A parameter may be given any value.
            _ if len == 0 || self.lineage == Lineage::Parameter => {}
            Some(span) => change(&span.part(0..len)),
            None => Span::shared_at(self.bytes.address()..self.bytes.address() + len).iter().for_each(change),
        }
    }

    /// Whether other ranks are told of its history. A parameter that they get is a copy of the weights.
    #[inline]
    pub(super) fn sends_history(&self) -> bool {
        self.lineage == Lineage::Computed
    }
}

impl Collective {
    #[inline]
    fn reads_input(&self, rank: usize) -> bool {
        !matches!(self.operation, CollectiveOp::Broadcast { root } if rank != root)
    }

    #[inline]
    pub(super) fn writes_output(&self, rank: usize) -> bool {
        self.operation != CollectiveOp::Broadcast { root: rank }
    }

    /// Comes before the call, so that ops which are recorded while it runs know what its own input brings.
    #[inline]
    pub fn note_own_history(&mut self, rank: usize, in_background: bool) {
        let (Self { input, output, .. }, reads) = (&*self, self.reads_input(rank));
        if !self.writes_output(rank) || self.refusal.is_some() {
            return;
        }
        // The other ranks get a scattered parameter as a constant, and the root must not fail alone.
        let is_scatter = matches!(self.operation, CollectiveOp::Scatter { .. });
        let is_cut =
            reads && if is_scatter { input.sends_history() } else { input.lineage != Lineage::Constant };
        if !reads || input.bytes != output.bytes {
            output.note_history(output.bytes.len(), is_cut);
        }
        if in_background {
            let number = next_cut();
            output.change_cuts(output.bytes.len(), |span| span.expect_cut(number));
            self.output.cut = Some(number);
        }
    }

    #[inline]
    pub(super) fn sends_history(&self, rank: usize) -> bool {
        self.input.sends_history() && self.reads_input(rank)
    }

    /// Some rank [sends a history](Self::sends_history).
    #[cold]
    pub(super) fn receive_history(&self, rank: usize) {
        let (output, len) = (&self.output, self.output.bytes.len());
        match output.cut {
            _ if !self.writes_output(rank) => {}
            Some(number) => output.change_cuts(len, |span| span.confirm_cut(number)),
            None => output.note_history(len, true),
        }
    }
}
