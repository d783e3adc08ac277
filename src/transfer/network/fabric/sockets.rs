//! The sockets behind a TCP endpoint of libfabric, which has no call to reach them.

use std::io;
use std::os::fd::RawFd;

/// This process's sockets whose own address is `name`: an endpoint's listener, and all that it has accepted.
pub fn bound_to(name: &[u8]) -> io::Result<Vec<RawFd>> {
    let has_name = |&fd: &RawFd| {
        let mut own = [0_u8; size_of::<libc::sockaddr_storage>()];
        let mut len = own.len() as libc::socklen_t;
        // SAFETY: the buffer has that length, and the call fails for a number that is no socket.
        let is_socket = unsafe { libc::getsockname(fd, own.as_mut_ptr().cast(), &mut len) } == 0;
        is_socket && own.get(..len as usize) == Some(name)
    };
    let numbers =
        std::fs::read_dir("/proc/self/fd")?.filter_map(|fd| fd.ok()?.file_name().to_str()?.parse().ok());
    Ok(numbers.filter(has_name).collect())
}

/// Ends their connections and their listening. They stay open, for their owner to close.
pub fn shut_down(sockets: &[RawFd]) {
    // SAFETY: the call touches no memory.
    sockets.iter().for_each(|&fd| _ = unsafe { libc::shutdown(fd, libc::SHUT_RDWR) });
}

#[cfg(test)]
#[test]
#[ignore = "needs libfabric"]
fn libfabric_keeps_no_socket_of_a_lane_that_closes_during_a_handshake() {
    use std::net::{Ipv4Addr, TcpStream};
    use std::sync::Arc;

    let poller = Arc::new(crate::transfer::poller::Poller::new().unwrap());
    let (_, mut card) = super::open(Ipv4Addr::LOCALHOST.into(), &poller).unwrap().pop().unwrap();
    let name = card.open_lane(1).unwrap();
    let silent = TcpStream::connect((Ipv4Addr::LOCALHOST, u16::from_be_bytes([name[2], name[3]]))).unwrap();
    card.poll(&mut Vec::new()).unwrap();
    assert_eq!(bound_to(&name).unwrap().len(), 2);
    card.close_lane(1);
    assert_eq!(bound_to(&name).unwrap().len(), 0);
    drop(silent);
    card.poll(&mut Vec::new()).unwrap();
}
