//! Chooses the tiling of a kernel that keeps rows, by an estimate of each candidate's time.

use super::Chip;
use super::cost::instructions;
use super::positions::{as_position, as_position_test};
use super::rows::phases;
use super::search::{round_number, widest_vectors};
use super::tiling::{Tiling, WARP, divide_up};
use crate::fuse::{Instruction, Kernel, Operand};
use crate::graph::Class;
use crate::shape::{Axes, Dims};

const MAX_THREADS: i64 = 1024;
/// What every GPU with clusters allows.
const LARGEST_CLUSTER: i64 = 8;
const MAX_SLOTS: i64 = 64;
/// Generated statements. More take too long to compile.
const MAX_STATEMENTS: i64 = 2500;
const REGISTERS: i64 = 65536;
const STATIC_SHARED_LIMIT: i64 = 40 << 10;

pub struct RowSearch<'a> {
    kernel: &'a Kernel,
    chip: Chip,
    /// The kernel's, with a size that stands for its neighbours on the loop axis, which may be a batch's.
    shape: Dims,
    rows: Axes,
    loop_axis: usize,
    phases: Vec<usize>,
    /// For each value, the last phase that uses it, and whether one that changes from tile to tile does.
    last_uses: Vec<(usize, bool)>,
    /// For each value, the registers and the instructions of one element.
    words: Vec<i64>,
    instructions: Vec<f64>,
}

/// What one thread does for one tile.
struct Effort {
    instructions: f64,
    /// The bytes that the tile moves, with those of sectors that it uses only in part.
    bytes: f64,
    /// Of the banks of shared memory, of which a multiprocessor makes one in a cycle.
    bank_turns: f64,
    waits_for_loads: bool,
}

/// The registers that one element of the value of this number takes.
fn words(kernel: &Kernel, number: usize) -> i64 {
    let value = &kernel.values[number];
    match value.instruction {
        _ if is_free(kernel, number) => 0,
        // The compiler packs these into bits.
        Instruction::Apply(primitive, _) if primitive.class() == Class::Compare => 0,
        // It keeps a widened integer narrow.
        Instruction::Load(from) if from.dtype.size() <= 4 => 1,
        Instruction::Narrow(..) => 1,
        _ => value.compute_type.dtype().size() as i64 / 4,
    }
}

/// Whether it takes no code of its own: a position, or a test of one in another type.
fn is_free(kernel: &Kernel, number: usize) -> bool {
    match kernel.values[number].instruction {
        Instruction::Convert(test) => as_position_test(kernel, test).is_some(),
        _ => as_position(kernel, number).is_some(),
    }
}

impl<'a> RowSearch<'a> {
    pub fn new(kernel: &'a Kernel, rows: Axes, chip: Chip) -> Self {
        let (mut shape, others) = (kernel.shape, Axes::all(kernel.shape.len()) - rows);
        let sums_over =
            |axis: usize| kernel.outputs.iter().any(|output| kernel.reduced_axes(output).contains(axis));
        let loop_axis = others.iter().rev().max_by_key(|&axis| (sums_over(axis), shape[axis].min(1024)));
        if let Some(axis) = loop_axis.filter(|&axis| shape[axis] > WARP) {
            shape[axis] = (shape[axis] as u64).next_power_of_two() as i64;
        }
        let (loop_axis, phases) = (loop_axis.unwrap_or(0), phases(kernel));
        let mut last_uses: Vec<_> = phases.iter().map(|&phase| (phase, false)).collect();
        for (value, &phase) in kernel.values.iter().zip(&phases) {
            let phase = phase - usize::from(matches!(value.instruction, Instruction::Reduce { .. }));
            for &operand in value.instruction.operands() {
                let (last, in_loop) = last_uses[operand];
                last_uses[operand] = (last.max(phase), in_loop || value.varies.contains(loop_axis));
            }
        }
        let numbers = 0..kernel.values.len();
        let cost = |number| match as_position_test(kernel, number) {
            Some(_) => 2.0,
            None if is_free(kernel, number) => 0.0,
            None => instructions(&kernel.values[number]),
        };
        let (words, instructions) =
            (numbers.clone().map(|number| words(kernel, number)).collect(), numbers.map(cost).collect());
        Self { kernel, chip, shape, rows, loop_axis, phases, last_uses, words, instructions }
    }

    /// The ways to split the axes below `axes`, given those from there on.
    fn splits(&self, mut tiling: Tiling, axes: usize, cluster: i64, found: &mut Vec<Tiling>) {
        let Some(axis) = axes.checked_sub(1) else { return found.push(tiling) };
        let (size, vector) = (self.shape[axis], tiling.splits[axis].vector);
        let is_shared = self.rows.iter().max_by_key(|&axis| self.shape[axis]) == Some(axis);
        let has_threads = self.rows.contains(axis) || axis == self.loop_axis || axes == tiling.rank;
        let filling = if axis == self.loop_axis { WARP / tiling.threads(tiling.all()) } else { 1 };
        let most = (divide_up(size, vector).max(filling) as u64).next_power_of_two() as i64;
        let most = if has_threads { most.min(MAX_THREADS / tiling.threads(tiling.all())) } else { 1 };
        for threads in (0..=most.ilog2()).map(|bits| 1 << bits) {
            let covering = divide_up(size, threads * vector * if is_shared { cluster } else { 1 });
            let choices = match self.rows.contains(axis) {
                true => &[if covering > WARP { round_number(covering) } else { covering }][..],
                false => &[1, 2, 4][..if axis == self.loop_axis { 3 } else { 1 }],
            };
            for &repeats in choices {
                (tiling.splits[axis].threads, tiling.splits[axis].repeats) = (threads, repeats);
                if tiling.slots(tiling.all()) <= MAX_SLOTS {
                    self.splits(tiling, axis, cluster, found);
                }
            }
        }
    }

    /// With the trips that the true size needs.
    pub fn candidates(&self) -> Vec<Tiling> {
        let rank = self.shape.len();
        let mut start = Tiling { rows: self.rows, ..Tiling::new(rank, self.loop_axis) };
        let streamed = self.kernel.operands().filter(|operand| operand.varies() == start.all());
        let largest = streamed.map(|operand| operand.dtype.size() as i64).max().unwrap_or(4);
        start.splits[rank - 1].vector = widest_vectors(self.kernel)[rank - 1].min(16 / largest);
        let mut found = Vec::new();
        for cluster in
            [1, 2, 4, LARGEST_CLUSTER].into_iter().take(if self.chip.architecture >= 90 { 4 } else { 1 })
        {
            self.splits(start, rank, cluster, &mut found);
        }
        found.retain(|tiling| tiling.threads(tiling.all()) >= WARP);
        let loops = !self.rows.contains(self.loop_axis);
        let ways = [(false, 0), (true, 0), (true, 2), (true, 3), (true, 4)].into_iter();
        let ways = ways.take(if !loops {
            1
        } else if self.chip.architecture >= 80 {
            5
        } else {
            2
        });
        let mut candidates = Vec::new();
        for (loops, stages) in ways {
            for &tiling in &found {
                candidates.extend(self.fitted(Tiling { stages, ..tiling }, loops));
            }
        }
        candidates
    }

    fn registers(&self, tiling: &Tiling, loops: bool) -> i64 {
        let held = |phase: usize| {
            let held = self.kernel.values.iter().enumerate().map(|(number, value)| {
                let (made, (last, in_loop), words) =
                    (self.phases[number], self.last_uses[number], self.words[number]);
                let (slots, is_early) = (tiling.slots(value.varies), made > phase);
                match value.instruction {
                    Instruction::Scalar(_) => 0,
                    _ if loops && !value.varies.contains(self.loop_axis) => {
                        slots * words * i64::from(in_loop)
                    }
                    Instruction::Load(from)
                        if (is_early || phase == 0 && last == 0)
                            && tiling.staged_load(self.kernel, &from).is_none() =>
                    {
                        slots
                            * (from.dtype.size() as i64)
                                .max(4 / tiling.packing(&from).map_or(1, |pack| pack.1))
                            / 4
                    }
                    _ => slots * words * i64::from(!is_early && last > phase),
                }
            });
            held.sum::<i64>()
        };
        let sums = self.kernel.outputs.iter().filter(|output| output.reduction.is_some());
        let sums: i64 = sums.map(|sum| tiling.slots(sum.to.varies()) * self.words[sum.value].max(1)).sum();
        let most = (0..=self.phases.iter().copied().max().unwrap_or(0)).map(held).max().unwrap_or(0);
        most + sums + 20 + tiling.slots(tiling.all()) / 4 + if loops { 12 } else { 0 }
    }

    /// `tiling` with as many resident blocks as fit, and if it `loops` with one wave of them. None if it cannot run.
    fn fitted(&self, mut tiling: Tiling, loops: bool) -> Option<Tiling> {
        let (kernel, threads) = (self.kernel, tiling.block_size());
        let reductions =
            kernel.values.iter().filter(|value| matches!(value.instruction, Instruction::Reduce { .. }));
        let parts = 2 * tiling.row_parts(&self.shape) * tiling.slots(tiling.all() - self.rows);
        let fixed: i64 = reductions.map(|value| parts * value.compute_type.dtype().size() as i64).sum();
        let shared = tiling.dynamic_shared_bytes(kernel) + fixed + (1 << 10) + 256;
        let registers = divide_up(self.registers(&tiling, loops), 8) * 8;
        let statements: i64 = kernel.values.iter().map(|value| tiling.slots(value.varies)).sum();
        let is_idle_staging = tiling.stages > 0 && tiling.staging_bytes(kernel) < threads * 8;
        tiling.resident = (REGISTERS / (registers * threads))
            .min(self.chip.shared_bytes / shared)
            .min(self.chip.threads / threads)
            .min(16);
        let fits = fixed <= STATIC_SHARED_LIMIT && registers < 256 && statements <= MAX_STATEMENTS;
        if loops {
            let across = tiling.blocks(&kernel.shape, tiling.all() - Axes::one(self.loop_axis));
            let tiles = divide_up(kernel.shape[self.loop_axis], tiling.splits[self.loop_axis].extent());
            tiling.trips = divide_up(tiles, (self.places(&tiling) / across).max(1)).max(2);
        }
        (fits && tiling.resident > 0 && !is_idle_staging).then_some(tiling)
    }

    /// The blocks that run at once. A cluster lies within one group of multiprocessors, which leaves some unused.
    fn places(&self, tiling: &Tiling) -> i64 {
        let usable = if tiling.cluster(&self.shape) > 2 { 10 } else { 11 };
        self.chip.multiprocessors * tiling.resident * usable / 11
    }

    /// The 32-byte sectors, and the turns of the banks of shared memory, that a warp's first access takes.
    fn warp_access(tiling: &Tiling, operand: &Operand, bytes: i64) -> (i64, i64) {
        let address = |thread: i64| {
            let term = |axis: usize| {
                let split = tiling.splits[axis];
                thread / tiling.thread_step(axis) % split.threads * split.vector * operand.strides[axis]
            };
            operand.varies().iter().map(term).sum::<i64>() * operand.dtype.size() as i64
        };
        let mut words: Vec<_> = (0..WARP).map(|thread| address(thread).div_euclid(4)).collect();
        words.sort_unstable();
        words.dedup();
        let mut banks = [0; 32];
        words
            .iter()
            .flat_map(|&word| word..word + divide_up(bytes, 4))
            .for_each(|word| banks[word.rem_euclid(32) as usize] += 1);
        words.dedup_by_key(|word| word.div_euclid(8));
        (words.len() as i64, banks.into_iter().max().unwrap_or(1))
    }

    fn effort(&self, tiling: &Tiling) -> Effort {
        let (kernel, threads) = (self.kernel, tiling.block_size() as f64);
        let is_each_tile = |varies: Axes| tiling.trips == 1 || varies.contains(self.loop_axis);
        let mut effort = Effort { instructions: 30.0, bytes: 0.0, bank_turns: 0.0, waits_for_loads: false };
        let values = kernel.values.iter().zip(&self.instructions);
        for (value, instructions) in values.filter(|(value, _)| is_each_tile(value.varies)) {
            effort.instructions += tiling.slots(value.varies) as f64 * instructions;
            if matches!(value.instruction, Instruction::Reduce { .. }) {
                let parts = (tiling.threads(self.rows) / WARP).max(1) * tiling.cluster(&self.shape);
                let shuffles = (tiling.row_bits() % WARP).count_ones() as i64;
                let block_reduction = if parts > 1 {
                    12 + parts.min(16) + 16 * i64::from(tiling.cluster(&self.shape) > 1)
                } else {
                    0
                };
                effort.instructions += (tiling.slots(tiling.all())
                    + tiling.slots(value.varies) * (3 * shuffles + block_reduction))
                    as f64;
            }
        }
        let loads = kernel
            .loads()
            .chain(kernel.gathers())
            .map(|from| (from, tiling.staged_load(kernel, from), false));
        let stores =
            kernel.outputs.iter().map(|output| (&output.to, tiling.staged_store(kernel, &output.to), true));
        for (operand, run, is_store) in
            loads.chain(stores).filter(|(operand, ..)| is_each_tile(operand.varies()))
        {
            let (width, varies) = (tiling.packing(operand).map_or(1, |pack| pack.1), operand.varies());
            let (requests, bytes) =
                ((tiling.slots(varies) / width) as f64, width * operand.dtype.size() as i64);
            let (sectors, turns) = Self::warp_access(tiling, operand, bytes);
            let elements: i64 =
                varies.iter().map(|axis| tiling.splits[axis].extent().min(self.shape[axis])).product();
            let useful = (elements * operand.dtype.size() as i64) as f64;
            let touched = requests * (sectors * 32) as f64 * threads / WARP as f64;
            match run {
                Some(run) => {
                    effort.instructions +=
                        requests * (1.0 + 0.5 * turns as f64) + 6.0 + 0.25 * run.bytes as f64 / threads;
                    effort.bytes += useful;
                    effort.bank_turns += requests * turns as f64;
                }
                None => {
                    effort.instructions += requests * (2.0 + sectors as f64 / 8.0);
                    // What several blocks read comes from the cache. Narrow requests cannot keep memory busy.
                    let share = if varies.contains(self.loop_axis) || is_store { 1.0 } else { 0.05 };
                    let waste = (touched - useful).max(0.0) * if is_store { 0.5 } else { 0.1 };
                    effort.bytes += share
                        * (useful
                            * if bytes < 4 {
                                1.6
                            } else if bytes < 8 {
                                1.1
                            } else {
                                1.0
                            }
                            + waste);
                    effort.waits_for_loads |= !is_store;
                }
            }
        }
        let sums = kernel.outputs.iter().filter(|output| output.reduction.is_some()).count();
        effort.instructions += (sums as i64 * tiling.slots(tiling.all())) as f64;
        effort
    }

    /// What those limits miss, fitted to 800 timed tilings of norms and softmax on an H200.
    fn correction(&self, tiling: &Tiling) -> f64 {
        let (threads, resident) = (tiling.block_size() as f64, tiling.resident as f64);
        let in_flight = threads * resident * tiling.slots(tiling.all()) as f64;
        let cluster = tiling.cluster(&self.shape);
        // Without stages, a block that is alone, or a cluster, leaves memory idle while it computes.
        let idling = |idles: bool| 0.15 * f64::from(idles);
        let own = match tiling.stages {
            // Blocks that come and go balance the multiprocessors, the better the more there are.
            _ if tiling.trips == 1 => {
                0.82 + 0.1 / resident + idling(tiling.resident == 1) + idling(cluster > 1)
            }
            0 => 1.1 + idling(tiling.resident == 1),
            2 => 1.02 + 500.0 / in_flight + 4.0 / threads,
            _ => 1.0 + 4.0 / threads,
        };
        own * if cluster > 2 { 1.15 } else { 1.0 }
    }

    /// In nanoseconds.
    pub fn time(&self, tiling: &Tiling) -> f64 {
        let Effort { instructions, bytes, bank_turns, waits_for_loads } = self.effort(tiling);
        let tiles = Tiling { trips: 1, ..*tiling }.blocks(&self.shape, tiling.all()) as f64;
        let (units, cluster) = (self.chip.multiprocessors as f64, tiling.cluster(&self.shape));
        let (places, warps) = (self.places(tiling) as f64, (tiling.block_size() / WARP) as f64);
        let phases = self.phases.iter().copied().max().unwrap_or(0) as f64;
        let block_reduction = 18.0 * f64::from((tiling.row_bits() % WARP).count_ones())
            + if tiling.row_parts(&self.shape) > 0 { 60.0 + 4.0 * warps } else { 0.0 }
            + if cluster > 1 { 400.0 } else { 0.0 };
        let busy = instructions * if tiling.stages > 0 { 0.85 } else { 1.1 } + phases * block_reduction;
        let loading =
            if waits_for_loads { 900.0 } else { (900.0 / (tiling.stages - 1).max(1) as f64 - busy).max(0.0) };
        let starting = if tiling.trips == 1 { 300.0 + if cluster > 1 { 900.0 } else { 0.0 } } else { 0.0 };
        let limits = [
            tiles * bytes / (units * 31.0),
            (tiles / units).ceil() * warps * instructions * 0.16,
            (tiles / units).ceil() * warps * bank_turns * 0.6,
            (tiles / places).ceil() * (busy + loading + starting),
        ];
        let blocks = if tiling.trips == 1 { tiles } else { places.min(tiles) };
        let partials = self
            .kernel
            .outputs
            .iter()
            .filter(|output| self.kernel.reduced_axes(output).contains(self.loop_axis));
        let partials: i64 = partials
            .map(|output| output.to.varies().iter().map(|axis| tiling.splits[axis].extent()).product::<i64>())
            .sum();
        let setting_up = if tiling.trips == 1 { 0.0 } else { 1500.0 };
        limits.iter().map(|limit| limit.powi(4)).sum::<f64>().powf(0.25) * self.correction(tiling)
            + blocks * partials as f64 * 8.0 / (units * 20.0)
            + setting_up
    }

    /// None if the GPU cannot hold the rows, or would read them badly.
    pub fn best(&self) -> Option<Tiling> {
        let timed = self.candidates().into_iter().map(|tiling| (self.time(&tiling), tiling));
        let (time, tiling) = timed.min_by(|first, second| first.0.total_cmp(&second.0))?;
        let read: u64 = self.kernel.loads().map(|from| from.bytes(&self.shape)).sum();
        let written: u64 = self.kernel.outputs.iter().map(|output| output.to.bytes(&self.shape)).sum();
        let passes = self.phases.iter().copied().max().unwrap_or(0) as f64 + 1.0;
        let in_stages = passes * 5000.0
            + (passes * read as f64 + written as f64) / (self.chip.multiprocessors as f64 * 25.0);
        (time < in_stages).then_some(tiling)
    }
}
