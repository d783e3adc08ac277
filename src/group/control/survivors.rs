//! A second rendezvous, at the standby port of the lowest rank that is still there.
//!
//! Those who go on must be more than half of the ranks that are not known to have ended, so two groups that
//! cannot reach each other never both do. They keep their standby ports open, so as not to look dead to a rank
//! that comes late, and send that a dismissal, so that it need not wait.

use std::cell::Cell;
use std::io::ErrorKind;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Instant;

use super::Control;
use super::message::{RankMessage, Verdict, name_ranks};
use super::rendezvous::{Met, ProbeResult, Rendezvous, Survivors};
use super::standby::PATIENCE;
use crate::error::{Error, Result, Status, ensure, error};
use crate::sync::wait::Deadline;

fn superseded() -> Error {
    error!(WrongState, "the group has been shrunk; use its successor")
}

/// What the host of the rendezvous knows of the ranks.
struct Host<'a> {
    control: &'a Control,
    next_probes: Vec<Cell<Instant>>,
}

impl Survivors for Host<'_> {
    fn check_wanted(&self) -> Result<()> {
        self.control.check_wanted()
    }

    /// Without a hub nobody reports further deaths, but a dead rank's standby port is closed.
    fn is_gone(&self, rank: usize) -> bool {
        let (control, next_probe) = (self.control, &self.next_probes[rank]);
        if rank > control.rank && !control.is_gone(rank) && next_probe.get() <= Instant::now() {
            control.probe(rank);
            next_probe.set(Instant::now() + PATIENCE + control.timeout / 16);
        }
        rank < control.rank || control.is_gone(rank)
    }

    fn settle(&self, ranks: &[usize]) -> Result<()> {
        let left_out = self.control.left_out(ranks);
        self.control.check_wanted()?;
        // Not PEER_LOST yet, on which the guests would look for another host.
        self.control.check_majority(&left_out).map_err(|cause| Error::new(Status::Unavailable, cause))?;
        self.control.go_on_without(left_out)
    }
}

impl Control {
    fn is_gone(&self, rank: usize) -> bool {
        let state = self.state.lock();
        state.lost[rank] || state.has_left_whole(rank)
    }

    /// Whether `rank` is known to have ended, after a look at its standby port if need be.
    fn probe(&self, rank: usize) -> bool {
        let (state, member) = (self.state.lock(), &self.members[rank]);
        let (has_ended, is_lost) = (state.has_ended(rank), state.lost[rank]);
        drop(state);
        if !has_ended && if is_lost { member.is_ending() } else { member.has_ended() } {
            let mut state = self.state.lock();
            (state.lost[rank], state.dead[rank]) = (true, true);
            return state.has_ended(rank);
        }
        has_ended
    }

    /// Finds out now whether the ranks behind links that were reset have died. Later their hosts may be gone too.
    pub(super) fn confirm_deaths(&self, ranks: Vec<usize>) {
        for rank in ranks.into_iter().filter(|&rank| self.members[rank].is_ending()) {
            let Some(failure) = self.state.lock().failure.clone() else { return };
            let mut verdict = Verdict::new(&failure, vec![rank]);
            verdict.are_dead = true;
            self.post(RankMessage::Failed(verdict));
        }
    }

    fn left_out(&self, ranks: &[usize]) -> Vec<usize> {
        (0..self.size()).filter(|rank| ranks.binary_search(rank).is_err()).collect()
    }

    fn check_majority(&self, left_out: &[usize]) -> Result<()> {
        let here = self.size() - left_out.len();
        let mut missing: Vec<_> =
            left_out.iter().copied().filter(|&rank| !self.state.lock().has_ended(rank)).collect();
        let mut count = missing.len();
        missing.retain(|&rank| {
            let has_ended = count >= here && self.probe(rank);
            count -= usize::from(has_ended);
            !has_ended
        });
        ensure!(
            count < here,
            PeerLost,
            "no majority: only {here} of the {} ranks that may be alive have come, and {} might go on in another group",
            here + count,
            name_ranks(&missing)
        );
        Ok(())
    }

    fn check_wanted(&self) -> Result<()> {
        let is_dismissed = self.letterbox.as_ref().is_some_and(|own| own.take_dismissal(&self.secret));
        self.caught_up().lost[self.rank] |= is_dismissed;
        ensure!(
            !self.is_gone(self.rank),
            PeerLost,
            "the other ranks have given up on rank {}, this one, and gone on without it",
            self.rank
        );
        Ok(())
    }

    /// A rank that has been left out itself dismisses nobody.
    fn dismiss(&self, ranks: &[usize]) -> Result<()> {
        self.check_wanted()?;
        if let Some(letterbox) = &self.letterbox {
            ranks.iter().for_each(|&rank| letterbox.dismiss(&self.members[rank], &self.secret));
        }
        Ok(())
    }

    /// Makes `ranks`, which are sorted, the only ones that go on.
    pub fn settle(&self, ranks: &[usize]) -> Result<()> {
        let left_out = self.left_out(ranks);
        self.check_majority(&left_out).and_then(|()| self.go_on_without(left_out))
    }

    fn go_on_without(&self, left_out: Vec<usize>) -> Result<()> {
        self.dismiss(&left_out)?;
        self.announce(&superseded(), left_out);
        self.check_wanted()
    }

    fn rendezvous(&self, timeouts: u32) -> Rendezvous<'_> {
        let deadline = Deadline::after(self.timeout.saturating_mul(timeouts));
        Rendezvous { token: &self.secret, rank: self.rank, size: self.size(), deadline }
    }

    /// `None` if that rank is gone, does not come to host, or fails at it.
    /// Past `all_due`, one that cannot be reached gets no time of its own: a lost host takes many ranks with it.
    fn visit(&self, host: usize, all_due: &Deadline) -> Result<Option<Met>> {
        let is_out_of_reach =
            || TcpStream::connect_timeout(&self.members[host].hub_address(), PATIENCE).is_err();
        // Ranks notice a failure up to one time-out apart.
        let came_by = self.rendezvous(2).deadline;
        while !self.is_gone(host) {
            self.check_wanted()?;
            let is_last_call = came_by.remaining().is_zero();
            // Longer than the host waits for stragglers.
            match self.rendezvous(3).visit(self.members[host].standby, PATIENCE) {
                Ok(ProbeResult::Met(met)) => return Ok(Some(met)),
                Ok(ProbeResult::Nobody(cause)) if cause.kind() == ErrorKind::TimedOut => {}
                Ok(ProbeResult::Silence) => {}
                Ok(_) => break,
                Err(cause) if matches!(cause.status(), Status::PeerLost | Status::Timeout) => {
                    return self.dismiss(&[host]).map(|()| None);
                }
                Err(cause) => return Err(cause),
            }
            if is_last_call || (all_due.remaining().is_zero() && is_out_of_reach()) {
                // Were it to come now, it would draw the later ranks away from the next host.
                return self.dismiss(&[host]).map(|()| None);
            }
        }
        Ok(None)
    }

    /// Meets the ranks that are not lost and make this call too.
    pub fn meet_survivors(&self) -> Result<Met> {
        let standby = self.standby.lock().take();
        self.check_wanted()?;
        let Some(standby) = standby else {
            ensure!(self.size() == 1, WrongState, "this group has been shrunk already, or that has failed");
            return Ok(Met { signs_of_life: self.signs_of_life.lock().clone(), ..Met::alone()? });
        };
        let all_due = self.rendezvous(2).deadline;
        let met = match (0..self.rank).find_map(|lower| self.visit(lower, &all_due).transpose()) {
            // The host's word may not get through, and destroying this group must not wait for a stopped peer.
            Some(met) => met.inspect(|_| drop(self.fail(&superseded()))),
            None => {
                let next_probes = vec![Cell::new(Instant::now() + PATIENCE); self.size()];
                self.rendezvous(2).host(&standby, Some(&Host { control: self, next_probes }))
            }
        };
        let mut met = met.map_err(|cause| match cause.status() {
            Status::Unavailable => self.fail_alone(Error::new(Status::PeerLost, cause)),
            _ => cause,
        })?;
        self.state.lock().goes_on = true;
        met.signs_of_life = self.signs_of_life.lock().clone();
        met.signs_of_life.extend((met.members.len() < self.size()).then(|| Arc::new(standby)));
        Ok(met)
    }

    /// Breaks the group for this rank, and leaves the others free to go on.
    fn fail_alone(&self, cause: Error) -> Error {
        self.state.lock().failure.get_or_insert_with(|| cause.clone());
        drop(self.caught_up());
        cause
    }
}
