//! Collectives.
//!
//! Each begins with an agreement of log n steps, which checks that all ranks make the same call and carries small
//! data along. Within a host, large data then moves in rounds through fixed slots, or straight out of the ranks'
//! tensors. Between hosts it moves as messages, level by level.

mod abandoned;
mod agreement;
mod backup;
mod call;
mod direct;
mod exchange;
mod hierarchy;
mod in_place;
mod journal;
mod rounds;
mod shared_gpu;
mod signature;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::buffer::{Buffer, Bytes};
use super::control::Need;
use super::frame::{Arrival, Header, Ring};
use super::local::MailboxLayout;
use super::mesh::Mesh;
use super::reduce::GpuReducer;
use super::team::Team;
use crate::device::{Device, Span, Storage};
use crate::error::{Error, Result, Status, ensure};
pub use abandoned::{abandon, release_abandoned};
pub use backup::Backup;
pub use call::{Collective, CollectiveOp};
use direct::Mappings;
pub use signature::{Label, Signature};

/// What one collective at a time works with.
pub struct Workspace {
    device: &'static Device,
    /// Host memory, which a GPU copies quickly.
    scratch: Arc<Storage>,
    /// Where peers' data lands to be reduced, on the host and on the GPU. It is kept, so it stays registered.
    landing: [Option<Arc<Storage>>; 2],
    /// Where a small all-reduce between hosts works, for the same reason.
    staging: Option<Arc<Storage>>,
    reducer: GpuReducer,
    mappings: Mappings,
}

impl Workspace {
    pub fn new(device: &'static Device) -> Result<Self> {
        let scratch = Storage::pinned(device, 2 * MailboxLayout::MAX_SLOT)?;
        Ok(Self {
            device,
            scratch,
            landing: [None, None],
            staging: None,
            reducer: GpuReducer::default(),
            mappings: Mappings::default(),
        })
    }

    #[inline]
    fn scratch(&self, half: usize, len: usize) -> Bytes {
        // SAFETY: the workspace outlives the collective.
        unsafe { Bytes::of(&self.scratch) }
            .clipped(half * MailboxLayout::MAX_SLOT, MailboxLayout::MAX_SLOT)
            .part(0..len)
    }

    /// Room for `count` elements like those of `model`, and in the same kind of memory.
    fn landing(&mut self, model: &Buffer, count: usize) -> Result<Buffer> {
        let (on_gpu, len) = (model.bytes.on_gpu(), count * model.dtype.size());
        let kept = &mut self.landing[usize::from(on_gpu)];
        let storage = match kept.take().filter(|storage| storage.len() >= len) {
            Some(storage) => storage,
            None => Storage::idle(if on_gpu { self.device } else { Device::cpu() }, len.next_power_of_two())?,
        };
        Ok(Buffer::over(Span::whole(Arc::clone(kept.insert(storage))).part(0..len), model.dtype))
    }
}

/// What a rank's data allows. The agreement finds what holds on all ranks.
mod traits {
    use super::Status;

    pub const ON_GPU: u32 = 1;
    pub const MAPPABLE: u32 = 2;
    /// Each has a bit, from 4 on, which a rank that refuses with it clears.
    pub const REFUSALS: [Status; 3] = [Status::Shape, Status::WrongState, Status::InvalidArgument];
    pub const ACCEPTED: u32 = 4 | 8 | 16;
    pub const SHARES_MEMORY: u32 = 32;
    pub const ON_HOST: u32 = 64;
    /// NCCL has not been given the call yet.
    pub const NOT_STARTED: u32 = 128;
    pub const WITHOUT_HISTORY: u32 = 256;
    pub const HAS_JOURNAL: u32 = 512;

    pub fn not_refused(status: Status) -> u32 {
        4 << REFUSALS.iter().position(|&refusal| refusal == status).unwrap_or(0)
    }
}

/// What ranks that make the same call on NCCL know of each other.
pub struct Comparison {
    /// An error if some rank refuses its arguments.
    pub verdict: Result<()>,
    /// Whether some rank has given the call to NCCL already, so that all have to.
    pub has_started: bool,
}

/// One collective call, under way.
pub struct CollectiveRun<'a> {
    mesh: &'a Mesh,
    team: &'a Team,
    workspace: &'a mut Workspace,
    collective: &'a Collective,
    signature: Signature,
    call: u64,
    rank: usize,
    size: usize,
    traits: u32,
    steps: u64,
    backup: Option<Backup>,
    /// Whether the input is being overwritten with no backup.
    is_spoiling: bool,
}

impl<'a> CollectiveRun<'a> {
    #[inline]
    pub fn new(
        mesh: &'a Mesh,
        team: &'a Team,
        workspace: &'a mut Workspace,
        collective: &'a Collective,
        call: u64,
    ) -> Self {
        let (signature, rank, size) = (Signature::of(collective, team, call), team.rank, team.size());
        let refused = collective.refusal(rank).map_or(0, |refusal| traits::not_refused(refusal.status()));
        let plain = if collective.sends_history(rank) { 0 } else { traits::WITHOUT_HISTORY };
        let traits = traits::NOT_STARTED | plain | traits::ACCEPTED & !refused;
        Self {
            mesh,
            team,
            workspace,
            collective,
            signature,
            call,
            rank,
            size,
            traits,
            steps: 0,
            backup: None,
            is_spoiling: false,
        }
    }

    /// Only compares the ranks' calls, for a collective that NCCL will run, or that it `has_started`.
    pub fn compare(mut self, has_started: bool) -> Result<Comparison> {
        if has_started {
            self.traits &= !traits::NOT_STARTED;
        }
        let agreed = if self.collective.is_uneven() { self.agree_on_counts(true) } else { self.agree(None) };
        agreed.and_then(|()| self.finish()).map_err(|cause| self.fail(cause))?;
        Ok(Comparison { verdict: self.verdict(), has_started: self.traits & traits::NOT_STARTED == 0 })
    }

    #[inline]
    pub fn execute(mut self) -> Result<()> {
        let Collective { input, output, .. } = self.collective;
        if self.size == 1 {
            return self.mesh.copier.copy(input.bytes, output.bytes);
        }
        if let Err(cause) = if self.is_small() { self.small() } else { self.large() } {
            return Err(self.undo(self.fail(cause)));
        }
        // The result is whole, and the input perhaps gone. So a failure from here on is the next call's.
        let _ = self.finish().map_err(|cause| self.fail(cause));
        self.verdict()
    }

    #[cold]
    fn fail(&self, cause: Error) -> Error {
        let control = &self.mesh.control;
        // A peer breaks off its messages only for a failure of its own, the news of which is on its way.
        let is_broken_off = cause.status() == Status::WrongState;
        let cause = if is_broken_off { control.fail_engine(self.need(None), cause) } else { cause };
        let failure = self.team.fail_call(control, self.call, cause);
        self.mesh.plane.lock().collective = None;
        failure
    }

    /// After the agreement.
    #[inline]
    fn is_accepted(&self) -> bool {
        self.traits & traits::ACCEPTED == traits::ACCEPTED
    }

    #[inline]
    fn verdict(&self) -> Result<()> {
        if self.is_accepted() {
            if self.traits & traits::WITHOUT_HISTORY == 0 {
                self.collective.receive_history(self.rank);
            }
            return Ok(());
        }
        let status =
            traits::REFUSALS.into_iter().find(|&status| self.traits & traits::not_refused(status) == 0);
        Err(self.collective.refusal(self.rank).unwrap_or_else(|| {
            let text = "another rank refuses its arguments, so the call fails on all; its own error says why";
            Error::new(status.expect("a bit is clear"), text)
        }))
    }

    /// Comes before `bytes` of the output are written while the call can still fail.
    fn back_up(&mut self, bytes: Bytes) {
        if bytes.len() == 0 || !self.collective.overwrites_input() {
            return;
        }
        let copier = &self.mesh.copier;
        self.backup = Backup::or_warn(if bytes.on_gpu() {
            copier.stream().and_then(|stream| Backup::on_gpu(stream, bytes))
        } else if bytes.len() < Backup::LARGE_FROM {
            Backup::within(copier, bytes, self.workspace.scratch(1, bytes.len()))
        } else {
            Backup::on_host(copier, bytes)
        });
        self.is_spoiling = self.backup.is_none();
    }

    /// Puts the input back, or else says in `failure` that it is gone.
    #[cold]
    fn undo(&self, failure: Error) -> Error {
        let is_lost = self
            .backup
            .as_ref()
            .map_or(self.is_spoiling, |backup| backup.restore(&self.mesh.copier).is_err());
        if is_lost { Backup::missed(failure) } else { failure }
    }

    fn large(&mut self) -> Result<()> {
        let operation = self.collective.operation;
        self.workspace.mappings.limit();
        let offers = self.team.is_local.then(|| self.offer_buffers()).flatten();
        let memory = self.team.is_local.then(|| self.offer_memory(offers.is_some())).flatten();
        let own = [
            (self.collective.is_on_gpu(), traits::ON_GPU),
            (
                !self.collective.input.bytes.on_gpu() && !self.collective.output.bytes.on_gpu(),
                traits::ON_HOST,
            ),
            (offers.is_some(), traits::MAPPABLE),
            (memory.is_some(), traits::SHARES_MEMORY),
            (memory.as_ref().is_some_and(|memory| memory.is_journal), traits::HAS_JOURNAL),
        ];
        self.traits |= own.iter().map(|&(holds, bit)| u32::from(holds) * bit).sum::<u32>();
        if self.collective.is_uneven() { self.agree_on_counts(false) } else { self.agree(None) }?;
        if !self.is_accepted() {
            return Ok(());
        }
        let offers = offers.filter(|_| self.traits & traits::MAPPABLE != 0);
        let memory = memory.filter(|_| self.traits & traits::SHARES_MEMORY != 0);
        if let (Some(memory), CollectiveOp::AllReduce(reduction)) = (memory, operation) {
            return match offers.as_ref().filter(|_| self.traits & traits::HAS_JOURNAL != 0) {
                Some((of_input, _)) => self.all_reduce_with_journals(reduction, memory, of_input),
                None => self.all_reduce_in_two_phases(reduction, memory),
            };
        }
        if let Some(offers) = offers {
            return self.run_directly(&offers);
        }
        match (operation, self.team.is_local) {
            (CollectiveOp::AllReduce(reduction), true) => self.all_reduce(reduction),
            (CollectiveOp::AllReduce(reduction), false) => self.all_reduce_by_levels(reduction),
            (CollectiveOp::ReduceScatter(reduction), true) => self.reduce_scatter(reduction),
            (CollectiveOp::ReduceScatter(reduction), false) => self.reduce_scatter_by_levels(reduction),
            (CollectiveOp::AllGather, true) => self.all_gather(),
            (CollectiveOp::AllGather | CollectiveOp::AllGatherV, _) => self.all_gather_by_levels(),
            (CollectiveOp::Broadcast { root }, true) => self.broadcast(root),
            (CollectiveOp::Broadcast { root }, false) => self.broadcast_by_hosts(root),
            (CollectiveOp::Reduce { reduction, root }, _) => self.reduce_by_levels(reduction, root),
            (CollectiveOp::AllToAll, true) => self.all_to_all(),
            _ => {
                let (sends, receives) = self.collective.parts(self.rank, self.size).unwrap_or_default();
                self.exchange(&sends, &receives)
            }
        }
    }

    /// The caller may stop polling after this.
    #[inline]
    fn finish(&mut self) -> Result<()> {
        // One collective runs at a time.
        self.mesh.steps.store(self.mesh.steps.load(Ordering::Relaxed) + self.steps, Ordering::Relaxed);
        let has_thread = self.mesh.progress_thread.get().is_some();
        self.mesh.wait(self.need(None), |plane| {
            (plane.collective, plane.last_collective) = (None, Some((plane.channels.events, self.signature)));
            Ok((has_thread || !plane.channels.is_busy(None)).then_some(()))
        })
    }

    #[inline]
    fn need(&self, peer: Option<usize>) -> Need {
        self.team.need(self.call, peer)
    }

    /// For data that peers have read out of this rank's memory.
    fn count_as_sent(&self, bytes: impl Fn(usize) -> usize) {
        let channels = &mut self.mesh.plane.lock().channels;
        self.peers()
            .for_each(|peer| channels.traffic(self.team.joined_ranks[peer]).bytes_sent += bytes(peer) as u64);
    }

    /// The other ranks, from the next one on, so that not all turn to one rank at once.
    fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        (self.rank + 1..self.size).chain(0..self.rank)
    }

    #[inline]
    fn send(&self, peer: usize, ring: Ring, payload: Bytes) -> Result<()> {
        let (header, joined) =
            (Header { other: self.traits, ..self.signature.header() }, self.team.joined_ranks[peer]);
        self.mesh.wait(self.need(Some(peer)), |plane| {
            let is_sent = plane.channels.try_send(joined, header, ring, payload)?;
            plane.collective = Some((self.signature, (!is_sent).then_some(joined)));
            Ok(is_sent.then_some(()))
        })
    }

    /// The next step of `peer`, which has to be of this very call, with `len` bytes if that is known.
    #[inline]
    fn receive(&self, peer: usize, len: Option<usize>) -> Result<Arrival> {
        let joined = self.team.joined_ranks[peer];
        let arrival = self.mesh.wait(self.need(Some(peer)), |plane| {
            let step = plane.channels.next_step(joined);
            plane.collective = Some((self.signature, step.is_none().then_some(joined)));
            Ok(step)
        })?;
        let theirs = Signature::from_header(&arrival.header);
        if theirs != self.signature {
            return self.receive_past(peer, len, arrival);
        }
        ensure!(
            len.is_none_or(|len| arrival.header.len as usize == len),
            Format,
            "rank {joined} sent a malformed step"
        );
        Ok(arrival)
    }

    /// After the `step` of another call. The ranks disagree, unless one of the two is a call of the whole group that
    /// some have given up because a rank has left.
    #[cold]
    fn receive_past(&self, peer: usize, len: Option<usize>, step: Arrival) -> Result<Arrival> {
        let (control, joined) = (&self.mesh.control, self.team.joined_ranks[peer]);
        let theirs = Signature::from_header(&step.header);
        match (self.signature.call_of_whole(), theirs.call_of_whole()) {
            (None, Some(call)) if control.await_absence(call).is_some() => {
                return self.free(peer, &step).and_then(|()| self.receive(peer, len));
            }
            (Some(call), None) => {
                if let Some(absence) = control.await_absence(call) {
                    self.mesh.plane.lock().channels.put_step_back(joined, step);
                    return Err(absence);
                }
            }
            _ => {}
        }
        Err(control.fail(&Signature::clash([(control.rank, self.signature), (joined, theirs)])))
    }

    #[inline]
    fn free(&self, peer: usize, arrival: &Arrival) -> Result<()> {
        match arrival.header.ring() {
            Some(_) => self.mesh.plane.lock().channels.free(self.team.joined_ranks[peer], &arrival.header),
            None => Ok(()),
        }
    }

    fn receive_into(&self, peer: usize, target: Bytes) -> Result<()> {
        let mut arrival = self.receive(peer, Some(target.len()))?;
        self.mesh.copier.copy(arrival.payload(), target)?;
        self.free(peer, &arrival)
    }
}
