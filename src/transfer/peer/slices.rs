//! The parts of transfers that are under way on a GPU, on a card or at the peer.
//!
//! A slice of a write takes up to three steps: this side copies it into a slot, a card moves it, and the peer
//! copies it out of a slot. A read takes them in the other order. Memory that the card reaches needs no slot,
//! and on one host both sides use the same slot and no card.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::connection::Carrier;
use super::jobs::{Jobs, Running};
use super::remotes::DataPath;
use super::{PeerState, Resources};
use crate::device::Fence;
use crate::error::{Result, error};
use crate::transfer::copy::{gpu_of, host};
use crate::transfer::frame::{self, MAX_RANGES, Serve};
use crate::transfer::network::{AccessScope, Completion, MAX_SEGMENTS, MAX_SLICES};
use crate::transfer::pieces::PieceCursor;
use crate::transfer::{Direction, Piece, SLOT_BYTES, SLOTS};

/// Small enough to share out between cards, and to be soon over after a cancel.
const DIRECT_BYTES: usize = 1 << 20;
const DUPLEX_BYTES: usize = 512 << 10;
/// A short transfer still takes a few slots, so that both sides copy at once.
const LEAST_STAGED_BYTES: usize = 16 << 10;
const MAX_LAUNCHES: usize = 32;
/// A slice that fails on this many working lanes is itself at fault.
const MAX_ATTEMPTS: u32 = 8;

enum SliceState {
    /// Between two steps, or waiting for a lane.
    Idle,
    Copying(Fence),
    /// A whole job, by CUDA IPC.
    Launched(Fence),
    Moving {
        lane: usize,
        since: Instant,
    },
    /// The peer has been asked to copy.
    Requested,
}

struct Slice {
    /// 0 once the job does not wait for it.
    job: u64,
    /// The write that has ended without it, although it may still land at the peer, or 0.
    stray_of: u64,
    start: PieceCursor,
    len: usize,
    slot: Option<usize>,
    steps_begun: u32,
    attempts: u32,
    state: SliceState,
}

#[derive(Default)]
pub struct Slices {
    all: Vec<Option<Slice>>,
    /// The slice that has each slot.
    slots: [Option<usize>; SLOTS],
    on_gpu: Vec<usize>,
    without_lane: VecDeque<usize>,
    /// Room for building a step.
    ranges: Vec<(usize, usize)>,
    frame: Vec<u8>,
}

impl Slices {
    fn add(
        &mut self,
        job: u64,
        start: PieceCursor,
        len: usize,
        slot: Option<usize>,
        state: SliceState,
    ) -> usize {
        let index = self.all.iter().position(Option::is_none).unwrap_or_else(|| {
            self.all.push(None);
            self.all.len() - 1
        });
        slot.inspect(|&slot| self.slots[slot] = Some(index));
        self.all[index] =
            Some(Slice { job, stray_of: 0, start, len, slot, steps_begun: 0, attempts: 0, state });
        index
    }

    fn get(&mut self, index: usize) -> &mut Slice {
        self.all[index].as_mut().expect("the slice is under way")
    }

    pub fn is_copying(&self) -> bool {
        !self.on_gpu.is_empty()
    }

    pub fn fences(&self) -> impl Iterator<Item = &Fence> {
        self.all.iter().flatten().filter_map(|slice| match &slice.state {
            SliceState::Copying(fence) | SliceState::Launched(fence) => Some(fence),
            _ => None,
        })
    }

    pub fn launches(&self) -> usize {
        self.all.iter().flatten().filter(|slice| matches!(slice.state, SliceState::Launched(_))).count()
    }

    /// Those of which bytes may land after the connection has closed.
    pub fn unsettled_jobs(&self, jobs: &Jobs, is_gpu_stuck: bool, is_peer_gone: bool) -> Vec<u64> {
        let writes = |slice: &Slice| {
            slice.stray_of != 0
                || jobs.all.get(&slice.job).is_some_and(|running| running.job.direction == Direction::Write)
        };
        let is_unsettled = |slice: &&Slice| match slice.state {
            SliceState::Moving { .. } | SliceState::Requested => writes(slice) && !is_peer_gone,
            SliceState::Copying(_) | SliceState::Launched(_) => is_gpu_stuck,
            SliceState::Idle => false,
        };
        self.all.iter().flatten().filter(is_unsettled).map(|slice| slice.job.max(slice.stray_of)).collect()
    }

    pub fn has_stray_of(&self, job: u64) -> bool {
        self.all.iter().flatten().any(|slice| slice.stray_of == job)
    }

    /// What the peer puts into a slot for a read goes no further, so the job need not wait. Counts those.
    pub fn disown_requests(&mut self, job: u64) -> usize {
        let requests = self
            .all
            .iter_mut()
            .flatten()
            .filter(|slice| slice.job == job && matches!(slice.state, SliceState::Requested));
        requests.map(|slice| slice.job = 0).count()
    }
}

/// How many slices of [`DUPLEX_BYTES`] keep a TCP connection busy, unless that takes all that a lane can have.
///
/// Each side's requests wait behind its answers to the other's, so with more the two directions take turns.
pub(super) fn duplex_window(round_trip: Duration) -> Option<usize> {
    /// Less than a slice takes on any link.
    const SLICE_TIME: Duration = Duration::from_micros(20);
    Some(1 + round_trip.div_duration_f32(SLICE_TIME) as usize).filter(|&slices| slices < MAX_SLICES)
}

impl Running {
    fn stages(&self) -> (bool, bool) {
        match self.route {
            Some(DataPath::Sliced { stages_local, stages_remote }) => (stages_local, stages_remote),
            _ => (false, false),
        }
    }

    /// With the offsets of the job.
    fn visit(&self, slice: &Slice, mut visit: impl FnMut(Piece)) {
        let job = &self.job;
        { slice.start }.take(job.pieces.as_slice(), slice.len, usize::MAX, |Piece { local, remote, len }| {
            visit(Piece { local: local + job.local_offset, remote: remote + job.remote_offset, len })
        });
    }

    fn is_large(&self) -> bool {
        self.job.pieces.bytes() >= host::LARGE_FROM
    }
}

impl PeerState {
    /// Lets a failed job end without the slices that the peer holds up, and keeps those off the local memory.
    pub fn cut_off(&mut self, id: u64, resources: &mut Resources) {
        let Some(running) = self.jobs.all.get_mut(&id) else { return };
        let (stray_of, mut is_on_lane) =
            (if running.job.direction == Direction::Write { id } else { 0 }, false);
        for slice in self.slices.all.iter_mut().flatten().filter(|slice| slice.job == id) {
            if let SliceState::Moving { .. } | SliceState::Requested = slice.state {
                is_on_lane |= matches!(slice.state, SliceState::Moving { .. });
                (slice.job, slice.stray_of) = (0, stray_of);
                running.slices -= 1;
            }
        }
        if is_on_lane {
            self.reset_lanes(resources);
        }
        self.settle_job(id, resources);
    }

    /// Gives a whole job to the GPU. Counts its bytes, or gives 0 if it has to wait.
    pub(super) fn launch(&mut self, id: u64, mapped: usize, resources: &mut Resources) -> usize {
        let (Carrier::Shm(channel), Some(running)) = (&self.carrier, self.jobs.all.get_mut(&id)) else {
            return 0;
        };
        if self.slices.on_gpu.len() >= MAX_LAUNCHES || !channel.begin_launch() {
            return 0;
        }
        let (job, len) = (&running.job, running.unissued);
        let copier = resources.copiers.of(&job.memory.span).expect("the memory is a GPU's");
        let (local, remote) = (job.memory.span.address() + job.local_offset, mapped + job.remote_offset);
        // SAFETY: the pieces were checked against both memories, which the job keeps until the fence is done.
        match unsafe { copier.copy(job.direction, local, remote, &job.pieces) } {
            Ok(fence) => {
                (running.unissued, running.slices) = (0, 1);
                let index = self.slices.add(id, running.next, len, None, SliceState::Launched(fence));
                self.slices.get(index).steps_begun = 3;
                self.slices.on_gpu.push(index);
            }
            Err(cause) => {
                channel.end_launch();
                self.fail_job(id, cause, resources);
            }
        }
        len
    }

    /// Starts the job's next slice. Counts its bytes, or gives 0 if it has to wait.
    pub(super) fn start_slice(&mut self, id: u64, resources: &mut Resources) -> usize {
        let running = self.jobs.all.get_mut(&id).expect("the job is ready");
        let (stages, job) = (running.stages(), &running.job);
        let slot = self.slices.slots.iter().position(Option::is_none).filter(|_| stages != (false, false));
        let window = match &self.carrier {
            Carrier::Network(session) if job.is_duplex && stages == (false, false) => session.duplex_window,
            _ => None,
        };
        let max_bytes = match &self.carrier {
            Carrier::Network(session)
                if !session.has_room_for_slice() || !self.slices.without_lane.is_empty() =>
            {
                return 0;
            }
            _ if window.is_some_and(|window| running.slices >= window) => return 0,
            _ if window.is_some() => DUPLEX_BYTES,
            _ if stages == (false, false) => DIRECT_BYTES,
            _ if slot.is_none() => return 0,
            Carrier::Shm(_) if gpu_of(&job.memory.span).is_none() => {
                (job.pieces.bytes() / 4).clamp(LEAST_STAGED_BYTES, SLOT_BYTES)
            }
            _ => SLOT_BYTES,
        };
        let (start, max_count) =
            (running.next, if stages == (true, true) { MAX_RANGES } else { MAX_SEGMENTS });
        let len = running.next.take(job.pieces.as_slice(), max_bytes, max_count, |_| {});
        running.unissued -= len;
        running.slices += 1;
        let index = self.slices.add(id, start, len, slot, SliceState::Idle);
        self.advance(index, resources);
        len
    }

    /// Takes the slice's next steps, until one takes time or it has ended.
    fn advance(&mut self, index: usize, resources: &mut Resources) {
        let id = self.slices.get(index).job;
        while let Some(running) = self.jobs.all.get(&id).filter(|running| running.failure.is_none()) {
            let (slice, (stages_local, stages_remote)) = (self.slices.get(index), running.stages());
            slice.steps_begun += 1;
            slice.state = SliceState::Idle;
            let state = match (running.job.direction, slice.steps_begun) {
                (Direction::Write, 1) | (Direction::Read, 3) if stages_local => {
                    self.copy_slice(index, resources)
                }
                (Direction::Write, 3) | (Direction::Read, 1) if stages_remote => {
                    Ok(Some(self.request_slice(index)))
                }
                (_, 2) => self.move_slice(index, resources),
                (_, ..=3) => Ok(None),
                _ => break,
            };
            match state {
                Ok(None) => {}
                Ok(Some(state)) => return self.slices.get(index).state = state,
                Err(cause) => self.fail_job(id, cause, resources),
            }
        }
        let slice = self.slices.all[index].take().expect("the slice is under way");
        slice.slot.inspect(|&slot| self.slices.slots[slot] = None);
        self.jobs.all.entry(id).and_modify(|running| running.slices -= 1);
        self.settle_job(id, resources);
    }

    fn copy_slice(&mut self, index: usize, resources: &Resources) -> Result<Option<SliceState>> {
        let Slices { all, ranges, on_gpu, .. } = &mut self.slices;
        let slice = all[index].as_ref().expect("the slice is under way");
        let running @ Running { job, .. } = &self.jobs.all[&slice.job];
        ranges.clear();
        running.visit(slice, |piece| ranges.push((piece.local, piece.len)));
        let (slots, slot) = (self.carrier.slots(false)?, slice.slot.expect("it is staged"));
        // SAFETY: the pieces were checked against the memory, which the job keeps, and a slice fits its slot.
        let fence = unsafe {
            slots.copy(slot, job.direction, &job.memory.span, ranges, running.is_large(), &resources.copiers)
        }?;
        self.counters.bytes_staged += slice.len as u64;
        Ok(fence.inspect(|_| on_gpu.push(index)).map(SliceState::Copying))
    }

    fn request_slice(&mut self, index: usize) -> SliceState {
        let mut body = std::mem::take(&mut self.slices.frame);
        let slice = &*self.slices.get(index);
        let (running, slot) = (&self.jobs.all[&slice.job], slice.slot.expect("it is staged"));
        body.clear();
        Serve {
            remote: running.job.remote,
            slot,
            direction: running.job.direction,
            is_large: running.is_large(),
        }
        .start(&mut body);
        running.visit(slice, |piece| Serve::add_range(&mut body, piece.remote, piece.len));
        self.send_frame(&body, frame::SERVE, None);
        self.slices.frame = body;
        SliceState::Requested
    }

    fn move_slice(&mut self, index: usize, resources: &mut Resources) -> Result<Option<SliceState>> {
        let (Carrier::Network(session), network) = (&mut self.carrier, &mut resources.network) else {
            return Ok(None);
        };
        let Some(lane) = session.pick_lane() else {
            self.slices.get(index).steps_begun -= 1;
            self.slices.without_lane.push_back(index);
            return Ok(Some(SliceState::Idle));
        };
        let slice = &*self.slices.get(index);
        let running @ Running { job, .. } = &self.jobs.all[&slice.job];
        let ((stages_local, stages_remote), memory) = (running.stages(), &job.memory);
        let (local_key, base) = match stages_local {
            true => {
                (session.staging_keys(false, network)?[lane].local, session.staging(false)?.slots.address(0))
            }
            false => {
                let key = session.local_key(
                    lane,
                    memory.id,
                    &memory.span,
                    AccessScope::Local(memory.is_writable),
                    network,
                )?;
                (key, memory.span.address())
            }
        };
        let (mut segments, mut packed) =
            (SmallVec::<[Piece; MAX_SEGMENTS]>::new(), slice.slot.unwrap_or(0) * SLOT_BYTES);
        running.visit(slice, |Piece { local, remote, len }| {
            let (local, remote) = (
                base + if stages_local { packed } else { local },
                if stages_remote { packed } else { remote },
            );
            match segments.last_mut() {
                Some(last) if stages_local && stages_remote => last.len += len,
                _ => segments.push(Piece { local, remote, len }),
            }
            packed += len;
        });
        session.post_slice(
            lane,
            index,
            job.direction,
            &mut segments,
            (local_key, self.remotes[&job.remote].key(lane, stages_remote)),
            network,
        );
        Ok(Some(SliceState::Moving { lane, since: resources.now }))
    }

    /// Looks at the GPU's copies, and at the slices that wait for a lane. Returns whether any went on.
    pub(super) fn poll_slices(&mut self, resources: &mut Resources) -> bool {
        let mut has_worked = false;
        // An endpoint has one stream on each GPU, and nearly always one GPU, so they end in this order.
        while let Some(&index) = self.slices.on_gpu.first() {
            let Slice {
                job, state: state @ (SliceState::Copying(fence) | SliceState::Launched(fence)), ..
            } = &*self.slices.get(index)
            else {
                unreachable!("it is on the GPU")
            };
            let (job, was_launched, outcome) =
                (*job, matches!(state, SliceState::Launched(_)), fence.is_done());
            if matches!(outcome, Ok(false)) {
                break;
            }
            self.slices.on_gpu.remove(0);
            if let (Carrier::Shm(channel), true) = (&self.carrier, was_launched) {
                channel.end_launch();
            }
            outcome.err().into_iter().for_each(|cause| self.fail_job(job, cause, resources));
            self.advance(index, resources);
            has_worked = true;
        }
        let waiting = self.slices.without_lane.len();
        for _ in 0..waiting {
            self.slices.without_lane.pop_front().inspect(|&index| self.advance(index, resources));
        }
        has_worked || self.slices.without_lane.len() < waiting
    }

    pub fn complete(&mut self, completion: Completion, resources: &mut Resources) -> Result<()> {
        let Carrier::Network(session) = &mut self.carrier else { return Ok(()) };
        let Some(index) = session.complete(completion, &mut resources.network)? else { return Ok(()) };
        let &mut Slice { job, len, state: SliceState::Moving { lane, since }, .. } = self.slices.get(index)
        else {
            unreachable!("it was on a lane")
        };
        let time = resources.now.saturating_duration_since(since);
        session.finish_slice(lane, self.jobs.all[&job].job.direction, len, time, &mut resources.network);
        self.advance(index, resources);
        Ok(())
    }

    /// Both ends of the lane are closed.
    pub(super) fn retry_slices(&mut self, closed: usize, resources: &mut Resources) {
        for index in 0..self.slices.all.len() {
            let was_on_it =
                |slice: &&mut Slice| matches!(slice.state, SliceState::Moving { lane, .. } if lane == closed);
            let Some(slice) = self.slices.all[index].as_mut().filter(was_on_it) else { continue };
            (slice.steps_begun, slice.attempts) = (slice.steps_begun - 1, slice.attempts + 1);
            self.counters.retries += 1;
            if let &mut Slice { job, attempts: MAX_ATTEMPTS, .. } = slice {
                self.fail_job(
                    job,
                    error!(Network, "a part of the transfer failed {MAX_ATTEMPTS} times; see the log"),
                    resources,
                );
            }
            self.advance(index, resources);
        }
    }

    pub(super) fn hear_served(
        &mut self,
        slot: usize,
        refusal: String,
        resources: &mut Resources,
    ) -> Result<()> {
        let index = self.slices.slots[slot]
            .filter(|&index| matches!(self.slices.get(index).state, SliceState::Requested));
        let index = index.ok_or_else(|| error!(Format, "it answered a request that was never made"))?;
        let slice = self.slices.get(index);
        slice.state = SliceState::Idle;
        if !refusal.is_empty() {
            let job = slice.job;
            self.fail_job(
                job,
                error!(WrongState, "{:?} refuses the transfer: {refusal}", self.record.name),
                resources,
            );
        }
        self.advance(index, resources);
        Ok(())
    }
}
