//! Calling libibverbs: its three ways to fail, and its objects' lifetimes.

use std::ffi::{c_int, c_void};
use std::fmt::Display;
use std::io;
use std::ptr::NonNull;

use crate::diagnostics::fault::{self, FaultSite};
use crate::error::{Error, Result, Status};
use crate::os::limits;
use crate::rdma::provider::Object;

#[cold]
pub fn failure(action: impl Display, cause: io::Error) -> Error {
    let (status, remedy) = match (cause.raw_os_error().unwrap_or(0), limits::soft(libc::RLIMIT_MEMLOCK)) {
        (libc::ENOMEM, Some(limit)) | (libc::EPERM, Some(limit @ 0)) => (
            Status::Limit,
            format!(
                "; this process may lock {limit} bytes in all; raise `ulimit -l` (memlock in limits.conf, \
                 LimitMEMLOCK for a service, --ulimit memlock=-1 for a container)"
            ),
        ),
        (libc::ENOMEM | libc::EMFILE | libc::ENFILE, _) => return Error::os(action, cause),
        (libc::EOPNOTSUPP | libc::ENOSYS | libc::EPROTONOSUPPORT, _) => (Status::Unsupported, String::new()),
        (libc::EINVAL, _) => (Status::InvalidArgument, String::new()),
        (libc::ETIMEDOUT, _) => (Status::Timeout, String::new()),
        _ => (Status::Network, String::new()),
    };
    Error::new(status, format_args!("cannot {action}: {cause}{remedy}"))
}

/// The operating system's error inside one of sideway's, whose kinds are the enum given.
macro_rules! cause_of {
    ($failure:expr, $kind:ident) => {
        match $failure.0 {
            $kind::Ibverbs(cause) => cause,
            other => std::io::Error::other(other),
        }
    };
}
pub(super) use cause_of;

/// Calls give an errno, its negative, or -1 with `errno` set, depending on the call and the driver.
pub fn outcome(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}

/// Makes a call that returns a code.
pub fn call(action: impl Display, verb: impl FnOnce() -> c_int) -> Result<()> {
    fault::check(FaultSite::Verbs)?;
    outcome(verb()).map_err(|cause| failure(action, cause))
}

pub fn set_nonblocking(fd: c_int) -> Result<()> {
    // SAFETY: it only changes a flag of the descriptor.
    call("make an event descriptor non-blocking", || unsafe {
        libc::fcntl(fd, libc::F_SETFL, libc::O_NONBLOCK)
    })
}

/// All zeros, which is how libibverbs wants its structs to start.
///
/// # Safety
/// `T` is one of its plain structs.
pub unsafe fn blank<T>() -> T {
    // SAFETY: all zeros is a valid value of these plain structs.
    unsafe { std::mem::zeroed() }
}

/// An object of libibverbs. Its owner keeps its parents alive.
pub struct Owned<T> {
    pointer: NonNull<T>,
    destroy: fn(*mut T) -> c_int,
}

// SAFETY: libibverbs' objects are thread-safe.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: libibverbs allows calls on one object from several threads at once.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes what a call has just returned: an object, or null with `errno` set.
    pub fn adopt(pointer: *mut T, destroy: fn(*mut T) -> c_int) -> io::Result<Self> {
        NonNull::new(pointer).map(|pointer| Self { pointer, destroy }).ok_or_else(io::Error::last_os_error)
    }

    pub fn create(
        action: impl Display,
        verb: impl FnOnce() -> *mut T,
        destroy: fn(*mut T) -> c_int,
    ) -> Result<Self> {
        fault::check(FaultSite::Verbs)?;
        Self::adopt(verb(), destroy).map_err(|cause| failure(action, cause))
    }

    #[inline(always)]
    pub fn get(&self) -> *mut T {
        self.pointer.as_ptr()
    }

    pub fn destroy(self) -> io::Result<()> {
        let this = std::mem::ManuallyDrop::new(self);
        outcome((this.destroy)(this.get()))
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if let Err(cause) = outcome((self.destroy)(self.get())) {
            log::error!("cannot destroy a {}: {cause}", std::any::type_name::<T>());
        }
    }
}

impl<T: 'static> Object for Owned<T> {
    fn raw(&self) -> *mut c_void {
        self.get().cast()
    }
}

/// The second argument of [`Owned::adopt`], from the name of a call.
macro_rules! destroyer {
    ($verb:ident) => {
        // SAFETY: `Owned` calls it once, with the object.
        |object| unsafe { rdma_mummy_sys::$verb(object) }
    };
}
pub(super) use destroyer;
