//! Calls about the library as a whole: version, logging and fault injection.
#![allow(dead_code, reason = "some constants are only for C")]

use std::ffi::{c_char, c_void};
use std::sync::Arc;

use log::LevelFilter;

use super::args::{self, UserData};
use super::guard::guard;
use super::handle;
use super::status::gpurdma_status;
use crate::diagnostics::{fault, logging};
use crate::error::{ensure, error};

/// The major version of this header. It changes only if the ABI breaks, and is in the SONAME.
pub const GPURDMA_VERSION_MAJOR: u32 = 0;
/// The minor version of this header. It grows when calls are added.
pub const GPURDMA_VERSION_MINOR: u32 = 1;
/// The patch version of this header.
pub const GPURDMA_VERSION_PATCH: u32 = 0;

/// The version of the loaded library, such as "0.1.0". The text is static. Never blocks or fails.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Checks that the loaded library provides everything that your header declares. Never blocks.
///
/// Pass GPURDMA_VERSION_MAJOR and GPURDMA_VERSION_MINOR.
///
/// Errors: MISMATCH.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_version_check(major: u32, minor: u32) -> gpurdma_status {
    guard(|| {
        let (fits, loaded) =
            (major == GPURDMA_VERSION_MAJOR && minor <= GPURDMA_VERSION_MINOR, env!("CARGO_PKG_VERSION"));
        ensure!(fits, Mismatch, "the program was built for gpurdma {major}.{minor}, but {loaded} is loaded");
        Ok(())
    })
}

/// How much is logged: a GPURDMA_LOG_*.
pub type gpurdma_log_level = i32;
/// Failures that no call could return.
pub const GPURDMA_LOG_ERROR: gpurdma_log_level = 1;
/// Problems that do not cause a failure.
pub const GPURDMA_LOG_WARN: gpurdma_log_level = 2;
/// Which paths were chosen, and why.
pub const GPURDMA_LOG_INFO: gpurdma_log_level = 3;
/// Plans, compilations and connections.
pub const GPURDMA_LOG_DEBUG: gpurdma_log_level = 4;

/// Receives one log message, on any thread. It must not call the library. `message` is valid only during the
/// call.
pub type gpurdma_log_callback =
    Option<extern "C" fn(level: gpurdma_log_level, message: *const c_char, user_data: *mut c_void)>;

/// Sends the whole process's log messages, up to `level`, to `callback`. A null callback restores the setting
/// of the environment variable GPURDMA_LOG.
///
/// A message that another thread is already delivering may still reach the previous callback. Never blocks.
///
/// Errors: INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_log_set_callback(
    level: gpurdma_log_level,
    callback: gpurdma_log_callback,
    user_data: *mut c_void,
) -> gpurdma_status {
    guard(|| {
        let known = LevelFilter::iter()
            .find(|&known| known as i32 == level && (GPURDMA_LOG_ERROR..=GPURDMA_LOG_DEBUG).contains(&level));
        let level = known.ok_or_else(|| error!(InvalidArgument, "{level} is not a GPURDMA_LOG_* level"))?;
        let user_data = UserData::new(user_data);
        match callback {
            Some(callback) => logging::redirect(
                level,
                Arc::new(move |level, message| {
                    callback(level as i32, args::c_text(message).as_ptr(), user_data.get())
                }),
            ),
            None => logging::follow_environment(),
        }
        Ok(())
    })
}

/// Gets the number of live handles of all kinds in the process, for finding leaks. A destroyed handle counts
/// until the calls that other threads or callbacks are making with it have returned. Never blocks.
///
/// Errors: INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_handle_count(count: Option<&mut u64>) -> gpurdma_status {
    guard(|| {
        *args::required(count, "count")? = handle::live_count();
        Ok(())
    })
}

/// Allocations of device, pinned and host storage.
pub const GPURDMA_FAULT_ALLOCATION: u32 = 1;
/// Registrations of memory, with CUDA or a network card.
pub const GPURDMA_FAULT_REGISTRATION: u32 = 2;
/// Other calls to a queue pair provider.
pub const GPURDMA_FAULT_VERBS: u32 = 4;
/// Kernel compilations.
pub const GPURDMA_FAULT_COMPILATION: u32 = 8;
/// Kernel launches.
pub const GPURDMA_FAULT_LAUNCH: u32 = 16;

/// Makes one future operation fail, to test error handling. Of the operations that the GPURDMA_FAULT_* flags
/// in `sites` select, the next `spared` succeed and the one after them fails.
///
/// This applies to the whole process, and replaces any earlier injection. To only cancel that, pass 0 for
/// `sites`. The optional `was_pending` is set to true if the earlier fault had not happened yet. Never
/// blocks.
///
/// Errors: INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_fault_inject(
    sites: u32,
    spared: u64,
    was_pending: Option<&mut bool>,
) -> gpurdma_status {
    guard(|| {
        let pending = fault::arm(args::flags(sites, 2 * GPURDMA_FAULT_LAUNCH - 1, "sites")?, spared);
        was_pending.into_iter().for_each(|out| *out = pending);
        Ok(())
    })
}

#[cfg(test)]
#[test]
fn the_header_version_is_the_crates() {
    assert_eq!(
        format!("{GPURDMA_VERSION_MAJOR}.{GPURDMA_VERSION_MINOR}.{GPURDMA_VERSION_PATCH}"),
        env!("CARGO_PKG_VERSION")
    );
}
