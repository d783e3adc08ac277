//! The thread that stands in for a card: it answers other devices, and drives the queue pairs that
//! nobody polls. It sleeps while they are quiet.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::channel::Channel;
use super::direct::Borrowing;
use super::engine::LockedQp;
use super::hub::Hub;
use super::link::{ATTACH, BORROW, LEND, Link, LinkMessage, QpLocation, REFUSE, WAKE};
use super::listener::LinkListener;
use super::responder::Inbound;
use crate::error::{Result, catch_panic, error};
use crate::os::descriptor::Bell;
use crate::sync::threads;

/// How often a busy queue pair is visited, in case its program has stopped polling.
pub const TICK: Duration = Duration::from_millis(2);
/// The pause before trying again what found a spin lock taken or a socket full.
const MOMENT: Duration = Duration::from_micros(200);
/// The pause after a turn has failed.
const RESPITE: Duration = Duration::from_millis(50);

/// When a queue pair wants its next visit.
pub enum NextVisit {
    Now,
    Tick,
    WhenRung,
}

struct Watched {
    pair: Arc<LockedQp>,
    due: Instant,
    was_rung: bool,
}

pub struct Service {
    hub: Arc<Hub>,
    listener: LinkListener,
    /// Makes room for the file that a message brings, even if the program has used up its descriptors.
    spare_descriptor: Option<Bell>,
    accepted: Vec<Arc<Link>>,
    watched: FxHashMap<u32, Watched>,
}

impl Service {
    pub fn new(hub: Arc<Hub>, listener: LinkListener) -> Result<Self> {
        let spare_descriptor = Some(Bell::new()?);
        Ok(Self { hub, listener, spare_descriptor, accepted: Vec::new(), watched: FxHashMap::default() })
    }

    pub fn run(mut self) {
        while !self.hub.is_closing.load(Ordering::Acquire) {
            if catch_panic(|| self.turn()).is_err() {
                std::thread::sleep(RESPITE);
            }
        }
        self.links().iter().for_each(|link| link.hang_up());
    }

    fn links(&self) -> Vec<Arc<Link>> {
        self.accepted.iter().chain(self.hub.links.lock().values()).cloned().collect()
    }

    fn turn(&mut self) -> Result<()> {
        let (links, now) = (self.links(), Instant::now());
        let (listener, resumes) = self.listener.prepare_poll(now);
        let retry = (links.iter().filter(|link| !link.flush()).count() != 0).then_some(now + MOMENT);
        let dues = self.watched.values().map(|watched| watched.due).chain(retry).chain(resumes);
        let own = [self.hub.service_bell.fd().as_raw_fd(), listener];
        let ready = readable(own.into_iter().chain(links.iter().map(|link| link.descriptor())), dues.min());
        if ready[0] {
            self.hub.service_bell.silence();
            let summons = std::mem::take(&mut *self.hub.summons.lock());
            summons.into_iter().for_each(|number| drop(self.watch(number)));
        }
        if ready[1] {
            self.accept();
        }
        links
            .iter()
            .zip(&ready[own.len()..])
            .filter(|(_, ready)| **ready)
            .for_each(|(link, _)| self.read(link));
        self.visit();
        Ok(())
    }

    fn visit(&mut self) {
        let now = Instant::now();
        self.watched.retain(|_, watched| {
            if watched.due > now {
                return true;
            }
            // Waiting for the spin lock could keep its holder from the core.
            let next = watched.pair.try_lock().map(|mut engine| engine.visit());
            let was_rung = std::mem::take(&mut watched.was_rung);
            watched.due = match next {
                Some(NextVisit::WhenRung) => return false,
                Some(NextVisit::Now) => now,
                None if was_rung => now + MOMENT,
                None | Some(NextVisit::Tick) => now + TICK,
            };
            true
        });
    }

    fn watch(&mut self, number: u32) -> Option<Arc<LockedQp>> {
        let pair = self.hub.pair(number)?;
        self.watched.insert(number, Watched { pair: Arc::clone(&pair), due: Instant::now(), was_rung: true });
        Some(pair)
    }

    fn accept(&mut self) {
        match self.listener.accept().map(|socket| Link::new(socket, &self.hub.service_bell)) {
            Some(Ok(link)) => self.accepted.push(link),
            Some(Err(cause)) => log::warn!("a connection to the shm device was refused: {cause}"),
            None => {}
        }
    }

    fn read(&mut self, link: &Arc<Link>) {
        const AT_A_TIME: usize = 256;
        for _ in 0..AT_A_TIME {
            let brings_file = match link.next_brings_file() {
                Ok(Some(brings_file)) => brings_file,
                Ok(None) => return,
                Err(_) => return self.bury(link),
            };
            self.spare_descriptor.take_if(|_| brings_file);
            match link.receive() {
                Ok((message, file)) => self.deliver(link, &message, file),
                Err(_) => link.hang_up(),
            }
            self.spare_descriptor = self.spare_descriptor.take().or_else(|| Bell::new().ok());
        }
    }

    fn deliver(&mut self, link: &Arc<Link>, message: &LinkMessage, file: Option<File>) {
        match (message.kind, self.watch(message.to)) {
            (WAKE, _) => {}
            (ATTACH, pair) => {
                let file =
                    file.ok_or_else(|| error!(Io, "this process has no descriptor left; raise `ulimit -n`"));
                match file.and_then(|file| Channel::open(&file)) {
                    Ok(channel) => {
                        let from = QpLocation { gid: message.gid, number: message.from };
                        let inbound = Inbound::new(channel, Arc::clone(link), from, message.psn);
                        pair.into_iter()
                            .zip([inbound])
                            .for_each(|(pair, inbound)| pair.lock().take_channel(inbound, message.qp_type));
                    }
                    Err(cause) => {
                        log::warn!("queue pair {} cannot take a peer's channel: {cause}", message.to);
                        link.send(
                            LinkMessage { from: message.to, ..LinkMessage::new(REFUSE, message.from, 0) },
                            None,
                        );
                    }
                }
            }
            (BORROW, None) => link.send(LinkMessage::new(LEND, message.from, message.key), None),
            (_, Some(pair)) => {
                let ended_loan = pair.lock().take_message(link, message, file);
                if let Some(loan) = ended_loan.filter(Borrowing::is_mapped_on_gpu) {
                    // Unmapping may wait for the program's kernels, which may be waiting for us.
                    let _ = threads::spawn("gpurdma-unmap", || drop(loan));
                }
            }
            (_, None) => {}
        }
    }

    fn bury(&mut self, link: &Arc<Link>) {
        // What the peer sent on its own link before it went comes first.
        if self.hub.links.lock().values().any(|dialed| Arc::ptr_eq(dialed, link)) {
            self.accept();
            self.accepted.clone().iter().for_each(|accepted| self.read(accepted));
        }
        link.hang_up();
        self.accepted.retain(|other| !Arc::ptr_eq(other, link));
        self.hub.links.lock().retain(|_, other| !Arc::ptr_eq(other, link));
        self.hub.all_pairs().iter().for_each(|pair| pair.lock().note_hang_up(link));
    }
}

/// Which of `descriptors` are readable, once one is or `until` has come.
fn readable(descriptors: impl Iterator<Item = i32>, until: Option<Instant>) -> Vec<bool> {
    let mut watched: Vec<_> =
        descriptors.map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 }).collect();
    let left = until.map(|until| until.saturating_duration_since(Instant::now()));
    let limit =
        left.map(|left| libc::timespec { tv_sec: left.as_secs() as _, tv_nsec: left.subsec_nanos().into() });
    let limit = limit.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
    // SAFETY: the list and the limit are live.
    if unsafe { libc::ppoll(watched.as_mut_ptr(), watched.len() as _, limit, std::ptr::null()) } < 0 {
        // The list is longer than a lowered `ulimit -n`, say. Reading an idle descriptor does no harm.
        std::thread::sleep(TICK);
        return watched.iter().map(|entry| entry.fd >= 0).collect();
    }
    watched.iter().map(|entry| entry.revents != 0).collect()
}
