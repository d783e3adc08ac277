//! The first words on a socket, in which each side proves that it knows the secret, without sending it.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::listener::interfaces;
use super::message::Proof;
use super::{ControlLink, ControlMessage, DialAddress};
use crate::error::{Error, Result, Status, bail, ensure, error};
use crate::sync::wait::{self, Deadline};
use crate::transfer::address::{Random, VERSION, check_name, random};
use crate::transfer::poller::{FIRST_ID, Poller};
use crate::transfer::{EndpointAddress, Transport};

/// For one interface of a host that has others to try.
const CONNECT_LIMIT: Duration = Duration::from_secs(3);
const PAUSE: Duration = Duration::from_millis(20);
/// For a host that has never answered. A wrong address looks the same, and deserves its error in good time.
const LONGEST_OUTAGE: Duration = Duration::from_secs(30);
const OUTAGE_PAUSE: Duration = Duration::from_millis(250);

fn is_outage(kind: ErrorKind) -> bool {
    use ErrorKind::{HostUnreachable, NetworkDown, NetworkUnreachable, TimedOut};
    matches!(kind, HostUnreachable | NetworkDown | NetworkUnreachable | TimedOut)
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Identity {
    pub name: String,
    pub incarnation: Random,
    /// Equal for the endpoints of one process.
    pub process: Random,
    /// What it insists on.
    pub transport: Option<Transport>,
}

/// The order of the challenges tells the two sides' proofs apart.
fn prove(key: &[u8], theirs: &Random, own: &Random) -> Proof {
    Sha256::new().chain_update(theirs).chain_update(own).chain_update(Sha256::digest(key)).finalize().into()
}

fn is_proven(proof: &Proof, key: &[u8], own: &Random, theirs: &Random) -> bool {
    let difference = proof.iter().zip(prove(key, own, theirs)).fold(0, |sum, (a, b)| sum | (a ^ b));
    difference == 0 && own != theirs
}

fn check_version(version: u8) -> Result<()> {
    ensure!(
        version == VERSION,
        Mismatch,
        "it speaks version {version}, and this library {VERSION}; use one release on both sides"
    );
    Ok(())
}

/// A socket whose other end has proved itself.
pub struct Greeted {
    pub link: ControlLink,
    pub identity: Identity,
    pub is_dialer: bool,
}

/// Tries the ways to a peer in turn.
pub struct Dialer {
    address: EndpointAddress,
    untried: VecDeque<DialAddress>,
    link: Option<ControlLink>,
    /// Of the attempt under way, or when the next may begin.
    start: Instant,
    /// Ours and theirs, once Hello has gone out.
    challenges: Option<(Random, Random)>,
    /// A busy endpoint hangs up on callers that are slow to greet it.
    second_chances: u32,
    failures: Vec<String>,
    /// The ways of this round that led to no host.
    unreachable: VecDeque<DialAddress>,
    /// Whether the attempt under way has shown that.
    is_out_of_reach: bool,
    /// Whether the peer's host has turned us away.
    is_refused: bool,
    first_try: Option<Instant>,
}

impl Dialer {
    /// `known` is where the address came from.
    pub fn new(address: EndpointAddress, own: &EndpointAddress, known: Option<SocketAddr>) -> Self {
        let untried = if address.host == own.host {
            [DialAddress::Local(address.socket_name())].into()
        } else {
            let listed = address.interfaces.iter().map(|&ip| SocketAddr::new(ip, address.port));
            known
                .into_iter()
                .chain(listed.filter(|&other| Some(other) != known))
                .map(DialAddress::Tcp)
                .collect()
        };
        Self {
            address,
            untried,
            link: None,
            start: Instant::now(),
            challenges: None,
            second_chances: 2,
            failures: Vec::new(),
            unreachable: VecDeque::new(),
            is_out_of_reach: false,
            is_refused: false,
            first_try: None,
        }
    }

    pub fn has_said_hello(&self) -> bool {
        self.challenges.is_some()
    }

    /// Goes as far as it can without waiting. It fails when no way is left.
    pub fn step(
        &mut self,
        own: &Identity,
        poller: &Arc<Poller>,
        token: u64,
        outage: Duration,
    ) -> Result<Option<Greeted>> {
        if self.first_try.is_none() {
            self.start_over(Duration::ZERO);
        }
        let first_try = *self.first_try.get_or_insert(self.start);
        while let Some(destination) = self.untried.front().cloned() {
            match self.attempt(&destination, own, poller, token, outage) {
                Err(cause)
                    if matches!(cause.status(), Status::PeerLost | Status::Format | Status::Network) =>
                {
                    if self.has_said_hello() && cause.status() == Status::PeerLost && self.second_chances > 0
                    {
                        self.second_chances -= 1;
                    } else {
                        self.failures.push(format!("{destination}: {cause}"));
                        self.give_up_on_way();
                    }
                    self.start_over(Duration::ZERO);
                }
                outcome => return outcome,
            }
        }
        if !self.is_refused
            && !self.unreachable.is_empty()
            && first_try.elapsed() < outage.min(LONGEST_OUTAGE)
        {
            self.untried = std::mem::take(&mut self.unreachable);
            self.failures.clear();
            self.start_over(OUTAGE_PAUSE);
            return Ok(None);
        }
        ensure!(!self.failures.is_empty(), PeerLost, "it is on another host, and listens on no network");
        bail!(
            PeerLost,
            "it cannot be reached, or has restarted and has a new address ({})",
            self.failures.join("; ")
        )
    }

    fn give_up_on_way(&mut self) {
        let Some(way @ DialAddress::Tcp(at)) = self.untried.pop_front() else { return };
        let has_no_route = self.link.as_ref().and_then(|link| link.failure).is_some_and(is_outage);
        if std::mem::take(&mut self.is_out_of_reach) || has_no_route {
            self.unreachable.push_back(way);
        } else if self.link.is_some() {
            // Some addresses, such as that of Docker's bridge, are the same on every host.
            self.is_refused |= interfaces().iter().all(|(_, own)| *own != at.ip());
        }
    }

    fn start_over(&mut self, pause: Duration) {
        (self.link, self.challenges, self.start) = (None, None, Instant::now() + pause);
    }

    fn attempt(
        &mut self,
        destination: &DialAddress,
        own: &Identity,
        poller: &Arc<Poller>,
        token: u64,
        outage: Duration,
    ) -> Result<Option<Greeted>> {
        if self.link.is_none() && Instant::now() >= self.start {
            match destination.dial() {
                Ok(socket) => self.link = Some(ControlLink::new(socket, poller, token, outage)?),
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => self.start_over(PAUSE),
                Err(cause) if cause.raw_os_error() == Some(libc::EMFILE) => {
                    return Err(Error::os("dial", cause));
                }
                Err(cause) => {
                    self.is_out_of_reach = is_outage(cause.kind());
                    bail!(PeerLost, "{cause}")
                }
            }
        }
        let (Some(link), secret) = (&mut self.link, &self.address.secret) else { return Ok(None) };
        while let Some(message) = link.receive()? {
            match (message, &self.challenges) {
                (ControlMessage::Banner { version, challenge: theirs }, None) => {
                    check_version(version)?;
                    let challenge = random()?;
                    let proof = prove(secret, &theirs, &challenge);
                    link.send(&ControlMessage::Hello { challenge, proof, identity: own.clone() });
                    self.challenges = Some((challenge, theirs));
                }
                (ControlMessage::Welcome { proof, identity }, Some((own, theirs)))
                    if is_proven(&proof, secret, own, theirs)
                        && identity.incarnation == self.address.incarnation =>
                {
                    return Ok(self.link.take().map(|link| Greeted { link, identity, is_dialer: true }));
                }
                (ControlMessage::Crossed, Some(_)) => {
                    self.start_over(PAUSE);
                    return Ok(None);
                }
                (ControlMessage::Goodbye(why), _) => bail!(Network, "{why}"),
                _ => bail!(Format, "it is not the endpoint that the address names"),
            }
        }
        let limit = if self.untried.len() + self.unreachable.len() > 1 {
            CONNECT_LIMIT
        } else {
            outage.min(LONGEST_OUTAGE)
        };
        self.is_out_of_reach = self.start.elapsed() >= limit && !link.is_connected();
        ensure!(!self.is_out_of_reach, PeerLost, "no answer");
        Ok(None)
    }
}

/// A caller that has not proved itself yet.
pub struct Acceptor {
    pub link: ControlLink,
    challenge: Random,
    /// What the caller gets if it is let in.
    proof: Proof,
    pub start: Instant,
}

impl Acceptor {
    pub fn new(mut link: ControlLink) -> Result<Self> {
        let challenge = random()?;
        link.send(&ControlMessage::Banner { version: VERSION, challenge });
        Ok(Self { link, challenge, proof: Proof::default(), start: Instant::now() })
    }

    /// Who the caller is, once it has proved that it has the address. A failure is the end of the socket.
    pub fn step(&mut self, address: &EndpointAddress, token: Option<&str>) -> Result<Option<Identity>> {
        let refusal = match self.link.receive()? {
            None => return Ok(None),
            Some(ControlMessage::Hello { challenge, proof, identity }) => {
                if is_proven(&proof, &address.secret, &self.challenge, &challenge) {
                    check_name(&identity.name, "the peer's name")?;
                    self.proof = prove(&address.secret, &challenge, &self.challenge);
                    return Ok(Some(identity));
                }
                "another endpoint listens there now"
            }
            Some(ControlMessage::AskAddress { challenge, proof }) => match token.map(str::as_bytes) {
                Some(token) if is_proven(&proof, token, &self.challenge, &challenge) => {
                    let proof = prove(token, &challenge, &self.challenge);
                    self.link.send(&ControlMessage::Address { proof, bytes: address.to_bytes().into() });
                    bail!(PeerLost, "it only asked for the address");
                }
                Some(_) => "the token is wrong",
                None => "that endpoint has no token, so it can be added only by its address",
            },
            Some(_) => "it did not greet",
        };
        self.link.send(&ControlMessage::Goodbye(refusal.into()));
        bail!(Network, "{refusal}")
    }

    pub fn welcome(mut self, own: &Identity, identity: Identity) -> Greeted {
        self.link.send(&ControlMessage::Welcome { proof: self.proof, identity: own.clone() });
        Greeted { link: self.link, identity, is_dialer: false }
    }
}

fn ask_address(
    at: SocketAddr,
    token: &[u8],
    poller: &Arc<Poller>,
    deadline: &Deadline,
) -> Result<EndpointAddress> {
    let socket = DialAddress::Tcp(at).dial().map_err(|cause| error!(PeerLost, "{cause}"))?;
    let (mut link, start) =
        (ControlLink::new(socket, poller, FIRST_ID, Duration::from_secs(30))?, Instant::now());
    let mut receive = |reply: Option<ControlMessage>| {
        reply.inspect(|reply| link.send(reply));
        loop {
            if let Some(message) = link.receive()? {
                return Ok::<_, Error>(message);
            }
            let is_hopeful = start.elapsed() < CONNECT_LIMIT || link.is_connected();
            ensure!(is_hopeful && !deadline.remaining().is_zero(), PeerLost, "no answer");
            poller.sleep(deadline.remaining().min(CONNECT_LIMIT));
        }
    };
    let ControlMessage::Banner { version, challenge: theirs } = receive(None)? else {
        bail!(Format, "it is no gpurdma endpoint")
    };
    check_version(version)?;
    let challenge = random()?;
    match receive(Some(ControlMessage::AskAddress { challenge, proof: prove(token, &theirs, &challenge) }))? {
        ControlMessage::Address { proof, bytes } if is_proven(&proof, token, &challenge, &theirs) => {
            EndpointAddress::from_bytes(&bytes)
        }
        ControlMessage::Goodbye(why) => bail!(Mismatch, "{why}"),
        _ => bail!(Mismatch, "it does not know the token"),
    }
}

/// The address of the endpoint at a host and port, and where it answered. It keeps trying while nobody listens.
pub fn fetch_address(
    host: &str,
    port: u16,
    token: &str,
    deadline: &Deadline,
) -> Result<(EndpointAddress, SocketAddr)> {
    let poller = Arc::new(Poller::new()?);
    let resolved = (host, port).to_socket_addrs();
    let places: Vec<_> =
        resolved.map_err(|cause| Error::os(format_args!("resolve {host}"), cause))?.collect();
    loop {
        let mut last = String::new();
        for &at in &places {
            match ask_address(at, token.as_bytes(), &poller, deadline) {
                Ok(address) => return Ok((address, at)),
                Err(cause) if cause.status() == Status::PeerLost => last = cause.to_string(),
                Err(cause) => return Err(cause.context(format_args!("cannot connect to {at}"))),
            }
        }
        if deadline.remaining().is_zero() {
            return Err(deadline.missed(format_args!("an endpoint on port {port} of {host} ({last})")));
        }
        wait::sleep(deadline.remaining().min(PAUSE));
    }
}
