//! Where an endpoint takes connections: an abstract Unix socket, and a TCP port.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use crate::error::{Error, Result};
use crate::os::descriptor::adopt;
use crate::os::fork::Uninherited;
use crate::transfer::poller::{LISTENER, Poller};
use crate::transfer::{Config, EndpointAddress, Transport};

pub struct Listeners(Vec<Uninherited<OwnedFd>>);

/// The addresses of the interfaces that are up, each after its name. Those with a link come first, and then IPv4.
pub fn interfaces() -> Vec<(String, IpAddr)> {
    let (mut first, mut found) = (std::ptr::null_mut(), Vec::<(bool, String, IpAddr)>::new());
    // SAFETY: the list is libc's until it is freed, and a family tells the type of its address.
    unsafe {
        if libc::getifaddrs(&mut first) != 0 {
            return Vec::new();
        }
        for entry in std::iter::successors(first.as_ref(), |entry| entry.ifa_next.as_ref()) {
            let is_up = entry.ifa_flags as i32 & libc::IFF_UP != 0;
            let name = std::ffi::CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned();
            let is_idle = entry.ifa_flags as i32 & libc::IFF_RUNNING == 0;
            match entry.ifa_addr.as_ref().filter(|_| is_up).map(|at| at.sa_family.into()) {
                Some(libc::AF_INET) => {
                    let address = &*entry.ifa_addr.cast::<libc::sockaddr_in>();
                    found.push((is_idle, name, address.sin_addr.s_addr.to_ne_bytes().into()));
                }
                Some(libc::AF_INET6) => {
                    let address =
                        Ipv6Addr::from((*entry.ifa_addr.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr);
                    found.extend((!address.is_unicast_link_local()).then_some((
                        is_idle,
                        name,
                        address.into(),
                    )));
                }
                _ => {}
            }
        }
        libc::freeifaddrs(first);
    }
    found.sort_by_key(|(is_idle, _, ip)| (ip.is_loopback(), *is_idle, ip.is_ipv6()));
    found.into_iter().map(|(_, name, ip)| (name, ip)).collect()
}

/// Those by which other hosts may reach this one.
fn outward_addresses(with_ipv6: bool) -> Vec<IpAddr> {
    let all = interfaces().into_iter().map(|(_, ip)| ip);
    let mut all: Vec<_> = all.filter(|ip| !ip.is_loopback() && (with_ipv6 || ip.is_ipv4())).collect();
    let left_out = all.split_off(EndpointAddress::room_for(&all));
    if !left_out.is_empty() {
        log::warn!("the endpoint's address has no room for {left_out:?}; GPURDMA_LISTEN picks an interface");
    }
    all
}

fn bind(config: &Config) -> io::Result<TcpListener> {
    match &config.listen {
        Some(host) => match interfaces().into_iter().find(|(name, _)| name == host) {
            Some((_, ip)) => TcpListener::bind((ip, config.port)),
            None => TcpListener::bind((host.trim_matches(['[', ']']), config.port)),
        },
        None => TcpListener::bind((Ipv6Addr::UNSPECIFIED, config.port))
            .or_else(|_| TcpListener::bind((Ipv4Addr::UNSPECIFIED, config.port))),
    }
}

impl Listeners {
    /// Fills in the port and the interfaces of `address`.
    pub fn open(config: &Config, address: &mut EndpointAddress, poller: &Poller) -> Result<Self> {
        let local = Uninherited::made_by(|| {
            let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(address.socket_name())?)?;
            listener.set_nonblocking(true).map(|()| OwnedFd::from(listener))
        });
        let mut sockets = vec![local.map_err(|cause| Error::os("listen for local peers", cause))?];
        if config.transport != Some(Transport::Shm) || config.port != 0 || config.token.is_some() {
            let open = |address: &mut EndpointAddress| {
                let listener = bind(config)?;
                let own = listener.local_addr()?;
                address.port = own.port();
                address.interfaces =
                    if own.ip().is_unspecified() { outward_addresses(own.is_ipv6()) } else { vec![own.ip()] };
                listener.set_nonblocking(true)?;
                Uninherited::new(OwnedFd::from(listener))
            };
            let (host, port) = (config.listen.as_deref().unwrap_or("all interfaces"), config.port);
            let failure = |cause| Error::os(format_args!("listen on port {port} of {host}"), cause);
            sockets.push(open(address).map_err(failure)?);
        }
        for socket in &sockets {
            // SAFETY: the descriptor is ours. All ranks of a job may dial at once.
            unsafe { libc::listen(socket.as_raw_fd(), libc::SOMAXCONN) };
            poller.add(socket.as_raw_fd(), LISTENER)?;
        }
        Ok(Self(sockets))
    }

    /// Fails if this process has no descriptor left for a caller.
    pub fn accept(&self) -> io::Result<Option<Uninherited<OwnedFd>>> {
        let (none, flags) = (std::ptr::null_mut(), libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK);
        for listener in &self.0 {
            // SAFETY: the descriptor is ours, no address is asked for, and the result is new.
            let accept = || unsafe { adopt(libc::accept4(listener.as_raw_fd(), none, none.cast(), flags)) };
            match Uninherited::made_by(accept) {
                Ok(socket) => return Ok(Some(socket)),
                Err(cause) if matches!(cause.raw_os_error(), Some(libc::EAGAIN | libc::ECONNABORTED)) => {}
                Err(cause) => return Err(cause),
            }
        }
        Ok(None)
    }

    pub fn set_watched(&self, poller: &Poller, is_watched: bool) {
        let events = if is_watched { libc::EPOLLIN } else { 0 };
        self.0.iter().for_each(|socket| poller.change(socket.as_raw_fd(), events, LISTENER));
    }
}
