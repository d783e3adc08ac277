//! NCCL's entry points, found at run time. cudarc's search misses `libnccl.so.2`.

use std::ffi::{CStr, c_char, c_int, c_void};

use cudarc::driver::sys::CUstream;

use crate::device::OptionalLibrary;
use crate::device::cuda::entry_points;
use crate::error::{Result, ensure, error};
use crate::settings;

pub type Comm = *mut c_void;
pub const SUCCESS: c_int = 0;
pub const IN_PROGRESS: c_int = 7;
/// The first with communicators that never block.
const OLDEST: c_int = 21_403;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// `ncclConfig_t` as of [`OLDEST`]. Later versions give their new fields defaults.
#[repr(C)]
pub struct NcclConfig {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
    /// Where `cgaClusterSize` came to be.
    undefined: c_int,
}

impl NcclConfig {
    pub const NON_BLOCKING: Self = Self {
        size: size_of::<Self>(),
        magic: 0xcafe_beef,
        version: OLDEST as u32,
        blocking: 0,
        undefined: c_int::MIN,
    };
}

entry_points! {
    get_version = "ncclGetVersion" (*mut c_int) -> c_int;
    get_unique_id = "ncclGetUniqueId" (*mut UniqueId) -> c_int;
    get_error_string = "ncclGetErrorString" (c_int) -> *const c_char;
    get_last_error = "ncclGetLastError" (Comm) -> *const c_char;
    get_async_error = "ncclCommGetAsyncError" (Comm, *mut c_int) -> c_int;
    init_rank = "ncclCommInitRankConfig" (*mut Comm, c_int, UniqueId, c_int, *const NcclConfig) -> c_int;
    finalize = "ncclCommFinalize" (Comm) -> c_int;
    destroy = "ncclCommDestroy" (Comm) -> c_int;
    abort = "ncclCommAbort" (Comm) -> c_int;
    all_reduce = "ncclAllReduce" (usize, usize, usize, c_int, c_int, Comm, CUstream) -> c_int;
    reduce_scatter = "ncclReduceScatter" (usize, usize, usize, c_int, c_int, Comm, CUstream) -> c_int;
    broadcast = "ncclBroadcast" (usize, usize, usize, c_int, c_int, Comm, CUstream) -> c_int;
    all_gather = "ncclAllGather" (usize, usize, usize, c_int, Comm, CUstream) -> c_int;
    group_start = "ncclGroupStart" () -> c_int;
    group_end = "ncclGroupEnd" () -> c_int;
    send = "ncclSend" (usize, usize, c_int, c_int, Comm, CUstream) -> c_int;
    receive = "ncclRecv" (usize, usize, c_int, c_int, Comm, CUstream) -> c_int;
}

impl Library {
    fn load() -> Result<Self> {
        let path = settings::text("GPURDMA_NCCL_LIBRARY").unwrap_or_else(|| "libnccl.so.2".into());
        // SAFETY: loading NCCL runs only its own initialisers.
        let library = unsafe { libloading::Library::new(&path).and_then(|loaded| Self::bind(loaded)) };
        let library = library.map_err(|cause| {
            let cause = std::error::Error::source(&cause).unwrap_or(&cause);
            error!(
                Unavailable,
                "no NCCL: {cause}; put libnccl.so.2 on LD_LIBRARY_PATH, or name it in GPURDMA_NCCL_LIBRARY"
            )
        })?;
        let mut version = 0;
        // SAFETY: the output is live.
        library.check(unsafe { (library.get_version)(&mut version) }, "ncclGetVersion")?;
        ensure!(
            version >= OLDEST,
            Unavailable,
            "no NCCL: {path} has version {version}, and {OLDEST} is needed; upgrade it"
        );
        Ok(library)
    }

    pub fn get() -> Result<&'static Self> {
        static LIBRARY: OptionalLibrary<Library> = OptionalLibrary::new("NCCL", 768 << 20);
        LIBRARY.get_or_load(Self::load)
    }

    pub fn check(&self, code: c_int, name: &str) -> Result<()> {
        if code == SUCCESS || code == IN_PROGRESS {
            return Ok(());
        }
        // SAFETY: both return static C strings, and the communicator is unused.
        let [meaning, detail] = unsafe {
            [(self.get_error_string)(code), (self.get_last_error)(std::ptr::null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        Err(error!(Network, "{name} failed: {meaning}. {detail}"))
    }
}
