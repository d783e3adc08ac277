//! Another process's memory in this one: part of a memfd, or GPU memory by CUDA IPC.

use std::any::Any;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use cudarc::driver::sys;

use crate::device::cpu::grow_file;
use crate::device::cuda::{Gpu, check};
use crate::error::{Error, Result, ensure};
use crate::os::descriptor::memory_file;
use crate::sync::wait::uncancelled;

pub type IpcHandle = [u8; 64];

/// It stays mapped while a clone lives.
#[derive(Clone)]
pub struct MappedRegion {
    address: usize,
    len: usize,
    _mapping: Arc<dyn Any + Send + Sync>,
}

/// How many [`Pages`] there are.
static MAPPINGS: AtomicUsize = AtomicUsize::new(0);

/// Fails once we hold this many eighths of the mappings that the process may have. With none left, the
/// program could neither start a thread nor grow its heap.
fn check_room(eighths: usize) -> Result<()> {
    static MOST: LazyLock<usize> = LazyLock::new(|| {
        let setting = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap_or_default();
        setting.trim().parse().unwrap_or(65_530)
    });
    let (held, most) = (MAPPINGS.load(Ordering::Relaxed), *MOST);
    ensure!(
        held < most / 8 * eighths,
        Limit,
        "shm holds {held} of the {most} mappings that this process may have; raise vm.max_map_count"
    );
    Ok(())
}

/// A region that is not mapped is still served, so loans leave room for channels.
pub fn check_room_for_loan() -> Result<()> {
    check_room(4)
}

struct Pages {
    address: usize,
    len: usize,
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and its last user has gone.
        unsafe { libc::munmap(self.address as *mut _, self.len) };
        MAPPINGS.fetch_sub(1, Ordering::Relaxed);
    }
}

struct Imported {
    gpu: &'static Gpu,
    address: u64,
}

impl Drop for Imported {
    fn drop(&mut self) {
        // SAFETY: we opened it, and its last user has gone.
        let close = || unsafe { sys::cuIpcCloseMemHandle(self.address) };
        uncancelled(|| self.gpu.clean_up("cuIpcCloseMemHandle", close));
    }
}

/// Zeroed shared memory that has no name and can never shrink.
pub fn anonymous_file(len: usize) -> Result<File> {
    let file = memory_file(c"gpurdma-channel")
        .map_err(|cause| Error::os("create shared memory for a connection", cause))?;
    grow_file(&file, len as u64)?;
    Ok(file)
}

/// The start and the length of the allocation around `address`. The context is current.
fn allocation_of(address: u64) -> Result<(u64, u64)> {
    let (mut start, mut len) = (0, 0);
    // SAFETY: the outputs are live.
    check(unsafe { sys::cuMemGetAddressRange_v2(&mut start, &mut len, address) }, "cuMemGetAddressRange")?;
    Ok((start, len as u64))
}

/// What another process needs to map GPU memory: a handle, and the offset of `address` behind it.
pub fn export(gpu: &Gpu, address: u64, len: u64) -> Result<(IpcHandle, u64)> {
    let _current = gpu.make_current_to_create()?;
    let (start, room) = allocation_of(address)?;
    ensure!(address - start + len <= room, Unsupported, "the memory spans several allocations");
    let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
    // SAFETY: the context is current and the output is live.
    check(unsafe { sys::cuIpcGetMemHandle(&mut handle, start) }, "cuIpcGetMemHandle")?;
    Ok((handle.reserved.map(|byte| byte as u8), address - start))
}

fn ensure_within(offset: u64, len: u64, room: u64) -> Result<()> {
    let fits = offset.checked_add(len).is_some_and(|end| end <= room);
    ensure!(fits, Format, "the peer names {len} bytes at offset {offset} of memory that has {room}");
    Ok(())
}

impl MappedRegion {
    pub fn of_file(file: &File, offset: u64, len: u64, writable: bool) -> Result<Self> {
        check_room(7)?;
        // SAFETY: both calls only ask.
        let (seals, page) =
            unsafe { (libc::fcntl(file.as_raw_fd(), libc::F_GET_SEALS), libc::sysconf(libc::_SC_PAGESIZE)) };
        // Touching a page that the peer has cut off would raise SIGBUS.
        ensure!(
            seals >= 0 && seals & libc::F_SEAL_SHRINK != 0,
            Format,
            "the peer's shared memory could shrink"
        );
        ensure_within(
            offset,
            len,
            file.metadata().map_err(|cause| Error::os("examine shared memory", cause))?.len(),
        )?;
        let lead = offset % page as u64;
        let protection = libc::PROT_READ | if writable { libc::PROT_WRITE } else { 0 };
        let (whole, start) = ((lead + len) as usize, (offset - lead) as i64);
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let address = unsafe {
            libc::mmap(std::ptr::null_mut(), whole, protection, libc::MAP_SHARED, file.as_raw_fd(), start)
        };
        if address == libc::MAP_FAILED {
            return Err(Error::errno("map shared memory"));
        }
        MAPPINGS.fetch_add(1, Ordering::Relaxed);
        let pages = Pages { address: address as usize, len: whole };
        Ok(Self { address: pages.address + lead as usize, len: len as usize, _mapping: Arc::new(pages) })
    }

    pub fn of_gpu(gpu: &'static Gpu, handle: &IpcHandle, offset: u64, len: u64) -> Result<Self> {
        let (_current, mut address) = (gpu.make_current_to_create()?, 0);
        let handle = sys::CUipcMemHandle { reserved: handle.map(|byte| byte as _) };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: the context is current and the output is live. The driver checks the handle.
        check(unsafe { sys::cuIpcOpenMemHandle_v2(&mut address, handle, flags) }, "cuIpcOpenMemHandle")?;
        let imported = Imported { gpu, address };
        let (start, room) = allocation_of(address)?;
        ensure_within(offset, len, start + room - address)?;
        Ok(Self { address: (address + offset) as usize, len: len as usize, _mapping: Arc::new(imported) })
    }

    /// GPU memory of this very process, which CUDA IPC refuses to open.
    pub fn of_own(address: u64, len: u64) -> Self {
        Self { address: address as usize, len: len as usize, _mapping: Arc::new(()) }
    }

    pub fn part(&self, offset: u64, len: u64) -> Result<Self> {
        ensure_within(offset, len, self.len as u64)?;
        Ok(Self { address: self.address + offset as usize, len: len as usize, ..self.clone() })
    }

    #[inline(always)]
    pub fn address(&self) -> usize {
        self.address
    }

    pub fn len(&self) -> usize {
        self.len
    }
}
