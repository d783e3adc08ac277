//! The descriptors that an endpoint watches, and sleeping until one is ready.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::Duration;

use crate::error::{Error, Result};
use crate::os::descriptor::{Bell, adopt};

/// Only ends a sleep.
pub const WAKE_UP: u64 = 0;
pub const LISTENER: u64 = 1;
pub const CARD_EVENT: u64 = 2;
/// From here on, a token is the id of a peer or a handshake.
pub const FIRST_ID: u64 = 3;

/// How soon a part of the engine has to be looked at again, if no descriptor becomes ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    Never,
    /// It has a time limit to watch.
    Timer,
    /// It waits for something that has no descriptor, such as a GPU.
    Polling,
    Now,
}

impl Urgency {
    pub fn only_if(self, condition: bool) -> Self {
        if condition { self } else { Self::Never }
    }
}

pub struct Poller {
    epoll: OwnedFd,
    /// Ends a sleep, or else the next one.
    pub bell: Bell,
}

impl Poller {
    pub fn new() -> Result<Self> {
        // SAFETY: the descriptor is new.
        let epoll = unsafe { adopt(libc::epoll_create1(libc::EPOLL_CLOEXEC)) };
        let epoll = epoll.map_err(|cause| Error::os("create an event descriptor", cause))?;
        Ok(Self { epoll, bell: Bell::new()? })
    }

    fn control(&self, operation: i32, fd: RawFd, events: i32, token: u64) -> Result<()> {
        let mut event = libc::epoll_event { events: events as u32, u64: token };
        // SAFETY: the event is live, and the kernel checks the descriptors.
        let code = unsafe { libc::epoll_ctl(self.epoll.as_raw_fd(), operation, fd, &mut event) };
        if code == 0 { Ok(()) } else { Err(Error::errno("watch a descriptor")) }
    }

    pub fn add(&self, fd: RawFd, token: u64) -> Result<()> {
        self.control(libc::EPOLL_CTL_ADD, fd, libc::EPOLLIN, token)
    }

    pub fn change(&self, fd: RawFd, events: i32, token: u64) {
        // It fails only for a descriptor that was never added.
        let _ = self.control(libc::EPOLL_CTL_MOD, fd, events, token);
    }

    pub fn remove(&self, fd: RawFd) {
        let _ = self.control(libc::EPOLL_CTL_DEL, fd, 0, 0);
    }

    /// The tokens of those that are ready now.
    pub fn ready(&self) -> impl Iterator<Item = u64> + use<> {
        let mut events = [libc::epoll_event { events: 0, u64: 0 }; 64];
        // SAFETY: the array has that length.
        let count = unsafe { libc::epoll_wait(self.epoll.as_raw_fd(), events.as_mut_ptr(), 64, 0) };
        events.into_iter().take(count.max(0) as usize).map(|event| event.u64)
    }

    /// Returns whether a descriptor other than the bell has ended it.
    pub fn sleep(&self, limit: Duration) -> bool {
        let watch = |fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
        let mut both = [self.epoll.as_raw_fd(), self.bell.fd().as_raw_fd()].map(watch);
        let limit = libc::timespec { tv_sec: limit.as_secs() as _, tv_nsec: limit.subsec_nanos().into() };
        // SAFETY: the structs are live. The caller looks for itself what has happened.
        unsafe { libc::ppoll(both.as_mut_ptr(), 2, &limit, std::ptr::null()) };
        if both[1].revents != 0 {
            self.bell.silence();
        }
        both[0].revents != 0
    }
}
