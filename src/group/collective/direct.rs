//! All-reduce with no copy: each rank reads its share from all inputs, and writes it to all outputs.

use super::rounds::share_of;
use super::{Collective, Operation, Run};
use crate::error::{Result, error};
use crate::group::buffer::{Buffer, Bytes};
use crate::group::reduce::{Fold, Reduction, reduce_on_host};
use crate::group::wire::{Exposure, Frame, Mapped, Ring};

/// Of the input, and of the output unless that is the same.
pub type Exposures = (Exposure, Option<Exposure>);

/// Between looks at the group's health, so that a rank that was given up on stops writing.
const BLOCK: usize = 256 << 10;

impl Run<'_> {
    pub(super) fn expose(&self) -> Option<Exposures> {
        let Collective { operation: Operation::AllReduce(_), input, output } = self.collective else {
            return None;
        };
        let expose = |buffer: &Buffer| {
            let span = buffer.span.as_ref().filter(|span| span.storage.file_offset().is_some())?;
            self.mesh.plane.lock().channels.wire.expose(span)
        };
        Some((expose(input)?, if input.bytes == output.bytes { None } else { Some(expose(output)?) }))
    }

    fn map(&self, peer: usize) -> Result<Option<Mapped>> {
        let mut arrival = self.receive(peer, None)?;
        let (mut descriptor, len) = ([0_u8; Frame::INLINE], arrival.payload().len().min(Frame::INLINE));
        if len == 0 {
            return Ok(None);
        }
        // SAFETY: the array outlives the copy.
        let room = unsafe { Bytes::new(descriptor.as_mut_ptr() as usize, len, false) };
        self.mesh.copier.copy(arrival.payload().part(0..len), room)?;
        let mapped = self.mesh.plane.lock().channels.wire.map(peer, &descriptor[..len], false);
        let fits = |mapped: &Mapped| mapped.bytes.len() == self.collective.input.bytes.len();
        let mapped = mapped.and_then(|mapped| {
            mapped.filter(fits).ok_or_else(|| error!(Network, "cannot map rank {peer}'s tensor"))
        });
        mapped.map(Some).map_err(|cause| self.mesh.control.fail_engine(self.need(Some(peer)), cause))
    }

    pub(super) fn all_reduce_directly(&mut self, reduction: Reduction, exposures: Exposures) -> Result<()> {
        let result = self.reduce_own_share(reduction, &exposures).and_then(|()| self.agree(None));
        if result.is_err() {
            self.workspace.quarantine.extend(self.collective.output.span.clone());
        }
        result
    }

    fn reduce_own_share(&mut self, reduction: Reduction, (of_input, of_output): &Exposures) -> Result<()> {
        let Collective { input, output, .. } = self.collective;
        for descriptor in
            [&of_input.descriptor[..], of_output.as_ref().map_or(&[], |exposure| &exposure.descriptor)]
        {
            // SAFETY: the descriptor outlives the sends.
            let bytes = unsafe { Bytes::new(descriptor.as_ptr() as usize, descriptor.len(), false) };
            self.peers().try_for_each(|peer| self.send(peer, Ring::Collective, bytes))?;
        }
        let (mut inputs, mut outputs) = (vec![input.bytes; self.size], vec![output.bytes; self.size]);
        let mut mappings = Vec::new();
        for peer in self.peers() {
            let their_input =
                self.map(peer)?.ok_or_else(|| error!(Format, "rank {peer} sent a malformed step"))?;
            let their_output = self.map(peer)?;
            (inputs[peer], outputs[peer]) =
                (their_input.bytes, their_output.as_ref().unwrap_or(&their_input).bytes);
            mappings.push((their_input, their_output));
        }
        let (len, fold) = (input.bytes.len(), Fold::new(reduction, input.dtype, self.size));
        let share = share_of(len, self.size);
        let own = (self.rank * share).min(len)..((self.rank + 1) * share).min(len);
        for start in own.clone().step_by(BLOCK) {
            self.mesh.control.check(self.need(None))?;
            let block = |all: &[Bytes]| -> Vec<_> {
                all.iter().map(|bytes| bytes.part(start..own.end.min(start + BLOCK))).collect()
            };
            reduce_on_host(fold, &block(&inputs), &block(&outputs));
        }
        self.steps += 2;
        // What the peers read from us, and what we wrote to them.
        self.mesh.plane.lock().channels.traffic.bytes_sent +=
            (len - own.len() + own.len() * (self.size - 1)) as u64;
        Ok(())
    }
}
