//! Matrix products through cuBLASLt, found at run time. Its heuristics pick the kernel, so no timing can
//! change a result.

use std::collections::BTreeMap;
use std::ffi::c_void;

use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatrixLayoutAttribute_t::*;
use cudarc::cublaslt::sys::{self, cublasComputeType_t, cublasStatus_t, cudaDataType_t};
use cudarc::driver::sys::CUstream;
use parking_lot::Mutex;

use crate::device::cuda::{Gpu, entry_points, open_library, usable_versions};
use crate::device::{OptionalLibrary, heap};
use crate::dtype::DType;
use crate::error::{Result, bail, ensure, error};
use crate::fuse::Matmul;
use crate::kernel::StepArguments;
use crate::shape::{Dims, Layout};

/// What NVIDIA recommends for Hopper.
const MAX_WORKSPACE_BYTES: u64 = 32 << 20;
/// A workspace this small only counts tiles.
const COUNTER_BYTES: usize = 4 << 10;

type RawOperation = sys::cublasLtMatmulDesc_t;
type RawMatrix = sys::cublasLtMatrixLayout_t;
type RawWishes = sys::cublasLtMatmulPreference_t;

/// The most host memory that cuBLASLt takes to load, and then to set up a product.
const LOADING_BYTES: usize = 1 << 30;
const PRODUCT_BYTES: usize = 256 << 20;

entry_points! {
    create = "cublasLtCreate" (*mut usize) -> cublasStatus_t;
    create_operation = "cublasLtMatmulDescCreate" (*mut RawOperation, cublasComputeType_t, cudaDataType_t) -> cublasStatus_t;
    set_operation = "cublasLtMatmulDescSetAttribute" (RawOperation, sys::cublasLtMatmulDescAttributes_t, *const c_void, usize) -> cublasStatus_t;
    destroy_operation = "cublasLtMatmulDescDestroy" (RawOperation) -> cublasStatus_t;
    create_matrix = "cublasLtMatrixLayoutCreate" (*mut RawMatrix, cudaDataType_t, i64, i64, i64) -> cublasStatus_t;
    set_matrix = "cublasLtMatrixLayoutSetAttribute" (RawMatrix, sys::cublasLtMatrixLayoutAttribute_t, *const c_void, usize) -> cublasStatus_t;
    destroy_matrix = "cublasLtMatrixLayoutDestroy" (RawMatrix) -> cublasStatus_t;
    create_wishes = "cublasLtMatmulPreferenceCreate" (*mut RawWishes) -> cublasStatus_t;
    set_wishes = "cublasLtMatmulPreferenceSetAttribute" (RawWishes, sys::cublasLtMatmulPreferenceAttributes_t, *const c_void, usize) -> cublasStatus_t;
    destroy_wishes = "cublasLtMatmulPreferenceDestroy" (RawWishes) -> cublasStatus_t;
    choose = "cublasLtMatmulAlgoGetHeuristic" (
        usize, RawOperation, RawMatrix, RawMatrix, RawMatrix, RawMatrix, RawWishes, i32,
        *mut sys::cublasLtMatmulHeuristicResult_t, *mut i32
    ) -> cublasStatus_t;
    multiply = "cublasLtMatmul" (
        usize, RawOperation, *const c_void, *const c_void, RawMatrix, *const c_void, RawMatrix, *const c_void,
        *const c_void, RawMatrix, *mut c_void, RawMatrix, *const sys::cublasLtMatmulAlgo_t, usize, usize, CUstream
    ) -> cublasStatus_t;
}

fn library() -> Result<&'static Library> {
    static LIBRARY: OptionalLibrary<Library> = OptionalLibrary::new("cuBLAS", LOADING_BYTES);
    LIBRARY.get_or_load(|| {
        let remedy = "install the CUDA toolkit or the nvidia-cublas wheel, and put its folder on LD_LIBRARY_PATH or in CUDA_HOME";
        // SAFETY: the types are those of cublasLt.h.
        open_library("cublasLt", usable_versions())
            .and_then(|loaded| unsafe { Library::bind(loaded) }.ok())
            .ok_or_else(|| error!(Unavailable, "libcublasLt was not found, so matmul cannot run on a GPU; {remedy}"))
    })
}

pub fn is_available() -> bool {
    library().is_ok()
}

fn check(code: cublasStatus_t, name: &str) -> Result<()> {
    match code {
        cublasStatus_t::CUBLAS_STATUS_SUCCESS => Ok(()),
        cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED => bail!(OutOfMemory, "{name} found no room on the GPU"),
        _ => bail!(Device, "{name} failed with {code:?}"),
    }
}

/// A GPU's one handle, which any thread may use. Its context is current.
fn handle(gpu: &Gpu) -> Result<usize> {
    static HANDLES: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());
    let (mut handles, mut raw) = (HANDLES.lock(), 0);
    if let Some(&handle) = handles.get(&gpu.index) {
        return Ok(handle);
    }
    // SAFETY: the output is live.
    check(unsafe { (library()?.create)(&mut raw) }, "cublasLtCreate")?;
    Ok(*handles.entry(gpu.index).or_insert(raw))
}

/// One of the library's descriptors, with attributes named by `A`.
struct BlasDescriptor<T, A> {
    raw: *mut T,
    set: unsafe extern "C" fn(*mut T, A, *const c_void, usize) -> cublasStatus_t,
    destroy: unsafe extern "C" fn(*mut T) -> cublasStatus_t,
}

type MatmulDescriptor = BlasDescriptor<sys::cublasLtMatmulDescOpaque_t, sys::cublasLtMatmulDescAttributes_t>;
type MatrixLayout = BlasDescriptor<sys::cublasLtMatrixLayoutOpaque_t, sys::cublasLtMatrixLayoutAttribute_t>;

// SAFETY: a descriptor is plain host memory, and changes only through `&mut`.
unsafe impl<T, A> Send for BlasDescriptor<T, A> {}
// SAFETY: a shared reference only reads the descriptor.
unsafe impl<T, A> Sync for BlasDescriptor<T, A> {}

impl<T, A> BlasDescriptor<T, A> {
    fn new(
        create: impl FnOnce(*mut *mut T) -> cublasStatus_t,
        set: unsafe extern "C" fn(*mut T, A, *const c_void, usize) -> cublasStatus_t,
        destroy: unsafe extern "C" fn(*mut T) -> cublasStatus_t,
    ) -> Result<Self> {
        let mut raw = std::ptr::null_mut();
        check(create(&mut raw), "making a cuBLASLt descriptor").map(|()| Self { raw, set, destroy })
    }

    fn set<V: Copy>(&mut self, attribute: A, value: V) -> Result<()> {
        // SAFETY: the library checks the value's size, and copies it.
        check(
            unsafe { (self.set)(self.raw, attribute, (&raw const value).cast(), size_of::<V>()) },
            "setting a cuBLASLt attribute",
        )
    }
}

impl<T, A> Drop for BlasDescriptor<T, A> {
    fn drop(&mut self) {
        // SAFETY: it is ours.
        let _ = unsafe { (self.destroy)(self.raw) };
    }
}

fn data_type(dtype: DType) -> cudaDataType_t {
    match dtype {
        DType::F16 => cudaDataType_t::CUDA_R_16F,
        DType::BF16 => cudaDataType_t::CUDA_R_16BF,
        DType::F64 => cudaDataType_t::CUDA_R_64F,
        _ => cudaDataType_t::CUDA_R_32F,
    }
}

fn narrow(size: i64) -> Result<i32> {
    i32::try_from(size).map_err(|_| {
        error!(Limit, "a matrix on a GPU is limited to sizes and strides below 2^31, not {size}")
    })
}

/// One of the three arrays of matrices. The library sees each transposed: row-major `left @ right` is its
/// `right @ left`.
struct MatmulArray {
    matrix: MatrixLayout,
    is_transposed: bool,
    /// Where each call's first matrix lies.
    starts: Layout,
    element_bytes: usize,
    alignment: u32,
}

impl MatmulArray {
    /// `layout` has the batch axes, of which one call takes those from `first` on, and then rows and columns.
    fn new(dtype: DType, layout: Layout, first: usize, alignment: usize) -> Result<Self> {
        let rank = layout.shape.len() - 2;
        let ([rows, columns], [row_step, column_step]) =
            ([0, 1].map(|at| layout.shape[rank + at]), [0, 1].map(|at| layout.strides[rank + at]));
        let is_transposed = column_step != 1 || row_step < columns && rows > 1;
        let (length, lines, leading) = if is_transposed {
            (rows, columns, column_step.max(rows))
        } else {
            (columns, rows, row_step.max(columns))
        };
        let (starts, batch) = (axes_of(&layout, 0..first), axes_of(&layout, first..rank).collapsed());
        let batch_step = batch.strides.first().copied().unwrap_or(0);
        [length, lines, leading].into_iter().try_for_each(|size| narrow(size).map(drop))?;
        let library = library()?;
        let mut matrix = BlasDescriptor::new(
            // SAFETY: the output is live.
            |raw| unsafe { (library.create_matrix)(raw, data_type(dtype), length, lines, leading) },
            library.set_matrix,
            library.destroy_matrix,
        )?;
        matrix.set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, narrow(batch.shape.count())?)?;
        matrix.set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, batch_step)?;
        let steps = starts.strides.iter().fold(layout.offset | batch_step, |bits, step| bits | step);
        let alignment = 1 << ((steps as usize * dtype.size()) | alignment).trailing_zeros();
        Ok(Self { matrix, is_transposed, starts, element_bytes: dtype.size(), alignment })
    }

    fn addresses(&self, buffer: usize) -> impl Iterator<Item = *mut c_void> {
        self.starts
            .positions()
            .map(move |start| (buffer + start as usize * self.element_bytes) as *mut c_void)
    }
}

fn axes_of(layout: &Layout, axes: std::ops::Range<usize>) -> Layout {
    let pick = |dims: &Dims| dims[axes.clone()].iter().copied().collect();
    Layout { shape: pick(&layout.shape), strides: pick(&layout.strides), offset: layout.offset }
}

pub struct Product {
    handle: usize,
    /// Locked from setting the bias's address to the launch.
    operation: Mutex<MatmulDescriptor>,
    /// Left, right and the result.
    sides: [MatmulArray; 3],
    choice: sys::cublasLtMatmulHeuristicResult_t,
    is_f64: bool,
    has_bias: bool,
}

impl Product {
    pub fn new(gpu: &Gpu, product: &Matmul) -> Result<Self> {
        let &Matmul { dtype, result, has_bias, allows_tf32, alignments, batch, m, n, k, sides } = product;
        let _current = gpu.make_current_beside_captures()?;
        let library = library()?;
        heap::check_free(PRODUCT_BYTES, "cuBLAS")?;
        let handle = handle(gpu)?;
        let shaped = |matrix: [i64; 2]| batch.iter().copied().chain(matrix).collect();
        let [left, right] = [(sides[0], [m, k]), (sides[1], [k, n])]
            .map(|((offset, strides), matrix)| Layout { shape: shaped(matrix), strides, offset });
        // One call takes as many of the inner batch axes as have one step between matrices.
        let is_one_step = |&first: &usize| {
            [left, right].iter().all(|side| axes_of(side, first..batch.len()).collapsed().shape.len() <= 1)
        };
        let first = (0..batch.len()).find(is_one_step).unwrap_or(batch.len());
        let sides = [
            MatmulArray::new(dtype, left, first, alignments[0])?,
            MatmulArray::new(dtype, right, first, alignments[1])?,
            MatmulArray::new(result, Layout::dense(shaped([m, n])), first, 16)?,
        ];
        let compute = match dtype {
            DType::F64 => cublasComputeType_t::CUBLAS_COMPUTE_64F,
            DType::F32 if allows_tf32 => cublasComputeType_t::CUBLAS_COMPUTE_32F_FAST_TF32,
            _ => cublasComputeType_t::CUBLAS_COMPUTE_32F,
        };
        let mut operation = BlasDescriptor::new(
            // SAFETY: the output is live.
            |raw| unsafe { (library.create_operation)(raw, compute, data_type(dtype.accumulator())) },
            library.set_operation,
            library.destroy_operation,
        )?;
        operation.set(CUBLASLT_MATMUL_DESC_TRANSA, i32::from(sides[1].is_transposed))?;
        operation.set(CUBLASLT_MATMUL_DESC_TRANSB, i32::from(sides[0].is_transposed))?;
        if has_bias {
            operation.set(CUBLASLT_MATMUL_DESC_EPILOGUE, sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS)?;
        }
        let choice = Self::choose(handle, &operation, &sides).map_err(|cause| {
            cause.context(format_args!("a product of {batch} x [{m},{k}] @ [{k},{n}] in {dtype}"))
        })?;
        Ok(Self {
            handle,
            operation: Mutex::new(operation),
            sides,
            choice,
            is_f64: dtype == DType::F64,
            has_bias,
        })
    }

    fn choose(
        handle: usize,
        operation: &MatmulDescriptor,
        [left, right, result]: &[MatmulArray; 3],
    ) -> Result<sys::cublasLtMatmulHeuristicResult_t> {
        let library = library()?;
        let mut wishes = BlasDescriptor::new(
            // SAFETY: the output is live.
            |raw| unsafe { (library.create_wishes)(raw) },
            library.set_wishes,
            library.destroy_wishes,
        )?;
        // Partial sums stay in f32, and are added in a fixed order.
        wishes.set(
            CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
            sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE,
        )?;
        wishes.set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, right.alignment)?;
        wishes.set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, left.alignment)?;
        wishes.set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, result.alignment)?;
        wishes.set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, result.alignment)?;
        let [a, b, c] = [right, left, result].map(|side| side.matrix.raw);
        let mut best_within = |workspace_bytes: u64| -> Result<sys::cublasLtMatmulHeuristicResult_t> {
            wishes.set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes)?;
            // SAFETY: zeros are a valid result. The descriptors and the outputs are live.
            unsafe {
                let (mut choice, mut count) = (std::mem::zeroed(), 0);
                let code = (library.choose)(
                    handle,
                    operation.raw,
                    a,
                    b,
                    c,
                    c,
                    wishes.raw,
                    1,
                    &mut choice,
                    &mut count,
                );
                check(code, "cublasLtMatmulAlgoGetHeuristic")?;
                ensure!(count > 0, Unsupported, "cuBLASLt has no kernel for it");
                Ok(choice)
            }
        };
        let best = best_within(MAX_WORKSPACE_BYTES)?;
        // Clearing the counters takes a launch of its own, which no other can overlap.
        let has_counters = (1..=COUNTER_BYTES).contains(&best.workspaceSize);
        Ok(if has_counters { best_within(0).unwrap_or(best) } else { best })
    }

    pub fn calls(&self) -> u64 {
        self.sides[0].starts.shape.count() as u64
    }

    pub fn scratch_bytes(&self) -> usize {
        self.choice.workspaceSize
    }

    /// # Safety
    /// The GPU's context is current, and the addresses cover the matrices and the scratch until the work ends.
    pub unsafe fn launch(
        &self,
        stream: CUstream,
        StepArguments { buffers, scratch, .. }: StepArguments,
    ) -> Result<()> {
        let one: *const c_void = if self.is_f64 {
            std::ptr::from_ref(&1.0_f64).cast()
        } else {
            std::ptr::from_ref(&1.0_f32).cast()
        };
        let (zero, [left, right, result]) = (std::ptr::from_ref(&0_u64).cast(), &self.sides);
        let mut operation = self.operation.lock();
        if self.has_bias {
            operation.set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, buffers[2])?;
        }
        let operands = left.addresses(buffers[0]).zip(right.addresses(buffers[1]));
        for ((b, a), c) in operands.zip(result.addresses(buffers[buffers.len() - 1])) {
            #[rustfmt::skip]
            // SAFETY: the descriptors are live, and the addresses cover the matrices and the scratch.
            let code = unsafe {
                (library()?.multiply)(
                    self.handle, operation.raw, one, a, right.matrix.raw, b, left.matrix.raw, zero,
                    c, result.matrix.raw, c, result.matrix.raw,
                    &self.choice.algo, scratch, self.scratch_bytes(), stream,
                )
            };
            check(code, "cublasLtMatmul")?;
        }
        Ok(())
    }
}
