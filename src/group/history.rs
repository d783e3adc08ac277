//! No gradient flows through a payload. So memory that receives values with a history is marked as an assignment
//! would mark it, and a backward pass through it fails.

use super::buffer::Buffer;
use super::collective::{Collective, CollectiveOp};
use crate::device::{Span, cuts_so_far};
use crate::tensor::Lineage;

impl Buffer {
    /// Its first `len` bytes are overwritten, by values that leave a history behind or by plain ones.
    #[inline]
    pub(super) fn note_history(&self, len: usize, is_cut: bool) {
        if is_cut || cuts_so_far() > 0 {
            self.change_cuts(len, is_cut);
        }
    }

    #[cold]
    fn change_cuts(&self, len: usize, is_cut: bool) {
        let note = |span: &Span| if is_cut { span.note_cut(true) } else { span.clear_cuts() };
        match &self.span {
            // A parameter may be given any value.
            _ if len == 0 || self.lineage == Lineage::Parameter => {}
            Some(span) if is_cut || span.storage.has_cuts() => note(&span.part(0..len)),
            Some(_) => {}
            None => Span::shared_at(self.bytes.address()..self.bytes.address() + len).iter().for_each(note),
        }
    }

    /// Whether other ranks are told of its history. A parameter that they get is a copy of the weights.
    #[inline]
    pub(super) fn sends_history(&self) -> bool {
        self.lineage == Lineage::Computed
    }
}

impl Collective {
    /// Whether `rank` reads its input, and whether it writes its output.
    #[inline]
    fn roles(&self, rank: usize) -> (bool, bool) {
        match self.operation {
            CollectiveOp::Broadcast { root } => (rank == root, rank != root),
            _ => (true, true),
        }
    }

    /// Comes before the call, so that ops which are recorded while it runs know what its own input brings.
    #[inline]
    pub fn note_own_history(&self, rank: usize) {
        if self.input.lineage == Lineage::Constant && cuts_so_far() == 0 {
            return;
        }
        let (reads, writes) = self.roles(rank);
        let is_cut = reads && self.input.lineage != Lineage::Constant;
        let keeps_input = reads && self.input.bytes == self.output.bytes;
        if writes && !keeps_input && self.refusal.is_none() {
            self.output.note_history(self.output.bytes.len(), is_cut);
        }
    }

    #[inline]
    pub(super) fn sends_history(&self, rank: usize) -> bool {
        self.input.sends_history() && self.roles(rank).0
    }

    /// Some rank [sends a history](Self::sends_history).
    #[cold]
    pub(super) fn receive_history(&self, rank: usize) {
        if self.roles(rank).1 {
            self.output.note_history(self.output.bytes.len(), true);
        }
    }
}
