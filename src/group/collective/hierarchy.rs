//! Large collectives between hosts: first among the ranks of each host, then among a few hosts, and so on.
//!
//! At each [`TeamLevel`] its members own equal slices of the data. A reduction goes up the levels, where each rank
//! combines its new slice from the owners in every part. Gathering goes down again. So a rank has a few peers for
//! each level, whatever the size of the group.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::call::Parts;
use super::{Collective, CollectiveRun};
use crate::device::{Device, Span, Storage};
use crate::dtype::DType;
use crate::error::{Result, Status};
use crate::group::buffer::{Buffer, Bytes};
use crate::group::reduce::{Fold, ReduceOp, reduce_on_host};
use crate::group::team::TeamLevel;

/// An all-reduce takes this much at a time, which bounds the memory for partial results.
const SEGMENT_BYTES: usize = 64 << 20;
/// What a rank receives for one round of a reduction, in host memory. The next round travels meanwhile.
const ROUND_BYTES: usize = 4 << 20;
/// Copying this much costs less than registering it.
const STAGING_BYTES: usize = 256 << 10;

/// How the elements are cut into slices.
#[derive(Clone, Copy)]
struct Slicing<'a> {
    count: usize,
    /// Where each rank's slice starts among all ranks, and where the last ends, unless they are equal.
    bounds: Option<&'a [usize]>,
}

impl Slicing<'_> {
    fn slice(&self, index: usize, slices: usize) -> Range<usize> {
        // Kernels like whole vectors.
        let grain = if self.count.is_multiple_of(slices) { 1 } else { 16 };
        let start = |index: usize| match self.bounds.filter(|bounds| bounds.len() == slices + 1) {
            Some(bounds) => bounds[index],
            None if index == slices => self.count,
            None => self.count * index / slices / grain * grain,
        };
        start(index)..start(index + 1)
    }

    /// Each of `ranks` with its slice.
    fn owners<'b>(&'b self, ranks: &'b [usize]) -> impl Iterator<Item = (usize, Range<usize>)> {
        ranks.iter().enumerate().map(|(index, &rank)| (rank, self.slice(index, ranks.len())))
    }

    fn of(&self, rank: usize, ranks: &[usize]) -> Range<usize> {
        self.slice(ranks.partition_point(|&other| other < rank), ranks.len())
    }

    /// Each of `ranks` whose slice has some of `wanted`, with those elements.
    fn sharing(&self, ranks: &[usize], wanted: &Range<usize>) -> Vec<(usize, Range<usize>)> {
        self.owners(ranks).filter_map(|(rank, slice)| Some((rank, overlap(&slice, wanted)?))).collect()
    }
}

fn overlap(first: &Range<usize>, second: &Range<usize>) -> Option<Range<usize>> {
    Some(first.start.max(second.start)..first.end.min(second.end)).filter(|both| !both.is_empty())
}

fn own_part(level: &TeamLevel, rank: usize) -> &[usize] {
    level.parts.iter().find(|part| part.binary_search(&rank).is_ok()).expect("a level is made of its parts")
}

/// Some of the elements, in a buffer that starts with the first of them.
struct HeldElements {
    buffer: Buffer,
    elements: Range<usize>,
}

impl HeldElements {
    fn part(&self, elements: &Range<usize>) -> Buffer {
        self.buffer.part(elements.start - self.elements.start..elements.end - self.elements.start)
    }
}

impl CollectiveRun<'_> {
    pub(super) fn fold(&mut self, fold: Fold, sources: &[Bytes], target: &Buffer) -> Result<()> {
        if !target.bytes.on_gpu() {
            reduce_on_host(fold, sources, target.bytes);
            return Ok(());
        }
        let copier = &self.mesh.copier;
        match self.workspace.reducer.reduce(copier, fold, sources, target.bytes) {
            // Without NVRTC there are no kernels.
            Err(cause) if cause.status() == Status::Unavailable => {}
            reduced => return reduced,
        }
        let on_host = |dtype| target.beside(Device::cpu(), target.count(), dtype);
        let copy =
            |&source| on_host(fold.from).and_then(|copy| copier.copy(source, copy.bytes).map(|()| copy));
        let (copies, result) = (sources.iter().map(copy).collect::<Result<Vec<_>>>()?, on_host(fold.to)?);
        reduce_on_host(fold, &copies.iter().map(|copy| copy.bytes).collect::<Vec<_>>(), result.bytes);
        let staged = sources.iter().chain([&result.bytes]).map(|bytes| bytes.len() as u64).sum::<u64>();
        self.mesh.with_plane(|plane| plane.channels.bytes_staged += staged);
        copier.copy(result.bytes, target.bytes)
    }

    /// Fills each target, this rank's slice among the level's members, from the slices that its parts hold.
    fn reduce_level(
        &mut self,
        depth: usize,
        slicing: Slicing,
        held: &HeldElements,
        targets: &[(Fold, &HeldElements)],
    ) -> Result<()> {
        let (level, rank, own_slice) = (&self.team.levels[depth], self.rank, &targets[0].1.elements);
        let parts = level.parts.len();
        // All ranks must cut alike, wherever their data lies.
        let is_on_gpu = self.traits & super::traits::ON_GPU != 0;
        let round_bytes = if is_on_gpu { 8 * ROUND_BYTES } else { ROUND_BYTES };
        let chunk = round_bytes / parts.next_power_of_two() / held.buffer.dtype.size();
        let chunk_of = |slice: &Range<usize>, round: usize| {
            overlap(slice, &(slice.start + round * chunk..slice.start + (round + 1) * chunk))
        };
        let rounds =
            slicing.owners(&level.members).map(|(_, slice)| slice.len().div_ceil(chunk)).max().unwrap_or(0);
        let room = chunk.min(own_slice.len());
        let landing = self.workspace.landing(&held.buffer, rounds.min(2) * parts * room)?;
        let mut under_way = VecDeque::new();
        for round in 0..=rounds {
            if round < rounds {
                let sent = |(peer, slice)| {
                    Some((peer, held.part(&overlap(&chunk_of(&slice, round)?, &held.elements)?)))
                };
                let mut sends: Parts = slicing.owners(&level.members).filter_map(sent).collect();
                let (own, mut receives, mut sources) = (chunk_of(own_slice, round), Parts::new(), Vec::new());
                for (index, part) in level.parts.iter().enumerate() {
                    let Some(own) = &own else { break };
                    let (owners, start) = (slicing.sharing(part, own), (round % 2 * parts + index) * room);
                    if owners == [(rank, own.clone())] {
                        sends.retain(|&(peer, _)| peer != rank);
                        sources.push(held.part(own).bytes);
                        continue;
                    }
                    let source = HeldElements {
                        buffer: landing.part(start..start + own.len()),
                        elements: own.clone(),
                    };
                    receives.extend(owners.iter().map(|(peer, elements)| (*peer, source.part(elements))));
                    sources.push(source.buffer.bytes);
                }
                let batch = self.post((depth << 32 | round) as u64, &sends, &receives)?;
                under_way.push_back((batch, own, sources));
            }
            if let Some((batch, own, sources)) = (round > 0).then(|| under_way.pop_front()).flatten() {
                batch.finish()?;
                let Some(own) = own else { continue };
                targets
                    .iter()
                    .try_for_each(|(fold, target)| self.fold(*fold, &sources, &target.part(&own)))?;
            }
        }
        Ok(())
    }

    /// Reduces `input` over all ranks, and leaves this rank's slice in `target`.
    fn reduce_up(&mut self, reduction: ReduceOp, input: &Buffer, target: &Buffer) -> Result<()> {
        let (slicing, levels) = (Slicing { count: input.count(), bounds: None }, &self.team.levels);
        let whole = Fold::new(reduction, input.dtype, self.size);
        if let Some(sums) = whole.two_sums().filter(|_| levels.len() > 1) {
            let sums = self.sum_up_twice(sums, input)?;
            return self.fold(whole.of_two_sums(), &sums.each_ref().map(|sum| sum.buffer.bytes), target);
        }
        // Partial results stay as wide as they are summed, so that the whole is rounded once.
        let carried = if whole.is_wide(self.size) { DType::F64 } else { input.dtype };
        let mut held = HeldElements { buffer: input.clone(), elements: 0..input.count() };
        for (depth, level) in levels.iter().enumerate() {
            let (elements, from) = (slicing.of(self.rank, &level.members), held.buffer.dtype);
            let (fold, buffer) = if depth + 1 == levels.len() {
                (Fold { from, ..whole }, target.clone())
            } else {
                (
                    Fold { from, to: carried, ..whole.partial() },
                    input.beside(self.workspace.device, elements.len(), carried)?,
                )
            };
            let next = HeldElements { buffer, elements };
            self.reduce_level(depth, slicing, &held, &[(fold, &next)])?;
            held = next;
        }
        Ok(())
    }

    /// This rank's slices of [`Fold::two_sums`]. The first level gets both from the same messages.
    fn sum_up_twice(&mut self, [sum, scaled_down]: [Fold; 2], input: &Buffer) -> Result<[HeldElements; 2]> {
        let (slicing, levels) = (Slicing { count: input.count(), bounds: None }, &self.team.levels);
        let (rank, device) = (self.rank, self.workspace.device);
        let slice_at = |depth: usize| {
            let elements = slicing.of(rank, &levels[depth].members);
            input.beside(device, elements.len(), DType::F64).map(|buffer| HeldElements { buffer, elements })
        };
        let terms = HeldElements { buffer: input.clone(), elements: 0..input.count() };
        let mut sums = [slice_at(0)?, slice_at(0)?];
        self.reduce_level(0, slicing, &terms, &[(sum, &sums[0]), (scaled_down, &sums[1])])?;
        for depth in 1..levels.len() {
            for held in &mut sums {
                let next = slice_at(depth)?;
                self.reduce_level(depth, slicing, held, &[(sum, &next)])?;
                *held = next;
            }
        }
        Ok(sums)
    }

    /// Completes `output`, of which each rank has its own slice.
    fn gather_down(&mut self, output: &Buffer, bounds: Option<&[usize]>) -> Result<()> {
        let (slicing, rank) = (Slicing { count: output.count(), bounds }, self.rank);
        for level in self.team.levels.iter().rev() {
            let (held, wanted) = (slicing.of(rank, &level.members), slicing.of(rank, own_part(level, rank)));
            let parts = |owners: Vec<(usize, Range<usize>)>| {
                owners
                    .into_iter()
                    .filter(|&(peer, _)| peer != rank)
                    .map(|(peer, elements)| (peer, output.part(elements)))
                    .collect()
            };
            let receivers = level.parts.iter().flat_map(|part| slicing.sharing(part, &held)).collect();
            self.exchange(&parts(receivers), &parts(slicing.sharing(&level.members, &wanted)))?;
        }
        Ok(())
    }

    fn own_slice(&self, count: usize) -> Range<usize> {
        Slicing { count, bounds: None }.slice(self.rank, self.size)
    }

    pub(super) fn all_reduce_by_levels(&mut self, reduction: ReduceOp) -> Result<()> {
        let Collective { input, output, .. } = self.collective;
        // Each of a pair folds for itself, and a GPU would give a NaN other bits than the host.
        let is_pair = self.size == 2
            && input.bytes.len() <= 2 * ROUND_BYTES
            && self.traits & super::traits::ON_HOST != 0;
        let staged = self.stage(input)?;
        match &staged {
            _ if is_pair => self.all_reduce_pair(reduction, staged.as_ref().unwrap_or(input), output),
            Some(staged) => {
                self.reduce_and_gather(reduction, staged, staged)?;
                self.mesh.copier.copy(staged.bytes, output.bytes)
            }
            None => {
                self.back_up(output.bytes);
                self.reduce_and_gather(reduction, input, output)
            }
        }
    }

    /// A copy of small host data in memory that stays registered. It spares a backup too.
    fn stage(&mut self, input: &Buffer) -> Result<Option<Buffer>> {
        if input.bytes.on_gpu() || input.bytes.len() > STAGING_BYTES {
            return Ok(None);
        }
        let kept = &mut self.workspace.staging;
        let storage = kept.take().map_or_else(|| Storage::idle(Device::cpu(), STAGING_BYTES), Ok)?;
        let staged = Buffer::over(
            Span::whole(Arc::clone(kept.insert(storage))).part(0..input.bytes.len()),
            input.dtype,
        );
        self.mesh.with_plane(|plane| {
            plane.channels.one_sided.iter_mut().for_each(|it| it.register_ahead(&staged))
        });
        self.mesh.copier.copy(input.bytes, staged.bytes).map(|()| Some(staged))
    }

    /// Two ranks send no more by swapping all their data. That takes one step, after which nothing can fail.
    fn all_reduce_pair(&mut self, reduction: ReduceOp, input: &Buffer, output: &Buffer) -> Result<()> {
        let (peer, theirs) = (1 - self.rank, self.workspace.landing(input, input.count())?);
        let mut sources = [input.bytes, theirs.bytes];
        sources.rotate_left(self.rank);
        self.exchange(&vec![(peer, input.clone())], &vec![(peer, theirs)])?;
        self.fold(Fold::new(reduction, input.dtype, 2), &sources, output)
    }

    fn reduce_and_gather(&mut self, reduction: ReduceOp, input: &Buffer, output: &Buffer) -> Result<()> {
        let segment = SEGMENT_BYTES / input.dtype.size();
        for start in (0..input.count()).step_by(segment) {
            let [input, output] =
                [input, output].map(|whole| whole.part(start..whole.count().min(start + segment)));
            self.reduce_up(reduction, &input, &output.part(self.own_slice(output.count())))?;
            self.gather_down(&output, None)?;
        }
        Ok(())
    }

    pub(super) fn reduce_scatter_by_levels(&mut self, reduction: ReduceOp) -> Result<()> {
        let Collective { input, output, .. } = self.collective;
        self.back_up(output.bytes);
        self.reduce_up(reduction, input, output)
    }

    pub(super) fn reduce_by_levels(&mut self, reduction: ReduceOp, root: usize) -> Result<()> {
        let Collective { input, output, .. } = self.collective;
        let (slicing, own) = (Slicing { count: input.count(), bounds: None }, self.own_slice(input.count()));
        if self.rank != root {
            let slice = input.beside(self.workspace.device, own.len(), input.dtype)?;
            self.reduce_up(reduction, input, &slice)?;
            return self.exchange(&vec![(root, slice)], &Parts::new());
        }
        self.back_up(output.bytes);
        self.reduce_up(reduction, input, &output.part(own))?;
        let slices = (0..self.size).map(|peer| (peer, output.part(slicing.slice(peer, self.size))));
        self.exchange(&Parts::new(), &slices.collect())
    }

    pub(super) fn all_gather_by_levels(&mut self) -> Result<()> {
        let Collective { input, output, counts, .. } = self.collective;
        let bounds = counts.as_ref().map(|counts| {
            let ends = counts.received.iter().scan(0, |end, count| {
                *end += count;
                Some(*end)
            });
            [0].into_iter().chain(ends).collect::<Vec<_>>()
        });
        let own = Slicing { count: output.count(), bounds: bounds.as_deref() }.slice(self.rank, self.size);
        self.mesh.copier.copy(input.bytes, output.part(own).bytes)?;
        self.gather_down(output, bounds.as_deref())
    }

    /// A pipeline down a binary tree of the hosts, and along the ranks of each.
    pub(super) fn broadcast_by_hosts(&mut self, root: usize) -> Result<()> {
        const PIECE_BYTES: usize = 1 << 20;
        const PIECES_UNDER_WAY: usize = 4;
        let Collective { input, output, .. } = self.collective;
        let mut hosts = self.team.hosts.clone();
        hosts.sort_by_key(|host| !host.contains(&root));
        hosts[0].sort_by_key(|&rank| rank != root);
        let find = |(host, ranks): (usize, &Vec<usize>)| {
            Some((host, ranks.iter().position(|&rank| rank == self.rank)?))
        };
        let (host, place) = hosts.iter().enumerate().find_map(find).expect("each rank has a host");
        let parent = match (host, place) {
            (0, 0) => None,
            (_, 0) => Some(hosts[(host - 1) / 2][0]),
            _ => Some(hosts[host][place - 1]),
        };
        let other_hosts = hosts.iter().skip(2 * host + 1).take(if place == 0 { 2 } else { 0 });
        let children: Vec<_> =
            other_hosts.map(|host| host[0]).chain(hosts[host].get(place + 1).copied()).collect();
        if parent.is_none() {
            self.mesh.copier.copy(input.bytes, output.bytes)?;
        }
        let count = PIECE_BYTES / output.dtype.size();
        let piece =
            |index: usize, peer| (peer, output.part(index * count..output.count().min((index + 1) * count)));
        let (pieces, mut receiving, mut sending) =
            (output.count().div_ceil(count), VecDeque::new(), VecDeque::new());
        for index in 0..pieces {
            for next in index + receiving.len()..pieces.min(index + PIECES_UNDER_WAY) {
                let receives = parent.map(|peer| piece(next, peer)).into_iter().collect();
                receiving.push_back(self.post(next as u64, &Parts::new(), &receives)?);
            }
            receiving.pop_front().map(|batch| batch.finish()).transpose()?;
            let sends = children.iter().map(|&peer| piece(index, peer)).collect();
            sending.push_back(self.post(index as u64, &sends, &Parts::new())?);
            if sending.len() > PIECES_UNDER_WAY {
                sending.pop_front().map(|batch| batch.finish()).transpose()?;
            }
        }
        sending.iter().try_for_each(|batch| batch.finish().map(drop))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A rank's connections after a large all-reduce, and what it sends over the least possible.
    fn model(size: usize, per_host: usize, rank: usize) -> (usize, f64) {
        let slicing = Slicing { count: 1 << 24, bounds: None };
        let hosts: Vec<_> = (0..size).collect::<Vec<_>>().chunks(per_host).map(Vec::from).collect();
        let agreement = (0..size.ilog2()).map(|level| rank ^ (1 << level));
        let mut peers: std::collections::BTreeSet<_> =
            agreement.chain(hosts[rank / per_host].clone()).collect();
        let mut sent = 0;
        for level in crate::group::team::levels(&hosts, rank) {
            let (before, after) =
                (slicing.of(rank, own_part(&level, rank)), slicing.of(rank, &level.members));
            let receivers = slicing.sharing(&level.members, &before);
            let senders: Vec<_> = level.parts.iter().flat_map(|part| slicing.sharing(part, &after)).collect();
            // Gathering sends back what reducing has received.
            for (peer, part) in receivers.into_iter().chain(senders).filter(|(peer, _)| *peer != rank) {
                peers.insert(peer);
                sent += part.len();
            }
        }
        (peers.len() - 1, sent as f64 / (2 * (size - 1) * slicing.count / size) as f64)
    }

    fn worst(size: usize, per_host: usize) -> (usize, f64) {
        let all = (0..size).step_by(size.div_ceil(150)).map(|rank| model(size, per_host, rank));
        all.fold((0, 0.0), |most, own| (most.0.max(own.0), own.1.max(most.1)))
    }

    #[test]
    fn a_rank_among_1024_has_few_peers_and_sends_little() {
        // The test of 64 real ranks finds this on their counters.
        assert_eq!(worst(64, 8).0, 24);
        for (per_host, most) in [(1, 47), (3, 64), (8, 47)] {
            let (connections, over_least) = worst(1024, per_host);
            assert!(connections <= most, "a rank has {connections} connections");
            assert!(over_least < 1.1, "a rank sends {over_least} times the least");
        }
    }
}
