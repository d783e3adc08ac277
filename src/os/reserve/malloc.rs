//! `malloc` and its kin as this library alone calls them: the system's, and the reserve when those fail.
//!
//! `build.rs` has the linker send the calls here. A global allocator would not do, since std goes past it for the
//! records of its threads.

use std::ffi::{c_int, c_void};

use super::arenas;

/// What `malloc` promises.
const ALIGNMENT: usize = align_of::<libc::max_align_t>();

/// Each function under the name that the linker gives the system's, and the one that takes its place, unexported.
macro_rules! wrapped {
    ($($(#[$doc:meta])* unsafe fn $name:ident($($argument:ident: $type:ty),+) $(-> $result:ty)? $body:block)+) => {
        pub(super) mod system {
            use super::{c_int, c_void};
            unsafe extern "C" {
                $(
                    #[cfg_attr(not(any(test, fuzzing)), link_name = concat!("__real_", stringify!($name)))]
                    pub fn $name($($argument: $type),+) $(-> $result)?;
                )+
            }
        }
        $(
            std::arch::global_asm!(concat!(".hidden __wrap_", stringify!($name)));
            #[unsafe(export_name = concat!("__wrap_", stringify!($name)))]
            unsafe extern "C" fn $name($($argument: $type),+) $(-> $result)? $body
        )+
    };
}

wrapped! {
    unsafe fn malloc(size: usize) -> *mut c_void {
        // SAFETY: it has no preconditions.
        let block = unsafe { system::malloc(size) };
        if block.is_null() { super::allocate(size, ALIGNMENT) } else { block }
    }

    unsafe fn calloc(count: usize, size: usize) -> *mut c_void {
        // SAFETY: it has no preconditions.
        let mut block = unsafe { system::calloc(count, size) };
        if block.is_null() {
            block = super::allocate(count.saturating_mul(size), ALIGNMENT);
            if !block.is_null() {
                // SAFETY: the block is that long.
                unsafe { block.write_bytes(0, count * size) };
            }
        }
        block
    }

    unsafe fn posix_memalign(out: *mut *mut c_void, alignment: usize, size: usize) -> c_int {
        // SAFETY: the caller's `out` can be written.
        unsafe {
            let status = system::posix_memalign(out, alignment, size);
            if status != libc::ENOMEM {
                return status;
            }
            *out = super::allocate(size, alignment);
            if (*out).is_null() { status } else { 0 }
        }
    }

    unsafe fn realloc(block: *mut c_void, size: usize) -> *mut c_void {
        // SAFETY: the caller's block is from one of these functions, and both blocks hold the bytes that are copied.
        unsafe {
            let old_size = match arenas::size_of_block(block) {
                Some(old_size) => old_size,
                None => match system::realloc(block, size) {
                    resized if resized.is_null() && size > 0 => libc::malloc_usable_size(block),
                    resized => return resized,
                },
            };
            let moved = malloc(size);
            if !moved.is_null() && !block.is_null() {
                moved.copy_from_nonoverlapping(block, size.min(old_size));
                free(block);
            }
            moved
        }
    }

    unsafe fn free(block: *mut c_void) {
        // SAFETY: the caller's block is from one of these functions, and so an arena's or else the system's.
        unsafe { if arenas::may_hold(block) { free_either(block) } else { system::free(block) } }
    }
}

/// # Safety
/// As for `free`.
#[cold]
#[inline(never)]
unsafe fn free_either(block: *mut c_void) {
    // SAFETY: a block that no arena has is the system's.
    unsafe {
        if !arenas::free(block) {
            system::free(block);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_of_the_reserve_keeps_its_bytes_when_it_moves_to_the_heap() {
        let block = super::super::allocate(100, 256);
        assert!(block.addr().is_multiple_of(256));
        // SAFETY: the blocks are that long, and each is freed once.
        unsafe {
            assert_eq!(arenas::size_of_block(block), Some(100));
            block.write_bytes(7, 100);
            let moved = realloc(block, 5000);
            assert_eq!((arenas::size_of_block(moved), *moved.cast::<[u8; 100]>()), (None, [7; 100]));
            free(moved);
            assert!(
                std::hint::black_box([malloc(usize::MAX), calloc(usize::MAX, 2)])
                    .iter()
                    .all(|block| block.is_null())
            );
        }
    }
}
