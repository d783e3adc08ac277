//! A second rendezvous, at the standby port of the lowest rank that is still there.
//!
//! To a rank that comes late, survivors that have moved on look dead. So whoever goes on without a rank
//! sends it a dismissal, and then looks for one of its own: of two rival groups, at least one finds it.

use std::cell::Cell;
use std::io::ErrorKind;
use std::time::Instant;

use super::Control;
use super::rendezvous::{Meeting, Met, Survivors, Visit};
use super::standby::{self, PATIENCE};
use crate::error::{Error, Result, Status, ensure, error};
use crate::wait::Deadline;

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

    /// Without rank 0 nobody reports further deaths, but a dead rank's standby port is closed.
    fn is_gone(&self, rank: usize) -> bool {
        let (control, next_probe) = (self.control, &self.next_probes[rank]);
        if rank > control.rank && !control.is_gone(rank) && next_probe.get() <= Instant::now() {
            let is_closed = standby::is_closed(&control.members[rank]);
            control.state.lock().lost[rank] |= is_closed;
            next_probe.set(Instant::now() + PATIENCE + control.timeout / 16);
        }
        rank < control.rank || control.is_gone(rank)
    }

    fn settle(&self, ranks: &[usize]) -> Result<()> {
        self.control.settle(ranks)
    }
}

impl Control {
    fn is_gone(&self, rank: usize) -> bool {
        let state = self.state.lock();
        state.lost[rank] || state.has_left(rank)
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
        let left_out: Vec<_> = (0..self.size()).filter(|rank| ranks.binary_search(rank).is_err()).collect();
        self.dismiss(&left_out)?;
        self.announce(&superseded(), left_out);
        self.check_wanted()
    }

    fn meeting(&self, timeouts: u32) -> Meeting<'_> {
        let deadline = Deadline::after(self.timeout.saturating_mul(timeouts));
        Meeting { token: &self.secret, rank: self.rank, size: self.size(), deadline }
    }

    /// `None` if that rank is gone, does not come to host, or fails at it.
    fn visit(&self, host: usize) -> Result<Option<Met>> {
        // Ranks notice a failure up to one time-out apart.
        let came_by = self.meeting(2).deadline;
        while !self.is_gone(host) {
            self.check_wanted()?;
            let is_last_call = came_by.remaining().is_zero();
            // Longer than the host waits for stragglers.
            match self.meeting(3).visit(self.members[host].standby, PATIENCE) {
                Ok(Visit::Met(met)) => return Ok(Some(met)),
                Ok(Visit::Nobody(cause)) if cause.kind() == ErrorKind::TimedOut => {}
                Ok(Visit::Silence) => {}
                Ok(_) => break,
                Err(cause) if matches!(cause.status(), Status::PeerLost | Status::Timeout) => {
                    return self.dismiss(&[host]).map(|()| None);
                }
                Err(cause) => return Err(cause),
            }
            if is_last_call {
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
            return Met::alone();
        };
        if let Some(met) = (0..self.rank).find_map(|lower| self.visit(lower).transpose()) {
            // The host's word may not get through, and destroying this group must not wait for a stopped peer.
            return met.inspect(|_| drop(self.fail(&superseded())));
        }
        let next_probes = vec![Cell::new(Instant::now() + PATIENCE); self.size()];
        self.meeting(2).host(&standby, Some(&Host { control: self, next_probes }))
    }
}
