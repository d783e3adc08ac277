//! Scopes: they own the handles of temporaries, and remember the first failure.

use std::ffi::c_char;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::gpurdma_tensor;
use crate::device::heap;
use crate::error::{Error, Result, catch_panic, error};
use crate::ffi::args;
use crate::ffi::context::gpurdma_context;
use crate::ffi::guard::{create, export_name, guard, protect, report};
use crate::ffi::handle::{self, handle_kind};
use crate::ffi::status::{GPURDMA_OK, gpurdma_status};
use crate::sync::spin_lock::SpinLock;
use crate::tensor::{Context, Tensor, returning_imports};

/// Owns the results of ops and remembers the first error, so that you do not have to check and destroy each
/// temporary.
///
/// A gpurdma_op_* call records an op, and returns a tensor that the scope owns, or null if it fails. Unless
/// its comment says otherwise, it computes nothing and does not block. After a failure, every call that takes
/// the scope fails with the same error until you reset the scope.
///
/// Besides the errors that it lists, any op can give INVALID_HANDLE, INVALID_ARGUMENT and OUT_OF_MEMORY. It
/// gives WRONG_STATE if it uses an exchange's buffer while that is not allowed.
pub struct gpurdma_scope;
handle_kind!(gpurdma_scope => Scope);

#[derive(Default)]
struct ScopeState {
    tensors: Vec<usize>,
    failure: Option<Error>,
}

pub(crate) struct Scope {
    context: Arc<Context>,
    /// An unmanaged scope has none.
    state: Option<SpinLock<ScopeState>>,
    /// Whether the state has a failure. It changes under that lock, and spares every call the lock.
    has_failed: AtomicBool,
}

impl Scope {
    pub(super) fn new(context: &Arc<Context>) -> Self {
        Self { context: Arc::clone(context), state: Some(SpinLock::default()), has_failed: false.into() }
    }

    pub(super) fn check(&self) -> Result<()> {
        let failed = self.state.as_ref().filter(|_| self.has_failed.load(Relaxed));
        failed.and_then(|state| state.lock().failure.clone()).map_or(Ok(()), Err)
    }

    /// Gives the first failure, which this one may be.
    fn remember(&self, failure: Error) -> Error {
        let Some(mut state) = self.state.as_ref().map(SpinLock::lock) else { return failure };
        self.has_failed.store(true, Relaxed);
        state.failure.get_or_insert(failure).clone()
    }

    pub(super) fn own(&self, tensor: Arc<Tensor>) -> Result<*mut gpurdma_tensor> {
        let handle = handle::insert(tensor)?;
        let listed = self.state.iter().try_for_each(|state| {
            let tensors = &mut state.lock().tensors;
            heap::reserve(tensors, 1).map(|()| tensors.push(handle as usize))
        });
        listed.inspect_err(|_| drop(handle::destroy(handle))).map(|()| handle)
    }

    /// Destroys its tensors, and gives the failure that it then forgets.
    fn clear(&self) -> Option<Error> {
        let state = self.state.as_ref()?;
        let ScopeState { mut tensors, failure } = {
            let mut state = state.lock();
            self.has_failed.store(false, Relaxed);
            std::mem::take(&mut *state)
        };
        // The caller may have destroyed some already.
        tensors.drain(..).rev().for_each(|tensor| drop(handle::destroy(tensor as *mut gpurdma_tensor)));
        let mut state = state.lock();
        if state.tensors.is_empty() {
            state.tensors = tensors;
        }
        failure
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        self.clear();
    }
}

/// Runs the body of the export in which the closure `F` is written.
pub(super) fn within<F, T>(
    scope: *mut gpurdma_scope,
    body: impl FnOnce(&Scope) -> Result<T>,
) -> std::result::Result<T, gpurdma_status> {
    let named = |failure: Error| failure.context(export_name::<F>());
    let outcome = protect(|| {
        let scope = handle::get(scope)?;
        let run = |()| catch_panic(|| body(&scope)).map_err(|failure| scope.remember(named(failure)));
        Ok(scope.check().and_then(run))
    });
    outcome.map_err(named).flatten().map_err(|failure| report(&failure))
}

/// The body of a `gpurdma_op_*`.
pub(crate) fn op<F: FnOnce(&Arc<Context>) -> Result<Arc<Tensor>>>(
    scope: *mut gpurdma_scope,
    make: F,
) -> *mut gpurdma_tensor {
    within::<F, _>(scope, |scope| scope.own(scope.context.record(make)?)).unwrap_or(std::ptr::null_mut())
}

/// The body of an export that takes a scope and returns a status.
pub(crate) fn statement<F: FnOnce(&Arc<Context>) -> Result<()>>(
    scope: *mut gpurdma_scope,
    body: F,
) -> gpurdma_status {
    within::<F, _>(scope, |scope| body(&scope.context)).err().unwrap_or(GPURDMA_OK)
}

/// The body of an export that makes several tensors. They are null unless it succeeds.
pub(super) fn several<F: FnOnce(&Arc<Context>) -> Result<Vec<Arc<Tensor>>>>(
    scope: *mut gpurdma_scope,
    out: &mut [*mut gpurdma_tensor],
    make: F,
) -> gpurdma_status {
    let made = within::<F, _>(scope, |scope| {
        scope.context.record(make)?.into_iter().map(|tensor| scope.own(tensor)).collect::<Result<Vec<_>>>()
    });
    match &made {
        Ok(handles) => out.copy_from_slice(handles),
        Err(_) => out.fill(std::ptr::null_mut()),
    }
    made.err().unwrap_or(GPURDMA_OK)
}

/// [`several`] into an array of the caller's.
///
/// # Safety
/// As for [`args::array_mut`].
pub(super) unsafe fn several_at<F: FnOnce(&Arc<Context>) -> Result<Vec<Arc<Tensor>>>>(
    scope: *mut gpurdma_scope,
    out: *mut *mut gpurdma_tensor,
    count: usize,
    name: &str,
    make: F,
) -> gpurdma_status {
    // SAFETY: `out` has `count` entries unless it is null.
    match unsafe { args::array_mut(out, count, name) } {
        Ok(out) => several(scope, out, make),
        Err(cause) => within::<F, ()>(scope, |_| Err(cause)).err().unwrap_or(GPURDMA_OK),
    }
}

/// Creates a scope, which the caller destroys. Its tensors are on the context's device. Never blocks.
///
/// Errors: INVALID_HANDLE, INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_scope_create(
    context: *mut gpurdma_context,
    scope: Option<&mut *mut gpurdma_scope>,
) -> gpurdma_status {
    create(scope, || Ok(Scope::new(&*handle::get(context)?)))
}

/// Creates a scope that does not own tensors or remember errors. The caller destroys it. Never blocks.
///
/// It is for bindings to languages with destructors and exceptions: each tensor that a call makes with it is
/// the caller's to destroy, and each call reports only its own failure.
///
/// Errors: INVALID_HANDLE, INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_scope_create_unmanaged(
    context: *mut gpurdma_context,
    scope: Option<&mut *mut gpurdma_scope>,
) -> gpurdma_status {
    create(scope, || {
        Ok(Scope { context: Arc::clone(&*handle::get(context)?), state: None, has_failed: false.into() })
    })
}

/// Destroys the scope and its tensors. It does not report the scope's failure.
///
/// Blocks only if this releases imported or exported memory that pending work still uses.
///
/// Errors: as for gpurdma_tensor_destroy().
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_scope_destroy(scope: *mut gpurdma_scope) -> gpurdma_status {
    guard(|| returning_imports(|| handle::destroy(scope)))
}

/// Returns the first error since the last reset, or GPURDMA_OK. gpurdma_last_error() then gives that error's
/// message again. Never blocks.
///
/// Errors: that failure, or INVALID_HANDLE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_scope_status(scope: *mut gpurdma_scope) -> gpurdma_status {
    statement(scope, |_| Ok(()))
}

/// Makes the scope fail with CALLBACK and `message`, so that a custom op's callback can say what went wrong.
///
/// Never blocks. Errors: always CALLBACK, or the scope's earlier failure; INVALID_HANDLE, INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_scope_fail(
    scope: *mut gpurdma_scope,
    message: *const c_char,
) -> gpurdma_status {
    statement(scope, |_| {
        // SAFETY: the header asks for a C string.
        let message = args::required(unsafe { args::optional_text(message) }, "the message")?;
        Err(error!(Callback, "{}", message.to_string_lossy()))
    })
}

/// Ends a step: destroys the scope's tensors, then enqueues pending gradients and deferred assignments.
///
/// It returns and clears the first error since the last reset, so one check covers the whole step. Blocks
/// only as gpurdma_tensor_destroy() and gpurdma_tensor_eval() do. Errors: that error, or those of these two calls.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_scope_reset(scope: *mut gpurdma_scope) -> gpurdma_status {
    let mut earlier = None;
    let status = guard(|| {
        let scope = handle::get(scope)?;
        returning_imports(|| {
            earlier = scope.clear();
            scope.context.flush()
        })
    });
    earlier.map_or(status, |failure| report(&failure))
}

/// Takes `tensor` out of the scope. The handle stays the same, and is now the caller's to destroy.
///
/// Never blocks. Errors: the scope's failure; INVALID_ARGUMENT if the scope does not own it; INVALID_HANDLE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_scope_keep(
    scope: *mut gpurdma_scope,
    tensor: *mut gpurdma_tensor,
) -> gpurdma_status {
    statement(scope, |_| {
        let (scope, kept) = (handle::get(scope)?, handle::get(tensor)?);
        let taken = scope.state.as_ref().and_then(|state| {
            let tensors = &mut state.lock().tensors;
            Some(tensors.remove(tensors.iter().rposition(|&owned| owned == tensor as usize)?))
        });
        taken.map(drop).ok_or_else(|| error!(InvalidArgument, "this scope does not own {}", **kept))
    })
}
