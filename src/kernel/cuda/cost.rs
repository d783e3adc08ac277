//! An estimate of a tiling's time, from shapes and strides alone. It only has to rank tilings.

use smallvec::SmallVec;

use super::fold::Fold;
use super::tiling::{Meeting, Tiling, WARP, divide_up};
use crate::dtype::Lane;
use crate::fuse::{Instruction, Kernel, Operand, Value};
use crate::graph::Primitive;
use crate::shape::{Axes, Dims};

// Per multiprocessor and nanosecond, as on Hopper. Other GPUs have much the same ratios.
const MEMORY_BYTES: f64 = 22.0;
const L2_BYTES: f64 = 40.0;
const WARP_INSTRUCTIONS: f64 = 6.0;
const WAVEFRONTS: f64 = 1.5;

const LATENCY_NS: f64 = 600.0;
const BARRIER_NS: f64 = 150.0;
const LAUNCH_NS: f64 = 2500.0;
const L2_RESIDENT_BYTES: u64 = 16 << 20;
/// What starting another run of neighbouring addresses costs, as bytes of memory traffic.
const RUN_OVERHEAD: f64 = 40.0;
const SHARED_LIMIT: i64 = 46 << 10;
const MOST_THREADS: i64 = 512;
/// Generated statements. More take too long to compile.
const MOST_STATEMENTS: f64 = 700.0;

struct Stream {
    operand: Operand,
    /// The axes along which it moves, smallest stride first.
    order: SmallVec<[usize; 4]>,
    written: bool,
    bytes: u64,
}

pub struct Model<'a> {
    kernel: &'a Kernel,
    pub shape: Dims,
    multiprocessors: f64,
    streams: Vec<Stream>,
    /// For each set of axes along which values vary: their instructions, and their number.
    arithmetic: Vec<(Axes, f64, f64)>,
}

fn instructions(value: &Value) -> f64 {
    use Primitive::*;
    let single = match value.instruction {
        Instruction::Scalar(_) | Instruction::Apply(Neg | Abs, _) => 0.0,
        Instruction::Load(operand) => f64::from(operand.dtype != value.lane.dtype()),
        Instruction::Apply(Div, _) => 7.0,
        Instruction::Apply(Exp | Sqrt | Rsqrt, _) => 10.0,
        Instruction::Apply(Log | Log1p | Tanh | Sigmoid | Erf | Gelu | RandomBits, _) => 24.0,
        Instruction::Apply(Pow | Sin | Cos, _) => 60.0,
        Instruction::Apply(Add | Sub | Mul, _) => 1.0,
        _ => 2.0,
    };
    if value.lane == Lane::F32 { single } else { single * 2.5 }
}

impl Stream {
    /// The runs of neighbouring memory in a box, and the bytes from the start of one to its end.
    /// `span` gives the box's number of positions on an axis, and their distance.
    fn runs(&self, first: i64, gap: i64, span: impl Fn(usize) -> (i64, i64)) -> (f64, f64) {
        let size = self.operand.dtype.size() as i64;
        let (runs, length) = self.order.iter().fold((1, first * size), |(runs, length), &axis| {
            let (count, distance) = span(axis);
            match self.operand.strides[axis].abs() * distance * size {
                step if step <= length + gap => (runs, length + step * (count - 1)),
                _ => (runs * count, length),
            }
        });
        (runs as f64, length as f64)
    }
}

/// What one block asks of each part of the machine.
#[derive(Default)]
struct Demand {
    memory_bytes: f64,
    /// Written as partial results, and read again.
    partial_bytes: f64,
    /// Runs of neighbouring memory that it starts: read, and written.
    runs: [f64; 2],
    /// Those that the next block does not go on with at the same time.
    lone_runs: [f64; 2],
    l2_bytes: [f64; 2],
    /// Of one warp.
    instructions: f64,
    requests: f64,
    wavefronts: f64,
    exchanges: f64,
    /// Of one thread: registers with elements of a tile, with those kept from tile to tile, and with sums.
    words: [f64; 3],
    addresses: f64,
    ragged_addresses: f64,
    ragged_requests: f64,
    statements: f64,
    barriers: f64,
    trips: f64,
    slots: f64,
    fold_steps: f64,
}

impl<'a> Model<'a> {
    /// `shape` stands in for the kernel's own.
    pub fn new(kernel: &'a Kernel, shape: Dims, multiprocessors: u32) -> Self {
        let stream = |operand: &Operand, written| {
            let mut order: SmallVec<[_; 4]> = operand.varies().iter().collect();
            order.sort_by_key(|&axis| operand.strides[axis].abs());
            Stream { operand: *operand, order, written, bytes: operand.bytes(&shape) }
        };
        let streams = kernel
            .loads()
            .map(|load| stream(load, false))
            .chain(kernel.outputs.iter().map(|output| stream(&output.to, true)))
            .collect();
        let mut arithmetic: Vec<(Axes, f64, f64)> = Vec::new();
        for value in &kernel.values {
            let weight = 1.0 + instructions(value) / 6.0;
            match arithmetic.iter_mut().find(|(varies, ..)| *varies == value.varies) {
                Some((_, total, statements)) => {
                    (*total, *statements) = (*total + instructions(value), *statements + weight)
                }
                None => arithmetic.push((value.varies, instructions(value), weight)),
            }
        }
        Self { kernel, shape, multiprocessors: multiprocessors.into(), streams, arithmetic }
    }

    fn add_stream(&self, demand: &mut Demand, tiling: &Tiling, stream: &Stream, trips: f64, direct: bool) {
        let (operand, varies) = (&stream.operand, stream.operand.varies());
        let times = if varies.contains(tiling.loop_axis) { trips } else { 1.0 };
        let (runs, length) =
            stream.runs(1, 31, |axis| (tiling.splits[axis].extent().min(self.shape[axis]), 1));
        let filled: f64 = varies
            .iter()
            .map(|axis| {
                self.shape[axis] as f64
                    / (tiling.blocks(&self.shape, Axes::one(axis)) * tiling.reach(axis).min(self.shape[axis]))
                        as f64
            })
            .product();
        let repeats = tiling.blocks(&self.shape, tiling.all() - varies) as f64;
        let (side, traffic) = (usize::from(stream.written), times * runs * length.max(32.0) * filled);
        let share = if !stream.written && stream.bytes <= L2_RESIDENT_BYTES { repeats.recip() } else { 1.0 };
        *if stream.written && repeats > 1.0 {
            &mut demand.partial_bytes
        } else {
            &mut demand.memory_bytes
        } += traffic * share;
        let inner = tiling.rank - 1;
        let continued = stream.order.first() == Some(&inner)
            && (tiling.loop_axis != inner || tiling.trips == 1)
            && tiling.blocks(&self.shape, Axes::one(inner)) > 1;
        let along = if continued { tiling.blocks(&self.shape, Axes::one(inner)) as f64 } else { 1.0 };
        demand.runs[side] += times * runs * share;
        demand.lone_runs[side] += times * runs * share / along;
        if !direct {
            return;
        }
        let width = tiling.packing(operand).map_or(1, |(_, width)| width);
        let requests = (tiling.slots(varies) / width) as f64;
        let lanes = |axis: usize| {
            (
                divide_up(WARP, tiling.thread_step(axis)).min(tiling.splits[axis].threads),
                tiling.splits[axis].vector,
            )
        };
        let (warp_runs, warp_length) = stream.runs(width, 127, lanes);
        demand.wavefronts += times * requests * warp_runs * (warp_length / 128.0).max(1.0);
        demand.requests += times * requests;
        let ragged = f64::from(
            (tiling.ragged(&self.shape) & varies).iter().any(|axis| tiling.splits[axis].repeats > 1),
        );
        demand.ragged_requests += times * requests * ragged;
        demand.statements += requests * 2.0;
        if stream.written {
            // Stores are not merged on their way to the L2 cache.
            let (pieces, length) = stream.runs(width, 31, lanes);
            demand.l2_bytes[1] +=
                times * requests * pieces * (length.max(32.0) + 16.0) * (tiling.block_size() / WARP) as f64;
        } else {
            demand.l2_bytes[0] += traffic + times * runs * 40.0;
            let kept = tiling.trips > 1 && !varies.contains(tiling.loop_axis);
            let bytes = if kept {
                operand.dtype.lane().dtype().size() as i64
            } else {
                (operand.dtype.size() as i64).max(4 / width)
            };
            demand.words[usize::from(kept)] += (tiling.slots(varies) * bytes) as f64 / 4.0;
            demand.addresses += requests;
            demand.ragged_addresses += requests * ragged;
        }
    }

    fn demand(&self, tiling: &Tiling) -> Demand {
        let axis = tiling.loop_axis;
        let trips = divide_up(self.shape[axis], tiling.splits[axis].extent()) as f64
            / tiling.blocks(&self.shape, Axes::one(axis)) as f64;
        let times = |varies: Axes| if varies.contains(axis) { trips } else { 1.0 };
        let mut demand = Demand { trips, slots: tiling.slots(tiling.all()) as f64, ..Demand::default() };
        for &(varies, instructions, statements) in &self.arithmetic {
            demand.instructions += times(varies) * instructions * tiling.slots(varies) as f64;
            demand.statements += statements * tiling.slots(varies) as f64;
        }
        let (loads, stores) = self.streams.split_at(self.streams.len() - self.kernel.outputs.len());
        loads.iter().for_each(|load| self.add_stream(&mut demand, tiling, load, trips, true));
        for (store, output) in stores.iter().zip(&self.kernel.outputs) {
            let (reduced, kept) = (self.kernel.reduced_axes(output), store.operand.varies());
            let (meeting, sums) = (tiling.meeting(reduced), tiling.slots(kept) as f64);
            self.add_stream(&mut demand, tiling, store, trips, meeting != Meeting::Shared);
            if output.reduction.is_none() {
                continue;
            }
            let words = output.to.dtype.lane().dtype().size() as f64 / 4.0;
            demand.instructions += trips * tiling.slots(tiling.all()) as f64 * words;
            demand.statements += tiling.slots(tiling.all()) as f64;
            demand.words[2] += sums * words;
            let exchanges = match meeting {
                Meeting::None => 0.0,
                Meeting::Shuffle(lanes) => sums * f64::from(lanes.ilog2()),
                Meeting::Shared => sums * 3.0 + 5.0,
            };
            demand.exchanges += times(kept) * exchanges * words;
            if meeting == Meeting::Shared {
                demand.barriers += times(kept);
            }
            let parts = tiling.blocks(&self.shape, reduced);
            if parts > 1 {
                let results = store.bytes as i64 / store.operand.dtype.size() as i64;
                demand.fold_steps = demand.fold_steps.max(Fold::new(results, parts).serial_steps() as f64);
            }
        }
        demand
    }

    /// In nanoseconds. Infinite for a tiling that cannot run.
    pub fn time(&self, tiling: &Tiling) -> f64 {
        let (block_size, (each_tile, at_end)) = (tiling.block_size(), tiling.shared_bytes(self.kernel));
        let (shared, blocks) = ((2 * each_tile).max(at_end), tiling.blocks(&self.shape, tiling.all()));
        if block_size > MOST_THREADS || shared > SHARED_LIMIT || tiling.slots(tiling.all()) > 64 {
            return f64::INFINITY;
        }
        let demand = self.demand(tiling);
        let registers = 28.0 + demand.words.iter().sum::<f64>() + demand.addresses / 2.0;
        if demand.slots > 1.0 && (demand.statements > MOST_STATEMENTS || registers > 104.0) {
            return f64::INFINITY;
        }
        let warps = (block_size / WARP) as f64;
        let resident = (65536.0 / (registers * block_size as f64))
            .min(64.0 / warps)
            .min(200_000.0 / (shared + 1024) as f64)
            .min(32.0)
            .floor()
            .max(1.0);
        let per_multiprocessor = (blocks as f64 / self.multiprocessors).ceil();
        let share = blocks as f64 / self.multiprocessors;
        let instructions = demand.instructions
            + 30.0 * tiling.rank as f64
            + 10.0 * demand.trips
            + 3.0 * demand.requests
            + 2.0 * demand.exchanges
            + 20.0 * demand.barriers;
        let block_ns =
            (tiling.trips as f64 + 0.5) * LATENCY_NS + demand.barriers * BARRIER_NS + instructions * 1.2;
        let waves = (share / resident).max(1.0);
        let limits = [
            share
                * (demand.memory_bytes
                    + 1.7 * demand.partial_bytes
                    + RUN_OVERHEAD * (demand.runs[0] + demand.runs[1]))
                / MEMORY_BYTES,
            per_multiprocessor * (demand.l2_bytes[0] + demand.l2_bytes[1]) / L2_BYTES,
            per_multiprocessor * warps * instructions / WARP_INSTRUCTIONS,
            per_multiprocessor * warps * (demand.wavefronts + demand.exchanges) / WAVEFRONTS,
            per_multiprocessor * 90.0,
            waves * block_ns,
        ];
        let overlapped = limits.iter().map(|limit| limit.powi(4)).sum::<f64>().sqrt().sqrt();
        overlapped * (1.0 + 0.12 / waves)
            + if demand.fold_steps > 0.0 { LAUNCH_NS + 80.0 * demand.fold_steps } else { 0.0 }
    }
}
