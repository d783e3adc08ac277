//! Length-prefixed messages over a Unix or TCP socket that never blocks.

use std::collections::VecDeque;
use std::fmt;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use super::ControlMessage;
use crate::error::{Error, Result, bail, ensure, error};
use crate::os::descriptor::{adopt, socket_address};
use crate::os::fork::Uninherited;
use crate::rdma::socket::{Enclosure, envelope};
use crate::transfer::poller::Poller;

const PREFIX: usize = size_of::<u32>();
const MAX_MESSAGE_BYTES: usize = 8 << 10;
/// More than a peer's messages about all its publications.
const MAX_UNSENT_BYTES: usize = 64 << 20;

#[derive(Clone, Debug)]
pub enum DialAddress {
    /// An abstract Unix socket.
    Local(String),
    Tcp(SocketAddr),
}

impl fmt::Display for DialAddress {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(_) => out.write_str("its socket on this host"),
            Self::Tcp(address) => address.fmt(out),
        }
    }
}

fn start_connecting<A>(family: i32, address: &A, len: usize) -> io::Result<Uninherited<OwnedFd>> {
    let kind = libc::SOCK_STREAM | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
    // SAFETY: the descriptor is new.
    let socket = Uninherited::made_by(|| unsafe { adopt(libc::socket(family, kind, 0)) })?;
    // SAFETY: the address is live and at least that long.
    if unsafe { libc::connect(socket.as_raw_fd(), std::ptr::from_ref(address).cast(), len as u32) } == 0 {
        return Ok(socket);
    }
    let cause = io::Error::last_os_error();
    if cause.raw_os_error() == Some(libc::EINPROGRESS) { Ok(socket) } else { Err(cause) }
}

impl DialAddress {
    pub fn dial(&self) -> io::Result<Uninherited<OwnedFd>> {
        match self {
            Self::Local(name) => {
                let mut address = libc::sockaddr_un { sun_family: libc::AF_UNIX as _, sun_path: [0; 108] };
                address.sun_path[1..].iter_mut().zip(name.bytes()).for_each(|(at, byte)| *at = byte as _);
                start_connecting(libc::AF_UNIX, &address, size_of::<libc::sa_family_t>() + 1 + name.len())
            }
            &Self::Tcp(given) => {
                let (address, len) = socket_address(given);
                start_connecting(address.sin6_family.into(), &address, len)
            }
        }
    }
}

pub struct ControlLink {
    socket: Uninherited<OwnedFd>,
    /// Who is at the other end of a Unix socket.
    pub process: Option<libc::ucred>,
    received: VecDeque<u8>,
    /// A file arrives no later than the message that names it.
    received_files: VecDeque<io::Result<OwnedFd>>,
    unsent: VecDeque<u8>,
    unsent_files: VecDeque<Arc<dyn AsRawFd + Send + Sync>>,
    is_blocked: bool,
    /// The other side has closed its socket, or has died.
    pub has_hung_up: bool,
    /// Why reading failed, if it did.
    pub failure: Option<ErrorKind>,
    poller: Arc<Poller>,
    token: u64,
}

impl ControlLink {
    /// A TCP connection fails once the other host has been silent for `outage`.
    pub fn new(
        socket: Uninherited<OwnedFd>,
        poller: &Arc<Poller>,
        token: u64,
        outage: Duration,
    ) -> Result<Self> {
        let fd = socket.as_raw_fd();
        let set = |level, name, value: i32| {
            // SAFETY: each of these options is an int. A Unix socket refuses those of TCP.
            unsafe { libc::setsockopt(fd, level, name, (&raw const value).cast(), 4) == 0 }
        };
        let mut process = None;
        if set(libc::IPPROTO_TCP, libc::TCP_NODELAY, 1) {
            let interval = (outage.as_secs() / 6).clamp(1, 60) as i32;
            set(libc::SOL_SOCKET, libc::SO_KEEPALIVE, 1);
            set(libc::IPPROTO_TCP, libc::TCP_KEEPIDLE, interval);
            set(libc::IPPROTO_TCP, libc::TCP_KEEPINTVL, interval);
            set(libc::IPPROTO_TCP, libc::TCP_USER_TIMEOUT, outage.as_millis().try_into().unwrap_or(i32::MAX));
        } else {
            let asked = crate::rdma::socket::peer_of(fd);
            let other = asked.map_err(|cause| Error::os("identify a local peer", cause))?;
            ensure!(other.uid == crate::rdma::socket::own_user(), Network, "it belongs to another user");
            process = Some(other);
        }
        poller.add(fd, token)?;
        Ok(Self {
            socket,
            process,
            received: VecDeque::new(),
            received_files: VecDeque::new(),
            unsent: VecDeque::new(),
            unsent_files: VecDeque::new(),
            is_blocked: false,
            has_hung_up: false,
            failure: None,
            poller: Arc::clone(poller),
            token,
        })
    }

    fn fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    pub fn set_token(&mut self, token: u64) {
        self.token = token;
        self.poller.change(
            self.fd(),
            libc::EPOLLIN | if self.is_blocked { libc::EPOLLOUT } else { 0 },
            token,
        );
    }

    fn with_tcp<T>(&self, ask: impl FnOnce(&TcpStream) -> T) -> T {
        // SAFETY: the descriptor is open, and is not closed through this.
        ask(&std::mem::ManuallyDrop::new(unsafe { TcpStream::from_raw_fd(self.fd()) }))
    }

    /// The interface that leads to the other side.
    pub fn local_ip(&self) -> IpAddr {
        self.with_tcp(TcpStream::local_addr).map_or(Ipv4Addr::LOCALHOST.into(), |own| own.ip().to_canonical())
    }

    /// The shortest that TCP has measured.
    pub fn round_trip(&self) -> Option<Duration> {
        // SAFETY: the struct is plain numbers, and the kernel writes at most `len` bytes of it.
        let (code, info) = unsafe {
            let (mut info, mut len) =
                (std::mem::zeroed::<libc::tcp_info>(), size_of::<libc::tcp_info>() as u32);
            (
                libc::getsockopt(
                    self.fd(),
                    libc::IPPROTO_TCP,
                    libc::TCP_INFO,
                    (&raw mut info).cast(),
                    &mut len,
                ),
                info,
            )
        };
        (code == 0 && info.tcpi_min_rtt > 0).then(|| Duration::from_micros(info.tcpi_min_rtt.into()))
    }

    pub fn is_connected(&self) -> bool {
        self.process.is_some() || self.with_tcp(TcpStream::peer_addr).is_ok()
    }

    pub fn send(&mut self, message: &ControlMessage) {
        let body = postcard::to_stdvec(message).expect("our messages are plain data");
        self.unsent.extend((body.len() as u32).to_le_bytes());
        self.unsent.extend(body);
        self.flush();
    }

    pub fn send_with_file(&mut self, message: &ControlMessage, file: Arc<dyn AsRawFd + Send + Sync>) {
        self.unsent_files.push_back(file);
        self.send(message);
    }

    /// Only reading reports a closed socket, so that a peer's last words are heard first.
    fn flush(&mut self) {
        while !self.unsent.is_empty() {
            let bytes = self.unsent.as_slices().0;
            // Each file needs a byte of its own to travel with.
            let len = if self.unsent_files.len() > 1 { 1 } else { bytes.len() };
            let mut content = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: len };
            let mut enclosure = self.unsent_files.front().map(|file| Enclosure::new(file.as_raw_fd()));
            let envelope = envelope(&mut content, enclosure.as_mut());
            // SAFETY: all that the envelope points at is live, and is only read.
            match usize::try_from(unsafe { libc::sendmsg(self.fd(), &envelope, libc::MSG_NOSIGNAL) }) {
                Ok(sent) => drop((self.unsent.drain(..sent), self.unsent_files.pop_front())),
                Err(_) if io::Error::last_os_error().kind() == ErrorKind::WouldBlock => break,
                Err(_) => {
                    self.unsent.clear();
                    // SAFETY: the descriptor is ours. Both sides then see the end.
                    unsafe { libc::shutdown(self.fd(), libc::SHUT_WR) };
                }
            }
        }
        if self.is_blocked == self.unsent.is_empty() {
            self.is_blocked = !self.is_blocked;
            self.set_token(self.token);
        }
    }

    /// Returns whether there was anything.
    fn read(&mut self) -> Result<bool> {
        let mut bytes = [0_u8; 4096];
        let mut content = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        let mut enclosure = Enclosure::new(-1);
        let mut envelope = envelope(&mut content, Some(&mut enclosure));
        // SAFETY: all that the envelope points at is live and of the lengths given.
        let len = unsafe { libc::recvmsg(self.fd(), &mut envelope, libc::MSG_CMSG_CLOEXEC) };
        if len <= 0 {
            let cause = io::Error::last_os_error();
            if len < 0 && cause.kind() == ErrorKind::WouldBlock {
                return Ok(false);
            }
            self.failure = (len < 0).then(|| cause.kind());
            ensure!(len == 0 || cause.kind() == ErrorKind::ConnectionReset, PeerLost, "{cause}");
            self.has_hung_up = true;
            bail!(PeerLost, "it has exited or died");
        }
        if envelope.msg_flags & libc::MSG_CTRUNC != 0 {
            self.received_files.push_back(Err(io::Error::from_raw_os_error(libc::EMFILE)));
        } else if enclosure.descriptor >= 0 {
            // SAFETY: the kernel has made the descriptor for us.
            self.received_files.push_back(unsafe { adopt(enclosure.descriptor) });
        }
        self.received.extend(&bytes[..len as usize]);
        Ok(true)
    }

    /// The next message, if all of it is here. It also sends what had to wait.
    pub fn receive(&mut self) -> Result<Option<ControlMessage>> {
        self.flush();
        ensure!(self.unsent.len() <= MAX_UNSENT_BYTES, Limit, "it does not read its messages");
        loop {
            if let Some((prefix, rest)) = self.received.make_contiguous().split_first_chunk() {
                let len = u32::from_le_bytes(*prefix) as usize;
                ensure!(len <= MAX_MESSAGE_BYTES, Format, "it is no gpurdma endpoint");
                if let Some(body) = rest.get(..len) {
                    let message = ControlMessage::parse(body)?;
                    self.received.drain(..PREFIX + len);
                    return Ok(Some(message));
                }
            }
            if !self.read()? {
                return Ok(None);
            }
        }
    }

    /// The file of the message that has just been received.
    pub fn take_file(&mut self) -> Result<File> {
        let file = self.received_files.pop_front().ok_or_else(|| error!(Format, "it sent no file"))?;
        file.map(File::from).map_err(|cause| Error::os("receive shared memory", cause))
    }
}

impl Drop for ControlLink {
    fn drop(&mut self) {
        self.poller.remove(self.fd());
    }
}
