//! Copies on a GPU, on a stream that never waits for the program's own work.

use std::sync::Arc;
use std::time::Duration;

use crate::device::{Device, Fence, Queue, Storage, Stream, heap};
use crate::error::{Error, Result};
use crate::kernel::cuda::Loaded;
use crate::os::reserve;
use crate::transfer::frame::MAX_RANGES;
use crate::transfer::{Direction, Piece, PieceList, Pieces, SLOT_BYTES};

const SOURCE: &str = include_str!("pieces.cu");
const TILE: usize = 4096;
const THREADS: u32 = 128;
/// Up to this many pieces, a call for each is quicker than sending the kernel its table.
const FEW: usize = 2;

/// As the kernel declares it.
type CopyEntry = [usize; 4];

/// The kernel's table, and the number of tiles.
fn tabulate(pieces: impl Iterator<Item = Piece>) -> (Vec<CopyEntry>, usize) {
    let mut tiles = 0;
    let entry = |Piece { local, remote, len }| {
        let first = tiles;
        tiles += len.div_ceil(TILE);
        [local, remote, len, first]
    };
    (pieces.map(entry).collect(), tiles)
}

pub struct GpuCopier {
    stream: Arc<Stream>,
    /// Without it, each piece is a call to the driver.
    kernel: Result<Loaded>,
    /// Where the pieces of a slot are packed, followed by their table.
    scratch: Arc<Storage>,
}

impl GpuCopier {
    /// Loads the kernel now. Later that could wait for a stream which is waiting for a transfer.
    pub fn new(device: &'static Device) -> Result<Self> {
        let gpu = device.gpu().expect("the memory is a GPU's");
        let kernel = Loaded::of(device, gpu, SOURCE);
        if let Err(cause) = &kernel {
            log::warn!("lists of pieces on {device} are copied one piece at a time: {cause}");
        }
        let scratch = Storage::idle(device, SLOT_BYTES + MAX_RANGES * size_of::<CopyEntry>())?;
        Ok(Self { stream: Stream::new(device, Duration::from_secs(10))?, kernel, scratch })
    }

    pub fn device(&self) -> &'static Device {
        self.stream.device()
    }

    /// If no thread can be had, `work` is only dropped.
    pub fn run_beside(&self, work: impl FnOnce() + Send + 'static) {
        let _ = self.stream.run_beside(work);
    }

    /// Why there is no kernel.
    pub fn obstacle(&self) -> Option<&Error> {
        self.kernel.as_ref().err()
    }

    fn table_of(&self, list: &PieceList) -> Option<(usize, usize)> {
        let tables = list.tables.lock();
        let (table, tiles) = tables.iter().find(|(table, _)| table.device() == self.device())?;
        Some((table.address(), *tiles))
    }

    /// Whether [`GpuCopier::copy`] would return at once.
    pub fn is_ready_for(&self, pieces: &Pieces) -> bool {
        match pieces {
            Pieces::List(list) if list.count() > FEW => self.table_of(list).is_some(),
            _ => true,
        }
    }

    /// # Safety
    /// `table` has room for the entries until the stream has used them.
    unsafe fn upload(&self, queue: Queue, entries: &[CopyEntry], table: usize) -> Result<()> {
        // SAFETY: `table` has room for the entries until the stream has used them. The driver has read pageable memory
        // when the call returns.
        unsafe { self.stream.copy_raw(queue, entries.as_ptr() as usize, table, size_of_val(entries)) }
    }

    /// # Safety
    /// The arguments are the kernel's, and all that they lead to stays valid until it ends.
    unsafe fn launch(&self, queue: Queue, kernel: Loaded, arguments: [usize; 6]) -> Result<()> {
        let blocks = arguments[2].div_ceil(THREADS as usize / 32) as u32;
        self.device().counters.launches.add(1);
        // SAFETY: the arguments are the kernel's, and what they point at lasts until it ends.
        unsafe { kernel.launch(queue, (blocks, THREADS), arguments) }
    }

    /// After a failure, what was enqueued has ended.
    fn enqueue(&self, work: impl FnOnce(Queue) -> Result<()>) -> Result<Fence> {
        self.stream
            .enqueue_fenced(&[], work)
            .inspect_err(|_| drop(self.stream.synchronize(&self.stream.deadline())))
    }

    /// Copies all pieces between the memory at `local` and that at `remote`.
    ///
    /// # Safety
    /// The pieces lie in memory that this GPU can reach. It and the list stay valid until the copy has ended.
    pub unsafe fn copy(
        &self,
        direction: Direction,
        local: usize,
        remote: usize,
        pieces: &Pieces,
    ) -> Result<Fence> {
        let all = pieces.as_slice();
        let (Pieces::List(list), &Ok(kernel), true) = (pieces, &self.kernel, all.len() > FEW) else {
            return self.enqueue(|queue| {
                all.iter().try_for_each(|piece| {
                    let (from, to) = direction.order(local + piece.local, remote + piece.remote);
                    // SAFETY: this GPU can reach the pieces, and they and the list last until the copy ends.
                    unsafe { self.stream.copy_raw(queue, from, to, piece.len) }
                })
            });
        };
        if self.table_of(list).is_none() {
            // This may be the endpoint's own thread, which is in no call.
            let (entries, tiles) = reserve::during(|| {
                heap::check_room(all.len(), size_of::<CopyEntry>()).map(|()| tabulate(all.iter().copied()))
            })?;
            let table = Storage::idle(self.device(), size_of_val(&entries[..]))?;
            // SAFETY: the table is that long. Other endpoints' streams may use it once it is listed.
            self.enqueue(|queue| unsafe { self.upload(queue, &entries, table.address()) })?
                .wait(&self.stream.deadline())?;
            list.tables.lock().push((table, tiles));
        }
        let (table, tiles) = self.table_of(list).expect("it has been uploaded");
        let writes = usize::from(direction == Direction::Write);
        // SAFETY: this GPU can reach the pieces, and they and the list last until the copy ends.
        self.enqueue(|queue| unsafe {
            self.launch(queue, kernel, [table, all.len(), tiles, local, remote, writes])
        })
    }

    /// Copies ranges of the memory at `base` into `slot` for a write, or out of it for a read.
    ///
    /// # Safety
    /// As for [`super::Slots::copy`].
    pub unsafe fn stage(
        &self,
        direction: Direction,
        base: usize,
        ranges: &[(usize, usize)],
        slot: usize,
    ) -> Result<Fence> {
        let packed = ranges.iter().scan(0, |end, &(local, len)| {
            *end += len;
            Some(Piece { local, remote: *end - len, len })
        });
        let (scratch, bytes) = (self.scratch.address(), ranges.iter().map(|(_, len)| len).sum());
        // SAFETY: the ranges and the slot stay valid until the copy ends. The stream's order lets all slots share the
        // scratch.
        self.enqueue(|queue| unsafe {
            let (&Ok(kernel), true) = (&self.kernel, ranges.len() > FEW) else {
                return { packed }.try_for_each(|piece| {
                    let (from, to) = direction.order(base + piece.local, slot + piece.remote);
                    self.stream.copy_raw(queue, from, to, piece.len)
                });
            };
            let ((entries, tiles), table) = (tabulate(packed), scratch + SLOT_BYTES);
            let writes = direction == Direction::Write;
            self.upload(queue, &entries, table)?;
            if !writes {
                self.stream.copy_raw(queue, slot, scratch, bytes)?;
            }
            self.launch(queue, kernel, [table, entries.len(), tiles, base, scratch, writes.into()])?;
            if writes { self.stream.copy_raw(queue, scratch, slot, bytes) } else { Ok(()) }
        })
    }
}

#[cfg(test)]
#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_the_copy_kernel() {
    for architecture in [75, 90] {
        assert!(!crate::kernel::cuda::compile_for_test(SOURCE, architecture).unwrap().is_empty());
    }
}
