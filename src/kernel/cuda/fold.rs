//! The second launch, which folds the blocks' partial results. Its source depends only on the types,
//! so most kernels share one.

use std::fmt::Write;

use super::source::{Argument, Entry, lane_type, stored_type};
use super::tiling::divide_up;
use crate::fuse::{MOST_REDUCTIONS, Output};

const THREADS: i64 = 512;
const SOURCE: &str = include_str!("fold.cuh");
/// The fields of a `Job` there.
const JOB_WORDS: usize = 7;

/// How `parts` rows of partial results are spread over a block's threads.
pub struct Fold {
    parts: i64,
    width: i64,
}

impl Fold {
    pub fn new(results: i64, parts: i64) -> Self {
        let power_of_two = |count: i64| (count as u64).next_power_of_two() as i64;
        let rows = power_of_two(divide_up(parts, 8)).min(THREADS / 8);
        Self { parts, width: (THREADS / rows).min(power_of_two(results)) }
    }

    pub fn serial_steps(&self) -> i64 {
        divide_up(self.parts, THREADS / self.width)
    }
}

#[derive(Default)]
pub struct Folds {
    entry: Entry,
    /// The template arguments of each kind of job.
    kinds: Vec<String>,
    pub scratch_bytes: usize,
}

impl Folds {
    /// Where `output`'s partial results go.
    pub fn add(&mut self, output: &Output, results: i64, parts: i64) -> Argument {
        let (partial, dtype) = (Argument::Scratch(self.scratch_bytes as i64), output.to.dtype);
        self.scratch_bytes +=
            ((results * parts) as usize * dtype.lane().dtype().size()).next_multiple_of(256);
        let combiner = output.reduction.expect("a reduction");
        let kind = format!("{combiner:?}, {}, {}", lane_type(dtype.lane()), stored_type(dtype));
        let kind = self.kinds.iter().position(|known| *known == kind).unwrap_or_else(|| {
            self.kinds.push(kind);
            self.kinds.len() - 1
        });
        let width = Fold::new(results, parts).width;
        let blocks = divide_up(results, width);
        self.entry.blocks += blocks;
        self.entry.arguments.extend([partial, Argument::Buffer(output.to.buffer, 0)]);
        self.entry
            .arguments
            .extend([results, parts, width.ilog2().into(), blocks, kind as i64].map(Argument::Number));
        partial
    }

    /// `None` if there is nothing to fold.
    pub fn finish(mut self) -> Option<Entry> {
        let mut source =
            format!("#define THREADS {THREADS}\n#define JOBS {MOST_REDUCTIONS}\n#define FOLD_EACH_KIND");
        for (number, kind) in self.kinds.iter().enumerate() {
            let _ = write!(source, " if (job.kind == {number}) fold_rows<{kind}>(job, block, shared);");
        }
        self.entry.arguments.resize(MOST_REDUCTIONS * JOB_WORDS, Argument::Number(0));
        let source = format!("{source}\n{SOURCE}");
        (self.entry.blocks > 0).then_some(Entry { source, threads: THREADS, ..self.entry })
    }
}
