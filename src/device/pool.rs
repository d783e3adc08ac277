//! Blocks of memory, kept for reuse in size classes.

use std::time::Duration;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::cpu::Sharing;
use super::hazard::{Access, Hazards};
use super::shortage::retry_with_spare_memory;
use super::{Device, MemoryKind, Stream, cpu};
use crate::diagnostics::fault::{self, FaultSite};
use crate::error::{Result, Status, bail, error};
use crate::os::fork;
use crate::sync::threads;

pub(super) struct Block {
    pub address: usize,
    pub capacity: usize,
    /// Its place in the process's shared-memory file, if it has one.
    pub file_offset: Option<u64>,
    /// What was asked for.
    pub sharing: Sharing,
    pub hazards: Hazards,
    /// A forked child gets a copy of it. A cached block keeps this until a fork, which makes reuse cheap.
    pub is_preserved: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct PoolUsage {
    pub in_use: usize,
    pub peak_in_use: usize,
    pub cached: usize,
    /// Blocks that had to come from the system.
    pub allocations: u64,
}

struct PoolState {
    classes: Vec<Vec<Block>>,
    usage: PoolUsage,
    cache_limit: usize,
    memory_limit: usize,
    /// Whether a thread is waiting for the busy blocks that are cached past the limit.
    has_trimmer: bool,
}

pub struct Pool {
    memory: MemoryKind,
    state: Mutex<PoolState>,
}

/// The class and capacity for `bytes`: eight classes to a doubling, so at most an eighth is waste.
fn size_class(bytes: usize) -> (usize, usize) {
    const SMALLEST: usize = 256;
    let last = bytes.max(SMALLEST) - 1;
    let shift = last.ilog2() - 3;
    let eighths = last >> shift;
    (shift as usize * 8 + eighths - 8, (eighths + 1) << shift)
}

impl Pool {
    const LARGEST_BLOCK: usize = 1 << 52;

    pub(super) fn new(memory: MemoryKind, cache_limit: usize) -> Self {
        let classes = (0..=size_class(Self::LARGEST_BLOCK).0).map(|_| Vec::new()).collect();
        let state = PoolState {
            classes,
            usage: PoolUsage::default(),
            cache_limit,
            memory_limit: usize::MAX,
            has_trimmer: false,
        };
        Self { memory, state: Mutex::new(state) }
    }

    /// What a request for `bytes` really gets.
    pub fn capacity_for(bytes: usize) -> usize {
        if bytes > Self::LARGEST_BLOCK { bytes } else { size_class(bytes).1 }
    }

    pub fn memory(&self) -> MemoryKind {
        self.memory
    }

    pub fn usage(&self) -> PoolUsage {
        self.state.lock().usage
    }

    /// Returns all idle blocks to the system, and starts the peak afresh.
    pub fn trim_fully(&self, device: &Device) {
        self.trim_to(device, 0);
        if self.memory == MemoryKind::Host {
            cpu::trim_heap();
        }
        let usage = &mut self.state.lock().usage;
        usage.peak_in_use = usage.in_use;
    }

    /// Caps the bytes that live storage may hold.
    pub fn set_memory_limit(&self, bytes: usize) {
        self.state.lock().memory_limit = bytes;
    }

    /// Caps the bytes that are kept for reuse.
    pub fn set_cache_limit(&'static self, device: &'static Device, bytes: usize) {
        self.state.lock().cache_limit = bytes;
        self.keep_to_limit(device, bytes);
    }

    /// A block that `stream`, or with `None` the host, can write without waiting for others.
    pub(super) fn take(
        &self,
        device: &Device,
        bytes: usize,
        is_for_peers: bool,
        stream: Option<&Stream>,
    ) -> Result<Block> {
        fault::check(FaultSite::Allocation)?;
        if bytes > Self::LARGEST_BLOCK {
            bail!(OutOfMemory, "cannot allocate {bytes} bytes: no memory is that large");
        }
        self.try_take(device, bytes, is_for_peers, stream).or_else(|failure| {
            retry_with_spare_memory(failure, || self.try_take(device, bytes, is_for_peers, stream))
        })
    }

    #[inline(always)]
    fn try_take(
        &self,
        device: &Device,
        bytes: usize,
        is_for_peers: bool,
        stream: Option<&Stream>,
    ) -> Result<Block> {
        if let (MemoryKind::Pinned, Some(gpu)) = (self.memory, device.gpu()) {
            // A reset has unmapped the cached blocks, and the host writes them before any driver call.
            gpu.check_not_reset()?;
        }
        let (class, capacity) = size_class(bytes);
        let sharing = match self.memory {
            MemoryKind::Host if is_for_peers => Sharing::Wanted,
            MemoryKind::Host => Sharing::usual(capacity),
            _ => Sharing::Never,
        };
        let mut state = self.state.lock();
        let (in_use, limit) = (state.usage.in_use, state.memory_limit);
        if in_use + capacity > limit {
            bail!(
                OutOfMemory,
                "cannot allocate {bytes} bytes on {device}: {in_use} are in use under a limit of {limit}"
            );
        }
        // Counted before the lock is let go, so that other threads see it.
        state.usage.in_use += capacity;
        let blocks = &mut state.classes[class];
        let block = match blocks
            .iter_mut()
            .rposition(|block| block.sharing == sharing && block.hazards.is_free_for(Access::Write, stream))
        {
            Some(position) => {
                let block = blocks.remove(position);
                state.usage.cached -= capacity;
                block
            }
            None => {
                // The new block takes the place of one that was made before a device was opened or closed.
                let is_outdated = |block: &mut Block| {
                    block.sharing != sharing
                        && !is_for_peers
                        && block.hazards.is_free_for(Access::Write, None)
                };
                let outdated =
                    blocks.iter_mut().position(is_outdated).map(|position| blocks.remove(position));
                state.usage.cached -= outdated.as_ref().map_or(0, |block| block.capacity);
                drop(state);
                outdated.inspect(|block| self.release(device, block));
                let block = self.allocate_or_make_room(device, capacity, sharing);
                state = self.state.lock();
                let block = block.inspect_err(|_| state.usage.in_use -= capacity)?;
                state.usage.allocations += 1;
                block
            }
        };
        state.usage.peak_in_use = state.usage.peak_in_use.max(in_use + capacity);
        drop(state);
        if self.memory == MemoryKind::Pinned && !block.is_preserved {
            // SAFETY: `release` forgets it.
            unsafe { fork::preserve(block.address, capacity, fork::CopySource::Memory) };
        }
        Ok(block)
    }

    pub(super) fn give_back(&'static self, device: &'static Device, mut block: Block) {
        // A program that only has regions has no context by which to trim the pool.
        if block.sharing == Sharing::Wanted && block.hazards.is_free_for(Access::Write, None) {
            self.state.lock().usage.in_use -= block.capacity;
            return self.release(device, &block);
        }
        let mut state = self.state.lock();
        state.usage.in_use -= block.capacity;
        let blocks = &mut state.classes[size_class(block.capacity).0];
        // Freeing is the cure for a full heap, so it must not fail for one.
        if super::heap::reserve(blocks, 1).is_err() && block.hazards.is_free_for(Access::Write, None) {
            drop(state);
            return self.release(device, &block);
        }
        let capacity = block.capacity;
        blocks.push(block);
        state.usage.cached += capacity;
        let limit = state.cache_limit;
        if state.usage.cached > limit {
            drop(state);
            self.keep_to_limit(device, limit);
        }
    }

    /// Trims the cache now, and leaves blocks that are still busy to a thread.
    #[cold]
    fn keep_to_limit(&'static self, device: &'static Device, limit: usize) {
        const PAUSE: Duration = Duration::from_millis(20);
        self.trim_to(device, limit);
        let trim_later = move || {
            let mut is_needed = true;
            while is_needed {
                std::thread::sleep(PAUSE);
                let limit = self.state.lock().cache_limit;
                self.trim_to(device, limit);
                let mut state = self.state.lock();
                state.has_trimmer = state.usage.cached > state.cache_limit;
                is_needed = state.has_trimmer;
            }
        };
        let mut state = self.state.lock();
        if state.usage.cached > state.cache_limit && !state.has_trimmer {
            // With no thread to be had, the next free tries again.
            state.has_trimmer = threads::spawn("gpurdma-trim", trim_later).is_ok();
        }
    }

    /// Returns idle blocks to the system, largest first, until at most `keep` bytes are cached.
    pub fn trim_to(&self, device: &Device, keep: usize) {
        self.trim(device, |_, cached| cached > keep);
    }

    /// Spares the next fork from copying the cached blocks.
    pub(super) fn forget_cached(&self) {
        for block in self.state.lock().classes.iter_mut().flatten().filter(|block| block.is_preserved) {
            fork::forget(block.address);
            block.is_preserved = false;
        }
    }

    pub(super) fn trim_shared(&self, device: &Device) {
        self.trim(device, |block, _| block.file_offset.is_some());
    }

    /// `is_unwanted` gets a block, and the bytes that are still cached.
    fn trim(&self, device: &Device, is_unwanted: impl Fn(&Block, usize) -> bool) {
        // A few at a time, on the stack, since this also runs when the heap is full.
        const BATCH: usize = 64;
        loop {
            let mut released = SmallVec::<[_; BATCH]>::new();
            {
                let PoolState { classes, usage, .. } = &mut *self.state.lock();
                for blocks in classes.iter_mut().rev() {
                    for position in (0..blocks.len()).rev() {
                        let block = &mut blocks[position];
                        if released.len() == BATCH {
                            break;
                        }
                        if is_unwanted(block, usage.cached) && block.hazards.is_free_for(Access::Write, None)
                        {
                            usage.cached -= block.capacity;
                            released.push(blocks.remove(position));
                        }
                    }
                }
            }
            released.iter().for_each(|block| self.release(device, block));
            if released.len() < BATCH {
                return;
            }
        }
    }

    fn allocate_or_make_room(&self, device: &Device, capacity: usize, sharing: Sharing) -> Result<Block> {
        match self.allocate(device, capacity, sharing) {
            Err(full) if full.status() == Status::OutOfMemory => {}
            other => return other,
        }
        let busy: Vec<_> = self
            .state
            .lock()
            .classes
            .iter()
            .flatten()
            .flat_map(|block| block.hazards.conflicts(Access::Write))
            .cloned()
            .collect();
        for mark in busy {
            // A stream's failure is for its own user to hear. One that is stuck ends the waiting.
            if mark.wait(&mark.stream.deadline()).is_err() && !mark.is_known_done() {
                break;
            }
        }
        // Both pools of the CPU draw on the same memory.
        if self.memory == MemoryKind::Host {
            device.trim_pools()
        } else {
            self.trim_to(device, 0)
        }
        self.allocate(device, capacity, sharing).map_err(|cause| {
            let in_use = self.usage().in_use - capacity;
            cause.context(format_args!(
                "cannot allocate {capacity} bytes for {device}, with {in_use} in use by gpurdma"
            ))
        })
    }

    fn allocate(&self, device: &Device, capacity: usize, sharing: Sharing) -> Result<Block> {
        let (address, file_offset) = match (self.memory, device.gpu()) {
            (MemoryKind::Host, _) => cpu::allocate(capacity, sharing)?,
            (MemoryKind::Pinned, Some(gpu)) => (gpu.allocate_pinned(capacity)?, None),
            (MemoryKind::Device, Some(gpu)) => (gpu.allocate(capacity)?, None),
            (_, None) => return Err(error!(Internal, "the CPU has no {:?} memory", self.memory)),
        };
        Ok(Block {
            address,
            capacity,
            file_offset,
            sharing,
            hazards: Hazards::default(),
            is_preserved: false,
        })
    }

    fn release(&self, device: &Device, block: &Block) {
        if block.is_preserved {
            fork::forget(block.address);
        }
        // SAFETY: `allocate` made the block for this kind of memory, and nothing uses it any more.
        unsafe {
            match (self.memory, device.gpu()) {
                (MemoryKind::Pinned, Some(gpu)) => gpu.free_pinned(block.address),
                (MemoryKind::Device, Some(gpu)) => gpu.free(block.address),
                _ => cpu::free(block.address, block.capacity, block.file_offset),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::size_class;

    #[test]
    fn classes_hold_their_size_and_waste_at_most_an_eighth() {
        for bytes in (256..5000).chain([1 << 20, (1 << 20) + 1, (1 << 40) - 1]) {
            let (class, capacity) = size_class(bytes);
            assert!(capacity >= bytes && capacity - bytes <= bytes / 8);
            assert_eq!(size_class(capacity), (class, capacity));
            assert_eq!(size_class(capacity + 1).0, class + 1);
        }
    }
}
