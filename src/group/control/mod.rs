//! The control channel: a star of TCP links around a hub, at first rank 0, whatever engine moves the data.
//!
//! It carries the set-up, heartbeats and failures, and a thread serves it while the rank computes.
//! A rank that dies closes its link, one that is stopped misses its beats, and one that is busy
//! elsewhere reports too few calls: so a failed wait can name its cause.

pub mod address;
mod link;
pub mod message;
mod owner;
pub mod rendezvous;
mod report;
mod search;
mod standby;
pub mod state;
mod succession;
mod survivors;
mod teams;
#[cfg(test)]
mod tests;

use std::net::TcpListener;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use serde::Serialize;
use serde::de::DeserializeOwned;

use link::RankLink;
pub use message::{Member, Secret, VERSION, name_ranks};
use message::{RankMessage, Verdict};
use rendezvous::Met;
pub use report::Activity;
use standby::{Letterbox, SignOfLife, Standby};
use state::ControlState;
use succession::Succession;

use crate::error::{Error, Result, Status, error};
use crate::os::descriptor::Bell;
use crate::os::fork::Uninherited;
use crate::sync::threads;
use crate::sync::wait::Deadline;

/// What a wait depends on.
#[derive(Clone, Copy)]
pub enum Need {
    /// Every rank's collective call of this number, and right now `peer`.
    Collective {
        call: u64,
        peer: Option<usize>,
    },
    Peer(usize),
    /// That peer, as long as it is in the team with this id.
    Member {
        team: u32,
        peer: usize,
    },
    Notification {
        team: u32,
    },
    /// From any rank.
    Message {
        team: u32,
    },
    Anyone,
}

impl Need {
    #[inline]
    pub fn peer(self) -> Option<usize> {
        match self {
            Self::Peer(peer) | Self::Member { peer, .. } => Some(peer),
            Self::Collective { peer, .. } => peer,
            Self::Notification { .. } | Self::Message { .. } | Self::Anyone => None,
        }
    }
}

pub struct Control {
    pub rank: usize,
    pub members: Vec<Member>,
    pub timeout: Duration,
    /// What this rank is doing.
    pub describe: OnceLock<Box<dyn Fn() -> Option<Activity> + Send + Sync>>,
    secret: Secret,
    standby: Mutex<Option<Uninherited<TcpListener>>>,
    letterbox: Option<Letterbox>,
    signs_of_life: Mutex<Vec<SignOfLife>>,
    state: Mutex<ControlState>,
    changed: Condvar,
    /// Whether a rank has failed or left: the only thing that the fast path reads.
    troubled: AtomicBool,
    calls: AtomicU64,
    /// Wakes the thread.
    bell: Option<Arc<Bell>>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Control {
    /// A peer may go, or fail in its next call, while what it sent for this one is still on its way.
    pub const GRACE: Duration = Duration::from_millis(250);

    pub fn start(met: Met, timeout: Duration) -> Result<Arc<Self>> {
        let bell = (met.members.len() > 1).then(Bell::new).transpose()?.map(Arc::new);
        let beat = (timeout / 16).clamp(Duration::from_millis(10), Duration::from_secs(1));
        let (ports, succession) = met
            .standby
            .map(|Standby { listener, letterbox, hub }| ((listener, letterbox), Succession::new(hub)))
            .unzip();
        let (standby, letterbox) = ports.unzip();
        let control = Arc::new(Self {
            rank: met.rank,
            state: Mutex::new(ControlState::new(met.rank, met.links, &met.members, beat)),
            members: met.members,
            timeout,
            describe: OnceLock::new(),
            secret: met.secret,
            standby: Mutex::new(standby),
            letterbox,
            signs_of_life: Mutex::new(met.signs_of_life),
            changed: Condvar::new(),
            troubled: AtomicBool::new(false),
            calls: AtomicU64::new(0),
            bell,
            thread: Mutex::new(None),
        });
        if let Some((bell, succession)) = control.bell.clone().zip(succession) {
            let shared = Arc::clone(&control);
            *control.thread.lock() =
                Some(threads::spawn("gpurdma-control", move || shared.serve(&bell, beat, succession))?);
        }
        Ok(control)
    }

    pub fn size(&self) -> usize {
        self.members.len()
    }

    pub fn shares_host(&self, rank: usize) -> bool {
        self.members[rank].host_id == self.members[self.rank].host_id
    }

    fn serve(&self, bell: &Bell, beat: Duration, mut succession: Succession) {
        let mut next_beat = Instant::now();
        loop {
            let state = self.state.lock();
            let (peers, mut sockets) = state.interests();
            let longest = if state.unlinked().next().is_some() { Succession::PAUSE } else { beat };
            drop(state);
            sockets.extend(succession.interests().chain([link::readable(bell.fd().as_raw_fd())]));
            link::sleep_on(&mut sockets, next_beat.saturating_duration_since(Instant::now()).min(longest));
            if sockets.pop().is_some_and(|rung| rung.revents != 0) {
                bell.silence();
            }
            let mut state = self.state.lock();
            if state.is_closed {
                return;
            }
            let ready = peers.iter().zip(&sockets).filter(|(_, socket)| socket.revents != 0);
            ready.for_each(|(&peer, _)| state.serve_link(peer));
            if state.unlinked().next().is_some()
                || sockets[peers.len()..].iter().any(|socket| socket.revents != 0)
            {
                MutexGuard::unlocked(&mut state, || {
                    succession.admit(self);
                    succession.call(self, beat);
                });
            }
            if std::mem::take(&mut state.is_asked) || Instant::now() >= next_beat {
                MutexGuard::unlocked(&mut state, || self.tell_activity());
                state.beat(self.calls());
                next_beat = Instant::now() + beat;
            }
            self.troubled.store(state.is_troubled(), Ordering::Release);
            self.changed.notify_all();
            let reset = std::mem::take(&mut state.reset);
            drop(state);
            self.confirm_deaths(reset);
        }
    }

    /// The state after all that has arrived. When a stopped process wakes, the thread may not have read it
    /// yet: the others would look silent, and their verdict on this rank would be missed.
    fn caught_up(&self) -> MutexGuard<'_, ControlState> {
        let mut state = self.state.lock();
        (0..self.size()).for_each(|peer| state.serve_link(peer));
        self.troubled.store(state.is_troubled(), Ordering::Release);
        self.changed.notify_all();
        self.ring();
        state
    }

    fn post(&self, message: RankMessage) {
        let mut state = self.state.lock();
        state.route(self.rank, message);
        self.troubled.store(state.is_troubled(), Ordering::Release);
        if !state.flush() || state.is_asked {
            self.ring();
        }
    }

    fn ring(&self) {
        if let Some(bell) = &self.bell {
            bell.ring();
        }
    }

    /// The collective calls made so far.
    pub fn calls(&self) -> u64 {
        self.calls.load(Ordering::Relaxed)
    }

    /// Numbers a collective call.
    pub fn next_call(&self) -> u64 {
        self.calls.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// Counts a collective call that failed here, so that the next cannot be taken for it.
    pub fn skip_call(&self, cause: &Error) {
        self.state.lock().last_error = Some((self.next_call(), cause.to_string()));
    }

    /// Sends `value` to one rank, or to all the others.
    pub fn mail(&self, to: Option<usize>, value: &impl Serialize) {
        let body = postcard::to_stdvec(value).expect("our messages are plain data");
        self.post(RankMessage::Mail { from: self.rank, to, body });
    }

    /// Waits for the next mail from `peer`.
    pub fn collect<T: DeserializeOwned>(&self, peer: usize) -> Result<T> {
        let (deadline, mut state) = (Deadline::after(self.timeout), self.state.lock());
        loop {
            if let Some(body) = state.mail[peer].pop_front() {
                return postcard::from_bytes(&body)
                    .map_err(|cause| error!(Format, "rank {peer} sent a malformed message: {cause}"));
            }
            if let Some(trouble) = state.trouble(Need::Peer(peer)) {
                return Err(trouble);
            }
            if self.changed.wait_until(&mut state, deadline.instant()).timed_out() {
                drop(state);
                return Err(self.give_up(Need::Peer(peer), &deadline));
            }
        }
    }

    /// Every rank's `value`, for the set-up.
    pub fn all_gather<T: Serialize + DeserializeOwned + Clone>(&self, value: &T) -> Result<Vec<T>> {
        self.mail(None, value);
        (0..self.size())
            .map(|peer| if peer == self.rank { Ok(value.clone()) } else { self.collect(peer) })
            .collect()
    }

    pub fn relay(&self, to: usize, frame: Vec<u8>) {
        self.post(RankMessage::Relay { from: self.rank, to, frame });
    }

    /// The next relayed frame from or to this rank, after its sender and its receiver.
    pub fn next_relayed(&self) -> Option<(usize, usize, Vec<u8>)> {
        self.state.lock().relayed.pop_front()
    }

    /// Why `need` will never be met, if that is known.
    #[inline]
    pub fn check(&self, need: Need) -> Result<()> {
        if !self.troubled.load(Ordering::Acquire) {
            return Ok(());
        }
        self.state.lock().trouble(need).map_or(Ok(()), Err)
    }

    /// [`Control::check`] for work under way, which gets a moment to finish all the same.
    pub fn check_pending(&self, need: Need, noticed: &mut Option<Instant>) -> Result<()> {
        self.check(need).or_else(|trouble| {
            if noticed.get_or_insert_with(Instant::now).elapsed() < Self::GRACE {
                Ok(())
            } else {
                Err(trouble)
            }
        })
    }

    /// [`Control::check`] for a wait that was too short to outlast the grace.
    pub fn check_lasting(&self, need: Need) -> Result<()> {
        self.check(need).or_else(|trouble| {
            let state = self.state.lock();
            let since = state.teams.latest_departure(need).into_iter().fold(state.troubled_at, Instant::max);
            if since.elapsed() < Self::GRACE { Ok(()) } else { Err(trouble) }
        })
    }

    /// Why the whole group's collective `call` cannot take place, if a rank has left before it. That news may be
    /// on its way, so it waits a moment.
    pub fn await_absence(&self, call: u64) -> Option<Error> {
        let (need, mut state) = (Need::Collective { call, peer: None }, self.state.lock());
        if !state.teams.is_in(0) {
            return Some(error!(PeerLost, "rank {} has left the group", self.rank));
        }
        self.changed.wait_while_for(&mut state, |state| state.trouble(need).is_none(), Self::GRACE);
        state.trouble(need).filter(|_| state.failure.is_none())
    }

    /// Polls `ready` until it says yes, the group fails, or `deadline` passes, which gives false.
    pub fn poll(
        &self,
        need: Need,
        deadline: &Deadline,
        mut ready: impl FnMut() -> Result<bool>,
    ) -> Result<bool> {
        let mut noticed = None;
        let is_ready =
            deadline.poll(|| Ok(ready()? || self.check_pending(need, &mut noticed).map(|()| false)?))?;
        if is_ready { Ok(true) } else { self.check_lasting(need).map(|()| false) }
    }

    /// [`Control::poll`] under the group's time-out, which breaks the group if it passes.
    pub fn wait(&self, need: Need, ready: impl FnMut() -> Result<bool>) -> Result<()> {
        let deadline = Deadline::after(self.timeout);
        if self.poll(need, &deadline, ready)? { Ok(()) } else { Err(self.give_up(need, &deadline)) }
    }

    /// Breaks the group because `need` was not met in time, and names who is at fault.
    pub fn give_up(&self, need: Need, deadline: &Deadline) -> Error {
        let (failure, lost) = self.caught_up().blame(need, deadline);
        self.announce(&self.explain(failure), lost)
    }

    /// The error for a caller's own time-out, which breaks nothing.
    pub fn suspect(&self, need: Need, deadline: &Deadline) -> Error {
        let state = self.state.lock();
        let silence = state.silence().map(|(failure, _)| format!("; {failure}")).unwrap_or_default();
        deadline.missed(format_args!("{}{silence}", state.awaited(need)))
    }

    /// Breaks the group for all ranks. Returns its first failure, which may be an earlier one.
    pub fn fail(&self, cause: &Error) -> Error {
        self.announce(cause, Vec::new())
    }

    /// [`Control::fail`] for something that happened on this rank alone.
    pub fn fail_here(&self, cause: Error) -> Error {
        if self.check(Need::Anyone).is_ok() {
            self.fail(&cause.clone().context(format_args!("rank {} failed", self.rank)));
        }
        cause
    }

    /// [`Control::fail_here`] within a collective call, unless a rank has left before it, which all can see.
    pub fn fail_call(&self, call: u64, cause: Error) -> Error {
        if self.check(Need::Collective { call, peer: None }).is_ok() { self.fail_here(cause) } else { cause }
    }

    /// [`Control::fail`] while the engines connect, where a peer's death shows as any kind of error.
    pub fn fail_set_up(&self, cause: Error) -> Error {
        match cause.status() {
            Status::PeerLost | Status::Network | Status::Timeout => self.fail_engine(Need::Anyone, cause),
            // Mostly our own, such as no descriptors left. The peers now find our devices closed, so the
            // cause must reach them before their patience ends.
            Status::Io => self.await_loss(self.patience() / 4).unwrap_or_else(|| self.fail_here(cause)),
            _ => self.fail_here(cause),
        }
    }

    /// How long an engine's error waits for news that explains it.
    fn patience(&self) -> Duration {
        Duration::from_secs(1).min(self.timeout / 2)
    }

    /// The group's failure, if a rank is found lost within `longest`.
    fn await_loss(&self, longest: Duration) -> Option<Error> {
        let mut state = self.state.lock();
        self.changed.wait_while_for(&mut state, |state| state.failure.is_none(), longest);
        state.failure.clone().filter(|_| state.lost.contains(&true))
    }

    /// [`Control::fail`] for an engine's error, which is often the first sign of a rank that is lost or has left.
    pub fn fail_engine(&self, need: Need, cause: Error) -> Error {
        let is_unexplained = |state: &mut ControlState| state.trouble(need).is_none();
        self.changed.wait_while_for(&mut self.state.lock(), is_unexplained, self.patience());
        let state = self.caught_up();
        let (trouble, silence) = (state.trouble(need), state.silence());
        drop(state);
        match (trouble, silence) {
            (Some(trouble), None) => trouble,
            (Some(trouble), Some((_, lost))) => self.announce(&trouble, lost),
            (None, silence) => {
                let unexplained = || (cause.context(format_args!("rank {}", self.rank)), Vec::new());
                let (failure, lost) = silence.unwrap_or_else(unexplained);
                self.announce(&failure, lost)
            }
        }
    }

    fn announce(&self, failure: &Error, lost: Vec<usize>) -> Error {
        let state = self.state.lock();
        // A rank that the others have given up on must not make them give up on each other.
        let is_news = !state.lost[self.rank] && (state.failure.is_none() || !lost.is_empty());
        drop(state);
        if is_news {
            self.post(RankMessage::Failed(Verdict::new(failure, lost)));
        }
        self.state.lock().failure.clone().unwrap_or_else(|| failure.clone())
    }

    pub fn enter_team(&self, team: u32, members: &[usize]) {
        self.state
            .lock()
            .teams
            .enter(team, members.iter().copied().filter(|&rank| rank != self.rank).collect());
    }

    /// Tells those of the team's ranks that `have_all` its data not to wait for this one, which has made that
    /// many collective `calls` in it.
    pub fn leave_team(&self, team: u32, mut calls: u64, have_all: &[usize]) {
        let mut state = self.state.lock();
        let mut to = state.teams.leave(team);
        // A rank that has gone on in a shrunk group must not be taken for one that has ended.
        if state.goes_on {
            return;
        }
        calls -= u64::from(team == 0 && state.error_of(calls).is_some());
        drop(state);
        to.retain(|rank| have_all.contains(rank));
        to.push(self.rank);
        to.sort_unstable();
        self.post(RankMessage::LeftTeam { team, rank: self.rank, calls, to });
    }

    /// Says goodbye, but goes on hearing and passing on the news.
    pub fn leave(&self) {
        let mut state = self.state.lock();
        if std::mem::replace(&mut state.is_leaving, true) {
            return;
        }
        let last_error = state.error_of(self.calls()).cloned();
        let (calls, goes_on) = (self.calls() - u64::from(last_error.is_some()), state.goes_on);
        drop(state);
        self.post(RankMessage::Left { rank: self.rank, calls, last_error, goes_on });
    }

    /// Leaves, if it has not yet, and ends the links once the others are sure to know.
    pub fn close(&self) {
        self.leave();
        let (deadline, mut state) = (Deadline::after(self.timeout), self.state.lock());
        let is_needed = |state: &mut ControlState| state.failure.is_none() && !state.has_said_goodbye();
        self.changed.wait_while_until(&mut state, is_needed, deadline.instant());
        let (hands_over, links) = (state.is_hub() && state.failure.is_none(), state.close());
        drop(state);
        self.ring();
        RankLink::hang_up(links, &Deadline::after(if hands_over { Self::GRACE } else { Duration::ZERO }));
        self.standby.lock().take();
        self.signs_of_life.lock().clear();
        if let Some(thread) = self.thread.lock().take() {
            let _ = thread.join();
        }
    }
}
