//! The handles of an endpoint, of its peers and of their publications.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use super::address::check_name;
use super::control::fetch_address;
use super::engine::ProgressDriver;
use super::peer::{PeerRecord, RemoteRecord};
use super::{Config, EndpointAddress, Memory, Notification, Path, Rights, TransferCounters};
use crate::device::Stream;
use crate::device::cpu::PeersExpected;
use crate::error::{Error, Result, ensure, error};
use crate::os::descriptor::Bell;
use crate::sync::wait::Deadline;

pub struct Endpoint {
    pub(super) driver: Arc<ProgressDriver>,
    thread: Option<JoinHandle<()>>,
    address: EndpointAddress,
    token: Option<String>,
    timeout: Duration,
    _peers_expected: PeersExpected,
}

impl Endpoint {
    pub fn new(config: Config) -> Result<Arc<Self>> {
        let config = config.with_environment()?;
        let (token, timeout) = (config.token.clone(), config.timeout.unwrap_or_default());
        ensure!(token.as_deref() != Some(""), InvalidArgument, "the token is empty");
        let (driver, thread) = ProgressDriver::start(config)?;
        let address = driver.look(|engine| engine.resources.address.clone());
        Ok(Arc::new(Self {
            driver,
            thread: Some(thread),
            address,
            token,
            timeout,
            _peers_expected: PeersExpected::new(),
        }))
    }

    pub fn address(&self) -> &EndpointAddress {
        &self.address
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Fails if this machine lacks the transport.
    pub fn check_transport(&self, transport: super::Transport) -> Result<()> {
        self.driver.call(|engine| {
            engine.resources.network.check(transport, &engine.resources.config, &engine.resources.poller)
        })
    }

    pub fn peer_count(&self) -> usize {
        self.driver.look(|engine| engine.peers().count())
    }

    /// For each card that has been opened, its name too.
    pub fn card_counters(&self) -> Vec<(String, TransferCounters)> {
        self.driver.look(|engine| engine.resources.network.counters())
    }

    /// The handle of a notification's peer.
    pub fn peer(self: &Arc<Self>, record: Arc<PeerRecord>) -> Peer {
        Peer { record, endpoint: Arc::clone(self) }
    }

    /// It connects when it is first used. A peer that is there already is given again.
    pub fn add_peer(self: &Arc<Self>, address: EndpointAddress) -> Result<Peer> {
        let record = self.driver.call(|engine| {
            engine.refresh();
            engine.add_peer(address, None)
        });
        Ok(self.peer(record?))
    }

    /// Asks the endpoint at a host and port for its address, and adds it.
    pub fn connect(self: &Arc<Self>, host: &str, port: u16, deadline: &Deadline) -> Result<Peer> {
        let remedy =
            "connecting by host and port needs a token; give both endpoints the same, or set GPURDMA_TOKEN";
        let token = self.token.as_deref().ok_or_else(|| error!(InvalidArgument, "{remedy}"))?;
        let (address, at) = fetch_address(host, port, token, deadline)?;
        Ok(self.peer(self.driver.call(|engine| engine.add_peer(address, Some(at)))?))
    }

    /// Those that have called count too.
    pub fn find_peer(self: &Arc<Self>, name: &str) -> Result<Peer> {
        let record = self.driver.look(|engine| engine.find_peer(name));
        Ok(self.peer(record.ok_or_else(|| error!(Unavailable, "the endpoint has no peer {name:?}"))?))
    }

    /// The next notification, or `None` once the deadline has passed or `is_done` says so.
    ///
    /// `is_done` runs under the engine's lock, after each change. Of this module, it may call only the `result`
    /// of transfers and remotes.
    #[inline]
    pub fn receive_unless(
        &self,
        deadline: &Deadline,
        mut is_done: impl FnMut() -> bool,
    ) -> Option<Notification> {
        let found = self.driver.wait(deadline, |engine| {
            let notification = engine.take_notification();
            if let (None, Some(news)) = (&notification, &engine.news) {
                news.silence();
            }
            (notification.is_some() || is_done()).then_some(notification)
        });
        found.flatten()
    }

    /// Works or sleeps until there is news that came after the call that gave `seen`, such as a notification or the
    /// end of a transfer. It takes none, and may return early.
    pub fn await_news(&self, seen: u64, deadline: &Deadline) -> u64 {
        let found = self.driver.wait(deadline, |engine| {
            let resources = &engine.resources;
            (resources.has_news || resources.news_count != seen).then_some(resources.news_count)
        });
        found.unwrap_or(seen)
    }

    /// A descriptor that a notification, room for one or the end of a transfer makes readable, until a receive
    /// finds nothing.
    pub fn fd(&self) -> Result<RawFd> {
        self.driver.call(|engine| {
            if engine.news.is_none() {
                engine.news = Some(Bell::new()?);
                engine.resources.has_news = !engine.resources.inbox.is_empty();
            }
            Ok(engine.news.as_ref().map_or(-1, |news| news.fd().as_raw_fd()))
        })
    }

    /// Gives notifications a little time to arrive, and then closes the connections to these peers.
    fn dismiss(&self, is_meant: impl Fn(u64) -> bool, cause: &Error) -> Result<()> {
        const LINGER: Duration = Duration::from_secs(2);
        let marks: Vec<_> = self.driver.call(|engine| {
            let owed =
                engine.peers().filter(|peer| is_meant(peer.record.id) && peer.may_miss_notifications());
            let records: Vec<_> = owed.map(|peer| Arc::clone(&peer.record)).collect();
            let mark = |record: Arc<PeerRecord>| {
                let mark = engine.with_peer(&record, |peer, resources| Ok(peer.mark_frames(resources)));
                Some((record, mark.ok()?))
            };
            records.into_iter().filter_map(mark).collect()
        });
        let deadline = Deadline::after(LINGER.min(self.timeout));
        let silent = || marks.iter().find(|(_, mark)| mark.get().is_none()).map(|(peer, _)| &peer.name);
        self.driver.wait(&deadline, |_| silent().is_none().then_some(()));
        self.driver.call(|engine| {
            let missed = silent().map(|name| {
                deadline.missed(format_args!("notifications to reach {name:?}, which may never get them"))
            });
            let meant: Vec<_> =
                engine.peers().map(|peer| peer.record.id).filter(|&id| is_meant(id)).collect();
            meant.into_iter().for_each(|id| engine.lose(id, cause.clone(), false));
            missed.map_or(Ok(()), Err)
        })
    }

    /// For its last owner, who can still hear of a failure.
    pub fn close_unless_shared(self: &Arc<Self>) -> Result<()> {
        if Arc::strong_count(self) == 1 { self.close() } else { Ok(()) }
    }

    fn close(&self) -> Result<()> {
        self.dismiss(|_| true, &error!(PeerLost, "the endpoint was destroyed"))
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // The thread ends first, so that it lets in no peer after the last one is dismissed.
        self.driver.stop();
        self.thread.take().map(JoinHandle::join);
        self.close().unwrap_or_else(|cause| log::warn!("{cause}"));
    }
}

/// One life of another endpoint. Dropping it leaves the peer in place.
#[derive(Clone)]
pub struct Peer {
    pub(super) record: Arc<PeerRecord>,
    pub(super) endpoint: Arc<Endpoint>,
}

impl Peer {
    pub fn record(&self) -> &PeerRecord {
        &self.record
    }

    pub fn timeout(&self) -> Duration {
        self.endpoint.timeout
    }

    /// Why it is lost, if it is known to be.
    pub fn check(&self) -> Result<()> {
        self.record.end.get().map_or(Ok(()), |end| Err(end.cause.clone()))
    }

    pub fn is_connected(&self) -> bool {
        self.endpoint
            .driver
            .look(|engine| engine.peer(self.record.id).is_some_and(|peer| peer.is_connected()))
    }

    pub fn counters(&self) -> TransferCounters {
        let current =
            self.endpoint.driver.look(|engine| engine.peer(self.record.id).map(|peer| peer.counters));
        current.or_else(|| self.record.end.get().map(|end| end.counters)).unwrap_or_default()
    }

    /// Closes the connection, and fails the peer's transfers.
    pub fn remove(&self) -> Result<()> {
        let cause = error!(PeerLost, "{:?} has removed {:?}", self.endpoint.address.name, self.record.name);
        self.endpoint.dismiss(|id| id == self.record.id, &cause)
    }

    /// Those that go alone arrive in the order of their calls.
    #[inline]
    pub fn notify(&self, bytes: &[u8]) -> Result<()> {
        self.endpoint
            .driver
            .call(|engine| engine.with_peer(&self.record, |peer, resources| peer.notify(bytes, resources)))
    }

    /// Connects, and waits until the notifications that went alone are at the peer.
    pub fn flush(&self, deadline: &Deadline) -> Result<()> {
        let driver = &self.endpoint.driver;
        let mark = driver.call(|engine| {
            engine.refresh();
            engine.with_peer(&self.record, |peer, resources| Ok(peer.mark_frames(resources)))
        })?;
        let missed = || Err(deadline.missed(format_args!("notifications to reach {:?}", self.record.name)));
        driver.wait(deadline, |_| mark.get()).unwrap_or_else(missed)
    }

    /// Holds up later work on `stream` until `count` notifications in all have come from the peer.
    pub fn precede_stream(&self, count: u64, stream: &Arc<Stream>) -> Result<()> {
        let expect = |engine: &mut super::engine::ProgressEngine| {
            engine.with_peer(&self.record, |peer, _| Ok(peer.expect_notifications(count)))
        };
        match self.endpoint.driver.call(expect) {
            Err(_) if self.counters().notifications_received >= count => Ok(()),
            signal => signal?.precede(stream, Deadline::after(self.timeout())),
        }
    }

    /// Asks for a publication, and does not wait. Transfers that are posted meanwhile start once it is open.
    pub fn open(&self, name: &str) -> Result<Remote> {
        check_name(name, "the publication's name")?;
        let open = |engine: &mut super::engine::ProgressEngine| {
            engine.with_peer(&self.record, |peer, resources| peer.open_remote(name, resources))
        };
        Ok(Remote { record: self.endpoint.driver.call(open)?, peer: self.clone() })
    }
}

/// A publication of a peer. Dropping it closes it, once its transfers have ended.
pub struct Remote {
    pub(super) record: Arc<RemoteRecord>,
    pub(super) peer: Peer,
}

impl Remote {
    /// Its length and rights, or why it is of no use. `None` while it is being opened.
    pub fn result(&self) -> Option<Result<(usize, Rights)>> {
        let opened = self.record.opened.get()?;
        let usable = opened.and_then(|()| self.peer.check()).and_then(|()| self.record.check_usable());
        Some(usable.map(|()| *self.record.granted.get().expect("it is open")))
    }

    /// Waits until it is open, and the best of the peer's lanes have come up or failed.
    pub fn wait(&self, deadline: &Deadline) -> Result<(usize, Rights)> {
        let (driver, peer) = (&self.peer.endpoint.driver, &self.peer.record);
        let found = driver.wait(deadline, |engine| {
            self.result()
                .filter(|result| result.is_err() || engine.peer(peer.id).is_none_or(|peer| peer.is_settled()))
        });
        found.unwrap_or_else(|| {
            Err(deadline.missed(format_args!("{:?} to open {:?}", peer.name, self.record.name)))
        })
    }

    /// How bytes travel between it and `memory`.
    pub fn path(&self, memory: &Memory) -> Result<Path> {
        self.result().ok_or_else(|| error!(WrongState, "the remote is not open yet"))??;
        self.peer.endpoint.driver.call(|engine| {
            let local = memory.usable_with(self)?;
            engine.with_peer(&self.peer.record, |peer, resources| peer.path(local, &self.record, resources))
        })
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        let close = |peer: &mut super::peer::PeerState, resources: &mut _| {
            peer.close_remote(self.record.id, resources);
            Ok(())
        };
        // A lost peer has nothing open.
        let _ = self.peer.endpoint.driver.call(|engine| engine.with_peer(&self.peer.record, close));
    }
}
