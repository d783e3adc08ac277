//! Running sums, sorting and stores by index.

use half::{bf16, f16};

use super::pool;
use super::radix::{Entry, Selection};
use crate::dtype::{ComputeType, DType, RoundToOdd};
use crate::error::Result;
use crate::fuse::{KeyLines, Scan, Scatter, Sort};

const TASK_ELEMENTS: usize = 1 << 15;
/// The columns whose sums are held at once. Short lines get less room, since clearing it takes time.
const CHUNK: usize = 256;
const SHORT_CHUNK: usize = 8;

/// The type of a sum. Floats sum in f64, since one sum may have millions of terms.
trait Summable: Copy + Default {
    fn plus(self, other: Self) -> Self;
    /// Calls `take` with each of `count` elements and its number.
    ///
    /// # Safety
    /// They lie at `address`.
    unsafe fn read(dtype: DType, address: usize, count: usize, take: impl FnMut(usize, Self));
    /// # Safety
    /// `address` has room for them all, and nothing else uses that.
    unsafe fn write(dtype: DType, address: usize, sums: &[Self]);
}

macro_rules! sum {
    ($sum:ty, $plus:path, $($dtype:ident: $stored:ty, $widen:expr, $narrow:expr;)+) => {
        impl Summable for $sum {
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }

            #[inline(always)]
            unsafe fn read(dtype: DType, address: usize, count: usize, mut take: impl FnMut(usize, Self)) {
                match dtype {
                    $(DType::$dtype => {
                        // SAFETY: the caller promises `count` elements of this type there.
                        let elements = unsafe { std::slice::from_raw_parts(address as *const $stored, count) };
                        elements.iter().enumerate().for_each(|(at, &element)| take(at, $widen(element)))
                    })+
                    _ => unreachable!("a type has one compute type"),
                }
            }

            #[inline(always)]
            unsafe fn write(dtype: DType, address: usize, sums: &[Self]) {
                match dtype {
                    $(DType::$dtype => {
                        // SAFETY: the caller promises that room, to this thread alone.
                        let elements = unsafe { std::slice::from_raw_parts_mut(address as *mut $stored, sums.len()) };
                        elements.iter_mut().zip(sums).for_each(|(element, &sum)| *element = $narrow(sum))
                    })+
                    _ => unreachable!("a type has one compute type"),
                }
            }
        }
    };
}

sum! { f64, std::ops::Add::add,
    Bool: u8, |byte| f64::from(byte != 0), |sum| u8::from(sum != 0.0);
    F16: f16, f16::to_f64, |sum: f64| f16::from_f32(sum.round_to_odd() as f32);
    BF16: bf16, |half: bf16| f64::from(f32::from_bits(u32::from(half.to_bits()) << 16)), |sum: f64| bf16::from_f32(sum.round_to_odd() as f32);
    F32: f32, f64::from, |sum| sum as f32;
    F64: f64, f64::from, f64::from;
}
sum! { i64, i64::wrapping_add,
    U8: u8, i64::from, |sum| sum as u8;
    I32: i32, i64::from, |sum| sum as i32;
    I64: i64, i64::from, i64::from;
}

/// Calls `work` with each number below `count`, where one takes about `elements`.
fn in_tasks(count: usize, elements: usize, work: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
    let per_task = TASK_ELEMENTS.div_ceil(elements);
    pool::for_each(count.div_ceil(per_task), &|task| {
        (task * per_task..count).take(per_task).try_for_each(&work)
    })
}

/// # Safety
/// The buffers hold what `scan` describes, and nothing else uses the result meanwhile.
pub unsafe fn scan(scan: &Scan, buffers: [usize; 2]) -> Result<()> {
    unsafe fn typed<S: Summable, const CHUNK: usize>(
        &Scan { dtype, outer, length, inner }: &Scan,
        [from, to]: [usize; 2],
    ) -> Result<()> {
        let (length, inner, size) = (length as usize, inner as usize, dtype.size());
        let chunks = inner.div_ceil(CHUNK);
        in_tasks(outer as usize * chunks, length * inner.min(CHUNK), |number| {
            let (first, mut sums) = (number % chunks * CHUNK, [S::default(); CHUNK]);
            let (start, mut total) = (number / chunks * length * inner + first, S::default());
            // With one column, a piece is a stretch of the line. Otherwise it is a row of several lines.
            for step in (0..length).step_by(if inner == 1 { CHUNK } else { 1 }) {
                let (at, count) = (
                    (start + step * inner) * size,
                    CHUNK.min(if inner == 1 { length - step } else { inner - first }),
                );
                // SAFETY: the piece lies in both arrays, and belongs to this task alone.
                unsafe {
                    match inner {
                        1 => S::read(dtype, from + at, count, |at, term| {
                            (total, sums[at]) = (total.plus(term), total.plus(term))
                        }),
                        _ => S::read(dtype, from + at, count, |at, term| sums[at] = sums[at].plus(term)),
                    }
                    S::write(dtype, to + at, &sums[..count]);
                }
            }
            Ok(())
        })
    }
    // SAFETY: the buffers hold what `scan` describes, and nothing else uses the result.
    unsafe {
        match (scan.dtype.compute_type(), scan.length * scan.inner < CHUNK as i64 / 2) {
            (ComputeType::I64, true) => typed::<i64, SHORT_CHUNK>(scan, buffers),
            (ComputeType::I64, false) => typed::<i64, CHUNK>(scan, buffers),
            (_, true) => typed::<f64, SHORT_CHUNK>(scan, buffers),
            (_, false) => typed::<f64, CHUNK>(scan, buffers),
        }
    }
}

/// Single elements take no call of `memcpy`.
///
/// # Safety
/// Both ranges are valid and apart, and nothing else uses the one at `to`.
#[inline(always)]
unsafe fn copy(from: usize, to: usize, len: usize) {
    let (from, to) = (from as *const u8, to as *mut u8);
    // SAFETY: each arm copies those `len` bytes.
    unsafe {
        match len {
            2 => to.copy_from_nonoverlapping(from, 2),
            4 => to.copy_from_nonoverlapping(from, 4),
            8 => to.copy_from_nonoverlapping(from, 8),
            _ => to.copy_from_nonoverlapping(from, len),
        }
    }
}

/// Ordered as the numbers are, with NaN last and both zeros alike.
fn float_key(value: f64) -> u64 {
    let bits = (value + 0.0).to_bits() as i64;
    if value.is_nan() { u64::MAX } else { (bits ^ (bits >> 63 | i64::MIN)) as u64 }
}

/// How many threads share out that many `lines`, which have `elements` in all.
pub fn lines_at_once(lines: i64, elements: i64) -> usize {
    let tasks = (elements as usize).div_ceil(TASK_ELEMENTS / 8);
    tasks.min(lines as usize).min(pool::thread_count().unwrap_or(1))
}

/// Calls `work` with the number of each line, and with that of the one task in `at_once` that has it.
fn share_out(lines: i64, at_once: usize, work: impl Fn(usize, usize) + Sync) -> Result<()> {
    pool::for_each(at_once, &|task| {
        let own = lines as usize * task / at_once..lines as usize * (task + 1) / at_once;
        own.for_each(|line| work(line, task));
        Ok(())
    })
}

pub fn room_for_a_row(sort: &Sort) -> usize {
    2 * sort.length as usize * size_of::<Entry>()
}

/// # Safety
/// The buffers hold what `sort` describes, and `scratch` has aligned room for that many rows `at_once`. Nothing else
/// uses that or the result meanwhile.
pub unsafe fn sort(
    sort @ &Sort { dtype, rows, length, descending, wanted }: &Sort,
    at_once: usize,
    [from, to]: [usize; 2],
    scratch: usize,
) -> Result<()> {
    let (length, size, flip) = (length as usize, dtype.size(), if descending { u64::MAX } else { 0 });
    // A narrower float leaves the last bits of an f64's mantissa empty.
    let used_bits = if dtype.compute_type() == ComputeType::F32 { u64::MAX << 29 } else { u64::MAX };
    let sort_row = |row: usize, room: usize| {
        let (from, elements) =
            (from + row * length * size, to + sort.elements_offset() + row * length * size);
        // SAFETY: the room is aligned and this long. The row lies in the matrix and in both
        // results, and belongs to this task alone.
        unsafe {
            let both = std::slice::from_raw_parts_mut(room as *mut Entry, 2 * length);
            let (entries, spare) = both.split_at_mut(length);
            let mut least = Selection::new(entries, wanted as usize);
            let mut enter = |at: usize, key: u64| least.offer((key ^ flip) & used_bits, at);
            match dtype.compute_type() {
                ComputeType::I64 => {
                    i64::read(dtype, from, length, |at, value| enter(at, (value ^ i64::MIN) as u64))
                }
                _ => f64::read(dtype, from, length, |at, value| enter(at, float_key(value))),
            }
            for (at, &entry) in least.sorted(spare).iter().enumerate() {
                (to as *mut i64).add(row * length + at).write(entry as i64);
                copy(from + entry as usize * size, elements + at * size, size);
            }
        }
    };
    share_out(rows, at_once, |row, task| sort_row(row, scratch + task * room_for_a_row(sort)))
}

/// Sums the rows at `sources` into the one at `to`.
///
/// # Safety
/// All are rows as `scatter` describes, and nothing else uses the one at `to`.
unsafe fn add_rows<S: Summable, const CHUNK: usize>(
    scatter: &Scatter,
    to: usize,
    sources: impl Iterator<Item = usize> + Clone,
) {
    let &Scatter { from: source_type, to: dtype, width, has_base, .. } = scatter;
    let mut room = [S::default(); CHUNK];
    for first in (0..width as usize).step_by(room.len()) {
        let sums = &mut room[..CHUNK.min(width as usize - first)];
        let base = has_base.then_some((dtype, to));
        sums.fill(S::default());
        for (dtype, row) in base.into_iter().chain(sources.clone().map(|row| (source_type, row))) {
            // SAFETY: these columns lie in the row.
            unsafe {
                S::read(dtype, row + first * dtype.size(), sums.len(), |at, term| {
                    sums[at] = sums[at].plus(term)
                })
            };
        }
        // SAFETY: these columns lie in the row, which nothing else uses.
        unsafe { S::write(dtype, to + first * dtype.size(), sums) };
    }
}

/// # Safety
/// The buffers hold what `scatter` describes, and nothing else uses the result meanwhile.
pub unsafe fn scatter(scatter: &Scatter, [keys, order, values, result]: [usize; 4]) -> Result<()> {
    let &Scatter { from, to, count, width, adds, has_base, .. } = scatter;
    // SAFETY: both have `count` numbers.
    let [keys, order] =
        [keys, order].map(|list| unsafe { std::slice::from_raw_parts(list as *const i64, count as usize) });
    let [from_bytes, to_bytes] = [from, to].map(|dtype| width as usize * dtype.size());
    in_tasks(keys.len(), width as usize + 16, |first| {
        let key = keys[first];
        if key < 0 || first > 0 && keys[first - 1] == key {
            return Ok(());
        }
        let rows = &order[first..][..keys[first..].iter().take_while(|&&other| other == key).count()];
        let (target, source) =
            (result + key as usize * to_bytes, |&row: &i64| values + row as usize * from_bytes);
        // SAFETY: keys and positions are in range, and only the first entry of a key writes its row.
        unsafe {
            if !adds || rows.len() == 1 && from == to && !has_base {
                copy(source(&rows[rows.len() - 1]), target, to_bytes)
            } else if to.compute_type() == ComputeType::I64 {
                add_rows::<i64, { CHUNK / 4 }>(scatter, target, rows.iter().map(source))
            } else if width == 1 {
                add_rows::<f64, 1>(scatter, target, rows.iter().map(source))
            } else {
                add_rows::<f64, { CHUNK / 4 }>(scatter, target, rows.iter().map(source))
            }
        }
        Ok(())
    })
}

pub fn room_for_sums(scatter: &Scatter, lines: KeyLines) -> usize {
    /// So that threads share no cache line.
    const APART: usize = 128;
    if scatter.adds { (lines.rows as usize * size_of::<f64>()).next_multiple_of(APART) } else { 0 }
}

/// # Safety
/// The buffers hold what `scatter` describes, with its keys in these `lines`, and `scratch` has aligned room for the sums
/// of that many `at_once`. Nothing else uses that or the result meanwhile.
pub unsafe fn scatter_unsorted(
    scatter @ &Scatter { from, to, count, adds, .. }: &Scatter,
    (lines, at_once): (KeyLines, usize),
    [keys, _, values, result]: [usize; 4],
    scratch: usize,
) -> Result<()> {
    /// # Safety
    /// `values` has `length` elements. `rows` and `room` have `count` elements and sums, which nothing else uses.
    unsafe fn add<S: Summable>(
        &Scatter { from, to, .. }: &Scatter,
        row_of: impl Fn(usize) -> usize,
        [length, count]: [usize; 2],
        [values, rows, room]: [usize; 3],
    ) {
        // SAFETY: each of the three is that long. Any bits are a sum, and all are overwritten first.
        unsafe {
            let sums = std::slice::from_raw_parts_mut(room as *mut S, count);
            S::read(to, rows, count, |at, base| sums[at] = base);
            S::read(from, values, length, |at, term| {
                sums.get_mut(row_of(at)).into_iter().for_each(|sum| *sum = sum.plus(term))
            });
            S::write(to, rows, sums);
        }
    }
    // SAFETY: there are `count` keys.
    let keys = unsafe { std::slice::from_raw_parts(keys as *const i64, count as usize) };
    let sizes @ [length, rows] = [count / lines.count, lines.rows].map(|size| size as usize);
    let (size, room) = (to.size(), room_for_sums(scatter, lines));
    share_out(lines.count, at_once, |line, task| {
        let (keys, first) = (&keys[line * length..][..length], line * rows);
        // A negative key gives a row past the last.
        let row_of = |at: usize| keys[at].saturating_sub(first as i64) as usize;
        let own @ [values, result, _] =
            [values + line * length * from.size(), result + first * size, scratch + task * room];
        // SAFETY: the line's values and rows lie in their arrays. The rows and the room belong to this task alone.
        unsafe {
            match (adds, to.compute_type()) {
                (true, ComputeType::I64) => add::<i64>(scatter, row_of, sizes, own),
                (true, _) => add::<f64>(scatter, row_of, sizes, own),
                (false, _) => (0..length)
                    .filter(|&at| row_of(at) < rows)
                    .for_each(|at| copy(values + at * size, result + row_of(at) * size, size)),
            }
        }
    })
}
