//! Moves, and the fewest copies that make them.

use std::ops::Range;
use std::sync::Arc;

use super::buffer::{ALIGNMENT, ExchangeBuffer};
use super::contents::ExchangeMemory;
use super::{Exchange, Inner, Side};
use crate::device::{Access, CopyKind, Mark, Queue, Stream};
use crate::error::Result;
use crate::sync::wait::Deadline;

impl Side {
    fn access_in_move_to(self, destination: Self) -> Access {
        if self == destination { Access::Write } else { Access::Read }
    }
}

/// Bytes to copy between the sides.
struct CopyRange {
    host: usize,
    device: usize,
    len: usize,
    /// It lies in the slabs with only padding before it; with only padding after it.
    joins: (bool, bool),
}

/// Enqueues pieces, joining neighbours into one copy.
struct CopyCoalescer<'a> {
    stream: &'a Stream,
    queue: Queue<'a>,
    destination: Side,
    run: Option<CopyRange>,
}

impl CopyCoalescer<'_> {
    fn add(&mut self, piece: CopyRange) -> Result<()> {
        if let Some(run) = self.run.as_mut().filter(|run| run.joins.1 && piece.joins.0) {
            let distance = (run.host + run.len).next_multiple_of(ALIGNMENT) - run.host;
            if (piece.host, piece.device) == (run.host + distance, run.device + distance) {
                (run.len, run.joins.1) = (distance + piece.len, piece.joins.1);
                return Ok(());
            }
        }
        self.flush()?;
        self.run = Some(piece);
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        let Some(CopyRange { host, device, len, .. }) = self.run.take() else { return Ok(()) };
        // SAFETY: a piece lies in one block on each side, and the move declares all blocks.
        unsafe {
            match self.destination {
                Side::Device => self.stream.copy_by(CopyKind::ToDevice, self.queue, host, device, len),
                Side::Host => self.stream.copy_by(CopyKind::ToHost, self.queue, device, host, len),
            }
        }
    }
}

impl ExchangeBuffer {
    #[inline]
    fn for_each_moving_part(
        &self,
        destination: Side,
        mut visit: impl FnMut(&Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let changed = destination == Side::Device || self.device.block.was_written();
        if self.len > 0 && (self.fresh || (changed && !self.dirty.exact)) {
            visit(&(0..self.len))
        } else {
            self.dirty.ranges().iter().try_for_each(visit)
        }
    }
}

impl ExchangeMemory {
    /// Bytes that have lost a gradient history have lost it on the other side too.
    fn move_cuts(&self, destination: Side) -> Result<()> {
        if !self.blocks.iter().flatten().any(|block| block.storage.has_cuts()) {
            return Ok(());
        }
        let buffers = self.buffers.iter().enumerate();
        for (index, buffer) in buffers.filter(|(_, buffer)| buffer.direction.moves_to(destination)) {
            let (from, to) = (self.span(index, destination.other())?, self.span(index, destination)?);
            buffer.for_each_moving_part(destination, |part| {
                to.part(part.clone()).copy_cuts_of(&from.part(part.clone()));
                Ok(())
            })?;
        }
        Ok(())
    }

    fn copy_buffers(&self, copier: &mut CopyCoalescer) -> Result<()> {
        let destination = copier.destination;
        for buffer in self.order.iter().map(|&index| &self.buffers[index]) {
            let Some(host) = buffer.host.as_ref().filter(|_| buffer.direction.moves_to(destination)) else {
                continue;
            };
            let packed = std::ptr::eq(&*host.block, self.slab(Side::Host))
                && std::ptr::eq(&*buffer.device.block, self.slab(Side::Device));
            let piece = |range: &Range<usize>| CopyRange {
                host: host.address() + range.start,
                device: buffer.device.address() + range.start,
                len: range.len(),
                joins: (packed && range.start == 0, packed && range.end == buffer.len),
            };
            buffer.for_each_moving_part(destination, |range| copier.add(piece(range)))?;
        }
        copier.flush()
    }

    /// Clears the device side of new buffers that no move fills.
    fn clear_fresh(&self, queue: Queue) -> Result<()> {
        let needs_zeros = |buffer: &&ExchangeBuffer| {
            buffer.fresh
                && buffer.len > 0
                && !buffer.direction.moves_to(Side::Device)
                && !buffer.device.block.adopted
        };
        // SAFETY: the place holds the buffer's length, and the move declares its block.
        let clear =
            |buffer: &ExchangeBuffer| unsafe { Stream::zero_raw(queue, buffer.device.address(), buffer.len) };
        self.buffers.iter().filter(needs_zeros).try_for_each(clear)
    }

    /// Marks what tensors and transfers have written on `side`, so that it moves beside the caller's marks.
    pub(super) fn mark_written(&mut self, side: Side) -> Result<()> {
        for block in &self.blocks[side as usize] {
            let count = block.storage.written_count();
            if count > 0 {
                self.buffers.iter().try_for_each(|buffer| buffer.dirty.check_room(count))?;
            }
            let Some(written) = block.storage.take_written() else { continue };
            for buffer in &mut self.buffers {
                let place = buffer.place(side).filter(|place| Arc::ptr_eq(&place.block, block));
                let Some(start) = place.map(|place| place.start) else { continue };
                let parts = written.within(start..start + buffer.len);
                parts.for_each(|part| buffer.dirty.add(part.start - start..part.end - start));
            }
        }
        Ok(())
    }

    fn enqueue_move(&mut self, stream: &Arc<Stream>, destination: Side, fields: bool) -> Result<Mark> {
        self.mark_written(destination.other())?;
        let marked = self.buffers.iter_mut().filter(|buffer| buffer.dirty.ranges().len() > 1);
        marked.for_each(|buffer| buffer.dirty.merge());
        let uses = |side: Side| {
            self.blocks(side).map(move |block| (&*block.storage, side.access_in_move_to(destination)))
        };
        let moved = stream.enqueue_marked(uses(Side::Host).chain(uses(Side::Device)), true, |queue| {
            let mut copier = CopyCoalescer { stream, queue, destination, run: None };
            let (device, len, outbound) =
                (self.device_struct(), self.struct_bytes, destination == Side::Device);
            if outbound && !self.options.uninitialized {
                self.clear_fresh(queue)?;
            }
            if fields {
                let host = if outbound { self.image() } else { self.host_struct() };
                copier.add(CopyRange { host, device, len, joins: (false, outbound) })?;
            }
            self.copy_buffers(&mut copier)
        })?;
        self.move_cuts(destination)?;
        for buffer in &mut self.buffers {
            buffer.dirty.clear();
            buffer.fresh = false;
        }
        Ok(moved)
    }

    /// Starts deferred assignments to the source, and lets lazy tensors keep what the move overwrites.
    fn announce_move(&self, destination: Side) -> Result<()> {
        let announce = |side: Side| {
            self.blocks(side).try_for_each(|block| block.announce(side.access_in_move_to(destination)))
        };
        announce(Side::Host).and_then(|()| announce(Side::Device))
    }
}

impl Inner {
    fn leave_host(&mut self, stream: &Arc<Stream>) -> Result<Mark> {
        let contents = &mut self.contents;
        contents.check_pointers()?;
        contents.announce_move(Side::Device)?;
        contents.refresh_image();
        let moved =
            contents.expose_host(false).and_then(|()| contents.enqueue_move(stream, Side::Device, true));
        match moved {
            Ok(_) => contents.blocks(Side::Device).for_each(|block| block.note_arrival()),
            Err(_) => contents.expose_host(true)?,
        }
        moved
    }

    fn leave_device(&mut self, stream: &Arc<Stream>, fields: bool) -> Result<Mark> {
        // The move itself marks the end of a loan to its own stream.
        let elsewhere = |holder: &Arc<Stream>| !Arc::ptr_eq(holder, stream);
        if self.loans.iter().any(|(holder, _)| elsewhere(holder)) {
            stream.check_uncaptured()?;
            self.end_loans(false, |holder, _| elsewhere(holder))?;
        }
        self.contents.announce_move(Side::Host)?;
        let moved = self.contents.enqueue_move(stream, Side::Host, fields)?;
        self.loans.clear();
        self.fields_returning = fields;
        Ok(moved)
    }

    fn begin_move(&mut self, stream: &Arc<Stream>, destination: Side, fields: bool) -> Result<&Mark> {
        self.require(destination.other())?;
        self.require_unheld(self.contents.blocks(self.owner), Access::Write)?;
        let moved = match destination {
            Side::Device => self.leave_host(stream),
            Side::Host => self.leave_device(stream, fields),
        };
        let begun = moved.map(|moved| (self.owner, self.pending) = (destination, Some(moved)));
        // Even a move that failed may have ended loans.
        self.set_gates();
        begun.map(|()| self.pending.as_ref().expect("it has just begun"))
    }
}

impl Exchange {
    /// Starts a move on `stream`. On the way to the host, `fields` brings the struct's own fields too.
    pub fn start_move(&self, stream: &Arc<Stream>, destination: Side, fields: bool) -> Result<()> {
        self.check_device(stream)?;
        self.lock()?.begin_move(stream, destination, fields).map(drop)
    }

    /// A move on the exchange's own stream. After a time-out it is still pending.
    pub fn move_now(&self, destination: Side, fields: bool, deadline: &Deadline) -> Result<()> {
        let mut inner = self.lock()?;
        let pending = inner.begin_move(&self.stream, destination, fields)?;
        // A CPU stream that is idle has made a short copy already.
        if pending.is_known_done() {
            return inner.settle();
        }
        let pending = pending.clone();
        drop(inner);
        self.wait_for_move(&pending, deadline)
    }
}
