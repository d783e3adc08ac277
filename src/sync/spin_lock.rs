//! The lock of the hot paths, for work that does not block.
//!
//! Releasing it is a plain store. A mutex that can park needs a second locked instruction, which doubles
//! the cost, and after a post would stall until the message has reached the peer's cache line.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

#[derive(Default)]
pub struct SpinLock<T> {
    held: AtomicBool,
    /// Keeps a thread that polls in a loop from taking it again ahead of those who wait.
    wanted: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: only the holder reaches the value.
unsafe impl<T: Send> Sync for SpinLock<T> {}

/// It is `Send` and `Sync` only where a `&mut T` is.
pub struct SpinGuard<'a, T>(&'a SpinLock<T>, PhantomData<&'a mut T>);

impl<T> SpinLock<T> {
    pub const fn new(value: T) -> Self {
        Self { held: AtomicBool::new(false), wanted: AtomicBool::new(false), value: UnsafeCell::new(value) }
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }

    #[inline(always)]
    pub fn lock(&self) -> SpinGuard<'_, T> {
        if self.held.swap(true, Ordering::Acquire) {
            self.wait_for_turn();
        }
        SpinGuard(self, PhantomData)
    }

    #[inline(always)]
    pub fn try_lock(&self) -> Option<SpinGuard<'_, T>> {
        (!self.held.swap(true, Ordering::Acquire)).then(|| SpinGuard(self, PhantomData))
    }

    /// [`SpinLock::lock`] for those who will be back at once.
    #[inline(always)]
    pub fn lock_politely(&self) -> SpinGuard<'_, T> {
        if self.wanted.load(Ordering::Relaxed) {
            std::thread::yield_now();
        }
        self.lock()
    }

    /// [`SpinLock::try_lock`] that does not jump the queue.
    #[inline(always)]
    pub fn try_lock_politely(&self) -> Option<SpinGuard<'_, T>> {
        if self.wanted.load(Ordering::Relaxed) { None } else { self.try_lock() }
    }

    /// [`SpinLock::lock`] that gives up.
    pub fn try_lock_for(&self, patience: Duration) -> Option<SpinGuard<'_, T>> {
        let mut guard = None;
        let _ = crate::sync::wait::Deadline::after(patience).poll(|| {
            guard = self.try_lock();
            self.wanted.store(guard.is_none(), Ordering::Relaxed);
            Ok(guard.is_some())
        });
        self.wanted.store(false, Ordering::Relaxed);
        guard
    }

    #[cold]
    fn wait_for_turn(&self) {
        let mut attempts = 0_u32;
        while self.held.load(Ordering::Relaxed) || self.held.swap(true, Ordering::Acquire) {
            attempts = attempts.saturating_add(1);
            if attempts < 64 {
                std::hint::spin_loop();
                continue;
            }
            self.wanted.store(true, Ordering::Relaxed);
            if attempts < 512 {
                std::thread::yield_now()
            } else {
                crate::sync::wait::sleep(Duration::from_micros(50))
            }
        }
        self.wanted.store(false, Ordering::Relaxed);
    }
}

impl<T> Deref for SpinGuard<'_, T> {
    type Target = T;
    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: we hold the spin lock.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for SpinGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: we hold the spin lock.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for SpinGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.held.store(false, Ordering::Release);
    }
}

#[cfg(test)]
#[test]
fn a_held_lock_is_sync_only_if_its_value_is() {
    trait Fallback {
        const IS_SYNC: bool = false;
    }
    impl<T> Fallback for T {}
    struct Probe<T>(PhantomData<T>);
    impl<T: Sync> Probe<T> {
        const IS_SYNC: bool = true;
    }
    assert_eq!(
        [Probe::<SpinGuard<u8>>::IS_SYNC, Probe::<SpinGuard<std::cell::Cell<u8>>>::IS_SYNC],
        [true, false]
    );
}
