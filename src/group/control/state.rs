//! What a rank knows of the others, and how messages change that.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::time::{Duration, Instant};

use super::link::RankLink;
use super::message::{Member, RankMessage, Roll, Verdict, name_ranks};
use super::teams::Teams;
use super::{Activity, Need, report};
use crate::error::{Error, error};
use crate::sync::wait::Deadline;

/// A rank that closed its group.
struct Departure {
    rank: usize,
    calls: u64,
    last_error: Option<String>,
    goes_on: bool,
    /// The group was whole then, so this is why a wait for that rank is in vain.
    precedes_failure: bool,
}

pub struct ControlState {
    rank: usize,
    /// The rank that passes on all messages: the lowest that has not gone.
    hub: usize,
    pub hub_since: Instant,
    links: Vec<Option<RankLink>>,
    /// By rank: what waits for a link that has yet to be made, after the hub has changed.
    backlogs: Vec<Option<Vec<RankMessage>>>,
    /// What this rank has sent and the hub may not have passed on, for the next hub.
    unconfirmed: VecDeque<RankMessage>,
    labels: Vec<String>,
    /// No word for this long means that a rank has stopped.
    longest_silence: Duration,
    /// On the hub: each rank's count of collective calls.
    calls: Vec<u64>,
    roll: Roll,
    departures: Vec<Departure>,
    pub teams: Teams,
    pub lost: Vec<bool>,
    /// Of those lost, the ones that have ended for certain.
    pub dead: Vec<bool>,
    /// The ranks whose links were reset, until someone looks whether they have died.
    pub reset: Vec<usize>,
    pub failure: Option<Error>,
    /// When the group broke, or else when the last rank left.
    pub troubled_at: Instant,
    /// Whether this rank is in a shrunk group.
    pub goes_on: bool,
    /// The last collective call that this rank dropped out of, and why.
    pub last_error: Option<(u64, String)>,
    pub mail: Vec<VecDeque<Vec<u8>>>,
    pub relayed: VecDeque<(usize, usize, Vec<u8>)>,
    /// This rank's as last told, and on the hub every rank's.
    pub activities: Vec<Activity>,
    /// Whether a rank wants to hear of that before the next heartbeat.
    pub is_asked: bool,
    /// The answer to this rank's question.
    pub report: Option<String>,
    /// As of the group's failure.
    pub final_report: Option<String>,
    pub is_leaving: bool,
    pub is_closed: bool,
}

impl ControlState {
    /// Why this rank rejected the collective `call`, if that was the last one that it rejected.
    pub fn error_of(&self, call: u64) -> Option<&String> {
        self.last_error.as_ref().filter(|(rejected, _)| *rejected == call).map(|(_, cause)| cause)
    }

    pub fn new(rank: usize, mut links: Vec<Option<RankLink>>, members: &[Member], beat: Duration) -> Self {
        links.iter_mut().flatten().for_each(|link| link.heard = Instant::now());
        Self {
            rank,
            hub: 0,
            hub_since: Instant::now(),
            links,
            backlogs: vec![None; members.len()],
            unconfirmed: VecDeque::new(),
            labels: members.iter().map(|member| member.label.clone()).collect(),
            longest_silence: beat * 6,
            calls: vec![0; members.len()],
            roll: Roll::default(),
            departures: Vec::new(),
            teams: Teams::new(rank, members.len()),
            lost: vec![false; members.len()],
            dead: vec![false; members.len()],
            reset: Vec::new(),
            failure: None,
            troubled_at: Instant::now(),
            goes_on: false,
            last_error: None,
            mail: vec![VecDeque::new(); members.len()],
            relayed: VecDeque::new(),
            activities: vec![Activity::default(); members.len()],
            is_asked: false,
            report: None,
            final_report: None,
            is_leaving: false,
            is_closed: false,
        }
    }

    /// The linked ranks, and their sockets.
    pub fn interests(&self) -> (Vec<usize>, Vec<libc::pollfd>) {
        self.links
            .iter()
            .enumerate()
            .filter_map(|(peer, link)| Some((peer, link.as_ref()?.interest())))
            .unzip()
    }

    pub fn is_hub(&self) -> bool {
        self.hub == self.rank
    }

    /// The ranks to which a link has yet to be made.
    pub fn unlinked(&self) -> impl Iterator<Item = usize> {
        (0..self.backlogs.len()).filter(|&peer| self.backlogs[peer].is_some())
    }

    pub fn link(&mut self, peer: usize, mut link: RankLink) {
        if let Some(backlog) = self.backlogs.get_mut(peer).and_then(Option::take) {
            link.trust();
            backlog.iter().for_each(|message| link.send(message));
            self.links[peer] = Some(link);
        }
    }

    /// Whether all ranks that answer are sure to hear that this one has left.
    pub fn has_said_goodbye(&mut self) -> bool {
        if self.is_hub() {
            self.flush() && self.unlinked().all(|peer| self.is_silent(peer))
        } else {
            self.has_left(self.rank) || self.is_silent(self.hub)
        }
    }

    pub fn flush(&mut self) -> bool {
        self.links.iter_mut().flatten().map(RankLink::flush).filter(|&is_flushed| !is_flushed).count() == 0
    }

    /// Gives up the links.
    pub fn close(&mut self) -> Vec<RankLink> {
        self.backlogs.fill(None);
        self.failure.get_or_insert_with(|| error!(WrongState, "the group has been destroyed"));
        self.is_closed = true;
        self.links.iter_mut().filter_map(Option::take).collect()
    }

    /// Whether `rank` is known to be in no group that could be this one's successor.
    pub fn has_ended(&self, rank: usize) -> bool {
        (self.dead[rank] || self.has_left_whole(rank)) && !self.has_gone_on(rank)
    }

    pub fn has_gone_on(&self, rank: usize) -> bool {
        self.departures.iter().any(|departure| departure.rank == rank && departure.goes_on)
    }

    pub fn has_left(&self, rank: usize) -> bool {
        self.departures.iter().any(|departure| departure.rank == rank)
    }

    /// It may still be connected for a subgroup.
    pub fn has_left_whole(&self, rank: usize) -> bool {
        self.has_left(rank) || self.teams.has_left(0, rank)
    }

    pub fn serve_link(&mut self, peer: usize) {
        while let Some(link) = &mut self.links[peer] {
            link.flush();
            match link.receive() {
                Ok(Some(message)) => self.route(peer, message),
                Ok(None) => return,
                Err(_) if self.has_left(peer) => {
                    self.links[peer] = None;
                    if peer == self.hub && !self.has_left(self.rank) {
                        self.replace_hub();
                    }
                }
                // A reset may be a firewall's. After a silence the network may have ended the link, and a new hub
                // may never have taken it.
                Err(cause) => {
                    let has_closed = cause.kind() == ErrorKind::UnexpectedEof && !self.is_silent(peer);
                    self.reset.extend((cause.kind() == ErrorKind::ConnectionReset).then_some(peer));
                    self.lose(peer, has_closed && (peer != self.hub || peer == 0));
                }
            }
        }
    }

    /// Breaks the group because `peer` has closed its sockets without a goodbye.
    pub fn lose(&mut self, peer: usize, is_certain: bool) {
        if self.links[peer].take().is_some() | self.backlogs[peer].take().is_some() {
            let (label, doubt) =
                (&self.labels[peer], if is_certain { "" } else { ", or its connection was cut" });
            let failure = error!(
                PeerLost,
                "rank {peer} ({label}) has died, or exited without destroying its group{doubt}"
            );
            let mut verdict = Verdict::new(&failure, vec![peer]);
            verdict.are_dead = is_certain;
            self.route(self.rank, RankMessage::Failed(verdict));
        }
    }

    fn replace_hub(&mut self) {
        let staying: Vec<_> = (0..self.links.len()).filter(|&rank| !self.has_left(rank)).collect();
        (self.hub, self.hub_since, self.roll) = (staying[0], Instant::now(), Roll::default());
        for &peer in if self.is_hub() { &staying[1..] } else { &staying[..1] } {
            self.backlogs[peer] = Some(Vec::new());
        }
        self.route(self.rank, RankMessage::Activity(self.activities[self.rank].clone()));
        for message in std::mem::take(&mut self.unconfirmed) {
            self.route(self.rank, message);
        }
    }

    fn send(&mut self, peer: usize, message: &RankMessage) {
        match (&mut self.links[peer], &mut self.backlogs[peer]) {
            (Some(link), _) => link.send(message),
            (_, Some(backlog)) if !matches!(message, RankMessage::Beat { .. } | RankMessage::Roll(_)) => {
                backlog.push(message.clone());
            }
            _ => {}
        }
    }

    /// Passes on a message that came from `sender`, perhaps this rank, and acts on it.
    pub fn route(&mut self, sender: usize, message: RankMessage) {
        let (own, hub) = (self.rank, self.hub);
        let is_for = |rank: usize| match message {
            RankMessage::Mail { from, to, .. } => to.map_or(rank != from, |to| rank == to),
            RankMessage::Relay { from, to, .. } => rank == from || rank == to,
            RankMessage::LeftTeam { ref to, .. } => to.binary_search(&rank).is_ok(),
            RankMessage::Report { to, .. } => to.is_none_or(|to| rank == to),
            RankMessage::Beat { .. } | RankMessage::Activity(_) | RankMessage::AskForReport { .. } => {
                rank == hub
            }
            _ => true,
        };
        // These count only once the hub has sent them back, so that all ranks see them in one order.
        let echoes_to = match message {
            RankMessage::Relay { from: rank, .. }
            | RankMessage::Left { rank, .. }
            | RankMessage::LeftTeam { rank, .. } => Some(rank),
            _ => None,
        };
        let is_verdict = |message: &RankMessage| matches!(message, RankMessage::Failed(_));
        if self.is_hub() && is_verdict(&message) && self.failure.is_none() {
            self.route(own, RankMessage::Report { to: None, text: self.compose_report() });
        }
        if self.is_hub() {
            for peer in
                (0..self.links.len()).filter(|&peer| is_for(peer) && (peer != sender || echoes_to.is_some()))
            {
                self.send(peer, &message);
            }
        } else if sender == own {
            self.send(hub, &message);
            if echoes_to.is_some() || is_verdict(&message) {
                self.unconfirmed.push_back(message.clone());
            }
            if echoes_to.is_some() {
                return;
            }
        } else if echoes_to == Some(own)
            && let Some(oldest) = self.unconfirmed.iter().position(|sent| !is_verdict(sent))
        {
            self.unconfirmed.remove(oldest);
        }
        if is_for(own) {
            self.apply(sender, message);
        }
    }

    fn apply(&mut self, sender: usize, message: RankMessage) {
        let size = self.links.len();
        if self.failure.is_none() && matches!(message, RankMessage::Failed(_) | RankMessage::Left { .. }) {
            self.troubled_at = Instant::now();
        }
        match message {
            RankMessage::Mail { from, body, .. } if from < size => self.mail[from].push_back(body),
            RankMessage::Relay { from, to, frame } if from < size && to < size => {
                self.relayed.push_back((from, to, frame));
            }
            RankMessage::Beat { calls } => self.calls[sender] = calls,
            RankMessage::Roll(roll) => self.roll = roll,
            RankMessage::Activity(activity) => self.activities[sender] = activity,
            RankMessage::AskForActivity => self.is_asked = true,
            RankMessage::AskForReport { from } => {
                self.route(self.rank, RankMessage::Report { to: Some(from), text: self.compose_report() })
            }
            RankMessage::Report { to: Some(_), text } => self.report = Some(text),
            RankMessage::Report { to: None, text } => {
                self.final_report = self.final_report.take().or(Some(text))
            }
            RankMessage::Failed(verdict) => {
                for &rank in verdict.lost.iter().filter(|&&rank| rank < size) {
                    self.lost[rank] = true;
                    self.dead[rank] |= verdict.are_dead;
                }
                self.failure.get_or_insert_with(|| verdict.error());
            }
            RankMessage::Left { rank, calls, last_error, goes_on } if !self.has_left(rank) && rank < size => {
                let precedes_failure = self.failure.is_none();
                self.departures.push(Departure { rank, calls, last_error, goes_on, precedes_failure });
            }
            RankMessage::LeftTeam { team, rank, calls, .. } => self.teams.note_departure(team, rank, calls),
            _ => {}
        }
    }

    fn compose_report(&self) -> String {
        report::compose(&self.activities, |rank| match rank {
            _ if self.has_left(rank) => Some("has left"),
            _ if self.lost[rank] || self.is_silent(rank) => Some("does not answer"),
            _ if rank != self.rank && self.links[rank].is_none() && self.backlogs[rank].is_none() => {
                Some("has died")
            }
            _ => None,
        })
    }

    fn is_silent(&self, rank: usize) -> bool {
        let heard = self.links[rank].as_ref().map(|link| link.heard);
        let heard = heard.or(self.backlogs[rank].as_ref().map(|_| self.hub_since));
        heard.is_some_and(|heard| heard.elapsed() > self.longest_silence)
    }

    pub fn beat(&mut self, calls: u64) {
        self.route(self.rank, RankMessage::Beat { calls });
        if self.is_hub() {
            let mut is_here = vec![true; self.links.len()];
            self.departures.iter().for_each(|departure| is_here[departure.rank] = false);
            let ranks = (0..is_here.len()).filter(|&rank| is_here[rank]);
            let fewest_calls = ranks.clone().map(|rank| self.calls[rank]).min().unwrap_or(0);
            let last = ranks.clone().filter(|&rank| self.calls[rank] == fewest_calls).take(64).collect();
            let silent = ranks.filter(|&rank| self.is_silent(rank)).collect();
            self.route(self.rank, RankMessage::Roll(Roll { silent, last, fewest_calls }));
        }
    }

    pub fn is_troubled(&self) -> bool {
        self.failure.is_some() || !self.departures.is_empty() || self.teams.has_departures()
    }

    pub fn trouble(&self, need: Need) -> Option<Error> {
        let is_missed = |departure: &&Departure| match need {
            Need::Collective { call, .. } => departure.calls < call,
            Need::Peer(peer) | Need::Member { peer, .. } => departure.rank == peer,
            Need::Notification { .. } | Need::Message { .. } | Need::Anyone => false,
        };
        let missed = self.departures.iter().find(is_missed);
        let came_first = matches!(need, Need::Peer(_) | Need::Member { .. })
            && missed.is_some_and(|missed| missed.precedes_failure);
        self.failure.clone().filter(|_| !came_first).or_else(|| {
            let rank = missed.map(|missed| missed.rank);
            let rank = rank.or_else(|| self.teams.missed(need, |rank| self.has_left(rank)))?;
            let last_error =
                self.departures.iter().find(|own| own.rank == rank).and_then(|own| own.last_error.as_ref());
            let why = last_error.map(|cause| format!(" after an error: {cause}")).unwrap_or_default();
            Some(error!(PeerLost, "rank {rank} has left the group{why}"))
        })
    }

    /// The failure and the ranks at fault, if some have stopped answering.
    pub fn silence(&self) -> Option<(Error, Vec<usize>)> {
        let silent = if self.is_silent(self.hub) { vec![self.hub] } else { self.roll.silent.clone() };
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
            Need::Peer(peer) | Need::Member { peer, .. } => format!("rank {peer}"),
            Need::Notification { .. } => "a notification".into(),
            Need::Message { .. } => "a message from any rank".into(),
            Need::Anyone => "the other ranks".into(),
        }
    }

    /// Why `need` was not met by `deadline`, and which ranks are lost.
    pub fn blame(&self, need: Need, deadline: &Deadline) -> (Error, Vec<usize>) {
        let late = || deadline.missed(self.awaited(need)).context(format_args!("rank {}", self.rank));
        self.silence().unwrap_or_else(|| (late(), Vec::new()))
    }
}
