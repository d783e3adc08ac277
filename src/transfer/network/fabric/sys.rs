//! The part of libfabric's interface that we use, found at run time.
//!
//! Its structs only grow at their ends, so each is declared as far as we read it. Most calls go through tables
//! of functions, in which the entries that we do not call are plain words here.

use std::ffi::{CStr, c_char, c_int, c_void};

use crate::device::OptionalLibrary;
use crate::error::{EMFILE_REMEDY, Result, ensure, error};

pub const MSG: u64 = 1 << 1;
pub const RMA: u64 = 1 << 2;
pub const READ: u64 = 1 << 8;
pub const WRITE: u64 = 1 << 9;
pub const RECV: u64 = 1 << 10;
pub const SEND: u64 = 1 << 11;
pub const REMOTE_READ: u64 = 1 << 12;
pub const REMOTE_WRITE: u64 = 1 << 13;
pub const COMPLETION: u64 = 1 << 24;
pub const INJECT_COMPLETE: u64 = 1 << 26;
pub const DELIVERY_COMPLETE: u64 = 1 << 28;
pub const SOURCE: u64 = 1 << 57;

pub const MR_LOCAL: c_int = 1 << 2;
pub const MR_VIRT_ADDR: c_int = 1 << 4;
pub const MR_ALLOCATED: c_int = 1 << 5;
pub const MR_PROV_KEY: c_int = 1 << 6;
pub const MR_ENDPOINT: c_int = 1 << 9;

pub const EP_RDM: c_int = 3;
pub const THREAD_DOMAIN: c_int = 3;
pub const PROGRESS_MANUAL: c_int = 2;
pub const CQ_FORMAT_MSG: c_int = 2;
pub const WAIT_NONE: c_int = 0;
pub const WAIT_FD: c_int = 3;
pub const GET_WAIT: c_int = 5;
pub const ENABLE: c_int = 6;
pub const ERROR_AVAILABLE: isize = -259;
pub const TRY_AGAIN: isize = -libc::EAGAIN as isize;
pub const ANY_ADDRESS: u64 = u64::MAX;

type OpContext = *mut c_void;

#[repr(C)]
pub struct Info {
    pub next: *mut Info,
    pub caps: u64,
    pub mode: u64,
    _addresses: [usize; 6],
    pub tx: *mut TxAttr,
    _rx: usize,
    pub ep_type: *mut c_int,
    pub domain: *mut DomainAttr,
    pub fabric: *mut FabricAttr,
}

#[repr(C)]
pub struct TxAttr {
    _before: [u64; 7],
    pub iov_limit: usize,
    pub rma_iov_limit: usize,
}

#[repr(C)]
pub struct DomainAttr {
    _domain: usize,
    pub name: *const c_char,
    pub threading: c_int,
    pub control_progress: c_int,
    pub data_progress: c_int,
    _resource_management: c_int,
    pub av_type: c_int,
    pub mr_mode: c_int,
    pub mr_key_size: usize,
}

#[repr(C)]
pub struct FabricAttr {
    _fabric: usize,
    _name: usize,
    pub provider: *mut c_char,
}

/// How every object starts.
#[repr(C)]
pub struct Fid {
    _class: usize,
    _context: usize,
    pub ops: &'static FidOps,
}

#[repr(C)]
pub struct FidOps {
    _size: usize,
    pub close: unsafe extern "C" fn(*mut Fid) -> c_int,
    pub bind: unsafe extern "C" fn(*mut Fid, *mut Fid, u64) -> c_int,
    pub control: unsafe extern "C" fn(*mut Fid, c_int, *mut c_void) -> c_int,
}

#[repr(C)]
pub struct Fabric {
    _fid: Fid,
    pub ops: &'static FabricOps,
}

#[repr(C)]
pub struct FabricOps {
    _size: usize,
    pub domain: unsafe extern "C" fn(*mut Fabric, *mut Info, *mut *mut Domain, OpContext) -> c_int,
    _unused: [usize; 3],
    pub try_wait: unsafe extern "C" fn(*mut Fabric, *mut *mut Fid, c_int) -> c_int,
}

#[repr(C)]
pub struct Domain {
    _fid: Fid,
    pub ops: &'static DomainOps,
    pub mr: &'static MrOps,
}

#[repr(C)]
pub struct DomainOps {
    _size: usize,
    pub av_open: unsafe extern "C" fn(*mut Domain, *mut AvAttr, *mut *mut Av, OpContext) -> c_int,
    pub cq_open: unsafe extern "C" fn(*mut Domain, *mut CqAttr, *mut *mut Cq, OpContext) -> c_int,
    pub endpoint: unsafe extern "C" fn(*mut Domain, *mut Info, *mut *mut Ep, OpContext) -> c_int,
}

#[repr(C)]
pub struct MrOps {
    _size: usize,
    /// The address, length, access, offset, requested key and flags.
    pub register:
        unsafe extern "C" fn(*mut Fid, usize, usize, u64, u64, u64, u64, *mut *mut Mr, OpContext) -> c_int,
}

#[repr(C)]
pub struct Mr {
    _fid: Fid,
    pub descriptor: u64,
    pub key: u64,
}

#[repr(C)]
#[derive(Default)]
pub struct AvAttr {
    pub kind: c_int,
    pub rx_context_bits: c_int,
    pub count: usize,
    pub rest: [usize; 4],
}

#[repr(C)]
pub struct Av {
    _fid: Fid,
    pub ops: &'static AvOps,
}

#[repr(C)]
pub struct AvOps {
    _size: usize,
    pub insert: unsafe extern "C" fn(*mut Av, *const u8, usize, *mut u64, u64, OpContext) -> c_int,
}

#[repr(C)]
#[derive(Default)]
pub struct CqAttr {
    pub size: usize,
    pub flags: u64,
    pub format: c_int,
    pub wait_object: c_int,
    pub rest: [usize; 2],
}

#[repr(C)]
pub struct Cq {
    _fid: Fid,
    pub ops: &'static CqOps,
}

#[repr(C)]
pub struct CqOps {
    _size: usize,
    pub read: unsafe extern "C" fn(*mut Cq, *mut CqEntry, usize) -> isize,
    _read_from: usize,
    pub read_error: unsafe extern "C" fn(*mut Cq, *mut CqError, u64) -> isize,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct CqEntry {
    pub context: u64,
    _flags: u64,
    pub len: usize,
}

#[repr(C)]
#[derive(Default)]
pub struct CqError {
    pub context: u64,
    _before: [u64; 6],
    pub code: c_int,
    _provider_code: c_int,
    _after: [u64; 4],
}

#[repr(C)]
pub struct Ep {
    _fid: Fid,
    _ops: usize,
    pub cm: &'static CmOps,
    pub msg: &'static MsgOps,
    pub rma: &'static RmaOps,
}

#[repr(C)]
pub struct CmOps {
    _before: [usize; 2],
    pub get_name: unsafe extern "C" fn(*mut Fid, *mut u8, *mut usize) -> c_int,
}

#[repr(C)]
pub struct MsgOps {
    _before: [usize; 3],
    pub receive: unsafe extern "C" fn(*mut Ep, *const Msg, u64) -> isize,
    _between: [usize; 2],
    pub send: unsafe extern "C" fn(*mut Ep, *const Msg, u64) -> isize,
}

#[repr(C)]
pub struct RmaOps {
    _before: [usize; 3],
    pub read: unsafe extern "C" fn(*mut Ep, *const RmaMsg, u64) -> isize,
    _between: [usize; 2],
    pub write: unsafe extern "C" fn(*mut Ep, *const RmaMsg, u64) -> isize,
}

#[repr(C)]
pub struct Msg {
    /// Addresses and lengths.
    pub local: *const [usize; 2],
    pub descriptors: *const u64,
    pub count: usize,
    pub address: u64,
    pub context: u64,
    pub data: u64,
}

#[repr(C)]
pub struct RmaMsg {
    pub local: *const [usize; 2],
    pub descriptors: *const u64,
    pub count: usize,
    pub address: u64,
    /// Addresses, lengths and keys.
    pub remote: *const [u64; 3],
    pub remote_count: usize,
    pub context: u64,
    pub data: u64,
}

pub struct Libfabric {
    /// Of the interface that we ask for.
    pub version: u32,
    pub get_info:
        unsafe extern "C" fn(u32, *const c_char, *const c_char, u64, *const Info, *mut *mut Info) -> c_int,
    pub duplicate_info: unsafe extern "C" fn(*const Info) -> *mut Info,
    pub free_info: unsafe extern "C" fn(*mut Info),
    pub open_fabric: unsafe extern "C" fn(*mut FabricAttr, *mut *mut Fabric, OpContext) -> c_int,
    error_text: unsafe extern "C" fn(c_int) -> *const c_char,
    _loaded: libloading::Library,
}

/// Runs `work`, and undoes what it does to signal handlers. The libraries of Omni-Path and TrueScale, which
/// many builds of libfabric load, take over those for crashes, SIGINT and SIGTERM.
pub fn keeping_signal_handlers<T>(work: impl FnOnce() -> T) -> T {
    let handler = |signal| {
        // SAFETY: all zeros is a valid action, and the call only fills it.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            (signal, action)
        }
    };
    let before: Vec<_> = (1..=libc::SIGSYS).map(handler).collect();
    let result = crate::sync::threads::with_signals_blocked(work);
    for (signal, action) in before {
        if handler(signal).1.sa_sigaction != action.sa_sigaction {
            // SAFETY: it is the action that the program had.
            unsafe { libc::sigaction(signal, &action, std::ptr::null_mut()) };
        }
    }
    result
}

impl Libfabric {
    fn load() -> std::result::Result<Self, libloading::Error> {
        const NEWEST: u32 = 1 << 16 | 18;
        // SAFETY: loading runs only libfabric's own initialisers, the types are those of its headers, and the
        // library is kept with the pointers.
        unsafe {
            let loaded = libloading::Library::new("libfabric.so.1")?;
            Ok(Self {
                version: loaded.get::<unsafe extern "C" fn() -> u32>("fi_version")?().min(NEWEST),
                get_info: *loaded.get("fi_getinfo")?,
                duplicate_info: *loaded.get("fi_dupinfo")?,
                free_info: *loaded.get("fi_freeinfo")?,
                open_fabric: *loaded.get("fi_fabric")?,
                error_text: *loaded.get("fi_strerror")?,
                _loaded: loaded,
            })
        }
    }

    pub fn get() -> Result<&'static Self> {
        static LIBRARY: OptionalLibrary<Libfabric> = OptionalLibrary::new("libfabric", 32 << 20);
        LIBRARY.get_or_load(|| {
            Libfabric::load().map_err(|cause| {
                let cause = std::error::Error::source(&cause).unwrap_or(&cause);
                error!(Unavailable, "no libfabric: {cause}; install the package libfabric1, or libfabric")
            })
        })
    }

    pub fn describe(&self, code: c_int) -> String {
        // SAFETY: it gives a static string for any code.
        unsafe { CStr::from_ptr((self.error_text)(code.saturating_abs())) }.to_string_lossy().into()
    }

    pub fn check(&self, code: c_int, action: &str) -> Result<()> {
        let remedy = if code == -libc::EMFILE { EMFILE_REMEDY } else { "" };
        ensure!(code >= 0, Network, "libfabric cannot {action}: {}{remedy}", self.describe(code));
        Ok(())
    }
}
