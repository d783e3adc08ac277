//! What every export runs inside: no panic gets out, and a failure becomes the thread's last error.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_void};
use std::mem::ManuallyDrop;
use std::sync::LazyLock;

use super::args;
use super::forking::{self, is_forked};
use super::handle::{self, HandleKind};
use super::status::{self, GPURDMA_OK, gpurdma_status};
use crate::device::heap;
use crate::error::{Error, Result, catch_panic, ensure};
use crate::os::reserve;
use crate::sync::wait;

thread_local! {
    /// It has no destructor, so that calls still work while the thread exits.
    static LAST_FAILURE: ManuallyDrop<RefCell<(gpurdma_status, Option<CString>)>> =
        const { ManuallyDrop::new(RefCell::new((GPURDMA_OK, None))) };
}

fn free_message_when_thread_ends() {
    extern "C" fn free(_: *mut c_void) {
        LAST_FAILURE.with(|last| last.borrow_mut().1 = None);
    }
    static KEY: LazyLock<Option<libc::pthread_key_t>> = LazyLock::new(|| {
        let mut key = 0;
        // SAFETY: the output is live, and the library is never unloaded.
        (unsafe { libc::pthread_key_create(&mut key, Some(free)) } == 0).then_some(key)
    });
    // SAFETY: the key is ours, and its value is never followed.
    KEY.inspect(|&key| _ = unsafe { libc::pthread_setspecific(key, std::ptr::dangling()) });
}

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

extern "C" fn on_load() {
    forking::install_handlers();
    if !cfg!(test) {
        // The hook belongs to this library's own copy of std. The default one prints.
        std::panic::set_hook(Box::new(|panic| log::error!("{panic}")));
        crate::diagnostics::logging::start();
    }
}

/// Runs the body of an export.
#[inline]
pub(crate) fn guard<F: FnOnce() -> Result<()>>(body: F) -> gpurdma_status {
    wait::uncancelled(|| quick_guard(body))
}

/// [`guard`] for posting, polling and other calls so short that they cannot afford to hold off `pthread_cancel`
/// throughout. Whatever they reach that is a cancellation point runs inside [`wait::uncancelled`].
#[inline]
pub(crate) fn quick_guard<F: FnOnce() -> Result<()>>(body: F) -> gpurdma_status {
    match run(body) {
        Ok(()) => GPURDMA_OK,
        Err(failure) => report_from::<F>(failure),
    }
}

/// Out of line, so that the exports on the hot paths need few registers.
#[cold]
#[inline(never)]
fn report_from<F>(failure: Error) -> gpurdma_status {
    report(&failure.context(export_name::<F>()))
}

/// [`guard`] for an export that leaves a record or queued work behind, and so is refused while the heap is full.
#[inline]
pub(crate) fn allocating<F: FnOnce() -> Result<()>>(body: F) -> gpurdma_status {
    protect(|| heap::check().and_then(|()| body())).map_or_else(report_from::<F>, |()| GPURDMA_OK)
}

/// [`guard`] for an export that makes a handle. The output is null unless it succeeds.
pub(crate) fn create<K: HandleKind, O: Into<std::sync::Arc<K::Object>>, F: FnOnce() -> Result<O>>(
    out: Option<&mut *mut K>,
    make: F,
) -> gpurdma_status {
    let mut out = args::cleared(out);
    let made = protect(|| {
        let out = args::required(out.take(), "the output handle")?;
        heap::check()?;
        *out = handle::insert(make()?)?;
        Ok(())
    });
    made.map_or_else(report_from::<F>, |()| GPURDMA_OK)
}

/// The guard without the report.
#[inline]
pub(crate) fn protect<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    wait::uncancelled(|| run(body))
}

#[inline]
fn run<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    let checked = || {
        ensure!(
            !is_forked(),
            WrongState,
            "this process was forked from one that uses gpurdma; exec, or fork before the first call"
        );
        body()
    };
    reserve::during(|| catch_panic(checked))
}

/// The export in which the closure `F` is written.
pub(crate) fn export_name<F>() -> &'static str {
    std::any::type_name::<F>().rsplit("::").find(|part| part.starts_with("gpurdma_")).unwrap_or("gpurdma")
}

/// Makes `failure` this thread's last error.
#[cold]
pub(crate) fn report(failure: &Error) -> gpurdma_status {
    record(status::code(failure.status()), &failure.to_string())
}

pub(crate) fn record(code: gpurdma_status, message: &str) -> gpurdma_status {
    LAST_FAILURE.with(|last| last.replace((code, Some(args::c_text(message)))));
    free_message_when_thread_ends();
    code
}

pub(crate) fn last_message() -> String {
    LAST_FAILURE.with(|last| last.borrow().1.as_deref().unwrap_or_default().to_string_lossy().into_owned())
}

pub(crate) fn last_failure() -> (gpurdma_status, *const c_char) {
    LAST_FAILURE.with(|last| {
        let (code, message) = &*last.borrow();
        (*code, message.as_deref().unwrap_or_default().as_ptr())
    })
}
