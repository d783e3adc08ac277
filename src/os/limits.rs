//! The process's resource limits, as `ulimit` sets them.

/// `None` is unlimited.
pub fn soft(resource: libc::__rlimit_resource_t) -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: the call only fills the struct.
    unsafe { libc::getrlimit(resource, &mut limit) };
    Some(limit.rlim_cur).filter(|&value| value != libc::RLIM_INFINITY)
}
