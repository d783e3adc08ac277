//! This side's transfers, from their posting to their end. They start in the order in which they become ready.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::connection::Carrier;
use super::remotes::{DataPath, RemoteRecord};
use super::{PeerState, Resources};
use crate::device::{Fence, Hold};
use crate::error::Error;
use crate::transfer::copy::{gpu_of, host};
use crate::transfer::pieces::PieceCursor;
use crate::transfer::publications::Local;
use crate::transfer::signal::Signal;
use crate::transfer::{Direction, Pieces};

/// What one pass copies on the host, so that other threads soon get the lock.
pub const PASS_BYTES: usize = 256 << 10;
const PASS_PIECES: usize = 2048;
/// Up to these, posting starts the work itself.
const QUICK_BYTES: usize = 64 << 10;
const QUICK_PIECES: usize = 32;

pub struct TransferJob {
    /// From [`super::PeerRecord::reserve_transfer`].
    pub id: u64,
    pub direction: Direction,
    pub memory: Arc<Local>,
    pub remote: u64,
    pub pieces: Pieces,
    pub local_offset: usize,
    pub remote_offset: usize,
    pub notification: Option<Vec<u8>>,
    /// The stream work that has to end before it starts.
    pub after: Vec<Fence>,
    pub is_duplex: bool,
    pub _hold: Hold,
    pub signal: Arc<Signal>,
}

pub struct Running {
    pub job: TransferJob,
    pub route: Option<DataPath>,
    pub next: PieceCursor,
    pub unissued: usize,
    /// Those under way.
    pub slices: usize,
    /// Once it has one, no more of it starts.
    pub failure: Option<Error>,
    posted: Instant,
}

#[derive(Default)]
pub struct Jobs {
    pub all: FxHashMap<u64, Running>,
    /// For their remote to open, or for a stream. Both lists can name jobs that have ended.
    waiting: Vec<u64>,
    /// Those that this side copies by itself, and apart from them those that a stopped peer can hold up.
    ready: [VecDeque<u64>; 2],
}

impl TransferJob {
    /// Ends one that is not among a peer's jobs.
    pub fn fail(self, cause: Error) {
        drop((self.memory, self._hold));
        self.signal.set(Err(cause));
    }
}

impl Jobs {
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn awaits_stream(&self) -> bool {
        self.waiting.iter().any(|id| self.all.get(id).is_some_and(|running| !running.job.after.is_empty()))
    }

    /// All that a copy under way may use.
    pub fn memories(&self) -> Vec<(Arc<Local>, Pieces)> {
        self.all.values().map(|Running { job, .. }| (Arc::clone(&job.memory), job.pieces.clone())).collect()
    }

    pub fn abandon(&mut self, cause: &Error) {
        for (_, Running { job, failure, .. }) in self.all.drain() {
            job.fail(failure.unwrap_or_else(|| cause.clone()));
        }
    }
}

impl PeerState {
    pub fn has_job(&self, id: u64) -> bool {
        self.jobs.all.contains_key(&id)
    }

    /// Whether a part of the job may still land, although it may have ended.
    pub fn is_unsettled(&self, id: u64) -> bool {
        self.has_job(id) || self.slices.has_stray_of(id)
    }

    pub fn jobs_on(&self, memory: &Local) -> impl Iterator<Item = u64> {
        self.jobs.all.iter().filter(|(_, running)| running.job.memory.id == memory.id).map(|(&id, _)| id)
    }

    /// Whether starting it takes no longer than a few microseconds.
    fn is_quick(&self, job: &TransferJob, resources: &Resources) -> bool {
        let is_small = job.pieces.bytes() <= QUICK_BYTES && job.pieces.as_slice().len() <= QUICK_PIECES;
        match (&self.carrier, gpu_of(&job.memory.span)) {
            (Carrier::Shm(_), None) => is_small,
            (Carrier::Shm(_), Some(gpu)) => {
                self.remotes[&job.remote].is_mapped_on(gpu)
                    && resources.copiers.find(gpu).is_some_and(|copier| copier.is_ready_for(&job.pieces))
            }
            _ => is_small && resources.network.is_registered(job.memory.id),
        }
    }

    /// Takes a job for which a place is reserved. If `may_start`, a short one starts in this call.
    pub fn post(
        &mut self,
        job: TransferJob,
        remote: &RemoteRecord,
        may_start: bool,
        resources: &mut Resources,
    ) {
        // Both were checked without the lock.
        if let Err(cause) = job.memory.check_open().and_then(|()| remote.check_usable()) {
            self.record.release_transfer();
            return self.report_failure(job, cause, resources);
        }
        self.remotes.get_mut(&remote.id).expect("a usable remote is listed").jobs += 1;
        if self.jobs.all.is_empty() {
            self.jobs.ready.iter_mut().for_each(VecDeque::clear);
        }
        let is_first = may_start && self.jobs.ready.iter().all(VecDeque::is_empty);
        let (id, is_quick) = (job.id, is_first && self.is_quick(&job, resources));
        let (next, unissued, posted) = (PieceCursor::default(), job.pieces.bytes(), resources.now);
        self.jobs
            .all
            .insert(id, Running { job, route: None, next, unissued, slices: 0, failure: None, posted });
        if is_quick && self.admit(id, resources) {
            self.issue_jobs(resources);
            self.flush(resources);
        } else {
            self.jobs.waiting.push(id);
        }
    }

    /// Returns false while the job has to wait.
    fn admit(&mut self, id: u64, resources: &mut Resources) -> bool {
        let Some(Running { job, .. }) = self.jobs.all.get_mut(&id) else { return true };
        let mut checked = Ok(());
        while let Some(fence) = job.after.pop() {
            match fence.is_done() {
                Ok(true) => {}
                Ok(false) => {
                    job.after.push(fence);
                    return false;
                }
                Err(cause) => checked = Err(cause),
            }
        }
        let remote = &self.remotes[&job.remote];
        if !remote.is_open() && checked.is_ok() {
            return false;
        }
        let packed = remote.packed_route(&job.pieces);
        let (checked, memory, remote) = (
            checked.and(remote.record.check(job.direction, &job.pieces, job.remote_offset)),
            Arc::clone(&job.memory),
            job.remote,
        );
        match checked.and_then(|()| packed.map_or_else(|| self.route(&memory, remote, resources, |_| {}), Ok))
        {
            Ok(route) => {
                self.jobs.all.entry(id).and_modify(|running| running.route = Some(route));
                self.jobs.ready[usize::from(matches!(route, DataPath::Sliced { .. }))].push_back(id);
            }
            Err(cause) => self.fail_job(id, cause, resources),
        }
        true
    }

    pub(super) fn admit_jobs(&mut self, resources: &mut Resources) -> bool {
        let mut waiting = std::mem::take(&mut self.jobs.waiting);
        let before = waiting.len();
        waiting.retain(|&id| !self.admit(id, resources));
        self.jobs.waiting = waiting;
        self.jobs.waiting.len() < before
    }

    /// Copies the next pieces on mapped host memory, and counts their bytes.
    fn copy_mapped(&mut self, id: u64, mapped: usize) -> usize {
        let (Carrier::Shm(channel), Some(running)) = (&self.carrier, self.jobs.all.get_mut(&id)) else {
            return 0;
        };
        let (job, mut next, mut bytes) = (&running.job, running.next, 0);
        let (local, remote) = (job.memory.span.address() + job.local_offset, mapped + job.remote_offset);
        let copy = || {
            let mut batch = host::CopyBatch::new(job.pieces.bytes() >= host::LARGE_FROM, true);
            bytes = next.take(job.pieces.as_slice(), PASS_BYTES, PASS_PIECES, |piece| {
                let (from, to) = job.direction.order(local + piece.local, remote + piece.remote);
                // SAFETY: the pieces were checked against both memories, which the job keeps.
                unsafe { batch.copy(from, to, piece.len) }
            });
        };
        if !channel.guard_copy(job.remote, copy) {
            return 0;
        }
        (running.next, running.unissued) = (next, running.unissued - bytes);
        bytes
    }

    /// Starts as much as there is room for, up to the share of one pass. Returns whether that was anything.
    pub(super) fn issue_jobs(&mut self, resources: &mut Resources) -> bool {
        self.issue_from(0, resources) | self.issue_from(1, resources)
    }

    fn issue_from(&mut self, queue: usize, resources: &mut Resources) -> bool {
        let (mut spent, mut has_worked) = (0, false);
        while let Some(&id) = self.jobs.ready[queue].front() {
            let unfinished =
                self.jobs.all.get(&id).filter(|running| running.unissued > 0 && running.failure.is_none());
            let Some(route) = unfinished.and_then(|running| running.route) else {
                self.jobs.ready[queue].pop_front();
                self.settle_job(id, resources);
                has_worked = true;
                continue;
            };
            let bytes = match route {
                _ if spent >= PASS_BYTES => 0,
                DataPath::Mapped(address) => self.copy_mapped(id, address),
                DataPath::CudaIpc(address) => self.launch(id, address, resources),
                DataPath::Sliced { .. } => self.start_slice(id, resources),
            };
            if bytes == 0 {
                break;
            }
            (spent, has_worked) = (spent + bytes.max(PASS_BYTES / 64), true);
        }
        has_worked
    }

    /// Starts no more of the job. It ends when what is under way has.
    pub fn fail_job(&mut self, id: u64, cause: Error, resources: &mut Resources) {
        let Some(running) = self.jobs.all.get_mut(&id) else { return };
        running.failure.get_or_insert(cause);
        if running.job.direction == Direction::Read {
            running.slices -= self.slices.disown_requests(id);
        }
        self.settle_job(id, resources);
    }

    pub fn fail_jobs(
        &mut self,
        is_meant: impl Fn(&TransferJob) -> bool,
        cause: &Error,
        resources: &mut Resources,
    ) {
        let meant: Vec<_> =
            self.jobs.all.iter().filter(|(_, running)| is_meant(&running.job)).map(|(&id, _)| id).collect();
        meant.into_iter().for_each(|id| self.fail_job(id, cause.clone(), resources));
    }

    fn report_success(&mut self, job: TransferJob, posted: Instant, resources: &mut Resources) {
        drop((job.memory, job._hold));
        match job.notification {
            Some(bytes) => self.send_reserved(&bytes, Some(job.signal)),
            None => job.signal.set(Ok(())),
        }
        self.counters.add_transfer(job.direction, job.pieces.bytes(), posted.elapsed());
        resources.has_news = true;
    }

    fn report_failure(&mut self, job: TransferJob, cause: Error, resources: &mut Resources) {
        self.record.release_notifications(job.notification.is_some().into());
        self.counters.errors += 1;
        job.fail(cause);
        resources.has_news = true;
    }

    /// Ends the job if nothing of it is left.
    pub(super) fn settle_job(&mut self, id: u64, resources: &mut Resources) {
        let is_over =
            |running: &Running| running.slices == 0 && (running.unissued == 0 || running.failure.is_some());
        if !self.jobs.all.get(&id).is_some_and(is_over) {
            return;
        }
        let Running { job, failure, posted, .. } = self.jobs.all.remove(&id).expect("it is listed");
        let remote = job.remote;
        self.record.release_transfer();
        match failure {
            None => self.report_success(job, posted, resources),
            Some(cause) => self.report_failure(job, cause, resources),
        }
        self.remotes.entry(remote).and_modify(|remote| remote.jobs -= 1);
        self.release_if_unused(remote, resources);
    }
}
