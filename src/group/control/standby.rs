//! The ports through which ranks still reach each other once rank 0 is gone.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use super::message::{self, Member, Secret};
use crate::fork::Uninherited;

/// For one connection, and for its greeting.
pub const PATIENCE: Duration = Duration::from_millis(500);

pub struct Standby {
    /// Where this rank would gather the survivors.
    pub listener: Uninherited<TcpListener>,
    pub letterbox: Letterbox,
}

impl Standby {
    /// On free ports of `address`. Also gives the listener's address and the letterbox's port.
    pub fn open(mut address: SocketAddr) -> io::Result<(Self, SocketAddr, u16)> {
        address.set_port(0);
        let listener = Uninherited::made_by(|| TcpListener::bind(address))?;
        let letterbox = Uninherited::made_by(|| UdpSocket::bind(address))?;
        letterbox.set_nonblocking(true)?;
        let (address, port) = (listener.local_addr()?, letterbox.local_addr()?.port());
        Ok((Self { listener, letterbox: Letterbox(letterbox) }, address, port))
    }
}

/// Holds the news that the survivors went on without this rank, even while the process is stopped.
pub struct Letterbox(Uninherited<UdpSocket>);

fn dismissal(secret: &Secret) -> Secret {
    message::proof(b"left out", secret)
}

impl Letterbox {
    /// Tells `member` that the survivors of the group with `secret` go on without it.
    pub fn dismiss(&self, member: &Member, secret: &Secret) {
        const COPIES: usize = 3;
        let mut address = member.standby;
        address.set_port(member.letterbox);
        for _ in 0..COPIES {
            let _ = self.0.send_to(&dismissal(secret), address);
        }
    }

    /// Takes what has come, and says whether a dismissal was among it.
    pub fn take_dismissal(&self, secret: &Secret) -> bool {
        const MOST_LETTERS: usize = 4096;
        let next = || {
            let mut letter = Secret::default();
            self.0.recv(&mut letter).ok().map(|_| letter)
        };
        std::iter::from_fn(next).take(MOST_LETTERS).any(|letter| letter == dismissal(secret))
    }
}

/// Whether `member` has died, destroyed its group or shrunk it.
pub fn is_closed(member: &Member) -> bool {
    TcpStream::connect_timeout(&member.standby, PATIENCE)
        .is_err_and(|cause| cause.kind() == ErrorKind::ConnectionRefused)
}
