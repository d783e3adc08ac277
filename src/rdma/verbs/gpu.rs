//! What a card needs of a GPU: its place on the bus, its memory as a dma-buf, and a flush.

use std::ffi::CStr;
use std::os::fd::{FromRawFd, OwnedFd};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use crate::device::cuda::{Gpu, check};
use crate::error::{Result, ensure};

/// Its bus address, as sysfs writes it.
pub fn place_of_gpu(gpu: &Gpu) -> Option<String> {
    let mut text = [0_u8; 32];
    // SAFETY: the device came from the driver, and the text has that room and more.
    let code =
        unsafe { sys::cuDeviceGetPCIBusId(text.as_mut_ptr().cast(), text.len() as i32 - 1, gpu.raw()) };
    check(code, "cuDeviceGetPCIBusId").ok()?;
    Some(CStr::from_bytes_until_nul(&text).ok()?.to_string_lossy().to_lowercase())
}

/// A dma-buf of the pages around these bytes, and where in it they start.
pub fn export(gpu: &Gpu, address: usize, len: usize) -> Result<(OwnedFd, u64)> {
    let has_it = gpu.attribute(Attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED)? != 0;
    ensure!(has_it, Unsupported, "the GPU's driver does not export one");
    // SAFETY: it only reads a number.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let (offset, mut fd) = (address % page, -1);
    let (start, size) = ((address - offset) as u64, (offset + len).next_multiple_of(page));
    let kind = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
    let _current = gpu.make_current_to_create()?;
    // SAFETY: this kind of handle is a descriptor, which is then ours.
    unsafe {
        check(
            sys::cuMemGetHandleForAddressRange((&raw mut fd).cast(), start, size, kind, 0),
            "cuMemGetHandleForAddressRange",
        )?;
        Ok((OwnedFd::from_raw_fd(fd), offset as u64))
    }
}

/// Makes synchronous copies to this allocation end before they return, so that a card sees them.
pub fn synchronise_copies(gpu: &Gpu, address: usize) {
    let (on, which) = (1_u32, sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS);
    // SAFETY: the attribute is an unsigned int. Memory that is mapped by hand refuses it.
    gpu.clean_up("cuPointerSetAttribute", || unsafe {
        sys::cuPointerSetAttribute((&raw const on).cast(), which, address as u64)
    });
}

/// Whether a card's writes reach this GPU's kernels only after a flush, and the host can ask for one.
pub fn needs_flush(gpu: &Gpu) -> Result<bool> {
    const ORDERED_FOR_OWNER: i32 = 100;
    const HOST_CAN_FLUSH: i32 = 1;
    Ok(gpu.attribute(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING)? < ORDERED_FOR_OWNER
        && gpu.attribute(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS)?
            & HOST_CAN_FLUSH
            != 0)
}

pub fn flush(gpu: &Gpu) -> Result<()> {
    let target = sys::CUflushGPUDirectRDMAWritesTarget::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX;
    let scope = sys::CUflushGPUDirectRDMAWritesScope::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER;
    let _current = gpu.make_current_beside_captures()?;
    // SAFETY: the GPU's context is current.
    check(unsafe { sys::cuFlushGPUDirectRDMAWrites(target, scope) }, "cuFlushGPUDirectRDMAWrites")
}
