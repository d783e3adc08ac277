//! How kernels run on the CPU.

use std::ffi::c_char;

use super::args;
use super::guard::guard;
use super::status::gpurdma_status;
use crate::kernel::cpu;

/// Sets how many threads work on one CPU kernel, for the whole process. Never blocks.
///
/// 0 returns to the default: GPURDMA_THREADS, or else the cores that the affinity mask and the
/// cgroup allowed at the first kernel. The count never changes a result. The limit is 1024.
///
/// Errors: LIMIT.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_cpu_set_threads(count: u32) -> gpurdma_status {
    guard(|| cpu::set_thread_count(count as usize))
}

/// How many threads work on one CPU kernel. Never blocks.
///
/// Errors: INVALID_ARGUMENT, LIMIT (both also for a bad GPURDMA_THREADS).
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_cpu_threads(count: Option<&mut u32>) -> gpurdma_status {
    guard(|| {
        *args::required(count, "count")? = cpu::thread_count()? as u32;
        Ok(())
    })
}

/// The instructions that CPU kernels use: "avx512", "avx2", "neon" or "baseline". Never blocks.
///
/// They are the best that the CPU has, unless GPURDMA_SIMD names others. The text is static.
///
/// Errors: INVALID_ARGUMENT (also for an unknown GPURDMA_SIMD), UNAVAILABLE (the CPU lacks what it names).
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_cpu_simd(name: Option<&mut *const c_char>) -> gpurdma_status {
    guard(|| {
        *args::required(name, "name")? = cpu::Level::chosen()?.c_name().as_ptr();
        Ok(())
    })
}
