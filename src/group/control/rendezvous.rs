//! How ranks find each other: the lowest listens, and the others connect and show the token.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use super::link::{self, Link};
use super::message::{self, Banner, Hello, Member, Message, Secret, Verdict, name_ranks};
use super::standby::Standby;
use crate::error::{Error, Result, bail, ensure, error};
use crate::fork::Uninherited;
use crate::group::launcher::next_port;
use crate::wait::Deadline;
use crate::{rdma, settings};

/// How many ports in a row may be taken by other programs.
const PORTS: usize = 8;
const TICK: Duration = Duration::from_millis(20);

/// The result of a rendezvous.
pub struct Met {
    pub rank: usize,
    pub members: Vec<Member>,
    /// By rank. Rank 0 has a link to each of the others, and they have the one to it.
    pub links: Vec<Option<Link>>,
    /// The token of the next rendezvous, should survivors need one.
    pub secret: Secret,
    pub standby: Option<Standby>,
}

impl Met {
    pub fn alone() -> Result<Self> {
        let member = introduce(0, (IpAddr::from([0; 4]), 0).into(), 0)?;
        Ok(Self {
            rank: 0,
            members: vec![member],
            links: vec![None],
            secret: Secret::default(),
            standby: None,
        })
    }
}

pub struct Meeting<'a> {
    pub token: &'a [u8],
    pub rank: usize,
    pub size: usize,
    pub deadline: Deadline,
}

/// Lets a rendezvous go on without some ranks.
pub trait Survivors {
    /// Fails if the host itself has been left out.
    fn check_wanted(&self) -> Result<()>;
    fn is_gone(&self, rank: usize) -> bool;
    /// Makes `ranks` the only ones that go on, before any of them hears of it.
    fn settle(&self, ranks: &[usize]) -> Result<()>;
}

/// What was found at an address.
pub enum Visit {
    Nobody(io::Error),
    /// A listener that did not greet in time.
    Silence,
    OtherProgram,
    OtherJob,
    Met(Met),
}

pub fn random_secret() -> Result<Secret> {
    let mut secret = Secret::default();
    getrandom::fill(&mut secret).map_err(|cause| error!(Io, "cannot get random bytes: {cause}"))?;
    Ok(secret)
}

pub fn host_name() -> Result<String> {
    let name = std::fs::read_to_string("/proc/sys/kernel/hostname");
    Ok(name.map_err(|cause| Error::os("read the host name", cause))?.trim().to_owned())
}

/// Equal for processes that can share memory and reach each other over loopback.
pub fn host_id() -> Result<u64> {
    Ok(rdma::host_id()? ^ rustc_hash::FxBuildHasher.hash_one(settings::text("GPURDMA_HOST_ID")))
}

fn introduce(rank: usize, standby: SocketAddr, letterbox: u16) -> Result<Member> {
    let label = format!("process {} on {}", std::process::id(), host_name()?);
    Ok(Member { rank, host_id: host_id()?, label, standby, letterbox })
}

fn open_standby(rank: usize, beside: io::Result<SocketAddr>) -> Result<(Standby, Member)> {
    let (standby, address, letterbox) =
        beside.and_then(Standby::open).map_err(|cause| Error::os("open the group's standby ports", cause))?;
    Ok((standby, introduce(rank, address, letterbox)?))
}

pub fn resolve(host: &str, port: u16) -> Result<Vec<SocketAddr>> {
    let found = (host.trim_matches(['[', ']']), port).to_socket_addrs().map_err(|cause| {
        error!(
            InvalidArgument,
            "the meeting address {host:?} is unknown ({cause}); set MASTER_ADDR to the name or address \
             of rank 0's host, and MASTER_PORT to the port"
        )
    })?;
    Ok(found.collect())
}

fn ports_from(port: u16) -> impl Iterator<Item = u16> {
    std::iter::successors(Some(port), |&port| Some(next_port(port))).take(PORTS)
}

/// Listens on `host` alone, at the first free port from `port` on. Port 0 is any.
pub fn listen(host: &str, port: u16) -> Result<Uninherited<TcpListener>> {
    let mut addresses = resolve(host, port)?;
    for port in ports_from(port) {
        addresses.iter_mut().for_each(|address| address.set_port(port));
        match Uninherited::made_by(|| TcpListener::bind(&addresses[..])) {
            Ok(listener) => return Ok(listener),
            Err(cause) if cause.kind() == ErrorKind::AddrInUse => {}
            Err(cause) if cause.kind() == ErrorKind::AddrNotAvailable => bail!(
                InvalidArgument,
                "rank 0 cannot listen on {host}, which is not an address of its host; set MASTER_ADDR to one"
            ),
            Err(cause) => return Err(Error::os(format_args!("listen on {host} port {port}"), cause)),
        }
    }
    bail!(Io, "{PORTS} ports from {port} on are all in use on {host}; set MASTER_PORT to a free one")
}

/// The listening side of a rendezvous.
struct Reception<'a> {
    meeting: &'a Meeting<'a>,
    listener: &'a TcpListener,
    strangers: VecDeque<(Link, Secret)>,
    admitted: Vec<Option<(Link, Member)>>,
}

impl Reception<'_> {
    /// Past it the oldest is dropped, so that idle connections cannot use up our descriptors.
    const MOST_STRANGERS: usize = 256;

    fn accept(&mut self) -> Result<()> {
        for _ in 0..Self::MOST_STRANGERS / 4 {
            let mut link = match self.listener.accept().and_then(|(socket, _)| Link::new(socket)) {
                Ok(link) => link,
                Err(cause) if cause.raw_os_error() == Some(libc::EMFILE) => {
                    return Err(Error::os("accept a rank's connection", cause));
                }
                Err(_) => break,
            };
            let challenge = random_secret()?;
            link.send(&Banner { magic: message::MAGIC, version: message::VERSION, challenge });
            if self.strangers.len() == Self::MOST_STRANGERS {
                self.strangers.pop_front();
            }
            self.strangers.push_back((link, challenge));
        }
        Ok(())
    }

    fn hear_strangers(&mut self) {
        for (mut link, challenge) in std::mem::take(&mut self.strangers) {
            match link.receive::<Hello>() {
                Ok(None) => self.strangers.push_back((link, challenge)),
                Ok(Some(hello)) if hello.proof == message::proof(self.meeting.token, &challenge) => {
                    self.admit(link, hello);
                }
                Ok(Some(_)) => {
                    log::warn!("the rendezvous turned away a process with another token");
                    link.send(&Message::WrongToken);
                }
                Err(cause) => log::info!("the rendezvous dropped a stray connection: {cause}"),
            }
        }
    }

    /// A misfit is turned away, not fatal: where there is no token, it may be of another job.
    fn admit(&mut self, mut link: Link, Hello { size, member, .. }: Hello) {
        let (own_size, rank) = (self.meeting.size, member.rank);
        let refusal = if size != own_size || rank >= size {
            error!(Mismatch, "rank {rank} has a group size of {size}, but rank 0 has {own_size}")
        } else if rank == self.meeting.rank || self.admitted[rank].is_some() {
            error!(
                Mismatch,
                "two processes claim rank {rank}; give each job its own MASTER_PORT or GPURDMA_TOKEN"
            )
        } else {
            link.trust();
            link.send(&Message::Awaiting("the other ranks".into()));
            self.admitted[rank] = Some((link, member));
            return;
        };
        log::warn!("the rendezvous turned away {}: {refusal}", member.label);
        link.send(&Message::Failed(Verdict::new(&refusal, Vec::new())));
    }

    /// Drops a rank that has gone since it was admitted, and says which, and why it went.
    fn departure(&mut self) -> Option<(usize, Error)> {
        self.admitted.iter_mut().find_map(|seat| {
            let (link, Member { rank, label, .. }) = seat.as_mut()?;
            let why = match link.receive() {
                Ok(None) => return None,
                Ok(Some(Message::Failed(verdict))) => verdict.error(),
                _ => error!(PeerLost, "rank {rank} ({label}) died during the rendezvous"),
            };
            seat.take().map(|(_, member)| (member.rank, why))
        })
    }

    fn tell_all(&mut self, message: &Message) {
        self.admitted.iter_mut().flatten().for_each(|(link, _)| link.send(message));
    }

    /// Admits ranks until all are here. With `survivors` it goes on without those that do not come.
    fn fill(&mut self, survivors: Option<&dyn Survivors>) -> Result<()> {
        let Meeting { rank: own, size, deadline, .. } = *self.meeting;
        let (mut announced, mut last_news) = (String::new(), Instant::now() - TICK);
        loop {
            survivors.map_or(Ok(()), Survivors::check_wanted)?;
            self.accept()?;
            self.hear_strangers();
            if let Some((rank, why)) = self.departure().filter(|_| survivors.is_none()) {
                return Err(self.turn_all_away(rank, why));
            }
            let is_awaited = |&rank: &usize| {
                rank != own
                    && self.admitted[rank].is_none()
                    && !survivors.is_some_and(|known| known.is_gone(rank))
            };
            let awaited: Vec<_> = (0..size).filter(is_awaited).collect();
            let is_over = deadline.remaining().is_zero();
            if awaited.is_empty() || (is_over && survivors.is_some()) {
                let here: Vec<_> =
                    (0..size).filter(|&rank| rank == own || self.admitted[rank].is_some()).collect();
                return survivors.map_or(Ok(()), |survivors| survivors.settle(&here));
            }
            let address =
                self.listener.local_addr().map_err(|cause| Error::os("query the listener", cause))?;
            // Many hosts' own names stand for 127.0.1.1.
            let reach = if address.ip().is_loopback() { ", which only rank 0's host reaches" } else { "" };
            let news = format!("{} to join at {address}{reach}", name_ranks(&awaited));
            if is_over {
                return Err(deadline.missed(news));
            }
            if news != announced && last_news.elapsed() >= TICK {
                self.tell_all(&Message::Awaiting(news.clone()));
                (announced, last_news) = (news, Instant::now());
            }
            self.doze();
        }
    }

    fn doze(&self) {
        let strangers = self.strangers.iter().map(|(link, _)| link.interest());
        let mut sockets: Vec<_> = strangers.chain([link::readable(self.listener.as_raw_fd())]).collect();
        link::sleep_on(&mut sockets, TICK);
    }

    /// Tells every rank of the loss of one, those too that have yet to come.
    fn turn_all_away(&mut self, lost: usize, why: Error) -> Error {
        let verdict = Message::Failed(Verdict::new(&why, Vec::new()));
        let mut knows: Vec<_> =
            (0..self.meeting.size).map(|rank| rank == lost || rank == self.meeting.rank).collect();
        loop {
            for (mut link, member) in self.admitted.iter_mut().filter_map(Option::take) {
                link.send(&verdict);
                knows[member.rank] = true;
            }
            if !knows.contains(&false) || self.meeting.deadline.remaining().is_zero() {
                return why;
            }
            self.doze();
            if self.accept().is_err() {
                return why;
            }
            self.hear_strangers();
        }
    }
}

impl Meeting<'_> {
    /// Gathers the other ranks, or the `survivors` among them, who are numbered afresh.
    pub fn host(&self, listener: &TcpListener, survivors: Option<&dyn Survivors>) -> Result<Met> {
        listener.set_nonblocking(true).map_err(|cause| Error::os("set up the listener", cause))?;
        let (standby, own) = open_standby(self.rank, listener.local_addr())?;
        let admitted = (0..self.size).map(|_| None).collect();
        let mut reception = Reception { meeting: self, listener, strangers: VecDeque::new(), admitted };
        if let Err(failure) = reception.fill(survivors) {
            reception.tell_all(&Message::Failed(Verdict::new(&failure, Vec::new())));
            return Err(failure);
        }
        let others = reception.admitted.into_iter().flatten().map(|(link, member)| (Some(link), member));
        let (mut links, members): (Vec<_>, Vec<_>) = [(None, own)].into_iter().chain(others).unzip();
        let secret = random_secret()?;
        let welcome = Message::Welcome { members: members.clone(), secret };
        links.iter_mut().flatten().for_each(|link| link.send(&welcome));
        Ok(Met { rank: 0, members, links, secret, standby: Some(standby) })
    }

    /// Looks for rank 0, which may start later, at the first port from `port` on that was free.
    pub fn find(&self, host: &str, port: u16) -> Result<Met> {
        /// By then a taken port may have come free again, which hides the next one.
        const SEARCH_ALL_AFTER: Duration = Duration::from_secs(3);
        /// How long our own job's rank 0 gets to turn up beside another job's.
        const OTHER_JOB_PATIENCE: Duration = Duration::from_secs(5);
        let (addresses, start) = (resolve(host, port)?, Instant::now());
        let (mut other_job, mut last_cause) = (None, String::from("no answer"));
        loop {
            let patience = (Duration::from_millis(200) + start.elapsed() / 4).min(Duration::from_secs(5));
            for port in ports_from(port) {
                let mut is_taken = false;
                for mut address in addresses.iter().copied() {
                    address.set_port(port);
                    match self.visit(address, patience)? {
                        Visit::Met(met) => return Ok(met),
                        Visit::Nobody(cause) => last_cause = cause.to_string(),
                        Visit::Silence | Visit::OtherProgram => is_taken = true,
                        Visit::OtherJob => {
                            is_taken = true;
                            other_job.get_or_insert((address, Instant::now()));
                        }
                    }
                }
                if !is_taken && start.elapsed() < SEARCH_ALL_AFTER {
                    break;
                }
            }
            let is_over = self.deadline.remaining().is_zero();
            if let Some((address, since)) = other_job {
                ensure!(
                    !is_over && since.elapsed() < OTHER_JOB_PATIENCE,
                    Mismatch,
                    "the rendezvous at {address} turned this process away: its token differs; give all \
                     ranks the same GPURDMA_TOKEN, or this job its own MASTER_PORT"
                );
            }
            if is_over {
                return Err(self
                    .deadline
                    .missed(format_args!("rank 0 at {host} port {port} ({last_cause})")));
            }
            let pause = (start.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(200));
            std::thread::sleep(pause.min(self.deadline.remaining()));
        }
    }

    /// Joins a rank 0 that already listens at `address`. Silence is met with a new call, since a listener
    /// that closes during the handshake can leave the caller connected to nothing.
    pub fn accept_invitation(&self, address: SocketAddr) -> Result<Met> {
        let mut patience = Duration::from_secs(1);
        loop {
            let visit = self.visit(address, patience)?;
            let has_time = !self.deadline.remaining().is_zero();
            match visit {
                Visit::Met(met) => return Ok(met),
                Visit::Silence if has_time => {}
                Visit::Nobody(cause) if has_time && cause.kind() == ErrorKind::TimedOut => {}
                Visit::Silence => {
                    return Err(self.deadline.missed(format_args!("rank 0 to answer at {address}")));
                }
                Visit::Nobody(cause) => bail!(
                    Io,
                    "cannot reach rank 0 at {address}: {cause}; set MASTER_ADDR to an address of its host that all ranks reach"
                ),
                _ => bail!(PeerLost, "rank 0, at {address}, gave up the rendezvous"),
            }
            patience = patience.saturating_mul(2);
        }
    }

    /// Joins the rendezvous at `address` if it is ours and greets within `patience`.
    pub fn visit(&self, address: SocketAddr, patience: Duration) -> Result<Visit> {
        let patience = patience.min(self.deadline.remaining()).max(Duration::from_millis(1));
        let connected = TcpStream::connect_timeout(&address, patience).and_then(|socket| {
            // With nobody listening, the kernel may connect a socket to itself.
            if socket.local_addr()? == address {
                Err(ErrorKind::ConnectionRefused.into())
            } else {
                Link::new(socket)
            }
        });
        let mut link = match connected {
            Ok(link) => link,
            Err(cause) if cause.raw_os_error() == Some(libc::EMFILE) => {
                return Err(Error::os("connect to the rendezvous", cause));
            }
            Err(cause) => return Ok(Visit::Nobody(cause)),
        };
        let banner = match link.receive_by::<Banner>(&Deadline::after(patience)) {
            Ok(Some(banner)) if banner.magic == message::MAGIC => banner,
            Ok(None) => return Ok(Visit::Silence),
            _ => return Ok(Visit::OtherProgram),
        };
        ensure!(
            banner.version == message::VERSION,
            Mismatch,
            "the rendezvous at {address} has format {}, and this library has {}; use one version on all ranks",
            banner.version,
            message::VERSION
        );
        let (standby, member) = open_standby(self.rank, link.local_address())?;
        link.send(&Hello { proof: message::proof(self.token, &banner.challenge), size: self.size, member });
        link.trust();
        self.await_welcome(link, standby, address)
    }

    fn await_welcome(&self, mut link: Link, standby: Standby, address: SocketAddr) -> Result<Visit> {
        let mut awaited = None;
        loop {
            match link.receive_by(&self.deadline) {
                Ok(Some(Message::WrongToken)) => return Ok(Visit::OtherJob),
                Ok(Some(Message::Awaiting(news))) => awaited = Some(news),
                Ok(Some(Message::Failed(verdict))) => return Err(verdict.error()),
                Ok(Some(Message::Welcome { members, secret })) => {
                    let Some(rank) = members.iter().position(|member| member.rank == self.rank) else {
                        bail!(Format, "the rendezvous at {address} left this rank out of the group");
                    };
                    let links = [Some(link)].into_iter().chain((1..members.len()).map(|_| None)).collect();
                    return Ok(Visit::Met(Met { rank, members, links, secret, standby: Some(standby) }));
                }
                Ok(None) => {
                    let Some(awaited) = awaited else { return Ok(Visit::Silence) };
                    let failure = self.deadline.missed(format_args!("{awaited}, or else rank 0 has stopped"));
                    link.send(&Message::Failed(Verdict::new(&failure, Vec::new())));
                    return Err(failure);
                }
                // A crowd of strangers has pushed us out; the caller tries again.
                Err(cause) if awaited.is_none() => return Ok(Visit::Nobody(cause)),
                _ => bail!(PeerLost, "rank 0, at {address}, died during the rendezvous"),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_that_outlives_its_listener_is_given_up_before_the_deadline() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let silent_end = std::thread::spawn(move || listener.accept().unwrap());
        let deadline = Deadline::after(Duration::from_secs(60));
        let meeting = Meeting { token: b"", rank: 1, size: 2, deadline };
        let failure = meeting.accept_invitation(address).err().unwrap();
        assert!(failure.to_string().contains("cannot reach rank 0"), "{failure}");
        drop(silent_end.join());
    }
}
