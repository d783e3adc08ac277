//! The ports through which ranks still reach each other once rank 0 is gone.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use super::message::{self, Member, Secret};
use crate::os::fork::Uninherited;
use crate::sync::wait::{self, Deadline};

/// For one connection, and for its greeting.
pub const PATIENCE: Duration = Duration::from_millis(500);

pub struct Standby {
    /// Where this rank would gather the survivors.
    pub listener: Uninherited<TcpListener>,
    pub letterbox: Letterbox,
    /// Where it would take over as the hub.
    pub hub: Uninherited<TcpListener>,
}

impl Standby {
    /// On free ports of the host of `address`, which it writes into `member`.
    pub fn open(mut address: SocketAddr, member: &mut Member) -> io::Result<Self> {
        address.set_port(0);
        let listen = || Uninherited::made_by(|| TcpListener::bind(address));
        let (listener, hub, letterbox) =
            (listen()?, listen()?, Uninherited::made_by(|| UdpSocket::bind(address))?);
        hub.set_nonblocking(true)?;
        letterbox.set_nonblocking(true)?;
        member.standby = listener.local_addr()?;
        (member.hub_port, member.letterbox) = (hub.local_addr()?.port(), letterbox.local_addr()?.port());
        Ok(Self { listener, letterbox: Letterbox(letterbox), hub })
    }
}

/// The standby port of a group that has been shrunk. While it is open, those left out cannot take us for dead.
pub type SignOfLife = Arc<Uninherited<TcpListener>>;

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
        const MAX_LETTERS: usize = 4096;
        let next = || {
            let mut letter = Secret::default();
            self.0.recv(&mut letter).ok().map(|_| letter)
        };
        std::iter::from_fn(next).take(MAX_LETTERS).any(|letter| letter == dismissal(secret))
    }
}

fn is_closed(address: SocketAddr) -> bool {
    TcpStream::connect_timeout(&address, PATIENCE)
        .is_err_and(|cause| cause.kind() == ErrorKind::ConnectionRefused)
}

impl Member {
    /// Whether it will never go on: it has died, destroyed its group or failed to shrink it.
    pub fn has_ended(&self) -> bool {
        is_closed(self.standby)
    }

    /// [`Member::has_ended`] after its link was reset, since a process that dies closes one socket after another.
    pub fn is_ending(&self) -> bool {
        let (deadline, mut pause) = (Deadline::after(PATIENCE), Duration::from_millis(2));
        while !self.has_ended() {
            if deadline.remaining().is_zero() {
                return false;
            }
            wait::sleep(pause.min(deadline.remaining()));
            pause *= 3;
        }
        true
    }

    /// Whether it has died or destroyed this group, though it may go on in another.
    pub fn has_closed_its_group(&self) -> bool {
        is_closed(self.hub_address())
    }
}
