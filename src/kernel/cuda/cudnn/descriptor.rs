//! cuDNN's one kind of object: a descriptor, which gets attributes and is then finalised.

use std::ffi::{CStr, c_void};
use std::marker::PhantomData;

use cudarc::cudnn::sys::cudnnBackendAttributeType_t::{self as Type, *};
use cudarc::cudnn::sys::{self, cudnnBackendAttributeName_t as Name, cudnnBackendDescriptorType_t as Kind};

use super::library::library;
use crate::error::{Error, Result, Status};

const HOST_ALLOCATION_FAILED: u32 =
    sys::cudnnStatus_t::CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED as u32;

pub fn check(code: u32, what: impl std::fmt::Debug) -> Result<()> {
    let status = match code {
        0 => return Ok(()),
        HOST_ALLOCATION_FAILED => Status::OutOfMemory,
        3000..4000 => Status::Unsupported,
        _ => Status::Device,
    };
    let mut text = [0_u8; 512];
    // SAFETY: it writes at most that many bytes.
    unsafe { (library()?.last_error)(text.as_mut_ptr().cast(), text.len() - 1) };
    let text = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
    Err(Error::new(status, format_args!("cuDNN gave {} for {what:?}: {}", code, text.trim())))
}

/// What an attribute's elements can be.
pub trait AttributeElement {
    const TYPE: Type;
}

macro_rules! elements {
    ($($element:ty => $code:ident),+) => {$(
        impl AttributeElement for $element {
            const TYPE: Type = $code;
        }
    )+};
}
elements!(
    i64 => CUDNN_TYPE_INT64, bool => CUDNN_TYPE_BOOLEAN, u8 => CUDNN_TYPE_CHAR, f32 => CUDNN_TYPE_FLOAT,
    usize => CUDNN_TYPE_VOID_PTR, Descriptor => CUDNN_TYPE_BACKEND_DESCRIPTOR,
    sys::cudnnHandle_t => CUDNN_TYPE_HANDLE, sys::cudnnDataType_t => CUDNN_TYPE_DATA_TYPE,
    sys::cudnnPointwiseMode_t => CUDNN_TYPE_POINTWISE_MODE, sys::cudnnReduceTensorOp_t => CUDNN_TYPE_REDUCTION_OPERATOR_TYPE,
    sys::cudnnBackendHeurMode_t => CUDNN_TYPE_HEUR_MODE, sys::cudnnConvolutionMode_t => CUDNN_TYPE_CONVOLUTION_MODE,
    Note => CUDNN_TYPE_NUMERICAL_NOTE
);

/// A `cudnnBackendNumericalNote_t`, of which a newer cuDNN may have more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Note(pub u32);

/// The value of an attribute, which is borrowed.
#[derive(Clone, Copy)]
pub struct AttributeValue<'a>(Type, usize, *const c_void, PhantomData<&'a ()>);

pub fn list<T: AttributeElement>(elements: &[T]) -> AttributeValue<'_> {
    AttributeValue(T::TYPE, elements.len(), elements.as_ptr().cast(), PhantomData)
}

pub fn one<T: AttributeElement>(element: &T) -> AttributeValue<'_> {
    list(std::slice::from_ref(element))
}

#[repr(transparent)]
pub struct Descriptor(sys::cudnnBackendDescriptor_t);

// SAFETY: once it is finalised, cuDNN only reads it.
unsafe impl Send for Descriptor {}
// SAFETY: it is shared only once it is finalised, and then cuDNN only reads it.
unsafe impl Sync for Descriptor {}

impl Descriptor {
    /// One for cuDNN to fill.
    pub fn empty(kind: Kind) -> Result<Self> {
        let mut raw = std::ptr::null_mut();
        // SAFETY: the output is live.
        check(unsafe { (library()?.create)(kind, &mut raw) }, kind).map(|()| Self(raw))
    }

    pub fn new(kind: Kind, attributes: &[(Name, AttributeValue)]) -> Result<Self> {
        let descriptor = Self::empty(kind)?;
        for &(name, AttributeValue(element, count, start, _)) in attributes {
            // SAFETY: the value has that many elements of that type, which cuDNN checks and copies.
            let code = unsafe { (library()?.set)(descriptor.0, name, element, count as i64, start) };
            check(code, name)?;
        }
        // SAFETY: the descriptor is ours.
        check(unsafe { (library()?.finalize)(descriptor.0) }, kind).map(|()| descriptor)
    }

    /// Fills as many of `elements` as the attribute has, and gives how many that is.
    pub fn get<T: AttributeElement>(&self, name: Name, elements: &mut [T]) -> Result<usize> {
        let (mut count, start) =
            (0, if elements.is_empty() { std::ptr::null_mut() } else { elements.as_mut_ptr().cast() });
        // SAFETY: there is room for that many elements of that type.
        let code =
            unsafe { (library()?.get)(self.0, name, T::TYPE, elements.len() as i64, &mut count, start) };
        check(code, name).map(|()| count as usize)
    }

    pub fn raw(&self) -> sys::cudnnBackendDescriptor_t {
        self.0
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: it is ours.
        let _ = library().map(|library| unsafe { (library.destroy)(self.0) });
    }
}
