//! An estimate of a tiling's time, from shapes and strides alone. It only has to rank tilings.
//!
//! The weights are fitted to about 10,000 timed tilings of 170 broadcast patterns on an H200: the benchmark's
//! named cases, and random ones. The fit favoured the right order over the right time. Those for misaligned
//! streams come from a search over 90 patterns that have one.

use smallvec::SmallVec;

use super::fold::FoldTiling;
use super::tiling::{BlockReduction, Tiling, WARP, divide_up, widest_pack};
use crate::dtype::ComputeType;
use crate::fuse::{Instruction, Kernel, Operand, Value};
use crate::graph::Primitive;
use crate::shape::{Axes, Dims};

const INSTRUCTION_NS: f64 = 0.046;
const BLOCK_START_NS: f64 = 52.0;
const L2_RESIDENT_BYTES: u64 = 16 << 20;
/// What a run costs more when other blocks write the rest of the sectors at its ends.
const TORN_WRITE_BYTES: f64 = 200.0;
const SHARED_LIMIT: i64 = 46 << 10;
const MAX_THREADS: i64 = 512;
/// Generated statements. More take too long to compile.
const MAX_STATEMENTS: f64 = 450.0;
const MAX_REGISTERS: f64 = 104.0;

struct MemoryStream {
    operand: Operand,
    /// The axes along which it moves, smallest stride first.
    order: SmallVec<[usize; 4]>,
    written: bool,
    bytes: u64,
    /// It comes from memory in dense rows that start off 16-byte boundaries.
    is_misaligned: bool,
}

pub struct Model<'a> {
    kernel: &'a Kernel,
    pub shape: Dims,
    multiprocessors: f64,
    streams: Vec<MemoryStream>,
    /// For each set of axes along which values vary: their instructions, and their number.
    arithmetic: Vec<(Axes, f64, f64)>,
}

pub fn instructions(value: &Value) -> f64 {
    use Primitive::*;
    let single = match value.instruction {
        Instruction::Scalar(_) | Instruction::Apply(Neg | Abs, _) => 0.0,
        Instruction::Load(operand) => f64::from(operand.dtype != value.compute_type.dtype()),
        Instruction::Apply(Div | UnitScale, _) => 7.0,
        Instruction::Apply(Exp | Sqrt | Rsqrt | RoundToOdd | Exponent | Ldexp, _) => 10.0,
        Instruction::Apply(TanhTail | Tanh | SigmoidTail | GeluTanh | GeluTanhSlope, _) => 12.0,
        Instruction::Apply(Log | Log1p | Expm1 | Erf | Gelu | GeluSlope | RandomBits, _) => 24.0,
        Instruction::Apply(Pow | IntegerPow | Remainder | Sin | Cos | Atan2 | Erfc, _) => 60.0,
        Instruction::Apply(Add | Sub | Mul, _) => 1.0,
        _ => 2.0,
    };
    if value.compute_type == ComputeType::F32 { single } else { single * 2.5 }
}

impl MemoryStream {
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
struct BlockCost {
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
    /// Of one thread: registers with elements of a tile, and with those kept from tile to tile.
    words: [f64; 2],
    /// Of loads that may stick out, each of which has its own.
    addresses: f64,
    statements: f64,
    barriers: f64,
    trips: f64,
    /// Tiles that wait for an index before they can ask for their elements.
    lookups: f64,
    fold_steps: f64,
}

impl BlockCost {
    fn registers(&self, tiling: &Tiling) -> f64 {
        let fixed = 14.3 + 1.37 * tiling.rank as f64 + 3.35 * f64::from(tiling.trips > 1);
        fixed + 0.59 * self.words[0] + 1.72 * self.words[1] + 0.45 * self.addresses + 0.078 * self.statements
    }

    /// With those for addresses, loops and block reductions.
    fn all_instructions(&self, tiling: &Tiling) -> f64 {
        let steering = 11.0 * tiling.rank as f64 + 5.6 * self.trips + 7.1 * self.requests;
        self.instructions + steering + 2.0 * self.exchanges + 22.0 * self.barriers
    }

    /// This and the next two are the nanoseconds for which it takes up a multiprocessor's share of something.
    fn memory_ns(&self) -> f64 {
        let starts =
            4.1 * self.runs[0] + 21.0 * self.runs[1] + 3.9 * self.lone_runs[0] + 8.4 * self.lone_runs[1];
        (self.memory_bytes + 7.0 * self.partial_bytes + starts) / 40.0
    }

    fn l2_ns(&self) -> f64 {
        0.0033 * self.l2_bytes[0] + 0.042 * self.l2_bytes[1]
    }

    fn l1_ns(&self, warps: f64) -> f64 {
        warps * (0.093 * self.wavefronts + 1.2 * self.exchanges)
    }

    /// From its start to its end.
    fn latency_ns(&self, tiling: &Tiling, warps: f64) -> f64 {
        let trips = 150.0 * tiling.trips as f64 + 1100.0 * f64::from(tiling.trips > 1);
        170.0
            + trips
            + 1500.0 * self.lookups
            + 230.0 * self.barriers
            + 1.9 * self.all_instructions(tiling)
            + 0.41 * self.wavefronts * warps
    }

    fn fold_ns(&self) -> f64 {
        if self.fold_steps > 0.0 { 3000.0 + 68.0 * self.fold_steps } else { 0.0 }
    }
}

impl<'a> Model<'a> {
    /// `shape` stands in for the kernel's own.
    pub fn new(kernel: &'a Kernel, shape: Dims, multiprocessors: i64) -> Self {
        let stream = |operand: &Operand, written| {
            let mut order: SmallVec<[_; 4]> = operand.varies().iter().collect();
            order.sort_by_key(|&axis| operand.strides[axis].abs());
            let bytes = operand.bytes(&shape);
            let pack_bytes = |axis| widest_pack(operand, axis) * operand.dtype.size() as i64;
            let is_misaligned = bytes > L2_RESIDENT_BYTES
                && order.first().is_some_and(|&axis| operand.strides[axis] == 1 && pack_bytes(axis) < 16);
            MemoryStream { operand: *operand, order, written, bytes, is_misaligned }
        };
        // As if the indices counted up.
        let gathers = kernel.values.iter().filter_map(|value| {
            let Instruction::Gather { from, index, step } = value.instruction else { return None };
            Some(Operand {
                strides: from.strides.replaced(kernel.values[index].varies - from.varies(), step),
                ..from
            })
        });
        let streams = (kernel.loads().copied().chain(gathers))
            .map(|load| stream(&load, false))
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
        Self { kernel, shape, multiprocessors: multiprocessors as f64, streams, arithmetic }
    }

    fn add_stream(
        &self,
        demand: &mut BlockCost,
        tiling: &Tiling,
        stream: &MemoryStream,
        trips: f64,
        direct: bool,
    ) {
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
        if stream.written && stream.is_misaligned {
            demand.memory_bytes += times * runs * TORN_WRITE_BYTES;
        }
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
                operand.dtype.compute_type().dtype().size() as i64
            } else {
                (operand.dtype.size() as i64).max(4 / width)
            };
            demand.words[usize::from(kept)] += (tiling.slots(varies) * bytes) as f64 / 4.0;
            let clamped = (tiling.ragged(&self.shape) - tiling.overlapping(&self.shape)) & varies;
            demand.addresses +=
                requests * f64::from(clamped.iter().any(|axis| tiling.splits[axis].repeats > 1));
        }
    }

    fn demand(&self, tiling: &Tiling) -> BlockCost {
        let axis = tiling.loop_axis;
        let trips = divide_up(self.shape[axis], tiling.splits[axis].extent()) as f64
            / tiling.blocks(&self.shape, Axes::one(axis)) as f64;
        let times = |varies: Axes| if varies.contains(axis) { trips } else { 1.0 };
        let lookups = if self.kernel.gathers().next().is_some() { trips } else { 0.0 };
        let mut demand = BlockCost { trips, lookups, ..BlockCost::default() };
        for &(varies, instructions, statements) in &self.arithmetic {
            demand.instructions += times(varies) * instructions * tiling.slots(varies) as f64;
            demand.statements += statements * tiling.slots(varies) as f64;
        }
        let (loads, stores) = self.streams.split_at(self.streams.len() - self.kernel.outputs.len());
        loads.iter().for_each(|load| self.add_stream(&mut demand, tiling, load, trips, true));
        for (store, output) in stores.iter().zip(&self.kernel.outputs) {
            let (reduced, kept) = (self.kernel.reduced_axes(output), store.operand.varies());
            let (block_reduction, sums) = (tiling.block_reduction(reduced), tiling.slots(kept) as f64);
            self.add_stream(&mut demand, tiling, store, trips, block_reduction != BlockReduction::Shared);
            if output.reduction.is_none() {
                continue;
            }
            let words = output.to.dtype.compute_type().dtype().size() as f64 / 4.0;
            demand.instructions += trips * tiling.slots(tiling.all()) as f64 * words;
            demand.statements += tiling.slots(tiling.all()) as f64;
            let exchanges = match block_reduction {
                BlockReduction::None => 0.0,
                BlockReduction::Shuffle(lanes) => sums * f64::from(lanes.ilog2()),
                BlockReduction::Shared => sums * 3.0 + 5.0,
            };
            demand.exchanges += times(kept) * exchanges * words;
            if block_reduction == BlockReduction::Shared {
                demand.barriers += times(kept);
            }
            let parts = tiling.blocks(&self.shape, reduced);
            if parts > 1 {
                let results = store.bytes as i64 / store.operand.dtype.size() as i64;
                demand.fold_steps =
                    demand.fold_steps.max(FoldTiling::new(results, parts).serial_steps() as f64);
            }
        }
        demand
    }

    /// In nanoseconds. Infinite for a tiling that cannot run.
    pub fn time(&self, tiling: &Tiling) -> f64 {
        let (block_size, (each_tile, at_end)) = (tiling.block_size(), tiling.shared_bytes(self.kernel));
        let (shared, blocks) = ((2 * each_tile).max(at_end), tiling.blocks(&self.shape, tiling.all()));
        if block_size > MAX_THREADS || shared > SHARED_LIMIT || tiling.slots(tiling.all()) > 64 {
            return f64::INFINITY;
        }
        let demand = self.demand(tiling);
        let (registers, warps) = (demand.registers(tiling), (block_size / WARP) as f64);
        if tiling.slots(tiling.all()) > 1 && (demand.statements > MAX_STATEMENTS || registers > MAX_REGISTERS)
        {
            return f64::INFINITY;
        }
        // The count of registers is rough, so what they allow is rounded down only on average.
        let by_registers = 65536.0 / (1.2 * registers * block_size as f64) - 0.4;
        let by_rest = (64.0 / warps).min(200_000.0 / (shared + 1024) as f64).min(32.0).floor();
        let share = blocks as f64 / self.multiprocessors;
        let (most, waves) = (share.ceil(), (share / by_registers.min(by_rest).max(1.0)).max(1.0));
        let limits = [
            share * demand.memory_ns(),
            most * demand.l2_ns(),
            most * demand.l1_ns(warps),
            most * warps * demand.all_instructions(tiling) * INSTRUCTION_NS,
            most * BLOCK_START_NS,
            waves * demand.latency_ns(tiling, warps),
        ];
        // A soft maximum, since they overlap only in part. The last wave leaves the machine half idle.
        let overlapped = limits.iter().map(|limit| limit.powi(3) * limit.sqrt()).sum::<f64>().powf(1.0 / 3.5);
        // Long kernels are slow to compile, and the estimate is least sure of them.
        let caution = 1.0 + 0.08 * (demand.statements / MAX_STATEMENTS).powi(3);
        // Narrow loads keep few bytes in flight, so each pause between tiles shows.
        let pauses = if self.streams.iter().any(|stream| stream.is_misaligned) {
            0.006 * demand.trips.min(8.0) + 0.012 * demand.barriers.min(8.0)
        } else {
            0.0
        };
        overlapped * (1.0 + 0.81 / waves) * (1.0 + pauses) * caution + demand.fold_ns()
    }
}
