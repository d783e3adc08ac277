//! Matrix products through cuBLAS, found at run time.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::LazyLock;

use cudarc::cublas::sys::{self, cublasComputeType_t, cublasOperation_t, cublasStatus_t, cudaDataType_t};
use cudarc::driver::sys::CUstream;
use parking_lot::Mutex;

use crate::device::cuda::Gpu;
use crate::dtype::DType;
use crate::error::{Result, bail, ensure, error};
use crate::fuse::Matmul;
use crate::shape::{Dims, Layout};

pub fn is_available() -> bool {
    // SAFETY: loading runs only cuBLAS's own initialisers.
    static PRESENT: LazyLock<bool> = LazyLock::new(|| unsafe {
        if !sys::is_culib_present() {
            super::preload_from_toolkit("cublas");
        }
        sys::is_culib_present()
    });
    *PRESENT
}

fn check(code: cublasStatus_t, name: &str) -> Result<()> {
    match code {
        cublasStatus_t::CUBLAS_STATUS_SUCCESS => Ok(()),
        cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED => bail!(OutOfMemory, "{name} found no room on the GPU"),
        _ => bail!(Device, "{name} failed with {code:?}"),
    }
}

/// A GPU's one handle, locked from choosing its stream to the launch.
fn handle(gpu: &Gpu) -> Result<&'static Mutex<usize>> {
    static HANDLES: Mutex<BTreeMap<usize, &'static Mutex<usize>>> = Mutex::new(BTreeMap::new());
    let mut handles = HANDLES.lock();
    if let Some(handle) = handles.get(&gpu.index) {
        return Ok(handle);
    }
    let remedy = "install the CUDA toolkit or the nvidia-cublas wheel, and put its folder on LD_LIBRARY_PATH or in CUDA_HOME";
    ensure!(is_available(), Unavailable, "libcublas was not found, so matmul cannot run on a GPU; {remedy}");
    let (_current, mut raw) = (gpu.make_current_beside_captures()?, std::ptr::null_mut());
    // SAFETY: cuBLAS is present, the context is current, and the output is live.
    unsafe {
        check(sys::cublasCreate_v2(&mut raw), "cublasCreate")?;
        check(
            sys::cublasSetMathMode(raw, sys::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION),
            "cublasSetMathMode",
        )?;
    }
    Ok(handles.entry(gpu.index).or_insert(Box::leak(Box::new(Mutex::new(raw as usize)))))
}

/// A matrix as cuBLAS sees it, which is transposed: row-major `left @ right` is its `right @ left`.
struct Side {
    operation: cublasOperation_t,
    leading: i32,
    batch_step: i64,
    /// Where each call's first matrix lies.
    starts: Layout,
}

pub struct Product {
    handle: &'static Mutex<usize>,
    dtype: DType,
    sizes: [i32; 3],
    batch: i32,
    sides: [Side; 2],
}

impl Product {
    pub fn new(gpu: &Gpu, &Matmul { dtype, batch, m, n, k, sides }: &Matmul) -> Result<Self> {
        let narrow = |size: i64| {
            i32::try_from(size).map_err(|_| {
                error!(Limit, "a matrix on a GPU is limited to sizes and strides below 2^31, not {size}")
            })
        };
        // One call takes as many of the inner batch axes as have one step between matrices.
        let part = |axes: std::ops::Range<usize>, (offset, strides): (i64, Dims)| Layout {
            shape: batch[axes.clone()].iter().copied().collect(),
            strides: strides[axes].iter().copied().collect(),
            offset,
        };
        let is_one_step = |&first: &usize| {
            sides.iter().all(|&side| part(first..batch.len(), side).collapsed().shape.len() <= 1)
        };
        let first = (0..batch.len()).find(is_one_step).unwrap_or(batch.len());
        let side = |side @ (_, strides): (i64, Dims), rows: i64, columns: i64| -> Result<Side> {
            let (row_step, column_step) = (strides[batch.len()], strides[batch.len() + 1]);
            let (operation, leading) = if column_step == 1 && (row_step >= columns || rows == 1) {
                (cublasOperation_t::CUBLAS_OP_N, row_step.max(columns))
            } else {
                (cublasOperation_t::CUBLAS_OP_T, column_step.max(rows))
            };
            let batch_step = part(first..batch.len(), side).collapsed().strides.first().copied().unwrap_or(0);
            Ok(Side { operation, leading: narrow(leading)?, batch_step, starts: part(0..first, side) })
        };
        Ok(Self {
            handle: handle(gpu)?,
            dtype,
            sizes: [narrow(m)?, narrow(n)?, narrow(k)?],
            batch: narrow(batch[first..].iter().product())?,
            sides: [side(sides[0], m, k)?, side(sides[1], k, n)?],
        })
    }

    pub fn calls(&self) -> u64 {
        self.sides[0].starts.shape.count() as u64
    }

    /// # Safety
    /// The GPU's context is current, and the three addresses cover the matrices until the work ends.
    pub unsafe fn launch(&self, stream: CUstream, buffers: &[usize]) -> Result<()> {
        let kind = match self.dtype {
            DType::F16 => cudaDataType_t::CUDA_R_16F,
            DType::BF16 => cudaDataType_t::CUDA_R_16BF,
            DType::F64 => cudaDataType_t::CUDA_R_64F,
            _ => cudaDataType_t::CUDA_R_32F,
        };
        let (compute, one): (_, *const c_void) = match self.dtype {
            DType::F64 => (cublasComputeType_t::CUBLAS_COMPUTE_64F, std::ptr::from_ref(&1.0_f64).cast()),
            _ => (cublasComputeType_t::CUBLAS_COMPUTE_32F, std::ptr::from_ref(&1.0_f32).cast()),
        };
        let (zero, [m, n, k], [left, right]) = (std::ptr::from_ref(&0_u64).cast(), self.sizes, &self.sides);
        let at = |buffer: usize, element: i64| {
            (buffers[buffer] + element as usize * self.dtype.size()) as *mut c_void
        };
        let (matrix, locked) = (i64::from(m) * i64::from(n), self.handle.lock());
        let handle = *locked as sys::cublasHandle_t;
        // SAFETY: the handle is ours while it is locked, and the stream is valid.
        check(unsafe { sys::cublasSetStream_v2(handle, stream.cast()) }, "cublasSetStream")?;
        for (call, (left_start, right_start)) in
            (0..).zip(left.starts.positions().zip(right.starts.positions()))
        {
            #[rustfmt::skip]
            // SAFETY: as the caller promises.
            let code = unsafe {
                sys::cublasGemmStridedBatchedEx(
                    handle, right.operation, left.operation, n, m, k, one,
                    at(1, right_start), kind, right.leading, right.batch_step,
                    at(0, left_start), kind, left.leading, left.batch_step, zero,
                    at(2, call * matrix * i64::from(self.batch)), kind, n, matrix,
                    self.batch, compute, sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
                )
            };
            check(code, "cublasGemmStridedBatchedEx")?;
        }
        Ok(())
    }
}
