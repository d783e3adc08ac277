//! Plays the other end of a connection, which says whatever the fuzzer likes.

use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use super::control::{Acceptor, ControlLink, ControlMessage, Dialer, Greeted, Identity, Listeners};
use super::engine::ProgressEngine;
use super::network::Puppeteer;
use super::peer::{PeerState, RemoteRecord, Resources, TransferJob};
use super::poller::{FIRST_ID, Poller};
use super::publications::Local;
use super::shm::ShmChannel;
use super::{Config, Direction, EndpointAddress, Piece, Pieces, Rights, Transport};
use crate::device::{Access, Device, Span, Storage};
use crate::error::{Result, Status, error};
use crate::os::fork::Uninherited;

const PUBLISHED: std::ops::Range<usize> = 1000..3000;

fn config() -> Config {
    Config { name: "fuzzed".into(), transport: Some(Transport::Shm), ..Config::default() }
}

fn identity() -> Identity {
    Identity { name: "fuzzer".into(), incarnation: [0; 16], process: [0; 16], transport: None }
}

fn link(end: UnixStream) -> ControlLink {
    end.set_nonblocking(true).unwrap();
    let (socket, poller) = (Uninherited::new(OwnedFd::from(end)).unwrap(), Arc::new(Poller::new().unwrap()));
    ControlLink::new(socket, &poller, FIRST_ID, Duration::ZERO).unwrap()
}

/// A stranger's bytes reach an [`Acceptor`] and a [`Dialer`], in parts of the size that the first byte gives.
/// Neither may let it in. Returns whether either had a reason to answer.
pub fn greeting(input: &[u8]) -> bool {
    let Some((&size, input)) = input.split_first() else { return false };
    let parts = input.chunks(usize::from(size) + 1).take(100);
    let (name, incarnation, secret) = ("fuzzed".into(), super::address::random().unwrap(), [1; 16]);
    let mut address = EndpointAddress { name, incarnation, secret, host: 0, port: 0, interfaces: Vec::new() };

    let (mut caller, called) = UnixStream::pair().unwrap();
    let mut acceptor = Acceptor::new(link(called)).unwrap();
    let refusal = parts.clone().find_map(|part| {
        caller.write_all(part).unwrap();
        acceptor.step(&address, Some("token")).inspect(|admitted| assert!(admitted.is_none())).err()
    });

    let poller = Arc::new(Poller::new().unwrap());
    let listeners = Listeners::open(&config(), &mut address, &poller).unwrap();
    let mut dialer = Dialer::new(address.clone(), &address, None);
    let mut step = || {
        let greeted = dialer.step(&identity(), &poller, FIRST_ID, Duration::MAX).ok()?;
        assert!(greeted.is_none());
        Some(dialer.has_said_hello())
    };
    step();
    let socket = listeners.accept().unwrap().expect("it has dialled");
    let mut answerer = UnixStream::from(socket.as_fd().try_clone_to_owned().unwrap());
    let hellos = parts.map_while(|part| answerer.write_all(part).ok().and_then(|()| step()));
    hellos.max() == Some(true) || refusal.is_some_and(|cause| cause.status() == Status::Network)
}

/// A real [`PeerState`], which has published a part of its memory and asked to open the fuzzer's.
struct Fuzzed<'a> {
    peer: PeerState,
    resources: &'a mut Resources,
    memory: Arc<Local>,
    remote: Arc<RemoteRecord>,
    /// The fuzzer's end.
    socket: ControlLink,
}

impl<'a> Fuzzed<'a> {
    fn new(resources: &'a mut Resources, is_local: bool, is_dialer: bool) -> Self {
        let span = Span::whole(Storage::idle(Device::cpu(), 4000).unwrap());
        // SAFETY: the storage is new and that long.
        unsafe { (span.address() as *mut u8).write_bytes(0xee, span.len()) };
        let published = span.part(PUBLISHED);
        let memory =
            Arc::new(Local { id: 1, span, is_writable: true, is_staged: true, is_closed: false.into() });
        resources.publications.add(2, "all", Arc::clone(&memory), published, Rights::ALL).unwrap();
        resources.identity.transport = None;

        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut greeted = Greeted { link: link(theirs), identity: identity(), is_dialer };
        greeted.link.process = greeted.link.process.filter(|_| is_local);
        let mut peer = PeerState::new(FIRST_ID, identity().name, identity().incarnation, None);
        peer.connect(greeted, resources).unwrap();
        let remote = peer.open_remote("theirs", resources).unwrap();
        Self { peer, resources, memory, remote, socket: link(ours) }
    }

    /// Between the published part and the fuzzer's memory. It may be refused.
    fn post(&mut self, direction: Direction) {
        let Ok(id) = self.peer.record.reserve_transfer(Some(b"done")) else { return };
        let job = TransferJob {
            is_duplex: false,
            id,
            direction,
            memory: Arc::clone(&self.memory),
            remote: self.remote.id,
            pieces: Pieces::One(Piece { local: PUBLISHED.start, remote: 0, len: 100 }),
            local_offset: 0,
            remote_offset: 0,
            notification: Some(b"done".into()),
            after: Vec::new(),
            _hold: self.memory.span.storage.hold(Access::Read),
            signal: Arc::default(),
        };
        self.peer.post(job, &self.remote, true, self.resources);
    }

    /// The input is records of a kind, a length and that many bytes. Kind 0 is a message on the socket, and
    /// `other` takes the rest. Returns whether all were accepted.
    fn play(mut self, mut input: &[u8], mut other: impl FnMut(&mut Self, u8, &[u8]) -> Result<()>) -> bool {
        let mut play = || -> Result<()> {
            self.peer.read_socket(self.resources)?;
            while let [kind, len, rest @ ..] = input {
                let bytes;
                (bytes, input) = rest.split_at(rest.len().min(usize::from(*len)));
                match kind % 5 {
                    0 => self.socket.send(&ControlMessage::parse(bytes)?),
                    3 => self.post(Direction::Write),
                    4 => self.post(Direction::Read),
                    kind => other(&mut self, kind, bytes)?,
                }
                self.peer.read_socket(self.resources)?;
                self.peer.progress(self.resources)?;
            }
            Ok(())
        };
        let is_accepted = play().is_ok();
        self.peer.end(error!(PeerLost, "the input has ended"), self.resources);
        self.resources.publications.by_id.clear();
        let span = &self.memory.span;
        // SAFETY: the span is that long, and nothing uses it any more.
        let bytes = unsafe { std::slice::from_raw_parts(span.address() as *const u8, span.len()) };
        assert!(bytes.iter().enumerate().all(|(at, &byte)| byte == 0xee || PUBLISHED.contains(&at)));
        is_accepted
    }
}

/// A peer on this host, which also puts frames into the ring.
pub fn local_peer(input: &[u8]) -> bool {
    let mut engine = ProgressEngine::new(config()).unwrap();
    let (mut fuzzed, file) =
        (Fuzzed::new(&mut engine.resources, true, false), ShmChannel::create_file().unwrap());
    let mut ring = ShmChannel::new(&file, true, 0).unwrap();
    fuzzed.socket.send_with_file(&ControlMessage::Segment, Arc::new(file));
    fuzzed.play(input, |_, _, bytes| {
        bytes.split_last().map(|(&kind, body)| ring.send(body, kind));
        Ok(())
    })
}

/// A peer on another host, which also ends the cards' work and lets time pass. The first byte says who dialled.
pub fn network_peer(input: &[u8]) -> bool {
    let Some((first, input)) = input.split_first() else { return false };
    let (mut engine, cards) = (ProgressEngine::new(config()).unwrap(), Puppeteer::default());
    engine.resources.network = cards.network();
    Fuzzed::new(&mut engine.resources, false, first % 2 == 1).play(input, |fuzzed, kind, bytes| {
        let (1, Some((&age, bytes))) = (kind, bytes.split_first()) else {
            fuzzed.resources.now += Duration::from_secs(1);
            return Ok(());
        };
        cards
            .finish(age, bytes)
            .map_or(Ok(()), |completion| fuzzed.peer.complete(completion, fuzzed.resources))
    })
}
