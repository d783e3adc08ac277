//! Selecting rows by index, and summing rows for its gradient.

use half::{bf16, f16};

use super::pool;
use crate::dtype::DType;
use crate::error::Result;
use crate::fuse::RowMix;

const TASK_BYTES: usize = 256 << 10;

/// Blocks until the result is written. This thread takes part.
///
/// # Safety
/// The buffers hold what `mix` describes, and nothing else uses the result meanwhile.
pub unsafe fn mix_rows(mix: &RowMix, [source, table, result]: [usize; 3]) -> Result<()> {
    let (rows, width) = (mix.rows as usize, mix.width as usize);
    let (row_bytes, table) = (width * mix.dtype.size(), table as *const i64);
    // SAFETY: the table starts with these, and goes on with as many numbers as the last one says.
    let (starts, numbers) = unsafe {
        let starts = std::slice::from_raw_parts(table, rows + 1);
        (starts, std::slice::from_raw_parts(table.add(rows + 1), starts[rows] as usize))
    };
    let per_task = TASK_BYTES.div_ceil(row_bytes * numbers.len().div_ceil(rows).max(1));
    pool::for_each(rows.div_ceil(per_task), &|task| {
        for row in (task * per_task..rows).take(per_task) {
            let (to, numbers) =
                (result + row * row_bytes, &numbers[starts[row] as usize..starts[row + 1] as usize]);
            let sources = numbers.iter().map(|&number| source + number as usize * row_bytes);
            // SAFETY: as the caller promises, and tasks write disjoint rows.
            unsafe {
                match (numbers, mix.dtype) {
                    ([], _) => (to as *mut u8).write_bytes(0, row_bytes),
                    (&[number], _) => (to as *mut u8)
                        .copy_from_nonoverlapping((source + number as usize * row_bytes) as _, row_bytes),
                    (_, DType::F16) => sum(to, sources, width, f16::to_f64, f16::from_f64),
                    (_, DType::BF16) => sum(to, sources, width, bf16::to_f64, bf16::from_f64),
                    (_, DType::F32) => sum(to, sources, width, f64::from, |sum| sum as f32),
                    (_, DType::F64) => sum(to, sources, width, |x: f64| x, |sum| sum),
                    (_, dtype) => unreachable!("rows of {dtype} are never summed"),
                }
            }
        }
        Ok(())
    })
}

/// Sums in f64, since one row may be chosen millions of times.
unsafe fn sum<T: Copy>(
    to: usize,
    sources: impl Iterator<Item = usize> + Clone,
    width: usize,
    widen: impl Fn(T) -> f64,
    narrow: impl Fn(f64) -> T,
) {
    const CHUNK: usize = 128;
    for start in (0..width).step_by(CHUNK) {
        let (len, mut sums) = (CHUNK.min(width - start), [0.0; CHUNK]);
        for source in sources.clone() {
            // SAFETY: the caller promises rows of `width`.
            let terms = unsafe { std::slice::from_raw_parts((source as *const T).add(start), len) };
            sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum += widen(term));
        }
        for (at, &sum) in sums[..len].iter().enumerate() {
            // SAFETY: as above.
            unsafe { (to as *mut T).add(start + at).write(narrow(sum)) };
        }
    }
}
