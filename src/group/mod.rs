//! Groups: ranks that meet, and then move tensors between them.
//!
//! From the bottom up: `control` finds the ranks and their failures. Frames go through `local` mailboxes within a
//! host, and over the `network` between hosts. `channels` adds flow control, `p2p` and `collective` are the
//! protocols, and `tensors` puts autograd through them. NCCL runs collectives on GPU memory itself.

mod buffer;
mod frame;
pub mod launcher;
mod reduce;

pub mod control;

mod local;
mod network;

mod channels;
mod nccl;
mod p2p;
mod team;

mod batch;
mod collective;
mod mesh;

mod activity;
mod announce;
mod engine;
mod gradients;
mod history;
mod join;
mod messages;
mod on_nccl;
mod request;
mod split;
mod tensors;
mod weighting;
mod window;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

pub use buffer::{Buffer, Bytes};
use channels::Traffic;
pub use collective::{Collective, CollectiveOp, Label};
pub use engine::{Choice, Engine};
pub use join::{Bootstrap, GroupOptions};
pub use network::Messenger;
pub use p2p::{Envelope, MAX_OPEN, TransferKind};
pub use reduce::ReduceOp;
pub use request::Request;
pub use tensors::RowCounts;
pub use window::GroupWindow;

use crate::device::{Access, Fence, Queue, Storage, Stream};
use crate::dtype::DType;
use crate::error::{Error, Result, catch_panic, ensure};
use crate::sync::spin_lock::SpinLock;
use crate::sync::wait::Deadline;
use crate::tensor::Context;
use announce::OpenWindows;
use collective::{CollectiveRun, Workspace};
use control::{Control, Need};
use mesh::Mesh;
use network::OneSided;
use p2p::Outcome;
use request::RequestState;
use team::Team;

pub const MAX_SIZE: usize = 1024;

/// What the group that joined has in common with its subgroups.
struct GroupCore {
    choice: Choice,
    launcher: &'static str,
    options: GroupOptions,
    mesh: Arc<Mesh>,
    workspace: Arc<SpinLock<Workspace>>,
    /// A CPU stream, for collectives in the background. None if the engine allows no threads.
    jobs: Option<Arc<Stream>>,
    windows: OpenWindows,
    /// The highest id of a subgroup that this rank has heard of.
    last_team: AtomicU32,
    progress: Option<JoinHandle<()>>,
}

pub struct Group {
    pub context: Arc<Context>,
    team: Arc<Team>,
    shared: Arc<GroupCore>,
}

/// What a rank has done in a group and its subgroups.
#[derive(Default)]
pub struct GroupCounters {
    /// In this very group.
    pub collectives: u64,
    pub steps: u64,
    pub traffic: Traffic,
    pub bytes_staged: u64,
    pub registrations: u64,
    /// Ranks that it shares a mailbox or a network connection with.
    pub connections: usize,
    pub mailbox_bytes: usize,
}

#[inline]
fn check_rank(rank: usize, size: usize) -> Result<()> {
    ensure!(rank < size, InvalidArgument, "there is no rank {rank} in a group of {size}");
    Ok(())
}

impl Group {
    #[inline]
    fn mesh(&self) -> &Mesh {
        &self.shared.mesh
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.team.rank
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.team.size()
    }

    /// The rank among those of this host, and their number.
    pub fn local_place(&self) -> (usize, usize) {
        let host = self.team.host();
        (host.partition_point(|&rank| rank < self.rank()), host.len())
    }

    pub fn choice(&self) -> &Choice {
        &self.shared.choice
    }

    pub fn launcher(&self) -> &'static str {
        self.shared.launcher
    }

    #[inline]
    pub fn timeout(&self) -> Duration {
        self.mesh().control.timeout
    }

    /// The rank that `rank` had before the group was shrunk, or has in the whole of which this is a subgroup.
    pub fn former_rank(&self, rank: usize) -> Result<usize> {
        let joined = self.joined_rank(rank)?;
        Ok(if self.team.id == 0 { self.mesh().control.members[joined].rank } else { joined })
    }

    /// The failure that has broken the group, if any.
    pub fn check(&self) -> Result<()> {
        self.mesh().control.check(Need::Anyone)
    }

    /// Breaks the group, for a failure after which the others would wait for this rank in vain.
    pub fn break_off(&self, cause: Error) -> Error {
        self.mesh().control.fail_here(cause)
    }

    /// What every rank is doing.
    pub fn report(&self) -> String {
        self.mesh().control.report()
    }

    pub fn counters(&self) -> GroupCounters {
        let (mesh, mut counters) = (self.mesh(), GroupCounters::default());
        let channels = &mut mesh.plane.lock().channels;
        for peer in 0..mesh.control.size() {
            let Traffic { bytes_sent, messages_sent } = *channels.traffic(peer);
            counters.traffic.bytes_sent += bytes_sent;
            counters.traffic.messages_sent += messages_sent;
            counters.connections += usize::from(messages_sent > 0 || channels.mailboxes.has(peer));
        }
        let mailbox_bytes =
            if mesh.has_mailboxes() { mesh.layout.host_bytes() + mesh.layout.gpu_bytes() } else { 0 };
        GroupCounters {
            collectives: self.team.calls(&mesh.control),
            steps: mesh.steps.load(Ordering::Relaxed),
            bytes_staged: channels.bytes_staged
                + channels.one_sided.as_ref().map_or(0, OneSided::bytes_staged),
            registrations: channels.one_sided.as_ref().map_or(0, |one_sided| one_sided.registrations),
            mailbox_bytes,
            ..counters
        }
    }

    /// What this rank has sent to `peer`, and how long its calls have waited for that.
    pub fn peer_counters(&self, peer: usize) -> Result<(Traffic, Duration)> {
        let (mesh, peer) = (self.mesh(), self.joined_rank(peer)?);
        let traffic = *mesh.plane.lock().channels.traffic(peer);
        Ok((traffic, Duration::from_nanos(mesh.waited[peer].load(Ordering::Relaxed))))
    }

    #[inline]
    fn check_reach(&self, buffer: &Buffer) -> Result<()> {
        let Some(storage) = buffer.span.as_ref().map(|span| &span.storage).filter(|_| buffer.bytes.on_gpu())
        else {
            return Ok(());
        };
        let (home, own) = (storage.device(), self.context.device());
        ensure!(home == own, InvalidArgument, "the memory is on {home}, but the group is on {own}");
        Ok(())
    }

    #[inline]
    fn wait_for_stream(&self) -> Result<()> {
        self.announce_windows()?;
        let stream = self.context.stream();
        if stream.is_idle()? { Ok(()) } else { stream.synchronize(&stream.deadline()) }
    }

    /// [`Group::wait_for_stream`] for an operation in the background.
    fn fence_stream(&self) -> Result<Fence> {
        self.announce_windows().and_then(|()| self.context.stream().fence())
    }

    /// Runs what comes before a collective call. If that fails the call still counts, so that the
    /// other ranks cannot take our next call for it.
    #[inline]
    pub fn prepare<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        work().inspect_err(|cause| self.team.skip_call(&self.mesh().control, cause))
    }

    #[inline]
    fn checked<'a>(&self, made: &'a Result<Collective>) -> Result<&'a Collective> {
        self.prepare(|| {
            let collective = made.as_ref().map_err(Error::clone)?;
            collective.check(self.size())?;
            self.check_reach(&collective.input)?;
            self.check_reach(&collective.output).map(|()| collective)
        })
    }

    #[inline]
    fn number_call(&self) -> Result<u64> {
        let control = &self.mesh().control;
        let call = self.team.next_call(control);
        control.check(self.team.need(call, None)).map(|()| call)
    }

    /// Runs a collective, and waits for it. One that could not be made still counts as a call.
    #[inline]
    pub fn run(self: &Arc<Self>, made: &Result<Collective>) -> Result<()> {
        let collective = self.checked(made)?;
        if self.goes_to_nccl(collective)? {
            self.start_on_nccl(collective, None)?.finish()
        } else {
            self.run_here(collective)
        }
    }

    #[inline]
    fn run_here(&self, collective: &Collective) -> Result<()> {
        self.prepare(|| {
            self.shared.wait_for_jobs()?;
            self.wait_for_stream()?;
            if collective.input.bytes != collective.output.bytes {
                collective.input.wait_for_streams(Access::Read, self.timeout())?;
            }
            collective.output.wait_for_streams(Access::Write, self.timeout())
        })?;
        self.execute(collective)
    }

    #[inline]
    fn execute(&self, collective: &Collective) -> Result<()> {
        let mut workspace = self.shared.workspace.lock();
        CollectiveRun::new(self.mesh(), &self.team, &mut workspace, collective, self.number_call()?).execute()
    }

    /// Every rank's `own`, without waiting for the context's stream.
    fn all_gather_words<const N: usize>(&self, label: Label, own: [u64; N]) -> Result<Vec<[u64; N]>> {
        let (mut all, len) = (vec![own; self.size()], size_of_val(&own));
        // SAFETY: the list outlives the collective, which blocks.
        let whole = unsafe { Bytes::of_words(all.as_flattened_mut()) };
        let [input, output] =
            [whole.clipped(self.rank() * len, len), whole].map(|bytes| Buffer::plain(bytes, DType::I64));
        self.prepare(|| self.shared.wait_for_jobs())?;
        self.execute(&Collective { label, ..Collective::new(CollectiveOp::AllGather, input, output) })
            .map(|()| all)
    }

    /// [`Group::run`] in the background, after the work that the context's stream holds.
    pub fn start(self: &Arc<Self>, made: &Result<Collective>) -> Result<Request> {
        let collective = self.checked(made)?;
        match &self.shared.jobs {
            jobs if self.goes_to_nccl(collective)? => self.start_on_nccl(collective, jobs.as_ref()),
            Some(jobs) => self.start_job(jobs, collective),
            None => self.run_here(collective).map(|()| Request::new(self, RequestState::Ended)),
        }
    }

    fn start_job(self: &Arc<Self>, jobs: &Arc<Stream>, collective: &Collective) -> Result<Request> {
        let (start, patience) = (self.prepare(|| self.fence_stream())?, self.context.stream().timeout());
        let ready = move || start.wait(&Deadline::after(patience));
        let call = (collective, self.number_call()?);
        let (fence, outcome) = self.push_job(jobs, call, &collective.uses(), ready, |run| run.execute())?;
        Ok(Request::new(self, RequestState::Job(fence, outcome)))
    }

    /// Leaves `work` on a numbered call to the group's thread, which first waits until it is `ready`.
    fn push_job(
        &self,
        jobs: &Arc<Stream>,
        (collective, call): (&Collective, u64),
        uses: &[(&Storage, Access)],
        ready: impl FnOnce() -> Result<()> + Send + 'static,
        work: fn(CollectiveRun) -> Result<()>,
    ) -> Result<(Fence, Outcome)> {
        let (mesh, team) = (Arc::clone(&self.shared.mesh), Arc::clone(&self.team));
        let (workspace, outcome) = (Arc::clone(&self.shared.workspace), Outcome::default());
        let (collective, job_outcome) = (collective.for_job(), Arc::clone(&outcome));
        let fence = jobs.enqueue_fenced(uses, |queue| {
            let Queue::Cpu(queue) = queue else { unreachable!("jobs run on the CPU") };
            let health = Arc::clone(queue);
            // The request reports a failure. On the stream it would spread to the context for good.
            queue.push(move || {
                let result = catch_panic(|| {
                    health.check_health().and_then(|()| ready())?;
                    mesh.control.check(team.need(call, None))?;
                    Ok(work(CollectiveRun::new(&mesh, &team, &mut workspace.lock(), &collective, call)))
                });
                let _ = job_outcome
                    .set(result.unwrap_or_else(|cause| Err(team.fail_call(&mesh.control, call, cause))));
                Ok(())
            })
        });
        Ok((fence.map_err(|cause| self.mesh().control.fail_here(cause))?, outcome))
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let own = self.team.communicator.as_ref().filter(|_| self.team.id != 0);
        if let Some((nccl, communicator)) = self.mesh().nccl.as_ref().zip(own) {
            nccl.wait(None, &Deadline::after(Duration::MAX));
            communicator.finalize();
        }
        if Arc::strong_count(&self.shared) > 1 {
            let (mesh, team) = (self.mesh(), &self.team);
            // Not for long, since what is held up may be another group's. A rank that might still lack a last
            // message of this one is not told, and so does not give up on that.
            let have_all = mesh.deliver(team.joined_ranks.iter().copied(), Control::GRACE);
            mesh.control.leave_team(team.id, team.calls(&mesh.control), &have_all);
        }
    }
}

impl GroupCore {
    /// Waits for the collectives in the background, each of which has its own deadlines.
    #[inline]
    fn wait_for_jobs(&self) -> Result<()> {
        match &self.jobs {
            Some(jobs) if !jobs.is_idle()? => jobs.synchronize(&Deadline::after(Duration::MAX)),
            _ => Ok(()),
        }
    }
}

impl Drop for GroupCore {
    fn drop(&mut self) {
        let _ = self.wait_for_jobs();
        self.mesh.close();
        if let Some(thread) = self.progress.take() {
            let _ = thread.join();
        }
        collective::release_abandoned();
    }
}
