//! Lets NCCL start a collective before the ranks have compared their calls.
//!
//! The host learns later whether they agree, but the stream must know before anything reads the output, and it cannot
//! wait for a thread: CUDA holds up other threads' calls while it loads a kernel or frees memory. So the GPUs compare
//! the calls too. They sum one vote from each rank, and a kernel puts the output back if the sum is wrong.

use std::sync::Arc;

use cudarc::driver::sys;

use super::Communicator;
use crate::device::cuda::check;
use crate::device::{Access, Device, Fence, Queue, Span, Storage};
use crate::dtype::DType;
use crate::error::Result;
use crate::group::buffer::Buffer;
use crate::group::collective::{Backup, Collective, CollectiveOp};
use crate::group::control::Need;
use crate::group::reduce::ReduceOp;
use crate::kernel::cuda::Loaded;

const SOURCE: &str = include_str!("ballot.cu");

/// The votes on one call, which the GPU may still be summing.
pub struct Ballot {
    sum: Arc<Storage>,
    unanimous: u64,
}

/// The kernel of [`Ballot::roll_back_unless_unanimous`].
pub fn load_rollback(device: &'static Device) -> Result<Loaded> {
    Loaded::of(device, device.gpu().expect("NCCL runs on a GPU"), SOURCE)
}

impl Ballot {
    /// Enqueues the sum of the votes. It has the same form for every call, so ranks that disagree still meet in it.
    pub fn cast(communicator: &Communicator, vote: u64, need: Need) -> Result<Self> {
        let stream = &communicator.stream;
        let sum = Storage::on_stream(stream, size_of_val(&vote))?;
        stream.enqueue(&[(&sum, Access::Write)], |queue| {
            let Queue::Cuda(stream) = queue else { unreachable!("a communicator is on a GPU") };
            [(0, vote as u32), (4, (vote >> 32) as u32)].into_iter().try_for_each(|(offset, half)| {
                // SAFETY: the word lies in `sum`, which is declared above.
                let code = unsafe { sys::cuMemsetD32Async(sum.address() as u64 + offset, half, 1, stream) };
                check(code, "cuMemsetD32Async")
            })
        })?;
        let votes = Buffer::over(Span::whole(Arc::clone(&sum)), DType::I64);
        communicator.run(&Collective::in_place(CollectiveOp::AllReduce(ReduceOp::Sum), votes), need)?;
        Ok(Self { sum, unanimous: vote.wrapping_mul(communicator.size as u64) })
    }

    /// Follows the collective, whose `uses` include the original of `backup`.
    pub fn roll_back_unless_unanimous(
        &self,
        communicator: &Communicator,
        kernel: Loaded,
        backup: &Backup,
        uses: &[(&Storage, Access)],
    ) -> Result<Fence> {
        /// Few, since they nearly always have nothing to do.
        const BLOCKS: u32 = 64;
        const THREADS: u32 = 256;
        let uses = [uses, &[(&*self.sum, Access::Read)], backup.uses().as_slice()].concat();
        let (copy, original) = (backup.copy, backup.original);
        let arguments =
            [self.sum.address(), self.unanimous as usize, copy.address(), original.address(), copy.len()];
        // SAFETY: the arguments are the kernel's, and their memory is among the uses or is the caller's to keep.
        communicator
            .stream
            .enqueue_fenced(&uses, |queue| unsafe { kernel.launch(queue, (BLOCKS, THREADS), arguments) })
    }
}

#[cfg(test)]
#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_the_rollback_kernel() {
    assert!(!crate::kernel::cuda::compile_for_test(SOURCE, 90).unwrap().is_empty());
}
