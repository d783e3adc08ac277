//! Memory that the caller allocated: what it is, and pinning it.

use std::ffi::c_void;

use cudarc::driver::sys::{self, CUmemorytype, CUpointer_attribute as Attribute};

use super::{Gpu, check};
use crate::error::Result;
use crate::fault::{self, Site};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Residence {
    Pageable,
    Pinned,
    /// The GPU's index.
    Gpu(usize),
}

/// Host memory stays pinned while this lives.
pub struct Pinning {
    gpu: &'static Gpu,
    address: usize,
}

impl Gpu {
    pub fn residence(&self, address: usize) -> Result<Residence> {
        let (_current, mut kind, mut index) = (self.make_current()?, 0_u32, 0_i32);
        let mut asked =
            [Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL];
        let mut answers: [*mut c_void; 2] = [(&raw mut kind).cast(), (&raw mut index).cast()];
        // SAFETY: each answer has its attribute's type. An unknown address gives zeros.
        let code = unsafe {
            sys::cuPointerGetAttributes(2, asked.as_mut_ptr(), answers.as_mut_ptr(), address as u64)
        };
        check(code, "cuPointerGetAttributes")?;
        Ok(match kind {
            0 => Residence::Pageable,
            _ if kind == CUmemorytype::CU_MEMORYTYPE_HOST as u32 => Residence::Pinned,
            _ => Residence::Gpu(index as usize),
        })
    }

    /// # Safety
    /// The range is host memory that stays mapped while the result lives.
    pub unsafe fn pin(&'static self, address: usize, len: usize) -> Result<Pinning> {
        fault::check(Site::Registration)?;
        let _current = self.make_current_beside_captures()?;
        // SAFETY: as the caller promises.
        let code =
            unsafe { sys::cuMemHostRegister_v2(address as *mut _, len, sys::CU_MEMHOSTREGISTER_PORTABLE) };
        check(code, "cuMemHostRegister")?;
        Ok(Pinning { gpu: self, address })
    }
}

impl Drop for Pinning {
    fn drop(&mut self) {
        // SAFETY: `pin` registered this address.
        self.gpu
            .clean_up("cuMemHostUnregister", || unsafe { sys::cuMemHostUnregister(self.address as *mut _) });
    }
}
