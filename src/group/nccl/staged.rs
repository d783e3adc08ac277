//! Reductions for which NCCL's own would be wrong, as a simpler one of NCCL's between kernels of ours.
//!
//! Its mean rounds each rank's share before it adds them, and its max and min may drop a NaN.

use super::Communicator;
use crate::device::{Access, Fence, Mark, Span, Storage};
use crate::dtype::DType;
use crate::error::Result;
use crate::group::buffer::Buffer;
use crate::group::collective::{Collective, CollectiveOp};
use crate::group::control::Need;
use crate::group::reduce::{Fold, GpuReducer, OrderKeys, ReduceLaunch, ReduceOp, borrow};

pub struct Staged {
    before: Vec<ReduceLaunch>,
    inner: Collective,
    after: Vec<ReduceLaunch>,
    end: Option<Mark>,
}

impl Staged {
    /// `None` if NCCL can run `collective` as it is. It compiles all now, since loading a kernel may wait for NCCL's.
    pub fn plan(
        communicator: &Communicator,
        reducer: &mut GpuReducer,
        collective: &Collective,
    ) -> Result<Option<Self>> {
        let (Collective { input, output, .. }, ranks, dtype) =
            (collective, communicator.size, collective.input.dtype);
        let (operation, reduction): (fn(ReduceOp) -> CollectiveOp, _) = match collective.operation {
            CollectiveOp::AllReduce(reduction) => (CollectiveOp::AllReduce, reduction),
            CollectiveOp::ReduceScatter(reduction) => (CollectiveOp::ReduceScatter, reduction),
            _ => return Ok(None),
        };
        let is_mean = reduction == ReduceOp::Mean;
        let divides_exactly = ranks.is_power_of_two() && !dtype.is_half();
        if ranks == 1 || !dtype.is_float() || reduction == ReduceOp::Sum || (is_mean && divides_exactly) {
            return Ok(None);
        }
        // A sum of halves may overflow where their mean does not.
        let carried = if dtype.is_half() { DType::F32 } else { dtype };
        // SAFETY: the collective's memory is valid until it ends, and this is dropped no later.
        let [from, to] =
            [input, output].map(|buffer| unsafe { borrow(communicator.stream.device(), buffer.bytes) });
        let (mut before, mut after) = (Vec::new(), Vec::new());
        let (mut whole, mut share) = (from.clone(), to.clone());
        if carried != dtype || !is_mean {
            let [len, share_len] = [input, output].map(|buffer| buffer.count() * carried.size());
            let start = communicator.rank * share_len % len;
            whole = Span::whole(Storage::on_stream(&communicator.stream, len)?);
            share = whole.part(start..start + share_len);
        }
        // Where the values lie as `carried`, before and after NCCL's part.
        let [source, result] = if carried == dtype { [&from, &to] } else { [&whole, &share] };
        let mut fold = Fold::new(reduction, dtype, ranks);
        if carried != dtype {
            let widening = Fold { to: carried, ..fold.scaling_pass() };
            before.push(reducer.prepare(widening, vec![from.clone()], whole.clone())?);
        }
        let (inner_reduction, inner_type) = if is_mean {
            after.push(reducer.prepare(Fold { from: carried, ..fold }, vec![share.clone()], to.clone())?);
            (ReduceOp::Sum, carried)
        } else {
            let keys = OrderKeys::of(carried);
            before.push(reducer.prepare_keys(keys, Some(reduction), source.clone(), whole.clone())?);
            after.push(reducer.prepare_keys(keys, None, share.clone(), result.clone())?);
            if carried != dtype {
                after.push(reducer.prepare(
                    Fold::conversion(carried, dtype),
                    vec![share.clone()],
                    to.clone(),
                )?);
            }
            (reduction, keys.dtype)
        };
        let [whole, share] = [whole, share].map(|span| Buffer::over(span, inner_type));
        Ok(Some(Self {
            before,
            inner: Collective::new(operation(inner_reduction), whole, share),
            after,
            end: None,
        }))
    }

    /// `uses` are the collective's.
    pub fn enqueue(
        &mut self,
        communicator: &Communicator,
        uses: &[(&Storage, Access)],
        need: Need,
    ) -> Result<Fence> {
        let stream = &communicator.stream;
        stream.enqueue(uses, |_| Ok(()))?;
        self.before.iter().try_for_each(|launch| launch.enqueue(stream))?;
        communicator.run(&self.inner, need)?;
        self.after.iter().try_for_each(|launch| launch.enqueue(stream))?;
        self.end.insert(stream.enqueue_marked(uses.iter().copied(), true, |_| Ok(()))?).fence()
    }
}

impl Drop for Staged {
    /// Once the stream knows that this has ended, dropping the launches does not wait for later collectives.
    fn drop(&mut self) {
        let _ = self.end.as_mut().map(Mark::poll);
    }
}
