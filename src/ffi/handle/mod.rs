//! Handles: checked ids for objects, which C sees as pointers that nobody dereferences.
//!
//! A handle is a slot's index and generation. The slot counts the calls that are using its object,
//! so a lookup takes no lock and a concurrent destroy frees nothing from under it.

mod biased;

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};

use crate::device::heap;
use crate::error::{Error, Result, ensure, error};
use crate::sync::bias::Bias;
use crate::sync::spin_lock::SpinLock;
use crate::sync::wait::{Deadline, uncancelled};
pub(crate) use biased::get_biased;

pub(crate) struct KindInfo {
    pub name: &'static str,
    pub drop: unsafe fn(*const ()),
}

/// An opaque C type, and the object that its handles stand for. See [`handle_kind`].
pub(crate) trait HandleKind {
    type Object: Send + Sync;
    /// Whether its calls are so short that [`get_biased`] pays.
    const IS_BIASED: bool;
    fn info() -> &'static KindInfo;
}

/// Ties an opaque C type to its Rust object.
macro_rules! handle_kind {
    ($opaque:ident => $object:ty $(, biased: $is_biased:literal)?) => {
        impl $crate::ffi::handle::HandleKind for $opaque {
            type Object = $object;
            const IS_BIASED: bool = false $(| $is_biased)?;
            #[inline]
            fn info() -> &'static $crate::ffi::handle::KindInfo {
                static INFO: $crate::ffi::handle::KindInfo = $crate::ffi::handle::KindInfo {
                    name: stringify!($opaque),
                    drop: $crate::ffi::handle::drop_object::<$object>,
                };
                &INFO
            }
        }
    };
}
pub(crate) use handle_kind;

pub(crate) unsafe fn drop_object<T>(object: *const ()) {
    // SAFETY: `insert` made the pointer from an `Arc<T>`, and the slot gives it up once.
    drop(unsafe { Arc::from_raw(object.cast::<T>()) });
}

/// Set in a live slot's state and in every handle, which no user-space address could then be.
const LIVE: u64 = 1 << 63;
const GENERATION_ONE: u64 = 1 << 32;
/// The users in a state, and the index in a handle.
const LOW_HALF: u64 = GENERATION_ONE - 1;
const CHUNK_SLOTS: usize = 1 << 12;
const CHUNK_COUNT: usize = 1 << 14;

/// A cache line each, since threads count their uses of neighbouring handles.
#[derive(Default)]
#[repr(align(64))]
struct HandleSlot {
    state: AtomicU64,
    kind: AtomicPtr<KindInfo>,
    object: AtomicPtr<()>,
    index: u32,
    bias: Bias,
}

struct Vacancies {
    free: Vec<u32>,
    slots: usize,
    live: u64,
}

/// Each is null, or the first of its slots, which are never freed.
static CHUNKS: [AtomicPtr<HandleSlot>; CHUNK_COUNT] =
    [const { AtomicPtr::new(std::ptr::null_mut()) }; CHUNK_COUNT];
static VACANCIES: SpinLock<Vacancies> = SpinLock::new(Vacancies { free: Vec::new(), slots: 0, live: 0 });

#[inline]
fn slot(index: usize) -> Option<&'static HandleSlot> {
    let chunk = std::ptr::NonNull::new(CHUNKS.get(index / CHUNK_SLOTS)?.load(Ordering::Acquire))?;
    // SAFETY: a chunk has that many slots.
    Some(unsafe { chunk.add(index % CHUNK_SLOTS).as_ref() })
}

pub(crate) fn live_count() -> u64 {
    VACANCIES.lock().live
}

pub(crate) fn any_ever_made() -> bool {
    slot(0).is_some()
}

fn vacant_index() -> Result<usize> {
    heap::check()?;
    let mut vacancies = VACANCIES.lock();
    let index = vacancies.free.pop().map_or(vacancies.slots, |index| index as usize);
    if index == vacancies.slots {
        ensure!(
            index < CHUNK_SLOTS * CHUNK_COUNT,
            Limit,
            "{index} handles are alive, which is the limit; destroy some"
        );
        if index.is_multiple_of(CHUNK_SLOTS) {
            // Destroying a handle, which is the cure for a full heap, then needs no memory.
            let mut slots = Vec::new();
            let has_room = heap::reserve(&mut slots, CHUNK_SLOTS)
                .and(heap::reserve(&mut vacancies.free, index + CHUNK_SLOTS));
            ensure!(has_room.is_ok(), OutOfMemory, "the heap has no room for more than {index} handles");
            slots.extend(
                (index..index + CHUNK_SLOTS)
                    .map(|index| HandleSlot { index: index as u32, ..HandleSlot::default() }),
            );
            CHUNKS[index / CHUNK_SLOTS].store(slots.leak().as_mut_ptr(), Ordering::Release);
        }
        vacancies.slots += 1;
    }
    vacancies.live += 1;
    Ok(index)
}

/// A new handle. Several may stand for one object.
pub(crate) fn insert<K: HandleKind>(object: impl Into<Arc<K::Object>>) -> Result<*mut K> {
    let index = vacant_index()?;
    let slot = slot(index).expect("a vacancy has its chunk");
    slot.kind.store(std::ptr::from_ref(K::info()).cast_mut(), Ordering::Release);
    slot.object.store(Arc::into_raw(object.into()).cast_mut().cast(), Ordering::Relaxed);
    let state = slot.state.load(Ordering::Relaxed) | LIVE;
    slot.state.store(state, Ordering::Release);
    Ok(std::ptr::without_provenance_mut(state as usize | index))
}

/// Keeps a slot's object alive.
pub(crate) struct UseGuard(&'static HandleSlot);

impl UseGuard {
    #[inline(always)]
    fn begin(id: u64) -> Option<Self> {
        let slot = slot((id & LOW_HALF) as usize).filter(|_| id & LIVE != 0)?;
        let join = |state: u64| ((state ^ id) & !LOW_HALF == 0).then_some(state + 1);
        slot.state.fetch_update(Ordering::Acquire, Ordering::Relaxed, join).ok()?;
        Some(Self(slot))
    }
}

impl HandleSlot {
    /// Only for a slot in use.
    #[inline(always)]
    fn kind(&self) -> &'static KindInfo {
        // SAFETY: a slot in use points at a static.
        unsafe { &*self.kind.load(Ordering::Relaxed) }
    }

    /// # Safety
    /// The slot holds a `T`, and is in use for as long as the result is.
    #[inline(always)]
    unsafe fn object<T>(&self) -> ManuallyDrop<Arc<T>> {
        // SAFETY: `insert` made the pointer from an `Arc<T>`, whose count stays the slot's.
        ManuallyDrop::new(unsafe { Arc::from_raw(self.object.load(Ordering::Relaxed).cast_const().cast()) })
    }

    #[inline(always)]
    fn end_use(&self) {
        let before = self.state.fetch_sub(1, Ordering::AcqRel);
        if before & LIVE == 0 {
            self.vacate_if_unused(before - 1);
        }
    }

    /// A use of a destroyed handle has ended, and left this state.
    #[cold]
    fn vacate_if_unused(&self, state: u64) {
        if state & LOW_HALF != 0 {
            return;
        }
        let (kind, object) = (self.kind(), self.object.load(Ordering::Relaxed));
        let next = state + GENERATION_ONE;
        let mut vacancies = VACANCIES.lock();
        vacancies.live -= 1;
        // A slot whose generations have run out is retired, so no handle ever comes back to life.
        if next & LIVE == 0 {
            self.state.store(next, Ordering::Relaxed);
            vacancies.free.push(self.index);
        }
        drop(vacancies);
        // SAFETY: the handle is destroyed and this was its last use.
        uncancelled(|| unsafe { (kind.drop)(object) });
    }
}

impl Drop for UseGuard {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.end_use();
    }
}

/// An object for the length of a call.
pub(crate) struct Borrowed<T, Use = UseGuard> {
    object: ManuallyDrop<Arc<T>>,
    in_use: Use,
}

impl<T, Use> Deref for Borrowed<T, Use> {
    type Target = Arc<T>;
    #[inline]
    fn deref(&self) -> &Arc<T> {
        &self.object
    }
}

#[inline]
pub(crate) fn get<K: HandleKind>(handle: *const K) -> Result<Borrowed<K::Object>> {
    match UseGuard::begin(handle as u64) {
        Some(in_use) if std::ptr::eq(in_use.0.kind(), K::info()) => {
            // SAFETY: the kind tells the type, and the slot holds its count while it is in use.
            Ok(Borrowed { object: unsafe { in_use.0.object() }, in_use })
        }
        other => Err(refusal(handle as u64, K::info(), other)),
    }
}

/// [`get`] for an argument that may be null.
pub(crate) fn get_optional<K: HandleKind>(handle: *const K) -> Result<Option<Borrowed<K::Object>>> {
    (!handle.is_null()).then(|| get(handle)).transpose()
}

/// Ends a handle. The object lives on while calls or children hold it. Null is fine.
pub(crate) fn destroy<K: HandleKind>(handle: *const K) -> Result<()> {
    destroy_with(handle, |_| Ok(()))
}

/// [`destroy`], after which the one caller that ended the handle runs `close`.
pub(crate) fn destroy_with<K: HandleKind>(
    handle: *const K,
    close: impl FnOnce(&Arc<K::Object>) -> Result<()>,
) -> Result<()> {
    let Some(object) = get_optional(handle)? else { return Ok(()) };
    let slot = object.in_use.0;
    if slot.state.fetch_and(!LIVE, Ordering::SeqCst) & LIVE == 0 {
        return Err(refusal(handle as u64, K::info(), None));
    }
    if K::IS_BIASED {
        slot.state.fetch_add(1, Ordering::Relaxed);
        if slot.bias.retire() {
            slot.end_use();
        }
    }
    close(&object)
}

/// [`destroy_with`] that first waits for other threads' calls on the handle, so that none outlasts it.
pub(crate) fn destroy_last<K: HandleKind>(
    handle: *const K,
    close: impl FnOnce(&Arc<K::Object>) -> Result<()>,
) -> Result<()> {
    destroy_with(handle, |object| {
        let state = &slot((handle as u64 & LOW_HALF) as usize).expect("the slot is in use").state;
        let deadline = Deadline::after(crate::settings::default_timeout().unwrap_or_default());
        let is_last = deadline.poll(|| Ok(state.load(Ordering::Acquire) & LOW_HALF == 1))?;
        close(object)?;
        if is_last { Ok(()) } else { Err(deadline.missed("another thread's call on the handle")) }
    })
}

#[cold]
fn refusal(id: u64, wanted: &KindInfo, found: Option<UseGuard>) -> Error {
    let wanted = wanted.name;
    match found {
        Some(found) => error!(InvalidHandle, "a {} was given where a {wanted} belongs", found.0.kind().name),
        None if id == 0 => {
            error!(InvalidHandle, "the {wanted} is null; did the call that should have made it fail?")
        }
        None if id & LIVE == 0 => error!(InvalidHandle, "{id:#x} is not a {wanted}; is it uninitialised?"),
        None => error!(InvalidHandle, "the {wanted} {id:#x} has been destroyed"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct number;
    handle_kind!(number => Arc<u32>);
    struct word;
    handle_kind!(word => String);

    #[test]
    fn stale_null_and_wrong_kind_handles_are_refused() {
        let handle = insert::<number>(Arc::new(7)).unwrap();
        assert_eq!(***get(handle).unwrap(), 7);
        assert!(
            get(handle.cast::<word>()).err().unwrap().to_string().contains("a number was given where a word")
        );
        destroy(handle).unwrap();
        let successor = insert::<number>(Arc::new(8)).unwrap();
        assert!(get(handle).is_err() && destroy(handle).is_err() && get(std::ptr::null::<number>()).is_err());
        destroy(successor).unwrap();
        destroy(std::ptr::null::<number>()).unwrap();
    }

    #[test]
    fn an_object_outlives_a_destroy_during_a_call() {
        let witness = Arc::new(1);
        let handle = insert::<number>(Arc::clone(&witness)).unwrap();
        let borrowed = get(handle).unwrap();
        destroy(handle).unwrap();
        assert_eq!(Arc::strong_count(&witness), 2);
        drop(borrowed);
        assert_eq!(Arc::strong_count(&witness), 1);
    }
}
