//! Length-prefixed messages over a TCP socket that never blocks.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::os::fork::Uninherited;
use crate::sync::wait::Deadline;

const PREFIX: usize = size_of::<u32>();

pub struct RankLink {
    socket: Uninherited<TcpStream>,
    received: Vec<u8>,
    unsent: VecDeque<u8>,
    /// The longest message that it reads.
    limit: usize,
    /// When the last message came.
    pub heard: Instant,
    /// A write that fails uses up the socket's error, after which a reset reads like an orderly end.
    has_failed: bool,
}

impl RankLink {
    /// For a stranger: a greeting fits.
    const STRANGER_LIMIT: usize = 1 << 10;
    /// For a rank: the list of all ranks fits.
    const RANK_LIMIT: usize = 4 << 20;

    pub fn new(socket: TcpStream) -> io::Result<Self> {
        let socket = Uninherited::new(socket)?;
        socket.set_nonblocking(true)?;
        socket.set_nodelay(true)?;
        let limit = Self::STRANGER_LIMIT;
        Ok(Self {
            socket,
            received: Vec::new(),
            unsent: VecDeque::new(),
            limit,
            heard: Instant::now(),
            has_failed: false,
        })
    }

    pub fn trust(&mut self) {
        self.limit = Self::RANK_LIMIT;
    }

    /// Our address and the peer's.
    pub fn ends(&self) -> io::Result<[SocketAddr; 2]> {
        Ok([self.socket.local_addr()?, self.socket.peer_addr()?])
    }

    /// Closes `links` once the peers have, since closing with input unread drops what is still on its way out.
    pub fn hang_up(links: Vec<Self>, deadline: &Deadline) {
        links.iter().for_each(|link| drop(link.socket.shutdown(Shutdown::Write)));
        for link in links {
            let is_open = |cause: io::Error| cause.kind() == ErrorKind::WouldBlock;
            while io::copy(&mut &*link.socket, &mut io::sink()).is_err_and(is_open)
                && !deadline.remaining().is_zero()
            {
                sleep_on(&mut [readable(link.socket.as_raw_fd())], deadline.remaining());
            }
        }
    }

    pub fn send(&mut self, message: &impl Serialize) {
        let body = postcard::to_stdvec(message).expect("our messages are plain data");
        self.unsent.extend((body.len() as u32).to_le_bytes());
        self.unsent.extend(body);
        self.flush();
    }

    /// Writes what the socket takes, and says whether that was all.
    /// Only reading reports a closed socket, so that a peer's last words are heard first.
    pub fn flush(&mut self) -> bool {
        while !self.unsent.is_empty() {
            match (&*self.socket).write(self.unsent.make_contiguous()) {
                Ok(written) => drop(self.unsent.drain(..written)),
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return false,
                Err(_) => (self.unsent, self.has_failed) = (VecDeque::new(), true),
            }
        }
        true
    }

    /// The next message, if all of it is here.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        loop {
            let body = self.received.first_chunk().map(|&prefix| u32::from_le_bytes(prefix) as usize);
            if body.is_some_and(|body| body > self.limit) {
                return Err(io::Error::new(ErrorKind::InvalidData, "a message is too long"));
            }
            let missing = PREFIX + body.unwrap_or(0) - self.received.len();
            if missing == 0 {
                let message = postcard::from_bytes(&self.received[PREFIX..]);
                self.received.clear();
                self.heard = Instant::now();
                return message.map(Some).map_err(|cause| io::Error::new(ErrorKind::InvalidData, cause));
            }
            match (&*self.socket).take(missing as u64).read_to_end(&mut self.received) {
                Ok(read) if read < missing && self.has_failed => {
                    return Err(ErrorKind::ConnectionReset.into());
                }
                Ok(read) if read < missing => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(_) => {}
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(cause) => return Err(cause),
            }
        }
    }

    /// The next message, or none if the deadline comes first.
    pub fn receive_by<T: DeserializeOwned>(&mut self, deadline: &Deadline) -> io::Result<Option<T>> {
        loop {
            self.flush();
            let message = self.receive()?;
            if message.is_some() || deadline.remaining().is_zero() {
                return Ok(message);
            }
            sleep_on(&mut [self.interest()], deadline.remaining());
        }
    }

    pub fn interest(&self) -> libc::pollfd {
        let mut interest = readable(self.socket.as_raw_fd());
        if !self.unsent.is_empty() {
            interest.events |= libc::POLLOUT;
        }
        interest
    }
}

pub fn readable(fd: RawFd) -> libc::pollfd {
    libc::pollfd { fd, events: libc::POLLIN, revents: 0 }
}

/// Sleeps until a socket is ready, a signal comes or `longest` has passed.
pub fn sleep_on(sockets: &mut [libc::pollfd], longest: Duration) {
    let milliseconds = longest.as_micros().div_ceil(1000).min(60_000) as i32;
    // SAFETY: the pointer and the length describe the slice.
    unsafe { libc::poll(sockets.as_mut_ptr(), sockets.len() as _, milliseconds) };
}
