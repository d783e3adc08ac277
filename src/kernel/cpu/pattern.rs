//! Where the elements of a box lie in memory.

use crate::shape::{Dims, MAX_RANK};

pub fn in_bytes(strides: &Dims, size: usize) -> Dims {
    strides.iter().map(|stride| stride * size as i64).collect()
}

#[inline]
pub fn offset_at(strides: &Dims, index: &Dims) -> isize {
    strides.iter().zip(index.iter()).map(|(stride, index)| stride * index).sum::<i64>() as isize
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    pub count: usize,
    /// In bytes.
    pub stride: isize,
}

/// Nested runs, innermost first, and as few as possible.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Pattern {
    rank: usize,
    /// Past `rank`, their count is 1.
    runs: [Run; MAX_RANK + 1],
}

impl Pattern {
    /// A single element.
    pub const POINT: Self = Self { rank: 0, runs: [Run { count: 1, stride: 0 }; MAX_RANK + 1] };

    /// From the sizes and byte strides of axes, outermost first.
    pub fn new(sizes: &[i64], strides: &[i64]) -> Self {
        let axes = sizes.iter().zip(strides).rev();
        axes.map(|(&count, &stride)| Run { count: count as usize, stride: stride as isize }).collect()
    }

    /// Two runs that only carry their counts.
    pub fn of_sizes(inner: usize, outer: usize) -> Self {
        let mut pattern = Self { rank: 2, ..Self::POINT };
        (pattern.runs[0].count, pattern.runs[1].count) = (inner, outer);
        pattern
    }

    /// The same elements of `size` bytes, each a row of its own unless the rows are dense.
    pub fn in_dense_rows(mut self, size: usize) -> Self {
        if self.runs[0].stride != size as isize {
            self.runs.rotate_right(1);
            self.rank += 1;
        }
        self
    }

    /// Each distinct place once.
    pub fn without_repeats(&self) -> Self {
        self.runs().iter().copied().filter(|run| run.stride != 0).collect()
    }

    /// The same repeats, over distinct elements of `size` bytes that follow each other without gaps.
    pub fn packed(&self, size: usize) -> Self {
        let mut step = size as isize;
        let pack = |&Run { count, stride }: &Run| {
            let stride = if stride == 0 { 0 } else { step };
            step = step.max(stride * count as isize);
            Run { count, stride }
        };
        self.runs().iter().map(pack).collect()
    }

    pub fn runs(&self) -> &[Run] {
        &self.runs[..self.rank]
    }

    /// The run at `depth`, where 0 is the innermost.
    #[inline(always)]
    pub fn run(&self, depth: usize) -> Run {
        self.runs[depth]
    }

    pub fn count(&self) -> usize {
        self.runs().iter().map(|run| run.count).product()
    }

    /// The bytes from the first element to the one with this `number`.
    pub fn offset_of(&self, mut number: usize) -> isize {
        let along = |run: &Run| {
            let position = number % run.count;
            number /= run.count;
            position as isize * run.stride
        };
        self.runs().iter().map(along).sum()
    }

    /// Whether elements of `size` bytes follow each other without gaps.
    pub fn is_dense(&self, size: usize) -> bool {
        self.rank == 0 || self.rank == 1 && self.runs[0].stride == size as isize
    }

    /// Calls `body` for each innermost run in order, with its first element's number and byte offset.
    #[inline(always)]
    pub fn rows(&self, mut body: impl FnMut(usize, isize)) {
        let (row, rows) = (self.runs[0], self.runs[1]);
        self.planes(
            #[inline(always)]
            |mut index, mut offset| {
                for _ in 0..rows.count {
                    body(index, offset);
                    index += row.count;
                    offset += rows.stride;
                }
            },
        );
    }

    /// Like [`Self::rows`], for the two innermost runs together.
    #[inline(always)]
    pub fn planes(&self, mut body: impl FnMut(usize, isize)) {
        let (mut index, mut offset, mut position, planes) = (0, 0, None, self.runs[2]);
        loop {
            for plane in 0..planes.count as isize {
                body(index, offset + plane * planes.stride);
                index += self.runs[0].count * self.runs[1].count;
            }
            // Only a box of four or more runs pays for the position.
            if self.rank <= 3 {
                return;
            }
            let Some(step) = self.next_block(position.get_or_insert([0; MAX_RANK + 1])) else { return };
            offset += step;
        }
    }

    /// Moves `position` on, and returns the bytes from its old block of three runs to its new one.
    #[inline(never)]
    fn next_block(&self, position: &mut [usize; MAX_RANK + 1]) -> Option<isize> {
        let mut step = 0;
        for (run, position) in self.runs().iter().zip(position).skip(3) {
            *position += 1;
            if *position < run.count {
                return Some(step + run.stride);
            }
            *position = 0;
            step -= run.stride * (run.count - 1) as isize;
        }
        None
    }
}

impl FromIterator<Run> for Pattern {
    fn from_iter<I: IntoIterator<Item = Run>>(innermost_first: I) -> Self {
        let mut pattern = Self::POINT;
        for run in innermost_first.into_iter().filter(|run| run.count > 1) {
            match pattern.runs[..pattern.rank].last_mut() {
                Some(inner) if inner.stride * inner.count as isize == run.stride => inner.count *= run.count,
                _ => {
                    pattern.runs[pattern.rank] = run;
                    pattern.rank += 1;
                }
            }
        }
        pattern
    }
}
