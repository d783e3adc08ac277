//! Convolutions of f32 and f64, as matrix products with panels of patches that fit the cache.
//!
//! A panel has a row for each of some output positions, and one group's channels for each of some taps.

use std::ops::{AddAssign, Range};

use super::matmul::{Matrix, multiply};
use super::pool;
use super::schedule::div_ceil;
use super::scratch::{Purpose, Scratch, ScratchNeeds};
use crate::dtype::DType;
use crate::error::Result;
use crate::fuse::Convolution;
use crate::graph::ConvolutionArray;

const PANEL_ROWS: i64 = 256;
const PANEL_COLUMNS: i64 = 640;
/// Work that costs extra to split is split into about this many tasks, whatever the number of threads.
const TASKS: i64 = 16;

/// Neighbouring positions of the weight.
struct Taps {
    /// Of the weight's columns.
    first: i64,
    columns: i64,
    /// How far each is from a window's corner, along each axis and in elements of the input.
    offsets: Vec<([i64; 3], i64)>,
    /// The same as stretches of the input: an offset and a length.
    runs: Vec<(i64, i64)>,
}

struct ConvolutionPass<'a, T> {
    sizes: &'a Convolution,
    arrays: [*mut T; 3],
    taps: Vec<Taps>,
}

// SAFETY: the tasks of a pass only read two arrays, and write disjoint parts of the third.
unsafe impl<T> Sync for ConvolutionPass<'_, T> {}

fn count(sizes: [i64; 3]) -> i64 {
    sizes.iter().product()
}

fn position(number: i64, sizes: [i64; 3]) -> [i64; 3] {
    [number / sizes[2] / sizes[1] % sizes[0], number / sizes[2] % sizes[1], number % sizes[2]]
}

fn pieces(all: Range<i64>, size: i64) -> impl Iterator<Item = Range<i64>> {
    all.clone().step_by(size as usize).map(move |start| start..all.end.min(start + size))
}

fn matrix<T>(first: *mut T, offset: i64, strides: [i64; 2]) -> Matrix {
    Matrix { address: first.wrapping_offset(offset as isize) as isize, strides }
}

impl Convolution {
    /// How many of the weight's positions a panel has.
    fn taps_at_once(&self) -> i64 {
        let all = count(self.weight);
        div_ceil(all, div_ceil(all, (PANEL_COLUMNS / self.channels).max(1)))
    }

    /// For the weight: how many output positions sum into one copy of it, and how many copies that makes.
    fn shares(&self) -> [i64; 2] {
        let all = self.batch * count(self.output);
        let parts = self.groups * div_ceil(count(self.weight), self.taps_at_once());
        let share = div_ceil(all, PANEL_ROWS * (TASKS / parts).max(1)) * PANEL_ROWS;
        [share, div_ceil(all, share)]
    }

    fn weight_elements(&self) -> usize {
        (self.groups * self.filters * count(self.weight) * self.channels) as usize
    }

    /// In elements of the input.
    fn offset_of(&self, at: [i64; 3]) -> i64 {
        ((at[0] * self.input[1] + at[1]) * self.input[2] + at[2]) * self.groups * self.channels
    }

    fn taps(&self, numbers: Range<i64>) -> Taps {
        let (first, columns) = (numbers.start * self.channels, (numbers.end - numbers.start) * self.channels);
        let mut taps = Taps { first, columns, offsets: Vec::new(), runs: Vec::new() };
        for at in numbers.map(|number| position(number, self.weight)) {
            let at = std::array::from_fn(|axis| at[axis] * i64::from(self.geometry.dilation[axis]));
            taps.offsets.push((at, self.offset_of(at)));
            match taps.runs.last_mut() {
                Some((start, length)) if *start + *length == self.offset_of(at) => *length += self.channels,
                _ => taps.runs.push((self.offset_of(at), self.channels)),
            }
        }
        taps
    }

    /// Calls `visit` for each stretch of a panel, with its place there, its place in group 0 of the input and
    /// its length. It has no place in the input outside `band` of the first spatial axis, or in the padding.
    #[inline(always)]
    fn walk(
        &self,
        rows: Range<i64>,
        taps: &Taps,
        band: Range<i64>,
        mut visit: impl FnMut(usize, Option<usize>, usize),
    ) {
        let (geometry, bounds, mut place) = (&self.geometry, [band, 0..self.input[1], 0..self.input[2]], 0);
        let far = [0, 1, 2].map(|axis| (self.weight[axis] - 1) * i64::from(geometry.dilation[axis]));
        for row in rows {
            let at = position(row, self.output);
            let corner = [0, 1, 2]
                .map(|axis| at[axis] * i64::from(geometry.stride[axis]) - i64::from(geometry.padding[axis]));
            let start =
                self.offset_of([row / count(self.output) * self.input[0], 0, 0]) + self.offset_of(corner);
            let is_inside =
                |tap: [i64; 3]| (0..3).all(|axis| bounds[axis].contains(&(corner[axis] + tap[axis])));
            let mut next = |offset: Option<i64>, length: i64| {
                visit(place, offset.map(|offset| (start + offset) as usize), length as usize);
                place += length as usize;
            };
            if is_inside([0; 3]) && is_inside(far) {
                taps.runs.iter().for_each(|&(offset, length)| next(Some(offset), length));
            } else {
                taps.offsets
                    .iter()
                    .for_each(|&(tap, offset)| next(is_inside(tap).then_some(offset), self.channels));
            }
        }
    }
}

impl<T: Copy + From<f32> + AddAssign + 'static> ConvolutionPass<'_, T> {
    fn panel(&self) -> Result<Scratch> {
        Scratch::take(Purpose::Task, (PANEL_ROWS * self.taps[0].columns) as usize * size_of::<T>())
    }

    /// One group's filters, from these taps on.
    fn weights(&self, first: *mut T, group: i64, taps: &Taps) -> Matrix {
        let columns = count(self.sizes.weight) * self.sizes.channels;
        matrix(first, group * self.sizes.filters * columns + taps.first, [columns, 1])
    }

    fn outputs(&self, group: i64, row: i64) -> Matrix {
        let &Convolution { groups, filters, .. } = self.sizes;
        matrix(self.arrays[2], (row * groups + group) * filters, [groups * filters, 1])
    }

    /// # Safety
    /// `panel` is from [`Self::panel`], and there are no more rows than it has.
    unsafe fn pack(&self, panel: &mut Scratch, group: i64, rows: Range<i64>, taps: &Taps) -> Matrix {
        let (to, from) =
            (panel.address() as *mut T, self.arrays[0].wrapping_add((group * self.sizes.channels) as usize));
        // SAFETY: each stretch lies in the panel, and in the input if it has a place there. Zero bytes are 0.0.
        self.sizes.walk(rows, taps, 0..self.sizes.input[0], |place, source, length| unsafe {
            match source {
                Some(source) if length == 1 => *to.add(place) = *from.add(source),
                Some(source) => to.add(place).copy_from_nonoverlapping(from.add(source), length),
                None => to.add(place).write_bytes(0, length),
            }
        });
        matrix(to, 0, [taps.columns, 1])
    }

    unsafe fn output(&self) -> Result<()> {
        let &Convolution { batch, groups, filters, output, .. } = self.sizes;
        let all = batch * count(output);
        let height = div_ceil(all, div_ceil(all, PANEL_ROWS).max(div_ceil(all, 64).min(4)));
        pool::for_each((div_ceil(all, height) * groups) as usize, &|task| {
            let (first, group, mut panel) =
                (task as i64 / groups * height, task as i64 % groups, self.panel()?);
            let rows = first..all.min(first + height);
            for taps in &self.taps {
                let weights = self.weights(self.arrays[1], group, taps).transposed();
                // SAFETY: the matrices lie in their arrays, and these rows and filters are this task's alone.
                unsafe {
                    let patches = self.pack(&mut panel, group, rows.clone(), taps);
                    multiply::<T>(
                        [rows.end - first, filters, taps.columns],
                        patches,
                        weights,
                        self.outputs(group, first),
                        taps.first > 0,
                    );
                }
            }
            Ok(())
        })
    }

    /// A small weight has too few parts to share out, so each of several shares of the rows sums into a copy.
    unsafe fn weight(&self) -> Result<()> {
        let &Convolution { batch, groups, filters, output, .. } = self.sizes;
        let (all, parts) = (batch * count(output), groups * self.taps.len() as i64);
        let ([share, shares], elements) = (self.sizes.shares(), self.sizes.weight_elements());
        let mut copies = Scratch::take(Purpose::Kernel, (shares as usize - 1) * elements * size_of::<T>())?;
        let copies = copies.address();
        let copy = |number: i64| match number {
            0 => self.arrays[1],
            _ => (copies as *mut T).wrapping_add((number as usize - 1) * elements),
        };
        pool::for_each((shares * parts) as usize, &|task| {
            let (number, part, mut panel) = (task as i64 / parts, task as i64 % parts, self.panel()?);
            let (first, group, taps) = (number * share, part % groups, &self.taps[(part / groups) as usize]);
            for rows in pieces(first..all.min(first + share), PANEL_ROWS) {
                let (upstream, sums) =
                    (self.outputs(group, rows.start).transposed(), self.weights(copy(number), group, taps));
                // SAFETY: the matrices lie in their arrays, and this part of this copy is this task's alone.
                unsafe {
                    let patches = self.pack(&mut panel, group, rows.clone(), taps);
                    multiply::<T>(
                        [filters, taps.columns, rows.end - rows.start],
                        upstream,
                        patches,
                        sums,
                        rows.start > first,
                    );
                }
            }
            Ok(())
        })?;
        // SAFETY: all tasks have ended, and each copy is as long as the weight.
        (1..shares).for_each(|number| unsafe { add(copy(0), copy(number), elements) });
        Ok(())
    }

    /// A task owns a band of the first spatial axis in some images, and goes through the windows that reach it.
    unsafe fn input(&self) -> Result<()> {
        let &Convolution { batch, groups, filters, channels, input, weight, output, geometry, .. } =
            self.sizes;
        let [stride, padding, dilation] =
            [geometry.stride, geometry.padding, geometry.dilation].map(|all| i64::from(all[0]));
        let (far, line) = ((weight[0] - 1) * dilation, output[1] * output[2]);
        // Windows across an edge are computed twice, so bands stay much wider than those.
        let width = div_ceil(input[0], (TASKS / (batch * groups)).max(1))
            .max(8 * far)
            .max(div_ceil(64 * stride, line));
        let bands = div_ceil(input[0], width);
        let images = if bands == 1 { (PANEL_ROWS / count(output)).clamp(1, div_ceil(batch, 4)) } else { 1 };
        pool::for_each((div_ceil(batch, images) * bands * groups) as usize, &|task| {
            let (task, mut panel) = (task as i64, self.panel()?);
            let (image, top, group) =
                (task / groups / bands * images, task / groups % bands * width, task % groups);
            let (last, bottom) = (batch.min(image + images) - 1, input[0].min(top + width));
            let first_window = div_ceil((top + padding - far).max(0), stride).min(output[0]);
            let end_window = output[0].min((bottom - 1 + padding) / stride + 1);
            let windows = (image * output[0] + first_window) * line..(last * output[0] + end_window) * line;
            let (from, to) =
                (panel.address() as *mut T, self.arrays[0].wrapping_add((group * channels) as usize));
            let [start, end] = [image * input[0] + top, last * input[0] + bottom]
                .map(|line| self.sizes.offset_of([line, 0, 0]));
            // SAFETY: the matrices lie in their arrays, and the group's channels in the band are this task's alone.
            unsafe {
                for position in (start..end).step_by((groups * channels) as usize) {
                    to.add(position as usize).write_bytes(0, channels as usize);
                }
                for rows in pieces(windows, PANEL_ROWS) {
                    for taps in &self.taps {
                        let (upstream, weights) =
                            (self.outputs(group, rows.start), self.weights(self.arrays[1], group, taps));
                        multiply::<T>(
                            [rows.end - rows.start, taps.columns, filters],
                            upstream,
                            weights,
                            matrix(from, 0, [taps.columns, 1]),
                            false,
                        );
                        self.sizes.walk(rows.clone(), taps, top..bottom, |place, target, length| {
                            target.into_iter().for_each(|target| add(to.add(target), from.add(place), length))
                        });
                    }
                }
            }
            Ok(())
        })
    }
}

/// # Safety
/// Both have `length` elements, which nothing else uses.
#[inline(always)]
unsafe fn add<T: Copy + AddAssign>(sums: *mut T, terms: *const T, length: usize) {
    // SAFETY: the caller promises two separate arrays of that length.
    let (sums, terms) =
        unsafe { (std::slice::from_raw_parts_mut(sums, length), std::slice::from_raw_parts(terms, length)) };
    sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum += term);
}

pub fn needs(sizes: &Convolution) -> ScratchNeeds {
    let copies = if sizes.wanted == ConvolutionArray::Weight { sizes.shares()[1] as usize - 1 } else { 0 };
    let (panel, size) = ((PANEL_ROWS * sizes.taps_at_once() * sizes.channels) as usize, sizes.dtype.size());
    ScratchNeeds::default()
        .with(Purpose::Task, panel * size)
        .with(Purpose::Kernel, copies * sizes.weight_elements() * size)
}

/// Blocks until it is done. This thread takes part.
///
/// # Safety
/// The buffers hold what `sizes` describes, and nothing else uses the result meanwhile.
pub unsafe fn convolution(sizes: &Convolution, [first, second, result]: [usize; 3]) -> Result<()> {
    unsafe fn typed<T: Copy + From<f32> + AddAssign + 'static>(
        sizes: &Convolution,
        arrays: [usize; 3],
    ) -> Result<()> {
        let taps =
            pieces(0..count(sizes.weight), sizes.taps_at_once()).map(|numbers| sizes.taps(numbers)).collect();
        let pass = ConvolutionPass { sizes, arrays: arrays.map(|address| address as *mut T), taps };
        // SAFETY: the arrays hold what `sizes` describes, and nothing else uses the result.
        unsafe {
            match sizes.wanted {
                ConvolutionArray::Input => pass.input(),
                ConvolutionArray::Weight => pass.weight(),
                ConvolutionArray::Output => pass.output(),
            }
        }
    }
    let arrays = sizes.wanted.among(result, [first, second]);
    // SAFETY: the arrays hold what `sizes` describes, in the type chosen here, and nothing else uses the result.
    unsafe {
        match sizes.dtype {
            DType::F32 => typed::<f32>(sizes, arrays),
            DType::F64 => typed::<f64>(sizes, arrays),
            _ => unreachable!("half types are widened first"),
        }
    }
}
