//! Matrix products: blocks of the result are shared out among our threads, and `gemm` computes each.

use super::isa::Level;
use super::op::{BLOCK, Extent};
use super::pattern::{Pattern, in_bytes};
use super::schedule::div_ceil;
use super::scratch::{Purpose, Scratch, ScratchNeeds};
use super::{elementwise, movement, pool};
use crate::dtype::DType;
use crate::error::Result;
use crate::fuse::Matmul;

/// The fewest multiplications that are worth a task.
const TASK_WORK: i64 = 1 << 21;
/// Half types are widened in panels of at most this many rows and columns.
const PANEL: i64 = 512;

#[derive(Clone, Copy)]
pub struct Matrix {
    pub address: isize,
    /// Of rows and columns, in elements.
    pub strides: [i64; 2],
}

impl Matrix {
    pub fn transposed(self) -> Self {
        Self { strides: [self.strides[1], self.strides[0]], ..self }
    }

    fn starting_at(self, row: i64, column: i64, dtype: DType) -> Self {
        let offset = (row * self.strides[0] + column * self.strides[1]) * dtype.size() as i64;
        Self { address: self.address + offset as isize, ..self }
    }
}

/// Blocks until the product is done. This thread takes part.
///
/// # Safety
/// The buffers hold what `product` describes, and nothing else uses the result meanwhile.
pub unsafe fn matmul(product: &Matmul, buffers: [usize; 3]) -> Result<()> {
    let &Matmul { dtype, batch, m, n, k, ref sides, .. } = product;
    let (level, [height, width]) = (Level::chosen()?, block_size(product));
    let (across, blocks) = (div_ceil(n, width), div_ceil(m, height) * div_ceil(n, width));
    let side = |side: usize, mut matrix: i64| {
        let (mut offset, strides) = sides[side];
        for axis in (0..batch.len()).rev() {
            offset += matrix % batch[axis] * strides[axis];
            matrix /= batch[axis];
        }
        let address = buffers[side] as isize + offset as isize * dtype.size() as isize;
        Matrix { address, strides: [strides[batch.len()], strides[batch.len() + 1]] }
    };
    let block = |number: i64| {
        let (matrix, row, column) =
            (number / blocks, number % blocks / across * height, number % across * width);
        let (left, right) =
            (side(0, matrix).starting_at(row, 0, dtype), side(1, matrix).starting_at(0, column, dtype));
        let result = Matrix { address: buffers[2] as isize, strides: [n, 1] }.starting_at(
            matrix * m + row,
            column,
            dtype,
        );
        let sizes = [height.min(m - row), width.min(n - column), k];
        // SAFETY: the buffers hold the product's matrices, nothing else uses the result, and blocks are disjoint.
        unsafe {
            match dtype {
                DType::F32 => multiply::<f32>(sizes, left, right, result, false),
                DType::F64 => multiply::<f64>(sizes, left, right, result, false),
                _ => return multiply_halves(level, dtype, sizes, left, right, result),
            }
        }
        Ok(())
    };
    let (count, per_task) =
        (batch.count() * blocks, div_ceil(TASK_WORK, (height * width).saturating_mul(k).min(TASK_WORK)));
    pool::for_each(div_ceil(count, per_task) as usize, &|task| {
        (task as i64 * per_task..count).take(per_task as usize).try_for_each(block)
    })
}

/// The rows and columns of a block. The number of threads has no say, so it cannot change the bits.
fn block_size(product: &Matmul) -> [i64; 2] {
    let (whole, mut block) = ([product.m, product.n], [product.m, product.n]);
    loop {
        let longer = usize::from(block[1] > block[0]);
        let count = product.batch.count() * div_ceil(whole[0], block[0]) * div_ceil(whole[1], block[1]);
        // Each block packs its own operands, so small ones waste time.
        let longest = match count {
            _ if (block[0] * block[1]).saturating_mul(product.k) < 2 * TASK_WORK => PANEL,
            ..4 => 64,
            4..32 => 256,
            _ => PANEL,
        };
        if block[longer] <= longest {
            return block;
        }
        block[longer] = div_ceil(block[longer], 64) * 32;
    }
}

/// # Safety
/// The matrices have these sizes, and nothing else uses the result meanwhile.
pub unsafe fn multiply<T: From<f32> + 'static>(
    [m, n, k]: [i64; 3],
    left: Matrix,
    right: Matrix,
    result: Matrix,
    adds: bool,
) {
    let [[left_row, left_column], [right_row, right_column], [row, column]] =
        [left, right, result].map(|matrix| matrix.strides.map(|stride| stride as isize));
    // SAFETY: the caller promises matrices of these sizes.
    unsafe {
        gemm::gemm(
            m as usize,
            n as usize,
            k as usize,
            result.address as *mut T,
            column,
            row,
            adds,
            left.address as *const T,
            left_column,
            left_row,
            right.address as *const T,
            right_column,
            right_row,
            T::from(1.0),
            T::from(1.0),
            false,
            false,
            false,
            gemm::Parallelism::None,
        );
    }
}

/// One of the four that a block of a half type takes.
fn panel_bytes([m, n, k]: [i64; 3]) -> usize {
    ((m.max(n) * m.min(n).max(k.min(PANEL))) as usize + BLOCK) * size_of::<f32>()
}

pub fn needs(product: &Matmul) -> ScratchNeeds {
    let [height, width] = block_size(product);
    let panels = if product.dtype.is_half() { 4 } else { 0 };
    ScratchNeeds::default().with(Purpose::Task, panels * panel_bytes([height, width, product.k]))
}

unsafe fn multiply_halves(
    level: Level,
    dtype: DType,
    [m, n, k]: [i64; 3],
    left: Matrix,
    right: Matrix,
    result: Matrix,
) -> Result<()> {
    let panel_bytes = panel_bytes([m, n, k]);
    let mut scratch = Scratch::take(Purpose::Task, 4 * panel_bytes)?;
    let [packed, wide_left, wide_right, sums] =
        [0, 1, 2, 3].map(|panel| scratch.address() + (panel * panel_bytes) as isize);
    let extent = |sizes: [i64; 2], strides: [i64; 2]| {
        Extent::over(Pattern::new(&sizes, &in_bytes(&strides.into(), dtype.size())))
    };
    let widened = |from: Matrix, [rows, columns]: [i64; 2], address: isize| {
        let [row, column] = from.strides;
        let (extent, strides) = match row.abs() < column.abs() {
            true => (extent([columns, rows], [column, row]), [1, rows]),
            false => (extent([rows, columns], [row, column]), [columns, 1]),
        };
        // SAFETY: each panel holds any of the three matrices and a spare block.
        unsafe {
            movement::gather(level, dtype.size())(packed, from.address, 0, 0, &extent);
            elementwise::convert(level, dtype, DType::F32)(address, packed, 0, 0, &extent);
        }
        Matrix { address, strides }
    };
    // SAFETY: the caller promises matrices of these sizes, and the panels hold their parts.
    unsafe {
        for start in (0..k).step_by(PANEL as usize) {
            let depth = PANEL.min(k - start);
            let left = widened(left.starting_at(0, start, dtype), [m, depth], wide_left);
            let right = widened(right.starting_at(start, 0, dtype), [depth, n], wide_right);
            multiply::<f32>([m, n, depth], left, right, Matrix { address: sums, strides: [n, 1] }, start > 0);
        }
        let extent = extent([m, n], result.strides);
        elementwise::convert(level, DType::F32, dtype)(packed, sums, 0, 0, &extent);
        movement::scatter(level, dtype.size())(result.address, packed, 0, 0, &extent);
    }
    Ok(())
}
