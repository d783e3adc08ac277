//! What a rank knows of the others, and how messages change that.

use std::collections::VecDeque;
use std::time::Duration;

use super::Need;
use super::link::{self, Link};
use super::message::{Member, Message, Roll, Verdict, name_ranks};
use crate::error::{Error, error};
use crate::wait::Deadline;

/// A rank that closed its group.
struct Departure {
    rank: usize,
    calls: u64,
    last_error: Option<String>,
}

pub struct State {
    rank: usize,
    links: Vec<Option<Link>>,
    labels: Vec<String>,
    /// No word for this long means that a rank has stopped.
    longest_silence: Duration,
    /// On rank 0: each rank's count of collective calls.
    calls: Vec<u64>,
    roll: Roll,
    departures: Vec<Departure>,
    pub lost: Vec<bool>,
    pub failure: Option<Error>,
    /// The last collective call that this rank dropped out of, and why.
    pub last_error: Option<(u64, String)>,
    pub mail: Vec<VecDeque<Vec<u8>>>,
    pub relayed: VecDeque<(usize, usize, Vec<u8>)>,
    pub is_closed: bool,
}

impl State {
    pub fn new(rank: usize, mut links: Vec<Option<Link>>, members: &[Member], beat: Duration) -> Self {
        links.iter_mut().flatten().for_each(|link| link.heard = std::time::Instant::now());
        Self {
            rank,
            links,
            labels: members.iter().map(|member| member.label.clone()).collect(),
            longest_silence: beat * 6,
            calls: vec![0; members.len()],
            roll: Roll::default(),
            departures: Vec::new(),
            lost: vec![false; members.len()],
            failure: None,
            last_error: None,
            mail: vec![VecDeque::new(); members.len()],
            relayed: VecDeque::new(),
            is_closed: false,
        }
    }

    /// By rank, as far as there can be links.
    pub fn interests(&self) -> Vec<libc::pollfd> {
        let linked = if self.rank == 0 { &self.links[..] } else { &self.links[..1] };
        linked.iter().map(|link| link.as_ref().map_or(link::readable(-1), Link::interest)).collect()
    }

    pub fn has_links(&self) -> bool {
        self.links.iter().any(Option::is_some)
    }

    pub fn flush(&mut self) -> bool {
        self.links.iter_mut().flatten().map(Link::flush).filter(|&is_flushed| !is_flushed).count() == 0
    }

    pub fn close(&mut self) {
        self.links.fill_with(|| None);
        self.failure.get_or_insert_with(|| error!(WrongState, "the group has been destroyed"));
        self.is_closed = true;
    }

    pub fn has_left(&self, rank: usize) -> bool {
        self.departures.iter().any(|departure| departure.rank == rank)
    }

    pub fn serve_link(&mut self, peer: usize) {
        while let Some(link) = &mut self.links[peer] {
            link.flush();
            match link.receive() {
                Ok(Some(message)) => self.route(peer, message),
                Ok(None) => return,
                Err(_) => {
                    self.links[peer] = None;
                    if !self.has_left(peer) {
                        let label = &self.labels[peer];
                        let failure = error!(
                            PeerLost,
                            "rank {peer} ({label}) has died, or exited without destroying its group"
                        );
                        self.route(peer, Message::Failed(Verdict::new(&failure, vec![peer])));
                    }
                }
            }
        }
    }

    /// Passes on a message that came from `sender`, perhaps this rank, and acts on it.
    pub fn route(&mut self, sender: usize, message: Message) {
        let is_for = |rank: usize| match message {
            Message::Mail { from, to, .. } => to.map_or(rank != from, |to| rank == to),
            Message::Relay { from, to, .. } => rank == from || rank == to,
            Message::Beat { .. } => rank == 0,
            _ => true,
        };
        let is_relay = matches!(message, Message::Relay { .. });
        if self.rank == 0 {
            for (rank, link) in self.links.iter_mut().enumerate() {
                if let Some(link) = link.as_mut().filter(|_| is_for(rank) && (rank != sender || is_relay)) {
                    link.send(&message);
                }
            }
        } else if sender == self.rank {
            if let Some(link) = &mut self.links[0] {
                link.send(&message);
            }
            if is_relay {
                return;
            }
        }
        if is_for(self.rank) {
            self.apply(sender, message);
        }
    }

    fn apply(&mut self, sender: usize, message: Message) {
        let size = self.links.len();
        match message {
            Message::Mail { from, body, .. } if from < size => self.mail[from].push_back(body),
            Message::Relay { from, to, frame } if from < size && to < size => {
                self.relayed.push_back((from, to, frame));
            }
            Message::Beat { calls } => self.calls[sender] = calls,
            Message::Roll(roll) => self.roll = roll,
            Message::Failed(verdict) => {
                verdict.lost.iter().filter(|&&rank| rank < size).for_each(|&rank| self.lost[rank] = true);
                self.failure.get_or_insert_with(|| verdict.error());
            }
            Message::Left { rank, calls, last_error } if !self.has_left(rank) && rank < size => {
                self.departures.push(Departure { rank, calls, last_error });
                if rank == 0 {
                    self.roll = Roll::default();
                }
            }
            _ => {}
        }
    }

    fn is_silent(&self, rank: usize) -> bool {
        self.links[rank].as_ref().is_some_and(|link| link.heard.elapsed() > self.longest_silence)
    }

    pub fn beat(&mut self, calls: u64) {
        self.route(self.rank, Message::Beat { calls });
        if self.rank == 0 {
            let ranks = 0..self.links.len();
            let fewest_calls = self.calls.iter().copied().min().unwrap_or(0);
            let last = ranks.clone().filter(|&rank| self.calls[rank] == fewest_calls).take(64).collect();
            let silent = ranks.filter(|&rank| self.is_silent(rank)).collect();
            self.route(0, Message::Roll(Roll { silent, last, fewest_calls }));
        }
    }

    pub fn is_troubled(&self) -> bool {
        self.failure.is_some() || !self.departures.is_empty()
    }

    pub fn trouble(&self, need: Need) -> Option<Error> {
        let is_missed = |departure: &&Departure| match need {
            Need::Collective { call, .. } => departure.calls < call,
            Need::Peer(peer) => departure.rank == peer,
            Need::Notification => {
                departure.rank != self.rank && self.departures.len() + 1 >= self.links.len()
            }
            Need::Anyone => false,
        };
        self.failure.clone().or_else(|| {
            let Departure { rank, last_error, .. } = self.departures.iter().find(is_missed)?;
            let why =
                last_error.as_ref().map(|cause| format!(" after an error: {cause}")).unwrap_or_default();
            Some(error!(PeerLost, "rank {rank} has left the group{why}"))
        })
    }

    /// The failure and the ranks at fault, if some have stopped answering.
    pub fn silence(&self) -> Option<(Error, Vec<usize>)> {
        let silent = if self.is_silent(0) { vec![0] } else { self.roll.silent.clone() };
        let label = self.labels.get(*silent.first()?)?;
        Some((error!(PeerLost, "{} ({label}) stopped answering", name_ranks(&silent)), silent))
    }

    pub fn awaited(&self, need: Need) -> String {
        match need {
            Need::Collective { call, .. } if self.roll.fewest_calls < call && !self.roll.last.is_empty() => {
                format!("{} to make collective call {call}", name_ranks(&self.roll.last))
            }
            Need::Collective { call, peer: Some(peer) } => format!("rank {peer} in collective call {call}"),
            Need::Collective { call, peer: None } => format!("collective call {call}"),
            Need::Peer(peer) => format!("rank {peer}"),
            Need::Notification => "a notification".into(),
            Need::Anyone => "the other ranks".into(),
        }
    }

    /// Why `need` was not met by `deadline`, and which ranks are lost.
    pub fn blame(&self, need: Need, deadline: &Deadline) -> (Error, Vec<usize>) {
        let late = || deadline.missed(self.awaited(need)).context(format_args!("rank {}", self.rank));
        self.silence().unwrap_or_else(|| (late(), Vec::new()))
    }
}
