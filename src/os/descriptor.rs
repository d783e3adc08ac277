//! Descriptors and their limits, as libc gives them.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use super::limits;
use crate::error::{Error, Result};
use crate::sync::wait::uncancelled;

/// # Safety
/// `result` is a descriptor that nobody owns, or the -1 of a call that has just failed.
pub unsafe fn adopt(result: RawFd) -> io::Result<OwnedFd> {
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: nobody else owns the descriptor.
    past_standard(unsafe { OwnedFd::from_raw_fd(result) })
}

/// Moves a descriptor off the number of a closed standard stream, where the program's `printf` would reach it.
pub fn past_standard(descriptor: OwnedFd) -> io::Result<OwnedFd> {
    // The standard library's duplicates are numbered from 3.
    if descriptor.as_raw_fd() > libc::STDERR_FILENO { Ok(descriptor) } else { descriptor.try_clone() }
}

/// An empty file in memory. It can never shrink, so a peer cannot cut pages from under a mapping.
pub fn memory_file(label: &CStr) -> io::Result<File> {
    // SAFETY: the label is a C string, and the descriptor is new.
    let file =
        unsafe { adopt(libc::memfd_create(label.as_ptr(), libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING)) }?;
    // SAFETY: the descriptor is ours. A peer that maps the file checks the seal.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_ADD_SEALS, libc::F_SEAL_SHRINK | libc::F_SEAL_SEAL) };
    Ok(file.into())
}

/// Past this size, the kernel would kill the process with SIGXFSZ.
pub fn file_size_limit() -> u64 {
    limits::soft(libc::RLIMIT_FSIZE).unwrap_or(u64::MAX)
}

/// Refuses a file that would be past [`file_size_limit`].
pub fn check_file_size(bytes: u64) -> io::Result<()> {
    if bytes > file_size_limit() { Err(io::Error::from_raw_os_error(libc::EFBIG)) } else { Ok(()) }
}

/// An address of either family as the kernel takes it, and its length.
pub fn socket_address(given: SocketAddr) -> (libc::sockaddr_in6, usize) {
    let (sin6_port, none) = (given.port().to_be(), libc::in6_addr { s6_addr: [0; 16] });
    let (family, sin6_flowinfo, sin6_addr, sin6_scope_id, len) = match given {
        // IPv4 has its address where IPv6 has the flow.
        SocketAddr::V4(given) => {
            (libc::AF_INET, given.ip().to_bits().to_be(), none, 0, size_of::<libc::sockaddr_in>())
        }
        SocketAddr::V6(given) => (
            libc::AF_INET6,
            0,
            libc::in6_addr { s6_addr: given.ip().octets() },
            given.scope_id(),
            size_of::<libc::sockaddr_in6>(),
        ),
    };
    (libc::sockaddr_in6 { sin6_family: family as _, sin6_port, sin6_flowinfo, sin6_addr, sin6_scope_id }, len)
}

/// A descriptor that is readable when `other` or the bell is.
pub fn join_descriptors(other: RawFd, bell: &Bell) -> Result<OwnedFd> {
    // SAFETY: the descriptor is new.
    let epoll = unsafe { adopt(libc::epoll_create1(libc::EPOLL_CLOEXEC)) };
    let epoll = epoll.map_err(|cause| Error::os("create an event descriptor", cause))?;
    for member in [other, bell.fd().as_raw_fd()] {
        let mut readable = libc::epoll_event { events: libc::EPOLLIN as u32, u64: 0 };
        // SAFETY: the event is live, and the kernel checks the descriptors.
        if unsafe { libc::epoll_ctl(epoll.as_raw_fd(), libc::EPOLL_CTL_ADD, member, &mut readable) } != 0 {
            return Err(Error::errno("watch a descriptor"));
        }
    }
    Ok(epoll)
}

/// A descriptor that becomes readable on request.
pub struct Bell(OwnedFd);

impl Bell {
    pub fn new() -> Result<Self> {
        // SAFETY: the descriptor is new.
        let made = unsafe { adopt(libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK)) };
        made.map(Self).map_err(|cause| Error::os("create an event descriptor", cause))
    }

    pub fn ring(&self) {
        // SAFETY: the descriptor is ours. The call fails only if it is readable already.
        uncancelled(|| unsafe { libc::eventfd_write(self.0.as_raw_fd(), 1) });
    }

    pub fn silence(&self) {
        // SAFETY: the descriptor is ours and the output is live. It fails only if it is silent already.
        unsafe { libc::eventfd_read(self.0.as_raw_fd(), &mut 0) };
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Whether this process could open `count` more descriptors.
pub fn has_room_for(count: usize) -> bool {
    // SAFETY: it only reads a number.
    let limit = unsafe { libc::sysconf(libc::_SC_OPEN_MAX) }.clamp(0, RawFd::MAX.into()) as RawFd;
    // SAFETY: it only asks. The highest numbers are taken last.
    (0..limit).rev().filter(|&fd| unsafe { libc::fcntl(fd, libc::F_GETFD) } < 0).take(count).count() == count
}
