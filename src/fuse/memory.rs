//! Where each value of a plan lies. Those that nothing needs afterwards share a few segments of memory:
//! each takes its place for the steps from its first write to its last read.

use super::{Operand, Plan, PlanBuffer, PlanStep, Work};
use crate::device::{FreeList, Pool};
use crate::graph::GraphKey;
use crate::shape::Axes;

const ALIGNMENT: usize = 256;
/// A pool rounds each block up, which wastes less where only the last of several is not full.
const SEGMENTS: usize = 8;
const MIN_SEGMENT_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueLocation {
    /// Memory of its own, which outlives the evaluation.
    Own,
    Shared(SegmentOffset),
    /// A brief root, which keeps its place in a segment to the end.
    Lent(SegmentOffset),
    /// Among the results of this call, from this offset on.
    Within(usize, usize),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SegmentOffset {
    pub segment: usize,
    pub offset: usize,
}

pub struct MemoryPlan {
    /// Of the nodes that the plan writes, in that order.
    pub homes: Vec<(usize, ValueLocation)>,
    /// For each step.
    pub scratch: Vec<SegmentOffset>,
    /// Their sizes.
    pub segments: Vec<usize>,
}

/// Hands out the smallest hole that fits, and else grows a segment.
struct Heap {
    segment_limit: usize,
    segments: Vec<usize>,
    holes: FreeList,
}

impl SegmentOffset {
    /// Among the holes, segments lie further apart than any memory is large.
    const SEGMENT_BITS: u32 = 56;

    fn at(position: usize) -> Self {
        Self { segment: position >> Self::SEGMENT_BITS, offset: position % (1 << Self::SEGMENT_BITS) }
    }

    fn position(self) -> usize {
        (self.segment << Self::SEGMENT_BITS) + self.offset
    }
}

impl Heap {
    fn take(&mut self, bytes: usize) -> SegmentOffset {
        if let Some(start) = self.holes.take(bytes, 1) {
            return SegmentOffset::at(start);
        }
        let ends = self
            .segments
            .iter()
            .enumerate()
            .map(|(segment, &offset)| SegmentOffset { segment, offset }.position());
        let roomy = ends.filter(|&end| {
            SegmentOffset::at(self.holes.unused_before(end)).offset + bytes <= self.segment_limit
        });
        let slot = match roomy.max_by_key(|&end| end - self.holes.unused_before(end)) {
            Some(end) => SegmentOffset::at(self.holes.take_before(end)),
            None => SegmentOffset { segment: self.segments.len(), offset: 0 },
        };
        self.segments.resize(self.segments.len().max(slot.segment + 1), 0);
        self.segments[slot.segment] = slot.offset + bytes;
        slot
    }

    fn give_back(&mut self, slot: SegmentOffset, bytes: usize) {
        if bytes > 0 {
            self.holes.give_back(slot.position()..slot.position() + bytes);
        }
    }
}

/// Whether `step` reads each element of its buffer `input` only where it stores that of `output`.
fn can_overwrite(step: &PlanStep, input: usize, output: usize) -> bool {
    let Work::Kernel(kernel) = &step.work else { return false };
    let mut stores = kernel.outputs.iter().filter(|store| store.to.buffer == step.reads.len() + output);
    let (Some(store), None) = (stores.next(), stores.next()) else { return false };
    let is_same = |from: &Operand| Operand { buffer: store.to.buffer, ..*from } == store.to;
    store.reduction.is_none()
        && store.to.varies() == Axes::all(kernel.shape.len())
        && kernel.gathers().all(|from| from.buffer != input)
        && kernel.loads().filter(|from| from.buffer == input).all(is_same)
}

impl MemoryPlan {
    /// Each step of `plan` also needs `scratch_bytes`, for itself alone.
    pub fn new(key: &GraphKey, plan: &Plan, scratch_bytes: &[usize]) -> Self {
        let count = key.nodes.len();
        let mut owners: Vec<_> = (0..count).collect();
        let (mut last_use, mut is_shared) = (vec![0; count], vec![false; count]);
        for (number, step) in plan.steps.iter().enumerate() {
            for node in step.writes.iter().filter_map(PlanBuffer::node) {
                if let (Work::Output { .. }, &[PlanBuffer::Node(call)]) = (&step.work, &step.reads[..]) {
                    owners[node] = call;
                    is_shared[call] &= !plan.lasts[node];
                } else {
                    is_shared[node] = !plan.lasts[node] || plan.is_brief[node];
                }
            }
            let used = step.reads.iter().chain(&step.writes).filter_map(PlanBuffer::node);
            used.for_each(|node| last_use[owners[node]] = number);
        }
        (0..count).filter(|&node| plan.lasts[node]).for_each(|node| last_use[node] = usize::MAX);
        let placement = MemoryPlanner { key, plan, scratch_bytes, owners, last_use, is_shared };
        let shared = (0..count).filter(|&node| placement.is_shared[node]).map(|node| key.nodes[node].bytes());
        let largest = shared.chain(scratch_bytes.iter().copied()).max().unwrap_or(0);
        let whole = placement.within(usize::MAX);
        let all: usize = whole.segments.iter().sum();
        if all <= MIN_SEGMENT_BYTES {
            return whole;
        }
        let limit = (all / SEGMENTS).max(largest).max(MIN_SEGMENT_BYTES);
        let split = placement.within(Pool::capacity_for(limit));
        let cost =
            |memory: &Self| memory.segments.iter().map(|&bytes| Pool::capacity_for(bytes)).sum::<usize>();
        if cost(&split) < cost(&whole) { split } else { whole }
    }
}

struct MemoryPlanner<'a> {
    key: &'a GraphKey,
    plan: &'a Plan,
    scratch_bytes: &'a [usize],
    /// For each node, the one whose memory it lies in. The next two are by owner.
    owners: Vec<usize>,
    last_use: Vec<usize>,
    is_shared: Vec<bool>,
}

impl MemoryPlanner<'_> {
    fn within(&self, segment_limit: usize) -> MemoryPlan {
        let mut heap = Heap { segment_limit, segments: Vec::new(), holes: FreeList::new() };
        let (mut homes, mut scratch) = (Vec::new(), Vec::new());
        let (mut is_placed, mut taken) = (vec![false; self.owners.len()], vec![None; self.owners.len()]);
        for (number, step) in self.plan.steps.iter().enumerate() {
            for (output, node) in
                step.writes.iter().enumerate().filter_map(|(at, buffer)| Some((at, buffer.node()?)))
            {
                if std::mem::replace(&mut is_placed[node], true) {
                    continue;
                }
                let bytes = self.key.nodes[node].bytes().next_multiple_of(ALIGNMENT);
                let is_spent = |&(input, source): &(usize, usize)| {
                    let only_through_itself = step
                        .reads
                        .iter()
                        .filter_map(PlanBuffer::node)
                        .filter(|&read| self.owners[read] == source);
                    taken[source].is_some_and(|(_, size)| size == bytes)
                        && self.last_use[source] == number
                        && !step.writes.contains(&PlanBuffer::Node(source))
                        && only_through_itself.count() == 1
                        && can_overwrite(step, input, output)
                };
                let home = match step.work {
                    Work::Output { offset } => ValueLocation::Within(self.owners[node], offset),
                    _ if !self.is_shared[node] => ValueLocation::Own,
                    _ => {
                        let mut sources =
                            step.reads.iter().enumerate().filter_map(|(at, read)| Some((at, read.node()?)));
                        let spent = sources.find(is_spent).and_then(|(_, source)| taken[source].take());
                        let slot = taken[node].insert(spent.unwrap_or_else(|| (heap.take(bytes), bytes))).0;
                        if self.plan.lasts[node] {
                            ValueLocation::Lent(slot)
                        } else {
                            ValueLocation::Shared(slot)
                        }
                    }
                };
                homes.push((node, home));
            }
            let bytes = self.scratch_bytes[number].next_multiple_of(ALIGNMENT);
            scratch.push(if bytes > 0 { heap.take(bytes) } else { SegmentOffset::default() });
            heap.give_back(scratch[number], bytes);
            let used = step
                .reads
                .iter()
                .chain(&step.writes)
                .filter_map(PlanBuffer::node)
                .map(|node| self.owners[node]);
            for node in used.filter(|&node| self.last_use[node] == number) {
                taken[node].take().into_iter().for_each(|(slot, bytes)| heap.give_back(slot, bytes));
            }
        }
        MemoryPlan { homes, scratch, segments: heap.segments }
    }
}
