//! An exchange's memory: the struct on both sides, and its buffers.
//!
//! ```text
//! host slab:    image  | to device | both | to host | host struct
//! device slab:  struct | to device | both | to host | scratch
//! ```

use std::ops::Range;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::block::Allocation;
use super::buffer::{
    ALIGNMENT, BufferLocation, BufferSpec, Declaration, ExchangeBuffer, Invalid, MoveDirection, PerBuffer,
};
use super::dirty::Dirty;
use super::{Side, bulk};
use crate::device::{Access, Device, Pool, Span, heap};
use crate::error::Result;
use crate::sync::wait::Deadline;

#[derive(Clone, Copy, Debug, Default)]
pub struct ExchangeOptions {
    /// New buffer bytes are left as they are found.
    pub uninitialized: bool,
    /// Host pointers fault while the exchange is not on the host.
    pub guard: bool,
}

pub struct ExchangeMemory {
    device: &'static Device,
    pub options: ExchangeOptions,
    pub struct_bytes: usize,
    pub(super) buffers: Vec<ExchangeBuffer>,
    /// The buffers' indices, in the order of the slabs.
    pub order: PerBuffer<usize>,
    /// For each side its slab, and then the blocks of buffers outside that.
    pub(super) blocks: [Blocks; 2],
    host_struct_start: usize,
}

type Blocks = SmallVec<[Arc<Allocation>; 1]>;

fn padded(len: usize) -> usize {
    len.next_multiple_of(ALIGNMENT)
}

/// The offset in the side's slab of each buffer that lies there, and the end of the last.
#[inline(always)]
fn pack(
    declared: &[Declaration],
    order: &[usize],
    side: Side,
    start: usize,
) -> (PerBuffer<Option<usize>>, usize) {
    let (mut starts, mut end) = (smallvec![None; declared.len()], start);
    for &index in order {
        let Declaration { direction, extent, .. } = declared[index];
        if extent.adopts(side).is_none() && (side == Side::Device || direction != MoveDirection::Scratch) {
            starts[index] = Some(end);
            end += padded(extent.len);
        }
    }
    (starts, end)
}

impl ExchangeMemory {
    /// It often runs from a cold cache, where each function out of line costs more than its work. So its steps
    /// are inlined.
    ///
    /// # Safety
    /// Adopted memory is valid until it is replaced or [`ExchangeMemory::release_foreign`] returns.
    pub unsafe fn new(
        device: &'static Device,
        struct_bytes: usize,
        declared: &[Declaration],
        options: ExchangeOptions,
    ) -> Result<Self> {
        Declaration::check_all(struct_bytes, declared)?;
        let mut order: PerBuffer<_> = (0..declared.len()).collect();
        order.sort_by_key(|&index| declared[index].direction);
        let (host_starts, host_struct_start) = pack(declared, &order, Side::Host, padded(struct_bytes));
        let (device_starts, device_len) = pack(declared, &order, Side::Device, padded(struct_bytes));
        let host_len = host_struct_start + struct_bytes;
        let mut blocks: [Blocks; 2] = [
            smallvec![Allocation::allocate(device, Side::Host, host_len, options.guard)?],
            smallvec![Allocation::allocate(device, Side::Device, device_len, false)?],
        ];
        let cleared = if options.uninitialized { host_struct_start } else { 0 };
        // SAFETY: the slab is new, idle and that long.
        unsafe { bulk::zero(blocks[0][0].storage.address() + cleared, host_len - cleared) }?;

        // The slabs may have taken what was free.
        heap::check_room(declared.len(), Declaration::BOOKKEEPING_BYTES)?;
        let mut buffers = Vec::with_capacity(declared.len());
        for (index, &Declaration { offset, direction, extent }) in declared.iter().enumerate() {
            let mut place = |side: Side, start: Option<usize>| -> Result<Option<BufferLocation>> {
                let blocks = &mut blocks[side as usize];
                let Some(address) = extent.adopts(side) else {
                    let room = padded(extent.len);
                    return Ok(start.map(|start| BufferLocation {
                        block: Arc::clone(&blocks[0]),
                        start,
                        room,
                    }));
                };
                // SAFETY: the caller keeps adopted memory valid until it is replaced or released.
                let block = unsafe { Allocation::adopt(device, side, address, extent.len) }?;
                blocks.push(Arc::clone(&block));
                Ok(Some(BufferLocation::whole(block)))
            };
            let host = place(Side::Host, host_starts[index])?;
            let device = place(Side::Device, device_starts[index])?.expect("every buffer has a device side");
            buffers.push(ExchangeBuffer {
                offset,
                direction,
                len: extent.len,
                host,
                device,
                dirty: Dirty::default(),
                fresh: true,
            });
        }
        let contents = Self { device, options, struct_bytes, buffers, order, blocks, host_struct_start };
        contents.write_pointers(Side::Host);
        Ok(contents)
    }

    pub(super) fn blocks(&self, side: Side) -> impl Iterator<Item = &Allocation> + Clone {
        self.blocks[side as usize].iter().map(|block| &**block)
    }

    pub(super) fn slab(&self, side: Side) -> &Allocation {
        &self.blocks[side as usize][0]
    }

    pub(super) fn buffer(&self, index: usize) -> Result<&ExchangeBuffer> {
        Ok(self.buffers.get(index).ok_or(Invalid::NoSuchBuffer { index, count: self.buffers.len() })?)
    }

    /// `len` bytes from `start`, if the buffer has them.
    pub fn range(&self, index: usize, start: usize, len: usize) -> Result<Range<usize>> {
        let size = self.buffer(index)?.len;
        let end = start.checked_add(len).filter(|&end| end <= size);
        Ok(start..end.ok_or(Invalid::PastTheEnd { index, start, len, size })?)
    }

    pub fn span(&self, index: usize, side: Side) -> Result<Span> {
        let buffer = self.buffer(index)?;
        let place = buffer.place(side).ok_or(Invalid::NoHostSide(index))?;
        Ok(place.span(buffer.len))
    }

    pub fn device_struct(&self) -> usize {
        self.slab(Side::Device).storage.address()
    }

    /// The host's copy of the device struct.
    pub fn image(&self) -> usize {
        self.slab(Side::Host).storage.address()
    }

    pub fn host_struct(&self) -> usize {
        self.image() + self.host_struct_start
    }

    pub fn callers_host_struct(&self) -> usize {
        self.slab(Side::Host).callers_address() + self.host_struct_start
    }

    pub fn expose_host(&self, exposed: bool) -> Result<()> {
        self.blocks(Side::Host).try_for_each(|block| block.expose(exposed))
    }

    fn pointer_field(&self, buffer: &ExchangeBuffer, side: Side) -> *mut usize {
        (buffer.offset + if side == Side::Host { self.host_struct() } else { self.image() }) as *mut usize
    }

    fn write_pointer(&self, buffer: &ExchangeBuffer, side: Side) {
        // SAFETY: offsets were checked to be aligned and inside the struct, and no move is using it.
        unsafe { self.pointer_field(buffer, side).write(buffer.pointer(side)) };
    }

    /// Sets the pointers of the host struct, or of the image. No move may be pending.
    pub fn write_pointers(&self, side: Side) {
        self.buffers.iter().for_each(|buffer| self.write_pointer(buffer, side));
    }

    /// Mends pointers that an assignment to the whole struct has nulled. Any other change would
    /// have sent the caller's writes to memory that never moves, and is reported.
    pub fn check_pointers(&self) -> Result<()> {
        for (index, buffer) in self.buffers.iter().enumerate() {
            // SAFETY: offsets were checked to be aligned and inside the struct, and no move is using it.
            let (found, ours) =
                (unsafe { self.pointer_field(buffer, Side::Host).read() }, buffer.pointer(Side::Host));
            match found {
                _ if found == ours => {}
                0 => self.write_pointer(buffer, Side::Host),
                _ => return Err(Invalid::PointerChanged { index, offset: buffer.offset, ours, found }.into()),
            }
        }
        Ok(())
    }

    /// Makes the image from the host struct's present fields.
    pub fn refresh_image(&self) {
        // SAFETY: both lie apart in the host slab, and no move is using them.
        unsafe {
            (self.image() as *mut u8).copy_from_nonoverlapping(self.host_struct() as _, self.struct_bytes)
        };
        self.write_pointers(Side::Device);
    }

    /// Gives a buffer another size, or other memory. The library's host memory keeps the contents.
    ///
    /// # Safety
    /// As for [`ExchangeMemory::new`].
    pub unsafe fn reshape(&mut self, index: usize, extent: BufferSpec, deadline: &Deadline) -> Result<()> {
        let buffer = self.buffer(index)?;
        extent.check(index, buffer.direction)?;
        for old in buffer.host.iter().chain([&buffer.device]) {
            old.block.storage.announce(Access::Write, &(old.start..old.start + old.room))?;
            old.block.storage.wait_for_streams(Access::Write, deadline)?;
        }
        let successor = |side: Side, old: &BufferLocation| -> Result<BufferLocation> {
            let block = match extent.adopts(side) {
                Some(address) if old.block.adopted && address == old.address() && extent.len <= old.room => {
                    return Ok(old.clone());
                }
                Some(address) => {
                    old.block.unpin_under(address, extent.len);
                    // SAFETY: the caller keeps adopted memory valid until it is replaced or released.
                    unsafe { Allocation::adopt(self.device, side, address, extent.len) }?
                }
                None if !old.block.adopted && extent.len <= old.room => return Ok(old.clone()),
                None => {
                    let guard = self.options.guard;
                    Allocation::allocate(self.device, side, Pool::capacity_for(extent.len), guard)?
                }
            };
            Ok(BufferLocation::whole(block))
        };
        let host = buffer.host.as_ref().map(|old| successor(Side::Host, old)).transpose()?;
        let device = successor(Side::Device, &buffer.device)?;
        if let Some((old, new)) =
            buffer.host.as_ref().zip(host.as_ref()).filter(|(_, new)| !new.block.adopted)
        {
            let kept = buffer.len.min(extent.len);
            // SAFETY: both places are idle, and hold their buffer's length.
            unsafe {
                if old.address() != new.address() {
                    bulk::copy(old.address(), new.address(), kept, |_| Ok(()))?;
                }
                if !self.options.uninitialized {
                    bulk::zero(new.address() + kept, extent.len - kept)?;
                }
            }
            if old.address() != new.address() {
                new.span(kept).copy_cuts_of(&old.span(kept));
            }
        }

        let buffer = &mut self.buffers[index];
        if let Some((old, new)) = buffer.host.as_mut().zip(host) {
            replace(&mut self.blocks[Side::Host as usize], old, new);
        }
        replace(&mut self.blocks[Side::Device as usize], &mut buffer.device, device);
        (buffer.len, buffer.fresh) = (extent.len, true);
        buffer.dirty.clear();
        self.write_pointer(&self.buffers[index], Side::Host);
        Ok(())
    }

    /// Waits until nothing uses the caller's memory, and keeps spans off it from then on.
    pub fn release_foreign(&self, deadline: &Deadline) -> Result<()> {
        let adopted = self.blocks.iter().flatten().filter(|block| block.adopted);
        let release = |block: &Arc<Allocation>| {
            let announced = block.announce(Access::Write);
            let why = "it belonged to the caller, and its exchange has been destroyed";
            block.storage.revoke(0..block.storage.len(), why);
            block.storage.wait_until_unused(deadline).and(announced)
        };
        adopted.map(release).fold(Ok(()), Result::and)
    }
}

/// Moves a buffer to `new`, in its side's list of blocks too.
fn replace(blocks: &mut Blocks, place: &mut BufferLocation, new: BufferLocation) {
    if Arc::ptr_eq(&place.block, &new.block) {
        return;
    }
    let why = "its exchange buffer has moved to other memory; make the tensor or region again";
    place.block.storage.revoke(place.start..place.start + place.room, why);
    match blocks.iter().rposition(|block| Arc::ptr_eq(block, &place.block)) {
        Some(own @ 1..) => blocks[own] = Arc::clone(&new.block),
        _ => blocks.push(Arc::clone(&new.block)),
    }
    *place = new;
}
