//! What the host does with an exchange while it owns it.

use std::ops::Range;

use super::buffer::BufferSpec;
use super::{Exchange, Inner, Side, bulk};
use crate::device::Access;
use crate::error::{Result, ensure};
use crate::sync::wait::Deadline;

impl Inner {
    /// # Safety
    /// As for [`Exchange::new`].
    unsafe fn reshape(&mut self, index: usize, extent: BufferSpec, deadline: &Deadline) -> Result<()> {
        self.require(Side::Host)?;
        self.require_unheld(
            self.contents.buffer(index)?.host.iter().map(|place| &*place.block),
            Access::Write,
        )?;
        // SAFETY: the caller keeps adopted memory valid until it is replaced or released.
        unsafe { self.contents.reshape(index, extent, deadline) }?;
        let buffer = self.contents.buffer(index)?;
        for side in [Side::Host, Side::Device] {
            buffer.place(side).iter().for_each(|place| place.block.storage.set_gate(self.gate(side)));
        }
        Ok(())
    }
}

impl Exchange {
    /// The address of the host struct, which the caller may read and write until the next move.
    pub fn host(&self) -> Result<usize> {
        let mut inner = self.lock()?;
        inner.require(Side::Host)?;
        let deadline = self.stream.deadline();
        for block in inner.contents.blocks(Side::Host) {
            block.storage.disclose();
            block.announce(Access::Write)?;
            block.storage.wait_for_streams(Access::Write, &deadline)?;
        }
        // A pointer that is wrong, and not just null, is for the next move to report.
        let _ = inner.contents.check_pointers();
        Ok(inner.contents.callers_host_struct())
    }

    /// Gives a buffer another size. It stays where it is if there is room.
    pub fn resize(&self, index: usize, len: usize) -> Result<()> {
        let mut inner = self.lock()?;
        let buffer = inner.contents.buffer(index)?;
        let kept = |side| {
            let place = buffer.place(side).filter(|place| place.block.adopted && len <= place.room);
            place.map(|place| place.address())
        };
        let extent = BufferSpec { len, host: kept(Side::Host), device: kept(Side::Device) };
        // SAFETY: it names only memory that the buffer has adopted already.
        unsafe { inner.reshape(index, extent, &self.stream.deadline()) }
    }

    /// # Safety
    /// As for [`Exchange::new`].
    pub unsafe fn adopt(&self, index: usize, extent: BufferSpec) -> Result<()> {
        // SAFETY: the caller keeps adopted memory valid until it is replaced or released.
        unsafe { self.lock()?.reshape(index, extent, &self.stream.deadline()) }
    }

    /// Says that the owning side has changed these bytes, and of this buffer no unmarked ones.
    pub fn mark_dirty(&self, index: usize, start: usize, len: usize) -> Result<()> {
        let mut inner = self.lock()?;
        let owner = inner.owner;
        inner.require(owner)?;
        let range = inner.contents.range(index, start, len)?;
        let buffer = &mut inner.contents.buffers[index];
        let (destination, name) =
            if owner == Side::Host { (Side::Device, "device") } else { (Side::Host, "host") };
        let moves = buffer.direction.moves_to(destination);
        ensure!(
            moves,
            InvalidArgument,
            "buffer {index} never moves to the {name}; declare it with that direction"
        );
        buffer.dirty.check_room(1)?;
        buffer.dirty.exact = true;
        buffer.dirty.add(range);
        Ok(())
    }

    /// Says that the owning side has changed nothing but what is marked, in any buffer.
    pub fn mark_rest_clean(&self) -> Result<()> {
        let mut inner = self.lock()?;
        let owner = inner.owner;
        inner.require(owner)?;
        inner.contents.buffers.iter_mut().for_each(|buffer| buffer.dirty.exact = true);
        Ok(())
    }

    /// Copies host memory into a buffer. With `send`, which needs the whole buffer, each part goes
    /// on to the device at once, and the next move takes only what is marked dirty afterwards.
    ///
    /// # Safety
    /// `source` has `len` bytes.
    pub unsafe fn import(
        &self,
        index: usize,
        start: usize,
        source: usize,
        len: usize,
        send: bool,
    ) -> Result<()> {
        let mut inner = self.lock()?;
        inner.require(Side::Host)?;
        let contents = &mut inner.contents;
        let range = contents.range(index, start, len)?;
        let (host, device) =
            (contents.span(index, Side::Host)?.part(range.clone()), contents.span(index, Side::Device)?);
        contents.mark_written(Side::Host)?;
        let buffer = &mut contents.buffers[index];
        buffer.dirty.check_room(1)?;
        if send {
            let size = buffer.len;
            ensure!(
                len == size,
                InvalidArgument,
                "sending at once needs all {size} bytes of buffer {index}, not {len}"
            );
            ensure!(
                buffer.direction.moves_to(Side::Device),
                InvalidArgument,
                "buffer {index} never moves to the device"
            );
            self.stream.check_uncaptured()?;
            device.storage.announce(Access::Write, &device.bytes)?;
            // Until every part is on its way, the device side holds a mixture.
            buffer.fresh = true;
        }
        // As the owner, which marks the bytes itself.
        host.storage.announce(Access::Write, &host.bytes)?;
        host.storage.wait_for_streams(Access::Write, &self.stream.deadline())?;
        let forward = |part: Range<usize>| {
            if send { self.stream.copy(&host.part(part.clone()), &device.part(part)) } else { Ok(()) }
        };
        // SAFETY: the span is idle, and the source can be read for its length.
        unsafe { bulk::copy(source, host.address(), len, forward) }?;
        host.clear_cuts();
        if send {
            device.clear_cuts();
            buffer.dirty.clear();
            (buffer.fresh, buffer.dirty.exact) = (false, true);
        } else {
            buffer.dirty.add(range);
        }
        Ok(())
    }

    /// Copies part of a buffer to host memory.
    ///
    /// # Safety
    /// `destination` has `len` bytes.
    pub unsafe fn export(&self, index: usize, start: usize, destination: usize, len: usize) -> Result<()> {
        let mut inner = self.lock()?;
        inner.require(Side::Host)?;
        let host = inner.contents.span(index, Side::Host)?.part(inner.contents.range(index, start, len)?);
        host.begin_on_host(Access::Read, &self.stream.deadline())?;
        // SAFETY: no work writes the span, and the destination can be written for its length.
        unsafe { bulk::copy(host.address(), destination, len, |_| Ok(())) }
    }
}
