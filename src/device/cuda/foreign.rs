//! Memory that the caller allocated: what it is, and pinning it.

use std::collections::BTreeMap;
use std::ffi::c_void;

use cudarc::driver::sys::{self, CUmemorytype, CUpointer_attribute as Attribute};
use parking_lot::Mutex;

use super::{Gpu, check};
use crate::diagnostics::fault::{self, FaultSite};
use crate::error::{Result, ensure};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Residence {
    Pageable,
    Pinned,
    /// The GPU's index.
    Gpu(usize),
}

/// What we have pinned, for all GPUs: by start, the end and the number of users.
/// CUDA pins a byte only once, and does not count.
static PINNED: Mutex<BTreeMap<usize, (usize, usize)>> = Mutex::new(BTreeMap::new());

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

    /// Pins the range, unless the program has.
    ///
    /// # Safety
    /// The range is host memory that stays mapped while the result lives.
    pub unsafe fn pin(&'static self, address: usize, len: usize) -> Result<Option<Pinning>> {
        let (mut pinned, end) = (PINNED.lock(), address + len);
        if let Some((&start, (its_end, users))) = pinned.range_mut(..end).next_back()
            && address < *its_end
        {
            ensure!(
                start <= address && end <= *its_end,
                InvalidArgument,
                "the host memory {address:#x}..{end:#x} partly overlaps {start:#x}..{its_end:#x}, which another buffer has adopted; adopt the larger range first, or pin it all yourself"
            );
            *users += 1;
            return Ok(Some(Pinning { gpu: self, address: start }));
        }
        if self.residence(address)? == Residence::Pinned && self.residence(end - 1)? == Residence::Pinned {
            return Ok(None);
        }
        fault::check(FaultSite::Registration)?;
        let _current = self.make_current_to_create()?;
        // SAFETY: the caller keeps the range mapped while it is pinned.
        let code =
            unsafe { sys::cuMemHostRegister_v2(address as *mut _, len, sys::CU_MEMHOSTREGISTER_PORTABLE) };
        check(code, "cuMemHostRegister").map_err(|cause| {
            cause.context(format_args!(
                "cannot pin {address:#x}..{end:#x}, which must be writable, no mapped file, and pinned by the program wholly or not at all"
            ))
        })?;
        pinned.insert(address, (end, 1));
        Ok(Some(Pinning { gpu: self, address }))
    }
}

impl Drop for Pinning {
    fn drop(&mut self) {
        let mut pinned = PINNED.lock();
        if let Some((_, users @ 2..)) = pinned.get_mut(&self.address) {
            return *users -= 1;
        }
        pinned.remove(&self.address);
        // SAFETY: `pin` registered this address.
        self.gpu
            .clean_up("cuMemHostUnregister", || unsafe { sys::cuMemHostUnregister(self.address as *mut _) });
    }
}
