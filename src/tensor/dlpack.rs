//! DLPack: tensors shared with other libraries, without a copy.

use std::ffi::c_void;
use std::sync::Arc;

use super::import::Export;
use super::watch::Watch;
use super::{Context, Tensor};
use crate::device::{Access, Gate, heap};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::graph::Place;
use crate::shape::{self, MAX_RANK, ShapeError};

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const CUDA_MANAGED: i32 = 13;
const READ_ONLY: u64 = 1;

#[repr(C)]
pub struct Description {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    rank: i32,
    dtype: Encoding,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
struct Encoding {
    code: u8,
    bits: u8,
    lanes: u16,
}

type Deleter<T> = Option<unsafe extern "C" fn(*mut T)>;

/// `DLManagedTensor`.
#[repr(C)]
pub struct Legacy {
    description: Description,
    manager: *mut c_void,
    deleter: Deleter<Self>,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
pub struct Versioned {
    version: [u32; 2],
    manager: *mut c_void,
    deleter: Deleter<Self>,
    flags: u64,
    description: Description,
}

/// One of the two structs that carry a description with its owner.
pub trait Managed: Sized + 'static {
    /// Whether it can say that the memory is read-only.
    const HAS_FLAGS: bool;

    fn new(description: Description, deleter: Deleter<Self>, read_only: bool) -> Self;
    /// The description, the deleter and whether it is read-only.
    fn parts(&self) -> Result<(&Description, Deleter<Self>, bool)>;
}

impl Managed for Legacy {
    const HAS_FLAGS: bool = false;

    fn new(description: Description, deleter: Deleter<Self>, _: bool) -> Self {
        Self { description, manager: std::ptr::null_mut(), deleter }
    }

    fn parts(&self) -> Result<(&Description, Deleter<Self>, bool)> {
        Ok((&self.description, self.deleter, false))
    }
}

impl Managed for Versioned {
    const HAS_FLAGS: bool = true;

    fn new(description: Description, deleter: Deleter<Self>, read_only: bool) -> Self {
        Self {
            version: [1, 0],
            manager: std::ptr::null_mut(),
            deleter,
            flags: if read_only { READ_ONLY } else { 0 },
            description,
        }
    }

    fn parts(&self) -> Result<(&Description, Deleter<Self>, bool)> {
        let [major, minor] = self.version;
        ensure!(
            major == 1,
            Unsupported,
            "the tensor is of DLPack {major}.{minor}, and only 1.x is known; is it a DLManagedTensor without a version?"
        );
        Ok((&self.description, self.deleter, self.flags & READ_ONLY != 0))
    }
}

fn encoding(dtype: DType) -> Encoding {
    let code = match dtype {
        DType::I32 | DType::I64 => 0,
        DType::U8 => 1,
        DType::F16 | DType::F32 | DType::F64 => 2,
        DType::BF16 => 4,
        DType::Bool => 6,
    };
    Encoding { code, bits: dtype.size() as u8 * 8, lanes: 1 }
}

/// The struct comes first, so that its address is the whole's.
#[repr(C)]
struct Exported<M> {
    managed: std::mem::MaybeUninit<M>,
    place: Place,
    _export: Option<Arc<Export>>,
}

/// Takes the tensor over, and calls its deleter when done. If this fails, it stays the caller's.
///
/// # Safety
/// `managed` is a valid DLPack tensor, whose contents are ready on the context's stream.
pub unsafe fn import<M: Managed>(context: &Arc<Context>, managed: *mut M) -> Result<Arc<Tensor>> {
    // SAFETY: `managed` is a valid DLPack tensor.
    let (given, deleter, read_only) = unsafe { managed.as_ref() }
        .ok_or_else(|| error!(InvalidArgument, "the DLPack tensor is null"))?
        .parts()?;
    let dtype = DType::ALL.into_iter().find(|&dtype| encoding(dtype) == given.dtype);
    let dtype = dtype
        .ok_or_else(|| error!(Unsupported, "gpurdma has no element type for DLPack's {:?}", given.dtype))?;
    let (device, (kind, index)) = (context.device(), (given.device_type, given.device_id));
    let at_home = if device.gpu().is_some() {
        [CUDA, CUDA_MANAGED].contains(&kind) && index as usize == device.index()
    } else {
        [CPU, CUDA_HOST].contains(&kind)
    };
    ensure!(
        at_home,
        InvalidArgument,
        "the DLPack tensor is on device {index} of type {kind}, but the scope is on {device}"
    );
    let rank = usize::try_from(given.rank)
        .ok()
        .filter(|&rank| rank <= MAX_RANK)
        .ok_or(ShapeError::Rank(given.rank as usize))?;
    ensure!(rank == 0 || !given.shape.is_null(), InvalidArgument, "the DLPack tensor's shape is null");
    let list = |numbers: *const i64| {
        // SAFETY: DLPack's arrays have an entry for each axis.
        (!numbers.is_null() && rank > 0).then(|| unsafe { std::slice::from_raw_parts(numbers, rank) })
    };
    let shape = shape::checked(list(given.shape).unwrap_or_default())?;
    let owner = managed as usize;
    // SAFETY: the producer's deleter, called once with its own struct.
    let release = deleter.map(|deleter| Box::new(move || unsafe { deleter(owner as *mut M) }) as _);
    let address = (given.data as usize).wrapping_add(given.byte_offset as usize);
    // SAFETY: the memory is the producer's to keep until its deleter is called.
    let tensor =
        unsafe { Tensor::over_address(context, dtype, shape, list(given.strides), address, release) }?;
    if let Some(place) = tensor.place().filter(|_| read_only) {
        place.span.storage.set_gate(Gate::ReadOnly("it was imported from a read-only DLPack tensor"));
    }
    Ok(tensor)
}

/// Ends an export.
///
/// # Safety
/// `managed` is from [`export`], and is not used again.
pub unsafe fn release<M>(managed: *mut M) {
    // SAFETY: it is the box that `export` leaked.
    drop(unsafe { Box::from_raw(managed.cast::<Exported<M>>()) });
}

/// Shares the tensor's memory until `deleter` calls [`release`]. Its contents are ready as for [`Tensor::lend`].
pub fn export<M: Managed>(
    context: &Context,
    tensor: &Tensor,
    deleter: unsafe extern "C" fn(*mut M),
) -> Result<*mut M> {
    heap::check()?;
    let place = tensor.lend(context, Access::Read)?;
    let read_only = place.span.storage.check_gate(Access::Write).is_err() || !place.layout.is_injective();
    ensure!(
        M::HAS_FLAGS || !read_only,
        WrongState,
        "{tensor} is read-only or repeats elements, which the older DLPack struct cannot say; use gpurdma_tensor_to_dlpack, or export gpurdma_op_copy of it"
    );
    place.span.storage.share();
    let export = (!read_only).then(|| {
        let export =
            Arc::new(Export { bytes: place.span.bytes.clone(), context: Arc::clone(tensor.context()) });
        Watch::of(&place.span).add_export(&export);
        export
    });
    let exported = Exported { managed: std::mem::MaybeUninit::uninit(), place, _export: export };
    let exported = Box::leak(Box::new(exported));
    let Place { dtype, layout, .. } = &exported.place;
    let description = Description {
        data: exported.place.address() as *mut c_void,
        device_type: if tensor.device().gpu().is_some() { CUDA } else { CPU },
        device_id: tensor.device().index() as i32,
        rank: layout.shape.len() as i32,
        dtype: encoding(*dtype),
        shape: layout.shape.as_ptr(),
        strides: layout.strides.as_ptr(),
        byte_offset: 0,
    };
    exported.managed.write(M::new(description, Some(deleter), read_only));
    Ok(std::ptr::from_mut(exported).cast())
}
