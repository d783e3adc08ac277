//! An estimate of a tiling's time, from shapes and strides alone. It only has to rank tilings.

use smallvec::SmallVec;

use super::reduce::Fold;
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
const MOST_STATEMENTS: f64 = 900.0;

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
        Instruction::Apply(Div | Exp | Sqrt | Rsqrt, _) => 9.0,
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
    l2_bytes: f64,
    /// Of one warp.
    instructions: f64,
    wavefronts: f64,
    registers: f64,
    statements: f64,
    barriers: f64,
    fold_ns: f64,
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
        let traffic = times * runs * (length.max(32.0) * filled + RUN_OVERHEAD);
        let repeats = tiling.blocks(&self.shape, tiling.all() - varies) as f64;
        demand.memory_bytes += match (stream.written, repeats > 1.0) {
            // Partial sums are written and read again, partly in the cache.
            (true, true) => traffic * 1.7,
            (false, true) if stream.bytes <= L2_RESIDENT_BYTES => traffic / repeats,
            _ => traffic,
        };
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
        demand.instructions += times * requests * 3.0;
        demand.statements += requests * 2.0;
        if stream.written {
            // Stores are not merged on their way to the L2 cache.
            let (pieces, length) = stream.runs(width, 31, lanes);
            demand.l2_bytes +=
                times * requests * pieces * (length.max(32.0) + 16.0) * (tiling.block_size() / WARP) as f64;
        } else {
            demand.l2_bytes += traffic;
            demand.registers += (tiling.slots(varies) * operand.dtype.size() as i64) as f64 / 4.0
                + if width == 1 { requests / 2.0 } else { 0.0 };
        }
    }

    fn demand(&self, tiling: &Tiling) -> Demand {
        let axis = tiling.loop_axis;
        let trips = divide_up(self.shape[axis], tiling.splits[axis].extent()) as f64
            / tiling.blocks(&self.shape, Axes::one(axis)) as f64;
        let times = |varies: Axes| if varies.contains(axis) { trips } else { 1.0 };
        let mut demand = Demand {
            instructions: 30.0 * tiling.rank as f64 + 10.0 * trips,
            registers: 28.0,
            ..Demand::default()
        };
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
            demand.registers += sums * words;
            let exchanges = match meeting {
                Meeting::None => 0.0,
                Meeting::Shuffle(lanes) => sums * f64::from(lanes.ilog2()),
                Meeting::Shared => sums * 3.0 + 5.0,
            };
            demand.wavefronts += times(kept) * exchanges * words;
            demand.instructions += times(kept) * exchanges * 2.0 * words;
            if meeting == Meeting::Shared {
                demand.instructions += times(kept) * 20.0;
                demand.barriers += times(kept);
            }
            let parts = tiling.blocks(&self.shape, reduced);
            if parts > 1 {
                let results = store.bytes as i64 / store.operand.dtype.size() as i64;
                demand.fold_ns =
                    demand.fold_ns.max(LAUNCH_NS + 80.0 * Fold::new(results, parts).serial_steps() as f64);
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
        if tiling.slots(tiling.all()) > 1 && (demand.statements > MOST_STATEMENTS || demand.registers > 120.0)
        {
            return f64::INFINITY;
        }
        let warps = (block_size / WARP) as f64;
        let resident = (65536.0 / (demand.registers * block_size as f64))
            .min(64.0 / warps)
            .min(200_000.0 / (shared + 1024) as f64)
            .min(32.0)
            .floor()
            .max(1.0);
        let per_multiprocessor = (blocks as f64 / self.multiprocessors).ceil();
        let share = blocks as f64 / self.multiprocessors;
        let block_ns = (tiling.trips as f64 + 0.5) * LATENCY_NS
            + demand.barriers * BARRIER_NS
            + demand.instructions * 1.2;
        let waves = (share / resident).max(1.0);
        let limits = [
            share * demand.memory_bytes / MEMORY_BYTES,
            per_multiprocessor * demand.l2_bytes / L2_BYTES,
            per_multiprocessor * warps * demand.instructions / WARP_INSTRUCTIONS,
            per_multiprocessor * warps * demand.wavefronts / WAVEFRONTS,
            // Blocks start at a fixed rate, however little each does.
            per_multiprocessor * 90.0,
            waves * block_ns,
        ];
        // The parts overlap, but never perfectly. While the last blocks end, the machine runs half empty.
        let overlapped = limits.iter().map(|limit| limit.powi(4)).sum::<f64>().sqrt().sqrt();
        overlapped * (1.0 + 0.12 / waves) + demand.fold_ns
    }
}
